//! How a primary changes its members.
//!
//! Consumers get only WAL that every standby in the newest logged [`Roster`] has acknowledged. So a member that was
//! never let go has all that consumers have seen. What is left to show is that one which *was* let go cannot win an
//! election: see [`super::votes`].
//!
//! # Why a member that was let go finds no majority
//!
//! 1. A change is first logged as a roster with both the members in effect and the new ones. It takes effect once all
//!    the new ones *have* it, and a majority of the voters in effect: they have flushed it, and stored it in their node
//!    state. WAL alone would not do, as an archive can replace it, or lead a node onto a timeline that forks before it.
//!    Only then is a roster logged that names
//!    the new ones alone. Until then a later change may replace it, and everyone who was ever named keeps a seat.
//! 2. So no change takes effect that a remaining member lacks, and the voters in effect are always one of the two
//!    sets in that member's newest roster.
//! 3. The change that lets it go is had by a majority of those voters, each of which then refuses to vouch for it.
//!    Any majority that it could ask has one of them.
//! 4. It is named again only once it has flushed the newest roster, and so all that consumers got without it.
//! 5. Each roster is stored before it is logged, and takes effect on consumers only after both. A primary that
//!    restarts, or is started as a standby and votes, knows of every member that it has let go.
//!
//! Three things can stand in for a member's word:
//!
//! - A member that leaves has first given up its id, for good. Under that id it is never promoted, and never votes.
//! - An operator has released every member that goes: none of them has been promoted, or will be.
//! - A pair has no majority without both, so its member is let go by the clock, once its lease has ended. That member
//!   must have stored a roster since the primary started, and since it last said that it disconnects: one that has not may
//!   have been promoted meanwhile.

use slotguard_model::lease::roster::{Roster, Seat};
use slotguard_model::lease::{MEMBER_LIMIT, NodeId};
use slotguard_model::node::TermId;
use slotguard_model::{Lsn, Name};

/// What a primary knows of the standby in a seat.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    /// It has flushed and stored the newest roster.
    pub has_newest: bool,
    /// The same of any roster that the primary has logged since it last started, and it has not said since that it disconnects.
    pub has_this_run: bool,
    pub gone: Option<Gone>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gone {
    /// It has given up its id without having voted in this term.
    Left,
    /// By `release_standby()`.
    Released,
}

/// The first roster of a new term. It waits for no dead sibling, unless that may hold a lease of release 0.2.0: such a
/// lease covers whoever has it, with no vote.
pub fn begin(term: TermId, primary: NodeId, before: &Roster) -> Roster {
    let leased = before.seats.iter().filter(|seat| seat.has_old_lease && seat.id != primary);
    let seats = leased.map(|&seat| Seat { is_voter: false, stays: false, ..seat }).collect();
    Roster { term, primary, seats, ..Roster::default() }
}

/// Whether a standby that has flushed this far may be named as a new member. `end`: that of the newest roster. The
/// holder of a lease of release 0.2.0 would not know of the new member, and both could be covered.
pub fn may_join(roster: &Roster, end: Option<Lsn>, flushed: Lsn) -> bool {
    end.is_some_and(|end| end <= flushed) && !roster.seats.iter().any(|seat| seat.has_old_lease)
}

/// The roster that asks for exactly `wanted` to be the members.
pub fn propose(roster: &Roster, wanted: &[(NodeId, Name)]) -> Roster {
    let mut next = roster.clone();
    next.seats.iter_mut().for_each(|seat| seat.stays = false);
    for &(id, name) in wanted {
        if let Some(seat) = next.seats.iter_mut().find(|seat| seat.id == id) {
            (seat.name, seat.stays) = (name, true);
        } else if next.seats.len() < MEMBER_LIMIT {
            next.seats.push(Seat { id, name, stays: true, ..Seat::default() });
        }
    }
    next
}

/// Whether the primary and the members that `counts` picks are a majority of the voters in effect.
pub fn is_majority(roster: &Roster, counts: impl Fn(&Seat) -> bool) -> bool {
    let voters = roster.seats.iter().filter(|seat| seat.is_voter);
    2 * (1 + voters.clone().filter(|seat| counts(seat)).count()) > 1 + voters.count()
}

/// Whether the only member may be granted a lease.
pub fn may_grant(roster: &Roster, id: NodeId, standing: Standing) -> bool {
    roster.only_voter() == Some(id) && standing.has_this_run
}

/// The roster that names the new members alone, if the logged `roster` has taken effect. `has_promised`: a lease of
/// this generation may still be running.
pub fn settle(roster: &Roster, standing: impl Fn(NodeId) -> Standing, has_promised: bool) -> Option<Roster> {
    let (staying, going): (Vec<Seat>, Vec<Seat>) =
        roster.seats.iter().partition(|seat| seat.stays || seat.has_old_lease);
    let has_majority = is_majority(roster, |seat| {
        let standing = standing(seat.id);
        standing.has_newest || standing.gone == Some(Gone::Left)
    });
    let are_all_gone = going.iter().all(|seat| standing(seat.id).gone.is_some());
    let has_run_out = !has_promised && roster.only_voter().is_some_and(|id| standing(id).has_this_run);
    let is_flushed = staying.iter().all(|seat| !seat.stays || standing(seat.id).has_newest);
    if roster.is_settled() || !is_flushed || !(has_majority || are_all_gone || has_run_out) {
        return None;
    }
    let has_changed = roster.seats.iter().any(|seat| seat.is_voter != seat.stays);
    let seats = staying.into_iter().map(|seat| Seat { is_voter: seat.stays, ..seat }).collect();
    Some(Roster { generation: roster.generation + u64::from(has_changed), seats, ..*roster })
}

/// Ends the wait for each lease of release 0.2.0 that is over: it has run out, or its holder has flushed a roster of a
/// later release, under which it counts for nothing.
pub fn end_old_leases(roster: &mut Roster, standing: impl Fn(NodeId) -> Standing, may_be_running: bool) {
    for seat in &mut roster.seats {
        let standing = standing(seat.id);
        seat.has_old_lease &= may_be_running && !standing.has_this_run && standing.gone.is_none();
    }
}
