//! The cluster, and the course of a round as a failover manager would run it.

use std::mem;
use std::time::Duration;

use slotguard_tests::{Cluster, Error, Lsn, Node, Result, Shutdown, Sink, wait_for, wait_until};

use crate::faults::Damage;
use crate::load::Load;
use crate::oracle::{Promises, Tally};
use crate::schedule::{Ending, Fault, Round, Step};

pub const SINK: &str = "sink";
pub const SUBSCRIPTION: &str = "subscription";
const LOCK_TIMED_OUT: &str = "55P03";

pub struct Rig {
    pub barrier: bool,
    has_subtransactions: bool,
    /// The consumers prefer a standby.
    serves: bool,
    /// Which of the standbys, or else the primary, the sink connects to next.
    sinks_node: usize,
    pub primary: Node,
    pub standbys: [Node; 2],
    pub subscriber: Node,
    pub sink: Sink,
    /// The keys up to this are older than the sink's slot.
    pub sink_begins_after: i64,
    pub load: Load,
    /// How many rows the last comparison covered.
    pub rows: usize,
}

impl Rig {
    /// PostgreSQL 18 crashes, with or without slotguard, when it decodes an aborted transaction that has
    /// subtransactions and exceeds logical_decoding_work_mem. There a cluster gets only one of the two.
    pub fn new(cluster: &Cluster, barrier: bool, seed: u64) -> Rig {
        let (has_both, prefers_streaming) = (cluster.major() < 18, seed.is_multiple_of(2));
        let serves = barrier && cluster.major() >= 16 && seed % 4 >= 2;
        let primary = cluster
            .node("a")
            .set("slotguard.barrier", if barrier { "auto" } else { "" })
            .set("slotguard.serve_on_standby", if serves { "on" } else { "off" })
            .set("logical_decoding_work_mem", if has_both || prefers_streaming { "64kB" } else { "64MB" })
            .start();
        primary.publish();
        let standbys = ["b", "c"].map(|name| cluster.standby(name, &primary));
        let subscriber = cluster.subscriber("z");
        subscriber.sql("alter table t add column passing int");
        let (sink, load) = (Sink::new(SINK), Load::default());
        let mut rig = Rig {
            barrier,
            has_subtransactions: has_both || !prefers_streaming,
            serves,
            sinks_node: 0,
            primary,
            standbys,
            subscriber,
            sink,
            sink_begins_after: 0,
            load,
            rows: 0,
        };
        rig.new_sink();
        rig.new_subscription();
        rig
    }

    pub fn new_sink(&mut self) {
        self.load.commit_all(&self.primary);
        self.sink = Sink::new(SINK);
        self.sink_begins_after = self.primary.keys().last().copied().unwrap_or_default();
        self.primary
            .sql(format!("select slotguard.create_slot('{SINK}', 'test_decoding', two_phase => true)"));
    }

    /// It finds its node by itself, and so is at the door the moment that one is promoted.
    pub fn new_subscription(&mut self) {
        self.load.commit_all(&self.primary);
        let (primary, subscriber) = (&self.primary, &self.subscriber);
        // A restarted apply worker confirms what the last one had not flushed, which a kill would lose.
        let options = "streaming = on, two_phase = on, synchronous_commit = on";
        let subscription = subscriber.subscribe(SUBSCRIPTION, primary, options);
        subscription.wait_synced(primary);
        wait_until("the subscription has two_phase", || {
            subscriber.get("select subtwophasestate = 'e' from pg_subscription")
        });
        let folder = primary.data().parent().expect("the cluster's folder").display();
        let ports =
            [primary, &self.standbys[0], &self.standbys[1]].map(|node| node.port().to_string()).join(",");
        let wanted = if self.serves { "prefer-standby" } else { "primary" };
        subscription.alter(&format!(
            "connection 'host={folder},{folder},{folder} port={ports} user=postgres dbname=postgres \
             target_session_attrs={wanted}'"
        ));
    }

