//! A slot that is not usable at a promotion is held. It keeps its name, WAL and catalog, refuses its
//! consumer with the reason, and works by itself once the cause is gone.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use slotguard_tests::{Cluster, Node, PATIENCE, Shutdown};

use crate::fixtures::{guarded_pair, sync};
use crate::held_fixtures::{
    LACKS_WAL, assert_held, consume_once_admitted, install_spare_plugin, pair_lacking_the_plugin,
    pair_lacking_the_wal, wait_held,
};
use crate::readiness::pair_confirmed_beyond_the_wal;
use crate::wal_files::{copy_older_wal, write_segments};

/// Writes the keys 11 to 20, and then removes the catalog rows and the WAL that nothing holds.
fn write_and_clean_up(primary: &Node) {
    write_segments(primary, 11..=12);
    primary.write(13..=20);
    primary.churn_catalog();
    primary.sql("checkpoint");
}

#[test]
fn a_plugin_that_is_installed_after_the_promotion_saves_the_slot() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    b.take_over_from(&a);
    assert_held(&b, "s", &["plugin_missing"]);
    write_and_clean_up(&b);

    install_spare_plugin(&b);

    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter(1..=20));
    assert!(!b.wait_ready("s").row.get::<bool>("held"));
    b.wait_dropped("slotguard_anchor");
}

#[test]
fn a_second_failover_saves_a_held_slot() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    let path = format!("$libdir:{}", a.data().display());
    let c = cluster.node("c").standby_of(&a).set("dynamic_library_path", &path).start();
    c.wait_ready("s");
    c.stop(Shutdown::Fast);
    b.take_over_from(&a);
    c.follow(&b);
    c.start();
    wait_held(&b, "s", &["plugin_missing"]);
    write_and_clean_up(&b);
    sync(&c, &b);
    assert!(c.is_ready("s"), "{:?}", c.status("s"));

    c.take_over_from(&b);

    assert_eq!(c.consume("s"), Vec::from_iter(1..=20));
}

#[test]
fn a_held_slot_is_shown_and_can_be_dropped_and_made_again() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    b.take_over_from(&a);
    let status = wait_held(&b, "s", &["plugin_missing"]);
    let refusal = b.consumer("s").try_start().err().expect("a refusal");
    assert_eq!(Some(&refusal.report().detail), status.detail.as_ref());
    assert_eq!(Some(&refusal.report().hint), status.hint.as_ref());
    let is_reported =
        "select exists (select from slotguard.check() where name = 'held' and severity <> 'ok')";
    assert!(b.get::<bool>(is_reported));

    b.drop_slot("s");
    b.create_slot("s");

    b.write(11..=20);
    assert_eq!(b.consume("s"), Vec::from_iter(11..=20));
    b.wait_dropped("slotguard_anchor");
    assert!(!b.get::<bool>(is_reported));
}

#[test]
fn a_held_slot_outlasts_a_restart_and_a_crash() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    b.take_over_from(&a);
    wait_held(&b, "s", &["plugin_missing"]);

    b.restart();
    assert_held(&b, "s", &["plugin_missing"]);
    write_and_clean_up(&b);
    b.kill();
    b.start();
    assert_held(&b, "s", &["plugin_missing"]);

    install_spare_plugin(&b);
    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter(1..=20));
}

#[test]
fn wal_that_is_put_into_pg_wal_after_the_promotion_saves_the_slot() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_wal(&cluster);
    b.promote();
    b.accept_failover();
    assert_held(&b, "s", LACKS_WAL);
    b.write(5..=10);
    write_and_clean_up(&b);

    copy_older_wal(&a, &b);

    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter(1..=20));
}

#[test]
fn a_crash_amid_the_takeover_frees_no_name() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_wal(&cluster);
    let _hung = b.worker().pause_when_idle();
    b.promote();

    b.kill();
    b.start();

    let created = b.try_sql("select pg_create_logical_replication_slot('s', 'test_decoding')");
    assert!(created.is_err(), "a client took the recorded slot's name");
    b.accept_failover();
    assert_held(&b, "s", LACKS_WAL);
    copy_older_wal(&a, &b);
    assert_eq!(consume_once_admitted(&b, "s"), [1, 2, 3, 4]);
}

