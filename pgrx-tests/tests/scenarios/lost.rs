//! `lost_transactions()` lists each commit beyond the fork, with the tables that it has changed.
//!
//! Depends on the major: the layouts of commit records, of pg_class and of invalidations.

use std::fs;

use slotguard_tests::{Cluster, Lsn, Shutdown, wait_until};

use crate::lost_fixtures::{Pair, assert_refused, call, copy_of, list, tables};
use crate::wal_files::{segment_names, switch_segment};

#[test]
fn lost_transactions_are_listed() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[("track_commit_timestamp", "on")]);
    a.sql("create table untouched (id int)");
    let other = a.create_database("other");
    a.write([1]);
    pair.cut();
    a.write([2]);
    let before = a.insert_lsn();
    a.write([3]);
    let (after, facts) =
        (a.insert_lsn(), "select format('%s %s postgres', xmin, pg_xact_commit_timestamp(xmin))");
    let facts: String = a.get(format!("{facts} from t where id = 3"));
    a.sql("begin; insert into u values (1); rollback");
    a.sql("begin; insert into u values (2); savepoint p; insert into t values (4); commit");
    a.sql("begin; savepoint p; delete from u; savepoint q; release q; rollback to p; delete from t where id = 4; commit");
    a.sql("update u set body = 'x'");
    a.sql("copy u (id) from program 'seq 3'");
    a.sql("update u set body = (select string_agg(md5(n::text), '') from generate_series(1, 500) n)");
    a.sql("select from t for update; alter table untouched add column body int");
    other.write([1]);
    a.sql("select pg_current_xact_id()");
    other.sql("select pg_current_xact_id()");
    let mut open = a.connect();
    open.sql("begin; insert into untouched values (1)");
    a.write([5]);
    let wal = pair.fail_over();

    let (listed, notices) = list(b, &call(&wal));
    let [t, u] = ["public.t", "public.u"];
    assert_eq!(listed, [t, t, "public.t public.u", t, u, u, u, "", "NULL", t]);
    assert!(matches!(&notices[..], [it] if it.message.contains("no shutdown checkpoint")), "{notices:?}");
    let rows = b.sql(format!(
        "select format('%s %s %s', xid, committed_at, database), commit_lsn from {}",
        call(&wal)
    ));
    assert_eq!(rows[1].at::<String>(0), facts);
    assert!((before..after).contains(&rows[1].at::<Lsn>(1)));
    assert!(rows[8].at::<String>(0).ends_with(" other"));

    let other = b.database("other");
    other.sql("create extension slotguard");
    assert_eq!(tables(&other, &wal)[7..], ["NULL", t, "NULL"]);
    assert_refused(
        b,
        &call(&cluster.make_folder("empty")),
        "58P01",
        &format!("00000001{}", &b.wal_file(b.fork())[8..]),
    );
}

#[test]
fn a_table_keeps_its_name_through_new_files_on_either_timeline() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[("wal_compression", "on")]);
    a.sql("create table \"Odd one\" (id int); create table gone (id int)");
    a.sql("create table p (id int) partition by list (id); create table p1 partition of p default");
    a.sql("vacuum full \"Odd one\", gone, pg_proc");
    // Its catalog_xmin keeps the dead rows of pg_class.
    a.create_slot("s");
    b.wait_ready("s");
    pair.cut();
    let story = [
        ("truncate t, u", "public.t public.u"),
        ("insert into u select 1, string_agg(md5(n::text), '') from generate_series(1, 500) n", "public.u"),
        ("insert into t values (1)", "public.t"),
        ("begin; truncate t; rollback; insert into t values (2)", "public.t"),
        ("cluster t using t_pkey", ""),
        ("delete from t", "public.t"),
        ("alter table u alter id type bigint", "public.u"),
        ("delete from u", "public.u"),
        ("truncate p", "public.p public.p1"),
        ("insert into p values (1)", "public.p1"),
        ("insert into \"Odd one\" values (1); insert into gone values (1)", "public.\"Odd one\" public.gone"),
        ("create function one() returns int return 1", ""),
        (
            "create table fresh (id serial primary key, body text); insert into fresh default values",
            "public.fresh",
        ),
        // After the checkpoint, the row of pg_class is logged within an image of its page.
        ("checkpoint; create table imaged as select 1", "public.imaged"),
        ("truncate fresh", "public.fresh"),
        ("insert into fresh default values; drop table fresh", "public.fresh"),
        ("vacuum full pg_class", ""),
        ("create table last as select 1", "public.last"),
    ];
    story.iter().for_each(|(statement, _)| drop(a.sql(statement)));
    let wal = pair.fail_over();
    b.sql("vacuum full \"Odd one\"");
    b.sql("drop table gone; create table here (id int); create table here_too (id int)");

    assert_eq!(tables(b, &wal), story.map(|(_, tables)| tables));
}

