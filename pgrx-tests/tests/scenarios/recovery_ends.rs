//! Wherever recovery ends, and wherever the follower takes up again, no slot is lost in silence and
//! no server goes down.

use slotguard_tests::{Cluster, Node, Shutdown, wait_until};

use crate::fixtures::{guarded_pair, start_with_half_flushed_record, sync, watcher};
use crate::held_fixtures::{LACKS_WAL, assert_held, consume_once_admitted};
use crate::lease_fixtures::SHORT_WINDOW;
use crate::wal_files::{Archive, lagging_slot, switch_segment};

#[track_caller]
fn start_restore(backup: &Node, target: &str) {
    backup.configure(&[("recovery_target_name", target), ("recovery_target_action", "promote")]);
    backup.write_file("recovery.signal", "");
    backup.start();
}

/// The restore's history names timeline 2 as its parent, though it stopped before that began.
#[test]
fn a_restore_to_before_an_earlier_failover_refuses_a_consumer_from_in_between() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    // The node that takes over waits this long for members that will never follow it.
    a.reload(&[SHORT_WINDOW]);
    let restored = archive.backup(&cluster, "r", &a).create();
    let b = cluster.standby("b", &a);
    a.create_slot("s");
    a.write([1]);
    a.sql("select slotguard.sync()");
    a.sql("select pg_create_restore_point('early')");
    a.write([2]);
    let mut consumer = a.consumer("s").start();
    consumer.read_through(2);
    let in_between = consumer.position();
    consumer.close();
    archive.fill(&a);
    b.take_over_from(&a);
    archive.wait_for("00000002.history");

    start_restore(&restored, "early");
    wait_until("the restore has ended", || !restored.in_recovery());
    restored.accept_failover();
    restored.write(3..=9);

    let refusal = restored.consumer("s").from(in_between).try_start().err().unwrap();
    assert_eq!(refusal.sqlstate(), "55000");
    assert!(refusal.report().detail.contains("timeline 3 forked off timeline 1"), "{refusal}");
    assert_eq!(restored.consume("s"), [1, 3, 4, 5, 6, 7, 8, 9]);
}

#[test]
fn a_restore_does_not_wait_for_older_wal_and_goes_on_fetching_as_a_primary() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    let old = lagging_slot(&a);
    let hanging =
        format!("while test %f = {} -a ! -e go; do sleep 0.05; done; {}", old[1], archive.restore_command());
    let b = archive.backup(&cluster, "b", &a).set("restore_command", &hanging).create();
    a.sql("select pg_create_restore_point('target')");
    archive.fill(&a);
    start_restore(&b, "target");

    wait_until("the restore has ended", || !b.in_recovery());
    b.accept_failover();
    assert_held(&b, "s", LACKS_WAL);
    b.write([5]);
    b.write_file("go", "");

    assert_eq!(consume_once_admitted(&b, "s"), [1, 2, 3, 4, 5]);
}

/// The server ignores primary_conninfo in a restore, and a backup of a standby has one.
#[test]
fn a_restore_fetches_from_the_archive_though_its_primary_conninfo_hangs() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    lagging_slot(&a);
    let b = archive.backup(&cluster, "b", &a).set("primary_conninfo", &a.conninfo()).create();
    a.sql("select pg_create_restore_point('target')");
    archive.fill(&a);
    let _frozen = a.postmaster().pause();

    start_restore(&b, "target");

    wait_until("the restore has ended", || !b.in_recovery());
    b.accept_failover();
    assert_eq!(consume_once_admitted(&b, "s"), [1, 2, 3, 4]);
}

#[test]
fn a_consumer_that_started_while_slotguard_was_off_is_not_refused_later() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    b.take_over_from(&a);
    b.wait_ready("s");
    b.reload(&[("slotguard.enabled", "off")]);
    b.write([1]);
    assert_eq!(b.consume("s"), [1]);
    b.reload(&[("slotguard.enabled", "on")]);
    b.write([2]);

    let mut consumer = b.consumer("s").from(b.confirmed_flush("s")).start();

    consumer.read_all();
    assert_eq!(consumer.keys(), [2]);
}

#[test]
fn a_backup_does_not_end_before_the_whole_set_is_logged() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.wait_ready("s");
    let mut session = a.connect();
    let paused = a.worker().pause_when_idle();
    let start: String = session.get("select pg_backup_start('snapshot', true)");

    let mut stopping = session.spawn("select lsn from pg_backup_stop(false)");
    let waits = format!(
        "select wait_event_type = 'Extension' from pg_stat_activity where pid = {}",
        stopping.backend().pid()
    );
    wait_until("the backup waits, or has ended", || {
        stopping.is_done() || a.get::<Option<bool>>(&waits) == Some(true)
    });
    paused.resume();

    let end: String = stopping.finish().unwrap()[0].at(0);
    assert!(
        a.get::<bool>(format!("select recorded_lsn between '{start}' and '{end}' from slotguard.status"))
    );
}

