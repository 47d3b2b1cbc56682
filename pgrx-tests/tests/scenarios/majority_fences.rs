//! Promise 7: where something is lost, or may be, nobody is served in silence.
//!
//! Depends on the major: how the walreceiver and recovery end.

use std::fs;
use std::time::Duration;

use slotguard_tests::{Cluster, Lsn, Node, Shutdown, Signal, holds_for, wait_until};

use crate::barrier_fixtures::{assert_still_withheld, assert_unanswered, assert_withheld};
use crate::fixtures::guarded_pair;
use crate::lease_fixtures::*;
use crate::majority::assert_flows;
use crate::subscriber_fixtures::{apply_all, plain_publisher, subscriber_pair};
use crate::wal_files::Archive;

/// Longer than the short window and the short timeout.
const OUTLASTS_TIMEOUTS: Duration = Duration::from_secs(3);

/// No timeout lets the consumer of `s` have a new row.
#[track_caller]
fn assert_feeds_nobody(node: &Node, key: i64) {
    node.write([key]);
    let mut peek = node.spawn("select from pg_logical_slot_peek_changes('s', null, null)");
    assert_unanswered(node, &mut peek);
    holds_for(OUTLASTS_TIMEOUTS, "the consumer waits", || !peek.is_done());
    assert!(findings(node, "barrier").contains("release_standby"));
}

fn copy_files(cluster: &Cluster, name: &str, source: &Node) -> Node {
    let copy = cluster.node(name).create();
    fs::remove_dir_all(copy.data()).unwrap();
    cluster.run("cp", &["-a", source.data().to_str().unwrap(), copy.data().to_str().unwrap()]);
    copy
}

#[test]
fn a_primary_that_runs_on_without_a_majority_feeds_nobody() {
    let cluster = Cluster::new();
    let (a, b, d, links) = trio(&cluster, &[SHORT_WINDOW, SHORT_TIMEOUT]);
    links.iter().for_each(|link| link.close());
    cut(&a, &links[0]);

    b.promote();
    d.follow(&b);

    assert_feeds_nobody(&a, 1);
    wait_until("d has vouched", || !is_in_doubt(&b));
    assert_flows(&b, 2, &[]);
}

#[test]
fn a_member_that_was_let_go_gets_no_vote() {
    let cluster = Cluster::new();
    let (a, b, d, [to_b, _to_d]) = trio(&cluster, &[SHORT_TIMEOUT]);
    cut(&a, &to_b);
    assert_flows(&a, 1, &[]);
    a.kill();
    b.promote();

    d.follow(&b);

    b.wait_for_log("standby \"d\" does not vote for this node's failover");
    assert_refused_in_doubt(&b);
}

#[test]
fn of_two_standbys_that_are_promoted_the_old_primary_vouches_for_one() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[SHORT_WINDOW]);
    a.stop(Shutdown::Fast);
    b.promote();
    d.promote();
    a.follow(&b);
    a.start();
    b.wait_for_log("which is covered");

    a.kill();
    a.follow(&d);
    a.start();

    d.wait_for_log("does not vote for this node's failover");
    assert_refused_in_doubt(&d);
}

#[test]
fn an_old_primary_that_starts_again_by_itself_feeds_nobody() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &[("slotguard.failover_window", "4s")]);
    cut(&a, &link);
    a.write(1..=10);
    a.kill();
    b.promote();
    a.configure(&[SHORT_WINDOW]);

    a.start();

    assert_feeds_nobody(&a, 11);
    let mut consumer = a.spawn("select from pg_create_logical_replication_slot('new', 'test_decoding')");
    holds_for(WINDOW, "the old window ends no wait", || !consumer.is_done());
}

#[test]
fn a_subscriber_gets_nothing_from_the_old_primary_after_its_successor_has_died() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[]);
    let z = cluster.subscriber("z");
    a.publish();
    let subscription = z.subscribe("sub", &a, "copy_data = false");
    b.wait_ready("sub");
    b.take_over_from(&a);
    subscription.point_at(&b);
    b.write(1..=30);
    subscription.catch_up(&b);
    b.kill();

    a.start();
    subscription.point_at(&a);
    a.write(101..=200);

    wait_until("the subscriber waits", || findings(&a, "barrier").contains("release_standby('b')"));
    holds_for(WINDOW, "the subscriber has b's rows alone", || z.keys() == Vec::from_iter(1..=30));
}

