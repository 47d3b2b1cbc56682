//! What runs in a physical walsender: it finds its standby's requests, and answers them.

use std::cell::Cell;
use std::time::Duration;

use slotguard_engine::ask;
use slotguard_engine::lease::walsender::{Leaving, Positions, Responder};
use slotguard_engine::timing::TICK;
use slotguard_model::command::Command;
use slotguard_model::lease::carrier::{self, Unpacker};
use slotguard_model::lease::message::{Reply, Request, Said};
use slotguard_model::lease::readiness::Report;
use slotguard_model::{Lsn, Timestamp};
use slotguard_pg::client::{self, Progress};
use slotguard_pg::{process, server, wal};

use super::state::{read_members, with_members};
use crate::server::node::NODE;

/// How long a greeting waits for the worker to open the table of members. Commits may be waiting for that standby.
const OPEN_WITHIN: Duration = Duration::from_secs(2);

thread_local! {
    /// None until the client has greeted or begun a physical stream. It is taken out while it is in use.
    static RESPONDER: Cell<Option<Box<Responder>>> = const { Cell::new(None) };
    /// None outside a physical stream.
    static UNPACKER: Cell<Option<Unpacker>> = const { Cell::new(None) };
    static BEGAN_IN_RECOVERY: Cell<bool> = const { Cell::new(false) };
    /// Where this node's history leaves the timeline that is being streamed, if that was known when the stream began.
    static FORK: Cell<Option<Lsn>> = const { Cell::new(None) };
}

fn respond<R>(work: impl FnOnce(&mut Responder) -> R) -> R {
    let mut responder = RESPONDER.take().unwrap_or_else(|| {
        process::at_exit(|| {
            RESPONDER.take().into_iter().for_each(|it| with_members(|members, _| it.hang_up(members)))
        });
        Box::new(Responder::new(client::application_name()))
    });
    let result = work(&mut responder);
    RESPONDER.set(Some(responder));
    result
}

fn answer(request: Request) -> Reply {
    let leaving = match request {
        Request::Abstain(_) => Leaving {
            is_possible: ask::is_running(NODE) && !server::is_stopping(),
            is_synchronous: client::is_synchronous(),
        },
        _ => Leaving::default(),
    };
    respond(|responder| with_members(|members, cx| responder.answer(members, request, leaving, cx)))
}

/// Answers the command that is being run, if it is a standby's request.
pub fn on_command(command: &[u8]) {
    let Some(request) = carrier::request_in(command).as_deref().and_then(Request::decode) else { return };
    // A standby that cannot follow this node hangs up again, and its vote would have to wait for its next attempt.
    let (began, is_open) = (NODE.now(), || server::in_recovery() || read_members(|_| ()).is_some());
    while !is_open() && NODE.since(began) < OPEN_WITHIN {
        NODE.await_worker(TICK / 10, &is_open);
    }
    client::send_parameter_status(&carrier::status(&answer(request).encode()));
}

pub fn start_stream() {
    BEGAN_IN_RECOVERY.set(server::in_recovery());
    FORK.set(match Command::read(&client::command()) {
        Command::StartOnTimeline(timeline) => NODE.history().fork_from(timeline).map(|fork| fork.lsn),
        _ => None,
    });
    respond(|responder| responder.begin_stream(BEGAN_IN_RECOVERY.get() || FORK.get().is_some()));
    UNPACKER.set(Some(Unpacker::default()));
}

pub fn end_stream() {
    UNPACKER.set(None);
}

/// What the client has acknowledged of this node's history. A standby may pass on WAL that it never replays, and that
/// its own timeline replaces once it is promoted. And a client that asks for an old timeline may have replayed beyond the fork.
pub fn progress() -> Progress {
    let progress = client::progress();
    let fork = if BEGAN_IN_RECOVERY.get() { wal::replayed() } else { None };
    let fork = fork.into_iter().chain(FORK.get()).min();
    Progress { flushed: fork.map_or(progress.flushed, |fork| fork.min(progress.flushed)), ..progress }
}

/// If `time` completes a request, answers that. Returns then what the standby has said so far, with any
/// report that is new.
pub fn on_reply_time(time: Timestamp) -> Option<(Said, Option<Report>)> {
    let mut unpacker = UNPACKER.take()?;
    let request = unpacker.push(time);
    UNPACKER.set(Some(unpacker));
    let request = Request::decode(&request?)?;
    acknowledge();
    client::send_copy_data(&answer(request).encode());
    acknowledge();
    Some(respond(|responder| (responder.said(), responder.take_report())))
}

/// The time that members take for new WAL counts from when it is first sent.
pub fn note_sent() {
    with_members(|members, cx| members.expire(cx));
}

/// The standby has sent its positions.
pub fn acknowledge() {
    let positions = Positions { flushed: client::progress().flushed, replayed: client::replayed() };
    let reply =
        respond(|responder| with_members(|members, cx| responder.acknowledge(members, positions, cx)));
    reply.inspect(|reply| client::send_copy_data(&reply.encode()));
}
