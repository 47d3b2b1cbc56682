//! The takeover: once recovery is over, makes each slot this primary's own, or holds it.
//!
//! Its part of the safety argument: promotion decides nothing. It only ends the stream of records. A slot's fate is
//! fixed by the WAL up to there and by what this node still has, and neither changes while the worker is slow.
//!
//! 1. Until every record has been read and the [`ending`] is stored, the gate lets nobody read or create a logical slot.
//! 2. From then on each slot goes its own way, which `slotguard_model::life` decides. A copy that is in its recorded
//!    state is let go at once, with nothing written: the WAL is its durable form. Any other is *held*. Its name is taken,
//!    its WAL and catalog are kept, its consumer is refused with the reason, and it is looked at again until the cause
//!    is gone.
//! 3. Only a slot that is proven beyond repair is invalidated: its catalog has been pruned or rewritten.
//! 4. The anchor and the ending go last. After a crash the ending makes this node do all of this again, now with its own
//!    records read too, and these say which slots are held and which have been dropped.
//!
//! After a plain restart the same steps only bring each slot up to its last record.

mod catalog;
mod ending;
mod held;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use slotguard_model::copy::LocalSlot;
use slotguard_model::life::{Failover, Stage, Standing};
use slotguard_model::node::{NodeState, Role};
use slotguard_model::physical::PhysicalEntry;
use slotguard_model::reason::Reason;
use slotguard_model::record::Entry;
use slotguard_model::replayed::ReplayedSlots;
use slotguard_model::slot::{Slot, SlotState};
use slotguard_model::status::{StatusRow, StatusRows};
use slotguard_model::tag::Life;
use slotguard_model::{Lsn, Moment, Name, Xid};

use self::catalog::CatalogSearch;
use self::held::{HeldSlot, Review};
use crate::anchor::Anchor;
use crate::cache::SlotCache;
use crate::follower::Follower;
use crate::lease::duties::Duties;
use crate::physical::primary::PhysicalSlots;
use crate::physical::standby::PhysicalCopies;
use crate::prerequisites::Prerequisites;
use crate::recorder::Inheritance;
use crate::records::{Progress, RecordReader};
use crate::shared::Phase;
use crate::timing::{MOMENT, SLICE};
use crate::world::{Fault, Following, LogLine, Published};
use crate::{anchor, node, slots};

/// How often the held slots are looked at when nothing says that there is news.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

pub struct Takeover {
    pub records: RecordReader,
    /// This node may have written records in this run of the server, which replay has not pointed out.
    reads_on: bool,
    prerequisites: Prerequisites,
    physical: PhysicalCopies,
    /// The physical slots that it could not make. None if an earlier worker of this term has seen to them.
    pub missing_physical: Option<Vec<PhysicalEntry>>,
    /// Backfill for a held slot may be using the node's one fetching process. The follower may have left it running.
    pub wants_wal: bool,
    catalog: CatalogSearch,
    cache: SlotCache,
    /// None until every record has been read.
    recovered: Option<Recovered>,
    held: BTreeMap<Name, HeldSlot>,
    /// What other processes were last told of `held`.
    published: Option<Vec<StatusRow>>,
    next_review: Moment,
}

/// What the slots' fate goes by.
struct Recovered {
    /// The records up to the end of the WAL, as they were before this worker wrote any.
    replayed: ReplayedSlots,
    /// None after a plain restart.
    failover: Option<Failover>,
}

impl Recovered {
    fn standing(&self, world: &dyn Following) -> Standing<'_> {
        let stage = self.failover.as_ref().map_or(Stage::Restarted, Stage::FailedOver);
        Standing {
            replayed: &self.replayed,
            system_id: world.system_id(),
            server_sync: world.server_syncs_slots(),
            stage,
        }
    }
}

impl Takeover {
    /// Goes on from where the follower is.
    pub fn after(follower: Follower) -> Takeover {
        let (mut physical, mut prerequisites) = (follower.physical, follower.prerequisites);
        physical.stop_fetching();
        prerequisites.backfill.forget_failure();
        Takeover { physical, ..Takeover::new(follower.records, prerequisites) }
    }

