//! The anchor: a logical slot that holds WAL, files and the catalog on the follower's behalf.
//!
//! A standby with no logical slot removes every mapping and snapshot file at each restartpoint, so
//! only a logical slot will do. The anchor holds all that the saved state and the current ledger
//! need, be there a copy or not. The state file lies in its folder, and so goes with it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use slotguard_model::ledger::Ledger;
use slotguard_model::reason::Reason;
use slotguard_model::reservation::Reservation;
use slotguard_model::slot::{ANCHOR, SlotState};
use slotguard_model::stored::{FILE_LIMIT, FollowerState, Stored};
use slotguard_model::{Lsn, Name, Xid};

use super::trail::Trail;
use crate::error::Fault;
use crate::pg::log::Message;
use crate::pg::server;
use crate::pg::slots::{self, Held, Slot};
use crate::pg::wal::{self, Segment};
use crate::shared::shared;
use crate::survey::Found;
use crate::worker::report;
use crate::{failpoint, files, tags};

const PLUGIN: Name = Name::truncated(b"slotguard");
/// template1. A logical slot needs some database, and this one is rarely dropped.
const DATABASE: u32 = 1;
/// The state is saved this soon when that lets WAL go, and otherwise this often.
const SAVE_SOON: Duration = Duration::from_secs(1);
const SAVE_EVERY: Duration = Duration::from_secs(30);

pub fn is_anchor(state: &SlotState) -> bool {
    state.name == ANCHOR && state.plugin == PLUGIN
}

fn state_path() -> PathBuf {
    tags::folder(&ANCHOR).join("slotguard.state")
}

/// The oldest WAL that `max_slot_wal_keep_size` lets a slot of this node hold.
pub fn oldest_holdable() -> Lsn {
    let Some(limit) = server::wal_keep_limit() else { return Lsn::NONE };
    let by_limit = Segment(Segment::of(wal::end()).0.saturating_sub(limit / Segment::size()));
    by_limit.min(Segment::of(wal::redo())).start()
}

#[derive(Clone, Copy)]
struct Saved {
    /// The saved state needs the WAL from here.
    floor: Lsn,
    position: Lsn,
    kept_from: Lsn,
    at: Instant,
}

pub struct Anchor {
    /// The anchor if it is there and valid, and otherwise why not.
    pub slot: Result<Slot, Reason>,
    /// The WAL and the mapping files from here on are known to be on this node, and held.
    pub kept_from: Lsn,
    pub reservation: Reservation,
    /// Grows whenever the anchor has been lost, and with it whatever it held.
    pub generation: u64,
    saved: Option<Saved>,
}

impl Anchor {
    /// Also returns the saved ledger if there is one, and where to read on from, if that is known.
    pub fn load() -> (Anchor, Option<Ledger>, Option<Lsn>) {
        let mut anchor = Anchor {
            slot: Err(Reason::NoRecord),
            kept_from: Lsn::MAX,
            reservation: Reservation::unknown(wal::redo()),
            generation: 0,
            saved: None,
        };
        let Some(slot) = slots::find(&ANCHOR).filter(|slot| is_anchor(&slot.state)) else {
            return (anchor, None, None);
        };
        let path = state_path();
        let decode =
            |bytes: Vec<u8>| FollowerState::from_file(&bytes).map_err(|why| Fault::file("use", &path, why));
        match files::read(&path, FILE_LIMIT).and_then(|bytes| bytes.map(decode).transpose()) {
            Ok(Some(FollowerState { position, kept_from, ledger })) => {
                if let Some(floor) = slot.state.needs_wal_from() {
                    anchor.kept_from = kept_from;
                    anchor.saved = Some(Saved { floor, position, kept_from, at: Instant::now() });
                }
                return (anchor, Some(ledger), Some(position));
            }
            Ok(None) => {}
            Err(fault) => {
                Message::new("slotguard's state file is unusable, and will be rebuilt from the WAL")
                    .detail(format!("slotguard {fault}."))
                    .warning()
            }
        }
        (anchor, None, slot.state.needs_wal_from().and(slot.state.confirmed.get()))
    }

    /// Whether the catalog has been held at `horizon` ever since replay ended.
    pub fn holds(&self, horizon: Xid) -> bool {
        self.slot.as_ref().is_ok_and(|slot| slot.effective_catalog_xmin.holds(horizon))
    }

    /// Makes the anchor hold what `trail` needs, and saves the state when that is due. Once recovery
    /// is over the anchor is only looked at: one made then could vouch for nothing.
    pub fn keep(&mut self, found: &[Found], trail: &Trail) {
        let existing = found.iter().map(|found| found.slot).find(|slot| slot.name() == ANCHOR);
        let valid = existing.filter(|slot| is_anchor(&slot.state) && slot.state.is_valid());
        if valid.is_none() {
            (self.kept_from, self.saved, self.generation) = (Lsn::MAX, None, self.generation + 1);
            self.reservation = Reservation::unknown(wal::redo());
        }
        self.slot = match (valid, existing) {
            (_, Some(slot)) if !is_anchor(&slot.state) => Err(Reason::NameClash { name: ANCHOR }),
            (valid, _) if !server::in_recovery() => valid.ok_or(Reason::NoRecord),
            (_, None) if slots::free_places() == 0 => Err(Reason::NoFreeSlot { limit: slots::limit() }),
            _ => match crate::error::catch(|| self.hold(existing, trail)).inspect_err(report) {
                Ok(Some(slot)) => Ok(slot),
                Ok(None) => Err(Reason::CatchingUp { read: trail.position, replayed: trail.goal() }),
                Err(fault) => Err(fault.into()),
            },
        };
        // A valid copy was verified when it was written, and has held its files ever since. So has a
        // slot that this node had as a primary.
        let proofs = found.iter().filter(|found| found.is_recorded());
        let proven = proofs.filter_map(|found| found.state().needs_wal_from()).min();
        let held = self.slot.as_ref().map_or(Lsn::MAX, |slot| slot.state.restart);
        self.reservation.update(held, wal::redo(), server::checkpointer);
        self.kept_from = self.kept_from.max(held).min(proven.unwrap_or(Lsn::MAX));
        if self.slot.is_ok() && server::in_recovery() && self.is_due(trail) {
            self.save(trail);
        }
    }

