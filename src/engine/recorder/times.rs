//! Keeps each slot's `confirmed_at` through a restart of the server or the worker, which replays no record.
//!
//! The file lies in the pin's folder, and goes with the pin. Nothing but `status.confirmed_at` depends on it, and
//! after a crash the WAL has the same times, so it is never synced.

use std::path::PathBuf;

use slotguard_model::logged::ConfirmedTimes;
use slotguard_model::slot::PIN;
use slotguard_model::stored::{FILE_LIMIT, Stored};

use crate::files;
use crate::world::{Fault, World};

fn path() -> PathBuf {
    files::slot_folder(&PIN).join("slotguard.times")
}

/// Empty if the file is missing, or a crash has left it unfinished.
pub fn load(world: &dyn World) -> ConfirmedTimes {
    let bytes = files::read(world, &path(), FILE_LIMIT).inspect_err(|fault| world.report(fault));
    bytes.ok().flatten().and_then(|bytes| ConfirmedTimes::from_file(&bytes).ok()).unwrap_or_default()
}

pub fn save(world: &dyn World, times: &ConfirmedTimes) {
    let (path, _frozen) = (path(), world.freeze_slots());
    if !world.find_slot(&PIN).is_some_and(|slot| slot.is_pin()) {
        return;
    }
    let written = times.to_file().map_err(Fault::new).and_then(|bytes| {
        files::remove_unsynced(world, &path)?;
        world.append_to_file(&path, &bytes).map_err(|error| Fault::file("write", &path, error))
    });
    let _ = written.inspect_err(|fault| world.report(fault));
}
