//! What a walsender does around its replies.

use std::cell::Cell;

use slotguard_model::{Lsn, Name};

use super::barrier::{self, Wait, Waiter};
use super::{gate, senders};
use crate::error::OrRaise;
use crate::pg::client::{self, Progress};
use crate::pg::hooks::wire::Reply;
use crate::pg::{server, slots};
use crate::survey::Found;
use crate::worker::ask;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stream {
    /// The client has not been told that the server is ready yet.
    Connecting,
    None,
    /// With what was last published of the client.
    Physical(Progress),
    /// With the position that the worker was last told of.
    Logical(Lsn),
}

thread_local! {
    static STREAM: Cell<Stream> = const { Cell::new(Stream::Connecting) };
    static CLIENT_IS_DONE: Cell<bool> = const { Cell::new(false) };
    /// The highest position that a keepalive may carry; none if no keepalive may be sent.
    static KEEPALIVE_LIMIT: Cell<Option<Lsn>> = const { Cell::new(Some(Lsn::MAX)) };
}

pub fn is_streaming() -> bool {
    matches!(STREAM.get(), Stream::Logical(_))
}

/// Whether the client has ended a logical stream, and waits for the command to end.
pub fn client_is_done() -> bool {
    CLIENT_IS_DONE.get()
}

pub fn on_copy_done() {
    CLIENT_IS_DONE.set(is_streaming());
}

/// The quorum has the slot's record, and so its position.
pub fn admit() {
    KEEPALIVE_LIMIT.set(Some(Lsn::MAX));
}

/// A record is being passed over, and the server will count it as sent.
pub fn mute() {
    KEEPALIVE_LIMIT.set(None);
}

/// The position that a keepalive for `position` is to carry, if it is to be sent.
pub fn keepalive(position: Lsn) -> Option<Lsn> {
    KEEPALIVE_LIMIT.get().map(|limit| position.min(limit))
}

/// Runs on every turn of a walsender's loop, right after it has read its client's replies.
pub fn on_turn() {
    match STREAM.get() {
        Stream::Physical(published) => {
            let progress = client::progress();
            if progress != published {
                STREAM.set(Stream::Physical(progress));
                senders::note_progress(progress);
            }
        }
        Stream::Logical(told) => {
            if let Some(confirmed) = slots::my_confirmed().filter(|&confirmed| confirmed != told) {
                STREAM.set(Stream::Logical(confirmed));
                ask::nudge();
            }
        }
        Stream::Connecting | Stream::None => {}
    }
}

pub fn before(reply: Reply) {
    match reply {
        Reply::CopyBoth => start_stream(),
        Reply::RowDescription | Reply::CommandComplete => {
            let command = client::command();
            let mut words = command
                .split(|byte| !(byte.is_ascii_alphanumeric() || *byte == b'_'))
                .filter(|word| !word.is_empty());
            match (reply, words.next().unwrap_or_default()) {
                (Reply::RowDescription, b"CREATE_REPLICATION_SLOT") => hold_new_slot(),
                (Reply::RowDescription, b"BASE_BACKUP") => {
                    senders::start_backup();
                    ask::record_for_backup();
                }
                (Reply::CommandComplete, b"ALTER_REPLICATION_SLOT") => {
                    hold_for_record(&Name::truncated(&words.next().unwrap_or_default().to_ascii_lowercase()));
                }
                (Reply::CommandComplete, b"DROP_REPLICATION_SLOT") => ask::hurry(),
                _ => {}
            }
        }
        Reply::ReadyForQuery => {
            CLIENT_IS_DONE.set(false);
            admit();
            if STREAM.replace(Stream::None) == Stream::Connecting {
                senders::join();
                if client::has_database() {
                    gate::await_takeover();
                }
            }
        }
    }
}

fn start_stream() {
    let slot = slots::mine();
    let Some(found) = slot.filter(|slot| slot.state.is_logical()).map(Found::read) else {
        senders::start_physical(slot);
        return STREAM.set(Stream::Physical(Progress::default()));
    };
    gate::check_slot(&found).and_then(|()| gate::check_start(&found)).or_raise();
    senders::use_logical_slot(&found.slot);
    STREAM.set(Stream::Logical(found.state().confirmed));
    // The first keepalive carries the slot's own position, which for a new slot the quorum may lack.
    if !server::in_recovery() && found.is_guarded() {
        KEEPALIVE_LIMIT.set(Some(barrier::cleared()));
    }
}

/// The reply hands out the slot's snapshot, and with it rows that may be on no standby. The slot's
/// record comes after its start point, so a quorum that has the one has the other.
fn hold_new_slot() {
    let Some(slot) = slots::mine().filter(|slot| slot.state.is_logical()) else { return };
    senders::use_logical_slot(&slot);
    if !server::in_recovery() && Found::read(slot).is_guarded() {
        slots::provisionally(|| hold_for_record(&slot.name()));
    }
}

fn hold_for_record(name: &Name) {
    ask::hurry();
    let mut wait = Wait::new(Waiter::Command);
    while !server::in_recovery() && !wait.for_record(name) {}
}
