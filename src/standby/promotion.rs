//! The end of recovery: makes the slots this primary's own, before any consumer may use them.
//!
//! After a promotion, a copy that is ready becomes the slot, and one that is not is left invalidated:
//! some clients would create a missing slot anew, and silently skip what they had not got. After a
//! plain restart, each slot is brought up to its last record.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slotguard_model::copy::{self, Claim, Tagged};
use slotguard_model::fork::{Fork, History};
use slotguard_model::ledger::Known;
use slotguard_model::reason::Reason;
use slotguard_model::slot::{ANCHOR, Custody, Invalidation, Mark, SlotState, Tag};
use slotguard_model::{Lsn, Name};

use super::anchor::{self, Anchor};
use super::copies::{self, Ending};
use super::follower::Follower;
use super::trail::{Progress, Trail};
use crate::pg::log::Message;
use crate::pg::slots::{self, Slot};
use crate::pg::{server, wal};
use crate::primary::pin::Pin;
use crate::shared::shared;
use crate::survey::{self, Found};
use crate::worker::report;
use crate::{failpoint, settings, tags};

/// How long all slots wait for one whose WAL is still being verified, whose tag cannot be read, or that
/// a refused consumer holds.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Takeover {
    follower: Follower,
    history: Rc<History>,
    /// Recovery ended in a promotion, in this run of the server.
    promoted: bool,
    /// This node has copies to take over: it was promoted, in this run or in one that did not finish.
    inherits: bool,
    /// [`Takeover::sort_out`] has seen every tag.
    is_sorted: bool,
    /// When the ledger was complete.
    read_at: Option<Instant>,
}

impl Takeover {
    pub fn new(follower: Option<Follower>) -> Takeover {
        let promoted = shared().replay.is_archive_recovery.load(SeqCst);
        let history = wal::history(wal::timeline());
        let has_anchor = slots::find(&ANCHOR).is_some_and(|slot| anchor::is_anchor(&slot.state));
        let follower = follower.unwrap_or_else(|| {
            let (anchor, ledger, position) = Anchor::load();
            let replay = &shared().replay;
            let trail = match position {
                _ if promoted => {
                    Trail::following(ledger, position.or(replay.first.get().get()).unwrap_or(Lsn::MAX))
                }
                // What this node has written since the fork is no news from a primary.
                Some(from) => {
                    let fork = history.last_fork().map(|fork| fork.lsn).filter(|&fork| fork >= from);
                    Trail::between(ledger, from, fork.unwrap_or_else(wal::end_of_records))
                }
                // The records that crash recovery has replayed. WAL older than any slot may be gone.
                None => {
                    let logical = slots::all().into_iter().filter(|slot| slot.state.is_logical());
                    let oldest = logical.filter_map(|slot| slot.state.needs_wal_from()).min();
                    let (first, end) = match (Pin::unread(), replay.last_end.get()) {
                        (Some(unread), Lsn::NONE) => (unread, wal::end_of_records()),
                        (unread, last_end) => (unread.unwrap_or(replay.first.get()), last_end),
                    };
                    Trail::between(None, first.max(oldest.unwrap_or(Lsn::MAX)), end)
                }
            };
            Follower::new(anchor, trail)
        });
        Takeover {
            follower,
            history,
            promoted,
            inherits: promoted || has_anchor,
            is_sorted: false,
            read_at: None,
        }
    }

    /// Returns whether it is done.
    pub fn step(&mut self) -> bool {
        if settings::enabled() && self.follower.trail.read() != Progress::CaughtUp {
            return false;
        }
        self.is_sorted = self.is_sorted || self.sort_out();
        let is_patient = self.read_at.get_or_insert_with(Instant::now).elapsed() < PATIENCE;
        if settings::enabled() {
            // A consumer that took a slot before it was changed is refused at its first record, and
            // lets go. One that takes it from here on finds it as it will stay.
            let all = Found::all();
            let is_held = all.iter().any(|found| found.tag().is_some() && found.slot.active_pid.is_some());
            let is_unread = self.inherits && all.iter().any(is_unreadable);
            if self.inherits {
                self.follower.review(Progress::CaughtUp, true, Some(Ending { just_now: self.promoted }));
            }
            let has_changed = self.restore_own() || self.follower.has_changed;
            let reasons = self.reasons();
            let is_behind = reasons.values().any(|reason| matches!(reason, Some(Reason::CatchingUp { .. })));
            let is_verifying = reasons
                .values()
                .any(|reason| matches!(reason, Some(Reason::Reserving { .. } | Reason::Verifying { .. })));
            if (is_behind && has_changed)
                || (is_patient && (is_held || is_unread || has_changed || is_behind || is_verifying))
            {
                return false;
            }
            let _ = failpoint::pass("takeover_begin").inspect_err(report);
            self.hand_over(reasons);
        }
        let _ = failpoint::pass("takeover_finish").inspect_err(report);
        shared().seats.iter().for_each(|seat| seat.set_copy(None));
        Pin::forget_unread();
        self.follower.anchor.remove();
        true
    }

