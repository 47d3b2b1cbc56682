//! Keeps a slot's statistics in a state in which the server can drop them.
//!
//! The server keys a slot's statistics by its place in the array. A dropped entry lingers while any process
//! refers to it. Dropping it again is an error, which is fatal in replay, but taking a reference revives it.
//! 16 also drops the entry when it invalidates a slot, and again when that slot is dropped or invalidated anew.

use pgrx::pg_sys::{self, ReplicationSlot};
use slotguard_model::slot::Slot;

use super::array::{all, freeze, is_in_use, limit, pointer, read, reread};
use crate::lock::Lock;
use crate::sys;

const DROPPED_AT_INVALIDATION: bool = cfg!(feature = "pg16");

/// Gives each slot a live entry, and keeps no reference to it. This discards the process's pending
/// statistics, of which the worker has none.
///
/// # Safety
/// Each of `slots` is in use, and stays so meanwhile. No lock on the slots' array is held.
pub(super) unsafe fn renew(slots: impl IntoIterator<Item = *mut ReplicationSlot>) {
    for slot in slots {
        // SAFETY: the caller's.
        unsafe { pg_sys::pgstat_acquire_replslot(slot) };
    }
    // SAFETY: this process is attached, and is so again before anything else runs. The server exports
    // no other way to give up references, and the worker's would last for good.
    unsafe {
        sys::guarded(|| {
            sys::pgstat_detach_shmem();
            sys::pgstat_attach_shmem();
        })
    }
}

/// The worker calls this before it makes an invalidated slot valid again. Returns false if it must try
/// later, because the process that invalidated the slot still has it.
pub fn prepare_revival(slot: &Slot) -> bool {
    if !DROPPED_AT_INVALIDATION {
        return true;
    }
    let _frozen = freeze();
    let is_free = reread(slot).is_some_and(|slot| slot.active_pid.is_none());
    if is_free {
        // SAFETY: no slot is dropped while they are frozen.
        unsafe { renew([pointer(slot.index)]) };
    }
    is_free
}

/// The worker calls this now and then. The server drops the statistics just after it lets go of the slot that it has
/// invalidated, so a revival can come in between.
pub fn renew_statistics() {
    if DROPPED_AT_INVALIDATION {
        let _frozen = freeze();
        let valid = all().into_iter().filter(|slot| slot.state.is_logical() && slot.state.is_valid());
        // SAFETY: no slot is dropped while they are frozen.
        unsafe { renew(valid.map(|slot| pointer(slot.index))) };
    }
}

/// Revives the entries of a database's slots, which replay is about to drop.
pub fn prepare_drop(database: u32) {
    if !DROPPED_AT_INVALIDATION {
        return;
    }
    let _frozen = freeze();
    for index in 0..limit() {
        if is_of(index, database) {
            // SAFETY: no slot is dropped while they are frozen.
            unsafe { pg_sys::pgstat_acquire_replslot(pointer(index)) };
        }
    }
}

fn is_of(index: usize, database: u32) -> bool {
    let control = Lock::slot_control().shared();
    is_in_use(&control, index) && read(index).state.database == database
}
