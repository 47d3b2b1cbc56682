//! Whether what users call grows faster than its job: each on one cluster, and on one of ten times the size.
//!
//! With fsync off, as a disk's share would hide the rest.

use std::time::Duration;

use slotguard_tests::{Cluster, Node, Shutdown};

use crate::figure::{Figure, Samples, Target};
use crate::rig::{Pair, Side, pause_unevenly, standby, time, time_until_sure, turns};
use crate::sized;

/// For a job that is about one slot. The server itself looks for a slot, or a place for one, among them all.
const ONE_SLOT: Target = Target::AtMostTimes(3.0);
/// For a job that is ten times as large.
const IN_PROPORTION: Target = Target::AtMostTimes(10.0);

pub fn most_slots() -> usize {
    sized(3000, 20)
}

/// With the slots `s1` to `s{count}`, on default settings.
pub fn crowded_pair(side: Side, count: usize) -> Pair {
    let room = (count + 20).to_string();
    let pair = Pair::new(side, &[("fsync", "off"), ("autovacuum", "off"), ("max_replication_slots", &room)]);
    pair.a.publish();
    if side == Side::Slotguard {
        // Or each slot would wait for the standby.
        pair.set_barrier("");
        pair.create_ready_slots(count);
        pair.set_barrier("auto");
        pair.b.wait_covered();
    } else {
        pair.create_slots(count);
    }
    pair
}

/// Samples of several jobs, on the large cluster and on the small one.
#[derive(Default)]
struct Timings(Vec<(&'static str, Target, [Samples; 2])>);

impl Timings {
    fn time(&mut self, side: usize, job: &'static str, target: Target, work: impl FnOnce()) {
        let place = self.0.iter().position(|(known, ..)| *known == job).unwrap_or_else(|| {
            self.0.push((job, target, Default::default()));
            self.0.len() - 1
        });
        self.0[place].2[side].push(time(work));
    }

    fn figures(self, size: &str) -> Vec<Figure> {
        let figure = |(job, target, [large, small]): (_, _, [Samples; 2])| {
            Figure::new(format!("{job}, {size}"), "ms", large, target).against("a tenth of that", small)
        };
        self.0.into_iter().map(figure).collect()
    }
}

pub fn with_the_slots() -> Vec<Figure> {
    let counts = [most_slots(), most_slots() / 10];
    let pairs = counts.map(|count| crowded_pair(Side::Slotguard, count));
    let mut timings = Timings::default();
    time_functions(&pairs, &mut timings);
    time_consumers(&pairs, &mut timings);
    time_takeovers(&pairs, counts, &mut timings);
    timings.figures(&format!("{} slots", counts[0]))
}

fn time_functions(pairs: &[Pair; 2], timings: &mut Timings) {
    const ON_PRIMARY: [(&str, Target, &str); 8] = [
        ("The server's creation of a slot", ONE_SLOT, "pg_create_logical_replication_slot('x', 'pgoutput')"),
        ("pg_replication_slot_advance()", ONE_SLOT, "pg_replication_slot_advance('x', pg_current_wal_lsn())"),
        ("A slot's drop", ONE_SLOT, "pg_drop_replication_slot('x')"),
        ("create_slot()", ONE_SLOT, "slotguard.create_slot('y', 'pgoutput')"),
        ("disable_failover()", ONE_SLOT, "slotguard.disable_failover('y')"),
        ("enable_failover()", ONE_SLOT, "slotguard.enable_failover('y')"),
        ("undrained_slots()", IN_PROPORTION, "count(*) from slotguard.undrained_slots()"),
        ("sync() on a primary", IN_PROPORTION, "slotguard.sync()"),
    ];
    for (round, side) in turns(sized(9, 1)) {
        let Pair { a, b, .. } = &pairs[side];
        let mut call = |node: &Node, job, target, call: &str| {
            // The workers are to be done with the last one.
            pause_unevenly(Duration::from_millis(30), round);
            timings.time(side, job, target, || drop(node.sql(format!("select {call}"))));
        };
        ON_PRIMARY.into_iter().for_each(|(job, target, sql)| call(a, job, target, sql));
        call(b, "sync() on a standby", IN_PROPORTION, "slotguard.sync()");
        a.drop_slot("y");
    }
}

/// Each until it has a row that was written before it started.
fn time_consumers(pairs: &[Pair; 2], timings: &mut Timings) {
    let subscribers = pairs.each_ref().map(|pair| {
        let z = pair.cluster.node("z").set("wal_retrieve_retry_interval", "1ms").start();
        let subscription = z.subscribe("z", &pair.a, "copy_data = false");
        subscription.catch_up(&pair.a);
        subscription.disable();
        pair.a.wait_released("z");
        (z, subscription)
    });
    for (round, side) in turns(sized(9, 1)) {
        let (a, (z, subscription), key) = (&pairs[side].a, &subscribers[side], round as i64 + 1);
        a.write([key]);
        timings.time(side, "A walsender's start", ONE_SLOT, || a.consumer("s1").start().read_through(key));
        a.wait_released("s1");
        timings.time(side, "An apply worker's start", ONE_SLOT, || {
            subscription.enable();
            time_until_sure("the row has arrived", || z.keys().contains(&key));
        });
        subscription.disable();
        a.wait_released("z");
    }
    subscribers.iter().for_each(|(z, _)| z.stop(Shutdown::Fast));
}

fn time_takeovers(pairs: &[Pair; 2], counts: [usize; 2], timings: &mut Timings) {
    for pair in pairs {
        // Each heir is promoted beside the running primary, which would wait for it as for a dead member.
        pair.set_barrier("");
        pair.b.stop(Shutdown::Fast);
    }
    for (round, side) in turns(sized(3, 1)) {
        let (pair, count) = (&pairs[side], counts[side]);
        let heir = standby(&pair.cluster, pair.side, &format!("b{round}"), &pair.a);
        time_until_sure("the slots are ready", || heir.get("select slotguard.failover_ready()"));
        heir.catch_up(&pair.a);
        timings.time(side, "Promotion until the last slot streams", IN_PROPORTION, || {
            heir.promote();
            heir.consumer(&format!("s{count}")).start().read_through(1);
        });
        heir.kill();
    }
}

/// From the start of a new standby until a slot is ready whose WAL it has had to fetch and read.
pub fn backfill() -> Vec<Figure> {
    let megabytes = sized([320, 32], [20, 2]);
    let clusters = megabytes.map(|_| Cluster::new());
    let primaries = [0, 1].map(|side| {
        let a = clusters[side].node("a").stock().set("fsync", "off").set("slotguard.barrier", "").start();
        a.create_slot("s");
        // Messages, which leave the base backup small.
        let count = megabytes[side] << 10;
        a.sql(format!(
            "select count(pg_logical_emit_message(true, 'p', repeat('x', 1000))) from generate_series(1, {count})"
        ));
        a
    });
    let mut timings = Timings::default();
    for (round, side) in turns(sized(3, 1)) {
        let b = clusters[side].node(&format!("b{round}")).standby_of(&primaries[side]).create();
        timings.time(side, "A new standby's backfill", IN_PROPORTION, || {
            b.start();
            time_until_sure("the slot is ready", || b.is_ready("s"));
        });
        b.kill();
    }
    timings.figures(&format!("{} MB", megabytes[0]))
}
