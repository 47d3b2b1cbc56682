//! How far a barrier's quorum has flushed, and who counts toward it.

use std::fmt;

use crate::barrier::{Member, Method, Quorum};
use crate::lease::NodeId;
use crate::{Lsn, Name};

/// What is at the other end of a walsender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Streams WAL and replays it.
    Standby,
    /// Streams WAL and only stores it, as pg_receivewal does.
    Archiver,
    /// Takes a base backup, or has not begun to stream.
    Other,
    /// A logical consumer.
    Subscriber,
}

#[derive(Clone, Copy, Debug)]
pub struct Peer {
    pub application: Name,
    /// Empty if it uses none.
    pub slot: Name,
    /// The client's address; empty on a Unix socket.
    pub host: Name,
    pub kind: Kind,
    /// None unless it runs slotguard.
    pub id: Option<NodeId>,
    /// It has said that slotguard is enabled there. Any client can report a replay position.
    pub keeps_slots: bool,
    /// None once it has disconnected. What it had flushed by then, it still has.
    pub pid: Option<i32>,
    /// It has caught up since it connected.
    pub streaming: bool,
    pub flushed: Lsn,
}

impl Peer {
    pub fn answers_to(&self, name: &Name) -> bool {
        self.application.eq_ignore_case(name)
            || (self.kind != Kind::Subscriber && self.slot.eq_ignore_case(name))
    }

    /// A standby can have two walsenders, until the one of a broken connection times out.
    fn is_same_node(&self, other: &Peer) -> bool {
        if let (Some(id), Some(other)) = (self.id, other.id) {
            return id == other;
        }
        if !self.slot.is_empty() && !other.slot.is_empty() {
            return self.slot == other.slot;
        }
        self.application == other.application && self.host == other.host
    }

    fn stores_wal(&self) -> bool {
        matches!(self.kind, Kind::Standby | Kind::Archiver)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Counts,
    /// Counts up to where it had flushed.
    Disconnected,
    Spare,
    Absent,
    ThisNode,
    Subscriber,
    NotAStandby,
    KeepsNoSlots,
    Duplicate,
    Unlisted,
}

impl Standing {
    pub fn counts(self) -> bool {
        matches!(self, Standing::Counts | Standing::Disconnected)
    }
}

impl fmt::Display for Standing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Standing::Counts => "counts",
            Standing::Disconnected => "has disconnected",
            Standing::Spare => "is a spare, behind standbys of higher priority",
            Standing::Absent => "is not connected",
            Standing::ThisNode => "is this node",
            Standing::Subscriber => "is a logical subscriber, which never counts",
            Standing::NotAStandby => "is not replaying WAL",
            Standing::KeepsNoSlots => {
                "has not said that slotguard is enabled there, and so counts only by name"
            }
            Standing::Duplicate => "is a second connection of a standby that already counts",
            Standing::Unlisted => "is not named by slotguard.barrier",
        })
    }
}

/// A peer, or a name in the list that no peer answers to.
#[derive(Clone, Copy, Debug)]
pub struct Voice {
    pub name: Name,
    pub peer: Option<Peer>,
    pub standing: Standing,
    /// The list has its name, and not only a wildcard.
    pub is_named: bool,
}

impl Voice {
    pub fn flushed(&self) -> Lsn {
        self.peer.map_or(Lsn::NONE, |peer| peer.flushed)
    }

