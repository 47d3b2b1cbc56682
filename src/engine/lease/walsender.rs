//! A physical walsender's part: it answers its standby's requests from the primary's table, and enters
//! there what the standby has flushed.
//!
//! Nothing counts until the standby has greeted, since only its id tells a member from a copy
//! of one. Any client with the REPLICATION attribute can greet. Such a client can already hold up
//! commits by taking the name of a synchronous standby.

use slotguard_model::lease::Member;
use slotguard_model::lease::message::{Reply, Request, Said};
use slotguard_model::lease::readiness::Report;
use slotguard_model::{Lsn, Moment, Name};

use super::Context;
use super::primary::{Caller, Members};

/// The state of one stream.
#[derive(Default)]
pub struct Responder {
    /// The client's application_name.
    name: Name,
    said: Said,
    session: u64,
    flushed: Lsn,
    /// The end of the WAL at an earlier request, and when that was. Under load a standby is never quite
    /// at the end, so it has caught up if it gets there soon enough.
    target: Option<(Lsn, Moment)>,
    has_met_target: bool,
    /// The newest membership after which it has been told to ask again.
    prompted_at: Lsn,
    /// The report whose pages are arriving, and the last that is complete.
    incoming: Report,
    report: Option<Report>,
}

impl Responder {
    pub fn new(name: Name) -> Responder {
        Responder { name, ..Responder::default() }
    }

    pub fn said(&self) -> Said {
        self.said
    }

    /// A report that has arrived since the last call.
    pub fn take_report(&mut self) -> Option<Report> {
        self.report.take()
    }

    /// The standby has said that it has flushed this primary's WAL up to `flushed`. Returns what to send it.
    pub fn acknowledge(&mut self, members: &mut Members, flushed: Lsn, cx: Context<'_>) -> Option<Reply> {
        self.flushed = flushed;
        members.acknowledge(&self.caller()?, cx);
        if let Some((_, set_at)) = self.target.take_if(|(end, _)| *end <= flushed) {
            let window = members.settings().unwrap_or_default().window;
            self.has_met_target = cx.now.since(set_at) <= window / 4;
        }
        let record = members.newest_record().filter(|&end| self.prompted_at < end && end <= flushed)?;
        self.prompted_at = record;
        Some(Reply::AskAgain)
    }

    /// Returns what to send. `flushed` is as in [`Responder::acknowledge`].
    pub fn answer(
        &mut self,
        members: &mut Members,
        request: Request,
        flushed: Lsn,
        cx: Context<'_>,
    ) -> Option<Reply> {
        self.flushed = flushed;
        if let (Request::Hello { id, session }, None) = (&request, self.said.id) {
            (self.said.id, self.session) = (Some(*id), *session);
        }
        let caller = self.caller()?;
        match request {
            Request::Hello { .. } => members.acknowledge(&caller, cx),
            Request::Ask => {
                let has_caught_up = std::mem::take(&mut self.has_met_target) || flushed >= cx.wal_end;
                if flushed < cx.wal_end {
                    self.target.get_or_insert((cx.wal_end, cx.now));
                }
                let answer = members.ask(&caller, has_caught_up, cx);
                self.said.lease = Some(Ok(answer));
                return Some(Reply::Answer(answer));
            }
            Request::Abstain(why) => {
                members.abstain(&caller, why, cx);
                self.said.lease = Some(Err(why));
            }
            Request::Report(page) => {
                if self.incoming.add(&page) {
                    self.report = Some(self.incoming);
                }
            }
        }
        Some(Reply::Noted)
    }

    fn caller(&self) -> Option<Caller> {
        let member = Member { id: self.said.id?, name: self.name };
        Some(Caller { member, session: self.session, flushed: self.flushed })
    }
}
