//! The standby's part. Its walreceiver greets the primary, votes, asks to be a member, stores each roster, renews a
//! pair's lease, reports on the slots, and leaves.
//!
//! Whatever the primary is to rely on is in the node state first: a roster, a vote, the new id of a node that has left.
//!
//! # Why a lease ends before the primary's promise
//!
//! 1. A grant is a length of time, never a time of day, so the two clocks need not agree.
//! 2. The standby counts it from when it sent the request, and the primary from when it answered, which
//!    is later. So a message that is held up on its way can only shorten the lease. One request is out
//!    at a time, so each answer belongs to the last request.
//! 3. The standby takes off a twentieth, in case its clock runs slower than the primary's. That clock
//!    must go on counting while the machine is suspended.
//! 4. The standby takes each answer before it asks again. The primary relies on that.
//! 5. The lease is kept in shared memory alone. A node that has restarted, and any copy of it, has none.

use std::collections::VecDeque;
use std::time::Duration;

use slotguard_model::Moment;
use slotguard_model::lease::message::{Abstention, Answer, Obstacle, Reply, Request};
use slotguard_model::lease::readiness::{Page, Report};
use slotguard_model::lease::roster::{Pairing, Vote};
use slotguard_model::lease::{Membership, NodeId, SHORTEST_WINDOW};
use slotguard_model::node::{NodeState, TermId};

use super::votes::Voter;
use crate::node;
use crate::world::{Fault, LogLine, Observer};

/// A grant is shortened by one part in this many.
const DRIFT_MARGIN: u32 = 20;
/// A lease is renewed this many times in its length, and at least once in `LONGEST_PAUSE`. So nearly all
/// of the window is left when the primary dies.
const RENEWALS: u32 = 8;
/// After a refusal, the pause before the next request doubles from the one to the other.
pub(super) const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
pub(super) const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// What the standby holds. It outlives the walreceiver, which alone changes it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lease {
    /// When the lease ends, or ended. None if there has been none since the server started.
    pub(super) until: Option<Moment>,
    pub(super) pairing: Pairing,
    /// When it was last asked for. The primary was running later than that.
    pub(super) renewed_at: Moment,
    /// Whether the other members' votes would cover it. None until a primary has said anything on that.
    pub rests_on_majority: Option<bool>,
    /// The answer to the last request on the newest connection, or why none is made. None if the upstream has not
    /// answered, as one without slotguard never does.
    pub outcome: Option<Result<Answer, Abstention>>,
}

impl Lease {
    /// How much longer the lease lasts. None if there is none.
    pub fn left(&self, now: Moment) -> Option<Duration> {
        self.until.filter(|&until| now < until).map(|until| until.since(now))
    }

    /// What the lease was granted under, if it still lasts.
    pub fn pairing(&self, now: Moment) -> Option<Pairing> {
        self.left(now).map(|_| self.pairing)
    }

    fn end(&mut self, now: Moment) {
        self.until = self.until.map(|until| until.min(now));
    }

    fn void(&mut self, now: Moment) {
        self.end(now);
        self.rests_on_majority = Some(false);
    }
}

/// A stream has ended. The startup process may turn to the archive or to another timeline next, and the server then
/// forgets how far this node had got.
pub fn store_flushed(world: &dyn Observer) {
    let received = world.received();
    node::update(world, |state| state.note_flushed(received)).unwrap_or_else(|fault| world.report(&fault));
}

/// The state of one connection. The caller puts `lease` into shared memory after each call, before it sends anything.
pub struct Requester {
    pub lease: Lease,
    id: NodeId,
    /// The term of the primary, once that has welcomed this id.
    term: Option<TermId>,
    /// What is to be said next, before anything that is merely due.
    queue: VecDeque<Request>,
    must_greet: bool,
    /// The upstream has answered within the stream, and so has slotguard.
    is_heard: bool,
    /// How many requests have not been answered. Only [`Requester::leave`] makes it more than one.
    unanswered: usize,
    /// When the last request was sent.
    sent_at: Moment,
    /// What the primary has last been told of why this standby wants to be no member.
    abstained: Option<Abstention>,
    /// When to ask or abstain again, if ever.
    ask_at: Option<Moment>,
    pause: Duration,
    /// What is left to send of a report.
    pages: VecDeque<Page>,
}

impl Requester {
    pub fn new(world: &dyn Observer, lease: Lease) -> Requester {
        store_flushed(world);
        // A wrong id is found out at the welcome.
        let id =
            node::load(world).inspect_err(|fault| world.report(fault)).map(|it| it.id()).unwrap_or_default();
        let mut requester = Requester {
            lease: Lease { outcome: None, ..lease },
            id,
            term: None,
            queue: VecDeque::new(),
            must_greet: false,
            is_heard: false,
            unanswered: 0,
            sent_at: world.now(),
            abstained: None,
            ask_at: Some(world.now()),
            pause: SHORTEST_PAUSE,
            pages: VecDeque::new(),
        };
        requester.queue.push_back(requester.greeting(world));
        requester
    }

    fn greeting(&self, world: &dyn Observer) -> Request {
        Request::Greet { id: self.id, wal_end: world.received().max(world.end_of_wal()) }
    }

