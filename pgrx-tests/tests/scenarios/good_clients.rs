//! After a failover, the test of a consumer's position is no stricter than the evidence asks.

use slotguard_tests::{Cluster, Lsn, Node, Shutdown, wait_until};

use crate::barrier_fixtures::{assert_still_withheld, assert_unanswered};
use crate::divergence::{read_from, write_past};
use crate::fixtures::{guarded_pair, sync};
use crate::lease_fixtures::trio;

#[track_caller]
fn assert_refused(node: &Node, start: Lsn) {
    let refusal = node.consumer("s").from(start).try_start().err().expect("the consumer is let in");
    assert!(refusal.report().message.contains("is ahead of"), "{refusal}");
    node.wait_released("s");
}

#[test]
fn after_a_covered_failover_the_login_role_may_change_between_runs() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    a.sql("create role run1 login replication; create role run2 login replication");
    sync(&b, &a);
    b.take_over_from(&a);

    let mut position = Lsn(0);
    for (key, role) in [(1, "run1"), (2, "run2")] {
        b.write([key]);
        let mut run = b.consumer("s").role(role).from(position).start();
        run.read_through(key);
        position = run.position();
        assert_eq!(run.close(), [key]);
        b.wait_released("s");
    }
}

#[test]
fn after_a_covered_failover_a_client_may_add_to_its_position_but_not_make_one_up() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    b.take_over_from(&a);
    write_past(&b, 1, Lsn(b.fork().0 + 2000));
    assert_refused(&b, Lsn(b.fork().0 + 1001));
    let (_, position) = read_from(&b, Lsn(0));

    b.write([100]);

    assert_eq!(read_from(&b, Lsn(position.0 + 26)).0, [100]);
}

/// Commits 1 and 2, and returns a position between them that the node has handed to nobody.
fn position_from_a_view(node: &Node) -> Lsn {
    let last_checkpoint = || node.get::<Lsn>("select checkpoint_lsn from pg_control_checkpoint()");
    node.write([1]);
    let earlier = last_checkpoint();
    node.sql("checkpoint");
    let position = last_checkpoint();
    node.write([2]);
    assert!(position > earlier);
    position
}

#[test]
fn after_a_switchover_any_position_within_the_wal_is_admitted() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[]);
    a.stop(Shutdown::Fast);
    b.promote();
    d.follow(&b);

    assert_eq!(read_from(&b, position_from_a_view(&b)).0, [2]);
}

#[test]
fn a_stream_that_comes_before_the_votes_is_tested_after_them() {
    for shutdown in [Shutdown::Fast, Shutdown::Immediate] {
        let cluster = Cluster::new();
        let (a, b, d, _links) = trio(&cluster, &[]);
        a.stop(shutdown);
        b.promote();
        let (before, position) = (b.confirmed_flush("s"), position_from_a_view(&b));
        let mut consumer = b.consumer("s").from(position).start();
        consumer.confirm(position);
        assert_still_withheld(&b, &mut consumer, 2);
        b.wait_slot("s", "is where it was", |slot| slot.confirmed_flush == Some(before));

        d.follow(&b);

        if matches!(shutdown, Shutdown::Fast) {
            consumer.read_through(2);
            assert_eq!(consumer.close(), [2]);
        } else {
            let refusal = consumer.read_to_error();
            assert!(refusal.report().message.contains("is ahead of"), "{refusal}");
            assert_eq!((consumer.keys(), b.confirmed_flush("s")), (vec![], before));
        }
    }
}

#[test]
fn an_advance_that_comes_before_the_votes_is_tested_after_them() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[]);
    a.stop(Shutdown::Fast);
    b.promote();
    let position = position_from_a_view(&b);

    let mut advance = b.spawn(format!("select pg_replication_slot_advance('s', '{position}')"));
    assert_unanswered(&b, &mut advance);
    d.follow(&b);

    advance.finish().unwrap();
    assert_eq!(b.confirmed_flush("s"), position);
}

/// The WAL may get there before the votes come.
#[test]
fn a_start_beyond_the_end_of_the_wal_does_not_wait_for_votes_and_stays_refused_after_them() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[]);
    a.stop(Shutdown::Fast);
    b.promote();
    b.sql("checkpoint");
    let beyond = Lsn(b.flush_wal().0 + 50_001);

    assert_refused(&b, beyond);
    write_past(&b, 1, beyond);
    d.follow(&b);
    b.wait_for_log("failover, which is covered");

    assert_refused(&b, beyond);
}

/// The server has stored that position in the slot, where it would stay if the client left while it waited.
#[test]
fn a_start_that_switches_two_phase_on_beyond_the_fork_does_not_wait_for_votes() {
    let cluster = Cluster::new();
    let (a, b, _d, _links) = trio(&cluster, &[]);
    a.publish();
    a.sql("select pg_create_logical_replication_slot('pending', 'pgoutput')");
    b.wait_ready("pending");
    a.kill();
    b.promote();

    let consumer = b.consumer("pending").from(position_from_a_view(&b)).option("proto_version", "3");
    let refusal = consumer.option("publication_names", "p").option("two_phase", "on").try_start().err();

    assert!(refusal.expect("the consumer is let in").report().message.contains("is ahead of"));
    assert!(!b.get::<bool>("select two_phase from pg_replication_slots where slot_name = 'pending'"));
}

#[test]
fn a_start_beyond_the_end_of_the_wal_is_refused_with_no_failover_and_stays_so() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    a.create_slot("s");
    let beyond = Lsn(a.flush_wal().0 + 5001);

    assert_refused(&a, beyond);
    write_past(&a, 1, beyond);
    a.restart();

    assert_refused(&a, beyond);
    assert_eq!(a.consume("s"), a.keys());
}

#[test]
fn after_a_failover_that_votes_cover_one_session_may_advance_to_what_another_has_peeked_at() {
    let cluster = Cluster::new();
    let (a, b, d, _links) = trio(&cluster, &[]);
    a.kill();
    b.promote();
    d.follow(&b);
    b.write([1]);

    let peeked: Lsn = b.connect().get("select max(lsn) from pg_logical_slot_peek_changes('s', null, null)");
    b.connect().sql(format!("select pg_replication_slot_advance('s', '{peeked}')"));

    assert_eq!(b.confirmed_flush("s"), peeked);
}

/// The roster that says that the primary is stopping comes before its last WAL.
#[test]
fn a_shutdown_that_never_finished_is_no_switchover() {
    let cluster = Cluster::new();
    let (a, b) = guarded_pair(&cluster);
    sync(&b, &a);
    let before = a.insert_lsn();
    let _checkpointer = a.backend("checkpointer").pause();
    let worker = a.worker();
    a.request_stop(Shutdown::Fast);
    wait_until("the worker has exited", || !worker.is_alive());
    wait_until("its last record has arrived", || b.replay_lsn() > before);
    a.kill();
    b.promote();
    write_past(&b, 1, Lsn(b.fork().0 + 2000));

    assert_refused(&b, Lsn(b.fork().0 + 1001));
}
