//! What runs in a physical walsender: it finds its standby's requests, and answers them.

use std::cell::Cell;

use slotguard_engine::lease::walsender::Responder;
use slotguard_model::lease::carrier::Unpacker;
use slotguard_model::lease::message::{Request, Said};
use slotguard_model::lease::readiness::Report;
use slotguard_model::{Lsn, Timestamp};
use slotguard_pg::client;

use super::state::with_members;

thread_local! {
    /// None outside a physical stream. It is taken out while it is in use.
    static STREAM: Cell<Option<Box<(Unpacker, Responder)>>> = const { Cell::new(None) };
}

pub fn start_stream() {
    STREAM.set(Some(Box::new((Unpacker::default(), Responder::new(client::application_name())))));
}

pub fn end_stream() {
    STREAM.set(None);
}

/// If `time` completes a request, answers that. Returns then what the standby has said so far, with any
/// report that is new.
pub fn on_reply_time(time: Timestamp) -> Option<(Said, Option<Report>)> {
    let mut stream = STREAM.take()?;
    let (unpacker, responder) = &mut *stream;
    let news = unpacker.push(time).as_deref().and_then(Request::decode).map(|request| {
        let flushed = client::progress().flushed;
        let reply = with_members(|members, cx| responder.answer(members, request, flushed, cx));
        reply.inspect(|reply| client::send_copy_data(&reply.encode()));
        (responder.said(), responder.take_report())
    });
    STREAM.set(Some(stream));
    news
}

/// The standby has flushed this far. The caller wakes the consumers.
pub fn acknowledge(flushed: Lsn) {
    let Some(mut stream) = STREAM.take() else { return };
    let reply = with_members(|members, cx| stream.1.acknowledge(members, flushed, cx));
    reply.inspect(|reply| client::send_copy_data(&reply.encode()));
    STREAM.set(Some(stream));
}
