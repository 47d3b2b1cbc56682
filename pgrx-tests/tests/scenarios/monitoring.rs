//! The queries of contrib/monitoring and the check of contrib/patroni tell the truth about a cluster.

use std::collections::BTreeMap;

use slotguard_tests::{Cluster, Node, Shutdown, wait_for};

use crate::fixtures::{guarded_pair, sync};

/// Runs the queries as a member of pg_monitor. A sample is named `metric` or `metric{label,label}`.
fn samples(node: &Node) -> BTreeMap<String, f64> {
    let mut session = node.try_connect(&[("user", "monitor")]).expect("connect as the monitor");
    let mut samples = BTreeMap::new();
    for section in Cluster::repository_text("contrib/monitoring/queries.yaml").split("\n\n") {
        let Some((head, rest)) = section.split_once("query: |") else { continue };
        let (prefix, (query, columns)) =
            (head.split(':').next().unwrap(), rest.split_once("metrics:").unwrap());
        let columns = columns.lines().filter_map(|line| line.trim().strip_prefix("- ")?.split_once(':'));
        let (labels, values): (Vec<_>, Vec<_>) = columns.partition(|(_, usage)| usage.contains("LABEL"));
        for row in session.sql(query) {
            let labels: Vec<String> = labels.iter().map(|(label, _)| row.get(label)).collect();
            let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
            for (column, _) in &values {
                let earlier = samples.insert(format!("{prefix}_{column}{labels}"), row.get(column));
                assert_eq!(earlier, None, "{prefix}_{column}{labels} comes twice");
            }
        }
    }
    samples
}

type Test = fn(f64) -> bool;

#[track_caller]
fn shows(node: &Node, expected: &[(&str, Test)]) {
    wait_for(&format!("{} shows the samples", node.name()), || {
        let samples = samples(node);
        match expected.iter().find(|(name, holds)| !samples.get(*name).is_some_and(|&value| holds(value))) {
            Some((name, _)) => Err((*name, samples)),
            None => Ok(()),
        }
    });
}

const ZERO: Test = |value| value == 0.0;
const ONE: Test = |value| value == 1.0;
const SOME: Test = |value| value > 0.0;

#[test]
fn the_queries_follow_a_cluster_into_trouble() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.sql("create role monitor login in role pg_monitor");
    a.write([1]);
    sync(&b, &a);
    shows(
        &a,
        &[
            ("slotguard_standby", ZERO),
            ("slotguard_check_warnings{barrier}", ZERO),
            ("slotguard_in_doubt", ZERO),
        ],
    );
    shows(&b, &[("slotguard_standby", ONE), ("slotguard_failover_ready", ONE), ("slotguard_covered", ONE)]);
    for node in [&a, &b] {
        shows(node, &[("slotguard_worker_up", ONE), ("slotguard_slot_ready{s,}", ONE)]);
        shows(
            node,
            &[("slotguard_wal_retained_bytes{s}", SOME), ("slotguard_barrier_stalled_seconds", ZERO)],
        );
    }

    b.sql("select pg_create_physical_replication_slot('taken')");
    a.create_slot("taken");
    shows(&b, &[("slotguard_slot_ready{taken,name_clash}", ZERO), ("slotguard_failover_ready", ZERO)]);
    shows(
        &b,
        &[("slotguard_check_errors{ready}", ONE), ("slotguard_wal_retained_bytes{slotguard_anchor}", SOME)],
    );

    a.reload(&[("slotguard.barrier", "b")]);
    b.stop(Shutdown::Fast);
    a.write([2]);
    let _consumer = a.consumer("s").start();
    shows(&a, &[("slotguard_barrier_stalled_seconds", SOME), ("slotguard_barrier_timed_out", ZERO)]);
    a.reload(&[("slotguard.barrier_timeout", "1ms")]);
    shows(&a, &[("slotguard_barrier_timed_out", ONE), ("slotguard_barrier_timeouts_total", ONE)]);
}

fn pre_promote(cluster: &Cluster, node: &Node) -> Result<String, String> {
    let script = cluster.import("contrib/patroni/pre-promote.sh");
    let psql = cluster.command("psql");
    let bindir = std::path::Path::new(psql.get_program()).parent().expect("a folder");
    let mut shell = cluster.command("/bin/sh");
    cluster.spawn(shell.env("PATH", bindir).arg(script).arg(node.conninfo())).finish()
}

#[test]
fn the_pre_promote_check_refuses_only_a_standby_that_would_lose_a_slot() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    pre_promote(&cluster, &b).unwrap();

    b.sql("select pg_create_physical_replication_slot('taken')");
    a.create_slot("taken");
    sync(&b, &a);
    let refusal = pre_promote(&cluster, &b).unwrap_err();
    assert!(refusal.contains("taken (name_clash)"), "{refusal}");

    b.reload(&[("slotguard.enabled", "off")]);
    pre_promote(&cluster, &b).unwrap();
}

#[test]
fn the_pre_promote_check_refuses_a_standby_that_has_heard_of_no_slots() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.arm("record_write", "eio");
    let b = cluster.node("b").standby_of(&a).create();
    b.start();

    let refusal = pre_promote(&cluster, &b).unwrap_err();

    assert!(refusal.contains("(no_record)"), "{refusal}");
    a.disarm("record_write");
    b.wait_ready("s");
    pre_promote(&cluster, &b).unwrap();
}

#[test]
fn the_pre_promote_check_passes_a_primary_that_was_started_as_a_standby() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.wait_ready("s");

    for (key, mode) in [(1, Shutdown::Fast), (2, Shutdown::Immediate)] {
        a.write([key]);
        a.stop(mode);
        a.write_file("standby.signal", "");
        a.start();
        pre_promote(&cluster, &a).unwrap();
        a.promote();
        assert_eq!(a.consume("s"), [key]);
    }
}
