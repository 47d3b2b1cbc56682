//! The bytes of records and files, in every released version. docs/formats.md describes them.
//!
//! A record is a version and the value. A file is a magic number, a version, the value and a checksum.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::fork::Fork;
use crate::lease::{LeaseFile, Membership};
use crate::logged::ConfirmedTimes;
use crate::record::{Entry, Hold, Protection, RECORD_LIMIT, Record, Snapshot, Unreadable, VERSION};
use crate::replayed::FollowerState;
use crate::slot::{SlotId, SlotState};
use crate::tag::Tag;
use crate::{Lsn, Name, Timeline, Timestamp, Xid, format1};

/// The largest file that is written or read.
pub const FILE_LIMIT: usize = RECORD_LIMIT;

/// Reads a version and the value that follows it. `New` is that value in this format, and `Old` in format 1.
fn read<T, New: DeserializeOwned + Into<T>, Old: DeserializeOwned + Into<T>>(
    bytes: &[u8],
) -> Result<T, Unreadable> {
    fn whole<T: DeserializeOwned>(body: &[u8]) -> Result<T, Unreadable> {
        match postcard::take_from_bytes(body) {
            Ok((value, [])) => Ok(value),
            _ => Err(Unreadable::Damaged),
        }
    }
    match bytes {
        [VERSION, body @ ..] => whole::<New>(body).map(New::into),
        [format1::VERSION, body @ ..] => whole::<Old>(body).map(Old::into),
        [version, ..] => Err(Unreadable::UnknownVersion(*version)),
        [] => Err(Unreadable::Damaged),
    }
}

/// A [`Record`] as the WAL has it. `peek.rs` reads these fields by their order.
#[derive(Serialize, Deserialize)]
struct PackedRecord<'a> {
    horizon: Xid,
    timeline: Timeline,
    at: Timestamp,
    protection: Protection,
    whole: bool,
    slots: Vec<PackedEntry>,
    dropped: Vec<Name>,
    snapshots: Cow<'a, [Snapshot]>,
    membership: Option<Membership>,
}

/// An [`Entry`] within a record. Most records only move one slot, so each byte here is paid for at every confirmation.
#[derive(Serialize, Deserialize)]
pub(crate) struct PackedEntry {
    id: SlotId,
    state: SlotState,
    /// `MARKED` and `PLUGIN_BY_ROLE`.
    flags: u8,
    fork: Option<Fork>,
    snapshot: Option<Lsn>,
    held: Option<Hold>,
    confirmed_at: PackedTime,
}

const MARKED: u8 = 1;
const PLUGIN_BY_ROLE: u8 = 2;

#[derive(Serialize, Deserialize)]
enum PackedTime {
    Unknown,
    SameAsRecord,
    At(Timestamp),
}

impl PackedEntry {
    /// `at` is the time of the record.
    pub(crate) fn unpack(self, at: Timestamp) -> Entry {
        let PackedEntry { id, state, flags, fork, snapshot, held, confirmed_at } = self;
        let (marked, plugin_by_role) = (flags & MARKED != 0, flags & PLUGIN_BY_ROLE != 0);
        let confirmed_at = match confirmed_at {
            PackedTime::Unknown => None,
            PackedTime::SameAsRecord => Some(at),
            PackedTime::At(time) => Some(time),
        };
        Entry { id, state, marked, fork, snapshot, plugin_by_role, held, confirmed_at }
    }
}

impl<'a> From<&'a Record> for PackedRecord<'a> {
    fn from(record: &'a Record) -> PackedRecord<'a> {
        let Record { horizon, timeline, at, protection, whole, .. } = *record;
        let pack = |entry: &Entry| {
            let Entry { id, state, marked, fork, snapshot, plugin_by_role, held, confirmed_at } = *entry;
            let flags = (u8::from(marked) * MARKED) | (u8::from(plugin_by_role) * PLUGIN_BY_ROLE);
            let confirmed_at = match confirmed_at {
                None => PackedTime::Unknown,
                Some(time) if time == at => PackedTime::SameAsRecord,
                Some(time) => PackedTime::At(time),
            };
            PackedEntry { id, state, flags, fork, snapshot, held, confirmed_at }
        };
        PackedRecord {
            horizon,
            timeline,
            at,
            protection,
            whole,
            slots: record.slots.iter().map(pack).collect(),
            dropped: record.dropped.clone(),
            snapshots: Cow::Borrowed(&record.snapshots),
            membership: record.membership.clone(),
        }
    }
}

