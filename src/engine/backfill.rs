//! Backfill: gets the WAL from before a standby was built, or got slotguard, for a slot that needs it.
//!
//! Its part of the safety argument: the anchor's `kept_from` goes back to a position only when all the WAL and
//! all the mapping files from there are on this node, and have been safe from checkpoints since they were read.
//!
//! 1. The anchor reserves the WAL. A restartpoint under way may not have seen that, so it is waited out.
//! 2. Another process fetches the segments that are missing. Files that somebody puts into `pg_wal` do as well.
//! 3. The WAL is read from the restart point on. That checks every record, and writes the mapping
//!    files again, which a standby with no logical slot will have removed.
//!
//! None of this ends with recovery: after a promotion it goes on for the slots that are held.

use std::ops::ControlFlow;
use std::path::Path;
use std::time::Duration;

use slotguard_model::reason::Reason;
use slotguard_model::record::Record;
use slotguard_model::slot::HELD_PLUGIN;
use slotguard_model::wal::{CatalogEvent, Mapping, PrimaryEvent};
use slotguard_model::{Lsn, Moment};

use crate::anchor::Anchor;
use crate::records::read_for_a_slice;
use crate::world::{Fault, Fetch, Following, LogLine, ReadError};
use crate::{files, physical};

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
    /// Every segment from this position up to the last checkpoint is in `pg_wal`.
    present_from: Option<Lsn>,
    fetching: Option<Fetching>,
    scans: Vec<Scan>,
    failure: Option<Failure>,
    /// How many fetches have been ended for making no progress.
    stalls: u32,
}

struct Fetching {
    process: Box<dyn Fetch>,
    /// Where the segments that it is to fetch end.
    end: Lsn,
    bytes: u64,
    /// When `bytes` last grew.
    progressed: Moment,
}

/// A reading of the WAL from `from` to `until`, which has got to `position`.
struct Scan {
    from: Lsn,
    position: Lsn,
    until: Lsn,
}

struct Failure {
    /// Restart points before this are held up.
    below: Lsn,
    fault: Fault,
    at: Moment,
    /// How long after `at` the next attempt is made.
    pause: Duration,
}

/// Why a scan could not go on.
enum Stop {
    Reading(ReadError),
    Writing(Fault),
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
    pub fn reason(&self, world: &dyn Following, from: Lsn) -> Reason {
        let missing_up_to = self.present_from.filter(|&present| from < present);
        let fetching = self.fetching.as_ref().filter(|_| missing_up_to.is_some());
        let done = fetching.map_or(0, |fetching| fetching.bytes);
        match (self.failure.as_ref().filter(|failure| from < failure.below && done == 0), missing_up_to) {
            (Some(failure), _) => Reason::WalMissing { from, problem: failure.fault.to_string() },
            (None, Some(present)) => {
                let end = fetching.map_or(present, |fetching| fetching.end);
                Reason::Backfilling { from, done, total: end.since(world.segment_of(from)) }
            }
            (None, None) => {
                let read = self.scans.iter().filter(|scan| scan.from <= from).map(|scan| scan.position).max();
                Reason::Verifying { from, read: read.unwrap_or(from).max(from) }
            }
        }
    }

    /// A setting has changed, which may have been the cause of a failure.
    pub fn retry_now(&mut self) {
        self.failure.iter_mut().for_each(|failure| failure.pause = Duration::ZERO);
        self.fetching.take_if(|fetching| fetching.bytes == 0);
    }

    /// Recovery has ended. Its last step restores a segment once more, and the file is missing for a moment meanwhile.
    pub fn forget_failure(&mut self) {
        self.failure = None;
    }

