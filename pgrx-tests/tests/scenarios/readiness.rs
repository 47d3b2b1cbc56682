//! `ready` is true also of what the server will do next, and a slot that is not ready names the real cause.

use slotguard_tests::{Cluster, Lsn, Node, wait_until};

use crate::fixtures::{guarded_pair, sync};
use crate::held_fixtures::assert_held;
use crate::wal_files::write_segments;

/// What the standby shows once it has applied all that the primary knows.
#[track_caller]
fn assert_not_ready(standby: &Node, primary: &Node, reason: &str) {
    sync(standby, primary);
    let status = standby.status("s").unwrap();
    assert_eq!((status.ready, status.reason.as_deref()), (false, Some(reason)), "{status:?}");
}

#[test]
fn a_slot_that_the_next_restartpoint_would_invalidate_is_not_ready() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    b.reload(&[("max_slot_wal_keep_size", "2MB")]);

    write_segments(&a, 1..=8);

    assert_not_ready(&b, &a, "retention_limit");
    b.take_over_from(&a);
    b.sql("checkpoint");
    assert_eq!(b.consumer("s").try_start().err().expect("a refusal").sqlstate(), "55000");
}

#[test]
fn a_slot_is_ready_again_if_the_limit_is_raised_before_the_restartpoint() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    b.reload(&[("max_slot_wal_keep_size", "2MB")]);
    write_segments(&a, 1..=8);
    assert_not_ready(&b, &a, "retention_limit");

    b.reload(&[("max_slot_wal_keep_size", "-1")]);

    b.wait_ready("s");
    b.take_over_from(&a);
    b.sql("checkpoint");
    assert_eq!(b.consume("s"), Vec::from_iter(1..=8));
}

/// The server counts the limit back from the WAL that it has received, not from what it has replayed.
#[test]
fn a_paused_standby_over_its_own_limit_names_the_limit() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    write_segments(&a, [1]);
    a.sql("checkpoint");
    sync(&b, &a);
    b.sql("select pg_wal_replay_pause()");
    b.reload(&[("max_slot_wal_keep_size", "4MB")]);
    write_segments(&a, 2..=9);
    let received = format!("select pg_last_wal_receive_lsn() >= '{}'", a.flush_wal());
    wait_until("the standby has received it all", || b.get(&received));

    b.sql("checkpoint");

    let status = b.wait_reason("s", "retention_limit");
    assert!(status.detail.unwrap().contains("max_slot_wal_keep_size is 4 MB"));
}

/// The consumer of `s` has read the keys 1 to 10, and confirmed a position 4 MB past the end of the WAL.
#[track_caller]
pub fn pair_confirmed_beyond_the_wal(cluster: &Cluster) -> (Node, Node) {
    let (a, b) = guarded_pair(cluster);
    a.write(1..=10);
    let mut consumer = a.consumer("s").start();
    consumer.read_through(10);
    consumer.confirm(Lsn(consumer.position().0 + (4 << 20)));
    consumer.confirm_all();
    consumer.close();
    sync(&b, &a);
    (a, b)
}

#[test]
fn a_slot_confirmed_beyond_the_wal_is_not_ready_and_skips_no_row_of_the_new_timeline() {
    let cluster = Cluster::new();
    let (a, b) = pair_confirmed_beyond_the_wal(&cluster);
    assert_not_ready(&b, &a, "position_ahead");

    b.take_over_from(&a);
    write_segments(&b, 11..=16);

    assert_held(&b, "s", &["position_ahead"]);
}

/// A primary without the library holds no catalog rows for the slot, however good its last record was.
#[test]
fn a_timeline_on_which_the_primary_has_written_no_record_makes_a_slot_stale() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).without_slotguard().start();
    let c = cluster.node("c").standby_of(&b).set("shared_preload_libraries", "slotguard").start();
    a.create_slot("s");
    c.wait_ready("s");

    b.take_over_from(&a);
    c.catch_up(&b);

    c.sql("select slotguard.sync()");
    assert_eq!(c.status("s").unwrap().reason.as_deref(), Some("stale"));
}
