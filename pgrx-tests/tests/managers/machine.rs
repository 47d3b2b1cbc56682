//! A host whose daemons can lose their power all at once.

use std::ffi::OsStr;
use std::io::Read;

use slotguard_tests::{Cluster, Node, Program};

/// Runs a command and adopts its orphans, as a machine's init does. The managers detach the postmaster,
/// which so stays below this process, and is killed with it.
const INIT: &str = "
import ctypes, os, sys
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
while True:
    os.wait()
";

pub struct Machine {
    pub node: Node,
    init: Option<Program>,
}

impl Machine {
    pub fn new(cluster: &Cluster, name: &str, port: u16) -> Machine {
        Machine { node: cluster.outside_node(name, port), init: None }
    }

    /// What the command and its children print goes to the node's log.
    pub fn power_on(&mut self, cluster: &Cluster, command: &[impl AsRef<OsStr>]) {
        let mut init = cluster.command("python3");
        self.init = Some(cluster.spawn_as(self.node.name(), init.args(["-c", INIT]).args(command)));
    }

    pub fn power_off(&mut self) {
        self.init = None;
        self.node.kill();
    }

    pub fn is_on(&self) -> bool {
        self.init.is_some()
    }
}

/// Any local user can reach a port on loopback, so the servers ask for a password there.
pub fn new_password() -> String {
    let mut secret = [0; 8];
    std::fs::File::open("/dev/urandom").and_then(|mut file| file.read_exact(&mut secret)).unwrap();
    format!("p{:x}", u64::from_ne_bytes(secret))
}
