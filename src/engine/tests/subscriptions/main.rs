//! A subscription under random histories: its publisher learns of nothing that the quorum lacks, and no
//! failover of the subscriber loses a row in silence.
//!
//! The engine's `confirmations` runs in simulated apply and tablesync workers, which commit and confirm as the
//! server's do. Connections break, the subscriber crashes and fails over, its standby stalls and is let go, and
//! the publisher shuts down. Whether a failover is covered is the business of the `lease` simulation.
//! `SEED=n` replays one history and prints it; with `SKIP=rule` too, that rule is taken out.

mod node;
mod world;

use std::env;

use world::{Promise, World};

const SEEDS: u64 = 2_000;
const STEPS: usize = 300;

fn simulate(seed: u64, skipped: Option<&str>, is_told: bool) -> Result<World, Promise> {
    let mut world = World::new(seed, skipped, is_told);
    (0..STEPS).try_for_each(|_| world.step())?;
    world.settle()?;
    Ok(world)
}

#[test]
fn no_failover_of_a_subscriber_is_silently_wrong() {
    let chosen = env::var("SEED").ok().and_then(|seed| seed.parse().ok());
    let skipped = env::var("SKIP").ok();
    let (mut covered, mut in_doubt) = (0, 0);
    for seed in chosen.map_or(0..=SEEDS - 1, |seed| seed..=seed) {
        match simulate(seed, skipped.as_deref(), chosen.is_some()) {
            Ok(world) => (covered, in_doubt) = (covered + world.covered, in_doubt + world.in_doubt),
            Err(broken) => panic!(
                "{broken:?} is broken\nreplay: SEED={seed} cargo test -p slotguard-engine --test subscriptions no_failover"
            ),
        }
    }
    println!("{covered} failovers were covered, and {in_doubt} in doubt");
    assert!(chosen.is_some() || (covered > SEEDS && in_doubt > SEEDS / 4), "the histories are too thin");
}

#[test]
fn each_rule_is_needed() {
    use Promise::*;
    let mut unnoticed = Vec::new();
    for (rule, promise) in [
        ("subscription_flushes_first", ACrashLosesNothing),
        ("subscription_holds_positions", ThePublisherLearnsOnlyWhatTheQuorumHas),
        ("subscription_step_waits", ThePublisherLearnsOnlyWhatTheQuorumHas),
        ("subscription_lets_publisher_stop", ThePublisherCanShutDown),
        ("subscription_heeds_doubt", NoFailoverIsSilentlyWrong),
    ] {
        match (0..SEEDS)
            .find(|&seed| simulate(seed, Some(rule), false).is_err_and(|broken| broken == promise))
        {
            Some(seed) => println!("SKIP={rule} SEED={seed} breaks {promise:?}"),
            None => unnoticed.push(rule),
        }
    }
    assert!(unnoticed.is_empty(), "no history fails without {unnoticed:?}");
}
