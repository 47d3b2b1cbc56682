//! Where a standby gets WAL: a replication connection through the server's own libpqwalreceiver,
//! and restore_command. Only the backfill process uses these, and it ends at the first error.

use std::ffi::{OsString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use pgrx::pg_sys;
use slotguard_model::{Lsn, Timeline};

use crate::log::{self, Error};
use crate::memory::Switched;
use crate::sys;

/// Calls a function of libpqwalreceiver, which sets them all when it is loaded.
macro_rules! walrcv {
    ($function:ident($($argument:expr),*)) => {{
        let function = pg_sys::WalReceiverFunctions.as_ref().and_then(|all| all.$function).expect("libpqwalreceiver is loaded");
        sys::guarded(|| function($($argument),*))
    }};
}
pub(crate) use walrcv;

pub struct Connection(*mut pg_sys::WalReceiverConn);

impl Connection {
    /// Whether libpq can parse `conninfo`. Its complaint can quote a password, so none is passed on.
    pub fn can_parse(conninfo: &[u8]) -> Result<bool, Error> {
        let text = sys::c_string(conninfo);
        let text = text.as_ptr();
        // SAFETY: a C string, which is only read.
        log::catch(|| unsafe {
            pg_sys::load_file(c"libpqwalreceiver".as_ptr(), false);
            let parsed: Result<(), Error> = log::catch(|| {
                #[cfg(feature = "pg15")]
                walrcv!(walrcv_check_conninfo(text));
                #[cfg(not(feature = "pg15"))]
                walrcv!(walrcv_check_conninfo(text, false));
                Ok(())
            });
            Ok(parsed.is_ok())
        })
    }

    /// Opens a physical replication connection. [`Connection::can_parse`] comes first.
    /// The error is libpq's message, which can quote a secret of `conninfo`.
    pub fn open(conninfo: &[u8]) -> Result<Connection, Vec<u8>> {
        let text = sys::c_string(conninfo);
        let (text, name) = (text.as_ptr(), c"slotguard".as_ptr());
        let mut message: *mut c_char = std::ptr::null_mut();
        let error = &raw mut message;
        let _memory = Switched::to_top();
        // SAFETY: C strings, which are only read. On failure the message is a C string.
        unsafe {
            #[cfg(feature = "pg15")]
            let connection = walrcv!(walrcv_connect(text, false, name, error));
            #[cfg(feature = "pg16")]
            let connection = walrcv!(walrcv_connect(text, false, false, name, error));
            #[cfg(any(feature = "pg17", feature = "pg18"))]
            let connection = walrcv!(walrcv_connect(text, true, false, false, name, error));
            if connection.is_null() { Err(sys::bytes(message).to_vec()) } else { Ok(Connection(connection)) }
        }
    }

    pub fn system_id(&mut self) -> Option<u64> {
        let (connection, mut timeline) = (self.0, 0);
        // SAFETY: an open connection; the result is a C string.
        unsafe { sys::string(walrcv!(walrcv_identify_system(connection, &raw mut timeline))) }.parse().ok()
    }

    /// Returns whether the upstream has begun to send.
    pub fn start(&mut self, from: Lsn, timeline: Timeline) -> bool {
        let connection = self.0;
        let mut options = pg_sys::WalRcvStreamOptions { startpoint: from.0, ..Default::default() };
        options.proto.physical.startpointTLI = timeline.0;
        // SAFETY: an open connection, and options that are only read.
        unsafe { walrcv!(walrcv_startstreaming(connection, &raw const options)) }
    }

    /// The next message of the stream. None at its end.
    pub fn receive(&mut self) -> Option<&[u8]> {
        let (connection, mut data, mut socket) = (self.0, std::ptr::null_mut(), -1);
        let events = pg_sys::WL_LATCH_SET
            | pg_sys::WL_SOCKET_READABLE
            | pg_sys::WL_TIMEOUT
            | pg_sys::WL_EXIT_ON_PM_DEATH;
        loop {
            crate::wait::check_for_interrupts();
            // SAFETY: a streaming connection. Its buffer stays until the next call, which the borrow prevents.
            unsafe {
                match walrcv!(walrcv_receive(connection, &raw mut data, &raw mut socket)) {
                    ..0 => return None,
                    0 => {
                        let timeout = Duration::from_secs(1).as_millis() as _;
                        pg_sys::WaitLatchOrSocket(
                            pg_sys::MyLatch,
                            events as i32,
                            socket,
                            timeout,
                            pg_sys::PG_WAIT_EXTENSION,
                        );
                        pg_sys::ResetLatch(pg_sys::MyLatch);
                    }
                    length => return Some(std::slice::from_raw_parts(data.cast(), length as usize)),
                }
            }
        }
    }

    pub fn send(&mut self, message: &[u8]) {
        let connection = self.0;
        // SAFETY: a streaming connection, and bytes that are only read.
        unsafe { walrcv!(walrcv_send(connection, message.as_ptr().cast(), message.len() as i32)) };
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let connection = self.0;
        // SAFETY: an open connection, which is closed once; closing raises no error.
        unsafe { walrcv!(walrcv_disconnect(connection)) };
    }
}

/// `command`, with the placeholders of restore_command filled in by the server. `%r` names the
/// very first segment, so that a command that cleans the archive removes nothing.
pub fn restore_command(command: &[u8], path: &str, file_name: &str) -> OsString {
    let (command, path, name) = (sys::c_string(command), sys::c_string(path), sys::c_string(file_name));
    let first = c"000000000000000000000000";
    // SAFETY: C strings, which are only read; the result is one too.
    unsafe {
        let built = sys::guarded(|| {
            sys::BuildRestoreCommand(command.as_ptr(), path.as_ptr(), name.as_ptr(), first.as_ptr())
        });
        let copy = OsString::from_vec(sys::bytes(built).to_vec());
        pg_sys::pfree(built.cast());
        copy
    }
}
