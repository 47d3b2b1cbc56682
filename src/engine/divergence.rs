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
//!
//! The test is as strict as the [`Risk`] asks. After a switchover no position can be of the old timeline. After a covered
//! failover no stream's can, so the role does not matter, and nor does what a client adds to what it was sent.
//!
//! After an accept a diverged consumer is likely, and one old position in ten can be a new one too. So a peek, and a stream
//! whose client names no position, are then *trials*. What a trial is sent counts for its own process alone, and the standbys
//! keep the fork. A client that starts at a position which is admitted has shown that it has not diverged.
//!
//! | The position comes as | It is tested |
//! |---|---|
//! | the start of START_REPLICATION | before the stream begins |
//! | the target of `pg_replication_slot_advance` | in a wrapper of that function. Where that could not be installed, at the first record beyond the fork |
//! | a confirmation in a stream | after the server has taken it in, as there is no hook before. A bad one is undone. Until a good one comes, the slot's `restart_lsn` and `catalog_xmin` are kept from moving, so that it can be |
//!
//! Unless the failover was a switchover or covered:
//!
//! | The position | Is |
//! |---|---|
//! | at or below the fork, `0/0` too, or less than 32 bytes beyond it, where no commit can lie | admitted |
//! | one that this node has streamed to the same role from this slot, in a message or a keepalive | admitted |
//! | one that the same role has seen in a peek at this slot | admitted as the target of an advance |
//! | one that this node has given the same role: by `pg_current_wal_lsn()`, `pg_current_wal_insert_lsn()`, `pg_current_wal_flush_lsn()` or `IDENTIFY_SYSTEM`, or as the start of a new slot | admitted, if the role may use slots |
//! | one of those plus one | admitted |
//! | `FFFFFFFF/FFFFFFFF`, as the target of an advance | admitted |
//! | any other, as a start or the target of an advance | refused, with SQLSTATE 55000 |
//! | any other, as a confirmation within what the stream has sent | undone with no error. If the client then confirms a higher one, it is reading on, and that one is admitted |
//! | any other, as a confirmation beyond what the stream has sent | undone, and the stream ends with that error |
//!
//! While votes may yet cover the node, a start or an advance waits for them, and a confirmation is undone with no error.
//! A position that was refused while it lay beyond the end of the WAL stays refused, even if a function such as
//! `pg_current_wal_lsn()` later returns that very position.

use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::{self, Fork, Risk};
use slotguard_model::slot::{Slot, SlotState};
use slotguard_model::{Lsn, Moment, Name};

use crate::gate::{self, Refusal};
use crate::handed_out::{self, Recipient};
use crate::session::{Failover, Host};
use crate::timing::TICK;
use crate::world::{Editor, Fault, LogLine, Observer};
use crate::{slots, tags};

/// How a consumer comes with a position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Start,
    Advance,
    Confirmation,
}

/// The fork that this primary tests the slot's consumer against.
pub fn tested_fork(world: &dyn Observer, local: &LocalSlot) -> Option<Fork> {
    if world.enabled() && !world.in_recovery() { slots::tested_fork(local) } else { None }
}

/// The position up to which this process may decode from `local` before it must call [`pass_fork`]. Up to there a
/// consumer needs nothing to be written.
pub(crate) fn open_fork(world: &dyn Observer, local: &LocalSlot) -> Option<Lsn> {
    if world.in_recovery() { None } else { slots::open_fork(local).map(|fork| fork.lsn) }
}

fn risk(node: &dyn Host, fork: Fork) -> Risk {
    match (node.failovers().risk(fork), node.failover()) {
        (risk, Failover::Covered) | (risk @ Risk::Likely, _) => risk,
        _ => Risk::Unknown,
    }
}

/// Whether an operator has accepted the failover that the slot's consumer is tested against, or a later one.
pub(crate) fn is_in_question(node: &dyn Host, local: &LocalSlot) -> bool {
    tested_fork(node, local).is_some_and(|fork| risk(node, fork) == Risk::Likely) && !node.skips("trials")
}

