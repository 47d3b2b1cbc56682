//! What a standby's walsender and the primary say to each other while a consumer reads on that standby.
//!
//! The claim is an ordinary logical stream from the primary's slot. Upwards go status messages with the consumer's
//! confirmations. Downwards comes a [`Grant`] first, and then positions up to which the consumer may be served.

use serde::{Deserialize, Serialize};

use crate::slot::SlotId;
use crate::{Lsn, Name, Timeline, Timestamp};

/// The first bytes of a grant: its type and its version. The server's own messages begin with `w` or `k`.
const GRANT: [u8; 2] = [b'G', 1];
/// A claim's application_name is this, and the standby's own. So it never passes for that standby.
const PREFIX: &[u8] = b"slotguard for ";

pub fn application_name(standby: &[u8]) -> Vec<u8> {
    [PREFIX, standby].concat()
}

/// The standby that a connection of this name claims a slot for, if it is a claim.
pub fn claimant(application: &Name) -> Option<Name> {
    application.as_bytes().strip_prefix(PREFIX).map(Name::truncated)
}

/// The primary's slot, as the claim has acquired it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub slot: SlotId,
    /// The timeline that every position of this claim is on.
    pub timeline: Timeline,
    pub confirmed: Lsn,
    /// None unless the stream has prepared transactions at their PREPARE.
    pub two_phase_at: Option<Lsn>,
    /// The primary may still undo a confirmation beyond this fork. Another grant follows when that has ended.
    pub fork: Option<Lsn>,
}

impl Grant {
    /// The body of a CopyData message.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, GRANT.to_vec()).expect("a grant has nothing that postcard refuses")
    }
}

/// A message of the primary's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Grant(Grant),
    /// The barrier has passed this position.
    Keepalive(Lsn),
    /// So it has this one, which the primary has handed out with a change.
    Change(Lsn),
}

impl Message {
    pub fn decode(bytes: &[u8]) -> Option<Message> {
        let position = |rest: &[u8]| Some(Lsn(u64::from_be_bytes(*rest.first_chunk()?)));
        match bytes {
            [b'k', rest @ ..] => position(rest).map(Message::Keepalive),
            [b'w', rest @ ..] => position(rest).map(Message::Change),
            _ => match postcard::take_from_bytes(bytes.strip_prefix(&GRANT)?) {
                Ok((grant, [])) => Some(Message::Grant(grant)),
                _ => None,
            },
        }
    }
}

/// A status message that confirms `position`, and asks for a keepalive.
pub fn status(position: Lsn, now: Timestamp) -> Vec<u8> {
    let position = position.0.to_be_bytes();
    [&b"r"[..], &position, &position, &[0; 8], &now.0.to_be_bytes(), &[1]].concat()
}

/// The command that claims `slot`. It has the plugin's options from the consumer's own `command`, which the server has
/// accepted, and in which nothing before them can hold a parenthesis.
pub fn command(slot: &Name, start: Lsn, command: &[u8]) -> Vec<u8> {
    let options = command.iter().position(|&byte| byte == b'(').map_or(&[][..], |at| &command[at..]);
    [format!("START_REPLICATION SLOT \"{slot}\" LOGICAL {start} ").as_bytes(), options].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_grant_keeps_the_bytes_of_its_version() {
        let (slot, timeline) = (SlotId(5), Timeline(2));
        let grant = Grant { slot, timeline, confirmed: Lsn(300), two_phase_at: None, fork: Some(Lsn(7)) };
        assert_eq!(grant.encode(), [b'G', 1, 5, 2, 0xAC, 2, 0, 1, 7]);
        assert_eq!(Message::decode(&grant.encode()), Some(Message::Grant(grant)));
        assert_eq!(Message::decode(&[b'G', 2, 5, 2, 0xAC, 2, 0, 1, 7]), None);
    }

    #[test]
    fn a_cut_message_is_not_taken() {
        assert_eq!(Message::decode(b"k\0\0\0\0\0\0\0\x09 and the rest"), Some(Message::Keepalive(Lsn(9))));
        for cut in [&b""[..], b"k\0\0\0", b"w", b"G\x01\x05"] {
            assert_eq!(Message::decode(cut), None);
        }
    }

    #[test]
    fn the_claim_has_the_consumers_options_and_its_own_start() {
        let claim = |text: &str| String::from_utf8(command(&"s".into(), Lsn(0x1F), text.as_bytes())).unwrap();
        assert_eq!(
            claim("START_REPLICATION SLOT S LOGICAL 0/0(\"a\" '(b)');"),
            "START_REPLICATION SLOT \"s\" LOGICAL 0/1F (\"a\" '(b)');"
        );
        assert_eq!(
            claim("START_REPLICATION SLOT s LOGICAL 0/0"),
            "START_REPLICATION SLOT \"s\" LOGICAL 0/1F "
        );
    }

    #[test]
    fn a_claim_is_known_by_its_name() {
        assert_eq!(claimant(&Name::truncated(&application_name(b"node 1"))), Some("node 1".into()));
        assert_eq!(claimant(&"slotguard_backfill".into()), None);
    }
}