#[test]
fn a_transaction_from_before_the_fork_has_all_its_tables() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    a.sql("create table v (id int)");
    let oldest = switch_segment(a);
    a.sql("begin; savepoint p; insert into u values (1); prepare transaction 'early'");
    a.sql("begin; insert into u values (2); prepare transaction 'undone'");
    switch_segment(a);
    a.running_xacts();
    let mut open = a.connect();
    open.sql("begin; savepoint p; insert into v values (1); release p");
    for _ in 0..2 {
        switch_segment(a);
        a.running_xacts();
    }
    let xid: String = a.get("select transaction from pg_prepared_xacts where gid = 'early'");
    pair.cut();
    open.sql("insert into t values (1); commit");
    a.sql("commit prepared 'early'");
    a.sql("rollback prepared 'undone'");
    a.sql("begin; insert into v values (2); prepare transaction 'late'");
    a.sql("begin; insert into u values (3); prepare transaction 'left'");
    a.sql("commit prepared 'late'");
    let wal = pair.fail_over();

    let all = ["public.t public.v", "public.u", "public.v"];
    assert_eq!(tables(b, &wal), all);
    assert_eq!(b.column::<String>(format!("select xid from {}", call(&wal)))[1], xid);

    // The WAL before the fork may come from either node.
    let removed = segment_names(a).into_iter().find(|name| *name > oldest).unwrap();
    fs::remove_file(wal.join(&removed)).unwrap();
    assert_eq!(tables(b, &wal), all);
    fs::remove_file(b.data().join("pg_wal").join(&removed)).unwrap();
    let (listed, notices) = list(b, &call(&wal));
    assert_eq!(listed, [all[0], "NULL", all[2]]);
    assert!(notices[0].severity == "WARNING" && notices[0].message.contains(&removed), "{notices:?}");
}

#[test]
fn a_table_has_its_name_though_a_segment_ends_between_its_file_and_its_row_in_pg_class() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    let (mut blocker, mut creator) = (a.connect(), a.connect());
    blocker.sql("begin; lock pg_type in share mode");
    std::thread::scope(|scope| {
        scope.spawn(|| creator.sql("begin; create table passing (id int); insert into passing values (1)"));
        wait_until("the creation waits", || a.get("select exists (select from pg_locks where not granted)"));
        switch_segment(a);
        blocker.sql("rollback");
    });
    pair.cut();
    creator.sql("drop table passing; commit");
    let wal = pair.fail_over();
    // Until then, its dead row has the name.
    b.sql("vacuum pg_class");

    assert_eq!(tables(b, &wal), ["public.passing"]);
}

#[test]
fn a_table_has_its_name_though_another_lost_commit_comes_between_its_file_and_its_row_in_pg_class() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    let (mut blocker, mut creator) = (a.connect(), a.connect());
    blocker.sql("begin; insert into u values (1); lock pg_type in share mode");
    std::thread::scope(|scope| {
        scope.spawn(|| {
            creator.sql("begin; create table passing (id int); insert into passing values (1); commit")
        });
        wait_until("the creation waits", || a.get("select exists (select from pg_locks where not granted)"));
        switch_segment(a);
        a.write([1]);
        pair.cut();
        blocker.sql("commit");
    });
    let wal = pair.fail_over();

    assert_eq!(tables(b, &wal), ["public.u", "public.passing"]);
}

/// pg_class names no file of pg_attribute, so nothing is left to say whose the file was.
#[test]
fn a_catalog_that_is_rewritten_under_a_transaction_is_no_unknown_table() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    a.sql("vacuum full pg_attribute");
    a.sql("vacuum pg_class");
    // The WAL is read back no further than this.
    switch_segment(a);
    a.sql("checkpoint");
    let mut open = a.connect();
    open.sql("begin; create table fresh as select 1");
    a.sql("vacuum full pg_attribute");
    pair.cut();
    open.sql("commit");

    assert_eq!(tables(b, &pair.fail_over()), ["public.fresh"]);
}

