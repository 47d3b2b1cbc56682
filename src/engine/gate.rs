//! The gate: what a consumer's own process checks before it decodes from a slot, or makes one.
//!
//! Its part of the safety argument: nobody reads from a slot that the worker has not made final, and no client can
//! take the name of a slot that this node has yet to make. Every wait here ends in a refusal if it lasts, and never in
//! a way in. The consumer's position is tested in `divergence`.
//!
//! A command that comes just after a promotion waits for the takeover: up to 30 seconds for the records to be read,
//! or 3 with no worker, and up to 2 more for copies that are being made. A wait that runs out lets nobody past the
//! checks. `pg_replication_slots`, which failover managers read at each heartbeat, waits half a second for each
//! of the two. It then shows the slots as they are, with a WARNING. A client that misses its slot there cannot make
//! it anew.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::Fork;
use slotguard_model::lease::Doubt;
use slotguard_model::reason::Reason;
use slotguard_model::record::Entry;
use slotguard_model::slot::{ANCHOR, HELD_PLUGIN, Slot, SlotState};
use slotguard_model::tag::Tagged;
use slotguard_model::{Lsn, Moment, Name};

use crate::ask::{self, Ticket};
use crate::divergence::Request;
use crate::serving::{self, Unserved};
use crate::shared::Phase;
use crate::timing::TICK;
use crate::world::{Fault, LogLine, Observer, Published};
use crate::{anchor, node, slots};

/// How long after the first client has come the records are waited for, with a worker and without.
const READ_WITHIN: Duration = Duration::from_secs(30);
const READ_WITHIN_WITHOUT_WORKER: Duration = Duration::from_secs(3);
/// How long after that a command waits for copies that are still being made. It cannot tell yet which slot it is
/// about, and a client that is told that its slot does not exist may give up.
const SETTLE_WITHIN: Duration = Duration::from_secs(2);
/// How long pg_replication_slots waits for each of those two. Failover managers read it with a timeout of seconds.
const LIST_WITHIN: Duration = Duration::from_millis(500);
/// How long a command waits for the worker to notice that a slot has been dropped.
const NOTICE_WITHIN: Duration = Duration::from_secs(1);

/// Why a consumer is turned away.
#[derive(Debug)]
pub enum Refusal {
    /// The slot is a copy, and this node is a standby.
    CopyInRecovery(Name),
    /// The primary guards a slot of this name, and this standby has no copy of it yet.
    NameIsRecorded(Name),
    /// This standby serves consumers, and has yet to learn whether the primary guards a slot of this name.
    RecordsUnread(Name),
    /// The slot is the anchor.
    OwnSlot(Name),
    /// The worker has not read the records yet, or has replaced the slot's state since this process read it.
    NotTakenOver(Name),
    Held(Name, Box<Reason>),
    /// The consumer comes with `position`, which it must have read beyond the fork.
    Diverged {
        slot: Name,
        request: Request,
        position: Lsn,
        fork: Fork,
        confirmed: Lsn,
    },
    /// This primary may lack transactions that consumers have received.
    InDoubt(Doubt),
    /// This standby cannot stream from its copy, or not any longer.
    Unserved(Name, Unserved),
    /// A standby has tried to claim a slot on another standby, or one that is not guarded.
    ClaimOnStandby,
    ClaimOfUnguarded(Name),
    /// A file that the decision rests on could not be read or written.
    Failed(Fault),
}

impl From<Fault> for Refusal {
    fn from(fault: Fault) -> Refusal {
        Refusal::Failed(fault)
    }
}

/// The slot with its tag. A tag that cannot be read must not pass for none: it may have a fork, or a user's mark.
pub fn read_tag(world: &dyn Observer, slot: Slot) -> Result<LocalSlot, Fault> {
    match slots::with_tag(world, slot) {
        LocalSlot { tagged: Tagged::Unreadable(problem), .. } if world.enabled() => Err(Fault::new(problem)),
        local => Ok(local),
    }
}

/// The takeover's phase, on a primary with slotguard switched on.
fn phase(world: &dyn Observer) -> Option<Phase> {
    (world.enabled() && !world.in_recovery()).then(|| world.shared().takeover.phase())
}

/// Whether the records may name slots that this node lacks, or has under a user's name.
fn may_inherit(world: &dyn Observer) -> bool {
    !node::is_plain_restart(world) || anchor::find(world).is_some()
}

/// Holds back a command that is about to look for a slot, so that it most likely finds the slot as it will stay.
/// Nothing depends on this: the checks below refuse whatever comes too early.
pub fn await_takeover(world: &dyn Observer) {
    await_phase(world, Phase::Done, Duration::MAX);
}

/// [`await_takeover`], for a process that has acquired a slot. The worker may have to drop that before it has settled.
pub fn await_records(world: &dyn Observer) {
    await_phase(world, Phase::Holding, Duration::MAX);
}

