//! The table of walsenders. Each keeps its own entry, so that a barrier can read who has flushed
//! what with one lock, and be woken when that changes.

use std::cell::Cell;

use slotguard_model::lease::message::Said;
use slotguard_model::lease::readiness::Report;
use slotguard_model::quorum::{Kind, Peer};
use slotguard_model::{Lsn, Name};

use crate::server::shared::{Sender, memory};
use slotguard_pg::client::{self, Progress};
use slotguard_pg::slots::{self, Persistency, Slot};
use slotguard_pg::{process, server};

thread_local! {
    /// This walsender's place in the table.
    static PLACE: Cell<Option<usize>> = const { Cell::new(None) };
    /// It streams WAL for a base backup.
    static IS_BACKUP: Cell<bool> = const { Cell::new(false) };
}

pub fn all() -> Vec<Sender> {
    memory().senders.read(|senders| senders.iter().flatten().copied().collect())
}

pub fn peers() -> Vec<Peer> {
    memory().senders.read(|senders| senders.iter().flatten().map(|sender| sender.peer).collect())
}

/// Whether a walsender is at work on a tablesync slot, which is inactive all through its COPY. Such a
/// walsender has made the slot, or has its name as application_name.
pub fn is_working_on(slot: &Name) -> bool {
    let is_at_work = |sender: &Sender| {
        sender.peer.pid.is_some() && [sender.peer.application, sender.logical_slot].contains(slot)
    };
    memory().senders.read(|senders| senders.iter().flatten().any(is_at_work))
}

fn update(edit: impl FnOnce(&mut Sender)) {
    if let Some(place) = PLACE.get() {
        memory().senders.write(|senders| senders[place].as_mut().map(edit));
    }
}

pub fn join() {
    let peer = Peer {
        application: client::application_name(),
        slot: Name::default(),
        host: client::address(),
        kind: if client::has_database() { Kind::Subscriber } else { Kind::Other },
        id: None,
        keeps_slots: false,
        pid: Some(process::pid()),
        streaming: false,
        flushed: Lsn::NONE,
    };
    let sender = Sender {
        peer,
        said: Said::default(),
        report: None,
        logical_slot: Name::default(),
        takes_backup: false,
        since: server::now(),
    };
    process::at_exit(leave);
    PLACE.set(memory().senders.write(|senders| {
        // An empty place, or else that of the standby that has been gone the longest.
        let unused =
            senders.iter().enumerate().filter(|(_, old)| old.is_none_or(|old| old.peer.pid.is_none()));
        let (place, _) = unused.min_by_key(|(_, old)| old.map(|old| old.since))?;
        senders[place] = Some(sender);
        Some(place)
    }));
    memory().progress.broadcast();
}

fn leave() {
    let Some(place) = PLACE.take() else { return };
    let left = memory().senders.write(|senders| {
        let sender = senders[place].take()?;
        if matches!(sender.peer.kind, Kind::Standby | Kind::Archiver) {
            let peer = Peer { pid: None, streaming: false, ..sender.peer };
            // One memory of each standby is enough, and the newest is the true one.
            let is_same = |old: &Peer| {
                old.pid.is_none() && (old.application, old.slot) == (peer.application, peer.slot)
            };
            senders.iter_mut().for_each(|old| *old = old.filter(|old| !is_same(&old.peer)));
            senders[place] = Some(Sender { peer, since: server::now(), ..sender });
        }
        Some(sender)
    });
    let names = left
        .filter(|sender| sender.peer.kind == Kind::Subscriber)
        .map(|sender| [sender.peer.application, sender.logical_slot]);
    for slot in names.iter().flatten().filter_map(slots::find) {
        memory().per_slot[slot.index].last_used.set(server::now());
    }
    memory().progress.broadcast();
}

pub fn use_logical_slot(slot: &Slot) {
    update(|sender| sender.logical_slot = slot.name());
}

pub fn start_backup() {
    update(|sender| sender.takes_backup = true);
}

pub fn start_physical(slot: Option<Slot>) {
    let application = client::application_name();
    let has_temporary_slot = slot.is_some_and(|slot| slot.persistency == Persistency::Temporary);
    // pg_basebackup can have any name and slot, but opens this connection while its first one is at work.
    let client = (application, client::address());
    let is_its_backup = |sender: &Sender| {
        sender.takes_backup
            && sender.peer.pid.is_some()
            && (sender.peer.application, sender.peer.host) == client
    };
    IS_BACKUP.set(
        has_temporary_slot || memory().senders.read(|senders| senders.iter().flatten().any(is_its_backup)),
    );
    update(|sender| {
        let slot = slot.map(|slot| slot.name()).unwrap_or_default();
        sender.peer = Peer {
            application,
            slot,
            kind: Kind::Other,
            id: None,
            keeps_slots: false,
            flushed: Lsn::NONE,
            ..sender.peer
        };
        (sender.said, sender.report) = (Said::default(), None);
    });
}

pub fn note_progress(progress: Progress) {
    let kind = match progress {
        Progress { replays: true, .. } => Kind::Standby,
        Progress { flushed: Lsn::NONE, .. } => Kind::Other,
        _ if IS_BACKUP.get() => Kind::Other,
        _ => Kind::Archiver,
    };
    update(|sender| {
        sender.peer = Peer { kind, flushed: progress.flushed, streaming: progress.caught_up, ..sender.peer }
    });
    memory().progress.broadcast();
}

/// `report`: one that has just arrived.
pub fn note_said(said: Said, report: Option<Report>) {
    update(|sender| {
        (sender.peer.id, sender.peer.keeps_slots) = (said.id, said.is_enabled());
        (sender.said, sender.report) = (said, report.or(sender.report));
    });
    memory().progress.broadcast();
}
