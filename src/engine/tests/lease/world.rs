//! The cluster, and what its processes do by themselves as time passes.

use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use slotguard_engine::lease::identity::Identity;
use slotguard_engine::lease::primary::{Members, Settings};
use slotguard_engine::lease::promotion::Verdict;
use slotguard_engine::lease::standby::Requester;
use slotguard_engine::lease::walsender::Responder;
use slotguard_model::lease::Mode;
use slotguard_model::lease::message::{Answer, Reply};
use slotguard_model::{Lsn, Timeline};

use crate::faults::Fault;
use crate::link::{Link, Up, Way};
use crate::node::{Clock, Disk, Node, Primary, State, micros};
use crate::promises::Broken;

pub const WINDOW: Duration = Duration::from_secs(4);
/// The delay of a healthy link, and the time that each write of a healthy worker takes.
pub const INSTANT: u64 = 1_000;
/// The most by which a clock runs fast or slow, in microseconds a second.
pub const DRIFT: u64 = 20_000;

pub struct World {
    pub rng: Rng,
    /// Whether the rule of this name has been taken out.
    pub skips: Rc<dyn Fn(&str) -> bool>,
    is_told: bool,
    /// True time, in microseconds.
    pub time: u64,
    pub nodes: Vec<Node>,
    pub links: Vec<Link>,
    /// The node that is the primary, or was last. No other may start as one but by a promotion.
    pub primary: usize,
    /// How often a primary has started.
    pub run: usize,
    /// The primary's worker does nothing before this time.
    pub worker_wakes: u64,
    /// How long WAL takes on a new link that is a slow one.
    pub slow_wal: u64,
    /// The faults of this history, each as often as it is likely.
    pub faults: Vec<Fault>,
    /// The pause between two faults is divided by this.
    pub haste: u32,
    serial: u64,
    pub newest_timeline: Timeline,
    /// The serials of the records that consumers have seen, and that no operator has written off.
    pub seen: Vec<u64>,
    /// The ends of the WAL that consumers are waiting for, each with the time since when.
    pub waits: Vec<(Lsn, u64)>,
    pub longest_window: Duration,
    /// The last run that began with a failover which was not covered. Whoever lets consumers into such
    /// a node answers for the older leases that it has not heard of.
    pub uncovered_run: usize,
    pub covered: u64,
    pub in_doubt: u64,
}

impl World {
    pub fn new(seed: u64, skipped: Option<&str>, is_told: bool) -> World {
        let skipped = skipped.map(str::to_owned);
        let mut world = World {
            rng: Rng::with_seed(seed),
            skips: Rc::new(move |rule| skipped.as_deref() == Some(rule)),
            is_told,
            time: 0,
            nodes: Vec::new(),
            links: Vec::new(),
            primary: 0,
            run: 0,
            worker_wakes: 0,
            slow_wal: 400 * INSTANT,
            faults: Vec::new(),
            haste: 1,
            serial: 0,
            newest_timeline: Timeline(1),
            seen: Vec::new(),
            waits: Vec::new(),
            longest_window: WINDOW,
            uncovered_run: 0,
            covered: 0,
            in_doubt: 0,
        };
        world.faults = Fault::some(&mut world.rng);
        world.haste = [2, 4, 16][world.rng.usize(..3)];
        for name in ('a'..).take(world.rng.usize(2..=5).min(4)) {
            let disk = Disk {
                identity: world.new_identity(),
                wal: Vec::new(),
                timeline: Timeline(1),
                last_fork: None,
                file: None,
                settings: Settings { mode: Mode::Auto, window: WINDOW },
                has_backup_label: false,
                wrote_up_to: None,
            };
            let clock = world.new_clock();
            world.nodes.push(Node::new(name, disk, clock));
        }
        world.start_as_primary();
        world.work();
        world.work();
        for index in 1..world.nodes.len() {
            world.take_backup(index, 0);
            world.start_as_standby(index);
        }
        world
    }

    pub fn tell(&self, what: impl FnOnce() -> String) {
        if self.is_told {
            println!("{:9.3} s  {}", self.time as f64 / 1e6, what());
        }
    }

    pub fn tell_of(&self, node: usize, what: impl Display) {
        self.tell(|| format!("{} {what}", self.nodes[node].name));
    }

    pub fn new_identity(&mut self) -> Identity {
        let rng = &mut self.rng;
        Identity { token: rng.u64(..), inode: rng.u64(..), device: 1, boot: rng.u64(..).to_le_bytes().into() }
    }

    pub fn new_clock(&mut self) -> Clock {
        let rate = 1_000_000 - DRIFT + DRIFT * self.rng.u64(0..=2);
        Clock { offset: self.rng.u64(1..1 << 40), rate }
    }

