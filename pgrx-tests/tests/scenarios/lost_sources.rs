//! WAL that is missing, damaged, rewound or another's never reads as "nothing was lost".

use std::fs;

use slotguard_tests::{Cluster, Lsn, Node, Shutdown, wait_until};

use crate::lost_fixtures::{Pair, SEGMENT, assert_refused, call, copy_of, list, tables};
use crate::wal_files::{Archive, has_partial_file, switch_segment, write_segments};

const FROM_ARCHIVE: &str = "slotguard.lost_transactions()";

/// Asserts that `count` commits are listed, with a warning that more may follow in `file`.
#[track_caller]
fn assert_may_go_on(node: &Node, call: &str, count: usize, file: &str) {
    let (listed, notices) = list(node, call);
    assert_eq!(listed.len(), count);
    let is_it = |text: &str| text.contains("cannot tell") && text.contains(file);
    assert!(notices.iter().any(|it| it.severity == "WARNING" && is_it(&it.message)), "{notices:?}");
}

#[test]
fn rewound_wal_does_not_read_as_nothing_lost() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    a.sql("checkpoint");
    pair.cut();
    a.write(1..=3);
    let wal = pair.fail_over();
    assert_eq!(tables(b, &wal).len(), 3);

    a.rewind(b);
    assert_refused(b, &call(&wal), "55000", "cannot tell");
    assert_refused(b, "slotguard.lost_transactions('pg_wal')", "55000", "cannot tell");
}

#[test]
fn a_file_that_is_missing_stale_or_anothers_is_named() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    let stale = copy_of(&cluster, &a.data().join("pg_wal"), "stale");
    pair.cut();
    a.flush_wal();
    let files = write_segments(a, 1..=3);
    a.write([4]);
    let last = a.wal_file(a.insert_lsn());
    let wal = pair.fail_over();
    let count = tables(b, &wal).len();
    let with = |file: &str, bytes: Option<Vec<u8>>, check: &dyn Fn()| {
        let (path, whole) = (wal.join(file), fs::read(wal.join(file)).unwrap());
        bytes.map_or_else(|| fs::remove_file(&path), |bytes| fs::write(&path, bytes)).unwrap();
        check();
        fs::write(path, whole).unwrap();
    };
    let refused =
        |file: &str, bytes, sqlstate| with(file, bytes, &|| assert_refused(b, &call(&wal), sqlstate, file));

    assert_refused(b, &call(&stale), "55000", &files[0]);
    refused(&files[0], None, "58P01");
    refused(&files[1], None, "58P01");
    with(&last, None, &|| assert_may_go_on(b, &call(&wal), count - 1, &last));
    refused(&files[1], Some(vec![0; SEGMENT as usize]), "XX001");
    refused(&last, Some(vec![0; 100]), "XX001");
    refused(&files[1], fs::read(wal.join(&files[2])).ok(), "XX001");
    refused(&files[0], fs::read(b.data().join("pg_wal").join(b.wal_file(b.fork()))).ok(), "55000");
    let mut anothers = fs::read(wal.join(&last)).unwrap();
    // The system identifier.
    anothers[24] ^= 1;
    refused(&last, Some(anothers), "55000");

    // As pg_receivewal leaves its last file.
    fs::rename(wal.join(&last), wal.join(format!("{last}.partial"))).unwrap();
    assert_may_go_on(b, &call(&wal), count, &last);
}

/// The old primary may have started again, and pg_receivewal not.
#[test]
fn a_shutdown_checkpoint_does_not_end_a_partial_file() {
    for count in [0, 1] {
        let cluster = Cluster::new();
        let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
        switch_segment(a);
        a.running_xacts();
        pair.cut();
        (0..count).for_each(|_| _ = a.sql("insert into u values (1)"));
        let (last, wal) = (a.wal_file(a.insert_lsn()), a.data().join("pg_wal"));
        b.promote();
        a.stop(Shutdown::Fast);
        assert_eq!(tables(b, &wal).len(), count);

        fs::rename(wal.join(&last), wal.join(format!("{last}.partial"))).unwrap();
        match count {
            0 => assert_refused(b, &call(&wal), "55000", "cannot tell"),
            _ => assert_may_go_on(b, &call(&wal), count, &last),
        }
    }
}

