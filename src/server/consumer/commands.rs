//! What happens around the server's own commands and functions on slots.

use std::cell::Cell;
use std::fmt::Display;

use pgrx::PgSqlErrorCode;
use slotguard_engine::ask::{self, Ticket};
use slotguard_engine::gate::{self, Claim};
use slotguard_engine::slots::{is_guarded, with_tag};
use slotguard_engine::world::LogLine;
use slotguard_engine::{divergence, handed_out};
use slotguard_model::command::Command;
use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::Fork;
use slotguard_model::slot::{Mark, SlotState};
use slotguard_model::{Lsn, Name};
use slotguard_pg::hooks::functions::Call;
use slotguard_pg::log::Message;
use slotguard_pg::{access, client, process};

use super::barrier::{Wait, Waiter};
use super::unserved::{self, Cause};
use super::{claimed, positions, stream};
use crate::server::error::{Error, OrRaise};
use crate::server::lease::state as lease;
use crate::server::node::NODE;
use crate::server::settings;

thread_local! {
    /// The function that is running, or that last ended with an error.
    static CALL: Cell<Option<Call>> = const { Cell::new(None) };
    /// The fork of the slot that is being copied.
    static SOURCE_FORK: Cell<Option<Fork>> = const { Cell::new(None) };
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
            check_doubt(source, Some(target));
            SOURCE_FORK.set(find(source).and_then(|source| divergence::tested_fork(NODE, &source)));
        }
        Call::Get(name, _) | Call::Peek(name) | Call::Advance(name, _) => {
            positions::admit(name, gate::check_taken_over(NODE, name, false));
            if let Some(refusal) = explain_use(name).or_else(|| explain_copy(name, Cause::NoStream)) {
                refusal.error();
            }
            // A client that peeks may confirm by getting the changes up to its position, and dropping them. The
            // server will refuse a slot that is in use.
            if let (Call::Advance(_, to) | Call::Get(_, Some(to)), Some(local)) = (call, find(name))
                && local.slot.active_pid.is_none_or(|pid| pid == process::pid())
            {
                positions::check(&local, Claim::Advance, to);
            }
            // The first record that is decoded does this too, and gives the warning. But there may be none.
            if settings::refuses_divergence() {
                check_doubt(name, None);
            }
        }
        Call::Drop(name) => check_change(name),
        Call::List | Call::StopBackup => {}
    }
    CALL.set(Some(call));
}

/// A consumer that is served here takes the copy for its slot, and must not be told that it has dropped or altered that.
/// A replication command has done so by now, and the follower undoes it.
pub fn check_change(name: Name) {
    if !(settings::serves_on_standby() && NODE.in_recovery()) {
        return;
    }
    let status = Ticket::draw(NODE).status(NODE).unwrap_or_default();
    let is_users = find(name).is_some_and(|local| !local.is_recorded());
    if status.get(&name).is_some_and(|row| row.recorded.is_some()) && !is_users {
        Cause::Change.raise(name);
    }
}

fn find(name: Name) -> Option<LocalSlot> {
    NODE.find_slot(&name).map(|slot| with_tag(NODE, slot))
}

/// Refuses the slot `name` if it is guarded and this node is in doubt. So it does if its `copy` would be guarded.
fn check_doubt(name: Name, copy: Option<Name>) {
    if NODE.in_recovery() || !NODE.enabled() || lease::doubt().is_none() {
        return;
    }
    let Some(local) = find(name) else { return };
    let would_be_guarded = |name| NODE.filter().choice(&SlotState { name, ..*local.state() }, Mark::None);
    if is_guarded(NODE, &local) || copy.and_then(would_be_guarded) == Some(true) {
        positions::admit(name, lease::check_doubt(name));
    }
}

