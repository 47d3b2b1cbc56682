//! Replication connections, and the passing of time, in which their two ends get on by themselves.
//!
//! Each direction keeps its order, as TCP does. Either end can die without the other being told, and what it had sent
//! may still arrive.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use slotguard_engine::timing::IDLE_TICK;
use slotguard_model::Lsn;
use slotguard_model::lease::message::Abstention;

use crate::cluster::{Cluster, tell};
use crate::members::{Reply, Request, Status, Walreceiver, Walsender};
use crate::node::Mode;
use crate::wal::Item;

/// The delay of a healthy link.
pub const INSTANT: Duration = Duration::from_millis(1);

pub fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}

struct Way<T> {
    /// Each message with the time at which it arrives.
    queue: VecDeque<(u64, T)>,
    delay: Duration,
    /// Nothing arrives until this is undone.
    is_cut: bool,
}

impl<T> Way<T> {
    fn new(delay: Duration) -> Way<T> {
        Way { queue: VecDeque::new(), delay, is_cut: false }
    }

    fn send(&mut self, message: T, time: u64) {
        self.queue.push_back((time + micros(self.delay), message));
    }

    fn next_arrival(&self) -> Option<u64> {
        if self.is_cut { None } else { self.queue.front().map(|(time, _)| *time) }
    }

    fn receive(&mut self, time: u64) -> Option<T> {
        self.next_arrival().filter(|&arrival| arrival <= time)?;
        self.queue.pop_front().map(|(_, message)| message)
    }

