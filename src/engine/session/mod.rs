//! One consumer's process, as a state machine. Its caller reports what the client asks for and what the server is about
//! to decode or send, and carries out the answer: go on, sleep, or raise an error.
//!
//! Its part of the safety argument: nothing that depends on a WAL record leaves the server before that record is decoded,
//! not even its position in a keepalive. So [`Session::before_record`] closes every way out at once. In this order:
//!
//! 1. Once, [`gate`] must find the slot final, [`divergence`] the consumer's position good, and the node not in doubt.
//! 2. Before the first record beyond the slot's fork, its tag must say that the fork has been passed.
//! 3. The standbys must have a record of the slot as it is now, and so of step 2.
//! 4. The standbys must have flushed the WAL record itself: see [`barrier`].
//!
//! Decoding looks ahead in one way: it leaves out the changes of a transaction that pg_xact shows as rolled back. So before
//! the PREPARE of such a one is sent, the caller asks in the same way for the end of the WAL.
//!
//! A stream on a standby waits for its primary's word instead ([`serving`](crate::serving)). If its node is promoted, it
//! begins at step 1.

pub mod barrier;
pub mod commands;
mod functions;
mod stream;

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use slotguard_model::claim::Grant;
use slotguard_model::command::Call;
use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::{Failovers, Fork};
use slotguard_model::lease::Doubt;
use slotguard_model::slot::Slot;
use slotguard_model::{Lsn, Moment, Name};

use self::barrier::{Awaited, Wait};
use crate::divergence::{self, ConfirmationCheck, Request};
use crate::gate::{self, Refusal};
use crate::handed_out::{self, Recipient};
use crate::serving::Served;
use crate::world::Editor;
use crate::{ask, slots, tags};

/// Under load a standby that has claimed a slot hears of the barrier this often. To wake for each commit would cost the
/// primary about as much as to decode it.
const ANNOUNCE_EVERY: Duration = Duration::from_millis(20);

/// The standbys that may be promoted with no loss, and whether this primary was one of them.
pub trait Members {
    /// How far every member has flushed. At most the end of the WAL, as a standby may become a member at any time.
    fn members_flushed(&self) -> Lsn;
    fn has_members(&self) -> bool;
    /// The end of the first record of the members that this primary has logged since it started.
    fn members_logged(&self) -> Option<Lsn>;
    fn failover(&self) -> Failover;
    fn failovers(&self) -> Failovers;
    /// Returns once this primary is no longer [`Failover::Voting`], if the caller can wait for that.
    fn await_votes(&self);
}

/// Whether this primary has all that consumers have received from the one before it.
#[derive(Clone, Copy, Debug)]
pub enum Failover {
    NotJudged,
    /// It has, or an operator has accepted the failover, or there was none.
    Covered,
    /// The other standbys' votes may yet cover it. This is the doubt that it is in otherwise.
    Voting(Doubt),
    InDoubt(Doubt),
}

/// The standbys that `slotguard.barrier` names.
pub trait Standbys {
    /// How far their quorum has flushed. None if the setting has no list.
    fn listed_flushed(&self) -> Option<Lsn>;
    /// How far all connected standbys have flushed, listed or not.
    fn connected_flushed(&self) -> Lsn;
    fn barrier_timeout(&self) -> Option<Duration>;
    /// That timeout has passed for some consumer, and the quorum has not caught up since.
    fn has_timed_out(&self) -> bool;
}

/// The process that the session runs in.
pub trait Backend {
    /// The role that positions are handed out to.
    fn role(&self) -> u32;
    /// The slot that this process has acquired.
    fn my_slot(&self) -> Option<Slot>;
    /// Its confirmed_flush. This takes no lock.
    fn my_confirmed(&self) -> Option<Lsn>;
    /// Keeps the client's next confirmation from moving that slot's restart_lsn and catalog_xmin.
    fn forget_candidates(&self);
    /// Grows whenever this process reads a new value of one of slotguard's settings.
    fn settings_generation(&self) -> u64;
    /// Sends the client a refusal as a mere warning, for `slotguard.on_divergence = warning`.
    fn warn(&self, refusal: Refusal);
}

/// A node, as a consumer's process sees it.
pub trait Host: Editor + Members + Standbys + Backend {}

impl<T: Editor + Members + Standbys + Backend> Host for T {}

/// Why this process decodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Purpose {
    /// To find a new slot's start, which hands out nothing.
    Creation,
    /// To look at changes and leave the slot where it is. Anybody may, so this says nothing of the slot's consumer.
    #[default]
    Peek,
    /// For an advance that no hook has seen, so that its target is not known.
    UnseenAdvance,
    /// For an SQL function that moves the slot.
    Function,
    Stream,
    /// For a standby that has claimed the slot, and serves its consumer.
    Claim,
}

