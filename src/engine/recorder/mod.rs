//! The recorder: looks at a primary's slots in shared memory, and logs a record for each change.
//!
//! Its part of the safety argument: wherever the WAL is cut off, the newest record of a slot
//!
//! 1. names a state that the slot once had, as it comes from one read under the slot's spinlock. Its
//!    confirmed position is one that the consumer has confirmed, so a failover can repeat a transaction, but
//!    cannot skip one;
//! 2. has its catalog, as the [`pin`] is lowered before the record is written and raised only after a later
//!    one is flushed;
//! 3. has its decoding snapshot, which it or an earlier record carries: see [`snapshots`].
//!
//! So every prefix of the WAL is a usable failover point.
//!
//! A pass goes over the slots that have changed, which [`crate::cache`] finds, and over the few whose entry can change
//! though they do not. A slot that it leaves out keeps its last record, for which all of the above still holds.

mod pin;
pub mod snapshots;
mod status;
mod tagging;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use slotguard_model::copy::LocalSlot;
use slotguard_model::lease::Membership;
use slotguard_model::logged::{LoggedSlots, Observed, Plan, Put, Scope};
use slotguard_model::pace::Pace;
use slotguard_model::physical::PhysicalEntry;
use slotguard_model::record::{Entry, Protection, Record};
use slotguard_model::replayed::ReplayedSlots;
use slotguard_model::slot::{PIN, Slot, Tablesync};
use slotguard_model::tag::{Life, Tag, Tagged};
use slotguard_model::{Lsn, Name, Xid};

use self::pin::Pin;
use self::snapshots::{Shipped, Snapshots};
use crate::cache::{Changes, SlotCache};
use crate::timing::{MOMENT, TICK};
use crate::world::{Fault, Recording};
use crate::{node, slots};

/// After a pass that could not finish.
const RETRY: Duration = Duration::from_millis(4);
/// A client that reads a slot through SQL this often counts as one that has it acquired. Otherwise the slot would come
/// to rest between any two polls, and each write on a quiet primary would cost a second record.
const POLL_GAP: Duration = Duration::from_secs(1);
/// How long a record may wait for another process to flush it.
const FLUSH_WITHIN: Duration = Duration::from_millis(20);
/// A pass starts over when a slot moves under it, but not for ever.
const ATTEMPTS: usize = 8;

/// What an unfinished takeover asks of the recorder.
#[derive(Default)]
pub struct Inheritance<'a> {
    /// The slots that are the takeover's business still, each with what is to be logged for it, if that is known.
    pub held: BTreeMap<Name, Option<Entry>>,
    /// Has the snapshots that those entries name.
    pub replayed: Option<&'a ReplayedSlots>,
    /// Some copy has yet to be made, and needs a place in the array more than the pin does.
    pub needs_room: bool,
}

/// A record that has been logged, with the end of the WAL record before it and its own.
pub type Written = (Record, Lsn, Lsn);

#[derive(Default)]
pub struct Recorder {
    cache: SlotCache,
    /// The slots that the next pass is to go over, so far.
    changes: Changes,
    /// What `status` shows may have changed in more than positions since this was last cleared.
    pub has_news: bool,
    logged: LoggedSlots,
    pace: Pace,
    /// The start of the checkpoint that the last whole set answered, and what that set promised.
    whole: Option<(Lsn, Protection)>,
    /// The slots that could not be recorded as they are.
    faults: BTreeMap<Name, Fault>,
    /// Whether each plugin is allowed, as of the last pass over all slots.
    allowed: BTreeMap<Name, bool>,
    /// The tablesync slots that the last pass saw.
    tablesync: BTreeSet<Name>,
    last: Outcome,
    has_saved_pin: bool,
    has_written: bool,
    /// The records of the last pass.
    written: Vec<Written>,
    /// The end of a record that may not have been flushed yet.
    unflushed: Option<Lsn>,
    /// Goes into each record of the whole set.
    pub membership: Option<Membership>,
    /// So do these, and into the next record if they have moved.
    pub physical: Vec<PhysicalEntry>,
    pub has_physical_moved: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Outcome {
    /// The records are current, and there is nothing else to do.
    Done,
    /// The records are current, but the pin is missing, some tag is left to write, or a slot is being polled.
    Recorded,
    /// The records are current, but positions change faster than the pace, and the last record is left for a commit to
    /// flush. That spares both nodes an fsync, and each process on the way a wake-up.
    Streaming,
    /// Only positions have changed, and the pace allows no record yet.
    PutOff,
    /// A slot moved under the pass, or the pass failed.
    #[default]
    Unfinished,
}

impl Recorder {
    /// A slot that is still where `replayed` has it keeps its `confirmed_at`.
    pub fn inherit_times(&mut self, replayed: &ReplayedSlots) {
        self.logged.inherit(replayed.slots().map(|slot| slot.entry));
    }

