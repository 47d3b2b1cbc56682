//! The primary knows which of its standbys could take over, and with which slots.

use slotguard_tests::{Cluster, Node, wait_for};

use crate::barrier_fixtures::{assert_withheld, linked_pair};
use crate::lease_fixtures::{findings, leased_pair, wait_detail};

fn report(primary: &Node, name: &str) -> (Option<bool>, Option<String>) {
    let query = format!("select ready, not_ready::text from slotguard.standbys where name = '{name}'");
    primary.sql(query).first().map_or((None, None), |row| (row.at(0), row.at(1)))
}

#[track_caller]
fn wait_report(primary: &Node, ready: bool, not_ready: &str) {
    wait_for(&format!("b reports {ready}, {not_ready}"), || {
        let found = report(primary, "b");
        if found == (Some(ready), Some(not_ready.into())) { Ok(()) } else { Err(found) }
    });
}

/// Takes every free place for a slot on the standby, and returns how many there were.
fn fill(standby: &Node) -> usize {
    let take = |index: &usize| {
        standby.try_sql(format!("select pg_create_physical_replication_slot('f{index}')")).is_ok()
    };
    (0..).take_while(take).count()
}

#[test]
fn the_view_check_create_slot_and_sync_name_a_standby_that_is_not_ready() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[]);
    wait_report(&a, true, "{}");
    assert_eq!(findings(&a, "standbys"), "");
    fill(&b);

    for call in ["create_slot('extra', 'test_decoding')", "sync()"] {
        let mut session = a.connect();
        session.sql(format!("select slotguard.{call}"));
        let warning = session.notices().iter().find(|notice| notice.severity == "WARNING").expect(call);
        assert!(warning.message.contains("standby \"b\"") && warning.message.contains("extra"), "{warning}");
    }

    wait_report(&a, false, "{extra}");
    assert!(findings(&a, "standbys").contains("standby \"b\""));
    assert!(!a.log().contains("is ready for failover"));
    b.drop_slot("f0");
    wait_report(&a, true, "{}");
}

#[test]
fn a_report_can_name_more_slots_than_one_request_holds() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[]);
    fill(&b);
    let names: Vec<String> = (10..27).map(|index| format!("s{index}")).collect();

    names.iter().for_each(|name| a.create_slot(name));

    wait_report(&a, false, &format!("{{{}}}", names.join(",")));
}

#[test]
fn an_old_report_does_not_vouch_for_a_newer_slot() {
    let cluster = Cluster::new();
    let (a, b, _link) = leased_pair(&cluster, &[]);
    wait_report(&a, true, "{}");
    let worker = b.worker().pause_when_idle();

    a.drop_slot("s");
    a.create_slot("s");

    assert_eq!(report(&a, "b"), (Some(false), Some("{}".into())));
    worker.resume();
    wait_report(&a, true, "{}");
}

#[test]
fn reports_need_no_lease_and_come_again_after_a_restart_of_the_primary() {
    let cluster = Cluster::new();
    let (a, _b, _link) = linked_pair(&cluster, "");
    wait_report(&a, true, "{}");

    a.restart();

    wait_report(&a, true, "{}");
}

#[test]
fn a_standby_without_slotguard_has_said_nothing() {
    let cluster = Cluster::new();
    let a = cluster.primary("a");
    let b = cluster.node("b").standby_of(&a).without_slotguard().start();
    b.catch_up(&a);

    wait_detail(&a, "b", "has not asked");

    assert_eq!(report(&a, "b"), (None, None));
}

#[test]
fn a_wildcard_does_not_count_a_replica_that_keeps_no_slots() {
    let cluster = Cluster::new();
    let (a, _b, link) = linked_pair(&cluster, "ANY 1 (*)");
    let r = cluster.node("r").standby_of(&a).set("slotguard.enabled", "off").start();
    let mut consumer = a.consumer("s").start();
    consumer.read_all();
    r.catch_up(&a);

    link.close();

    assert_withheld(&a, &mut consumer, 1);
    wait_detail(&a, "r", "has not said that slotguard is enabled");
    assert!(findings(&r, "enabled").starts_with("warning"));
    assert_eq!(r.get::<i64>("select count(*) from slotguard.check() where severity = 'error'"), 0);
}

#[test]
fn a_wildcard_waits_for_both_of_two_standbys_that_look_the_same() {
    let cluster = Cluster::new();
    let (a, _b, link) = linked_pair(&cluster, "*");
    let conninfo = format!("{} application_name=b", a.conninfo());
    let twin = cluster.node("twin").standby_of(&a).set("primary_conninfo", &conninfo).start();
    twin.catch_up(&a);
    let mut consumer = a.consumer("s").start();
    consumer.read_all();

    link.close();

    assert_withheld(&a, &mut consumer, 1);
    assert_eq!(a.get::<i64>("select count(*) from slotguard.standbys where name = 'b' and counts"), 2);
}
