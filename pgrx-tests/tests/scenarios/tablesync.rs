//! A subscription finishes its initial copy, with equal tables, whenever the publisher fails over.
//!
//! Depends on the major: the commands that a subscriber sends for its initial copy.

use slotguard_tests::{Client, Cluster, Node, Paused, Process, Subscription, wait_for, wait_until};

/// Keeps a subscriber's workers from inserting certain keys.
pub struct Turnstile(Client);

impl Turnstile {
    pub fn new(subscriber: &Node, keys: &[i64]) -> Turnstile {
        subscriber.sql(
            "create function turnstile() returns trigger language plpgsql as \
             'begin perform pg_advisory_xact_lock_shared(new.id); return new; end'; \
             create trigger turnstile before insert on t for each row execute function turnstile(); \
             alter table t enable always trigger turnstile",
        );
        let mut session = subscriber.connect();
        for key in keys {
            session.sql(format!("select pg_advisory_lock({key})"));
        }
        Turnstile(session)
    }

    #[track_caller]
    pub fn wait_reached(&mut self, key: i64) {
        let waits = format!(
            "select count(*) > 0 from pg_locks where locktype = 'advisory' and objid = {key} and not granted"
        );
        wait_until(&format!("a worker waits to insert {key}"), || self.0.get(&waits));
    }

    pub fn open(&mut self, key: i64) {
        self.0.sql(format!("select pg_advisory_unlock({key})"));
    }
}

/// A key in the copy, and one that the tablesync worker gets from its slot.
pub const COPIED: i64 = 3;
const STREAMED: i64 = 8;

/// A publisher with the keys 1 to 5, and its standby.
pub fn publishers(cluster: &Cluster) -> (Node, Node) {
    let a = cluster.primary("a");
    let b = cluster.standby("b", &a);
    a.reload(&[("slotguard.barrier", "b")]);
    a.publish();
    a.write(1..=5);
    (a, b)
}

#[track_caller]
pub fn sync_slot(publisher: &Node) -> String {
    publisher.get("select slot_name from slotguard.tablesync_slots")
}

#[track_caller]
pub fn wait_state(subscription: &Subscription, state: &str) {
    wait_for(&format!("the table is in state {state}"), || {
        let states = subscription.table_states();
        if states == [state] { Ok(()) } else { Err(states) }
    });
}

/// It is the apply worker that moves a table on from finishedcopy and from syncdone.
#[track_caller]
pub fn pause_apply_worker(subscriber: &Node) -> Paused {
    let pid: i32 = subscriber.get("select pid from pg_stat_subscription where relid is null");
    let children = subscriber.postmaster().children();
    children.into_iter().find(|child| child.pid() == pid).map(Process::pause_when_idle).unwrap()
}

struct Copying {
    a: Node,
    b: Node,
    z: Node,
    subscription: Subscription,
    turnstile: Turnstile,
}

impl Copying {
    /// The copy has stopped halfway, and the keys 6 to 10 have been written since its snapshot.
    fn halfway(cluster: &Cluster) -> Copying {
        let (a, b) = publishers(cluster);
        let z = cluster.subscriber("z");
        let mut turnstile = Turnstile::new(&z, &[COPIED, STREAMED]);
        let subscription = z.subscribe("s", &a, "");
        turnstile.wait_reached(COPIED);
        // The barrier has held the copy back until the standby had its slot.
        b.sql("select slotguard.sync()");
        assert!(b.is_ready(&sync_slot(&a)));
        a.write(6..=10);
        // The apply worker passes over those, so only the tablesync slot can deliver them.
        let end = a.flush_wal();
        let passed = format!("select received_lsn >= '{end}' from pg_stat_subscription where relid is null");
        wait_until("the apply worker is past the new keys", || z.get::<Option<bool>>(&passed) == Some(true));
        Copying { a, b, z, subscription, turnstile }
    }

    /// The copy is done, and the tablesync worker has stopped amid the keys 6 to 10.
    fn catching_up(cluster: &Cluster) -> Copying {
        let mut copying = Copying::halfway(cluster);
        copying.turnstile.open(COPIED);
        copying.turnstile.wait_reached(STREAMED);
        copying
    }
}

