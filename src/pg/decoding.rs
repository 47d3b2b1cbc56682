//! Logical decoding contexts: a consumer's, and the one that finds a new slot's start.

use std::cell::Cell;
use std::ffi::c_void;
use std::marker::PhantomData;

use pgrx::{pg_guard, pg_sys, pgrx_extern_c_guard};
use slotguard_model::fork::History;
use slotguard_model::{Lsn, Name, Timeline, Xid};

use crate::memory::Switched;
use crate::slots::Held;
use crate::sys;
use crate::wal_event::WalRecord;

/// The context that a consumer is decoding with, borrowed for one call of the decode hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decoding<'a> {
    pub(crate) context: *mut pg_sys::LogicalDecodingContext,
    call: PhantomData<&'a ()>,
}

/// Tells one context from another across calls of the hook. A later context may get the same id, so
/// whoever keeps one must ask for [`Decoding::on_end`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodingId(usize);

/// A message that an output plugin has written.
#[derive(Clone, Copy)]
pub struct Output {
    /// The position that the consumer gets with it.
    pub position: Lsn,
    /// The start of the record that is being decoded.
    pub record: Lsn,
    pub length: usize,
}

type Watcher = fn(Output);

thread_local! {
    /// The watcher of the context that is being decoded with, and the server's own writer.
    static WATCHER: Cell<Option<(Watcher, pg_sys::LogicalOutputPluginWriterWrite)>> = const { Cell::new(None) };
}

impl<'a> Decoding<'a> {
    /// # Safety
    /// The server is decoding with `context`, and stays between two records or two messages during `'a`.
    pub(crate) unsafe fn new(context: *mut pg_sys::LogicalDecodingContext) -> Decoding<'a> {
        Decoding { context, call: PhantomData }
    }

    pub fn id(self) -> DecodingId {
        DecodingId(self.context.addr())
    }

    /// Whether it only moves the slot, as pg_replication_slot_advance does.
    pub fn is_fast_forward(self) -> bool {
        // SAFETY: the context is live.
        unsafe { (*self.context).fast_forward }
    }

    /// Whether prepared transactions are sent at their PREPARE.
    pub fn is_two_phase(self) -> bool {
        // SAFETY: the context is live.
        unsafe { (*self.context).twophase }
    }

    /// Has the transactions sent that commit from `start` on. It takes effect only before the first record.
    pub fn start_at(self, start: Lsn, two_phase_at: Lsn) {
        let context = self.context;
        // SAFETY: the context is live. A builder in its first state has handed out no snapshot, and the decoders take
        // it from the context anew for each record.
        unsafe {
            assert!(sys::SnapBuildCurrentState((*context).snapshot_builder) == sys::SNAPBUILD_START);
            sys::guarded(|| sys::slotguard_start_decoding_at(context, start.0, two_phase_at.0));
        }
    }

    /// Keeps transactions from being sent before they end.
    pub fn stream_nothing(self) {
        // SAFETY: the context is live. Plugins clear this flag in the same way.
        unsafe { (*self.context).streaming = false };
    }

    /// From here on, every change and every commit is passed over as if the plugin had filtered it by its origin.
    pub fn skip_every_transaction(self) {
        unsafe extern "C-unwind" fn always(
            _context: *mut pg_sys::LogicalDecodingContext,
            _origin: u16,
        ) -> bool {
            true
        }
        // SAFETY: the context is live, and has its own copy of the callbacks.
        unsafe { (*self.context).callbacks.filter_by_origin_cb = Some(always) };
    }

    /// Has `watcher` called now and then while a transaction is decoded, be it that nothing is sent. Once for a context.
    pub fn on_progress(self, watcher: fn()) {
        type WatcherAndOriginal = (fn(), pg_sys::LogicalOutputPluginWriterUpdateProgress);
        thread_local! {
            static PROGRESS: Cell<Option<WatcherAndOriginal>> = const { Cell::new(None) };
        }
        unsafe extern "C-unwind" fn update(
            context: *mut pg_sys::LogicalDecodingContext,
            position: u64,
            xid: pg_sys::TransactionId,
            is_skipped: bool,
        ) {
            let Some((watcher, Some(original))) = PROGRESS.get() else { return };
            // SAFETY: the server calls this as it would its own callback.
            unsafe {
                pgrx_extern_c_guard(watcher);
                original(context, position, xid, is_skipped);
            }
        }
        // SAFETY: the context is live, and this process's only one.
        PROGRESS.set(Some((watcher, unsafe {
            (&raw mut (*self.context).update_progress).replace(Some(update))
        })));
    }

    /// Has `watcher` called before each message goes to the consumer. Once for a context.
    pub fn on_output(self, watcher: Watcher) {
        unsafe extern "C-unwind" fn write(
            context: *mut pg_sys::LogicalDecodingContext,
            position: u64,
            xid: pg_sys::TransactionId,
            is_last: bool,
        ) {
            let Some((watcher, Some(original))) = WATCHER.get() else { return };
            // SAFETY: the server calls this as it would its own writer, with the message in `out`.
            unsafe {
                let (record, length) = (Lsn((*(*context).reader).ReadRecPtr), (*(*context).out).len as usize);
                pgrx_extern_c_guard(|| watcher(Output { position: Lsn(position), record, length }));
                original(context, position, xid, is_last);
            }
        }
        // SAFETY: the context is live. A process holds one slot at a time, and so decodes with one context.
        WATCHER.set(Some((watcher, unsafe { (&raw mut (*self.context).write).replace(Some(write)) })));
    }

    /// Calls `ended` when the server frees the context, be it after an error or not.
    pub fn on_end(self, ended: fn(DecodingId)) {
        struct Request {
            callback: pg_sys::MemoryContextCallback,
            ended: fn(DecodingId),
            id: DecodingId,
        }
        #[pg_guard]
        unsafe extern "C-unwind" fn call(request: *mut c_void) {
            // SAFETY: the server runs a context's callbacks before it frees the context's memory.
            let Request { ended, id, .. } = unsafe { request.cast::<Request>().read() };
            ended(id);
        }
        // SAFETY: the callback is allocated in the memory context that it is for, as the server advises.
        unsafe {
            let memory = (*self.context).context;
            let request = pg_sys::MemoryContextAlloc(memory, size_of::<Request>()).cast::<Request>();
            let callback =
                pg_sys::MemoryContextCallback { func: Some(call), arg: request.cast(), ..Default::default() };
            request.write(Request { callback, ended, id: self.id() });
            pg_sys::MemoryContextRegisterResetCallback(memory, &raw mut (*request).callback);
        }
    }

    /// Keeps the server's WAL reader from reading an old timeline beyond the point where `history` leaves it.
    ///
    /// A restore that heads for timeline 2 and stops before that begins gets the history 1, 2, 3, in which 3
    /// begins before 2. XLogReadDetermineTimeline then reads timeline 1 up to the start of 2, and the consumer
    /// would get transactions that the restore undid. The server may work the limit out anew at any page, so
    /// this must be called before each record.
    pub fn keep_to(self, history: &History) {
        // SAFETY: the reader is live. The current record has been copied out of the cached page.
        let reader = unsafe { &mut *(*self.context).reader };
        if let Some(fork) = history.fork_from(Timeline(reader.currTLI))
            && fork.lsn.0 < reader.currTLIValidUntil
        {
            (reader.currTLIValidUntil, reader.nextTLI) = (fork.lsn.0, fork.to.0);
            // The cached page may be the old timeline's, and reach beyond the fork.
            reader.readLen = 0;
        }
    }
}

