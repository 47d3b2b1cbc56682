//! A consumer on a standby gets through a failover: to its own node, or to a sibling.

use slotguard_tests::{Cluster, Confirm, Node, Workload, wait_until};

use crate::barrier_fixtures::A_WHILE;
use crate::consumers::{INSERTED, any_of, receive, received};
use crate::fixtures::{sync, wait_copy_current};
use crate::lease_fixtures::{SHORT_WINDOW, assert_doubt};
use crate::serving_fixtures::*;

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_stream_goes_on_through_the_promotion_of_its_own_node() {
    let cluster = Cluster::new();
    let (a, b, c) = serving_trio(&cluster, &[]);
    let mut consumer = b.consumer("s").confirming(Confirm::Commits).start();
    pass(&a, &mut consumer, 1..=10);
    sync(&b, &a);
    c.catch_up(&a);

    a.kill();
    b.promote();
    c.follow(&b);
    pass(&b, &mut consumer, 11..=20);

    b.wait_confirmed("s", consumer.position());
    wait_copy_current(&c, &b, "s");
    let before = consumer.close();
    let mut after = c.consumer("s").start();
    pass(&b, &mut after, 21..=22);
    b.compare(&[&before, &after.keys()]).assert_exact();
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_stream_ends_when_its_node_is_promoted_in_doubt() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[SHORT_WINDOW]);
    let mut consumer = b.consumer("s").confirming(Confirm::Commits).start();
    pass(&a, &mut consumer, 1..=1);
    a.kill();
    wait_until("the lease has run out", || {
        b.get("select coalesce(covered_until < now(), true) from slotguard.stats")
    });

    b.promote();
    b.write([2]);

    assert_doubt(consumer.read_to_error());
    assert_eq!(consumer.keys(), [1]);
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_stream_goes_on_when_a_sibling_is_promoted_and_can_then_move_to_any_node() {
    let cluster = Cluster::new();
    let (a, b, c) = serving_trio(&cluster, &[]);
    let mut consumer = b.consumer("s").start();
    pass(&a, &mut consumer, 1..=10);
    b.catch_up(&a);
    c.take_over_from(&a);

    b.follow(&c);
    pass(&c, &mut consumer, 11..=20);
    wait_consumed_on(&c, Some("b"));

    // It has confirmed nothing, and comes back with a position beyond the fork.
    let (position, before) = (consumer.position(), consumer.close());
    c.wait_released("s");
    let mut on_primary = c.consumer("s").from(position).start();
    pass(&c, &mut on_primary, 21..=30);
    let (position, between) = (on_primary.position(), on_primary.close());
    let mut on_standby = b.consumer("s").from(position).confirming(Confirm::Commits).start();
    pass(&c, &mut on_standby, 31..=40);

    c.wait_confirmed("s", on_standby.position());
    c.wait_status("s", "has forgotten the fork", |_| {
        c.get("select fork_lsn is null from slotguard.status where slot_name = 's'")
    });
    pass(&c, &mut on_standby, 41..=50);
    c.compare(&[&before, &between, &on_standby.keys()]).assert_exact();
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_consumer_that_is_ahead_of_the_failover_is_refused_on_a_standby_too() {
    let cluster = Cluster::new();
    let (a, b) = serving_pair(&cluster, &[("slotguard.barrier", "")]);
    let (c, link) = cluster.linked_standby("c", &a);
    c.wait_ready("s");
    let mut consumer = b.consumer("s").confirming(Confirm::Commits).start();
    sync(&c, &a);
    link.close();
    pass(&a, &mut consumer, 1..=10);
    a.kill();
    c.promote();
    let start = c.confirmed_flush("s");
    c.write(11..=40);

    // Its own node cannot follow, and passes on no confirmation from the lost timeline.
    b.follow(&c);
    consumer.confirm(consumer.position());
    wait_until("the claim has reached the new primary", || {
        let _ = consumer.try_read(A_WHILE, |_| false);
        c.log().contains("START_REPLICATION SLOT \"s\" LOGICAL")
    });
    let position = consumer.position();
    consumer.close();
    c.wait_released("s");
    assert_eq!(c.confirmed_flush("s"), start);

    let d = cluster.standby("d", &c);
    d.wait_ready("s");
    let refused = d.consumer("s").from(position).try_start().err().expect("the consumer is refused");
    assert_says(&refused, "55000", &["forked off", "accept_position"]);
}

/// Kills the standby that serves, the other standby, and the primary, each under load, and brings each standby back.
/// `has` tells whether the consumer has got a key. Returns the node that is the primary in the end.
fn kill_each_in_turn([a, b, c]: [&Node; 3], mut has: impl FnMut(i64) -> bool) -> &Node {
    let mut flow = |primary: &Node| {
        let marker = primary.write_marker();
        wait_until("the consumer has caught up", || has(marker));
    };
    let load = a.start_load(Workload::default());
    for (victim, next) in [(b, "c"), (c, "b")] {
        wait_consumed_on(a, Some(victim.name()));
        flow(a);
        victim.kill();
        wait_consumed_on(a, Some(next));
        victim.start();
        victim.wait_covered();
        victim.wait_ready("s");
    }
    flow(a);
    a.kill();
    load.stop();
    let received = |node: &Node| node.get::<slotguard_tests::Lsn>("select pg_last_wal_receive_lsn()");
    wait_until("both have all that they will get", || {
        [b, c]
            .iter()
            .all(|node| node.get("select count(*) = 0 from pg_stat_wal_receiver where status = 'streaming'"))
    });
    let (primary, standby) = if received(b) > received(c) { (b, c) } else { (c, b) };
    primary.promote();
    standby.follow(primary);
    flow(primary);
    primary
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn a_subscriber_that_names_all_three_nodes_loses_no_row_as_each_is_killed() {
    let cluster = Cluster::new();
    let a = serving_primary(&cluster, &[]);
    let (b, c, subscriber) = (cluster.standby("b", &a), cluster.standby("c", &a), cluster.subscriber("sub"));
    a.publish();
    let subscription = subscriber.subscribe("s", &a, "copy_data = false");
    [&b, &c].iter().for_each(|standby| _ = standby.wait_ready("s"));
    subscription.alter(&format!("connection '{}'", any_of(&cluster, &[&a, &b, &c], "prefer-standby")));

    let primary = kill_each_in_turn([&a, &b, &c], |key| {
        subscriber.get(format!("select exists (select from t where id = {key})"))
    });

    primary.compare(&[&subscriber.keys()]).assert_exact();
}

#[test]
#[cfg_attr(not(feature = "since-16"), ignore = "needs decoding on a standby")]
fn pg_recvlogical_that_names_all_three_nodes_loses_no_row_as_each_is_killed() {
    let cluster = Cluster::new();
    let (a, b, c) = serving_trio(&cluster, &[]);
    let mut receiver = receive(&cluster, &any_of(&cluster, &[&a, &b, &c], "prefer-standby"), &[]);

    let primary = kill_each_in_turn([&a, &b, &c], |key| {
        assert_eq!(receiver.exit_status(), None, "{}", receiver.stderr());
        received(&cluster, INSERTED).contains(&key)
    });

    let keys: Vec<i64> = received(&cluster, INSERTED).into_iter().filter(|&key| key >= 0).collect();
    primary.compare(&[&keys]).assert_complete();
}