pub fn after(call: Call) {
    CALL.set(None);
    match call {
        Call::Get(name, _) | Call::Advance(name, _) => find(name).iter().for_each(|local| {
            positions::note_admitted(local);
            divergence::note_moved(NODE, local);
            if matches!(call, Call::Get(..)) {
                NODE.per_slot()[local.slot.index].polled_at.set(NODE.now());
            }
        }),
        Call::Create(name) => find(name).iter().for_each(|new| positions::tell_role(new.state().confirmed)),
        Call::Copy { target, .. } => {
            if let (Some(fork), Some(copy)) = (SOURCE_FORK.take(), NODE.find_slot(&target)) {
                divergence::inherit_fork(NODE, &copy, fork).map_err(Error::Fault).or_raise();
            }
        }
        Call::List | Call::Drop(_) | Call::Peek(_) | Call::StopBackup => {}
    }
    if matches!(call, Call::Drop(_) | Call::Copy { .. }) {
        ask::hurry(NODE);
    }
    // A client that has been told of its slot will count on it after a failover that is covered.
    if let Call::Create(name) | Call::Copy { target: name, .. } = call {
        let mut wait = Wait::new(Waiter::Command);
        while !NODE.in_recovery() && lease::has_members() && !wait.for_record(&name) {}
    }
}

/// Only a role that may use slots can come back with the position.
pub fn on_position(position: Lsn) {
    if handed_out::is_wanted(NODE) && access::may_change_slots() {
        positions::tell_role(position);
    }
}

pub fn report_unwrapped(problem: &dyn Display) {
    let line = LogLine::warning("slotguard cannot watch the server's SQL functions on replication slots")
        .detail(format!("The table of built-in functions could not be changed: {problem}."))
        .hint("A function that makes a slot does not wait for the standbys to have it. And after a failover, these functions do not say why a slot is held, and a position from pg_current_wal_lsn() needs slotguard.accept_position().");
    NODE.log(line);
}

/// Whether the function that is running moves the slot. Only that shows that this session is the slot's consumer:
/// anybody may peek.
pub fn moves_slot() -> bool {
    matches!(CALL.get(), Some(Call::Get(..) | Call::Advance(..)))
}

/// A held slot has no plugin that could be loaded, and may have no slot on this node at all. Its consumer is to hear
/// why it is held. One that hears that the slot does not exist may give up, or try to make it.
pub fn explain_failed_start(code: PgSqlErrorCode) -> Option<Message> {
    let Command::StartLogical { slot, .. } = Command::read(&client::command()) else { return None };
    if stream::is_logical() {
        return None;
    }
    let is_synced = || NODE.find_slot(&slot).is_some_and(|slot| slot.synced);
    match gate::check_taken_over(NODE, slot, false) {
        Err(refusal) => Some(Error::Refused(refusal).message()),
        Ok(()) if code == PgSqlErrorCode::ERRCODE_OBJECT_IN_USE => explain_use(slot),
        Ok(()) if !settings::serves_on_standby() => explain_copy(slot, Cause::OldMajor),
        Ok(()) if is_synced() => explain_copy(slot, Cause::Synced),
        Ok(()) => None,
    }
}

/// The server's own error for a slot that is in use names only a process of this node.
fn explain_use(name: Name) -> Option<Message> {
    let slot = NODE.find_slot(&name).filter(|_| !NODE.in_recovery())?;
    let (standby, pid) = (claimed::claimant(&slot), slot.active_pid?);
    (standby.is_some() || claimed::is_claim()).then(|| unserved::in_use(name, standby, pid))
}

/// For a consumer that counts on being served from a copy, and cannot be.
fn explain_copy(name: Name, cause: Cause) -> Option<Message> {
    let is_copy = || find(name).is_some_and(|local| local.is_recorded() || local.slot.synced);
    (settings::wants_to_serve() && NODE.in_recovery() && is_copy()).then(|| cause.message(name))
}

/// A backup's checkpoint has begun. This lets the worker answer it with the whole set before the backup
/// ends, so that a restore to the earliest possible point has every slot.
pub fn record_for_backup() {
    if !NODE.in_recovery() {
        Ticket::draw(NODE).status(NODE);
    }
}