    pub fn play(&mut self, round: &Round, tally: &mut Tally) {
        let mut promises = self.settle();
        self.run(&round.opening, Fault::None);
        if let Some(catalog) = round.rewrite {
            self.rewrite(catalog);
        }
        let (mut damage, mut fault) = (Damage::None, Fault::None);
        for episode in &round.episodes {
            damage.heal();
            (damage, fault) = (self.strike(episode.fault), episode.fault);
            self.run(&episode.steps, fault);
        }
        self.end_primary(&round.ending, damage, fault);

        let reach = self.standbys.each_ref().map(reach);
        let is_free = !self.barrier || reach[0] == reach[1];
        let chosen = if is_free { round.favourite } else { usize::from(reach[1] > reach[0]) };
        if round.asks {
            promises.note_ready_at_last(&self.standbys[chosen]);
        }
        mem::swap(&mut self.primary, &mut self.standbys[chosen]);
        let subscriber_logged = self.subscriber.log().len();
        self.promote(tally);

        let (former, sibling) = (self.standbys[chosen].clone(), self.standbys[1 - chosen].clone());
        self.repoint(&sibling, reach[1 - chosen], reach[chosen]);
        // The first change of each slot waits for the barrier, and so for the sibling.
        self.read();
        match round.ending {
            Ending::Switchover => former.follow(&self.primary),
            Ending::Kill | Ending::CutOff(_) => former.rewind(&self.primary),
        }
        former.start();
        self.judge(&promises, subscriber_logged, tally);
    }

    /// A standby that has been restarted since the old primary died has no lease. Nobody is let go within a
    /// round, so it has lost nothing all the same, and the consumers must still come out exact.
    fn promote(&mut self, tally: &mut Tally) {
        let node = &self.primary;
        let has_lease: bool = node.get("select covered_until is not null from slotguard.stats");
        let logged = node.log().len();
        node.promote();
        tally.failovers += 1;
        wait_until("the failover is judged", || node.log_since(logged).contains("slotguard: failover at"));
        if node.get("select in_doubt_since is not null from slotguard.stats") {
            assert!(self.barrier && !has_lease, "{} is in doubt for nothing", node.name());
            tally.in_doubt += 1;
            node.accept_failover();
            self.sink.hang_up();
        }
    }

    /// Has the standby that was not promoted follow the one that was.
    fn repoint(&self, sibling: &Node, its_reach: Lsn, primarys_reach: Lsn) {
        let (primary, fork) = (&self.primary, self.primary.fork());
        let got_further = its_reach > primarys_reach;
        let is_in_a_later_file = primary.wal_file(its_reach) > primary.wal_file(fork);
        if !got_further && !is_in_a_later_file {
            return sibling.follow(primary);
        }
        sibling.stop(Shutdown::Fast);
        if got_further {
            sibling.rewind(primary);
        } else {
            sibling.follow(primary);
        }
        if is_in_a_later_file {
            sibling.copy_fork_from(primary);
        }
        sibling.start();
    }

    /// Waits until either standby could take over.
    fn settle(&mut self) -> Promises {
        self.wait_streaming();
        self.primary.sql("select slotguard.sync()");
        let mut promises = Promises::default();
        for standby in &self.standbys {
            if self.barrier {
                standby.wait_covered();
            }
            standby.catch_up(&self.primary);
            standby.sql("select slotguard.sync()");
            for slot in self.primary.slot_names().iter().filter(|slot| self.primary.is_ready(slot)) {
                standby.wait_ready(slot);
            }
            promises.note_ready(standby);
            // For the other nodes to follow this one. Older WAL is for slotguard to keep.
            standby.sql(
                "select pg_drop_replication_slot(slot_name) from pg_replication_slots where slot_name = 'round'; \
                 select pg_create_physical_replication_slot('round', true)",
            );
        }
        self.load.dropped.clear();
        promises
    }

