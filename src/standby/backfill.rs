//! Extends what this node is known to have back to an older restart point: for a standby that is newer
//! than a slot, or has only now got slotguard.
//!
//! 1. The anchor reserves the WAL. A restartpoint under way may not have seen that, so it is waited out.
//! 2. Another process fetches the segments that are missing.
//! 3. The WAL is read from the restart point on. That checks every record, and writes the mapping
//!    files again, which a standby with no logical slot will have removed.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slotguard_model::Lsn;
use slotguard_model::reason::Reason;
use slotguard_model::wal::Mapping;

use super::anchor::Anchor;
use super::fetcher;
use crate::error::Fault;
use crate::pg::log::Message;
use crate::pg::process::Fetcher;
use crate::pg::reader::{ReadError, Reader};
use crate::pg::wal::{self, Segment};
use crate::pg::{server, slots};
use crate::shared::{Fetch, shared};
use crate::worker::{SLICE, report};
use crate::{failpoint, files};

/// The pause after a failure doubles from the one to the other.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// A fetch that has made no progress for this long is ended. Neither source has a timeout of its own,
/// so the next one begins with the other source, and each source then gets twice as long as before.
const STALL: Duration = Duration::from_secs(10);
const MOST_DOUBLINGS: u32 = 5;

#[derive(Default)]
pub struct Backfill {
    /// The anchor's generation, for which alone the rest holds.
    generation: u64,
    /// Some slot waits for it.
    is_wanted: bool,
    /// Every segment from this one up to replay is in `pg_wal`.
    present_from: Option<Segment>,

    fetching: Option<Fetching>,
    scans: Vec<Scan>,
    failure: Option<Failure>,
    stalls: u32,
    /// The last fetch stalled at its first source, and the other has yet to be tried.
    has_untried_source: bool,
}

struct Fetching {
    process: Fetcher,
    order: Fetch,
    progressed: Instant,
}

struct Scan {
    from: Lsn,
    position: Lsn,
    until: Lsn,
}

struct Failure {
    /// Restart points before this are held up.
    below: Lsn,
    fault: Fault,
    at: Instant,
    pause: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Idle,
    Waiting,
    /// There is more to do at once.
    Working,
}

impl Backfill {
    /// Why a slot that restarts at `from` is not ready yet.
    pub fn reason(&self, from: Lsn) -> Reason {
        let is_missing = self.present_from.is_some_and(|present| Segment::of(from) < present);
        let order = self.fetching.as_ref().map(|fetching| fetching.order).filter(|_| is_missing);
        match (order, self.failure.as_ref().filter(|failure| from < failure.below)) {
            (order, Some(failure)) if order.is_none_or(|order| order.bytes == 0) => {
                Reason::WalMissing { from, problem: failure.fault.to_string() }
            }
            _ if is_missing && !server::in_recovery() => {
                Reason::WalMissing { from, problem: "recovery ended before it was fetched".into() }
            }
            _ if is_missing => {
                let total =
                    self.present_from.map_or(0, |present| present.start().since(Segment::of(from).start()));
                Reason::Backfilling { from, done: order.map_or(0, |order| order.bytes), total }
            }
            _ => {
                let read = self.scans.iter().filter(|scan| scan.from <= from).map(|scan| scan.position).max();
                Reason::Verifying { from, read: read.unwrap_or(from).max(from) }
            }
        }
    }

    /// Whether it is under way, and has not failed.
    pub fn is_hopeful(&self) -> bool {
        self.is_wanted && (self.failure.is_none() || self.has_untried_source || !self.scans.is_empty())
    }

    /// A setting has changed, which may have been the cause of a failure.
    pub fn retry_now(&mut self) {
        self.failure.iter_mut().for_each(|failure| failure.pause = Duration::ZERO);
        self.fetching.take_if(|fetching| fetching.order.bytes == 0);
    }

