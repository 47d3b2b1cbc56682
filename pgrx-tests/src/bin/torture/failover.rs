//! The end of a round, as a failover manager would run it.

use std::time::Duration;
use std::{fs, mem};

use slotguard_tests::{Lsn, Node, Shutdown, wait_for, wait_until};

use crate::faults::{Damage, walsender};
use crate::oracle::{Check, Promises, Tally, wait_nothing_held};
use crate::rig::Rig;
use crate::schedule::{Ending, Fault, Round, Sequel, Step, Trouble};
use crate::trouble::{Suffering, mend_disk};

const LAST_READ: Duration = Duration::from_millis(10);
const SEGMENT: u64 = 1 << 20;

pub struct Fork {
    pub lsn: Lsn,
    /// A consumer that has a higher key has been let in after this fork.
    pub last_key: i64,
}

/// What has happened, as far as it bears on what is owed.
pub struct Failover {
    /// One for each promotion.
    pub forks: Vec<Fork>,
    /// Each of the three nodes, and how long its log was before it.
    pub logged: [(Node, usize); 3],
    pub subscriber_logged: usize,
    /// Each promotion was within a lease, and no crash has lost the answer.
    pub must_be_covered: bool,
    /// Nothing has kept the promoted node from taking the slots over at once.
    pub is_undisturbed: bool,
    pub was_in_doubt: bool,
}

