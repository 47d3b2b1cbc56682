//! What happens around the server's own commands and functions on slots.

use std::cell::Cell;
use std::fmt::Display;

use pgrx::PgSqlErrorCode;
use slotguard_engine::handed_out;
use slotguard_engine::serving::{self, Unserved};
use slotguard_engine::session::{self, commands};
use slotguard_engine::slots::with_tag;
use slotguard_engine::world::LogLine;
use slotguard_model::command::{Call, Command};
use slotguard_model::{Lsn, Name};
use slotguard_pg::hooks::functions::Kind;
use slotguard_pg::log::{self, Message};
use slotguard_pg::slots::{self, Held};
use slotguard_pg::{access, client, wait};

use super::barrier::{Wait, Waiter};
use super::{claimed, unserved, walsender, with_session};
use crate::server::error::{Error, OrRaise, UNWRAPPED};
use crate::server::node::NODE;
use crate::server::{known_tags, settings, settle};

thread_local! {
    /// Of the slot that is being dropped. A failover manager drops a dead standby's physical slot, and must not wait for that.
    static MAY_BE_RECORDED: Cell<bool> = const { Cell::new(false) };
}

/// One of the server's slot functions is about to run.
pub fn before(call: Call) {
    if let Call::Get(name, _) | Call::Peek(name) | Call::Advance(name, _) = call
        && let Some(refusal) = explain_use(name)
            .or_else(|| explain_copy(name, Unserved::NoStream))
            .or_else(|| NODE.find_slot(&name).is_none().then(|| explain_missing_copy(name))?)
    {
        refusal.error();
    }
    with_session(|session| session.before_call(NODE, call)).or_raise();
    if let Call::Drop(name) = call {
        MAY_BE_RECORDED.set(NODE.find_slot(&name).is_some_and(|slot| commands::may_be_recorded(NODE, slot)));
    }
}

pub fn after(call: Call) {
    // Any other slot decodes as it is made.
    if let Call::Copy { target, .. } = call {
        NODE.find_slot(&target).iter().for_each(known_tags::forget);
    }
    with_session(|session| session.after_call(NODE, call)).or_raise();
    if matches!(call, Call::Drop(_)) && MAY_BE_RECORDED.get() {
        settle::after_drop();
    }
    if let Call::Create(name) | Call::Copy { target: name, .. } = call {
        let mut wait = Wait::new(Waiter::Command);
        if wait.attempts.for_creation(NODE, &name).is_ok() {
            return;
        }
        // A client that is told of an error takes it that there is no slot, and would leave this one behind.
        log::releasing_slot(|| {
            let _held = Held::acquire(&name);
            slots::provisionally(|| while !wait.attempt(|wait| wait.for_creation(NODE, &name)) {});
        });
    }
}

/// Only a role that may use slots can come back with the position.
pub fn on_position(position: Lsn) {
    if handed_out::is_wanted(NODE) && access::may_change_slots() {
        with_session(|session| session.tell_position(NODE, position));
    }
}

pub fn report_unwrapped(problem: &dyn Display) {
    let line = LogLine::warning("slotguard cannot watch the server's SQL functions on replication slots")
        .detail(format!("The table of built-in functions could not be changed: {problem}."))
        .hint(UNWRAPPED);
    NODE.log(line);
}

/// Nobody would make a new slot's client wait for the standbys, give a copy its source's fork, or test an upto_lsn. An
/// advance is tested as it decodes.
pub fn before_unwrapped(kind: Kind) {
    let is_unsafe = match kind {
        Kind::Make => true,
        Kind::Get => handed_out::is_wanted(NODE),
        Kind::Drop | Kind::Advance => false,
    };
    if is_unsafe && settings::enabled() && !NODE.in_recovery() {
        Error::Unwrapped.message().error();
    }
    if kind == Kind::Drop {
        settle::after_drop();
    }
}

/// A held slot has no plugin that could be loaded, and may have no slot on this node at all. Its consumer is to hear
/// why it is held. One that hears that the slot does not exist may give up, or try to make it.
pub fn explain_failed_start(code: PgSqlErrorCode) -> Option<Message> {
    let Command::StartLogical { slot, .. } = Command::read(&client::command()) else { return None };
    if walsender::is_streaming() {
        return None;
    }
    NODE.failpoint("start_failed").ok()?;
    let is_synced = || NODE.find_slot(&slot).is_some_and(|slot| slot.synced);
    match session::check_failed_start(NODE, slot) {
        Err(refusal) => Some(Error::Refused(refusal).message()),
        Ok(()) if code == PgSqlErrorCode::ERRCODE_OBJECT_IN_USE => explain_use(slot),
        Ok(()) if code == PgSqlErrorCode::ERRCODE_UNDEFINED_OBJECT => explain_missing_copy(slot),
        Ok(()) if !settings::serves_on_standby() => explain_copy(slot, Unserved::OldMajor),
        Ok(()) if is_synced() => explain_copy(slot, Unserved::Synced),
        Ok(()) => None,
    }
}

/// The server's own error for a slot that is in use names only a process of this node.
fn explain_use(name: Name) -> Option<Message> {
    let slot = NODE.find_slot(&name)?;
    let (standby, pid) = (claimed::claimants().remove(&slot.active_pid?), slot.active_pid?);
    (!NODE.in_recovery() && (standby.is_some() || claimed::is_claim()))
        .then(|| unserved::in_use(name, standby, pid))
}

/// A consumer that counts on being served must not hear that its slot does not exist, unless that is known to be so.
fn explain_missing_copy(name: Name) -> Option<Message> {
    let may_be_recorded = || wait::without_interrupts(|| serving::is_recorded(NODE, &name)) != Some(false);
    (settings::enabled() && settings::serves_on_standby() && NODE.in_recovery() && may_be_recorded())
        .then(|| unserved::message(name, Unserved::NoCopy))
}

/// For a consumer that counts on being served from a copy, and cannot be.
fn explain_copy(name: Name, why: Unserved) -> Option<Message> {
    let is_copy =
        || NODE.find_slot(&name).is_some_and(|slot| slot.synced || with_tag(NODE, slot).is_recorded());
    (settings::wants_to_serve() && NODE.in_recovery() && is_copy()).then(|| unserved::message(name, why))
}
