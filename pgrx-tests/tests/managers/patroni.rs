//! Three nodes under Patroni, configured by contrib/patroni.

use slotguard_tests::{Cluster, Node, Program, Signal, free_ports};

use crate::drill::{Drill, Manager, says, wait_long};
use crate::machine::{Machine, new_password};

struct Patroni<'a> {
    cluster: &'a Cluster,
    machines: [Machine; 3],
    is_synchronous: bool,
    _etcd: Program,
}

impl<'a> Patroni<'a> {
    fn start(cluster: &'a Cluster, is_synchronous: bool) -> Patroni<'a> {
        let [client, peer, ports @ ..] = free_ports::<8>();
        let etcd = start_etcd(cluster, client, peer);
        let machines = [0, 1, 2].map(|index| Machine::new(cluster, ["a", "b", "c"][index], ports[index]));
        let mut patroni = Patroni { cluster, machines, is_synchronous, _etcd: etcd };
        let password = new_password();
        for index in 0..3 {
            patroni.configure(&patroni.machines[index].node, client, ports[3 + index], &password);
        }
        (0..3).for_each(|index| patroni.power_on(index));
        patroni
    }

    fn power_on(&mut self, index: usize) {
        let configuration = format!("{}.conf", self.machines[index].node.name());
        self.machines[index].power_on(self.cluster, &["patroni", &configuration]);
    }

    fn control(&self, arguments: &[&str]) -> Result<String, String> {
        self.cluster.spawn(self.cluster.command("patronictl").args(["-c", "a.conf"]).args(arguments)).finish()
    }

    /// The name, role and state of each member, as Patroni lists them.
    fn members(&self) -> Vec<[String; 3]> {
        let list = self.control(&["list", "--format=tsv"]).unwrap_or_default();
        let member = |line: &str| {
            let columns: Vec<&str> = line.split('\t').collect();
            [1, 3, 4].map(|index| columns.get(index).copied().unwrap_or_default().to_owned())
        };
        list.lines().skip(1).map(member).collect()
    }

    /// A configuration directory: the shipped file as it is, and after it what belongs to this node.
    ///
    /// A busy test machine can keep a standby far behind, and Patroni would then turn down a switchover.
    /// `maximum_lag_on_failover` rules that out.
    fn configure(&self, node: &Node, etcd: u16, api: u16, password: &str) {
        let (cluster, name, port, conninfo) = (self.cluster, node.name(), node.port(), node.conninfo());
        let (folder, data, is_synchronous) =
            (cluster.folder().display(), node.data().display(), self.is_synchronous);
        let check = cluster.import("contrib/patroni/pre-promote.sh");
        let check = check.display();
        let members =
            self.machines.each_ref().map(|machine| format!("{:?}", machine.node.conninfo())).join(" ");
        let own = format!(
            r#"
scope: test
name: {name}
etcd3: {{host: "127.0.0.1:{etcd}"}}
restapi:
  listen: 127.0.0.1:{api}
  connect_address: 127.0.0.1:{api}
  authentication: {{username: test, password: {password}}}
watchdog: {{mode: "off"}}
bootstrap:
  dcs:
    ttl: 20
    loop_wait: 1
    retry_timeout: 9
    maximum_lag_on_failover: 1000000000
    synchronous_mode: {is_synchronous}
    synchronous_node_count: 2
  initdb: [no-sync, no-locale, {{encoding: UTF8}}]
postgresql:
  listen: 127.0.0.1:{port}
  connect_address: 127.0.0.1:{port}
  data_dir: {data}
  pgpass: {folder}/{name}.pgpass
  use_unix_socket: true
  pre_promote: sh {check} {folder}/{name}.yielded "{conninfo}" {members}
  basebackup: [no-sync, {{checkpoint: fast}}]
  authentication:
    superuser: {{username: postgres, password: {password}}}
    replication: {{username: replicator, password: {password}}}
  pg_hba:
    - local all all trust
    - local replication all trust
    - host all all 127.0.0.1/32 scram-sha-256
    - host replication all 127.0.0.1/32 scram-sha-256
  parameters:
    unix_socket_directories: {folder}
    dynamic_shared_memory_type: mmap
    shared_buffers: 16MB
    fsync: "off"
    log_checkpoints: "off"
"#
        );
        cluster.make_folder(&format!("{name}.conf"));
        let shipped = Cluster::repository_text("contrib/patroni/slotguard.yml");
        cluster.write_file(&format!("{name}.conf/1.yml"), &shipped);
        cluster.write_file(&format!("{name}.conf/2.yml"), &own);
    }

    #[track_caller]
    fn assert_it_ran_the_check_and_dropped_no_slot(&self) {
        let logs = self.machines.each_ref().map(|machine| machine.node.log()).concat();
        assert!(logs.contains("slotguard: promoting this node, as its slots are ready"));
        for slot in ["orders", "plain", "flagged", "slotguard_pin", "slotguard_anchor"] {
            assert!(!logs.contains(&format!("drop unknown replication slot '{slot}'")), "{slot}");
        }
    }
}

impl Manager for Patroni<'_> {
    fn machines(&mut self) -> &mut [Machine] {
        &mut self.machines
    }

