//! Tells the end of the WAL from damage. The server's reader fails alike at both.
//!
//! A primary writes whole pages, in order, with zeros after the last record. Beyond those, a file has zeros, or the pages
//! of the older segment that it was recycled from. A standby's file can have older bytes in its last page too.

use super::{bytes_at, u32_at, u64_at};
use crate::{Lsn, Timeline};

pub const PAGE_TIMELINE_AT: usize = 4;
pub const PAGE_ADDRESS_AT: usize = 8;
pub const RECORD_LINK_AT: usize = 8;
pub const RECORD_MANAGER_AT: usize = 17;
pub const TRANSACTION_MANAGER: u8 = 1;
pub const RECORD_ALIGNMENT: usize = 8;
pub const RECORD_HEADER_SIZE: usize = 24;
pub const SHORT_DATA_ID: u8 = 255;
pub const LONG_DATA_ID: u8 = 254;
pub const ORIGIN_ID: u8 = 253;
pub const TOP_XID_ID: u8 = 252;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    /// By its header, it has the WAL of its place.
    Written(Timeline),
    /// Zeros, a page from an earlier segment, or a repeat of the page on which its timeline begins.
    Unused,
    Garbage,
}

impl Page {
    /// `page` is at `start` in the WAL, and the pages of this major begin with `magic`. The timeline of its file
    /// begins on the page at `first`.
    pub fn of(page: &[u8], start: Lsn, first: Lsn, magic: u16) -> Page {
        let has_magic = bytes_at(page, 0) == Some(magic.to_ne_bytes());
        match (u32_at(page, PAGE_TIMELINE_AT), u64_at(page, PAGE_ADDRESS_AT)) {
            (Some(timeline), Some(address)) if has_magic && address == start.0 => {
                Page::Written(Timeline(timeline))
            }
            // A recycled page has moved by whole segments, each a multiple of this.
            (_, Some(address))
                if has_magic && address < start.0 && (start.0 - address).is_multiple_of(1 << 20) =>
            {
                Page::Unused
            }
            // A promotion copies the old timeline's file up to the fork, and fills the rest with the last page that it has read.
            (_, Some(address)) if has_magic && address == first.0 && first < start => Page::Unused,
            _ if is_zero(page) => Page::Unused,
            _ => Page::Garbage,
        }
    }
}

/// What a page has in the place of a record that could not be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Zeros, or the beginning of a record that was never finished.
    Nothing,
    /// A record's header that links to the last good record, or to a later place.
    Record,
    /// Either older bytes, or damage that has left no header.
    Unknown,
}

impl Rest {
    /// `rest` is a page from `start` on, and the last good record begins at `previous`.
    pub fn of(rest: &[u8], start: Lsn, previous: Lsn) -> Rest {
        let links_back = |offset: usize| {
            let link = u64_at(rest, offset + RECORD_LINK_AT).map(Lsn);
            link.is_some_and(|link| link >= previous && link.0 < start.0.saturating_add(offset as u64))
        };
        if is_zero(rest) {
            Rest::Nothing
        } else if (0..rest.len()).step_by(RECORD_ALIGNMENT).any(links_back) {
            Rest::Record
        } else {
            Rest::Unknown
        }
    }

    /// Where the record at `start` runs on into an unused page. A crash leaves that, and so does damage to its length,
    /// which would hide the rest of this page.
    pub fn of_unfinished(rest: &[u8], start: Lsn) -> Rest {
        match Rest::of(rest, start, start) {
            Rest::Unknown if !may_be_whole_commit(rest) => Rest::Nothing,
            other => other,
        }
    }
}

/// Whether the record that `rest` begins with may be a commit that ends within it. Its data has a length of its own.
fn may_be_whole_commit(rest: &[u8]) -> bool {
    let mut at = RECORD_HEADER_SIZE;
    let end = loop {
        match rest.get(at).copied() {
            Some(ORIGIN_ID) => at += 3,
            Some(TOP_XID_ID) => at += 5,
            Some(SHORT_DATA_ID) => break rest.get(at + 1).map(|&length| at + 2 + usize::from(length)),
            Some(LONG_DATA_ID) => break u32_at(rest, at + 1).map(|length| at + 5 + length as usize),
            other => break other.map(|_| at),
        }
    };
    rest.get(RECORD_MANAGER_AT) == Some(&TRANSACTION_MANAGER) && end.is_some_and(|end| end <= rest.len())
}

fn is_zero(bytes: &[u8]) -> bool {
    // With no early exit, this is vectorized.
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_zeros_and_recycled_pages_are_unused() {
        let page = |address: u64| {
            [&7u16.to_ne_bytes()[..], &[0; 2], &2u32.to_ne_bytes(), &address.to_ne_bytes()].concat()
        };
        let judge = |page: &[u8]| Page::of(page, Lsn(5 << 20), Lsn(16384), 7);
        assert_eq!(judge(&page(5 << 20)), Page::Written(Timeline(2)));
        assert_eq!([judge(&page(3 << 20)), judge(&page(16384)), judge(&[0; 16])], [Page::Unused; 3]);
        assert_eq!([judge(&page(6 << 20)), judge(&page(8192)), judge(&[1; 16])], [Page::Garbage; 3]);
    }

    #[test]
    fn a_commit_is_unfinished_only_if_its_data_runs_on_too() {
        let judge = |headers: &[u8], room: usize| {
            let mut rest = [&[1; RECORD_HEADER_SIZE], headers].concat();
            rest.resize(room, 0);
            Rest::of_unfinished(&rest, Lsn(1000))
        };
        let long = [&[TOP_XID_ID, 0, 0, 0, 0, LONG_DATA_ID][..], &300u32.to_ne_bytes()].concat();
        let with_origin = [ORIGIN_ID, 1, 0, SHORT_DATA_ID, 20];
        for (headers, size) in [(&[SHORT_DATA_ID, 20][..], 46), (&with_origin, 49), (&long, 334)] {
            assert!((1..size).all(|room| judge(headers, room) == Rest::Nothing), "{headers:?}");
            assert_eq!(judge(headers, size), Rest::Unknown);
        }
        assert_eq!(judge(&[7], 100), Rest::Unknown);
    }

    #[test]
    fn a_record_after_a_hole_is_no_end() {
        let judge =
            |words: [u64; 6]| Rest::of(words.map(u64::to_ne_bytes).as_flattened(), Lsn(1000), Lsn(960));
        assert_eq!(judge([0; 6]), Rest::Nothing);
        assert_eq!([judge([30, 960, 0, 0, 0, 0]), judge([0, 0, 0, 0, 30, 1000])], [Rest::Record; 2]);
        assert_eq!(judge([30, 500, 0, 0, 30, 540]), Rest::Unknown);
    }
}
