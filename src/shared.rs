//! What slotguard's processes share. It is all lost at a restart, and nothing here needs to last.

use std::cell::Cell;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Deref;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use slotguard_model::quorum::Peer;
use slotguard_model::slot::SlotState;
use slotguard_model::{Lsn, Name, Timeline, Timestamp, Xid};

use crate::pg::lock::Lock;
use crate::pg::shmem::{Arena, Doorbell, Locked, Signal};
use crate::pg::wal::Segment;
use crate::pg::{server, slots};

/// The board has this much room for each of this node's slots, and for 1,024 more: a standby shows
/// slots that it has no room for too.
const BOARD_BYTES_PER_SLOT: usize = 512;

pub struct Shared {
    core: &'static [Core],
    /// One for each place in the server's array of slots.
    pub seats: &'static [Seat],
    /// Broadcast when the worker has answered, and when a standby has flushed.
    pub progress: Signal,
    /// Whoever writes a slot's tag holds the lock that the slot's place picks. It is taken before the
    /// server's slot locks.
    pub tag_locks: Vec<Lock>,
    pub senders: Locked<Option<Sender>>,
    /// An encoded `Board`, as of the worker's last answer.
    pub board: Locked<u8>,
    pub fetch: Locked<Fetch>,
    pub last_error: Locked<(Timestamp, Note)>,
}

thread_local! {
    /// Set in the postmaster, and inherited by each process that it forks.
    static SHARED: Cell<Option<&'static Shared>> = const { Cell::new(None) };
}

pub fn is_preloaded() -> bool {
    SHARED.get().is_some()
}

pub fn shared() -> &'static Shared {
    SHARED.get().expect("slotguard is preloaded")
}

impl Shared {
    pub fn lay_out(arena: &mut Arena) -> Shared {
        Shared {
            core: arena.atomics(1),
            seats: arena.atomics(slots::limit()),
            progress: arena.signal(),
            tag_locks: arena.locks(32),
            // Half are for standbys that have disconnected.
            senders: arena.locked(2 * server::max_wal_senders()),
            board: arena.locked((slots::limit() + 1024) * BOARD_BYTES_PER_SLOT),
            fetch: arena.locked(1),
            last_error: arena.locked(1),
        }
    }

    /// The startup process has yet to run, so the signal files are as it will find them.
    pub fn install(self) {
        let standby = Path::new("standby.signal").exists();
        self.replay.is_standby.store(standby, SeqCst);
        self.replay.is_archive_recovery.store(standby || Path::new("recovery.signal").exists(), SeqCst);
        SHARED.set(Some(Box::leak(Box::new(self))));
    }
}

impl Deref for Shared {
    type Target = Core;

