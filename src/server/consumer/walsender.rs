//! What a walsender does around its replies. Replication commands pass no hook, so their replies stand in for one.

use slotguard_engine::slots::{is_guarded, with_tag};
use slotguard_engine::{ask, gate};
use slotguard_model::command::Command;
use slotguard_model::{Lsn, Name, Timestamp};
use slotguard_pg::client::{self, Progress};
use slotguard_pg::hooks::wire::Reply;
use slotguard_pg::{server, slots};

use super::barrier::{self, Wait, Waiter};
use super::stream::{self, STREAM, Stream};
use super::{commands, senders};
use crate::server::error::{Error, OrRaise};
use crate::server::lease;
use crate::server::node::NODE;

/// Runs on every turn of a walsender's loop, right after it has read its client's replies.
pub fn on_turn() {
    match STREAM.get() {
        Stream::Physical(published) => {
            let progress = client::progress();
            if progress != published {
                STREAM.set(Stream::Physical(progress));
                lease::walsender::acknowledge(progress.flushed);
                senders::note_progress(progress);
            }
        }
        Stream::Logical(told) => {
            if let Some(confirmed) = slots::my_confirmed().filter(|&confirmed| confirmed != told) {
                STREAM.set(Stream::Logical(confirmed));
                ask::nudge(NODE);
            }
        }
        Stream::Connecting | Stream::None => {}
    }
}

pub fn on_reply_time(time: Timestamp) {
    if let Some((said, report)) = lease::walsender::on_reply_time(time) {
        senders::note_said(said, report);
    }
}

pub fn before(reply: Reply) {
    match reply {
        Reply::CopyBoth => start_stream(),
        Reply::RowDescription => match Command::read(&client::command()) {
            Command::CreateSlot => hold_new_slot(),
            Command::BaseBackup => {
                senders::start_backup();
                commands::record_for_backup();
            }
            _ => {}
        },
        Reply::CommandComplete => match Command::read(&client::command()) {
            Command::AlterSlot(name) => hold_for_record(&name),
            Command::DropSlot => {
                ask::hurry(NODE);
                // The client's next command may make the slot again.
                gate::await_drops(NODE);
            }
            _ => {}
        },
        Reply::ReadyForQuery => {
            lease::walsender::end_stream();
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
    let slot = slots::mine();
    let Some(local) = slot.filter(|slot| slot.state.is_logical()).map(|slot| with_tag(NODE, slot)) else {
        senders::start_physical(slot);
        lease::walsender::start_stream();
        return STREAM.set(Stream::Physical(Progress::default()));
    };
    gate::check_slot(NODE, &local).or_raise();
    let is_protected = !server::in_recovery() && is_guarded(NODE, &local);
    let start = match Command::read(&client::command()) {
        Command::StartLogical { at, .. } => at,
        _ => Lsn::NONE,
    };
    if let Some(excused) = gate::check_start(NODE, &local, start).or_raise() {
        Error::Refused(excused).message().warning();
    }
    if is_protected {
        lease::state::check_doubt(local.slot.name()).or_raise();
    }
    senders::use_logical_slot(&local.slot);
    STREAM.set(Stream::Logical(local.state().confirmed));
    // The first keepalive carries the slot's own position, which for a new slot the quorum may lack.
    if is_protected {
        stream::limit_keepalives(Some(barrier::cleared()));
    }
}

/// The reply hands out the slot's snapshot, and with it rows that may be on no standby. The slot's
/// record comes after its start point, so a quorum that has the one has the other.
fn hold_new_slot() {
    let Some(slot) = slots::mine().filter(|slot| slot.state.is_logical()) else { return };
    senders::use_logical_slot(&slot);
    if !server::in_recovery() && is_guarded(NODE, &with_tag(NODE, slot)) {
        slots::provisionally(|| hold_for_record(&slot.name()));
    }
}

fn hold_for_record(name: &Name) {
    ask::hurry(NODE);
    let mut wait = Wait::new(Waiter::Command);
    while !server::in_recovery() && !wait.for_record(name) {}
}
