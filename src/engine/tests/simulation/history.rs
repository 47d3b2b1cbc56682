//! A random history: what happens next, and how often.

use std::time::Duration;

use fastrand::Rng;
use slotguard_model::Lsn;

use crate::cluster::{Cluster, NODES, tell};
use crate::consumers::Client;
use crate::node::{Mode, Sources};
use crate::promises::Promise;
use crate::recovery::Ending;
use crate::users::{GUARDED, UNGUARDED};
use crate::wal::{Content, Position, RECORD, segment_of};

/// No more events than this are under way, one inside the other.
const DEEPEST: usize = 3;
/// How many calls one of the engine's failpoints counts for.
pub const FAILPOINT: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Event {
    Write,
    Vacuum,
    SlowVacuum,
    Rewrite,
    Checkpoint,
    CheckpointStep,
    Wait,
    Create,
    Replace,
    Drop,
    UseStandby,
    Serve,
    StopServing,
    Consume,
    Overtake,
    Read,
    Disconnect,
    SwitchTwoPhase,
    ConfirmBackwards,
    ConfirmBeyond,
    Work,
    Status,
    Receive,
    Follow,
    Fetch,
    RestartWorker,
    StallWorker,
    LimitWal,
    BreakSources,
    Mend,
    Crash,
    Restart,
    RestartWithoutLibrary,
    RestartWithLess,
    Rejoin,
    Rebuild,
    Restore,
    FailOver,
    PromoteAgain,
    PromoteIfReady,
}

/// Each event with its weight, and whether every history has it. Any other is left out of some histories and is
/// frequent in others, which reaches further than one mixture would.
const EVENTS: &[(Event, usize, bool)] = &[
    (Event::Write, 40, true),
    (Event::Vacuum, 20, true),
    (Event::SlowVacuum, 3, false),
    (Event::Rewrite, 3, false),
    (Event::Checkpoint, 12, true),
    (Event::CheckpointStep, 12, false),
    (Event::Wait, 6, true),
    (Event::Create, 12, true),
    (Event::Replace, 4, false),
    (Event::Drop, 2, false),
    (Event::UseStandby, 3, false),
    (Event::Serve, 40, false),
    (Event::StopServing, 2, true),
    (Event::Consume, 24, false),
    (Event::Consume, 6, true),
    (Event::Overtake, 8, false),
    (Event::Read, 6, true),
    (Event::Disconnect, 4, true),
    (Event::SwitchTwoPhase, 2, false),
    (Event::ConfirmBackwards, 5, false),
    (Event::ConfirmBeyond, 1, false),
    (Event::Work, 50, true),
    (Event::Status, 12, true),
    (Event::Receive, 6, true),
    (Event::Follow, 30, true),
    (Event::Fetch, 6, true),
    (Event::RestartWorker, 3, false),
    (Event::StallWorker, 3, false),
    (Event::LimitWal, 2, false),
    (Event::BreakSources, 3, false),
    (Event::Mend, 5, true),
    (Event::Crash, 3, false),
    (Event::Restart, 3, false),
    (Event::RestartWithoutLibrary, 2, false),
    (Event::RestartWithLess, 2, false),
    (Event::Rejoin, 14, true),
    (Event::Rebuild, 2, false),
    (Event::Restore, 1, false),
    (Event::FailOver, 2, true),
    (Event::FailOver, 1, false),
    (Event::PromoteAgain, 1, false),
    (Event::PromoteIfReady, 3, true),
];

/// How rough one history is. Each number is "once in so many calls", and zero is never.
#[derive(Debug)]
pub struct Odds {
    pub failure: usize,
    crash: usize,
    interruption: usize,
    /// Each event as often as its weight says.
    events: Vec<Event>,
}

impl Odds {
    pub fn draw(random: &mut Rng) -> Odds {
        let mut pick = |choices: &[usize]| choices[random.u32(..choices.len() as u32) as usize];
        let (failure, crash, interruption) =
            (pick(&[0, 0, 200, 30]), pick(&[0, 8000, 1500]), pick(&[0, 600, 150]));
        let times = |&(event, weight, is_always)| {
            std::iter::repeat_n(event, if is_always { weight } else { weight * pick(&[0, 0, 1, 1, 3]) })
        };
        Odds { failure, crash, interruption, events: EVENTS.iter().flat_map(times).collect() }
    }
}

