//! The server's memory contexts.
//!
//! A wrapper that keeps server memory beyond one call names the context for it. The current context may
//! be reset while the wrapper lives.

use std::cell::Cell;
use std::mem::ManuallyDrop;

use pgrx::pg_sys;

/// Makes a context the current one, until this is dropped.
#[must_use]
pub(crate) struct Switched(pg_sys::MemoryContext);

impl Switched {
    /// For memory that its owner frees, and that must last until then.
    pub(crate) fn to_top() -> Switched {
        // SAFETY: TopMemoryContext exists for as long as the process does.
        Switched(unsafe { pg_sys::MemoryContextSwitchTo(pg_sys::TopMemoryContext) })
    }

    /// For memory that an abort must free. Panics outside a transaction.
    pub(crate) fn to_transaction() -> Switched {
        // SAFETY: the context exists in a transaction, which is checked first.
        unsafe {
            assert!(pg_sys::IsTransactionState(), "no transaction is in progress");
            Switched(pg_sys::MemoryContextSwitchTo(pg_sys::CurTransactionContext))
        }
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        // SAFETY: this context was current when the enclosing Rust function was called.
        unsafe { pg_sys::MemoryContextSwitchTo(self.0) };
    }
}

/// Runs `work`, and frees whatever the server allocated for it in passing. A background worker has no
/// transaction whose end would do that. If calls are nested, the outermost one frees the memory.
pub fn with_scratch_memory<T>(work: impl FnOnce() -> T) -> T {
    thread_local! {
        /// Made once, because pgrx leaves a copy of each new context's name behind in its parent.
        static SCRATCH: pg_sys::MemoryContext = {
            let _top = Switched::to_top();
            ManuallyDrop::new(pgrx::PgMemoryContexts::new("slotguard")).value()
        };
        static DEPTH: Cell<usize> = const { Cell::new(0) };
    }
    struct Entered(pg_sys::MemoryContext);
    impl Drop for Entered {
        fn drop(&mut self) {
            DEPTH.set(DEPTH.get() - 1);
            if DEPTH.get() == 0 {
                // SAFETY: no value of this crate keeps memory in the context that was current when it was made.
                unsafe { pg_sys::MemoryContextReset(self.0) };
            }
        }
    }
    let scratch = SCRATCH.with(|scratch| *scratch);
    DEPTH.set(DEPTH.get() + 1);
    let _entered = Entered(scratch);
    // SAFETY: the context is never deleted.
    let _switched = Switched(unsafe { pg_sys::MemoryContextSwitchTo(scratch) });
    work()
}
