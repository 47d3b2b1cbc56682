//! A wait at the barrier shows, does its consumer no harm, and ends when it should.
//!
//! Depends on the major: the names of wait events, and how a process sleeps on a condition variable.

use std::time::{Duration, Instant};

use slotguard_tests::{Cluster, Confirm, Consumer, Lsn, Node, Shutdown, holds_for, wait_until};

use crate::barrier_fixtures::*;
use crate::fixtures::sync;

const HOLDING_BACK: &str = "slotguard.barrier is holding back";
const TIMED_OUT: &str = "slotguard.barrier_timeout has passed";
const GET_CHANGES: &str =
    "select * from pg_logical_slot_get_changes('s', null, null, 'skip-empty-xacts', 'on')";

/// A primary whose barrier names a standby that does not exist, with key 1 waiting in slot `s`.
#[track_caller]
fn barred(cluster: &Cluster) -> Node {
    let a = cluster.node("a").set("slotguard.barrier", "b").start();
    a.create_slot("s");
    a.write([1]);
    a
}

#[track_caller]
fn held_consumer(a: &Node) -> Consumer {
    let mut consumer = a.consumer("s").confirming(Confirm::Everything).start();
    assert_still_withheld(a, &mut consumer, 1);
    consumer
}

#[track_caller]
fn assert_nothing_lost(a: &Node) {
    a.reload(&[("slotguard.barrier", "")]);
    a.compare(&[&a.consume("s")]).assert_exact();
}

#[test]
fn a_wait_shows_in_the_views_and_in_one_warning_that_names_the_standbys() {
    let cluster = Cluster::new();
    let (a, b, link) = linked_pair(&cluster, "b");
    let mut consumer = a.consumer("s").start();
    cut_off(&b, &a, &link);
    a.reload(&[("slotguard.barrier", "b, gone")]);
    let (logged, stop) = (a.log().len(), a.flush_wal());
    stop_at(&b, &a, &link, stop);
    assert_withheld(&a, &mut consumer, 1);
    wait_standing(&a, "b", (true, true, "counts"));
    wait_standing(&a, "gone", (false, true, "is not connected"));
    let row = a.sql("select * from slotguard.standbys where name = 'b'").remove(0);
    assert_eq!(row.get::<Lsn>("flush_lsn"), stop);
    assert_eq!(
        row.get::<i32>("pid"),
        a.get("select pid from pg_stat_replication where application_name = 'b'")
    );

    consumer.read_for(Duration::from_millis(1500));

    wait_until("the wait is reported", || a.log_since(logged).contains(HOLDING_BACK));
    let log = a.log_since(logged);
    let warnings: Vec<&str> = log.lines().filter(|line| line.contains(HOLDING_BACK)).collect();
    assert!(warnings.len() <= 1, "{warnings:#?}");
    let words = ["WARNING", "slot \"s\"", "standby \"gone\" is not connected"];
    assert!(words.iter().all(|word| warnings[0].contains(word)), "{warnings:#?}");
    assert!(a.get::<bool>("select barrier_stalled_since < now() from slotguard.stats"));

    link.open();
    a.reload(&[("slotguard.barrier", "b")]);
    consumer.read_through(1);
    wait_standing(&a, "b", (true, false, "counts"));
    wait_until("the stall is over", || a.get("select barrier_stalled_since is null from slotguard.stats"));
    assert!(a.get::<bool>("select barrier_waits > 0 and barrier_wait_ms >= 1000 from slotguard.stats"));
}

#[test]
fn the_warning_says_how_far_a_lagging_standby_has_come() {
    let cluster = Cluster::new();
    let (a, b, link) = linked_pair(&cluster, "b");
    cut_off(&b, &a, &link);
    let stop = a.flush_wal();
    stop_at(&b, &a, &link, stop);
    a.write([1]);

    let mut call = a.spawn(GET_CHANGES);

    wait_until("the client is warned", || !call.notices().is_empty());
    let warning = &call.notices()[0];
    assert_eq!(warning.severity, "WARNING");
    assert!(warning.message.contains(&format!("standby \"b\" has flushed only up to {stop}")), "{warning}");
    b.kill();
    wait_standing(&a, "b", (false, true, "has disconnected"));
}

