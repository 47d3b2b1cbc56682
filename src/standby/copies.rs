//! Makes this node's slots match the ledger.
//!
//! A copy is written only once its WAL, mapping files and snapshot are known to be here. So a valid
//! copy is always a state that the primary's slot once had, and one that this node can decode from.

use std::collections::BTreeMap;
use std::time::Instant;

use slotguard_model::board::Row;
use slotguard_model::copy::{self, Claim, Tagged};
use slotguard_model::ledger::{Known, Ledger};
use slotguard_model::reason::Reason;
use slotguard_model::record::Entry;
use slotguard_model::slot::{Custody, Invalidation, Mark, SlotState, Tag};
use slotguard_model::{Lsn, Name, Xid};

use super::anchor::{self, Anchor};
use super::backfill::Backfill;
use super::facts::{self, Facts};
use super::trail::Trail;
use crate::error::Fault;
use crate::pg::log::Message;
use crate::pg::server;
use crate::pg::slots::{self, Held, Slot};
use crate::pg::wal::{self, Segment};
use crate::shared::shared;
use crate::survey::Found;
use crate::worker::{SLICE, report};
use crate::{failpoint, tags};

/// Recovery is over, and this pass is the last word.
#[derive(Clone, Copy)]
pub struct Ending {
    /// Recovery ended in this run of the server. Otherwise a missing slot may have been dropped on purpose.
    pub just_now: bool,
}

/// One pass over the slots.
pub struct Pass<'a> {
    pub trail: &'a Trail,
    pub anchor: &'a mut Anchor,
    pub backfill: &'a Backfill,
    pub facts: &'a mut Facts,
    /// Copies that replay has invalidated, and how far the WAL had been read when that was noticed.
    pub conflicts: &'a mut BTreeMap<Name, Lsn>,
    pub ending: Option<Ending>,
    /// A copy that is ahead of the ledger and beyond this is from a timeline that replay has left.
    pub history_end: Lsn,
    pub began: Instant,
    /// The restart points whose WAL must be fetched or verified.
    pub wanted_wal: Vec<Lsn>,
    /// The copies that have been changed in place.
    pub updated: Vec<Slot>,
    pub has_changed: bool,
}

