//! The lease under random histories: no failover is silently wrong, and nobody waits for ever.
//!
//! The engine's own table, requester, responder and verdict run on simulated nodes. Links are slow or
//! lose either direction, clocks disagree and drift, the worker stalls, settings are reloaded, and nodes
//! crash, reboot, are cloned and are promoted one after another. `SEED=n` replays one history and prints
//! it; with `SKIP=rule` too, that rule is taken out.

mod faults;
mod link;
mod node;
mod promises;
mod world;

use std::env;

use promises::{Broken, Promise};
use world::World;

const SEEDS: u64 = 8_000;
const FAULTS: usize = 40;

fn simulate(seed: u64, skipped: Option<&str>, is_told: bool) -> Result<World, Broken> {
    let mut world = World::new(seed, skipped, is_told);
    (0..FAULTS).try_for_each(|_| world.inject_fault())?;
    world.settle()?;
    Ok(world)
}

#[test]
fn no_failover_is_silently_wrong() {
    let chosen = env::var("SEED").ok().and_then(|seed| seed.parse().ok());
    let skipped = env::var("SKIP").ok();
    let (mut covered, mut in_doubt) = (0, 0);
    for seed in chosen.map_or(0..=SEEDS - 1, |seed| seed..=seed) {
        match simulate(seed, skipped.as_deref(), chosen.is_some()) {
            Ok(world) => (covered, in_doubt) = (covered + world.covered, in_doubt + world.in_doubt),
            Err(broken) => panic!(
                "{broken:?}\nreplay: SEED={seed} cargo test -p slotguard-engine --test lease no_failover"
            ),
        }
    }
    println!("{covered} failovers were covered, and {in_doubt} in doubt");
    assert!(
        chosen.is_some() || (covered > 3 * SEEDS / 2 && in_doubt > SEEDS / 2),
        "the histories are too thin"
    );
}

#[test]
fn a_seed_gives_the_same_history_every_time() {
    let seen = |seed| simulate(seed, None, false).map(|world| (world.time, world.seen)).unwrap();
    assert_eq!(seen(7), seen(7));
    assert_ne!(seen(7), seen(8));
}

#[test]
fn each_rule_is_needed() {
    use Promise::*;
    let mut unnoticed = Vec::new();
    for (rule, promise) in [
        ("lease_less_age", NobodyWaitsLongerThanAWindow),
        ("lease_counts_from_request", NoFailoverIsSilentlyWrong),
        ("lease_drift_margin", NoFailoverIsSilentlyWrong),
        ("lease_has_all_released", NoFailoverIsSilentlyWrong),
        ("lease_file_first", NoFailoverIsSilentlyWrong),
        ("lease_kept_over_restart", NoFailoverIsSilentlyWrong),
        ("lease_kept_for_siblings", NoFailoverIsSilentlyWrong),
        ("lease_siblings_know_member", NoFailoverIsSilentlyWrong),
        ("lease_siblings_know_window", NoFailoverIsSilentlyWrong),
        ("lease_logs_old_window", NoFailoverIsSilentlyWrong),
        ("lease_doubt_is_inherited", NoFailoverIsSilentlyWrong),
        ("lease_outlives_settings", NoFailoverIsSilentlyWrong),
        ("lease_answer_may_be_lost", NoFailoverIsSilentlyWrong),
        ("lease_voided_first", NoFailoverIsSilentlyWrong),
        ("lease_newest_stream", NoFailoverIsSilentlyWrong),
        ("lease_snapshot_is_another", NoFailoverIsSilentlyWrong),
        ("lease_own_directory", NoFailoverIsSilentlyWrong),
        ("lease_own_wal_only", NoFailoverIsSilentlyWrong),
        ("lease_counts_to_request", ATimelyFailoverIsCovered),
    ] {
        let is_caught = |&seed: &u64| simulate(seed, Some(rule), false).is_err_and(|b| b.promise == promise);
        match (0..SEEDS).find(is_caught) {
            Some(seed) => println!("SKIP={rule} SEED={seed} breaks {promise:?}"),
            None => unnoticed.push(rule),
        }
    }
    assert!(unnoticed.is_empty(), "no history fails without {unnoticed:?}");
}
