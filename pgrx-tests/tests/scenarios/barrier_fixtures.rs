//! What the scenarios of the barrier and of the fork share.

use std::time::Duration;

use slotguard_tests::{Cluster, Consumer, Link, Lsn, Node, Pending, Process, Row, holds_for, wait_for};

use crate::fixtures::sync;

/// How long something is watched not to happen, once its cause is known to be in place.
pub const A_WHILE: Duration = Duration::from_millis(100);

pub const BARRIER_WAIT: &str = if cfg!(feature = "since-17") { "SlotguardBarrier" } else { "Extension" };

/// A primary `a` with this barrier, its standby `b` behind an open link, and a test_decoding slot `s`
/// that is ready on `b`. Slots whose names begin with another letter are not guarded.
#[track_caller]
pub fn linked_pair(cluster: &Cluster, barrier: &str) -> (Node, Node, Link) {
    let a = cluster.node("a").set("slotguard.barrier", barrier).set("slotguard.slots", "s%").start();
    let (b, link) = cluster.linked_standby("b", &a);
    a.create_slot("s");
    b.wait_ready("s");
    (a, b, link)
}

/// Gives the standby all that there is, and nothing from then on.
#[track_caller]
pub fn cut_off(standby: &Node, primary: &Node, link: &Link) {
    sync(standby, primary);
    link.close();
}

/// Gives the standby the WAL before `position` and no more, and waits until the primary knows.
#[track_caller]
pub fn stop_at(standby: &Node, primary: &Node, link: &Link, position: Lsn) {
    link.pass_to(position);
    let name = standby.name();
    wait_for(&format!("{name} has flushed exactly up to {position}"), || {
        let flushed = flushed(primary, name);
        if flushed == Some(position) { Ok(()) } else { Err(flushed) }
    });
}

/// As the server itself shows it.
#[track_caller]
pub fn flushed(primary: &Node, application: &str) -> Option<Lsn> {
    primary.get(format!(
        "select max(flush_lsn) from pg_stat_replication where application_name = '{application}'"
    ))
}

/// Within the record that ends at `end`, however much padding that has.
pub fn just_before(end: Lsn) -> Lsn {
    Lsn(end.0 - 8)
}

/// The `Err` is the wait event that shows instead.
#[track_caller]
pub fn at_barrier(node: &Node, process: Process) -> Result<(), Option<String>> {
    let event: Option<String> =
        node.get(format!("select wait_event from pg_stat_activity where pid = {}", process.pid()));
    if event.as_deref() == Some(BARRIER_WAIT) { Ok(()) } else { Err(event) }
}

#[track_caller]
pub fn wait_at_barrier(node: &Node, process: Process) {
    wait_for("the process waits at the barrier", || at_barrier(node, process));
}

/// Waits until the consumer is held, and reads all that it has been sent.
#[track_caller]
pub fn read_to_barrier(node: &Node, consumer: &mut Consumer) {
    wait_for("the consumer waits at the barrier", || {
        at_barrier(node, consumer.walsender()).inspect_err(|_| consumer.read_for(A_WHILE / 10))
    });
    consumer.read_for(A_WHILE);
    let seen = consumer.keepalives().len();
    consumer.request_keepalive();
    consumer.read_until("a keepalive comes", |consumer| consumer.keepalives().len() > seen);
}

/// Commits `key`, and sees that the consumer does not get it.
#[track_caller]
pub fn assert_withheld(node: &Node, consumer: &mut Consumer, key: i64) {
    node.write([key]);
    assert_still_withheld(node, consumer, key);
}

#[track_caller]
pub fn assert_still_withheld(node: &Node, consumer: &mut Consumer, key: i64) {
    read_to_barrier(node, consumer);
    assert!(!consumer.keys().contains(&key), "key {key} has passed the barrier");
}

#[track_caller]
pub fn assert_unanswered(node: &Node, statement: &mut Pending) {
    wait_at_barrier(node, statement.backend());
    holds_for(A_WHILE, "the statement is unanswered", || !statement.has_replied());
}

/// The row of `slotguard.standbys`, as `counts`, `awaited` and `detail`.
#[track_caller]
pub fn wait_standing(primary: &Node, name: &str, expected: (bool, bool, &str)) {
    wait_for(&format!("{name} stands as {expected:?}"), || {
        let rows = primary.sql(format!("select * from slotguard.standbys where name = '{name}'"));
        let is_as_expected = |row: &Row| {
            (row.get("counts"), row.get("awaited"), row.get::<String>("detail").as_str()) == expected
        };
        if !rows.is_empty() && rows.iter().all(is_as_expected) { Ok(()) } else { Err(rows) }
    });
}
