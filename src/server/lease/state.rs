//! The members' shared memory, and what consumers and views ask of it.

use slotguard_engine::lease::Context;
use slotguard_engine::lease::primary::{MemberStatus, Members};
use slotguard_engine::lease::standby::Lease;
use slotguard_engine::lease::votes::Voter;
use slotguard_engine::node;
use slotguard_engine::session::Failover;
use slotguard_model::lease::Doubt;
use slotguard_model::lease::roster::Ballot;
use slotguard_model::{Lsn, Timestamp};
use slotguard_pg::{server, wal};

use crate::server::node::NODE;
use crate::server::shared::memory;
use crate::server::start;

/// Works on the primary's table. Whoever has news there wakes the worker, which logs any change, and the consumers,
/// which may have been waiting for a member that has gone.
pub fn with_members<R>(work: impl FnOnce(&mut Members, Context) -> R) -> R {
    let wal_end = wal::end();
    let (result, has_news, has_moved) = memory().members.write(|table| {
        let members = &mut table[0];
        let (news, flushed) = (members.news(), members.flushed());
        let result = work(members, Context { now: server::monotonic(), wal_end });
        (result, members.news() != news, members.flushed() != flushed)
    });
    if has_news || has_moved {
        memory().members_progress.broadcast();
    }
    if has_news {
        NODE.wake_worker();
        NODE.wake_waiters();
    }
    result
}

/// Looks at the primary's table. None until the worker has opened it.
pub fn read_members<R>(look: impl FnOnce(&Members) -> R) -> Option<R> {
    memory().members.read(|table| table[0].settings().map(|_| look(&table[0])))
}

/// What this standby holds.
pub fn lease() -> Lease {
    memory().lease.read(|lease| lease[0])
}

/// How far every member has flushed, and at most the end of the WAL. It holds whatever the settings are.
pub fn cleared() -> Lsn {
    let cleared = with_members(|members, cx| members.settings().map(|_| members.cleared(cx)));
    cleared.unwrap_or_else(|| if has_members() { Lsn::NONE } else { wal::end() })
}

/// Until a worker has opened the table, the node state says who they are, and nobody can acknowledge anything.
pub fn has_members() -> bool {
    let are_stored = || start::stored(|state| Voter::of(state).roster.is_some_and(|it| !it.seats.is_empty()));
    read_members(|members| !members.is_empty()).unwrap_or_else(are_stored)
}

pub fn members() -> Vec<MemberStatus> {
    with_members(|members, cx| {
        members.expire(cx);
        members.statuses(cx)
    })
}

/// The members that keep consumers from `lsn`, and what ends the wait for each. None if there are none.
pub fn shortfall(lsn: Lsn) -> Option<String> {
    let behind = members().into_iter().filter(|status| status.flushed < lsn).map(|status| {
        let name = status.seat.name;
        let had = status.flushed.get().map_or("has not connected".into(), |lsn| format!("has flushed only up to {lsn}"));
        let end = match status.due_at.map(|at| at.since(server::monotonic()).as_secs_f64().ceil()) {
            _ if !status.can_be_let_go => {
                format!("cannot be let go without a majority, so the wait lasts until it is back, or until you know that it will not be promoted and run slotguard.release_standby('{name}')")
            }
            Some(left) if left > 0.0 => format!("is let go in {left} s"),
            _ => "is let go once the other members have stored that".into(),
        };
        let said = status.abstention.map_or(String::new(), |why| format!(", has said that {why}"));
        format!("standby \"{name}\" {had}{said}, and {end}")
    });
    let behind: Vec<String> = behind.collect();
    (!behind.is_empty()).then(|| format!("every member to flush {lsn}: {}", behind.join("; ")))
}

pub fn failover() -> Failover {
    let had_doubt = || start::stored(|state| state.membership.as_ref().is_some_and(|it| it.doubt.is_some()));
    read_members(Members::failover).unwrap_or_else(|| {
        if node::is_plain_restart(NODE) && !had_doubt() { Failover::Covered } else { Failover::NotJudged }
    })
}

/// The failover for which this primary refuses its consumers.
pub fn doubt() -> Option<Doubt> {
    if let Failover::InDoubt(doubt) = failover() { Some(doubt) } else { None }
}

/// The voters that have yet to speak, if enough of their votes would cover this primary.
pub fn missing_votes() -> Option<String> {
    let election = read_members(|members| members.election().copied())??;
    let name = |ballot: &Ballot| match ballot.id == election.primary {
        true => "the old primary".into(),
        false => format!("standby \"{}\"", ballot.name),
    };
    let names: Vec<String> = election.ballots.iter().filter(|it| it.vouches.is_none()).map(name).collect();
    election.has_majorities(|ballot| ballot.vouches != Some(false)).then(|| names.join(", "))
}

/// Until when this standby would be covered if it were promoted, by its own clock.
pub fn covered_until() -> Option<Timestamp> {
    let lease = lease();
    if !server::in_recovery() {
        None
    } else if lease
        .rests_on_majority
        .unwrap_or_else(|| start::stored(|state| Voter::of(state).rests_on_majority()))
    {
        Some(Timestamp::INFINITY)
    } else {
        lease.left(server::monotonic()).map(|left| Timestamp(server::now().0 + left.as_micros() as i64))
    }
}
