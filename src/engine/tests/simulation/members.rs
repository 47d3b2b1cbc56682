//! The engine's `lease` on a simulated node, joined to it as src/server/lease joins it to a real one.
//!
//! No other file of the simulator knows its rules. `links.rs` carries the messages, and `failovers.rs` checks what
//! comes of them.

use std::path::Path;
use std::rc::{Rc, Weak};

use slotguard_engine::lease::Context;
use slotguard_engine::lease::duties::Duties;
use slotguard_engine::lease::primary::{MemberStatus, Members, Settings};
use slotguard_engine::lease::promotion;
pub use slotguard_engine::lease::promotion::Verdict;
use slotguard_engine::lease::standby::{Lease, Requester};
use slotguard_engine::lease::votes::{Outcome, Voter};
use slotguard_engine::lease::walsender::{Leaving, Positions, Responder};
use slotguard_engine::node;
use slotguard_engine::session::{self, Failover};
use slotguard_model::fork::Failovers;
use slotguard_model::lease::message::{Abstention, Answer};
pub use slotguard_model::lease::message::{Reply, Request};
use slotguard_model::lease::readiness::Report;
use slotguard_model::lease::roster::Vote;
use slotguard_model::lease::{Doubt, Membership, Mode, NodeId};
use slotguard_model::node::{NodeState, Promotion, Start, TermId};
use slotguard_model::replayed::ReplayedSlots;
use slotguard_model::stored::Stored;
use slotguard_model::{Lsn, Moment, Name};

use crate::cluster::{Cluster, NAMES, NODES, tell};
use crate::node::{Config, STANDBY_TIMEOUT};
use crate::process::Process;
use crate::wal::narrow;

/// The lease's share of a node's shared memory.
#[derive(Default)]
pub struct Roles {
    /// What the postmaster has found.
    stored: Option<Membership>,
    is_plain_restart: bool,
    lease: Lease,
    promotion_requested: Option<Moment>,
    has_target: bool,
    members: Members,
    /// The news that the worker has seen.
    news: u64,
    /// What a standby's worker has last had to tell the primary.
    report: Option<Report>,
}

pub struct Walreceiver {
    requester: Requester,
    at: usize,
    pid: i32,
}

pub struct Walsender(Box<Responder>);

fn settings(config: Config) -> Settings {
    let mode = if config.is_auto { Mode::Auto } else { Mode::Manual };
    Settings { mode, window: config.window, standby_timeout: STANDBY_TIMEOUT }
}

impl Cluster {
    fn with_roles<R>(&self, at: usize, work: impl FnOnce(&mut Roles, Context) -> R) -> R {
        let (memory, wal_end) = {
            let node = self.node(at);
            (node.run.memory.clone(), node.wal.end())
        };
        work(&mut memory.roles.borrow_mut(), Context { now: self.now(at), wal_end })
    }

    /// A node that has left its timeline keeps that one's files, until it has any of the next.
    fn end_of_files(&self, at: usize) -> Lsn {
        let node = self.node(at);
        node.left_timeline.filter(|&(fork, _)| fork == node.wal.end()).map_or(node.wal.end(), |(_, end)| end)
    }

    /// The postmaster's part of a start.
    pub fn start_member(&self, at: usize, has_backup_label: bool) {
        let (wal_end, node) = (self.end_of_files(at), self.node(at));
        let start = Start {
            system_id: 1,
            directory: node.machine.directory,
            new_token: self.serial().into(),
            has_standby_signal: node.has_standby_signal,
            has_recovery_signal: false,
            has_backup_label,
            was_in_recovery: node.was_in_recovery,
            timeline: node.wal.up_to(node.min_recovery).timeline(),
            wal_end,
        };
        drop(node);
        let started = self.session(at, |world| {
            Some(world.alone(|| (node::start(world, start), node::is_plain_restart(world))))
        });
        let (state, is_plain_restart) = started.expect("nothing comes between the postmaster's calls");
        self.with_roles(at, |roles, _| {
            (roles.stored, roles.is_plain_restart) = (state.and_then(|it| it.membership), is_plain_restart);
        });
    }

