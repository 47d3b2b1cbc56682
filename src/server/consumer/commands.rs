//! What happens around the server's own commands and functions on slots.

use std::cell::Cell;

use slotguard_engine::ask::Ticket;
use slotguard_engine::gate;
use slotguard_model::slot::Slot;
use slotguard_pg::hooks::sql::SlotFunction;
use slotguard_pg::log::Message;

use crate::server::error::Error;
use crate::server::node::NODE;

thread_local! {
    static LAST_FUNCTION: Cell<SlotFunction> = const { Cell::new(SlotFunction::Other) };
}

/// One of the server's slot functions is about to run.
pub fn before_slot_function(function: SlotFunction) {
    LAST_FUNCTION.set(function);
    gate::await_takeover(NODE);
    if function == SlotFunction::Create {
        gate::await_drops(NODE);
    }
}

/// Whether this session decodes through pg_logical_slot_get_changes. Only that shows that it is the slot's
/// consumer: anybody may peek, and a diverged client may advance the slot to its own bad position.
pub fn takes_changes() -> bool {
    LAST_FUNCTION.get() == SlotFunction::GetChanges
}

/// The server loads a slot's plugin before any hook of slotguard's runs. For a held slot that fails, and the consumer
/// is to hear why the slot is held, and not that some library is missing.
pub fn explain_plugin_error(slot: &Slot) -> Option<Message> {
    gate::check_taken_over(NODE, slot.name(), true).err().map(|refusal| Error::Refused(refusal).message())
}

/// A backup's checkpoint has begun. This lets the worker answer it with the whole set before the backup
/// ends, so that a restore to the earliest possible point has every slot.
pub fn record_for_backup() {
    if !NODE.in_recovery() {
        Ticket::draw(NODE).status(NODE);
    }
}
