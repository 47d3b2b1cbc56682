//! Starting, stopping and signalling a server.

use std::process::{Command, Stdio};
use std::time::Duration;

use super::Node;
use crate::process::read_text;
use crate::rows::quote;
use crate::sandbox::SANDBOX;
use crate::wait::poll;
use crate::{PATIENCE, Process, Program, Signal, lock, wait_for, wait_within};

const PID_FILE: &str = "postmaster.pid";
const PID_LINE: usize = 0;
const SEGMENT_LINE: usize = 6;
const STATUS_LINE: usize = 7;

#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    Smart,
    Fast,
    Immediate,
}

impl Node {
    /// Starts the server and waits until it takes connections, or with `hot_standby = off`
    /// until it is in recovery.
    #[track_caller]
    pub fn start(&self) {
        if let Err(log) = self.try_start() {
            panic!("{} did not start:\n{log}", self.name());
        }
    }

    /// If the server exits instead, the `Err` is what it logged.
    #[track_caller]
    pub fn try_start(&self) -> Result<(), String> {
        let logged = self.log().len();
        let pid = self.launch().pid().to_string();
        let up = poll(PATIENCE, || {
            let file = self.pid_file();
            let status = file.get(STATUS_LINE).map(|status| status.trim());
            if matches!(status, Some("ready" | "standby")) && file[PID_LINE] == pid {
                return Some(true);
            }
            (!self.is_running()).then_some(false)
        });
        match up {
            Some(true) => Ok(()),
            Some(false) => Err(self.log_since(logged)),
            None => panic!("{} is still starting after {PATIENCE:?}", self.name()),
        }
    }

    /// Starts the postmaster, and waits for nothing.
    #[track_caller]
    pub fn launch(&self) -> Process {
        assert!(!self.is_running(), "{} is running already", self.name());
        // These are on the command line so that no backup or rewind carries them to another node.
        let launch = lock(&self.server.launch).clone();
        let mut postgres = SANDBOX.command(launch.bindir.join("postgres"));
        postgres.arg("-D").arg(self.data()).arg("-k").arg(&self.server.folder);
        postgres.args(["-h", &launch.address, "-p", &self.port().to_string()]);
        postgres.arg(format!("--cluster_name={}", self.name()));
        // POSIX segments would outlive a killed server.
        postgres.arg("--dynamic_shared_memory_type=mmap");
        // Some users have this in their environment, and it must change no message.
        postgres.env("RUST_BACKTRACE", "1");
        postgres.envs(launch.preloaded.map(|library| ("LD_PRELOAD", library)));
        let postmaster = Program::spawn_into(&mut postgres, &self.log_path(), &self.log_path());
        lock(&self.server.postmaster).insert(postmaster).process()
    }

    pub fn is_running(&self) -> bool {
        let mut postmaster = lock(&self.server.postmaster);
        postmaster.as_mut().is_some_and(|program| program.exit_status().is_none())
    }

    #[track_caller]
    pub fn stop(&self, mode: Shutdown) {
        self.request_stop(mode);
        self.wait_stopped(PATIENCE);
    }

    #[track_caller]
    pub fn request_stop(&self, mode: Shutdown) {
        lock(&self.server.session).take();
        self.postmaster().signal(match mode {
            Shutdown::Smart => Signal::TERM,
            Shutdown::Fast => Signal::INT,
            Shutdown::Immediate => Signal::QUIT,
        });
    }

    #[track_caller]
    pub fn wait_stopped(&self, limit: Duration) {
        wait_within(limit, &format!("{} has shut down", self.name()), || !self.is_running());
    }

    /// A fast shutdown, and a start.
    #[track_caller]
    pub fn restart(&self) {
        self.stop(Shutdown::Fast);
        self.start();
    }

    /// `kill -9` of every process at once. Does nothing to a node that is down.
    pub fn kill(&self) {
        let postmaster = lock(&self.server.postmaster).take();
        drop(postmaster);
        lock(&self.server.session).take();

        // What a reboot would do: without it, a long run uses up the System V segments.
        let file = self.pid_file();
        if let Some(id) = file.get(SEGMENT_LINE).and_then(|line| line.split_whitespace().nth(1)) {
            let _ = Command::new("ipcrm").args(["-m", id]).stderr(Stdio::null()).status();
        }
        let _ = std::fs::remove_file(self.data().join(PID_FILE));
    }

    #[track_caller]
    pub fn postmaster(&self) -> Process {
        assert!(self.is_running(), "{} is not running", self.name());
        lock(&self.server.postmaster).as_ref().expect("running").process()
    }

    /// Waits for slotguard's worker, which has no row in pg_stat_activity.
    #[track_caller]
    pub fn worker(&self) -> Process {
        wait_for(&format!("{} has a worker", self.name()), || {
            let pids = self
                .database("postgres")
                .column("select worker_pid from slotguard.stats where worker_pid is not null");
            pids.into_iter().map(Process::new).next().ok_or("none")
        })
    }

    /// Waits until exactly one process has this backend_type: `walreceiver`, `startup`,
    /// `checkpointer` and so on.
    #[track_caller]
    pub fn backend(&self, backend_type: &str) -> Process {
        wait_for(&format!("{} has one {backend_type}", self.name()), || match self.backends(backend_type)[..]
        {
            [only] => Ok(only),
            ref others => Err(others.to_vec()),
        })
    }

    #[track_caller]
    pub fn backends(&self, backend_type: &str) -> Vec<Process> {
        let pids = self
            .column(format!("select pid from pg_stat_activity where backend_type = {}", quote(backend_type)));
        pids.into_iter().map(Process::new).collect()
    }

    /// Kills one process with SIGKILL, and waits out the crash recovery that the postmaster runs.
    #[track_caller]
    pub fn crash(&self, process: Process) {
        let checkpointer = self.backend("checkpointer");
        process.signal(Signal::KILL);
        wait_within(PATIENCE, "the postmaster resets", || !checkpointer.is_alive());
        wait_for(&format!("{} has recovered", self.name()), || self.try_connect(&[]));
    }

    fn pid_file(&self) -> Vec<String> {
        read_text(&self.data().join(PID_FILE)).lines().map(str::to_owned).collect()
    }
}
