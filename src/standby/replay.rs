//! What runs in the startup process. Nothing here may raise an error or allocate, except the server's
//! statistics at DROP DATABASE. Every wait is for one of the slots' locks, or for the worker, and ends
//! when that does.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slotguard_model::record::Record;
use slotguard_model::wal::PrimaryEvent;
use slotguard_model::{Timeline, Xid};

use super::anchor;
use crate::pg::wal_event::WalRecord;
use crate::pg::{server, slots};
use crate::primary::pin::Pin;
use crate::shared::shared;
use crate::worker::ask::{self, Ticket};

/// How long the start and the end of redo wait for the follower.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a restore that has reached its target waits for older WAL to be fetched.
const RESTORE_PATIENCE: Duration = Duration::from_secs(600);

fn wait(limit: Duration, mut is_over: impl FnMut() -> bool) {
    let began = Instant::now();
    while !is_over() && began.elapsed() < limit {
        std::thread::sleep(
            (began.elapsed() / 8).clamp(Duration::from_micros(100), Duration::from_millis(20)),
        );
    }
}

/// Redo is about to begin. The follower gets to make its anchor before any restartpoint can run.
pub fn on_start(target: Timeline) {
    let replay = &shared().replay;
    replay.target_timeline.store(target.0, SeqCst);
    if replay.is_archive_recovery.load(SeqCst) {
        let ticket = Ticket::draw();
        wait(PATIENCE, || ticket.is_answered());
    }
}

/// Tells the follower where to read, so that it can skip the rest of the WAL.
pub fn on_record(record: WalRecord<'_>, target: Timeline) {
    let Some(event) = record.primary_event() else { return };
    let (shared, replay) = (shared(), &shared().replay);
    replay.target_timeline.store(target.0, SeqCst);
    // The end comes first: whoever has taken `first_unread` then reads far enough.
    replay.last_end.set(record.end);
    replay.first.set_if_none(record.start);
    replay.first_unread.set_if_none(record.start);
    if !replay.is_archive_recovery.load(SeqCst) {
        return;
    }
    if let PrimaryEvent::Record(payload) = event
        && let Some(horizon) = Record::peek_horizon(payload)
        && replay.horizon() != Some(horizon)
    {
        move_horizon(horizon);
    }
    if !replay.is_resting.load(SeqCst) {
        shared.worker.doorbell.ring();
    }
}

/// From this record on, the primary may prune the catalog up to `horizon`. Replay would get there
/// before the follower has moved the copies, and 16 and later would invalidate them. And if redo
/// ends here, the anchor must hold the catalog for slots that have no copy yet.
fn move_horizon(horizon: Xid) {
    let shared = shared();
    // The follower reads this under the exclusive control lock, so neither undoes the other's work.
    shared.replay.set_horizon(horizon);
    slots::change_each(|slot| {
        if !slot.state.is_valid() {
        } else if anchor::is_anchor(&slot.state) {
            (slot.state.catalog_xmin, slot.effective_catalog_xmin) = (horizon, horizon);
        } else if shared.seats[slot.index].has_copy(&slot.state) {
            slot.effective_catalog_xmin = slot.effective_catalog_xmin.raised_to(horizon);
        }
    });
    slots::recompute();
}

/// Redo has ended, and the node is still in recovery. Letting the follower finish here is only the
/// fast path: this does not run if there was nothing to redo. What consumers wait for is `taken_over`.
pub fn on_end() {
    let replay = &shared().replay;
    if !replay.is_archive_recovery.load(SeqCst) {
        return Pin::note_unread(replay.first.get());
    }
    let ticket = Ticket::draw();
    let is_applied = || ticket.is_answered() && replay.applied.get() >= replay.last_end.get();
    wait(PATIENCE, || !ask::is_running() || is_applied());
    // Nobody is waiting for a failover here, and a slot that is not ready now never will be.
    wait(RESTORE_PATIENCE, || {
        !ask::is_running() || server::promotion_requested() || !replay.is_backfilling.load(SeqCst)
    });
    slots::recompute_for_every_session();
    replay.has_ended.store(true, SeqCst);
    shared().worker.doorbell.ring();
}
