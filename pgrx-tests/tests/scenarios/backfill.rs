//! A standby that lacks the WAL of a lagging slot gets it, or says why not. It never claims to be
//! ready without it.

use std::fs;

use slotguard_tests::{Cluster, Node, Shutdown, Workload, holds_for, wait_until};

use crate::barrier_fixtures::A_WHILE;
use crate::fixtures::{guarded_pair, sync, wait_copy_current};
use crate::held_fixtures::{assert_held, consume_once_admitted};
use crate::lease_fixtures::SHORT_WINDOW;
use crate::wal_files::{
    Archive, bytes_fetched, copy_older_wal, file_names, has_partial_file, has_segment, lagging_slot, move_on,
    switch_segment, wait_segment_removed, write_segments,
};

#[test]
fn a_standby_newer_than_an_idle_slot_becomes_ready() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let segments = lagging_slot(&a);
    let b = cluster.node("b").standby_of(&a).create();
    assert!(!has_segment(&b, &segments[0]));

    b.start();

    b.wait_ready("s");
    assert!(b.get::<bool>("select slotguard.failover_ready()"));
    assert!(!has_partial_file(&b));
    // What was fetched outlasts a restartpoint and a crash.
    b.restartpoint(&a);
    b.kill();
    b.start();
    b.wait_ready("s");
    assert_eq!(bytes_fetched(&b), 0);
    b.take_over_from(&a);
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}

#[test]
fn a_standby_made_under_load_from_another_standby_gets_slots_of_every_age() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    // The node that takes over waits this long for members that will never follow it.
    [&a, &b].iter().for_each(|node| node.reload(&[SHORT_WINDOW]));
    a.create_slot("newer");
    let load = a.start_load(Workload::default());
    write_segments(&a, 1..=2);
    load.wait_for_rows(20);
    // Its restart point lies amid open transactions, where decoding needs the saved snapshot.
    let before = move_on(&a, "newer");
    write_segments(&a, 3..=4);
    b.restartpoint(&a);

    let c = cluster.standby("c", &b);

    wait_copy_current(&c, &a, "s");
    wait_copy_current(&c, &a, "newer");
    assert!(bytes_fetched(&c) > 0);
    c.take_over_from(&a);
    c.accept_failover();
    load.stop();
    c.compare(&[&c.consume("s")]).assert_exact();
    c.compare(&[&before, &c.consume("newer")]).assert_exact();
}

/// A transaction that changes `t` between its rows, and then a rewrite of the catalog. Decoding
/// finds the moved catalog rows only through the mapping files.
fn rewrite_catalog(primary: &Node) {
    primary.sql(
        "begin; insert into t values (101); alter table t add column first int; \
         insert into t values (102, 7); alter table t rename first to second; \
         insert into t values (103, 8); alter table t drop column second; commit",
    );
    primary.sql("vacuum full pg_class, pg_attribute");
}

#[track_caller]
fn assert_decodes_across_the_rewrite(node: &Node) {
    let mut consumer = node.consumer("s").start();
    consumer.read_all();
    for end in ["id[bigint]:101", "id[bigint]:102 first[integer]:7", "id[bigint]:103 second[integer]:8"] {
        assert!(consumer.changes().iter().any(|change| change.text.ends_with(end)), "no row {end}");
    }
    node.compare(&[&consumer.close()]).assert_exact();
}

fn mapping_files(node: &Node) -> Vec<String> {
    file_names(&node.data().join("pg_logical/mappings"))
}

#[test]
fn mapping_files_of_a_catalog_rewrite_before_the_backup_are_made_again() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    lagging_slot(&a);
    rewrite_catalog(&a);
    write_segments(&a, [5]);
    let b = cluster.node("b").standby_of(&a).create();
    assert!(!mapping_files(&b).is_empty());
    for name in mapping_files(&b) {
        fs::remove_file(b.data().join("pg_logical/mappings").join(name)).unwrap();
    }

    b.start();

    b.wait_ready("s");
    b.restartpoint(&a);
    b.take_over_from(&a);
    assert_decodes_across_the_rewrite(&b);
}