    pub fn duties(&self, at: usize, pid: i32) -> Box<dyn Duties> {
        Box::new(WorkerDuties { cluster: self.itself.clone(), at, pid, stored: 0 })
    }

    /// This standby's newest report, if it has made one since the last call.
    pub fn take_report(&self, at: usize) -> Option<Report> {
        self.with_roles(at, |roles, _| roles.report.take())
    }

    /// Whether this primary's worker has been woken to open, configure or log the table of members.
    pub fn wants_worker(&self, at: usize) -> bool {
        let settings = settings(self.node(at).config);
        self.with_roles(at, |Roles { members, news, .. }, _| {
            members.news() != *news
                || members.unlogged_since().is_some()
                || members.settings() != Some(settings)
        })
    }

    /// Whether this primary knows whom to wait for, and whether it is in doubt.
    pub fn has_judged(&self, at: usize) -> bool {
        self.with_roles(at, |roles, _| roles.members.settings().is_some())
    }

    /// How far this primary's consumers may go.
    pub fn cleared(&self, at: usize) -> Lsn {
        match self.has_judged(at) {
            true => self.with_roles(at, |roles, cx| roles.members.cleared(cx)),
            false if self.has_members(at) => Lsn::NONE,
            false => self.node(at).wal.end(),
        }
    }

    pub fn has_members(&self, at: usize) -> bool {
        self.with_roles(at, |roles, _| match roles.members.settings() {
            Some(_) => !roles.members.is_empty(),
            None => roles.stored.iter().any(|stored| !stored.roster.seats.is_empty()),
        })
    }

    pub fn members(&self, at: usize) -> Vec<MemberStatus> {
        self.with_roles(at, |roles, cx| roles.members.statuses(cx))
    }

    /// Also while it waits for votes.
    pub fn doubt(&self, at: usize) -> Option<Doubt> {
        self.with_roles(at, |roles, _| roles.members.doubt())
    }

    /// Whether [`Cluster::doubt`] can be trusted. After a plain restart that takes no worker.
    pub fn knows_of_doubt(&self, at: usize) -> bool {
        let had_none = |roles: &Roles| roles.stored.as_ref().is_none_or(|stored| stored.doubt.is_none());
        self.has_judged(at) || self.with_roles(at, |roles, _| roles.is_plain_restart && had_none(roles))
    }

    /// Returns whether there was a doubt to end.
    pub fn accept_failover(&self, at: usize) -> bool {
        self.with_roles(at, |roles, cx| roles.members.accept(cx).is_some())
    }

    pub fn release_standby(&self, at: usize, name: Name) -> Vec<NodeId> {
        self.with_roles(at, |roles, cx| roles.members.release(name, cx).unwrap_or_default())
    }

    /// The worker's last pass before a shutdown.
    pub fn close_members(&self, at: usize) {
        self.with_roles(at, |roles, cx| roles.members.close(cx));
    }

    /// When a member of this primary's is next overdue, unless it is heard from.
    pub fn next_expiry(&self, at: usize) -> Option<Moment> {
        let now = self.now(at);
        self.members(at).iter().filter_map(|status| status.due_at).filter(|&at| at > now).min()
    }

    /// What the node has on its disk, unless that is another's and its next start will find so.
    pub fn stored_state(&self, at: usize) -> Option<NodeState> {
        let node = self.node(at);
        let state = NodeState::from_file(&node.disk.read(Path::new(node::PATH)).ok()?).ok()?;
        (state.directory == node.machine.directory && !node.has_backup_label).then_some(state)
    }

    pub fn id(&self, at: usize) -> Option<NodeId> {
        self.stored_state(at).map(|state| state.id())
    }