/// `key` is that of this process's trials, or zero. A peek hands out the position of every change there is, so it counts only for an advance.
fn is_admitted(
    node: &dyn Host,
    slot: &Slot,
    fork: Fork,
    request: Request,
    position: Lsn,
    key: u64,
) -> Result<bool, Fault> {
    let (name, risk) = (slot.name(), risk(node, fork));
    if is_unwritten(node, slot, request, position) {
        return Ok(false);
    } else if !fork.is_passed(position) || risk == Risk::None {
        return Ok(true);
    }
    let has = |recipient| handed_out::includes(node, recipient, position);
    let is_lenient = matches!(risk, Risk::None | Risk::Queries);
    for role in if is_lenient { handed_out::roles(node, &name)? } else { [node.role()].into() } {
        let stream = Recipient::Stream(name, role);
        if if is_lenient { handed_out::reaches(node, stream, position)? } else { has(stream)? }
            || has(Recipient::Role(role))?
            || (request == Request::Advance && has(Recipient::Peek(name, role))?)
        {
            return Ok(true);
        }
    }
    Ok(key != 0 && has(Recipient::Trial(name, key))?)
}

/// Whether a consumer asks to start beyond the end of the WAL, and beyond all that it has confirmed. The server would wait
/// until the WAL got there, and send nothing of what came before.
fn is_unwritten(node: &dyn Host, slot: &Slot, request: Request, position: Lsn) -> bool {
    let is_beyond = |end: Lsn| fork::is_beyond(position, end.max(slot.state.confirmed));
    request == Request::Start && is_beyond(node.end_of_wal()) && is_beyond(node.end_of_records())
}

/// Whether the command that asks to start at `start` has switched two_phase on, at that position.
fn has_switched_two_phase(slot: &Slot, start: Lsn) -> bool {
    slot.state.two_phase && slot.state.two_phase_at == start && start > slot.state.confirmed
}

/// Whether a position must be tested at once, though votes may yet make the test more lenient. The WAL may get to it
/// meanwhile, or its client may leave it behind in the slot.
pub(crate) fn is_urgent(node: &dyn Host, local: &LocalSlot, request: Request, position: Lsn) -> bool {
    is_unwritten(node, &local.slot, request, position) || has_switched_two_phase(&local.slot, position)
}

/// A consumer has come from WAL that this primary has never had: it has been set back, or the consumer has another's
/// position. That is a fork like any other, so the consumer is still refused once the WAL has got there.
fn note_unwritten(node: &dyn Host, local: &LocalSlot, known: Option<Fork>) -> Result<Fork, Fault> {
    let (lsn, timeline) = (known.map_or(node.end_of_wal(), |fork| fork.lsn), node.timeline());
    let fork = Fork { lsn, from: timeline, to: timeline };
    tags::adopt(node, &local.slot, |tag| (tag.fork, tag.unconfirmed) = (Some(fork), None))?;
    node.shared().takeover.all_forks_passed.set(false);
    Ok(fork)
}

/// With `slotguard.on_divergence = warning`, this only warns, and the fork is forgotten.
fn refuse(node: &dyn Host, slot: &Slot, fork: Fork, request: Request, position: Lsn) -> Result<(), Refusal> {
    let refusal =
        Refusal::Diverged { slot: slot.name(), request, position, fork, confirmed: slot.state.confirmed };
    if node.refuses_divergence() {
        return Err(refusal);
    }
    warn_if_failed(node, forget_fork(node, slot));
    node.warn(refusal);
    Ok(())
}

