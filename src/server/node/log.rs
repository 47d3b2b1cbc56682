//! The server's log, and the failpoints.

use std::cell::RefCell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use slotguard_engine::world::{Failpoints, Fault, Log, LogLine};
use slotguard_pg::log::Message;
use slotguard_pg::server;

use super::{Server, catch};
use crate::server::failpoint;
use crate::server::shared::{line, memory};

/// A fault that lasts is logged again after this long.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
/// No more than this many different faults are logged in that time.
const MOST_FAULTS: usize = 32;

impl Log for Server {
    fn log(&self, LogLine { is_warning, text, detail, hint }: LogLine) {
        let message = detail.into_iter().fold(Message::new(text), Message::detail);
        let message = hint.into_iter().fold(message, Message::hint);
        if is_warning { message.warning() } else { message.log() }
    }

    fn report(&self, fault: &Fault) {
        thread_local! {
            static RECENT: RefCell<Vec<(Instant, Fault)>> = const { RefCell::new(Vec::new()) };
        }
        memory().counters().errors.fetch_add(1, Relaxed);
        memory().last_error.write(|last| last[0] = (server::now(), line(&fault.to_string())));
        let is_news = RECENT.with_borrow_mut(|recent| {
            recent.retain(|(at, _)| at.elapsed() < REPEAT_AFTER);
            let is_news = recent.len() < MOST_FAULTS && recent.iter().all(|(_, known)| known != fault);
            recent.extend(is_news.then(|| (Instant::now(), fault.clone())));
            is_news
        });
        if is_news {
            Message::new(format!("slotguard: {fault}")).warning();
        }
    }
}

impl Failpoints for Server {
    fn failpoint(&self, name: &str) -> Result<(), Fault> {
        if cfg!(feature = "failpoints") { catch(|| failpoint::pass(name)) } else { Ok(()) }
    }

    fn skips(&self, safeguard: &str) -> bool {
        failpoint::skips(safeguard)
    }
}