    pub fn is_primary_up(&self) -> bool {
        matches!(self.nodes[self.primary].state, State::Primary(_))
    }

    pub fn members(&mut self) -> Option<&mut Members> {
        self.nodes[self.primary].primary().map(|primary| &mut primary.members)
    }

    pub fn write(&mut self) {
        if self.is_primary_up() {
            self.serial += 1;
            self.nodes[self.primary].append(self.serial, None);
        }
    }

    pub fn take_backup(&mut self, index: usize, source: usize) {
        self.tell_of(index, format_args!("is made from a base backup of {}", self.nodes[source].name));
        let (identity, settings) = (self.new_identity(), self.nodes[index].disk.settings);
        let disk = self.nodes[source].disk.clone();
        self.nodes[index].disk =
            Disk { identity, settings, has_backup_label: true, wrote_up_to: None, ..disk };
    }

    pub fn start_as_primary(&mut self) {
        self.tell_of(self.primary, "starts as a primary");
        self.nodes[self.primary].start(false, &*self.skips);
        self.end_recovery(self.primary, None);
    }

    pub fn start_as_standby(&mut self, index: usize) {
        self.tell_of(index, "starts as a standby");
        self.nodes[index].start(true, &*self.skips);
        self.connect(index);
    }

    /// Makes a primary of a node in recovery, on a new timeline if one is given.
    pub fn end_recovery(&mut self, index: usize, timeline: Option<Timeline>) -> Verdict {
        self.disconnect(index);
        let node = &mut self.nodes[index];
        let cx = node.context(self.time, &*self.skips);
        let (verdict, membership) = node.judge(timeline, cx);
        let members = Members::open(&membership, node.disk.settings, cx);
        node.state = State::Primary(Box::new(Primary { members, storing: None }));
        if let Some(timeline) = timeline {
            (node.disk.last_fork, node.disk.timeline) = (Some(node.fork_to(timeline)), timeline);
        }
        (self.primary, self.run) = (index, self.run + 1);
        self.waits.clear();
        self.write();
        self.covered += u64::from(matches!(verdict, Verdict::Covered(_)));
        self.in_doubt += u64::from(verdict == Verdict::InDoubt);
        let is_excused = matches!(verdict, Verdict::Covered(_)) && self.is_excused(index);
        if is_excused || matches!(verdict, Verdict::InDoubt | Verdict::NotAuto) {
            self.uncovered_run = self.run;
        }
        if is_excused || verdict == Verdict::NotAuto {
            self.write_off();
        }
        self.tell(|| {
            let names: Vec<_> = membership.members.iter().map(|member| member.name).collect();
            let (name, doubt) = (self.nodes[index].name, membership.doubt.is_some());
            format!("{name} is the primary: {verdict:?}, waits for {names:?}, in doubt: {doubt}")
        });
        verdict
    }

    pub fn stop(&mut self, index: usize) {
        if self.nodes[index].primary().is_some() {
            self.links.iter_mut().for_each(|link| link.walsender = None);
        }
        self.disconnect(index);
        self.nodes[index].stop();
    }

    pub fn disconnect(&mut self, index: usize) {
        self.links.iter_mut().filter(|link| link.standby == index).for_each(|link| link.walreceiver = None);
    }

    /// Whether this node's WAL is a part of the primary's, so that it can stream from there.
    pub fn can_follow(&self, index: usize) -> bool {
        let (node, primary) = (&self.nodes[index], &self.nodes[self.primary]);
        node.shared_with(primary.disk.wal.iter().map(|record| record.serial)) == node.disk.wal.len()
    }

    /// A new walreceiver connects, if it can.
    pub fn connect(&mut self, index: usize) {
        if !self.is_primary_up() || !self.nodes[index].is_standby() || !self.can_follow(index) {
            return;
        }
        self.tell_of(index, "connects");
        self.disconnect(index);
        // No two streams of a node begin in the same microsecond.
        self.time += 2;
        let node = &mut self.nodes[index];
        self.links.push(Link {
            standby: index,
            run: self.run,
            walreceiver: Some(Requester::new(node.id, &mut node.lease, node.clock.read(self.time))),
            walsender: Some(Box::new(Responder::new(node.name.to_string().as_str().into()))),
            sent: node.wal_end(),
            up: Way::new(INSTANT),
            down: Way::new(INSTANT),
            wal: Way::new(if self.rng.u8(..3) == 0 { self.slow_wal } else { INSTANT }),
        });
    }

    /// Lets time pass. The promises are checked at each moment at which anything happens.
    pub fn pass(&mut self, time: Duration) -> Result<(), Broken> {
        let end = self.time + micros(time);
        loop {
            self.links.retain(|link| !link.is_spent());
            if self.worker_wakes <= self.time {
                self.work();
            }
            for index in 0..self.links.len() {
                self.run_walsender(index);
                self.run_walreceiver(index);
            }
            self.consume()?;
            self.check_standbys()?;
            if self.time >= end {
                return Ok(());
            }
            self.time = self.next_event().unwrap_or(end).clamp(self.time + 1, end);
        }
    }