    /// Whether the node would be covered if it were promoted now, and every other node then voted.
    pub fn would_be_covered(&self, at: usize) -> bool {
        let Some(membership) = self.node(at).wal.whole().membership.clone() else { return false };
        let Some(state) = self.stored_state(at).filter(|_| membership.doubt.is_none()) else { return false };
        let acknowledged = self.end_of_files(at).max(state.flushed);
        if self.node(at).wal.end() < acknowledged {
            return false;
        }
        let lease = self.with_roles(at, |roles, cx| roles.lease.pairing(cx.now));
        match Voter::of(&state).stand(&membership.roster, lease) {
            Outcome::Covered(_) => true,
            Outcome::Election(mut election) => {
                let vote = Vote { term: election.term, candidate: state.id() };
                for other in (0..NODES)
                    .filter(|&it| it != at && !self.is_twin(it))
                    .filter_map(|it| self.stored_state(it))
                {
                    election.count(other.id(), Voter::of(&other).vouches(vote));
                }
                election.is_won()
            }
            Outcome::Flawed(_) => false,
        }
    }

    pub fn note_promotion_request(&self, at: usize, has_target: bool) {
        self.with_roles(at, |roles, cx| {
            roles.has_target = has_target;
            roles.promotion_requested.get_or_insert(cx.now);
        });
    }
}

impl Process<'_> {
    /// What the ending is to say of this node's promotion.
    pub fn promotion(&self) -> Promotion {
        let first_xid = narrow(self.node().wal.whole().next_xid);
        let (lease, requested, has_target) = self.cluster.with_roles(self.at, |it, cx| {
            (it.lease, it.promotion_requested.unwrap_or(cx.now), it.has_target)
        });
        self.alone(|| promotion::note(self, lease, requested, has_target, first_xid))
    }
}

impl session::Members for Process<'_> {
    fn members_flushed(&self) -> Lsn {
        self.cluster.cleared(self.at)
    }

    fn has_members(&self) -> bool {
        self.cluster.has_members(self.at)
    }

    fn members_logged(&self) -> Option<Lsn> {
        self.cluster.with_roles(self.at, |roles, _| roles.members.first_record())
    }

    fn failovers(&self) -> Failovers {
        self.cluster.with_roles(self.at, |roles, _| match roles.members.settings() {
            Some(_) => roles.members.failovers(),
            None => roles.stored.as_ref().map(|it| it.failovers).unwrap_or_default(),
        })
    }

    fn failover(&self) -> Failover {
        match self.cluster.knows_of_doubt(self.at) {
            true => self.cluster.with_roles(self.at, |roles, _| roles.members.failover()),
            false => Failover::NotJudged,
        }
    }

    /// A consumer that waits is one that comes again.
    fn await_votes(&self) {}
}

impl Walreceiver {
    pub fn new(cluster: &Cluster, at: usize, pid: i32) -> Walreceiver {
        let (world, lease) = (Process::new(cluster, at, pid), cluster.with_roles(at, |it, _| it.lease));
        Walreceiver { requester: world.alone(|| Requester::new(&world, lease)), at, pid }
    }

