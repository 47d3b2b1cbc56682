//! A subscriber confirms to its publisher what its quorum has flushed: no more, and without delay.
//!
//! Depends on the major: what an apply worker sends and when, and how it is woken.

use std::time::Duration;

use slotguard_tests::{Cluster, Link, Node, Shutdown, Signal, wait_until, wait_within};

use crate::lease_fixtures::SHORT_WINDOW;
use crate::subscriber_fixtures::*;

const NO_COPY: &str = "copy_data = false";

/// `a` subscribes to `p` with these options, and its member `b` has just been cut off.
#[track_caller]
fn cut_off(cluster: &Cluster, settings: &[(&str, &str)], options: &str) -> (Node, Node, Node, Link) {
    let p = plain_publisher(cluster);
    let (a, b, link) = subscriber_pair(cluster, ["a", "b"], settings);
    a.subscribe("s", &p, options);
    p.write(1..=3);
    apply_all(&a, &p);
    b.catch_up(&a);
    link.close();
    (p, a, b, link)
}

/// Such a subscriber logs nothing for logical decoding.
#[test]
fn a_subscriber_with_wal_level_replica_gets_again_what_its_standby_lacked() {
    let cluster = Cluster::new();
    let (p, a, b, _link) = cut_off(&cluster, &[("wal_level", "replica")], NO_COPY);
    p.write(4..=6);
    apply_all_unconfirmed(&a, &p);
    a.kill();
    b.promote();

    assert_carries_on(&b, &p);
}

#[test]
fn without_barrier_subscriptions_the_same_failover_loses_rows() {
    let cluster = Cluster::new();
    let (p, a, b, _link) = cut_off(&cluster, &[], NO_COPY);
    p.write(4..=6);
    let end = apply_all_unconfirmed(&a, &p);
    a.reload(&[("slotguard.barrier_subscriptions", "off")]);
    p.wait_confirmed("s", end);
    a.kill();
    b.promote();

    b.subscription("s").catch_up(&p);
    assert_eq!(b.keys(), [1, 2, 3]);
}

fn a_streamed_transaction_comes_again(streaming: &str) {
    let cluster = Cluster::new();
    let (p, a, b, _link) = cut_off(&cluster, &[], &format!("{NO_COPY}, streaming = {streaming}"));
    p.reload(&[("logical_decoding_work_mem", "64kB")]);
    p.sql("insert into t select generate_series(4, 3000)");
    apply_all_unconfirmed(&a, &p);
    wait_until("it was streamed", || p.get("select stream_txns > 0 from pg_stat_replication_slots"));
    a.kill();
    b.promote();

    assert_carries_on(&b, &p);
}

