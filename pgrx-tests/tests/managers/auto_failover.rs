//! A monitor and its nodes under pg_auto_failover, configured by contrib/pg_auto_failover.

use std::thread;
use std::time::Duration;

use slotguard_tests::{Cluster, Node, Process, free_ports};

use crate::drill::{Drill, Manager, says, wait_long};
use crate::machine::{Machine, new_password};

const STOP_TAKES: Duration = Duration::from_secs(2);

struct AutoFailover<'a> {
    cluster: &'a Cluster,
    monitor: Machine,
    machines: Vec<Machine>,
    /// `NAME=VALUE` for each variable that pg_autoctl is run with.
    environment: Vec<String>,
}

impl<'a> AutoFailover<'a> {
    fn start(cluster: &'a Cluster, names: &[&str]) -> AutoFailover<'a> {
        let machine = |name: &&str| Machine::new(cluster, name, free_ports::<1>()[0]);
        let (folder, password) = (cluster.folder().display(), new_password());
        let mut environment = ["XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_RUNTIME_DIR", "PGHOST"]
            .map(|name| format!("{name}={folder}"))
            .to_vec();
        environment.push(format!("PGPASSFILE={folder}/passwords"));
        cluster.write_file("passwords", &format!("127.0.0.1:*:*:*:{password}\n"));
        cluster.run("chmod", &["600", "passwords"]);
        let mut group = AutoFailover {
            cluster,
            monitor: machine(&"monitor"),
            machines: names.iter().map(machine).collect(),
            environment,
        };

        group.monitor.initdb(cluster);
        group.run(&group.create("monitor", &group.monitor.node));
        let run = group.command(&["run", "--pgdata", "monitor"]);
        group.monitor.power_on(cluster, &run);
        let set_password = |node: &Node, role: &str| {
            wait_long("the role exists", || {
                node.try_sql(format!("alter role {role} password '{password}'")).is_ok()
            });
        };
        set_password(&group.monitor.node, "autoctl_node");

        group.machines[0].initdb(cluster);
        group.run(&group.create("postgres", &group.machines[0].node));
        group.machines[0].include("contrib/pg_auto_failover/slotguard.conf");
        group.power_on(0);
        set_password(&group.machines[0].node, "pgautofailover_replicator");
        group.machines[0].node.sql("create extension slotguard");
        for index in 1..names.len() {
            group.run(&group.create("postgres", &group.machines[index].node));
            group.power_on(index);
        }
        group
    }

    /// The arguments that make a monitor or a node. They listen on loopback, behind a password.
    fn create(&self, kind: &str, node: &Node) -> Vec<String> {
        let (name, port, monitor) = (node.name(), node.port(), self.monitor.node.port());
        let pg_ctl = self.cluster.command("pg_ctl").get_program().display().to_string();
        let mut line = format!(
            "create {kind} --pgctl {pg_ctl} --pgdata {name} --pgport {port} --hostname 127.0.0.1 --listen 127.0.0.1 \
             --no-ssl --skip-pg-hba"
        );
        if kind == "postgres" {
            line += &format!(
                " --name {name} --username postgres --dbname postgres \
                 --monitor postgres://autoctl_node@127.0.0.1:{monitor}/pg_auto_failover"
            );
        }
        line.split(' ').map(String::from).collect()
    }

    fn command(&self, arguments: &[impl AsRef<str>]) -> Vec<String> {
        let words =
            ["env"].into_iter().chain(self.environment.iter().map(String::as_str)).chain(["pg_autoctl"]);
        words.chain(arguments.iter().map(AsRef::as_ref)).map(String::from).collect()
    }

    #[track_caller]
    fn run(&self, arguments: &[impl AsRef<str>]) {
        let command = self.command(arguments);
        if let Err(said) = self.cluster.spawn(self.cluster.command(&command[0]).args(&command[1..])).finish()
        {
            panic!("{command:?} failed:\n{said}");
        }
    }

    fn power_on(&mut self, index: usize) {
        let run = self.command(&["run", "--pgdata", self.machines[index].node.name()]);
        self.machines[index].power_on(self.cluster, &run);
    }
}

impl Manager for AutoFailover<'_> {
    fn machines(&mut self) -> &mut [Machine] {
        &mut self.machines
    }

    fn agrees(&self, primary: usize) -> bool {
        let monitor = self.monitor.node.database("pg_auto_failover");
        let on = || self.machines.iter().enumerate().filter(|(_, machine)| machine.is_on());
        on().all(|(index, machine)| {
            let state = match (index == primary, on().count()) {
                (true, 1) => "wait_primary",
                (true, _) => "primary",
                (false, _) => "secondary",
            };
            let question = format!(
                "select reportedstate = '{state}' and goalstate = '{state}' and health = 1
                 from pgautofailover.node where nodename = '{}'",
                machine.node.name()
            );
            says(&monitor, &question)
        })
    }

    /// The monitor tells all nodes at once. Here the primary is slow to stop, so it still runs when the standbys act.
    fn switch_over(&mut self, to: usize) {
        let primary = self.machines.iter().find(|it| says(&it.node, "select not pg_is_in_recovery()"));
        let postmaster = primary.expect("a primary").node.backend("checkpointer").parent();
        // Both of pg_autoctl's services. If one reports just as the switchover begins, the monitor of 2.0 can tell the
        // primary to go on alone, which loses acknowledged commits.
        let services =
            Vec::from_iter(postmaster.parent().parent().children().into_iter().map(Process::pause));
        thread::scope(|scope| {
            scope.spawn(|| {
                thread::sleep(STOP_TAKES);
                drop(services);
            });
            self.run(&[
                "perform",
                "promotion",
                "--pgdata",
                "monitor",
                "--name",
                self.machines[to].node.name(),
            ]);
        });
    }

    /// pg_autoctl ends the node's crash recovery with a smart shutdown, which an idle session would hold up
    /// for ever. So only the monitor is asked until that is over.
    fn rejoin(&mut self, index: usize, primary: usize) {
        self.power_on(index);
        wait_long("the monitor has taken the node back", || self.agrees(primary));
    }
}

#[track_caller]
fn loses_nothing(names: &[&str]) {
    let cluster = Cluster::new();
    let mut drill = Drill::start(&cluster, AutoFailover::start(&cluster, names));
    drill.run();
    drill.assert_nothing_is_lost();
    drill.assert_every_commit_is_kept();
}

#[test]
fn two_nodes_lose_nothing() {
    loses_nothing(&["a", "b"]);
}

/// pg_auto_failover restarts all the standbys before it promotes one.
#[test]
fn three_nodes_lose_nothing() {
    loses_nothing(&["a", "b", "c"]);
}
