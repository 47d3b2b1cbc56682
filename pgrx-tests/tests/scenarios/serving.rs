//! A consumer reads a guarded slot on a standby, and its confirmations move the primary's.

use slotguard_tests::{Cluster, Confirm, Sink, wait_until};

use crate::barrier_fixtures::A_WHILE;
use crate::fixtures::{sync, wait_copy_current};
use crate::lease_fixtures::findings;
use crate::serving_fixtures::*;

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_consumer_goes_from_node_to_node_and_gets_each_row_once() {
    let cluster = Cluster::new();
    let (a, b, c) = serving_trio(&cluster, &[]);
    let mut deliveries = Vec::new();
    for (round, node) in (0..).zip([&b, &c, &a, &c, &b, &a]) {
        // It names no position, so only the slot says where it goes on.
        let mut consumer = node.consumer("s").start();
        pass(&a, &mut consumer, round * 10 + 1..=round * 10 + 10);
        consumer.confirm(consumer.position());
        consumer.end_stream();
        assert_eq!(a.confirmed_flush("s"), consumer.position(), "after {}", node.name());
        deliveries.extend(consumer.keys());
    }
    a.compare(&[&deliveries]).assert_exact();
    for standby in [&b, &c] {
        wait_copy_current(standby, &a, "s");
        assert_eq!(findings(standby, "serving"), "");
    }
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_standby_that_lags_starts_where_the_primarys_slot_stands() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    b.sql("select pg_wal_replay_pause()");
    a.write(1..=10);
    assert_eq!(a.consume("s"), Vec::from_iter(1..=10));

    let mut consumer = b.consumer("s").start();
    b.sql("select pg_wal_replay_resume()");
    pass(&a, &mut consumer, 11..=12);

    assert_eq!(consumer.keys(), [11, 12]);
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn vacuum_of_the_catalog_neither_ends_the_stream_nor_is_held_back() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    assert_eq!(b.get::<String>("show hot_standby_feedback"), "off");
    let catalog_xmin = || a.get::<i64>("select catalog_xmin from pg_replication_slots where slot_name = 's'");
    let mut consumer = b.consumer("s").confirming(Confirm::Everything).start();
    for round in 0..3 {
        // The walsender is behind by all that vacuum would have to remove.
        let walsender = consumer.walsender().pause_when_idle();
        a.write([2 * round + 1]);
        a.churn_catalog();
        b.catch_up(&a);
        walsender.resume();
        pass(&a, &mut consumer, 2 * round + 2..=2 * round + 2);

        let newest: i64 = a.get("select pg_current_xact_id()");
        wait_until("the primary's slot has let go of the catalog", || {
            a.running_xacts();
            consumer.read_for(A_WHILE);
            catalog_xmin() >= newest
        });
        sync(&b, &a);
        a.churn_catalog();
        b.catch_up(&a);
    }
    pass(&a, &mut consumer, 7..=7);
    assert_eq!(consumer.keys(), Vec::from_iter(1..=7));
    assert!(b.is_ready("s"));
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_standby_hands_out_nothing_that_its_sibling_lacks() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    let (c, link) = cluster.linked_standby("c", &a);
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=1);
    sync(&c, &a);
    link.close();

    let before = a.insert_lsn();
    a.write([2]);
    b.catch_up(&a);
    let seen = consumer.keepalives().len();
    consumer.request_keepalive();
    consumer.read_until("a keepalive comes", |consumer| consumer.keepalives().len() > seen);
    consumer.read_for(3 * A_WHILE);
    assert_eq!(consumer.keys(), [1]);
    assert!(consumer.furthest() <= before, "it has heard of {}", consumer.furthest());

    link.open();
    consumer.read_through(2);
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_copy_never_takes_a_position_beyond_the_wal() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=1);
    let beyond = slotguard_tests::Lsn(a.insert_lsn().0 + 100_000);

    consumer.confirm(beyond);
    a.wait_confirmed("s", beyond);
    consumer.close();

    assert!(b.confirmed_flush("s") <= b.replay_lsn() || !b.is_ready("s"));
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_prepared_transaction_comes_at_its_prepare_and_survives_the_failover() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[]);
    let b = cluster.standby("b", &a);
    a.sql("select pg_create_logical_replication_slot('s', 'test_decoding', twophase => true)");
    b.wait_ready("s");
    let mut sink = Sink::new("s");
    let start = a.insert_lsn();
    a.sql("begin; insert into t values (1); prepare transaction 'p'");
    wait_until("the PREPARE has come", || {
        sink.read_for(&b, A_WHILE).unwrap();
        sink.position() > start
    });

    a.kill();
    b.promote();
    b.sql("commit prepared 'p'");

    let verdict = sink.judge(&b);
    assert!(verdict.is_exact(), "{verdict:?}");
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_subscriber_switches_two_phase_on_through_a_standby() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[]);
    let (b, subscriber) = (cluster.standby("b", &a), cluster.subscriber("sub"));
    a.publish();
    a.sql("select pg_create_logical_replication_slot('s', 'pgoutput')");
    b.wait_ready("s");

    let subscription =
        subscriber.subscribe("s", &b, "create_slot = false, copy_data = false, two_phase = on");
    wait_until("two_phase is on", || {
        a.get("select two_phase from pg_replication_slots where slot_name = 's'")
    });
    a.sql("begin; insert into t values (1); prepare transaction 'p'");
    wait_until("the subscriber has prepared it", || {
        subscriber.get("select count(*) = 1 from pg_prepared_xacts")
    });
    a.sql("commit prepared 'p'");

    subscription.catch_up(&a);
    assert_eq!(subscriber.keys(), [1]);
    wait_consumed_on(&a, Some("b"));
}

#[test]
#[cfg_attr(not(feature = "since-17"), ignore = "needs the failover flag")]
fn a_slot_with_the_failover_flag_is_served_and_has_it_again_after_the_promotion() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[]);
    let b = cluster.standby("b", &a);
    a.sql("select pg_create_logical_replication_slot('s', 'test_decoding', failover => true)");
    b.wait_ready("s");
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=2);

    a.kill();
    b.promote();
    pass(&b, &mut consumer, 3..=4);

    assert!(b.get::<bool>("select failover from pg_replication_slots where slot_name = 's'"));
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_claim_is_no_synchronous_standby() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    let mut consumer = b.consumer("s").confirming(Confirm::Everything).start();
    a.reload(&[("synchronous_standby_names", "FIRST 1 (*)")]);
    pass(&a, &mut consumer, 1..=2);

    let state = "select sync_state from pg_stat_replication where application_name = 'slotguard for b'";
    wait_until("the claim stands aside", || a.get::<String>(state) == "async");
    assert_eq!(findings(&a, "barrier"), "");
}

#[test]
#[cfg_attr(not(feature = "since-17"), ignore = "needs synchronized_standby_slots")]
fn the_servers_own_barrier_holds_on_a_standby_too() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[("slotguard.barrier", "")]);
    let (b, c) = (cluster.standby("b", &a), cluster.node("c").standby_of(&a).physical_slot().start());
    a.reload(&[("synchronized_standby_slots", "c")]);
    a.sql("select pg_create_logical_replication_slot('s', 'test_decoding', failover => true)");
    b.wait_ready("s");
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=1);

    c.stop(slotguard_tests::Shutdown::Fast);
    a.write(2..=3);
    b.catch_up(&a);
    consumer.read_for(3 * A_WHILE);
    assert_eq!(consumer.keys(), [1]);

    c.start();
    consumer.read_through(3);
}
