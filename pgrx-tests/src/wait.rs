//! Waiting on conditions.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take. Generous, as only a failing scenario ever waits it out.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Returns the probe's first `Some`, or `None` once the time is up.
pub fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let late = start.elapsed() >= limit;
        let found = probe();
        if found.is_some() || late {
            return found;
        }
        // Quick at first, without starving the servers during a long wait.
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(20)));
    }
}

/// Waits until the condition holds. `what` reads as in "the copy is dropped".
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    wait_within(PATIENCE, what, condition);
}

#[track_caller]
pub fn wait_within(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let found = poll(limit, || condition().then_some(()));
    assert!(found.is_some(), "waited {limit:?} in vain until {what}");
}

/// Waits for `Ok`. The last `Err`, which is what was seen instead, goes into the failure.
#[track_caller]
pub fn wait_for<T, E: std::fmt::Debug>(what: &str, mut probe: impl FnMut() -> Result<T, E>) -> T {
    let mut seen = None;
    match poll(PATIENCE, || probe().map_err(|instead| seen = Some(instead)).ok()) {
        Some(value) => value,
        None => {
            panic!("waited {PATIENCE:?} in vain until {what}; last seen: {:#?}", seen.expect("the probe ran"))
        }
    }
}

/// Asserts that the condition stays true throughout: for showing that something does not happen.
#[track_caller]
pub fn holds_for(period: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    let broken = poll(period, || (!condition()).then(|| start.elapsed()));
    if let Some(after) = broken {
        panic!("after {after:?} it was no longer true that {what}");
    }
}
