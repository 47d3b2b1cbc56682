//! Positions in the WAL, its files and timelines, and writing to it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::mem::offset_of;
use std::os::unix::ffi::OsStringExt;
use std::rc::Rc;

use pgrx::pg_sys;
use slotguard_model::fork::History;
use slotguard_model::moves::Moves;
use slotguard_model::record::PREFIX;
use slotguard_model::{Lsn, Timeline};

use crate::sys::{self, xl_logical_message};

pub const PAGE_SIZE: u64 = pg_sys::XLOG_BLCKSZ as u64;

/// The number of a WAL segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Segment(pub u64);

impl Segment {
    pub fn size() -> u64 {
        // SAFETY: reads a global that is set at start.
        unsafe { pg_sys::wal_segment_size as u64 }
    }

    pub fn of(lsn: Lsn) -> Segment {
        Segment(lsn.0 / Segment::size())
    }

    pub fn start(self) -> Lsn {
        Lsn(self.0 * Segment::size())
    }

    pub fn next(self) -> Segment {
        Segment(self.0 + 1)
    }

    /// The timeline whose file has all of the segment: the last one to begin in or before it.
    pub fn timeline(self, history: &History) -> Timeline {
        history.timeline_at(Lsn(self.next().start().0 - 1))
    }

    pub fn file_name(self, timeline: Timeline) -> String {
        let per_half = (1 << 32) / Segment::size();
        format!("{:08X}{:08X}{:08X}", timeline.0, self.0 / per_half, self.0 % per_half)
    }

    pub fn from_file_name(name: &str) -> Option<(Timeline, Segment)> {
        let part = |index: usize| u32::from_str_radix(name.get(8 * index..8 * (index + 1))?, 16).ok();
        let number = u64::from(part(1)?) * ((1 << 32) / Segment::size()) + u64::from(part(2)?);
        (name.len() == 24).then_some((Timeline(part(0)?), Segment(number)))
    }

    /// Whether the server has removed this segment or a later one since it started. A walsender
    /// then refuses it, even if the file is there.
    pub fn was_removed(self) -> bool {
        // SAFETY: reads shared memory under a spinlock.
        self.0 <= unsafe { pg_sys::XLogGetLastRemovedSegno() }
    }
}

/// The end of the last record replayed. None until replay has begun, by when the server has
/// restored its slots.
pub fn replayed() -> Option<Lsn> {
    // SAFETY: reads shared memory under a spinlock.
    Lsn(unsafe { pg_sys::GetXLogReplayRecPtr(std::ptr::null_mut()) }).get()
}

/// How far the walreceiver has flushed.
pub fn received() -> Lsn {
    // SAFETY: reads shared memory under a spinlock.
    Lsn(unsafe { pg_sys::GetWalRcvFlushRecPtr(std::ptr::null_mut(), std::ptr::null_mut()) })
}

/// The end of the WAL that can be read: replayed on a standby, and flushed on a primary. There it
/// may lie within a record, as the WAL writer flushes by the page.
pub fn end() -> Lsn {
    if crate::server::in_recovery() {
        return replayed().unwrap_or(Lsn::NONE);
    }
    // SAFETY: recovery is over, as this function requires.
    Lsn(unsafe { pg_sys::GetFlushRecPtr(std::ptr::null_mut()) })
}

/// Like [`end`], but with the record that a standby is replaying. Each ROLLBACK PREPARED that pg_xact shows ends by here.
pub fn end_of_effects() -> Lsn {
    if crate::server::in_recovery() {
        // SAFETY: reads shared memory under a spinlock.
        Lsn(unsafe { pg_sys::GetCurrentReplayRecPtr(std::ptr::null_mut()) })
    } else {
        end()
    }
}

/// Like [`end`], but always the end of a record. On a primary it flushes what has been logged.
pub fn end_of_records() -> Lsn {
    if crate::server::in_recovery() {
        return end();
    }
    // SAFETY: reads shared memory under a spinlock.
    let end = before_page_header(unsafe { pg_sys::GetXLogInsertRecPtr() });
    flush(end);
    end
}

