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

    /// Makes a data directory that trusts the cluster's private socket, and asks for a password on loopback.
    pub fn initdb(&self, cluster: &Cluster) {
        let options = "--username=postgres --auth-local=trust --no-locale --encoding=UTF8 --no-sync";
        cluster.run("initdb", &Vec::from_iter(options.split(' ').chain([self.node.name()])));
        let rules = "local all all trust\nlocal replication all trust\n\
                     host all all 127.0.0.1/32 scram-sha-256\nhost replication all 127.0.0.1/32 scram-sha-256\n";
        self.node.write_file("pg_hba.conf", rules);
        self.node.configure(&[
            ("listen_addresses", ""),
            ("unix_socket_directories", &cluster.folder().display().to_string()),
            ("password_encryption", "scram-sha-256"),
            ("dynamic_shared_memory_type", "mmap"),
            ("shared_buffers", "16MB"),
            ("fsync", "off"),
            ("logging_collector", "off"),
            ("log_checkpoints", "off"),
            ("log_connections", "off"),
            ("log_disconnections", "off"),
        ]);
    }

    /// Includes a file of the repository on the last line of postgresql.conf.
    pub fn include(&self, path: &str) {
        let name = path.rsplit('/').next().expect("a name");
        self.node.write_file(name, Cluster::repository_text(path));
        let settings = std::fs::read_to_string(self.node.data().join("postgresql.conf")).unwrap();
        self.node.write_file("postgresql.conf", format!("{settings}include '{name}'\n"));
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
