//! The pin: a physical slot that holds the catalog at the oldest catalog_xmin of the newest records.
//!
//! A slot's own catalog_xmin moves on before the record that says so is written. Without the pin a
//! vacuum could come between the two, and a standby that stopped there would have a copy whose
//! catalog is gone. So the pin is lowered before a record is written, and raised after it is flushed.

use slotguard_model::slot::PIN;
use slotguard_model::{Lsn, Xid};

use crate::error::Fault;
use crate::failpoint;
use crate::pg::slots::{self, Held, Persistency, Slot};
use crate::survey::Found;

pub struct Pin(Slot);

/// A slot of that name which a user has made for something else is not the pin.
fn is_pin(slot: &Slot) -> bool {
    slot.name() == PIN
        && !slot.state.is_logical()
        && slot.state.restart == Lsn::NONE
        && slot.state.is_valid()
        && slot.persistency == Persistency::Persistent
}

impl Pin {
    pub fn find(found: &[Found]) -> Option<Pin> {
        found.iter().map(|found| found.slot).find(is_pin).map(Pin)
    }

    /// Crash recovery has replayed records from `first` on, and ends in a checkpoint. After another
    /// crash they would not be replayed again, so that checkpoint saves where they lie, in the pin's
    /// confirmed_flush, which a physical slot does not use. Neither allocates nor raises an error.
    pub fn note_unread(first: Lsn) {
        slots::change_each(|slot| {
            if is_pin(slot) && slot.state.confirmed == Lsn::NONE {
                slot.state.confirmed = first;
            }
        });
    }

    /// The start of the records that the slots may not have been brought up to.
    pub fn unread() -> Option<Lsn> {
        slots::find(&PIN).filter(is_pin)?.state.confirmed.get()
    }

    pub fn forget_unread() {
        slots::find(&PIN)
            .filter(is_pin)
            .and_then(|pin| slots::change(&pin, |slot| slot.state.confirmed = Lsn::NONE));
    }

    /// None if there is no room for it, or its name is taken.
    pub fn create() -> Result<Option<Pin>, Fault> {
        if slots::free_places() == 0 || slots::find(&PIN).is_some() {
            return Ok(None);
        }
        failpoint::pass("pin_create")?;
        let held = Held::create(&PIN, None);
        held.persist();
        Ok(Some(Pin(Slot { active_pid: None, ..held.slot() })))
    }

    pub fn slot(&self) -> &Slot {
        &self.0
    }

    /// Keeps tools that drop inactive slots away from it.
    pub fn occupy(&self) {
        if self.0.active_pid.is_none() {
            slots::occupy(&self.0);
        }
    }

    pub fn holds(&self, horizon: Xid) -> bool {
        self.0.effective_catalog_xmin.holds(horizon)
    }

    /// Makes the pin hold `horizon`, durably. False if the slot that had that horizon has moved on,
    /// and the rows may be gone.
    pub fn lower(&mut self, horizon: Xid, found: &[Found]) -> Result<bool, Fault> {
        if failpoint::skips("pin") {
            return Ok(true);
        }
        if !self.holds(horizon) {
            failpoint::pass("pin_lower")?;
            let mut sources =
                found.iter().filter(|found| found.state().is_logical() && found.state().horizon() == horizon);
            if !sources.any(|source| slots::lower_horizon(&self.0, horizon, &source.slot)) {
                return Ok(false);
            }
            let before = std::mem::replace(&mut self.0.effective_catalog_xmin, horizon);
            // If it is not on disk it is put back, so that the next pass does it all again.
            crate::error::catch(|| failpoint::pass("pin_save").map(|()| slots::save(&self.0)))
                .inspect_err(|_| self.set(before))?;
        }
        Ok(true)
    }

    /// Every record with an older horizon has been followed by a flushed one. The next checkpoint
    /// saves this: a pin that a crash puts back holds more, not less.
    pub fn raise(&self, horizon: Xid) -> Result<(), Fault> {
        if self.0.effective_catalog_xmin != horizon && self.holds(horizon) {
            failpoint::pass("pin_raise")?;
            self.set(horizon);
        }
        Ok(())
    }

    fn set(&self, horizon: Xid) {
        slots::change(&self.0, |slot| {
            (slot.state.catalog_xmin, slot.effective_catalog_xmin) = (horizon, horizon)
        });
        slots::recompute();
    }

    pub fn remove(self) {
        slots::let_go();
        Held::acquire(&PIN).discard();
    }
}
