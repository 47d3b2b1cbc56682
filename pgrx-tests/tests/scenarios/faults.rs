//! A crash at any step between reading a slot and saving its copy loses nothing. A full or broken
//! disk at a step that writes is reported, stops no server, and is got over once it clears.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use slotguard_tests::{Cluster, Node, Signal, Sink, wait_for, wait_until};

use crate::fixtures::{create_unrecorded, drop_unrecorded, guarded_pair, sync};

/// A primary `a` with the slot `s`, its standby `b`, and the slot's consumer.
struct Scene {
    a: Node,
    b: Node,
    sink: Sink,
}

/// Leads up to a point. It calls its second argument, with `a` and `b`, just before they get there.
type Story = fn(&Cluster, &dyn Fn(&Node, &Node)) -> Scene;

#[derive(Clone, Copy)]
enum On {
    A,
    B,
}

#[derive(Clone, Copy)]
struct Case {
    point: &'static str,
    on: On,
    story: Story,
}

impl Case {
    /// Returns the node at fault too.
    fn reach(self, cluster: &Cluster, action: &str) -> (Scene, Node) {
        let pick = |a: &Node, b: &Node| if matches!(self.on, On::A) { a.clone() } else { b.clone() };
        let scene = (self.story)(cluster, &|a, b| pick(a, b).arm(self.point, action));
        let node = pick(&scene.a, &scene.b);
        node.wait_hit(self.point);
        (scene, node)
    }

    fn crash(self) {
        let cluster = Cluster::new();
        let (scene, node) = self.reach(&cluster, "crash");
        node.wait_for_log("all server processes terminated; reinitializing");
        wait_for("the node has recovered", || node.try_connect(&[]));
        scene.fails_over_whole();
    }

    /// `reason` is what the slot shows while the trouble lasts. None for a step that the slot can do
    /// without, and which is not tried again at once: each kind of trouble then takes its own cluster.
    fn trouble(self, reason: Option<&str>) {
        let troubles = [("enospc", "No space left on device"), ("eio", "Input/output error")];
        for troubles in troubles.chunks(if reason.is_some() { 2 } else { 1 }) {
            let cluster = Cluster::new();
            let (scene, node) = self.reach(&cluster, troubles[0].0);
            for (action, words) in troubles {
                node.arm(self.point, action);
                node.wait_for_log(&format!("failpoint {}: {words}", self.point));
                assert!(node.get::<String>("select last_error from slotguard.stats").contains(words));
                if let Some(reason) = reason {
                    node.wait_reason("s", reason);
                }
            }
            node.disarm(self.point);
            scene.fails_over_whole();
            assert!(!node.log().contains("terminating any other active server processes"));
        }
    }
}

impl Scene {
    fn fails_over_whole(self) {
        let Scene { a, b, mut sink } = self;
        if a.is_running() {
            a.wait_ready("s");
            // No whole set is asked for: slotguard must get there by itself.
            let restart = a.slot("s").restart_lsn;
            b.wait_status("s", "is current", |status| status.ready && status.restart_lsn >= restart);
            b.wait_dropped("passing");
            a.write(101..=103);
            a.churn_catalog();
            b.restartpoint(&a);
            b.wait_covered();
            b.take_over_from(&a);
        }
        b.write([104]);
        let verdict = sink.judge(&b);
        assert!(verdict.is_exact(), "{verdict:?}");
        b.wait_ready("s");
        assert_eq!(b.slot_names(), ["s"]);
    }
}

fn new_slot(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    sync(&b, &a);
    let _stopped = a.worker().pause_when_idle();
    create_unrecorded(&a, "s");
    a.write(1..=5);
    arm(&a, &b);
    Scene { a, b, sink: Sink::new("s") }
}

