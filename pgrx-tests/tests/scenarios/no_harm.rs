//! slotguard keeps no more from VACUUM than its slots need, and leaves pg_wal as the server expects it.

use std::fs;
use std::time::Duration;

use slotguard_tests::{Cluster, wait_until};

use crate::wal_files::{Archive, lagging_slot, segment_names};

/// With no physical slot, the primary takes a standby's catalog_xmin for a plain xmin.
#[test]
fn feedback_with_no_physical_slot_does_not_bloat_user_tables_in_silence() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("autovacuum", "off").start();
    let b = cluster.standby("b", &a);
    a.create_slot("s");
    b.wait_ready("s");
    b.reload(&[("hot_standby_feedback", "on")]);
    let has_feedback = "select exists (select from pg_stat_replication where backend_xmin is not null)";
    wait_until("feedback arrives", || a.get(has_feedback));

    a.sql("insert into t select generate_series(1, 1000)");
    a.sql("delete from t");

    let warns = "select exists (select from slotguard.check() c where severity <> 'ok' and c::text ~ 'primary_slot_name')";
    wait_until("VACUUM removes the dead rows, or check() warns", || {
        a.sql("vacuum t");
        a.get("select pg_relation_size('t') = 0") || b.get(warns)
    });
}

/// The server starts a new slot at the oldest catalog_xmin of any slot, and the pin is one.
#[test]
fn a_slot_that_is_made_again_does_not_inherit_the_pins_xmin() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("autovacuum", "off").start();
    a.create_slot("s");

    // The worker may be quick enough by luck, but not each time.
    for _ in 0..5 {
        a.sql("select slotguard.sync()");
        a.sql("do $$ begin for n in 1..1000 loop perform pg_current_xact_id(); commit; end loop; end $$");
        a.sql("select pg_drop_replication_slot('s'); select pg_create_logical_replication_slot('s', 'test_decoding')");
        a.sql("select slotguard.sync()");

        let age: i32 = a.get("select age(catalog_xmin) from pg_replication_slots where slot_name = 's'");
        assert!(age < 100, "the new slot's catalog_xmin is {age} transactions old");
    }
}

/// A gap stalls the WAL summarizer of 17 and later, and with it all removal of WAL.
#[test]
fn a_backfill_that_cannot_finish_leaves_no_gap_in_pg_wal() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let a = archive.primary(&cluster, "a");
    let segments = lagging_slot(&a);
    let b = archive.standby(&cluster, "b", &a);
    archive.fill(&a);
    fs::remove_file(archive.0.join(&segments[1])).unwrap();
    let assert_no_gap = || {
        let names = segment_names(&b);
        let numbers: Vec<u64> =
            names.iter().map(|name| u64::from_str_radix(&name[8..], 16).unwrap()).collect();
        assert!(numbers.windows(2).all(|pair| pair[1] == pair[0] + 1), "{names:?}");
    };

    b.start();

    b.wait_reason("s", "wal_missing");
    assert_no_gap();
    a.drop_slot("s");
    archive.fill(&a);
    wait_until("the standby has heard of the drop", || b.status("s").is_none());
    assert_no_gap();
}

/// With nothing else going on, the walsender would sleep for 10 s.
#[test]
fn a_commit_that_comes_while_the_worker_is_told_of_a_confirmation_wakes_the_walsender() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("autovacuum", "off").set("wal_sender_timeout", "0").start();
    a.create_slot("s");
    let mut consumer = a.consumer("s").start();
    consumer.read_all();
    let _hung = a.worker().pause_when_idle();
    a.arm("confirmation_told", "pause");
    consumer.confirm(consumer.position());
    a.wait_hit("confirmation_told");

    a.write([1]);
    a.disarm("confirmation_told");

    assert!(consumer.try_read(Duration::from_secs(8), |consumer| consumer.keys() == [1]).unwrap());
}
