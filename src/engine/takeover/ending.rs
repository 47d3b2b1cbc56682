//! How recovery ended, and from that what each slot is to become.
//!
//! All of it follows from the WAL and the tags. So it comes out the same however late the worker gets to it, and
//! again after a crash.

use slotguard_model::copy::{self, LocalSlot, Owner};
use slotguard_model::fork::Fork;
use slotguard_model::reason::Reason;
use slotguard_model::record::{Entry, Hold, Unpinned};
use slotguard_model::replayed::{ReplayedSlot, ReplayedSlots};
use slotguard_model::slot::{HELD_PLUGIN, Invalidation, Persistency, SlotId, SlotState};
use slotguard_model::tag::{Tag, TagKind, Tagged};
use slotguard_model::{Lsn, Name, Timeline};

use crate::recorder::{self, snapshots::Snapshots};
use crate::records::RecordReader;
use crate::world::{Fault, LogLine, World};
use crate::{anchor, copies, follower, slots};

pub struct Ending {
    /// The records up to the end of the WAL, as they were before this worker wrote any.
    pub replayed: ReplayedSlots,
    /// Recovery ended in a promotion, in this run of the server.
    pub promoted: bool,
    /// This node has been a standby since it last finished a takeover. Otherwise it has merely been restarted.
    pub inherits: bool,
    /// Where this node last began to write WAL. None if it has logged its slots since.
    pub at: Option<Lsn>,
    /// The latest point at which that can have been. A restart in the WAL does not say which node wrote it.
    latest_at: Option<Lsn>,
    /// The fork that the consumers of the recorded slots may have read beyond.
    pub fork: Option<Fork>,
    /// A copy that is ahead of its record and beyond this comes from WAL that this history does not have.
    history_end: Lsn,
}

/// What is to become of a name.
pub enum Plan {
    /// It is none of the takeover's business.
    Leave,
    /// The slot's tag cannot be read, so nobody knows yet whose slot it is.
    Undecided(Fault),
    /// It is a copy of a slot that the old primary had dropped, or of another cluster's.
    Drop,
    /// The slot is good as it is, and only its tag is to be replaced by this one.
    Retag(Box<Tag>),
    /// It is this primary's own, and only to be brought up to its last record: the server saves positions lazily.
    Restore(Option<Box<Entry>>),
    /// A user's slot has the name of this recorded one.
    Clash(Box<Entry>),
    Inherit(Box<Inherited>),
}

/// A slot that is to be used once this node has all that it needs.
pub struct Inherited {
    /// What the slot is to be. `held` is always set.
    pub entry: Entry,
    /// The tag that it is to have by then.
    pub tag: Tag,
    /// The end of a record that says just this of the slot, but for the fork. Its consumer need not wait for another.
    pub recorded_at: Option<Lsn>,
}

/// See [`Ending::inherits`].
pub fn inherits(world: &dyn World, local: &[LocalSlot]) -> Result<bool, Fault> {
    let promoted = world.shared().replay.is_archive_recovery.get();
    Ok(promoted || local.iter().any(|local| is_inherited(world, local)) || anchor::is_present(world)?)
}

/// A tag of an earlier timeline may be all that is left of a promotion, if the worker never ran on the standby.
fn is_inherited(world: &dyn World, local: &LocalSlot) -> bool {
    local.tag().is_some_and(|tag| tag.is_recorded() && !tag.is_recorded_on(world.timeline()))
        || local.state().plugin == HELD_PLUGIN
}

