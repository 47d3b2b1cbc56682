//! slotguard's decisions and formats, as plain data. Nothing here knows of a server.
//!
//! Data goes one way. The [`journal`] decides what a primary logs about its slots, as a
//! [`record`]. A standby folds those records into its [`ledger`], and [`copy`] decides what becomes
//! of each local slot. [`reason`] says why a slot is not ready, on the [`board`] that SQL reads.
//! [`reservation`] knows which WAL is safe from restartpoints. [`stored`] is the form of what is kept
//! on disk.
//!
//! The rest serves consumers and settings: [`barrier`] and [`quorum`], [`fork`], [`prepared`],
//! [`filter`] and [`conninfo`].

pub mod barrier;
pub mod board;
pub mod conninfo;
pub mod copy;
pub mod filter;
pub mod fork;
pub mod journal;
pub mod ledger;
pub mod pace;
pub mod prepared;
pub mod quorum;
pub mod reason;
pub mod record;
pub mod reservation;
pub mod slot;
pub mod stored;
pub mod syntax;
mod units;
pub mod wal;

#[cfg(test)]
mod testing;

pub use units::{Lsn, Moment, Name, Timeline, Timestamp, Xid};
