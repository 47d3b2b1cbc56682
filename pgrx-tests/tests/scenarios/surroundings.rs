//! slotguard holds up among other users, other encodings, dumps and crowds of consumers.

use std::time::Duration;

use slotguard_tests::{Cluster, Consumer, Shutdown, holds_for, wait_until};

use crate::fixtures::guarded_pair;

#[test]
fn a_schema_that_an_ordinary_role_has_made_is_refused() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.sql("drop extension slotguard; drop schema slotguard; create role plain");
    a.sql("create schema slotguard authorization plain");

    let refusal = a.try_sql("create extension slotguard").unwrap_err();

    assert_eq!(refusal.sqlstate(), "42501");
    a.sql("drop schema slotguard; create extension slotguard");
    assert!(!a.get::<bool>("select slotguard.failover_ready()"));
}

#[test]
fn a_transactions_name_in_another_encoding_is_shown_escaped() {
    let cluster = Cluster::new();
    let a = cluster.node("a").set("max_prepared_transactions", "5").start();
    a.sql("create database eastern encoding 'EUC_JP' locale 'C' template template0");
    let mut session = a.database("eastern").try_connect(&[("client_encoding", "UTF8")]).unwrap();
    session.sql("create extension slotguard");
    session.sql("begin; create table u (); prepare transaction '支払'");

    let timeout =
        session.try_sql("select slotguard.create_slot('s', 'pgoutput', timeout => '0')").unwrap_err();

    assert_eq!(timeout.sqlstate(), "57014");
    assert!(timeout.report().detail.contains("prepared transaction '%BB%D9%CA%A7'"), "{timeout}");
}

#[test]
#[cfg_attr(not(feature = "since-17"), ignore = "needs the failover option")]
fn a_dump_of_a_subscription_with_two_phase_and_failover_restores() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let create =
        "create subscription s connection '' publication p with (connect = false, two_phase, failover)";
    a.reload(&[("slotguard.two_phase_guard", "off")]);
    a.sql(create);
    let dump = cluster.folder().join("dump").display().to_string();
    cluster.run("pg_dump", &["--format=custom", "--file", &dump, "--dbname", &a.conninfo()]);
    a.reload(&[("slotguard.two_phase_guard", "on")]);
    a.sql("create database restored");
    let restored = a.database("restored");
    assert_eq!(restored.try_sql(create).unwrap_err().sqlstate(), "0A000");

    cluster.run("pg_restore", &["--exit-on-error", "--dbname", &restored.conninfo(), &dump]);

    assert_eq!(a.get::<i64>("select count(*) from pg_subscription where subfailover"), 2);
}

#[test]
fn the_workers_memory_does_not_grow_with_its_passes() {
    let cluster = Cluster::new();
    let (a, _b) = guarded_pair(&cluster);
    let passes =
        |count: u32| a.sql(format!("select count(slotguard.sync()) from generate_series(1, {count})"));
    passes(500);
    let before = a.worker().private_memory();

    (0..20).for_each(|_| drop(passes(500)));

    let after = a.worker().private_memory();
    assert!(after < before + 100, "from {before} kB to {after} kB");
}

#[test]
fn check_finds_a_quorum_that_a_disconnected_standby_leaves_short() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let c = cluster.standby("c", &a);
    a.reload(&[("slotguard.barrier", "b, c")]);
    a.sql("select slotguard.sync()");
    let severity = || a.get::<String>("select severity from slotguard.check() where name = 'barrier'");
    assert_eq!(severity(), "ok");

    c.stop(Shutdown::Fast);

    wait_until("check() objects", || severity() == "error");
    assert!(b.is_ready("s"));
}

/// How often the walsenders have gone to sleep.
fn sleeps(consumers: &[Consumer]) -> u64 {
    consumers.iter().map(|consumer| consumer.walsender().sleeps()).sum()
}

#[test]
fn held_consumers_do_not_keep_each_other_awake() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    let start = |name: &str| {
        a.create_slot(name);
        a.consumer(name).start()
    };
    let consumers = ["c1", "c2", "c3", "c4", "c5"].map(start);
    a.reload(&[("slotguard.barrier", "b")]);
    b.stop(Shutdown::Fast);
    a.write([1]);
    let held = "select count(*) from pg_stat_activity where wait_event_type = 'Extension'";
    wait_until("all are held", || a.get::<i64>(held) == 5);
    let before = sleeps(&consumers);

    // The worker's answer wakes them all once.
    a.sql("select * from slotguard.status");

    holds_for(Duration::from_millis(500), "they wake a few times a second", || {
        sleeps(&consumers) - before < 1000
    });
}