    fn change(&mut self, change: Change, time: u64) {
        match change {
            Change::Cut => self.is_cut = true,
            Change::Delay(delay) | Change::SlowWal(delay) => self.delay += delay,
            Change::Mend => {
                (self.delay, self.is_cut) = (INSTANT, false);
                self.queue
                    .iter_mut()
                    .for_each(|(arrival, _)| *arrival = (time + micros(INSTANT)).min(*arrival));
            }
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Cut,
    Delay(Duration),
    /// Requests and replies pass as before.
    SlowWal(Duration),
    /// Also lets through what has been held up, perhaps on a connection that is long dead.
    Mend,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ways {
    Both,
    Up,
    Down,
}

/// A node, and a process on it.
type End = (usize, i32);

pub struct Link {
    standby: End,
    primary: End,
    /// Each is None on a node without the library.
    walreceiver: Option<Walreceiver>,
    walsender: Option<Walsender>,
    /// The walreceiver is exiting, and says only what it must.
    is_leaving: bool,
    sent: Lsn,
    /// Status messages: the standby's positions, and any request.
    up: Way<(Status, Option<Request>)>,
    down: Way<Reply>,
    /// A reply can overtake WAL that the walsender has yet to read, so that has a way of its own.
    wal: Way<Vec<Rc<Item>>>,
}

impl Cluster {
    fn lives(&self, (at, pid): End) -> bool {
        self.node(at).run.pids.contains(&pid)
    }

    /// The walreceiver waits for whoever is writing the node state.
    fn is_writing_state(&self, at: usize) -> bool {
        self.node(at).run.memory.node_lock.get() > 0
    }

    fn can_receive(&self, link: &Link) -> bool {
        self.lives(link.standby) && !self.is_writing_state(link.standby.0)
    }

    fn positions(&self, at: usize) -> Status {
        let node = self.node(at);
        Status { flushed: node.wal.end(), replayed: node.end() }
    }

    /// The standby's walreceiver connects, unless it is connected. It votes even if it cannot follow the primary.
    pub fn connect_standby(&self, at: usize) -> Option<()> {
        let primary = self.primary()?;
        let is_up =
            |link: &Link| link.standby.0 == at && self.lives(link.standby) && self.lives(link.primary);
        let is_standby = self.node(at).mode == Mode::Standby;
        if !self.is_streaming
            || !is_standby
            || self.links.borrow().iter().any(is_up)
            || self.is_writing_state(at)
        {
            return None;
        }
        tell!(self, at, "connects");
        self.hang_up(at);
        let (has_library, sent) = (|at| self.node(at).config.has_library, self.node(at).wal.end());
        let pid = self.spawn(at);
        let mut link = Link {
            standby: (at, pid),
            primary: (primary, self.spawn(primary)),
            walreceiver: has_library(at).then(|| Walreceiver::new(self, at, pid)),
            walsender: has_library(primary).then(|| Walsender::new(at)),
            is_leaving: false,
            sent,
            up: Way::new(INSTANT),
            down: Way::new(INSTANT),
            wal: Way::new(if self.once_in("slow_wal", 3) { 400 * INSTANT } else { INSTANT }),
        };
        if !self.greet(&mut link) || !self.can_follow(at) {
            self.node(at).end_process(pid);
        }
        let has_begun = self.lives(link.standby);
        self.links.borrow_mut().push(link);
        has_begun.then_some(())
    }

    /// The commands before a stream. Returns whether the connection has outlasted them.
    fn greet(&self, link: &mut Link) -> bool {
        let Some(walreceiver) = &mut link.walreceiver else { return true };
        while let Some(request) = walreceiver.run(self, |requester, world| requester.urgent(world)) {
            if matches!(request, Request::Ballot(_)) && self.once_in("ballot_lost", 6) {
                return false;
            }
            match &mut link.walsender {
                Some(walsender) => walreceiver.receive(self, walsender.answer(self, link.primary.0, request)),
                None => walreceiver.run(self, |requester, world| requester.note_unguarded_primary(world)),
            }
        }
        walreceiver.run(self, |requester, world| requester.begin_stream(world));
        link.walsender.iter_mut().for_each(Walsender::begin_stream);
        true
    }

    /// Every connection ends, and the primary is told.
    pub fn break_links(&self) {
        for link in self.links.take().into_iter().filter(|link| self.lives(link.primary)) {
            link.walsender.iter().for_each(|it| it.hang_up(self, link.primary.0));
        }
    }

    /// The standby's walreceiver exits.
    pub fn hang_up(&self, at: usize) {
        for link in self.links.borrow().iter().filter(|link| link.standby.0 == at) {
            self.node(at).end_process(link.standby.1);
        }
    }

    /// The standby's walreceiver exits in good order, and waits a second for its primary to let it leave.
    pub fn take_leave(&self, at: usize, is_stopping: bool) {
        let why = match is_stopping {
            true => Abstention::ShuttingDown,
            false if self.once_in("walreceiver_fails", 4) => Abstention::Failing,
            false => Abstention::Disconnecting,
        };
        let is_its = |link: &Link| link.standby.0 == at && self.can_receive(link) && self.lives(link.primary);
        for link in self.links.borrow_mut().iter_mut().filter(|link| is_its(link)) {
            let Some(walreceiver) = &mut link.walreceiver else { continue };
            if let Some(request) = walreceiver.run(self, |requester, world| requester.leave(world, why)) {
                link.up.send((self.positions(at), Some(request)), self.clock.get());
                link.is_leaving = true;
            }
        }
        let is_waiting = |link: &Link| {
            is_its(link) && link.is_leaving && link.walreceiver.iter().any(Walreceiver::is_waiting)
        };
        self.wait_a_second_while(is_waiting);
        self.hang_up(at);
    }

    /// A primary that shuts down waits for its walsenders.
    pub fn send_remaining_wal(&self, at: usize) {
        let end = self.node(at).wal.end();
        let is_its =
            |link: &Link| link.primary.0 == at && self.lives(link.primary) && self.lives(link.standby);
        self.wait_a_second_while(|link| is_its(link) && self.node(link.standby.0).wal.end() < end);
    }

    fn wait_a_second_while(&self, is_busy: impl Fn(&Link) -> bool) {
        let is_over = || !self.links.borrow().iter().any(&is_busy);
        if !is_over() {
            self.wait_until(self.clock.get() + micros(Duration::from_secs(1)), is_over);
        }
    }

    /// Changes the standby's newest link, or one that it has given up.
    pub fn change_link(&self, at: usize, change: Change) -> Option<()> {
        let mut links = self.links.borrow_mut();
        let mut own = links.iter_mut().filter(|link| link.standby.0 == at);
        let link = if self.once_in("oldest", 3) { own.next() } else { own.last() }?;
        let (ways, time) = (self.pick("way", &[Ways::Both, Ways::Up, Ways::Down]), self.clock.get());
        tell!(self, at, "has a link changed: {change:?} {ways:?}");
        if let Change::SlowWal(_) = change {
            link.wal.change(change, time);
            return Some(());
        }
        if ways != Ways::Down {
            link.up.change(change, time);
        }
        if ways != Ways::Up {
            link.down.change(change, time);
            link.wal.change(change, time);
        }
        Some(())
    }

    /// Time passes with no message handled. The links catch up at the next [`Cluster::wait`].
    pub fn spend(&self, time: Duration) {
        self.clock.set(self.clock.get() + micros(time));
    }

    /// Time passes, in which walsenders and walreceivers run.
    pub fn wait(&self, time: Duration) {
        self.wait_until(self.clock.get() + micros(time), || false);
    }

    /// As [`Cluster::wait`], and the primary's worker runs too: at each tick, and whenever the members have work for it.
    pub fn idle(&self, time: Duration) {
        let end = self.clock.get() + micros(time);
        let woken = || self.primary().filter(|&at| self.is_streaming && self.wants_worker(at));
        while self.clock.get() < end {
            let tick = self.clock.get() + micros(IDLE_TICK);
            self.wait_until(end.min(tick), || woken().is_some());
            if let Some(at) = if self.clock.get() < tick { woken() } else { self.primary() } {
                let pause = self.work(at).map_or(IDLE_TICK, |it| it.clamp(INSTANT, 20 * INSTANT));
                self.wait_until(end.min(self.clock.get() + micros(pause)), || false);
            }
        }
    }

    /// Promise 7 is checked at each moment at which anything happens.
    fn wait_until(&self, end: u64, is_over: impl Fn() -> bool) {
        if !self.is_streaming {
            return self.clock.set(end.max(self.clock.get()));
        }
        // Consumers have not slept through time that was spent, and have let go of the members that were due.
        self.check_members();
        loop {
            let mut links = self.links.borrow_mut();
            links.retain_mut(|link| self.run_link(link));
            drop(links);
            self.check_members();
            if self.clock.get() >= end || is_over() {
                return;
            }
            self.clock.set(self.next_moment().unwrap_or(end).clamp(self.clock.get() + 1, end));
        }
    }

    fn next_moment(&self) -> Option<u64> {
        let time_on = |at, moment| self.node(at).machine.time_of(moment);
        let of_link = |link: &Link| {
            let due = link.walreceiver.as_ref().and_then(Walreceiver::due_at);
            let down = [
                due.map(|due| time_on(link.standby.0, due)),
                link.down.next_arrival(),
                link.wal.next_arrival(),
            ];
            let down = if self.can_receive(link) { down } else { [None; 3] };
            down.into_iter().chain([if self.lives(link.primary) { link.up.next_arrival() } else { None }])
        };
        let expiry = self.primary().and_then(|at| Some(time_on(at, self.next_expiry(at)?)));
        self.links.borrow().iter().flat_map(of_link).chain([expiry]).flatten().min()
    }

    /// Returns whether anything can still come of the link.
    fn run_link(&self, link: &mut Link) -> bool {
        let (has_sender, has_receiver) = (self.lives(link.primary), self.lives(link.standby));
        if has_sender {
            self.run_walsender(link);
        }
        if self.can_receive(link) {
            self.run_walreceiver(link);
        }
        if has_sender && !has_receiver && link.up.queue.is_empty() && !link.up.is_cut {
            link.walsender.iter().for_each(|it| it.hang_up(self, link.primary.0));
        }
        (has_sender && (has_receiver || !link.up.queue.is_empty()))
            || (has_receiver && !(link.down.queue.is_empty() && link.wal.queue.is_empty()))
    }

    fn run_walsender(&self, link: &mut Link) {
        let (at, time) = (link.primary.0, self.clock.get());
        while let Some((status, request)) = link.up.receive(time) {
            let Some(walsender) = &mut link.walsender else { continue };
            let mut replies = Vec::from_iter(walsender.acknowledge(self, at, status));
            if let Some(request) = request {
                replies.push(walsender.answer(self, at, request));
                replies.extend(walsender.acknowledge(self, at, status));
            }
            replies.into_iter().for_each(|reply| link.down.send(reply, time));
        }
        let wal = &self.node(at).wal;
        if link.sent < wal.end() {
            link.wal.send(wal.between(link.sent, Lsn::MAX).to_vec(), time);
            link.sent = wal.end();
        }
    }

    fn run_walreceiver(&self, link: &mut Link) {
        let (at, time) = (link.standby.0, self.clock.get());
        while let Some(items) = link.wal.receive(time) {
            if link.is_leaving {
                continue;
            }
            let mut node = self.node(at);
            let from = node.wal.end();
            node.wal.receive(&items);
            node.open_segments(from);
            tell!(self, at, "receives up to {}", node.wal.end());
            drop(node);
            link.up.send((self.positions(at), None), time);
        }
        let Some(walreceiver) = &mut link.walreceiver else { return };
        while let Some(reply) = link.down.receive(time) {
            walreceiver.receive(self, reply);
        }
        let request = match link.is_leaving {
            true => walreceiver.run(self, |requester, world| requester.urgent(world)),
            false => walreceiver.next(self),
        };
        if request.is_some() {
            link.up.send((self.positions(at), request), time);
        }
    }
}
