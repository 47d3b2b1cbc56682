//! contrib/patroni/pre-promote.sh prefers a ready standby, and never keeps the last one from promotion.

use slotguard_tests::{Cluster, Node, Shutdown, wait_until};

/// A primary, a standby on which its slot is ready, and one that has no room for a copy.
fn one_ready_and_one_not(cluster: &Cluster) -> [Node; 3] {
    let a = cluster.primary("a");
    let ready = cluster.standby("b", &a);
    let unready = cluster.node("c").standby_of(&a).set("max_replication_slots", "1").start();
    a.create_slot("s");
    ready.wait_ready("s");
    unready.wait_reason("s", "no_free_slot");
    [a, ready, unready]
}

/// What the script printed: `Ok` if it allows the promotion.
fn check(cluster: &Cluster, state_file: &str, node: &Node, members: &[Node]) -> Result<String, String> {
    let mut script = cluster.command("sh");
    script.arg(cluster.import("contrib/patroni/pre-promote.sh")).arg(state_file).arg(node.conninfo());
    let mut script = cluster.spawn(script.args(members.iter().map(Node::conninfo)));
    script.finish().map(|_| script.stderr())
}

#[track_caller]
fn assert_allowed(outcome: Result<String, String>, why: &str) {
    assert!(outcome.as_ref().is_ok_and(|said| said.contains(why)), "{outcome:?}");
}

#[test]
fn it_lets_a_ready_standby_go_first_once() {
    let cluster = Cluster::new();
    let members = one_ready_and_one_not(&cluster);
    let [a, ready, unready] = &members;
    // A clean shutdown gives both the same WAL.
    a.stop(Shutdown::Fast);
    ready.sql("select slotguard.sync()");

    assert_allowed(check(&cluster, "b.state", ready, &members), "its slots are ready");
    let refusal = check(&cluster, "c.state", unready, &members).unwrap_err();
    assert!(refusal.contains("s (no_free_slot)") && refusal.contains("go first"), "{refusal}");
    assert_allowed(check(&cluster, "c.state", unready, &members), "once already");
    assert_allowed(check(&cluster, "no/such/folder", unready, &members), "cannot write");

    ready.kill();
    assert_allowed(check(&cluster, "new.state", unready, &members), "no other standby");
    assert_allowed(check(&cluster, "b.state", ready, &members), "could not be checked");
}

#[test]
fn it_does_not_wait_for_a_ready_standby_that_is_behind() {
    let cluster = Cluster::new();
    let members = one_ready_and_one_not(&cluster);
    let [a, ready, unready] = &members;
    ready.reload(&[("primary_conninfo", "")]);
    wait_until("b has stopped streaming", || ready.backends("walreceiver").is_empty());
    a.write(1..=3);
    unready.catch_up(a);
    a.kill();
    ready.wait_ready("s");
    ready.wait_covered();

    assert_allowed(check(&cluster, "c.state", unready, &members), "no other standby");
}

#[test]
fn it_does_not_let_its_own_lease_run_out() {
    let cluster = Cluster::new();
    let members = one_ready_and_one_not(&cluster);
    let [a, _, unready] = &members;
    a.reload(&[("slotguard.failover_window", "59s")]);
    // Only a restart ends a lease that has been granted.
    unready.restart();
    unready.wait_covered();
    unready.wait_reason("s", "no_free_slot");
    a.stop(Shutdown::Fast);

    assert_allowed(check(&cluster, "c.state", unready, &members), "would not last");
}