impl From<PackedRecord<'_>> for Record {
    fn from(packed: PackedRecord<'_>) -> Record {
        let PackedRecord { horizon, timeline, at, protection, whole, slots, dropped, snapshots, membership } =
            packed;
        let (slots, snapshots) =
            (slots.into_iter().map(|entry| entry.unpack(at)).collect(), snapshots.into_owned());
        Record { horizon, timeline, at, protection, whole, slots, dropped, snapshots, membership }
    }
}

impl Record {
    pub fn encode(&self) -> Result<Vec<u8>, Unreadable> {
        let bytes =
            postcard::to_extend(&PackedRecord::from(self), vec![VERSION]).map_err(|_| Unreadable::Damaged)?;
        if bytes.len() > RECORD_LIMIT { Err(Unreadable::TooLarge) } else { Ok(bytes) }
    }

    pub fn decode(bytes: &[u8]) -> Result<Record, Unreadable> {
        if bytes.len() > RECORD_LIMIT {
            return Err(Unreadable::TooLarge);
        }
        // The name becomes part of a path, so it must be one that the server would accept.
        let is_sound = |entry: &Entry| entry.state.is_logical() && entry.state.name.suits_a_slot();
        let record = read::<Record, PackedRecord<'_>, format1::Record>(bytes)?;
        if record.slots.iter().all(is_sound) { Ok(record) } else { Err(Unreadable::Damaged) }
    }

    /// The `horizon` of an encoded record. Replay calls this, so it neither allocates nor panics.
    pub fn peek_horizon(bytes: &[u8]) -> Option<Xid> {
        match bytes {
            [format1::VERSION | VERSION, body @ ..] if bytes.len() <= RECORD_LIMIT => {
                postcard::from_bytes(body).ok()
            }
            _ => None,
        }
    }
}

/// A value that is kept in a file of its own.
pub trait Stored: Serialize + DeserializeOwned {
    const MAGIC: [u8; 4];

    /// Reads the version and the value.
    fn from_body(body: &[u8]) -> Result<Self, Unreadable>;

    fn to_file(&self) -> Result<Vec<u8>, Unreadable> {
        let head = [&Self::MAGIC[..], &[VERSION]].concat();
        let mut bytes = postcard::to_extend(self, head).map_err(|_| Unreadable::Damaged)?;
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        if bytes.len() > FILE_LIMIT { Err(Unreadable::TooLarge) } else { Ok(bytes) }
    }

    fn from_file(bytes: &[u8]) -> Result<Self, Unreadable> {
        if bytes.len() > FILE_LIMIT {
            return Err(Unreadable::TooLarge);
        }
        let (summed, sum) = bytes.split_last_chunk().ok_or(Unreadable::Damaged)?;
        if crc32fast::hash(summed) != u32::from_le_bytes(*sum) {
            return Err(Unreadable::Damaged);
        }
        Self::from_body(summed.strip_prefix(&Self::MAGIC).ok_or(Unreadable::Damaged)?)
    }
}

impl Stored for LeaseFile {
    const MAGIC: [u8; 4] = *b"SGls";

    /// The release that wrote format 1 had no such file.
    fn from_body(body: &[u8]) -> Result<LeaseFile, Unreadable> {
        read::<Self, Self, LeaseFile>(body)
    }
}

impl Stored for ConfirmedTimes {
    const MAGIC: [u8; 4] = *b"SGtm";

    /// The release that wrote format 1 had no such file.
    fn from_body(body: &[u8]) -> Result<ConfirmedTimes, Unreadable> {
        read::<Self, Self, Self>(body)
    }
}

impl Stored for Tag {
    const MAGIC: [u8; 4] = *b"SGtg";

    fn from_body(body: &[u8]) -> Result<Tag, Unreadable> {
        read::<Self, Self, format1::Tag>(body)
    }
}

impl Stored for FollowerState {
    const MAGIC: [u8; 4] = *b"SGst";