#[test]
fn damage_anywhere_is_an_error_or_changes_nothing() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    switch_segment(a);
    a.running_xacts();
    pair.cut();
    a.sql("insert into u select n, repeat('x', 100) from generate_series(1, 100) n");
    let last_three = a.insert_lsn();
    a.write(1..=3);
    let (end, file) = (a.insert_lsn(), a.wal_file(a.insert_lsn()));
    let wal = pair.fail_over();
    let (path, whole, all) = (wal.join(&file), fs::read(wal.join(&file)).unwrap(), tables(b, &wal));
    let offset = |lsn: Lsn| (lsn.0 % SEGMENT) as usize;
    let (mut session, mut errors) = (b.connect(), 0);

    let places = (0..offset(last_three)).step_by(211).chain((offset(last_three)..offset(end)).step_by(3));
    for (index, place) in places.chain([8192, 8196, 8200]).enumerate() {
        let mut bytes = whole.clone();
        bytes[place] ^= [0x01, 0x40, 0xFF][index % 3];
        fs::write(&path, bytes).unwrap();
        let told = session.notices().len();
        match session.try_sql(format!("select array_to_string(tables, ' ') from {}", call(&wal))) {
            Ok(rows) => {
                let is_warned = session.notices()[told..].iter().any(|it| it.severity == "WARNING");
                let listed = Vec::from_iter(rows.iter().map(|row| row.at::<String>(0)));
                assert!(listed == all || is_warned, "byte {place} hides a commit");
            }
            Err(error) => {
                assert!(error.report().message.contains(&file), "byte {place}: {error}");
                errors += 1;
            }
        }
    }
    assert!(errors > 150, "only {errors} errors");
}

#[test]
fn an_unfinished_last_record_is_no_damage_before_or_after_crash_recovery() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    pair.cut();
    a.write([1]);
    a.sql("select pg_logical_emit_message(true, 'long', repeat('x', 1100000))");
    let last = a.wal_file(a.insert_lsn());
    let wal = pair.fail_over();
    fs::write(wal.join(last), vec![0; SEGMENT as usize]).unwrap();
    assert_eq!(tables(b, &wal), ["public.t"]);

    a.start();
    a.sql("insert into u values (1)");
    a.kill();
    assert_eq!(tables(b, &wal), ["public.t", "public.u"]);
}

#[test]
fn a_commit_record_that_a_crash_has_cut_short_is_no_lost_commit() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    switch_segment(a);
    pair.cut();
    let mut session = a.connect();
    // Its record lists them all, and so is longer than a page.
    session.sql(format!("begin; {}", "savepoint p; insert into u values (1); release p;".repeat(2500)));
    let commit = a.insert_lsn();
    session.sql("commit");
    let (file, next_page) = (a.wal_file(commit), (commit.0 % SEGMENT / 8192 + 1) * 8192);
    let wal = pair.fail_over();
    let mut bytes = fs::read(wal.join(&file)).unwrap();
    bytes[next_page as usize..].fill(0);
    fs::write(wal.join(file), bytes).unwrap();

    assert_eq!(tables(b, &wal), [""; 0]);
}

