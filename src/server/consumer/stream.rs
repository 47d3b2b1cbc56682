//! What this walsender is streaming, and what its keepalives may say.

use std::cell::Cell;

use slotguard_model::Lsn;
use slotguard_pg::client::Progress;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    /// The client has not been told that the server is ready yet.
    Connecting,
    None,
    /// With what was last published of the client.
    Physical(Progress),
    /// With the position that the worker was last told of.
    Logical(Lsn),
}

thread_local! {
    pub static STREAM: Cell<Stream> = const { Cell::new(Stream::Connecting) };
    static CLIENT_IS_DONE: Cell<bool> = const { Cell::new(false) };
    /// The highest position that a keepalive may carry; none if no keepalive may be sent.
    static KEEPALIVE_LIMIT: Cell<Option<Lsn>> = const { Cell::new(Some(Lsn::MAX)) };
}

pub fn is_logical() -> bool {
    matches!(STREAM.get(), Stream::Logical(_))
}

/// Whether the client has ended a logical stream, and waits for the command to end.
pub fn client_is_done() -> bool {
    CLIENT_IS_DONE.get()
}

pub fn on_copy_done() {
    CLIENT_IS_DONE.set(is_logical());
}

/// The command has ended. Returns what was being streamed.
pub fn end() -> Stream {
    CLIENT_IS_DONE.set(false);
    limit_keepalives(Some(Lsn::MAX));
    STREAM.replace(Stream::None)
}

/// Keepalives are to carry no position beyond `limit`. With none, they are not sent at all.
pub fn limit_keepalives(limit: Option<Lsn>) {
    KEEPALIVE_LIMIT.set(limit);
}

/// The position that a keepalive for `position` is to carry, if it is to be sent.
pub fn keepalive(position: Lsn) -> Option<Lsn> {
    KEEPALIVE_LIMIT.get().map(|limit| position.min(limit))
}
