//! The background worker: one process, which changes its role with the node.

mod announce;
pub mod ask;

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use slotguard_model::board::Board;
use slotguard_model::journal::Scope;

use self::announce::Announcer;
pub use self::announce::report;
use crate::error::Fault;
use crate::pg::log::Message;
use crate::pg::{process, server, slots, wal};
use crate::primary::recorder::Recorder;
use crate::shared::shared;
use crate::standby::follower::Follower;
use crate::standby::promotion::Takeover;

/// How often the worker looks when nothing wakes it. Walsenders and replay do wake it; a slot that is
/// dropped or copied through SQL, and the start of a checkpoint, are noticed by looking.
pub const TICK: Duration = Duration::from_millis(100);
/// The longest stretch of work between two looks at signals and requests.
pub const SLICE: Duration = Duration::from_millis(50);
/// The sleep while the server's start or promotion is moments away from its next step.
pub const MOMENT: Duration = Duration::from_millis(1);
const ANNOUNCE_EVERY: Duration = Duration::from_secs(1);

enum Role {
    /// The server has not restored its slots yet, or is in crash recovery.
    Waiting,
    Following(Box<Follower>),
    TakingOver(Box<Takeover>),
    Recording(Box<Recorder>),
}

impl Role {
    /// Does what there is to do, and says how long the worker may sleep. `asked`: somebody waits for
    /// the outcome.
    fn pass(&mut self, asked: bool) -> Result<Duration, Fault> {
        let shared = shared();
        let in_recovery = server::in_recovery();
        match self {
            Role::Waiting if shared.taken_over.load(SeqCst) => self.assume(Role::Recording(Box::default())),
            Role::Waiting if !in_recovery => self.assume(Role::TakingOver(Box::new(Takeover::new(None)))),
            Role::Waiting if shared.replay.is_archive_recovery.load(SeqCst) && wal::replayed().is_some() => {
                self.assume(Role::Following(Box::new(Follower::resume())));
            }
            Role::Following(_) if !in_recovery => {
                let Role::Following(follower) = std::mem::replace(self, Role::Waiting) else {
                    unreachable!()
                };
                self.assume(Role::TakingOver(Box::new(Takeover::new(Some(*follower)))));
            }
            _ => {}
        }
        if let Role::TakingOver(takeover) = self
            && takeover.step()
        {
            self.assume(Role::Recording(Box::default()));
        }
        match self {
            Role::Waiting => Ok(10 * MOMENT),
            Role::Following(follower) => Ok(follower.pass(asked)),
            Role::TakingOver(_) => Ok(MOMENT),
            Role::Recording(recorder) => {
                let whole = shared.worker.wants_whole.swap(false, SeqCst);
                // The first pass makes the pin. If that fails, the slots hold their own catalog, and
                // their consumers must not be shut out.
                let outcome = crate::error::catch(|| {
                    recorder.pass(if whole { Scope::Whole } else { Scope::Changes }, asked)
                });
                if !shared.taken_over.swap(true, SeqCst) {
                    shared.epoch.fetch_add(1, SeqCst);
                    shared.progress.broadcast();
                }
                outcome
            }
        }
    }

    fn assume(&mut self, role: Role) {
        match role {
            Role::Following(_) => Message::new("slotguard is following the primary's slots").log(),
            Role::Recording(_) => Message::new("slotguard is recording this primary's slots").log(),
            Role::Waiting | Role::TakingOver(_) => {}
        }
        *self = role;
    }

    /// None while the worker is between roles, and can say nothing of the slots.
    fn board(&self) -> Option<Board> {
        match self {
            Role::Waiting | Role::TakingOver(_) => None,
            Role::Following(follower) => Some(follower.board()),
            Role::Recording(recorder) => Some(recorder.board()),
        }
    }

    fn activity(&self, board: Option<&Board>) -> String {
        let guarded = || board.iter().flat_map(|board| &board.rows).filter(|row| row.guarded);
        let ready = format!(
            "{} of {} slots ready",
            guarded().filter(|row| row.reason.is_none()).count(),
            guarded().count()
        );
        match self {
            _ if !crate::settings::enabled() => "disabled".into(),
            Role::Waiting => "waiting for recovery".into(),
            Role::Following(_) => format!("following, {ready}"),
            Role::TakingOver(_) => "taking over".into(),
            Role::Recording(_) => format!("recording, {ready}"),
        }
    }

    fn finish(&mut self) -> Result<(), Fault> {
        match self {
            Role::Following(follower) => follower.finish(),
            Role::Recording(recorder) => recorder.pass(Scope::Exact, true).map(drop),
            Role::Waiting | Role::TakingOver(_) => Ok(()),
        }
    }
}

pub fn run() -> ! {
    let shared = shared();
    process::at_exit(leave);
    shared.worker.doorbell.answer_here();
    shared.worker.pid.store(process::pid(), SeqCst);

    let (mut role, mut announcer, mut announced) = (Role::Waiting, Announcer::default(), None::<Instant>);
    while !process::shutdown_requested() {
        let sleep = process::with_scratch_memory(|| {
            let reloaded = process::reload_if_asked();
            let ticket = shared.worker.asked.load(SeqCst);
            let asked = ticket > shared.worker.answered.load(SeqCst);
            let outcome = crate::error::catch(|| role.pass(asked || reloaded)).inspect_err(report);
            if asked || announced.is_none_or(|at| at.elapsed() >= ANNOUNCE_EVERY) {
                let mut board = role.board();
                if let (Some(board), Err(fault)) = (&mut board, &outcome) {
                    board.fail(fault.clone().into());
                }
                process::set_title(&role.activity(board.as_ref()));
                if let Some(board) = board {
                    announcer.announce(&board);
                    announced = Some(Instant::now());
                    if asked {
                        answer(ticket, board);
                    }
                }
            }
            outcome.unwrap_or(TICK)
        });
        process::sleep(sleep);
    }
    let _ = crate::error::catch(|| role.finish()).inspect_err(report);
    drop(role);
    process::exit(!server::is_stopping())
}

fn answer(ticket: u64, board: Board) {
    let shared = shared();
    let bytes = board.encode(shared.board.capacity());
    shared.board.write(|room| room[..bytes.len()].copy_from_slice(&bytes));
    shared.worker.answered.store(ticket, SeqCst);
    shared.progress.broadcast();
}

fn leave() {
    slots::let_go();
    shared().worker.pid.store(0, SeqCst);
}
