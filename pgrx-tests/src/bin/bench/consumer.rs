//! The hardest consumer for slotguard: one that confirms every commit as it comes.

use slotguard_tests::{Confirm, Process};

use crate::figure::{Figure, Samples, Target};
use crate::rig::{PLAIN, Pair, Side, cpu, turns};
use crate::sized;

/// Each commit is read and confirmed before the next is made.
pub fn confirming_every_commit() -> Vec<Figure> {
    let commits = sized(2000, 100);
    let pairs = Pair::both(Side::Plain, &[("autovacuum", "off")]);
    let mut clients = pairs.each_ref().map(|pair| {
        pair.create_slot("s1");
        (pair.a.connect(), pair.a.consumer("s1").confirming(Confirm::Commits).start())
    });
    let [mut totals, mut wal, mut shares] = <[[Samples; 2]; 3]>::default();
    for (round, side) in turns(sized(9, 1)) {
        let (pair, (writer, consumer)) = (&pairs[side], &mut clients[side]);
        let all: Vec<Process> =
            [&pair.a, &pair.b].iter().flat_map(|node| node.postmaster().children()).collect();
        let work = [writer.backend(), consumer.walsender()];
        let workers =
            if pair.side == Side::Slotguard { vec![pair.a.worker(), pair.b.worker()] } else { Vec::new() };
        let by_workers = || Vec::from_iter(workers.iter().map(|&worker| cpu(&[worker])));
        let before = (cpu(&all), cpu(&work), by_workers(), pair.a.insert_lsn());
        for key in round * commits..(round + 1) * commits {
            writer.sql(format!("insert into t values ({key})"));
            consumer.read_through(key as i64);
        }
        totals[side].push((cpu(&all) - before.0) * 1e3 / commits as f64);
        wal[side].push((pair.a.insert_lsn() - before.3) as f64 / commits as f64);
        for (node, spent) in by_workers().into_iter().enumerate() {
            shares[node].push(100.0 * (spent - before.2[node]) / (cpu(&work) - before.1));
        }
    }
    let share = |node: &str, samples| {
        let title =
            format!("Every commit confirmed: the {node}'s worker, of the walsender's and the writer's CPU");
        Figure::new(title, "%", samples, Target::AtMost(5.0))
    };
    let added = |what: &str, unit, [ours, theirs]: [Samples; 2]| {
        Figure::new(
            format!("Every commit confirmed: {what} for a commit"),
            unit,
            ours,
            Target::AtMostTimes(1.05),
        )
        .against(PLAIN, theirs)
    };
    let [primary, standby] = shares;
    vec![
        share("primary", primary),
        share("standby", standby),
        added("CPU of both nodes", "µs", totals),
        added("WAL", "bytes", wal),
    ]
}
