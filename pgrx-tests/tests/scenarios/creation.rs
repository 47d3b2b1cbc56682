//! When `create_slot()` returns, the quorum has the slot. When it fails, there is no slot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use slotguard_tests::{Client, Cluster, Lsn, Node, Pending, Signal, Workload, wait_for};

use crate::fixtures::sync;

const CREATE: &str = "select * from slotguard.create_slot('s', 'test_decoding')";
const CREATE_TWO_PHASE: &str = "select * from slotguard.create_slot('s', 'test_decoding', two_phase => true)";

fn pair_with_barrier(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    a.reload(&[("slotguard.barrier", "b")]);
    // A standby counts only once it has reported replay.
    a.sql("select slotguard.sync()");
    (a, b)
}

/// An open transaction that has inserted `key`, and its xid.
fn begin(node: &Node, key: i64) -> (Client, String) {
    let mut session = node.connect();
    let xid = session.get(format!("begin; insert into t values ({key}); select pg_current_xact_id()"));
    (session, xid)
}

#[track_caller]
fn wait_told(creating: &mut Pending, words: &str) {
    wait_for(&format!("a NOTICE tells of {words}"), || {
        let notices = creating.notices();
        let is_told =
            notices.iter().any(|notice| notice.severity == "NOTICE" && notice.message.contains(words));
        if is_told { Ok(()) } else { Err(notices.to_vec()) }
    });
    assert!(!creating.is_done());
}

#[test]
fn killing_the_primary_the_instant_it_returns_loses_nothing() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    let load = a.start_load(Workload::default());
    load.wait_for_rows(20);
    let mut session = a.connect();

    let created = session.sql(CREATE).remove(0);
    a.kill();

    load.stop();
    b.promote();
    assert!(!session.notices().iter().any(|notice| notice.message.contains("no standby")));
    assert_eq!(created.get::<String>("slot_name"), "s");
    assert_eq!(b.confirmed_flush("s"), created.get::<Lsn>("lsn"));
    b.write(1..=10);
    assert!(b.consume("s").ends_with(&Vec::from_iter(1..=10)));
}

#[test]
fn it_waits_for_the_standby_and_says_for_which() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    a.reload(&[("slotguard.slots", ""), ("slotguard.barrier_timeout", "50ms")]);
    let stalled = b.backend("walreceiver").pause_when_idle();

    let mut creating = a.spawn(CREATE);
    wait_told(&mut creating, "standby \"b\"");
    stalled.resume();
    creating.finish().unwrap();
    a.kill();

    b.promote();
    b.write(1..=10);
    b.compare(&[&b.consume("s")]).assert_exact();
}

#[test]
fn without_a_barrier_it_says_what_it_cannot_promise() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let mut session = a.connect();

    session.sql(CREATE);

    let [notice] = session.notices() else { panic!("{:?}", session.notices()) };
    assert_eq!(notice.severity, "NOTICE");
    assert!(notice.message.contains("no standby is known to have it"), "{notice}");
    assert!(notice.detail.contains("A failover can lose the slot"), "{notice}");
    assert!(notice.hint.contains("slotguard.standbys"), "{notice}");
    a.kill();
    a.start();
    a.write(1..=10);
    a.compare(&[&a.consume("s")]).assert_exact();
}

#[test]
fn it_says_which_transaction_it_waits_for() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let (mut open, xid) = begin(&a, 1);
    a.sql("begin; insert into t values (2); prepare transaction 'stuck'");

    let mut creating = a.spawn(CREATE);
    wait_for("it tells of one of the two", || creating.notices().first().cloned().ok_or("nothing"));
    let mut words = [format!("transaction {xid} of process {}", open.backend().pid()), "'stuck'".into()];
    if creating.notices()[0].message.contains("'stuck'") {
        words.reverse();
    }
    for words in words {
        wait_told(&mut creating, &words);
        if words == "'stuck'" {
            a.sql("commit prepared 'stuck'")
        } else {
            open.sql("commit")
        };
    }
    creating.finish().unwrap();

    a.write([3]);
    assert_eq!(a.consume("s"), [3]);
}