/// Patroni's steps for a crashed leader, which give it the highest LSN.
#[test]
fn a_stale_leader_that_is_elected_again_is_in_doubt() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[("archive_mode", "on"), ("archive_command", "true")]);
    b.take_over_from(&a);
    assert_flows(&b, 1, &[]);
    b.kill();
    cluster.run("postgres", &["--single", "-D", a.data().to_str().unwrap(), "template1"]);
    a.configure(&[SHORT_WINDOW]);
    a.write_file("standby.signal", "");
    a.start();

    a.promote();

    // It has had no time to verify the slot's WAL, and until then refuses the consumer for that.
    a.wait_status("s", "is not held", |status| !status.row.get::<bool>("held"));
    assert_refused_in_doubt(&a);
}

#[test]
fn a_former_subscriber_that_never_reached_its_successor_is_in_doubt() {
    let cluster = Cluster::new();
    let (p, (a, b, _link)) = (plain_publisher(&cluster), subscriber_pair(&cluster, ["a", "b"], &[]));
    a.subscribe("s", &p, "copy_data = false");
    a.stop(Shutdown::Fast);
    b.promote();
    a.configure(&[SHORT_WINDOW]);
    a.write_file("standby.signal", "");
    a.start();
    p.write(1..=5);
    p.wait_confirmed("s", apply_all(&b, &p));
    b.kill();

    a.promote();

    p.write([6]);
    a.wait_for_log("may lack transactions that subscription \"s\" has confirmed");
    assert!(is_in_doubt(&a) && a.keys().is_empty());
}

#[test]
fn a_primary_that_is_restored_from_a_file_copy_is_in_doubt() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.stop(Shutdown::Fast);
    let restored = copy_files(&cluster, "restored", &a);
    a.start();
    assert_flows(&a, 1, &[]);
    a.kill();

    restored.start();

    assert_refused_in_doubt(&restored);
    restored.accept_failover();
    restored.restart();
    assert_flows(&restored, 2, &[]);
}

#[test]
fn a_primary_whose_files_are_put_back_into_the_same_directory_is_in_doubt() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    a.stop(Shutdown::Fast);
    let backup = copy_files(&cluster, "backup", &a);
    a.start();
    assert_flows(&a, 1, &[]);
    a.stop(Shutdown::Fast);
    let data = a.data().display().to_string();
    cluster.run("find", &[&data, "-mindepth", "1", "-delete"]);
    cluster.run("cp", &["-a", &format!("{}/.", backup.data().display()), &data]);

    a.start();

    assert_refused_in_doubt(&a);
}

#[test]
fn a_node_in_doubt_hands_out_no_snapshot_of_a_temporary_slot() {
    let cluster = Cluster::new();
    let (_a, b) = left_behind(&cluster);
    let create = "CREATE_REPLICATION_SLOT snap TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT";

    assert_doubt(b.connect_replication().try_sql(create).unwrap_err());

    b.wait_dropped("snap");
    b.accept_failover();
    b.connect_replication().sql(create);
}

/// It is the same directory as far as anybody can tell.
#[test]
fn a_member_that_is_set_back_in_place_is_taken_for_a_copy() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[]);
    b.kill();
    let snapshot = copy_files(&cluster, "snapshot", &b);
    b.start();
    a.write([1]);
    b.catch_up(&a);
    // This waits for an acknowledgement in b's name, which says that b has replayed the first key.
    a.write([2]);
    assert_eq!(a.consume("s"), [1, 2]);
    b.kill();
    fs::remove_dir_all(b.data().join("pg_wal")).unwrap();
    cluster.run("cp", &["-a", &format!("{}/.", snapshot.data().display()), b.data().to_str().unwrap()]);

    b.start();

    b.wait_for_log("takes this standby for a new node: it is a copy of a member");
    b.catch_up(&a);
    assert_withheld(&a, &mut a.consumer("s").start(), 3);
}

