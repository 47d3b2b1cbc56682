//! Gathers the tables that each open transaction has changed, until it ends.
//!
//! A record names a file, and this node's catalog knows only the files that it has had. TRUNCATE and rewrites give a table
//! a new one, and both timelines hand out the same numbers. So the owner of each new file is taken from the WAL. A new
//! relation's row in pg_class follows the creation of its file. A relation that only changes its file is the last whose
//! cache entry that command invalidates.
//!
//! A file that is dropped while a transaction which has changed it is still open was a system catalog's, as any other
//! table stays locked. It is forgotten, since pg_class may never have named it.
//!
//! Memory follows the open transactions and the number of relations, and not the length of the WAL.

use std::collections::{BTreeMap, BTreeSet};

use tinyvec::TinyVec;

use super::record::{Class, End, File, Record};
use crate::{Lsn, Timestamp, Xid};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Target {
    Relation(u32),
    File(File),
}

impl Default for Target {
    fn default() -> Target {
        Target::Relation(0)
    }
}

/// A sorted set, which for most transactions takes no allocation.
#[derive(Default)]
struct Targets(TinyVec<[Target; 4]>);

impl Targets {
    fn insert(&mut self, target: Target) {
        if let Err(place) = self.0.binary_search(&target) {
            self.0.insert(place, target);
        }
    }

    fn forget(&mut self, is_gone: impl Fn(File) -> bool) {
        self.0.retain(|&target| !matches!(target, Target::File(file) if is_gone(file)));
    }

    fn add_all(&mut self, other: &Targets) {
        other.0.iter().for_each(|&target| self.insert(target));
    }
}

/// What a transaction has changed. It may also be a catalog, or a TOAST table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Changed {
    /// A file that the WAL which was read has not created.
    File(File),
    /// A relation that it has not created.
    Relation(u32),
    /// A relation that it has created, at that position.
    New(Class, Lsn),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    pub xid: Xid,
    pub at: Timestamp,
    pub database: Option<u32>,
    /// In the database that is followed. One table may be here more than once.
    pub changed: Vec<Changed>,
    /// Whether it was logged below wal_level = logical, so that `database` or `changed` lacks something.
    pub is_terse: bool,
}

/// A relation that has new files.
#[derive(Default)]
struct Owner {
    files: usize,
    created: Option<(Class, Lsn)>,
}

pub struct Changes {
    database: u32,
    /// Has an entry for each transaction or subtransaction that has logged anything.
    open: BTreeMap<u32, Targets>,
    /// The last row's transaction and file, which a bulk load repeats.
    last: (Xid, File),
    /// By transaction or subtransaction, the file that it has just created, and whose owner is yet to show.
    unowned: BTreeMap<u32, File>,
    /// The transactions and subtransactions that have a `Record::Redefined`, which takes wal_level = logical.
    redefining: BTreeSet<u32>,
    new_files: BTreeMap<File, u32>,
    owners: BTreeMap<u32, Owner>,
    /// The files that are older than the first record noted, and have been dropped.
    gone: BTreeSet<File>,
    /// This transaction and all later ones have been seen from their beginning.
    whole_from: Option<Xid>,
}

impl Changes {
    /// Follows the tables of one database.
    pub fn new(database: u32) -> Changes {
        Changes {
            database,
            open: BTreeMap::new(),
            last: Default::default(),
            unowned: BTreeMap::new(),
            redefining: BTreeSet::new(),
            new_files: BTreeMap::new(),
            owners: BTreeMap::new(),
            gone: BTreeSet::new(),
            whole_from: None,
        }
    }

    /// Whether no record of `xid` can lie before those that have been noted.
    pub fn has_all_of(&self, xid: Xid) -> bool {
        self.whole_from.is_some_and(|first| !xid.precedes(first))
    }

    /// No transaction from `first` on has a record before those that are noted.
    pub fn note_unused(&mut self, first: Xid) {
        if !self.has_all_of(first) {
            self.whole_from = Some(first);
        }
    }

    /// Whether [`Changes::note_class`] wants to see the rows that `xid` inserts.
    #[inline]
    pub fn awaits_class(&self, xid: Xid) -> bool {
        self.unowned.contains_key(&xid.0)
    }

    /// Whether it wants that of any transaction.
    pub fn awaits_classes(&self) -> bool {
        !self.unowned.is_empty()
    }