fn confirmation(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let ((a, b), mut sink) = (guarded_pair(cluster), Sink::new("s"));
    a.write(1..=5);
    sink.read_all(&a).unwrap();
    b.wait_confirmed("s", sink.position());
    sync(&b, &a);
    let mut writer = a.connect();
    arm(&a, &b);
    let position = sink.position();
    // The crash may come first, if the walsender was not quite past it.
    let _ = writer.try_sql("insert into t values (6)");
    wait_until("the row is confirmed", || {
        sink.read_for(&a, std::time::Duration::from_millis(5)).unwrap();
        sink.position() > position || a.log().contains("terminating any other")
    });
    Scene { a, b, sink }
}

fn moved_slot(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let ((a, b), mut sink) = (guarded_pair(cluster), Sink::new("s"));
    let (first, _stopped) = (a.slot("s"), a.worker().pause_when_idle());
    a.write(1..=5);
    wait_until("the slot has moved", || {
        a.running_xacts();
        sink.read_all(&a).unwrap();
        let now = a.slot("s");
        now.restart_lsn > first.restart_lsn && now.catalog_xmin > first.catalog_xmin
    });
    sink.hang_up();
    a.wait_released("s");
    a.write(6..=10);
    a.churn_catalog();
    arm(&a, &b);
    Scene { a, b, sink }
}

fn remade_slot(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let (a, b) = guarded_pair(cluster);
    let _stopped = a.worker().pause_when_idle();
    drop_unrecorded(&a, "s");
    create_unrecorded(&a, "s");
    a.write(1..=5);
    arm(&a, &b);
    Scene { a, b, sink: Sink::new("s") }
}

fn dropped_slot(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let (a, b) = guarded_pair(cluster);
    a.create_slot("passing");
    a.write(1..=5);
    b.wait_ready("passing");
    arm(&a, &b);
    a.drop_slot("passing");
    Scene { a, b, sink: Sink::new("s") }
}

fn enabled_standby(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let (a, b) = guarded_pair(cluster);
    b.reload(&[("slotguard.enabled", "off")]);
    wait_until("the anchor has gone", || b.own_slot_names().is_empty());
    a.write(1..=5);
    arm(&a, &b);
    // A reload would wait for an answer, which the crash may cut off.
    b.configure(&[("slotguard.enabled", "on")]);
    b.postmaster().signal(Signal::HUP);
    Scene { a, b, sink: Sink::new("s") }
}

/// The standby is running before it hears of a slot that needs older WAL and mapping files.
fn late_standby(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let a = cluster.primary("a");
    a.create_slot("s");
    a.write(1..=5);
    a.churn_catalog();
    a.sql("vacuum full pg_class");
    a.write(6..=10);
    a.sql("select slotguard.sync()");
    a.arm("record_write", "eio");
    let b = cluster.node("b").standby_of(&a).create();
    b.start();
    b.disarm("record_write");
    wait_until("the standby has its anchor", || !b.own_slot_names().is_empty());
    arm(&a, &b);
    a.disarm("record_write");
    Scene { a, b, sink: Sink::new("s") }
}

fn new_member(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let a = cluster.primary("a");
    a.create_slot("s");
    a.write(1..=5);
    a.wait_ready("s");
    let b = cluster.node("b").standby_of(&a).create();
    arm(&a, &b);
    b.start();
    Scene { a, b, sink: Sink::new("s") }
}

fn promotion(cluster: &Cluster, arm: &dyn Fn(&Node, &Node)) -> Scene {
    let ((a, b), mut sink) = (guarded_pair(cluster), Sink::new("s"));
    a.write(1..=5);
    sink.read_all(&a).unwrap();
    sink.hang_up();
    a.write(6..=10);
    a.churn_catalog();
    sync(&b, &a);
    a.kill();
    // A postmaster that reaps a crashed child just before the startup process overlooks the crash.
    let _stopped = b.worker().pause_when_idle();
    b.promote();
    b.wait_for_log("ready to accept connections");
    arm(&a, &b);
    Scene { a, b, sink }
}

/// A row is: the test's name, the point, the node, the story, and for a step that can meet a bad
/// disk, the argument of [`Case::trouble`].
macro_rules! cases {
    ($($name:ident: $point:literal, $on:ident, $story:ident $(, $reason:expr)?;)*) => {
        const POINTS: &[&str] = &[$($point),*];
        $(mod $name {
            const CASE: super::Case = super::Case { point: $point, on: super::On::$on, story: super::$story };

            #[test]
            fn a_crash_loses_nothing() {
                CASE.crash();
            }
            $(
                #[test]
                fn a_bad_disk_is_reported_and_got_over() {
                    CASE.trouble($reason);
                }
            )?
        })*
    };
}

