//! Replaces the server's error about an output plugin that cannot be loaded or is not allowed.
//!
//! The server loads the plugin after it has acquired the slot and before it decodes a record, and calls no
//! hook in between. But errfinish calls each error context callback before it throws, and a callback may
//! set any field of the error. So the client, the log and a PL/pgSQL handler all see the replacement.
//!
//! The callback is pushed around ExecutorRun, under which the SQL functions run. A walsender's commands
//! pass no hook, so there it stays at the bottom of the stack: see `watch_walsender`.

use std::ffi::c_void;
use std::ptr::null_mut;

use pgrx::{pg_guard, pg_sys};
use slotguard_model::slot::Slot;

use crate::log::Message;
use crate::memory::Switched;
use crate::slots;
use crate::sys::{self, Registered};

pub struct Hooks {
    /// Gets the slot that the consumer has acquired. None leaves the server's error as it is. It runs in
    /// the middle of errfinish, so it must not catch a server error.
    pub explain: fn(&Slot) -> Option<Message>,
}

static HOOKS: Registered<Hooks> = Registered::new();
static mut PREVIOUS: pg_sys::ExecutorRun_hook_type = None;

/// Walsenders are covered only if [`super::wire`] is installed too.
pub fn install(hooks: Hooks) {
    HOOKS.set(hooks);
    // SAFETY: `set` has checked that this runs once, while preloading.
    unsafe { PREVIOUS = (&raw mut pg_sys::ExecutorRun_hook).replace(Some(run_executor)) };
}

/// Called when a walsender is ready for a command. PostgresMain empties the stack after each error.
pub(super) fn watch_walsender() {
    static mut ENTRY: pg_sys::ErrorContextCallback =
        pg_sys::ErrorContextCallback { previous: null_mut(), callback: Some(on_report), arg: null_mut() };
    // SAFETY: the entry is static, and nothing is below it.
    unsafe {
        if HOOKS.is_set() && pg_sys::error_context_stack.is_null() {
            pg_sys::error_context_stack = &raw mut ENTRY;
        }
    }
}

unsafe extern "C-unwind" fn run_executor(
    query: *mut pg_sys::QueryDesc,
    direction: pg_sys::ScanDirection::Type,
    count: u64,
    #[cfg(not(feature = "pg18"))] once: bool,
) {
    unsafe extern "C-unwind" {
        fn standard_ExecutorRun(
            query: *mut pg_sys::QueryDesc,
            direction: pg_sys::ScanDirection::Type,
            count: u64,
            #[cfg(not(feature = "pg18"))] once: bool,
        );
    }
    // SAFETY: the entry is popped before this frame ends. After an error, the server's handler resets the
    // stack to what it was at PG_TRY.
    unsafe {
        let previous = pg_sys::error_context_stack;
        let mut entry = pg_sys::ErrorContextCallback { previous, callback: Some(on_report), arg: null_mut() };
        pg_sys::error_context_stack = &raw mut entry;
        let next = PREVIOUS.unwrap_or(standard_ExecutorRun);
        #[cfg(not(feature = "pg18"))]
        next(query, direction, count, once);
        #[cfg(feature = "pg18")]
        next(query, direction, count);
        pg_sys::error_context_stack = previous;
    }
}

/// Nested queries each push an entry, so this can run more than once for one error, to the same effect.
#[pg_guard]
unsafe extern "C-unwind" fn on_report(_argument: *mut c_void) {
    // SAFETY: errfinish calls this with a report in progress. CopyErrorData must not allocate in ErrorContext.
    unsafe {
        // With a historic snapshot, decoding has begun, and a library that fails to load is not the plugin.
        if pg_sys::MyReplicationSlot.is_null() || pg_sys::HistoricSnapshotActive() {
            return;
        }
        let _top = Switched::to_top();
        let error = pg_sys::CopyErrorData();
        let is_about_plugin = matches!(
            (sys::bytes((*error).filename), sys::bytes((*error).funcname)),
            (b"dfmgr.c", _) | (b"logical.c", b"StartupDecodingContext" | b"LoadOutputPlugin")
        );
        if (*error).elevel == pgrx::PgLogLevel::ERROR as i32
            && is_about_plugin
            && let Some(slot) = slots::mine().filter(|slot| !slot.state.is_creating())
            && let Some(message) = (HOOKS.get().explain)(&slot)
        {
            message.replace(&*error);
        }
        pg_sys::FreeErrorData(error);
    }
}