/// [`await_takeover`], for pg_replication_slots. A client that misses its slot there and makes it is stopped by
/// [`check_creation`].
pub(crate) fn await_list(world: &dyn Observer) {
    if !await_phase(world, Phase::Done, LIST_WITHIN) && may_inherit(world) {
        let line = LogLine::warning("pg_replication_slots may be incomplete")
            .detail("Recovery has ended, and slotguard's worker has yet to take over the slots. None can be made in place of one that is missing.");
        world.log(line.hint("If this lasts, run slotguard.check()."));
    }
}

/// Returns false if the wait has run out. Each phase's time counts for all processes together, and is at most `most`.
fn await_phase(world: &dyn Observer, awaited: Phase, most: Duration) -> bool {
    let takeover = &world.shared().takeover;
    let began_and_limit = || match phase(world)? {
        Phase::Reading => {
            takeover.first_waited.set_if_none(world.now());
            let limit = if ask::is_running(world) { READ_WITHIN } else { READ_WITHIN_WITHOUT_WORKER };
            Some((takeover.first_waited.get()?, limit))
        }
        Phase::Holding if awaited == Phase::Done => Some((takeover.settling_since.get()?, SETTLE_WITHIN)),
        Phase::Holding | Phase::Done => None,
    };
    let is_worth_waiting =
        || began_and_limit().is_some_and(|(began, limit)| world.since(began) < limit.min(most));
    while is_worth_waiting() {
        world.wake_worker();
        world.await_worker(TICK, &|| !is_worth_waiting());
    }
    began_and_limit().is_none()
}

/// Holds back a command that may create a slot until the pin has let go of the slots that have been dropped. The
/// server gives a new slot the oldest catalog_xmin of all, so it would hold the catalog as far back as they did.
pub fn await_drops(world: &dyn Observer) {
    if phase(world).is_none() {
        return;
    }
    let mut in_use = world.slots().into_iter().map(|slot| slot.index).peekable();
    let mut places = world.per_slot().iter().enumerate();
    if places.any(|(index, place)| in_use.next_if_eq(&index).is_none() && place.digest.load(SeqCst) != 0) {
        Ticket::draw(world).wait(world, NOTICE_WITHIN);
    }
}

/// Why the slot of this name is held, if it is. `is_inherited`: it may be one of the slots that did not fit into
/// the worker's list.
fn held_for(world: &dyn Observer, name: &Name, is_inherited: bool) -> Option<Reason> {
    if world.in_recovery() || world.shared().takeover.phase() != Phase::Holding {
        return None;
    }
    let held = world.published(Published::Held);
    match held.get(name) {
        Some(row) => row.reason.clone(),
        None => {
            (held.truncated && is_inherited).then(|| Reason::NoFreeSlot { limit: world.per_slot().len() })
        }
    }
}

/// The held slots that have been given [`HELD_PLUGIN`], as pg_replication_slots is to show them. Debezium looks for its slot
/// by its plugin, and stops for good if it finds none, or one that restarts beyond its own position.
pub fn undisguised(world: &dyn Observer) -> Vec<SlotState> {
    if world.in_recovery() || world.shared().takeover.phase() == Phase::Done {
        return Vec::new();
    }
    let held = world.published(Published::Held);
    let held = held.by_name();
    let undisguise = |slot: Slot| {
        let by_tag = || slots::with_tag(world, slot).undisguised();
        let real = held.get(&slot.name()).map(|row| row.state).or_else(by_tag)?;
        let restart = real.restart.get().map_or(slot.state.restart, |it| it.min(slot.state.restart));
        Some(SlotState { plugin: real.plugin, restart, ..slot.state })
    };
    world.slots().into_iter().filter(|slot| slot.state.plugin == HELD_PLUGIN).filter_map(undisguise).collect()
}

/// Refuses a slot that the takeover has not let go of. `is_recorded`: its tag says that the records have a say over it.
pub fn check_taken_over(world: &dyn Observer, name: Name, is_recorded: bool) -> Result<(), Refusal> {
    // The phase is read first: the list is complete once it is past `Reading`.
    if phase(world) == Some(Phase::Reading) && (is_recorded || may_inherit(world)) {
        return Err(Refusal::NotTakenOver(name));
    }
    held_for(world, &name, is_recorded).map_or(Ok(()), |reason| Err(Refusal::Held(name, reason.into())))
}

/// For an edit of `slot`. A consumer reads the slot's state before it comes to the gate, so one that has acquired the
/// slot by now must be refused there, and come again. A stream on a standby goes by its primary's word instead.
pub(crate) fn replace_state(world: &dyn Observer, slot: &mut Slot, state: SlotState) {
    let place = &world.per_slot()[slot.index];
    let matters = slot.state != SlotState { failover: slot.state.failover, ..state };
    if matters
        && !place.served.is_streaming(slot)
        && let Some(pid) = slot.active_pid
    {
        place.early_consumer.store(pid, SeqCst);
    }
    slot.state = state;
}

