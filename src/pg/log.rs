//! Messages to the log and to the client, and the server's errors as values.

use std::ffi::CString;
use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder, pg_sys};

use crate::{lock, sys};

/// The message of an error that the server has raised or returned.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(pub String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}

/// What `ereport` takes: a SQLSTATE, a message, and perhaps a detail and a hint.
#[must_use]
pub struct Message {
    code: PgSqlErrorCode,
    report: ErrorReport,
    location: &'static Location<'static>,
}

impl Message {
    #[track_caller]
    pub fn new(text: impl Into<String>) -> Message {
        Message::coded(PgSqlErrorCode::ERRCODE_WARNING, text)
    }

    #[track_caller]
    pub fn coded(code: PgSqlErrorCode, text: impl Into<String>) -> Message {
        Message {
            code,
            report: ErrorReport::new(code, text.into(), "slotguard"),
            location: Location::caller(),
        }
    }

    pub fn detail(self, detail: impl Into<String>) -> Message {
        Message { report: self.report.set_detail(detail), ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Message {
        Message { report: self.report.set_hint(hint), ..self }
    }

    pub fn log(self) {
        self.emit(PgLogLevel::LOG_SERVER_ONLY);
    }

    pub fn notice(self) {
        self.emit(PgLogLevel::NOTICE);
    }

    pub fn warning(self) {
        self.emit(PgLogLevel::WARNING);
    }

    /// Unwinds to the hook or SQL function that the server has called, which raises the error.
    pub fn error(self) -> ! {
        self.report.report(PgLogLevel::ERROR);
        unreachable!("an ERROR does not return")
    }

    pub fn fatal(self) -> ! {
        self.emit(PgLogLevel::FATAL);
        unreachable!("a FATAL does not return")
    }

    fn texts(&self) -> (CString, Option<CString>, Option<CString>) {
        let report = &self.report;
        (
            sys::c_string(report.message()),
            report.detail().map(sys::c_string),
            report.hint().map(sys::c_string),
        )
    }

    /// errfinish checks for interrupts after a report of any level, so even a WARNING can end in a
    /// longjmp. pgrx's own `report` would let that skip the callers' frames.
    fn emit(self, level: PgLogLevel) {
        let (text, detail, hint) = self.texts();
        let (text, detail, hint) = (text.as_ptr(), sys::or_null(&detail), sys::or_null(&hint));
        let (code, file, line) =
            (self.code as _, self.location.file_as_c_str().as_ptr(), self.location.line() as _);
        // SAFETY: C strings or null, which the server copies. The file's name is static.
        unsafe { sys::guarded(|| sys::slotguard_report(level as _, code, text, detail, hint, file, line)) };
    }

    /// Puts this in place of the error that the server is raising, of which `old` is a copy.
    ///
    /// # Safety
    /// Only an error context callback may call it.
    pub(crate) unsafe fn replace(self, old: &pg_sys::ErrorData) {
        let (text, detail, hint) = self.texts();
        // The server has no function that removes a field, so one that has no successor is emptied.
        let over = |new: &Option<CString>, old: *mut std::ffi::c_char| match new {
            None if !old.is_null() => c"".as_ptr(),
            new => sys::or_null(new),
        };
        let (code, text) = (self.code as _, text.as_ptr());
        let (detail, logged, hint) =
            (over(&detail, old.detail), over(&detail, old.detail_log), over(&hint, old.hint));
        // SAFETY: the caller's. The server copies the strings.
        unsafe { sys::guarded(|| sys::slotguard_set_report(code, text, detail, logged, hint)) };
    }
}

/// Keeps pgrx from adding a Rust backtrace to the DETAIL of errors, which it does where the server's environment has
/// RUST_BACKTRACE. This library's copy of std reads the variables once, so they can be put back for other code.
pub fn disable_backtraces() {
    const SWITCH: &str = "RUST_LIB_BACKTRACE";
    let before = std::env::var_os(SWITCH);
    // SAFETY: a server process has one thread.
    unsafe {
        std::env::set_var(SWITCH, "0");
        drop(std::backtrace::Backtrace::capture());
        match before {
            Some(value) => std::env::set_var(SWITCH, value),
            None => std::env::remove_var(SWITCH),
        }
    }
}

/// Runs `work`, and turns a server error or a panic in it into a value, as an auxiliary process's main
/// loop does.
///
/// Cleaning up after an error releases every LWLock, and is not enough for a transaction. So if the caller
/// holds a lock, or is in a transaction, the error is not caught here and goes on to the next handler.
pub fn catch<T, E: From<Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // SAFETY: reads this process's transaction state.
    if lock::is_any_held() || unsafe { pg_sys::IsTransactionOrTransactionBlock() } {
        return work();
    }
    let had_slot = has_slot();
    let caught = PgTryBuilder::new(AssertUnwindSafe(|| Ok(work())))
        .catch_others(|caught| {
            let (CaughtError::PostgresError(report)
            | CaughtError::ErrorReport(report)
            | CaughtError::RustPanic { ereport: report, .. }) = caught;
            Err(Error(report.message().to_owned()))
        })
        .execute();
    caught.unwrap_or_else(|error| {
        // SAFETY: the server's auxiliary processes call both after an error. Each does nothing where
        // there is nothing to undo.
        unsafe {
            pg_sys::XLogResetInsertion();
            pg_sys::AtEOXact_Files(false);
        }
        release_after_error(had_slot);
        Err(error.into())
    })
}

/// Runs `work` between two records of replay, where an error would stop the server. A failure is logged,
/// and replay goes on. Unless `work` fails, this allocates nothing.
pub(crate) fn contain(work: impl FnOnce()) {
    // SAFETY: reads a global.
    let holds = unsafe { pg_sys::InterruptHoldoffCount };
    let Err(failure) = catch_unwind(AssertUnwindSafe(work)) else { return };
    let _ = catch_unwind(AssertUnwindSafe(|| {
        // SAFETY: the error, if it was the server's, has been copied into `failure`.
        unsafe { pg_sys::FlushErrorState() };
        release_after_error(false);
        let rethrown = catch(|| -> Result<(), Error> { std::panic::resume_unwind(failure) });
        let cause = rethrown.err().map(|error| error.0).unwrap_or_default();
        Message::new(format!("slotguard failed during replay: {cause}")).log();
    }));
    // SAFETY: an error zeroes this count, and the startup process goes on from where it was.
    unsafe { pg_sys::InterruptHoldoffCount = holds };
}

/// Runs `work`, which may acquire a slot, and passes an error on only once that slot is released. The
/// abort of a subtransaction would leave the slot acquired, and a half-made one in place.
pub fn releasing_slot<T>(work: impl FnOnce() -> T) -> T {
    let had_slot = has_slot();
    PgTryBuilder::new(AssertUnwindSafe(work))
        .catch_others(|caught| {
            if !lock::is_any_held() {
                release_after_error(had_slot);
            }
            caught.rethrow()
        })
        .execute()
}

fn has_slot() -> bool {
    // SAFETY: reads a global.
    unsafe { !pg_sys::MyReplicationSlot.is_null() }
}

fn release_after_error(keeps_slot: bool) {
    // SAFETY: the frames that took these are gone, and no `lock::Guard` is left. The server's own error
    // handlers go in the same order, locks before the slot.
    unsafe {
        pg_sys::LWLockReleaseAll();
        pg_sys::ConditionVariableCancelSleep();
        *pg_sys::my_wait_event_info = 0;
        if has_slot() && !keeps_slot {
            pg_sys::ReplicationSlotRelease();
        }
    }
}
