//! A message of a claim survives a round trip, and replay finds in a record what a whole decoding does.

#![no_main]

use slotguard_model::Lsn;
use slotguard_model::claim::{self, Message};
use slotguard_model::peek::{self, Mention};
use slotguard_model::record::Record;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(message @ Message::Grant(grant)) = Message::decode(bytes) {
        assert_eq!(Message::decode(&grant.encode()), Some(message));
    }
    let command = claim::command(&"s".into(), Lsn(1), bytes);
    let options = command
        .strip_prefix(b"START_REPLICATION SLOT \"s\" LOGICAL 0/1 ")
        .expect("the slot and the start stay");
    assert!(bytes.ends_with(options) && options.first().is_none_or(|&byte| byte == b'('));

    peek::mention(bytes, &"s".into());
    let Ok(record) = Record::decode(bytes) else { return };
    let written = record.encode().expect("what was read can be written");
    for entry in &record.slots {
        let first = record.slots.iter().find(|it| it.state.name == entry.state.name);
        assert_eq!(Some(peek::mention(&written, &entry.state.name)), first.copied().map(Mention::Entry));
    }
});