    /// `class` is any inserted row, read as if it were of pg_class. A new relation's OID is its file's number.
    pub fn note_class(&mut self, xid: Xid, lsn: Lsn, class: Class) {
        let Some(&file) = self.unowned.get(&xid.0) else { return };
        if class.oid == file.number && [file.number, 0].contains(&class.file) {
            self.unowned.remove(&xid.0);
            let created = class.rewrites.is_none().then_some((class, lsn));
            self.add_file(file, class.rewrites.unwrap_or(class.oid), created);
        }
    }

    /// A row is inserted, updated or deleted.
    #[inline(always)]
    pub fn note_row(&mut self, xid: Xid, file: File) {
        if self.last != (xid, file) {
            self.last = (xid, file);
            let targets = self.open.entry(xid.0).or_default();
            if file.database == self.database {
                targets.insert(Target::File(file));
            }
        }
    }

    /// Must be shown every other record, in order.
    pub fn note(&mut self, xid: Xid, record: &Record<'_>) {
        if xid != self.last.0 && xid != Xid::NONE && !matches!(record, Record::Commit(_) | Record::Abort(_)) {
            self.open.entry(xid.0).or_default();
        }
        match *record {
            Record::Truncated { database, relations } if database == self.database => {
                relations.iter().for_each(|relation| self.add(xid, Target::Relation(relation)));
            }
            Record::Created(file) if file.database == self.database => _ = self.unowned.insert(xid.0, file),
            Record::Redefined(relation) => {
                self.redefining.insert(xid.0);
                if let Some(file) = self.unowned.remove(&xid.0) {
                    self.add_file(file, relation, None);
                }
            }
            Record::Commit(ref end) | Record::Abort(ref end) => {
                for member in members(xid, end) {
                    self.open.remove(&member);
                    self.unowned.remove(&member);
                    self.redefining.remove(&member);
                }
                self.last = Default::default();
                let database = self.database;
                end.dropped().filter(|file| file.database == database).for_each(|file| self.drop_file(file));
            }
            Record::Running { oldest, next } => {
                // A transaction that a crash has ended has no abort record.
                self.open.retain(|&xid, _| !Xid(xid).precedes(oldest));
                self.unowned.retain(|&xid, _| !Xid(xid).precedes(oldest));
                self.redefining.retain(|&xid| !Xid(xid).precedes(oldest));
                self.note_unused(next);
            }
            Record::Checkpoint { next: Some(next), .. } => self.note_unused(next),
            _ => {}
        }
    }

    /// What a commit record that is yet to be noted commits. None if the transaction has only taken an xid.
    pub fn commit(&self, xid: Xid, end: &End<'_>) -> Option<Commit> {
        let mut logged = members(xid, end).filter_map(|member| self.open.get(&member)).peekable();
        if logged.peek().is_none() && self.has_all_of(end.prepared.unwrap_or(xid)) {
            return None;
        }
        let mut targets = Targets::default();
        logged.for_each(|its| targets.add_all(its));
        let relation = |oid| match self.owners.get(&oid).and_then(|owner| owner.created) {
            Some((class, lsn)) => Changed::New(class, lsn),
            None => Changed::Relation(oid),
        };
        let changed = targets.0.iter().map(|&target| match target {
            Target::File(file) => self.new_files.get(&file).map_or(Changed::File(file), |&oid| relation(oid)),
            Target::Relation(oid) => relation(oid),
        });
        let top = end.prepared.unwrap_or(xid);
        // Below logical, only a commit that has changed the catalog names its database. A TRUNCATE then shows as no more
        // than a file that is dropped, with no word of whose it was.
        let may_hide_truncate = end.dropped().any(|file| file.database == self.database)
            && self.has_all_of(top)
            && !members(xid, end).any(|member| self.redefining.contains(&member));
        Some(Commit {
            xid: top,
            at: end.at,
            database: end.database,
            changed: changed.collect(),
            is_terse: end.database.is_none() || may_hide_truncate,
        })
    }

