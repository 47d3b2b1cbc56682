//! Tests the positions that a slot's consumer comes with after a failover.
//!
//! Its part of the safety argument: no slot starts at, or is moved to, a position that its consumer has read on a
//! timeline which this node has left. Such a position means something else here, and the server would silently skip
//! up to it. A position can come as a start, as an advance or as a confirmation. One beyond the fork is admitted only
//! if this node has [`handed_out`] it.
//!
//! A slot's fork is forgotten in two steps. Before a consumer's stream passes it, the standbys are told to forget it:
//! they do not know what this node hands out, and would refuse that consumer after a second failover. This node goes
//! on testing until the consumer has confirmed a position beyond the fork, as a stream may be only somebody's trial.

use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::Fork;
use slotguard_model::slot::{Slot, SlotState};
use slotguard_model::{Lsn, Moment};

use crate::gate::{Claim, Refusal};
use crate::handed_out::{self, Recipient};
use crate::timing::TICK;
use crate::world::{Fault, LogLine, World};
use crate::{slots, tags};

/// The fork that this primary tests the slot's consumer against.
pub fn tested_fork(world: &dyn World, local: &LocalSlot) -> Option<Fork> {
    slots::tested_fork(world, local).filter(|_| world.enabled() && !world.in_recovery())
}

/// A peek hands out the position of every change there is, so it counts only for an advance.
fn is_admitted(
    world: &dyn World,
    slot: &Slot,
    fork: Fork,
    role: u32,
    claim: Claim,
    position: Lsn,
) -> Result<bool, Refusal> {
    let has = |recipient| handed_out::includes(world, recipient, position).map_err(Refusal::TagUnreadable);
    Ok(!fork.is_passed(position)
        || has(Recipient::Stream(slot.name(), role))?
        || has(Recipient::Role(role))?
        || (claim == Claim::Advance && has(Recipient::Peek(slot.name(), role))?))
}

/// Returns the refusal that `slotguard.on_divergence = warning` has turned into a warning, if that is set.
fn refuse(
    world: &dyn World,
    slot: &Slot,
    fork: Fork,
    claim: Claim,
    position: Lsn,
) -> Result<Option<Refusal>, Refusal> {
    let refusal =
        Refusal::Diverged { slot: slot.name(), claim, position, fork, confirmed: slot.state.confirmed };
    if world.refuses_divergence() {
        return Err(refusal);
    }
    warn_if_failed(world, forget_fork(world, slot));
    Ok(Some(refusal))
}

/// A consumer with this role asks to start at `position`, or to advance the slot to it. Returns a warning, if there is one.
pub fn check(
    world: &dyn World,
    local: &LocalSlot,
    role: u32,
    claim: Claim,
    position: Lsn,
) -> Result<Option<Refusal>, Refusal> {
    // This is how people say "as far as possible".
    let is_no_position = claim == Claim::Advance && position == Lsn::MAX;
    let Some(fork) = tested_fork(world, local).filter(|_| !is_no_position) else { return Ok(None) };
    // The consumer has confirmed while nobody was watching, with slotguard switched off or not loaded.
    if slots::open_fork(world, local).is_none() && fork.is_passed(local.state().confirmed) {
        warn_if_failed(world, forget_fork(world, &local.slot));
        return Ok(None);
    }
    let outcome = is_admitted(world, &local.slot, fork, role, claim, position).and_then(|is_admitted| {
        if is_admitted { Ok(None) } else { refuse(world, &local.slot, fork, claim, position) }
    });
    outcome.inspect_err(|_| {
        handed_out::note_refused(world, &local.slot, position);
        undo_two_phase(world, &local.slot, position);
    })
}

/// The refused command may have switched two_phase on, at its own bad position.
fn undo_two_phase(world: &dyn World, slot: &Slot, start: Lsn) {
    if slot.state.two_phase && slot.state.two_phase_at == start && start > slot.state.confirmed {
        world.change_slot(slot, &mut |slot| {
            (slot.state.two_phase, slot.state.two_phase_at) = (false, Lsn::NONE)
        });
        world.save_slot(slot).unwrap_or_else(|fault| world.report(&fault));
    }
}

/// The position up to which this process may decode from `local` before it must call [`pass_fork`]. Up to there a
/// consumer needs nothing to be written.
pub fn free_until(world: &dyn World, local: &LocalSlot) -> Lsn {
    let at_fork = slots::open_fork(world, local).filter(|_| !world.in_recovery());
    at_fork.map_or(Lsn::MAX, |fork| fork.lsn)
}

/// This process is about to decode past the fork. From here on the slot's position may be one of this timeline,
/// and the tag must say that the slot is this node's.
///
/// `is_consumer`: it is not somebody who only peeks. It gets nothing more until `gate::recorded` says that the
/// standbys have been told to forget the fork. After an error it must wait, and call again: they would not be told.
pub fn pass_fork(world: &dyn World, slot: &Slot, is_consumer: bool) -> Result<(), Fault> {
    let written = tags::adopt(world, slot, |tag| {
        tag.unconfirmed = tag.fork.take_if(|_| is_consumer).or(tag.unconfirmed).filter(|_| world.enabled());
    });
    if written.is_err() && is_consumer && slots::is_guarded(world, &slots::with_tag(world, *slot)) {
        return written;
    }
    warn_if_failed(world, written);
    Ok(())
}

