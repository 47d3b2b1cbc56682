//! What must hold in every history.

use std::time::Duration;

use slotguard_engine::lease::primary::Settings;
use slotguard_engine::lease::promotion::Verdict;
use slotguard_model::Timeline;
use slotguard_model::lease::Mode;

use crate::node::micros;
use crate::world::{DRIFT, INSTANT, WINDOW, World};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Promise {
    /// A node that admits consumers has all that consumers have seen.
    NoFailoverIsSilentlyWrong,
    NobodyWaitsLongerThanAWindow,
    EveryHealthyStandbyGetsALease,
    ATimelyFailoverIsCovered,
    RenewalsWriteNoWal,
    /// Not for a standby that has shut down, or that is back after a crash.
    NobodyWaitsForNothing,
    ARestartIsNoFailover,
}

#[derive(Debug)]
pub struct Broken {
    pub promise: Promise,
    #[expect(dead_code, reason = "it is printed")]
    how: String,
}

fn require(holds: bool, promise: Promise, how: impl FnOnce() -> String) -> Result<(), Broken> {
    if holds { Ok(()) } else { Err(Broken { promise, how: how() }) }
}

impl World {
    fn has_all_seen(&self, index: usize) -> bool {
        let Some(last) = self.seen.len().checked_sub(1) else { return true };
        self.nodes[index].disk.wal.get(last).is_some_and(|record| record.serial == self.seen[last])
    }

    /// An operator has taken responsibility for what the primary lacks.
    pub fn write_off(&mut self) {
        let shared = self.nodes[self.primary].shared_with(self.seen.iter().copied());
        self.seen.truncate(shared);
    }

    /// Whether this node's lease is older than a failover that was not covered.
    pub fn is_excused(&self, index: usize) -> bool {
        self.nodes[index].granted_in < self.uncovered_run
    }

    /// Consumers take all that they can get, at once.
    pub fn consume(&mut self) -> Result<(), Broken> {
        let skips = self.skips.clone();
        let cx = self.nodes[self.primary].context(self.time, &*skips);
        let Some(members) = self.members().filter(|members| members.doubt().is_none()) else { return Ok(()) };
        let cleared = members.cleared(cx);
        let node = &self.nodes[self.primary];
        require(self.has_all_seen(self.primary), Promise::NoFailoverIsSilentlyWrong, || {
            format!("{} admits consumers, which have seen WAL that it lacks", node.name)
        })?;
        let before = self.seen.len();
        self.seen
            .extend(node.disk.wal.iter().take(cleared.0 as usize).skip(before).map(|record| record.serial));
        if self.seen.len() > before {
            self.tell(|| format!("consumers have seen {} records", self.seen.len()));
        }

        if self.waits.last().is_none_or(|(end, _)| *end < cx.wal_end) {
            self.waits.push((cx.wal_end, self.time));
        }
        self.waits.retain(|(end, _)| *end > cleared);
        let waited = self.waits.first().map_or(0, |(_, since)| self.time - since);
        let limit = micros(self.longest_window) * 1_000_000 / (1_000_000 - DRIFT) + INSTANT;
        require(waited <= limit, Promise::NobodyWaitsLongerThanAWindow, || format!("{waited} µs"))
    }

    /// Asks each standby what it would make of a promotion at this instant, so that no history has to
    /// hit on the one instant at which the answer is wrong.
    pub fn check_standbys(&self) -> Result<(), Broken> {
        for (index, node) in self.nodes.iter().enumerate() {
            if !node.is_standby() || self.has_all_seen(index) || self.is_old_primary(index) {
                continue;
            }
            let timeline = Timeline(self.newest_timeline.0 + 1);
            let (verdict, membership) = node.judge(Some(timeline), node.context(self.time, &*self.skips));
            let is_told = membership.doubt.is_some()
                || verdict == Verdict::NotAuto
                || (matches!(verdict, Verdict::Covered(_)) && self.is_excused(index));
            require(is_told, Promise::NoFailoverIsSilentlyWrong, || {
                format!(
                    "{} lacks what consumers have seen, and promoted now would say {verdict:?}",
                    node.name
                )
            })?;
        }
        Ok(())
    }

    /// Ends the faults. The cluster must then come right by itself, and fail over with nobody refused.
    pub fn settle(&mut self) -> Result<(), Broken> {
        self.tell(|| "the faults end".into());
        self.accept();
        (self.worker_wakes, self.slow_wal) = (self.time, INSTANT);
        self.nodes
            .iter_mut()
            .for_each(|node| node.disk.settings = Settings { mode: Mode::Auto, window: WINDOW });
        self.links.clear();
        (0..self.nodes.len()).for_each(|index| self.bring_back(index));
        // The longest that a standby which has flapped must stay out, and then one that is gone.
        self.await_leases(16 * WINDOW + 2 * self.longest_window)?;
        self.pass(self.longest_window + WINDOW)?;

        let end = self.nodes[self.primary].wal_end();
        self.pass(WINDOW)?;
        self.await_leases(Duration::ZERO)?;
        require(self.nodes[self.primary].wal_end() == end, Promise::RenewalsWriteNoWal, String::new)?;

        let standby = (self.primary + 1) % self.nodes.len();
        self.tell_of(standby, "crashes");
        self.stop(standby);
        self.start_as_standby(standby);
        self.require_no_wait()?;
        self.shut_down_standby(standby);
        self.require_no_wait()?;

        self.stop(self.primary);
        self.start_as_standby(self.primary);
        let verdict = self.promote(self.primary, Duration::ZERO)?;
        require(verdict == Verdict::NoFailover, Promise::ARestartIsNoFailover, || format!("{verdict:?}"))?;
        (0..self.nodes.len()).for_each(|index| self.bring_back(index));
        self.await_leases(WINDOW)?;

        self.tell_of(self.primary, "stops");
        self.stop(self.primary);
        self.pass(WINDOW * 3 / 4)?;
        let verdict = self.promote(standby, 2 * WINDOW)?;
        let is_open = self.members().is_some_and(|members| members.doubt().is_none());
        require(is_open, Promise::ATimelyFailoverIsCovered, || format!("{verdict:?}"))?;
        self.pass(2 * WINDOW)
    }

    /// Waits until each standby has a lease from the present primary.
    fn await_leases(&mut self, limit: Duration) -> Result<(), Broken> {
        let end = self.time + micros(limit);
        loop {
            let lacking = self.nodes.iter().find(|node| {
                node.is_standby()
                    && (node.granted_in != self.run || node.lease.left(node.clock.read(self.time)).is_none())
            });
            let Some(node) = lacking else { return Ok(()) };
            require(self.time < end, Promise::EveryHealthyStandbyGetsALease, || {
                format!("{} was last told {:?}", node.name, node.lease.outcome())
            })?;
            self.write();
            self.pass(WINDOW / 4)?;
        }
    }

    fn require_no_wait(&mut self) -> Result<(), Broken> {
        self.write();
        let end = self.nodes[self.primary].wal_end();
        self.pass(WINDOW / 8)?;
        require(self.seen.len() as u64 >= end.0, Promise::NobodyWaitsForNothing, String::new)
    }
}
