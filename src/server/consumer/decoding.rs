//! The hook before each record that any consumer decodes.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use slotguard_engine::session::Step;
use slotguard_engine::session::barrier::Awaited;
use slotguard_model::Lsn;
use slotguard_pg::decoding::{Decoding, DecodingId};
use slotguard_pg::hooks::decode::{self, Pass};
use slotguard_pg::hooks::{rolled_back, wal_wait};
use slotguard_pg::{client, slots, wait, wal};

use super::barrier::{Wait, Waiter};
use super::{SESSION, claimed, served, with_session};
use crate::server::error::OrRaise;
use crate::server::known_tags;
use crate::server::node::NODE;
use crate::server::shared::memory;

thread_local! {
    /// The context that the session knows of, and whether it needs `Decoding::keep_to`.
    static CONTEXT: Cell<Option<(DecodingId, bool)>> = const { Cell::new(None) };
}

/// Returns whether the record that ends at `end` is to be decoded, once it may be.
pub fn before_record(decoding: Decoding<'_>, end: Lsn) -> bool {
    let has_early_fork = match CONTEXT.get() {
        Some((id, has_early_fork)) if id == decoding.id() => has_early_fork,
        _ => {
            // Nothing that REPACK CONCURRENTLY decodes leaves the server, and it holds a lock meanwhile.
            let Some(slot) = slots::mine() else { return true };
            begin(decoding, slot)
        }
    };
    if !await_clearance(decoding, end) {
        return false;
    }
    let counter = &memory().engine().epoch;
    let value = counter.load(Relaxed);
    if has_early_fork {
        decoding.keep_to(&NODE.history());
    } else if let Some(up_to) = SESSION.get().unchecked_until(NODE) {
        decode::set_pass(Some(Pass { decoding: decoding.id(), up_to, counter, value }));
    }
    true
}

/// Waits until the consumer may learn of the WAL up to `end`. Returns false if it has ended its stream meanwhile.
fn await_clearance(decoding: Decoding<'_>, end: Lsn) -> bool {
    let waiter = if SESSION.get().is_streaming() { Waiter::Streaming(decoding) } else { Waiter::Command };
    let mut wait = Wait::new(waiter);
    loop {
        match with_session(|session| session.before_record(NODE, &mut wait.attempts, end)).or_raise() {
            Step::Decode => return true,
            Step::Announce(position) => {
                claimed::announce(decoding, position);
                return true;
            }
            Step::Skip => return false,
            Step::Wait(Awaited::Primary(_)) if served::hears_of(end) => {}
            Step::Wait(awaited) => wait.sleep(&awaited),
            Step::Rest(time) => {
                client::serve(decoding, false);
                wait::pause_for_socket(None, wait::Awaited::Standbys, time);
                wait = Wait::new(waiter);
            }
        }
    }
}

/// Returns whether a timeline in this node's history begins before its parent does.
fn begin(decoding: Decoding<'_>, slot: slots::Slot) -> bool {
    if slot.state.is_creating() {
        known_tags::forget(&slot);
    }
    if with_session(|session| session.begin_decoding(NODE, slot, decoding.is_fast_forward())).or_raise() {
        // pgoutput also tells where the record begins that is being decoded.
        decoding.on_output(|output| {
            with_session(|session| session.on_output(NODE, [output.position, output.record], output.length))
                .or_raise()
        });
    }
    // A failover could lose the rollback, and a COMMIT PREPARED would then follow a PREPARE that lacks changes.
    rolled_back::watch(decoding, |decoding| await_clearance(decoding, wal::end_of_effects()));
    served::prepare(decoding);
    if SESSION.get().is_streaming() {
        wal_wait::watch(decoding);
    }
    if SESSION.get().is_claim() {
        // A transaction that has been streamed in part could not be skipped later.
        decoding.stream_nothing();
        let grant = with_session(|session| session.first_grant(NODE, slot, decoding.is_two_phase()));
        client::send_copy_data(&grant.or_raise().encode());
    }
    decoding.on_end(|ended| {
        if CONTEXT.get().is_some_and(|(id, _)| id == ended) {
            CONTEXT.set(None);
            decode::set_pass(None);
            SESSION.get().end_decoding(NODE);
        }
    });
    let has_early_fork = !NODE.history().0.is_sorted_by_key(|(_, begin)| *begin);
    CONTEXT.set(Some((decoding.id(), has_early_fork)));
    has_early_fork
}