/// `b` has acknowledged the keys 1 to 5 and not replayed them, and its restore_command falls back to an older file.
fn put_older_wal_into_the_archive(cluster: &Cluster, a: &Node, b: &Node) {
    let archive = Archive::new(cluster, "archive");
    b.reload(&[("restore_command", &archive.restore_command())]);
    b.catch_up(a);
    b.sql("select pg_wal_replay_pause()");
    wait_until("replay has paused", || b.get("select pg_get_wal_replay_pause_state() = 'paused'"));
    a.sql("create table one ()");
    a.sql("select pg_switch_wal()");
    a.sql("create table two ()");
    let segment = a.wal_file(a.flush_wal());
    let older = fs::read(a.data().join("pg_wal").join(&segment)).unwrap();
    a.write(1..=5);
    // This confirms nothing, so no record follows.
    assert_eq!(
        a.get::<i64>(
            "select count(*) from pg_logical_slot_peek_changes('s', null, null) where data ~ 'INSERT'"
        ),
        5
    );
    fs::write(archive.0.join(segment), older).unwrap();
}

#[track_caller]
fn assert_ends_short(node: &Node) {
    assert_refused_in_doubt(node);
    assert!(node.keys().is_empty());
    node.wait_for_log("its recovery may have ended before WAL that it had acknowledged");
}

#[test]
fn a_recovery_that_ends_before_what_was_acknowledged_is_in_doubt() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    put_older_wal_into_the_archive(&cluster, &a, &b);
    a.kill();
    wait_until("the walreceiver has ended", || b.backends("walreceiver").is_empty());

    b.promote();

    assert_ends_short(&b);
}

#[test]
fn a_recovery_that_ends_before_what_was_acknowledged_is_in_doubt_after_a_power_cycle_too() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[]);
    put_older_wal_into_the_archive(&cluster, &a, &b);
    [&b, &a].into_iter().for_each(Node::kill);
    b.start();
    b.restart();

    b.promote();
    d.follow(&b);

    assert_ends_short(&b);
}

#[test]
fn a_restore_command_that_replaces_nothing_costs_no_cover() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[("restore_command", "false")]);
    a.write(1..=5);
    b.catch_up(&a);
    [&b, &a].into_iter().for_each(Node::kill);
    b.start();

    b.promote();
    d.follow(&b);

    assert_flows(&b, 6, &[]);
}

/// `b` is promoted with half a record at the end of its WAL, which `d` has from it.
#[test]
fn a_position_on_the_old_timeline_is_no_acknowledgement() {
    let cluster = Cluster::new();
    let (a, b, to_b) = leased_pair(&cluster, &[]);
    let (d, to_d) = cluster.linked_standby("d", &b);
    d.wait_ready("s");
    let limit = Lsn(a.flush_wal().0 + 200_000);
    to_b.pass_to(limit);
    a.sql("select pg_logical_emit_message(true, 'p', repeat('x', 300000))");
    wait_until("d has part of the record", || d.get::<Lsn>("select pg_last_wal_receive_lsn()") == limit);
    a.kill();
    let paused = d.backend("walreceiver").pause_when_idle();
    b.promote();
    paused.resume();
    wait_safe_to_promote(&b, &["d"]);

    to_d.close();

    assert_withheld(&b, &mut b.consumer("s").start(), 1);
    assert!(b.flush_wal() < limit);
}

#[test]
fn a_promote_file_that_was_withdrawn_does_not_keep_the_lease_alive() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &[SHORT_WINDOW]);
    b.write_file("promote", "");
    b.sql("select slotguard.sync()");
    fs::remove_file(b.data().join("promote")).unwrap();
    cut(&a, &link);
    assert_flows(&a, 1, &[]);
    a.kill();

    b.promote();

    assert_refused_in_doubt(&b);
}

/// The server heeds the file only when it gets a signal.
#[test]
fn a_promote_file_that_the_primary_has_outlived_does_not_keep_the_lease_alive() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &[SHORT_WINDOW]);
    let startup = b.backend("startup").pause_when_idle();
    b.write_file("promote", "");
    b.sql("select slotguard.sync()");
    let is_renewed = format!(
        "select covered_until > timestamptz '{}' + '2 s' from slotguard.stats",
        b.get::<String>("select now()")
    );
    wait_until("the lease has been renewed", || b.get::<Option<bool>>(&is_renewed) == Some(true));
    cut(&a, &link);
    assert_flows(&a, 1, &[]);
    a.kill();
    startup.resume();

    b.promote();

    assert_refused_in_doubt(&b);
}