    /// Takes the next step toward `wanted`, and lowers the anchor's `kept_from` as each is verified.
    pub fn advance(&mut self, wanted: &[Lsn], anchor: &mut Anchor) -> Activity {
        let held = anchor.slot.as_ref().map_or(Lsn::MAX, |slot| slot.state.restart);
        let is_wanted = wanted.iter().any(|&from| from >= held);
        let wanted: Vec<Lsn> =
            wanted.iter().copied().filter(|&from| anchor.reservation.covers(from)).collect();
        if wanted.is_empty() || self.generation != anchor.generation {
            *self = Backfill { generation: anchor.generation, ..Backfill::default() };
        }
        self.is_wanted = is_wanted;
        // What a scan has read or written before this point may have been removed since.
        let unbroken_from = anchor.reservation.take_unbroken();
        self.scans.iter_mut().for_each(|scan| scan.from = scan.from.max(unbroken_from));
        if is_wanted {
            // Another process can store a limit that it worked out before the anchor went back.
            slots::recompute();
        }
        let Some(&oldest) = wanted.iter().min() else {
            return if is_wanted { Activity::Waiting } else { Activity::Idle };
        };
        let before = self.present_from;
        let present_from = self.look_for_segments(oldest);
        let (missing, here): (Vec<Lsn>, Vec<Lsn>) =
            wanted.iter().partition(|&&from| Segment::of(from) < present_from);
        // The nearest slot comes first, so that it does not wait for one that lags further.
        self.fetch(missing.iter().max().map(|&from| (Segment::of(from), present_from)));
        self.plan_scans(&here);
        let is_scanning = !self.scans.is_empty();
        for mut scan in std::mem::take(&mut self.scans) {
            match scan.read_on() {
                Ok(()) if scan.position >= scan.until && !failpoint::skips("scan_end") => {
                    anchor.kept_from = anchor.kept_from.min(scan.from)
                }
                Ok(()) => self.scans.push(scan),
                Err(stop) => self.on_stop(&scan, stop, anchor.kept_from),
            }
        }
        if is_scanning || before != self.present_from { Activity::Working } else { Activity::Waiting }
    }

    fn look_for_segments(&mut self, oldest: Lsn) -> Segment {
        let (files, oldest) = (super::wal_files(), Segment::of(oldest));
        let mut present = self.present_from.unwrap_or(Segment::of(wal::redo())).max(oldest);
        while present > oldest && files.path(Segment(present.0 - 1)).is_some() {
            present.0 -= 1;
        }
        *self.present_from.insert(present)
    }

    fn fetch(&mut self, gap: Option<(Segment, Segment)>) {
        let Some((first, end)) = gap.filter(|_| server::in_recovery()) else {
            self.fetching = None;
            return;
        };
        if let Some(fetching) = &mut self.fetching {
            let has_ended = fetching.process.has_ended();
            let order = shared().fetch.read(|fetch| fetch[0]);
            if order.bytes != fetching.order.bytes {
                (fetching.order, fetching.progressed) = (order, Instant::now());
            }
            let patience = STALL * (1 << (self.stalls / 2).min(MOST_DOUBLINGS));
            let is_stalled = fetching.progressed.elapsed() >= patience;
            if has_ended || is_stalled {
                self.fetching = None;
                self.stalls += u32::from(is_stalled);
                self.has_untried_source = is_stalled && self.stalls == 1;
                match order.problem.get() {
                    _ if is_stalled => self.fail(
                        end.start(),
                        Fault::new(format!("nothing has arrived for {} s", patience.as_secs())),
                    ),
                    Some(problem) => self.fail(end.start(), Fault::new(problem)),
                    None => self.failure = None,
                }
            }
            return;
        }
        if self.is_pausing(first.start()) {
            return;
        }
        if let Err(fault) = fetcher::check_sources() {
            return self.fail(end.start(), fault);
        }
        // The process clears the note when it has succeeded.
        let problem = crate::shared::Note::new("the backfill process ended early");
        // A restore may have a primary_conninfo that the server itself does not use.
        let archive_first = shared().replay.is_standby.load(Relaxed) != self.stalls.is_multiple_of(2);
        let order = Fetch { first, end, archive_first, timeline: wal::timeline(), bytes: 0, problem };
        shared().fetch.write(|fetch| fetch[0] = order);
        let Some(process) = Fetcher::start() else {
            return self
                .fail(end.start(), Fault::new("max_worker_processes has no room for the backfill process"));
        };
        if self.failure.is_none() {
            Message::new(format!("slotguard is fetching the WAL from {} to {}", first.start(), end.start()))
                .log();
        }
        self.fetching = Some(Fetching { process, order, progressed: Instant::now() });
    }

