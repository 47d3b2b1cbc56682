//! What happens around the server's own commands and functions on slots.

use std::cell::Cell;
use std::fmt::Display;

use slotguard_engine::ask::{self, Ticket};
use slotguard_engine::gate;
use slotguard_engine::world::LogLine;
use slotguard_model::command::Command;
use slotguard_pg::client;
use slotguard_pg::hooks::functions::Call;
use slotguard_pg::log::Message;

use super::stream;
use crate::server::error::{Error, OrRaise};
use crate::server::node::NODE;

thread_local! {
    /// The function that is running, or that last ended with an error.
    static CALL: Cell<Option<Call>> = const { Cell::new(None) };
}

/// One of the server's slot functions is about to run.
pub fn before(call: Call) {
    if call == Call::StopBackup {
        return record_for_backup();
    }
    gate::await_takeover(NODE);
    match call {
        Call::Create(_) => gate::await_drops(NODE),
        Call::Copy { source, target } => {
            gate::check_taken_over(NODE, source, false).or_raise();
            gate::check_creation(NODE, target).or_raise();
        }
        Call::Get(name) | Call::Peek(name) | Call::Advance(name, _) => {
            gate::check_taken_over(NODE, name, false).or_raise();
        }
        Call::List | Call::Drop(_) | Call::StopBackup => {}
    }
    CALL.set(Some(call));
}

pub fn after(call: Call) {
    CALL.set(None);
    if matches!(call, Call::Drop(_) | Call::Copy { .. }) {
        ask::hurry(NODE);
    }
}

pub fn on_position(_position: slotguard_model::Lsn) {}

pub fn report_unwrapped(problem: &dyn Display) {
    let line = LogLine::warning("slotguard cannot watch the server's SQL functions on replication slots")
        .detail(format!("The table of built-in functions could not be changed: {problem}."))
        .hint("No slot is less safe. But after a failover, these functions do not say why a slot is held.");
    NODE.log(line);
}

/// Whether this session decodes through pg_logical_slot_get_changes. Only that shows that it is the slot's
/// consumer: anybody may peek, and a diverged client may advance the slot to its own bad position.
pub fn takes_changes() -> bool {
    matches!(CALL.get(), Some(Call::Get(_)))
}

/// A held slot has no plugin that could be loaded, and may have no slot on this node at all. Its consumer is to hear
/// why it is held. One that hears that the slot does not exist may give up, or try to make it.
pub fn explain_failed_start() -> Option<Message> {
    let Command::StartLogical { slot, .. } = Command::read(&client::command()) else { return None };
    let refusal = gate::check_taken_over(NODE, slot, false).err().filter(|_| !stream::is_logical());
    refusal.map(|refusal| Error::Refused(refusal).message())
}

/// A backup's checkpoint has begun. This lets the worker answer it with the whole set before the backup
/// ends, so that a restore to the earliest possible point has every slot.
pub fn record_for_backup() {
    if !NODE.in_recovery() {
        Ticket::draw(NODE).status(NODE);
    }
}