#[test]
fn a_promotion_with_no_record_of_the_slots_says_so() {
    let cluster = Cluster::new();
    let a = cluster.node("a").without_slotguard().start();
    let b = cluster.node("b").standby_of(&a).set("shared_preload_libraries", "slotguard").start();
    a.create_slot("s");

    b.take_over_from(&a);

    b.wait_for_log("WARNING:  slotguard does not know all of the old primary's slots");
    assert!(b.slot_names().is_empty());
}

/// With assertions on, 15 does not let a reader begin there.
#[test]
fn the_follower_takes_up_again_at_the_very_start_of_a_segment() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    sync(&b, &a);
    switch_segment(&a);
    b.wait_replayed(a.get("select pg_current_wal_flush_lsn()"));
    b.sql("select slotguard.sync()");
    b.stop(Shutdown::Fast);
    a.create_slot("late");
    a.write(1..=3);

    b.start();

    b.wait_ready("late");
    b.take_over_from(&a);
    assert_eq!(b.consume("late"), [1, 2, 3]);
}

/// Statistics go by a slot's place in the array, and an idle session keeps a dropped entry alive.
#[test]
fn drop_database_replays_over_a_copy_in_the_place_of_a_watched_one() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    // Taking the copy, even to be refused, gives it an entry.
    let _ = b.try_sql("select pg_replication_slot_advance('s', pg_last_wal_replay_lsn())");
    let mut watcher = watcher(&b);
    a.drop_slot("s");
    b.wait_dropped("s");
    let other = a.create_database("other");
    other.create_slot("o");
    b.wait_ready("o");

    // The follower would drop the copy too, but replay is to come first.
    let paused = a.worker().pause_when_idle();
    a.sql("drop database other with (force)");
    b.catch_up(&a);
    paused.resume();

    b.wait_dropped("o");
    assert_eq!(watcher.get::<i64>("select count(*) from pg_database where datname = 'other'"), 0);
}

/// The server's sync relies on its own slot's horizon, for feedback and for invalidation.
#[test]
#[cfg_attr(not(feature = "since-17"), ignore = "needs sync_replication_slots")]
fn replay_leaves_the_horizon_of_a_copy_that_has_passed_to_the_server() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).physical_slot().set("hot_standby_feedback", "on");
    let b = b.set("wal_receiver_status_interval", "1s").start();
    a.sql("select slotguard.create_slot('s', 'test_decoding')");
    b.wait_ready("s");
    b.reload(&[("sync_replication_slots", "on")]);
    let _stalled = b.backend("slotsync worker").pause_when_idle();
    b.wait_status("s", "is left to the server", |status| status.detail.is_some());
    let horizon = "select catalog_xmin::text::bigint from pg_replication_slots where slot_name = ";
    let held: i64 = b.get(format!("{horizon} 's'"));

    wait_until("the primary's slot has moved on", || {
        a.churn_catalog();
        a.running_xacts();
        a.consume("s");
        a.get::<i64>(format!("{horizon} 's'")) > held
    });
    sync(&b, &a);

    // Feedback carries both horizons, so the one shows that the other is current.
    let next: i64 = a.get("select pg_current_xact_id()::text::bigint");
    b.catch_up(&a);
    wait_until("new feedback has come", || {
        a.get::<Option<i64>>("select xmin::text::bigint from pg_replication_slots where slot_name = 'b'")
            > Some(next)
    });
    assert_eq!(a.get::<i64>(format!("{horizon} 'b'")), held);
}

#[test]
fn a_promotion_that_cannot_write_tags_keeps_the_mark_and_the_fork() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("slotguard.slots", "").start();
    let b = cluster.standby("b", &a);
    a.create_slot("s");
    a.sql("select slotguard.enable_failover('s')");
    sync(&b, &a);
    b.wait_ready("s");
    b.stop(Shutdown::Fast);
    a.write(1..=20);
    let mut consumer = a.consumer("s").start();
    consumer.read_through(20);
    let beyond = consumer.position();
    a.kill();
    b.start();

    b.arm("tag_write", "enospc");
    b.promote();
    b.accept_failover();
    b.write(101..=140);

    let start = || b.consumer("s").from(beyond).try_start().err().expect("a refusal");
    assert!(start().report().message.contains("ahead of the failover"));
    b.disarm("tag_write");
    assert!(b.wait_ready("s").guarded);
    b.wait_released("s");
    assert!(start().report().message.contains("ahead of the failover"));
    b.wait_released("s");
    assert_eq!(b.consume("s"), Vec::from_iter(101..=140));
}

#[test]
fn a_standby_started_as_a_primary_keeps_its_copies_while_a_record_is_half_flushed() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.write(1..=3);
    sync(&b, &a);
    b.stop(Shutdown::Fast);
    std::fs::remove_file(b.data().join("standby.signal")).unwrap();

    start_with_half_flushed_record(&b);
    b.accept_failover();

    assert!(!b.slot("s").invalidated);
    assert_eq!(b.consume("s"), [1, 2, 3]);
}