impl Ending {
    /// `records` has read all there is. `resumed_on` is the timeline of the state that it started from.
    pub fn new(
        world: &dyn World,
        records: &RecordReader,
        resumed_on: Timeline,
        inherits: bool,
        local: &[LocalSlot],
    ) -> Ending {
        let (history, mut replayed) = (world.history(), records.replayed.clone());
        if world.obstacle() == Some(Reason::WalLevel) {
            forget_undecodable(world, &mut replayed);
        }
        let promoted = world.shared().replay.is_archive_recovery.get();
        let (timeline, inherits) =
            (world.timeline(), inherits || local.iter().any(|it| is_inherited(world, it)));
        let by_history = match replayed.newest() {
            Some(newest) => history.fork_from(newest.timeline),
            None => history.last_fork(),
        };
        let last_promotion =
            history.last_fork().map(|fork| fork.lsn).filter(|_| promoted || by_history.is_some());
        // A standby that is started without standby.signal begins no timeline. It runs crash recovery, and the
        // checkpoint that ends that is the first that it has written.
        let restarts = records.restarts.filter(|_| !promoted);
        let at = last_promotion.max(restarts.map(|(first, _)| first));
        let latest_at = at.max(restarts.map(|(_, last)| last));
        let same_timeline = at.filter(|_| !promoted).map(|lsn| Fork { lsn, from: timeline, to: timeline });
        let left = history.fork_from(resumed_on).map(|fork| fork.lsn);
        let history_end = left.into_iter().chain(at).min().unwrap_or(Lsn::MAX);
        let fork = by_history.or(same_timeline).filter(|_| inherits);
        Ending { replayed, promoted, inherits, at, latest_at, fork, history_end }
    }

    /// What the records leave unknown of the catalog before this node took over.
    fn unpinned(&self) -> Option<Unpinned> {
        let Some(at) = self.latest_at else {
            // The records that are lost may have been this node's own, of a time when nothing held the catalog.
            let from = self.replayed.unpinned_from(Lsn::MAX).filter(|_| !self.replayed.has_read_all())?;
            return Some(Unpinned { from, until: None });
        };
        Some(Unpinned { from: self.replayed.unpinned_from(at)?.min(at), until: Some(at) })
    }

    fn unpinned_since(&self, from: Lsn) -> Unpinned {
        Unpinned { from, until: self.latest_at.map(|at| at.max(from)) }
    }

    fn hold(&self, state: &SlotState, earlier: Option<Hold>, unpinned: Option<Unpinned>) -> Option<Hold> {
        let end = self.fork.map(|fork| fork.lsn).into_iter().chain(self.at).min();
        let earlier = earlier.unwrap_or_default();
        let beyond = earlier.beyond.or(end.filter(|&end| state.confirmed > end));
        Some(Hold { beyond, unpinned: Unpinned::union(earlier.unpinned, unpinned) })
    }

    /// The recorded slot of this name, as this primary is to record it for as long as it is held.
    pub fn inherited(&self, world: &dyn World, name: &Name) -> Option<Entry> {
        let entry = self.replayed.get(name).filter(|_| self.inherits)?.entry;
        let fork = entry.fork.filter(|_| !world.skips("earlier_fork")).or(self.fork);
        let state = copy::wanted(&entry, None, Lsn::MAX);
        Some(Entry { state, fork, held: self.hold(&state, entry.held, self.unpinned()), ..entry })
    }

    pub fn plan(&self, world: &dyn World, name: &Name, local: Option<&LocalSlot>) -> Plan {
        let (recorded, inherited) = (self.replayed.get(name), self.inherited(world, name));
        // A node that is switched off keeps no copies, and takes no name from anybody.
        let wanted = inherited.filter(|_| world.enabled());
        let Some(local) = local else {
            let wanted = wanted.filter(|_| self.promoted || !world.skips("remaking_after_crash"));
            return wanted.map_or(Plan::Leave, |entry| as_copy(world, entry, recorded));
        };
        let clash = || wanted.map_or(Plan::Leave, |entry| Plan::Clash(Box::new(entry)));
        if !local.state().is_logical() || local.slot.persistency != Persistency::Persistent {
            return clash();
        }
        if let Some(plan) = self.plan_by_tag(world, local, recorded) {
            return plan;
        }
        // After a crash, the tag may know more of the slot than any record does.
        let held = local.tag().and_then(|tag| tag.held);
        match (copy::owner(local, &self.replayed, false), inherited, held) {
            // This node made it as the primary, and could log it but not tag it.
            (_, Some(entry), _)
                if local.tagged == Tagged::No
                    && entry.id == SlotId::UNKNOWN
                    && entry.state == SlotState { confirmed: Lsn::NONE, ..*local.state() } =>
            {
                self.unrecorded(world, local, entry.unpinned())
            }
            (Owner::Managed, Some(entry), _) => self.plan_copy(world, local, entry, recorded),
            (Owner::User, Some(_), _) => clash(),
            (Owner::Managed, None, _) if self.is_dropped(held) => Plan::Drop,
            (_, Some(inherited), Some(entry)) => self.as_it_is(world, local, entry, inherited.unpinned()),
            // No record names it, so whoever has been the primary since the tag was written kept no catalog for it.
            (_, None, Some(entry)) => {
                // Nor need this node have, if it has lost the records that it wrote itself. The tag is younger than the fork.
                let from = entry.state.confirmed.max(entry.fork.map_or(Lsn::NONE, |fork| fork.lsn));
                self.as_it_is(world, local, entry, Some(Unpinned { from, until: None }))
            }
            (Owner::FormerPrimary, ..) => self.plan_own(world, local, recorded),
            // No record of it is left. Its state was recorded at its own position or later.
            (_, None, None) if local.is_recorded() || local.tagged == Tagged::Damaged => {
                self.unrecorded(world, local, Some(self.unpinned_since(local.state().confirmed)))
            }
            // A user's slot that has streamed on this standby may stream on past the fork. Any other position beyond
            // the fork means something else on this timeline, and the server would skip up to it.
            _ if self.promoted
                && local.state().is_valid()
                && self.at.is_some_and(|at| local.state().confirmed > at)
                && !world.per_slot()[local.slot.index].decoded_in_recovery.matches(*name)
                && slots::is_guarded(world, local) =>
            {
                self.unrecorded(world, local, None)
            }
            _ => Plan::Leave,
        }
    }