    /// Takes the next step toward the restart points in `wanted`, and lowers the anchor's `kept_from` as each
    /// is verified.
    pub fn advance(&mut self, world: &dyn Following, wanted: &[Lsn], anchor: &mut Anchor) -> Activity {
        let held = anchor.slot.as_ref().map_or(Lsn::MAX, |slot| slot.state.restart);
        let is_wanted = wanted.iter().any(|&from| from >= held);
        let wanted: Vec<Lsn> =
            wanted.iter().copied().filter(|&from| anchor.reservation.covers(from)).collect();
        if wanted.is_empty() || self.generation != anchor.generation {
            *self = Backfill { generation: anchor.generation, ..Backfill::default() };
        }
        // What a scan has read or written before this point may have been removed since.
        let unbroken_from = anchor.reservation.take_unbroken();
        self.scans.iter_mut().for_each(|scan| scan.from = scan.from.max(unbroken_from));
        if is_wanted {
            // Another process can store a limit that it worked out before the anchor went back.
            world.recompute_horizons();
        }
        let Some(&oldest) = wanted.iter().min() else {
            return if is_wanted { Activity::Waiting } else { Activity::Idle };
        };
        let before = self.present_from;
        let present_from = self.look_for_segments(world, oldest);
        let (missing, here): (Vec<Lsn>, Vec<Lsn>) = wanted.iter().partition(|&&from| from < present_from);
        // The nearest slot comes first, so that it does not wait for one that lags further.
        match missing.iter().max() {
            Some(&from) => self.fetch(world, world.segment_of(from), present_from),
            None => self.fetching = None,
        }
        self.plan_scans(world, &here);
        let is_scanning = !self.scans.is_empty();
        for mut scan in std::mem::take(&mut self.scans) {
            match scan.read_on(world, &here) {
                Ok(()) if scan.position >= scan.until && !world.skips("scan_end") => {
                    anchor.kept_from = anchor.kept_from.min(scan.from)
                }
                Ok(()) => self.scans.push(scan),
                Err(stop) => self.on_stop(world, &scan, stop, anchor.kept_from),
            }
        }
        if is_scanning || before != self.present_from { Activity::Working } else { Activity::Waiting }
    }

    /// For slots that keep their own WAL and decode nothing, in place of [`Backfill::advance`]. Takes the next step toward
    /// the segments in `wanted`, and lowers `checked_from` as each is verified. It fetches only if `may_fetch`.
    pub fn advance_alone(
        &mut self,
        world: &dyn Following,
        wanted: &[Lsn],
        checked_from: &mut Lsn,
        may_fetch: bool,
    ) -> Activity {
        // The nearest slot comes first.
        let Some(from) = wanted.iter().copied().filter(|from| from < checked_from).max() else {
            *self = Backfill {
                present_from: self.present_from.filter(|_| !wanted.is_empty()),
                ..Backfill::default()
            };
            return Activity::Idle;
        };
        if let Some(end) = self.present_from.filter(|&present| from < present) {
            self.scans.clear();
            if may_fetch {
                self.fetch(world, from, end)
            } else {
                self.stop_fetching()
            }
            return Activity::Waiting;
        }
        self.stop_fetching();
        if self.is_pausing(world, from) {
            return Activity::Waiting;
        }
        let serves = |scan: &Scan| (scan.from..=scan.position).contains(&from) && scan.until == *checked_from;
        let mut scan =
            self.scans.pop().filter(serves).unwrap_or(Scan { from, position: from, until: *checked_from });
        match scan.check_on(world) {
            Ok(()) if scan.position >= scan.until => *checked_from = from,
            Ok(()) => self.scans.push(scan),
            Err(error) => self.on_stop(world, &scan, Stop::Reading(error), *checked_from),
        }
        Activity::Working
    }

    pub fn stop_fetching(&mut self) {
        self.fetching = None;
    }

    pub fn forget_files(&mut self) {
        self.present_from = None;
    }

    /// From where on, back to `oldest` at most, every segment is in `pg_wal`.
    pub fn look_for_segments(&mut self, world: &dyn Following, oldest: Lsn) -> Lsn {
        let oldest = world.segment_of(oldest);
        let mut present = self.present_from.unwrap_or(world.segment_of(world.redo())).max(oldest);
        while present > oldest && world.has_segment(Lsn(present.0 - 1)) {
            present.0 -= world.segment_size();
        }
        *self.present_from.insert(present)
    }

