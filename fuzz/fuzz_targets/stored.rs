//! Whatever is read as a state file or a tag survives a round trip.

#![no_main]

use std::fmt::Debug;

use slotguard_model::Timeline;
use slotguard_model::lease::LeaseFile;
use slotguard_model::replayed::FollowerState;
use slotguard_model::stored::Stored;
use slotguard_model::tag::Tag;

fn read<T: Stored + PartialEq + Debug>(file: &[u8]) -> Option<T> {
    let value = T::from_file(file).ok()?;
    assert_eq!(T::from_file(&value.to_file().unwrap()).as_ref(), Ok(&value));
    Some(value)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // As it is, and with its checksum put right: no mutation would get past that.
    let summed = &bytes[..bytes.len().saturating_sub(4)];
    for file in [bytes, &[summed, &crc32fast::hash(summed).to_le_bytes()].concat()] {
        let (tag, state) = (read::<Tag>(file), read::<FollowerState>(file));
        read::<LeaseFile>(file);
        assert!(tag.is_none() || state.is_none());
        if let Some(problem) = state.and_then(|state| state.replayed.problem(state.position, Timeline(1))) {
            assert!(!problem.detail().is_empty());
        }
    }
});
