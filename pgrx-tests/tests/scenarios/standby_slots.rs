//! A slot that a user has made on a standby stays the user's through the promotion.

use slotguard_tests::{Cluster, Confirm, wait_until};

use crate::fixtures::{call_unrecorded, create_standby_slot, create_unrecorded, guarded_pair, sync};
use crate::held_fixtures::{assert_held, consume_once_admitted};

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_users_slot_streams_past_the_fork_before_the_worker_looks() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    a.create_slot("guarded");
    b.wait_ready("guarded");
    create_standby_slot(&b, &a);
    let mut consumer = b.consumer("s").confirming(Confirm::Commits).start();
    a.write(1..=10);
    consumer.read_through(10);

    let hung = b.worker().pause_when_idle();
    b.take_over_from(&a);
    b.write(11..=20);
    consumer.read_through(20);
    let confirmed = format!(
        "select exists (select from pg_stat_replication where flush_lsn >= '{}')",
        consumer.position()
    );
    wait_until("the walsender has the confirmation", || b.get(&confirmed));
    hung.resume();

    assert_eq!(consume_once_admitted(&b, "guarded"), Vec::from_iter(1..=20));
    b.wait_dropped("slotguard_anchor");
    let before = consumer.close();
    b.write([21]);
    b.compare(&[&before, &b.consume("s")]).assert_exact();
}

/// The user's slot is further on, so the consumer from the old primary would skip rows with it.
#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_users_slot_with_a_recorded_name_is_held_and_gives_way_once_it_is_dropped() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("wal_level", "logical").start();
    let b = cluster.standby("b", &a);
    create_standby_slot(&b, &a);
    a.create_slot("s");
    a.write(1..=10);
    sync(&b, &a);
    b.sql("select from pg_logical_slot_get_changes('s', null, null)");

    b.take_over_from(&a);

    assert!(b.consumer("s").try_start().is_err(), "the primary's consumer got the user's slot");
    assert_held(&b, "s", &["name_clash"]);
    b.drop_slot("s");
    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter(1..=10));
}

#[test]
fn a_former_primarys_slot_that_was_never_recorded_is_not_taken_for_a_users() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let _worker = a.worker().pause_when_idle();
    create_unrecorded(&a, "late");
    create_unrecorded(&a, "forgotten");
    b.catch_up(&a);
    a.kill();
    b.promote();
    b.create_slot("late");

    a.follow(&b);
    a.start();

    a.wait_ready("late");
    a.wait_dropped("forgotten");
    assert_eq!(a.confirmed_flush("late"), b.confirmed_flush("late"));
}

/// Until its tag is rewritten, a restart of the primary would take the slot for one that no record names.
#[test]
fn a_new_slot_is_not_vouched_for_until_its_tag_says_that_it_is_recorded() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let worker = a.worker().pause_when_idle();
    create_unrecorded(&a, "late");
    a.arm("tag_write", "eio");
    drop(worker);

    b.wait_reason("late", "creating");

    a.disarm("tag_write");
    b.wait_ready("late");
}

#[test]
fn a_slot_that_is_made_while_the_worker_writes_others_tags_is_recorded_with_its_position() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("max_replication_slots", "70").start();
    let b = cluster.node("b").standby_of(&a).set("max_replication_slots", "70").start();
    a.create_slot("s");
    b.wait_ready("s");
    let worker = a.worker().pause_when_idle();
    call_unrecorded(
        &a,
        "pg_create_logical_replication_slot('s' || n, 'test_decoding') from generate_series(1, 60) n",
    );
    a.arm("tag_write", "slow");
    drop(worker);
    a.wait_hit("tag_write");

    create_unrecorded(&a, "second");

    b.wait_ready("second");
}