    fn from_body(body: &[u8]) -> Result<FollowerState, Unreadable> {
        read::<Self, Self, format1::FollowerState>(body)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::replayed::ReplayedSlots;
    use crate::testing::{entry, record, seeded};

    fn follower() -> FollowerState {
        let mut replayed = ReplayedSlots::default();
        replayed.apply(record(true, vec![entry("s", 10, 20)]), Lsn(30), Lsn(40));
        FollowerState {
            position: Lsn(50),
            kept_from: Lsn(10),
            replayed,
            system_id: Some(7),
            copies: vec!["s".into()],
        }
    }

    #[test]
    fn a_file_comes_back_as_it_was_written() {
        assert_eq!(FollowerState::from_file(&follower().to_file().unwrap()), Ok(follower()));
    }

    #[test]
    fn any_flipped_bit_or_missing_tail_is_noticed() {
        let bytes = follower().to_file().unwrap();
        for at in 0..bytes.len() {
            assert_eq!(FollowerState::from_file(&bytes[..at]), Err(Unreadable::Damaged));
            for bit in 0..8 {
                let mut flipped = bytes.clone();
                flipped[at] ^= 1 << bit;
                assert_eq!(FollowerState::from_file(&flipped), Err(Unreadable::Damaged));
            }
        }
    }

    #[test]
    fn one_kind_of_file_is_not_read_as_the_other() {
        let tag = Tag::new(SlotId(1), 2).to_file().unwrap();
        assert_eq!(FollowerState::from_file(&tag), Err(Unreadable::Damaged));
    }

    #[test]
    fn a_record_comes_back_as_it_was_written() {
        let mut written = record(true, vec![entry("a", 10, 20), entry("b", 30, 40)]);
        written.snapshots.push(Snapshot { lsn: Lsn(10), bytes: vec![1, 2, 3] });
        written.dropped.push("c".into());
        let bytes = written.encode().unwrap();
        assert_eq!(Record::decode(&bytes), Ok(written));
        assert_eq!(Record::peek_horizon(&bytes), Some(Xid(700)));
    }

    #[test]
    fn a_time_takes_room_only_where_it_is_not_the_records_own() {
        let size = |confirmed_at, marked| {
            let entry = Entry { confirmed_at, marked, plugin_by_role: !marked, ..entry("a", 10, 20) };
            let written = Record { at: Timestamp(1 << 50), ..record(false, vec![entry]) };
            let bytes = written.encode().unwrap();
            assert_eq!(Record::decode(&bytes), Ok(written));
            bytes.len()
        };
        assert_eq!(size(Some(Timestamp(1 << 50)), true), size(None, false));
        assert_eq!(size(Some(Timestamp(1 << 49)), true), size(None, false) + 8);
    }

    #[test]
    fn another_version_is_named_and_not_guessed_at() {
        let mut bytes = record(true, vec![]).encode().unwrap();
        bytes[0] = 3;
        assert_eq!(Record::decode(&bytes), Err(Unreadable::UnknownVersion(3)));
        assert_eq!(Record::peek_horizon(&bytes), None);
    }

    #[test]
    fn a_cut_or_lengthened_record_is_damaged() {
        let bytes = record(true, vec![entry("a", 10, 20)]).encode().unwrap();
        for length in 0..bytes.len() {
            assert_eq!(Record::decode(&bytes[..length]), Err(Unreadable::Damaged));
        }
        assert_eq!(Record::decode(&[&bytes[..], &[0]].concat()), Err(Unreadable::Damaged));
    }

    #[test]
    fn a_name_that_could_leave_the_slot_folder_is_refused() {
        let bytes = record(true, vec![entry("../base", 10, 20)]).encode().unwrap();
        assert_eq!(Record::decode(&bytes), Err(Unreadable::Damaged));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn whatever_decodes_agrees_with_its_peeked_horizon(at in 0usize..40, byte: u8) {
            let mut bytes = record(false, vec![entry("a_slot_of_some_length", 10, 20)]).encode().unwrap();
            bytes[at] = byte;
            if let Ok(decoded) = Record::decode(&bytes) {
                prop_assert_eq!(Record::peek_horizon(&bytes), Some(decoded.horizon));
            }
        }
    }
}