/// What is to be done about the record that the server has read. After `Wait` and `Rest`, the caller asks again.
#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Decode,
    /// For a claim: tell the standby that the barrier has passed this position, and decode with no output.
    Announce(Lsn),
    /// The client has ended the stream, and must not get the record.
    Skip,
    Wait(Awaited),
    Rest(Duration),
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Session {
    /// The SQL function that has been called, until it decodes or returns.
    call: Option<Call>,
    /// The fork of the slot that is being copied.
    source_fork: Option<Fork>,
    purpose: Purpose,
    /// The slot's place in the server's array.
    place: usize,
    /// The slot's position when the gate let this process in. The consumer has all that precedes it.
    resumed_at: Lsn,
    /// The slot's fork, until its tag says that decoding has passed that.
    open_fork: Option<Lsn>,
    /// Records that end at or before this may be decoded, while `stamp` is current.
    clear_to: Lsn,
    /// The [`Session::current_stamp`] under which the slot was found to be guarded and recorded, or not guarded.
    stamp: Option<(u64, u64, Lsn)>,
    /// Set while a stream's client has yet to confirm a position beyond the fork.
    check: Option<ConfirmationCheck>,
    /// Where a stream's client has asked to start, while it waits for the votes that cover this node.
    unvouched: Option<Lsn>,
    /// Set while this standby streams from a copy.
    served: Option<Served>,
    /// What a claim's standby was last granted, and when it was last told of the barrier.
    grant: Option<Grant>,
    announced_at: Option<Moment>,
    /// The highest position that a keepalive may carry, if there is a limit.
    keepalive_limit: Option<Lsn>,
    sends_no_keepalives: bool,
    /// The client has sent CopyDone.
    client_is_done: bool,
    /// The last two positions that were remembered. Many messages in a row carry the same.
    recent: [Option<(Recipient, Lsn)>; 2],
    /// What this process decodes is a trial: see [`divergence`].
    is_trial: bool,
    /// Tells the positions of this process's trials from all others. Zero before the first.
    key: u64,
}

/// Has `status` show that the consumer of the slot `name` has been refused, if it has.
fn show<T>(node: &dyn Host, name: Name, outcome: Result<T, Refusal>) -> Result<T, Refusal> {
    if let Err(refusal) = &outcome
        && let Some(slot) = node.find_slot(&name)
    {
        let place = &node.per_slot()[slot.index];
        place.was_diverged.set(matches!(refusal, Refusal::Diverged { .. }));
        place.set_refused(name, Some(node.time_of_day()));
    }
    outcome
}

/// A held slot has no plugin that could be loaded, so the server fails before its consumer comes to the gate.
fn check_held(node: &dyn Host, name: Name) -> Result<(), Refusal> {
    show(node, name, gate::check_taken_over(node, name, false))
}

/// [`check_held`], once the server has failed at the slot. That may have been let go since.
pub fn check_failed_start(node: &dyn Host, name: Name) -> Result<(), Refusal> {
    check_held(node, name)?;
    let was_early = !node.in_recovery() && node.my_slot().is_some_and(|slot| gate::was_replaced(node, &slot));
    if was_early { Err(Refusal::NotTakenOver(name)) } else { Ok(()) }
}

fn awaits_votes(node: &dyn Host) -> bool {
    node.refuses_divergence() && matches!(node.failover(), Failover::Voting(_))
}

/// This process is about to read, move or create the guarded slot `name`, on a primary.
fn check_doubt(node: &dyn Host, name: Name) -> Result<(), Refusal> {
    if node.refuses_divergence() {
        node.await_votes();
    }
    match node.failover() {
        Failover::Covered => {}
        Failover::NotJudged => return Err(Refusal::NotTakenOver(name)),
        Failover::Voting(doubt) | Failover::InDoubt(doubt) if node.refuses_divergence() => {
            return Err(Refusal::InDoubt(doubt));
        }
        Failover::Voting(doubt) | Failover::InDoubt(doubt) => node.warn(Refusal::InDoubt(doubt)),
    }
    Ok(())
}

/// This process is about to hand out the snapshot of the new slot `name`, which is not guarded. A node that is not covered
/// has no members to wait for, and another may yet be covered without its rows.
pub fn check_snapshot(node: &dyn Host, name: Name) -> Result<(), Refusal> {
    if node.enabled() && !node.in_recovery() { check_doubt(node, name) } else { Ok(()) }
}