    /// Starts from what is on disk.
    pub fn resume(world: &dyn Following, state: NodeState) -> Takeover {
        let prerequisites = Prerequisites::new(Anchor::load(world, state.folded.as_ref()));
        let mut records = RecordReader::resume(world, state.folded);
        records.own_from = state.ending.map(|ending| ending.at).or(world.replayed()).unwrap_or(Lsn::MAX);
        Takeover { reads_on: true, ..Takeover::new(records, prerequisites) }
    }

    fn new(records: RecordReader, prerequisites: Prerequisites) -> Takeover {
        Takeover {
            records,
            reads_on: false,
            prerequisites,
            physical: PhysicalCopies::default(),
            missing_physical: None,
            wants_wal: true,
            catalog: CatalogSearch::default(),
            cache: SlotCache::default(),
            recovered: None,
            held: BTreeMap::new(),
            published: None,
            next_review: Moment::default(),
        }
    }

    /// Whether it is known which slots there are to be, and what to log of each.
    pub fn knows_every_slot(&self) -> bool {
        // Where the records are complete, no standby has a slot that they do not name.
        let is_known =
            |it: &Recovered| it.replayed.is_complete() || !self.held.values().any(HeldSlot::is_unknown);
        self.recovered.as_ref().is_some_and(is_known)
    }

    pub fn has_failed_over(&self) -> bool {
        self.recovered.as_ref().is_some_and(|it| it.failover.is_some())
    }

    /// Does what there is to do, and says how long the worker may sleep.
    pub fn pass(
        &mut self,
        world: &dyn Following,
        lease: Option<&mut dyn Duties>,
        physical: &mut PhysicalSlots,
        asked: bool,
        reloaded: bool,
    ) -> Duration {
        if reloaded {
            self.prerequisites.backfill.retry_now();
        }
        if self.recovered.is_some() {
            // The next record must not say that a held slot's catalog is kept if the anchor has been invalidated,
            // be it before this review or during it.
            let is_valid = |anchor: &Slot| world.reread_slot(anchor).is_some_and(|now| now.state.is_valid());
            let has_lost_anchor =
                self.prerequisites.anchor.slot.as_ref().is_ok_and(|anchor| !is_valid(anchor));
            if asked || reloaded || has_lost_anchor || world.now() >= self.next_review {
                let before =
                    self.prerequisites.anchor.slot.is_ok().then_some(self.prerequisites.anchor.generation);
                self.review(world, physical, SLICE);
                if before.is_some_and(|before| before != self.prerequisites.anchor.generation) {
                    self.review(world, physical, Duration::ZERO);
                }
            }
            return self.next_review.since(world.now());
        }
        match self.records.read(world) {
            Progress::Reading => return Duration::ZERO,
            Progress::Waiting => return 10 * MOMENT,
            Progress::CaughtUp if std::mem::take(&mut self.reads_on) => {
                self.records.extend_to(world.end_of_records());
                return Duration::ZERO;
            }
            Progress::CaughtUp => {}
        }
        match self.begin(world, lease).inspect_err(|fault| world.report(fault)) {
            // The slots that need nothing written are let go before any other is written.
            Ok(true) => self.review(world, physical, Duration::ZERO),
            Ok(false) => return Duration::ZERO,
            Err(_) => return 10 * MOMENT,
        }
        self.next_review.since(world.now())
    }

