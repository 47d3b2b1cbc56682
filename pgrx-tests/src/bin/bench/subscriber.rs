//! What `slotguard.barrier_subscriptions` costs a subscriber that has a standby.

use crate::figure::{Figure, Samples, Target};
use crate::rig::{Pair, Side, time, turns};
use crate::sized;

/// The apply worker works off a backlog of transactions of one row each.
pub fn apply_rate() -> Vec<Figure> {
    let transactions = sized(30_000, 500);
    let pair = Pair::new(Side::Slotguard, &[("wal_retrieve_retry_interval", "10ms")]);
    let publisher = pair.cluster.node("p").stock().without_slotguard().set("fsync", "off").start();
    publisher.publish();
    let subscription = pair.a.subscribe("s", &publisher, "copy_data = false");
    let mut rates = <[Samples; 2]>::default();
    for (_, side) in turns(sized(10, 2)) {
        subscription.disable();
        publisher.wait_released("s");
        pair.a.reload(&[("slotguard.barrier_subscriptions", ["on", "off"][side])]);
        [&publisher, &pair.a].iter().for_each(|node| _ = node.sql("truncate t"));
        publisher.sql(format!(
            "do $$ begin for key in 1..{transactions} loop insert into t values (key); commit; end loop; end $$"
        ));
        let taken = time(|| {
            subscription.enable();
            subscription.catch_up(&publisher);
        });
        rates[side].push(f64::from(transactions) * 1e3 / taken);
        pair.b.catch_up(&pair.a);
    }
    let [on, off] = rates;
    vec![
        Figure::new("A subscriber's apply rate", "tps", on, Target::LosesAtMost(2.0))
            .against("barrier_subscriptions off", off),
    ]
}
