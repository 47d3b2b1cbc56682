//! How long a promotion takes, and how soon a consumer gets its first row after one.

use std::fs;
use std::time::Duration;

use slotguard_tests::{Node, Shutdown};

use crate::figure::{Figure, Samples, Target};
use crate::rig::{CORE, PLAIN, Pair, Side, standby, time, time_until_sure, turns};
use crate::sized;

fn promote(node: &Node) {
    node.request_promotion();
    time_until_sure("the standby is promoted", || !node.in_recovery());
}

/// From the signal until the node is a primary and lists its slots, which waits for slotguard's takeover.
pub fn until_listed() -> Vec<Figure> {
    const SLOTS: usize = 10;
    let pairs = Pair::both(Side::Plain, &[("max_replication_slots", "30")]);
    for pair in &pairs {
        // Each heir is promoted beside the running primary, which would wait for it as for a dead member.
        if pair.side == Side::Slotguard {
            pair.set_barrier("");
        }
        pair.b.stop(Shutdown::Fast);
        (1..=SLOTS).for_each(|number| pair.create_slot(&format!("s{number}")));
    }
    let mut times = <[Samples; 2]>::default();
    for (round, side) in turns(sized(5, 1)) {
        let pair = &pairs[side];
        let heir = standby(&pair.cluster, pair.side, &format!("b{round}"), &pair.a);
        pair.move_slots();
        heir.catch_up(&pair.a);
        if pair.side == Side::Slotguard {
            time_until_sure("the slots are ready", || heir.get("select slotguard.failover_ready()"));
        }
        let mut slots = 0;
        times[side].push(time(|| {
            promote(&heir);
            slots = heir.get(
                "select count(*) from pg_replication_slots where failover and invalidation_reason is null",
            );
        }));
        assert_eq!(slots, if pair.side == Side::Slotguard { SLOTS } else { 0 });
        heir.kill();
    }
    let [ours, theirs] = times;
    vec![
        Figure::new(format!("Promotion, with {SLOTS} slots"), "ms", ours, Target::AddsAtMost(50.0))
            .against(PLAIN, theirs),
    ]
}

/// From the signal until the consumer of the last slot has a row, when each fsync takes 10 ms more.
pub fn first_row_on_a_slow_disk() -> Vec<Figure> {
    let figure = |&slots: &usize| {
        let mut times = <[Samples; 2]>::default();
        for (_, side) in turns(sized(3, 1)) {
            times[side].push(time_to_first_row([Side::Slotguard, Side::Core][side], slots));
        }
        let [ours, theirs] = times;
        let title = format!(
            "Promotion to the first row, 10 ms fsyncs, {slots} slot{}",
            if slots > 1 { "s" } else { "" }
        );
        Figure::new(title, "ms", ours, Target::AtMostTimes(1.1)).against(CORE, theirs)
    };
    sized::<&[usize]>(&[1, 10, 100], &[2]).iter().map(figure).collect()
}

/// A promoted node needs its sibling's vote, and its consumer is connected and waits. The time counts from the reload that
/// points the sibling at it, which is a little before the sibling connects.
pub fn first_row_after_a_vote() -> Vec<Figure> {
    let sample = |_| {
        let pair = Pair::new(Side::Slotguard, &[]);
        let (a, b, sibling) = (&pair.a, &pair.b, standby(&pair.cluster, pair.side, "c", &pair.a));
        pair.create_ready_slots(1);
        a.sql("insert into t values (1)");
        time_until_sure("both standbys are safe to promote", || {
            a.get("select count(*) = 2 from slotguard.standbys where safe_to_promote")
        });
        [b, &sibling].into_iter().for_each(|node| node.catch_up(a));
        a.kill();
        promote(b);
        b.wait_for_log("awaiting the votes");
        let mut consumer = b.consumer("s1").start();
        consumer.read_for(Duration::from_millis(200));
        assert!(consumer.keys().is_empty(), "the consumer has not waited for the vote");
        time(|| {
            sibling.follow(b);
            consumer.read_through(1);
        })
    };
    let times = Samples((0..sized(5, 1)).map(sample).collect());
    let title = "From the sibling's connection to the first row on a promoted node";
    vec![Figure::new(title, "ms", times, Target::AtMost(100.0))]
}

fn time_to_first_row(side: Side, slots: usize) -> f64 {
    let pair = Pair::new(side, &[("max_replication_slots", "110")]);
    let (a, b, folder) = (&pair.a, &pair.b, pair.cluster.folder());
    fs::write(folder.join("slow_disk.c"), include_str!("slow_disk.c")).expect("write the source");
    pair.cluster.run("cc", &["-shared", "-fPIC", "-o", "slow_disk.so", "slow_disk.c"]);
    b.preload_from_next_start(&folder.join("slow_disk.so"));
    b.restart();
    pair.create_ready_slots(slots);
    let last = format!("s{slots}");
    time_until_sure("the slot is ready", || pair.is_ready(&last));
    if side == Side::Slotguard {
        b.wait_covered();
    }
    a.sql("insert into t values (1)");
    b.catch_up(a);
    a.kill();
    // The server sleeps through a request that comes just as its walreceiver fails, for wal_retrieve_retry_interval.
    time_until_sure("the standby has given up on its primary", || {
        b.get(
            "select exists (select from pg_stat_activity where wait_event = 'RecoveryRetrieveRetryInterval')",
        )
    });
    fs::write(b.data().join("slow"), "").expect("slow the disk down");
    time(|| {
        promote(b);
        b.consumer(&last).start().read_through(1);
    })
}