impl Session {
    /// The rest of step 1, for a slot that the gate has let through. `asked`: the position that the client comes with.
    fn admit(
        &mut self,
        node: &dyn Host,
        local: &LocalSlot,
        asked: Option<(Request, Lsn)>,
    ) -> Result<(), Refusal> {
        let name = local.slot.name();
        let is_protected = !node.in_recovery() && slots::is_guarded(node, local);
        let test = |local: &LocalSlot| match asked {
            Some((request, position)) => {
                show(node, name, divergence::check(node, local, request, position, self.key))
            }
            None => Ok(()),
        };
        // The votes decide how strictly a position is tested.
        let is_early = is_protected && awaits_votes(node);
        if !is_early
            || asked.is_some_and(|(request, position)| divergence::is_urgent(node, local, request, position))
        {
            test(local)?;
        }
        // A stream's client is answered and kept alive meanwhile, as it is at the barrier.
        let unvouched =
            asked.filter(|_| is_early && self.purpose == Purpose::Stream).map(|(_, position)| position);
        if is_early && unvouched.is_none() {
            node.await_votes();
            test(&gate::read_tag(node, local.slot)?)?;
        }
        self.unvouched = unvouched;
        if is_protected && unvouched.is_none() {
            show(node, name, check_doubt(node, name))?;
        }
        if self.is_consumer() && unvouched.is_none() {
            node.per_slot()[local.slot.index].set_refused(name, None);
        }
        let has_no_position = match asked {
            Some((Request::Start, position)) => position.0 <= 1,
            _ => self.purpose == Purpose::Peek,
        };
        self.is_trial = has_no_position && divergence::is_in_question(node, local);
        if self.is_trial && self.key == 0 {
            self.key = node.random()? | 1;
        }
        if self.is_streaming() {
            self.check = ConfirmationCheck::begin(node, local, self.is_trial, self.key);
            // The first keepalive carries the slot's own position, which for a new slot the standbys may lack.
            self.keepalive_limit = is_protected.then(|| barrier::cleared(node));
        }
        (self.place, self.resumed_at, self.stamp) = (local.slot.index, local.state().confirmed, None);
        self.open_fork = divergence::open_fork(node, local);
        Ok(())
    }

    /// Changes with anything that decides whether the slot is guarded and recorded, or what its barrier is.
    fn current_stamp(&self, node: &dyn Host) -> Option<(u64, u64, Lsn)> {
        let place = &node.per_slot()[self.place];
        let epoch = node.shared().epoch.load(Relaxed) + node.settings_generation();
        Some((epoch, place.digest.load(Relaxed), place.digest_lsn.get()))
    }

    fn is_consumer(&self) -> bool {
        self.purpose == Purpose::Function || self.is_streaming()
    }

    /// The server has read its first record for `slot`, which this process has acquired. Returns whether each message
    /// must be shown to [`Session::on_output`].
    pub fn begin_decoding(
        &mut self,
        node: &dyn Host,
        slot: Slot,
        is_fast_forward: bool,
    ) -> Result<bool, Refusal> {
        if self.is_streaming() {
            return Ok(self.served.is_some() || self.check.is_some());
        }
        // A client that peeks may confirm by getting the changes up to its position, and dropping them.
        let target;
        (self.purpose, target) = match self.call.take() {
            _ if slot.state.is_creating() => (Purpose::Creation, None),
            Some(Call::Get(name, to)) if name == slot.name() => (Purpose::Function, to),
            Some(Call::Advance(name, to)) if name == slot.name() => (Purpose::Function, Some(to)),
            _ if is_fast_forward => (Purpose::UnseenAdvance, None),
            _ => (Purpose::Peek, None),
        };
        let local = show(node, slot.name(), gate::check_slot(node, slot, false))?;
        self.admit(node, &local, target.map(|to| (Request::Advance, to)))?;
        if self.purpose == Purpose::Creation {
            tags::give_to_new(node, &local);
        }
        Ok(self.purpose == Purpose::Peek && divergence::tested_fork(node, &local).is_some())
    }

    /// How far records may be decoded with no call of [`Session::before_record`], while `Shared::epoch` and the settings
    /// stay as they are.
    pub fn unchecked_until(&self, node: &dyn Host) -> Option<Lsn> {
        (self.check.is_none() && self.served.is_none() && self.stamp == self.current_stamp(node))
            .then_some(self.clear_to)
    }

