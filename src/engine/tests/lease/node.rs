//! A simulated server: its disk, its clock, and what it has in memory while it runs.

use std::rc::Rc;
use std::time::Duration;

use slotguard_engine::lease::Context;
use slotguard_engine::lease::identity::Identity;
use slotguard_engine::lease::primary::{Members, Settings, Snapshot};
use slotguard_engine::lease::promotion::{self, Evidence, Start, Verdict};
use slotguard_engine::lease::standby::Lease;
use slotguard_model::lease::message::Abstention;
use slotguard_model::lease::{LeaseFile, Membership, Mode, NodeId, Role};
use slotguard_model::{Lsn, Moment, Timeline, Timestamp};

pub const SYSTEM_ID: u64 = 1;
pub type Skips<'a> = &'a dyn Fn(&str) -> bool;

/// A record of the WAL, one byte long.
#[derive(Clone, Debug)]
pub struct Record {
    /// No two records of a history have the same.
    pub serial: u64,
    pub timeline: Timeline,
    /// The last membership up to and including this record, with the timeline that it was logged on.
    pub membership: Option<Rc<(Membership, Timeline)>>,
}

/// What survives a crash, and what a disk snapshot has.
#[derive(Clone)]
pub struct Disk {
    pub identity: Identity,
    pub wal: Vec<Record>,
    pub timeline: Timeline,
    pub file: Option<LeaseFile>,
    pub settings: Settings,
    pub has_backup_label: bool,
    /// For the checks alone: where the WAL ended when this directory last stopped as a primary.
    pub wrote_up_to: Option<Lsn>,
}

#[derive(Clone, Copy)]
pub struct Clock {
    pub offset: u64,
    /// Microseconds of this clock in a true second.
    pub rate: u64,
}

impl Clock {
    pub fn read(&self, time: u64) -> Moment {
        Moment(self.offset + time * self.rate / 1_000_000)
    }

    /// The first true time at which this clock shows `moment`.
    pub fn time_of(&self, moment: Moment) -> u64 {
        moment.0.saturating_sub(self.offset).saturating_mul(1_000_000).div_ceil(self.rate)
    }
}

pub enum State {
    Down,
    Standby,
    Primary(Box<Primary>),
}

pub struct Primary {
    pub members: Members,
    /// The membership that the worker is storing, and whether the first of its two writes is done.
    pub storing: Option<(Snapshot, bool)>,
}

pub struct Node {
    pub name: char,
    pub disk: Disk,
    pub clock: Clock,
    pub state: State,
    pub id: NodeId,
    pub lease: Lease,
    /// For the checks alone: which start of a primary granted that lease.
    pub granted_in: usize,
}

impl Node {
    pub fn new(name: char, disk: Disk, clock: Clock) -> Node {
        let (id, lease) = (NodeId::default(), Lease::default());
        Node { name, disk, clock, state: State::Down, id, lease, granted_in: 0 }
    }

    pub fn wal_end(&self) -> Lsn {
        Lsn(self.disk.wal.len() as u64)
    }

    pub fn context<'a>(&self, time: u64, skips: Skips<'a>) -> Context<'a> {
        Context { now: self.clock.read(time), wal_end: self.wal_end(), skips }
    }

    pub fn is_standby(&self) -> bool {
        matches!(self.state, State::Standby)
    }

    pub fn primary(&mut self) -> Option<&mut Primary> {
        if let State::Primary(primary) = &mut self.state { Some(primary) } else { None }
    }

    pub fn abstention(&self) -> Option<Abstention> {
        (self.disk.settings.mode == Mode::Manual).then_some(Abstention::OwnBarrier)
    }

    /// The postmaster's part of a start. The node is then in recovery.
    pub fn start(&mut self, is_archive_recovery: bool, skips: Skips<'_>) {
        let is_backup = std::mem::take(&mut self.disk.has_backup_label);
        let start = Start { directory: self.disk.identity.directory(), is_archive_recovery, is_backup };
        let file = self.disk.file.take();
        let own_end = |timeline| {
            let last = self.disk.wal.iter().rposition(|record| record.timeline <= timeline);
            last.map(|last| Lsn(last as u64 + 1))
        };
        let role = promotion::role_at_start(file.as_ref().map(|file| file.role), start, own_end, skips);
        let membership = file.and_then(|file| file.membership);
        self.disk.file = role.map(|role| LeaseFile { system_id: SYSTEM_ID, role, membership });
        (self.id, self.lease, self.state) =
            (self.disk.identity.node(skips), Lease::default(), State::Standby);
    }

    pub fn stop(&mut self) {
        if self.primary().is_some() {
            self.disk.wrote_up_to = Some(self.wal_end());
        }
        self.state = State::Down;
    }

    /// The verdict if recovery ended now, on a new timeline if one is given.
    pub fn judge(&self, timeline: Option<Timeline>, cx: Context<'_>) -> (Verdict, Membership) {
        let (disk, timeline) = (&self.disk, timeline.unwrap_or(self.disk.timeline));
        let last = disk.wal.last().and_then(|record| record.membership.as_deref());
        let end_of =
            |old| (old < timeline).then(|| Lsn(disk.wal.partition_point(|it| it.timeline <= old) as u64));
        let evidence = Evidence {
            file: Ok(disk.file.as_ref()),
            replayed: last.map(|(membership, _)| membership),
            lease: self.lease,
            id: self.id,
            timeline,
            end_of: &end_of,
            recorded_on: last.map(|(_, timeline)| *timeline),
            recovery_end: self.wal_end(),
            first_xid: slotguard_model::Xid::NONE,
            clock: Timestamp(cx.now.0 as i64),
        };
        promotion::judge(evidence, cx)
    }

    pub fn append(&mut self, serial: u64, membership: Option<Membership>) {
        let last = self.disk.wal.last().and_then(|record| record.membership.clone());
        let timeline = self.disk.timeline;
        let membership = membership.map(|membership| Rc::new((membership, timeline))).or(last);
        self.disk.wal.push(Record { serial, timeline, membership });
    }

    pub fn write_file(&mut self, membership: Membership) {
        let role = Role::Primary { timeline: self.disk.timeline, directory: self.disk.identity.directory() };
        self.disk.file = Some(LeaseFile { system_id: SYSTEM_ID, role, membership: Some(membership) });
    }

    /// How many records this node has in common with `serials`.
    pub fn shared_with(&self, serials: impl Iterator<Item = u64>) -> usize {
        self.disk.wal.iter().zip(serials).take_while(|(record, serial)| record.serial == *serial).count()
    }
}

pub fn micros(time: Duration) -> u64 {
    time.as_micros() as u64
}
