//! Since when a member has lacked the WAL that it has not acknowledged.

use std::time::Duration;

use slotguard_model::{Lsn, Moment};
use tinyvec::ArrayVec;

/// A window is told apart into this many stretches. WAL counts from the start of its stretch, so a
/// member that is slow can be let go by that fraction of a window early, if its lease has ended.
const STRETCHES: usize = 16;

/// The WAL up to `end` that was first seen from `since` on, and before the next stretch.
#[derive(Clone, Copy, Debug, Default)]
struct Stretch {
    end: Lsn,
    since: Moment,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Backlog {
    /// The furthest that the member has acknowledged to this primary.
    flushed: Lsn,
    /// Oldest first. Each ends beyond `flushed`.
    stretches: ArrayVec<[Stretch; STRETCHES + 1]>,
}

impl Backlog {
    /// The backlog of a new member that has flushed this far. What it lacks is as old as it is for the
    /// slowest of the others: consumers may have been waiting for it since then.
    pub(super) fn joining<'a>(flushed: Lsn, others: impl Iterator<Item = &'a Backlog>) -> Backlog {
        let slowest = others.min_by_key(|other| other.flushed).copied().unwrap_or_default();
        let mut backlog = Backlog { flushed, ..slowest };
        backlog.acknowledge(flushed);
        backlog
    }

    pub(super) fn flushed(&self) -> Lsn {
        self.flushed
    }

    /// None if the member has all the WAL that has been seen.
    pub(super) fn since(&self) -> Option<Moment> {
        self.stretches.first().map(|oldest| oldest.since)
    }

    pub(super) fn note_wal(&mut self, end: Lsn, now: Moment, window: Duration) {
        let is_full = self.stretches.len() == self.stretches.capacity();
        match self.stretches.last_mut() {
            _ if end <= self.flushed => {}
            Some(last) if end <= last.end => {}
            Some(last) if is_full || now.since(last.since) < window / STRETCHES as u32 => last.end = end,
            _ => self.stretches.push(Stretch { end, since: now }),
        }
    }

    pub(super) fn acknowledge(&mut self, flushed: Lsn) {
        self.flushed = self.flushed.max(flushed);
        self.stretches.retain(|stretch| stretch.end > flushed);
    }
}
