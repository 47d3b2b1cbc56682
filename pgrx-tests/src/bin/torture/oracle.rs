//! What must hold after each failover.
//!
//! - The sink and the subscriber have each of the new primary's rows once, and no other. Only with the barrier off, or
//!   after a failover in doubt, may one have read beyond the fork instead, and it is then refused.
//!   The manual's runbook then makes the subscriber exact, unless it has two_phase.
//! - No copy in a temporary slot's snapshot has a row that the new primary lacks, with the same exceptions.
//! - A slot that was shown ready is there. So is one whose creation has returned, if the failover can have lost nothing.
//!   None stands further on than its user was told, and each slot that is there delivers all that it owes.
//! - No slot that had a start is invalidated, or stays held, since no fault removes WAL or catalog rows that a slot needs.
//! - A promotion within the lease, or where no member can have been let go, is not in doubt. If nothing disturbs it, no consumer is refused even once.
//! - Consumers go on by themselves after such a promotion, and after the loss of a standby: see `members`.
//! - An old primary that comes back beside a covered successor feeds nobody: see `comeback`.
//!
//! It also requires that `lost_transactions()` lists exactly the load's commits that the failover has lost, and that a
//! subscriber stops after its clone or its snapshot, and at no other time.

use std::collections::BTreeSet;
use std::mem;

use slotguard_tests::{Comparison, Error, Lsn, Node, PATIENCE, Sink, Verdict, poll, wait_for};

use crate::load::passing_slot;
use crate::rig::{Rig, SINK};
use crate::schedule::{Barrier, PASSING_SLOTS};
use crate::subscriber::SUBSCRIPTION;
use crate::tally::{Check, Tally};
use crate::theft::WOULD_SKIP;

/// In the gate's message, and in no other.
pub const DIVERGED: &str = "is ahead of the failover";
const TOO_EARLY: &str = "is not up to date";
/// What else a subscriber logs when its slot is not to be had.
const REFUSALS: [&str; 4] = ["slotguard is in doubt", "is held", TOO_EARLY, "does not exist"];

pub struct Fork {
    pub lsn: Lsn,
    /// A consumer that has a higher key has been let in after this fork.
    pub last_key: i64,
}

/// What has happened, as far as it bears on what is owed.
pub struct Failover {
    /// One for each promotion.
    pub forks: Vec<Fork>,
    /// Each node, and how long its log was before it.
    pub logged: Vec<(Node, usize)>,
    pub subscriber_logged: usize,
    /// Each promotion was within a lease or has a majority, and no crash has lost the answer.
    pub must_be_covered: bool,
    /// Nothing has kept the promoted node from taking the slots over at once.
    pub is_undisturbed: bool,
    pub was_in_doubt: bool,
    /// What the runbook has found in the old primary's WAL, if it was asked and could tell.
    pub lost_tables: Option<String>,
}

/// The slots that a standby has shown ready in this round, and that the load has not dropped since.
#[derive(Default)]
pub struct Promises(BTreeSet<String>);

impl Promises {
    pub fn note_ready(&mut self, standby: &Node) {
        self.0.extend(standby.column("select slot_name from slotguard.status where ready"));
    }

    pub fn forget(&mut self, dropped: BTreeSet<String>) {
        self.0.retain(|slot| !dropped.contains(slot));
    }
}

/// Waits until each slot works, or is being made, or is proven beyond repair.
pub fn wait_nothing_held(primary: &Node) {
    let held = || -> Vec<String> {
        primary.column(
            "select format('%s: %s', slot_name, detail) from slotguard.status \
             where case reason when 'in_doubt' then substring(detail from 'also has the reason (\\w+)') else reason end \
                   not in ('invalidated', 'creating', 'no_record')",
        )
    };
    if poll(PATIENCE, || held().is_empty().then_some(())).is_none() {
        Check::NoStepByHand.object(format_args!("slots stay held: {:?}", held()));
    }
}

