//! Format 1, which release 0.1.0 wrote. It is read for ever, and never written.
//!
//! Only the types that have changed since are repeated here. The fixtures in `tests/format-1/` notice a
//! change to any of the others.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::fork::Fork;
use crate::record::{self, Protection, Snapshot, Unreadable};
use crate::replayed::{self, NewestRecord, ReplayedSlot, ReplayedSlots};
use crate::slot::{Mark, SlotId, SlotState};
use crate::tag::{self, HighestConfirmed, TagKind};
use crate::{Lsn, Name, Timeline, Timestamp, Xid};

pub const VERSION: u8 = 1;

#[derive(Deserialize)]
struct Entry {
    id: SlotId,
    state: SlotState,
    marked: bool,
    fork: Option<Fork>,
    snapshot: Option<Lsn>,
    plugin_by_role: bool,
}

impl From<Entry> for record::Entry {
    fn from(Entry { id, state, marked, fork, snapshot, plugin_by_role }: Entry) -> record::Entry {
        record::Entry { id, state, marked, fork, snapshot, plugin_by_role, held: None, confirmed_at: None }
    }
}

#[derive(Deserialize)]
pub struct Record {
    horizon: Xid,
    timeline: Timeline,
    at: Timestamp,
    protection: Protection,
    whole: bool,
    slots: Vec<Entry>,
    dropped: Vec<Name>,
    snapshots: Vec<Snapshot>,
}

impl From<Record> for record::Record {
    fn from(old: Record) -> record::Record {
        let Record { horizon, timeline, at, protection, whole, slots, dropped, snapshots } = old;
        let slots = slots.into_iter().map(Into::into).collect();
        record::Record {
            horizon,
            timeline,
            at,
            protection,
            whole,
            slots,
            dropped,
            snapshots,
            membership: None,
        }
    }
}

#[derive(Deserialize)]
pub struct Tag {
    id: SlotId,
    system_id: u64,
    kind: TagKind,
    inherited: bool,
    mark: Mark,
    fork: Option<Fork>,
    highest: Option<HighestConfirmed>,
    lost: Option<String>,
}

impl From<Tag> for tag::Tag {
    fn from(Tag { id, system_id, kind, inherited, mark, fork, highest, lost }: Tag) -> tag::Tag {
        tag::Tag { id, system_id, kind, inherited, mark, fork, unconfirmed: None, highest, lost, held: None }
    }
}

#[derive(Deserialize)]
pub struct FollowerState {
    position: Lsn,
    kept_from: Lsn,
    slots: BTreeMap<Name, (Entry, Lsn, Timestamp, Timeline)>,
    snapshots: BTreeMap<Lsn, Vec<u8>>,
    newest: Option<NewestRecord>,
    whole_at: Option<Lsn>,
    unreadable: Option<(Lsn, Unreadable)>,
    unanswered: Option<(Timestamp, Timestamp)>,
}

impl From<FollowerState> for replayed::FollowerState {
    fn from(old: FollowerState) -> replayed::FollowerState {
        let FollowerState { position, kept_from, slots, snapshots, newest, whole_at, unreadable, unanswered } =
            old;
        let slots = slots.into_iter().map(|(name, (entry, lsn, at, timeline))| {
            (name, ReplayedSlot { entry: entry.into(), lsn, at, timeline })
        });
        let slots = slots.collect();
        let replayed = ReplayedSlots {
            slots,
            snapshots,
            newest,
            whole_at,
            unreadable,
            unanswered,
            restart: None,
            membership: None,
            changed_at: newest.map_or(Lsn::NONE, |newest| newest.end),
        };
        replayed::FollowerState { position, kept_from, replayed, system_id: None, copies: Vec::new() }
    }
}
