//! What a standby's walreceiver and its walsender say to each other, beside the WAL.
//!
//! The standby sends one [`Request`] at a time, and the primary answers each with one [`Reply`]. The
//! primary sends nothing before it has been greeted, since a walreceiver ends the stream at a message
//! that it does not know. Each side ignores a version that it does not know.
//!
//! A standby may stream from a primary that runs release 0.2.0, so variants are only ever added at the end. Those that
//! 0.2.0 lacks are sent only after a [`Reply::Welcome`], or before the stream.

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::readiness::Page;
use super::roster::Vote;
use super::{LONGEST_WINDOW, MEMBER_LIMIT, Membership, NodeId};
use crate::Lsn;
use crate::node::TermId;

pub const VERSION: u8 = 1;
/// The first byte of a reply. The server's own messages in a physical stream begin with `w` or `k`.
pub const REPLY_TYPE: u8 = b'G';

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Begins every stream. A primary of release 0.2.0 takes the one with the highest `session` for the newest.
    Hello {
        id: NodeId,
        session: u64,
    },
    /// As `Join`, from a standby that has had no welcome.
    Ask,
    /// The standby wants to be no member.
    Abstain(Abstention),
    Report(Page),
    /// Begins every connection. `wal_end` is how far the standby's WAL goes.
    Greet {
        id: NodeId,
        wal_end: Lsn,
    },
    /// Whether it vouches for the primary, in the term that the welcome has asked about.
    Ballot(bool),
    /// It had this id, and has given it up without having voted in the primary's term.
    Left(NodeId),
    /// Asks to be a member, or to stay one. The standby has not voted in the primary's term.
    Join,
    /// It has flushed and stored the roster of this version.
    Stored(u64),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Noted,
    Answer(Answer),
    /// Answers nothing. The members are changing, so the next answer may differ.
    AskAgain,
    /// Answers a greeting. `asked`: the vote that this primary wants of the standby.
    Welcome {
        term: TermId,
        asked: Option<Vote>,
    },
    /// Answers a greeting: the standby is a copy of a member, and must draw a new id.
    Copy,
    /// Answers an abstention: the standby is to give up its id, and say so.
    Leave,
    /// Answers nothing. The member has flushed the record of this, and is to store it.
    Store(Box<Membership>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// The lease of release 0.2.0.
    Grant(Duration),
    /// No grant now. The lease that the standby has is still honoured.
    Postpone(Obstacle),
    /// It is no member, and must void its lease.
    Revoke(Obstacle),
    /// For this long, the only member of this generation is not let go. It replaces the lease.
    Lease { time: Duration, generation: u64 },
    /// It has a seat, and no lease. It is to ask again after this long.
    Seated(Duration),
}

/// Why a standby wants to be no member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Abstention {
    Disabled,
    OwnBarrier,
    RecoveryTarget,
    NoStatus,
    ShuttingDown,
    Delayed,
    Disconnecting,
    Failing,
}

impl fmt::Display for Abstention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Abstention::Disabled => "it has slotguard.enabled = off",
            Abstention::OwnBarrier => "its own slotguard.barrier is not auto",
            Abstention::RecoveryTarget => "it has a recovery target",
            Abstention::NoStatus => "it has wal_receiver_status_interval = 0, and so acknowledges no WAL",
            Abstention::ShuttingDown => "it is shutting down",
            Abstention::Delayed => "it has a recovery_min_apply_delay",
            Abstention::Disconnecting => "it is being promoted, or pointed at another server",
            Abstention::Failing => "its walreceiver has failed, or has been terminated",
        })
    }
}

/// Why a standby that asks to be a member is none, or gets no lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    NotPrimary,
    NotAuto,
    CatchingUp,
    /// It was let go more than once lately.
    Flapping,
    TooMany,
    /// The primary's worker has yet to log the membership, or some member to flush that.
    Unlogged,
    Lagging,
    /// The standby must greet, or greet again.
    Ungreeted,
    InDoubt,
    /// Another connection has spoken for its id a moment ago.
    InUse,
    OldLeases,
}

