//! What operators and bad luck do to the cluster.

use std::time::Duration;

use fastrand::Rng;
use slotguard_engine::lease::promotion::Verdict;
use slotguard_model::Timeline;
use slotguard_model::lease::Mode;

use crate::link::{Link, Up};
use crate::node::{Node, State, micros};
use crate::promises::Broken;
use crate::world::{INSTANT, WINDOW, World};

#[derive(Clone, Copy)]
pub enum Fault {
    SpoilLink,
    MendLink,
    ChangeMode,
    ChangeWindow,
    RestartStandby,
    StopStandby,
    CloneNode,
    RestartPrimary,
    FailOver,
    StallWorker,
    Accept,
    BringBack,
}

impl Fault {
    /// Each history has only some kinds of fault. One that needs three rare things in a row would
    /// otherwise be undone by all the rest.
    pub fn some(rng: &mut Rng) -> Vec<Fault> {
        use Fault::*;
        let mut faults = vec![SpoilLink, SpoilLink, FailOver, Accept, BringBack, BringBack];
        for fault in [
            SpoilLink,
            MendLink,
            ChangeMode,
            ChangeWindow,
            RestartStandby,
            StopStandby,
            CloneNode,
            RestartPrimary,
            FailOver,
            StallWorker,
        ] {
            faults.extend(std::iter::repeat_n(fault, [0, 0, 1, 3][rng.usize(..4)]));
        }
        faults
    }
}

impl World {
    /// Does one thing at random, and lets some time pass.
    pub fn inject_fault(&mut self) -> Result<(), Broken> {
        let index = self.rng.usize(..self.nodes.len());
        match self.faults[self.rng.usize(..self.faults.len())] {
            Fault::SpoilLink => self.spoil_link(),
            Fault::MendLink => self.mend_link(),
            Fault::ChangeMode => self.change_mode(index),
            Fault::ChangeWindow => self.change_window(),
            Fault::RestartStandby => self.restart_standby(index),
            Fault::StopStandby => self.stop_standby(index),
            Fault::CloneNode => self.clone_node(index),
            Fault::RestartPrimary => self.restart_primary()?,
            Fault::FailOver => self.fail_over(index)?,
            Fault::StallWorker => {
                self.worker_wakes = self.time + micros(self.some_time());
                self.tell_of(self.primary, "has a worker that stalls");
            }
            Fault::Accept => self.accept(),
            Fault::BringBack => (0..self.nodes.len()).for_each(|index| self.bring_back(index)),
        }
        for _ in 0..self.rng.u8(1..3) {
            if self.rng.u8(..4) > 0 {
                self.write();
            }
            let time = self.some_time() / self.haste;
            self.pass(time)?;
        }
        Ok(())
    }

    /// From a moment to a few windows.
    fn some_time(&mut self) -> Duration {
        let longest = [10 * INSTANT, 500 * INSTANT, micros(WINDOW), 3 * micros(WINDOW)][self.rng.usize(..4)];
        Duration::from_micros(self.rng.u64(..longest))
    }

    /// One direction of a link, or both: whether up, whether down, and that in words.
    fn some_ways(&mut self) -> (bool, bool, &'static str) {
        [(true, false, "upwards"), (false, true, "downwards"), (true, true, "both ways")][self.rng.usize(..3)]
    }

    fn spoil_link(&mut self) {
        let Some(index) = self.rng.choice(0..self.links.len()) else { return };
        let ((up, down, ways), delay) = (self.some_ways(), self.some_time());
        let delay = (self.rng.u8(..3) == 0).then_some(delay);
        let link = &mut self.links[index];
        if up {
            link.up.spoil(delay);
        }
        if down {
            link.down.spoil(delay);
            link.wal.spoil(delay);
        }
        let how = delay.map_or("is cut".into(), |delay| format!("takes {delay:?}"));
        self.tell_of(self.links[index].standby, format_args!("has a link that {how} {ways}"));
    }

    /// Lets through what has been held up, perhaps on a connection that is long dead.
    fn mend_link(&mut self) {
        let Some(index) = self.rng.choice(0..self.links.len()) else { return };
        let (up, down, ways) = self.some_ways();
        let link = &mut self.links[index];
        if up {
            link.up.mend(INSTANT, self.time);
        }
        if down {
            link.down.mend(INSTANT, self.time);
            link.wal.mend(INSTANT, self.time);
        }
        self.tell_of(self.links[index].standby, format_args!("has a link that is mended {ways}"));
    }

    fn change_mode(&mut self, index: usize) {
        let manual = self.nodes.iter().position(|node| node.disk.settings.mode == Mode::Manual);
        let (index, mode) = manual.map_or((index, Mode::Manual), |manual| (manual, Mode::Auto));
        self.nodes[index].disk.settings.mode = mode;
        self.tell_of(index, format_args!("reloads its barrier as {mode:?}"));
    }

    fn change_window(&mut self) {
        let window = [WINDOW / 2, WINDOW, 4 * WINDOW][self.rng.usize(..3)];
        self.nodes[self.primary].disk.settings.window = window;
        self.longest_window = self.longest_window.max(window);
        self.tell_of(self.primary, format_args!("reloads its window as {window:?}"));
    }