/// From now on any position is admitted.
pub fn forget_fork(world: &dyn World, slot: &Slot) -> Result<(), Fault> {
    tags::adopt(world, slot, |tag| (tag.fork, tag.unconfirmed) = (None, None))
}

/// An SQL function has moved the slot, to a position that was admitted or that it has decoded up to.
pub fn note_moved(world: &dyn World, local: &LocalSlot) {
    if tested_fork(world, local).is_some_and(|fork| fork.is_passed(local.state().confirmed)) {
        warn_if_failed(world, forget_fork(world, &local.slot));
    }
}

/// `copy` has just been made from a slot whose consumer was tested against `fork`.
pub fn inherit_fork(world: &dyn World, copy: &Slot, fork: Fork) -> Result<(), Fault> {
    tags::update(world, copy, |tag| tag.fork = Some(fork))
}

fn warn_if_failed(world: &dyn World, outcome: Result<(), Fault>) {
    outcome.unwrap_or_else(|fault| world.log(LogLine::warning(format!("slotguard: {fault}"))));
}

/// What a walsender knows of a stream whose client has yet to confirm a position beyond the fork.
///
/// The server has no hook before it takes in a confirmation, so a bad one is undone. That is possible only while the
/// slot's restart_lsn and catalog_xmin stay where they are, which the caller must see to.
#[derive(Clone, Copy, Debug)]
pub struct Probation {
    pub fork: Fork,
    role: u32,
    /// The slot's position when it was last known to be good.
    confirmed: Lsn,
    /// The highest position that a client could make of what it has been sent.
    sent: Lsn,
    messages: usize,
    /// A confirmation that was undone, though it may have been good.
    doubted: Option<Lsn>,
    /// The client has passed, and this is when the tag could last not be told of that.
    unwritten_at: Option<Moment>,
}

pub enum Verdict {
    Undecided,
    /// The fork is forgotten. There may be a warning.
    Passed(Option<Refusal>),
}

impl Probation {
    pub fn begin(world: &dyn World, local: &LocalSlot, role: u32) -> Option<Probation> {
        let (fork, confirmed) = (tested_fork(world, local)?, local.state().confirmed);
        world.per_slot()[local.slot.index].set_judged(&local.slot, confirmed);
        Some(Probation {
            fork,
            role,
            confirmed,
            sent: confirmed,
            messages: 0,
            doubted: None,
            unwritten_at: None,
        })
    }

    /// The client is being sent `length` bytes for `position`. Some add the two up.
    pub fn note_sent(&mut self, position: Lsn, length: usize) {
        self.sent = self.sent.max(Lsn(position.0 + length as u64 + 1));
        self.messages += usize::from(self.fork.is_passed(position));
    }

    /// No socket holds so many messages, so the client is reading. Its first ones would soon be forgotten.
    pub fn has_read_much(&self) -> bool {
        self.messages >= handed_out::REMEMBERED / 2
    }

    /// While the tag has the fork, what the client is sent must go on being remembered.
    fn pass(&mut self, world: &dyn World, slot: &Slot) -> Verdict {
        self.unwritten_at = Some(world.now());
        let forgotten = forget_fork(world, slot).inspect_err(|fault| world.report(fault));
        forgotten.map_or(Verdict::Undecided, |()| Verdict::Passed(None))
    }

    /// Judges the position that the client has confirmed, which `slot` has now.
    ///
    /// Clients make their own positions of what they get, in more ways than can be known. But a late confirmation
    /// from the old timeline is one position, and a client that reads on confirms a higher one.
    pub fn judge(&mut self, world: &dyn World, slot: &Slot) -> Result<Verdict, Refusal> {
        if let Some(at) = self.unwritten_at {
            return Ok(if world.since(at) < TICK { Verdict::Undecided } else { self.pass(world, slot) });
        }
        let position = slot.state.confirmed;
        if !self.has_read_much() && (position <= self.confirmed || !self.fork.is_passed(position)) {
            if std::mem::replace(&mut self.confirmed, position) != position {
                world.per_slot()[slot.index].set_judged(slot, position);
            }
            return Ok(Verdict::Undecided);
        }
        let was_sent = position <= self.sent;
        let reads_on = was_sent && (self.has_read_much() || self.doubted.is_some_and(|last| last < position));
        // An operator may have accepted the position meanwhile.
        let is_tested = tested_fork(world, &slots::with_tag(world, *slot)).is_some();
        let outcome = match is_admitted(world, slot, self.fork, self.role, Claim::Confirmation, position) {
            Ok(is_admitted) if is_admitted || reads_on || !is_tested => return Ok(self.pass(world, slot)),
            Ok(_) if was_sent => Ok(Verdict::Undecided),
            Ok(_) => {
                let before = Slot { state: SlotState { confirmed: self.confirmed, ..slot.state }, ..*slot };
                refuse(world, &before, self.fork, Claim::Confirmation, position).map(Verdict::Passed)
            }
            Err(refusal) => Err(refusal),
        };
        if !matches!(outcome, Ok(Verdict::Passed(_))) {
            self.doubted = Some(position);
            world.change_slot(slot, &mut |slot| slot.state.confirmed = self.confirmed);
        }
        outcome
    }
}
