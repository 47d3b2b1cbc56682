//! Makes every session look at the slots' horizon again.
//!
//! A session remembers below which xid dead catalog rows are surely removable, and prunes those with no
//! further look (`maybe_needed` in procarray.c). On a primary that is sound, because no slot's horizon
//! is ever set below the oldest. A standby's horizon does go back, when it learns of an older slot. It
//! prunes nothing, but its sessions outlive the promotion, and would then prune what the slot needs.
//!
//! Cache invalidations are what every session takes in before it reads a catalog. So this sends one for
//! pg_am, whose cache hardly ever changes, and answers any for that cache by computing the horizons anew.

use std::ffi::c_int;

use pgrx::{pg_guard, pg_sys};

use crate::sys;

const CACHE: c_int = pg_sys::SysCacheIdentifier::AMOID as c_int;

/// The postmaster's children inherit the callback.
pub(crate) fn install() {
    // SAFETY: only fills in a static array.
    unsafe { sys::guarded(|| sys::CacheRegisterSyscacheCallback(CACHE, look_again, 0.into())) };
}

#[pg_guard]
unsafe extern "C-unwind" fn look_again(_argument: pg_sys::Datum, _cache: c_int, _hash: u32) {
    // SAFETY: only processes in the ProcArray take invalidations, and never with ProcArrayLock held.
    // This is the one exported way to assign the remembered horizons, where others only raise them.
    unsafe { pg_sys::GetOldestNonRemovableTransactionId(std::ptr::null_mut()) };
}

/// The lower horizon must be in force already. Neither allocates nor raises an error.
pub(crate) fn announce_lower_horizon() {
    let cc = pg_sys::SharedInvalCatcacheMsg { id: CACHE as i8, dbId: pg_sys::InvalidOid, hashValue: 1 };
    // SAFETY: one message, which is copied. Sending needs no place in the queue's readers.
    unsafe { pg_sys::SendSharedInvalidMessages(&pg_sys::SharedInvalidationMessage { cc }, 1) };
}
