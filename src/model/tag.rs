//! The tag: a file that slotguard keeps in a slot's folder, for what the server does not store.
//!
//! It goes when the slot goes, and base backups and pg_rewind leave it out. So it gives a slot an identity,
//! which a name cannot: a slot can be dropped and made again between two looks of the worker.

use serde::{Deserialize, Serialize};

use crate::fork::{Fork, History};
use crate::record::Entry;
use crate::slot::{Mark, SlotId, SlotState};
use crate::{Lsn, Name, Timeline};

/// How the slot stands to the records in the WAL.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TagKind {
    /// This node's slot, which no record names.
    Unrecorded,
    /// This node's slot as the primary of `timeline`. Every record that ends after `since` knows of it.
    Recorded { timeline: Timeline, since: Lsn },
    /// A copy of another node's slot.
    Copy,
    /// A user's slot that had the name of a recorded one when this node was promoted. It has been given
    /// `HELD_PLUGIN` in place of `plugin`, so that the recorded slot's consumer cannot read from it.
    Clashing { plugin: Name },
}

/// The highest position that a slot's consumer has confirmed. Minors before 15.14, 16.10 and 17.6 let a
/// stale reply move confirmed_flush back, and a checkpoint then saves the lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HighestConfirmed {
    pub confirmed: Lsn,
    pub two_phase: bool,
    pub two_phase_at: Lsn,
}

impl HighestConfirmed {
    pub fn of(state: &SlotState) -> HighestConfirmed {
        let SlotState { confirmed, two_phase, two_phase_at, .. } = *state;
        HighestConfirmed { confirmed, two_phase, two_phase_at }
    }

    /// `state`, with its position brought up to this one, unless two_phase has changed since: a high position
    /// beside the two_phase_at of a lower one would send a COMMIT PREPARED without its transaction.
    pub fn lift(&self, state: SlotState) -> SlotState {
        let applies = (state.two_phase, state.two_phase_at) == (self.two_phase, self.two_phase_at);
        if applies && state.is_usable() {
            SlotState { confirmed: state.confirmed.max(self.confirmed), ..state }
        } else {
            state
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    pub id: SlotId,
    /// The cluster that the slot belongs to.
    pub system_id: u64,
    pub kind: TagKind,
    /// The slot came to this node as a copy.
    pub inherited: bool,
    pub mark: Mark,
    /// Set from a promotion until the consumer, having started at or below the fork, reads on past it.
    pub fork: Option<Fork>,
    /// From then until the consumer has confirmed a position beyond it. No record has this.
    pub unconfirmed: Option<Fork>,
    pub highest: Option<HighestConfirmed>,
    /// Why the takeover has invalidated the slot.
    pub lost: Option<String>,
    /// While the slot has `HELD_PLUGIN`: what it is to be once it can work.
    pub held: Option<Entry>,
}

impl Tag {
    pub fn new(id: SlotId, system_id: u64) -> Tag {
        Tag {
            id,
            system_id,
            kind: TagKind::Unrecorded,
            inherited: false,
            mark: Mark::None,
            fork: None,
            unconfirmed: None,
            highest: None,
            lost: None,
            held: None,
        }
    }

    /// The tag of a copy. It has the mark and the fork already, so that a promotion need not write it before
    /// the slot's consumer starts.
    pub fn of_copy(entry: &Entry, system_id: u64) -> Tag {
        let mark = if entry.marked { Mark::Guarded } else { Mark::None };
        Tag { kind: TagKind::Copy, inherited: true, mark, fork: entry.fork, ..Tag::new(entry.id, system_id) }
    }

    /// Whether the primary's records decide what becomes of the slot on a standby.
    pub fn is_recorded(&self) -> bool {
        matches!(self.kind, TagKind::Recorded { .. } | TagKind::Copy)
    }

    pub fn is_recorded_on(&self, current: Timeline) -> bool {
        matches!(self.kind, TagKind::Recorded { timeline, .. } if timeline == current)
    }

    /// The fork that the slot's consumer has yet to start at or below, on the primary of `history`. For a slot
    /// that this node had on an earlier timeline, that is known before it has been written into the tag.
    pub fn open_fork(&self, confirmed: Lsn, history: &History) -> Option<Fork> {
        let TagKind::Recorded { timeline, .. } = self.kind else { return self.fork };
        self.fork.or(history.fork_from(timeline).filter(|fork| !fork.is_passed(confirmed)))
    }
}

/// What was found in a slot's folder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Tagged {
    #[default]
    No,
    /// slotguard wrote a tag, but the file makes no sense or has been removed.
    Damaged,
    /// The folder could not be looked into, so there may be a tag or none.
    Unreadable(String),
    Yes(Box<Tag>),
}

impl Tagged {
    pub fn tag(&self) -> Option<&Tag> {
        match self {
            Tagged::Yes(tag) => Some(tag),
            Tagged::No | Tagged::Damaged | Tagged::Unreadable(_) => None,
        }
    }

    pub fn id(&self) -> Option<SlotId> {
        self.tag().map(|tag| tag.id)
    }

    pub fn kind(&self) -> Option<TagKind> {
        self.tag().map(|tag| tag.kind)
    }

    /// Whether another look could tell more.
    pub fn is_unusable(&self) -> bool {
        matches!(self, Tagged::Damaged | Tagged::Unreadable(_))
    }

    pub fn is_copy(&self) -> bool {
        self.kind() == Some(TagKind::Copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::state;

    #[test]
    fn the_highest_position_lifts_only_under_the_same_two_phase() {
        let highest = HighestConfirmed::of(&state("s", 10, 90));
        assert_eq!(highest.lift(state("s", 10, 50)).confirmed, Lsn(90));
        let switched = SlotState { two_phase: true, two_phase_at: Lsn(50), ..state("s", 10, 50) };
        assert_eq!(highest.lift(switched), switched);
    }

    #[test]
    fn the_fork_of_a_slot_from_an_earlier_timeline_is_open_until_the_slot_has_passed_it() {
        let history = History(vec![(Timeline(1), Lsn(0)), (Timeline(2), Lsn(100))]);
        let open = |timeline, confirmed| {
            let kind = TagKind::Recorded { timeline: Timeline(timeline), since: Lsn(1) };
            Tag { kind, ..Tag::new(SlotId(1), 7) }.open_fork(Lsn(confirmed), &history)
        };
        assert_eq!(open(1, 50), history.last_fork());
        assert_eq!((open(1, 150), open(2, 50)), (None, None));
    }
}