impl Cluster {
    /// A process is between two calls. Its node may crash, the worker may die, or others may go on for a while.
    pub fn interrupt(&self, at: usize, pid: i32, weight: usize) {
        if self.is_calm.get() {
            return;
        }
        if self.once_in(self.odds.crash / weight) {
            let is_worker = self.node(at).run.worker_pid == Some(pid);
            if is_worker && self.once_in(2) { self.kill_worker(at) } else { self.crash(at) }
        } else if self.depth.get() < DEEPEST
            && self.once_in(self.odds.interruption / weight * self.depth.get().max(1).pow(2))
        {
            if weight >= FAILPOINT && self.once_in(2) {
                self.happen(Event::Overtake);
            } else {
                (0..=self.below(6)).for_each(|_| self.step());
            }
        }
    }

    pub fn step(&self) {
        self.happen(self.pick(&self.odds.events));
    }

    fn happen(&self, event: Event) {
        self.depth.set(self.depth.get() + 1);
        self.on_primary(event).or_else(|| self.on_any_node(event, self.below(NODES)));
        if !self.is_changing.replace(true) {
            self.change_nodes(event, self.below(NODES));
            self.is_changing.set(false);
        }
        self.check_losses();
        self.depth.set(self.depth.get() - 1);
    }

    fn on_primary(&self, event: Event) -> Option<()> {
        let (at, name) = (self.primary()?, self.pick(&GUARDED));
        let end = self.node(at).end();
        let near_end = || self.between(Lsn(end.0 - 5 * RECORD), end);
        match event {
            Event::Write => {
                self.log(at, if self.once_in(3) { Content::Commit } else { Content::CatalogChange });
                if !self.once_in(3) {
                    self.log(at, Content::RunningXacts);
                }
            }
            Event::SlowVacuum => self.begin_vacuum(at),
            Event::Vacuum | Event::Rewrite => {
                self.begin_vacuum(at);
                self.end_vacuum(at, event == Event::Rewrite);
            }
            Event::Create => _ = self.create(at, if self.once_in(12) { UNGUARDED } else { name }, None),
            Event::Replace => {
                self.drop_slot(at, name);
                self.create(at, name, GUARDED.into_iter().find(|&other| other != name && !self.once_in(3)));
            }
            Event::Drop => _ = self.drop_slot(at, name),
            Event::Consume => _ = self.consume(at, name, near_end()),
            // All that it takes for the catalog to be gone from under a state that the worker has just read.
            Event::Overtake => {
                self.log(at, Content::CatalogChange);
                self.log(at, Content::RunningXacts);
                if self.once_in(2) {
                    self.node(at).end_serving();
                }
                if self.once_in(3) {
                    self.drop_slot(at, name)
                } else {
                    self.consume(at, name, Lsn::MAX)
                };
                self.primary().filter(|&primary| primary == at)?;
                self.begin_vacuum(at);
                self.end_vacuum(at, false);
            }
            Event::Read => _ = self.read(at, name, near_end()),
            Event::Disconnect => self.disconnect(at, name),
            Event::SwitchTwoPhase => {
                self.disconnect(at, name);
                self.connect(at, name, Client::TwoPhase);
            }
            Event::ConfirmBackwards => _ = self.confirm_backwards(at, name),
            Event::ConfirmBeyond => _ = self.confirm_beyond(at, name),
            Event::Work if self.once_in(2) => _ = self.work_on(at, 1 + self.below(4)),
            _ => return None,
        }
        Some(())
    }

    fn on_any_node(&self, event: Event, at: usize) -> Option<()> {
        match event {
            Event::Checkpoint => self.checkpoint(at),
            Event::CheckpointStep => (0..=self.below(3)).for_each(|_| self.step_checkpoint(at)),
            Event::Wait => self.wait(Duration::from_millis(self.pick(&[300, 1500, 4000, 31_000]))),
            Event::UseStandby if self.node(at).mode == Mode::Standby => self.use_standby(at)?,
            Event::Serve => self.use_copies(at),
            Event::StopServing => self.stop_serving(at, self.pick(&GUARDED))?,
            Event::Work => self.work_on(at, 1 + self.below(4))?,
            Event::Status => _ = self.status(at)?,
            // While a node is being promoted, its walreceiver has stopped.
            Event::Receive if !self.is_changing.get() => self.receive(at, false)?,
            Event::Follow if !self.is_changing.get() => {
                self.receive(at, false);
                let (replayed, received) = {
                    let node = self.node(at);
                    (node.end(), node.wal.end())
                };
                self.replay(at, self.between(replayed, received))?;
                self.work_on(at, self.below(4))?;
            }
            Event::Fetch => (0..=self.below(4)).try_for_each(|_| self.fetch(at))?,
            Event::RestartWorker if self.once_in(2) => self.kill_worker(at),
            Event::RestartWorker if !self.node(at).is_locked() => self.stop_worker(at)?,
            Event::StallWorker => {
                tell!(self, at, "the worker hangs, and none can be started");
                self.node(at).is_worker_stuck = true;
            }
            Event::LimitWal => {
                self.reload(at, |config| config.keep_segments = Some(1 + self.below(4) as u64))
            }
            Event::BreakSources => self.reload(at, |config| {
                config.sources = self.pick(&[Sources::Unset, Sources::Failing, Sources::Hanging]);
            }),
            Event::Mend => self.mend(at),
            Event::Crash => self.crash(at),
            _ => {}
        }
        Some(())
    }