    fn known(&self, name: &Name) -> Option<&Known> {
        self.follower.trail.ledger.get(name)
    }

    /// The follower's last word on each guarded slot.
    fn reasons(&self) -> BTreeMap<Name, Option<Reason>> {
        let rows = self.follower.board().rows.into_iter().filter(|row| row.guarded && self.inherits);
        rows.map(|row| (row.state.name, row.reason)).collect()
    }

    /// Deals with slots that the ledger has no say over. False if a tag could not be read.
    fn sort_out(&self) -> bool {
        let all = Found::all();
        for found in &all {
            if found.tagged == Tagged::Damaged && self.has_been_used(found) {
                retag(&found.slot, |tag| tags::take_into_custody(tag, &found.slot));
            }
            let (name, Some(tag)) = (found.slot.name(), found.tag()) else { continue };
            if tag.system_id != server::system_id() {
                // pg_createsubscriber has made a new cluster of a standby.
                if tag.inherited && copies::remove(&found.slot) {
                    Message::new(format!("slotguard has dropped replication slot \"{name}\", which was a copy from another cluster")).log();
                } else {
                    retag(&found.slot, |tag| {
                        *tag = Tag { mark: tag.mark, ..Tag::new(tag.id, server::system_id()) }
                    });
                }
            } else if tag.custody == Custody::Copy
                && !self.promoted
                && !(self.inherits && settings::enabled() && self.is_untouched(found))
            {
                retag(&found.slot, |tag| {
                    tag.fork = None;
                    tags::take_into_custody(tag, &found.slot);
                });
            }
        }
        !all.iter().any(is_unreadable)
    }

    /// The node may have run as a primary without slotguard, and the slot have been in use.
    fn is_untouched(&self, found: &Found) -> bool {
        self.known(&found.slot.name())
            .is_some_and(|known| found.state().confirmed <= known.entry.state.confirmed)
    }

    fn is_own(&self, found: &Found) -> bool {
        let claim = copy::claim(found.local(), &self.follower.trail.ledger, false);
        found.tag().is_some_and(|tag| matches!(tag.custody, Custody::Recorded { .. }))
            && (!self.inherits || claim == Claim::Own)
    }

    /// Whether the slot's position shows, with no tag to go by, that it is no mere copy: a copy's never
    /// lies beyond the last record.
    fn has_been_used(&self, found: &Found) -> bool {
        let last_record = self.follower.trail.ledger.newest().map(|newest| newest.end);
        let copied_up_to = last_record.or(self.history.last_fork().map(|fork| fork.lsn));
        self.inherits && !self.promoted && copied_up_to.is_some_and(|end| found.state().confirmed > end)
    }

    /// A copy whose tag is unreadable or damaged may not have followed its slot, and must not pass for a
    /// user's own.
    fn may_be_copy(&self, found: &Found) -> bool {
        found.tagged.is_doubtful()
            || copy::claim(found.local(), &self.follower.trail.ledger, false) == Claim::Ours
    }

    /// The server saves a slot's position lazily. Returns whether any slot was behind its record.
    fn restore_own(&self) -> bool {
        let mut any = false;
        for found in Found::all().iter().filter(|found| self.is_own(found)) {
            let known =
                self.known(&found.slot.name()).filter(|known| Some(known.entry.id) == found.tagged.id());
            let floor = found.tag().and_then(|tag| tag.floor);
            let changed = slots::change(&found.slot, |slot| {
                let state = known.map_or(slot.state, |known| copy::restored(&slot.state, &known.entry.state));
                slot.state = floor.map_or(state, |floor| floor.lift(state));
            });
            if let Some(changed) = changed.filter(|changed| changed.state != found.slot.state) {
                // As in the server, a horizon takes effect only once it is on disk.
                copies::save(&changed);
                slots::change(&changed, |slot| slot.effective_catalog_xmin = slot.state.catalog_xmin);
                any = true;
            }
        }
        slots::recompute();
        any
    }

    fn hand_over(&self, mut reasons: BTreeMap<Name, Option<Reason>>) {
        let all = Found::all();
        let has_own = all.iter().any(|found| self.is_own(found));
        if self.promoted && !has_own && !self.follower.trail.ledger.is_complete() {
            Message::new("slotguard does not know all of the old primary's slots")
                .detail("Recovery ended with no readable record of the whole set. Any slot that is not here now has been lost.")
                .hint("Stop the consumers of missing slots before they create them anew and skip transactions.")
                .warning();
        }
        for (found, guarded) in all.iter().zip(survey::guarded(&all)) {
            let name = found.slot.name();
            if self.is_own(found) {
                reasons.remove(&name);
                self.keep_own(found);
            } else if found.tagged.is_doubtful() && self.has_been_used(found) {
                reasons.remove(&name);
            } else if self.inherits && self.may_be_copy(found) {
                self.inherit(found, reasons.remove(&name).unwrap_or(Some(Reason::NoRecord)));
            } else if guarded {
                self.check_position(&found.slot);
            }
        }
        for (name, reason) in reasons {
            if let (Some(known), Some(reason)) = (self.known(&name), reason) {
                self.leave_invalidated(known, &reason);
            }
        }
    }