#[test]
fn a_primary_that_has_lost_the_library_covers_nobody() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &[]);
    a.configure(&[("shared_preload_libraries", "")]);
    a.restart();
    b.catch_up(&a);
    link.close();
    a.write([1]);
    assert_eq!(a.consume("s"), [1]);
    a.kill();

    b.promote();

    assert_refused_in_doubt(&b);
}

#[test]
fn a_worker_that_is_started_again_keeps_the_members() {
    let cluster = Cluster::new();
    let (a, b, link) = leased_pair(&cluster, &[]);
    let mut consumer = a.consumer("s").start();
    consumer.read_all();
    let worker = a.worker();
    worker.signal(Signal::TERM);
    wait_until("another worker runs", || !worker.is_alive() && a.worker() != worker);
    a.sql("checkpoint");
    a.sql("select slotguard.sync()");
    link.close();
    a.write([1]);
    assert_still_withheld(&a, &mut consumer, 1);

    a.kill();
    b.promote();

    assert_flows(&b, 2, &[]);
    b.wait_for_log("covered, with");
}

#[track_caller]
fn make_synchronous(primary: &Node, names: &str, count: i64) {
    primary.reload(&[("synchronous_commit", "local"), ("synchronous_standby_names", names)]);
    let listed = "select count(*) from pg_stat_replication where sync_priority > 0";
    wait_until("the standbys are synchronous", || primary.get::<i64>(listed) == count);
}

/// pg_auto_failover promotes while it is stopping the primary, whose last commits are never acknowledged.
#[test]
fn a_synchronous_standby_that_is_promoted_beside_its_primary_takes_over_from_it() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[SHORT_WINDOW]);
    make_synchronous(&a, "b", 1);
    wait_safe_to_promote(&a, &["b"]);

    b.promote();

    assert_feeds_nobody(&a, 1);
    assert!(findings(&a, "barrier").contains("has said that it is being promoted"));
    assert_flows(&b, 2, &[]);
}

/// With more standbys it restarts them all, also while it is stopping the primary.
#[test]
fn synchronous_standbys_that_are_restarted_beside_their_primary_keep_their_votes() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[("slotguard.standby_timeout", "1h")]);
    make_synchronous(&a, "ANY 1 (b, d)", 2);

    for standby in [&b, &d] {
        standby.configure(&[("primary_conninfo", "")]);
        standby.restart();
    }
    assert_withheld(&a, &mut a.consumer("s").start(), 1);
    a.kill();
    b.promote();
    d.follow(&b);

    assert_flows(&b, 2, &[]);
}

#[test]
fn an_only_standby_that_shuts_down_leaves_though_it_is_synchronous() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[("slotguard.failover_window", "1h")]);
    make_synchronous(&a, "b", 1);

    b.stop(Shutdown::Fast);

    assert_flows(&a, 1, &[]);
}

#[test]
fn a_synchronous_standby_whose_walreceiver_fails_is_not_taken_to_be_promoted() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[("slotguard.failover_window", "1h")]);
    make_synchronous(&a, "b", 1);
    let walreceiver = b.backend("walreceiver");
    let _postmaster = b.postmaster().pause_when_idle();

    walreceiver.signal(Signal::TERM);

    assert_flows(&a, 1, &[]);
}

/// With no worker the primary cannot let it leave, so it keeps its lease.
#[test]
fn a_primary_that_has_heard_of_a_promotion_does_not_let_that_member_go_by_the_clock() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[("slotguard.failover_window", "3s")]);
    wait_safe_to_promote(&a, &["b"]);
    let (worker, postmaster) = (a.worker(), a.postmaster().pause_when_idle());
    worker.signal(Signal::TERM);
    wait_until("the worker has exited", || a.get("select worker_pid is null from slotguard.stats"));

    b.promote();

    postmaster.resume();
    assert_feeds_nobody(&a, 1);
    assert_flows(&b, 2, &[]);
}