/// Either side may be the one that asks whether the other is still there.
#[test]
fn no_consumer_times_out_while_it_is_held() {
    const TIMEOUT: Duration = Duration::from_secs(3);
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let z = cluster.subscriber("z");
    z.reload(&[("wal_receiver_timeout", "2s")]);
    a.publish();
    a.create_slot("s");
    let subscription = z.subscribe("sub", &a, "copy_data = false");
    subscription.catch_up(&a);
    // For new sessions alone: the subscriber's walsender would send no keepalive of its own in time.
    a.sql("alter database postgres set wal_sender_timeout = '3s'");
    a.reload(&[("slotguard.barrier", "b")]);
    a.write([1]);
    let mut consumer = held_consumer(&a);
    let walsender = a.slot("sub").holder.expect("the subscriber is connected");
    wait_at_barrier(&a, walsender);

    consumer.read_for(TIMEOUT + Duration::from_secs(1));

    assert!(z.keys().is_empty());
    a.reload(&[("slotguard.barrier", "")]);
    consumer.read_through(1);
    subscription.catch_up(&a);
    assert_eq!(a.slot("sub").holder, Some(walsender));
    assert!(!z.log().contains("due to timeout") && !a.log().contains("replication timeout"));
}

#[test]
fn a_consumer_that_has_fallen_silent_still_times_out() {
    let cluster = Cluster::new();
    let a = barred(&cluster);
    let _silent = held_consumer(&a);

    a.reload(&[("wal_sender_timeout", "300ms")]);

    a.wait_for_log("terminating walsender process due to replication timeout");
    a.wait_released("s");
}

#[test]
fn what_a_held_consumer_confirms_is_heard() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    let mut consumer = a.consumer("s").start();
    consumer.read_all();
    a.reload(&[("slotguard.barrier", "b")]);
    assert_withheld(&a, &mut consumer, 1);

    let confirmed = consumer.confirm_all();

    assert_eq!(a.confirmed_flush("s"), confirmed);
}

#[test]
fn a_disconnect_frees_the_slot() {
    let cluster = Cluster::new();
    let a = barred(&cluster);

    held_consumer(&a).close();
    assert!(a.slot("s").holder.is_none());
    let mut call = a.spawn(GET_CHANGES);
    assert_unanswered(&a, &mut call);
    drop(call);
    a.wait_released("s");

    assert_nothing_lost(&a);
}

#[test]
fn copy_done_ends_the_stream_and_lets_nothing_out() {
    let cluster = Cluster::new();
    let (a, b, link) = linked_pair(&cluster, "b");
    let mut consumer = a.consumer("s").confirming(Confirm::Everything).start();
    cut_off(&b, &a, &link);
    // The record in hand is one that leaves the moment that it is decoded.
    let end: Lsn = a.get("select pg_logical_emit_message(false, 'p', 'held')");
    a.write([1]);
    stop_at(&b, &a, &link, just_before(end));
    read_to_barrier(&a, &mut consumer);

    consumer.end_stream();

    assert!(consumer.changes().is_empty() && consumer.furthest() < end);
    assert!(a.slot("s").holder.is_none() && consumer.walsender().is_alive());
    link.open();
    let mut consumer = a.consumer("s").start();
    consumer.read_through(1);
    assert!(consumer.changes()[0].text.ends_with("held"));
}

#[test]
fn a_cancel_loses_nothing() {
    let cluster = Cluster::new();
    let (a, b, link) = linked_pair(&cluster, "b");
    // A call that is cancelled after it has decoded key 1 must not count that as delivered.
    a.write([1]);
    cut_off(&b, &a, &link);
    a.write([2]);

    for sql in [GET_CHANGES, "select pg_replication_slot_advance('s', pg_current_wal_flush_lsn())"] {
        let mut call = a.spawn(sql);
        assert_unanswered(&a, &mut call);
        call.cancel();
        assert_eq!(call.finish().expect_err("it is cancelled").sqlstate(), "57014");
        // The same session is held again.
        let timed = call.into_client().try_sql(format!("set statement_timeout = 100; {sql}"));
        assert_eq!(timed.expect_err("it times out").sqlstate(), "57014");
    }
    let mut consumer = a.consumer("s").start();
    assert_still_withheld(&a, &mut consumer, 2);
    consumer.cancel();
    assert_eq!(consumer.read_to_error().sqlstate(), "57014");
    consumer.close();

    assert_nothing_lost(&a);
}

