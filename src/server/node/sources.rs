//! Where WAL that this node lacks can be had, and the handle on the process that fetches it.

use slotguard_engine::world::{Fault, Fetch, FetchProgress, WalSources};
use slotguard_model::Lsn;
use slotguard_pg::process::Fetcher;
use slotguard_pg::{server, wal};

use super::Server;
use crate::server::shared::{FetchOrder, line, memory};

fn unless_empty(setting: &std::ffi::CStr) -> Option<Vec<u8>> {
    server::setting_bytes(setting).filter(|value| !value.trim_ascii().is_empty())
}

pub fn primary_conninfo() -> Option<Vec<u8>> {
    unless_empty(c"primary_conninfo")
}

pub fn restore_command() -> Option<Vec<u8>> {
    unless_empty(c"restore_command")
}

impl WalSources for Server {
    fn check_sources(&self) -> Result<(), Fault> {
        let source = primary_conninfo().or_else(restore_command);
        source.map(drop).ok_or_else(|| Fault::new("neither primary_conninfo nor restore_command is set"))
    }

    fn start_fetch(&self, first: Lsn, end: Lsn, archive_first: bool) -> Result<Box<dyn Fetch>, Fault> {
        let problem = line("the backfill process ended early");
        let order = FetchOrder { first, end, archive_first, timeline: wal::timeline(), bytes: 0, problem };
        memory().fetch.write(|fetch| fetch[0] = order);
        let process = Fetcher::start()
            .ok_or_else(|| Fault::new("max_worker_processes has no room for the backfill process"))?;
        Ok(Box::new(Process(process)))
    }
}

struct Process(Fetcher);

impl Fetch for Process {
    fn progress(&self) -> FetchProgress {
        // Asked first, so that the order is final if the answer is yes.
        let has_ended = self.0.has_ended();
        let FetchOrder { bytes, problem, .. } = memory().fetch.read(|fetch| fetch[0]);
        let outcome = if problem.is_empty() { Ok(()) } else { Err(Fault::new(problem)) };
        FetchProgress { bytes, outcome: has_ended.then_some(outcome) }
    }
}
