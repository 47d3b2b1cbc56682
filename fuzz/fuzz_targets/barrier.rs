//! A barrier that parses can be spelled out and read again; an error names a place in the text.

#![no_main]

use slotguard_model::Name;
use slotguard_model::barrier::{Barrier, Quorum};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let as_synchronous_names = Quorum::of_synchronous_names(text);
    match Barrier::parse(text) {
        Err(error) => {
            assert!((1..=text.chars().count() + 1).contains(&error.position));
            assert_eq!(as_synchronous_names, Err(error));
        }
        Ok(Barrier::Auto | Barrier::Off | Barrier::Synchronous) => {}
        Ok(ref barrier @ Barrier::Listed(ref quorum)) => {
            assert!(!quorum.members.is_empty());
            assert_eq!(as_synchronous_names.unwrap().unwrap().members, quorum.members);
            // Names are spelled for a message, in which all but printable ASCII is escaped.
            if text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
                let spelled = barrier.with_name_replaced(&Name::from("a"), &Name::from("a")).unwrap();
                assert_eq!(Barrier::parse(&spelled).as_ref(), Ok(barrier), "{spelled}");
            }
        }
    }
});
