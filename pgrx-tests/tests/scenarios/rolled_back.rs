//! The server sends a prepared transaction without its changes if it finds that it has been rolled back since. It learns
//! that from pg_xact, which is ahead of the barrier. A failover could lose the rollback, and the transaction then commit.
//!
//! Depends on the major: how decoding notices a rollback.

use slotguard_tests::{Cluster, Consumer, Node, Sink, wait_until};

use crate::barrier_fixtures::{A_WHILE, at_barrier, read_to_barrier};
use crate::lease_fixtures::{cut, leased_pair, wait_safe_to_promote};
use crate::serving_fixtures::serving_primary;

const NO_TIMEOUTS: [(&str, &str); 2] =
    [("slotguard.failover_window", "1h"), ("slotguard.standby_timeout", "1h")];
const INSERT: &str = "insert into t values (1)";
const SLOT: &str = "two_phase";

fn prepare(primary: &Node, standbys: &[&Node], work: &str) {
    primary.sql(format!(
        "select pg_create_logical_replication_slot('{SLOT}', 'test_decoding', twophase => true)"
    ));
    primary.sql(format!("begin; {work}; prepare transaction 'x'"));
    for standby in standbys {
        standby.catch_up(primary);
        standby.wait_ready(SLOT);
    }
}

fn has(consumer: &Consumer, words: &str) -> bool {
    consumer.changes().iter().any(|change| change.text.contains(words))
}

#[test]
fn a_prepared_transaction_whose_rollback_is_lost_is_delivered_whole() {
    is_delivered_whole(INSERT);
}

#[test]
fn so_is_one_whose_change_is_in_a_subtransaction() {
    is_delivered_whole(&format!("select pg_logical_emit_message(true, 'first', ''); savepoint p; {INSERT}"));
}

/// With the table in its caches, the server does not notice the rollback, and the wait lies within its transaction.
#[test]
fn a_reload_reaches_a_walsender_that_waits_before_a_prepare() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &NO_TIMEOUTS);
    a.reload(&[("default_text_search_config", "pg_catalog.english"), ("slotguard.barrier", "b")]);
    wait_until("b is no member", || {
        a.get("select not exists (select from slotguard.standbys where detail ~ 'is a member')")
    });
    prepare(&a, &[&b], "insert into t values (2)");
    a.sql("commit prepared 'x'");
    a.sql(format!("begin; {INSERT}; prepare transaction 'y'"));
    b.catch_up(&a);
    cut(&a, &link);
    a.sql("rollback prepared 'y'");
    let mut consumer = a.consumer(SLOT).start();
    read_to_barrier(&a, &mut consumer);
    assert!(!has(&consumer, "PREPARE TRANSACTION 'y'"));

    a.reload(&[("slotguard.barrier", "")]);

    consumer.read_until("the rollback arrives", |consumer| has(consumer, "ROLLBACK PREPARED 'y'"));
}

#[track_caller]
fn is_delivered_whole(work: &str) {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &NO_TIMEOUTS);
    prepare(&a, &[&b], work);
    // Its consumer confirms this, and so the PREPARE.
    a.write([2]);
    b.catch_up(&a);
    cut(&a, &link);
    a.sql("rollback prepared 'x'");
    let mut sink = Sink::new(SLOT);
    wait_until("the consumer waits at the barrier", || {
        sink.read_for(&a, A_WHILE / 10).unwrap();
        a.slot(SLOT).holder.is_some_and(|walsender| at_barrier(&a, walsender).is_ok())
    });
    sink.read_for(&a, A_WHILE).unwrap();
    sink.hang_up();
    a.kill();
    b.promote();

    b.sql("commit prepared 'x'");

    let verdict = sink.judge(&b);
    assert!(verdict.is_exact() && sink.keys().contains(&1), "{verdict:?}");
}

#[test]
fn a_streamed_one_is_not_prepared_until_the_standby_has_the_rollback() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &NO_TIMEOUTS);
    a.reload(&[("logical_decoding_work_mem", "64kB")]);
    prepare(&a, &[&b], "select");
    a.sql("commit prepared 'x'");
    let mut session = a.connect();
    let mut consumer = a.consumer(SLOT).option("stream-changes", "on").start();
    session.sql("begin; insert into t select generate_series(1, 2000)");
    a.flush_wal();
    consumer.read_until("a part has been streamed", |consumer| has(consumer, "closing a streamed block"));
    let walsender = consumer.walsender().pause_when_idle();
    session.sql("create table u (id int); insert into u values (1); prepare transaction 'y'");
    b.catch_up(&a);
    a.sql("select slotguard.sync()");
    cut(&a, &link);
    a.sql("rollback prepared 'y'");

    walsender.resume();

    read_to_barrier(&a, &mut consumer);
    assert!(!has(&consumer, "preparing streamed transaction"));
    link.open();
    consumer.read_until("the rollback arrives", |consumer| has(consumer, "ROLLBACK PREPARED 'y'"));
    assert!(has(&consumer, "preparing streamed transaction"));
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_standby_that_has_replayed_the_rollback_waits_until_its_sibling_has_it() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &NO_TIMEOUTS);
    let (b, (d, link)) = (cluster.standby("b", &a), cluster.linked_standby("d", &a));
    wait_safe_to_promote(&a, &["b", "d"]);
    prepare(&a, &[&b, &d], INSERT);
    a.sql("select slotguard.sync()");
    cut(&a, &link);
    a.sql("rollback prepared 'x'");
    b.catch_up(&a);

    let mut consumer = b.consumer(SLOT).option("include-xids", "on").start();

    consumer.read_until("the transaction begins", |consumer| has(consumer, "BEGIN"));
    consumer.read_for(A_WHILE);
    assert!(!has(&consumer, "PREPARE TRANSACTION"));
    link.open();
    consumer.read_until("the rollback arrives", |consumer| has(consumer, "ROLLBACK PREPARED 'x'"));
}
