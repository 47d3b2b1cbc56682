//! The takeover: once recovery is over, makes each slot this primary's own, or holds it.
//!
//! Its part of the safety argument: promotion decides nothing. It only ends the stream of records. A slot's fate is
//! fixed by the WAL up to there and by what this node still has, and neither changes while the worker is slow.
//!
//! 1. Until every record has been read, the gate lets nobody read or create a logical slot.
//! 2. From then on each slot goes its own way. A copy that is in its recorded state is let go at once, with nothing
//!    written: the WAL is its durable form. Any other is *held*. Its name is taken, its WAL and catalog are kept, its
//!    consumer is refused with the reason, and it is looked at again until the cause is gone.
//! 3. Only a slot that is proven beyond repair is invalidated: its catalog has been pruned or rewritten, or it never
//!    had a start.
//! 4. The anchor and its state file go last. After a crash they make this node do all of this again, now with its
//!    own records read too, and these say which slots are held and which have been dropped.
//!
//! After a plain restart the same steps only bring each slot up to its last record.

mod catalog;
mod ending;
mod held;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use slotguard_model::copy::LocalSlot;
use slotguard_model::reason::Reason;
use slotguard_model::record::Entry;
use slotguard_model::slot::{Slot, SlotState};
use slotguard_model::status::{StatusRow, StatusRows};
use slotguard_model::tag::TagKind;
use slotguard_model::{Lsn, Moment, Name, Timeline, Xid};

use self::catalog::CatalogSearch;
use self::ending::Ending;
use self::held::{HeldSlot, Review};
use crate::anchor::Anchor;
use crate::follower::{self, Follower};
use crate::lease::duties::Duties;
use crate::prerequisites::Prerequisites;
use crate::recorder::{Inheritance, Written, pin};
use crate::records::{Progress, RecordReader};
use crate::shared::Phase;
use crate::slots::SlotCache;
use crate::timing::{MOMENT, SLICE};
use crate::world::{LogLine, Published, World};
use crate::{anchor, ask, slots};

/// How often the held slots are looked at when nothing says that there is news.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

pub struct Takeover {
    records: RecordReader,
    /// This node may have written records in this run of the server, which replay has not pointed out.
    reads_on: bool,
    /// See `Follower::resumed_on`.
    resumed_on: Timeline,
    prerequisites: Prerequisites,
    catalog: CatalogSearch,
    cache: SlotCache,
    /// None until every record has been read.
    ending: Option<Ending>,
    held: BTreeMap<Name, HeldSlot>,
    /// What other processes were last told of `held`.
    published: Option<Vec<StatusRow>>,
    next_review: Moment,
    /// Nothing is held any more, and the anchor goes once the recorder has done without it.
    is_leaving: bool,
}

impl Takeover {
    /// Goes on from where the follower is.
    pub fn after(world: &dyn World, follower: Follower) -> Takeover {
        Takeover {
            resumed_on: follower.resumed_on,
            ..Takeover::new(world, follower.records, follower.prerequisites)
        }
    }

    /// Starts from what is on disk.
    pub fn resume(world: &dyn World) -> Takeover {
        let ((anchor, loaded), replay) = (Anchor::load(world), &world.shared().replay);
        let promoted = replay.is_archive_recovery.get();
        let records = match loaded.position {
            position if promoted => {
                let from = position
                    .or_else(|| pin::readable_unread(world))
                    .or(replay.first.get().get())
                    .or(world.replayed());
                RecordReader::following(world, loaded.replayed, from.unwrap_or_else(|| world.redo()))
            }
            Some(position) => RecordReader::between(loaded.replayed, position, world.end_of_records()),
            // The checkpoint that has ended crash recovery is the fork, so the reader must get that far.
            None if anchor::is_present(world).unwrap_or(false) => {
                let from = replay.first.get().get().unwrap_or_else(|| world.redo());
                RecordReader::between(None, from, world.end_of_records())
            }
            None => records_of_crash_recovery(world),
        };
        Takeover { reads_on: promoted, ..Takeover::new(world, records, Prerequisites::new(anchor)) }
    }

