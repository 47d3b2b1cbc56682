//! What slotguard costs a server: throughput, CPU, WAL and idle time.

use std::thread;
use std::time::{Duration, Instant};

use slotguard_tests::{Node, Process, Subscription};

use crate::figure::{Figure, Samples, Target, millis};
use crate::rig::{PLAIN, Pair, Side, cpu, stat, turns};
use crate::sized;

fn subscriber(pair: &Pair) -> Node {
    pair.cluster.node("z").stock().without_slotguard().start()
}

fn subscribe(pair: &Pair, subscriber: &Node) -> Subscription {
    pair.a.sql("create publication p for all tables");
    subscriber.subscribe("s", &pair.a, "copy_data = false")
}

/// A primary, a standby and a subscriber on each side, with each side's default barrier.
fn pipelines(settings: &[(&str, &str)]) -> ([Pair; 2], [Subscription; 2]) {
    let pairs = Pair::both(Side::Plain, settings);
    let subscriptions = pairs.each_ref().map(|pair| {
        let z = subscriber(pair);
        [&pair.a, &z].into_iter().for_each(|node| pair.fill_for_pgbench(node, sized("4", "1")));
        subscribe(pair, &z)
    });
    (pairs, subscriptions)
}

/// Of all the primary's processes. Both sides run at once and at one rate, so that whatever disturbs one disturbs both.
pub fn pgbench_cpu() -> Vec<Figure> {
    let (pairs, _subscriptions) = pipelines(&[("autovacuum", "off")]);
    let _loads = pairs.each_ref().map(Pair::keep_busy);
    let count = |pair: &Pair| pair.a.get::<f64>("select pg_snapshot_xmax(pg_current_snapshot())");
    let processes = pairs.each_ref().map(|pair| pair.a.postmaster().children());
    let look = || [0, 1].map(|side| (count(&pairs[side]), cpu(&processes[side])));
    let (mut costs, mut before) = (<[Samples; 2]>::default(), look());
    for _ in 0..sized(40, 2) {
        thread::sleep(Duration::from_secs(1));
        let now = look();
        for side in 0..2 {
            costs[side].push((now[side].1 - before[side].1) * 1e3 / (now[side].0 - before[side].0));
        }
        before = now;
    }
    let [ours, theirs] = costs;
    let title = "Primary's CPU for a pgbench transaction, one subscriber, 500 a second";
    vec![Figure::new(title, "µs", ours, Target::CostsAtMost(1.0)).against(PLAIN, theirs)]
}

pub fn pgbench() -> Vec<Figure> {
    let (pairs, subscriptions) = pipelines(&[]);
    let run = |side: usize| -> f64 {
        let pair = &pairs[side];
        let options = ["--no-vacuum", "--client=4", "--protocol=prepared", sized("--time=3", "--time=1")];
        let output = pair.pgbench(&pair.a, &options).finish().expect("pgbench runs");
        // Or the other side's turn would pay for this one's backlog.
        subscriptions[side].catch_up(&pair.a);
        pair.b.catch_up(&pair.a);
        let rate =
            output.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        rate.expect("pgbench prints its rate")
    };
    for (_, side) in turns(sized(1, 0)) {
        run(side);
    }
    let (mut rates, mut share) = (<[Samples; 2]>::default(), Samples::default());
    for (_, side) in turns(sized(8, 2)) {
        let a = &pairs[0].a;
        let (start, written) = (a.insert_lsn(), stat(a, "bytes_written"));
        rates[side].push(run(side));
        if side == 0 {
            share.push(100.0 * (stat(a, "bytes_written") - written) / (a.insert_lsn() - start) as f64);
        }
    }
    let [ours, theirs] = rates;
    vec![
        Figure::new("pgbench throughput, one subscriber", "tps", ours, Target::LosesAtMost(1.0))
            .against(PLAIN, theirs),
        Figure::new("Share of the WAL, under pgbench", "%", share, Target::AtMost(1.0)),
    ]
}

/// With a subscriber connected.
pub fn idle() -> Vec<Figure> {
    let pair = Pair::new(Side::Slotguard, &[("autovacuum", "off")]);
    subscribe(&pair, &subscriber(&pair)).catch_up(&pair.a);
    pair.b.wait_ready("s");
    let workers = [pair.a.worker(), pair.b.worker()];
    // The first call sets hint bits in the catalog, which is a write.
    pair.a.insert_lsn();
    // After the last write the server logs its running transactions, at most twice and 15 to 25 s apart. That moves the slot.
    thread::sleep(Duration::from_secs(sized(55, 0)));

    let (written, mut shares) = (pair.a.insert_lsn(), <[Samples; 2]>::default());
    let (windows, window) = (sized(5, 1), Duration::from_secs(sized(2, 1)));
    let slept = workers.map(Process::sleeps);
    for _ in 0..windows {
        let (start, before) = (Instant::now(), workers.map(|worker| cpu(&[worker])));
        thread::sleep(window);
        for node in 0..2 {
            shares[node].push(100.0 * (cpu(&[workers[node]]) - before[node]) / millis(start.elapsed()));
        }
    }
    let added = Samples(vec![(pair.a.insert_lsn() - written) as f64]);
    let [primary, standby] = shares;
    let wakeups = workers.iter().zip(slept).map(|(worker, before)| worker.sleeps() - before).max();
    let wakeups = Samples(vec![wakeups.unwrap_or_default() as f64]);
    vec![
        Figure::new(
            format!("WAL added in {} idle seconds", (window * windows).as_secs()),
            "bytes",
            added,
            Target::AtMost(0.0),
        ),
        Figure::new("Wake-ups of either worker in that time", "times", wakeups, Target::AtMost(15.0)),
        Figure::new("Idle CPU of the primary's worker, of one core", "%", primary, Target::AtMost(0.2)),
        Figure::new("Idle CPU of the standby's worker, of one core", "%", standby, Target::AtMost(0.2)),
    ]
}