#[test]
fn disk_trouble_at_the_promotion_costs_no_slot() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.create_slot("unreadable");
    b.wait_ready("unreadable");
    sync(&b, &a);
    let set_mode = |folder: &str, mode| {
        let path = b.data().join("pg_replslot").join(folder);
        fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
    };
    let troubles = [("", 0o500), ("s", 0o500), ("slotguard_anchor", 0o500), ("unreadable", 0)];
    troubles.iter().for_each(|&(folder, mode)| set_mode(folder, mode));
    a.create_slot("late");
    a.write(1..=10);
    a.sql("select slotguard.sync()");

    b.take_over_from(&a);
    b.write(11..=20);
    b.churn_catalog();
    assert_held(&b, "late", &["error"]);
    troubles.iter().for_each(|&(folder, _)| set_mode(folder, 0o700));

    for slot in ["late", "unreadable", "s"] {
        assert_eq!(consume_once_admitted(&b, slot), Vec::from_iter(1..=20), "from {slot}");
    }
}

/// Only the slot's own state can stop a consumer on such a server.
#[track_caller]
fn assert_no_stream_without_the_library(node: &Node) {
    node.configure(&[("shared_preload_libraries", "")]);
    node.restart();
    node.write([100]);

    let slot = node.slot("s");
    assert_eq!((slot.plugin.as_deref(), slot.invalidated), (Some("slotguard_held"), false));
    let read = node
        .consumer("s")
        .try_start()
        .and_then(|mut consumer| consumer.try_read(PATIENCE, |consumer| !consumer.changes().is_empty()));
    let peek = node.try_sql("select pg_logical_slot_peek_changes('s', null, null)");
    for error in [read.expect_err("the slot streams"), peek.expect_err("the slot decodes")] {
        assert!(error.report().message.contains("slotguard_held"), "{error}");
    }
}

/// Debezium looks for its slot by all three, and stops for good if there is none.
#[test]
fn pg_replication_slots_shows_a_held_slot_with_its_own_plugin_and_restart_point() {
    let cluster = Cluster::new();
    let (_a, b) = pair_lacking_the_wal(&cluster);
    b.reload(&[("max_slot_wal_keep_size", "1MB")]);
    b.promote();
    wait_held(&b, "s", &["wal_missing", "retention_limit", "in_doubt"]);

    let found = "select count(*) from pg_replication_slots s join slotguard.status using (slot_name, database, plugin, restart_lsn)
                 where slot_name = 's' and s.plugin = 'test_decoding'";
    assert_eq!(b.get::<i64>(found), 1);
    assert_eq!(
        b.get::<i64>("select count(*) from pg_get_replication_slots() f(a, b) where b = 'test_decoding'"),
        1
    );
    assert_no_stream_without_the_library(&b);
}

#[test]
fn a_slot_that_lacks_wal_gives_no_stream_on_a_server_without_the_library() {
    let cluster = Cluster::new();
    let (_a, b) = pair_lacking_the_wal(&cluster);
    b.promote();
    b.accept_failover();
    wait_held(&b, "s", LACKS_WAL);

    assert_no_stream_without_the_library(&b);
}

#[test]
fn a_slot_that_would_skip_rows_gives_no_stream_on_a_server_without_the_library() {
    let cluster = Cluster::new();
    let (a, b) = pair_confirmed_beyond_the_wal(&cluster);
    b.take_over_from(&a);
    wait_held(&b, "s", &["position_ahead"]);
    write_segments(&b, 11..=16);

    assert_no_stream_without_the_library(&b);
}

/// Such a slot does not show its real restart_lsn, so the server cannot tell which WAL it lacks.
/// `b` has taken over from `a`. The slot `s` has the keys 1 to 8, in more WAL than `b` may keep.
#[track_caller]
fn failed_over_beyond_the_retention_limit(cluster: &Cluster) -> (Node, Node) {
    let (a, b) = guarded_pair(cluster);
    b.reload(&[("max_slot_wal_keep_size", "2MB")]);
    write_segments(&a, 1..=8);
    sync(&b, &a);
    b.take_over_from(&a);
    (a, b)
}