#[track_caller]
fn assert_finishes(subscription: &Subscription, publisher: &Node, subscriber: &Node) {
    publisher.write(11..=15);
    subscription.point_at(publisher);
    subscription.wait_synced(publisher);
    subscription.catch_up(publisher);
    publisher.compare(&[&subscriber.keys()]).assert_exact();
    assert_eq!(publisher.slot_names(), ["s"]);
}

#[test]
fn a_failover_in_state_init() {
    let cluster = Cluster::new();
    let (a, b) = publishers(&cluster);
    let z = cluster.subscriber("z");
    z.reload(&[("max_sync_workers_per_subscription", "0")]);
    let subscription = z.subscribe("s", &a, "");
    a.write(6..=10);

    b.take_over_from(&a);

    assert_eq!(subscription.table_states(), ["i"]);
    z.reload(&[("max_sync_workers_per_subscription", "2")]);
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_failover_in_state_datasync() {
    let cluster = Cluster::new();
    let Copying { a, b, z, subscription, turnstile } = Copying::halfway(&cluster);

    b.take_over_from(&a);

    assert_eq!(subscription.table_states(), ["d"]);
    drop(turnstile);
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_failover_in_state_finishedcopy() {
    let cluster = Cluster::new();
    let Copying { a, b, z, subscription, turnstile } = Copying::halfway(&cluster);
    let paused = pause_apply_worker(&z);
    drop(turnstile);
    wait_state(&subscription, "f");

    b.take_over_from(&a);

    assert_eq!(z.keys(), [1, 2, 3, 4, 5]);
    paused.resume();
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_failover_in_state_syncdone() {
    let cluster = Cluster::new();
    let Copying { a, b, z, subscription, turnstile } = Copying::catching_up(&cluster);
    let slot = sync_slot(&a);
    let paused = pause_apply_worker(&z);
    drop(turnstile);
    wait_state(&subscription, "s");
    b.wait_dropped(&slot);

    b.take_over_from(&a);

    assert_eq!(subscription.table_states(), ["s"]);
    paused.resume();
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_failover_after_the_subscriber_crashed_between_finishedcopy_and_syncdone() {
    let cluster = Cluster::new();
    let Copying { a, b, z, subscription, turnstile: _turnstile } = Copying::catching_up(&cluster);
    // Its workers commit without waiting for the flush.
    z.flush_wal();
    z.kill();

    b.take_over_from(&a);
    z.start();

    assert_eq!(subscription.table_states(), ["f"]);
    assert_eq!(z.keys(), [1, 2, 3, 4, 5, 6, 7]);
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_tablesync_slot_is_guarded_with_its_subscriptions_slot_whatever_the_patterns() {
    let cluster = Cluster::new();
    let (a, b) = publishers(&cluster);
    a.reload(&[("slotguard.slots", "name:s")]);
    let z = cluster.subscriber("z");
    let mut turnstile = Turnstile::new(&z, &[COPIED]);
    let subscription = z.subscribe("s", &a, "");
    turnstile.wait_reached(COPIED);
    a.write(6..=10);
    let paused = pause_apply_worker(&z);
    drop(turnstile);
    wait_state(&subscription, "f");

    b.take_over_from(&a);

    paused.resume();
    assert_finishes(&subscription, &b, &z);
}

#[test]
fn a_failover_while_the_tablesync_slot_is_being_created() {
    let cluster = Cluster::new();
    let (a, b) = publishers(&cluster);
    let z = cluster.subscriber("z");
    let subscription = z.subscribe("s", &a, "enabled = false");
    let mut open = a.connect();
    open.sql("begin; insert into t values (900)");
    subscription.enable();
    wait_until("the standby knows of the slot", || {
        b.get("select count(*) = 1 from slotguard.status where reason = 'creating'")
    });

    b.take_over_from(&a);

    assert_eq!(subscription.table_states(), ["d"]);
    assert_finishes(&subscription, &b, &z);
}
