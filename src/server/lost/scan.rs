//! One pass over the old timeline, which yields its commits as it meets them.

use std::mem;
use std::path::Path;
use std::rc::Rc;

use slotguard_model::lost::changes::{Changes, Commit};
use slotguard_model::lost::record::Record;
use slotguard_model::{Lsn, Timeline, Timestamp, Xid};
use slotguard_pg::log::Message;
use slotguard_pg::reader::{self, ReadError, Reader};
use slotguard_pg::rows::Varlena;
use slotguard_pg::wal::{self, Segment};
use slotguard_pg::wal_event::WalRecord;
use slotguard_pg::{relations, wait};

use super::branch;
use super::end::{self, End, Last};
use super::files::{OldWal, Source};
use super::names::Names;
use super::problem::{self, Problem};
use crate::server::lease::state;

pub struct LostCommit {
    pub xid: Xid,
    /// Where its commit record begins.
    pub lsn: Lsn,
    pub at: Timestamp,
    pub database: Option<Varlena>,
    /// None in another database, below wal_level = logical, and where a part of the transaction is in WAL that cannot be had.
    pub tables: Option<Varlena>,
}

pub struct Scan {
    wal: Rc<OldWal>,
    reader: Reader,
    last: Option<Last>,
    changes: Changes,
    /// The first record that `changes` has seen.
    noted_from: Lsn,
    /// Whether the WAL before that has been found missing.
    is_at_oldest: bool,
    names: Names,
    has_listed: bool,
    has_met_terse: bool,
}

impl Scan {
    pub fn begin(folder: Option<&Path>, timeline: Option<Timeline>) -> Result<Scan, Problem> {
        let wal = branch::choose(Source::new(folder)?, timeline)?;
        let fork = wal.branch.fork;
        wal.file(Segment::of(fork))?;
        let start = match record_before(&wal, fork) {
            Err(Problem::Missing { .. }) => fork,
            found => found?,
        };
        let mut changes = Changes::new(relations::current_database());
        if let Some(doubt) = state::doubt().filter(|doubt| doubt.fork == fork && doubt.first_xid != Xid::NONE)
        {
            changes.note_unused(doubt.first_xid);
        }
        Ok(Scan {
            reader: Reader::over(wal.clone(), start, Lsn::MAX),
            wal,
            last: None,
            changes,
            noted_from: start,
            is_at_oldest: false,
            names: Names::load(fork),
            has_listed: false,
            has_met_terse: false,
        })
    }

    /// None at the end, of which the client has then been told. It must not be called after that.
    pub fn next(&mut self) -> Result<Option<LostCommit>, Problem> {
        let (database, fork) = (relations::current_database(), self.wal.branch.fork);
        loop {
            let record = match self.reader.read() {
                Ok(Some(record)) => record,
                Ok(None) => return self.finish(ReadError::Incomplete),
                Err(error) => return self.finish(error),
            };
            wait::check_for_interrupts();
            let (lsn, xid) = (record.start, record.xid());
            if lsn < fork && record.end > fork {
                let why = format!("No record in it ends at the fork, {fork}.");
                return Err(Problem::Foreign { file: self.wal.name(Segment::of(fork)), why });
            }
            let last = self.last.insert(Last { start: lsn, end: record.end, is_shutdown: false });
            if note_row(&mut self.changes, &record) {
                continue;
            }
            let event = parse(&self.wal, &record)?;
            last.is_shutdown = matches!(event, Record::Checkpoint { next: Some(_), .. });
            let Record::Commit(end) = event else {
                self.changes.note(xid, &event);
                continue;
            };
            let commit = (lsn >= fork).then(|| {
                let top = end.prepared.unwrap_or(xid);
                if end.database == Some(database)
                    && !self.changes.has_all_of(top)
                    && !self.is_at_oldest
                    && let Err(problem) =
                        read_back(&self.wal, &mut self.changes, &mut self.noted_from, lsn, top)
                {
                    self.is_at_oldest = true;
                    problem::tables_unknown(top, problem).warning();
                }
                self.changes.commit(xid, &end)
            });
            self.changes.note(xid, &event);
            if let Some(commit) = commit.flatten() {
                return Ok(Some(self.describe(commit, lsn)));
            }
        }
    }

    fn describe(&mut self, Commit { xid, at, database, changed, is_terse }: Commit, lsn: Lsn) -> LostCommit {
        self.has_listed = true;
        if is_terse && !mem::replace(&mut self.has_met_terse, true) {
            problem::below_logical(xid).warning();
        }
        let is_known =
            !is_terse && database == Some(relations::current_database()) && self.changes.has_all_of(xid);
        let tables = is_known.then(|| self.names.tables(changed));
        LostCommit { xid, lsn, at, database: database.and_then(|oid| self.names.database(oid)), tables }
    }