    /// What must be said without delay: before the stream begins, and when the walreceiver is exiting.
    pub fn urgent(&mut self, world: &dyn Observer) -> Option<Request> {
        if self.is_waiting() {
            return None;
        }
        self.queue.pop_front().inspect(|_| (self.unanswered, self.sent_at) = (1, world.now()))
    }

    /// The upstream has ignored the greeting, and is a primary. It runs release 0.2.0, which grants a new lease in a
    /// moment, or it has lost the library, and its consumers pass every member.
    pub fn note_unguarded_primary(&mut self, world: &dyn Observer) {
        self.lease.void(world.now());
        let is_named = |state: &NodeState| {
            Voter::of(state)
                .roster
                .is_some_and(|it| it.primary == state.id() || it.seat(state.id()).is_some())
                && Voter::of(state).roster.is_some_and(|it| it.term != TermId::OLD)
        };
        if node::load(world).is_ok_and(|state| is_named(&state)) {
            let why = "its primary does not run this release of slotguard, and waits for no member";
            let _ = self.renew(world, why, false).inspect_err(|fault| world.report(fault));
        }
    }

    pub fn begin_stream(&mut self, world: &dyn Observer) {
        // The time of day outlasts a reboot, as the id does.
        let hello = Request::Hello { id: self.id, session: world.time_of_day().0 as u64 };
        (self.unanswered, self.is_heard, self.queue) = (0, false, [hello].into());
    }

    /// Queues a report, in place of what is left of an older one.
    pub fn report(&mut self, report: &Report) {
        self.pages = report.pages().into();
    }

    /// Whether a request has not been answered yet. Nothing more is sent until it is, so an upstream
    /// without slotguard gets the greeting and no more, and a cut link fills no buffer.
    pub fn is_waiting(&self) -> bool {
        self.unanswered > 0
    }

    /// When [`Requester::next`] has something to send, if no reply, report or reload comes first.
    pub fn due_at(&self) -> Option<Moment> {
        if self.is_waiting() { None } else { self.ask_at }
    }

    /// The request to send now, if any. `abstention`: why this standby's settings keep it from being a member.
    pub fn next(&mut self, world: &dyn Observer, abstention: Option<Abstention>) -> Option<Request> {
        if self.is_waiting() || !self.queue.is_empty() {
            return self.urgent(world);
        }
        // A primary of release 0.2.0 does not know this reason. Any other has the standby greet it first.
        let is_unknown = abstention == Some(Abstention::Delayed) && self.term.is_none();
        let abstention = if is_unknown && self.abstained.is_none() { None } else { abstention };
        let is_due = self.ask_at.take_if(|at| *at <= world.now()).is_some() || abstention != self.abstained;
        let request = is_due.then(|| self.ask(world, abstention));
        self.queue.extend(request.or_else(|| self.pages.pop_front().map(Request::Report)));
        self.urgent(world)
    }

    fn ask(&mut self, world: &dyn Observer, abstention: Option<Abstention>) -> Request {
        (self.ask_at, self.abstained) = (None, abstention);
        match abstention {
            _ if std::mem::take(&mut self.must_greet) && self.term.is_none() => self.greeting(world),
            Some(why) => self.abstain(why, world.now()),
            None if self.term.is_some() => Request::Join,
            None => Request::Ask,
        }
    }

    /// The walreceiver is exiting. Returns the request that lets the primary go on at once, if there is one. A member gives
    /// up nothing until the primary has answered, since that may be dead, and this standby its successor.
    pub fn leave(&mut self, world: &dyn Observer, why: Abstention) -> Option<Request> {
        let request = match self.term {
            _ if !self.is_heard => return None,
            Some(_) => Request::Abstain(why),
            None if why == Abstention::ShuttingDown => self.abstain(why, world.now()),
            None => return None,
        };
        (self.unanswered, self.abstained) = (self.unanswered + 1, Some(why));
        Some(request)
    }

    fn abstain(&mut self, why: Abstention, now: Moment) -> Request {
        // A primary of release 0.2.0 lets the member go on its word.
        self.lease.void(now);
        (self.abstained, self.lease.outcome) = (Some(why), Some(Err(why)));
        Request::Abstain(why)
    }

    pub fn receive(&mut self, world: &dyn Observer, reply: Reply) {
        if !matches!(reply, Reply::AskAgain | Reply::Store(_)) {
            let Some(unanswered) = self.unanswered.checked_sub(1) else { return };
            (self.unanswered, self.is_heard) = (unanswered, true);
        }
        let outcome = match reply {
            Reply::Noted => return,
            Reply::Answer(answer) => return self.take_answer(answer, world.now()),
            Reply::AskAgain => Ok(()),
            Reply::Welcome { term, asked } => self.take_welcome(world, term, asked),
            Reply::Store(membership) => self.store(world, *membership),
            Reply::Copy => {
                self.renew(world, "it is a copy of a member, or has lost WAL that it had acknowledged", false)
            }
            Reply::Leave => self.renew(world, "it has left its primary", true),
        };
        match outcome {
            Ok(()) => (self.ask_at, self.pause) = (Some(world.now()), SHORTEST_PAUSE),
            Err(fault) => {
                world.report(&fault);
                self.ask_at = Some(world.now() + LONGEST_PAUSE);
            }
        }
    }

