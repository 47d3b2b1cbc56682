//! From 19 on, the slots switch logical decoding on and off under wal_level = replica, which the harness leaves as it is.
//! It must be on from a slot's start to its end, whatever node has the slot, and off when no slot needs it.

use slotguard_tests::{Cluster, Node, Shutdown, wait_until};

use crate::fixtures::{guarded_pair, sync};

#[track_caller]
fn wait_level(node: &Node, level: &str) {
    let what = format!("effective_wal_level is {level} on {}", node.name());
    wait_until(&what, || node.get::<String>("show effective_wal_level") == level);
}

/// The only place for a slot on `b` is taken, so that it has no logical slot at all when it is promoted.
fn pair_with_no_room(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).set("max_replication_slots", "2");
    let b = b.set("slotguard.enabled", "off").start();
    b.sql("select pg_create_physical_replication_slot(name, true) from unnest('{x,y}'::text[]) name");
    b.reload(&[("slotguard.enabled", "on")]);
    a.create_slot("s");
    a.write(1..=10);
    b.wait_reason("s", "no_free_slot");
    (a, b)
}

fn promoted_with_no_room(cluster: &Cluster) -> Node {
    let (a, b) = pair_with_no_room(cluster);
    b.take_over_from(&a);
    b.wait_reason("s", "no_free_slot");
    b.write(11..=20);
    b
}

#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn the_preload_is_the_only_setting_through_a_failover() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    assert_eq!(a.get::<String>("show effective_wal_level"), "replica");
    a.sql("select slotguard.create_slot('s', 'test_decoding')");
    a.write(1..=10);
    b.wait_ready("s");

    b.take_over_from(&a);
    b.write(11..=20);

    assert_eq!(b.consume("s"), Vec::from_iter(1..=20));
    assert_eq!(b.get::<String>("show wal_level"), "replica");
    assert_eq!(b.get::<String>("select severity from slotguard.check() where name = 'wal_level'"), "ok");
    b.wait_released("s");
    b.drop_slot("s");
    wait_level(&b, "replica");
}

#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn a_standby_follows_decoding_off_and_on_again_and_warns_of_nothing() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    for round in 0..3 {
        a.drop_slot("s");
        wait_level(&b, "replica");
        b.wait_dropped("s");
        a.write([round]);
        a.create_slot("s");
        b.wait_ready("s");
    }
    a.write(11..=20);

    b.take_over_from(&a);

    assert_eq!(b.consume("s"), Vec::from_iter(11..=20));
    assert!(!b.log().contains("WARNING"), "{}", b.log());
}

/// The standby replays once more the record that switched decoding off, and invalidates every logical slot for it.
#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn a_restarted_standby_repairs_a_copy_that_is_newer_than_the_gap_with_no_primary() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.drop_slot("s");
    wait_level(&b, "replica");
    a.create_slot("s");
    a.write(1..=3);
    sync(&b, &a);
    b.wait_ready("s");
    a.kill();
    b.kill();

    b.start();

    wait_until("the copy has been invalidated again", || {
        b.log().rsplit("starting PostgreSQL").next().unwrap().contains("obsolete replication slot \"s\"")
    });
    b.wait_slot("s", "is valid again", |copy| !copy.invalidated);
    b.wait_ready("s");
}

/// The anchor is a logical slot, and so has the promotion switch decoding on.
#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn a_promotion_with_no_slots_does_not_leave_decoding_on() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    wait_until("b has its anchor", || b.own_slot_names() == ["slotguard_anchor"]);

    b.take_over_from(&a);

    b.wait_for_log("slotguard is recording");
    wait_level(&b, "replica");
}

#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn a_slot_that_has_been_invalidated_keeps_its_name_when_decoding_goes_off() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.reload(&[("idle_replication_slot_timeout", "1s")]);
    wait_until("the server has invalidated the slot", || {
        a.sql("checkpoint");
        a.get("select invalidation_reason is not null from pg_replication_slots where slot_name = 's'")
    });
    wait_level(&b, "replica");

    b.take_over_from(&a);

    b.wait_reason("s", "invalidated");
    assert_eq!(b.slot_names(), ["s"]);
}

#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn decoding_stays_on_for_a_slot_that_a_promoted_node_has_no_room_for() {
    let cluster = Cluster::new();
    let b = promoted_with_no_room(&cluster);
    // Its slot comes and goes, and asks the checkpointer to switch decoding off.
    b.sql("repack (concurrently) t");
    b.sql("checkpoint");

    b.sql("select pg_drop_replication_slot(name) from unnest('{x,y}'::text[]) name");

    b.wait_ready("s");
    assert_eq!(b.consume("s"), Vec::from_iter(1..=20));
    b.wait_released("s");
    b.drop_slot("s");
    wait_level(&b, "replica");
}

#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn decoding_stays_on_through_the_restart_that_makes_room() {
    let cluster = Cluster::new();
    let b = promoted_with_no_room(&cluster);
    b.configure(&[("max_replication_slots", "10")]);

    b.stop(Shutdown::Fast);
    b.start();

    b.wait_ready("s");
    assert_eq!(b.consume("s"), Vec::from_iter(1..=20));
    b.wait_for_log("slotguard is recording");
    b.restart();
    assert_eq!(b.get::<String>("show wal_level"), "replica");
}

/// With nothing to redo the startup process calls no hook but the log's, and that only if the line is logged.
#[test]
#[cfg_attr(not(feature = "since-19"), ignore = "needs decoding on demand")]
fn decoding_stays_on_through_a_promotion_with_nothing_to_redo() {
    for level in ["warning", "fatal"] {
        let cluster = Cluster::new();
        let (a, b) = pair_with_no_room(&cluster);
        a.stop(Shutdown::Fast);
        wait_until("b has replayed all that it received", || {
            b.get("select pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()")
        });
        b.configure(&[("log_min_messages", level)]);
        b.restart();
        b.promote();
        b.write(11..=20);

        b.sql("select pg_drop_replication_slot(name) from unnest('{x,y}'::text[]) name");

        b.wait_ready("s");
        assert_eq!(b.consume("s"), Vec::from_iter(1..=20), "at {level}");
        assert_eq!(b.log().contains("redo is not required"), level == "warning");
    }
}