    /// Settles the ending, and holds every slot. Returns false if older WAL must be read first.
    fn begin(&mut self, world: &dyn Following, lease: Option<&mut dyn Duties>) -> Result<bool, Fault> {
        if !self.records.replayed.has_whole_set()
            && ending::inherits(world, &node::load(world)?, &self.records.replayed, self.cache.refresh(world))
            && self.records.go_back(world)
        {
            return Ok(false);
        }
        let _ = world.failpoint("takeover_begin").inspect_err(|fault| world.report(fault));
        let shared = &world.shared().takeover;
        shared.settling_since.set_if_none(world.now());
        let (local, promotion) = (self.cache.refresh(world), lease.as_ref().map(|lease| lease.promotion()));
        let (state, failover) =
            ending::settle(world, &self.records.replayed, local, promotion.unwrap_or_default())?;
        if world.obstacle() == Some(Reason::WalLevel) {
            warn_of_undecodable_slots(world, &self.records.replayed);
            self.records.replayed.note_undecodable();
        }
        let recovered = Recovered { replayed: self.records.replayed.clone(), failover };
        let term = node::term(world)?.id;
        lease.into_iter().for_each(|lease| lease.open(&state, term, &recovered.replayed));
        if recovered.failover.is_some() && recovered.replayed.term() != Some(term) && world.enabled() {
            self.physical.follow(world, local, &recovered.replayed);
            self.missing_physical = Some(self.physical.missing(&recovered.replayed));
        }
        let names: BTreeSet<Name> = if shared.phase() == Phase::Reading {
            if let Some(failover) = &recovered.failover {
                if recovered.replayed.term() != Some(failover.term.id) {
                    shared.set_fork(failover.fork);
                }
                warn_of_unknown_slots(world, &recovered.replayed, local);
            }
            let logical =
                local.iter().filter(|local| local.state().is_logical() && !local.state().is_anchor());
            let recorded = recovered.replayed.slots().map(|slot| slot.entry.state.name);
            logical.map(|local| local.slot.name()).chain(recorded).collect()
        } else {
            // An earlier worker has let the others go, and they may be in use. It may have died just as it made a slot.
            world.recompute_for_every_session();
            world.published(Published::Held).rows.iter().map(|row| row.state.name).collect()
        };
        let not_yet = self.records.catching_up();
        self.held = names
            .into_iter()
            .map(|name| (name, HeldSlot::new(world, &recovered, name, not_yet.clone())))
            .collect();
        self.recovered = Some(recovered);
        // The copies' tags now have the fork.
        self.cache.forget();
        Ok(true)
    }

    /// Takes each held slot as far as it can go. Steps that take an fsync may begin for `time`.
    fn review(&mut self, world: &dyn Following, physical: &mut PhysicalSlots, time: Duration) {
        let Some(recovered) = &mut self.recovered else { return };
        for name in world.take_abandoned() {
            self.held.get_mut(&name).into_iter().for_each(HeldSlot::abandon);
        }
        if world.free_places() == 0
            && world.obstacle().is_none()
            && self.held.values().any(HeldSlot::needs_room)
        {
            physical.make_room(world);
        }
        let (local, before) = (self.cache.refresh(world), self.held.len());
        let by_name: BTreeMap<Name, &LocalSlot> =
            local.iter().map(|local| (local.slot.name(), local)).collect();
        // A slot was taken to be guarded while its tag could not be read.
        if let Some(failover) = &mut recovered.failover {
            let is_undecided = |name: &Name| self.held.get(name).is_some_and(HeldSlot::is_undecided);
            let is_guarded = |name: &Name| by_name.get(name).is_some_and(|it| slots::is_guarded(world, it));
            failover.unverified.retain(|name| !is_undecided(name) || is_guarded(name));
        }
        self.prerequisites.forget_files();
        self.prerequisites.anchor.observe(world, local);
        let holders =
            local.iter().map(|local| local.slot).filter(|slot| slot.is_pin() || slot.state.is_anchor());
        let mut review = Review {
            world,
            recovered,
            prerequisites: &mut self.prerequisites,
            catalog: &mut self.catalog,
            holders: holders.collect(),
            writes_until: world.now() + time,
            not_yet: self.records.catching_up(),
        };
        self.held.retain(|name, held| !held.advance(&mut review, by_name.get(name).copied()));
        if self.held.len() < before {
            world.recompute_horizons();
        }
        let is_settling = self.publish(world);

        let mut pauses = vec![if is_settling && time.is_zero() {
            Duration::ZERO
        } else if is_settling {
            MOMENT
        } else {
            REVIEW_EVERY
        }];
        if time.is_zero() {
            pauses.extend((!self.held.is_empty()).then_some(Duration::ZERO));
        } else if self.recovered.as_ref().is_some_and(|it| it.failover.is_some())
            && world.obstacle().is_none()
        {
            self.keep_anchor(world);
            self.wants_wal = self.prerequisites.wants_wal();
            if self.wants_wal {
                physical.stop_fetching();
            }
            let (is_verified, next_step) = self.prerequisites.backfill(world);
            pauses.extend(next_step);
            pauses.extend((is_verified | self.catalog.advance(world)).then_some(Duration::ZERO));
        } else {
            self.wants_wal = false;
        }
        self.next_review = world.now() + pauses.into_iter().fold(REVIEW_EVERY, Duration::min);
    }

