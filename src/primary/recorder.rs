//! The recorder: looks at the slots in shared memory, and logs a record for each change.
//!
//! At every point of the WAL, the newest record of a slot names a state that the slot once had, whose
//! catalog the pin still holds and whose snapshot has been shipped. So every prefix of the WAL is a
//! usable failover point.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use slotguard_model::board::{Board, Row};
use slotguard_model::copy::Tagged;
use slotguard_model::journal::{Journal, Plan, Put, Scope, Sighting};
use slotguard_model::pace::Pace;
use slotguard_model::reason::Reason;
use slotguard_model::record::{Entry, Record, Stance};
use slotguard_model::slot::{Custody, Floor, Mark, SlotId, Tablesync, Tag};
use slotguard_model::{Lsn, Name, Xid};

use super::pin::Pin;
use super::snapshots::{Cargo, Shipped};
use crate::consumer::barrier::Recovery;
use crate::error::Fault;
use crate::pg::slots::{self, Persistency};
use crate::pg::{process, server, wal};
use crate::shared::shared;
use crate::survey::{self, Found, Survey};
use crate::worker::{TICK, report};
use crate::{failpoint, plugins, settings, tags};

/// While a record is put off, the worker looks at the pace this often.
const RETRY: Duration = Duration::from_millis(4);
/// A pass starts over when a slot moves under it, but not for ever.
const ATTEMPTS: usize = 8;

#[derive(Default)]
pub struct Recorder {
    survey: Survey,
    journal: Journal,
    pace: Pace,
    /// The checkpoint that the last whole set answered, and what that set said.
    whole: Option<(Lsn, Stance)>,
    /// Slots that could not be recorded as they are.
    faults: BTreeMap<Name, Fault>,
    tablesync: BTreeSet<Name>,
    barrier: Recovery,
    last: Outcome,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outcome {
    Done,
    /// Only positions have changed, and the pace allows no record yet.
    PutOff,
    /// A slot moved under the pass, or it failed.
    #[default]
    Unfinished,
}

impl Recorder {
    /// Returns how long the worker may sleep. `asked`: somebody waits, so nothing is put off.
    pub fn pass(&mut self, scope: Scope, asked: bool) -> Result<Duration, Fault> {
        let worker = &shared().worker;
        self.barrier.watch();
        if scope == Scope::Whole {
            self.whole = None;
        }
        let is_routine = !worker.hurried.swap(false, SeqCst) && !asked && self.has_answered(wal::redo());
        if is_routine && self.last == Outcome::PutOff && !self.pace.allows(server::now(), wal::end()) {
            return Ok(RETRY);
        }
        worker.nudged.store(false, SeqCst);
        let is_settled = self.last == Outcome::Done && self.faults.is_empty() && !self.is_unpinned();
        if is_routine && is_settled && self.survey.is_current() {
            return Ok(TICK);
        }
        self.last = Outcome::Unfinished;
        for _ in 0..ATTEMPTS {
            self.last = self.record(scope, asked)?;
            if self.last != Outcome::Unfinished {
                break;
            }
        }
        if self.last == Outcome::Done {
            return Ok(TICK);
        }
        // Until the next look, confirmations need not wake the worker.
        worker.nudged.store(true, SeqCst);
        Ok(RETRY)
    }

    fn has_answered(&self, redo: Lsn) -> bool {
        self.whole.is_some_and(|(answered, _)| answered == redo)
    }

    fn is_unpinned(&self) -> bool {
        self.whole.is_some_and(|(_, stance)| stance == Stance::Unpinned)
    }

    fn record(&mut self, mut scope: Scope, asked: bool) -> Result<Outcome, Fault> {
        let redo = wal::redo();
        if !self.has_answered(redo) {
            scope = Scope::Whole;
            self.survey.forget();
        }
        self.faults.clear();
        self.survey.refresh();
        self.note_tablesync_use();
        if self.update_tags() {
            self.survey.refresh();
        }
        failpoint::pass("recorder_scanned")?;
        let seen = self.sightings();

        let needs_pin = seen.iter().any(|sighting| sighting.entry.state.is_valid());
        let mut pin = Pin::find(self.survey.found());
        if needs_pin && pin.is_none() {
            pin = crate::error::catch(Pin::create).inspect_err(report).unwrap_or(None);
            // Nothing has held the catalog for the earlier records.
            scope = if pin.is_some() { Scope::Whole } else { scope };
        }
        pin.iter().for_each(Pin::occupy);
        let stance = match pin {
            _ if !settings::enabled() => Stance::Off,
            None if needs_pin => Stance::Unpinned,
            _ => Stance::Guarding,
        };
        if self.whole.is_none_or(|(_, said)| said != stance) {
            scope = Scope::Whole;
        }

        let plan = self.journal.plan(&seen, scope);
        if !plan.is_empty() || scope == Scope::Whole {
            if scope == Scope::Changes
                && !plan.urgent
                && !asked
                && !self.pace.allows(server::now(), wal::end())
            {
                return Ok(Outcome::PutOff);
            }
            if scope == Scope::Whole {
                self.whole = None;
            }
            let Some(record) = self.compose(plan, stance, scope == Scope::Whole, pin.as_ref()) else {
                return Ok(Outcome::Unfinished);
            };
            if let Some(pin) = &mut pin
                && !pin.lower(record.horizon, self.survey.found())?
            {
                return Ok(Outcome::Unfinished);
            }
            if record.whole || !record.slots.is_empty() || !record.dropped.is_empty() {
                self.write(&record)?;
            }
            if record.whole {
                self.whole = Some((redo, stance));
            }
        }
        match pin {
            Some(pin) if needs_pin => pin.raise(self.journal.horizon())?,
            Some(pin) => pin.remove(),
            None => {}
        }
        Ok(Outcome::Done)
    }

