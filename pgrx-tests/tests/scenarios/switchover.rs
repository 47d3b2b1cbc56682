//! The primary's role can go back and forth any number of times, with no step by hand.

use slotguard_tests::{Cluster, Node, Shutdown, Workload, wait_until};

use crate::fixtures::{guarded_pair, sync, wait_copy_current};
use crate::wal_files::{move_on, wait_segment_removed, write_segments};

/// The steps of the runbook. The old primary is left stopped.
#[track_caller]
pub fn hand_over(old: &Node, new: &Node) {
    sync(new, old);
    wait_until("the standby is ready", || new.get("select slotguard.failover_ready()"));
    old.stop(Shutdown::Fast);
    new.promote();
}

#[track_caller]
pub fn rejoin(old: &Node, new: &Node) {
    old.follow(new);
    old.start();
    old.catch_up(new);
}

#[track_caller]
fn wait_pin_gone(standby: &Node) {
    standby.wait_dropped("slotguard_pin");
}

#[test]
fn a_clean_switchover_and_back_takes_the_old_slots_over_in_place() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("idle");
    a.create_slot("dropped");
    a.create_slot("remade");
    a.write(1..=5);
    let first = a.consume("s");
    a.write(6..=10);
    assert!(a.try_slot("slotguard_pin").is_some());

    hand_over(&a, &b);
    b.drop_slot("dropped");
    b.drop_slot("remade");
    let second = move_on(&b, "s");
    b.create_slot("remade");
    b.write(11..=15);
    b.churn_catalog();
    rejoin(&a, &b);

    a.wait_dropped("dropped");
    wait_pin_gone(&a);
    for slot in ["s", "idle", "remade"] {
        wait_copy_current(&a, &b, slot);
    }
    hand_over(&b, &a);
    rejoin(&b, &a);
    wait_pin_gone(&b);
    assert_eq!(a.slot_names(), ["idle", "remade", "s"]);
    a.compare(&[&first, &second, &a.consume("s")]).assert_exact();
    a.compare(&[&a.consume("idle")]).assert_exact();
    assert_eq!(a.consume("remade"), [11, 12, 13, 14, 15]);
}

#[test]
fn a_former_primary_holds_no_wal_that_the_slots_have_left_behind() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("dropped");
    let segments = write_segments(&a, 1..=2);
    hand_over(&a, &b);
    b.drop_slot("dropped");
    rejoin(&a, &b);

    move_on(&b, "s");

    wait_segment_removed(&a, &b, &segments[1]);
    assert!(a.is_ready("s"));
}

/// The old primary has written, and let a consumer confirm, WAL that the new one never had.
#[test]
fn a_crashed_primary_is_rewound_and_takes_the_role_back() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("dropped");
    a.create_slot("ahead");
    a.write(1..=3);
    let first = a.consume("s");
    write_segments(&a, 4..=6);
    sync(&b, &a);
    b.restartpoint(&a);
    b.stop(Shutdown::Fast);
    a.write(901..=905);
    a.consume("ahead");
    a.create_slot("diverged");
    a.reload(&[("slotguard.barrier", "ANY 1 (*)")]);
    a.kill();

    b.start();
    b.promote();
    b.accept_failover();
    b.reload(&[("slotguard.barrier", "ANY 1 (*)")]);
    b.drop_slot("dropped");
    b.write(7..=9);
    a.rewind(&b);
    a.start();

    let second = b.consume("s");
    b.write(10..=12);
    wait_copy_current(&a, &b, "s");
    wait_copy_current(&a, &b, "ahead");
    assert_eq!(a.slot_names(), ["ahead", "s"]);
    wait_pin_gone(&a);

    a.take_over_from(&b);
    b.rewind(&a);
    b.start();
    a.compare(&[&first, &second, &a.consume("s")]).assert_exact();
    assert_eq!(a.consume("ahead"), Vec::from_iter(1..=12));
    wait_copy_current(&b, &a, "s");
    wait_pin_gone(&b);
}

#[test]
fn check_names_the_physical_slot_that_a_former_primary_is_left_with() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).physical_slot().set("hot_standby_feedback", "on").start();
    a.create_slot("s");
    a.wait_slot("b", "has an xmin", |slot| slot.row.get::<Option<u32>>("xmin").is_some());
    let finding = || a.sql("select * from slotguard.check() where name = 'xmin'").remove(0);
    assert_eq!(finding().get::<String>("severity"), "ok");

    hand_over(&a, &b);
    rejoin(&a, &b);

    let leftover = finding();
    assert_eq!(leftover.get::<String>("severity"), "warning");
    assert!(leftover.get::<String>("message").starts_with("physical slot \"b\" is not in use"));
    a.sql(leftover.get::<String>("hint"));
    assert_eq!(finding().get::<String>("severity"), "ok");
    a.wait_ready("s");
}

/// Patroni starts a former leader as a standby, and promotes it once it has the lock again.
#[track_caller]
fn promote_straight_back(stop: impl Fn(&Node)) {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("idle");
    let mut delivered = Vec::new();

    for round in [0, 10] {
        a.write(round + 1..=round + 3);
        delivered.extend(move_on(&a, "s"));
        a.write(round + 4..=round + 6);
        a.churn_catalog();
        a.sql("select slotguard.sync()");
        stop(&a);
        a.write_file("standby.signal", "");
        a.start();
        a.promote();
        a.wait_ready("s");
        a.wait_ready("idle");
    }

    delivered.extend(a.consume("s"));
    a.compare(&[&delivered]).assert_exact();
    a.write([100]);
    wait_copy_current(&b, &a, "s");
    b.take_over_from(&a);
    assert_eq!(b.consume("s"), [100]);
    b.compare(&[&b.consume("idle")]).assert_exact();
}

#[test]
fn a_primary_restarted_as_a_standby_and_promoted_keeps_its_slots() {
    promote_straight_back(|node| node.stop(Shutdown::Fast));
}

#[test]
fn a_crashed_primary_started_as_a_standby_and_promoted_keeps_its_slots() {
    promote_straight_back(Node::kill);
}

#[test]
fn ten_switchovers_under_load_leave_equal_tables() {
    let cluster = Cluster::new();
    let mut primary = cluster.node("a").set("slotguard.barrier", "ANY 1 (*)").start();
    let mut standby = cluster.standby("b", &primary);
    let z = cluster.subscriber("z");
    primary.publish();
    primary.create_slot("idle");
    let subscription = z.subscribe("s", &primary, "");
    subscription.wait_synced(&primary);
    let mut acknowledged = Vec::new();

    for _ in 0..10 {
        let load = primary.start_load(Workload::default());
        load.wait_for_rows(20);
        subscription.catch_up(&primary);
        hand_over(&primary, &standby);
        acknowledged.extend(load.stop());
        subscription.point_at(&standby);
        rejoin(&primary, &standby);
        std::mem::swap(&mut primary, &mut standby);
    }

    subscription.catch_up(&primary);
    primary.compare(&[&z.keys()]).assert_exact();
    primary.compare(&[&primary.consume("idle")]).assert_exact();
    let keys = primary.keys();
    assert!(acknowledged.iter().all(|key| keys.contains(key)));
}
