//! What a subscription's workers say to their publisher.
//!
//! Like the walreceiver, they reach libpq through `WalReceiverFunctions`. `install` wraps that table once
//! more, so it comes after [`super::walreceiver::install`]. Other processes pass straight through. So do
//! parallel apply workers, which have no connection: their leader confirms for them.

use std::cell::Cell;
use std::ffi::{c_char, c_int};

use pgrx::{pg_sys, pgrx_extern_c_guard};
use slotguard_model::Lsn;

use crate::subscription::{FinishedTable, Publisher, Worker};
use crate::sys::Registered;

pub struct Hooks {
    /// The worker is about to start its only stream, outside any transaction. The flag says that this
    /// switches two_phase on in the publisher's slot.
    pub before_start: fn(&mut Publisher, bool),
    /// Gets the flush position of each status message, and whether the publisher has asked for that message.
    /// Returns the position to send instead.
    pub on_status: fn(Worker, Lsn, bool) -> Lsn,
    /// The worker has no input left, and is about to sleep for a second at most. If this returns a flush
    /// position, the last status message is sent again with it.
    pub on_idle: fn(Worker) -> Option<Lsn>,
    /// If this returns, the server finishes the table in its own way.
    pub on_table_finished: fn(FinishedTable<'_>),
}

/// A status message is 'r', the write, flush and apply positions, the time, and whether it asks for a reply.
type Status = [u8; 1 + 3 * 8 + 8 + 1];
const FLUSH_AT: usize = 1 + 8;
const TIME_AT: usize = 1 + 3 * 8;
/// A keepalive is 'k', a position, the time, and whether it asks for a reply.
const KEEPALIVE_SIZE: usize = 1 + 8 + 8 + 1;

static HOOKS: Registered<Hooks> = Registered::new();
static PREVIOUS: Registered<pg_sys::WalReceiverFunctionsType> = Registered::new();

thread_local! {
    /// Set once this process has started a subscription's stream. Before that it may receive COPY data.
    static WORKER: Cell<Option<Worker>> = const { Cell::new(None) };
    static LAST_STATUS: Cell<Option<Status>> = const { Cell::new(None) };
    static IS_REPLY_ASKED: Cell<bool> = const { Cell::new(false) };
}

pub fn install(hooks: Hooks) {
    HOOKS.set(hooks);
    // SAFETY: `set` has checked that this runs once, while preloading. The copy is never freed.
    unsafe {
        let previous = *pg_sys::WalReceiverFunctions.as_ref().expect("libpqwalreceiver is loaded");
        PREVIOUS.set(previous);
        pg_sys::WalReceiverFunctions = Box::leak(Box::new(pg_sys::WalReceiverFunctionsType {
            walrcv_startstreaming: Some(start),
            walrcv_endstreaming: Some(end),
            walrcv_receive: Some(receive),
            walrcv_send: Some(send),
            ..previous
        }));
    }
}

unsafe extern "C-unwind" fn start(
    connection: *mut pg_sys::WalReceiverConn,
    options: *const pg_sys::WalRcvStreamOptions,
) -> bool {
    // SAFETY: the server's arguments. A logical replication worker fills in the logical half of the options.
    unsafe {
        pgrx_extern_c_guard(|| {
            if let Some(worker) = Worker::this_process() {
                (HOOKS.get().before_start)(
                    &mut Publisher { worker, connection },
                    (*options).proto.logical.twophase,
                );
                WORKER.set(Some(worker));
            }
        });
        PREVIOUS.get().walrcv_startstreaming.is_some_and(|start| start(connection, options))
    }
}

unsafe extern "C-unwind" fn end(connection: *mut pg_sys::WalReceiverConn, timeline: *mut pg_sys::TimeLineID) {
    // SAFETY: the server's arguments. Once the stream has ended, the connection takes commands.
    unsafe {
        PREVIOUS.get().walrcv_endstreaming.inspect(|end| end(connection, timeline));
        if let Some(worker) = WORKER.take() {
            pgrx_extern_c_guard(|| {
                if worker.is_finishing_table() {
                    (HOOKS.get().on_table_finished)(FinishedTable(&mut Publisher { worker, connection }));
                }
            });
        }
    }
}

unsafe extern "C-unwind" fn receive(
    connection: *mut pg_sys::WalReceiverConn,
    body: *mut *mut c_char,
    socket: *mut pg_sys::pgsocket,
) -> c_int {
    // SAFETY: the server's arguments. A positive result is the length of the message at `*body`, and with
    // zero the stream is still open.
    unsafe {
        let length = PREVIOUS.get().walrcv_receive.map_or(-1, |receive| receive(connection, body, socket));
        let Some(worker) = WORKER.get() else { return length };
        if length == KEEPALIVE_SIZE as c_int
            && let [b'k', .., asks] = body.read().cast::<[u8; KEEPALIVE_SIZE]>().read()
        {
            IS_REPLY_ASKED.set(asks != 0);
        }
        if length == 0
            && let Some(flush) = pgrx_extern_c_guard(|| (HOOKS.get().on_idle)(worker))
            && let Some(mut status) = LAST_STATUS.get()
        {
            let now = pgrx_extern_c_guard(crate::server::now);
            status[TIME_AT..][..8].copy_from_slice(&now.0.to_be_bytes());
            status[TIME_AT + 8] = 0;
            send_status(connection, status, flush);
        }
        length
    }
}

unsafe extern "C-unwind" fn send(
    connection: *mut pg_sys::WalReceiverConn,
    body: *const c_char,
    length: c_int,
) {
    // SAFETY: the server's arguments, of which `body` has `length` bytes.
    unsafe {
        let message = Status::try_from(std::slice::from_raw_parts(body.cast(), length as usize));
        let (Some(worker), Ok(status @ [b'r', ..])) = (WORKER.get(), message) else {
            PREVIOUS.get().walrcv_send.inspect(|send| send(connection, body, length));
            return;
        };
        LAST_STATUS.set(Some(status));
        let wanted = Lsn(u64::from_be_bytes(std::array::from_fn(|index| status[FLUSH_AT + index])));
        let flush = pgrx_extern_c_guard(|| (HOOKS.get().on_status)(worker, wanted, IS_REPLY_ASKED.take()));
        send_status(connection, status, flush);
    }
}

/// # Safety
/// The connection is one that has started streaming, and the caller has nothing to drop.
unsafe fn send_status(connection: *mut pg_sys::WalReceiverConn, mut status: Status, flush: Lsn) {
    status[FLUSH_AT..][..8].copy_from_slice(&flush.0.to_be_bytes());
    let (body, length) = (status.as_ptr().cast(), status.len() as c_int);
    // SAFETY: the caller's. The bytes are only read.
    PREVIOUS.get().walrcv_send.inspect(|send| unsafe { send(connection, body, length) });
}
