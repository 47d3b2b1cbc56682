//! The follower: reads the records that replay has passed, and keeps a copy of each slot.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slotguard_model::board::{Board, Row};
use slotguard_model::copy::{self, Claim, Tagged};
use slotguard_model::ledger::Ledger;
use slotguard_model::reason::Reason;
use slotguard_model::{Lsn, Name, Timeline};

use super::anchor::{self, Anchor};
use super::backfill::{Activity, Backfill};
use super::copies::{self, Ending, Pass};
use super::facts::Facts;
use super::trail::{Progress, Trail};
use crate::error::Fault;
use crate::pg::{process, server, slots, wal};
use crate::primary::pin::Pin;
use crate::shared::shared;
use crate::survey::{Found, Survey};
use crate::worker::{MOMENT, TICK, report};
use crate::{failpoint, settings};

/// With no news from replay, the slots are gone over this often, and the files they need this often.
const REVIEW_EVERY: Duration = Duration::from_secs(1);
const AUDIT_EVERY: Duration = Duration::from_secs(10);
/// A review goes over every slot. Records that come within this long for each, and a tick at most, share
/// the next one.
const REST_PER_SLOT: Duration = Duration::from_micros(400);
/// How long a shutdown waits for the follower to catch up.
const LAST_PASSES: Duration = Duration::from_secs(1);

pub struct Follower {
    pub(super) trail: Trail,
    pub(super) anchor: Anchor,
    /// The last review has changed a slot.
    pub(super) has_changed: bool,
    /// A copy can be saved later than the state, and so be of this timeline at a later point.
    resumed_on: Timeline,
    survey: Survey,
    backfill: Backfill,
    facts: Facts,
    conflicts: BTreeMap<Name, Lsn>,
    board: Board,
    /// When the slots are to be gone over next, and up to which record they last were.
    next_review: Instant,
    reviewed: Option<Lsn>,
    rests_until: Instant,
    audited: Instant,
    settings: u64,
}

impl Follower {
    /// Goes on from the saved state, or starts at the last restartpoint.
    pub fn resume() -> Follower {
        let (anchor, ledger, position) = Anchor::load();
        Follower::new(anchor, Trail::following(ledger, position.unwrap_or_else(wal::redo)))
    }

    pub(super) fn new(anchor: Anchor, trail: Trail) -> Follower {
        let resumed_on =
            trail.ledger.newest().map_or(wal::timeline(), |newest| newest.timeline.min(wal::timeline()));
        Follower {
            trail,
            anchor,
            has_changed: false,
            resumed_on,
            survey: Survey::default(),
            backfill: Backfill::default(),
            facts: Facts::default(),
            conflicts: BTreeMap::new(),
            board: Board::default(),
            next_review: Instant::now(),
            reviewed: None,
            rests_until: Instant::now(),
            audited: Instant::now(),
            settings: settings::generation(),
        }
    }

    pub fn board(&self) -> Board {
        self.board.clone()
    }

    /// Returns how long the worker may sleep. `asked`: nothing that was remembered is relied on.
    pub fn pass(&mut self, asked: bool) -> Duration {
        let (shared, replay) = (shared(), &shared().replay);
        let nudged = shared.worker.nudged.swap(false, SeqCst);
        replay.is_resting.store(false, SeqCst);
        let progress = self.trail.read();
        let newest = self.trail.ledger.newest().map(|newest| newest.end);
        if newest != self.reviewed {
            self.next_review = self.next_review.min(self.rests_until);
        }
        if asked || nudged || Instant::now() >= self.next_review {
            let pause = self.review(progress, asked, None);
            (self.next_review, self.reviewed) = (Instant::now() + pause, newest);
            self.rests_until = Instant::now() + (REST_PER_SLOT * self.board.rows.len() as u32).min(TICK);
        }
        let is_applied = newest == self.reviewed && !self.board.rows.iter().any(Row::is_catching_up);
        if progress == Progress::CaughtUp && is_applied {
            replay.applied.set(self.trail.position);
        }
        replay.is_resting.store(newest != self.reviewed, SeqCst);
        let longest = if replay.has_ended.load(SeqCst) { MOMENT } else { TICK };
        self.next_review.saturating_duration_since(Instant::now()).min(longest)
    }

    /// Brings the slots up to the ledger, if that is current. Returns how soon there may be more to do.
    pub(super) fn review(&mut self, progress: Progress, audit: bool, ending: Option<Ending>) -> Duration {
        if audit || self.audited.elapsed() >= AUDIT_EVERY {
            self.survey.forget();
            (self.facts, self.audited) = (Facts::default(), Instant::now());
            let renewed = crate::error::catch(|| {
                slots::renew_statistics();
                Ok(())
            });
            renewed.unwrap_or_else(|fault| report(&fault));
        }
        if std::mem::replace(&mut self.settings, settings::generation()) != self.settings {
            self.backfill.retry_now();
        }
        self.has_changed = false;
        let found = self.survey.refresh();
        if ending.is_none() {
            tend(found, &self.trail.ledger);
        }
        let is_current = progress == Progress::CaughtUp;
        let switched_off =
            (is_current && self.trail.ledger.is_switched_off()).then_some(Reason::PrimaryDisabled);
        let obstacle = settings::obstacle(shared().replay.is_standby.load(SeqCst));
        let pause = match (!settings::enabled()).then_some(Reason::Disabled).or(obstacle).or(switched_off) {
            Some(reason) => {
                self.stand_down(reason);
                REVIEW_EVERY
            }
            None if is_current => {
                self.anchor.keep(found, &self.trail);
                self.apply(ending)
            }
            None => {
                self.anchor.keep(found, &self.trail);
                self.show_all(Reason::CatchingUp { read: self.trail.position, replayed: self.trail.goal() });
                10 * MOMENT
            }
        };
        shared().replay.is_backfilling.store(self.backfill.is_hopeful(), SeqCst);
        if progress == Progress::Reading { Duration::ZERO } else { pause }
    }