impl<'a> Pass<'a> {
    fn ledger(&self) -> &'a Ledger {
        &self.trail.ledger
    }

    fn not_yet(&self) -> Reason {
        Reason::CatchingUp { read: self.trail.position, replayed: self.trail.goal() }
    }

    pub fn run(&mut self, found: &[Found]) -> Vec<Row> {
        let ledger = self.ledger();
        let server_sync = self.ending.is_none() && server::syncs_slots();
        let mut by_name = BTreeMap::new();
        let mut rows = Vec::new();
        // Slots that are gone come first, and make room.
        for found in found.iter().filter(|found| !anchor::is_anchor(found.state())) {
            let claim = copy::claim(found.local(), ledger, server_sync);
            if ledger.get(&found.slot.name()).is_some() {
                by_name.insert(found.slot.name(), (found, claim));
            } else if found.state().is_logical() {
                rows.extend(self.unrecorded(found, claim));
            }
        }
        for known in ledger.slots() {
            let local = by_name.get(&known.entry.state.name).copied();
            let left_to_server =
                local.map_or(server_sync && known.entry.state.failover, |(_, claim)| claim == Claim::Server);
            let kept = self.keep(known, local, left_to_server);
            let shown = local.map_or(known.entry.state, |(found, _)| *found.state());
            let state = kept.as_ref().map_or(shown, |state| *state);
            let reason = ledger.doubt().or(kept.and_then(|_| self.facts.check_plugin(&known.entry)).err());
            rows.push(Row {
                state,
                guarded: true,
                reason,
                left_to_server,
                recorded: Some((known.lsn, known.at)),
            });
        }
        self.conflicts
            .retain(|name, _| by_name.get(name).is_some_and(|(found, _)| !found.state().is_valid()));
        if self.has_changed {
            slots::recompute();
        }
        rows
    }

    /// A local slot that the ledger does not name.
    fn unrecorded(&mut self, found: &Found, claim: Claim) -> Option<Row> {
        let (guarded, reason) = match claim {
            Claim::Ours if !self.ledger().is_complete() => {
                (true, self.ledger().doubt().unwrap_or(Reason::NoRecord))
            }
            Claim::Ours if self.began.elapsed() < SLICE && remove(&found.slot) => {
                if found.tagged == Tagged::Damaged {
                    Message::new(format!("slotguard has dropped replication slot \"{}\"", found.slot.name()))
                        .detail("Its tag could not be read, and the primary guards no slot of that name.")
                        .warning();
                }
                self.has_changed = true;
                return None;
            }
            Claim::Ours => (true, self.not_yet()),
            Claim::Own => (true, Reason::Unverified),
            Claim::Server | Claim::Foreign => (false, Reason::Local),
        };
        Some(Row::new(*found.state(), guarded, Some(reason)))
    }

    /// Returns the state that a promotion would go on from.
    fn keep(
        &mut self,
        known: &Known,
        local: Option<(&Found, Claim)>,
        left_to_server: bool,
    ) -> Result<SlotState, Reason> {
        let (entry, name) = (&known.entry, known.entry.state.name);
        let ours = match local {
            Some((Found { tagged: Tagged::Unreadable(problem), .. }, _)) => {
                return Err(Fault::new(problem).into());
            }
            Some((found, Claim::Ours)) => Some(found),
            Some((_, Claim::Own)) => return Err(Reason::Unverified),
            Some((_, Claim::Server)) if self.ending.is_none() => None,
            Some((_, Claim::Server | Claim::Foreign)) => return Err(Reason::NameClash { name }),
            None if facts::database_exists(entry.state.database) => None,
            None => return Err(Reason::DatabaseMissing { database: entry.state.database }),
        };
        let state = copy::wanted(entry, ours.map(Found::local), self.history_end);
        if state.is_valid() {
            self.check_files(entry, &state).inspect_err(|_| self.retire(entry, ours))?;
            self.check_catalog(known, &state, ours)?;
        }
        if !left_to_server {
            self.write(entry, state, ours)?;
        } else if local.is_none() && slots::free_places() == 0 {
            // If the server has made no copy by then, a promotion must.
            return Err(Reason::NoFreeSlot { limit: slots::limit() });
        }
        state.invalidated.map_or(Ok(state), |cause| Err(Reason::Invalidated { cause }))
    }

    fn has_wal(&mut self, from: Lsn) -> bool {
        let segment = Segment::of(from);
        self.facts.has_segment(segment) && !segment.was_removed()
    }

    fn check_files(&mut self, entry: &Entry, state: &SlotState) -> Result<(), Reason> {
        let from = state.restart;
        if state.is_creating() {
            return Err(Reason::Creating);
        }
        if from >= self.anchor.kept_from && !self.facts.has_segment(Segment::of(from)) {
            // Somebody has removed WAL that was held.
            self.anchor.kept_from = Lsn::MAX;
        }
        if from < self.anchor.kept_from {
            if from < anchor::oldest_holdable() {
                let limit = server::wal_keep_limit().unwrap_or_default();
                return Err(Reason::RetentionLimit { from, needed: wal::end().since(from), limit });
            }
            self.anchor.slot.as_ref().map_err(Reason::clone)?;
            self.wanted_wal.push(from);
            let is_reserved = self.anchor.reservation.covers(from);
            return Err(if is_reserved { self.backfill.reason(from) } else { Reason::Reserving { from } });
        }
        if !self.has_wal(from) {
            return Err(Reason::WalRecycled { from });
        }
        match entry.snapshot.filter(|_| from == entry.state.restart) {
            Some(lsn) => self.facts.provide_snapshot(lsn, self.ledger()),
            None => Ok(()),
        }
    }

    /// Invalidates a copy that cannot be brought up to date, if it is of an earlier slot of that name
    /// or has lost its own WAL. Any other stays as it is, and holds what it has.
    fn retire(&mut self, entry: &Entry, ours: Option<&Found>) {
        let Some((found, from)) = ours.and_then(|found| Some((found, found.state().needs_wal_from()?)))
        else {
            return;
        };
        if found.tagged.id().is_some_and(|id| id != entry.id) || !self.has_wal(from) {
            self.has_changed = true;
            invalidate(&found.slot);
        }
    }

    fn check_catalog(
        &mut self,
        known: &Known,
        state: &SlotState,
        ours: Option<&Found>,
    ) -> Result<(), Reason> {
        let (catalog_xmin, local) = (state.catalog_xmin, ours.map(|found| found.slot));
        let holds = |slot: &Slot| slot.effective_catalog_xmin.holds(catalog_xmin);
        // Replay has removed rows at the copy's horizon. If the record's is no newer, only a later
        // record can show that the primary still has what the slot needs.
        let conflicted = |slot: &Slot| {
            matches!(slot.state.invalidated, Some(Invalidation::RowsRemoved | Invalidation::WalLevel))
        };
        let in_conflict = local
            .is_some_and(|slot| conflicted(&slot) && !slot.effective_catalog_xmin.precedes(catalog_xmin))
            && known.lsn <= *self.conflicts.entry(state.name).or_insert(self.trail.goal().max(wal::end()));
        // Vacuum can run as soon as recovery is over, so something must have held the catalog since.
        let unheld = self.ending.is_some()
            && !self.anchor.holds(catalog_xmin)
            && !local.is_some_and(|slot| slot.state.is_valid() && holds(&slot));
        if in_conflict || unheld { Err(Reason::RowsRemoved { catalog_xmin }) } else { Ok(()) }
    }

    fn write(&mut self, entry: &Entry, state: SlotState, ours: Option<&Found>) -> Result<(), Reason> {
        let follows_replay = self.ending.is_none();
        let replay = &shared().replay;
        // Replay may have raised the horizon past this record's already.
        let place = move |slot: &mut Slot| {
            let floor = replay.horizon().filter(|_| follows_replay).unwrap_or(Xid::NONE);
            (slot.state, slot.synced) = (state, state.failover);
            slot.effective_catalog_xmin = state.catalog_xmin.raised_to(floor);
        };
        // Under the exclusive control lock: a horizon that `place` does not see, replay applies itself.
        let install = move |slot: &mut Slot| {
            place(slot);
            shared().seats[slot.index].set_copy(Some(&state));
        };
        let is_copy = |found: &Found| found.tag() == Some(&copy_tag(entry));
        let written = match ours {
            Some(found) => {
                let mut wanted = found.slot;
                place(&mut wanted);
                if wanted == found.slot && is_copy(found) {
                    return Ok(());
                }
                crate::error::catch(|| update(found, entry, is_copy(found), install))
                    .inspect(|new| self.updated.extend(new))
                    .map(|new| new.is_some())
            }
            None if self.ending.is_some_and(|ending| !ending.just_now) => return Err(Reason::NoRecord),
            None if slots::free_places() == 0 => return Err(Reason::NoFreeSlot { limit: slots::limit() }),
            None if self.began.elapsed() >= SLICE => return Err(self.not_yet()),
            None => create(entry, install),
        };
        self.has_changed |= written == Ok(true);
        written.inspect_err(report)?.then_some(()).ok_or_else(|| self.not_yet())
    }
}

