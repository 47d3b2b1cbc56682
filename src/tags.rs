//! The tag in a slot's folder.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;

use slotguard_model::Name;
use slotguard_model::copy::Tagged;
use slotguard_model::slot::{Custody, SlotId, Tag};
use slotguard_model::stored::Stored;

use crate::error::Fault;
use crate::files;
use crate::pg::log::Message;
use crate::pg::slots::{self, Slot};
use crate::pg::{server, wal};
use crate::shared::shared;

const TAG_LIMIT: usize = 64 << 10;

pub fn folder(slot: &Name) -> PathBuf {
    Path::new("pg_replslot").join(slot.to_string())
}

fn path(slot: &Name) -> PathBuf {
    folder(slot).join("slotguard.tag")
}

/// The error is for a tag that is there, and says what is wrong with it.
fn load(slot: &Name) -> Result<Result<Option<Tag>, String>, Fault> {
    let bytes = files::read(&path(slot), TAG_LIMIT)?;
    Ok(bytes.map(|bytes| Tag::from_file(&bytes)).transpose().map_err(|why| why.to_string()))
}

pub fn read(slot: &Name) -> Tagged {
    match load(slot) {
        Ok(Ok(Some(tag))) => Tagged::Yes(tag),
        Ok(Ok(None)) => Tagged::No,
        Ok(Err(_)) => Tagged::Damaged,
        // Opening fails when file descriptors have run out, even if there is no file.
        Err(_) if matches!(path(slot).try_exists(), Ok(false)) => Tagged::No,
        Err(fault) => Tagged::Unreadable(fault.to_string()),
    }
}

/// Makes `tag` that of a slot which this node records as the primary.
pub fn take_into_custody(tag: &mut Tag, slot: &Slot) {
    let timeline = wal::timeline();
    if !matches!(tag.custody, Custody::Recorded { timeline: recorded, .. } if recorded == timeline) {
        tag.fork = tag.open_fork(slot.state.confirmed, &wal::history(timeline));
        tag.custody = Custody::Recorded { timeline, since: wal::end() };
    }
}

/// Changes the slot's tag, or a new one with a new identity if it has none. Does nothing if the slot
/// is gone.
pub fn update(slot: &Slot, edit: impl FnOnce(&mut Tag)) -> Result<(), Fault> {
    let locks = &shared().tag_locks;
    let _writer = locks[slot.index % locks.len()].exclusive();
    let _frozen = slots::freeze();
    if slots::reread(slot).is_none() {
        return Ok(());
    }
    let (name, path) = (slot.name(), path(&slot.name()));
    let loaded = load(&name)?;
    let old = loaded.clone().ok().flatten();
    let mut new = match old.clone() {
        Some(tag) => tag,
        None => {
            let id = server::random().ok_or_else(|| Fault::new("could not generate a random number"))?;
            Tag::new(SlotId(id), server::system_id())
        }
    };
    edit(&mut new);
    if old.as_ref() != Some(&new) {
        let written = files::replace("tag", &path, &new.to_file().map_err(Fault::new)?);
        shared().seats[slot.index].touched.store(true, SeqCst);
        written?;
    }
    if let Err(why) = loaded {
        Message::new(format!("slotguard has rebuilt the tag of replication slot \"{name}\""))
            .detail(format!("The file \"{}\" could not be used: {why}.", path.display()))
            .hint("On a primary, call slotguard.enable_failover() or disable_failover() again if the slot had been given either.")
            .warning();
    }
    Ok(())
}