    fn finish(&self, error: ReadError) -> Result<Option<LostCommit>, Problem> {
        let (timeline, fork) = (self.wal.branch.timeline(), self.wal.branch.fork);
        let at = self.last.map_or(fork, |last| last.end);
        match end::judge(&self.wal, &self.reader, error, self.last)? {
            End::Shutdown => {}
            End::Crash { file } => {
                Message::new(format!("the WAL of timeline {timeline} ends at {at} with no shutdown checkpoint"))
                    .detail(format!("The list is complete if \"{file}\" is the old primary's own file, and that server has written nothing since."))
                    .notice();
            }
            End::Unknown { file, why } if self.has_listed => problem::may_go_on(&file, at, &why).warning(),
            End::Unknown { file, why } => return Err(Problem::NoEvidence { file, fork, at, why }),
        }
        Ok(None)
    }
}

#[inline]
fn parse<'a>(wal: &OldWal, record: &WalRecord<'a>) -> Result<Record<'a>, Problem> {
    let (lsn, file) = (record.start, || wal.name(Segment::of(record.start)));
    match record.lost_event() {
        None => Err(Problem::Damaged { file: file(), why: format!("The record at {lsn} is malformed.") }),
        // A new timeline's first file begins as a copy of the old one's, and the page of the fork keeps its header.
        Some(Record::Checkpoint { timeline, .. }) if timeline != wal.branch.history.timeline_at(lsn) => {
            Err(Problem::Foreign {
                file: file(),
                why: format!("The record at {lsn} is of timeline {timeline}."),
            })
        }
        Some(event) => Ok(event),
    }
}

/// Whether the record changes a row. Most do, so this path is kept short.
#[inline(always)]
fn note_row(changes: &mut Changes, record: &WalRecord<'_>) -> bool {
    let (xid, Some(file)) = (record.xid(), record.changed_file()) else { return false };
    changes.note_row(xid, file);
    if changes.awaits_class(xid)
        && let Some(class) = record.inserted_class()
    {
        changes.note_class(xid, record.start, class);
    }
    true
}

/// The first record of the last segment in which one begins that ends by `limit`.
fn record_before(wal: &Rc<OldWal>, limit: Lsn) -> Result<Lsn, Problem> {
    let mut segment = Segment::of(Lsn(limit.0.saturating_sub(1)));
    loop {
        wal.file(segment)?;
        if let Some(start) = reader::first_record_in(wal.clone(), segment, limit) {
            return Ok(start);
        }
        segment = Segment(segment.0.checked_sub(1).ok_or_else(|| wal.source.missing(wal.name(segment)))?);
    }
}

/// Adds earlier WAL to `changes`, until that has all of `xid`, or as far as there is any. `xid` commits at `commit`.
///
/// The first pass only finds where to begin. Were segments added one by one, backwards, each would leave behind
/// the transactions that end in the next.
fn read_back(
    wal: &Rc<OldWal>,
    changes: &mut Changes,
    noted_from: &mut Lsn,
    commit: Lsn,
    xid: Xid,
) -> Result<(), Problem> {
    let mut start = *noted_from;
    let mut step_back = || {
        let earlier = record_before(wal, wal::before_page_header(start.0))?;
        let is_enough = read_range(wal, earlier, start, start)?.has_all_of(xid);
        start = earlier;
        Ok(is_enough)
    };
    let outcome = loop {
        match step_back() {
            Ok(false) => {}
            done => break done.map(drop),
        }
    };
    changes.prepend(read_range(wal, start, *noted_from, commit)?);
    *noted_from = start;
    outcome
}

/// The owner of a file that has been created by `until` may show only after that, and is looked for up to `limit`.
fn read_range(wal: &Rc<OldWal>, from: Lsn, until: Lsn, limit: Lsn) -> Result<Changes, Problem> {
    let mut changes = Changes::new(relations::current_database());
    let mut reader = Reader::over(wal.clone(), from, wal::before_page_header(limit.0));
    loop {
        wait::check_for_interrupts();
        match reader.read() {
            Ok(Some(record)) if record.start >= until && !changes.awaits_classes() => return Ok(changes),
            Ok(Some(record)) if record.start >= until && !changes.awaits_class(record.xid()) => {}
            Ok(Some(record)) if note_row(&mut changes, &record) => {}
            Ok(Some(record)) => changes.note(record.xid(), &parse(wal, &record)?),
            // What is left before `limit` is a record that a crash has cut short.
            Ok(None) | Err(ReadError::Incomplete) => return Ok(changes),
            Err(ReadError::Unreadable { segment, problem }) => return Err(wal.take_problem(segment, problem)),
            Err(ReadError::Invalid { segment, problem }) => {
                return Err(Problem::Damaged {
                    file: wal.name(segment),
                    why: format!("The reader says: {problem}."),
                });
            }
        }
    }
}