impl Rig<'_> {
    pub fn judge(&mut self, failover: &Failover, mut promises: Promises, tally: &mut Tally) {
        self.load.finish_slot_work(&self.primary);
        promises.forget(mem::take(&mut self.load.dropped));
        wait_nothing_held(&self.primary);
        // Rows of the new timeline, which a consumer from beyond the fork would skip.
        self.load.insert(&self.primary, 0, 2);
        self.load.commit(0);
        let rows = self.primary.keys().len();
        tally.rows += rows.saturating_sub(mem::replace(&mut self.rows, rows));

        self.judge_copies(failover, tally);
        self.judge_slots(failover, &promises, tally);
        self.archiver.iter().for_each(|archiver| archiver.judge(&self.primary, tally));
        self.judge_sink(failover, tally);
        self.judge_subscriber(failover, tally);
    }

    fn judge_copies(&mut self, failover: &Failover, tally: &mut Tally) {
        let (copied, rows) = (mem::take(&mut self.copier.keys), BTreeSet::from_iter(self.primary.keys()));
        let phantom = copied.difference(&rows).count();
        Check::NoPhantom.require(
            phantom == 0 || self.may_have_lost(failover),
            format_args!("a temporary slot's snapshot had {phantom} rows that the failover has lost"),
        );
        (0..mem::take(&mut self.copier.copies)).for_each(|_| tally.count("copies through temporary slots"));
    }

    fn judge_slots(&mut self, failover: &Failover, promises: &Promises, tally: &mut Tally) {
        let log: String = failover.logged.iter().map(|(node, length)| node.log_since(*length)).collect();
        for slot in self
            .primary
            .column::<String>("select slot_name from slotguard.status where reason = 'invalidated'")
        {
            // After a second promotion, only the log of the first says why.
            let warning = format!("has invalidated replication slot \"{slot}\"");
            let why = log.split_once(&warning).and_then(|(_, rest)| rest.lines().nth(1));
            let had_no_start = why.is_some_and(|why| why.contains("still being created"));
            Check::NothingDestroyed.require(had_no_start, format_args!("{slot} is invalid: {why:?}"));
            self.drop_when_released(&slot);
        }
        let present = self.primary.slot_names();
        for slot in &promises.0 {
            Check::NothingDestroyed
                .require(present.contains(slot), format_args!("{slot} was ready, and is gone"));
        }
        let may_have_lost = self.may_have_lost(failover);
        self.load.told.retain(|slot, _| present.contains(slot) || !may_have_lost);
        for slot in self.load.told.keys() {
            Check::NothingDestroyed
                .require(present.contains(slot), format_args!("{slot} was made, and is gone"));
        }
        for slot in (0..PASSING_SLOTS).map(passing_slot).filter(|slot| present.contains(slot)) {
            let (position, told) = (self.primary.confirmed_flush(&slot), self.load.told.get(&slot));
            Check::NoLoss.require(
                told.is_none_or(|&told| position <= told),
                format_args!("{slot} has skipped to {position}"),
            );
            let owed = |key| self.load.is_owed(key, position);
            tally.require_exact(&slot, Sink::peeking(&slot).judge_owing(&self.primary, owed));
        }
    }

    fn judge_sink(&mut self, failover: &Failover, tally: &mut Tally) {
        let after = self.sink_begins_after;
        let verdict = self.sink.judge_owing(&self.primary, |key| key > after);
        let refusals = self.refusals.take().unwrap_or_default();
        let is_diverged =
            matches!(&verdict.error, Some(Error::Server(notice)) if notice.message.contains(DIVERGED));
        if is_diverged && self.may_diverge(failover, self.sink.position(), self.sink.keys()) {
            tally.count("diverged consumers refused");
            self.drop_when_released(SINK);
            return self.new_sink();
        }
        tally.require_exact(SINK, verdict);
        Check::NoRefusal.require(
            refusals.iter().all(|refusal| self.is_excused(failover, &refusal.to_string())),
            format_args!("the sink: {refusals:?}"),
        );
    }

    fn judge_subscriber(&mut self, failover: &Failover, tally: &mut Tally) {
        let subscriber = self.subscriber.node.clone();
        let log = || subscriber.log_since(failover.subscriber_logged);
        let arrived = format!("select exists (select from t where id = {})", self.primary.write_marker());
        let is_diverged = wait_for("the subscriber has caught up, or is refused", || {
            Check::NoRefusal.require(
                !log().contains(WOULD_SKIP),
                "the subscriber has stopped, though its slot is its own",
            );
            let is_diverged = log().contains(DIVERGED);
            if is_diverged || subscriber.get(&arrived) { Ok(is_diverged) } else { Err("neither") }
        });
        if !is_diverged {
            let comparison = Comparison::new(&self.primary.keys(), &subscriber.keys());
            tally.require_exact(SUBSCRIPTION, Verdict { comparison, error: None });
            let log = log();
            let mut refusals = log.lines().filter(|line| REFUSALS.iter().any(|words| line.contains(words)));
            let refusal = refusals.find(|line| !self.is_excused(failover, line));
            return Check::NoRefusal.require(refusal.is_none(), format_args!("{refusal:?}"));
        }
        let position = subscriber.get("select max(remote_lsn) from pg_replication_origin_status");
        Check::NoRefusal.require(
            self.may_diverge(failover, position, &subscriber.keys()),
            format_args!("the subscriber, at {position}"),
        );
        tally.count("diverged consumers refused");
        if self.can_repair() {
            self.repair_subscriber(failover.lost_tables.as_deref(), tally);
        } else {
            self.replace_subscription();
        }
    }

    /// Under a long window a node in doubt has lost nothing all the same: nobody was let go, or it had the most WAL.
    pub fn may_have_lost(&self, failover: &Failover) -> bool {
        !self.setup.has_barrier() || (failover.was_in_doubt && self.setup.barrier == Barrier::Hasty)
    }

    fn may_diverge(&self, failover: &Failover, position: Lsn, keys: &[i64]) -> bool {
        let is_beyond = |fork: &Fork| position > fork.lsn && keys.iter().all(|&key| key <= fork.last_key);
        self.may_have_lost(failover) && failover.forks.iter().any(is_beyond)
    }

    /// Whether a consumer may have been turned away for a while. One that has connected to a standby just as its promotion ends
    /// is told to try again if the takeover has yet to write its slot.
    fn is_excused(&self, failover: &Failover, refusal: &str) -> bool {
        failover.was_in_doubt
            || !failover.is_undisturbed
            || (self.setup.serves && refusal.contains(TOO_EARLY))
    }
}