/// Raises the server's error if this session cannot decode.
pub fn check_requirements() {
    // SAFETY: only looks at settings.
    unsafe {
        pg_sys::CheckLogicalDecodingRequirements(
            #[cfg(feature = "since-19")]
            false,
        )
    };
}

/// The search for a new slot's start, a record at a time. The server's own loop,
/// DecodingContextFindStartpoint, waits for transactions in silence and with no limit.
pub struct Search<'a> {
    context: *mut pg_sys::LogicalDecodingContext,
    held: PhantomData<&'a Held>,
}

impl<'a> Search<'a> {
    pub fn begin(held: &'a Held, plugin: &Name) -> Search<'a> {
        let mut routine = pg_sys::XLogReaderRoutine {
            page_read: Some(sys::read_local_xlog_page),
            segment_open: Some(sys::wal_segment_open),
            segment_close: Some(sys::wal_segment_close),
        };
        let _memory = Switched::to_transaction();
        // SAFETY: the same calls as pg_create_logical_replication_slot makes, on the slot that is held.
        unsafe {
            let (plugin, options) = (sys::c_name(plugin), std::ptr::null_mut());
            #[cfg(feature = "since-19")]
            pg_sys::EnsureLogicalDecodingEnabled();
            let context = pg_sys::CreateInitDecodingContext(
                plugin,
                options,
                false,
                #[cfg(feature = "since-19")]
                false,
                0,
                &mut routine,
                None,
                None,
                None,
            );
            pg_sys::XLogBeginRead((*context).reader, held.slot().state.restart.0);
            Search { context, held: PhantomData }
        }
    }

    /// The end of the last record read.
    pub fn position(&self) -> Lsn {
        // SAFETY: the context is live.
        Lsn(unsafe { (*(*self.context).reader).EndRecPtr })
    }

    /// Decodes the next record, which must be flushed. First `wait` gets each transaction that the
    /// server would wait for there. Returns whether the start is found.
    pub fn step<E>(&mut self, wait: impl FnMut(Xid) -> Result<(), E>) -> Result<bool, E> {
        let (context, mut message) = (self.context, std::ptr::null_mut());
        let _memory = Switched::to_transaction();
        // SAFETY: the context is live, and its reader stays on the record until it is decoded.
        unsafe {
            let reader = (*context).reader;
            if pg_sys::XLogReadRecord(reader, &mut message).is_null() {
                pgrx::error!("could not find logical decoding starting point: {}", sys::string(message));
            }
            if sys::SnapBuildCurrentState((*context).snapshot_builder) < sys::SNAPBUILD_FULL_SNAPSHOT {
                WalRecord::of(reader).running().into_iter().try_for_each(wait)?;
            }
            sys::guarded(|| sys::LogicalDecodingProcessRecord(context, reader));
            Ok(pg_sys::DecodingContextReady(context))
        }
    }
}

impl Drop for Search<'_> {
    fn drop(&mut self) {
        // After an error the context goes with the transaction's memory, as the server's own does.
        if !std::thread::panicking() {
            // SAFETY: the context is live, and freed once.
            unsafe { pg_sys::FreeDecodingContext(self.context) };
        }
    }
}
