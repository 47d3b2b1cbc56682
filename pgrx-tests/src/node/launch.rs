//! The few nodes that run another installation's server, or listen on TCP.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};

use super::Node;
use crate::lock;
use crate::sandbox::SANDBOX;

#[derive(Clone)]
pub(super) struct Launch {
    pub bindir: PathBuf,
    /// Empty for the Unix socket alone.
    pub address: String,
    pub preloaded: Option<PathBuf>,
}

impl Default for Launch {
    fn default() -> Launch {
        Launch { bindir: SANDBOX.bindir.clone(), address: String::new(), preloaded: None }
    }
}

impl Node {
    /// Runs the server in `bindir` from the next start.
    pub fn run_from(&self, bindir: &Path) {
        lock(&self.server.launch).bindir = bindir.to_owned();
    }

    /// Puts `library` into the server's LD_PRELOAD.
    pub fn preload_from_next_start(&self, library: &Path) {
        lock(&self.server.launch).preloaded = Some(library.to_owned());
    }

    /// Listens on a loopback address from the next start, and returns it. Every cluster uses the
    /// same ports, so the address is one that no other run has. Any local user can reach it:
    /// `pg_hba.conf` must ask for a password there.
    pub fn listen_on_loopback(&self) -> String {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        // A pid has at most 22 bits, which leaves two of the network's 24.
        let count = COUNT.fetch_add(1, Ordering::Relaxed);
        assert!(count < 3, "a run has two loopback addresses");
        let address = std::net::Ipv4Addr::from(127 << 24 | count << 22 | std::process::id()).to_string();
        lock(&self.server.launch).address.clone_from(&address);
        address
    }
}
