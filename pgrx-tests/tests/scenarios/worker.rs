//! The worker may crash, exit or fail at any time. That loses no slot, and holds up nothing else.

use std::fs;

use slotguard_tests::{Cluster, Node, Process, Shutdown, Signal, wait_until};

use crate::fixtures::{guarded_pair, sync, wait_copy_current};

/// Moves the slot before and after `mishap`, drops one slot and makes another, and fails over.
fn carries_on_after(mishap: impl Fn(&Node, &Node)) {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("gone");
    a.write(1..=10);
    let mut before = a.consume("s");
    sync(&b, &a);

    mishap(&a, &b);
    a.drop_slot("gone");
    a.create_slot("late");
    a.write(11..=20);
    before.extend(a.consume("s"));
    a.write(21..=30);
    a.churn_catalog();

    wait_copy_current(&b, &a, "s");
    b.wait_ready("late");
    b.wait_dropped("gone");
    b.take_over_from(&a);
    b.compare(&[&before, &b.consume("s")]).assert_exact();
    assert_eq!(b.consume("late"), Vec::from_iter(11..=30));
}

/// Ends the worker, and sees that no other process goes with it.
fn end_worker(node: &Node, how: impl FnOnce(Process)) {
    let (worker, mut bystander) = (node.worker(), node.connect());
    how(worker);
    wait_until("the worker has exited", || !worker.is_alive());
    bystander.sql("select");
}

#[test]
fn the_primarys_worker_crashes() {
    carries_on_after(|a, _| a.crash(a.worker()));
}

#[test]
fn the_standbys_worker_crashes() {
    carries_on_after(|_, b| b.crash(b.worker()));
}

#[test]
fn the_primarys_worker_is_terminated() {
    carries_on_after(|a, _| end_worker(a, |worker| worker.signal(Signal::TERM)));
}

#[test]
fn the_standbys_worker_is_terminated() {
    carries_on_after(|_, b| end_worker(b, |worker| worker.signal(Signal::TERM)));
}

#[test]
fn both_workers_end_with_a_fatal_error() {
    carries_on_after(|a, b| {
        end_worker(b, |_| b.arm("follower_apply", "exit"));
        end_worker(a, |_| {
            a.arm("recorder_scanned", "exit");
            a.sql("checkpoint");
        });
    });
}

/// The error shows in `status` and `stats`, is logged once, and is over when its cause is.
fn survives_errors_at(node: &Node, point: &str) {
    let worker = node.worker();
    node.arm(point, "error");
    let status = node.wait_reason("s", "error");
    assert!(status.detail.unwrap().contains(point));
    wait_until("it has failed many times", || {
        !node.is_ready("s") && node.get("select errors >= 20 from slotguard.stats")
    });
    assert!(node.get::<String>("select last_error from slotguard.stats").contains(point));
    assert_eq!(node.log().matches(&format!("WARNING:  slotguard: failpoint {point}")).count(), 1);

    node.disarm(point);
    node.wait_ready("s");
    assert_eq!(node.worker(), worker);
}

#[test]
fn the_primarys_worker_survives_its_errors() {
    carries_on_after(|a, _| survives_errors_at(a, "recorder_scanned"));
}

#[test]
fn the_standbys_worker_survives_its_errors() {
    carries_on_after(|_, b| survives_errors_at(b, "follower_apply"));
}

/// The primary is gone by then, so the position can come only from the standby's own WAL.
#[test]
fn a_standby_that_crashes_between_applying_and_saving_applies_again() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    b.restartpoint(&a);
    sync(&b, &a);
    let on_disk = || fs::read(b.data().join("pg_replslot/s/state")).unwrap();
    let saved = on_disk();
    a.write(1..=10);
    let before = a.consume("s");
    a.write(11..=20);
    wait_copy_current(&b, &a, "s");
    b.catch_up(&a);
    let applied = b.confirmed_flush("s");

    a.kill();
    b.kill();
    assert_eq!(on_disk(), saved, "the copy was saved, so the crash shows nothing");
    b.start();
    b.promote();
    b.accept_failover();

    assert_eq!(b.confirmed_flush("s"), applied);
    b.compare(&[&before, &b.consume("s")]).assert_exact();
}

/// DROP DATABASE, and its replay, wait for every process to take a ProcSignal barrier.
#[test]
fn a_worker_that_hangs_holds_up_no_signal_barrier() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_database("doomed");
    sync(&b, &a);

    let _hanging = (a.worker().pause_when_idle(), b.worker().pause_when_idle());
    a.sql("drop database doomed with (force)");
    b.catch_up(&a);

    assert!(b.get::<bool>("select not exists (select from pg_database where datname = 'doomed')"));
}

#[test]
fn the_worker_holds_up_no_shutdown() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let shuts_down = |node: &Node, mode, last_words| {
        node.worker();
        let logged = node.log().len();
        node.stop(mode);
        let log = node.log_since(logged);
        assert!(log.contains(last_words) && !log.contains("abnormal"), "{log}");
        node.start();
    };
    let all_shut_down = || {
        for mode in [Shutdown::Smart, Shutdown::Fast] {
            shuts_down(&b, mode, "database system is shut down");
            shuts_down(&a, mode, "database system is shut down");
        }
    };

    all_shut_down();

    a.reload(&[("slotguard.barrier", "absent")]);
    a.arm("record_write", "error");
    b.arm("follower_apply", "error");
    all_shut_down();
}

#[test]
fn the_workers_memory_stays_flat() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let workers = [a.worker(), b.worker()];
    let kilobytes_after = |rounds| {
        for _ in 0..rounds {
            a.advance_slot("s");
            a.sql("select slotguard.sync()");
            b.status("s");
        }
        workers.map(Process::private_memory)
    };

    let (early, late) = (kilobytes_after(50), kilobytes_after(250));

    assert!(late[0] < early[0] + 256 && late[1] < early[1] + 256, "{early:?} kB, then {late:?}");
}