    /// Has the next pass go over every slot. A setting has changed, or who is in charge of them.
    pub fn reconsider(&mut self) {
        self.changes.add(Changes::all());
        self.last = Outcome::Unfinished;
    }

    /// Whether the next pass has nothing to go by but the time, and what consumers have told it.
    pub fn is_routine(&self, world: &dyn Recording) -> bool {
        !world.shared().worker.hurried.get() && self.has_answered(world.redo())
    }

    /// Logs what `scope` asks for, and returns how long the worker may sleep. `asked`: somebody waits for the
    /// record, so it is not put off.
    pub fn pass(
        &mut self,
        world: &dyn Recording,
        scope: Scope,
        asked: bool,
        inheritance: &Inheritance<'_>,
    ) -> Result<Duration, Fault> {
        let worker = &world.shared().worker;
        self.written.clear();
        if scope == Scope::Whole {
            self.whole = None;
        }
        let is_routine = !worker.hurried.swap(false) && !asked && self.has_answered(world.redo());
        self.flush(world)?;
        let is_paced = is_routine && matches!(self.last, Outcome::PutOff | Outcome::Streaming);
        if is_paced && !self.pace.allows(world.now()) {
            return Ok(self.until_allowed(world));
        }
        worker.nudged.set(false);
        if !is_routine || self.last == Outcome::Unfinished {
            self.cache.distrust();
        }
        if !self.look(world) && is_routine && self.is_idle() {
            return Ok(TICK);
        }
        self.last = Outcome::Unfinished;
        for _ in 0..ATTEMPTS {
            self.last = self.record(world, scope, asked, is_paced, inheritance)?;
            if self.last != Outcome::Unfinished {
                break;
            }
            self.cache.sweep(world, &mut self.changes);
        }
        if !self.is_current() {
            // Until the next look, confirmations need not wake the worker.
            worker.nudged.set(true);
            return Ok(if self.last == Outcome::PutOff { self.until_allowed(world) } else { RETRY });
        }
        if self.last == Outcome::Streaming {
            worker.nudged.set(true);
            self.adopt_tags(world, inheritance);
            return Ok(self.until_allowed(world).min(FLUSH_WITHIN));
        }
        // Consumers that wait for the record go on now, and not after the tags.
        world.wake_waiters();
        // The scope is exact when the worker is about to exit.
        let has_more = scope != Scope::Exact && self.adopt_tags(world, inheritance);
        if has_more {
            self.last = Outcome::Recorded;
        }
        Ok(if has_more && self.faults.is_empty() { Duration::ZERO } else { TICK })
    }

    /// Finds the slots that have changed, and returns whether there are any.
    fn look(&mut self, world: &dyn Recording) -> bool {
        let mut places = world.shared().worker.moved.take(world.per_slot().len());
        if self.cache.is_sweep_due(world) {
            return self.cache.sweep(world, &mut self.changes);
        }
        places.append(&mut self.cache.places_of(&self.changes));
        // The recorder moves the pin itself, and tells nobody.
        places.extend(self.cache.get(&PIN).map(|pin| pin.slot.index));
        self.cache.look(world, places, &mut self.changes)
    }

    fn flush(&mut self, world: &dyn Recording) -> Result<(), Fault> {
        self.unflushed.map_or(Ok(()), |end| world.flush_wal(end))?;
        self.unflushed = None;
        Ok(())
    }