/// The mark and the fork are in it already, in case a promotion cannot write it.
fn copy_tag(entry: &Entry) -> Tag {
    let mark = if entry.marked { Mark::Guarded } else { Mark::None };
    Tag {
        custody: Custody::Copy,
        inherited: true,
        mark,
        fork: entry.fork,
        ..Tag::new(entry.id, server::system_id())
    }
}

fn tag_as_copy(slot: &Slot, entry: &Entry) -> Result<(), Fault> {
    tags::update(slot, |tag| *tag = copy_tag(entry))
}

/// False if it cannot be done just now. A crash or an error on the way leaves no slot.
pub fn create(entry: &Entry, place: impl FnMut(&mut Slot)) -> Result<bool, Fault> {
    if !facts::database_exists(entry.state.database) {
        return Ok(false);
    }
    crate::error::catch(|| {
        failpoint::pass("copy_create")?;
        let held = Held::create(&entry.state.name, None);
        tag_as_copy(&held.slot(), entry)?;
        failpoint::pass("copy_persist")?;
        held.publish(place);
        Ok(true)
    })
}

/// None if the slot has changed since it was found: the server may have invalidated it.
fn update(
    found: &Found,
    entry: &Entry,
    is_copy: bool,
    mut place: impl FnMut(&mut Slot),
) -> Result<Option<Slot>, Fault> {
    failpoint::pass("copy_update")?;
    let (old, mut is_placed) = (found.slot, false);
    if !(old.state.is_valid() || slots::prepare_revival(&old)) {
        return Ok(None);
    }
    let new = slots::change(&old, |slot| {
        is_placed = slot.state == old.state;
        if is_placed {
            place(slot);
        }
    });
    let Some(new) = new.filter(|_| is_placed) else { return Ok(None) };
    // A move forward waits for the next restartpoint to be saved: until then the WAL has it.
    let SlotState { restart, confirmed, catalog_xmin, .. } = new.state;
    let moved_forward = new.state == SlotState { restart, confirmed, catalog_xmin, ..old.state }
        && new.state.covers(&old.state);
    if !(is_copy && (moved_forward || new.state == old.state)) {
        failpoint::pass("copy_save")?;
        slots::recompute();
        slots::save(&new);
    }
    // The tag comes last. Beside another slot's state, it would pass that off as a copy that is ahead.
    if !is_copy {
        tag_as_copy(&new, entry)?;
    }
    Ok(Some(new))
}

/// Leaves the slot in place, unusable and holding nothing.
pub fn invalidate(slot: &Slot) {
    slots::change(slot, |slot| {
        slot.state = slot.state.invalidated_by(slot.state.invalidated.unwrap_or(Invalidation::WalRemoved));
        slot.effective_catalog_xmin = Xid::NONE;
    });
    slots::recompute();
    save(slot);
}

/// A slot that cannot be saved now stays dirty, and the next checkpoint tries again.
pub fn save(slot: &Slot) {
    let saved = crate::error::catch(|| {
        slots::save(slot);
        Ok(())
    });
    saved.unwrap_or_else(|fault| report(&fault));
}

/// False if it cannot be done just now.
pub fn remove(slot: &Slot) -> bool {
    crate::error::catch(|| failpoint::pass("copy_drop").map(|()| slots::drop_if_free(slot)))
        .inspect_err(report)
        == Ok(true)
}

/// The catalog_xmin that hot standby feedback should carry: that of this node's own slots. The primary
/// holds the catalog for the copies anyway, and with no physical slot it would hold user tables back too.
pub fn catalog_xmin_for_feedback(of_all_slots: Xid) -> Xid {
    let is_users = |slot: &Slot| {
        slot.state.is_valid()
            && !anchor::is_anchor(&slot.state)
            && !shared().seats[slot.index].has_copy(&slot.state)
    };
    let of_users =
        || Xid::oldest(slots::all().into_iter().filter(is_users).map(|slot| slot.effective_catalog_xmin));
    of_all_slots.get().map_or(Xid::NONE, |_| of_users())
}
