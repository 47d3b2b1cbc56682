//! What runs in the workers of this node's own subscriptions. `slotguard_engine::confirmations` has the rules.

pub mod quorum;
pub mod stream;
pub mod tablesync;