/// Whether [`replace_state`] has edited `slot` since this process acquired it. It says so once.
pub(crate) fn was_replaced(world: &dyn Observer, slot: &Slot) -> bool {
    Some(world.per_slot()[slot.index].early_consumer.swap(0, SeqCst)) == slot.active_pid
}

/// This process is about to decode from `slot`, which it has acquired. Returns it with its tag.
/// `may_serve`: a copy on a standby is let through, as the caller will claim the primary's slot.
pub(crate) fn check_slot(world: &dyn Observer, slot: Slot, may_serve: bool) -> Result<LocalSlot, Refusal> {
    let (name, place) = (slot.name(), &world.per_slot()[slot.index]);
    let is_taking_over = world.shared().takeover.phase() != Phase::Done;
    let local = slots::with_tag(world, slot);
    if slot.state.is_creating() {
        // A creation that begins on a standby may find its start beyond the fork.
        place.decoded_in_recovery.set(world.in_recovery().then_some(name));
        // The server's own sync decodes from a slot that it has yet to give a position.
        return if slot.synced { Ok(local) } else { check_creation(world, name).map(|()| local) };
    }
    if name == ANCHOR {
        return Err(Refusal::OwnSlot(name));
    }
    let is_recorded = local.is_recorded() || local.tagged.is_unusable();
    // If the promotion ends after this look, the checks of a standby apply.
    let in_recovery = world.in_recovery();
    let taken_over = check_taken_over(world, name, is_recorded);
    let was_early = was_replaced(world, &slot);
    taken_over?;
    if was_early && !in_recovery {
        return Err(Refusal::NotTakenOver(name));
    }
    // The takeover may have let go of the slot only just now, and have changed its tag or found the fork.
    let local = if is_taking_over && !in_recovery { slots::with_tag(world, slot) } else { local };
    match &local.tagged {
        _ if !world.enabled() => {}
        Tagged::Unreadable(problem) => return Err(Fault::new(problem).into()),
        _ if !in_recovery || (may_serve && local.is_recorded()) => {}
        // The server has refused a synced slot to everybody but its own sync.
        _ if is_recorded && !slot.synced => return Err(Refusal::CopyInRecovery(name)),
        _ => place.decoded_in_recovery.set((slot.state.confirmed <= world.end_of_wal()).then_some(name)),
    }
    Ok(local)
}

/// Some clients create a slot that they do not find, and would then silently skip all that they had not got. The
/// slot that is being made is not persistent yet, so a refusal leaves nothing behind.
pub(crate) fn check_creation(world: &dyn Observer, name: Name) -> Result<(), Refusal> {
    if world.enabled() && world.in_recovery() {
        match serving::is_recorded(world, &name) {
            // The promotion may have come meanwhile.
            _ if !world.in_recovery() => {}
            Some(true) => return Err(Refusal::NameIsRecorded(name)),
            None if world.serves_on_standby() => return Err(Refusal::RecordsUnread(name)),
            _ => {}
        }
    }
    match phase(world) {
        // Once the worker has looked at the slots, it could take a new one for the one that had this name.
        Some(Phase::Reading)
            if may_inherit(world) || world.shared().takeover.settling_since.get().is_some() =>
        {
            Err(Refusal::NotTakenOver(name))
        }
        Some(Phase::Holding) => {
            // A slot of this name may just have been dropped. That must be in the WAL before there is a new one, or
            // a crash would leave the new slot in the way of the old one's record.
            let is_noticed = Ticket::draw(world).wait(world, READ_WITHIN);
            match held_for(world, &name, true) {
                Some(reason) => Err(Refusal::Held(name, reason.into())),
                None if is_noticed => Ok(()),
                None => Err(Refusal::NotTakenOver(name)),
            }
        }
        _ => Ok(()),
    }
}

/// Whether the standbys have been told of a slot as it is now, in all but its position.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recorded {
    /// It never will be.
    Needless,
    NotYet,
    /// By the record that ends here, and that was written then.
    At(Lsn, Moment),
}

/// For a slot that is guarded.
pub fn recorded(world: &dyn Observer, local: &LocalSlot) -> Recorded {
    // A user's slot that has a recorded slot's name is never logged. A stream that it had before the promotion goes on.
    if matches!(held_for(world, &local.slot.name(), false), Some(Reason::NameClash { .. })) {
        return Recorded::Needless;
    }
    last_record(world, local)
}

/// [`recorded`], for a slot that is known not to be held.
pub fn last_record(world: &dyn Observer, local: &LocalSlot) -> Recorded {
    let place = &world.per_slot()[local.slot.index];
    match local.tagged.id().map(|id| Entry::digest(id, local.state(), slots::open_fork(local))) {
        Some(digest) if place.digest.load(SeqCst) == digest => {
            Recorded::At(place.digest_lsn.get(), place.digest_at.get().unwrap_or_default())
        }
        _ => {
            // The worker may have this place's tag from an earlier slot that looked just the same.
            place.tag_version.fetch_add(1, SeqCst);
            Recorded::NotYet
        }
    }
}