    /// Gives each guarded slot an identity, and keeps its tag true. Returns whether any was written.
    fn update_tags(&mut self) -> bool {
        let (found, timeline) = (self.survey.found(), wal::timeline());
        let mut written = false;
        for (found, guarded) in found.iter().zip(survey::guarded(found)) {
            let is_recorded =
                |tag: &Tag| matches!(tag.custody, Custody::Recorded { timeline: t, .. } if t == timeline);
            // Where the server has let the position move back, a checkpoint will save the lower one.
            let highest = self.journal.highest(&entry(found, false));
            let floor = (highest != *found.state()).then(|| Floor::of(&highest));
            let is_true = match found.tag() {
                Some(tag) if guarded => is_recorded(tag) && (floor.is_none() || floor == tag.floor),
                Some(tag) => tag.custody == Custody::Unrecorded,
                None => !guarded && !found.tagged.is_doubtful(),
            };

            if is_true || (written && process::shutdown_requested()) {
                continue;
            }
            let outcome = tags::update(&found.slot, |tag| {
                tags::take_into_custody(tag, &found.slot);
                if !guarded {
                    tag.custody = Custody::Unrecorded;
                }
                if floor.is_some() && found.tagged.id() == Some(tag.id) {
                    tag.floor = floor;
                }
            });
            written = true;
            self.faults.extend(outcome.inspect_err(report).err().map(|fault| (found.slot.name(), fault)));
        }
        written
    }

    fn sightings(&self) -> Vec<Sighting> {
        let found = self.survey.found();
        let mut allowed = BTreeMap::new();
        let sight = |(found, guarded): (&Found, bool)| {
            let active = found.slot.active_pid.is_some();
            // Nothing can be said of the slot just now, and its last record still holds.
            if let (Tagged::Unreadable(_), Some(last)) = (&found.tagged, self.journal.get(&found.slot.name()))
            {
                return Some(Sighting { entry: last.entry, active });
            }
            let plugin = guarded.then_some(found.state().plugin)?;
            let mut entry =
                entry(found, !*allowed.entry(plugin).or_insert_with(|| plugins::is_allowed(&plugin)));
            if found.tag().is_none() {
                // With no identity it can be announced, but not vouched for.
                entry.state.confirmed = Lsn::NONE;
            }
            Some(Sighting { entry, active })
        };
        found.iter().zip(survey::guarded(found)).filter_map(sight).collect()
    }

    fn by_name(&self) -> BTreeMap<Name, &Found> {
        self.survey.found().iter().map(|found| (found.slot.name(), found)).collect()
    }

    /// None if a slot moved while its snapshot was being read.
    fn compose(&mut self, plan: Plan, stance: Stance, whole: bool, pin: Option<&Pin>) -> Option<Record> {
        let (by_name, mut cargo, mut slots, mut faults) =
            (self.by_name(), Cargo::default(), Vec::new(), Vec::new());
        for Put { mut entry, needs_snapshot } in plan.puts {
            let name = entry.state.name;
            match needs_snapshot.then(|| cargo.add(&entry.state, &by_name[&name].slot)) {
                None => {}
                Some(Ok(Shipped::Yes(snapshot))) => entry.snapshot = snapshot,
                Some(Ok(Shipped::Overtaken)) => return None,
                Some(Err(fault)) => {
                    report(&fault);
                    faults.push((name, fault));
                    entry = self.journal.fallback(entry, |horizon| pin.is_none_or(|pin| pin.holds(horizon)));
                    if !whole && self.journal.get(&name).is_some_and(|last| last.entry == entry) {
                        continue;
                    }
                }
            }
            slots.push(entry);
        }
        self.faults.extend(faults);
        let (timeline, at, dropped, snapshots) =
            (wal::timeline(), server::now(), plan.dropped, cargo.into_snapshots());
        let record = Record { horizon: Xid::NONE, timeline, at, stance, whole, slots, dropped, snapshots };
        Some(Record { horizon: self.journal.horizon_after(&record), ..record })
    }