#[test]
fn wal_that_was_let_go_during_its_verification_is_verified_again() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    lagging_slot(&a);
    rewrite_catalog(&a);
    write_segments(&a, [5]);
    a.create_slot("newer");
    write_segments(&a, [6]);
    let b = cluster.node("b").standby_of(&a).set("wal_keep_size", "1GB").create();
    b.arm("scan_end", "skip");
    b.start();
    b.wait_status("s", "read beyond the newer slot", |status| {
        let read = status.detail.as_deref().and_then(|detail| detail.split_once("now at "));
        read.is_some_and(|(_, at)| at.trim_end_matches('.').parse().ok() > a.slot("newer").restart_lsn)
    });

    a.sql("select slotguard.disable_failover('s')");
    wait_until("the standby has removed the mapping files", || {
        a.flush_wal();
        b.restartpoint(&a);
        mapping_files(&b).is_empty()
    });
    a.sql("select slotguard.enable_failover('s')");
    b.wait_reason("s", "backfilling");
    b.disarm("scan_end");

    b.wait_ready("s");
    assert!(!mapping_files(&b).is_empty());
    b.take_over_from(&a);
    assert_decodes_across_the_rewrite(&b);
}

#[test]
fn slotguard_added_to_a_running_cluster_guards_a_slot_that_lags() {
    let cluster = Cluster::new();
    let a = cluster.node("a").without_slotguard().start();
    let b = cluster.standby("b", &a);
    let segments = lagging_slot(&a);
    rewrite_catalog(&a);
    switch_segment(&a);
    wait_segment_removed(&b, &a, &segments[3]);
    assert!(mapping_files(&b).is_empty());

    for node in [&b, &a] {
        node.configure(&[("shared_preload_libraries", "slotguard")]);
        node.restart();
    }
    a.sql("create extension slotguard");
    b.catch_up(&a);

    b.wait_ready("s");
    b.take_over_from(&a);
    assert_decodes_across_the_rewrite(&b);
}

#[test]
fn a_backfill_crosses_a_timeline_switch_from_either_source() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    // The node that takes over waits this long for members that will never follow it.
    a.reload(&[SHORT_WINDOW]);
    let b = cluster.standby("b", &a);
    lagging_slot(&a);
    archive.fill(&a);
    b.wait_ready("s");
    // In the segment where the timelines part.
    a.write([5]);
    b.take_over_from(&a);
    write_segments(&b, 6..=7);
    archive.fill(&b);

    let streaming = cluster.node("c").standby_of(&b).set("archive_mode", "off").start();
    let restoring = archive.standby(&cluster, "d", &b);
    restoring.configure(&[("primary_conninfo", "")]);
    archive.fill(&b);
    restoring.start();

    streaming.wait_ready("s");
    restoring.wait_ready("s");
    b.kill();
    for node in [streaming, restoring] {
        node.promote();
        node.accept_failover();
        assert_eq!(node.consume("s"), Vec::from_iter(1..=7), "on {}", node.name());
    }
}

/// The standby has removed the slot's WAL since it started, so its walsenders would refuse those
/// segments even once they are back.
fn standby_that_recycled(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).set("slotguard.enabled", "off").start();
    let segments = lagging_slot(&a);
    wait_segment_removed(&b, &a, &segments[3]);

    b.reload(&[("slotguard.enabled", "on")]);

    let status = b.wait_status("s", "shows that its WAL was recycled", |status| {
        assert!(!status.ready);
        status.reason.as_deref() == Some("wal_recycled")
    });
    assert!(status.hint.unwrap().starts_with("Restart this node."));
    sync(&b, &a);
    assert!(!b.get::<bool>("select slotguard.failover_ready()"));
    (a, b)
}

#[test]
fn recycled_wal_is_mended_by_a_restart() {
    let cluster = Cluster::new();
    let (a, b) = standby_that_recycled(&cluster);

    b.restart();

    b.wait_ready("s");
    b.take_over_from(&a);
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}

#[test]
fn recycled_wal_stops_mattering_when_the_consumer_moves_on() {
    let cluster = Cluster::new();
    let (a, b) = standby_that_recycled(&cluster);

    let before = move_on(&a, "s");
    a.write([5]);

    wait_copy_current(&b, &a, "s");
    b.take_over_from(&a);
    b.compare(&[&before, &b.consume("s")]).assert_exact();
}

