//! A standby's walsender that streams from a copy. `slotguard_engine::serving` has the safety argument.

use std::cell::Cell;
use std::time::{Duration, Instant};

use pgrx::PgSqlErrorCode::ERRCODE_OBJECT_IN_USE;
use slotguard_engine::ask::{self, Ticket};
use slotguard_engine::serving::{self, Served, Unserved};
use slotguard_engine::timing::TICK;
use slotguard_model::copy::LocalSlot;
use slotguard_model::{Lsn, Name};
use slotguard_pg::decoding::Decoding;
use slotguard_pg::libpq::Socket;
use slotguard_pg::log::Message;
use slotguard_pg::wait::{self, Awaited};
use slotguard_pg::{client, process, server, slots};

use super::barrier::{Wait, Waiter};
use super::claim::{self, Claim, News, Trouble};
use super::stream;
use super::unserved::Cause;
use crate::server::node::NODE;
use crate::server::settings;

struct Stream {
    name: Name,
    claim: Claim,
    /// The end of the record that is being decoded, or waited for.
    sent: Lsn,
    /// Why there is no claim now.
    trouble: Option<Trouble>,
    /// Since when the primary has said that the slot is in use.
    in_use_since: Option<Instant>,
    wakes_at: Option<Instant>,
}

thread_local! {
    /// Each message is checked against this, so it is always in place.
    static SERVED: Cell<Option<(Name, Served)>> = const { Cell::new(None) };
    /// Taken out while it is in use, so that an error ends the claim. None once this node has been promoted.
    static STREAM: Cell<Option<Box<Stream>>> = const { Cell::new(None) };
    static ENDS_AT_EXIT: Cell<bool> = const { Cell::new(false) };
}

pub fn is_running() -> bool {
    SERVED.get().is_some()
}

/// Works on what the engine knows of the stream. An obstacle ends the stream.
fn with_served<T>(work: impl FnOnce(&mut Served) -> Result<T, Unserved>) -> Option<T> {
    let (name, mut served) = SERVED.get()?;
    let outcome = work(&mut served);
    SERVED.set(Some((name, served)));
    Some(outcome.unwrap_or_else(|why| Cause::Engine(why).raise(name)))
}

/// The consumer has asked to start at `asked`, and has had no answer yet. Claims the primary's slot, or refuses.
pub fn begin(local: &LocalSlot, asked: Lsn) {
    let name = local.slot.name();
    serving::mark(NODE, local).unwrap_or_else(|why| Cause::Engine(why).raise(name));
    let mut claim = Claim::new(name, asked);
    let grant = loop {
        match claim.poll(Lsn::NONE) {
            Some(News::Grant(grant)) => break grant,
            Some(News::Lost(trouble)) => Cause::Claim(trouble).raise(name),
            Some(News::Cleared(_)) | None => {
                wait::pause_for_socket(claim.socket(Lsn::NONE), Awaited::Primary, TICK);
                client::exit_if_gone();
            }
        }
    };
    let served = match Served::begin(NODE, local, asked, &grant) {
        Ok(served) => served,
        Err(why) => {
            claim.finish();
            Cause::Engine(why).raise(name)
        }
    };
    // The server would set the horizon that is in force from the older one, until the follower has raised that too.
    if slots::mine().is_some_and(|copy| copy.effective_catalog_xmin != copy.state.catalog_xmin) {
        Ticket::draw(NODE).wait(NODE, 10 * TICK);
    }
    claim.accept();
    claim.start = served.start;
    SERVED.set(Some((name, served)));
    let stream = Stream { name, claim, sent: Lsn::NONE, trouble: None, in_use_since: None, wakes_at: None };
    STREAM.set(Some(Box::new(stream)));
    if !ENDS_AT_EXIT.replace(true) {
        process::at_exit(end);
    }
}

/// Comes before the first record. The server has set the stream up by the copy, which may be behind the primary's slot.
pub fn prepare(decoding: Decoding<'_>) {
    with_served(|served| {
        if decoding.is_two_phase() != served.two_phase_at.is_some() {
            return Err(Unserved::TwoPhase);
        }
        decoding.start_at(served.start, served.two_phase_at.unwrap_or_default());
        Ok(())
    });
    // One large transaction can take longer than the claim may be silent.
    decoding.on_progress(|| attend(false));
}

/// A message has been decoded, and is about to be sent.
pub fn check() {
    with_served(|served| served.check(NODE));
}

/// The position that a keepalive for `position` is to carry.
pub fn keepalive(position: Lsn) -> Lsn {
    with_served(|served| served.check(NODE).map(|()| served.keepalive(position))).unwrap_or(position)
}

/// For a walsender, between any two of its steps: taking in its client's replies, and decoding a record.
pub fn check_confirmation() {
    with_served(|served| {
        slots::my_confirmed().into_iter().for_each(|position| served.restrain(NODE, position));
        if served.is_on_probation() {
            slots::forget_candidates();
        }
        Ok(())
    });
}

pub fn on_turn() {
    check_confirmation();
    attend(false);
}

