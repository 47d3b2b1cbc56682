//! To serve consumers costs a standby nothing of what it is there for.

use slotguard_tests::{Cluster, Node, wait_until};

use crate::serving_fixtures::*;

fn claims(primary: &Node) -> i64 {
    primary.get("select count(consumed_on) from slotguard.status")
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_consumer_that_has_stopped_reading_holds_up_neither_replay_nor_a_promotion() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    let _stalled = b.consumer("s").start();
    a.sql("insert into t select generate_series(1, 20000)");
    wait_until("its socket is full", || {
        b.get("select exists (select from pg_stat_activity where wait_event ~* 'WalSenderWriteData')")
    });

    let drop = "select pg_terminate_backend(active_pid, 1000), pg_drop_replication_slot('s') from pg_replication_slots where slot_name = 's'";
    wait_until("the slot is dropped", || a.try_sql(drop).is_ok());

    b.wait_dropped("s");
    a.churn_catalog();
    b.catch_up(&a);
    b.take_over_from(&a);
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn claims_leave_the_last_walsender_to_others() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[("max_wal_senders", "4")]);
    for slot in ["second", "third"] {
        a.create_slot(slot);
        b.wait_ready(slot);
    }
    let mut consumers = ["s", "second"].map(|slot| b.consumer(slot).start());

    let refusal = b.consumer("third").try_start().err().expect("a claim has taken the last walsender");
    assert!(refusal.report().to_string().contains("last walsender"), "{refusal}");

    wait_until("the refused claim's walsender has exited", || {
        a.get("select count(*) = 3 from pg_stat_replication")
    });
    let other = a.connect_replication();
    wait_until("one claim gives way", || claims(&a) == 1);
    drop(other);
    a.write([1]);
    consumers.iter_mut().for_each(|consumer| consumer.read_through(1));
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_served_subscriber_is_synchronous_after_the_promotion() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[]);
    let (b, subscriber) = (cluster.standby("b", &a), cluster.subscriber("sub"));
    a.publish();
    a.create_slot_with("s", "pgoutput");
    b.wait_ready("s");
    b.reload(&[("synchronous_standby_names", "ANY 1 (b, s)")]);
    let options = "create_slot = false, copy_data = false, synchronous_commit = local";
    let subscription = subscriber.subscribe("s", &b, options);
    a.write([1]);
    subscription.catch_up(&a);
    let walsender = b.slot("s").holder.map(|process| process.pid());

    b.take_over_from(&a);

    b.sql("set synchronous_commit = on; insert into t values (2)");
    assert!(subscriber.keys().contains(&2));
    assert_eq!(b.slot("s").holder.map(|process| process.pid()), walsender);
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_lost_claim_is_logged_in_plain_text() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[]);
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=1);

    a.kill();

    b.wait_for_log("has lost its claim");
    let log = b.log();
    let line = log.lines().find(|line| line.contains("has lost its claim")).unwrap();
    assert!(line.contains("unexpectedly This probably means") && !line.contains('%'), "{line}");
}
