//! `make demo`: a subscriber lives through the death of its publisher, under load.

use std::process::ExitCode;
use std::time::Instant;

use slotguard_tests::{Cluster, Node, Workload};

fn main() -> ExitCode {
    let cluster = Cluster::new();

    let a = cluster.primary("a");
    let version: String = a.get("show server_version");
    println!("1. Started the primary, a: PostgreSQL {version}, with slotguard preloaded.");

    let b = cluster.standby("b", &a);
    println!("2. Started its standby, b. Neither has any setting of slotguard's.");

    let z = cluster.subscriber("z");
    a.publish();
    let subscription = z.subscribe("orders", &a, "");
    subscription.wait_synced(&a);
    println!("3. Started a subscriber, z, which reads from a through the slot \"orders\".");

    let load = a.start_load(Workload::default());
    load.wait_for_rows(1000);
    println!("4. Writing to a: overlapping transactions, DDL and catalog vacuums.");

    b.wait_ready("orders");
    println!("5. The slot is ready on b, says slotguard.status there:\n");
    show_status(&cluster, &b);

    load.wait_for_rows(500);
    a.kill();
    println!("6. Killed a with SIGKILL in mid-write, after {} rows.", load.stop().len());

    let start = Instant::now();
    b.promote();
    println!("7. Promoted b, in {} ms.", start.elapsed().as_millis());

    let load = b.start_load(Workload::default());
    subscription.point_at(&b);
    load.wait_for_rows(500);
    println!("8. Pointed z at b, and wrote {} more rows there.", load.stop().len());

    subscription.catch_up(&b);
    let comparison = b.compare(&[&z.keys()]);
    drop(cluster);
    println!("9. Compared the tables of b and z, and removed the servers.\n\n{comparison}");
    if comparison.is_exact() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn show_status(cluster: &Cluster, node: &Node) {
    let query = "select slot_name, plugin, ready, reason, restart_lsn, confirmed_flush_lsn \
                 from slotguard.status";
    print!("{}", cluster.run("psql", &["--no-psqlrc", "-d", &node.conninfo(), "-c", query]));
}