    fn write(&mut self, record: &Record) -> Result<(), Fault> {
        let mut payload =
            record.encode().map_err(|why| Fault::new(format!("could not write a record: {why}")))?;
        if failpoint::skips("record_version") {
            payload[0] = u8::MAX;
        }
        let (shared, by_name) = (shared(), self.by_name());
        let slots: Vec<_> = record.slots.iter().map(|entry| by_name[&entry.state.name].slot).collect();
        // A record before a checkpoint is not replayed after a crash, so the checkpoint must save the slot.
        slots.iter().for_each(slots::mark_dirty);
        failpoint::pass("record_write")?;
        let (start, end) = wal::log(&payload);
        self.journal.commit(record, start, end);
        self.pace.spend(record.at, start, end);

        // A slot that the standbys have been told to forget must wait for its next record.
        for found in self.survey.found().iter().filter(|_| record.whole || !record.dropped.is_empty()) {
            if self.journal.get(&found.slot.name()).is_none() {
                shared.seats[found.slot.index].terms.store(0, SeqCst);
            }
        }
        for (entry, slot) in record.slots.iter().zip(slots) {
            let (seat, terms) = (&shared.seats[slot.index], Entry::terms(entry.id, &entry.state, entry.fork));
            if seat.terms.load(SeqCst) != terms {
                seat.terms_lsn.set(end);
                seat.terms_at.set(record.at);
                seat.terms.store(terms, SeqCst);
            }
        }
        shared.stats.records_written.fetch_add(1, Relaxed);
        shared.stats.bytes_written.fetch_add(end.since(start), Relaxed);
        shared.stats.last_record_at.set(record.at);
        failpoint::pass("record_flushed")
    }

    /// The server keeps no such time on 15 and 16, and its own ignores a COPY, which leaves the slot inactive.
    fn note_tablesync_use(&mut self) {
        let known = std::mem::take(&mut self.tablesync);
        for found in self.survey.found().iter().filter(|found| Tablesync::of(found.state()).is_some()) {
            if found.slot.active_pid.is_some() || !known.contains(&found.slot.name()) {
                shared().seats[found.slot.index].last_used.set(server::now());
            }
            self.tablesync.insert(found.slot.name());
        }
    }

    pub fn board(&self) -> Board {
        let found = self.survey.found();
        let logical =
            found.iter().zip(survey::guarded(found)).filter(|(found, _)| found.state().is_logical());
        let rows = logical.map(|(found, guarded)| {
            let logged = self.journal.get(&found.slot.name());
            let recorded = logged.map(|logged| (logged.lsn, logged.at));
            Row { recorded, ..Row::new(*found.state(), guarded, self.reason(found, guarded)) }
        });
        Board { rows: rows.collect(), ..Board::default() }
    }

    fn reason(&self, found: &Found, guarded: bool) -> Option<Reason> {
        let state = found.state();
        if let Some(cause) = state.invalidated {
            let lost = found.tag().and_then(|tag| tag.lost.clone());
            return Some(lost.map_or(Reason::Invalidated { cause }, |why| Reason::LostAtPromotion { why }));
        }
        match self.journal.get(&state.name) {
            _ if found.slot.persistency == Persistency::Temporary => Some(Reason::Temporary),
            _ if !settings::enabled() => Some(Reason::Disabled),
            _ if !guarded => Some(Reason::NotGuarded),
            _ if self.faults.contains_key(&state.name) => Some(self.faults[&state.name].clone().into()),
            _ if state.is_creating() => Some(Reason::Creating),
            _ if self.is_unpinned() => Some(Reason::NoPin),
            Some(logged) if logged.entry.state.is_usable() && Some(logged.entry.id) == found.tagged.id() => {
                None
            }
            _ => Some(Reason::NoRecord),
        }
    }
}

fn entry(found: &Found, plugin_by_role: bool) -> Entry {
    let (tag, state) = (found.tag(), *found.state());
    Entry {
        id: found.tagged.id().unwrap_or(SlotId(0)),
        state: tag.and_then(|tag| tag.floor).map_or(state, |floor| floor.lift(state)),
        marked: tag.is_some_and(|tag| tag.mark == Mark::Guarded),
        fork: found.open_fork(),
        snapshot: None,
        plugin_by_role,
    }
}
