//! The point at which a promotion left the old timeline, and consumers that read beyond it.

use serde::{Deserialize, Serialize};

use crate::{Lsn, Timeline};

/// No commit record is as short as this, and a new timeline does not begin with one.
const TOLERANCE: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fork {
    /// The end of the last record that both timelines share.
    pub lsn: Lsn,
    pub from: Timeline,
    pub to: Timeline,
}

impl Fork {
    /// Whether a consumer can have `position` only from a record that comes after the fork. Many clients add one to
    /// their last position, and some the length of its message.
    pub fn is_passed(&self, position: Lsn) -> bool {
        position.0 >= self.lsn.0 + TOLERANCE
    }
}

/// A timeline's ancestry: each timeline with the position at which it begins, oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct History(pub Vec<(Timeline, Lsn)>);

impl History {
    /// The timeline that holds the byte at `lsn`.
    pub fn timeline_at(&self, lsn: Lsn) -> Timeline {
        let holder = self.0.iter().rev().find(|(_, begin)| *begin <= lsn);
        holder.or(self.0.first()).map_or(Timeline(1), |(timeline, _)| *timeline)
    }

    /// Where this history leaves `timeline`. None if it is the newest, or no ancestor.
    ///
    /// That can be a later switch than its own: a restore that stops before the timeline it was
    /// heading for has begun still names that one as its parent.
    pub fn fork_from(&self, timeline: Timeline) -> Option<Fork> {
        let since = self.forks().skip_while(|fork| fork.from != timeline);
        since.min_by_key(|fork| fork.lsn).map(|fork| Fork { from: timeline, ..fork })
    }

    pub fn last_fork(&self) -> Option<Fork> {
        self.forks().last()
    }

    fn forks(&self) -> impl Iterator<Item = Fork> {
        self.0.windows(2).map(|pair| Fork { lsn: pair[1].1, from: pair[0].0, to: pair[1].0 })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history() -> History {
        History(vec![(Timeline(1), Lsn(0)), (Timeline(2), Lsn(100)), (Timeline(4), Lsn(200))])
    }

    #[test]
    fn the_fork_is_where_the_slots_own_timeline_ended() {
        let first = Fork { lsn: Lsn(100), from: Timeline(1), to: Timeline(2) };
        assert_eq!(history().fork_from(Timeline(1)), Some(first));
        assert_eq!(history().last_fork().unwrap().lsn, Lsn(200));
        assert_eq!((history().fork_from(Timeline(3)), history().fork_from(Timeline(4))), (None, None));
    }

    #[test]
    fn a_restore_to_before_an_earlier_fork_forks_where_it_stopped() {
        let history = History(vec![(Timeline(1), Lsn(0)), (Timeline(2), Lsn(200)), (Timeline(3), Lsn(100))]);
        assert_eq!(
            history.fork_from(Timeline(1)),
            Some(Fork { lsn: Lsn(100), from: Timeline(1), to: Timeline(3) })
        );
        assert_eq!(history.timeline_at(Lsn(250)), Timeline(3));
    }

    #[test]
    fn a_timeline_holds_the_byte_at_which_it_begins() {
        assert_eq!(history().timeline_at(Lsn(99)), Timeline(1));
        assert_eq!(history().timeline_at(Lsn(100)), Timeline(2));
    }

    #[test]
    fn only_a_position_that_a_later_record_can_end_at_has_passed_it() {
        let fork = history().fork_from(Timeline(1)).unwrap();
        assert!(!fork.is_passed(Lsn(101)) && !fork.is_passed(Lsn(126)) && fork.is_passed(Lsn(132)));
    }
}