/// Ends a creation that waits, in every way there is, and sees that nothing is left each time.
fn fails_cleanly_while_waiting(node: &Node, awaited: &str) {
    let mut session = node.connect();
    let assert_no_slot = || assert_eq!(node.slot_names(), [""; 0]);
    let hasty = "slotguard.create_slot('s', 'test_decoding', timeout => '50 ms')";

    let timeout = session.try_sql(format!("select {hasty}")).unwrap_err();
    assert_eq!(timeout.sqlstate(), "57014");
    assert!(timeout.report().detail.contains(awaited), "{timeout}");
    assert_no_slot();

    let statement_timeout = session.try_sql(format!("set local statement_timeout = 50; {CREATE}"));
    assert_eq!(statement_timeout.unwrap_err().sqlstate(), "57014");
    assert_no_slot();

    // The server lets go of a slot at the top level alone, which a caught error never reaches.
    let caught = |call: &str| {
        format!(
            "do $$ begin perform {call}; raise 'it returned'; \
             exception when query_canceled then \
                 assert not exists (select from pg_replication_slots where slot_name = 's'); end $$"
        )
    };
    session.sql(caught(hasty));
    assert_no_slot();

    for (sql, is_caught) in
        [(CREATE.into(), false), (caught("slotguard.create_slot('s', 'test_decoding')"), true)]
    {
        let mut creating = session.spawn(sql);
        node.wait_slot("s", "is being created", |slot| slot.restart_lsn.is_some());
        if is_caught {
            // The server may pass a cancel request on twice, to the process and to its group, and the
            // second signal can cancel the block's exception handler.
            creating.backend().signal(Signal::INT);
        } else {
            creating.cancel();
        }
        let sqlstate = creating.finish().err().map(|error| error.sqlstate().to_owned());
        assert_eq!(sqlstate.as_deref(), (!is_caught).then_some("57014"));
        assert_no_slot();
        session = creating.into_client();
    }

    let mut creating = session.spawn(CREATE);
    node.wait_slot("s", "is being created", |slot| slot.restart_lsn.is_some());
    creating.backend().signal(Signal::TERM);
    assert!(creating.finish().unwrap_err().is_disconnect());
    node.wait_dropped("s");
}

#[test]
fn a_wait_for_a_transaction_that_is_cut_short_leaves_no_slot() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    let (mut open, xid) = begin(&a, 1);

    fails_cleanly_while_waiting(&a, &format!("transaction {xid}"));

    open.sql("commit");
    sync(&b, &a);
    assert!(b.status("s").is_none() && a.own_slot_names().is_empty());
}

/// Here the slot has been recorded, and `b` has a copy to lose.
#[test]
fn a_wait_for_the_quorum_that_is_cut_short_leaves_no_slot() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    a.reload(&[("slotguard.barrier", "b, absent")]);

    fails_cleanly_while_waiting(&a, "");

    let creating = a.spawn(CREATE);
    b.wait_ready("s");
    a.crash(creating.backend());
    assert!(a.try_slot("s").is_none());
    b.wait_dropped("s");
}

#[test]
fn a_client_that_goes_away_leaves_no_slot() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("slotguard.barrier", "absent").start();
    let creating = a.spawn(CREATE);
    a.wait_slot("s", "has its start", |slot| slot.confirmed_flush.is_some());

    drop(creating);

    a.wait_dropped("s");
}

#[test]
fn an_error_leaves_no_slot_and_the_session_can_try_again() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("max_replication_slots", "2").start();
    let mut session = a.connect();
    let mut fails = |plugin: &str, words: &str| {
        let call = format!("slotguard.create_slot('s', '{plugin}')");
        let error = session.try_sql(format!("select {call}")).unwrap_err();
        assert!(error.report().message.contains(words), "{error}");
        let caught = format!("do $$ begin perform {call}; assert false; exception when others then end $$");
        session.sql(format!("{caught}; {caught}"));
        assert!(a.try_slot("s").is_none());
    };

    fails("no_such_plugin", "no_such_plugin");
    a.arm("tag_write", "enospc");
    fails("test_decoding", "No space left");
    a.disarm("tag_write");
    wait_for("the pin has gone", || if a.own_slot_names().is_empty() { Ok(()) } else { Err("it is there") });
    a.sql("select pg_create_physical_replication_slot('squatter')");
    fails("test_decoding", "no_pin");
    a.drop_slot("squatter");

    session.sql(CREATE);
    a.write(1..=10);
    a.compare(&[&a.consume("s")]).assert_exact();
}

/// Creation waits for two rounds of transactions. One that begins in the second may still be
/// prepared at the slot's start: this is 'early', with the key 3.
pub fn prepare_during(node: &Node, create: &str) -> Pending {
    // slotguard's function tells what it waits for, and the server's waits on the xid's lock.
    let wait_awaited = |creating: &mut Pending, xid: &str| {
        wait_for(&format!("creation waits for {xid}"), || {
            let locked =
                format!("select exists (select from pg_locks where not granted and transactionid = '{xid}')");
            let notices = creating.notices();
            let is_told =
                notices.iter().any(|notice| notice.message.contains(&format!("transaction {xid} ")));
            if is_told || node.get(locked) { Ok(()) } else { Err(notices.to_vec()) }
        })
    };
    let (mut first, xid) = begin(node, 1);
    let mut creating = node.spawn(create);
    wait_awaited(&mut creating, &xid);
    let (mut second, xid) = begin(node, 2);
    first.sql("commit");
    wait_awaited(&mut creating, &xid);
    node.sql("begin; insert into t values (3); prepare transaction 'early'");
    second.sql("commit");
    creating
}