    /// Whether a copy that no record names is one of a slot that is gone. This node's own records leave out a slot
    /// while slotguard is switched off, and one that the takeover had not got to before a crash.
    fn is_dropped(&self, held: Option<Entry>) -> bool {
        self.replayed.is_complete() && (self.promoted || (held.is_none() && !self.replayed.is_switched_off()))
    }

    /// The cases in which the records have no say over the slot.
    fn plan_by_tag(
        &self,
        world: &dyn World,
        local: &LocalSlot,
        recorded: Option<&ReplayedSlot>,
    ) -> Option<Plan> {
        let (state, tag) = (local.state(), local.tag());
        let is_disguised = state.plugin == HELD_PLUGIN;
        // The node has run as a primary without slotguard, or with the gate switched off. A copy never
        // gets beyond both its record and the fork.
        let copied_up_to =
            self.at.map(|at| recorded.map_or(at, |recorded| recorded.entry.state.confirmed.max(at)));
        // Nobody has used it since the server started, so beyond that point it is a copy that a recovery target left ahead.
        let was_open = (!self.promoted && state.confirmed <= world.redo()) || !world.enabled();
        // A recovery target can leave a copy far ahead. The takeover may have said so, and crashed before it set it back.
        let is_held_here = recorded.is_some_and(|it| it.entry.held.is_some())
            && self.replayed.newest().is_some_and(|newest| newest.timeline == world.timeline())
            && tag.is_some_and(|tag| tag.kind == TagKind::Copy);
        let has_been_used = was_open
            && !is_disguised
            && !is_held_here
            && copied_up_to.is_some_and(|end| state.confirmed > end);
        let has_been_used =
            match (has_been_used && world.enabled()).then(|| copies::was_left_ahead(world, state)) {
                None => has_been_used,
                Some(Ok(was_left_ahead)) => !was_left_ahead,
                Some(Err(fault)) => return Some(Plan::Undecided(fault)),
            };
        // Another node has been the primary of this timeline since, and has made a slot of this name.
        let is_replaced = |tag: &Tag, since: Lsn| {
            let entry = recorded.map(|it| it.entry).filter(|it| ![tag.id, SlotId::UNKNOWN].contains(&it.id));
            entry.is_some_and(|it| it.state.confirmed.max(it.state.restart) > since)
        };
        let own = |tag: Tag| {
            let kind = TagKind::Recorded { timeline: world.timeline(), since: world.end_of_wal() };
            Plan::Retag(Box::new(Tag { kind, fork: None, held: None, ..tag }))
        };
        Some(match (&local.tagged, tag) {
            // pg_createsubscriber has made a new cluster of a standby.
            (_, Some(tag)) if tag.system_id != world.system_id() => match tag.inherited {
                true => Plan::Drop,
                false => Plan::Retag(Box::new(Tag { mark: tag.mark, ..Tag::new(tag.id, world.system_id()) })),
            },
            (_, Some(tag))
                if self.inherits
                    && has_been_used
                    && tag.is_recorded()
                    && !tag.is_recorded_on(world.timeline()) =>
            {
                own(tag.clone())
            }
            (_, Some(tag @ Tag { kind: TagKind::Recorded { since, .. }, held: None, .. }))
                if !is_disguised
                    && (!self.inherits
                        || (!self.promoted
                            && tag.is_recorded_on(world.timeline())
                            && !is_replaced(tag, *since))) =>
            {
                let last = recorded.map(|recorded| recorded.entry).filter(|entry| entry.id == tag.id);
                Plan::Restore(last.filter(|_| !world.skips("restoring")).map(Box::new))
            }
            // The recorder gives it a tag.
            (Tagged::Damaged | Tagged::Unreadable(_), _) if has_been_used => Plan::Leave,
            // Only its tag can tell whether that record is of this slot.
            (Tagged::Unreadable(problem), _) if recorded.is_some() => Plan::Undecided(Fault::new(problem)),
            _ if !self.inherits => Plan::Leave,
            (Tagged::Unreadable(problem), _) => Plan::Undecided(Fault::new(problem)),
            _ => return None,
        })
    }

