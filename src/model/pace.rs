//! How often positions may be logged. Consumers can confirm thousands of times a second, and the
//! records must stay a small part of the WAL.

use std::time::Duration;

use crate::{Lsn, Moment};

/// No change waits longer than this.
pub const LONGEST_DELAY: Duration = Duration::from_millis(200);
/// Records may add one byte for this many bytes of WAL: 0.5%.
const WAL_BYTES_PER_BYTE: u64 = 200;
/// And this much whatever the WAL does: some 80 records, so that a copy stays within about 10 ms.
const BYTES_PER_SECOND: u64 = 10 << 10;
const BURST_BYTES: u64 = 2 << 10;

/// A token bucket, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Left after the last record.
    balance: u64,
    /// The size of the last record, as a guess at the next.
    cost: u64,
    at: Moment,
    lsn: Lsn,
}

impl Pace {
    fn available(&self, now: Moment, end_of_wal: Lsn) -> u64 {
        let by_time = now.since(self.at).as_millis().min(u32::MAX.into()) as u64 * BYTES_PER_SECOND / 1000;
        let by_wal = end_of_wal.since(self.lsn) / WAL_BYTES_PER_BYTE;
        (self.balance + by_time + by_wal).min(BURST_BYTES.max(self.cost))
    }

    /// How long a record of positions alone must wait, if no more WAL is written meanwhile.
    pub fn wait(&self, now: Moment, end_of_wal: Lsn) -> Duration {
        let lacking = self.cost.saturating_sub(self.available(now, end_of_wal));
        let by_time = Duration::from_millis((lacking * 1000).div_ceil(BYTES_PER_SECOND));
        by_time.min(LONGEST_DELAY.saturating_sub(now.since(self.at)))
    }

    pub fn allows(&self, now: Moment, end_of_wal: Lsn) -> bool {
        self.wait(now, end_of_wal).is_zero()
    }

    pub fn spend(&mut self, now: Moment, start: Lsn, end: Lsn) {
        let cost = end.since(start);
        let balance = self.available(now, start).saturating_sub(cost);
        *self = Pace { balance, cost, at: now, lsn: end };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The records of 130 bytes that a minute allows, when one is wanted every millisecond.
    fn records_in_a_minute(wal_per_ms: u64) -> u64 {
        let (mut pace, mut lsn, mut records) = (Pace::default(), 1 << 24, 0);
        for ms in 1..=60_000 {
            let now = Moment(ms * 1000);
            lsn += wal_per_ms;
            if pace.allows(now, Lsn(lsn)) {
                pace.spend(now, Lsn(lsn), Lsn(lsn + 130));
                (lsn, records) = (lsn + 130, records + 1);
            }
        }
        records
    }

    #[test]
    fn records_stay_under_a_hundredth_of_a_busy_wal() {
        let share = (records_in_a_minute(2500) * 130) as f64 / 150e6;
        assert!((0.005..0.01).contains(&share), "{share}");
    }

    #[test]
    fn no_change_waits_past_the_longest_delay() {
        let mut pace = Pace::default();
        pace.spend(Moment(0), Lsn(1 << 24), Lsn(2 << 24));
        let after = |delay: Duration| pace.allows(Moment(delay.as_micros() as u64), Lsn(2 << 24));
        assert!(!after(LONGEST_DELAY / 2) && after(LONGEST_DELAY));
    }

    #[test]
    fn a_busy_wal_pays_for_a_record_that_is_larger_than_the_burst() {
        let (mut pace, cost) = (Pace::default(), 10 * BURST_BYTES);
        pace.spend(Moment(0), Lsn(1 << 24), Lsn((1 << 24) + cost));
        assert!(pace.allows(Moment(1000), Lsn((1 << 24) + cost + cost * WAL_BYTES_PER_BYTE)));
    }

    #[test]
    fn a_quiet_primary_may_log_some_eighty_records_a_second() {
        assert!((70..90).contains(&(records_in_a_minute(0) / 60)));
    }
}