#[test]
fn with_the_guard_off_a_transaction_prepared_during_creation_arrives_whole_after_a_failover() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    a.reload(&[("slotguard.two_phase_guard", "off")]);

    prepare_during(&a, CREATE_TWO_PHASE).finish().unwrap();
    a.kill();

    b.promote();
    b.sql("commit prepared 'early'");
    assert_eq!(b.consume("s"), [3]);
}

#[test]
fn with_the_guard_on_the_slot_starts_after_a_transaction_prepared_during_creation() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    a.reload(&[("slotguard.two_phase_guard", "on")]);

    let mut creating = prepare_during(&a, CREATE_TWO_PHASE);
    wait_told(&mut creating, "prepared transaction 'early'");
    // Were the slot to start between this PREPARE and its commit, the commit would come alone.
    a.sql("begin; insert into t values (4); prepare transaction 'overlapping'");
    a.sql("commit prepared 'early'");
    let committed = a.flush_wal();
    a.sql("commit prepared 'overlapping'");
    let start: Lsn = creating.finish().unwrap()[0].get("lsn");
    assert!(start > committed);
    a.sql("begin; insert into t values (5); prepare transaction 'late'");

    b.take_over_from(&a);
    b.sql("commit prepared 'late'");
    let mut consumer = b.consumer("s").start();
    consumer.read_all();
    assert_eq!(consumer.keys(), [5]);
    assert_eq!(commits_without_prepare(consumer.changes()), [""; 0]);
}

#[test]
fn with_the_guard_on_it_times_out_on_a_transaction_that_stays_prepared() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("slotguard.two_phase_guard", "on").start();

    let mut creating = prepare_during(&a, &CREATE_TWO_PHASE.replace(')', ", timeout => '4 s')"));

    let timeout = creating.finish().unwrap_err();
    assert_eq!(timeout.sqlstate(), "57014");
    assert!(timeout.report().detail.contains("prepared transaction 'early'"), "{timeout}");
    assert!(a.slot_names().is_empty());
}

fn commits_without_prepare(changes: &[slotguard_tests::Change]) -> Vec<&str> {
    fn gid<'a>(text: &'a str, command: &str) -> Option<&'a str> {
        text.strip_prefix(command)?.split('\'').nth(1)
    }
    let gids = |command| changes.iter().filter_map(move |change| gid(&change.text, command));
    let prepared: Vec<&str> = gids("PREPARE TRANSACTION").collect();
    gids("COMMIT PREPARED").filter(|gid| !prepared.contains(gid)).collect()
}

/// Runs `work` while each of these writers keeps preparing and committing.
fn under_prepared_load<T>(node: &Node, writers: i64, work: impl FnOnce() -> T) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        for writer in 0..writers {
            let mut session = node.connect();
            scope.spawn(move || {
                for key in (writer..).step_by(writers as usize).take_while(|_| !stop.load(Relaxed)) {
                    session.sql(format!("begin; insert into t values ({key}); prepare transaction '{key}'"));
                    thread::sleep(Duration::from_millis(key as u64 % 5));
                    session.sql(format!("commit prepared '{key}'"));
                    thread::sleep(Duration::from_millis(key as u64 % 7));
                }
            });
        }
        let _stop = Stop(stop);
        work()
    })
}

#[test]
fn with_the_guard_on_it_finishes_under_a_steady_load_of_prepared_transactions() {
    let cluster = Cluster::new();
    let (a, b) = pair_with_barrier(&cluster);
    a.reload(&[("slotguard.two_phase_guard", "on")]);
    let slots = ["s1", "s2", "s3", "s4", "s5"];

    let committed_before = under_prepared_load(&a, 3, || {
        slots.map(|slot| {
            let rows = a.keys().len();
            wait_for("the load goes on", || if a.keys().len() >= rows + 10 { Ok(()) } else { Err(rows) });
            a.connect().sql(format!("select slotguard.create_slot('{slot}', 'test_decoding', true)"));
            a.keys()
        })
    });
    a.write([1_000_000]);

    b.take_over_from(&a);
    for (slot, before) in slots.into_iter().zip(committed_before) {
        let mut consumer = b.consumer(slot).start();
        consumer.read_all();
        assert_eq!(commits_without_prepare(consumer.changes()), [""; 0], "{slot}");
        b.compare(&[&before, &consumer.keys()]).assert_complete();
    }
}