/// Looks after the claim if that is due, or if `needs_news`.
fn attend(needs_news: bool) {
    let Some(mut stream) = STREAM.take() else { return };
    stream.note_confirmation();
    if needs_news || Instant::now() >= stream.claim.due_at() {
        if !server::in_recovery() {
            return;
        }
        if !settings::serves_on_standby() {
            Cause::SwitchedOff.raise(stream.name);
        }
        stream.sent = stream.sent.max(client::sent());
        wait::without_missing_wal(|| {
            while let Some(news) = stream.claim.poll(stream.sent) {
                stream.take_in(news);
            }
        });
        check();
    }
    let due = stream.claim.due_at();
    if stream.wakes_at.replace(due) != Some(due) {
        // The timer's clock is not quite this one, and waking early would mean sleeping for long.
        wait::wake_after(due.saturating_duration_since(Instant::now()) + Duration::from_millis(2));
    }
    STREAM.set(Some(stream));
}

impl Stream {
    fn note_confirmation(&mut self) {
        let Some(position) = client::confirmed().get().filter(|&position| position != self.claim.confirmed)
        else {
            return;
        };
        with_served(|served| {
            served.note_confirmed(position);
            Ok(())
        });
        self.claim.confirmed = position;
    }

    fn take_in(&mut self, news: News) {
        match news {
            News::Cleared(position) => {
                with_served(|served| {
                    served.hear(position);
                    Ok(())
                });
            }
            News::Grant(grant) => {
                let elsewhere = with_served(|served| match served.renew(NODE, &grant) {
                    Err(why @ Unserved::OtherTimeline { .. }) => Ok(Some(why)),
                    other => other.map(|()| None),
                });
                if let Some(why) = elsewhere.flatten() {
                    self.claim.give_up();
                    return self.note_loss(Trouble::Unreached(Cause::Engine(why).words()));
                }
                self.claim.accept();
                self.in_use_since = None;
                if self.trouble.take().is_some() {
                    Message::new(format!("slotguard has claimed replication slot \"{}\" again", self.name))
                        .log();
                }
            }
            // That may be this stream's own last claim, which the primary has yet to give up on.
            News::Lost(trouble @ Trouble::Refused { code: ERRCODE_OBJECT_IN_USE, .. })
                if self.in_use_since.get_or_insert_with(Instant::now).elapsed()
                    < claim::TIMEOUT + TICK * 20 =>
            {
                self.note_loss(trouble)
            }
            News::Lost(trouble @ Trouble::Refused { .. }) => Cause::Claim(trouble).raise(self.name),
            News::Lost(trouble) => {
                self.in_use_since = None;
                self.note_loss(trouble)
            }
        }
    }

    fn note_loss(&mut self, trouble: Trouble) {
        if self.trouble.is_none() {
            Message::new(format!(
                "slotguard has lost its claim on replication slot \"{}\": {trouble}",
                self.name
            ))
            .detail("The consumer gets nothing new until there is a claim again, or this node is promoted.")
            .log();
        }
        self.trouble = Some(trouble);
    }
}

fn look<T>(part: impl FnOnce(&mut Stream) -> T) -> Option<T> {
    let mut stream = STREAM.take()?;
    let seen = part(&mut stream);
    STREAM.set(Some(stream));
    Some(seen)
}

fn socket() -> Option<Socket> {
    look(|stream| stream.claim.socket(stream.sent))?
}

fn describe_wait(end: Lsn) -> String {
    match look(|stream| stream.trouble.clone()) {
        None => "its worker to take over the slot".into(),
        Some(None) => format!("the primary to say that its quorum has {end}"),
        Some(Some(trouble)) => format!("a claim on the primary's slot: {trouble}"),
    }
}

/// How the wait for a record has ended.
pub enum Outcome {
    /// Records that end at or before this may be decoded.
    Clear(Lsn),
    /// This node is the primary, and the slot its own. The stream must pass its gate as one that starts here.
    Promoted(Box<LocalSlot>, Lsn),
    ClientIsDone,
}

/// Waits until the record that ends at `end` may be decoded.
pub fn wait_until_clear(decoding: Decoding<'_>, end: Lsn) -> Outcome {
    let cleared = || with_served(|served| Ok(served.cleared(NODE))).filter(|&position| position >= end);
    let mut wait = Wait::new(Waiter::Streaming(decoding));
    while !stream::client_is_done() {
        if cleared().is_none() {
            look(|stream| stream.sent = end);
            attend(true);
        }
        if let Some(position) = cleared() {
            return Outcome::Clear(position);
        }
        let promoted = with_served(|served| match server::in_recovery() || served.awaits_takeover(NODE) {
            true => Ok(None),
            false => served.take_over(NODE).map(|local| Some((local, served.start))),
        });
        if let Some((local, start)) = promoted.flatten() {
            check_confirmation();
            SERVED.set(None);
            STREAM.set(None);
            return Outcome::Promoted(Box::new(local), start);
        }
        wait.for_primary(socket, || describe_wait(end), || cleared().is_some());
    }
    Outcome::ClientIsDone
}

/// The stream has ended, in whatever way.
pub fn end() {
    check_confirmation();
    if let Some(mut stream) = STREAM.take().filter(|_| server::in_recovery()) {
        stream.note_confirmation();
        stream.claim.finish();
    }
    if SERVED.take().is_some() {
        ask::nudge(NODE);
    }
}
