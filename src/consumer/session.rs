//! One run of decoding: what must hold before each record is decoded.
//!
//! Nothing that depends on a record leaves the server before the record is decoded, not even its
//! position in a keepalive. So holding each record until the quorum has flushed its end closes every
//! way out at once.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use slotguard_model::Lsn;

use super::barrier::{Wait, Waiter};
use super::{gate, walsender};
use crate::error::OrRaise;
use crate::pg::decoding::{Decoding, DecodingId};
use crate::pg::{server, slots, wal};
use crate::settings;
use crate::shared::shared;
use crate::survey::Found;
use crate::worker::ask;

#[derive(Clone, Copy)]
struct Session {
    decoding: DecodingId,
    /// A timeline in this node's history begins before its parent does. See `Decoding::keep_to`.
    has_early_fork: bool,
    /// It is the search for a new slot's start.
    creates: bool,
    /// Records that end at or before this need no further look.
    clear_to: Lsn,
    /// The [`stamp`] under which the slot was found to be guarded and recorded, or not guarded.
    stamp: Option<u64>,
}

thread_local! {
    static SESSION: Cell<Option<Session>> = const { Cell::new(None) };
}

/// Changes with anything that decides whether a slot is guarded, or what its barrier is.
fn stamp() -> u64 {
    shared().epoch.load(Relaxed) + settings::generation()
}

/// Returns whether the record that ends at `end` is to be decoded, once it may be.
pub fn before_record(decoding: Decoding<'_>, end: Lsn) -> bool {
    let decodes = is_clear(decoding, end) || clear(decoding, end);
    if SESSION.get().is_some_and(|session| session.has_early_fork) {
        decoding.keep_to(&wal::history(wal::timeline()));
    }
    decodes
}

/// The whole cost of a record that need not wait.
#[inline]
fn is_clear(decoding: Decoding<'_>, end: Lsn) -> bool {
    SESSION.get().is_some_and(|session| {
        end <= session.clear_to && session.decoding == decoding.id() && session.stamp == Some(stamp())
    })
}

/// Waits until the record that ends at `end` may be decoded. Returns false if it must not be, because
/// the client has ended the stream.
fn clear(decoding: Decoding<'_>, end: Lsn) -> bool {
    let Some(slot) = slots::mine() else { return true };
    let mut session =
        SESSION.get().filter(|session| session.decoding == decoding.id()).unwrap_or_else(|| {
            let found = Found::read(slot);
            gate::check_slot(&found).or_raise();
            if !walsender::is_streaming() {
                gate::note_sql_start(&found);
            }
            decoding.on_end(self::end);
            let has_early_fork = !wal::history(wal::timeline()).0.is_sorted_by_key(|(_, begin)| *begin);
            Session {
                decoding: decoding.id(),
                has_early_fork,
                creates: slot.state.is_creating(),
                clear_to: Lsn::NONE,
                stamp: None,
            }
        });
    SESSION.set(Some(session));
    let mut wait =
        Wait::new(if walsender::is_streaming() { Waiter::Streaming(decoding) } else { Waiter::Command });
    while !walsender::client_is_done() {
        let now = stamp();
        if session.stamp != Some(now) {
            // The search for a new slot's start hands out nothing. What follows it is held instead.
            let is_free =
                slot.state.is_creating() || server::in_recovery() || !Found::read(slot).is_guarded();
            if !is_free && !wait.for_record(&slot.name()) {
                continue;
            }
            // The consumer knows of its own position already.
            session.clear_to = if is_free { Lsn::MAX } else { slot.state.confirmed };
            session.stamp = Some(now);
            walsender::admit();
            if session.creates {
                ask::hurry();
            }
        }
        if end > session.clear_to {
            session.clear_to = wait.for_wal(end).unwrap_or(Lsn::NONE);
        }
        if end <= session.clear_to {
            SESSION.set(Some(session));
            return true;
        }
    }
    walsender::mute();
    false
}

/// The slot has been made, or has moved.
fn end(decoding: DecodingId) {
    if let Some(session) = SESSION.get().filter(|session| session.decoding == decoding) {
        SESSION.set(None);
        if session.creates { ask::hurry() } else { ask::nudge() }
    }
}