impl Rig<'_> {
    pub fn fail_over(
        &mut self,
        round: &Round,
        (damage, fault): (Damage, Fault),
        promises: &mut Promises,
        tally: &mut Tally,
    ) -> Failover {
        let favourite = if self.upgrade.is_some() { 0 } else { round.favourite };
        self.end_primary(&round.ending, favourite, (damage, fault), tally);
        let subscriber_logged = self.subscriber.node.log().len();
        let logged = self.nodes().map(|node| (node.clone(), node.log().len()));
        self.refusals = Some(Vec::new());
        promises.forget(mem::take(&mut self.load.dropped));

        let is_restore = matches!(round.ending, Ending::Restore { .. });
        let (mut chosen, mut reaches) = (favourite, [Lsn(0); 2]);
        for index in (0..2).filter(|&index| !is_restore || index != favourite) {
            reaches[index] = reach(&self.standbys[index]);
        }
        // A member that is rewound comes back as another, and is waited for.
        if self.setup.has_long_window() && reaches[1 - chosen] > reaches[chosen] {
            chosen = 1 - chosen;
        }
        if round.asks && !is_restore {
            self.standbys[chosen].sql("select slotguard.sync()");
            promises.note_ready(&self.standbys[chosen]);
        }
        mem::swap(&mut self.primary, &mut self.standbys[chosen]);
        let (must_be_covered, mut suffering) = if is_restore {
            self.restore();
            reaches[chosen] = self.primary.fork();
            tally.count("restores");
            (false, None)
        } else {
            let (is_covered, suffering) = self.promote(round.trouble, tally);
            (is_covered && !matches!(round.trouble, Trouble::Crash(_)), Some(suffering))
        };
        let mut failover = Failover {
            forks: vec![self.fork()],
            logged,
            subscriber_logged,
            must_be_covered,
            is_undisturbed: !is_restore && matches!(round.trouble, Trouble::None | Trouble::SlowDisk),
            was_in_doubt: false,
        };
        tally.failovers += 1;

        let sibling = self.standbys[1 - chosen].clone();
        let is_rewound = self.repoint(&sibling, reaches[1 - chosen], reaches[chosen]);
        let is_waiting = suffering.as_ref().is_some_and(Suffering::has_stopped_worker);
        let steps = round.last_steps.iter().filter(|step| !is_waiting || !matches!(step, Step::Read));
        self.run(&Vec::from_iter(steps.copied()), Fault::None);

        let sequel = match round.sequel {
            _ if self.upgrade.is_some() => Sequel::None,
            // It has yet to fetch the WAL of its copies.
            Sequel::Sibling if is_rewound => Sequel::None,
            sequel => sequel,
        };
        // The sibling must learn that the promoted node is no member now, or it would wait for that.
        if sequel == Sequel::None || self.setup.has_long_window() {
            suffering.iter_mut().for_each(|suffering| suffering.end(self.nodes()));
            self.finish_upgrade(&sibling, tally);
            self.judge_doubt(&mut failover, is_restore, tally);
        } else {
            failover.must_be_covered = false;
        }
        if sequel != Sequel::None {
            self.promote_again(sequel, 1 - chosen, &mut failover, tally);
            suffering.iter_mut().for_each(|suffering| suffering.end(self.nodes()));
            self.judge_doubt(&mut failover, false, tally);
        }

        // The first change of each slot waits for the barrier, and so for the sibling.
        self.read(LAST_READ);
        for (index, former) in self.standbys.iter().enumerate().filter(|(_, node)| !node.is_running()) {
            match round.ending {
                Ending::Switchover if index == chosen => former.follow(&self.primary),
                _ => former.rewind(&self.primary),
            }
            start_rewound(former);
        }
        failover
    }

    fn end_primary(
        &mut self,
        ending: &Ending,
        favourite: usize,
        (damage, fault): (Damage, Fault),
        tally: &mut Tally,
    ) {
        match ending {
            Ending::Switchover => {
                self.heal(damage, tally);
                self.wait_streaming();
                self.leave_primary();
                self.primary.stop(Shutdown::Fast);
                tally.count("switchovers");
            }
            Ending::Restore { archived, lost } => {
                self.heal(damage, tally);
                self.back_up_into(&self.standbys[favourite]);
                self.run(archived, Fault::None);
                self.archive();
                self.run(lost, Fault::None);
                self.primary.kill();
            }
            Ending::Kill => {
                self.primary.kill();
                self.heal(damage, tally);
            }
            Ending::CutOff(steps) => {
                let stopped = self.cut_off(fault);
                self.run(steps, fault);
                self.read(LAST_READ);
                self.primary.kill();
                drop(stopped);
                self.heal(damage, tally);
            }
        }
        self.lose_primary();
    }

    fn fork(&self) -> Fork {
        Fork { lsn: self.primary.fork(), last_key: self.load.last_number }
    }

    fn lose_primary(&mut self) {
        // What was on its way counts as delivered.
        self.read(LAST_READ);
        self.leave_primary();
        self.load.disconnect();
    }

    /// Also returns whether the node's lease has lasted until it was the primary. One that has been restarted
    /// since the old primary died has none.
    fn promote(&self, trouble: Trouble, tally: &mut Tally) -> (bool, Suffering) {
        let node = &self.primary;
        let lease: Option<String> =
            self.setup.barrier.then(|| node.get("select covered_until from slotguard.stats")).flatten();
        let suffering = Suffering::promote(node, trouble);
        let has_lasted = lease.is_some_and(|until| node.get(format!("select now() < '{until}'")));
        match trouble {
            Trouble::None => {}
            Trouble::SlowDisk | Trouble::FullDisk => tally.count("promotions on a slow or full disk"),
            Trouble::StoppedWorker => tally.count("promotions with the worker stopped"),
            Trouble::Crash(_) => tally.count("crashes amid the takeover"),
        }
        (has_lasted || (self.setup.has_long_window() && !self.restarted.contains(node.name())), suffering)
    }

    fn promote_again(&mut self, sequel: Sequel, sibling: usize, failover: &mut Failover, tally: &mut Tally) {
        let standby = self.standbys[sibling].clone();
        // Without the history file, the sibling would pick the same timeline.
        wait_until("the sibling streams", || walsender(&self.primary, &standby).is_some());
        standby.wait_replayed(Lsn(failover.forks[0].lsn.0 + 1));
        if self.setup.has_long_window() {
            self.primary.sql("select slotguard.sync()");
            standby.catch_up(&self.primary);
        }
        self.primary.kill();
        self.lose_primary();
        if sequel == Sequel::Sibling {
            reach(&standby);
            mem::swap(&mut self.primary, &mut self.standbys[sibling]);
            failover.must_be_covered &= self.promote(Trouble::None, tally).0;
        } else {
            // As in `repoint`: the sibling's WAL may end in a record that spans two files.
            let is_at_risk = reach(&standby).0 / SEGMENT > standby.replay_lsn().0 / SEGMENT;
            if is_at_risk {
                standby.stop(Shutdown::Fast);
            }
            self.primary.write_file("standby.signal", "");
            self.primary.start();
            self.primary.promote();
            if is_at_risk {
                standby.copy_fork_from(&self.primary);
                standby.start();
                self.restarted.insert(standby.name().to_owned());
            }
        }
        failover.forks.push(self.fork());
        failover.is_undisturbed = false;
        tally.count("second promotions");
    }

    /// Accepts a failover that is in doubt, if it may be. `must_doubt`: unless the barrier is off, it has to be.
    fn judge_doubt(&mut self, failover: &mut Failover, must_doubt: bool, tally: &mut Tally) {
        let (node, barrier) = (&self.primary, self.setup.barrier);
        if !is_in_doubt(node) {
            return assert!(!must_doubt || !barrier, "{} is a restore, and not in doubt", node.name());
        }
        let is_right = barrier && !failover.must_be_covered;
        Check::NoStepByHand.require(is_right, format_args!("{} is in doubt for nothing", node.name()));
        tally.count("in doubt");
        failover.was_in_doubt = true;
        node.accept_failover();
        self.sink.hang_up();
    }

    /// Has the standby that was not promoted follow the one that was. Returns whether that took a rewind.
    fn repoint(&mut self, sibling: &Node, its_reach: Lsn, primarys_reach: Lsn) -> bool {
        let (primary, fork) = (&self.primary, self.primary.fork());
        let got_further = its_reach > primarys_reach;
        let is_in_a_later_file = primary.wal_file(its_reach) > primary.wal_file(fork);
        if !got_further && !is_in_a_later_file {
            sibling.follow(primary);
            return false;
        }
        sibling.stop(Shutdown::Fast);
        if got_further {
            sibling.rewind(primary);
            // pg_rewind has copied the primary's failpoints.
            mend_disk(sibling);
        } else {
            sibling.follow(primary);
        }
        if is_in_a_later_file {
            sibling.copy_fork_from(primary);
        }
        start_rewound(sibling);
        self.restarted.insert(sibling.name().to_owned());
        got_further
    }

    fn finish_upgrade(&mut self, sibling: &Node, tally: &mut Tally) {
        let Some(releases) = self.upgrade.take() else { return };
        self.standbys.iter().for_each(|node| node.run_from(releases.new));
        sibling.restart();
        self.primary.sql("alter extension slotguard update");
        tally.count("failovers from the last release");
    }

    fn back_up_into(&self, node: &Node) {
        node.stop(Shutdown::Fast);
        node.replace_with_backup(&self.primary);
    }

    /// The archive gets each WAL file that the primary has finished.
    fn archive(&self) {
        let last: String = self.primary.get("select pg_walfile_name(pg_switch_wal())");
        let files: Vec<String> = self.primary.column(format!(
            "select name from pg_ls_waldir() where name ~ '^[0-9A-F]{{24}}$' and name <= '{last}' or name ~ 'history$'"
        ));
        let archive = self.cluster.make_folder("archive");
        for file in files {
            fs::hard_link(self.primary.data().join("pg_wal").join(&file), archive.join(&file))
                .expect("archive a file");
        }
    }

    fn restore(&self) {
        let (node, archive) = (&self.primary, self.cluster.folder().join("archive"));
        node.configure(&[("restore_command", &format!("cp {}/%f %p 2>/dev/null", archive.display()))]);
        node.write_file("recovery.signal", "");
        node.start();
        wait_until("the restore is over", || !node.in_recovery());
        wait_nothing_held(node);
        node.reload(&[("restore_command", "")]);
        fs::remove_dir_all(archive).expect("remove the archive");
    }
}