/// A consumer asks to start at `position`, or to advance the slot to it.
pub(crate) fn check(
    node: &dyn Host,
    local: &LocalSlot,
    request: Request,
    position: Lsn,
    key: u64,
) -> Result<(), Refusal> {
    // The consumer may have confirmed while nobody was watching, with slotguard switched off or not loaded.
    let is_confirmed =
        |fork: &mut Fork| slots::open_fork(local).is_none() && fork.is_passed(local.state().confirmed);
    let mut tested = tested_fork(node, local);
    if tested.take_if(is_confirmed).is_some() {
        warn_if_failed(node, forget_fork(node, &local.slot));
    }
    let Some(fork) = tested else {
        if node.in_recovery()
            || !is_unwritten(node, &local.slot, request, position)
            || !slots::is_guarded(node, local)
        {
            return Ok(());
        }
        let outcome = refuse(node, &local.slot, note_unwritten(node, local, None)?, request, position);
        return outcome.inspect_err(|_| undo(node, &local.slot, position));
    };
    // This is how people say "as far as possible".
    if request == Request::Advance && position == Lsn::MAX {
        return Ok(());
    }
    let outcome = match is_admitted(node, &local.slot, fork, request, position, key) {
        Ok(true) => Ok(()),
        Ok(false) => {
            // Also if the votes that make the test lenient have yet to come.
            if matches!(node.failovers().risk(fork), Risk::None | Risk::Queries)
                && is_unwritten(node, &local.slot, request, position)
            {
                note_unwritten(node, local, Some(fork))?;
            }
            refuse(node, &local.slot, fork, request, position)
        }
        Err(fault) => Err(fault.into()),
    };
    outcome.inspect_err(|_| undo(node, &local.slot, position))
}

/// A consumer has been refused at `start`. Its command may have switched two_phase on, at that bad position.
fn undo(world: &dyn Editor, slot: &Slot, start: Lsn) {
    handed_out::note_refused(world, slot, start);
    if has_switched_two_phase(slot, start) {
        world.change_slot(slot, &mut |slot| {
            (slot.state.two_phase, slot.state.two_phase_at) = (false, Lsn::NONE)
        });
        world.save_slot(slot).unwrap_or_else(|fault| world.report(&fault));
    }
}

/// This process is about to decode past the fork. From here on the slot's position may be one of this timeline,
/// and the tag must say that the slot is this node's.
///
/// `is_consumer`: it is not somebody who only peeks. It gets nothing more until `gate::recorded` says that the
/// standbys have been told to forget the fork. After an error it must wait, and call again: they would not be told.
pub(crate) fn pass_fork(
    world: &dyn Editor,
    slot: &Slot,
    is_consumer: bool,
    is_trial: bool,
) -> Result<(), Fault> {
    let written = tags::adopt(world, slot, |tag| {
        if is_consumer && !is_trial {
            tag.unconfirmed = tag.fork.take().or(tag.unconfirmed);
        }
        if !world.enabled() {
            tag.unconfirmed = None;
        }
    });
    if written.is_err() && is_consumer && slots::is_guarded(world, &slots::with_tag(world, *slot)) {
        return written;
    }
    warn_if_failed(world, written);
    Ok(())
}

/// From now on any position is admitted.
pub fn forget_fork(world: &dyn Editor, slot: &Slot) -> Result<(), Fault> {
    tags::adopt(world, slot, |tag| (tag.fork, tag.unconfirmed) = (None, None))
}

/// An SQL function has moved the slot, to a position that was admitted or that it has decoded up to.
pub(crate) fn note_moved(world: &dyn Editor, local: &LocalSlot) {
    if tested_fork(world, local).is_some_and(|fork| fork.is_passed(local.state().confirmed)) {
        warn_if_failed(world, forget_fork(world, &local.slot));
    }
}

/// `copy` has just been made from `source`, whose consumer was tested against `fork`. With no fork the copy would admit
/// any position, so it is dropped if its tag cannot be written.
pub(crate) fn inherit_fork(world: &dyn Editor, source: &Name, copy: &Slot, fork: Fork) -> Result<(), Fault> {
    // That consumer may have passed the fork in time for the copy to get its position.
    let has_passed = |source| gate::read_tag(world, source).is_ok_and(|it| tested_fork(world, &it).is_none());
    if fork.is_passed(copy.state.confirmed) && world.find_slot(source).is_some_and(has_passed) {
        return Ok(());
    }
    tags::update(world, copy, |tag| tag.fork = Some(fork))
        .inspect_err(|_| warn_if_failed(world, world.drop_slot(copy).map(drop)))
}

fn warn_if_failed(world: &dyn Observer, outcome: Result<(), Fault>) {
    outcome.unwrap_or_else(|fault| world.log(LogLine::warning(format!("slotguard: {fault}"))));
}