    fn until_allowed(&self, world: &dyn Recording) -> Duration {
        self.pace.wait(world.now()).max(MOMENT)
    }

    /// Whether it has left nothing at all to do.
    pub fn is_idle(&self) -> bool {
        self.last == Outcome::Done && self.faults.is_empty()
    }

    /// Whether some slot could not be recorded as it is.
    pub fn has_faults(&self) -> bool {
        !self.faults.is_empty()
    }

    /// Whether the last pass has left the records current.
    pub fn is_current(&self) -> bool {
        matches!(self.last, Outcome::Done | Outcome::Recorded | Outcome::Streaming)
    }

    /// Whether some slot's consumer is still tested against a fork, or may be.
    pub fn has_forks(&self) -> bool {
        self.cache.slots().iter().any(slots::may_have_fork)
    }

    /// Every slot of this node, as of the last pass.
    pub fn slots(&self) -> &[LocalSlot] {
        self.cache.slots()
    }

    /// The records that the last pass wrote, be it that it failed afterwards.
    pub fn take_written(&mut self) -> Vec<Written> {
        std::mem::take(&mut self.written)
    }

    fn has_answered(&self, redo: Lsn) -> bool {
        self.whole.is_some_and(|(answered, _)| answered == redo)
    }

    fn record(
        &mut self,
        world: &dyn Recording,
        mut scope: Scope,
        asked: bool,
        is_paced: bool,
        inheritance: &Inheritance<'_>,
    ) -> Result<Outcome, Fault> {
        // Each checkpoint is answered with the whole set, so that a base backup learns of every slot.
        let redo = world.redo();
        if !self.has_answered(redo) {
            scope = Scope::Whole;
            self.cache.forget();
        }
        let is_of_all = scope != Scope::Changes;
        if is_of_all {
            self.changes.add(Changes::all());
            self.cache.sweep(world, &mut self.changes);
        }
        if self.changes.is_all {
            self.allowed.clear();
        }
        self.cache.spell_out(world, &mut self.changes, self.logged.entries().map(|entry| entry.state.name));
        self.changes.names.extend(inheritance.held.keys());
        self.has_news |= !std::mem::take(&mut self.faults).is_empty();
        if self.update_tags(world, inheritance) {
            self.look(world);
        }
        self.note_tablesync_use(world);
        self.has_news |= std::mem::take(&mut self.changes.is_more_than_moves);
        world.failpoint("recorder_scanned")?;
        let polled = self.cache.among(&self.changes.names).filter(|local| is_polled(world, local));
        let polled: BTreeSet<Name> = polled.map(|local| local.slot.name()).collect();
        let mut seen = self.observe(world, inheritance);
        seen.iter_mut().for_each(|observed| observed.active |= polled.contains(&observed.entry.state.name));

        let others = self.logged.entries().filter(|entry| !self.changes.names.contains(&entry.state.name));
        let needs_pin = seen.iter().map(|it| it.entry).chain(others).any(|entry| entry.state.is_valid());
        let mut pin = self.cache.get(&PIN).and_then(Pin::of);
        if !self.has_saved_pin {
            pin.as_ref().map_or(Ok(()), |pin| pin.save(world))?;
            self.has_saved_pin = true;
        }
        if needs_pin && pin.is_none() && !inheritance.needs_room {
            self.cache.distrust();
            pin = Pin::create(world).inspect_err(|fault| world.report(fault)).unwrap_or(None);
        }
        // A new pin holds nothing for the earlier records.
        if pin.as_ref().is_some_and(|pin| !pin.holds(self.logged.horizon())) && !world.skips("pin") {
            scope = Scope::Whole;
        }
        pin.iter().for_each(|pin| pin.occupy(world));
        let protection = match pin {
            _ if !world.enabled() => Protection::Off,
            None if needs_pin => Protection::Unpinned,
            _ => Protection::Pinned,
        };
        if self.whole.is_none_or(|(_, promised)| promised != protection) {
            scope = Scope::Whole;
        }
        if scope == Scope::Whole && !is_of_all {
            return self.record(world, scope, asked, is_paced, inheritance);
        }

        let mut plan = self.logged.plan(&self.changes.names, &seen, scope, world.time_of_day());
        let excused = std::mem::take(&mut plan.excused);
        self.has_news |= plan.urgent || scope == Scope::Whole;
        if !plan.is_empty() || scope == Scope::Whole || self.has_physical_moved {
            let may_wait = scope == Scope::Changes && !plan.urgent && !asked;
            if may_wait && !self.pace.allows(world.now()) {
                return Ok(Outcome::PutOff);
            }
            if scope == Scope::Whole {
                self.whole = None;
            }
            let whole = scope == Scope::Whole;
            let Some(record) = self.compose(world, plan, protection, whole, pin.as_ref(), inheritance) else {
                return Ok(Outcome::Unfinished);
            };
            if let Some(pin) = &mut pin
                && !pin.lower(world, record.horizon, self.cache.slots())?
            {
                return Ok(Outcome::Unfinished);
            }
            // Nobody waits for such a record, and the pin stays where it is.
            let may_flush_later = is_paced && may_wait && record.horizon == self.logged.horizon();
            if whole || !record.slots.is_empty() || !record.dropped.is_empty() || self.has_physical_moved {
                self.write(world, record, may_flush_later)?;
            }
            if whole {
                self.whole = Some((redo, protection));
            }
        }
        let lacks_pin = needs_pin && pin.is_none();
        match pin {
            Some(pin) if needs_pin => pin.raise(world, self.logged.horizon())?,
            Some(pin) => pin.remove(world)?,
            None => {}
        }
        self.forget_unlogged(world);
        // A slot that was made during this pass has yet to get the tag under which its position is recorded.
        let unvouched = seen.iter().map(|it| it.entry.state).filter(|state| state.is_creating());
        let unvouched: BTreeSet<Name> = unvouched.map(|state| state.name).collect();
        self.settle(world, |name| {
            polled.contains(name)
                || excused.contains(name)
                || unvouched.contains(name)
                || inheritance.held.contains_key(name)
        });
        Ok(match self.unflushed {
            Some(_) => Outcome::Streaming,
            None if lacks_pin || !polled.is_empty() => Outcome::Recorded,
            None => Outcome::Done,
        })
    }

