//! The decoding snapshots that a record carries.
//!
//! Decoding starts at restart_lsn by restoring the snapshot that was saved there. Without that file it
//! builds one from later records, and silently skips whatever commits meanwhile.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use slotguard_model::Lsn;
use slotguard_model::record::{RECORD_LIMIT, SNAPSHOT_LIMIT, Snapshot};
use slotguard_model::slot::SlotState;

use crate::error::Fault;
use crate::pg::slots::{self, Slot};
use crate::{failpoint, files};

pub enum Shipped {
    /// The slot's first snapshot, if it has any.
    Yes(Option<Lsn>),
    /// The slot has moved on since it was read, and a checkpoint may have removed the file.
    Overtaken,
}

#[derive(Default)]
pub struct Cargo {
    files: BTreeMap<Lsn, Vec<u8>>,
    size: usize,
    listing: Option<BTreeSet<Lsn>>,
}

impl Cargo {
    /// Adds the snapshot that decoding from `state`, a state of `slot`, would restore.
    pub fn add(&mut self, state: &SlotState, slot: &Slot) -> Result<Shipped, Fault> {
        if failpoint::skips("snapshot_shipping") {
            return Ok(Shipped::Yes(None));
        }
        if self.load(state.restart)? {
            return Ok(Shipped::Yes(Some(state.restart)));
        }
        // A slot that has not moved since its creation has no file at restart_lsn. Decoding takes the
        // first one that it comes to, if it has not built its own by then.
        let first =
            self.listing()?.range(state.restart..).next().copied().filter(|&lsn| lsn <= state.confirmed);
        let loaded = first.map_or(Ok(true), |lsn| self.load(lsn))?;
        let unmoved =
            slots::reread(slot).is_some_and(|now| now.state.restart == state.restart && now.state.is_valid());
        Ok(if loaded && unmoved { Shipped::Yes(first) } else { Shipped::Overtaken })
    }

    pub fn into_snapshots(self) -> Vec<Snapshot> {
        self.files.into_iter().map(|(lsn, bytes)| Snapshot { lsn, bytes }).collect()
    }

    fn load(&mut self, lsn: Lsn) -> Result<bool, Fault> {
        if self.files.contains_key(&lsn) {
            return Ok(true);
        }
        failpoint::pass("snapshot_read")?;
        let path = files::snapshot_path(lsn);
        let Some(bytes) = files::read(&path, SNAPSHOT_LIMIT)? else { return Ok(false) };
        if bytes.len() > SNAPSHOT_LIMIT || self.size + bytes.len() > RECORD_LIMIT / 2 {
            let limits = format!(
                "a snapshot may have {} MB, and all together {} MB",
                SNAPSHOT_LIMIT >> 20,
                RECORD_LIMIT >> 21
            );
            return Err(Fault::file("ship", &path, limits));
        }
        self.size += bytes.len();
        self.files.insert(lsn, bytes);
        Ok(true)
    }

    fn listing(&mut self) -> Result<&BTreeSet<Lsn>, Fault> {
        if self.listing.is_none() {
            let folder = Path::new(files::SNAPSHOTS);
            let entries = folder.read_dir().and_then(Iterator::collect::<Result<Vec<_>, _>>);
            let entries = entries.map_err(|error| Fault::file("list", folder, error))?;
            self.listing =
                Some(entries.iter().filter_map(|entry| position(entry.file_name().to_str()?)).collect());
        }
        Ok(self.listing.get_or_insert_default())
    }
}

fn position(file_name: &str) -> Option<Lsn> {
    let (high, low) = file_name.strip_suffix(".snap")?.split_once('-')?;
    Some(Lsn::from_halves(u32::from_str_radix(high, 16).ok()?, u32::from_str_radix(low, 16).ok()?))
}
