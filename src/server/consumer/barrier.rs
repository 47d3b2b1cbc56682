//! Waiting for the standbys: for WAL, or for the record of a slot.

use crate::server::node::NODE;
use crate::server::settings;
use slotguard_engine::gate::{self, Recorded};
use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slotguard_model::{Lsn, Name, Timestamp};

use super::{standbys, stream};
use crate::server::error::Error;
use crate::server::lease::state as lease;
use crate::server::shared::memory;
use slotguard_engine::ask::{self, Ticket};
use slotguard_engine::timing::TICK;
use slotguard_engine::world::Fault;
use slotguard_pg::decoding::Decoding;
use slotguard_pg::libpq::Socket;
use slotguard_pg::log::Message;
use slotguard_pg::wait::{self, Awaited};
use slotguard_pg::{client, server, slots, wal};

/// A wait is reported when it has lasted this long, and then this often.
const REPORT_AFTER: Duration = Duration::from_secs(1);
const REPORT_EVERY: Duration = Duration::from_secs(30);
const KEEPALIVE_EVERY: Duration = Duration::from_millis(500);
/// With no barrier, how long a slot's first change waits for its record to reach the connected standbys.
pub const COURTESY: Duration = Duration::from_secs(3);
/// A wait that has lasted this long gives way to a shutdown.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