#[test]
fn a_transaction_that_was_streamed_to_a_file_comes_again() {
    a_streamed_transaction_comes_again("on");
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs parallel apply")]
fn a_transaction_that_a_parallel_worker_applied_comes_again() {
    a_streamed_transaction_comes_again("parallel");
}

#[test]
fn a_prepare_that_the_standby_lacked_comes_again() {
    let cluster = Cluster::new();
    let (p, a, b, _link) = cut_off(&cluster, &[], &format!("{NO_COPY}, two_phase = on"));
    p.sql("begin; insert into t values (4); prepare transaction 'late'");
    apply_all_unconfirmed(&a, &p);
    assert_eq!(a.get::<i64>("select count(*) from pg_prepared_xacts"), 1);
    a.kill();
    b.promote();
    p.sql("commit prepared 'late'");

    assert_carries_on(&b, &p);
}

/// The worker's own turn comes once a second, and it repeats its status once an hour.
#[test]
fn a_synchronous_commit_on_the_publisher_waits_for_the_subscribers_standby_and_no_longer() {
    let cluster = Cluster::new();
    let options = format!("{NO_COPY}, synchronous_commit = local");
    let (p, a, _b, link) = cut_off(&cluster, &[], &options);
    a.reload(&[("wal_receiver_status_interval", "1h")]);
    // After a reload, commits would wait only once the checkpointer had noticed.
    p.configure(&[("synchronous_standby_names", "s")]);
    p.restart();
    let mut commit = p.spawn("insert into t values (4)");
    wait_until("the row is applied and held", || a.keys().contains(&4) && is_holding(&a));
    a.wait_for_log("holding back the confirmations of subscription \"s\"");
    assert!(!commit.is_done());
    link.open();
    commit.finish().unwrap();

    let mut commits =
        p.spawn("do 'begin for id in 5..44 loop insert into t values (id); commit; end loop; end'");
    wait_within(Duration::from_secs(20), "40 commits take far less than a second each", || commits.is_done());
    commits.finish().unwrap();
    wait_until("nothing is held", || !is_holding(&a));
}

#[test]
fn a_held_confirmation_neither_delays_the_publishers_shutdown_nor_escapes_by_it() {
    let cluster = Cluster::new();
    let (p, a, _b, link) = cut_off(&cluster, &[], NO_COPY);
    p.write(4..=6);
    let end = apply_all_unconfirmed(&a, &p);
    p.request_stop(Shutdown::Fast);
    p.wait_stopped(Duration::from_secs(15));
    p.start();
    apply_all_unconfirmed(&a, &p);
    assert!(p.confirmed_flush("s") < end);

    link.open();
    p.wait_confirmed("s", end);
}

#[test]
fn barrier_timeout_ends_the_wait_for_a_list() {
    let cluster = Cluster::new();
    let (p, a, _b, _link) = cut_off(&cluster, &[("slotguard.barrier", "b")], NO_COPY);
    p.write(4..=6);
    let end = apply_all_unconfirmed(&a, &p);
    a.reload(&[("slotguard.barrier_timeout", "100ms")]);

    p.wait_confirmed("s", end);
    assert_eq!(a.get::<i64>("select barrier_timeouts from slotguard.stats"), 1);
}

#[test]
fn a_node_in_doubt_starts_a_new_subscription_and_an_old_one_only_once_it_is_accepted() {
    let cluster = Cluster::new();
    let (p, a, b, _link) = cut_off(
        &cluster,
        &[SHORT_WINDOW, ("wal_level", "replica")],
        &format!("{NO_COPY}, disable_on_error = true"),
    );
    p.write(4..=6);
    p.wait_confirmed("s", apply_all(&a, &p));
    a.kill();
    b.promote();
    b.wait_for_log("may lack transactions that subscription \"s\" has confirmed");
    // Neither an update of its row nor a restart makes it a new subscription.
    b.subscription("s").point_at(&p);
    b.restart();

    let other = b.create_database("other");
    let new = other.subscribe("new", &p, "");
    p.write([7]);
    new.wait_synced(&p);
    new.catch_up(&p);
    assert_eq!(other.keys(), p.keys());
    assert_eq!(b.keys(), [1, 2, 3]);

    b.accept_failover();
    b.subscription("s").catch_up(&p);
    assert_eq!(b.keys(), [1, 2, 3, 7]);
}

/// A new apply worker starts where the last one had got to, flushed or not, and confirms that at once.
#[test]
fn a_crash_just_after_a_reconnection_loses_nothing() {
    let cluster = Cluster::new();
    let p = plain_publisher(&cluster);
    // None of these may flush the WAL in the WAL writer's place.
    let quiet = [("slotguard.enabled", "off"), ("autovacuum", "off"), ("bgwriter_lru_maxpages", "0")];
    let a = quiet.iter().fold(cluster.node("a"), |node, (name, value)| node.set(name, value)).start();
    let subscription = a.subscribe("s", &p, NO_COPY);
    p.wait_confirmed("s", apply_all(&a, &p));
    let _paused = a.backend("walwriter").pause_when_idle();
    p.write(1..=3);
    let end = p.flush_wal();
    subscription.catch_up(&p);
    p.backend("walsender").signal(Signal::TERM);
    p.wait_confirmed("s", end);
    a.kill();
    a.start();

    assert_carries_on(&a, &p);
}