    /// Leaves for the next pass those slots whose entry can change though they do not, or that have work left.
    fn settle(&mut self, world: &dyn Recording, is_open: impl Fn(&Name) -> bool) {
        let term = node::term(world).ok();
        let is_to_adopt = |tag: &Tag| term.is_none_or(|term| tag.is_to_adopt(term.id));
        let is_judged = |local: &LocalSlot| local.slot.active_pid.is_some() && slots::may_have_fork(local);
        let is_unsettled = |local: &LocalSlot| is_judged(local) || local.tag().is_some_and(is_to_adopt);
        self.changes.vacated.clear();
        // A tablesync slot may be guarded for the sake of another slot.
        self.changes.names.retain(|name| {
            is_open(name)
                || self.faults.contains_key(name)
                || self.tablesync.contains(name)
                || self.cache.get(name).is_some_and(is_unsettled)
        });
    }

    /// Those of `some` slots that are the recorder's business, each with whether it is guarded.
    fn own_slots<'a>(
        cache: &'a SlotCache,
        some: impl Iterator<Item = &'a LocalSlot>,
        world: &dyn Recording,
        inheritance: &Inheritance<'_>,
    ) -> Vec<(&'a LocalSlot, bool)> {
        let held = &inheritance.held;
        let own = Vec::from_iter(some.filter(|local| {
            local.state().is_logical() && !local.state().is_anchor() && !held.contains_key(&local.slot.name())
        }));
        let guarded = slots::guarded_among(world, &own, cache.slots());
        own.into_iter().zip(guarded).collect()
    }

