//! What this node's subscriptions may tell their publishers.
//!
//! A publisher never sends again what its slot has had confirmed. If a subscriber confirms a transaction and
//! then loses it, in a crash or a failover, the publisher starts after it and nobody is told.
//!
//! # Why nothing is confirmed that the quorum lacks
//!
//! 1. A worker confirms a position once it has flushed each transaction that it has applied up to there. It
//!    does not know what an earlier worker left unflushed, so the WAL is flushed when a stream begins.
//! 2. So all that a position stands for lies before the end of the flushed WAL, as of the moment when the
//!    worker confirms it. The position is held until the quorum has flushed that far.
//! 3. Dropping a tablesync slot confirms all that is in it. So that waits for the quorum to have the commit
//!    which says that the table no longer needs it.
//! 4. A node in doubt may lack what its old primary has confirmed, so it starts no subscription that the old
//!    primary had.

use std::collections::VecDeque;
use std::time::Duration;

use slotguard_model::lease::Doubt;
use slotguard_model::{Lsn, Moment, Xid};

/// Beyond this many held positions, each new one takes the place of the last. That only delays the last.
const HELD_LIMIT: usize = 1024;
/// A publisher that is shutting down gets this long for its last confirmation, which pg_upgrade needs.
pub const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

/// The subscriber's node, as one of its logical replication workers sees it.
pub trait Subscriber {
    /// Flushes all the WAL that has been logged.
    fn flush(&self);
    /// The end of the flushed WAL.
    fn flushed(&self) -> Lsn;
    /// How far the quorum has flushed. With no barrier it is at least [`Subscriber::flushed`].
    fn cleared(&self) -> Lsn;
    fn now(&self) -> Moment;
    /// Whether a test has taken this rule out, to show that it is needed.
    fn skips(&self, rule: &str) -> bool;
}

/// A point in this node's WAL that something waits for the quorum to reach.
#[derive(Clone, Copy, Debug)]
pub struct Mark {
    pub local: Lsn,
    pub since: Moment,
}

impl Mark {
    /// Lies after all that this node has committed so far.
    pub fn after_commits(node: &dyn Subscriber) -> Mark {
        if !node.skips("subscription_flushes_first") {
            node.flush();
        }
        Mark::after_flushed(node)
    }

    fn after_flushed(node: &dyn Subscriber) -> Mark {
        Mark { local: node.flushed(), since: node.now() }
    }

    pub fn is_cleared(&self, node: &dyn Subscriber) -> bool {
        self.local <= node.cleared() || node.skips("subscription_step_waits")
    }
}

/// The flush positions of one stream from a publisher.
#[derive(Debug, Default)]
pub struct Confirmations {
    /// Positions in the publisher's WAL, in ascending order, each with what the quorum must have first.
    held: VecDeque<(Lsn, Mark)>,
    /// The newest position that the publisher may be told.
    released: Lsn,
}

impl Confirmations {
    pub fn begin(node: &dyn Subscriber) -> Confirmations {
        Mark::after_commits(node);
        Confirmations::default()
    }

    /// The worker is about to confirm `position`.
    pub fn hold(&mut self, node: &dyn Subscriber, position: Lsn) {
        if position <= self.held.back().map_or(self.released, |(last, _)| *last) {
            return;
        }
        let (mark, is_full) = (Mark::after_flushed(node), self.held.len() >= HELD_LIMIT);
        match self.held.back_mut() {
            Some((last, old)) if is_full || old.local == mark.local => {
                (*last, old.local) = (position, mark.local)
            }
            _ => self.held.push_back((position, mark)),
        }
    }

    /// Lets go of the positions that the quorum has caught up with. Returns whether there were any.
    pub fn release(&mut self, node: &dyn Subscriber) -> bool {
        if self.held.is_empty() {
            return false;
        }
        let cleared = if node.skips("subscription_holds_positions") { Lsn::MAX } else { node.cleared() };
        let count = self.held.partition_point(|(_, mark)| mark.local <= cleared);
        self.held.drain(..count).next_back().inspect(|(position, _)| self.released = *position).is_some()
    }

    /// The flush position for a status message. [`Lsn::NONE`] confirms nothing.
    ///
    /// A walsender that is shutting down asks for replies until the flush position is all that it has sent.
    /// With no flush position it goes by the write position, which is never held. Other messages keep theirs,
    /// as a client without one drops out of the publisher's synchronous standbys.
    pub fn flush_position(&self, node: &dyn Subscriber, is_asked_for: bool) -> Lsn {
        let has_waited = |oldest: Mark| node.now().since(oldest.since) >= SHUTDOWN_GRACE;
        let gives_way = is_asked_for && self.oldest().is_some_and(has_waited);
        if gives_way && !node.skips("subscription_lets_publisher_stop") { Lsn::NONE } else { self.released }
    }

    /// What the position that has been held the longest is waiting for.
    pub fn oldest(&self) -> Option<Mark> {
        self.held.front().map(|(_, mark)| *mark)
    }

    pub fn newest(&self) -> Option<Mark> {
        self.held.back().map(|(_, mark)| *mark)
    }
}

/// Whether a subscription may have confirmed, on the old primary, transactions that this node lacks.
/// `created` is the transaction that made the subscription, or a permanent xid once its row is frozen.
pub fn is_in_doubt(doubt: &Doubt, created: Xid) -> bool {
    created.precedes(doubt.first_xid)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[derive(Default)]
    struct Node {
        flushed: Cell<u64>,
        cleared: Cell<u64>,
    }

    impl Subscriber for Node {
        fn flush(&self) {}

        fn flushed(&self) -> Lsn {
            Lsn(self.flushed.get())
        }

        fn cleared(&self) -> Lsn {
            Lsn(self.cleared.get())
        }

        fn now(&self) -> Moment {
            Moment(self.flushed.get())
        }

        fn skips(&self, _rule: &str) -> bool {
            false
        }
    }

    #[test]
    fn a_long_wait_takes_bounded_memory_and_releases_nothing_early() {
        let (node, mut confirmations) = (Node::default(), Confirmations::default());
        let last = 3 * HELD_LIMIT as u64;
        for step in 1..=last {
            node.flushed.set(step);
            confirmations.hold(&node, Lsn(10 * step));
        }
        assert_eq!(confirmations.held.len(), HELD_LIMIT);
        assert_eq!(confirmations.oldest().map(|mark| mark.since), Some(Moment(1)));
        for (cleared, released) in
            [(0, 0), (5, 50), (last - 1, 10 * (HELD_LIMIT as u64 - 1)), (last, 10 * last)]
        {
            node.cleared.set(cleared);
            assert_eq!(confirmations.release(&node), released > 0);
            assert_eq!(confirmations.flush_position(&node, false), Lsn(released));
        }
        assert!(confirmations.oldest().is_none());
    }
}
