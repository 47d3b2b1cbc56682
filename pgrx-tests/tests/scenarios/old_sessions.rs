//! A session remembers the horizon that it last worked out, and prunes by it unasked. One that was on
//! the standby before the slot's horizon arrived must not remove the slot's catalog after promotion.

use slotguard_tests::{Client, Cluster, Node, Sink};

use crate::fixtures::sync;

/// Its first rows need catalog rows that are dead, on pages so full that a reader will prune them.
fn make_old_slot(a: &Node) {
    a.create_slot("s");
    a.write(1..=5);
    a.churn_catalog();
    a.sql("vacuum full pg_class");
}

/// Coming by dead catalog rows makes a session work out the horizon.
fn open_session(b: &Node) -> Client {
    let mut session = b.connect();
    session.sql("select from t, pg_replication_slots");
    session
}

fn fail_over(a: &Node, b: &Node, mut old: Client) {
    b.wait_ready("s");
    a.churn_catalog();
    sync(b, a);
    b.take_over_from(a);
    old.sql("insert into t values (6); select count(relpages) from pg_class");

    let verdict = Sink::new("s").judge(b);
    assert!(verdict.is_exact(), "{verdict:?}");
}

#[test]
fn a_session_from_before_the_first_record_spares_the_catalog() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    make_old_slot(&a);
    a.sql("select slotguard.sync()");
    a.arm("record_write", "eio");
    let b = cluster.node("b").standby_of(&a).create();
    b.start();
    b.disarm("record_write");
    let old = open_session(&b);
    a.disarm("record_write");
    b.wait_covered();
    fail_over(&a, &b, old);
}

#[test]
fn a_session_from_before_the_slot_was_guarded_spares_the_catalog() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("slotguard.slots", "").start();
    let b = cluster.standby("b", &a);
    make_old_slot(&a);
    // Until then the standby sets no hint bits, and so takes no row for dead.
    b.restartpoint(&a);
    let old = open_session(&b);
    a.sql("select slotguard.enable_failover('s')");
    fail_over(&a, &b, old);
}