    fn new(world: &dyn World, records: RecordReader, prerequisites: Prerequisites) -> Takeover {
        Takeover {
            resumed_on: follower::first_timeline(world, &records.replayed),
            records,
            reads_on: false,
            prerequisites,
            catalog: CatalogSearch::default(),
            cache: SlotCache::default(),
            ending: None,
            held: BTreeMap::new(),
            published: None,
            next_review: Moment::default(),
            is_leaving: false,
        }
    }

    /// Whether it is known which slots there are to be, and what to log of each.
    pub fn knows_every_slot(&self) -> bool {
        // Where the records are complete, no standby has a slot that they do not name.
        let is_known =
            |ending: &Ending| ending.replayed.is_complete() || !self.held.values().any(HeldSlot::is_unknown);
        self.ending.as_ref().is_some_and(is_known)
    }

    fn has_read(&self) -> bool {
        self.ending.is_some()
    }

    /// Does what there is to do, and says how long the worker may sleep.
    pub fn pass(
        &mut self,
        world: &dyn World,
        lease: Option<&mut dyn Duties>,
        asked: bool,
        reloaded: bool,
    ) -> Duration {
        if reloaded {
            self.prerequisites.backfill.retry_now();
        }
        if self.has_read() {
            // The next record must not say that a held slot's catalog is kept if the anchor has been invalidated,
            // be it before this review or during it.
            let is_valid = |anchor: &Slot| world.reread_slot(anchor).is_some_and(|now| now.state.is_valid());
            let has_lost_anchor =
                self.prerequisites.anchor.slot.as_ref().is_ok_and(|anchor| !is_valid(anchor));
            if asked || reloaded || has_lost_anchor || world.now() >= self.next_review {
                let before =
                    self.prerequisites.anchor.slot.is_ok().then_some(self.prerequisites.anchor.generation);
                self.review(world, SLICE);
                if before.is_some_and(|before| before != self.prerequisites.anchor.generation) {
                    self.review(world, Duration::ZERO);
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
        let inherits = ending::inherits(world, self.cache.refresh(world));
        let Ok(inherits) = inherits.inspect_err(|fault| world.report(fault)) else { return 10 * MOMENT };
        if inherits && self.records.go_back(world) {
            return Duration::ZERO;
        }
        self.begin(world, inherits);
        if let (Some(lease), Some(ending)) = (lease, &self.ending) {
            lease.open(&ending.replayed, ending.at.or(world.replayed()).unwrap_or_default());
        }
        // The slots that need nothing written are let go before any other is written.
        self.review(world, Duration::ZERO);
        self.next_review.since(world.now())
    }

    fn begin(&mut self, world: &dyn World, inherits: bool) {
        let _ = world.failpoint("takeover_begin").inspect_err(|fault| world.report(fault));
        let shared = &world.shared().takeover;
        shared.settling_since.set_if_none(world.now());
        let local = self.cache.refresh(world);
        let ending = Ending::new(world, &self.records, self.resumed_on, inherits, local);
        let names: BTreeSet<Name> = if shared.phase() == Phase::Reading {
            ending.fork.into_iter().for_each(|fork| shared.set_fork(fork));
            warn_of_unknown_slots(world, &ending, local);
            let logical =
                local.iter().filter(|local| local.state().is_logical() && !local.state().is_anchor());
            let recorded = ending.replayed.slots().map(|slot| slot.entry.state.name);
            logical.map(|local| local.slot.name()).chain(recorded).collect()
        } else {
            // An earlier worker has let the others go, and they may be in use. It may have died just as it made a slot.
            world.recompute_for_every_session();
            world.published(Published::Held).rows.iter().map(|row| row.state.name).collect()
        };
        let not_yet = self.records.catching_up();
        self.held = names
            .into_iter()
            .map(|name| (name, HeldSlot::new(world, &ending, name, not_yet.clone())))
            .collect();
        self.ending = Some(ending);
        // The copies' tags now have the fork.
        self.cache.forget();
    }

    /// Takes each held slot as far as it can go. Steps that take an fsync may begin for `time`.
    fn review(&mut self, world: &dyn World, time: Duration) {
        let Some(ending) = &self.ending else { return };
        for name in world.take_abandoned() {
            self.held.get_mut(&name).into_iter().for_each(HeldSlot::abandon);
        }
        let (local, before) = (self.cache.refresh(world), self.held.len());
        self.prerequisites.forget_files();
        self.prerequisites.anchor.observe(world, local);
        let holders =
            local.iter().map(|local| local.slot).filter(|slot| slot.is_pin() || slot.state.is_anchor());
        let mut review = Review {
            world,
            ending,
            prerequisites: &mut self.prerequisites,
            catalog: &mut self.catalog,
            holders: holders.collect(),
            writes_until: world.now() + time,
            not_yet: self.records.catching_up(),
        };
        let by_name: BTreeMap<Name, &LocalSlot> =
            local.iter().map(|local| (local.slot.name(), local)).collect();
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
        } else if self.ending.as_ref().is_some_and(|ending| ending.inherits) {
            self.keep_anchor(world);
            let (is_verified, next_step) = self.prerequisites.backfill(world);
            pauses.extend(next_step);
            pauses.extend((is_verified | self.catalog.advance(world)).then_some(Duration::ZERO));
        }
        self.next_review = world.now() + pauses.into_iter().fold(REVIEW_EVERY, Duration::min);
    }

    /// Tells the other processes which slots are held. Returns whether some slot only waits for its turn.
    fn publish(&mut self, world: &dyn World) -> bool {
        let is_waiting = |held: &HeldSlot| match held.reason {
            Reason::CatchingUp { .. } | Reason::CheckingCatalog { .. } => true,
            Reason::NoFreeSlot { .. } | Reason::Failed { .. } => false,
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
    fn keep_anchor(&mut self, world: &dyn World) {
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

    /// What the recorder must know.
    pub fn inheritance(&self) -> Inheritance<'_> {
        let held = self.held.iter().filter(|(_, held)| !held.is_recordable());
        Inheritance {
            held: held.map(|(name, held)| (*name, held.entry())).collect(),
            replayed: self.ending.as_ref().map(|ending| &ending.replayed),
            anchor_stays: !self.is_leaving,
            needs_room: self.held.values().any(HeldSlot::needs_room),
        }
    }

    /// This node's own records go into the state file as another's would. So the file always describes one point of the
    /// WAL, whatever role the node has at its next start.
    pub fn note_written(&mut self, written: Vec<Written>) {
        for (record, start, end) in written {
            self.records.apply_own(record, start, end);
        }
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
    pub fn finish(&mut self, world: &dyn World) -> bool {
        let Some(ending) = self.ending.as_ref().filter(|_| self.held.is_empty()) else { return false };
        if ending.inherits {
            // With no anchor, a slot that is still tagged as a copy would be one with no record after a restart.
            if self.cache.refresh(world).iter().any(|local| local.tagged.is_copy()) {
                return false;
            }
            // If there is no room for the pin, the standbys must hear of that before the catalog is let go.
            if !std::mem::replace(&mut self.is_leaving, true) {
                ask::hurry(world);
                return false;
            }
        }
        let _ = world.failpoint("takeover_finish").inspect_err(|fault| world.report(fault));
        if !self.prerequisites.anchor.remove(world) {
            return false;
        }
        pin::forget_unread(world);
        world.per_slot().iter().for_each(|place| place.set_copy(None));
        world.shared().takeover.set_phase(Phase::Done);
        true
    }
}

/// The records that crash recovery has replayed, if any. WAL older than every slot may be gone.
fn records_of_crash_recovery(world: &dyn World) -> RecordReader {
    let replay = &world.shared().replay;
    let oldest = slots::oldest_restart(world);
    let (first, end) = match (pin::unread(world), replay.last_end.get()) {
        (Some(unread), Lsn::NONE) => (unread, world.end_of_records()),
        (unread, last_end) => (unread.unwrap_or(replay.first.get()), last_end),
    };
    RecordReader::between(None, first.max(oldest.unwrap_or(Lsn::MAX)), end)
}

fn warn_of_unknown_slots(world: &dyn World, ending: &Ending, local: &[LocalSlot]) {
    let was_primary = local.iter().any(|local| matches!(local.tagged.kind(), Some(TagKind::Recorded { .. })));
    if world.enabled() && ending.promoted && !was_primary && !ending.replayed.is_complete() {
        world.log(
            LogLine::warning("slotguard does not know all of the old primary's slots")
                .detail("Recovery ended with no readable record of the whole set. Any slot that is not here now has been lost.")
                .hint("Stop the consumers of missing slots before they create them anew and skip transactions."),
        );
    }
}