    fn plan_copy(
        &self,
        world: &dyn World,
        local: &LocalSlot,
        mut entry: Entry,
        recorded: Option<&ReplayedSlot>,
    ) -> Plan {
        let state = local.state();
        // The server's own sync vouches for its copy, but 17's does not carry two_phase_at.
        let is_synced =
            local.slot.synced && world.server_syncs_slots() && local.slot.holds(state.catalog_xmin);
        let is_good = state.is_usable() && state.plugin != HELD_PLUGIN;
        if is_synced && is_good && entry.state.is_usable() && state.confirmed > entry.state.confirmed {
            let state = match entry.state.two_phase {
                true => entry.state.with_positions_of(state),
                false => *state,
            };
            let entry = Entry { state, held: self.hold(&state, None, None), ..entry };
            return with_own_snapshot(world, entry)
                .map_or_else(Plan::Undecided, |entry| as_copy(world, entry, None));
        }
        // The primary could not read the slot's snapshot, and logged it with no position. The copy is still good, unless
        // the catalog has moved on.
        if entry.state.is_creating()
            && entry.id != SlotId::UNKNOWN
            && is_good
            && state.confirmed <= copies::history_end(&entry, Lsn::MAX)
            && state.same_two_phase(&entry.state)
            && local.tagged.id() == Some(entry.id)
        {
            let held = self.hold(state, entry.held, Some(self.unpinned_since(state.confirmed)));
            return with_own_snapshot(world, Entry { state: *state, held, ..entry })
                .map_or_else(Plan::Undecided, |entry| as_copy(world, entry, None));
        }
        let earlier = local
            .tag()
            .and_then(|tag| tag.held)
            .filter(|held| held.id == entry.id)
            .and_then(|held| held.unpinned());
        // On 16 and later replay has seen a pruning, though the records gave no cause to look for one.
        let conflict = self.at.filter(|_| follower::has_conflicted(&local.slot, &entry.state));
        let conflict = conflict.map(|at| Unpinned { from: at, until: Some(at) });
        entry.held = self.hold(&entry.state, entry.held, Unpinned::union(earlier, conflict));
        let history_end = self
            .at
            .filter(|_| copies::is_in_history(world, local))
            .unwrap_or(copies::history_end(&entry, self.history_end));
        let state = copy::wanted(&entry, Some(local), history_end);
        match state.restart == entry.state.restart {
            true => as_copy(world, Entry { state, ..entry }, recorded),
            false => with_own_snapshot(world, Entry { state, ..entry })
                .map_or_else(Plan::Undecided, |entry| as_copy(world, entry, recorded)),
        }
    }

