//! A session in a walsender: its stream's start, messages, keepalives and confirmations.

use slotguard_model::Lsn;
use slotguard_model::claim::Grant;
use slotguard_model::copy::LocalSlot;
use slotguard_model::slot::Slot;

use super::barrier::{Awaited, Wait};
use super::{Host, Purpose, Session, show};
use crate::ask::{self, Ticket};
use crate::divergence::Request;
use crate::gate::{self, Refusal};
use crate::handed_out::Recipient;
use crate::serving::{self, Served};
use crate::slots;
use crate::timing::TICK;

impl Session {
    /// The client asks for a stream from `asked` on, and this process has acquired `slot`. `is_claim`: it is a standby.
    ///
    /// Returns the slot if it is a copy that this standby serves. The caller must then claim the primary's slot, and
    /// pass the grant to [`Session::serve`].
    pub fn start_stream(
        &mut self,
        node: &dyn Host,
        slot: Slot,
        asked: Lsn,
        is_claim: bool,
    ) -> Result<Option<LocalSlot>, Refusal> {
        let in_recovery = node.in_recovery();
        if is_claim && in_recovery {
            return Err(Refusal::ClaimOnStandby);
        }
        let may_serve = in_recovery && node.serves_on_standby();
        let local = show(node, slot.name(), gate::check_slot(node, slot, may_serve))?;
        if is_claim && !slots::is_guarded(node, &local) {
            return Err(Refusal::ClaimOfUnguarded(slot.name()));
        }
        let purpose = if is_claim { Purpose::Claim } else { Purpose::Stream };
        // A claim's first message is its grant.
        *self = Session {
            purpose,
            sends_no_keepalives: is_claim,
            recent: self.recent,
            key: self.key,
            ..Session::default()
        };
        if may_serve && local.is_recorded() {
            return serving::mark(node, &local).map(|()| Some(local));
        }
        self.admit(node, &local, Some((Request::Start, asked))).map(|()| None)
    }

    /// The primary has granted the first claim for the copy `local`. Returns where the stream starts.
    pub fn serve(
        &mut self,
        node: &dyn Host,
        local: &LocalSlot,
        asked: Lsn,
        grant: &Grant,
    ) -> Result<Lsn, Refusal> {
        let start = self.served.insert(Served::begin(node, local, asked, grant)?).start;
        // The server would set the horizon that is in force from the older one, until the follower has raised that too.
        if node.my_slot().is_some_and(|copy| copy.effective_catalog_xmin != copy.state.catalog_xmin) {
            Ticket::draw(node).wait(node, 10 * TICK);
        }
        Ok(start)
    }

    /// The stream from a copy, which must be told what its claim's primary says.
    pub fn served(&mut self) -> Option<&mut Served> {
        self.served.as_mut()
    }

    pub fn is_streaming(&self) -> bool {
        matches!(self.purpose, Purpose::Stream | Purpose::Claim)
    }

    /// The stream has started, and gets nothing until votes cover this node.
    pub fn awaits_votes(&self) -> bool {
        self.unvouched.is_some()
    }

    pub fn is_claim(&self) -> bool {
        self.purpose == Purpose::Claim
    }

    /// For a claim, before its first record: the grant to send. `is_two_phase`: the server's decoding context is.
    pub fn first_grant(&mut self, node: &dyn Host, slot: Slot, is_two_phase: bool) -> Result<Grant, Refusal> {
        let local = gate::read_tag(node, slot)?;
        self.sends_no_keepalives = false;
        Ok(*self.grant.insert(serving::grant(node, &local, is_two_phase, self.check.map(|check| check.fork))))
    }

    /// The walsender has read its client's replies. Returns a new grant, if a claim's standby is to be sent one.
    pub fn on_turn(&mut self, node: &dyn Host) -> Result<Option<Grant>, Refusal> {
        self.check_confirmation(node)?;
        match (&mut self.grant, self.check, node.my_confirmed()) {
            (Some(grant @ Grant { fork: Some(_), .. }), None, Some(confirmed)) => {
                (grant.fork, grant.confirmed) = (None, confirmed);
                Ok(Some(*grant))
            }
            _ => Ok(None),
        }
    }

