//! The subscriber's primary and its standby. A position in their WAL is a count of records.

use std::cell::Cell;

use slotguard_engine::confirmations::Subscriber;
use slotguard_model::{Lsn, Moment};

/// The subscription has one table that needs no initial copy, and one that does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Ready,
    Copied,
}

/// A commit on the subscriber. Each number is a position in the publisher's WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// The apply worker's, of one transaction.
    Applied(u64),
    /// The tablesync worker's: of the COPY, of one transaction, and of the state SYNCDONE.
    Copied(u64),
    CaughtUp(u64),
    SyncDone(u64),
    Unrelated,
}

/// What a node that has some WAL knows of its subscription.
#[derive(Default)]
pub struct Progress {
    /// The apply worker's origin, and the tablesync worker's.
    pub applied: u64,
    pub copied: Option<u64>,
    pub sync_done: Option<u64>,
    /// The transactions whose rows it has, with any repeats.
    pub rows: Vec<u64>,
}

impl Progress {
    /// `published` has the table of each of the publisher's transactions. The first ends at position 1.
    pub fn of(wal: &[Record], published: &[Table]) -> Progress {
        let mut progress = Progress::default();
        for record in wal {
            match *record {
                Record::Applied(at) => {
                    progress.applied = at;
                    progress.rows.push(at);
                }
                Record::Copied(at) => {
                    progress.copied = Some(at);
                    progress
                        .rows
                        .extend((1..=at).filter(|&row| published[row as usize - 1] == Table::Copied));
                }
                Record::CaughtUp(at) => {
                    progress.copied = Some(at);
                    progress.rows.push(at);
                }
                Record::SyncDone(at) => progress.sync_done = Some(at),
                Record::Unrelated => {}
            }
        }
        progress.rows.sort_unstable();
        progress
    }
}

pub struct Node {
    pub wal: Vec<Record>,
    pub flushed: Cell<usize>,
    /// How far the standby has flushed, and whether it holds a lease.
    pub standby: usize,
    pub has_member: bool,
    pub now: Moment,
    pub skipped: Option<String>,
}

impl Subscriber for Node {
    fn flush(&self) {
        self.flushed.set(self.wal.len());
    }

    fn flushed(&self) -> Lsn {
        Lsn(self.flushed.get() as u64)
    }

    fn cleared(&self) -> Lsn {
        if self.has_member { Lsn(self.standby as u64) } else { self.flushed() }
    }

    fn now(&self) -> Moment {
        self.now
    }

    fn skips(&self, rule: &str) -> bool {
        self.skipped.as_deref() == Some(rule)
    }
}
