//! A publisher, the workers of one subscription, the faults that they meet, and the promises.

use std::collections::VecDeque;

use fastrand::Rng;
use slotguard_engine::confirmations::{self, Confirmations, Mark, SHUTDOWN_GRACE, Subscriber};
use slotguard_model::lease::Doubt;
use slotguard_model::{Lsn, Moment, Timestamp, Xid};

use crate::node::{Node, Progress, Record, Table};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    ACrashLosesNothing,
    ThePublisherLearnsOnlyWhatTheQuorumHas,
    NoFailoverIsSilentlyWrong,
    ThePublisherCanShutDown,
    /// Once the faults have ended, every row arrives exactly once and is confirmed.
    EverythingArrives,
}

/// What an apply worker and a tablesync worker have in common.
struct Stream {
    received: u64,
    /// The server's lsn_mapping: this worker's commits that it has not seen flushed, with their local ends.
    pending: VecDeque<(u64, usize)>,
    /// The flush position that the server would send.
    flush: u64,
    confirmations: Confirmations,
}

impl Stream {
    fn start(node: &Node, from: u64) -> Stream {
        Stream {
            received: from,
            pending: VecDeque::new(),
            flush: 0,
            confirmations: Confirmations::begin(node),
        }
    }

    /// Commits without a flush, as under a subscription's default of synchronous_commit = off.
    fn commit(&mut self, node: &mut Node, record: Record) {
        node.wal.push(record);
        self.pending.push_back((self.received, node.wal.len()));
    }

    /// The flush position of a status message.
    fn status(&mut self, node: &Node, is_asked_for: bool) -> u64 {
        while let Some((remote, _)) = self.pending.pop_front_if(|(_, local)| *local <= node.flushed.get()) {
            self.flush = remote;
        }
        if self.pending.is_empty() {
            self.flush = self.received;
        }
        self.confirmations.hold(node, Lsn(self.flush));
        self.confirmations.release(node);
        self.confirmations.flush_position(node, is_asked_for).0
    }
}

enum Tablesync {
    /// It has the copy, and waits for the apply worker to name a position.
    Waiting,
    CatchingUp(Stream, u64),
    /// It has committed SYNCDONE. An apply worker that finds the slot left over is in this state too.
    Dropping(Mark),
}

pub struct World {
    rng: Rng,
    is_told: bool,
    published: Vec<Table>,
    /// The confirmed positions of the subscription's slot, and of the tablesync slot if there is one.
    slot: u64,
    sync_slot: Option<u64>,
    node: Node,
    apply: Option<Stream>,
    tablesync: Option<Tablesync>,
    is_standby_stalled: bool,
    /// The xids of the subscription's creation, and of the next transaction.
    created: Xid,
    next_xid: Xid,
    doubt: Option<Doubt>,
    /// The subscription is older than a failover that was not covered, and so may have lost rows.
    may_have_lost: bool,
    pub covered: u64,
    pub in_doubt: u64,
}

impl World {
    pub fn new(seed: u64, skipped: Option<&str>, is_told: bool) -> World {
        let mut rng = Rng::with_seed(seed);
        let skipped = skipped.map(String::from);
        let node = Node {
            wal: Vec::new(),
            flushed: 0.into(),
            standby: 0,
            has_member: true,
            now: Moment(1),
            skipped,
        };
        // Some histories pass a wraparound.
        let created = Xid(u32::MAX - rng.u32(1..4));
        World {
            rng,
            is_told,
            published: Vec::new(),
            slot: 0,
            sync_slot: None,
            node,
            apply: None,
            tablesync: None,
            is_standby_stalled: false,
            created,
            next_xid: Xid(created.0 + 1),
            doubt: None,
            may_have_lost: false,
            covered: 0,
            in_doubt: 0,
        }
    }