    /// Whether progress here could let a consumer past `lsn`.
    pub fn holds_back(&self, lsn: Lsn) -> bool {
        match self.standing {
            Standing::Counts | Standing::Disconnected => self.flushed() < lsn,
            Standing::Absent => true,
            _ => false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tally {
    /// The quorum has flushed this far. [`Lsn::MAX`] if the list leaves nobody to wait for.
    pub position: Lsn,
    /// How many standbys it takes.
    pub needed: usize,
    pub voices: Vec<Voice>,
}

/// Where a quorum comes from, and what this node is called.
#[derive(Clone, Copy, Debug, Default)]
pub struct Setting<'a> {
    /// Names in the list that stand for this node, and so are left out.
    pub own_names: &'a [Name],
    /// The list is `synchronous_standby_names`. A subscriber in it acknowledges commits that it can
    /// get only through the barrier, so it stands in for a standby that is not connected.
    pub synchronous: bool,
}

pub fn tally(quorum: &Quorum, peers: &[Peer], setting: Setting<'_>) -> Tally {
    let wildcard = quorum.members.contains(&Member::Wildcard);
    let mut ranked: Vec<(usize, Voice)> = peers.iter().filter_map(|peer| hear(quorum, peer, peers)).collect();

    // The best voice comes first, so that the worse of two connections is the duplicate.
    ranked.sort_by_key(|(priority, voice)| {
        let peer = voice.peer.filter(|peer| peer.pid.is_some());
        (peer.is_none(), !peer.is_some_and(|peer| peer.streaming), *priority, !voice.flushed().0)
    });
    let mut voices: Vec<Voice> = Vec::with_capacity(ranked.len());
    for (_, mut voice) in ranked {
        let counted = voices.iter().filter(|earlier| earlier.standing.counts());
        let mut counted = counted.filter_map(|earlier| earlier.peer);
        if voice.standing.counts() && voice.peer.is_some_and(|peer| counted.any(|c| c.is_same_node(&peer))) {
            voice.standing = Standing::Duplicate;
        }
        voices.push(voice);
    }

    // How far each name that stands for another node has flushed.
    let mut by_name: Vec<Lsn> = Vec::new();
    let mut left_out_self = false;
    for member in &quorum.members {
        let Member::Named(name) = member else { continue };
        let answering = || voices.iter().filter(|voice| voice.peer.is_some_and(|peer| peer.answers_to(name)));
        let best = answering().filter(|voice| voice.standing.counts()).map(Voice::flushed).max();
        let is_subscriber = answering().any(|voice| voice.standing == Standing::Subscriber);
        let is_self = best.is_none() && setting.own_names.iter().any(|own| own.eq_ignore_case(name));
        let is_left_to_commits = best.is_none() && is_subscriber && setting.synchronous;
        if !is_self && !is_left_to_commits {
            by_name.push(best.unwrap_or(Lsn::NONE));
        }
        left_out_self |= is_self;
        if answering().next().is_none() {
            let standing = if is_self { Standing::ThisNode } else { Standing::Absent };
            voices.push(Voice { name: *name, peer: None, standing, is_named: true });
        }
    }

    let how_many = |standing: Standing| voices.iter().filter(|voice| voice.standing == standing).count();
    let (standbys, subscribers) = (how_many(Standing::Counts), how_many(Standing::Subscriber));
    let adjusted = |count: usize| {
        let fewest = if setting.synchronous { count.saturating_sub(subscribers).max(1) } else { count };
        let count = standbys.clamp(fewest, count);
        let shortened = !wildcard && (left_out_self || (setting.synchronous && subscribers > 0));
        if shortened { count.min(by_name.len()) } else { count }
    };
    if let Method::First(count) = quorum.method {
        let spares = voices.iter_mut().filter(|voice| voice.standing.counts()).skip(adjusted(count));
        spares.for_each(|voice| voice.standing = Standing::Spare);
    }
    let counted = voices.iter().filter(|voice| voice.standing.counts());
    let mut flushed: Vec<Lsn> = counted.map(Voice::flushed).collect();
    let needed = match quorum.method {
        Method::Any(count) | Method::First(count) => adjusted(count),
        Method::All if wildcard => {
            flushed.extend(by_name.iter().filter(|&&lsn| lsn == Lsn::NONE));
            flushed.len().max(1)
        }
        Method::All => {
            flushed = by_name;
            flushed.len()
        }
    };
    flushed.sort_unstable_by(|a, b| b.cmp(a));
    let position = match needed {
        0 => Lsn::MAX,
        _ => flushed.get(needed - 1).copied().unwrap_or(Lsn::NONE),
    };
    Tally { position, needed, voices }
}

/// A peer's priority and voice. None if it is of no interest to this quorum.
fn hear(quorum: &Quorum, peer: &Peer, peers: &[Peer]) -> Option<(usize, Voice)> {
    let named = quorum.members.iter().find_map(|member| match member {
        Member::Named(name) if peer.answers_to(name) => Some(*name),
        _ => None,
    });
    let priority = quorum.members.iter().position(|member| match member {
        Member::Named(name) => peer.answers_to(name),
        Member::Wildcard => true,
    });
    let standing = if peer.pid.is_none() {
        // Only a name can tell that a standby has not come back as somebody else.
        let name = named.filter(|_| peer.stores_wal())?;
        let is_back = |other: &Peer| other.pid.is_some() && other.stores_wal() && other.answers_to(&name);
        let is_later = |other: &Peer| other.answers_to(&name) && other.flushed > peer.flushed;
        if peers.iter().any(|other| is_back(other) || is_later(other)) {
            return None;
        }
        Standing::Disconnected
    } else {
        match (peer.kind, priority) {
            (Kind::Subscriber, None) => return None,
            (Kind::Subscriber, Some(_)) => Standing::Subscriber,
            (_, None) => Standing::Unlisted,
            (Kind::Standby, Some(_)) if peer.keeps_slots || named.is_some() => Standing::Counts,
            (Kind::Standby, Some(_)) => Standing::KeepsNoSlots,
            (Kind::Archiver, Some(_)) if named.is_some() => Standing::Counts,
            (Kind::Archiver | Kind::Other, Some(_)) => Standing::NotAStandby,
        }
    };
    let name = named.unwrap_or(peer.application);
    Some((
        priority.unwrap_or(usize::MAX),
        Voice { name, peer: Some(*peer), standing, is_named: named.is_some() },
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::barrier::Barrier;
    use crate::testing::seeded;

    fn peer(kind: Kind, name: &str, flushed: u64) -> Peer {
        let (slot, host) = (Name::default(), Name::default());
        Peer {
            application: name.into(),
            slot,
            host,
            kind,
            id: None,
            keeps_slots: kind == Kind::Standby,
            pid: Some(1),
            streaming: true,
            flushed: Lsn(flushed),
        }
    }

    fn standby(name: &str, flushed: u64) -> Peer {
        peer(Kind::Standby, name, flushed)
    }

    fn position_as(setting: Setting<'_>, text: &str, peers: &[Peer]) -> u64 {
        let Ok(Barrier::Listed(quorum)) = Barrier::parse(text) else { panic!("{text}") };
        tally(&quorum, peers, setting).position.0
    }

    fn position(text: &str, peers: &[Peer]) -> u64 {
        position_as(Setting::default(), text, peers)
    }

    #[test]
    fn each_method_takes_its_own_standbys() {
        let peers = [standby("a", 10), standby("b", 30), standby("c", 20)];
        assert_eq!(position("ANY 1 (a, b, c)", &peers), 30);
        assert_eq!(position("ANY 2 (*)", &peers), 20);
        assert_eq!(position("FIRST 1 (gone, C, b)", &peers), 20);
        assert_eq!(position("FIRST 2 (b, a, c)", &peers), 10);
        assert_eq!(position("b, c", &peers), 20);
        assert_eq!(position("*", &peers), 10);
    }

    #[test]
    fn a_missing_standby_holds_everything_back() {
        for text in ["a, gone", "ANY 2 (a, gone)", "FIRST 2 (a, *)", "*, gone"] {
            assert_eq!(position(text, &[standby("a", 10)]), 0, "{text}");
        }
        assert_eq!(position("*", &[]), 0);
    }

    #[test]
    fn a_standby_counts_once() {
        let both_names = Peer { slot: "slot".into(), ..standby("a", 10) };
        assert_eq!(position("ANY 2 (a, slot)", &[both_names]), 0);
        assert_eq!(position("a, slot", &[both_names]), 10);
        assert_eq!(position("ANY 2 (*)", &[standby("a", 10), standby("a", 20)]), 0);
        let elsewhere = Peer { host: "10.0.0.2".into(), ..standby("a", 20) };
        assert_eq!(position("ANY 2 (*)", &[standby("a", 10), elsewhere]), 10);
    }

    #[test]
    fn twins_are_told_apart_by_their_ids() {
        let twin = |id, flushed| Peer { id: Some(NodeId(id)), ..standby("a", flushed) };
        assert_eq!(position("*", &[twin(1, 10), twin(2, 20)]), 10);
        assert_eq!(position("ANY 2 (*)", &[twin(1, 10), twin(2, 20)]), 10);
        assert_eq!(position("ANY 2 (*)", &[twin(1, 10), twin(1, 20)]), 0);
    }

    #[test]
    fn a_replica_that_keeps_no_slots_counts_only_by_name() {
        let peers = [standby("a", 10), Peer { keeps_slots: false, ..standby("r", 20) }];
        assert_eq!(position("ANY 1 (*)", &peers), 10);
        assert_eq!(position("ANY 1 (r, *)", &peers), 20);
        assert_eq!(position("*", &peers[1..]), 0);
    }

    #[test]
    fn only_what_stores_wal_counts_and_an_archiver_only_by_name() {
        let peers =
            [peer(Kind::Archiver, "w", 10), peer(Kind::Other, "o", 20), peer(Kind::Subscriber, "z", 30)];
        assert_eq!(position("ANY 1 (*)", &peers), 0);
        assert_eq!(position("ANY 1 (w, o, z)", &peers), 10);
    }

    #[test]
    fn a_disconnected_standby_counts_by_name_for_what_it_had() {
        let gone = Peer { pid: None, ..standby("a", 50) };
        assert_eq!(position("a", &[gone]), 50);
        assert_eq!(position("ANY 1 (*)", &[gone]), 0);
        assert_eq!(position("FIRST 1 (a, b)", &[gone, standby("b", 40)]), 40);
        let rebuilt = Peer { host: "10.0.0.2".into(), ..standby("a", 20) };
        assert_eq!(position("ANY 2 (a, b)", &[gone, rebuilt]), 0);
    }

    #[test]
    fn this_node_is_left_out_unless_a_standby_has_its_name() {
        let setting = Setting { own_names: &["a".into()], synchronous: false };
        assert_eq!(position_as(setting, "a, b", &[standby("b", 10)]), 10);
        assert_eq!(position_as(setting, "ANY 2 (a, b)", &[standby("b", 10)]), 10);
        assert_eq!(position_as(setting, "ANY 1 (a, b)", &[]), 0);
        assert_eq!(position_as(setting, "a", &[]), u64::MAX);
        assert_eq!(position_as(setting, "a", &[standby("a", 5)]), 5);
    }

    #[test]
    fn a_synchronous_subscriber_is_never_waited_for() {
        let setting = Setting { own_names: &[], synchronous: true };
        let (b, z) = (standby("b", 10), peer(Kind::Subscriber, "z", 5));
        assert_eq!(position_as(setting, "FIRST 1 (z)", &[z]), u64::MAX);
        assert_eq!(position_as(setting, "FIRST 2 (z, b)", &[z, b]), 10);
        assert_eq!(position_as(setting, "ANY 2 (*)", &[z, b]), 10);
        assert_eq!(position_as(setting, "ANY 1 (z, b)", &[z]), 0);
        assert_eq!(position("ANY 2 (z, b)", &[z, b]), 0);
    }

    #[test]
    fn a_subscriber_that_is_only_a_spare_lowers_nothing() {
        let setting = Setting { own_names: &[], synchronous: true };
        let (a, b, z) = (standby("a", 20), standby("b", 10), peer(Kind::Subscriber, "z", 5));
        for text in ["FIRST 2 (a, b, z)", "FIRST 2 (a, b, *)", "FIRST 2 (*)", "ANY 2 (*)"] {
            assert_eq!(position_as(setting, text, &[z, a, b]), 10, "{text}");
            assert_eq!(position_as(setting, text, &[z, a]), 20, "{text}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn that_many_distinct_standbys_have_the_position(
            first: bool, count in 1usize..4, flushed in prop::collection::vec((0usize..4, 1u64..50, any::<bool>()), 0..6),
        ) {
            let names = ["a", "b", "c", "d"];
            let peers: Vec<Peer> = flushed.iter()
                .map(|&(n, lsn, up)| Peer { pid: up.then_some(1), ..standby(names[n], lsn) })
                .collect();
            let reached = position(&format!("{} {count} (a, b, c)", if first { "FIRST" } else { "ANY" }), &peers);
            let having = (0..3).filter(|&n| flushed.iter().any(|&(m, lsn, _)| m == n && lsn >= reached));
            prop_assert!(reached == 0 || having.count() >= count);
        }
    }
}
