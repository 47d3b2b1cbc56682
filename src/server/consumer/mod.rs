//! What runs in a consumer's own process.

pub mod barrier;
pub mod claim;
pub mod claimed;
pub mod commands;
pub mod positions;
pub mod senders;
pub mod served;
pub mod session;
pub mod standbys;
pub mod stream;
pub mod subscription;
pub mod unserved;
pub mod walsender;