/// Tests what a stream's client confirms, until it has confirmed a good position beyond the fork.
///
/// The server has no hook before it takes in a confirmation, so a bad one is undone. That is possible only while the
/// slot's restart_lsn and catalog_xmin stay where they are, which the caller must see to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConfirmationCheck {
    pub fork: Fork,
    /// The slot's position when it was last known to be good.
    confirmed: Lsn,
    /// The highest position that a client could make of what it has been sent.
    sent: Lsn,
    /// How many messages from beyond the fork it has been sent.
    messages: usize,
    /// The last confirmation that was undone, though it may have been good.
    undone: Option<Lsn>,
    /// The client has passed, but the tag could not be written at this time.
    write_failed_at: Option<Moment>,
    is_trial: bool,
    key: u64,
    /// The failover was covered, so the client may come back with anything that it has made of its stream.
    pub is_lenient: bool,
}

impl ConfirmationCheck {
    pub fn begin(world: &dyn Host, local: &LocalSlot, is_trial: bool, key: u64) -> Option<ConfirmationCheck> {
        let (fork, confirmed) = (tested_fork(world, local)?, local.state().confirmed);
        world.per_slot()[local.slot.index].set_judged(&local.slot, confirmed);
        Some(ConfirmationCheck {
            fork,
            confirmed,
            sent: confirmed,
            messages: 0,
            undone: None,
            write_failed_at: None,
            is_trial,
            key,
            is_lenient: risk(world, fork) == Risk::Queries,
        })
    }

    /// The client is being sent `length` bytes for `position`. Some clients confirm the sum of the two.
    pub fn note_sent(&mut self, position: Lsn, length: usize) {
        self.sent = self.sent.max(Lsn(position.0 + length as u64 + 1));
        self.messages += usize::from(self.fork.is_passed(position));
    }

    /// Returns false if the tag still has the fork. What the client is sent must then go on being remembered.
    fn forget_fork(&mut self, world: &dyn Editor, slot: &Slot) -> bool {
        self.write_failed_at = Some(world.now());
        forget_fork(world, slot).inspect_err(|fault| world.report(fault)).is_ok()
    }

    /// Judges the position that the client has confirmed, which `slot` has now. Returns whether the check is over.
    ///
    /// Clients make their own positions of what they get, in more ways than can be known. But a late confirmation
    /// from the old timeline is one position, and a client that reads on confirms a higher one.
    ///
    /// `is_early`: the stream waits for votes, and its start has yet to be tested.
    pub fn has_passed(&mut self, node: &dyn Host, slot: &Slot, is_early: bool) -> Result<bool, Refusal> {
        if let Some(at) = self.write_failed_at {
            return Ok(node.since(at) >= TICK && self.forget_fork(node, slot));
        }
        let position = slot.state.confirmed;
        // No socket holds so many messages, so the client is reading. Its first positions would soon be forgotten.
        let has_read_much = self.messages >= handed_out::REMEMBERED / 2;
        let is_news = position > self.confirmed && self.fork.is_passed(position);
        // However much a trial reads, only a confirmation ends it.
        if !is_news && (self.is_trial || !has_read_much) {
            if std::mem::replace(&mut self.confirmed, position) != position {
                node.per_slot()[slot.index].set_judged(slot, position);
            }
            return Ok(false);
        }
        let was_sent = position <= self.sent;
        let is_good = || -> Result<bool, Fault> {
            Ok((was_sent && (has_read_much || self.undone.is_some_and(|last| last < position)))
                || is_admitted(node, slot, self.fork, Request::Confirmation, position, self.key)?
                // An operator may have accepted the position meanwhile.
                || tested_fork(node, &gate::read_tag(node, *slot)?).is_none())
        };
        let outcome = match is_good() {
            // A good one would end the test before the start has had it.
            _ if is_early => Ok(false),
            Ok(true) => return Ok(self.forget_fork(node, slot)),
            Ok(false) if was_sent => Ok(false),
            Ok(false) => {
                let before = Slot { state: SlotState { confirmed: self.confirmed, ..slot.state }, ..*slot };
                refuse(node, &before, self.fork, Request::Confirmation, position).map(|()| true)
            }
            Err(fault) => Err(fault.into()),
        };
        if !matches!(outcome, Ok(true)) {
            self.undone = Some(position);
            node.change_slot(slot, &mut |slot| slot.state.confirmed = self.confirmed);
        }
        outcome
    }
}