    fn deref(&self) -> &Core {
        &self.core[0]
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct Core {
        pub worker: Worker,
        pub replay: Replay,
        pub barrier: Barrier,
        pub stats: Stats,
        /// Recovery is over, the slots are up to their last record, and the pin is in place.
        pub taken_over: AtomicBool,
        /// When somebody first waited for that.
        pub first_waited: AtomicTime,
        /// Grows when a consumer that is decoding must decide anew whether its slot is guarded.
        pub epoch: AtomicU64,
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct Worker {
        /// Zero while there is none.
        pub pid: AtomicI32,
        pub doorbell: Doorbell,
        /// The worker has been told of a change, and has not looked yet.
        pub nudged: AtomicBool,
        /// One of those changes is more than a position.
        pub hurried: AtomicBool,
        /// Tickets: a pass that began after ticket `answered` was drawn has ended.
        pub asked: AtomicU64,
        pub answered: AtomicU64,
        pub wants_whole: AtomicBool,
    }
}

slotguard_pg::shareable! {
    /// From the startup process to the follower, and back.
    #[derive(Default)]
    pub struct Replay {
        pub is_standby: AtomicBool,
        /// This start began as a standby or a restore, and so ends in a promotion.
        pub is_archive_recovery: AtomicBool,
        pub target_timeline: AtomicU32,
        /// Of the records that the follower must see: the start of the first that was replayed, the start
        /// of the first that it has not been told of, and the end of the last.
        pub first: AtomicLsn,
        pub first_unread: AtomicLsn,
        pub last_end: AtomicLsn,
        /// The horizon of the last slotguard record replayed, plus one; zero before there is one.
        horizon: AtomicU64,
        /// Redo has ended, and the rest of promotion is a matter of moments.
        pub has_ended: AtomicBool,
        /// The copies have been brought up to here.
        pub applied: AtomicLsn,
        /// The follower has records waiting, and will come for them within a tick without being rung.
        pub is_resting: AtomicBool,
        /// WAL is being fetched or verified.
        pub is_backfilling: AtomicBool,
    }
}

impl Replay {
    pub fn horizon(&self) -> Option<Xid> {
        self.horizon.load(SeqCst).checked_sub(1).map(|xid| Xid(xid as u32))
    }

    pub fn set_horizon(&self, horizon: Xid) {
        self.horizon.store(u64::from(horizon.0) + 1, SeqCst);
    }

    pub fn target(&self) -> Option<Timeline> {
        Some(Timeline(self.target_timeline.load(SeqCst))).filter(|timeline| timeline.0 != 0)
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct Barrier {
        /// Set while consumers go on unprotected.
        pub timed_out_at: AtomicTime,
        /// When the longest wait began, and when a consumer last said that it is still waiting.
        pub waiting_since: AtomicTime,
        pub waiting_seen: AtomicTime,
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct Stats {
        pub records_written: AtomicU64,
        pub bytes_written: AtomicU64,
        pub records_read: AtomicU64,
        pub bytes_scanned: AtomicU64,
        pub bytes_fetched: AtomicU64,
        pub last_record_at: AtomicTime,
        pub barrier_waits: AtomicU64,
        pub barrier_wait_micros: AtomicU64,
        pub barrier_timeouts: AtomicU64,
        pub errors: AtomicU64,
    }
}

slotguard_pg::shareable! {
    /// What goes with a place in the server's array of slots.
    #[derive(Default)]
    pub struct Seat {
        /// The slot's tag has been written since the worker read it.
        pub touched: AtomicBool,
        /// On a standby: a hash of the name and positions of the slot here that follows the records, or 0.
        /// A mere flag would pass to a user's slot that took the place before the follower's next look.
        copy: AtomicU64,
        /// On a primary: `Entry::terms` of the slot's newest record, and the first record that had them.
        /// `terms` is stored last.
        pub terms: AtomicU64,
        pub terms_lsn: AtomicLsn,
        pub terms_at: AtomicTime,
        /// For a tablesync slot: the last time that it is known to have been in use, or was first seen.
        pub last_used: AtomicTime,
    }
}

impl Seat {
    fn hash(state: &SlotState) -> u64 {
        BuildHasherDefault::<DefaultHasher>::default().hash_one((state.name, state.restart, state.confirmed))
            | 1
    }

    pub fn set_copy(&self, state: Option<&SlotState>) {
        self.copy.store(state.map_or(0, Seat::hash), SeqCst);
    }

    /// Whether this is the slot that the follower keeps here, where the follower has left it.
    pub fn has_copy(&self, state: &SlotState) -> bool {
        let copy = self.copy.load(SeqCst);
        copy != 0 && copy == Seat::hash(state)
    }
}

slotguard_pg::shareable! {
    /// A walsender.
    #[derive(Clone, Copy)]
    pub struct Sender {
        pub peer: Peer,
        /// The logical slot that it last made or streamed from.
        pub logical_slot: Name,
        /// It has been asked for a base backup.
        pub takes_backup: bool,
        /// When it connected, or disconnected if it has.
        pub since: Timestamp,
    }
}

slotguard_pg::shareable! {
    /// The backfill process's order, and its progress.
    #[derive(Clone, Copy, Default)]
    pub struct Fetch {
        pub first: Segment,
        pub end: Segment,
        /// The timeline whose history names the files.
        pub timeline: Timeline,
        /// restore_command is tried before primary_conninfo.
        pub archive_first: bool,
        pub bytes: u64,
        pub problem: Note,
    }
}

slotguard_pg::shareable! {
    /// A line of text, cut to fit.
    #[derive(Clone, Copy)]
    pub struct Note {
        length: usize,
        bytes: [u8; 384],
    }
}

impl Default for Note {
    fn default() -> Note {
        Note { length: 0, bytes: [0; 384] }
    }
}

impl Note {
    pub fn new(text: &str) -> Note {
        let mut note = Note::default();
        note.length = text.floor_char_boundary(note.bytes.len());
        note.bytes[..note.length].copy_from_slice(&text.as_bytes()[..note.length]);
        note
    }

    pub fn get(&self) -> Option<String> {
        (self.length > 0).then(|| String::from_utf8_lossy(&self.bytes[..self.length]).into_owned())
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct AtomicLsn(AtomicU64);
}

impl AtomicLsn {
    pub fn get(&self) -> Lsn {
        Lsn(self.0.load(SeqCst))
    }

    pub fn set(&self, lsn: Lsn) {
        self.0.store(lsn.0, SeqCst);
    }

    pub fn take(&self) -> Option<Lsn> {
        Lsn(self.0.swap(0, SeqCst)).get()
    }

    pub fn set_if_none(&self, lsn: Lsn) {
        let _ = self.0.compare_exchange(0, lsn.0, SeqCst, SeqCst);
    }
}

slotguard_pg::shareable! {
    #[derive(Default)]
    pub struct AtomicTime(AtomicI64);
}

impl AtomicTime {
    pub fn get(&self) -> Option<Timestamp> {
        Some(Timestamp(self.0.load(SeqCst))).filter(|time| time.0 != 0)
    }

    pub fn set(&self, time: Timestamp) {
        self.0.store(time.0, SeqCst);
    }

    pub fn take(&self) -> Option<Timestamp> {
        Some(Timestamp(self.0.swap(0, SeqCst))).filter(|time| time.0 != 0)
    }

    /// Returns whether it was this call that set it.
    pub fn set_if_none(&self, time: Timestamp) -> bool {
        self.0.compare_exchange(0, time.0, SeqCst, SeqCst).is_ok()
    }
}
