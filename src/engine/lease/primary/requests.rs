//! What a standby's requests do to the table of members.

use slotguard_model::lease::message::{Abstention, Answer, Obstacle};
use slotguard_model::lease::roster::{Seat, Vote};
use slotguard_model::lease::{MEMBER_LIMIT, Mode, NodeId};
use slotguard_model::node::TermId;
use slotguard_model::{Lsn, Moment, Name};

use super::{Entry, EventKind, Members, Place};
use crate::lease::Context;
use crate::lease::changes::{self, Gone};
use crate::lease::standby::{LONGEST_PAUSE, SHORTEST_PAUSE};
use crate::lease::walsender::Leaving;

/// The standby at the other end of a walsender.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Caller {
    pub id: NodeId,
    pub name: Name,
    /// Tells its connection from every other.
    pub connection: u64,
    /// How far it says that it has flushed and replayed this primary's WAL.
    pub flushed: Lsn,
    pub replayed: Lsn,
}

/// What a greeting comes to.
pub(crate) enum Greeting {
    Welcome(TermId, Option<Vote>),
    Wait(Obstacle),
    Copy,
}

impl Members {
    pub(crate) fn new_connection(&mut self) -> u64 {
        self.connections += 1;
        self.connections
    }

    /// An id outlasts a reboot, so a disk snapshot of a member has it too. That must not acknowledge WAL in the member's
    /// name. `since`: when this connection first greeted.
    pub(crate) fn greet(&mut self, caller: &Caller, wal_end: Lsn, since: Moment, cx: Context) -> Greeting {
        let is_holder = self.own(caller).is_some();
        if let Some(entry) = self.find_mut(caller.id).filter(|_| !is_holder) {
            // What a standby sent just before it lost its connection can arrive after its next greeting.
            let has_spoken_since = entry.connection.is_some() && entry.heard_at > since + LONGEST_PAUSE;
            if wal_end < entry.replayed || has_spoken_since {
                return Greeting::Copy;
            } else if entry.is_connected(cx.now) {
                return Greeting::Wait(Obstacle::InUse);
            }
            (entry.connection, entry.heard_at) = (Some(caller.connection), cx.now);
            self.answered_until = None;
        }
        let election = self.election.as_ref().filter(|election| election.awaits(caller.id));
        Greeting::Welcome(self.term, election.map(|it| Vote { term: it.term, candidate: self.primary }))
    }

    pub(crate) fn hang_up(&mut self, caller: &Caller) {
        self.own(caller).into_iter().for_each(|entry| entry.connection = None);
    }

    pub(crate) fn count(&mut self, caller: &Caller, vouches: bool, cx: Context) {
        let Some(election) = &mut self.election else { return };
        let before = *election;
        election.count(caller.id, vouches);
        if *election != before {
            let has_won = election.is_won();
            if has_won {
                (self.election, self.doubt) = (None, None);
            }
            self.note_change(cx);
            self.announce(caller.name, Lsn::NONE, EventKind::Voted { vouches, has_won });
        }
    }

    /// `is_welcome`: the caller has said that it has not voted in this term. One that runs release 0.2.0 cannot, and is
    /// awaited only for its old lease.
    pub(crate) fn acknowledge(&mut self, caller: &Caller, is_welcome: bool, cx: Context) {
        let entry = if is_welcome {
            self.own(caller)
        } else {
            self.find_mut(caller.id).filter(|it| it.seat.has_old_lease)
        };
        if let Some(entry) = entry {
            entry.backlog.acknowledge(caller.flushed, cx.now);
            (entry.heard_at, entry.replayed) =
                (cx.now, entry.replayed.max(caller.replayed.min(caller.flushed)));
        }
        self.expire(cx);
    }

    /// The version of the newest roster, and whether the caller is to store it now. None if it has, or has no seat.
    pub(crate) fn roster_for(&mut self, caller: &Caller) -> Option<(u64, bool)> {
        let (version, logged) = (self.version, self.logged);
        self.own(caller).filter(|entry| entry.stored != Some(version))?;
        let is_seated = self.own(caller)?.place == Place::Seated;
        Some((version, is_seated && logged.is_some_and(|end| end <= caller.flushed)))
    }

    pub(crate) fn note_stored(&mut self, caller: &Caller, version: u64) {
        let newest = self.version;
        if let Some(entry) = self.own(caller).filter(|_| version <= newest) {
            entry.stored = entry.stored.max(Some(version));
            entry.behind_since.take_if(|_| version == newest);
            self.news += 1;
        }
    }

