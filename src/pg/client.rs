//! The client of this process, and its walsender if it is one.

use std::time::Duration;

use pgrx::pg_sys;
use slotguard_model::{Lsn, Name};

use crate::decoding::Decoding;
use crate::sys;

/// What a physical walsender knows of its client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    pub flushed: Lsn,
    /// The client reports a replay position, which only a standby does.
    pub replays: bool,
    /// The walsender has reached the end of the WAL at least once.
    pub caught_up: bool,
}

pub fn progress() -> Progress {
    // SAFETY: the global is null or this process's own entry, whose positions it alone writes.
    let Some(sender) = (unsafe { pg_sys::MyWalSnd.as_ref() }) else { return Progress::default() };
    Progress {
        // A standby that is beyond the fork on an older timeline reports a position in WAL that
        // is not this server's.
        flushed: Lsn(sender.flush.min(sender.sentPtr)),
        replays: sender.apply != 0,
        caught_up: sender.state >= pg_sys::WalSndState::WALSNDSTATE_STREAMING,
    }
}

/// The replay position in the last status message of this walsender's client.
pub fn replayed() -> Lsn {
    // SAFETY: the global is null or this process's own entry.
    unsafe { pg_sys::MyWalSnd.as_ref() }.map_or(Lsn::NONE, |sender| Lsn(sender.apply))
}

/// Whether this walsender is connected to a database, as a logical consumer's is.
pub fn has_database() -> bool {
    // SAFETY: reads a global.
    unsafe { pg_sys::am_db_walsender }
}

/// The command that is being run.
pub fn command() -> Vec<u8> {
    // SAFETY: null or a C string, which is copied at once.
    unsafe { sys::bytes(pg_sys::debug_query_string) }.trim_ascii().to_vec()
}

/// The name of the database that the client has connected to.
pub fn database() -> Vec<u8> {
    // SAFETY: null or a C string, which is copied at once.
    unsafe { sys::bytes(sys::slotguard_client_database()) }.to_vec()
}

pub fn application_name() -> Name {
    // SAFETY: null or a C string, which is copied at once.
    Name::truncated(unsafe { sys::bytes(pg_sys::application_name) })
}

fn socket() -> Option<i32> {
    // SAFETY: the global is null or a `Port`, which has the socket at that offset.
    unsafe { pg_sys::MyProcPort.wrapping_byte_add(sys::PORT_SOCKET_AT).cast::<i32>().as_ref().copied() }
}

/// The client's address; empty on a Unix socket.
pub fn address() -> Name {
    use std::os::fd::FromRawFd;
    let Some(socket) = socket() else { return Name::default() };
    // SAFETY: the socket is open, and is only asked for its peer: the stream is never dropped.
    let stream = std::mem::ManuallyDrop::new(unsafe { std::net::TcpStream::from_raw_fd(socket) });
    stream.peer_addr().map_or(Name::default(), |peer| peer.ip().to_string().as_str().into())
}

/// Ends this process if its client has closed the connection. Reads nothing from it.
pub fn exit_if_gone() {
    // SAFETY: what the server does for client_connection_check_interval.
    unsafe {
        if socket().is_some()
            && pg_sys::WaitEventSetCanReportClosed()
            && !sys::guarded(|| sys::pq_check_connection())
        {
            (pg_sys::ClientConnectionLost, pg_sys::InterruptPending) = (1, 1);
        }
    }
    crate::wait::check_for_interrupts();
}

/// Ends this walsender after `delay`, whatever it is waiting for by then. As at wal_sender_timeout, the client is
/// sent no message.
pub fn hang_up_after(delay: Duration) {
    let milliseconds = delay.as_millis().try_into().unwrap_or(i32::MAX);
    // SAFETY: the server has set up its timeouts in every walsender.
    unsafe {
        assert!(pg_sys::am_walsender, "only a walsender hangs up");
        sys::guarded(|| sys::slotguard_hang_up_after(milliseconds));
    }
}

pub fn cancel_hang_up() {
    // SAFETY: it touches only a timeout of its own.
    unsafe { sys::guarded(|| sys::slotguard_cancel_hang_up()) };
}

/// `wal_sender_timeout`, if it is set.
pub fn timeout() -> Option<Duration> {
    // SAFETY: reads a setting.
    let milliseconds = unsafe { pg_sys::wal_sender_timeout };
    (milliseconds > 0).then(|| Duration::from_millis(milliseconds as u64))
}

/// Whether this is a walsender that the checkpointer waits for before it writes the shutdown checkpoint. Any other
/// walsender must write no WAL during a shutdown, or the server would panic.
pub fn delays_shutdown_checkpoint() -> bool {
    // SAFETY: the global is null or this process's own entry, whose state it alone writes.
    unsafe { pg_sys::MyWalSnd.as_ref() }
        .is_some_and(|sender| sender.state != pg_sys::WalSndState::WALSNDSTATE_STOPPING)
}