    /// The WAL that `trail` needs: its own position, the last whole set, each slot's restart point,
    /// and, for a slot that is about to be announced, the last restartpoint.
    fn floor(trail: &Trail) -> Lsn {
        let slots = trail.ledger.slots().filter_map(|known| known.entry.state.needs_wal_from());
        let oldest = oldest_holdable();
        let needs = slots.chain(trail.ledger.rebuild_from()).chain([trail.position]);
        needs.filter(|&lsn| lsn >= oldest).fold(wal::redo(), Lsn::min)
    }

    /// None if it cannot be done just now.
    fn hold(&mut self, existing: Option<Slot>, trail: &Trail) -> Result<Option<Slot>, Fault> {
        let saved = self.saved.map(|saved| saved.floor).filter(|&floor| floor >= oldest_holdable());
        let restart = Anchor::floor(trail).min(saved.unwrap_or(Lsn::MAX));
        // Where to read from if the state file is lost.
        let confirmed = trail.ledger.rebuild_from().unwrap_or(trail.position.min(wal::redo())).max(restart);
        let by_ledger = trail.ledger.newest().map(|newest| newest.horizon);
        let replay = &shared().replay;
        let place = |slot: &mut Slot| {
            let catalog_xmin = replay.horizon().or(by_ledger).unwrap_or(slot.state.catalog_xmin);
            let blank =
                SlotState { name: ANCHOR, database: DATABASE, plugin: PLUGIN, ..SlotState::default() };
            slot.state = SlotState { restart, confirmed, catalog_xmin, ..blank };
            slot.effective_catalog_xmin = catalog_xmin;
        };
        let Some(old) = existing else {
            failpoint::pass("anchor_create")?;
            let slot = Held::create(&ANCHOR, None).publish(place);
            slots::recompute();
            self.reservation.extend(wal::redo());
            return Ok(Some(slot));
        };
        if !old.state.is_valid() {
            if !slots::prepare_revival(&old) {
                return Ok(None);
            }
            // What it says of the files that are kept is no longer true.
            files::remove(&state_path())?;
        }
        // An invalidation that has come since the survey must be seen by the next pass.
        let new = slots::change(&old, |slot| {
            if slot.state.invalidated == old.state.invalidated {
                place(slot);
            }
        });
        let Some(new) = new.filter(|slot| slot.state.is_valid()) else { return Ok(None) };
        if (new.state, new.effective_catalog_xmin) != (old.state, old.effective_catalog_xmin) {
            slots::recompute();
        }
        if !old.state.is_valid() || restart < old.state.restart {
            self.reservation.extend(wal::redo());
            failpoint::pass("anchor_save")?;
            slots::save(&new);
        }
        Ok(Some(new))
    }

    fn is_due(&self, trail: &Trail) -> bool {
        let Some(saved) = self.saved else { return true };
        let lets_wal_go = || Segment::of(Anchor::floor(trail)) > Segment::of(saved.floor);
        (saved.at.elapsed() >= SAVE_SOON && (self.kept_from < saved.kept_from || lets_wal_go()))
            || (saved.at.elapsed() >= SAVE_EVERY && trail.position != saved.position)
    }

    /// The WAL is the durable copy of the ledger, so this only bounds how much of it must be kept, and
    /// read again after a restart.
    pub fn save(&mut self, trail: &Trail) {
        if !trail.is_replayed() {
            return;
        }
        let (floor, position, path) = (Anchor::floor(trail), trail.position, state_path());
        // The anchor may rise to the floor without another save.
        let kept_from = self.kept_from.max(floor);
        let outcome = crate::error::catch(|| {
            // Recovery must not be able to end before the point that the file describes.
            wal::flush(position);
            let state = FollowerState { position, kept_from, ledger: trail.ledger.clone() };
            files::replace("state", &path, &state.to_file().map_err(|why| Fault::file("write", &path, why))?)
        });
        // An old file would pin the WAL, and so keep a full disk full.
        let is_current = outcome.inspect_err(report).or_else(|_| files::remove(&path)).is_ok();
        let floor = if is_current { floor } else { self.saved.map_or(floor, |saved| saved.floor) };
        self.saved = Some(Saved { floor, position, kept_from: self.kept_from, at: Instant::now() });
    }

    pub fn remove(&mut self) {
        (self.slot, self.kept_from, self.saved) = (Err(Reason::NoRecord), Lsn::MAX, None);
        if let Some(slot) = slots::find(&ANCHOR).filter(|slot| is_anchor(&slot.state)) {
            super::copies::remove(&slot);
        }
    }
}