    /// Sees to it that the segments from `first` up to `end` are being fetched.
    fn fetch(&mut self, world: &dyn Following, first: Lsn, end: Lsn) {
        if let Some(fetching) = &mut self.fetching {
            let progress = fetching.process.progress();
            if progress.bytes != fetching.bytes {
                (fetching.bytes, fetching.progressed) = (progress.bytes, world.now());
            }
            let patience = STALL * (1 << (self.stalls / 2).min(MOST_DOUBLINGS));
            match progress.outcome {
                Some(Ok(())) => self.failure = None,
                Some(Err(fault)) => self.fail(world, end, fault),
                None if world.since(fetching.progressed) >= patience => {
                    self.stalls += 1;
                    self.fail(
                        world,
                        end,
                        Fault::new(format!("nothing has arrived for {} s", patience.as_secs())),
                    );
                }
                None => return,
            }
            self.fetching = None;
            return;
        }
        if self.is_pausing(world, first) {
            return;
        }
        // A restore may have a primary_conninfo that the server itself does not use, and after a promotion the
        // server that it names is most likely down.
        let streams = world.shared().node.start().has_standby_signal && world.in_recovery();
        let archive_first = streams != self.stalls.is_multiple_of(2);
        match world.check_sources().and_then(|()| world.start_fetch(first, end, archive_first)) {
            Ok(process) => {
                if self.failure.is_none() {
                    world.log(LogLine::info(format!("slotguard is fetching the WAL from {first} to {end}")));
                }
                self.fetching = Some(Fetching { process, end, bytes: 0, progressed: world.now() });
            }
            Err(fault) => self.fail(world, end, fault),
        }
    }

    fn is_pausing(&self, world: &dyn Following, from: Lsn) -> bool {
        self.failure
            .as_ref()
            .is_some_and(|failure| from < failure.below && world.since(failure.at) < failure.pause)
    }

    fn fail(&mut self, world: &dyn Following, below: Lsn, fault: Fault) {
        world.report(&fault);
        let doubled = self.failure.as_ref().map_or(Duration::ZERO, |last| last.pause * 2);
        self.failure =
            Some(Failure { below, fault, at: world.now(), pause: doubled.clamp(FIRST_PAUSE, LONGEST_PAUSE) });
    }

    /// One scan serves every slot at or after its start. There is one for the oldest slot, and one
    /// for the newest, which would otherwise wait for it.
    fn plan_scans(&mut self, world: &dyn Following, here: &[Lsn]) {
        self.scans.retain(|scan| scan.position >= scan.from && here.iter().any(|&from| from >= scan.from));
        let (Some(&oldest), Some(&newest)) = (here.iter().min(), here.iter().max()) else { return };
        for (from, may_share) in [(oldest, Lsn::NONE), (newest, newest)] {
            let is_served = self.scans.iter().any(|scan| scan.from <= from && scan.position >= may_share);
            if !is_served && self.scans.len() < 2 && !self.is_pausing(world, from) {
                self.scans.push(Scan { from, position: from, until: world.end_of_records() });
            }
        }
    }

