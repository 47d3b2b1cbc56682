//! One run of decoding: what must hold before each record is decoded.
//!
//! Nothing that depends on a record leaves the server before the record is decoded, not even its
//! position in a keepalive. So holding each record until the quorum has flushed its end closes every
//! way out at once.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use slotguard_engine::gate::Claim;
use slotguard_engine::slots::{is_guarded, with_tag};
use slotguard_engine::{ask, divergence, gate};
use slotguard_model::Lsn;
use slotguard_model::slot::Slot;
use slotguard_pg::decoding::{Decoding, DecodingId};
use slotguard_pg::hooks::decode::{self, Pass};
use slotguard_pg::{client, server, slots, wait};

use super::barrier::{self, Wait, Waiter};
use super::served::{self, Outcome};
use super::{claimed, commands, positions, stream, walsender};
use crate::server::error::OrRaise;
use crate::server::lease::state as lease;
use crate::server::node::NODE;
use crate::server::settings;
use crate::server::shared::memory;

#[derive(Clone, Copy)]
struct Session {
    decoding: DecodingId,
    /// A timeline in this node's history begins before its parent does. See `Decoding::keep_to`.
    has_early_fork: bool,
    /// It is the search for a new slot's start.
    creates: bool,
    /// Before a record that ends beyond this, the gate must hear that the slot's fork is being passed.
    fork: Lsn,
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
    memory().engine().epoch.load(Relaxed) + settings::generation()
}

/// Returns whether the record that ends at `end` is to be decoded, once it may be.
pub fn before_record(decoding: Decoding<'_>, end: Lsn) -> bool {
    let is_clear = |session: &Session| {
        end <= session.clear_to && session.decoding == decoding.id() && session.stamp == Some(stamp())
    };
    let decodes = SESSION.get().is_some_and(|session| is_clear(&session)) || wait_until_clear(decoding, end);
    // The wait takes in the client's replies too.
    positions::check_confirmation();
    served::check_confirmation();
    let (counter, session) = (&memory().engine().epoch, SESSION.get());
    let value = counter.load(Relaxed);
    if session.is_some_and(|session| session.has_early_fork) {
        decoding.keep_to(&NODE.history());
    } else if positions::probation().is_none() && !served::is_running() {
        let pass =
            |session: Session| Pass { decoding: session.decoding, up_to: session.clear_to, counter, value };
        decode::set_pass(session.filter(is_clear).map(pass));
    }
    decodes
}

fn begin(decoding: Decoding<'_>, slot: Slot) -> Session {
    let local = if served::is_running() {
        served::prepare(decoding);
        with_tag(NODE, slot)
    } else {
        positions::admit(slot.name(), gate::check_slot(NODE, slot))
    };
    // A walsender has done this before it began to stream.
    if !stream::is_logical() && !server::in_recovery() && is_guarded(NODE, &local) {
        lease::check_doubt(slot.name()).or_raise();
    }
    let is_tested = divergence::tested_fork(NODE, &local).is_some();
    if served::is_running() || (is_tested && (stream::is_logical() || !commands::moves_slot())) {
        decoding.on_output(|output| {
            served::check();
            positions::on_output(output);
        });
    }
    if stream::is_logical() && claimed::is_claim() {
        claimed::grant(decoding, positions::probation());
        stream::limit_keepalives(Some(barrier::cleared()));
    }
    decoding.on_end(end);
    Session {
        decoding: decoding.id(),
        has_early_fork: !NODE.history().0.is_sorted_by_key(|(_, begin)| *begin),
        creates: slot.state.is_creating(),
        fork: divergence::free_until(NODE, &local),
        clear_to: Lsn::NONE,
        stamp: None,
    }
}

/// Waits until the record that ends at `end` may be decoded. Returns false if it must not be, because
/// the client has ended the stream.
fn wait_until_clear(decoding: Decoding<'_>, end: Lsn) -> bool {
    positions::check_confirmation();
    let Some(slot) = slots::mine() else { return true };
    let known = SESSION.get().filter(|session| session.decoding == decoding.id());
    let mut session = known.unwrap_or_else(|| begin(decoding, slot));
    if served::is_running() {
        SESSION.set(Some(session));
        match served::wait_until_clear(decoding, end) {
            Outcome::Clear(clear_to) => {
                SESSION.set(Some(Session { clear_to, stamp: Some(stamp()), ..session }));
                return true;
            }
            Outcome::ClientIsDone => return pass_over(),
            Outcome::Promoted(local, start) => {
                let local = walsender::admit(local.slot, start);
                (session.fork, session.stamp) = (divergence::free_until(NODE, &local), None);
            }
        }
    }
    if let Some(rest) = claimed::rest() {
        client::serve(decoding, false);
        wait::pause_for_socket(None, wait::Awaited::Standbys, rest);
    }
    let waiter = if stream::is_logical() { Waiter::Streaming(decoding) } else { Waiter::Command };
    if end > session.fork {
        // An advance that JIT has compiled has not been tested, and its target is not known.
        if decoding.is_fast_forward() && !commands::moves_slot() {
            positions::check(&with_tag(NODE, slot), Claim::Advance, end);
        }
        // This wait does not count toward barrier_timeout.
        let mut wait = Wait::new(waiter);
        while let Err(fault) =
            divergence::pass_fork(NODE, &slot, stream::is_logical() || commands::moves_slot())
        {
            wait.for_tag(&fault);
            if stream::client_is_done() {
                return pass_over();
            }
        }
        (session.fork, session.stamp) = (Lsn::MAX, None);
    }
    SESSION.set(Some(session));
    let mut wait = Wait::new(waiter);
    while !stream::client_is_done() {
        let now = stamp();
        if session.stamp != Some(now) {
            // The search for a new slot's start hands out nothing. What follows it is held instead.
            let local = (!session.creates && !server::in_recovery()).then(|| with_tag(NODE, slot));
            let is_free = local.as_ref().is_none_or(|local| !is_guarded(NODE, local));
            if is_free && local.as_ref().is_some_and(lease::may_be_counted_on) {
                if wait.for_members(end) {
                    return true;
                }
                continue;
            }
            if !is_free && !wait.for_record(&slot.name()) {
                continue;
            }
            // The consumer knows of its own position already.
            session.clear_to = if is_free { Lsn::MAX } else { slot.state.confirmed };
            session.stamp = Some(now);
            // The quorum has the slot's record, and so its position.
            stream::limit_keepalives(Some(Lsn::MAX));
            if session.creates {
                ask::hurry(NODE);
            }
        }
        if end > session.clear_to {
            session.clear_to = wait.for_wal(end).unwrap_or(Lsn::NONE);
        }
        if end <= session.clear_to {
            let clear_to = session.clear_to.min(session.fork);
            claimed::note_cleared(decoding, clear_to);
            SESSION.set(Some(Session { clear_to, ..session }));
            return true;
        }
    }
    pass_over()
}

/// The client has ended the stream, so the record is not decoded. The server will count it as sent all the same.
fn pass_over() -> bool {
    stream::limit_keepalives(None);
    false
}

/// The slot has been made, or has moved.
fn end(decoding: DecodingId) {
    if let Some(session) = SESSION.get().filter(|session| session.decoding == decoding) {
        SESSION.set(None);
        decode::set_pass(None);
        if session.creates { ask::hurry(NODE) } else { ask::nudge(NODE) }
    }
}
