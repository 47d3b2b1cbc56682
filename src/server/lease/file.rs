//! The lease's two files: the token that is part of this node's identity, and the [`LeaseFile`].
//!
//! The postmaster reads both before recovery begins, and its children inherit what it has found.

use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use slotguard_engine::files;
use slotguard_engine::lease::identity::Identity;
use slotguard_engine::lease::promotion::{self, Start};
use slotguard_engine::world::Fault;
use slotguard_model::Moment;
use slotguard_model::lease::{DirectoryId, LeaseFile, Membership, NodeId, Role};
use slotguard_model::stored::{FILE_LIMIT, Stored};
use slotguard_pg::log::Message;
use slotguard_pg::{reader, server, wal};

use crate::server::node::{NODE, catch};

/// Unlike a slot's folder, pg_logical is in base backups, and so a restore knows of the primary's barrier.
const LEASE: &str = "pg_logical/slotguard.lease";
const TOKEN: &str = "pg_logical/slotguard.token";
const BOOT_ID: &str = "/proc/sys/kernel/random/boot_id";

/// Tests take the lease's rules out in the simulator alone: a failpoint reads a file, and would do so under a lock.
pub fn skips_nothing(_rule: &str) -> bool {
    false
}

#[derive(Clone)]
pub struct AtStart {
    pub at: Moment,
    pub id: NodeId,
    directory: DirectoryId,
    /// An error if the file could not be read.
    pub file: Result<Option<LeaseFile>, ()>,
}

thread_local! {
    static AT_START: RefCell<Option<AtStart>> = const { RefCell::new(None) };
}

pub fn at_start() -> AtStart {
    AT_START.with_borrow(Clone::clone).expect("the postmaster has read the lease's files")
}

/// Runs in the postmaster, each time before it starts the startup process. No failure stops the server.
pub fn prepare() {
    let is_archive_recovery = NODE.shared().replay.is_archive_recovery.get();
    let is_backup = Path::new("backup_label").exists();
    let identity = identify(is_backup).unwrap_or_else(|fault| {
        warn(&fault, "After a restart, a primary takes this standby for another, and waits for the old one.");
        let token = server::random().unwrap_or(server::monotonic().0);
        Identity { token, inode: 0, device: 0, boot: Vec::new() }
    });
    let (id, directory) = (identity.node(&skips_nothing), identity.directory());
    let start = Start { directory, is_archive_recovery, is_backup };
    let file = read().map(|before| note_start(before, start)).map_err(|fault| {
        warn(&fault, "Without a lease, this node is in doubt once it is a primary.");
    });
    AT_START.set(Some(AtStart { at: NODE.now(), id, directory, file }));
}

fn warn(fault: &Fault, consequence: &str) {
    Message::new(format!("slotguard: {fault}")).detail(consequence).warning();
}

/// A base backup has the token of its source, and must not keep it.
fn identify(is_backup: bool) -> Result<Identity, Fault> {
    let (path, folder, boot) = (Path::new(TOKEN), Path::new("."), Path::new(BOOT_ID));
    let stored = files::read(NODE, path, size_of::<u64>())?.and_then(|bytes| bytes.try_into().ok());
    let token = match stored.filter(|_| !is_backup) {
        Some(bytes) => u64::from_le_bytes(bytes),
        None => {
            let token = NODE.random()?;
            files::replace("lease", NODE, path, &token.to_le_bytes())?;
            token
        }
    };
    let metadata = fs::metadata(folder).map_err(|error| Fault::file("stat", folder, error))?;
    let boot = fs::read(boot).map_err(|error| Fault::file("read", boot, error))?;
    Ok(Identity { token, inode: metadata.ino(), device: metadata.dev(), boot })
}

/// None if there is no file of this cluster's.
fn read() -> Result<Option<LeaseFile>, Fault> {
    let path = Path::new(LEASE);
    let Some(bytes) = files::read(NODE, path, FILE_LIMIT)? else { return Ok(None) };
    let file = LeaseFile::from_file(&bytes).map_err(|why| Fault::file("read", path, why))?;
    Ok((file.system_id == server::system_id()).then_some(file))
}

fn note_start(before: Option<LeaseFile>, start: Start) -> Option<LeaseFile> {
    let old_role = before.as_ref().map(|file| file.role);
    // Nothing is known of the last primary's WAL on a restored snapshot, or once a later timeline has been seen.
    let is_restore = start.is_archive_recovery && !Path::new("standby.signal").exists();
    let wal_end = |timeline: slotguard_model::Timeline| {
        let is_superseded = Path::new(&format!("pg_wal/{:08X}.history", timeline.0 + 1)).exists();
        catch(|| Ok(reader::end_in_pg_wal(timeline))).ok()?.filter(|_| !is_restore && !is_superseded)
    };
    let role = promotion::role_at_start(old_role, start, wal_end, &skips_nothing)?;
    let membership = before.and_then(|file| file.membership);
    let file = LeaseFile { system_id: server::system_id(), role, membership };
    if old_role != Some(role)
        && let Err(fault) = write(&file)
    {
        warn(&fault, "If this node is next started as a primary, it may not know that it has failed over.");
    }
    Some(file)
}

/// Makes the file say that this node is the primary, with this membership.
pub fn store(membership: &Membership) -> Result<(), Fault> {
    let role = Role::Primary { timeline: wal::timeline(), directory: at_start().directory };
    write(&LeaseFile { system_id: server::system_id(), role, membership: Some(membership.clone()) })
}

fn write(file: &LeaseFile) -> Result<(), Fault> {
    let path = Path::new(LEASE);
    files::replace("lease", NODE, path, &file.to_file().map_err(|why| Fault::file("write", path, why))?)
}