    /// The server takes in whatever a client confirms, and has no hook there. So this runs between any two steps of a
    /// walsender, and takes a bad confirmation back.
    pub(super) fn check_confirmation(&mut self, node: &dyn Host) -> Result<(), Refusal> {
        if let Some(served) = &mut self.served
            && let Some(position) = node.my_confirmed()
        {
            served.restrain(node, position);
        }
        if let Some(mut check) = self.check.take()
            && let Some(slot) = node.my_slot()
            && !show(node, slot.name(), check.has_passed(node, &slot, self.unvouched.is_some()))?
        {
            self.check = Some(check);
        }
        if self.check.is_some() || self.served.as_ref().is_some_and(Served::may_be_undone) {
            node.forget_candidates();
        }
        Ok(())
    }

    /// The output plugin has written `length` bytes, which are about to be sent. The client learns `positions` from them.
    pub fn on_output(&mut self, node: &dyn Host, positions: [Lsn; 2], length: usize) -> Result<(), Refusal> {
        if let Some(served) = &self.served {
            served.check(node)?;
        }
        let recipient = match &mut self.check {
            Some(check) => {
                check.note_sent(positions[0].max(positions[1]), length);
                Recipient::Stream
            }
            None if self.purpose == Purpose::Peek => Recipient::Peek,
            None => return Ok(()),
        };
        if let Some(slot) = node.my_slot() {
            let recipient = if self.is_trial {
                Recipient::Trial(slot.name(), self.key)
            } else {
                recipient(slot.name(), node.role())
            };
            positions.into_iter().for_each(|position| self.hand_out(node, recipient, position));
            // Some clients add the length of a message to its position.
            let sum = Lsn(positions[0].0 + length as u64);
            if self.check.is_some_and(|check| check.is_lenient) && positions[0] != Lsn::NONE {
                self.hand_out(node, recipient, sum);
            }
        }
        Ok(())
    }

    /// The position that a keepalive for `position` is to carry, if it is to be sent.
    pub fn keepalive(&mut self, node: &dyn Host, position: Lsn) -> Result<Option<Lsn>, Refusal> {
        if self.sends_no_keepalives {
            return Ok(None);
        }
        let position = match &self.served {
            Some(served) => served.keepalive(position),
            None => position.min(self.keepalive_limit.unwrap_or(Lsn::MAX)),
        };
        if self.is_streaming() {
            self.on_output(node, [position; 2], 0)?;
        }
        Ok(Some(position))
    }

    /// The walsender has run out of WAL, and needs it up to `end`. Returns the standbys that it would wait for next, if that
    /// is known. It may as well sleep until they have the WAL: [`Session::before_record`] decides all the same.
    pub fn awaited_next(&self, node: &dyn Host, end: Lsn) -> Option<Awaited> {
        let is_barred =
            self.served.is_none() && end > self.clear_to && self.stamp == self.current_stamp(node);
        if self.client_is_done || !is_barred {
            return None;
        }
        match Wait::new(node).for_wal(node, end) {
            Err(Awaited::Members(_)) if !node.has_members() => None,
            outcome => outcome.err(),
        }
    }

    /// The client has sent CopyDone, and waits for the command to end.
    pub fn on_copy_done(&mut self) {
        self.client_is_done = self.is_streaming();
    }

    pub fn client_is_done(&self) -> bool {
        self.client_is_done
    }

    /// The command has ended, in whatever way, or the process exits.
    pub fn end_command(&mut self, node: &dyn Host) {
        // A client can confirm and leave in one go. A bad confirmation is taken back, and nobody is left to be refused.
        let _ = self.check_confirmation(node);
        if self.served.is_some() {
            ask::nudge(node);
        }
        *self = Session { recent: self.recent, key: self.key, ..Session::default() };
    }
}
