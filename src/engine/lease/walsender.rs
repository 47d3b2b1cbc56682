//! A physical walsender's part: it answers its standby's requests from the primary's table, and enters there what the
//! standby has flushed.
//!
//! Nothing counts until the standby has been welcomed and has then asked to join: only its id tells a member from a copy
//! of one, and only the standby knows whether it has voted. Any client with the REPLICATION attribute can greet. Such a
//! client can already hold up commits by taking the name of a synchronous standby.

use slotguard_model::lease::NodeId;
use slotguard_model::lease::message::{Answer, Obstacle, Reply, Request, Said};
use slotguard_model::lease::readiness::Report;
use slotguard_model::{Lsn, Moment, Name};

use super::Context;
use super::primary::{Caller, Greeting, Members};

/// What a standby's status message says of this primary's WAL.
#[derive(Clone, Copy, Debug, Default)]
pub struct Positions {
    pub flushed: Lsn,
    pub replayed: Lsn,
}

/// What bears on whether a member may leave.
#[derive(Clone, Copy, Debug, Default)]
pub struct Leaving {
    /// The worker is there to let it go, and the server is not shutting down. Otherwise a member that gave up its id would
    /// lose its cover and its vote for nothing.
    pub is_possible: bool,
    /// synchronous_standby_names lists it.
    pub is_synchronous: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    #[default]
    Unknown,
    Welcomed,
    Joined,
}

/// The state of one connection.
#[derive(Default)]
pub struct Responder {
    caller: Caller,
    stage: Stage,
    greeted_at: Option<Moment>,
    said: Said,
    /// The stream is on an old timeline, or began while this node was a standby. Its positions may lie beyond the fork.
    is_outdated: bool,
    /// The end of the WAL at an earlier request, and when that was. Under load a standby is never quite
    /// at the end, so it has caught up if it gets there soon enough.
    target: Option<(Lsn, Moment)>,
    has_met_target: bool,
    /// The last roster that it has been told of, and whether it was told to store that.
    prompted: Option<(u64, bool)>,
    /// The report whose pages are arriving, and the last that is complete.
    incoming: Report,
    report: Option<Report>,
}

impl Responder {
    /// `name` is the client's application_name.
    pub fn new(name: Name) -> Responder {
        Responder { caller: Caller { name, ..Caller::default() }, ..Responder::default() }
    }

    pub fn begin_stream(&mut self, is_outdated: bool) {
        (self.is_outdated, self.said, self.stage) =
            (is_outdated, Said::default(), self.stage.min(Stage::Welcomed));
    }

    pub fn hang_up(&self, members: &mut Members) {
        members.hang_up(&self.caller);
    }

    pub fn said(&self) -> Said {
        self.said
    }

    /// A report that has arrived since the last call.
    pub fn take_report(&mut self) -> Option<Report> {
        self.report.take()
    }

    /// A status message has arrived. Returns what to send the standby. This follows each answer within a stream too.
    pub fn acknowledge(&mut self, members: &mut Members, positions: Positions, cx: Context) -> Option<Reply> {
        if self.is_outdated || self.said.id.is_none() {
            return None;
        }
        (self.caller.flushed, self.caller.replayed) = (positions.flushed, positions.replayed);
        members.acknowledge(&self.caller, self.stage == Stage::Joined, cx);
        if let Some((_, set_at)) = self.target.take_if(|(end, _)| *end <= positions.flushed) {
            self.has_met_target = cx.now.since(set_at) <= members.settings()?.standby_timeout / 2;
        }
        let due = members.roster_for(&self.caller);
        if self.stage != Stage::Joined || due <= self.prompted {
            return None;
        }
        self.prompted = due;
        Some(if due?.1 { Reply::Store(Box::new(members.membership())) } else { Reply::AskAgain })
    }

    pub fn answer(
        &mut self,
        members: &mut Members,
        request: Request,
        leaving: Leaving,
        cx: Context,
    ) -> Reply {
        let is_welcome = self.stage >= Stage::Welcomed;
        match request {
            Request::Greet { id, wal_end } => return self.greet(members, id, wal_end, cx),
            Request::Hello { id, .. } => {
                self.caller.id = if is_welcome { self.caller.id } else { id };
                self.said.id = Some(self.caller.id);
            }
            Request::Ask | Request::Join => {
                let answer = match request {
                    _ if members.settings().is_none() || self.is_outdated => {
                        Answer::Postpone(Obstacle::NotPrimary)
                    }
                    Request::Join if is_welcome => self.join(members, cx),
                    _ => Answer::Postpone(Obstacle::Ungreeted),
                };
                self.said.lease = Some(Ok(answer));
                return Reply::Answer(answer);
            }
            Request::Abstain(why) => {
                self.said.lease = Some(Err(why));
                if !is_welcome && !self.is_outdated {
                    members.end_old_lease(self.caller.id);
                    return Reply::Answer(Answer::Postpone(Obstacle::Ungreeted));
                } else if let Some(may_leave) = members.abstain(&self.caller, why, leaving) {
                    return if may_leave {
                        Reply::Leave
                    } else {
                        Reply::Answer(Answer::Postpone(Obstacle::Unlogged))
                    };
                }
            }
            Request::Report(page) if self.incoming.add(&page) => self.report = Some(self.incoming),
            Request::Ballot(vouches) if is_welcome => members.count(&self.caller, vouches, cx),
            Request::Left(id) if is_welcome => members.note_left(id),
            Request::Stored(version) if is_welcome => members.note_stored(&self.caller, version),
            Request::Report(_) | Request::Ballot(_) | Request::Left(_) | Request::Stored(_) => {}
        }
        Reply::Noted
    }

    fn greet(&mut self, members: &mut Members, id: NodeId, wal_end: Lsn, cx: Context) -> Reply {
        if members.settings().is_none() {
            return Reply::Answer(Answer::Postpone(Obstacle::NotPrimary));
        }
        members.hang_up(&self.caller);
        if self.caller.id != id || self.stage != Stage::Unknown {
            self.greeted_at = None;
        }
        self.caller = Caller { id, connection: members.new_connection(), ..self.caller };
        (self.stage, self.prompted, self.said.id) = (Stage::Unknown, None, self.said.id.map(|_| id));
        match members.greet(&self.caller, wal_end, *self.greeted_at.get_or_insert(cx.now), cx) {
            Greeting::Wait(obstacle) => Reply::Answer(Answer::Postpone(obstacle)),
            Greeting::Copy => Reply::Copy,
            Greeting::Welcome(term, asked) => {
                self.stage = Stage::Welcomed;
                Reply::Welcome { term, asked }
            }
        }
    }

    fn join(&mut self, members: &mut Members, cx: Context) -> Answer {
        // A standby that could not store the roster is sent it again.
        (self.stage, self.prompted) = (Stage::Joined, self.prompted.map(|(version, _)| (version, false)));
        members.acknowledge(&self.caller, true, cx);
        let has_caught_up = std::mem::take(&mut self.has_met_target) || self.caller.flushed >= cx.wal_end;
        if self.caller.flushed < cx.wal_end {
            self.target.get_or_insert((cx.wal_end, cx.now));
        }
        members.join(&self.caller, has_caught_up, cx)
    }
}