    /// A slot that this node had when it was last a primary.
    fn keep_own(&self, found: &Found) {
        let Some(Custody::Recorded { timeline, .. }) = found.tag().map(|tag| tag.custody) else { return };
        slots::set_idle_clock(&found.slot, true);
        let unused_since = |fork: &Fork| found.state().confirmed <= fork.lsn;
        match self.history.fork_from(timeline).filter(unused_since) {
            // Another node has been the primary in between, and nothing shows that it held the catalog.
            Some(fork)
                if self.promoted && self.history.last_fork().is_some_and(|last| last.lsn != fork.lsn) =>
            {
                lose(&found.slot, &Reason::Unverified.detail())
            }
            Some(fork) => {
                retag(&found.slot, |tag| (tag.custody, tag.fork) = (own_custody(), tag.fork.or(Some(fork))))
            }
            None => self.check_position(&found.slot),
        }
    }

    fn inherit(&self, found: &Found, reason: Option<Reason>) {
        let known = self.known(&found.slot.name());
        match reason {
            None => self.check_position(&found.slot),
            Some(Reason::Invalidated { .. }) => {}
            // The server's own sync vouches for it, but 17's does not carry two_phase_at.
            Some(_)
                if found.slot.synced
                    && found.state().is_usable()
                    && has_its_catalog(&found.slot)
                    && server::syncs_slots() =>
            {
                if let Some(SlotState { two_phase: true, two_phase_at, .. }) =
                    known.map(|known| known.entry.state)
                {
                    slots::change(&found.slot, |slot| {
                        (slot.state.two_phase, slot.state.two_phase_at) = (true, two_phase_at)
                    });
                }
                self.check_position(&found.slot);
            }
            Some(reason) => lose(&found.slot, &reason.detail()),
        }
        slots::set_idle_clock(&found.slot, true);
        copies::save(&found.slot);
        self.adopt(&found.slot, known);
    }

    fn adopt(&self, slot: &Slot, known: Option<&Known>) {
        let fork = known.and_then(|known| known.entry.fork.or(self.history.fork_from(known.timeline)));
        let marked = known.is_some_and(|known| known.entry.marked);
        retag(slot, |tag| {
            (tag.custody, tag.inherited, tag.fork) = (own_custody(), true, fork);
            tag.mark = if marked { Mark::Guarded } else { Mark::None };
        });
    }

    /// A position beyond the fork means something else on the new timeline, and the server would skip up to it.
    fn check_position(&self, slot: &Slot) {
        let confirmed = slot.state.confirmed;
        if let Some(Fork { lsn, from, to }) = self.history.last_fork()
            && self.promoted
            && slot.state.is_valid()
            && confirmed > lsn
        {
            lose(
                slot,
                &format!(
                    "Its position {confirmed} lies beyond {lsn}, where timeline {to} forked off timeline {from}."
                ),
            );
        }
    }

    /// A recorded slot that has no copy.
    fn leave_invalidated(&self, known: &Known, reason: &Reason) {
        let name = known.entry.state.name;
        if matches!(reason, Reason::DatabaseMissing { .. }) {
            return;
        }
        let state = known
            .entry
            .state
            .invalidated_by(known.entry.state.invalidated.unwrap_or(Invalidation::WalRemoved));
        let is_possible = self.promoted
            && server::wal_is_logical()
            && slots::free_places() > 0
            && slots::find(&name).is_none();
        let is_made = is_possible
            && copies::create(&known.entry, |slot| slot.state = state).inspect_err(report) == Ok(true);
        match slots::find(&name).filter(|_| is_made) {
            Some(slot) => {
                lose(&slot, &reason.detail());
                self.adopt(&slot, Some(known));
            }
            None => Message::new(format!("slotguard could not carry replication slot \"{name}\" over the failover"))
                .detail(format!("{} No invalidated slot could be left in its place.", reason.detail()))
                .hint("Stop its consumer before it creates the slot anew, or uses another of that name, and skips transactions. It needs a new initial copy.")
                .warning(),
        }
    }
}

fn is_unreadable(found: &Found) -> bool {
    matches!(found.tagged, Tagged::Unreadable(_))
}

/// Replay raises the horizon of a copy before the follower moves the copy.
fn has_its_catalog(slot: &Slot) -> bool {
    slot.effective_catalog_xmin.holds(slot.state.horizon())
}

fn own_custody() -> Custody {
    Custody::Recorded { timeline: wal::timeline(), since: wal::end() }
}

/// If this fails, the recorder tries again to make the tag true.
fn retag(slot: &Slot, edit: impl FnOnce(&mut Tag)) {
    tags::update(slot, edit).unwrap_or_else(|fault| report(&fault));
}

fn lose(slot: &Slot, why: &str) {
    copies::invalidate(slot);
    retag(slot, |tag| tag.lost = Some(why.to_owned()));
    let reason = Reason::LostAtPromotion { why: why.to_owned() };
    Message::new(format!("slotguard has invalidated replication slot \"{}\"", slot.name()))
        .detail(reason.detail())
        .hint(reason.hint())
        .warning();
}