/// Makes the physical walsenders look for new WAL. On older minors of 16 and later one misses a flush between its last
/// look and its sleep, and then sends nothing until its standby next speaks.
pub fn wake_senders() {
    // SAFETY: only wakes processes.
    #[cfg(feature = "since-16")]
    unsafe {
        pg_sys::WalSndWakeup(true, false)
    };
}

/// Where the newest checkpoint or restartpoint began, be it finished or not.
pub fn redo() -> Lsn {
    // SAFETY: reads shared memory under a spinlock.
    Lsn(unsafe { pg_sys::GetRedoRecPtr() })
}

/// The timeline that is being written or replayed.
pub fn timeline() -> Timeline {
    let mut timeline = 0;
    // SAFETY: each reads shared memory, in the state that it requires.
    unsafe {
        if crate::server::in_recovery() {
            pg_sys::GetCurrentReplayRecPtr(&mut timeline);
        } else {
            timeline = pg_sys::GetWALInsertionTimeLine();
        }
    }
    Timeline(timeline)
}

pub fn history(timeline: Timeline) -> Rc<History> {
    thread_local! {
        /// A timeline's ancestry never changes.
        static KNOWN: RefCell<BTreeMap<Timeline, Rc<History>>> = const { RefCell::new(BTreeMap::new()) };
    }
    if let Some(known) = KNOWN.with_borrow(|known| known.get(&timeline).cloned()) {
        return known;
    }
    // SAFETY: the server returns a list of entries, newest first, which is copied and then freed.
    let history = unsafe {
        let list = sys::guarded(|| sys::readTimeLineHistory(timeline.0));
        let entries = sys::pointers::<sys::TimeLineHistoryEntry>(list).rev();
        let history = History(entries.map(|entry| (Timeline((*entry).tli), Lsn((*entry).begin))).collect());
        pg_sys::list_free_deep(list);
        Rc::new(history)
    };
    // With no ancestor, the history file may just not have arrived yet.
    if history.0.len() > 1 || timeline == Timeline(1) {
        KNOWN.with_borrow_mut(|known| known.insert(timeline, history.clone()));
    }
    history
}

/// On a primary, flushes the WAL. On a standby, sees to it that recovery cannot end before `lsn`.
pub fn flush(lsn: Lsn) {
    // SAFETY: any process may call these; the callers pass a position within the WAL.
    unsafe {
        // A crashed primary that is started as a standby first replays all of its own WAL. A process that calls
        // XLogFlush meanwhile finds no minRecoveryPoint, and never updates that again.
        if pg_sys::GetRecoveryState() != pg_sys::RecoveryState::RECOVERY_STATE_CRASH {
            pg_sys::XLogFlush(lsn.0);
        }
    }
}

/// Logs a record. Returns the end of the WAL record before it, and its own.
///
/// It goes into a logical message of no database. The head and the prefix of that would be half of a short record,
/// which therefore goes into an XLOG_NOOP: replay and decoding pass over one whatever it holds, and no role can write one.
///
/// LogLogicalMessage would do, but for XLOG_MARK_UNIMPORTANT: without that, each record would make
/// an idle server checkpoint, log a standby snapshot, and switch segments for the archive.
pub fn log(payload: &[u8]) -> (Lsn, Lsn) {
    let prefix = PREFIX.to_bytes_with_nul();
    // Built in zeroed bytes, so that no uninitialized padding reaches the WAL.
    let mut head = [0u8; size_of::<xl_logical_message>()];
    for (at, size) in [
        (offset_of!(xl_logical_message, prefix_size), prefix.len()),
        (offset_of!(xl_logical_message, message_size), payload.len()),
    ] {
        head[at..][..size_of::<usize>()].copy_from_slice(&size.to_ne_bytes());
    }
    let (manager, info, parts): (_, _, &[&[u8]]) = match Moves::decode(payload) {
        Some(_) => (pg_sys::RmgrIds::RM_XLOG_ID, pg_sys::XLOG_NOOP, &[payload]),
        None => (pg_sys::RmgrIds::RM_LOGICALMSG_ID, 0, &[&head, prefix, payload]),
    };
    // SAFETY: the server only reads the buffers, which live until XLogInsert has returned. It
    // raises an error in recovery. ProcLastRecPtr is the start of this process's last record.
    let (start, end) = unsafe {
        pg_sys::XLogBeginInsert();
        for part in parts {
            pg_sys::XLogRegisterData(part.as_ptr().cast_mut().cast(), part.len() as _);
        }
        pg_sys::XLogSetRecordFlags(pg_sys::XLOG_MARK_UNIMPORTANT as u8);
        let end = pg_sys::XLogInsert(manager as u8, info as u8);
        (pg_sys::ProcLastRecPtr, Lsn(end))
    };
    (before_page_header(start), end)
}

