//! Reading the findings of `check()`, and following their hints.

use slotguard_tests::{Cluster, Node, wait_for};

#[derive(Debug)]
pub struct Finding {
    pub name: String,
    pub severity: String,
    pub message: String,
    pub hint: String,
}

pub fn findings(node: &Node) -> Vec<Finding> {
    let rows = node.connect().sql("select * from slotguard.check() where severity <> 'ok'");
    let finding = |row: &slotguard_tests::Row| Finding {
        name: row.get("name"),
        severity: row.get("severity"),
        message: row.get("message"),
        hint: row.get("hint"),
    };
    rows.iter().map(finding).collect()
}

#[track_caller]
pub fn finds(node: &Node, name: &str, severity: &str, words: &str) -> Finding {
    wait_for(&format!("{} has the {severity} {name}: {words}", node.name()), || {
        let mut all = findings(node);
        let is_it = |it: &Finding| it.name == name && it.severity == severity && it.message.contains(words);
        all.iter().position(is_it).map(|index| all.swap_remove(index)).ok_or(all)
    })
}

#[track_caller]
pub fn wait_ok(node: &Node, name: &str) {
    wait_for(&format!("{name} is ok on {}", node.name()), || {
        let all = findings(node);
        if all.iter().any(|finding| finding.name == name) { Err(all) } else { Ok(()) }
    });
}

/// Pastes the hint, and restarts if it says so.
#[track_caller]
pub fn follow(cluster: &Cluster, node: &Node, finding: &Finding) {
    cluster.paste(node, &finding.hint);
    if finding.hint.contains("; -- then restart") {
        node.restart();
    }
}

#[track_caller]
pub fn mends(cluster: &Cluster, node: &Node, name: &str, severity: &str, words: &str) {
    follow(cluster, node, &finds(node, name, severity, words));
    wait_ok(node, name);
}

#[track_caller]
pub fn wait_silent(node: &Node) {
    wait_for(&format!("{} has no finding", node.name()), || {
        let all = findings(node);
        if all.is_empty() { Ok(()) } else { Err(all) }
    });
}
