//! Clusters that both subscribe and publish, or that fail over together, keep equal tables.
//!
//! Depends on the major: origins, and pg_createsubscriber.

use slotguard_tests::{Cluster, Shutdown, wait_until};

use crate::lease_fixtures::is_in_doubt;
use crate::subscriber_fixtures::*;

#[test]
fn the_middle_of_a_chain_fails_over() {
    let cluster = Cluster::new();
    let p = plain_publisher(&cluster);
    let (a, b, link) = subscriber_pair(&cluster, ["a", "b"], &[]);
    let z = cluster.subscriber("z");
    a.publish();
    p.write(1..=3);
    a.subscribe("s", &p, "").wait_synced(&p);
    let last = z.subscribe("s", &a, "");
    last.wait_synced(&a);
    b.wait_ready("s");
    b.catch_up(&a);
    link.close();
    p.write(4..=6);
    apply_all_unconfirmed(&a, &p);
    a.kill();
    b.promote();
    last.point_at(&b);

    assert_carries_on(&b, &p);
    last.catch_up(&b);
    assert_eq!(z.keys(), p.keys());
}

/// The runbook's switchover, in which only the primary is asked.
#[test]
fn the_middle_of_a_chain_switches_over_when_its_primary_says_go() {
    let cluster = Cluster::new();
    let p = plain_publisher(&cluster);
    let (a, b, _link) = subscriber_pair(&cluster, ["a", "b"], &[]);
    let z = cluster.subscriber("z");
    a.publish();
    a.subscribe("s", &p, "copy_data = false");
    let last = z.subscribe("s", &a, "copy_data = false");
    p.write(1..=3);
    apply_all(&a, &p);
    a.sql("select slotguard.sync()");
    wait_until("a says go", || a.get("select ready and counts from slotguard.standbys where name = 'b'"));
    let mut writing =
        p.spawn("do 'begin for id in 4..500 loop insert into t values (id); commit; end loop; end'");
    a.stop(Shutdown::Fast);
    b.promote();
    last.point_at(&b);
    writing.finish().unwrap();

    assert_carries_on(&b, &p);
    last.catch_up(&b);
    assert_eq!(z.keys(), p.keys());
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs origin = none")]
fn two_clusters_that_subscribe_to_each_other_fail_over_in_turn() {
    let cluster = Cluster::new();
    let (a, b, to_b) = subscriber_pair(&cluster, ["a", "b"], &[]);
    let (x, y, to_y) = subscriber_pair(&cluster, ["x", "y"], &[]);
    a.publish();
    x.publish();
    let options = "copy_data = false, origin = none";
    a.subscribe("s", &x, options);
    x.subscribe("s", &a, options);
    a.write(1..=3);
    x.write(4..=6);
    apply_all(&x, &a);
    apply_all(&a, &x);
    b.wait_ready("s");
    y.wait_ready("s");

    b.catch_up(&a);
    to_b.close();
    x.write(7..=9);
    apply_all_unconfirmed(&a, &x);
    a.kill();
    b.promote();
    x.subscription("s").point_at(&b);
    apply_all(&b, &x);

    y.catch_up(&x);
    to_y.close();
    b.write(10..=12);
    apply_all_unconfirmed(&x, &b);
    x.kill();
    y.promote();
    b.subscription("s").point_at(&y);
    y.write([13]);

    apply_all(&y, &b);
    apply_all(&b, &y);
    assert_eq!(b.keys(), Vec::from_iter(1..=13));
    assert_eq!(y.keys(), b.keys());
}

#[test]
fn both_ends_fail_over_at_once() {
    let cluster = Cluster::new();
    let p = cluster.primary("p");
    let (q, to_q) = cluster.linked_standby("q", &p);
    let (a, b, to_b) = subscriber_pair(&cluster, ["a", "b"], &[]);
    p.publish();
    p.write(1..=3);
    a.subscribe("s", &p, "").wait_synced(&p);
    q.wait_ready("s");
    b.catch_up(&a);
    to_b.close();
    p.write(4..=6);
    apply_all_unconfirmed(&a, &p);
    to_q.close();
    p.write(7..=9);
    p.kill();
    a.kill();
    q.promote();
    b.promote();
    b.subscription("s").point_at(&q);

    assert_carries_on(&b, &q);
    assert_eq!(b.keys(), [1, 2, 3, 4, 5, 6, 1_000_000]);
}

/// The program promotes a standby that has no lease, and creates its subscription there.
#[test]
#[cfg_attr(not(feature = "since-17"), ignore = "needs pg_createsubscriber")]
fn a_subscriber_from_pg_createsubscriber_starts_and_fails_over() {
    let cluster = Cluster::new();
    let p = cluster.primary("p");
    let a = cluster.standby("a", &p);
    p.write(1..=3);
    a.catch_up(&p);
    a.stop(Shutdown::Fast);
    let mut convert = cluster.command("pg_createsubscriber");
    convert.arg("--pgdata").arg(a.data()).arg("--socketdir").arg(cluster.folder());
    convert.args(["--publisher-server", &p.conninfo(), "--subscriber-port", &a.port().to_string()]);
    convert.args(["--subscription=s", "--replication-slot=s", "--recovery-timeout=30"]);
    cluster.spawn(&mut convert).finish().unwrap();
    // The program leaves its target in the configuration, where a standby would inherit it.
    a.configure(&[("recovery_target_lsn", "")]);
    a.start();
    p.write(4..=6);
    apply_all(&a, &p);
    assert!(!is_in_doubt(&a));

    let (b, link) = cluster.linked_standby("b", &a);
    wait_until("nothing is held", || !is_holding(&a));
    link.close();
    p.write(7..=9);
    apply_all_unconfirmed(&a, &p);
    a.kill();
    b.promote();

    assert_carries_on(&b, &p);
}
