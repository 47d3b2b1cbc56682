//! The checks of `slotguard.barrier = auto`, and of what the standbys have reported.

use slotguard_model::barrier::{Member, Quorum};
use slotguard_model::claim;
use slotguard_model::lease::message::Answer;
use slotguard_model::quorum::{Kind, Peer};
use slotguard_model::status::StatusRows;
use slotguard_pg::{server, wal};

use super::finding::{Finding, error, set_and_reload, warning};
use crate::api::readiness::Guarded;
use crate::server::consumer::{barrier, senders};
use crate::server::error::explain_doubt;
use crate::server::lease::{state, walreceiver};
use crate::server::settings;

const LOOK: &str = "SELECT * FROM slotguard.standbys;";

/// What the `barrier` check finds when the barrier is `auto`.
pub(super) fn auto() -> Vec<Finding> {
    if server::in_recovery() {
        return own_lease().into_iter().collect();
    }
    let members = state::members();
    if members.is_empty() {
        let message = "no standby holds a lease, so a failover now would leave the new primary in doubt";
        return vec![warning(message, LOOK)];
    }
    let peers = senders::peers();
    let is_connected = |id| peers.iter().any(|peer| peer.pid.is_some() && peer.id == Some(id));
    let is_stalled =
        barrier::stalled_since().is_some() || !members.iter().all(|it| is_connected(it.member.id));
    let stall = state::shortfall(wal::end()).filter(|_| is_stalled);
    let stall = stall.map(|shortfall| error(format!("consumers must wait for {shortfall}"), LOOK));
    stall.into_iter().chain(synchronous_subscribers(&peers)).collect()
}

fn own_lease() -> Option<Finding> {
    // Whether the primary runs with `auto` is known from its answer alone.
    let why = match (walreceiver::abstention().map(Err)).or(state::with_lease(|lease, _| lease.outcome())) {
        _ if state::covered_until().is_some() => return None,
        Some(Ok(Answer::Revoke(why) | Answer::Postpone(why))) if why.is_by_choice() => return None,
        Some(Ok(Answer::Revoke(why) | Answer::Postpone(why))) => why.to_string(),
        Some(Ok(Answer::Grant(_))) => "the primary has not renewed it".into(),
        Some(Err(why)) => why.to_string(),
        None => "no primary with slotguard has answered it".into(),
    };
    let message = format!("this standby has no lease, and promoted now it may be in doubt: {why}");
    Some(warning(message, format!("{LOOK} -- on the primary")))
}

/// Such a subscriber acknowledges a commit only when it has got it through the barrier.
fn synchronous_subscribers(peers: &[Peer]) -> Vec<Finding> {
    let names = server::setting(c"synchronous_standby_names").unwrap_or_default();
    let listed =
        Quorum::of_synchronous_names(&names).ok().flatten().map_or(Vec::new(), |quorum| quorum.members);
    let is_listed = |peer: &Peer| {
        listed.iter().any(|member| match member {
            Member::Named(name) => peer.answers_to(name),
            Member::Wildcard => true,
        })
    };
    let finding = |peer: &Peer| {
        let (name, seconds) = (peer.application, settings::failover_window().as_secs());
        warning(
            format!(
                "commits wait for the subscriber \"{name}\", so a standby that dies stops them for up to {seconds} s"
            ),
            set_and_reload("slotguard.barrier", "SYNCHRONOUS") + " -- or shorten slotguard.failover_window",
        )
    };
    let is_subscriber =
        |peer: &Peer| peer.kind == Kind::Subscriber && claim::claimant(&peer.application).is_none();
    peers.iter().filter(|peer| is_subscriber(peer) && is_listed(peer)).map(finding).collect()
}

pub(super) fn doubt(_: &StatusRows) -> Vec<Finding> {
    let finding = |doubt| {
        error(
            format!(
                "this node may lack transactions that consumers have received. {}",
                explain_doubt(&doubt)
            ),
            "SELECT slotguard.accept_failover(); -- once nothing is known to be lost, or each consumer is mended",
        )
    };
    state::doubt().filter(|_| settings::enabled()).map(finding).into_iter().collect()
}

pub(super) fn standbys(_: &StatusRows) -> Vec<Finding> {
    if server::in_recovery() || !settings::enabled() {
        return Vec::new();
    }
    let hint = "SELECT * FROM slotguard.check() WHERE severity <> 'ok'; -- on that standby";
    Guarded::now()
        .recorded()
        .complaints()
        .into_iter()
        .map(|(_, complaint)| warning(complaint, hint))
        .collect()
}
