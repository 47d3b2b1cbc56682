//! Asking the postmaster for shared memory, and setting that up.

use pgrx::{pg_guard, pg_sys};

use crate::shmem::Arena;
use crate::sys::{self, Registered};

/// Both functions must make the same calls on the arena.
pub struct Hooks {
    /// Runs once. What the arena hands out here has no memory behind it.
    pub measure: fn(&mut Arena),
    /// Runs at start, and again whenever the postmaster starts over after a crash. What was handed out
    /// before the crash is gone then, and must be replaced.
    pub place: fn(&mut Arena),
}

static HOOKS: Registered<Hooks> = Registered::new();
static mut PREVIOUS_REQUEST: pg_sys::shmem_request_hook_type = None;
static mut PREVIOUS_STARTUP: pg_sys::shmem_startup_hook_type = None;

pub fn install(hooks: Hooks) {
    HOOKS.set(hooks);
    // SAFETY: `set` has checked that this runs once, while preloading.
    unsafe {
        PREVIOUS_REQUEST = (&raw mut pg_sys::shmem_request_hook).replace(Some(request));
        PREVIOUS_STARTUP = (&raw mut pg_sys::shmem_startup_hook).replace(Some(place));
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn request() {
    // SAFETY: the hook before this one.
    unsafe { PREVIOUS_REQUEST.inspect(|previous| sys::guarded(|| previous())) };
    Arena::request(HOOKS.get().measure);
}

#[pg_guard]
unsafe extern "C-unwind" fn place() {
    // SAFETY: the hook before this one.
    unsafe { PREVIOUS_STARTUP.inspect(|previous| sys::guarded(|| previous())) };
    Arena::place(HOOKS.get().place);
}