/// A record that is the first on its page starts after the page's header, and the one before it
/// ends before that header, or runs on under it.
pub fn before_page_header(start: u64) -> Lsn {
    let page = start - start % PAGE_SIZE;
    Lsn(if start - page == header_size(page) { page } else { start })
}

/// The start of the record that follows one which ends at `end`.
pub fn after_page_header(end: Lsn) -> u64 {
    end.0 + if end.0.is_multiple_of(PAGE_SIZE) { header_size(end.0) } else { 0 }
}

fn header_size(page: u64) -> u64 {
    if page.is_multiple_of(Segment::size()) {
        size_of::<pg_sys::XLogLongPageHeaderData>() as u64
    } else {
        size_of::<pg_sys::XLogPageHeaderData>() as u64
    }
}

/// Logs and flushes the list of running transactions, from which a new slot finds its start.
pub fn log_running_transactions() -> Lsn {
    // SAFETY: the callers have checked that this is a primary with wal_level = logical.
    let end = Lsn(unsafe { pg_sys::LogStandbySnapshot() });
    flush(end);
    end
}

/// Tells the archiver that a segment is not its business.
pub fn mark_archived(file_name: &str) {
    let name = sys::c_string(file_name);
    // SAFETY: a C string, which the server only reads.
    unsafe { sys::guarded(|| sys::XLogArchiveForceDone(name.as_ptr())) };
}

/// Whether `page` is the first page of `segment` in this cluster's WAL.
pub fn begins_segment(page: &[u8], segment: Segment) -> bool {
    if page.len() < size_of::<pg_sys::XLogLongPageHeaderData>() {
        return false;
    }
    // SAFETY: long enough, and the header is plain integers.
    let header = unsafe { page.as_ptr().cast::<pg_sys::XLogLongPageHeaderData>().read_unaligned() };
    u32::from(header.std.xlp_magic) == pg_sys::XLOG_PAGE_MAGIC
        && header.std.xlp_pageaddr == segment.start().0
        && header.xlp_sysid == crate::server::system_id()
}

/// The host and the port that this standby streams from just now.
pub fn sender() -> Option<(Vec<u8>, u16)> {
    let mut host = [0; libc::NI_MAXHOST as usize];
    // SAFETY: the function leaves a C string in a buffer of that size.
    let (port, host) =
        unsafe { (sys::slotguard_sender(host.as_mut_ptr(), host.len()), sys::bytes(host.as_ptr())) };
    (port != 0 && !host.is_empty()).then(|| (host.to_vec(), port as u16))
}

/// Whether the startup process has told the walreceiver to exit, as it does for a promotion and a new primary_conninfo.
pub fn is_receiver_told_to_stop() -> bool {
    sys::slotguard_receiver_is_stopping()
}

/// `command`, with the placeholders of restore_command filled in by the server. `%r` names the
/// very first segment, so that a command that cleans the archive removes nothing.
pub fn restore_command(command: &[u8], path: &str, file_name: &str) -> OsString {
    let (command, path, name) = (sys::c_string(command), sys::c_string(path), sys::c_string(file_name));
    let first = c"000000000000000000000000";
    // SAFETY: C strings, which are only read; the result is one too.
    unsafe {
        let built = sys::guarded(|| {
            sys::BuildRestoreCommand(command.as_ptr(), path.as_ptr(), name.as_ptr(), first.as_ptr())
        });
        let copy = OsString::from_vec(sys::bytes(built).to_vec());
        pg_sys::pfree(built.cast());
        copy
    }
}
