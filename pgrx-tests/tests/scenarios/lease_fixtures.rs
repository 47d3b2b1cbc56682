//! What the scenarios of the default barrier share.

use std::time::Duration;

use slotguard_tests::{Cluster, Error, Link, Node, wait_for};

/// A `slotguard.failover_window` that a scenario can wait out.
pub const WINDOW: Duration = Duration::from_secs(2);
pub const SHORT_WINDOW: (&str, &str) = ("slotguard.failover_window", "2s");
pub const ACCEPT: &str = "select slotguard.accept_failover()";

/// A primary `a` with these settings and no barrier of its own, its member `b` behind an open link,
/// and a test_decoding slot `s` that is ready on `b`.
#[track_caller]
pub fn leased_pair(cluster: &Cluster, settings: &[(&str, &str)]) -> (Node, Node, Link) {
    let a = settings.iter().fold(cluster.node("a"), |node, (name, value)| node.set(name, value)).start();
    let (b, link) = cluster.linked_standby("b", &a);
    a.create_slot("s");
    b.wait_ready("s");
    (a, b, link)
}

/// `b` has been promoted without keys 1 to 3, which the consumer of `s` has read from `a`.
#[track_caller]
pub fn left_behind(cluster: &Cluster) -> (Node, Node) {
    let (a, b, link) = leased_pair(cluster, &[SHORT_WINDOW]);
    link.close();
    a.write(1..=3);
    assert_eq!(a.consume("s"), [1, 2, 3]);
    a.kill();
    b.promote();
    (a, b)
}

#[track_caller]
pub fn is_in_doubt(node: &Node) -> bool {
    node.get("select in_doubt_since is not null from slotguard.stats")
}

#[track_caller]
pub fn assert_doubt(refusal: Error) {
    let report = refusal.report();
    assert_eq!(refusal.sqlstate(), "55000", "{report}");
    assert!(report.message.contains("in doubt") && report.hint.contains("accept_failover()"), "{report}");
}

#[track_caller]
pub fn assert_refused_in_doubt(node: &Node) {
    assert_doubt(node.consumer("s").try_start().err().expect("the consumer is refused"));
    node.wait_released("s");
    assert!(is_in_doubt(node));
}

/// Waits until `slotguard.standbys` has one row of this name, whose `detail` holds `text`.
#[track_caller]
pub fn wait_detail(primary: &Node, name: &str, text: &str) {
    wait_for(&format!("the detail of {name} has {text:?}"), || {
        let details: Vec<String> =
            primary.column(format!("select detail from slotguard.standbys where name = '{name}'"));
        if matches!(&details[..], [detail] if detail.contains(text)) { Ok(()) } else { Err(details) }
    });
}

/// Each finding of this check that is not `ok`, as "severity: message hint".
#[track_caller]
pub fn findings(node: &Node, check: &str) -> String {
    node.get(format!(
        "select coalesce(string_agg(severity || ': ' || message || ' ' || hint, ' | '), '') \
         from slotguard.check() where name = '{check}' and severity <> 'ok'"
    ))
}