#[test]
fn a_reload_takes_effect_during_the_wait() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.create_slot("streamed");
    let mut consumer = a.consumer("streamed").start();
    let ways = [
        ("slotguard.barrier", ""),
        ("slotguard.slots", "other"),
        ("slotguard.enabled", "off"),
        ("slotguard.barrier_timeout", "1ms"),
    ];

    for (key, way) in (1..).zip(ways) {
        a.reload(&[("slotguard.barrier", "b"), ("slotguard.slots", "%"), ("slotguard.enabled", "on")]);
        assert_withheld(&a, &mut consumer, key);
        let mut call = a.spawn(GET_CHANGES);
        assert_unanswered(&a, &mut call);

        a.reload(&[way]);

        consumer.read_through(key);
        assert_eq!(call.finish().expect("the call ends well").len(), 3, "{way:?}");
    }
}

#[test]
fn a_fast_shutdown_is_not_held_up() {
    let cluster = Cluster::new();
    let a = barred(&cluster);
    a.create_slot("called");
    let mut consumer = held_consumer(&a);
    let mut call = a.spawn("select pg_logical_slot_get_changes('called', null, null)");
    assert_unanswered(&a, &mut call);

    a.request_stop(Shutdown::Fast);

    a.wait_stopped(Duration::from_secs(10));
    assert!(consumer.read_to_error().is_disconnect() && consumer.keys().is_empty());
    assert!(call.finish().expect_err("the server has gone").is_disconnect());
    assert!(a.log().contains("database system is shut down"));
    a.start();
    assert_nothing_lost(&a);
}

#[test]
fn a_shutdown_with_the_standby_there_delivers_everything() {
    let cluster = Cluster::new();
    let (a, b, _link) = linked_pair(&cluster, "b");
    let mut consumer = a.consumer("s").confirming(Confirm::Everything).start();
    consumer.read_all();
    a.write(1..=20);
    sync(&b, &a);

    a.request_stop(Shutdown::Fast);

    consumer.read_to_error();
    a.wait_stopped(Duration::from_secs(10));
    assert_eq!(consumer.keys(), Vec::from_iter(1..=20));
}

#[test]
fn barrier_timeout_lets_consumers_go_on_until_the_quorum_is_back() {
    const TIMEOUT: Duration = Duration::from_millis(400);
    let cluster = Cluster::new();
    let (a, b, link) = linked_pair(&cluster, "b");
    let mut consumer = a.consumer("s").start();
    let marks = || -> (bool, bool) {
        let row = a.sql("select barrier_timed_out, barrier_timed_out_since is not null from slotguard.standbys, slotguard.stats").remove(0);
        (row.at(0), row.at(1))
    };
    let timeouts = || a.get::<usize>("select barrier_timeouts from slotguard.stats");

    for round in 1..=2 {
        a.reload(&[("slotguard.barrier_timeout", "1h")]);
        sync(&b, &a);
        consumer.read_all();
        let began = Instant::now();
        link.close();
        a.reload(&[("slotguard.barrier_timeout", "400ms")]);
        a.write([round as i64]);
        consumer.read_through(round as i64);
        assert!(began.elapsed() >= TIMEOUT / 2);

        // With this, a consumer that had to wait anew would never come through.
        a.reload(&[("slotguard.barrier_timeout", "1h")]);
        consumer.read_all();
        a.connect_replication().sql(format!("CREATE_REPLICATION_SLOT s{round} LOGICAL test_decoding"));
        holds_for(A_WHILE, "the views show the timeout", || marks() == (true, true));
        assert_eq!((timeouts(), a.log().matches(TIMED_OUT).count()), (round, round));

        link.open();
        wait_until("the barrier is in force again", || marks() == (false, false));
    }
    a.wait_for_log("slotguard.barrier is in force again");
    link.close();
    assert_withheld(&a, &mut consumer, 3);
}

#[test]
fn barrier_timeout_does_not_weaken_what_the_functions_promise() {
    let cluster = Cluster::new();
    let a = barred(&cluster);
    a.reload(&[("slotguard.barrier_timeout", "1ms")]);
    assert_eq!(a.consume("s"), [1]);

    for call in ["sync('100ms')", "create_slot('s2', 'test_decoding', timeout => '100ms')"] {
        let error = a.try_sql(format!("select slotguard.{call}")).expect_err(call);
        assert_eq!(error.sqlstate(), "57014", "{error}");
    }
    assert_eq!(a.slot_names(), ["s"]);
}