    /// A slot that this node had when it was last a primary, and of which no record has said anything newer.
    fn plan_own(&self, world: &dyn World, local: &LocalSlot, recorded: Option<&ReplayedSlot>) -> Plan {
        let mut entry = recorder::entry(world, local, true);
        if let Some(last) = recorded.filter(|recorded| recorded.entry.id == entry.id) {
            entry.state = copy::restored(&entry.state, &last.entry.state);
        }
        // The timeline has changed more than once. That need not mean that another node was the primary, but if
        // one was, it logged nothing, and may have pruned what the slot needs.
        let left = match local.tagged.kind() {
            Some(TagKind::Recorded { timeline, .. }) => {
                world.history().fork_from(timeline).map(|fork| fork.lsn)
            }
            _ => None,
        };
        let between = left.zip(self.at).filter(|(left, at)| left < at);
        if between.is_some() && world.skips("repeated_promotions") {
            entry.state = entry.state.invalidated_by(Invalidation::WalRemoved);
        }
        let between = between.map(|(from, at)| Unpinned { from, until: Some(at) });
        with_own_snapshot(world, entry).map_or_else(Plan::Undecided, |entry| {
            self.as_it_is(world, local, entry, Unpinned::union(between, self.unpinned()))
        })
    }

    /// A slot of which nothing is known but its own state.
    fn unrecorded(&self, world: &dyn World, local: &LocalSlot, unpinned: Option<Unpinned>) -> Plan {
        let entry = recorder::entry(world, local, true);
        let id = local.tagged.id().map_or_else(|| world.random().map(SlotId), Ok);
        id.and_then(|id| with_own_snapshot(world, Entry { id, fork: entry.fork.or(self.fork), ..entry }))
            .map_or_else(Plan::Undecided, |entry| self.as_it_is(world, local, entry, unpinned))
    }

    /// The slot is to be `entry`, and to keep the tag that it has.
    fn as_it_is(
        &self,
        world: &dyn World,
        local: &LocalSlot,
        mut entry: Entry,
        unpinned: Option<Unpinned>,
    ) -> Plan {
        // The slot has been held, and neither its tag nor any record says what it was.
        if entry.state.plugin == HELD_PLUGIN {
            entry.state = entry.state.invalidated_by(Invalidation::WalRemoved);
        }
        // A position beyond an earlier fork is one that this node has handed out itself.
        let at = self.at.max(entry.fork.map(|fork| fork.lsn)).filter(|_| self.at.is_some());
        let beyond = at.filter(|&at| entry.state.confirmed > at);
        let earlier = entry.held.unwrap_or_default();
        let hold =
            Hold { beyond: earlier.beyond.or(beyond), unpinned: Unpinned::union(earlier.unpinned, unpinned) };
        let tag = local
            .tag()
            .map_or_else(|| Tag::of_copy(&entry, world.system_id()), |tag| Tag { held: None, ..tag.clone() });
        Plan::Inherit(Box::new(Inherited {
            entry: Entry { held: Some(hold), ..entry },
            tag,
            recorded_at: None,
        }))
    }
}

/// The WAL that this node writes now cannot be decoded, so the slots are beyond repair. They cannot even be left in
/// place: the server would not start again with a logical slot.
fn forget_undecodable(world: &dyn World, replayed: &mut ReplayedSlots) {
    for slot in replayed.slots() {
        world.log(
            LogLine::warning(format!("slotguard has lost replication slot \"{}\"", slot.entry.state.name))
                .detail("This node has become the primary with wal_level below logical.")
                .hint("Stop the slot's consumer before it creates the slot anew and skips transactions."),
        );
    }
    replayed.note_wal_level_lowered();
}

pub fn as_copy(world: &dyn World, entry: Entry, recorded: Option<&ReplayedSlot>) -> Plan {
    let (tag, recorded_at) = (Tag::of_copy(&entry, world.system_id()), recorded.map(|recorded| recorded.lsn));
    Plan::Inherit(Box::new(Inherited { entry, tag, recorded_at }))
}

/// `entry`, with the snapshot that this node has for its state. That state is not a recorded one.
fn with_own_snapshot(world: &dyn World, entry: Entry) -> Result<Entry, Fault> {
    let snapshot =
        if entry.state.is_usable() { Snapshots::default().first_of(world, &entry.state)? } else { None };
    Ok(Entry { snapshot, ..entry })
}
