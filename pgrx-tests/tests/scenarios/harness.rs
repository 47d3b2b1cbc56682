//! The harness itself, on servers without slotguard: it must be able to see the faults that the
//! other scenarios rule out.

use std::panic::{AssertUnwindSafe, catch_unwind};

use slotguard_tests::{Cluster, Confirm, Node, Shutdown, Signal, Workload, wait_until};

fn plain(cluster: &Cluster) -> Node {
    cluster.node("a").without_slotguard().start()
}

#[test]
fn servers_have_fsync_on_when_the_run_asks_for_it() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    let b = cluster.standby("b", &a);
    let asked = std::env::var("SLOTGUARD_TEST_FSYNC").unwrap_or_else(|_| "off".into());

    assert_eq!([a, b].map(|node| node.get::<String>("show fsync")), [asked.as_str(); 2]);
}

#[test]
fn without_slotguard_a_failover_loses_the_slot_and_a_new_one_skips_rows() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    let b = cluster.standby("b", &a);
    a.create_slot("s");
    a.write(1..=3);
    let before = a.consume("s");
    a.write(4..=5);

    b.take_over_from(&a);

    let refusal = b.consumer("s").try_start().err().expect("there is no slot");
    assert_eq!(refusal.sqlstate(), "42704");
    b.create_slot("s");
    b.write([6]);
    assert_eq!(b.compare(&[&before, &b.consume("s")]).lost, [4, 5]);
}

#[test]
fn a_consumer_gets_again_what_it_did_not_confirm() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    a.create_slot("s");
    a.write(1..=4);
    let mut consumer = a.consumer("s").start();
    consumer.read_through(2);
    consumer.confirm_all();
    consumer.read_through(4);
    let first = consumer.close();

    let mut consumer = a.consumer("s").confirming(Confirm::Everything).start();
    consumer.read_all();
    assert_eq!(a.compare(&[&first, &consumer.keys()]).repeated, [3, 4]);

    let end = a.flush_wal();
    consumer.read_until("a keepalive tells of the end", |c| c.keepalives().last() >= Some(&end));
    a.wait_confirmed("s", end);
    consumer.cancel();
    assert_eq!(consumer.read_to_error().sqlstate(), "57014");
}

#[test]
fn a_replication_command_runs_in_the_background() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    let mut open = a.connect();
    open.sql("begin; insert into t values (1)");

    let mut creation = a.connect_replication().spawn("CREATE_REPLICATION_SLOT s LOGICAL test_decoding");
    wait_until("creation waits for the transaction", || {
        a.get("select exists (select from pg_locks where not granted)")
    });
    assert!(!creation.has_replied());
    open.sql("commit");

    let reply = creation.finish().unwrap();
    assert_eq!(a.confirmed_flush("s"), reply[0].get("consistent_point"));
}

#[test]
fn a_killed_primary_rejoins_by_rewind_and_a_sibling_follows() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    let b = cluster.standby("b", &a);
    let c = cluster.node("c").standby_of(&a).physical_slot().start();
    a.write([1]);
    b.catch_up(&a);
    c.stop(Shutdown::Fast);
    b.stop(Shutdown::Fast);
    a.write([2]);
    a.kill();

    b.start();
    b.promote();
    b.write([3]);
    a.rewind(&b);
    a.start();
    c.start();
    c.follow(&b);

    for standby in [&a, &c] {
        standby.catch_up(&b);
        assert_eq!(standby.keys(), [1, 3]);
    }
}

#[test]
fn a_subscriber_gets_a_load_exactly_across_a_crash_of_its_publisher() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    let z = cluster.subscriber("z");
    a.publish();
    let subscription = z.subscribe("s", &a, "");
    subscription.wait_synced(&a);
    let load = a.start_load(Workload::default());
    load.wait_for_rows(50);

    a.crash(a.backend("walwriter"));

    let acknowledged = load.stop();
    subscription.catch_up(&a);
    a.compare(&[&z.keys()]).assert_exact();
    assert_eq!(a.compare(&[&acknowledged]).phantom, []);
}

#[test]
fn a_crash_fails_the_scenario_and_no_process_is_left() {
    let cluster = Cluster::new();
    let a = plain(&cluster);
    a.reload(&[("restart_after_crash", "off")]);
    let _paused = a.backend("checkpointer").pause_when_idle();
    let processes = [a.postmaster().children(), vec![a.postmaster()]].concat();
    a.backend("walwriter").signal(Signal::BUS);
    a.wait_for_log("terminated by signal");
    let folder = cluster.folder().to_owned();

    assert!(catch_unwind(AssertUnwindSafe(|| drop(cluster))).is_err());

    assert!(processes.iter().all(|process| !process.is_alive()));
    assert!(!folder.exists());
}
