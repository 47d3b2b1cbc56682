//! What a standby may do with one of its slots, given the records that it has replayed.

use crate::Lsn;
use crate::record::Entry;
use crate::replayed::ReplayedSlots;
use crate::slot::{HELD_PLUGIN, Persistency, Slot, SlotState};
use crate::tag::{Tag, TagKind, Tagged};

/// A slot of this node, with what its folder says of it.
#[derive(Clone, Debug)]
pub struct LocalSlot {
    pub slot: Slot,
    pub tagged: Tagged,
}

impl LocalSlot {
    pub fn state(&self) -> &SlotState {
        &self.slot.state
    }

    /// Where its consumer would go on from. A slot that has `HELD_PLUGIN` may only be holding its place, and then
    /// nothing but its tag says that.
    fn undisguised(&self) -> Option<SlotState> {
        match self.state().plugin == HELD_PLUGIN {
            true => Some(self.tag()?.held?.state),
            false => Some(*self.state()),
        }
    }

    pub fn tag(&self) -> Option<&Tag> {
        self.tagged.tag()
    }

    /// Whether it is a copy, or a slot that this node recorded as a primary.
    pub fn is_recorded(&self) -> bool {
        self.tag().is_some_and(Tag::is_recorded)
    }
}

/// Who decides what becomes of a standby's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The follower makes it match its record, and drops it if the primary has no such slot.
    Managed,
    /// This node had it as a primary, and has replayed no record that supersedes it. Promoted now, the node
    /// goes on with the slot as it is.
    FormerPrimary,
    /// The server's own slot sync keeps it.
    ServerSync,
    /// A user made it. The follower never touches it.
    User,
}

/// `server_sync`: the server's own slot sync is running.
pub fn owner(local: &LocalSlot, replayed: &ReplayedSlots, server_sync: bool) -> Owner {
    let (state, synced) = (local.state(), local.slot.synced);
    let recorded = replayed.get(&state.name).map(|slot| &slot.entry);
    if local.slot.persistency != Persistency::Persistent {
        return if synced { Owner::ServerSync } else { Owner::User };
    }
    if !state.is_logical() {
        return Owner::User;
    }
    // Where the primary has taken the flag off, the server's sync would drop a slot that is still
    // guarded. It is taken back instead.
    if synced && server_sync && recorded.is_none_or(|entry| entry.state.failover) {
        return Owner::ServerSync;
    }
    let is_managed = match (&local.tagged, local.tagged.kind()) {
        (_, Some(TagKind::Copy)) => true,
        (_, Some(TagKind::Recorded { timeline, since })) => {
            let is_superseded = replayed.newest().is_some_and(|newest| {
                let later_timeline = newest.timeline > timeline;
                let after_tagging = newest.timeline == timeline && newest.end > since;
                match recorded {
                    _ if newest.timeline < timeline => false,
                    Some(_) if later_timeline => true,
                    // Another node has taken over with no new timeline.
                    Some(entry) if entry.fork.is_some_and(|fork| fork.lsn > since) => true,
                    Some(entry) if Some(entry.id) == local.tagged.id() => {
                        // The slot may have found its start between its last record and a crash.
                        let is_ahead = |own: SlotState| own.covers(&entry.state) && !entry.state.covers(&own);
                        !entry.state.is_creating() && !local.undisguised().is_some_and(is_ahead)
                    }
                    Some(_) => after_tagging,
                    None => replayed.is_complete() && (later_timeline || after_tagging),
                }
            });
            return if is_superseded { Owner::Managed } else { Owner::FormerPrimary };
        }
        (_, Some(TagKind::Clashing { .. })) | (Tagged::Unreadable(_), _) => false,
        // No user can make a tagged slot, or one with either flag, on a standby.
        (_, Some(TagKind::Unrecorded)) => recorded.is_some(),
        (Tagged::Damaged, _) => recorded.is_some() || replayed.is_complete(),
        // A slot in just the recorded state is a copy that has lost its tag, or as good as one.
        (_, None) => recorded.is_some_and(|entry| synced || state.failover || *state == entry.state),
    };
    if is_managed { Owner::Managed } else { Owner::User }
}

/// The state that a copy is to have.
///
/// The local slot can be ahead of its record: it was saved later than the follower's state before a restart,
/// or this node was the primary, or has served the slot's consumer. It then keeps its positions, so that they never
/// move back, unless they lie beyond `history_end`, in WAL that this node will never have.
pub fn wanted(entry: &Entry, local: Option<&LocalSlot>, history_end: Lsn) -> SlotState {
    if let Some(cause) = entry.state.invalidated {
        return entry.state.invalidated_by(cause);
    }
    let same = local.filter(|local| local.tagged.id() == Some(entry.id)).and_then(LocalSlot::undisguised);
    same.filter(|own| own.confirmed <= history_end).map_or(entry.state, |own| restored(&entry.state, &own))
}