    pub fn shut_down_standby(&mut self, index: usize) {
        self.tell_of(index, "shuts down");
        let node = &mut self.nodes[index];
        let cx = node.context(self.time, &*self.skips);
        for link in self.links.iter_mut().filter(|link| link.standby == index) {
            let request =
                link.walreceiver.as_mut().and_then(|requester| requester.leave(&mut node.lease, cx));
            if request.is_some() {
                link.up.send(Up { flushed: cx.wal_end, request }, self.time);
            }
        }
        self.stop(index);
    }

    fn stop_standby(&mut self, index: usize) {
        if !self.nodes[index].is_standby() {
            return;
        }
        match self.rng.u8(..5) {
            0..2 => return self.shut_down_standby(index),
            2..4 => self.tell_of(index, "crashes"),
            _ => self.reboot(index),
        }
        self.stop(index);
    }

    fn reboot(&mut self, index: usize) {
        self.tell_of(index, "loses its power");
        self.nodes[index].disk.identity.boot = self.new_identity().boot;
        self.nodes[index].clock = self.new_clock();
    }

    fn restart_standby(&mut self, index: usize) {
        if self.nodes[index].is_standby() {
            self.stop_standby(index);
            self.start_as_standby(index);
        }
    }

    /// Replaces a node with a copy of another, which starts as a standby.
    fn clone_node(&mut self, index: usize) {
        let source = self.rng.usize(..self.nodes.len());
        if index == self.primary || index == source {
            return;
        }
        self.stop(index);
        let (mut disk, fresh) = (self.nodes[source].disk.clone(), self.new_identity());
        if self.nodes[source].primary().is_some() {
            disk.wrote_up_to = Some(self.nodes[source].wal_end());
        }
        let how = match self.rng.u8(..3) {
            0 => {
                disk.identity.boot = fresh.boot;
                "disk snapshot on another machine"
            }
            1 => {
                disk.identity.device = fresh.inode;
                "disk snapshot on the same machine"
            }
            _ => {
                (disk.identity.inode, disk.wrote_up_to) = (fresh.inode, None);
                "copy of the files"
            }
        };
        self.tell_of(index, format_args!("is made from a {how} of {}", self.nodes[source].name));
        (self.nodes[index].disk, self.nodes[index].clock) = (disk, self.new_clock());
        self.start_as_standby(index);
    }

    fn stop_primary(&mut self) {
        if self.rng.u8(..4) == 0 {
            self.reboot(self.primary);
        }
        self.tell_of(self.primary, "stops");
        self.stop(self.primary);
    }

    /// As a primary, or as Patroni does it: as a standby that is then promoted.
    fn restart_primary(&mut self) -> Result<(), Broken> {
        self.stop_primary();
        let time = self.some_time() / 8;
        self.pass(time)?;
        if self.rng.bool() {
            self.start_as_standby(self.primary);
            if self.rng.bool() {
                return self.promote(self.primary, time).map(drop);
            }
            self.stop(self.primary);
        }
        self.start_as_primary();
        Ok(())
    }

    /// Whether promoting this node would be starting an old primary again, which the promise rules out.
    pub fn is_old_primary(&self, index: usize) -> bool {
        let node = &self.nodes[index];
        index != self.primary && node.disk.wrote_up_to == Some(node.wal_end())
    }

    fn fail_over(&mut self, index: usize) -> Result<(), Broken> {
        // Half of the time, to the standby that has heard the least and still has a lease.
        let has_lease =
            |node: &Node| node.is_standby() && node.lease.left(node.clock.read(self.time)).is_some();
        let leased = (0..self.nodes.len()).filter(|&index| has_lease(&self.nodes[index]));
        let last = leased.min_by_key(|&index| self.nodes[index].wal_end());
        let index = last.filter(|_| self.rng.bool()).unwrap_or(index);
        if !self.nodes[index].is_standby() || self.is_old_primary(index) {
            return Ok(());
        }
        self.stop_primary();
        let (until_request, replay) = (self.some_time() / 4, self.some_time() / 4);
        self.pass(until_request)?;
        if self.rng.u8(..8) > 0 {
            self.promote(index, replay)?;
            // The siblings may be slow to follow.
            let time = if self.rng.u8(..3) == 0 { 2 * WINDOW } else { self.some_time() };
            return self.pass(time);
        }
        self.tell_of(index, "has its standby.signal removed");
        self.stop(index);
        self.primary = index;
        self.start_as_primary();
        Ok(())
    }

    /// `replay`: how long the node takes from the request to the end of recovery.
    pub fn promote(&mut self, index: usize, replay: Duration) -> Result<Verdict, Broken> {
        self.tell_of(index, "is asked to promote");
        let node = &mut self.nodes[index];
        node.lease.note_promotion_request(node.clock.read(self.time));
        self.pass(replay)?;
        self.newest_timeline = Timeline(self.newest_timeline.0 + 1);
        Ok(self.end_recovery(index, Some(self.newest_timeline)))
    }

    pub fn accept(&mut self) {
        if self.members().and_then(|members| members.accept()).is_some() {
            self.tell_of(self.primary, "has its failover accepted");
            self.write_off();
        }
    }

    /// Gets a node streaming from the primary, if it is not.
    pub fn bring_back(&mut self, index: usize) {
        let is_streaming =
            |link: &Link| link.standby == index && link.walreceiver.is_some() && link.walsender.is_some();
        if index == self.primary || self.links.iter().any(is_streaming) {
            return;
        }
        if !self.can_follow(index) {
            self.stop(index);
            self.take_backup(index, self.primary);
        }
        match self.nodes[index].state {
            State::Down => self.start_as_standby(index),
            _ => self.connect(index),
        }
    }
}