    fn run(&mut self, steps: &[Step], fault: Fault) {
        for &step in steps {
            let (load, primary) = (&mut self.load, &self.primary);
            match step {
                Step::Insert(session) => load.insert(primary, session, 2),
                Step::InsertMany(session) => load.insert(primary, session, 600),
                Step::Subtransactions(session) if !self.has_subtransactions => {
                    load.insert(primary, session, 1)
                }
                Step::Subtransactions(session) => load.subtransactions(primary, session),
                Step::PassingTable(session) => load.passing_table(primary, session),
                Step::Commit(session) => load.commit(session),
                Step::Rollback(session) => load.rollback(session),
                Step::Prepare(session) => load.prepare(session),
                Step::CommitPrepared => _ = load.resolve(primary, "commit"),
                Step::RollbackPrepared => _ = load.resolve(primary, "rollback"),
                Step::AlterTable => load.alter_table(primary),
                Step::VacuumCatalog => _ = primary.sql("vacuum (truncate false) pg_class, pg_attribute"),
                Step::RunningXacts => primary.running_xacts(),
                Step::SwitchWal => _ = primary.sql("select pg_switch_wal()"),
                Step::Checkpoint => _ = primary.sql("checkpoint"),
                Step::RenewSlot(number) => load.renew_slot(primary, number),
                Step::AdvanceSlot(number) => load.advance_slot(primary, number),
                Step::DropSlot(number) => load.drop_slot(primary, number, ""),
                Step::Read => self.try_read(Duration::from_millis(2)).expect("the sink reads"),
                Step::HangUp => {
                    self.sink.hang_up();
                    self.sinks_node = (self.sinks_node + 1) % 3;
                }
                // A restartpoint may wait for the stopped process.
                Step::Restartpoints if matches!(fault, Fault::StopStartup(_)) => {}
                Step::Restartpoints => {
                    for standby in self.standbys.iter().filter(|standby| standby.is_running()) {
                        standby.sql("checkpoint");
                    }
                }
            }
        }
    }

    /// An error that is not the connection's comes again when the sink is judged.
    fn read(&mut self) {
        let _ = self.try_read(Duration::from_millis(10));
    }

    /// A standby may be unable to serve just now.
    fn try_read(&mut self, period: Duration) -> Result<()> {
        let node = self.standbys.get(self.sinks_node).filter(|_| self.serves).unwrap_or(&self.primary);
        match self.sink.read_for(node, period) {
            Err(Error::Server(notice)) if notice.message.contains("cannot be served on this standby") => {
                Ok(())
            }
            other => other,
        }
    }

    /// A standby whose WAL ended within this would hold the catalog's lock, and answer nobody.
    fn rewrite(&self, catalog: &str) {
        let mut session = self.primary.connect();
        session.sql("set lock_timeout = '100ms'");
        if let Err(error) = session.try_sql(format!("vacuum full {catalog}")) {
            assert_eq!(error.sqlstate(), LOCK_TIMED_OUT, "{error}");
        }
        self.standbys.iter().for_each(|standby| standby.catch_up(&self.primary));
    }

    fn end_primary(&mut self, ending: &Ending, damage: Damage, fault: Fault) {
        if let Ending::Switchover = ending {
            damage.heal();
            self.wait_streaming();
            self.leave_primary();
            self.primary.stop(Shutdown::Fast);
        } else {
            let mut stopped = Vec::new();
            if let Ending::CutOff(steps) = ending {
                stopped = self.cut_off();
                self.run(steps, fault);
                self.read();
            }
            self.primary.kill();
            drop(stopped);
            damage.heal();
        }
        // What was on its way counts as delivered.
        self.read();
        self.leave_primary();
        self.load.disconnect();
    }

    /// A stream on a standby goes on through the failover.
    fn leave_primary(&mut self) {
        if !self.serves || self.sinks_node >= self.standbys.len() {
            self.sink.hang_up();
        }
    }
}

/// How much WAL a standby has, once no more can come. After a restart it knows only when it has
/// replayed its own files, and asks for more.
fn reach(standby: &Node) -> Lsn {
    wait_for(&format!("{} has all the WAL that it will get", standby.name()), || {
        let reach: Option<Lsn> = standby.get(
            "select greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) \
             where pg_last_wal_receive_lsn() is not null \
               and not exists (select from pg_stat_wal_receiver where status = 'streaming')",
        );
        reach.ok_or("not yet")
    })
}
