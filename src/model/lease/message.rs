//! What a standby's walreceiver and its walsender say to each other, beside the WAL.
//!
//! The standby sends one [`Request`] at a time, and the primary answers each with one [`Reply`]. The
//! primary sends nothing before it has been greeted, since a walreceiver ends the stream at a message
//! that it does not know. Each side ignores a version that it does not know.

use std::fmt;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::readiness::Page;
use super::{LONGEST_WINDOW, MEMBER_LIMIT, NodeId};

pub const VERSION: u8 = 1;
/// The first byte of a reply. The server's own messages in a physical stream begin with `w` or `k`.
pub const REPLY_TYPE: u8 = b'G';

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    /// Begins every stream. `session` grows from each stream of this node to the next, so that the
    /// primary can ignore what arrives late on a connection that the standby has given up.
    Hello {
        id: NodeId,
        session: u64,
    },
    /// Asks for a lease, or for a longer one.
    Ask,
    /// The standby has voided any lease that it had, and wants none.
    Abstain(Abstention),
    Report(Page),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    /// Answers everything but [`Request::Ask`].
    Noted,
    Answer(Answer),
    /// Answers nothing. The standby has flushed a new membership, so the next answer may differ.
    AskAgain,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Answer {
    /// For this long, no consumer gets WAL that the standby has not acknowledged. It replaces the lease.
    Grant(Duration),
    /// No grant now. The lease that the standby has is still honoured.
    Postpone(Obstacle),
    /// No grant now, and the standby must void its lease.
    Revoke(Obstacle),
}

/// Why a standby asks for no lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Abstention {
    Disabled,
    OwnBarrier,
    RecoveryTarget,
    NoStatus,
    ShuttingDown,
}

impl fmt::Display for Abstention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Abstention::Disabled => "it has slotguard.enabled = off",
            Abstention::OwnBarrier => "its own slotguard.barrier is not auto",
            Abstention::RecoveryTarget => "it has a recovery target",
            Abstention::NoStatus => "it has wal_receiver_status_interval = 0, and so acknowledges no WAL",
            Abstention::ShuttingDown => "it is shutting down",
        })
    }
}

/// Why a standby that asks for a lease gets none.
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
    Superseded,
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
            Obstacle::NotPrimary => "the server that it streams from is not a primary",
            Obstacle::NotAuto => "slotguard.barrier is not auto on the primary",
            Obstacle::CatchingUp => "it has not caught up",
            Obstacle::Flapping => "it has fallen behind again and again, and must wait before it comes back",
            Obstacle::TooMany => return write!(f, "the primary has {MEMBER_LIMIT} members already"),
            Obstacle::Unlogged => "not every member has flushed the record of its membership",
            Obstacle::Lagging => "it has lacked some WAL for all of slotguard.failover_window",
            Obstacle::Superseded => "it has connected again since",
        })
    }
}

/// What a standby has said on one stream, and what it was last told.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Said {
    /// None until it has greeted.
    pub id: Option<NodeId>,
    /// The outcome of its last request for a lease, or why it makes none. None until it has said which.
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
            .filter(|reply| !matches!(reply, Reply::Answer(Answer::Grant(time)) if *time > LONGEST_WINDOW))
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
    fn another_version_a_longer_message_and_an_impossible_grant_are_ignored() {
        assert_eq!(Request::decode(&[2, 1]), None);
        assert_eq!(Request::decode(&[1, 1, 0]), None);
        assert_eq!(Reply::decode(&[b'G', 2, 0]), None);
        assert_eq!(Reply::decode(&Reply::Answer(Answer::Grant(2 * LONGEST_WINDOW)).encode()), None);
    }
}
