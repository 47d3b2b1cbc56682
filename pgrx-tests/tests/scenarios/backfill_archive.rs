//! Older WAL comes through restore_command too. A file that is damaged is refused, and none is
//! left in part.

use std::fs;

use slotguard_tests::{Cluster, Node, Shutdown, wait_until};

use crate::backfill_sources::{PROMPTLY, assert_promotes_without_the_slot, fetcher};
use crate::wal_files::{Archive, bytes_fetched, has_partial_file, has_segment, lagging_slot, switch_segment};

/// A standby of the archive alone, not yet started, and the segments that it must fetch.
fn restoring_standby(cluster: &Cluster, archive: &Archive) -> (Node, Node, Vec<String>) {
    let a = archive.primary(cluster, "a");
    let segments = lagging_slot(&a);
    let b = archive.standby(cluster, "b", &a);
    archive.fill(&a);
    (a, b, segments)
}

/// Makes restore_command hang at one segment, with half of it written, while the file `hold` is there.
fn hang_at(standby: &Node, archive: &Archive, segment: &str) {
    standby.write_file("hold", "");
    let hang = "echo half > %p; touch hanging; while test -e hold; do sleep 0.05; done";
    let command = format!("if test %f = {segment}; then {hang}; fi; {}", archive.restore_command());
    standby.configure(&[("restore_command", &command)]);
}

#[test]
fn restore_command_serves_and_status_shows_the_progress() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let (a, b, segments) = restoring_standby(&cluster, &archive);
    hang_at(&b, &archive, &segments[1]);

    b.start();

    // The newest segment comes first.
    wait_until("the command hangs", || b.data().join("hanging").exists());
    let megabytes = bytes_fetched(&b) >> 20;
    let status = b.wait_status("s", "shows what it has", |status| {
        status
            .detail
            .as_ref()
            .is_some_and(|detail| detail.contains(&format!("fetched: {megabytes} of {} MB", megabytes + 2)))
    });
    assert_eq!((status.ready, status.reason.as_deref()), (false, Some("backfilling")));
    assert!(megabytes >= 2);
    assert!(has_segment(&b, &segments[2]) && !has_segment(&b, &segments[1]));

    fs::remove_file(b.data().join("hold")).unwrap();
    b.wait_ready("s");
    a.kill();
    b.promote();
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}

#[track_caller]
fn refuses_a_segment_damaged_by(damage: impl Fn(&mut Vec<u8>, Vec<u8>), problem: &str) {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let (a, b, segments) = restoring_standby(&cluster, &archive);
    let path = archive.0.join(&segments[2]);
    let good = fs::read(&path).unwrap();
    let mut bad = good.clone();
    damage(&mut bad, fs::read(archive.0.join(&segments[1])).unwrap());
    fs::write(&path, bad).unwrap();

    b.start();

    b.wait_status("s", "names the damage", |status| {
        assert!(!status.ready);
        status.reason.as_deref() == Some("wal_missing") && status.detail.as_ref().unwrap().contains(problem)
    });
    wait_until("nothing is left of the file", || !has_partial_file(&b) && !has_segment(&b, &segments[2]));

    fs::write(&path, good).unwrap();
    b.wait_ready("s");
    a.kill();
    b.promote();
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}

#[test]
fn a_short_archive_file_is_refused() {
    refuses_a_segment_damaged_by(|bytes, _| bytes.truncate(1 << 19), "is not segment");
}

#[test]
fn an_archive_file_that_holds_another_segment_is_refused() {
    refuses_a_segment_damaged_by(|bytes, other| *bytes = other, "is not segment");
}

#[test]
fn an_archive_file_with_a_flipped_bit_is_refused() {
    // Past the page's header and the first record's.
    refuses_a_segment_damaged_by(|bytes, _| bytes[70] ^= 1, "the WAL is not valid");
}

#[test]
fn an_archive_file_that_ends_in_zeros_is_refused() {
    refuses_a_segment_damaged_by(|bytes, _| bytes[40..].fill(0), "the WAL is not valid");
}

#[test]
fn a_hanging_restore_command_delays_neither_shutdown_nor_promotion() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let (_a, b, segments) = restoring_standby(&cluster, &archive);
    hang_at(&b, &archive, &segments[2]);
    let start_and_hang = || {
        b.start();
        let note = b.data().join("hanging");
        wait_until("restore_command hangs", || fs::remove_file(&note).is_ok());
        assert!(has_partial_file(&b));
        fetcher(&b).children()[0]
    };

    let shell = start_and_hang();
    b.request_stop(Shutdown::Fast);
    b.wait_stopped(PROMPTLY);
    wait_until("the command has ended", || !shell.is_alive());
    assert!(!has_partial_file(&b));

    start_and_hang();
    b.kill();

    let shell = start_and_hang();
    assert_promotes_without_the_slot(&b);
    b.drop_slot("s");
    wait_until("the command and its file have gone", || !shell.is_alive() && !has_partial_file(&b));
}

/// Flips a bit of an archived file, and returns what mends it.
fn flip_bit(archive: &Archive, segment: &str, offset: usize) -> impl FnOnce() + use<> {
    let path = archive.0.join(segment);
    let good = fs::read(&path).unwrap();
    let mut bad = good.clone();
    bad[offset] ^= 1;
    fs::write(&path, bad).unwrap();
    move || fs::write(path, good).unwrap()
}

#[test]
fn a_damaged_file_that_was_fetched_before_a_restart_is_fetched_again() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let (a, b, segments) = restoring_standby(&cluster, &archive);
    let mend = flip_bit(&archive, &segments[2], 70);
    hang_at(&b, &archive, &segments[1]);
    b.start();
    wait_until("the damaged file has been fetched", || has_segment(&b, &segments[2]));

    b.stop(Shutdown::Fast);
    mend();
    fs::remove_file(b.data().join("hold")).unwrap();
    b.start();

    b.wait_ready("s");
    a.kill();
    b.promote();
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}

/// A record's checksum does not tell which of its files is damaged.
#[test]
fn damage_in_the_middle_of_a_record_that_spans_three_files_is_mended() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    lagging_slot(&a);
    let middle: String = a.get("select pg_walfile_name(pg_current_wal_insert_lsn() + 1024 * 1024)");
    a.sql("select pg_logical_emit_message(false, 'filler', repeat('x', 2500000))");
    switch_segment(&a);
    let b = archive.standby(&cluster, "b", &a);
    archive.fill(&a);
    let mend = flip_bit(&archive, &middle, 1000);

    b.start();
    b.wait_reason("s", "wal_missing");
    mend();

    b.wait_ready("s");
    a.kill();
    b.promote();
    assert_eq!(b.consume("s"), [1, 2, 3, 4]);
}