    fn apply(&mut self, ending: Option<Ending>) -> Duration {
        if let Err(fault) = failpoint::pass("follower_apply").inspect_err(report) {
            self.show_all(fault.into());
            return TICK;
        }
        let history = wal::history(wal::timeline());
        let promotion = history.last_fork().filter(|_| ending.is_some_and(|ending| ending.just_now));
        let forks = history.fork_from(self.resumed_on).into_iter().chain(promotion);
        let mut pass = Pass {
            history_end: forks.map(|fork| fork.lsn).min().unwrap_or(Lsn::MAX),
            trail: &self.trail,
            anchor: &mut self.anchor,
            backfill: &self.backfill,
            facts: &mut self.facts,
            conflicts: &mut self.conflicts,
            ending,
            began: Instant::now(),
            wanted_wal: Vec::new(),
            updated: Vec::new(),
            has_changed: false,
        };
        let rows = pass.run(self.survey.found());
        self.has_changed |= pass.has_changed;
        let Pass { wanted_wal, updated, .. } = pass;
        self.survey.note(&updated);
        let ledger = &self.trail.ledger;
        let doubt = ledger.doubt().or((!ledger.is_complete()).then_some(Reason::NoRecord));
        let is_unfinished = rows.iter().any(Row::is_catching_up);
        self.board = Board { rows, doubt, truncated: false };

        let kept_from = self.anchor.kept_from;
        let activity = self.backfill.advance(&wanted_wal, &mut self.anchor);
        if self.anchor.kept_from < kept_from {
            // What has just been verified can be applied before anybody hears that it is not ready.
            self.survey.refresh();
            return self.apply(ending);
        }
        match activity {
            Activity::Working => Duration::ZERO,
            _ if is_unfinished && self.has_changed => Duration::ZERO,
            _ if is_unfinished => 10 * MOMENT,
            Activity::Waiting => 20 * MOMENT,
            Activity::Idle => REVIEW_EVERY,
        }
    }

    /// Drops the copies and the anchor.
    fn stand_down(&mut self, reason: Reason) {
        let ledger = &self.trail.ledger;
        for found in self.survey.found() {
            let is_ours = copy::claim(found.local(), ledger, server::syncs_slots()) == Claim::Ours;
            if is_ours
                && (found.tagged.is_copy() || has_lost_its_tag(found) || reason == Reason::PrimaryDisabled)
            {
                copies::remove(&found.slot);
            }
        }
        self.anchor.remove();
        self.backfill = Backfill::default();
        self.survey.refresh();
        self.show_all(reason);
    }

    /// Shows every slot that is known as not ready, for one reason.
    fn show_all(&mut self, reason: Reason) {
        let ledger = &self.trail.ledger;
        let recorded = ledger.slots().map(|known| Row {
            recorded: Some((known.lsn, known.at)),
            ..Row::new(known.entry.state, true, Some(reason.clone()))
        });
        let local = self.survey.found().iter().filter(|found| {
            found.state().is_logical()
                && !anchor::is_anchor(found.state())
                && ledger.get(&found.slot.name()).is_none()
        });
        let local = local.map(|found| match found.is_recorded() {
            true => Row::new(*found.state(), true, Some(reason.clone())),
            false => Row::new(*found.state(), false, Some(Reason::Local)),
        });
        self.board = Board { rows: recorded.chain(local).collect(), doubt: Some(reason), truncated: false };
    }

    fn is_catching_up(&self) -> bool {
        matches!(self.board.doubt, Some(Reason::CatchingUp { .. }))
            || self.board.rows.iter().any(Row::is_catching_up)
    }

    /// The worker is about to exit.
    pub fn finish(&mut self) -> Result<(), Fault> {
        if !server::in_recovery() {
            return Ok(());
        }
        // If the node is next started as a primary, it makes no more copies.
        let began = Instant::now();
        let mut pause = self.pass(true);
        while self.is_catching_up() && began.elapsed() < LAST_PASSES {
            process::sleep(pause);
            pause = self.pass(false);
        }
        if self.anchor.slot.is_ok() {
            self.anchor.save(&self.trail);
        }
        Ok(())
    }
}

fn has_lost_its_tag(found: &Found) -> bool {
    found.tagged == Tagged::Damaged && shared().seats[found.slot.index].has_copy(found.state())
}

/// What a standby's slots need whatever the ledger says.
fn tend(found: &[Found], ledger: &Ledger) {
    let (seats, server_sync) = (shared().seats, server::syncs_slots());
    // Replay may raise a slot's horizon only if the follower will move the slot after it.
    let is_moved = |found: &Found| {
        settings::enabled()
            && found.is_recorded()
            && copy::claim(found.local(), ledger, server_sync) == Claim::Ours
    };
    let mut found_by_place = found.iter().peekable();
    for (index, seat) in seats.iter().enumerate() {
        let here = found_by_place.next_if(|found| found.slot.index == index);
        seat.set_copy(here.filter(|found| is_moved(found) || has_lost_its_tag(found)).map(Found::state));
        if let Some(found) = here.filter(|found| found.is_recorded() || anchor::is_anchor(found.state())) {
            slots::set_idle_clock(&found.slot, false);
        }
    }
    if let Some(pin) = Pin::find(found) {
        copies::remove(pin.slot());
    }
}