#[test]
fn names_are_in_the_databases_encoding() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    a.sql("create database latin encoding 'LATIN1' template template0");
    a.database("latin").sql("create extension slotguard; create table U&\"caf\\00e9\" (id int)");
    pair.cut();
    a.database("latin").sql("insert into U&\"caf\\00e9\" values (1)");
    let wal = pair.fail_over();

    let is_named = format!("select tables[1]::regclass = U&'\"caf\\00e9\"'::regclass from {}", call(&wal));
    assert!(b.database("latin").get::<bool>(is_named));
}

/// The commit record of a change of rows then names no database. That of a TRUNCATE does, but no record names its table.
#[test]
fn below_wal_level_logical_the_tables_are_unknown_and_one_warning_says_so() {
    for lost in ["insert into u values (1)", "truncate u"] {
        let cluster = Cluster::new();
        let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[("wal_level", "replica")]);
        pair.cut();
        a.sql(lost);
        a.sql(lost);
        let wal = pair.fail_over();

        let (listed, notices) = list(b, &call(&wal));
        let warnings = Vec::from_iter(notices.iter().filter(|notice| notice.severity == "WARNING"));
        assert_eq!(listed, ["NULL"; 2], "{lost}");
        assert!(matches!(warnings[..], [only] if only.message.contains("wal_level")), "{notices:?}");
    }
}

#[test]
fn nothing_is_listed_where_nothing_was_lost() {
    for mode in [Shutdown::Fast, Shutdown::Immediate] {
        let cluster = Cluster::new();
        let Pair { a, b, .. } = &Pair::new(&cluster, &[]);
        a.write([1]);
        b.catch_up(a);
        a.stop(mode);
        b.promote();
        b.write([2]);

        let (listed, notices) = list(b, &call(&a.data().join("pg_wal")));
        assert_eq!(
            (listed.len(), notices.len()),
            (0, matches!(mode, Shutdown::Immediate).into()),
            "{notices:?}"
        );
    }
}

#[test]
fn it_takes_a_promoted_node_a_source_and_a_grant() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    a.sql("create user dba replication");
    pair.cut();
    let from_folder = call(&a.data().join("pg_wal"));
    assert_refused(a, &from_folder, "55000", "no fork");
    assert_refused(b, &from_folder, "55000", "during recovery");
    a.write([1]);
    pair.fail_over();

    assert_refused(b, "slotguard.lost_transactions()", "55000", "no WAL to read");
    assert_refused(b, "slotguard.lost_transactions('nowhere')", "58P01", "nowhere");
    assert_refused(b, "slotguard.lost_transactions('PG_VERSION')", "58030", "PG_VERSION");
    assert_refused(b, "slotguard.lost_on_timeline(0)", "22023", "timeline");
    assert_refused(b, "slotguard.lost_on_timeline(2, 'pg_wal')", "22023", "has not left");
    let mut dba = b.try_connect(&[("user", "dba")]).unwrap();
    for call in [&from_folder, "slotguard.lost_on_timeline(1)"] {
        assert_eq!(dba.try_sql(format!("select from {call}")).unwrap_err().sqlstate(), "42501");
    }
    b.sql("grant execute on function slotguard.lost_transactions to dba");
    assert_eq!(dba.get::<String>(format!("select tables from {from_folder}")), "{public.t}");
}

#[test]
fn memory_does_not_grow_with_the_wal() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[("synchronous_commit", "off")]);
    let commit = |count: u32| {
        a.sql(format!(
            "do $$ begin for n in 1..{count} loop \
               begin insert into u values (n); exception when others then end; commit; end loop; end $$"
        ));
        a.flush_wal();
    };
    pair.cut();
    commit(5000);
    let short = copy_of(&cluster, &a.data().join("pg_wal"), "short");
    commit(60_000);
    let long = pair.fail_over();

    let mut session = b.connect();
    session.sql("set work_mem = '64kB'");
    let [(few, small), (many, large)] = [short, long].map(|wal| {
        let count: u32 =
            session.get(format!("select count(*) from {} where tables = '{{public.u}}'", call(&wal)));
        (count, session.backend().peak_memory())
    });
    assert_eq!((few, many), (5000, 65_000));
    assert!(large < small + 512, "the peak has gone from {small} kB to {large} kB");
}