/// Lets a streaming walsender look after its client: read its replies, send keepalives, and end if
/// it has gone or timed out. `has_input`: the client has sent something.
///
/// The functions for that are static in walsender.c. They can be reached through the context's
/// progress callback, which calls them once half of wal_sender_timeout has passed without a reply.
/// For input that must be read now, the timeout is zero during the call.
pub fn serve(decoding: Decoding<'_>, has_input: bool) {
    // SAFETY: the context is the one being decoded with, between two records or two messages, when nothing
    // depends on `end_xact`. The callback is the walsender's, and is made for being called at any change.
    unsafe {
        let context = decoding.context;
        let Some(update) = (*context).update_progress else { return };
        (*context).end_xact = false;
        let call = || sys::guarded(|| update(context, 0, pg_sys::InvalidTransactionId, false));
        // The walsender may have queued a keepalive just before it read the record. If the
        // connection is lost, this makes the next check for interrupts end the process.
        sys::guarded(|| ((*sys::PqCommMethods).flush_if_writable)());
        call();
        // With output pending, the callback would wait for the client, and do so with no timeout.
        if has_input && !has_output() {
            struct Restore(i32, pg_sys::TimestampTz);
            impl Drop for Restore {
                fn drop(&mut self) {
                    // SAFETY: puts a setting back. A reload that came between is done once more.
                    unsafe {
                        pg_sys::wal_sender_timeout = self.0;
                        if pg_sys::PgReloadTime != self.1 {
                            pg_sys::ConfigReloadPending = 1;
                        }
                    }
                }
            }
            let _restore = Restore(pg_sys::wal_sender_timeout, pg_sys::PgReloadTime);
            pg_sys::wal_sender_timeout = 0;
            call();
        }
    }
}

/// How far this walsender has sent, or decoded.
pub fn sent() -> Lsn {
    // SAFETY: the global is null or this process's own entry.
    unsafe { pg_sys::MyWalSnd.as_ref() }.map_or(Lsn::NONE, |sender| Lsn(sender.sentPtr))
}

/// The flush position in the last status message of this walsender's client. It may be from an earlier stream.
pub fn confirmed() -> Lsn {
    // SAFETY: the global is null or this process's own entry.
    unsafe { pg_sys::MyWalSnd.as_ref() }.map_or(Lsn::NONE, |sender| Lsn(sender.flush))
}

/// Makes [`confirmed`] say nothing until the next status message.
pub fn forget_confirmed() {
    with_own_entry(|sender| sender.flush = 0);
}

/// Whether synchronous_standby_names lists this walsender's client.
pub fn is_synchronous() -> bool {
    // SAFETY: the global is null or this process's own entry.
    unsafe { pg_sys::MyWalSnd.as_ref() }.is_some_and(|sender| sender.sync_standby_priority > 0)
}

/// Keeps synchronous_standby_names from counting this walsender, until the next reload.
pub fn stand_aside_from_synchronous() {
    with_own_entry(|sender| sender.sync_standby_priority = 0);
}

/// For a walsender whose node has been promoted. The server looks at synchronous_standby_names only when a stream starts
/// and at a reload, and a standby's walsender never counts.
pub fn count_as_primarys() {
    assert!(!crate::server::in_recovery(), "this node is a standby");
    // SAFETY: the server clears this flag itself at its next read of a page, and then calls the same at a reload.
    unsafe {
        assert!(!pg_sys::MyWalSnd.is_null(), "this is no walsender");
        pg_sys::am_cascading_walsender = false;
        sys::guarded(|| sys::SyncRepInitConfig());
    }
}

/// While this lives, a flush of WAL does not wake this walsender. On 15 each flush sets the latch in every walsender's
/// entry, which has no other use. Later majors wake only those that are in the server's own sleep.
#[cfg(feature = "pg15")]
pub(crate) struct IgnoringFlushes;

#[cfg(feature = "pg15")]
impl IgnoringFlushes {
    pub(crate) fn begin() -> IgnoringFlushes {
        with_own_entry(|sender| sender.latch = std::ptr::null_mut());
        IgnoringFlushes
    }
}

#[cfg(feature = "pg15")]
impl Drop for IgnoringFlushes {
    fn drop(&mut self) {
        // SAFETY: a process with an entry has a PGPROC, whose latch is the one that the server had put there.
        with_own_entry(|sender| sender.latch = unsafe { &raw mut (*pg_sys::MyProc).procLatch });
    }
}

fn with_own_entry(assign: fn(&mut pg_sys::WalSnd)) {
    // SAFETY: the global is null or this process's own entry. The callers above assign one field, under its spinlock.
    unsafe {
        let sender = pg_sys::MyWalSnd;
        if !sender.is_null() {
            crate::lock::spinning(&raw mut (*sender).mutex, || assign(&mut *sender));
        }
    }
}

/// Queues a keepalive for `position`, from a walsender that is streaming.
pub fn send_keepalive(position: Lsn) {
    let (position, now) = (position.0.to_be_bytes(), crate::server::now().0.to_be_bytes());
    send_copy_data(&[&b"k"[..], &position, &now, &[0]].concat());
}

/// Queues a CopyData message, from a walsender that is streaming.
pub fn send_copy_data(message: &[u8]) {
    let (body, length) = (message.as_ptr().cast(), message.len());
    // SAFETY: the bytes are copied into the send buffer.
    unsafe { sys::guarded(|| ((*sys::PqCommMethods).putmessage_noblock)(b'd' as _, body, length)) };
}

/// Queues a ParameterStatus message, which a client takes at any time outside a stream.
pub fn send_parameter_status(message: &[u8]) {
    let (body, length) = (message.as_ptr().cast(), message.len());
    // SAFETY: the bytes are copied into the send buffer.
    unsafe { sys::guarded(|| ((*sys::PqCommMethods).putmessage_noblock)(b'S' as _, body, length)) };
}

/// Whether there is output that the client has not taken yet.
pub fn has_output() -> bool {
    // SAFETY: only compares two positions in the send buffer.
    unsafe { ((*sys::PqCommMethods).is_send_pending)() }
}