/// 17 and 18 fail to remove the file of a transaction that pg_rewind has brought along too early, and then skip its PREPARE.
pub fn start_rewound(node: &Node) {
    let logged = node.log().len();
    node.start();
    let log = node.log_since(logged);
    // The server looks for the file in the wrong epoch.
    let xids = log.split("could not remove file \"pg_twophase/FFFFFFFF").skip(1).map(|rest| &rest[..8]);
    let files: Vec<_> = xids.map(|xid| node.data().join(format!("pg_twophase/00000000{xid}"))).collect();
    if !files.is_empty() {
        node.stop(Shutdown::Immediate);
        files.iter().for_each(|file| fs::remove_file(file).expect("remove a two-phase file"));
        node.start();
    }
}

/// Waits for the verdict on a node's failover.
pub fn is_in_doubt(node: &Node) -> bool {
    node.sql("select slotguard.sync()");
    node.get("select in_doubt_since is not null from slotguard.stats")
}

/// How much WAL a standby has, once no more can come. After a restart it knows only when it has
/// replayed its own files, and asks for more.
pub fn reach(standby: &Node) -> Lsn {
    wait_for(&format!("{} has all the WAL that it will get", standby.name()), || {
        let reach: Option<Lsn> = standby.get(
            "select greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()) \
             where pg_last_wal_receive_lsn() is not null \
               and not exists (select from pg_stat_wal_receiver where status = 'streaming')",
        );
        reach.ok_or("not yet")
    })
}
