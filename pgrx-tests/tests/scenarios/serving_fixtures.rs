//! What the scenarios of `slotguard.serve_on_standby` share.

use slotguard_tests::{Cluster, Consumer, Error, Node, wait_until};

pub const SERVING: (&str, &str) = ("slotguard.serve_on_standby", "on");

/// A primary `a` with these settings, whose standbys serve consumers.
#[track_caller]
pub fn serving_primary(cluster: &Cluster, settings: &[(&str, &str)]) -> Node {
    let all = settings.iter().chain([&SERVING]);
    all.fold(cluster.node("a"), |node, (name, value)| node.set(name, value)).start()
}

/// That primary, its standby `b`, and a test_decoding slot `s` that is ready there.
#[track_caller]
pub fn serving_pair(cluster: &Cluster, settings: &[(&str, &str)]) -> (Node, Node) {
    let a = serving_primary(cluster, settings);
    let b = cluster.standby("b", &a);
    a.create_slot("s");
    b.wait_ready("s");
    (a, b)
}

/// [`serving_pair`], and a second standby `c`.
#[track_caller]
pub fn serving_trio(cluster: &Cluster, settings: &[(&str, &str)]) -> (Node, Node, Node) {
    let (a, b) = serving_pair(cluster, settings);
    let c = cluster.standby("c", &a);
    c.wait_ready("s");
    (a, b, c)
}

/// Writes `keys` on `primary`, and reads through the last.
#[track_caller]
pub fn pass(primary: &Node, consumer: &mut Consumer, keys: std::ops::RangeInclusive<i64>) {
    primary.write(keys.clone());
    consumer.read_through(*keys.end());
}

/// The error with which `node` refuses a consumer of `s`.
#[track_caller]
pub fn refusal(node: &Node) -> Error {
    node.consumer("s").try_start().err().expect("the consumer is refused")
}

#[track_caller]
pub fn assert_says(error: &Error, sqlstate: &str, texts: &[&str]) {
    let report = error.report().to_string();
    assert!(error.sqlstate() == sqlstate && texts.iter().all(|text| report.contains(text)), "{report}");
}

#[track_caller]
pub fn wait_consumed_on(primary: &Node, standby: Option<&str>) {
    wait_until(&format!("the slot is consumed on {standby:?}"), || {
        let shown: Option<String> =
            primary.get("select consumed_on from slotguard.status where slot_name = 's'");
        shown.as_deref() == standby
    });
}
