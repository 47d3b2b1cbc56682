//! Decoding of a prepared transaction that has been rolled back since. The server learns that from pg_xact, and may then
//! leave out its changes. It sends the PREPARE all the same.

use std::cell::Cell;

use pgrx::pg_sys::{self, LogicalDecodingContext, ReorderBufferTXN};
use pgrx::pgrx_extern_c_guard;

use crate::decoding::Decoding;

/// May wait, or raise an error. If it returns false, the plugin does not get the PREPARE.
type Watcher = fn(Decoding<'_>) -> bool;

thread_local! {
    /// With the plugin's callbacks for a transaction that has not been streamed, and for one that has.
    static WATCHER: Cell<Option<(Watcher, [pg_sys::LogicalDecodePrepareCB; 2])>> = const { Cell::new(None) };
}

/// Has `watcher` called before the PREPARE of such a transaction. Once for a context.
pub fn watch(decoding: Decoding<'_>, watcher: Watcher) {
    // SAFETY: the context is live, this process's only one, and has its own copy of the callbacks.
    let callbacks = unsafe { &mut (*decoding.context).callbacks };
    WATCHER.set(Some((watcher, [callbacks.prepare_cb, callbacks.stream_prepare_cb])));
    // The server has an error for a plugin that lacks one.
    callbacks.prepare_cb = callbacks.prepare_cb.and(Some(prepare::<0>));
    callbacks.stream_prepare_cb = callbacks.stream_prepare_cb.and(Some(prepare::<1>));
}

unsafe extern "C-unwind" fn prepare<const WHICH: usize>(
    context: *mut LogicalDecodingContext,
    transaction: *mut ReorderBufferTXN,
    position: u64,
) {
    let Some((watcher, originals)) = WATCHER.get() else { return };
    // SAFETY: the server calls this as it would the plugin's callback, and no message has been begun. That callback goes by
    // `end_xact`, which a wait clears. With `CheckXidAlive` set, a reload that reads the catalog would fail halfway, with an
    // error that the server swallows. After any other error the server clears it.
    unsafe {
        let before = ((*context).end_xact, pg_sys::CheckXidAlive);
        pg_sys::CheckXidAlive = pg_sys::InvalidTransactionId;
        let goes_on = pgrx_extern_c_guard(|| {
            !pg_sys::TransactionIdDidAbort((*transaction).xid) || watcher(Decoding::new(context))
        });
        ((*context).end_xact, pg_sys::CheckXidAlive) = before;
        if goes_on {
            originals[WHICH].inspect(|original| original(context, transaction, position));
        }
    }
}
