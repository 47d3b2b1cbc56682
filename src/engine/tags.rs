//! Reading and writing the tag in a slot's folder.

use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

use slotguard_model::Name;
use slotguard_model::record::Unreadable;
use slotguard_model::slot::{Slot, SlotId};
use slotguard_model::stored::Stored;
use slotguard_model::tag::{Tag, TagKind, Tagged};

use crate::files;
use crate::world::{Fault, LogLine, World};

const TAG_LIMIT: usize = 64 << 10;

pub fn path(slot: &Name) -> PathBuf {
    files::slot_folder(slot).join("slotguard.tag")
}

/// The inner error is for a file that is there, but is no tag.
///
/// A promotion writes nothing before a ready copy's consumer may start. So until the copy's tag is next
/// written, the fork that it has come through is known only in shared memory, and is filled in here.
fn load(world: &dyn World, slot: &Name) -> Result<Result<Option<Tag>, Unreadable>, Fault> {
    let with_fork = |mut tag: Tag| {
        if tag.kind == TagKind::Copy {
            tag.fork = tag.fork.or(world.shared().takeover.fork());
        }
        tag
    };
    let bytes = files::read(world, &path(slot), TAG_LIMIT)?;
    Ok(bytes.map(|bytes| Tag::from_file(&bytes).map(with_fork)).transpose())
}

pub fn read(world: &dyn World, slot: &Name) -> Tagged {
    match load(world, slot) {
        Ok(Ok(Some(tag))) => Tagged::Yes(Box::new(tag)),
        Ok(Ok(None)) => Tagged::No,
        Ok(Err(_)) => Tagged::Damaged,
        // Opening fails when file descriptors have run out, even if there is no file.
        Err(_) if matches!(world.file_exists(&path(slot)), Ok(false)) => Tagged::No,
        Err(fault) => Tagged::Unreadable(fault.to_string()),
    }
}

/// Makes `tag` that of a slot which this node records as the primary.
pub fn mark_recorded(world: &dyn World, tag: &mut Tag, slot: &Slot) {
    let timeline = world.timeline();
    if !tag.is_recorded_on(timeline) {
        tag.fork = tag.open_fork(slot.state.confirmed, &world.history());
        let has_been_recorded = tag.is_recorded();
        tag.unconfirmed.take_if(|_| has_been_recorded);
        tag.kind = TagKind::Recorded { timeline, since: world.end_of_wal() };
    }
}

/// [`update`], for a tag that may have come through a promotion. It is [`mark_recorded`] first, unless no record names it.
pub fn adopt(world: &dyn World, slot: &Slot, edit: impl FnOnce(&mut Tag)) -> Result<(), Fault> {
    // A copy is saved lazily, and so may be on disk in a state whose catalog is gone. Replay and the takeover make up
    // for that only while its tag says that it is a copy.
    let may_be_inherited = match read(world, &slot.name()) {
        Tagged::Yes(tag) => tag.is_recorded() && !tag.is_recorded_on(world.timeline()),
        Tagged::Unreadable(_) => true,
        Tagged::No | Tagged::Damaged => false,
    };
    if may_be_inherited {
        world.save_slot(slot)?;
    }
    update(world, slot, |tag| {
        if tag.is_recorded() {
            mark_recorded(world, tag, slot);
        }
        edit(tag);
    })
}

/// Changes the slot's tag, or a new one with a new identity if it has none. Does nothing if the slot
/// is gone.
pub fn update(world: &dyn World, slot: &Slot, edit: impl FnOnce(&mut Tag)) -> Result<(), Fault> {
    let _writer = world.lock_tag(slot);
    let _frozen = world.freeze_slots();
    if world.reread_slot(slot).is_none() {
        return Ok(());
    }
    let (name, path) = (slot.name(), path(&slot.name()));
    let loaded = load(world, &name)?;
    let old = loaded.clone().ok().flatten();
    let mut new = match old.clone() {
        Some(tag) => tag,
        None if world.skips("identity") => Tag::new(SlotId(1), world.system_id()),
        None => Tag::new(SlotId(world.random()?), world.system_id()),
    };
    edit(&mut new);
    if old.as_ref() != Some(&new) {
        let written = files::replace("tag", world, &path, &new.to_file().map_err(Fault::new)?);
        world.per_slot()[slot.index].tag_version.fetch_add(1, SeqCst);
        written?;
    }
    if let Err(why) = loaded {
        world.log(
            LogLine::warning(format!("slotguard has rebuilt the tag of replication slot \"{name}\""))
                .detail(format!("The file \"{}\" could not be used: {why}.", path.display()))
                .hint("On a primary, call slotguard.enable_failover() or disable_failover() again if the slot had been given either."),
        );
    }
    Ok(())
}
