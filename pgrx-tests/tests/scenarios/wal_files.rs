//! Steps for scenarios about WAL files: making a slot lag, letting it move on, and archives.

use std::fs;
use std::path::{Path, PathBuf};

use slotguard_tests::{Cluster, Node, NodeBuilder, wait_until};

/// Ends the current segment, and returns its file's name.
#[track_caller]
pub fn switch_segment(primary: &Node) -> String {
    primary.flush_wal();
    primary.get("select pg_walfile_name(pg_switch_wal() - 1)")
}

/// Writes each key into a segment of its own, and returns the names of those.
#[track_caller]
pub fn write_segments(primary: &Node, keys: impl IntoIterator<Item = i64>) -> Vec<String> {
    let write = |key| {
        primary.write([key]);
        switch_segment(primary)
    };
    keys.into_iter().map(write).collect()
}

/// Creates the slot `s`, and leaves it four segments behind with the keys 1 to 4. Returns the
/// segments' names.
#[track_caller]
pub fn lagging_slot(primary: &Node) -> Vec<String> {
    primary.create_slot("s");
    write_segments(primary, 1..=4)
}

/// Consumes until the slot needs none of the WAL written so far. Returns the keys.
#[track_caller]
pub fn move_on(primary: &Node, slot: &str) -> Vec<i64> {
    let (end, mut keys) = (primary.flush_wal(), Vec::new());
    wait_until(&format!("{slot} restarts at {end} or later"), || {
        primary.running_xacts();
        keys.extend(primary.consume(slot));
        primary.slot(slot).restart_lsn >= Some(end)
    });
    keys
}

pub fn file_names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = entries.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// The WAL segments in the node's pg_wal, oldest first.
pub fn segment_names(node: &Node) -> Vec<String> {
    let is_segment = |name: &String| name.len() == 24 && name.chars().all(|c| c.is_ascii_hexdigit());
    file_names(&node.data().join("pg_wal")).into_iter().filter(is_segment).collect()
}

/// Does what an operator does with a dead primary's disk: copies the segments that are older than any of
/// the other node's. Each arrives by rename, so that no reader sees half a file.
#[track_caller]
pub fn copy_older_wal(from: &Node, to: &Node) {
    let (oldest, folder) = (segment_names(to).remove(0), to.data().join("pg_wal"));
    for name in segment_names(from).iter().rev().filter(|name| name[8..] < oldest[8..]) {
        to.write_file("pg_wal/incoming", fs::read(from.data().join("pg_wal").join(name)).unwrap());
        fs::rename(folder.join("incoming"), folder.join(name)).unwrap();
    }
}

pub fn has_segment(node: &Node, name: &str) -> bool {
    node.data().join("pg_wal").join(name).exists()
}

pub fn has_partial_file(node: &Node) -> bool {
    file_names(&node.data().join("pg_wal")).iter().any(|name| name.starts_with("xlogtemp.slotguard"))
}

/// Waits until the standby lets go of a segment, which shows that nothing there holds it.
#[track_caller]
pub fn wait_segment_removed(standby: &Node, primary: &Node, name: &str) {
    wait_until(&format!("{} has removed {name}", standby.name()), || {
        primary.flush_wal();
        standby.restartpoint(primary);
        !has_segment(standby, name)
    });
}

#[track_caller]
pub fn bytes_fetched(standby: &Node) -> u64 {
    standby.get("select bytes_fetched from slotguard.stats")
}

pub struct Archive(pub PathBuf);

impl Archive {
    pub fn new(cluster: &Cluster, name: &str) -> Archive {
        Archive(cluster.make_folder(name))
    }

    /// By rename, so that no restore reads half a file.
    pub fn archive_command(&self) -> String {
        format!("cp %p {0}/part && mv {0}/part {0}/%f", self.0.display())
    }

    pub fn restore_command(&self) -> String {
        format!("cp {}/%f %p 2>/dev/null", self.0.display())
    }

    /// A running primary that archives here.
    #[track_caller]
    pub fn primary(&self, cluster: &Cluster, name: &str) -> Node {
        cluster.node(name).set("archive_mode", "on").set("archive_command", &self.archive_command()).start()
    }

    /// A base backup that restores from here, and archives nothing.
    pub fn backup<'a>(&self, cluster: &'a Cluster, name: &str, source: &Node) -> NodeBuilder<'a> {
        let node = cluster.node(name).backup_of(source);
        node.set("archive_mode", "off").set("restore_command", &self.restore_command())
    }

    /// A standby that has only the archive, and has not been started.
    #[track_caller]
    pub fn standby(&self, cluster: &Cluster, name: &str, source: &Node) -> Node {
        let node = self.backup(cluster, name, source).create();
        node.write_file("standby.signal", "");
        node
    }

    /// Waits until all that the primary has written is here, its slots as they are now included.
    #[track_caller]
    pub fn fill(&self, primary: &Node) {
        primary.sql("select slotguard.sync()");
        self.wait_for(&switch_segment(primary));
    }

    #[track_caller]
    pub fn wait_for(&self, name: &str) {
        wait_until(&format!("{name} is archived"), || self.0.join(name).exists());
    }
}
