//! The positions that this process hands out, and those that its client comes with, after a failover.

use std::cell::Cell;

use slotguard_engine::divergence::{self, Probation, Verdict};
use slotguard_engine::gate::{Claim, Refusal};
use slotguard_engine::handed_out::{self, Recipient};
use slotguard_engine::slots::with_tag;
use slotguard_model::copy::LocalSlot;
use slotguard_model::fork::Fork;
use slotguard_model::{Lsn, Name};
use slotguard_pg::decoding::Output;
use slotguard_pg::{process, slots};

use super::claimed::consumer_role;
use super::stream;
use crate::server::error::{Error, OrRaise};
use crate::server::node::NODE;

thread_local! {
    static PROBATION: Cell<Option<Probation>> = const { Cell::new(None) };
    /// Many messages in a row carry the same positions.
    static RECENT: Cell<[Option<(Recipient, Lsn)>; 2]> = const { Cell::new([None; 2]) };
    static JUDGES_AT_EXIT: Cell<bool> = const { Cell::new(false) };
}

fn hand_out(recipient: Recipient, position: Lsn) {
    let (recent, new) = (RECENT.get(), Some((recipient, position)));
    if !recent.contains(&new) {
        handed_out::remember(NODE, recipient, position).unwrap_or_else(|fault| NODE.report(&fault));
    }
    if recent[0] != new {
        RECENT.set([new, recent[0]]);
    }
}

/// The client is being told where the WAL ends, or where a new slot starts.
pub fn tell_role(position: Lsn) {
    if handed_out::is_wanted(NODE) {
        hand_out(Recipient::Role(consumer_role()), position);
    }
}

/// An output plugin has written a message. pgoutput also tells where the record begins that is being decoded.
pub fn on_output(output: Output) {
    let mut probation = PROBATION.get();
    let is_wanted = probation.is_some() || !stream::is_logical();
    let Some(slot) = is_wanted.then(slots::mine).flatten() else { return };
    let way = if probation.is_some() { Recipient::Stream } else { Recipient::Peek };
    let recipient = way(slot.name(), consumer_role());
    hand_out(recipient, output.position);
    hand_out(recipient, output.record);
    probation.iter_mut().for_each(|it| it.note_sent(output.position.max(output.record), output.length));
    PROBATION.set(probation);
}

pub fn on_keepalive(position: Lsn) {
    if PROBATION.get().is_some() {
        on_output(Output { position, record: position, length: 0 });
    }
}

/// Shows a refusal in `status`, and raises it.
pub fn admit<T>(name: Name, outcome: Result<T, impl Into<Error>>) -> T {
    let outcome = outcome.map_err(Into::into);
    if let (Err(error), Some(slot)) = (&outcome, NODE.find_slot(&name)) {
        let place = &NODE.per_slot()[slot.index];
        place.was_diverged.set(matches!(error, Error::Refused(Refusal::Diverged { .. })));
        place.set_refused(name, Some(NODE.time_of_day()));
    }
    outcome.or_raise()
}

pub fn note_admitted(local: &LocalSlot) {
    NODE.per_slot()[local.slot.index].set_refused(local.slot.name(), None);
}

pub fn check(local: &LocalSlot, claim: Claim, position: Lsn) {
    warn(admit(local.slot.name(), divergence::check(NODE, local, consumer_role(), claim, position)));
}

fn warn(excused: Option<Refusal>) {
    excused.into_iter().for_each(|excused| Error::Refused(excused).message().warning());
}

/// A walsender is about to stream from the slot that it has acquired.
pub fn begin_stream() {
    let local = slots::mine().map(|slot| with_tag(NODE, slot));
    PROBATION.set(local.and_then(|local| Probation::begin(NODE, &local, consumer_role())));
    // A client can confirm and leave in one go.
    if PROBATION.get().is_some() && !JUDGES_AT_EXIT.replace(true) {
        process::at_exit(|| drop(judge()));
    }
}

/// The fork that this stream's client has yet to confirm a position beyond.
pub fn probation() -> Option<Fork> {
    PROBATION.get().map(|probation| probation.fork)
}

pub fn end_stream() {
    PROBATION.set(None);
}

/// For a walsender, between any two of its steps: taking in its client's replies, and decoding a record.
pub fn check_confirmation() {
    if let Some((name, outcome)) = judge() {
        warn(admit(name, outcome));
    }
}

fn judge() -> Option<(Name, Result<Option<Refusal>, Refusal>)> {
    let (mut probation, slot) = (PROBATION.take()?, slots::mine()?);
    let outcome = probation.judge(NODE, &slot).map(|verdict| match verdict {
        Verdict::Passed(excused) => excused,
        Verdict::Undecided => {
            slots::forget_candidates();
            PROBATION.set(Some(probation));
            None
        }
    });
    Some((slot.name(), outcome))
}
