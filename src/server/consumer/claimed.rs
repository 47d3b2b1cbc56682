//! The primary's walsender at the other end of a standby's claim.
//!
//! It has the slot as any consumer's walsender does, so the gate, the barrier and the server's own way of moving a slot
//! all apply. But it skips every transaction, as if it were another database's, and tells the standby only how far the
//! barrier has been passed. The server's fast-forward mode would do the same, but before 16.9 and 17.5 that raises
//! catalog_xmin too far.
//!
//! While the consumer is on probation it does decode. It thereby hands out the very positions that the standby does,
//! and the gate admits those wherever the consumer comes back.

use std::cell::Cell;
use std::time::{Duration, Instant};

use slotguard_engine::serving;
use slotguard_engine::slots::with_tag;
use slotguard_model::fork::Fork;
use slotguard_model::slot::Slot;
use slotguard_model::{Lsn, Name, claim};
use slotguard_pg::decoding::Decoding;
use slotguard_pg::{access, client, server, slots};

use super::claim::ROLE_SETTING;
use super::senders;
use crate::server::node::NODE;

/// Under load the standby hears of the barrier this often. To wake for each commit would cost the primary about as
/// much as to decode it.
const CLEAR_EVERY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
struct Claimed {
    is_two_phase: bool,
    /// What the last grant has said.
    fork: Option<Fork>,
    cleared_at: Option<Instant>,
}

thread_local! {
    /// Set from the first grant to the end of the stream.
    static CLAIMED: Cell<Option<Claimed>> = const { Cell::new(None) };
}

/// Whether this process's client is a standby that claims a slot. A subscription could have such a name too.
pub fn is_claim() -> bool {
    client::has_database()
        && claim::claimant(&client::application_name()).is_some()
        && server::setting(ROLE_SETTING).is_some()
}

/// The role that positions are handed out to. A claim names its consumer's. A client that lied there could get past
/// the test of its position, as it can with `accept_position`.
pub fn consumer_role() -> u32 {
    let named = is_claim().then(|| server::setting(ROLE_SETTING)?.parse().ok()).flatten();
    named.unwrap_or_else(access::role)
}

/// The standby that has claimed `slot`.
pub fn claimant(slot: &Slot) -> Option<Name> {
    let holder =
        senders::peers().into_iter().find(|peer| peer.pid.is_some() && peer.pid == slot.active_pid)?;
    claim::claimant(&holder.application)
}

/// Comes before the first record. `fork`: the one that the consumer is on probation for.
pub fn grant(decoding: Decoding<'_>, fork: Option<Fork>) {
    // A transaction that has been streamed in part could not be skipped later.
    decoding.stream_nothing();
    send_grant(Claimed { is_two_phase: decoding.is_two_phase(), fork, cleared_at: None });
}

fn send_grant(claimed: Claimed) {
    CLAIMED.set(Some(claimed));
    let Some(local) = slots::mine().map(|slot| with_tag(NODE, slot)) else { return };
    client::send_copy_data(&serving::grant(NODE, &local, claimed.is_two_phase, claimed.fork).encode());
}

/// The server sends a keepalive for each of a claim's status messages, and only then counts that for commits.
pub fn on_keepalive() {
    if CLAIMED.get().is_some() {
        client::stand_aside_from_synchronous();
    }
}

pub fn on_turn(probation: Option<Fork>) {
    let Some(claimed) = CLAIMED.get() else { return };
    client::stand_aside_from_synchronous();
    if claimed.fork != probation {
        send_grant(Claimed { fork: probation, ..claimed });
    }
}

/// How long the walsender is to rest before it looks at the barrier again.
pub fn rest() -> Option<Duration> {
    CLEAR_EVERY.checked_sub(CLAIMED.get()?.cleared_at?.elapsed())
}

/// The barrier has been passed up to `position`, and the records up to there are about to be decoded.
pub fn note_cleared(decoding: Decoding<'_>, position: Lsn) {
    let Some(claimed) = CLAIMED.get().filter(|claimed| claimed.fork.is_none()) else { return };
    decoding.skip_every_transaction();
    // The server applies its own barrier as it reads. Its own keepalives then say how far both have been passed.
    let has_other_barrier = slots::mine().is_some_and(|slot| slot.state.failover)
        && server::setting(c"synchronized_standby_slots").is_some_and(|names| !names.trim().is_empty());
    // A slot that is no longer guarded has no barrier. The standby ends its stream when it replays that.
    if position != Lsn::MAX && !has_other_barrier {
        client::send_keepalive(position);
        CLAIMED.set(Some(Claimed { cleared_at: Some(Instant::now()), ..claimed }));
    }
}

pub fn end_stream() {
    CLAIMED.set(None);
}