thread_local! {
    static WARNED: Cell<Option<Instant>> = const { Cell::new(None) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiter<'a> {
    /// A walsender in the middle of its stream, whose client must be looked after.
    Streaming(Decoding<'a>),
    /// A consumer that is waiting for the answer to a command.
    Command,
    /// A function of slotguard's, which has a timeout of its own and must keep its promise.
    Function,
}

/// One wait. Each attempt that fails has slept a little, and the caller tries again: in between it
/// sees to what may have changed.
pub struct Wait<'a> {
    waiter: Waiter<'a>,
    began: Instant,
    kept_alive: Instant,
    woke_senders: Instant,
    has_input: bool,
    has_slept_for_standbys: bool,
    has_told: bool,
    asked: Option<Instant>,
    /// For a wait on a standby: gives the socket of its claim.
    claim: fn() -> Option<Socket>,
    /// What the last attempt was waiting for.
    pub waiting_for: String,
}

/// How far a consumer may go without waiting. It is never beyond the end of the WAL, as a standby may become a
/// member at any time.
pub fn cleared() -> Lsn {
    listed(false).min(lease::cleared())
}

/// How far the barrier's list lets a consumer go. `strict`: even if `slotguard.barrier_timeout` has passed.
fn listed(strict: bool) -> Lsn {
    standbys::tally().filter(|_| strict || !has_timed_out()).map_or(Lsn::MAX, |tally| tally.position)
}

/// Who keeps [`cleared`] below `lsn`, in words.
pub fn shortfall(lsn: Lsn) -> String {
    describe_wait(lsn, listed(false) < lsn)
}

fn describe_wait(lsn: Lsn, is_listed: bool) -> String {
    match standbys::tally().filter(|_| is_listed) {
        Some(tally) => standbys::shortfall(&tally, lsn),
        None => lease::shortfall(lsn).unwrap_or_else(|| "its worker to read who the members are".into()),
    }
}

/// Applies `slotguard.barrier_timeout` to something that has `waited` for `lsn` without a [`Wait`].
pub fn time_out_after(waited: Duration, lsn: Lsn, held: impl FnOnce() -> String) {
    if settings::barrier_timeout().is_some_and(|timeout| waited >= timeout) && listed(false) < lsn {
        give_up(&held(), &shortfall(lsn));
    }
}

/// Whether there is anybody to wait for, or a list that could name somebody.
pub fn is_in_force() -> bool {
    standbys::tally().is_some() || lease::has_members()
}

pub fn has_timed_out() -> bool {
    settings::barrier_timeout().is_some() && memory().counters().timed_out_at.get().is_some()
}

/// When the longest wait that is going on began, if it has lasted long enough to be reported.
pub fn stalled_since() -> Option<Timestamp> {
    let barrier = memory().counters();
    let is_current = barrier.waiting_seen.get().is_some_and(|seen| NODE.since(seen) < 5 * TICK);
    barrier.waiting_since.get().filter(|_| is_current)
}

impl<'a> Wait<'a> {
    pub fn new(waiter: Waiter<'a>) -> Wait<'a> {
        let (began, waiting_for) = (Instant::now(), String::new());
        Wait {
            waiter,
            began,
            kept_alive: began,
            woke_senders: began,
            has_input: false,
            has_slept_for_standbys: false,
            has_told: false,
            asked: None,
            claim: || None,
            waiting_for,
        }
    }

    /// Returns how far the way is clear, once that is at least `lsn`.
    pub fn for_wal(&mut self, lsn: Lsn) -> Option<Lsn> {
        let strict = self.waiter == Waiter::Function;
        let position = || listed(strict).min(lease::cleared());
        if let Some(position) = Some(position()).filter(|&position| position >= lsn) {
            return Some(position);
        }
        if NODE.skips("barrier") {
            return Some(lsn);
        }
        self.has_slept_for_standbys = true;
        // barrier_timeout ends a wait for the list. It never ends one for a member, which has been promised.
        let is_listed = listed(strict) < lsn;
        let describe = || describe_wait(lsn, is_listed);
        self.sleep(Awaited::Standbys, is_listed, describe, || position() >= lsn);
        None
    }

    /// On a standby: a step of the wait for the primary's word.
    pub fn for_primary(
        &mut self,
        claim: fn() -> Option<Socket>,
        describe: impl FnOnce() -> String,
        is_over: impl FnOnce() -> bool,
    ) {
        (self.claim, self.has_slept_for_standbys) = (claim, true);
        self.sleep(Awaited::Primary, false, describe, is_over);
    }

    /// Returns whether the members have `lsn`, whatever the barrier's list says.
    pub fn for_members(&mut self, lsn: Lsn) -> bool {
        let is_over = || lease::cleared() >= lsn;
        if is_over() {
            return true;
        }
        self.has_slept_for_standbys = true;
        self.sleep(Awaited::Standbys, false, || lease::shortfall(lsn).unwrap_or_default(), is_over);
        false
    }

    /// Returns whether the standbys have a record of the slot as it is now: the quorum, or with no
    /// barrier those that are connected and answer in time. Until they do, a failover would lose the
    /// slot, or its two_phase, and with that whatever the consumer gets next.
    pub fn for_record(&mut self, name: &Name) -> bool {
        let has_barrier = is_in_force();
        match gate::recorded(NODE, name) {
            Recorded::Needless => return true,
            Recorded::At(lsn, _) if has_barrier => return self.for_wal(lsn).is_some(),
            Recorded::At(lsn, at) => {
                if standbys::all_connected() >= lsn || NODE.since(at).max(self.began.elapsed()) >= COURTESY {
                    return true;
                }
                self.pause(Awaited::Standbys, || standbys::all_connected() >= lsn);
            }
            Recorded::NotYet => {
                // barrier_timeout lets a consumer go on unprotected. But a PREPARE that left before the record of
                // two_phase would come again, whole, after any failover, and stop a subscriber for good.
                let may_time_out = has_barrier
                    && !lease::has_members()
                    && !slots::find(name).is_some_and(|slot| slot.state.two_phase);
                if may_time_out && has_timed_out() && self.waiter != Waiter::Function && self.asked.is_some()
                {
                    return true;
                }
                // A worker that fails answers at once, and must not be kept spinning.
                let ticket =
                    self.asked.is_none_or(|at| at.elapsed() >= TICK / 10).then(|| Ticket::draw(NODE));
                self.asked = ticket.map(|_| Instant::now()).or(self.asked);
                let is_over = || {
                    ticket.is_some_and(|ticket| ticket.is_answered(NODE))
                        || gate::recorded(NODE, name) != Recorded::NotYet
                };
                self.sleep(
                    Awaited::Worker,
                    may_time_out,
                    || format!("its worker to record slot \"{name}\""),
                    is_over,
                );
            }
        }
        false
    }

    /// A step of the wait for a disk that has not taken the slot's tag.
    pub fn for_tag(&mut self, fault: &Fault) {
        NODE.report(fault);
        self.sleep(Awaited::Worker, false, || format!("its tag to be written: {fault}"), || false);
    }

    /// A step of a wait that has no bound, unless `may_time_out` and the user has set one.
    fn sleep(
        &mut self,
        awaited: Awaited,
        may_time_out: bool,
        describe: impl FnOnce() -> String,
        is_over: impl FnOnce() -> bool,
    ) {
        let (waited, is_function) = (self.began.elapsed(), self.waiter == Waiter::Function);
        let timed_out = may_time_out
            && !is_function
            && settings::barrier_timeout().is_some_and(|timeout| waited >= timeout);
        if is_function || timed_out || waited >= REPORT_AFTER {
            self.waiting_for = describe();
        }
        if timed_out {
            return give_up(&consumer(), &self.waiting_for);
        }
        if waited >= REPORT_AFTER {
            self.report(awaited);
        }
        if awaited == Awaited::Standbys && self.woke_senders.elapsed() >= TICK {
            self.woke_senders = Instant::now();
            wal::wake_senders();
        }
        // A walsender outlives the other processes, and the shutdown checkpoint waits for it.
        if waited >= SHUTDOWN_GRACE && !ask::is_running(NODE) && server::is_stopping() {
            // This sets the timer that ends the process if the client does not take the error.
            if matches!(self.waiter, Waiter::Streaming(_)) {
                crate::server::shutdown::on_turn();
            }
            Error::ShuttingDown.message().fatal();
        }
        self.pause(awaited, is_over);
    }

    fn pause(&mut self, awaited: Awaited, is_over: impl FnOnce() -> bool) {
        let mut for_input = false;
        match self.waiter {
            Waiter::Streaming(decoding) => {
                // The server's own keepalives go by wal_sender_timeout, and the client's may be shorter.
                if self.kept_alive.elapsed() >= KEEPALIVE_EVERY && !client::has_output() {
                    self.kept_alive = Instant::now();
                    client::send_keepalive(client::sent());
                }
                client::serve(decoding, self.has_input);
                if stream::client_is_done() {
                    return;
                }
                // Input cannot be read while the client takes no output, and must not keep this loop spinning.
                match client::has_output() {
                    true => client::exit_if_gone(),
                    false => for_input = true,
                }
            }
            _ if self.began.elapsed() >= TICK => client::exit_if_gone(),
            _ => {}
        }
        if awaited == Awaited::Primary {
            // The client's socket is not watched, and so is read after each sleep.
            self.has_input = true;
            if !is_over() {
                wait::pause_for_socket((self.claim)(), awaited, TICK);
            }
            return;
        }
        let timeout =
            settings::barrier_timeout().and_then(|timeout| timeout.checked_sub(self.began.elapsed()));
        self.has_input =
            wait::pause(&memory().progress, awaited, for_input, timeout.unwrap_or(TICK).min(TICK), is_over);
    }

    fn report(&mut self, awaited: Awaited) {
        let (barrier, now) = (memory().counters(), server::now());
        let since = Timestamp(now.0 - self.began.elapsed().as_micros() as i64);
        barrier.waiting_since.set(stalled_since().map_or(since, |other| other.min(since)));
        barrier.waiting_seen.set(NODE.now());
        if self.waiter == Waiter::Function {
            if !std::mem::replace(&mut self.has_told, true) {
                Message::new(format!("slotguard is waiting for {}", self.waiting_for)).notice();
            }
        } else if WARNED.get().is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
            WARNED.set(Some(Instant::now()));
            let (who, hint) = match awaited {
                Awaited::Worker => {
                    ("slotguard", "slotguard.status and slotguard.check() say why it has not.")
                }
                Awaited::Primary => (
                    "slotguard",
                    "A standby hands out only what the primary's barrier has passed. Run slotguard.check() on both.",
                ),
                _ if standbys::tally().is_none() => (
                    "slotguard.barrier",
                    "Bring the standby back, or wait: it is let go after slotguard.failover_window. slotguard.standbys shows the members.",
                ),
                _ => (
                    "slotguard.barrier",
                    "Bring the standby back, or change slotguard.barrier and reload. slotguard.standbys shows who counts.",
                ),
            };
            Message::new(format!("{who} is holding back {}, and waits for {}", consumer(), self.waiting_for))
                .hint(hint)
                .warning();
        }
    }
}

fn give_up(held: &str, waiting_for: &str) {
    let counters = memory().counters();
    if counters.timed_out_at.set_if_none(server::now()) {
        counters.barrier_timeouts.fetch_add(1, Relaxed);
        NODE.wake_waiters();
        Message::new("slotguard.barrier_timeout has passed, and consumers go on unprotected")
            .detail(format!("The barrier was holding back {held}, and waiting for {waiting_for}."))
            .hint("A failover before the standbys have caught up can leave consumers with transactions that the new primary lacks.")
            .warning();
    }
}

impl Drop for Wait<'_> {
    fn drop(&mut self) {
        if self.has_slept_for_standbys {
            let stats = memory().counters();
            stats.barrier_waits.fetch_add(1, Relaxed);
            stats.barrier_wait_micros.fetch_add(self.began.elapsed().as_micros() as u64, Relaxed);
        }
    }
}

fn consumer() -> String {
    slots::mine().map_or("a consumer".into(), |slot| format!("slot \"{}\"", slot.name()))
}

/// The worker's watch for the end of a timeout. Under load the quorum is never quite at the end of
/// the WAL, so it is back once it has reached where the end was a moment ago.
#[derive(Default)]
pub struct TimeoutWatch(Option<(Instant, Lsn)>);

impl TimeoutWatch {
    pub fn watch(&mut self) {
        let barrier = memory().counters();
        if barrier.timed_out_at.get().is_none() {
            self.0 = None;
            return;
        }
        let (at, mark) = *self.0.get_or_insert_with(|| (Instant::now(), wal::end()));
        // A consumer may have read a new setting before the worker has.
        if (settings::barrier_timeout().is_none() && at.elapsed() >= REPORT_AFTER)
            || standbys::tally().is_none_or(|tally| tally.position >= mark)
        {
            barrier.timed_out_at.take();
            Message::new("slotguard.barrier is in force again").log();
        } else if at.elapsed() >= REPORT_AFTER {
            self.0 = None;
        }
    }
}
