//! Whatever is read as a message between a standby and its primary survives a round trip.

#![no_main]

use slotguard_model::Timestamp;
use slotguard_model::lease::carrier::{self, REQUEST_LIMIT, Unpacker};
use slotguard_model::lease::message::{Reply, Request};
use slotguard_model::lease::readiness::Report;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Some(reply) = Reply::decode(bytes) {
        assert_eq!(Reply::decode(&reply.encode()), Some(reply));
    }
    if let Some(request) = Request::decode(bytes) {
        assert_eq!(Request::decode(&request.encode()).as_ref(), Some(&request));
        if let Request::Report(page) = request {
            Report::default().add(&page);
        }
    }
    // No times that have come before may keep a request from being found.
    let mut unpacker = Unpacker::default();
    for &time in bytes.as_chunks().0 {
        let found = unpacker.push(Timestamp(u32::from_le_bytes(time).into()));
        assert!(found.is_none_or(|request| request.len() <= REQUEST_LIMIT));
    }
    let request = &bytes[..bytes.len().min(REQUEST_LIMIT)];
    let found = carrier::pack(request, Timestamp(0)).into_iter().find_map(|time| unpacker.push(time));
    assert_eq!(found.as_deref(), Some(request));
});
