//! What views and messages say of the members.

use std::time::Duration;

use slotguard_model::lease::NodeId;
use slotguard_model::lease::message::Abstention;
use slotguard_model::lease::roster::{Ballot, Seat};
use slotguard_model::{Lsn, Moment};

use super::{Entry, Members, Place};
use crate::lease::Context;
use crate::lease::votes::{Outcome, Voter};

#[derive(Clone, Copy, Debug)]
pub struct MemberStatus {
    pub seat: Seat,
    pub flushed: Lsn,
    /// It has left or been released, and that has yet to take effect.
    pub is_gone: bool,
    /// Why it has asked to leave, unless it has asked to join since.
    pub abstention: Option<Abstention>,
    /// When it is overdue, unless it is heard from or catches up.
    pub due_at: Option<Moment>,
    /// It would be let go then. Otherwise consumers wait until it is back or released.
    pub can_be_let_go: bool,
    /// The least that it has added of late to the time until a consumer gets a transaction.
    pub delay: Duration,
    /// Why it would not be covered, if the primary died now and it were promoted.
    pub uncovered: Option<&'static str>,
}

impl Members {
    pub fn statuses(&self, cx: Context) -> Vec<MemberStatus> {
        let status = |entry: &Entry| MemberStatus {
            seat: entry.seat,
            flushed: entry.backlog.flushed(),
            is_gone: entry.gone.is_some(),
            abstention: entry.abstention,
            due_at: match entry.gone {
                Some(_) => None,
                None if entry.seat.has_old_lease => Some(self.old_leases_until),
                None => self.due_at(entry),
            },
            can_be_let_go: entry.gone.is_some() || entry.seat.has_old_lease || self.can_let_go(entry),
            delay: entry.backlog.delay(),
            uncovered: self.uncovered(entry, cx),
        };
        self.entries.iter().map(status).collect()
    }

    fn uncovered(&self, entry: &Entry, cx: Context) -> Option<&'static str> {
        let roster = self.roster();
        let is_there = |id: NodeId| {
            self.find(id)
                .is_some_and(|it| it.is_connected(cx.now) && it.gone.is_none() && it.stored.is_some())
        };
        if !is_there(entry.seat.id) || entry.is_overdue {
            return Some("it does not keep up, or has not been heard from");
        } else if entry.place != Place::Seated || !self.standing(entry).has_newest {
            return Some("it has yet to store the newest record of the members");
        }
        let lease = (cx.now < self.leased_until).then(|| roster.pairing());
        let would_vouch = |ballot: &Ballot| is_there(ballot.id);
        match (Voter { id: entry.seat.id, roster: Some(&roster), vote: None }).stand(&roster, lease) {
            Outcome::Covered(_) => None,
            Outcome::Election(election) if election.has_majorities(would_vouch) => None,
            Outcome::Election(_) if !roster.is_settled() => {
                Some("a change of members has yet to take effect")
            }
            Outcome::Election(_) if roster.only_voter().is_some() => Some("it has no lease"),
            Outcome::Election(_) => Some("too few other members are connected to vote for it"),
            Outcome::Flawed(_) => Some("it is being let go"),
        }
    }
}
