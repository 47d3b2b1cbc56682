//! What a walsender does around its replies. Replication commands pass no hook, so their replies stand in for one.

use std::cell::Cell;

use slotguard_engine::gate::Claim;
use slotguard_engine::slots::{is_guarded, with_tag};
use slotguard_engine::{ask, gate};
use slotguard_model::command::{self, Command};
use slotguard_model::copy::LocalSlot;
use slotguard_model::slot::Slot;
use slotguard_model::{Lsn, Name, Timestamp};
use slotguard_pg::client::{self, Progress};
use slotguard_pg::hooks::wire::Reply;
use slotguard_pg::{server, slots, wait};

use super::barrier::{self, Wait, Waiter};
use super::stream::{self, STREAM, Stream};
use super::{claimed, commands, positions, senders, served, unserved};
use crate::server::lease;
use crate::server::node::NODE;
use crate::server::{settings, shutdown};

thread_local! {
    /// The next row answers IDENTIFY_SYSTEM.
    static IS_IDENTIFYING: Cell<bool> = const { Cell::new(false) };
}

/// Runs on every turn of a walsender's loop, right after it has read its client's replies.
pub fn on_turn() {
    shutdown::on_turn();
    match STREAM.get() {
        Stream::Physical(published) => {
            let progress = client::progress();
            if progress != published {
                STREAM.set(Stream::Physical(progress));
                lease::walsender::acknowledge(progress.flushed);
                senders::note_progress(progress);
            }
        }
        Stream::Logical(_) if served::is_running() => served::on_turn(),
        Stream::Logical(told) => {
            positions::check_confirmation();
            claimed::on_turn(positions::probation());
            if let Some(confirmed) = slots::my_confirmed().filter(|&confirmed| confirmed != told) {
                STREAM.set(Stream::Logical(confirmed));
                // The worker may run at once, and flush its record.
                wait::without_missing_wal(|| {
                    ask::nudge(NODE);
                    let _ = NODE.failpoint("confirmation_told");
                });
            }
        }
        Stream::Connecting | Stream::None => {}
    }
}

/// The position that a keepalive for `position` is to carry, if it is to be sent.
pub fn keepalive(position: Lsn) -> Option<Lsn> {
    claimed::on_keepalive();
    stream::keepalive(position).map(served::keepalive).inspect(|&sent| positions::on_keepalive(sent))
}

pub fn on_reply_time(time: Timestamp) {
    if let Some((said, report)) = lease::walsender::on_reply_time(time) {
        senders::note_said(said, report);
    }
}

pub fn on_row(row: &[u8]) {
    if IS_IDENTIFYING.take() {
        command::identified_position(row).into_iter().for_each(positions::tell_role);
    }
}

pub fn before(reply: Reply) {
    match reply {
        Reply::CopyBoth => start_stream(),
        Reply::RowDescription => match Command::read(&client::command()) {
            Command::IdentifySystem => IS_IDENTIFYING.set(client::has_database()),
            Command::CreateSlot => hold_new_slot(),
            Command::BaseBackup => {
                senders::start_backup();
                commands::record_for_backup();
            }
            _ => {}
        },
        Reply::CommandComplete => match Command::read(&client::command()) {
            Command::AlterSlot(name) => {
                commands::check_change(name);
                hold_for_record(&name);
            }
            // The consumer may go to another node as soon as it has this reply.
            Command::StartLogical { .. } => served::end(),
            Command::DropSlot(name) => {
                commands::check_change(name);
                ask::hurry(NODE);
                // The client's next command may make the slot again.
                gate::await_drops(NODE);
            }
            _ => {}
        },
        Reply::ReadyForQuery => {
            lease::walsender::end_stream();
            positions::end_stream();
            served::end();
            claimed::end_stream();
            if stream::end() == Stream::Connecting {
                senders::join();
                if client::has_database() {
                    gate::await_takeover(NODE);
                    gate::await_drops(NODE);
                }
            }
        }
    }
}

fn start_stream() {
    // It may have connected while this node was a standby.
    if client::has_database() {
        gate::await_records(NODE);
    }
    let slot = slots::mine();
    let Some(local) = slot.filter(|slot| slot.state.is_logical()).map(|slot| with_tag(NODE, slot)) else {
        senders::start_physical(slot);
        lease::walsender::start_stream();
        return STREAM.set(Stream::Physical(Progress::default()));
    };
    let start = match Command::read(&client::command()) {
        Command::StartLogical { at, .. } => at,
        _ => Lsn::NONE,
    };
    // At exit these run in the other order: a last confirmation is judged, and then logged.
    shutdown::on_logical_stream();
    let is_claim = claimed::is_claim();
    if is_claim && server::in_recovery() {
        unserved::not_primary().error();
    } else if is_claim && !is_guarded(NODE, &local) {
        unserved::not_guarded(local.slot.name()).error();
    } else if server::in_recovery() && settings::serves_on_standby() && local.is_recorded() {
        client::forget_confirmed();
        served::begin(&local, start);
    } else {
        admit(local.slot, start);
    }
    senders::use_logical_slot(&local.slot);
    STREAM.set(Stream::Logical(local.state().confirmed));
    // A claim's first message is its grant.
    if is_claim {
        stream::limit_keepalives(None);
    }
}

/// Takes a stream that starts at `start` through the gate.
pub fn admit(slot: Slot, start: Lsn) -> LocalSlot {
    let name = slot.name();
    let local = positions::admit(name, gate::check_slot(NODE, slot));
    let is_protected = !server::in_recovery() && is_guarded(NODE, &local);
    positions::check(&local, Claim::Start, start);
    if is_protected {
        positions::admit(name, lease::state::check_doubt(name));
    }
    positions::note_admitted(&local);
    positions::begin_stream();
    // The first keepalive carries the slot's own position, which for a new slot the quorum may lack.
    if is_protected {
        stream::limit_keepalives(Some(barrier::cleared()));
    }
    local
}

/// The reply hands out the slot's snapshot, and with it rows that may be on no standby. The slot's
/// record comes after its start point, so a quorum that has the one has the other.
fn hold_new_slot() {
    let Some(slot) = slots::mine().filter(|slot| slot.state.is_logical()) else { return };
    senders::use_logical_slot(&slot);
    positions::tell_role(slot.state.confirmed);
    if !server::in_recovery() && is_guarded(NODE, &with_tag(NODE, slot)) {
        slots::provisionally(|| hold_for_record(&slot.name()));
    }
}

fn hold_for_record(name: &Name) {
    ask::hurry(NODE);
    let mut wait = Wait::new(Waiter::Command);
    while !server::in_recovery() && !wait.for_record(name) {}
}