    /// Adds what was open at the end of the WAL that leads up to the first record noted here.
    pub fn prepend(&mut self, mut earlier: Changes) {
        earlier.open.values_mut().for_each(|targets| targets.forget(|file| self.gone.contains(&file)));
        self.gone.append(&mut earlier.gone);
        earlier.open.iter().for_each(|(&xid, targets)| self.open.entry(xid).or_default().add_all(targets));
        self.redefining.extend(earlier.redefining);
        earlier.unowned.into_iter().for_each(|(xid, file)| _ = self.unowned.entry(xid).or_insert(file));
        for (file, oid) in earlier.new_files {
            if !self.new_files.contains_key(&file) {
                self.add_file(file, oid, earlier.owners.get(&oid).and_then(|owner| owner.created));
            }
        }
        earlier.whole_from.into_iter().for_each(|first| self.note_unused(first));
    }

    fn add(&mut self, xid: Xid, target: Target) {
        self.open.entry(xid.0).or_default().insert(target);
    }

    fn add_file(&mut self, file: File, oid: u32, created: Option<(Class, Lsn)>) {
        self.remove_file(file);
        self.new_files.insert(file, oid);
        let owner = self.owners.entry(oid).or_default();
        *owner = Owner { files: owner.files + 1, created: created.or(owner.created) };
    }

    fn drop_file(&mut self, file: File) {
        self.open.values_mut().for_each(|targets| targets.forget(|changed| changed == file));
        if !self.new_files.contains_key(&file) {
            self.gone.insert(file);
        }
        self.remove_file(file);
    }

    fn remove_file(&mut self, file: File) {
        let Some(oid) = self.new_files.remove(&file) else { return };
        let owner = self.owners.entry(oid).or_default();
        owner.files = owner.files.saturating_sub(1);
        if owner.files == 0 {
            self.owners.remove(&oid);
        }
    }
}

/// The transaction that a record of `xid` ends, and its subtransactions.
fn members(xid: Xid, end: &End<'_>) -> impl Iterator<Item = u32> {
    end.subtransactions.iter().chain([end.prepared.unwrap_or(xid).0])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lost::record::layout::HAS_FILES;

    const FILE: File = File { tablespace: 1663, database: 5, number: 16400 };

    #[test]
    fn nothing_is_kept_of_transactions_that_have_ended_or_died() {
        let mut changes = Changes::new(5);
        for xid in [10, 11, 12, 13] {
            changes.note_row(Xid(xid), FILE);
        }
        changes.note(Xid(11), &Record::Commit(End::default()));
        changes.note(Xid(13), &Record::Abort(End::default()));
        changes.note(Xid::NONE, &Record::Running { oldest: Xid(11), next: Xid(14) });
        assert_eq!(Vec::from_iter(changes.open.into_keys()), [12]);
    }

    #[test]
    fn a_file_that_is_dropped_under_a_transaction_is_not_among_its_changes() {
        let words = [0, 0, HAS_FILES, 1, FILE.tablespace, FILE.database, FILE.number];
        let data = Vec::from_iter(words.into_iter().flat_map(u32::to_ne_bytes));
        let rewrite = End::parse(&data, true, 12).unwrap();
        let table = File { number: 16500, ..FILE };
        let (mut changes, mut earlier) = (Changes::new(5), Changes::new(5));
        for (part, xid) in [(&mut earlier, Xid(10)), (&mut changes, Xid(11))] {
            part.note_row(xid, FILE);
            part.note_row(xid, table);
        }
        changes.note_row(Xid(12), FILE);
        assert_eq!(changes.commit(Xid(12), &rewrite).unwrap().changed, [Changed::File(FILE)]);

        changes.note(Xid(12), &Record::Commit(rewrite));
        changes.prepend(earlier);

        for xid in [Xid(10), Xid(11)] {
            assert_eq!(changes.commit(xid, &End::default()).unwrap().changed, [Changed::File(table)]);
        }
    }

    #[test]
    fn a_transaction_is_whole_only_once_a_record_from_before_it_has_been_seen() {
        let (mut changes, mut earlier) = (Changes::new(5), Changes::new(5));
        assert!(!changes.has_all_of(Xid(20)));
        changes.note(Xid::NONE, &Record::Running { oldest: Xid(10), next: Xid(20) });
        assert!(changes.has_all_of(Xid(20)) && !changes.has_all_of(Xid(10)));

        earlier.note(Xid::NONE, &Record::Running { oldest: Xid(10), next: Xid(10) });
        earlier.note_row(Xid(10), FILE);
        changes.prepend(earlier);
        assert!(changes.has_all_of(Xid(10)));
        assert_eq!(changes.commit(Xid(10), &End::default()).unwrap().changed, [Changed::File(FILE)]);
    }
}