    /// The server is about to decode the record that ends at `end`. `wait` is the same for each call for that record.
    pub fn before_record(&mut self, node: &dyn Host, wait: &mut Wait, end: Lsn) -> Result<Step, Refusal> {
        self.check_confirmation(node)?;
        if end <= self.clear_to && self.stamp == self.current_stamp(node) {
            return Ok(Step::Decode);
        }
        if self.client_is_done {
            // The server will count the record as sent all the same.
            self.sends_no_keepalives = true;
            return Ok(Step::Skip);
        }
        if let Some(served) = self.served {
            (self.clear_to, self.stamp) = (served.cleared(node), self.current_stamp(node));
            if end <= self.clear_to {
                return Ok(Step::Decode);
            }
            if node.in_recovery() || served.awaits_takeover(node) {
                return Ok(Step::Wait(Awaited::Primary(end)));
            }
            let slot = served.take_over(node)?;
            (self.served, *wait) = (None, Wait::new(node));
            let local = show(node, slot.name(), gate::check_slot(node, slot, false))?;
            self.admit(node, &local, Some((Request::Start, served.start)))?;
        }
        if let Some(start) = self.unvouched
            && let Some(slot) = node.my_slot()
        {
            if !awaits_votes(node) {
                self.admit(node, &gate::read_tag(node, slot)?, Some((Request::Start, start)))?;
            }
            if self.unvouched.is_some() {
                return Ok(Step::Wait(Awaited::Votes));
            }
            *wait = Wait::new(node);
        }
        if let Some(rest) = self.announced_at.take().and_then(|at| ANNOUNCE_EVERY.checked_sub(node.since(at)))
        {
            return Ok(Step::Rest(rest));
        }
        let Some(slot) = node.my_slot() else { return Ok(Step::Decode) };
        if self.purpose == Purpose::UnseenAdvance && self.open_fork.is_some_and(|fork| end > fork) {
            let local = gate::read_tag(node, slot)?;
            show(node, slot.name(), divergence::check(node, &local, Request::Advance, end, self.key))?;
        }
        Ok(self.await_standbys(node, wait, slot, end).unwrap_or_else(Step::Wait))
    }

    /// Steps 2 to 4.
    fn await_standbys(
        &mut self,
        node: &dyn Host,
        wait: &mut Wait,
        slot: Slot,
        end: Lsn,
    ) -> Result<Step, Awaited> {
        if self.open_fork.is_some_and(|fork| end > fork) {
            divergence::pass_fork(node, &slot, self.is_consumer(), self.is_trial).map_err(Awaited::Tag)?;
            // A wait for the disk does not count toward barrier_timeout.
            (self.open_fork, self.stamp, *wait) = (None, None, Wait::new(node));
        }
        let now = self.current_stamp(node);
        if self.stamp != now {
            self.clear_to = if self.purpose == Purpose::Creation {
                // The reply that tells of the new slot waits for its record instead.
                ask::hurry(node);
                Lsn::MAX
            } else if node.in_recovery() {
                Lsn::MAX
            } else {
                let local = gate::read_tag(node, slot).map_err(Awaited::Tag)?;
                if slots::is_guarded(node, &local) {
                    wait.for_record_of(node, &local)?;
                    self.resumed_at
                } else if barrier::may_be_counted_on(node, &local) {
                    return barrier::for_members(node, end).map(|_| Step::Decode);
                } else {
                    Lsn::MAX
                }
            };
            // The standbys have the slot's record, and so its position.
            (self.stamp, self.keepalive_limit) = (now, None);
        }
        if end > self.clear_to {
            self.clear_to = wait.for_wal(node, end)?;
        }
        self.clear_to = self.clear_to.min(self.open_fork.unwrap_or(Lsn::MAX));
        if self.grant.is_none_or(|grant| grant.fork.is_some()) {
            return Ok(Step::Decode);
        }
        self.announced_at = Some(node.now());
        Ok(Step::Announce(self.clear_to))
    }

    /// The server has freed its decoding context. The slot has been made, or has moved.
    pub fn end_decoding(&self, node: &dyn Host) {
        match (self.purpose != Purpose::Creation).then(|| node.my_slot()).flatten() {
            Some(slot) => ask::note_moved(node, slot.index),
            None => ask::hurry(node),
        }
    }

    /// The client is about to be told where the WAL ends, or where a new slot starts.
    pub fn tell_position(&mut self, node: &dyn Host, position: Lsn) {
        if handed_out::is_wanted(node) {
            self.hand_out(node, Recipient::Role(node.role()), position);
        }
    }

    /// If the position cannot be stored, a client that comes back with it is refused.
    fn hand_out(&mut self, node: &dyn Host, recipient: Recipient, position: Lsn) {
        let new = Some((recipient, position));
        if !self.recent.contains(&new)
            && let Err(fault) = handed_out::remember(node, recipient, position)
        {
            node.report(&fault);
        } else if self.recent[0] != new {
            self.recent = [new, self.recent[0]];
        }
    }
}