    pub fn step(&mut self) -> Result<(), Promise> {
        let (name, action): (_, fn(&mut World)) = match self.rng.u32(..200) {
            0..30 => ("the publisher commits", World::publish),
            30..90 => ("the apply worker runs", World::run_apply),
            90..125 => ("the tablesync worker runs", World::run_tablesync),
            125..150 => ("the workers send their status", World::send_status),
            150..160 => ("the WAL writer flushes", World::flush_some),
            160..175 => ("the standby receives", World::replicate_some),
            175..180 => ("a session commits", |world| world.node.wal.push(Record::Unrelated)),
            180..184 => ("the standby stalls or resumes", |world| world.is_standby_stalled ^= true),
            184..186 => ("the standby is let go", |world| world.node.has_member = false),
            186..190 => ("the apply worker's connection breaks", |world| world.apply = None),
            190..192 => ("the tablesync worker's connection breaks", |world| world.tablesync = None),
            192..194 => ("the subscriber crashes", |world| world.restart_with(world.node.flushed.get())),
            194..197 => ("the subscriber fails over", World::fail_over),
            197..199 => ("an operator replaces a refused subscription", World::replace_if_refused),
            _ => return self.stop_publisher(),
        };
        action(self);
        self.node.now = Moment(self.node.now.0 + self.rng.u64(..100_000));
        if self.is_told {
            let Node { wal, flushed, standby, .. } = &self.node;
            let slots = (self.slot, self.sync_slot);
            println!(
                "{name}: slots {slots:?}, WAL {}, flushed {}, standby {standby}",
                wal.len(),
                flushed.get()
            );
        }
        self.check()
    }

    fn progress(&self) -> Progress {
        Progress::of(&self.node.wal, &self.published)
    }

    fn end(&self) -> u64 {
        self.published.len() as u64
    }

    fn publish(&mut self) {
        self.published.push(if self.rng.bool() { Table::Ready } else { Table::Copied });
    }

    fn is_refused(&self) -> bool {
        self.doubt.is_some_and(|doubt| confirmations::is_in_doubt(&doubt, self.created))
            && !self.node.skips("subscription_heeds_doubt")
    }

    fn run_apply(&mut self) {
        let (progress, end) = (self.progress(), self.end());
        let Some(stream) = &mut self.apply else {
            // Asked for an older position than its slot has, the publisher starts at the slot's.
            self.apply =
                (!self.is_refused()).then(|| Stream::start(&self.node, progress.applied.max(self.slot)));
            return;
        };
        match self.tablesync {
            Some(Tablesync::Waiting) => {
                let from = progress.copied.max(self.sync_slot).expect("the table has been copied");
                self.tablesync =
                    Some(Tablesync::CatchingUp(Stream::start(&self.node, from), stream.received));
            }
            Some(Tablesync::CatchingUp(..)) => {}
            _ if stream.received < end => {
                stream.received += 1;
                let at = stream.received;
                if self.published[at as usize - 1] == Table::Ready
                    || progress.sync_done.is_some_and(|done| at > done)
                {
                    stream.commit(&mut self.node, Record::Applied(at));
                }
            }
            _ => {}
        }
    }

    fn run_tablesync(&mut self) {
        let (progress, end) = (self.progress(), self.end());
        match &mut self.tablesync {
            None if self.apply.is_none() => {}
            None if progress.sync_done.is_some() => {
                self.tablesync = self.sync_slot.map(|_| Tablesync::Dropping(Mark::after_commits(&self.node)));
            }
            None => {
                if progress.copied.is_none() {
                    self.sync_slot = Some(end);
                    self.node.wal.push(Record::Copied(end));
                }
                self.tablesync = self.sync_slot.map(|_| Tablesync::Waiting);
            }
            Some(Tablesync::Waiting) => {}
            Some(Tablesync::CatchingUp(stream, target)) if stream.received < *target => {
                stream.received += 1;
                if self.published[stream.received as usize - 1] == Table::Copied {
                    stream.commit(&mut self.node, Record::CaughtUp(stream.received));
                }
            }
            Some(Tablesync::CatchingUp(stream, _)) => {
                self.node.wal.push(Record::SyncDone(stream.received));
                self.tablesync = Some(Tablesync::Dropping(Mark::after_commits(&self.node)));
            }
            Some(Tablesync::Dropping(mark)) => {
                if mark.is_cleared(&self.node) {
                    (self.sync_slot, self.tablesync) = (None, None);
                }
            }
        }
    }

    fn send_status(&mut self) {
        if let Some(stream) = &mut self.apply {
            self.slot = self.slot.max(stream.status(&self.node, self.rng.bool()));
        }
        if let Some(Tablesync::CatchingUp(stream, _)) = &mut self.tablesync {
            let confirmed = stream.status(&self.node, self.rng.bool());
            self.sync_slot = self.sync_slot.map(|before| before.max(confirmed));
        }
    }