    fn is_pausing(&self, from: Lsn) -> bool {
        self.failure
            .as_ref()
            .is_some_and(|failure| from < failure.below && failure.at.elapsed() < failure.pause)
    }

    fn fail(&mut self, below: Lsn, fault: Fault) {
        report(&fault);
        let pause = self
            .failure
            .as_ref()
            .map_or(Duration::ZERO, |last| last.pause * 2)
            .clamp(FIRST_PAUSE, LONGEST_PAUSE);
        self.failure = Some(Failure { below, fault, at: Instant::now(), pause });
    }

    /// One scan serves every slot at or after its start. There is one for the oldest slot, and one
    /// for the newest, which would otherwise wait for it.
    fn plan_scans(&mut self, here: &[Lsn]) {
        self.scans.retain(|scan| scan.position >= scan.from && here.iter().any(|&from| from >= scan.from));
        let (Some(&oldest), Some(&newest)) = (here.iter().min(), here.iter().max()) else { return };
        let until = wal::replayed().unwrap_or_else(wal::end_of_records);
        for (from, may_share) in [(oldest, Lsn::NONE), (newest, newest)] {
            let is_served = self.scans.iter().any(|scan| scan.from <= from && scan.position >= may_share);
            if !is_served && self.scans.len() < 2 && !self.is_pausing(from) {
                self.scans.push(Scan { from, position: from, until });
            }
        }
    }

    fn on_stop(&mut self, scan: &Scan, stop: Stop, kept_from: Lsn) {
        self.present_from = None;
        let error = match stop {
            Stop::Writing(fault) => return self.fail(Lsn::MAX, fault),
            Stop::Reading(error) => error,
        };
        // The files of a damaged record go, so that the next try can fetch good ones. Those that replay,
        // a ready slot or the archiver may want stay.
        if let (ReadError::Invalid { segment: last, .. }, Ok(())) = (&error, fetcher::check_sources()) {
            let end = last.next().min(Segment::of(kept_from.min(wal::redo())));
            let files = super::wal_files();
            let paths =
                (Segment::of(scan.position).0..end.0).filter_map(|segment| files.path(Segment(segment)));
            for path in paths.filter(|path| !awaits_archiving(path)) {
                files::remove(&path).unwrap_or_else(|fault| report(&fault));
            }
        }
        let below = match error {
            ReadError::Invalid { segment, .. } | ReadError::Unreadable { segment, .. } => {
                segment.next().start()
            }
            ReadError::Incomplete => Lsn::MAX,
        };
        self.fail(below, Fault::new(error));
    }
}

fn awaits_archiving(segment: &Path) -> bool {
    segment
        .file_name()
        .is_some_and(|name| Path::new("pg_wal/archive_status").join(name).with_extension("ready").exists())
}

enum Stop {
    Reading(ReadError),
    Writing(Fault),
}

impl Scan {
    fn read_on(&mut self) -> Result<(), Stop> {
        let (began, from) = (Instant::now(), self.position);
        let mut reader = Reader::new(super::wal_files(), from, self.until);
        for count in 1u64.. {
            let Some(record) = reader.read().map_err(Stop::Reading)? else { break };
            let mapping = record.mapping().filter(|mapping| mapping.lsn >= self.from);
            mapping.as_ref().map(write_mapping).transpose().map_err(Stop::Writing)?;
            self.position = record.end;
            if (mapping.is_some() || count.is_multiple_of(256)) && began.elapsed() >= SLICE / 2 {
                break;
            }
        }
        shared().stats.bytes_scanned.fetch_add(self.position.since(from), Relaxed);
        Ok(())
    }
}

/// Writes what replay of the record wrote, but truncates nothing: later pieces may be there.
fn write_mapping(mapping: &Mapping<'_>) -> Result<(), Fault> {
    failpoint::pass("mapping_write")?;
    let path = Path::new("pg_logical/mappings").join(&mapping.file_name);
    let opened = OpenOptions::new().write(true).create(true).truncate(false).open(&path);
    let written = opened.and_then(|file| file.write_all_at(mapping.bytes, mapping.offset).map(|()| file));
    files::sync(&written.map_err(|error| Fault::file("write", &path, error))?, &path)?;
    files::sync_folder_of(&path)
}