    /// Its calls can fail, but nothing comes between them.
    pub fn run<R>(&mut self, cluster: &Cluster, work: impl FnOnce(&mut Requester, &Process<'_>) -> R) -> R {
        let world = Process::new(cluster, self.at, self.pid);
        let outcome = world.alone(|| work(&mut self.requester, &world));
        cluster.with_roles(self.at, |roles, _| roles.lease = self.requester.lease);
        outcome
    }

    pub fn due_at(&self) -> Option<Moment> {
        self.requester.due_at()
    }

    pub fn is_waiting(&self) -> bool {
        self.requester.is_waiting()
    }

    pub fn next(&mut self, cluster: &Cluster) -> Option<Request> {
        let abstention = (!cluster.node(self.at).config.is_auto).then_some(Abstention::OwnBarrier);
        self.run(cluster, |requester, world| requester.next(world, abstention))
    }

    pub fn receive(&mut self, cluster: &Cluster, reply: Reply) {
        match reply {
            Reply::Noted | Reply::AskAgain | Reply::Answer(Answer::Seated(_)) => {}
            Reply::Answer(answer) if self.requester.lease.outcome == Some(Ok(answer)) => {}
            _ => tell!(cluster, self.at, "is told {reply:?}"),
        }
        match reply {
            Reply::Welcome { .. } => cluster.note_use_of_id(self.at),
            Reply::Copy => cluster.count("copies of members found out"),
            Reply::Leave => cluster.count("members that leave"),
            _ => {}
        }
        self.run(cluster, |requester, world| requester.receive(world, reply));
    }
}

impl Walsender {
    pub fn new(standby: usize) -> Walsender {
        Walsender(Box::new(Responder::new(NAMES[standby].into())))
    }

    pub fn begin_stream(&mut self) {
        self.0.begin_stream(false);
    }

    pub fn acknowledge(&mut self, cluster: &Cluster, at: usize, status: Status) -> Option<Reply> {
        cluster.with_roles(at, |roles, cx| self.0.acknowledge(&mut roles.members, status, cx))
    }

    pub fn answer(&mut self, cluster: &Cluster, at: usize, request: Request) -> Reply {
        let is_synchronous = matches!(request, Request::Abstain(_)) && cluster.once_in("synchronous", 4);
        let leaving = Leaving { is_possible: cluster.node(at).run.worker_pid.is_some(), is_synchronous };
        cluster.with_roles(at, |roles, cx| self.0.answer(&mut roles.members, request, leaving, cx))
    }

    pub fn hang_up(&self, cluster: &Cluster, at: usize) {
        cluster.with_roles(at, |roles, _| self.0.hang_up(&mut roles.members));
    }
}

pub type Status = Positions;

struct WorkerDuties {
    cluster: Weak<Cluster>,
    at: usize,
    pid: i32,
    /// The version of the membership that this worker last wrote to the file.
    stored: u64,
}

impl WorkerDuties {
    fn cluster(&self) -> Rc<Cluster> {
        self.cluster.upgrade().expect("a worker runs in its cluster")
    }
}

impl Duties for WorkerDuties {
    fn report(&mut self, report: &Report) {
        self.cluster().with_roles(self.at, |roles, _| roles.report = Some(*report));
    }

    fn promotion(&self) -> Promotion {
        Process::new(&self.cluster(), self.at, self.pid).promotion()
    }

    fn open(&mut self, state: &NodeState, term: TermId, records: &ReplayedSlots) {
        let (cluster, at) = (self.cluster(), self.at);
        if cluster.has_judged(at) {
            return;
        }
        let verdict = cluster.with_roles(at, |roles, cx| {
            let node = cluster.node(at);
            let (verdict, membership) = promotion::judge(state, term, records, &node.prefix().history);
            roles.members = Members::open(&membership, settings(node.config), cx);
            verdict
        });
        cluster.note_verdict(at, verdict);
    }

    fn store(&mut self) -> Option<Membership> {
        let (cluster, at) = (self.cluster(), self.at);
        let config = cluster.node(at).config;
        let (membership, events) = cluster.with_roles(at, |Roles { members, news, .. }, cx| {
            let planned = (members.plan(settings(config), self.stored, cx), members.take_events());
            *news = members.news();
            planned
        });
        events.into_iter().for_each(|event| cluster.note_change_of_members(at, event));
        let membership = membership?;
        node::store_membership(&Process::new(&cluster, at, self.pid), &membership).ok()?;
        self.stored = membership.roster.version;
        Some(membership)
    }

    fn note_logged(&mut self, end: Lsn) {
        self.cluster().with_roles(self.at, |roles, cx| roles.members.note_logged(self.stored, end, cx));
    }
}