    /// Tells the other processes which slots are held. Returns whether some slot only waits for its turn.
    fn publish(&mut self, world: &dyn Following) -> bool {
        let is_waiting = |held: &HeldSlot| match held.reason {
            Reason::CatchingUp { .. } | Reason::CheckingCatalog { .. } => true,
            Reason::NoFreeSlot { .. } | Reason::Failed { .. } | Reason::WalLevel => false,
            _ => held.needs_room() && world.free_places() > 0,
        };
        let (shared, rows) = (world.shared(), self.rows());
        let is_settling = self.held.values().any(is_waiting);
        let names = |rows: &[StatusRow]| rows.iter().map(|row| row.state.name).collect::<Vec<_>>();
        let has_let_go = self.published.as_deref().map(names) != Some(names(&rows));
        if self.published.as_ref() != Some(&rows) {
            world.publish(Published::Held, StatusRows { rows: rows.clone(), ..StatusRows::default() });
            self.published = Some(rows);
        }
        let has_settled = !is_settling && shared.takeover.settling_since.take().is_some();
        shared.takeover.set_phase(Phase::Holding);
        if has_let_go || has_settled {
            shared.epoch.fetch_add(1, SeqCst);
            world.wake_waiters();
        }
        // What is to be logged for a held slot can change with nothing else changing.
        shared.worker.hurried.set(shared.worker.hurried.get() || has_let_go || !self.held.is_empty());
        self.held.values().any(|held| matches!(held.reason, Reason::CatchingUp { .. }))
    }

    /// Has the anchor hold what the held slots need, and no more of the catalog once there is a pin for the rest.
    fn keep_anchor(&mut self, world: &dyn Following) {
        let entries: Vec<Entry> = self.held.values().filter_map(HeldSlot::entry).collect();
        if entries.is_empty() && anchor::find(world).is_none() {
            return;
        }
        let local = self.cache.refresh(world);
        let oldest = anchor::oldest_holdable(world);
        let needed = entries
            .iter()
            .filter_map(|entry| entry.state.needs_wal_from())
            .filter(|&from| from >= oldest)
            .min();
        self.prerequisites.anchor.keep(world, local, &self.records, needed);
        let Ok(anchor) = self.prerequisites.anchor.slot else { return };
        world.set_idle_clock(&anchor, false);
        let horizon = Xid::oldest(entries.iter().map(Entry::horizon));
        // A new pin holds nothing for the earlier records, until one has followed it.
        let recorded = self.records.replayed.newest().map_or(Xid::NONE, |newest| newest.horizon);
        let has_taken_over = |pin: &Slot| pin.effective_catalog_xmin != Xid::NONE && pin.holds(recorded);
        let is_pinned = local.iter().any(|local| local.slot.is_pin() && has_taken_over(&local.slot));
        if is_pinned && anchor.effective_catalog_xmin != horizon && anchor.holds(horizon) {
            world.change_slot(&anchor, &mut |slot: &mut Slot| {
                (slot.state.catalog_xmin, slot.effective_catalog_xmin) = (horizon, horizon);
            });
            world.recompute_horizons();
        }
    }