#[test]
fn the_archive_serves_and_may_lack_the_end() {
    let cluster = Cluster::new();
    let archive = Archive::new(&cluster, "archive");
    let pair =
        Pair::new(&cluster, &[("archive_mode", "on"), ("archive_command", &archive.archive_command())]);
    let Pair { a, b, .. } = &pair;
    pair.cut();
    let mut files = Vec::new();
    for key in 1..=3 {
        a.write([key]);
        files.push(a.get::<String>("select pg_walfile_name(pg_switch_wal() - 1)"));
    }
    archive.wait_for(&files[2]);
    a.write([4]);
    let last = a.wal_file(a.insert_lsn());
    let wal = pair.fail_over();
    b.reload(&[("restore_command", &archive.restore_command())]);
    assert_may_go_on(b, FROM_ARCHIVE, 3, &last);

    // The archive makes up for what the old primary has removed.
    fs::remove_file(wal.join(&files[0])).unwrap();
    assert_eq!(tables(b, &wal).len(), 4);
    assert_refused(b, &call(&cluster.make_folder("empty")), "58P01", &files[0]);
    for file in [&files[1], &files[0]] {
        fs::remove_file(archive.0.join(file)).unwrap();
        assert_refused(b, FROM_ARCHIVE, "58P01", file);
    }

    b.reload(&[("restore_command", "no-such-program secret")]);
    let error = b.try_sql(format!("select from {FROM_ARCHIVE}")).unwrap_err();
    assert!(error.sqlstate() == "58030" && !error.to_string().contains("secret"), "{error}");

    b.reload(&[("restore_command", "echo half > %p; sleep 60")]);
    for end in ["pg_cancel_backend", "pg_terminate_backend"] {
        let mut waiting = b.spawn(format!("select from {FROM_ARCHIVE}"));
        wait_until("the command hangs", || has_partial_file(b));
        b.sql(format!("select {end}({})", waiting.backend().pid()));
        assert!(waiting.finish().unwrap_err().sqlstate().starts_with("57"));
        wait_until("its file is gone", || !has_partial_file(b));
    }
}

#[test]
fn an_earlier_failover_is_read_by_its_timeline() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    pair.cut();
    a.write([1]);
    let first = pair.fail_over();
    let (c, link) = cluster.linked_standby("c", b);
    c.catch_up(b);
    link.close();
    b.sql("insert into u values (1)");
    b.kill();
    c.promote();

    assert_eq!(list(&c, &call(&b.data().join("pg_wal"))).0, ["public.u"]);
    assert_refused(&c, &call(&first), "58P01", "00000002");
    assert_eq!(list(&c, &format!("slotguard.lost_on_timeline(1, '{}')", first.display())).0, ["public.t"]);
}

/// Beyond its WAL, the first file of a timeline has repeats of the fork's page, and no zeros.
#[test]
fn a_promoted_node_may_die_within_a_record_in_its_first_file() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    let (c, link) = cluster.linked_standby("c", a);
    pair.cut();
    link.close();
    c.stop(Shutdown::Fast);
    pair.fail_over();
    b.flush_wal();
    b.write([1]);
    let unwritten = fs::read(b.data().join("pg_wal").join(b.wal_file(b.fork()))).unwrap();
    b.sql("select pg_logical_emit_message(true, 'long', repeat('x', 50000))");
    let torn = ((b.insert_lsn().0 % SEGMENT / 8192 - 1) * 8192) as usize;
    let path = b.data().join("pg_wal").join(b.wal_file(b.fork()));
    b.kill();
    fs::write(&path, [&fs::read(&path).unwrap()[..torn], &unwritten[torn..]].concat()).unwrap();
    c.start();
    c.promote();

    assert_eq!(tables(&c, path.parent().unwrap()).last().unwrap(), "public.t");
}

/// Both nodes have timeline 2, from the same position if the first has shut down.
#[test]
fn an_old_primary_that_is_promoted_again_has_lost_its_successors_timeline() {
    for mode in [Shutdown::Fast, Shutdown::Immediate] {
        let cluster = Cluster::new();
        let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
        if matches!(mode, Shutdown::Immediate) {
            pair.cut();
            a.write([1]);
        }
        a.stop(mode);
        b.promote();
        b.sql("insert into u values (1)");
        b.kill();
        a.write_file("standby.signal", "");
        a.start();
        a.promote();

        assert_eq!(tables(a, &b.data().join("pg_wal")), ["public.u"]);
    }
}

#[test]
fn a_standby_that_is_started_as_a_primary_forks_on_the_same_timeline() {
    let cluster = Cluster::new();
    let pair @ Pair { a, b, .. } = &Pair::new(&cluster, &[]);
    pair.cut();
    a.write([1]);
    a.kill();
    b.stop(Shutdown::Fast);
    fs::remove_file(b.data().join("standby.signal")).unwrap();
    b.start();
    b.sql("insert into u values (1)");

    assert_eq!(tables(b, &a.data().join("pg_wal")), ["public.t"]);
    b.accept_failover();
    assert_eq!(tables(b, &a.data().join("pg_wal")), ["public.t"]);
    assert_refused(b, "slotguard.lost_transactions('pg_wal')", "55000", "not the old primary's");
}