cases! {
    writing_a_slots_tag: "tag_write", A, new_slot, Some("error");
    renaming_a_slots_tag: "tag_rename", A, new_slot, Some("error");
    after_a_confirmation: "confirmation_told", A, confirmation;
    after_the_scan: "recorder_scanned", A, moved_slot;
    creating_the_pin: "pin_create", A, new_slot, Some("no_pin");
    lowering_the_pin: "pin_lower", A, new_slot;
    saving_the_pin: "pin_save", A, new_slot, None;
    reading_a_snapshot: "snapshot_read", A, moved_slot, Some("error");
    before_the_first_record: "record_write", A, new_slot;
    before_a_record: "record_write", A, moved_slot, Some("error");
    after_a_record: "record_flushed", A, moved_slot;
    raising_the_pin: "pin_raise", A, moved_slot;
    writing_the_members: "state_write", A, new_member, None;
    renaming_the_members: "state_rename", A, new_member, None;

    creating_the_anchor: "anchor_create", B, enabled_standby, Some("error");
    saving_the_anchor: "anchor_save", B, late_standby, None;
    writing_the_state: "state_write", B, enabled_standby, None;
    renaming_the_state: "state_rename", B, enabled_standby, None;
    reading_records: "follower_read", B, moved_slot;
    applying_records: "follower_apply", B, moved_slot;
    writing_a_snapshot: "snapshot_write", B, moved_slot, Some("error");
    renaming_a_snapshot: "snapshot_rename", B, moved_slot, Some("error");
    creating_a_copy: "copy_create", B, new_slot, Some("error");
    writing_a_copys_tag: "tag_write", B, new_slot, Some("error");
    persisting_a_copy: "copy_persist", B, new_slot, Some("error");
    moving_a_copy: "copy_update", B, moved_slot, Some("error");
    saving_a_copy: "copy_save", B, remade_slot, Some("error");
    retagging_a_copy: "tag_rename", B, remade_slot, Some("error");
    dropping_a_copy: "copy_drop", B, dropped_slot, None;
    writing_a_segment: "segment_write", B, late_standby, Some("wal_missing");
    installing_a_segment: "segment_install", B, late_standby, Some("wal_missing");
    writing_a_mapping: "mapping_write", B, late_standby, Some("wal_missing");

    beginning_the_takeover: "takeover_begin", B, promotion;
    adopting_a_copy: "tag_write", B, promotion, Some("error");
    finishing_the_takeover: "takeover_finish", B, promotion;
}

fn collect_points(folder: &Path, points: &mut BTreeSet<String>) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            collect_points(&path, points);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let source: String = fs::read_to_string(path).unwrap().split_whitespace().collect();
            let first_arguments = |call| source.split(call).skip(1).filter_map(|rest| rest.split('"').next());
            points.extend(first_arguments(".failpoint(\"").map(str::to_owned));
            for kind in first_arguments("files::replace(\"") {
                points.extend([format!("{kind}_write"), format!("{kind}_rename")]);
            }
        }
    }
}

#[test]
fn the_table_names_every_point_in_the_source() {
    let mut points = BTreeSet::new();
    collect_points(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../src"), &mut points);
    // These have nothing to do with a slot's way to its copy.
    let others = [
        include_str!("held.rs"),
        include_str!("major_upgrade.rs"),
        include_str!("recopy.rs"),
        include_str!("recopy_halfway.rs"),
        include_str!("subscriber_gaps.rs"),
        include_str!("two_phase.rs"),
    ]
    .concat();
    points.retain(|point| POINTS.contains(&point.as_str()) || !others.contains(&format!(".arm(\"{point}\"")));
    assert_eq!(points, POINTS.iter().map(|&point| point.to_owned()).collect());
}