    /// Running streams get on. Else a consumer leaves the primary for this standby, which has mostly caught up.
    fn use_copies(&self, at: usize) {
        for name in GUARDED {
            let serving: Vec<_> =
                (0..NODES).filter(|&at| self.node(at).run.streams.contains_key(&name)).collect();
            let is_moving = serving.is_empty() || self.once_in(20);
            if let Some(primary) =
                self.primary().filter(|&primary| is_moving && primary != at && self.major > 15)
            {
                self.disconnect(primary, name);
            }
            for at in serving.into_iter().chain(is_moving.then_some(at)) {
                if !self.once_in(3) {
                    self.on_any_node(Event::Follow, at);
                }
                self.serve(at, name);
            }
        }
    }

    fn use_standby(&self, at: usize) -> Option<()> {
        let (name, end) = (self.pick(&[GUARDED[0], GUARDED[1], UNGUARDED]), self.node(at).end());
        match self.below(6) {
            0 => self.create_physical(at, name),
            1..=2 => self.create(at, name, None),
            _ => self.consume(at, name, end),
        }
    }

    /// The events that start, stop or promote a node. Only one of them is under way at a time.
    fn change_nodes(&self, event: Event, at: usize) -> Option<()> {
        let leader = self.leader.get();
        match event {
            Event::Restart | Event::RestartWithoutLibrary | Event::RestartWithLess => {
                let at = if self.once_in(2) { leader } else { at };
                self.stop(at);
                let mut node = self.node(at);
                node.config.has_library = event != Event::RestartWithoutLibrary;
                if event == Event::RestartWithLess && self.once_in(2) {
                    node.config.has_plugin = false;
                } else if event == Event::RestartWithLess {
                    node.config.max_slots = node.all().count().max(1 + self.below(3));
                }
                drop(node);
                self.start(at)?;
                self.primary().filter(|_| self.once_in(2)).and_then(|primary| self.drop_pin(primary))
            }
            Event::Rejoin if self.node(leader).mode == Mode::Stopped => self.start(leader),
            Event::Rejoin if self.node(leader).mode == Mode::Standby => {
                self.fail_over(leader, Ending::Promote)
            }
            Event::Rejoin => self.rejoin(at),
            Event::Rebuild => self.rebuild(at),
            Event::Restore => {
                self.rebuild(at)?;
                (0..self.below(12)).for_each(|_| self.step());
                self.receive(at, true)?;
                self.fail_over(at, Ending::Target).inspect(|()| self.count("restores"))
            }
            Event::FailOver => {
                let at = (leader + 1 + self.below(NODES - 1)) % NODES;
                self.receive(at, false);
                self.fail_over(
                    at,
                    self.pick(&[Ending::Promote, Ending::Promote, Ending::Target, Ending::SignalRemoved]),
                )
            }
            Event::PromoteAgain => {
                (0..=self.below(2)).try_for_each(|_| self.fail_over(leader, Ending::Promote))
            }
            Event::PromoteIfReady if self.depth.get() == 1 => self.promote_if_ready(at),
            _ => None,
        }
    }

    /// What a failover manager does. Each slot that was ready must then work, also after the next checkpoint.
    fn promote_if_ready(&self, at: usize) -> Option<()> {
        self.receive(at, true);
        let received = self.node(at).wal.end();
        self.replay(at, received)?;
        self.work_on(at, 4)?;
        let is_at_rest = || {
            let node = self.node(at);
            node.mode == Mode::Standby && node.end() == received
        };
        let status = self.status(at).filter(|status| {
            is_at_rest() && status.rows.iter().any(|row| row.guarded && row.reason.is_none())
        })?;
        self.calmly(|| {
            self.fail_over(at, Ending::Promote)?;
            self.work_on(at, 8);
            self.checkpoint(at);
            // These few records can fill a segment here, which takes megabytes on a real server.
            let node = self.node(at);
            let has_outgrown =
                node.config.keep_segments.is_some() && segment_of(node.end()) > segment_of(received);
            drop(node);
            for row in status.rows.iter().filter(|row| row.guarded && row.reason.is_none() && !has_outgrown) {
                self.stop_serving(at, row.state.name);
                self.facts(&row.state).read = Position::default();
                Promise::ReadyDelivers.require(self.connect(at, row.state.name, Client::Consumer), || row);
                self.count("ready slots promoted");
            }
            Some(())
        })
    }
}