    /// Returns whether the caller may leave, if it has a seat to leave.
    ///
    /// A synchronous standby that is going keeps its seat. A failover manager may restart or promote it while the primary
    /// still runs, since that can acknowledge no commit without it. Consumers must not get those commits either. But an only
    /// member that shuts down would lose its lease all the same, and stop them for a whole window.
    pub(crate) fn abstain(&mut self, caller: &Caller, why: Abstention, leaving: Leaving) -> Option<bool> {
        let is_going = match why {
            Abstention::Disconnecting => true,
            Abstention::ShuttingDown => self.only_voter() != Some(caller.id),
            _ => false,
        };
        let may_leave = leaving.is_possible && !(leaving.is_synchronous && is_going);
        let is_open = !self.is_closed;
        let entry = self.own(caller).filter(|_| is_open)?;
        entry.abstention = Some(why);
        if !may_leave && why == Abstention::Disconnecting {
            // It may be promoted under its lease, so the clock must not let it go before it is back.
            (entry.stored, entry.connection) = (None, None);
        }
        Some(may_leave)
    }

    pub(crate) fn note_left(&mut self, id: NodeId) {
        if let Some(entry) = self.find_mut(id) {
            (entry.gone, entry.connection) = (Some(Gone::Left), None);
            self.news += 1;
        }
    }

    /// A standby that runs release 0.2.0 voids its lease before it abstains.
    pub(crate) fn end_old_lease(&mut self, id: NodeId) {
        if self.find(id).is_some_and(|entry| entry.seat.has_old_lease && entry.connection.is_none()) {
            self.note_left(id);
        }
    }

    pub(crate) fn join(&mut self, caller: &Caller, has_caught_up: bool, cx: Context) -> Answer {
        let Some(settings) = self.settings else { return Answer::Postpone(Obstacle::NotPrimary) };
        let Some(&entry) = self.find(caller.id) else {
            return match self.admit(caller, has_caught_up, cx) {
                Ok(()) => Answer::Seated(SHORTEST_PAUSE),
                Err(obstacle) => Answer::Revoke(obstacle),
            };
        };
        let Some(own) = self.own(caller) else { return Answer::Postpone(Obstacle::Ungreeted) };
        own.abstention = None;
        if self.mode == Mode::Manual {
            return Answer::Postpone(Obstacle::NotAuto);
        }
        if !(entry.seat.is_voter || entry.seat.stays || entry.has_applied) {
            // It is awaited for an old lease, or under a change that has been replaced.
            let _ = self.admit(caller, has_caught_up, cx);
        }
        let is_paired = changes::may_grant(&self.roster(), caller.id, self.standing(&entry));
        if is_paired && let Some(until) = self.answered_until.take() {
            (self.promised_until, self.leased_until) = (until, until);
        }
        let time = settings.window.saturating_sub(cx.now.since(entry.lacking_since().unwrap_or(cx.now)));
        let time = time.min(self.longest_grant);
        if is_paired && entry.stored >= Some(self.paired_in) && !time.is_zero() {
            (self.answered_until, self.promised_until) =
                (Some(cx.now + time), self.promised_until.max(cx.now + time));
            return Answer::Lease { time, generation: self.generation };
        }
        // Nothing wakes this walsender when the worker has logged a roster.
        let has_all = entry.stored == Some(self.version) && !entry.has_applied;
        let pause = if has_all { LONGEST_PAUSE } else { cx.now.since(self.planned_at) };
        Answer::Seated(pause.min(settings.standby_timeout / 4))
    }

    fn admit(&mut self, caller: &Caller, has_caught_up: bool, cx: Context) -> Result<(), Obstacle> {
        let (is_known, roster) = (self.find(caller.id).is_some(), self.roster());
        if self.mode == Mode::Manual {
            return Err(Obstacle::NotAuto);
        } else if self.doubt.is_some() {
            return Err(Obstacle::InDoubt);
        } else if self.lapses.iter().any(|lapse| lapse.id == caller.id && cx.now < lapse.barred_until) {
            return Err(Obstacle::Flapping);
        } else if !is_known && self.entries.len() == MEMBER_LIMIT {
            return Err(Obstacle::TooMany);
        } else if !has_caught_up || self.is_closed || !changes::may_join(&roster, self.logged, caller.flushed)
        {
            let has_old_leases = roster.seats.iter().any(|seat| seat.has_old_lease);
            return Err(if has_old_leases { Obstacle::OldLeases } else { Obstacle::CatchingUp });
        }
        if !is_known {
            let seat = Seat { id: caller.id, name: caller.name, ..Seat::default() };
            self.entries.push(Entry { seat, connection: Some(caller.connection), ..Entry::default() });
        }
        self.own(caller).into_iter().for_each(|entry| entry.has_applied = true);
        self.acknowledge(caller, true, cx);
        self.note_change(cx);
        Ok(())
    }

    fn find_mut(&mut self, id: NodeId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.seat.id == id)
    }

    /// The caller's entry, if its connection is the one that speaks for it.
    fn own(&mut self, caller: &Caller) -> Option<&mut Entry> {
        self.find_mut(caller.id).filter(|entry| entry.connection == Some(caller.connection))
    }
}