#[test]
fn promotion_with_recycled_wal_holds_the_slot_until_the_wal_is_back() {
    let cluster = Cluster::new();
    let (a, b) = standby_that_recycled(&cluster);

    b.take_over_from(&a);

    assert_held(&b, "s", &["wal_recycled"]);
    b.stop(Shutdown::Fast);
    copy_older_wal(&a, &b);
    b.start();
    assert_eq!(consume_once_admitted(&b, "s"), [1, 2, 3, 4]);
}

#[test]
fn fetched_segments_are_not_archived_and_go_when_the_slot_moves_on() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = cluster.primary("a");
    let segments = lagging_slot(&a);
    let b = cluster.node("b").standby_of(&a).set("archive_mode", "always");
    let b = b.set("archive_command", &archive.archive_command()).start();
    b.wait_ready("s");

    // A restartpoint queues every old segment that has no mark of having been archived.
    move_on(&a, "s");
    wait_segment_removed(&b, &a, &segments[3]);
    archive.wait_for(&switch_segment(&a));

    let archived = file_names(&archive.0);
    assert!(segments.iter().all(|name| !archived.contains(name)), "{archived:?}");
    wait_until("the marks have gone with the files", || {
        let marks = file_names(&b.data().join("pg_wal/archive_status"));
        !marks.iter().any(|mark| segments.iter().any(|name| mark.starts_with(name)))
    });
}

/// The standby is minutes from the end of a restartpoint, which began while nothing there held the WAL
/// of the slot `s`. Only then has `s` been guarded.
fn standby_amid_a_restartpoint(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.node("a").set("slotguard.slots", "fresh").set("max_wal_size", "1GB");
    let a = a.set("checkpoint_timeout", "1h").set("bgwriter_lru_maxpages", "0");
    let a = a.set("shared_buffers", "32MB").start();
    let b = cluster.standby("b", &a);
    let segments = lagging_slot(&a);
    let past = a.flush_wal();
    b.restartpoint(&a);
    wait_until("the anchor has let go of the slot's WAL", || {
        b.slot("slotguard_anchor").restart_lsn >= Some(past)
    });

    // A spread restartpoint sleeps for 100 ms after each of these pages.
    a.sql(
        "create table pages with (fillfactor = 10) as select repeat('x', 500) from generate_series(1, 1500)",
    );
    a.sql("checkpoint");
    write_segments(&a, 5..=8);
    b.catch_up(&a);
    b.reload(&[("max_wal_size", "8MB")]);
    let is_spread = "select count(*) = 1 from pg_stat_activity where wait_event = 'CheckpointWriteDelay'";
    write_segments(&a, [9, 10]);
    b.catch_up(&a);
    b.reload(&[("max_wal_size", "1GB")]);
    wait_until("the restartpoint is under way", || b.get(is_spread));
    assert!(has_segment(&b, &segments[0]));

    a.sql("select slotguard.enable_failover('s')");
    sync(&b, &a);
    (a, b)
}

/// Recent minors of 15 to 17 decide what to remove when a restartpoint begins, and it outlasts a promotion.
#[test]
fn a_slot_is_not_ready_while_a_restartpoint_may_still_remove_its_wal() {
    let cluster = Cluster::new();
    let (a, b) = standby_amid_a_restartpoint(&cluster);

    if cluster.major() < 18 {
        holds_for(5 * A_WHILE, "the slot is not ready", || !b.is_ready("s"));
        assert!(b.wait_reason("s", "backfilling").hint.unwrap().contains("CHECKPOINT"));
        b.sql("checkpoint");
        b.restart();
    }

    b.wait_ready("s");
    b.take_over_from(&a);
    b.sql("checkpoint");
    assert_eq!(b.consume("s"), Vec::from_iter(1..=10));
}

#[test]
fn a_slot_that_waits_for_a_restartpoint_holds_up_no_newer_one() {
    let cluster = Cluster::new();
    let (a, b) = standby_amid_a_restartpoint(&cluster);
    b.reload(&[("slotguard.enabled", "off")]);
    b.wait_dropped("slotguard_anchor");
    a.create_slot("fresh");
    a.write([11]);

    b.reload(&[("slotguard.enabled", "on")]);

    b.wait_ready("fresh");
    b.take_over_from(&a);
    b.sql("checkpoint");
    assert_eq!(b.consume("fresh"), [11]);
}