impl Obstacle {
    /// Whether the user has taken the safety of a failover over, so that the standby needs no lease.
    pub fn is_by_choice(self) -> bool {
        self == Obstacle::NotAuto
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Obstacle::NotPrimary => {
                "the server that it streams from is not a primary, or is on a later timeline"
            }
            Obstacle::NotAuto => "slotguard.barrier is not auto on the primary",
            Obstacle::CatchingUp => "it has not caught up",
            Obstacle::Flapping => "it has fallen behind again and again, and must wait before it comes back",
            Obstacle::TooMany => return write!(f, "the primary has {MEMBER_LIMIT} members already"),
            Obstacle::Unlogged => "the record of its membership has yet to take effect",
            Obstacle::Lagging => "it has lacked some WAL for all of slotguard.failover_window",
            Obstacle::Ungreeted => {
                "it has not said who it is, as one with an earlier release of slotguard cannot"
            }
            Obstacle::InDoubt => "the primary's own failover is neither covered nor accepted",
            Obstacle::InUse => "another connection speaks in its name",
            Obstacle::OldLeases => {
                "another standby may still hold a lease from an earlier release of slotguard"
            }
        })
    }
}

/// What a standby has said on one stream, and what it was last told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Said {
    /// None until it has greeted.
    pub id: Option<NodeId>,
    /// The answer to its last request to be a member, or why it makes none. None until it has said which.
    pub lease: Option<Result<Answer, Abstention>>,
}

impl Said {
    /// Whether it keeps copies of the slots, and so could take over.
    pub fn is_enabled(&self) -> bool {
        self.lease.is_some_and(|lease| lease != Err(Abstention::Disabled))
    }
}

fn encode(head: &[u8], message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, head.to_vec()).expect("a message has nothing that postcard refuses")
}

fn decode<T: DeserializeOwned>(head: &[u8], bytes: &[u8]) -> Option<T> {
    match postcard::take_from_bytes(bytes.strip_prefix(head)?) {
        Ok((message, [])) => Some(message),
        _ => None,
    }
}

impl Request {
    pub fn encode(&self) -> Vec<u8> {
        encode(&[VERSION], self)
    }

    pub fn decode(bytes: &[u8]) -> Option<Request> {
        decode(&[VERSION], bytes)
    }
}

impl Reply {
    /// The body of a CopyData message.
    pub fn encode(&self) -> Vec<u8> {
        encode(&[REPLY_TYPE, VERSION], self)
    }

    pub fn decode(bytes: &[u8]) -> Option<Reply> {
        decode(&[REPLY_TYPE, VERSION], bytes)
            .filter(|reply| !matches!(reply, Reply::Answer(Answer::Grant(time) | Answer::Lease { time, .. }) if *time > LONGEST_WINDOW))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_keep_the_bytes_of_their_version() {
        let hello = Request::Hello { id: NodeId(0x0102), session: 300 };
        assert_eq!(hello.encode(), [1, 0, 2, 1, 0, 0, 0, 0, 0, 0, 0xAC, 2]);
        assert_eq!(Request::decode(&hello.encode()), Some(hello));
        assert_eq!(Request::Ask.encode(), [1, 1]);
        assert_eq!(Request::Abstain(Abstention::ShuttingDown).encode(), [1, 2, 4]);
        let grant = Reply::Answer(Answer::Grant(Duration::from_secs(120)));
        assert_eq!(grant.encode(), [b'G', 1, 1, 0, 120, 0]);
        assert_eq!(Reply::decode(&grant.encode()), Some(grant));
    }

    #[test]
    fn a_greeting_fits_into_a_slots_name() {
        let greeting = Request::Greet { id: NodeId(u64::MAX), wal_end: Lsn::MAX };
        let command = crate::lease::carrier::command(&greeting.encode());
        assert!(command.split_once(' ').unwrap().1.len() <= crate::Name::LIMIT, "{command}");
        assert_eq!(
            Request::decode(&crate::lease::carrier::request_in(command.as_bytes()).unwrap()),
            Some(greeting)
        );
    }

    #[test]
    fn another_version_a_longer_message_and_an_impossible_grant_are_ignored() {
        assert_eq!(Request::decode(&[2, 1]), None);
        assert_eq!(Request::decode(&[1, 1, 0]), None);
        assert_eq!(Reply::decode(&[b'G', 2, 0]), None);
        assert_eq!(Reply::decode(&Reply::Answer(Answer::Grant(2 * LONGEST_WINDOW)).encode()), None);
    }
}
