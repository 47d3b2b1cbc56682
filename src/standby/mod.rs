//! The worker on a standby, and at the end of recovery.

mod anchor;
mod backfill;
pub mod copies;
mod facts;
pub mod fetcher;
pub mod follower;
pub mod promotion;
pub mod replay;
mod trail;

use crate::pg::reader::Files;
use crate::shared::shared;

/// The files in `pg_wal`, as replay names them.
pub fn wal_files() -> Files {
    Files::new(shared().replay.target())
}