    /// The slots of this pass that the standbys are to know of, as they are now.
    fn observe(&mut self, world: &dyn Recording, inheritance: &Inheritance<'_>) -> Vec<Observed> {
        let observe = |(local, guarded): (&LocalSlot, bool)| {
            let active = local.slot.active_pid.is_some();
            let last = self.logged.get(&local.slot.name());
            // Nothing can be said of the slot just now, and its last record still holds.
            if let (Tagged::Unreadable(_), Some(last)) = (&local.tagged, last) {
                return Some(Observed { entry: last.entry, active });
            }
            // After a crash, a copy that no record names would be dropped as one of a slot that is gone.
            let plugin = (guarded || local.tagged.is_copy()).then_some(local.state().plugin)?;
            let is_allowed = *self.allowed.entry(plugin).or_insert_with(|| world.plugin_is_allowed(&plugin));
            let mut entry = Entry { plugin_by_role: !is_allowed, ..local.entry() };
            // The walsender has yet to judge this confirmation, and may undo it.
            let tested = slots::tested_fork(local).filter(|fork| active && entry.state.restart <= fork.lsn);
            if tested.is_some_and(|fork| fork.is_passed(entry.state.confirmed))
                && let Some(now) = world.reread_slot(&local.slot)
            {
                let good = world.per_slot()[now.index].judged(&now);
                entry.state.confirmed = entry.state.confirmed.min(good.max(entry.state.restart));
            }
            if matches!(local.tagged.life(), None | Some(Life::New(_))) {
                // Until its tag says that it is recorded, it can be announced, but not vouched for.
                entry.state.confirmed = Lsn::NONE;
            }
            Some(Observed { entry, active })
        };
        let own = Recorder::own_slots(&self.cache, self.cache.among(&self.changes.names), world, inheritance);
        let own = own.into_iter().filter_map(observe);
        let held = inheritance.held.values().flatten().filter(|_| world.enabled());
        own.chain(held.map(|&entry| Observed { entry, active: false })).collect()
    }

    /// The slot of an entry that this pass has observed, and that is not held.
    fn slot_of(&self, entry: &Entry) -> Slot {
        self.cache.get(&entry.state.name).expect("the entry was made from the cache").slot
    }

    /// The record for `plan`, with the snapshots that it needs. None if a slot moved while its snapshot was
    /// being read.
    fn compose(
        &mut self,
        world: &dyn Recording,
        plan: Plan,
        protection: Protection,
        whole: bool,
        pin: Option<&Pin>,
        inheritance: &Inheritance<'_>,
    ) -> Option<Record> {
        let mut snapshots = Snapshots::default();
        let (mut slots, mut faults) = (Vec::new(), Vec::new());
        for Put { mut entry, needs_snapshot } in plan.puts {
            let name = entry.state.name;
            let shipped = match (needs_snapshot, entry.held, entry.snapshot) {
                (true, None, _) => snapshots.add(world, &entry.state, &self.slot_of(&entry)),
                (true, Some(_), Some(lsn)) => {
                    // A held slot's entry names its snapshot whether or not that can be shipped.
                    let inherited = inheritance.replayed.and_then(|replayed| replayed.snapshot(lsn));
                    snapshots.add_held(world, lsn, inherited).unwrap_or_else(|fault| world.report(&fault));
                    Ok(Shipped::Yes(Some(lsn)))
                }
                _ => Ok(Shipped::Yes(entry.snapshot)),
            };
            match shipped {
                Ok(Shipped::Yes(snapshot)) => entry.snapshot = snapshot,
                Ok(Shipped::Overtaken) => return None,
                Err(fault) => {
                    world.report(&fault);
                    faults.push((name, fault));
                    entry = self.logged.fallback(entry, |horizon| pin.is_none_or(|pin| pin.holds(horizon)));
                    if !whole && self.logged.get(&name).is_some_and(|last| last.entry == entry) {
                        continue;
                    }
                }
            }
            slots.push(entry);
        }
        self.faults.extend(faults);
        let (timeline, at, dropped, snapshots) =
            (world.timeline(), plan.at, plan.dropped, snapshots.into_files());
        let membership = self.membership.as_ref().filter(|_| whole).cloned();
        let record = Record {
            horizon: Xid::NONE,
            term: node::term(world).ok()?.id,
            timeline,
            at,
            protection,
            whole,
            slots,
            dropped,
            snapshots,
            membership,
            physical: if whole || self.has_physical_moved { self.physical.clone() } else { Vec::new() },
        };
        Some(Record { horizon: self.logged.horizon_after(&record), ..record })
    }