    fn flush_some(&mut self) {
        self.node.flushed.set(self.rng.usize(self.node.flushed.get()..=self.node.wal.len()));
    }

    fn replicate_some(&mut self) {
        if !self.is_standby_stalled {
            self.node.standby = self.rng.usize(self.node.standby..=self.node.flushed.get());
            self.node.has_member |= self.node.standby == self.node.flushed.get();
        }
    }

    fn restart_with(&mut self, wal_end: usize) {
        self.node.wal.truncate(wal_end);
        self.node.flushed.set(wal_end);
        (self.apply, self.tablesync) = (None, None);
    }

    fn fail_over(&mut self) {
        self.restart_with(self.node.standby);
        if self.node.has_member {
            self.covered += 1;
        } else {
            let (fork, first_xid) = (self.node.flushed(), self.next_xid);
            self.doubt = Some(Doubt {
                promoted_at: Timestamp(0),
                lease_ended_at: None,
                fork,
                first_xid,
                earlier: None,
            });
            self.may_have_lost = true;
            self.in_doubt += 1;
        }
        self.node.has_member = self.rng.bool();
    }

    /// Empties the tables and subscribes anew. The node stays in doubt.
    fn replace_if_refused(&mut self) {
        if self.is_refused() {
            self.created = self.next_xid;
            self.next_xid = Xid(self.next_xid.0.checked_add(1).unwrap_or(3));
            self.restart_with(0);
            self.published.clear();
            (self.slot, self.sync_slot, self.node.standby, self.may_have_lost) = (0, None, 0, false);
        }
    }

    /// The walsender asks for replies until one covers all that it has sent. The standby gets nothing meanwhile.
    fn stop_publisher(&mut self) -> Result<(), Promise> {
        if let Some(mut stream) = self.apply.take() {
            self.node.flush();
            stream.status(&self.node, true);
            self.node.now = self.node.now + SHUTDOWN_GRACE;
            let flush = stream.status(&self.node, true);
            self.slot = self.slot.max(flush);
            if flush != 0 && flush != stream.received {
                return Err(Promise::ThePublisherCanShutDown);
            }
        }
        self.tablesync = None;
        self.check()
    }

    /// Whether a node that starts with this much of the WAL has each row, or is yet to be sent it.
    fn can_resume_from(&self, wal_end: usize) -> bool {
        let progress = Progress::of(&self.node.wal[..wal_end], &self.published);
        let needs_sync_slot = progress.copied.is_some() && progress.sync_done.is_none();
        let will_come = |at, table| match (table, progress.copied, progress.sync_done) {
            (Table::Copied, None, _) => true,
            (Table::Copied, Some(_), None) => self.sync_slot.is_some_and(|confirmed| at > confirmed),
            _ => at > self.slot,
        };
        (self.sync_slot.is_some() || !needs_sync_slot)
            && (1..)
                .zip(&self.published)
                .all(|(at, &table)| will_come(at, table) || progress.rows.binary_search(&at).is_ok())
    }

    fn check(&self) -> Result<(), Promise> {
        if self.may_have_lost {
            let is_silently_wrong = self.apply.is_some() && !self.can_resume_from(self.node.wal.len());
            return if is_silently_wrong { Err(Promise::NoFailoverIsSilentlyWrong) } else { Ok(()) };
        }
        if !self.can_resume_from(self.node.flushed.get()) {
            return Err(Promise::ACrashLosesNothing);
        }
        if self.node.has_member && !self.can_resume_from(self.node.standby) {
            return Err(Promise::ThePublisherLearnsOnlyWhatTheQuorumHas);
        }
        Ok(())
    }

    /// Ends the faults, and lets everybody run.
    pub fn settle(&mut self) -> Result<(), Promise> {
        self.replace_if_refused();
        self.publish();
        for _ in 0..2 * self.end() + 10 {
            self.run_apply();
            self.run_tablesync();
            self.node.flush();
            self.node.standby = self.node.wal.len();
            self.send_status();
            self.check()?;
        }
        let is_whole = self.progress().rows.into_iter().eq(1..=self.end());
        if is_whole && self.slot == self.end() && self.sync_slot.is_none() {
            Ok(())
        } else {
            Err(Promise::EverythingArrives)
        }
    }
}
