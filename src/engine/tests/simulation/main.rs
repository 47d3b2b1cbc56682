//! The engine's real roles on three simulated servers, under random histories, with the promises checked at
//! each step. docs/testing.md says what is modelled and what is left out.
//!
//! `SEED=n` replays one history and prints it, with the safeguard `MISTAKE` taken out if that is set.
//! `SEEDS=n` says how many histories to run, and `FIRST_SEED` where to begin.

mod checkpoints;
mod cluster;
mod consumers;
mod disk;
mod ending;
mod excuses;
mod fetch;
mod history;
mod node;
mod process;
mod promises;
mod recovery;
mod serving;
mod story;
mod truth;
mod users;
mod wal;
mod workers;

use std::collections::BTreeMap;
use std::env;
use std::panic::{self, AssertUnwindSafe};

use cluster::{Cluster, NODES};
use promises::{Broken, Promise};

const SEEDS: u64 = 3000;
/// The search for a mistake ends when it is found, which takes far fewer histories than this.
const MOST_SEEDS: u64 = 20_000;
const STEPS: usize = 200;

/// Each safeguard that `Failpoints::skips` can take out, with the promise that then breaks.
const MISTAKES: &[(&str, Promise)] = &[
    ("pin", Promise::CatalogIsKept),
    ("late_raise", Promise::CatalogIsKept),
    ("checked_lowering", Promise::CatalogIsKept),
    ("snapshot_shipping", Promise::SnapshotIsThere),
    ("identity", Promise::NothingIsSkipped),
    ("restoring", Promise::PositionNeverMovesBack),
    ("marking_dirty", Promise::PositionNeverMovesBack),
    ("highest_position", Promise::PositionNeverMovesBack),
    ("two_phase_voids_highest", Promise::NothingIsSkipped),
    ("quiet_echoes", Promise::IdleStaysIdle),
    ("earlier_fork", Promise::OnlyTheDivergedAreRefused),
    ("copy_ahead", Promise::PositionNeverMovesBack),
    ("repeated_promotions", Promise::NothingIsDestroyed),
    ("remaking_after_crash", Promise::NothingIsDestroyed),
    ("searching_the_catalog", Promise::NothingIsDestroyed),
    ("checking_the_catalog", Promise::CatalogIsKept),
    ("foreseeing_keep_size", Promise::ReadyDelivers),
    ("start_at_claim", Promise::PositionNeverMovesBack),
    ("overtaken", Promise::CatalogIsKept),
    ("claim_timeline", Promise::NothingIsSkipped),
    ("served_barrier", Promise::BarrierHolds),
    ("cleared_timeline", Promise::BarrierHolds),
];

/// What must happen at least so often in a hundred histories, on average over each full thousand.
const AT_LEAST: &[(&str, u64)] = &[
    ("promotions", 120),
    ("promotions of the same node", 60),
    ("standby.signal removed", 15),
    ("restores", 25),
    ("rewinds", 90),
    ("crashes amid a takeover", 50),
    ("held slots", 12),
    ("consumers of held slots refused", 3),
    ("creations refused", 30),
    ("slots beyond repair", 8),
    ("ready slots", 180),
    ("ready slots promoted", 12),
    ("consumers let in", 300),
    ("diverged consumers refused", 6),
    ("segments fetched", 50),
    ("invalidations by max_slot_wal_keep_size", 25),
    ("pins lost", 9),
    ("states checked", 500),
    ("streams on standbys", 15),
    ("claims made again", 4),
    ("streams overtaken", 3),
    ("confirmations passed on", 30),
];

fn number(variable: &str) -> Option<u64> {
    let text = env::var(variable).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{variable} must be a number")))
}

fn simulate(seed: u64, mistake: Option<&'static str>, is_told: bool) -> Result<Cluster, Broken> {
    let cluster = Cluster::new(seed, mistake, is_told);
    if is_told {
        println!("PostgreSQL {}", cluster.major);
    }
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        cluster.calmly(|| (0..NODES).for_each(|at| _ = cluster.start(at)));
        (0..STEPS).for_each(|_| cluster.step());
        cluster.settle();
    }));
    match outcome.map_err(|payload| payload.downcast::<Broken>()) {
        Ok(()) => Ok(cluster),
        Err(Ok(broken)) => Err(*broken),
        Err(Err(_)) => panic!("the history has panicked; {}", replay(seed)),
    }
}

fn replay(seed: u64) -> String {
    format!("replay it with SEED={seed} cargo test -p slotguard-engine --test simulation every_history")
}

#[test]
fn every_history_keeps_the_promises() {
    if let Some(seed) = number("SEED") {
        let known =
            |name: String| MISTAKES.iter().find(|(known, _)| *known == name).expect("no such MISTAKE").0;
        simulate(seed, env::var("MISTAKE").ok().map(known), true).unwrap();
        return;
    }
    let (first, seeds) = (number("FIRST_SEED").unwrap_or(0), number("SEEDS").unwrap_or(SEEDS));
    let (mut counts, mut failures) = (BTreeMap::<_, u64>::new(), Vec::new());
    for seed in first..first + seeds {
        match simulate(seed, None, false) {
            Ok(cluster) => {
                cluster.counts.take().into_iter().for_each(|(what, n)| *counts.entry(what).or_default() += n)
            }
            Err(Broken { promise, seen }) => {
                println!("seed {seed} breaks {promise:?}: {seen}");
                failures.push(seed);
            }
        }
    }
    println!("in {seeds} histories: {counts:#?}");
    assert!(failures.is_empty(), "{} histories break a promise; {}", failures.len(), replay(failures[0]));
    for (what, least) in AT_LEAST {
        let count = counts.get(what).copied().unwrap_or(0);
        assert!(count >= least * 10 * (seeds / 1000), "the histories are too thin: {count} {what}");
    }
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let history = |seed| {
        let cluster = simulate(seed, None, false).unwrap();
        let wal = cluster.node(cluster.leader.get()).wal.clone();
        (wal, cluster.clock.get())
    };
    assert_eq!(history(7), history(7));
    assert_ne!(history(7), history(8));
}

#[test]
fn random_search_finds_each_mistake_by_the_promise_that_it_breaks() {
    let mut unnoticed = Vec::new();
    for &(mistake, promise) in MISTAKES {
        let is_caught = |&seed: &u64| {
            simulate(seed, Some(mistake), false).is_err_and(|broken| broken.promise == promise)
                && simulate(seed, None, false).is_ok()
        };
        match (0..MOST_SEEDS).find(is_caught) {
            Some(seed) => println!("MISTAKE={mistake} SEED={seed} breaks {promise:?}"),
            None => unnoticed.push(mistake),
        }
    }
    assert!(unnoticed.is_empty(), "these went unnoticed: {unnoticed:?}");
}