    fn take_answer(&mut self, answer: Answer, now: Moment) {
        let before = match self.abstained {
            None => self.lease.outcome.replace(Ok(answer)),
            Some(_) if matches!(answer, Answer::Postpone(_)) => Some(Ok(answer)),
            // An answer that crosses the standby's leaving must not bring the lease back.
            Some(_) => return,
        };
        let pause = match answer {
            // The primary learns from the next request that the lease has arrived.
            Answer::Lease { .. } if !matches!(before, Some(Ok(Answer::Lease { .. }))) => SHORTEST_PAUSE,
            Answer::Grant(time) | Answer::Lease { time, .. } => time.max(SHORTEST_WINDOW) / RENEWALS,
            Answer::Seated(pause) => pause,
            // The greeting and the request take turns, and are one attempt.
            Answer::Postpone(Obstacle::Ungreeted | Obstacle::InUse) => 2 * self.pause,
            _ if before != Some(Ok(answer)) => SHORTEST_PAUSE,
            _ => 2 * self.pause,
        };
        self.pause = pause.clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        self.ask_at = self.ask_at.into_iter().chain([self.sent_at + self.pause]).min();
        let (time, pairing) = match (answer, self.term) {
            (Answer::Grant(time), _) => (time, Pairing { term: TermId::OLD, generation: 0 }),
            (Answer::Lease { time, generation }, Some(term)) => (time, Pairing { term, generation }),
            (Answer::Revoke(_), _) => return self.lease.void(now),
            (Answer::Postpone(Obstacle::Ungreeted | Obstacle::InUse), _) => {
                return (self.term, self.must_greet) = (None, true);
            }
            _ => return,
        };
        (self.lease.until, self.lease.pairing) = (Some(self.sent_at + (time - time / DRIFT_MARGIN)), pairing);
        self.lease.renewed_at = self.sent_at;
    }

    fn take_welcome(&mut self, world: &dyn Observer, term: TermId, asked: Option<Vote>) -> Result<(), Fault> {
        let (state, vouches) = node::update(world, |state| {
            let vouches = asked.is_some_and(|vote| state.id() == self.id && Voter::of(state).vouches(vote));
            state.vote = if vouches { asked } else { state.vote };
            // The records can be megabytes, and a voter does not go by them.
            let folded = state.folded.take();
            (std::mem::replace(state, NodeState { folded, ..state.clone() }), vouches)
        })?;
        let voter = Voter::of(&state);
        if std::mem::replace(&mut self.id, voter.id) != voter.id {
            self.queue.push_back(self.greeting(world));
            return Ok(());
        } else if !voter.may_acknowledge(term) {
            return self.renew(
                world,
                "it has voted for a successor of this primary, or has been promoted itself",
                false,
            );
        }
        self.term = Some(term);
        if voter.roster.is_none_or(|roster| roster.term != term) {
            self.lease.void(world.now());
        }
        if asked.is_some() {
            world.log(LogLine::info(match vouches {
                true => "slotguard votes for the new primary",
                false => "slotguard does not vote for the new primary: it was no longer a member, or this node has voted for another",
            }));
            self.queue.push_back(Request::Ballot(vouches));
        }
        if let Some((left, id)) = state.left
            && (left == term || left == TermId::OLD)
        {
            self.queue.push_back(Request::Left(id));
        }
        Ok(())
    }

    fn store(&mut self, world: &dyn Observer, membership: Membership) -> Result<(), Fault> {
        let (pairing, version) = (membership.roster.pairing(), membership.roster.version);
        if self.term != Some(pairing.term) {
            return Ok(());
        }
        let stored = node::update(world, |state| {
            state.adopt(membership);
            (state.id() == self.id).then(|| Voter::of(state).rests_on_majority())
        })?;
        self.lease.rests_on_majority = stored.or(Some(false));
        if self.lease.pairing != pairing {
            self.lease.end(world.now());
        }
        match stored {
            Some(_) => self.queue.push_back(Request::Stored(version)),
            // The node state has been lost, and with it the id.
            None => self.term = None,
        }
        Ok(())
    }

    /// Gives up this node's id. It is a new node from now on, which no roster names.
    fn renew(&mut self, world: &dyn Observer, why: &str, is_leaving: bool) -> Result<(), Fault> {
        self.lease.void(world.now());
        let (token, left) = (world.random()?, self.term.take().zip(is_leaving.then_some(self.id)));
        let (id, left) = node::update(world, |state| {
            let left = left.filter(|&(term, _)| Voter::of(state).may_leave(term));
            (state.token, state.vote, state.left) = (token, None, left);
            (state.id(), left)
        })?;
        self.id = id;
        world.log(LogLine::info(format!("slotguard takes this standby for a new node: {why}")));
        self.queue = [left.map_or_else(|| self.greeting(world), |(_, id)| Request::Left(id))].into();
        Ok(())
    }
}