#[test]
fn a_slot_beyond_the_retention_limit_gives_no_stream_without_the_library_and_works_once_the_limit_is_raised()
{
    let cluster = Cluster::new();
    let (a, b) = failed_over_beyond_the_retention_limit(&cluster);
    assert_held(&b, "s", &["retention_limit"]);

    assert_no_stream_without_the_library(&b);
    b.sql("select pg_copy_logical_replication_slot('s', 'other', false, 'test_decoding')");
    let error = b.try_sql("select pg_logical_slot_peek_changes('other', null, null)").unwrap_err();
    assert!(error.report().message.contains("invalid record offset"), "{error}");
    b.drop_slot("other");

    b.configure(&[("shared_preload_libraries", "slotguard"), ("max_slot_wal_keep_size", "-1")]);
    b.restart();
    wait_held(&b, "s", LACKS_WAL);
    copy_older_wal(&a, &b);
    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter((1..=8).chain([100])));
}

#[test]
fn a_consumer_whose_start_fails_just_as_its_slot_is_let_go_is_told_to_try_again() {
    let cluster = Cluster::new();
    let (a, b) = failed_over_beyond_the_retention_limit(&cluster);
    wait_held(&b, "s", &["retention_limit"]);
    b.sql("checkpoint");
    b.configure(&[("max_slot_wal_keep_size", "-1")]);
    b.restart();
    wait_held(&b, "s", LACKS_WAL);
    b.arm("start_failed", "pause");

    let refusal = std::thread::scope(|scope| {
        let consumer = scope.spawn(|| b.consumer("s").try_start().err());
        b.wait_hit("start_failed");
        copy_older_wal(&a, &b);
        b.wait_ready("s");
        b.disarm("start_failed");
        consumer.join().unwrap().expect("the consumer is let in")
    });

    assert!(refusal.report().message.contains("is not up to date yet"), "{refusal}");
    b.wait_released("s");
    assert_eq!(b.consume("s"), Vec::from_iter(1..=8));
}

#[test]
fn a_held_slot_does_not_keep_another_from_being_recorded() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    a.create_slot("good");
    b.wait_ready("good");
    b.take_over_from(&a);
    wait_held(&b, "s", &["plugin_missing"]);
    b.sql("select slotguard.sync()");
    b.sql("select slotguard.sync()");

    b.write([11]);

    assert_eq!(b.consume("good"), [11]);
}

#[test]
fn a_held_slot_cannot_be_copied() {
    let cluster = Cluster::new();
    let (a, b) = pair_confirmed_beyond_the_wal(&cluster);
    b.take_over_from(&a);
    wait_held(&b, "s", &["position_ahead"]);

    let copied = b.try_sql("select pg_copy_logical_replication_slot('s', 'copied', false, 'test_decoding')");

    assert!(copied.unwrap_err().report().message.contains("is held: position_ahead"));
    assert!(b.try_slot("copied").is_none());
}

#[test]
fn a_held_slot_outlasts_a_restart_with_slotguard_switched_off() {
    let cluster = Cluster::new();
    let (a, b) = pair_lacking_the_plugin(&cluster);
    b.take_over_from(&a);
    wait_held(&b, "s", &["plugin_missing"]);
    b.reload(&[("slotguard.enabled", "off")]);
    b.sql("select from slotguard.status");

    b.restart();
    b.reload(&[("slotguard.enabled", "on")]);
    install_spare_plugin(&b);

    assert_eq!(consume_once_admitted(&b, "s"), Vec::from_iter(1..=10));
}

#[test]
#[cfg_attr(feature = "since-19", ignore = "replica is enough, and a standby cannot have less")]
fn a_node_that_is_promoted_with_a_low_wal_level_says_what_is_lost_and_starts_again() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).set("wal_level", "replica").start();
    a.create_slot("s");
    b.wait_reason("s", "wal_level");

    b.take_over_from(&a);

    b.wait_for_log("slotguard has lost replication slot \"s\"");
    b.sql("select from slotguard.status");
    b.restart();
    assert_eq!(b.get::<i64>("select count(*) from pg_replication_slots"), 0);
}
