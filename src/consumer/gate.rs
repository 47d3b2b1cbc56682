//! Who may not start: a consumer of a copy during recovery, one that comes before the slots have been
//! taken over, and one that has read beyond the fork.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use slotguard_model::copy::Tagged;
use slotguard_model::slot::{ANCHOR, Custody};
use slotguard_model::{Lsn, fork};

use crate::error::{Error, Fault};
use crate::pg::log::Message;
use crate::pg::wait::{self, Awaited};
use crate::pg::{client, server, slots};
use crate::shared::shared;
use crate::survey::Found;
use crate::worker::TICK;
use crate::worker::ask::{self, Ticket};
use crate::{settings, tags};

/// How long after the first client has come the takeover is waited for, with a worker and without.
const PATIENCE: Duration = Duration::from_secs(30);
const PATIENCE_WITHOUT_WORKER: Duration = Duration::from_secs(3);

thread_local! {
    /// The slot function that was last prepared is pg_logical_slot_get_changes, or its binary form.
    static TAKES_CHANGES: Cell<bool> = const { Cell::new(false) };
}

/// One of the server's slot functions is about to run.
pub fn before_slot_function(takes_changes: bool) {
    TAKES_CHANGES.set(takes_changes);
    await_takeover();
}

fn is_taking_over() -> bool {
    !shared().taken_over.load(SeqCst) && settings::enabled() && !server::in_recovery()
}

/// Holds back a command that is about to look for a slot, so that it finds the slot as it will stay.
pub fn await_takeover() {
    if !is_taking_over() {
        return;
    }
    let shared = shared();
    shared.first_waited.set_if_none(server::now());
    Ticket::draw();
    let waited = || shared.first_waited.get().map_or(Duration::ZERO, |first| server::now().since(first));
    while is_taking_over() && waited() < if ask::is_running() { PATIENCE } else { PATIENCE_WITHOUT_WORKER } {
        wait::pause(&shared.progress, Awaited::Worker, false, TICK, || !is_taking_over());
    }
}

/// `found` is the slot that this process holds.
pub fn check_slot(found: &Found) -> Result<(), Error> {
    let name = found.slot.name();
    let is_recorded = match &found.tagged {
        Tagged::Yes(tag) => tag.custody != Custody::Unrecorded,
        Tagged::Damaged => true,
        // With no tag to go by, neither the gate nor the barrier could do its work.
        Tagged::Unreadable(problem) if settings::enabled() => return Err(Fault::new(problem).into()),
        Tagged::Unreadable(_) => false,
        Tagged::No => false,
    };
    if name == ANCHOR && !found.state().is_creating() {
        Err(Error::OwnSlot(name))
    } else if !is_recorded || !settings::enabled() || found.state().is_creating() {
        Ok(())
    } else if server::in_recovery() {
        // The server has refused a synced slot to everybody but its own sync.
        if found.slot.synced { Ok(()) } else { Err(Error::CopyInRecovery(name)) }
    } else if is_taking_over() {
        Err(Error::NotTakenOver(name))
    } else {
        Ok(())
    }
}

/// START_REPLICATION names no timeline. A position that was read on the old timeline beyond the fork
/// means something else on this one, and the server would silently skip up to it.
pub fn check_start(found: &Found) -> Result<(), Error> {
    let (Some(fork), true) = (found.open_fork(), !server::in_recovery()) else {
        return Ok(());
    };
    let (slot, start) = (found.slot, fork::requested_start(&client::command()).unwrap_or(Lsn::NONE));
    if settings::enabled() && fork.is_passed(start) {
        let error = Error::Diverged { slot: slot.name(), start, fork, confirmed: slot.state.confirmed };
        if settings::refuses_divergence() {
            undo_two_phase(&slot, start);
            return Err(error);
        }
        error.message().warning();
    }
    forget_fork(&slot);
    Ok(())
}

/// A consumer through SQL starts at the slot's own position. Only one that takes the changes shows
/// that it is the slot's consumer: anybody may peek, and a diverged client may advance the slot to
/// its own bad position before it starts there.
pub fn note_sql_start(found: &Found) {
    if TAKES_CHANGES.get() && !server::in_recovery() && found.open_fork().is_some() {
        forget_fork(&found.slot);
    }
}

/// From here on the consumer's positions are this timeline's. The standbys hear of that before it gets
/// any, or a second failover would take it for one that had diverged.
fn forget_fork(slot: &slots::Slot) {
    let forgotten = tags::update(slot, |tag| {
        if tag.custody != Custody::Unrecorded {
            tags::take_into_custody(tag, slot);
        }
        tag.fork = None;
    });
    if let Err(fault) = forgotten {
        Message::new(format!("slotguard: {fault}")).warning();
    }
}

/// The refused command may have switched two_phase on, at its own bad position.
fn undo_two_phase(slot: &slots::Slot, start: Lsn) {
    if slot.state.two_phase && slot.state.two_phase_at == start {
        slots::change(slot, |slot| (slot.state.two_phase, slot.state.two_phase_at) = (false, Lsn::NONE));
        slots::save(slot);
    }
}
