//! Openings and assertions for scenarios about slots that a promotion has left held.

use std::fs;
use std::time::Duration;

use slotguard_tests::{Cluster, Node, Status, holds_for, wait_for, wait_until};

use crate::wal_files::lagging_slot;

/// What a slot that lacks WAL shows between the attempts to fetch it, and during one.
pub const LACKS_WAL: &[&str] = &["wal_missing", "backfilling"];

/// Waits until `status` shows the slot as held, for one of these reasons.
#[track_caller]
pub fn wait_held(node: &Node, slot: &str, reasons: &[&str]) -> Status {
    node.wait_status(slot, &format!("is held for {reasons:?}"), |status| {
        let reason = status.reason.as_deref().unwrap_or_default();
        assert_ne!(reason, "invalidated", "{:?}", status.row);
        reasons.contains(&reason) && status.row.get("held")
    })
}

/// The slot is held: the user is told why, no consumer gets at it, and its name cannot be taken.
#[track_caller]
pub fn assert_held(node: &Node, slot: &str, reasons: &[&str]) {
    let status = wait_held(node, slot, reasons);
    assert!(!status.ready && status.detail.is_some() && status.hint.is_some(), "{status:?}");
    assert!(node.try_slot(slot).is_none_or(|slot| !slot.invalidated));
    node.wait_for_log(&format!("WARNING:  slotguard: slot \"{slot}\" is held: "));

    let messages = reasons.iter().map(|reason| format!("replication slot \"{slot}\" is held: {reason}"));
    let messages: Vec<String> = messages.collect();
    for refusal in [
        node.consumer(slot).try_start().err(),
        node.try_sql(format!("select pg_logical_slot_get_changes('{slot}', null, null)")).err(),
        node.try_sql(format!("select pg_replication_slot_advance('{slot}', pg_current_wal_lsn())")).err(),
    ] {
        let refusal = refusal.expect("a consumer got at the held slot");
        let report = refusal.report();
        assert!(report.sqlstate == "55000" && messages.contains(&report.message), "{refusal}");
        assert!(!report.detail.is_empty() && !report.hint.is_empty(), "{refusal}");
    }

    for (mut session, create) in [
        (node.connect(), format!("select pg_create_logical_replication_slot('{slot}', 'pgoutput')")),
        (node.connect_replication(), format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput")),
    ] {
        let refusal = session.try_sql(create).expect_err("a client took the held slot's name");
        // What keeps slotguard from making the slot, such as a lack of room, stops the server first.
        let is_expected =
            if node.try_slot(slot).is_some() { ["42710"].as_slice() } else { &["55000", "53400", "42501"] };
        assert!(is_expected.contains(&refusal.sqlstate()), "{refusal}");
    }
}

/// Reads all that the slot has, as a consumer does that tries again for as long as the slot is held.
/// It does not query `status`, which would wake the worker: the slot must come to work by itself.
#[track_caller]
pub fn consume_once_admitted(node: &Node, slot: &str) -> Vec<i64> {
    let mut consumer = wait_for(&format!("{slot} admits its consumer"), || {
        node.consumer(slot).try_start().inspect_err(|refusal| {
            // One that has acquired the slot just as it is let go has read the state that stood in for its own.
            let says = |words| refusal.report().message.contains(words);
            assert!(says("is held") || says("is not up to date yet"), "{refusal}");
        })
    });
    consumer.read_all();
    consumer.confirm_all();
    consumer.close()
}

/// Gives the node test_decoding under the name `spare`, in a folder of its own.
pub fn install_spare_plugin(node: &Node) {
    let folder: String = node.get("select setting from pg_config where name = 'PKGLIBDIR'");
    node.write_file("spare.new", fs::read(format!("{folder}/test_decoding.so")).unwrap());
    fs::rename(node.data().join("spare.new"), node.data().join("spare.so")).unwrap();
}

/// A primary whose slot `s` has the keys 1 to 10, and a standby that lacks the slot's plugin.
#[track_caller]
pub fn pair_lacking_the_plugin(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    for node in [&a, &b] {
        node.reload(&[("dynamic_library_path", &format!("$libdir:{}", node.data().display()))]);
        if node.get("select current_setting('output_plugin_libraries', true) is not null") {
            node.reload(&[("output_plugin_libraries", "spare, test_decoding, pgoutput")]);
        }
    }
    install_spare_plugin(&a);
    a.connect().sql("select pg_create_logical_replication_slot('s', 'spare')");
    a.write(1..=10);
    b.wait_reason("s", "plugin_missing");
    (a, b)
}

/// A dead primary whose slot `s` has the keys 1 to 4, and a standby with no source for that slot's WAL.
#[track_caller]
pub fn pair_lacking_the_wal(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    lagging_slot(&a);
    let b = cluster.node("b").backup_of(&a).create();
    a.kill();
    b.write_file("standby.signal", "");
    b.start();
    b.wait_reason("s", "wal_missing");
    (a, b)
}

/// Has a primary whose worker does not run take checkpoints, until the standby shows `s` as stale.
#[track_caller]
pub fn go_stale(standby: &Node, primary: &Node) {
    wait_until("the standby gives up on the records", || {
        primary.sql("checkpoint");
        standby.catch_up(primary);
        standby.sql("select slotguard.sync()");
        let is_ready = standby.is_ready("s");
        if is_ready {
            holds_for(Duration::from_secs(1), "time alone changes nothing", || standby.is_ready("s"));
        }
        !is_ready
    });
    standby.wait_reason("s", "stale");
}
