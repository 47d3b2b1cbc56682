//! Reads replayed WAL into the ledger.
//!
//! Replay says where the records of interest lie, so the WAL between them is skipped. Only what was
//! replayed while no follower was listening is scanned in full.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slotguard_model::Lsn;
use slotguard_model::ledger::Ledger;
use slotguard_model::record::{Record, Unreadable};
use slotguard_model::wal::PrimaryEvent;

use crate::error::Fault;
use crate::failpoint;
use crate::pg::log::Message;
use crate::pg::reader::{ReadError, Reader};
use crate::pg::server;
use crate::pg::wal::{self, Segment};
use crate::shared::shared;
use crate::worker::{SLICE, report};

/// A file that cannot be read may be one that the walreceiver or a promotion is still writing.
const RETRY_FOR: Duration = Duration::from_secs(3);

pub struct Trail {
    pub ledger: Ledger,
    /// The ledger holds every record before this.
    pub position: Lsn,
    /// No WAL before this may be skipped.
    scan_until: Lsn,
    /// Whether there may be more to read after `scan_until`.
    follows_replay: bool,
    /// A saved ledger means nothing until replay is back where it was saved.
    saved_at: Option<Lsn>,
    stuck_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    CaughtUp,
    /// There is more to read at once.
    Reading,
    /// For replay, or for a file to become readable.
    Waiting,
}

impl Trail {
    /// Follows replay from `position`, up to which `saved` is the ledger.
    pub fn following(saved: Option<Ledger>, position: Lsn) -> Trail {
        let scan_until = wal::replayed().unwrap_or(Lsn::NONE).max(shared().replay.last_end.get());
        let saved_at = saved.is_some().then_some(position);
        Trail { follows_replay: true, saved_at, ..Trail::between(saved, position, scan_until) }
    }

    /// Reads a fixed stretch of WAL, which must end where a record does.
    pub fn between(saved: Option<Ledger>, position: Lsn, scan_until: Lsn) -> Trail {
        let ledger = saved.unwrap_or_default();
        Trail { ledger, position, scan_until, follows_replay: false, saved_at: None, stuck_since: None }
    }

    /// How far there is to read, as far as is known.
    pub fn goal(&self) -> Lsn {
        self.scan_until.max(self.position)
    }

    /// Whether the ledger describes WAL that has been replayed.
    pub fn is_replayed(&self) -> bool {
        self.saved_at.is_none()
    }

    pub fn read(&mut self) -> Progress {
        let replay = &shared().replay;
        let is_over = !server::in_recovery();
        // Whatever ends at or before this has left its hint by the time that the hints are taken.
        let replayed = wal::replayed().unwrap_or(Lsn::NONE);
        if let Some(saved_at) = self.saved_at {
            if replayed < saved_at && !is_over {
                return Progress::Waiting;
            }
            self.saved_at = None;
            let history = wal::history(wal::timeline());
            let is_foreign = self
                .ledger
                .newest()
                .is_some_and(|newest| history.timeline_at(Lsn(newest.end.0 - 1)) != newest.timeline);
            if replayed < saved_at || is_foreign {
                self.start_over("it describes WAL that this node has not replayed");
            }
        }
        if self.follows_replay
            && let Some(first) = replay.first_unread.take()
        {
            if self.position >= self.scan_until {
                self.position = self.position.max(first);
            }
            self.scan_until = self.scan_until.max(replay.last_end.get());
        }
        if self.position < self.scan_until {
            if let Err(error) = self.scan() {
                return self.on_error(&error, is_over);
            }
            self.stuck_since = None;
        }
        if self.position < self.scan_until {
            return Progress::Reading;
        }
        if self.follows_replay {
            self.position = self.position.max(replayed);
        }
        Progress::CaughtUp
    }

    fn scan(&mut self) -> Result<(), ReadError> {
        let (began, from, stats) = (Instant::now(), self.position, &shared().stats);
        let broken =
            |fault: Fault| ReadError::Unreadable { segment: Segment::of(from), problem: fault.to_string() };
        failpoint::pass("follower_read").map_err(broken)?;
        let mut reader = Reader::new(super::wal_files(), from, self.scan_until);
        for count in 1u64.. {
            let Some(record) = reader.read()? else { break };
            match record.primary_event() {
                Some(PrimaryEvent::Record(payload)) => {
                    match Record::decode(payload) {
                        Ok(decoded) => {
                            stats.last_record_at.set(decoded.at);
                            self.ledger.apply(decoded, record.start, record.end);
                        }
                        Err(why) => self.ledger.note_unreadable(record.start, why),
                    }
                    stats.records_read.fetch_add(1, Relaxed);
                }
                Some(PrimaryEvent::Checkpoint { redo, began }) => self.ledger.note_checkpoint(redo, began),
                Some(PrimaryEvent::WalLevelLowered) => self.ledger.note_wal_level_lowered(),
                Some(PrimaryEvent::Restart) | None => {}
            }
            self.position = record.end;
            if count.is_multiple_of(256) && began.elapsed() >= SLICE {
                break;
            }
        }
        stats.bytes_scanned.fetch_add(self.position.since(from), Relaxed);
        Ok(())
    }

    fn on_error(&mut self, error: &ReadError, recovery_is_over: bool) -> Progress {
        let segment = Segment::of(self.position);
        let is_gone = segment < Segment::of(wal::redo()) && super::wal_files().path(segment).is_none();
        if !is_gone && self.stuck_since.get_or_insert_with(Instant::now).elapsed() < RETRY_FOR {
            return Progress::Waiting;
        }
        self.stuck_since = None;
        report(&Fault::new(error));
        if recovery_is_over {
            self.ledger.note_unreadable(self.position, Unreadable::Damaged);
            (self.position, self.follows_replay) = (self.scan_until, false);
            return Progress::CaughtUp;
        }
        if self.position < wal::redo() {
            self.start_over("the WAL that follows it cannot be read");
        }
        Progress::Waiting
    }

    /// The primary logs every slot when a checkpoint begins, so the last restartpoint is a place to start.
    fn start_over(&mut self, why: &str) {
        let from = wal::redo();
        Message::new("slotguard is rebuilding its state from the WAL")
            .detail(format!(
                "Its state at {} cannot be used: {why}. It reads again from {from}.",
                self.position
            ))
            .warning();
        *self = Trail::following(None, from);
    }
}