    fn next_event(&self) -> Option<u64> {
        let links = self.links.iter().flat_map(|link| {
            let due = link.walreceiver.as_ref().and_then(Requester::due_at);
            [
                due.map(|moment| self.nodes[link.standby].clock.time_of(moment)),
                link.down.next_arrival().filter(|_| link.walreceiver.is_some()),
                link.wal.next_arrival().filter(|_| link.walreceiver.is_some()),
                link.up.next_arrival().filter(|_| link.walsender.is_some()),
            ]
        });
        let node = &self.nodes[self.primary];
        let State::Primary(primary) = &node.state else { return links.flatten().min() };
        let expiries = primary.members.statuses().map(|status| Some(node.clock.time_of(status.let_go_at?)));
        // Nobody may have been there to act on one that has passed.
        let expiries = expiries.filter(|&time| time > Some(self.time));
        let has_work =
            primary.members.is_unlogged() || primary.members.settings() != Some(node.disk.settings);
        links.chain(expiries).chain([has_work.then_some(self.worker_wakes)]).flatten().min()
    }

    /// One step of the primary's worker. Anything can happen between its two writes.
    fn work(&mut self) {
        let is_file_first = !(self.skips)("lease_file_first");
        let node = &mut self.nodes[self.primary];
        let (cx, settings) = (node.context(self.time, &*self.skips), node.disk.settings);
        let Some(primary) = node.primary() else { return };
        primary.members.configure(settings, cx);
        let events = primary.members.take_events();
        let fresh = || primary.members.is_unlogged().then(|| primary.members.snapshot()).flatten();
        if let Some((snapshot, is_second)) = primary.storing.take().or_else(|| Some((fresh()?, false))) {
            primary.storing = (!is_second).then(|| (snapshot.clone(), true));
            if is_second == is_file_first {
                self.serial += 1;
                primary.members.note_logged(snapshot.version, Lsn(cx.wal_end.0 + 1));
                node.append(self.serial, Some(snapshot.membership));
            } else {
                node.write_file(snapshot.membership);
            }
            // A write can take long, as on a disk that is busy.
            self.worker_wakes = self.time + if self.rng.u8(..8) == 0 { 300 * INSTANT } else { INSTANT };
        }
        for event in events {
            self.tell_of(self.primary, format_args!("logs: {} {:?}", event.name, event.kind));
        }
    }

    fn run_walsender(&mut self, index: usize) {
        let (link, node) = (&mut self.links[index], &mut self.nodes[self.primary]);
        let cx = node.context(self.time, &*self.skips);
        let (Some(responder), State::Primary(primary)) = (&mut link.walsender, &mut node.state) else {
            return;
        };
        while let Some(Up { flushed, request }) = link.up.receive(self.time) {
            let reply = match request {
                Some(request) => responder.answer(&mut primary.members, request, flushed, cx),
                None => responder.acknowledge(&mut primary.members, flushed, cx),
            };
            reply.into_iter().for_each(|reply| link.down.send(reply, self.time));
        }
        if link.sent < cx.wal_end {
            link.wal.send(node.disk.wal[link.sent.0 as usize..].to_vec(), self.time);
            link.sent = cx.wal_end;
        }
    }

    fn run_walreceiver(&mut self, index: usize) {
        let link = &mut self.links[index];
        let Some(requester) = &mut link.walreceiver else { return };
        let (standby, node) = (link.standby, &mut self.nodes[link.standby]);
        let cx = node.context(self.time, &*self.skips);
        let mut news = None;
        while let Some(records) = link.wal.receive(self.time) {
            node.disk.timeline = records[records.len() - 1].timeline;
            node.disk.wal.extend(records);
            link.up.send(Up { flushed: node.wal_end(), request: None }, self.time);
        }
        while let Some(reply) = link.down.receive(self.time) {
            let before = node.lease.outcome();
            requester.receive(&mut node.lease, reply, cx);
            if let Reply::Answer(answer) = reply {
                node.granted_in = if let Answer::Grant(_) = answer { link.run } else { node.granted_in };
                news = (before != Some(Ok(answer))).then_some(answer).or(news);
            }
        }
        let abstention = node.abstention();
        if let Some(request) = requester.next(&mut node.lease, abstention, cx) {
            link.up.send(Up { flushed: node.wal_end(), request: Some(request) }, self.time);
        }
        if let Some(answer) = news {
            self.tell_of(standby, format_args!("is told {answer:?}"));
        }
    }
}