    fn agrees(&self, primary: usize) -> bool {
        let members = self.members();
        let standby = [if self.is_synchronous { "Sync Standby" } else { "Replica" }, "streaming"];
        self.machines.iter().enumerate().filter(|(_, machine)| machine.is_on()).all(|(index, machine)| {
            let [role, state] = if index == primary { ["Leader", "running"] } else { standby };
            members.iter().any(|member| *member == [machine.node.name(), role, state])
        })
    }

    /// Patroni gives the candidate's API 2 seconds to answer. If a busy test machine misses that, it turns the
    /// switchover down, or promotes another member. So the request is made until the candidate has the key.
    fn switch_over(&mut self, to: usize) {
        let candidate = self.machines[to].node.name();
        wait_long("Patroni has given the candidate the leader key", || {
            let members = self.members();
            let is_leading = members.iter().any(|[name, role, _]| name == candidate && role == "Leader");
            if !is_leading && members.iter().filter(|[.., state]| state == "streaming").count() == 2 {
                let said = self.control(&["switchover", "--force", "--candidate", candidate]);
                if !said.as_ref().is_ok_and(|said| said.contains("Successfully switched over")) {
                    println!("    Patroni says: {said:?}");
                }
            }
            is_leading
        });
    }

    fn rejoin(&mut self, index: usize, _primary: usize) {
        self.power_on(index);
    }
}

fn start_etcd(cluster: &Cluster, client: u16, peer: u16) -> Program {
    let [client, peer] = [client, peer].map(|port| format!("http://127.0.0.1:{port}"));
    let mut etcd = cluster.command("etcd");
    etcd.args(["--data-dir=etcd", "--name=only", &format!("--initial-cluster=only={peer}")]);
    etcd.args(["--listen-client-urls", &client, "--advertise-client-urls", &client]);
    etcd.args(["--listen-peer-urls", &peer, "--initial-advertise-peer-urls", &peer]);
    cluster.spawn(&mut etcd)
}

#[track_caller]
fn crash(node: &Node) {
    let postmaster = node.backend("checkpointer").parent();
    postmaster.signal(Signal::QUIT);
    wait_long("the server has gone", || !postmaster.is_alive());
}

#[test]
fn switchovers_crashes_and_a_failover_lose_nothing() {
    let cluster = Cluster::new();
    let mut drill = Drill::start(&cluster, Patroni::start(&cluster, false), "auto");
    drill.switch_over((drill.primary + 1) % 3);

    // In these two, the leader stays the leader unless its key expires first. Either outcome must do.
    drill.under_load("a crash of the leader's server", |patroni, leader| {
        crash(&patroni.machines[leader].node)
    });
    // Patroni recovers the server in single-user mode, starts it as a standby, and promotes it again.
    // No record follows the WAL of that recovery, so until then the slots are `stale` on every node.
    let rebooted = drill.primary;
    drill.under_load("a reboot of the leader's machine", |patroni, leader| {
        patroni.machines[leader].power_off();
        patroni.power_on(leader);
    });
    assert!(drill.node(rebooted).log().contains("crash recovery in a single user mode"));

    drill.lose_the_primary_and_switch_back();
    drill.assert_nothing_is_lost();
    drill.manager.assert_it_ran_the_check_and_dropped_no_slot();
}

/// With Patroni's own `primary_start_timeout`, the leases would have ended by then.
#[test]
fn a_leader_that_hangs_as_it_starts_is_replaced_within_the_window() {
    let cluster = Cluster::new();
    let mut drill = Drill::start(&cluster, Patroni::start(&cluster, false), "auto");

    drill.under_load("a crash after which the leader's server hangs", |patroni, leader| {
        let node = &patroni.machines[leader].node;
        // The startup process opens this file, and waits for a writer.
        cluster.run("mkfifo", &[&format!("{}/backup_label", node.name())]);
        crash(node);
        wait_long("another member is promoted", || {
            patroni.machines.iter().any(|machine| says(&machine.node, "select not pg_is_in_recovery()"))
        });
        assert!(node.log().contains("primary startup is taking too long"));
        patroni.machines[leader].power_off();
    });

    drill.assert_nothing_is_lost();
}

#[test]
fn synchronous_mode_loses_nothing() {
    let cluster = Cluster::new();
    let mut drill = Drill::start(&cluster, Patroni::start(&cluster, true), "auto");
    drill.run();
    drill.assert_nothing_is_lost();
    drill.assert_every_commit_is_kept();
    drill.manager.assert_it_ran_the_check_and_dropped_no_slot();
}