/// The state that a primary's own slot is to have after a restart, given its last record.
///
/// The server saves positions lazily, but a change of two_phase at once. Where that differs, the
/// slot is the newer of the two. Otherwise each position is the further one: the server moves each on its own, once
/// the confirmed position allows that.
pub fn restored(local: &SlotState, recorded: &SlotState) -> SlotState {
    if !(local.is_usable() && recorded.is_usable() && local.same_two_phase(recorded)) {
        return *local;
    }
    SlotState {
        restart: local.restart.max(recorded.restart),
        confirmed: local.confirmed.max(recorded.confirmed),
        catalog_xmin: local.catalog_xmin.raised_to(recorded.catalog_xmin),
        ..*local
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Record;
    use crate::slot::SlotId;
    use crate::testing::{entry, record, state};
    use crate::{Timeline, Xid};

    fn tagged(kind: TagKind) -> Tagged {
        Tagged::Yes(Box::new(Tag { kind, ..Tag::new(SlotId(1), 7) }))
    }

    fn local(state: &SlotState, tagged: &Tagged) -> LocalSlot {
        let slot = Slot {
            index: 0,
            state: *state,
            persistency: Persistency::Persistent,
            active_pid: None,
            synced: false,
            effective_catalog_xmin: state.catalog_xmin,
            xmin: Xid::NONE,
        };
        LocalSlot { slot, tagged: tagged.clone() }
    }

    fn replayed(timeline: u32, slots: Vec<Entry>) -> ReplayedSlots {
        let mut replayed = ReplayedSlots::default();
        replayed.apply(Record { timeline: Timeline(timeline), ..record(true, slots) }, Lsn(100), Lsn(110));
        replayed
    }

    #[test]
    fn a_slot_that_a_user_made_is_never_claimed() {
        let known = replayed(1, vec![entry("s", 10, 20)]);
        assert_eq!(owner(&local(&state("s", 50, 60), &Tagged::No), &known, false), Owner::User);
    }

    #[test]
    fn a_slot_with_no_tag_in_just_the_recorded_state_is_a_copy() {
        let known = replayed(1, vec![entry("s", 10, 20)]);
        assert_eq!(owner(&local(&state("s", 10, 20), &Tagged::No), &known, false), Owner::Managed);
    }

    #[test]
    fn a_slot_whose_folder_cannot_be_read_is_left_alone() {
        let unreadable = Tagged::Unreadable("too many open files".into());
        for known in [replayed(1, vec![]), replayed(1, vec![entry("s", 10, 20)])] {
            assert_eq!(owner(&local(&state("s", 50, 60), &unreadable), &known, false), Owner::User);
        }
    }

    #[test]
    fn an_old_primary_keeps_its_slot_until_a_record_supersedes_it() {
        let own = tagged(TagKind::Recorded { timeline: Timeline(1), since: Lsn(200) });
        let slot = state("s", 210, 300);
        let claimed = |replayed: ReplayedSlots| owner(&local(&slot, &own), &replayed, false);
        assert_eq!(claimed(ReplayedSlots::default()), Owner::FormerPrimary);
        assert_eq!(claimed(replayed(1, vec![])), Owner::FormerPrimary);
        assert_eq!(claimed(replayed(1, vec![entry("s", 210, 250)])), Owner::FormerPrimary);
        assert_eq!(claimed(replayed(1, vec![entry("s", 210, 300)])), Owner::Managed);
        assert_eq!(claimed(replayed(2, vec![entry("s", 210, 250)])), Owner::Managed);
        assert_eq!(claimed(replayed(2, vec![])), Owner::Managed);
    }

    #[test]
    fn a_flagged_slot_is_the_servers_only_while_its_sync_runs() {
        let mut flagged = entry("s", 10, 20);
        flagged.state.failover = true;
        let mut synced = local(&flagged.state, &Tagged::No);
        synced.slot.synced = true;
        assert_eq!(owner(&synced, &replayed(1, vec![flagged]), true), Owner::ServerSync);
        assert_eq!(owner(&synced, &replayed(1, vec![flagged]), false), Owner::Managed);
        assert_eq!(owner(&synced, &replayed(1, vec![]), false), Owner::User);
    }

    #[test]
    fn a_copy_that_is_ahead_stays_ahead_only_as_the_same_slot_in_this_history() {
        let (copy, ahead, recorded) = (tagged(TagKind::Copy), state("s", 30, 90), entry("s", 10, 20));
        assert_eq!(wanted(&recorded, Some(&local(&ahead, &copy)), Lsn::MAX), ahead);
        assert_eq!(wanted(&recorded, Some(&local(&ahead, &copy)), Lsn(80)), recorded.state);
        let again = Entry { id: SlotId(2), ..recorded };
        assert_eq!(wanted(&again, Some(&local(&ahead, &copy)), Lsn::MAX), recorded.state);
    }

    #[test]
    fn a_held_slot_is_ahead_only_by_what_its_tag_says() {
        let (disguised, recorded) =
            (SlotState { plugin: HELD_PLUGIN, ..state("s", 900, 90) }, entry("s", 10, 20));
        let of = |held| {
            let tag = Tag { held, ..Tag::of_copy(&recorded, 7) };
            wanted(&recorded, Some(&local(&disguised, &Tagged::Yes(Box::new(tag)))), Lsn::MAX)
        };
        assert_eq!((of(None), of(Some(entry("s", 30, 90)))), (recorded.state, state("s", 30, 90)));
    }

    #[test]
    fn a_served_copy_gets_the_further_of_each_position() {
        let served = local(&state("s", 10, 90), &tagged(TagKind::Copy));
        assert_eq!(wanted(&entry("s", 30, 50), Some(&served), Lsn::MAX), state("s", 30, 90));
    }

    #[test]
    fn a_change_of_two_phase_is_taken_whole() {
        let mut switched = entry("s", 10, 20);
        (switched.state.two_phase, switched.state.two_phase_at) = (true, Lsn(20));
        let (copy, ahead) = (tagged(TagKind::Copy), state("s", 10, 90));
        assert_eq!(wanted(&switched, Some(&local(&ahead, &copy)), Lsn::MAX), switched.state);
        assert_eq!(restored(&switched.state, &ahead), switched.state);
    }

    #[test]
    fn a_restart_brings_a_slot_up_to_its_record_and_never_down() {
        assert_eq!(restored(&state("s", 10, 20), &state("s", 15, 90)), state("s", 15, 90));
        assert_eq!(restored(&state("s", 15, 90), &state("s", 10, 20)), state("s", 15, 90));
    }
}
