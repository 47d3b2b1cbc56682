//! The server's functions that pgrx does not bind, those whose own address the server needs, and small
//! helpers for calling C. The build script checks each `extern` block of this crate against the headers.

use std::ffi::{CStr, CString};
use std::sync::OnceLock;

use pgrx::pg_sys;
pub use pgrx::pg_sys::ffi::pg_guard_ffi_boundary as guarded;
use slotguard_model::Name;

macro_rules! declare {
    (
        $(struct $name:ident { $($field:ident: $type:ty,)* })*
        opaque { $($opaque:ident)* }
        constants { $($(#[$when:meta])* $constant:ident: $kind:ty = $value:literal == $c_value:literal;)* }
    ) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            #[allow(non_snake_case, non_camel_case_types)]
            pub struct $name { $(pub $field: $type,)* }
        )*
        $(#[repr(C)] pub struct $opaque([u8; 0]);)*
        $($(#[$when])* pub const $constant: $kind = $value;)*
    };
}

include!("declared.rs");

/// The functions that the extension has registered for a hook. Children of the postmaster inherit them.
pub struct Registered<T>(OnceLock<T>);

impl<T> Registered<T> {
    pub const fn new() -> Registered<T> {
        Registered(OnceLock::new())
    }

    /// Panics unless this is the first call, and the library is being preloaded. A hook that was installed
    /// twice would chain to itself.
    pub fn set(&self, value: T) {
        // SAFETY: reads a global.
        let is_preloading = unsafe { pg_sys::process_shared_preload_libraries_in_progress };
        assert!(is_preloading && self.0.set(value).is_ok(), "a hook is installed once, while preloading");
    }

    pub fn is_set(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn get(&self) -> &T {
        self.0.get().expect("slotguard is preloaded")
    }
}

/// A resource manager's entry in the server's table.
pub fn manager(id: usize) -> *mut pg_sys::RmgrData {
    (&raw mut pg_sys::RmgrTable).cast::<pg_sys::RmgrData>().wrapping_add(id)
}

pub type AuthenticationHook = Option<unsafe extern "C-unwind" fn(*mut Port, c_int)>;

#[allow(non_snake_case)]
unsafe extern "C-unwind" {
    pub static mut PqCommMethods: *const PQcommMethods;
    pub static mut fmgr_builtins: [FmgrBuiltin; 0];
    pub static fmgr_nbuiltins: c_int;
    pub static mut FeBeWaitSet: *mut pg_sys::WaitEventSet;
    pub static mut ClientAuthentication_hook: Option<unsafe extern "C-unwind" fn(*mut Port, c_int)>;

    pub fn SyncRepInitConfig();
    pub fn pq_check_connection() -> bool;
    pub fn CacheRegisterSyscacheCallback(
        cache: c_int,
        callback: unsafe extern "C-unwind" fn(pg_sys::Datum, c_int, u32),
        argument: pg_sys::Datum,
    );
    pub fn readTimeLineHistory(timeline: u32) -> *mut pg_sys::List;
    pub fn XLogArchiveForceDone(name: *const c_char);
    pub fn BuildRestoreCommand(
        command: *const c_char,
        path: *const c_char,
        name: *const c_char,
        last_restartpoint: *const c_char,
    ) -> *mut c_char;
    pub fn LogicalDecodingProcessRecord(
        context: *mut pg_sys::LogicalDecodingContext,
        record: *mut pg_sys::XLogReaderState,
    );
    pub fn SnapBuildCurrentState(builder: *mut pg_sys::SnapBuild) -> c_int;
    pub fn ReorderBufferProcessXid(buffer: *mut pg_sys::ReorderBuffer, xid: pg_sys::TransactionId, lsn: u64);
    pub fn read_local_xlog_page(
        reader: *mut pg_sys::XLogReaderState,
        page: u64,
        wanted: c_int,
        record: u64,
        buffer: *mut c_char,
    ) -> c_int;
    pub fn wal_segment_open(reader: *mut pg_sys::XLogReaderState, segment: u64, timeline: *mut u32);
    pub fn wal_segment_close(reader: *mut pg_sys::XLogReaderState);
    pub fn pgstat_attach_shmem();
    pub fn pgstat_detach_shmem();
    pub fn proc_exit(code: c_int) -> !;

    // This is in layout.c.
    pub fn slotguard_differing_struct() -> *const c_char;

    // These are in slots.c.
    pub fn slotguard_persist_file(bytes: *mut u8, length: usize) -> bool;
    pub fn slotguard_amend_slots(
        call: pg_sys::FunctionCallInfo,
        count: c_int,
        names: *const pg_sys::NameData,
        plugins: *const pg_sys::NameData,
        restarts: *const u64,
    );

    // These are in macros.c.
    pub fn slotguard_mapped_file(relation: u32, is_shared: bool) -> u32;
    pub fn slotguard_accept_signals(dies_at_once: bool);
    pub fn slotguard_blocks_others() -> bool;
    pub fn slotguard_during_lock_waits(work: Option<unsafe extern "C-unwind" fn() -> bool>);
    pub fn slotguard_swap_check_hook(
        variable: *mut c_int,
        hook: pg_sys::GucIntCheckHook,
    ) -> pg_sys::GucIntCheckHook;
    pub fn slotguard_cancel_hang_up();
    pub fn slotguard_spin_acquire(lock: *mut pg_sys::slock_t);
    pub fn slotguard_spin_release(lock: *mut pg_sys::slock_t);
    pub safe fn slotguard_slot_allocation_lock() -> *mut pg_sys::LWLock;
    pub safe fn slotguard_slot_control_lock() -> *mut pg_sys::LWLock;
    pub fn slotguard_wake_after(milliseconds: c_int);
    pub fn slotguard_hang_up_after(milliseconds: c_int);
    pub fn slotguard_sender(host: *mut c_char, size: usize) -> c_int;
    pub safe fn slotguard_receiver_is_stopping() -> bool;
    pub fn slotguard_client_database() -> *const c_char;
    pub fn slotguard_start_decoding_at(
        context: *mut pg_sys::LogicalDecodingContext,
        start: u64,
        two_phase_at: u64,
    );
    pub fn slotguard_last_run(timeline: *mut u32, replayed: *mut u64) -> bool;
    pub fn slotguard_last_shutdown(checkpoint: *mut u64, next_xid: *mut u32) -> bool;
    pub fn slotguard_checkpoint_next_xid() -> u64;
    pub fn slotguard_set_report(
        code: c_int,
        message: *const c_char,
        detail: *const c_char,
        detail_log: *const c_char,
        hint: *const c_char,
    );
    pub fn slotguard_report(
        level: c_int,
        code: c_int,
        message: *const c_char,
        detail: *const c_char,
        hint: *const c_char,
        file: *const c_char,
        line: c_int,
    );
}

/// The bytes of a C string; none for a null pointer.
///
/// # Safety
/// `text` is null, or a C string that stays as it is for `'a`.
pub unsafe fn bytes<'a>(text: *const c_char) -> &'a [u8] {
    // SAFETY: the caller's.
    if text.is_null() { &[] } else { unsafe { CStr::from_ptr(text) }.to_bytes() }
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn string(text: *const c_char) -> String {
    // SAFETY: the caller's.
    String::from_utf8_lossy(unsafe { bytes(text) }).into_owned()
}

/// `text` up to its first zero byte, which text from the server never has.
pub fn c_string(text: impl AsRef<[u8]>) -> CString {
    CString::new(text.as_ref().split(|&byte| byte == 0).next().unwrap_or_default()).unwrap_or_default()
}

pub fn or_null(text: &Option<CString>) -> *const c_char {
    text.as_deref().map_or(std::ptr::null(), CStr::as_ptr)
}

pub fn c_name(name: &Name) -> *const c_char {
    name.padded().as_ptr().cast()
}

/// The pointers in a server's `List`.
///
/// # Safety
/// `list` is null or a list of `*mut T` that stays as it is while the result is in use.
pub unsafe fn pointers<T>(list: *const pg_sys::List) -> impl DoubleEndedIterator<Item = *mut T> {
    // SAFETY: the caller's; a list's cells are an array of `length`.
    let cells = unsafe {
        list.as_ref().map_or(&[][..], |list| std::slice::from_raw_parts(list.elements, list.length as usize))
    };
    // SAFETY: the caller says that the cells hold pointers.
    cells.iter().map(|cell| unsafe { cell.ptr_value }.cast())
}
