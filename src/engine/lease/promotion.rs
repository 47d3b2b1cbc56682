//! Whether a node that has become a primary has failed over, and if so, whether it is in doubt.
//!
//! # Why a node never wrongly takes itself for covered
//!
//! 1. Each start in archive recovery is noted in the file before any WAL is replayed. So a failover is
//!    known as one however recovery ends: by a promotion, at a target, or by the removal of
//!    standby.signal, which makes no new timeline.
//! 2. The file goes back to naming a primary only together with the verdict. A crash before that has
//!    lost the lease, and the verdict of the next start is doubt. So is that on a damaged file.
//! 3. A standby is covered if its lease lasted until the promotion was requested. The old primary had
//!    stopped by then, so it kept its promise for all of its life. And the standby replays all that it
//!    has acknowledged before it becomes a primary, unless it has a recovery target, and then it asks
//!    for no lease.
//! 4. A doubt is part of the membership, so it passes to the next primary until it is accepted.
//!
//! A primary that is started as a standby and promoted again, as Patroni does after a crash, has lost
//! nothing if its history leaves its timeline exactly where its own WAL ended, and no other primary has
//! logged a record since.

use std::time::Duration;

use slotguard_model::lease::{DirectoryId, Doubt, LeaseFile, Membership, Mode, NodeId, Role};
use slotguard_model::{Lsn, Moment, Timeline, Timestamp, Xid};

use super::Context;
use super::standby::Lease;

/// The data directory, as the postmaster finds it before recovery begins.
#[derive(Clone, Copy, Debug)]
pub struct Start {
    pub directory: DirectoryId,
    /// It has standby.signal or recovery.signal.
    pub is_archive_recovery: bool,
    /// It has backup_label: it is a base backup, or has been rewound.
    pub is_backup: bool,
}

/// The role that the file must have before recovery begins. `wal_end` finds where the valid WAL of a
/// timeline ends in pg_wal, and is called only for a primary that becomes a standby, or the reverse.
pub fn role_at_start(
    before: Option<Role>,
    start: Start,
    wal_end: impl FnOnce(Timeline) -> Option<Lsn>,
    skips: &dyn Fn(&str) -> bool,
) -> Option<Role> {
    let is_own = |directory| directory == start.directory || skips("lease_own_directory");
    match before {
        _ if start.is_backup => Some(Role::Standby),
        None | Some(Role::Primary { .. }) if !start.is_archive_recovery => before,
        Some(Role::Primary { timeline, directory }) if is_own(directory) => {
            Some(wal_end(timeline).map_or(Role::Standby, |end| Role::Demoted { timeline, directory, end }))
        }
        Some(Role::Demoted { directory, .. }) if is_own(directory) && start.is_archive_recovery => before,
        // standby.signal has been removed again. If the node has gone on to another timeline in between,
        // `judge` sees that.
        Some(Role::Demoted { timeline, directory, end })
            if is_own(directory) && wal_end(timeline) == Some(end) =>
        {
            Some(Role::Primary { timeline, directory })
        }
        _ => Some(Role::Standby),
    }
}

/// What a node knows once recovery has ended, and it has read the records up to there.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    /// The file as [`role_at_start`] left it. An error if it could not be read.
    pub file: Result<Option<&'a LeaseFile>, ()>,
    /// The last membership in the WAL that this node has replayed.
    pub replayed: Option<&'a Membership>,
    pub lease: Lease,
    pub id: NodeId,
    pub timeline: Timeline,
    /// Where its history leaves an earlier timeline.
    pub end_of: &'a dyn Fn(Timeline) -> Option<Lsn>,
    /// The timeline of the newest of slotguard's records in that WAL.
    pub recorded_on: Option<Timeline>,
    /// Where recovery ended.
    pub recovery_end: Lsn,
    /// The first xid that was free then, or a later one.
    pub first_xid: Xid,
    /// The time of day at the context's `now`.
    pub clock: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// This node was the last primary too, or is the first of its cluster.
    NoFailover,
    /// The lease had this much longer to run when the promotion was requested.
    Covered(Duration),
    /// There was no lease, but the old primary's barrier was not `auto`, or it had no slotguard.
    NotAuto,
    InDoubt,
}

/// Returns the verdict, and the membership that this primary must honour, with any doubt.
pub fn judge(evidence: Evidence<'_>, cx: Context<'_>) -> (Verdict, Membership) {
    let nobody = Membership { mode: Mode::Manual, window: Duration::ZERO, members: Vec::new(), doubt: None };
    let file = evidence.file.ok().flatten();
    let stored = file.and_then(|file| file.membership.as_ref());
    let was_last_primary = match file.map(|file| file.role) {
        None => evidence.file.is_ok(),
        Some(Role::Primary { timeline, .. }) => timeline == evidence.timeline,
        // There may be several timelines since, if this node has crashed in a promotion of its own. It logs
        // nothing before it has changed the file, so a later record is another primary's.
        Some(Role::Demoted { timeline, end, .. }) => {
            let is_own = (evidence.end_of)(timeline) == Some(end) && evidence.recorded_on <= Some(timeline);
            is_own || (cx.skips)("lease_own_wal_only")
        }
        Some(Role::Standby) => false,
    };
    if was_last_primary {
        let stored = stored.filter(|_| !(cx.skips)("lease_kept_over_restart"));
        return (Verdict::NoFailover, stored.cloned().unwrap_or(nobody));
    }

    let mut membership = evidence.replayed.or(stored).cloned().unwrap_or(nobody);
    membership.members.retain(|member| member.id != evidence.id && !(cx.skips)("lease_kept_for_siblings"));
    if (cx.skips)("lease_doubt_is_inherited") {
        membership.doubt = None;
    }
    let requested = evidence.lease.promotion_requested.filter(|_| !(cx.skips)("lease_counts_to_request"));
    let requested = requested.unwrap_or(cx.now);
    let verdict = match evidence.lease.left(requested) {
        Some(left) => Verdict::Covered(left),
        None if membership.mode == Mode::Manual && evidence.file.is_ok() => Verdict::NotAuto,
        None => Verdict::InDoubt,
    };
    if verdict == Verdict::InDoubt {
        let time_of = |moment: Moment| Timestamp(evidence.clock.0 - cx.now.since(moment).as_micros() as i64);
        membership.doubt = Some(Doubt {
            promoted_at: time_of(requested),
            lease_ended_at: evidence.lease.until.map(time_of),
            fork: evidence.recovery_end,
            first_xid: evidence.first_xid,
            earlier: membership.doubt.map(|earlier| earlier.since()),
        });
    }
    (verdict, membership)
}
