//! Seeded rounds of load, faults and a failover, on three nodes and a subscriber.
//!
//! `SEED` is the first cluster's seed, and each further cluster takes the next. `ROUNDS` is the
//! number of failovers in all, `MINUTES` a time after which none is begun, and `JOBS` how many
//! clusters run at once. A seed fixes the schedule; the servers' own timing still varies.

mod faults;
mod load;
mod oracle;
mod rig;
mod schedule;

use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};
use std::{env, thread};

use slotguard_tests::Cluster;

use crate::oracle::Tally;
use crate::rig::Rig;
use crate::schedule::Schedule;

const ROUNDS_PER_CLUSTER: u64 = 10;

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be a whole number, and is {text:?}")))
}

/// Ends at the first thing that goes wrong, with the servers' logs and the round's schedule.
fn torture(seed: u64, rounds: u64, is_late: impl Fn() -> bool) -> Tally {
    let mut schedule = Schedule::new(seed);
    let (barrier, mut tally, mut current) = (schedule.barrier, Tally::default(), None);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
        let cluster = Cluster::new();
        let mut rig = Rig::new(&cluster, barrier, seed);
        for number in (1..=rounds).take_while(|_| !is_late()) {
            let (_, round) = current.insert((number, schedule.round()));
            rig.play(round, &mut tally);
        }
    }));
    if outcome.is_err() {
        tally.failed += 1;
        let (number, round) = current.unzip();
        eprintln!("---- the round\n{round:?}");
        eprintln!("FAILED; replay with: make torture SEED={seed} ROUNDS={}", number.unwrap_or(1));
    }
    eprintln!("seed {seed}, barrier {}: {tally}", if barrier { "on" } else { "off" });
    tally
}

fn main() -> ExitCode {
    let by_clock = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() % 1_000_000 * 1000;
    let first_seed = setting("SEED").unwrap_or_else(by_clock);
    let limit = setting("MINUTES").map(|minutes| Duration::from_secs(minutes.saturating_mul(60)));
    let rounds = setting("ROUNDS").unwrap_or(if limit.is_some() { u64::MAX } else { 30 });
    let (began, next, total) = (Instant::now(), AtomicU64::new(0), Mutex::new(Tally::default()));
    let is_late = || limit.is_some_and(|limit| began.elapsed() >= limit);

    thread::scope(|scope| {
        for _ in 0..setting("JOBS").unwrap_or(2) {
            scope.spawn(|| {
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    let left = rounds.saturating_sub(index * ROUNDS_PER_CLUSTER);
                    if left == 0 || is_late() {
                        break;
                    }
                    let tally =
                        torture(first_seed.wrapping_add(index), left.min(ROUNDS_PER_CLUSTER), is_late);
                    total.lock().expect("adding does not panic").add(&tally);
                }
            });
        }
    });

    let total = total.into_inner().expect("adding does not panic");
    println!("torture from seed {first_seed}, in {} s: {total}", began.elapsed().as_secs());
    if total.failed == 0 && total.failovers > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