    fn on_stop(&mut self, world: &dyn Following, scan: &Scan, stop: Stop, kept_from: Lsn) {
        self.present_from = None;
        let error = match stop {
            Stop::Writing(fault) => return self.fail(world, Lsn::MAX, fault),
            Stop::Reading(error) => error,
        };
        let below = match error {
            ReadError::Invalid { segment, .. } | ReadError::Unreadable { segment, .. } => {
                Lsn(segment.0 + world.segment_size())
            }
            ReadError::Incomplete => Lsn::MAX,
        };
        // The files of a damaged record go, so that the next try can fetch good ones. Those that replay or another
        // slot may want stay. A slot that may have got them from a fetch has no use for them either.
        if matches!(error, ReadError::Invalid { .. }) && world.check_sources().is_ok() {
            let others = world.slots().into_iter().filter(|slot| !physical::is_inherited(world, slot));
            let others = others.map(|slot| slot.state);
            let others = others.filter(|state| !state.is_anchor() && state.plugin != HELD_PLUGIN);
            let needed =
                others.filter_map(|state| state.needs_wal_from()).fold(kept_from.min(world.redo()), Lsn::min);
            let end = below.min(world.segment_of(needed));
            if scan.position < end {
                remove_segments_before(world, end, scan.position)
                    .unwrap_or_else(|fault| world.report(&fault));
            }
        }
        self.fail(world, below, Fault::new(error));
    }
}

/// Removes the segments from the one that holds `damaged` up to `end`. All older ones go first, so that no gap is
/// left in `pg_wal`. One that the archiver still wants ends this.
fn remove_segments_before(world: &dyn Following, end: Lsn, damaged: Lsn) -> Result<(), Fault> {
    let mut next = world.segment_of(damaged);
    while next > Lsn::NONE && world.has_segment(Lsn(next.0 - 1)) {
        next.0 -= world.segment_size();
    }
    while next < end && world.remove_segment(next)? {
        next.0 += world.segment_size();
    }
    Ok(())
}

impl Scan {
    /// Only reads, which checks each record. `from` and `until` are the starts of segments.
    fn check_on(&mut self, world: &dyn Following) -> Result<(), ReadError> {
        let end = world.end_of_records();
        if self.position == self.from {
            self.position = world.find_record(self.from, end).ok_or_else(|| ReadError::Invalid {
                segment: self.from,
                problem: format!("no record can be read in the segment at {}", self.from),
            })?;
        }
        read_for_a_slice(world, self.position, end, |item| {
            self.position = item.end;
            if item.end < self.until { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
    }

    fn read_on(&mut self, world: &dyn Following, wanted: &[Lsn]) -> Result<(), Stop> {
        let mut failed = None;
        let read = read_for_a_slice(world, self.position, self.until, |item| {
            let written = match (&item.catalog, item.primary) {
                (Some(CatalogEvent::Mapping(mapping)), _) if mapping.lsn >= self.from => {
                    write_mapping(world, mapping)
                }
                (_, Some(PrimaryEvent::Record(payload))) => write_snapshots(world, payload, wanted),
                _ => Ok(()),
            };
            if let Err(fault) = written {
                failed = Some(Stop::Writing(fault));
                return ControlFlow::Break(());
            }
            self.position = item.end;
            ControlFlow::Continue(())
        });
        failed.map_or(read.map_err(Stop::Reading), Err)
    }
}

/// Writes the snapshots that a record carries for the restart points in `wanted`. A node that has lost its WAL may have
/// lost them with it, and once it is the primary nobody will ship them again.
fn write_snapshots(world: &dyn Following, payload: &[u8], wanted: &[Lsn]) -> Result<(), Fault> {
    let carried = Record::decode(payload).map(|record| record.snapshots).unwrap_or_default();
    for snapshot in carried.iter().filter(|snapshot| wanted.contains(&snapshot.lsn)) {
        let path = files::snapshot_path(snapshot.lsn);
        match world.file_exists(&path) {
            Ok(true) => files::sync_folder_of(world, &path)?,
            _ => files::replace("snapshot", world, &path, &snapshot.bytes)?,
        }
    }
    Ok(())
}

/// Writes what replay of the record wrote, but truncates nothing: later pieces may be there.
fn write_mapping(world: &dyn Following, mapping: &Mapping<'_>) -> Result<(), Fault> {
    world.failpoint("mapping_write")?;
    let path = Path::new("pg_logical/mappings").join(&mapping.file_name);
    world
        .write_file(&path, mapping.offset, mapping.bytes)
        .map_err(|error| Fault::file("write", &path, error))?;
    files::sync_folder_of(world, &path)
}
