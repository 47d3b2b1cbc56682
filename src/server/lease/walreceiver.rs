//! What runs in a standby's walreceiver: it carries the engine's requests, and the worker's reports.

use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slotguard_engine::lease::standby::{self, Requester};
use slotguard_model::barrier::Barrier;
use slotguard_model::lease::carrier;
use slotguard_model::lease::message::{Abstention, REPLY_TYPE, Reply, Request};
use slotguard_model::{Moment, Timestamp};
use slotguard_pg::hooks::receiver_stream::{Heard, Stream, Upstream};
use slotguard_pg::{process, server, wal};

use super::state;
use crate::server::node::NODE;
use crate::server::settings;
use crate::server::shared::memory;

/// How long an exiting walreceiver waits for its primary to let it leave. A promotion waits for that.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

struct Conversation {
    requester: Requester,
    /// Why this standby wants to be no member, as of the reload at that time.
    abstention: (Timestamp, Option<Abstention>),
    /// The number of the last report that was queued.
    reported: u64,
    /// When the walreceiver has been told to wake.
    wakes_at: Option<Moment>,
}

thread_local! {
    /// Taken out while it is in use, so that it is gone after an error.
    static CONVERSATION: Cell<Option<Conversation>> = const { Cell::new(None) };
    static HAS_STARTED: Cell<bool> = const { Cell::new(false) };
}

fn converse(work: impl FnOnce(&mut Conversation)) {
    if let Some(mut conversation) = CONVERSATION.take() {
        work(&mut conversation);
        CONVERSATION.set(Some(conversation));
    }
}

/// Whether recovery may end before the WAL does.
pub fn has_recovery_target() -> bool {
    let targets = [
        c"recovery_target",
        c"recovery_target_lsn",
        c"recovery_target_name",
        c"recovery_target_time",
        c"recovery_target_xid",
    ];
    targets.into_iter().filter_map(server::setting).any(|target| !target.is_empty())
}

/// Why this node's settings keep it from being a member.
pub fn abstention() -> Option<Abstention> {
    if !settings::enabled() {
        Some(Abstention::Disabled)
    } else if *settings::barrier() != Barrier::Auto {
        Some(Abstention::OwnBarrier)
    } else if has_recovery_target() {
        Some(Abstention::RecoveryTarget)
    } else if server::setting(c"wal_receiver_status_interval").is_some_and(|interval| interval == "0") {
        Some(Abstention::NoStatus)
    } else if server::setting(c"recovery_min_apply_delay").is_some_and(|delay| delay != "0") {
        Some(Abstention::Delayed)
    } else {
        None
    }
}

fn publish(requester: &Requester) {
    memory().lease.write(|lease| lease[0] = requester.lease);
}

fn receive(requester: &mut Requester, message: &[u8]) {
    Reply::decode(message).into_iter().for_each(|reply| requester.receive(NODE, reply));
    publish(requester);
}

pub fn on_connect(upstream: &mut Upstream) {
    let mut requester = Requester::new(NODE, state::lease());
    while let Some(request) = requester.urgent(NODE) {
        match upstream.ask(&carrier::command(&request.encode()), carrier::PARAMETER) {
            Heard::Value(value) => receive(&mut requester, &carrier::reply_in(&value).unwrap_or_default()),
            Heard::Nothing if !upstream.is_standby() => requester.note_unguarded_primary(NODE),
            Heard::Nothing | Heard::Failure => {}
        }
    }
    publish(&requester);
    let abstention = (server::reloaded_at(), abstention());
    CONVERSATION.set(Some(Conversation { requester, abstention, reported: 0, wakes_at: None }));
}

pub fn on_start() {
    if !HAS_STARTED.replace(true) {
        process::at_exit(|| standby::store_flushed(NODE));
    }
    memory().walreceiver.own();
    memory().counters().streamed_by.store(std::process::id() as i32, SeqCst);
    converse(|conversation| conversation.requester.begin_stream(NODE));
}

pub fn on_turn(stream: &mut Stream) {
    converse(|Conversation { requester, abstention: known, reported, wakes_at }| {
        if requester.is_waiting() {
            return;
        }
        if known.0 != server::reloaded_at() {
            *known = (server::reloaded_at(), abstention());
        }
        let reports = memory().counters().reports.load(SeqCst);
        if std::mem::replace(reported, reports) != reports {
            requester.report(&memory().report.read(|report| report[0]));
        }
        if let Some(request) = requester.next(NODE, known.1) {
            send(stream, requester, &request);
        }
        let due = requester.due_at();
        if due != *wakes_at
            && let Some(due) = due
        {
            // The timer's clock is not quite the lease's, and waking early would mean sleeping for long.
            stream.wake_after(due.since(server::monotonic()) + Duration::from_millis(2));
        }
        *wakes_at = due;
    });
}

pub fn on_message(message: &[u8]) -> bool {
    let is_ours = message.first() == Some(&REPLY_TYPE);
    if is_ours {
        converse(|conversation| receive(&mut conversation.requester, message));
    }
    is_ours
}

/// A shutdown, a promotion, a change of primary_conninfo and an error all end the walreceiver.
pub fn on_exit(stream: &mut Stream) {
    let Some(Conversation { mut requester, .. }) = CONVERSATION.take() else { return };
    let why = if server::is_stopping() {
        Abstention::ShuttingDown
    } else if wal::is_receiver_told_to_stop() {
        Abstention::Disconnecting
    } else {
        Abstention::Failing
    };
    let (began, mut next) = (Instant::now(), requester.leave(NODE, why));
    while let Some(request) = next {
        send(stream, &requester, &request);
        stream.drain(LEAVE_TIMEOUT.saturating_sub(began.elapsed()), |message| {
            receive(&mut requester, message);
            !requester.is_waiting()
        });
        next = requester.urgent(NODE);
    }
}

fn send(stream: &mut Stream, requester: &Requester, request: &Request) {
    publish(requester);
    stream.send_times(&carrier::pack(&request.encode(), server::now()));
}