    fn write(&mut self, world: &dyn Recording, record: Record, may_flush_later: bool) -> Result<(), Fault> {
        let mut payload = self
            .logged
            .encode(&record)
            .map_err(|why| Fault::new(format!("could not write a record: {why}")))?;
        if world.skips("record_version") {
            payload[0] = u8::MAX;
        }
        let own = record.slots.iter().filter(|entry| entry.held.is_none());
        let own: Vec<_> = own.map(|entry| (entry, self.slot_of(entry))).collect();
        // A record before a checkpoint is not replayed after a crash, so the checkpoint must save the slot.
        own.iter().for_each(|(_, slot)| world.mark_dirty(slot));
        world.failpoint("record_write")?;
        let (start, end) = world.log_record(&payload)?;
        if may_flush_later {
            self.unflushed = Some(end);
        } else {
            world.flush_wal(end)?;
        }
        let (now, stats) = (world.now(), &world.shared().stats);
        let kept = record.slots.iter().filter(|entry| self.logged.get(&entry.state.name).is_some());
        // A new worker does not know what the last one has logged.
        let omits = || !self.has_written || kept.count() < self.logged.entries().len();
        if !record.dropped.is_empty() || (record.whole && omits()) {
            world.shared().worker.last_drop.set(end);
        }
        self.has_written = true;
        self.logged.commit(&record, start, end);
        self.pace.spend(now, start, end);
        for (entry, slot) in own {
            world.per_slot()[slot.index].note_recorded(
                Entry::digest(entry.id, &entry.state, entry.fork),
                end,
                now,
            );
        }
        stats.records_written.fetch_add(1, Relaxed);
        stats.bytes_written.fetch_add(end.since(start), Relaxed);
        stats.last_record_at.set(record.at);
        self.written.push((record, start, end));
        world.failpoint("record_flushed")
    }

    /// The consumer of a slot that the standbys have been told to forget must wait for its next record. And a place
    /// that is empty but has a digest tells other processes that the pin still holds a dropped slot's catalog.
    fn forget_unlogged(&self, world: &dyn Recording) {
        for index in self.cache.places_of(&self.changes) {
            let is_logged = |local: &LocalSlot| self.logged.get(&local.slot.name()).is_some();
            let place = &world.per_slot()[index];
            if place.digest.load(SeqCst) != 0 && !self.cache.at(index).is_some_and(is_logged) {
                place.note_recorded(0, world.end_of_wal(), world.now());
            }
        }
    }

    /// The server keeps no such time on 15 and 16, and its own ignores a COPY, which leaves the slot inactive.
    fn note_tablesync_use(&mut self, world: &dyn Recording) {
        let known = std::mem::take(&mut self.tablesync);
        for local in
            self.cache.among(&self.changes.names).filter(|local| Tablesync::of(local.state()).is_some())
        {
            if local.slot.active_pid.is_some() || !known.contains(&local.slot.name()) {
                world.per_slot()[local.slot.index].last_used.set(world.time_of_day());
            }
            self.tablesync.insert(local.slot.name());
        }
    }

    /// A record that repeats each slot's newest entry, and so would change nothing on a standby.
    pub fn newest_entries(&self, world: &dyn Recording) -> Option<Record> {
        Some(Record {
            horizon: self.logged.horizon(),
            term: node::term(world).ok()?.id,
            timeline: world.timeline(),
            at: world.time_of_day(),
            protection: self.whole?.1,
            whole: false,
            slots: self.logged.entries().collect(),
            dropped: Vec::new(),
            snapshots: Vec::new(),
            membership: None,
            physical: Vec::new(),
        })
    }
}

fn is_polled(world: &dyn Recording, local: &LocalSlot) -> bool {
    world.per_slot()[local.slot.index].polled_at.get().is_some_and(|at| world.since(at) < POLL_GAP)
}
