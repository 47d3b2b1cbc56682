//! What must hold after each failover.
//!
//! - With the barrier on, the sink and the subscriber have each of the new primary's rows once, and no other.
//! - With it off, each is as exact, or else it has read beyond the fork and is refused.
//! - A slot that was shown ready, or that the promoted node does not hold, delivers all that it owes.
//! - No slot that had a start is invalidated, since no fault removes WAL or catalog rows that a slot needs.

use std::collections::BTreeSet;
use std::fmt;

use slotguard_tests::{Comparison, Error, Lsn, Node, Sink, Verdict, wait_for, wait_until};

use crate::load::passing_slot;
use crate::rig::{Rig, SINK, SUBSCRIPTION};
use crate::schedule::PASSING_SLOTS;

/// In the gate's message, and in no other.
const REFUSAL: &str = "is ahead of the failover";

#[derive(Default)]
pub struct Tally {
    pub failovers: usize,
    pub in_doubt: usize,
    rows: usize,
    lost: usize,
    phantom: usize,
    repeated: usize,
    refused: usize,
    decoded: usize,
    held: usize,
    /// Clusters that ended early, for one of the above or for any other fault.
    pub failed: usize,
}

impl Tally {
    pub fn add(&mut self, other: &Tally) {
        self.failovers += other.failovers;
        self.in_doubt += other.in_doubt;
        self.rows += other.rows;
        self.lost += other.lost;
        self.phantom += other.phantom;
        self.repeated += other.repeated;
        self.refused += other.refused;
        self.decoded += other.decoded;
        self.held += other.held;
        self.failed += other.failed;
    }

    fn require_exact(&mut self, slot: &str, Verdict { comparison, error }: Verdict) {
        self.lost += comparison.lost.len();
        self.phantom += comparison.phantom.len();
        self.repeated += comparison.repeated.len();
        if let Some(error) = error {
            panic!("slot {slot} does not decode: {error}\n{comparison}");
        }
        assert!(comparison.is_exact(), "slot {slot}: {comparison}");
        self.decoded += 1;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Tally { failovers, in_doubt, rows, lost, phantom, repeated, refused, decoded, held, failed } =
            self;
        write!(
            f,
            "{failovers} failovers, {in_doubt} in doubt, {rows} rows, {lost} lost, {phantom} phantom, {repeated} repeated, \
             {refused} refused, {decoded} slots decoded, {held} held, {failed} clusters failed"
        )
    }
}

const READY: &str = "select slot_name from slotguard.status where ready";

/// The slots that a standby has shown ready in this round.
#[derive(Default)]
pub struct Promises {
    /// At some time, after which the load may have dropped them.
    shown: BTreeSet<String>,
    /// With all the WAL applied that the standby would ever get.
    last: BTreeSet<String>,
}

impl Promises {
    pub fn note_ready(&mut self, standby: &Node) {
        self.shown.extend(standby.column(READY));
    }

    pub fn note_ready_at_last(&mut self, standby: &Node) {
        standby.sql("select slotguard.sync()");
        self.last.extend(standby.column(READY));
    }
}

impl Rig {
    /// `subscriber_logged` is how long the subscriber's log was before the promotion.
    pub fn judge(&mut self, promises: &Promises, subscriber_logged: usize, tally: &mut Tally) {
        // Rows of the new timeline, which a consumer from beyond the fork would skip.
        self.load.insert(&self.primary, 0, 2);
        self.load.commit(0);
        let rows = self.primary.keys().len();
        tally.rows += rows - std::mem::replace(&mut self.rows, rows);

        self.judge_sink(tally);
        self.judge_subscriber(subscriber_logged, tally);
        for slot in (0..PASSING_SLOTS).map(passing_slot) {
            let status = self.primary.status(&slot);
            let is_held = status.as_ref().is_some_and(|status| status.row.get("held"));
            let reason = status.as_ref().and_then(|status| status.reason.as_deref());
            let detail = status.as_ref().and_then(|status| status.detail.as_deref()).unwrap_or_default();
            let is_lost = reason == Some("invalidated");
            assert!(
                !is_lost || detail.contains("still being created"),
                "the promotion has destroyed {slot}: {status:?}"
            );
            if is_lost {
                self.drop_when_released(&slot);
            }
            tally.held += usize::from(is_held);
            let usable = self.primary.try_slot(&slot).filter(|_| !is_held && !is_lost);
            if let Some(position) = usable.and_then(|slot| slot.confirmed_flush) {
                let owed = |key| self.load.is_owed(key, position);
                tally.require_exact(&slot, Sink::peeking(&slot).judge_owing(&self.primary, owed));
            } else {
                let was_promised = promises.last.contains(&slot)
                    || (promises.shown.contains(&slot) && !self.load.dropped.contains(&slot));
                assert!(!was_promised, "slot {slot} was ready, and is now {status:?}");
            }
        }
    }

    fn judge_sink(&mut self, tally: &mut Tally) {
        let after = self.sink_begins_after;
        let verdict = self.sink.judge_owing(&self.primary, |key| key > after);
        let is_refused =
            matches!(&verdict.error, Some(Error::Server(notice)) if notice.message.contains(REFUSAL));
        if is_refused && self.may_refuse(self.sink.position()) {
            tally.refused += 1;
            self.drop_when_released(SINK);
            self.new_sink();
        } else {
            tally.require_exact(SINK, verdict);
        }
    }

    fn judge_subscriber(&mut self, logged: usize, tally: &mut Tally) {
        let subscriber = self.subscriber.clone();
        let arrived = format!("select exists (select from t where id = {})", self.primary.write_marker());
        let is_refused = wait_for("the subscriber has caught up, or is refused", || {
            let is_refused = subscriber.log_since(logged).contains(REFUSAL);
            if is_refused || subscriber.get(&arrived) { Ok(is_refused) } else { Err("neither") }
        });
        if !is_refused {
            let comparison = Comparison::new(&self.primary.keys(), &subscriber.keys());
            return tally.require_exact(SUBSCRIPTION, Verdict { comparison, error: None });
        }
        let position = subscriber.get("select max(remote_lsn) from pg_replication_origin_status");
        assert!(self.may_refuse(position), "the subscriber was refused at {position}");
        tally.refused += 1;

        let subscription = subscriber.subscription(SUBSCRIPTION);
        subscription.disable();
        subscription.alter("set (slot_name = none)");
        for gid in subscriber.column::<String>("select gid from pg_prepared_xacts") {
            subscriber.sql(format!("rollback prepared '{gid}'"));
        }
        subscriber.sql(format!("drop subscription {SUBSCRIPTION}"));
        subscriber.sql("truncate t");
        self.drop_when_released(SUBSCRIPTION);
        self.new_subscription();
    }

    fn may_refuse(&self, position: Lsn) -> bool {
        !self.barrier && position > self.primary.fork()
    }

    fn drop_when_released(&self, slot: &str) {
        let sql = format!("select pg_drop_replication_slot('{slot}')");
        wait_until(&format!("{slot} can be dropped"), || self.primary.try_sql(&sql).is_ok());
    }
}