    /// Has a held slot invalidated at the next review.
    pub fn give_up(&mut self, name: &Name) {
        self.held.get_mut(name).into_iter().for_each(HeldSlot::give_up);
    }

    /// What the recorder must know.
    pub fn inheritance(&self) -> Inheritance<'_> {
        let held = self.held.iter().filter(|(_, held)| !held.is_recordable());
        Inheritance {
            held: held.map(|(name, held)| (*name, held.entry())).collect(),
            replayed: self.recovered.as_ref().map(|it| &it.replayed),
            needs_room: self.held.values().any(HeldSlot::needs_room),
        }
    }

    pub fn holds(&self, name: &Name) -> bool {
        self.held.contains_key(name)
    }

    /// A row for each held slot.
    pub fn rows(&self) -> Vec<StatusRow> {
        let row = |(name, held): (&Name, &HeldSlot)| {
            let state = held.entry().map(|entry| entry.state).or(held.seen.map(|slot| slot.state));
            let state = state.unwrap_or(SlotState { name: *name, ..SlotState::default() });
            StatusRow { held: true, ..StatusRow::new(state, true, Some(held.reason.clone())) }
        };
        self.held.iter().map(row).collect()
    }

    /// The recorder has just left the records current. Returns whether the takeover is done.
    pub fn finish(&mut self, world: &dyn Following) -> bool {
        let Some(recovered) = &self.recovered else { return false };
        // With no ending, a slot that is still tagged as another term's would be taken for one that nobody has checked.
        let is_to_adopt = |local: &LocalSlot, it: &Failover| {
            local.tagged.is_unusable() || local.tag().is_some_and(|tag| tag.is_to_adopt(it.term.id))
        };
        let local = self.cache.refresh(world);
        if !self.held.is_empty()
            || recovered.failover.iter().any(|it| local.iter().any(|local| is_to_adopt(local, it)))
        {
            return false;
        }
        let _ = world.failpoint("takeover_finish").inspect_err(|fault| world.report(fault));
        if !self.prerequisites.anchor.remove(world) {
            return false;
        }
        if let Some(Failover { term, .. }) = recovered.failover {
            let folded = self.records.folded(Lsn::MAX, Vec::new());
            let finished = node::update(world, |state| {
                (state.role, state.ending, state.folded) = (Role::Primary(term), None, folded);
                state.own_slot = None;
            });
            if finished.inspect_err(|fault| world.report(fault)).is_err() {
                return false;
            }
        }
        world.per_slot().iter().for_each(|place| place.set_copy(None));
        world.shared().takeover.set_phase(Phase::Done);
        true
    }
}

/// The server would not start again with a logical slot, so they are made, invalid, only once wal_level has been raised.
fn warn_of_undecodable_slots(world: &dyn Following, replayed: &ReplayedSlots) {
    for slot in replayed.slots() {
        world.log(
            LogLine::warning(format!("slotguard has lost replication slot \"{}\"", slot.entry.state.name))
                .detail("This node has become the primary with wal_level below logical.")
                .hint("Its name stays taken. Set wal_level to logical and restart, drop the slot, and start its consumer afresh."),
        );
    }
}

fn warn_of_unknown_slots(world: &dyn Following, replayed: &ReplayedSlots, local: &[LocalSlot]) {
    let was_primary = local.iter().any(|local| matches!(local.tagged.life(), Some(Life::Own(_))));
    if world.enabled()
        && world.shared().node.start().ends_in_failover()
        && !was_primary
        && !replayed.is_complete()
    {
        world.log(
            LogLine::warning("slotguard does not know all of the old primary's slots")
                .detail("Recovery ended with no readable record of the whole set. Any slot that is not here now has been lost.")
                .hint("Stop the consumers of missing slots before they create them anew and skip transactions."),
        );
    }
}
