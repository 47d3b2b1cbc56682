//! Where the server calls slotguard. Each file has a struct of function pointers, and an `install` that
//! the extension calls once, from `_PG_init`, while it is preloaded.
//!
//! Each hook chains to the one before it. The registered function runs under `pgrx_extern_c_guard`, which
//! turns a panic into a server error. The chained call is made outside that guard, from a frame with nothing
//! to drop, so that the server's own errors pass through untouched.

pub mod apply;
pub mod command_error;
pub mod decode;
pub mod functions;
pub mod memory;
pub mod ready;
pub mod receiver_stream;
pub mod redo;
pub mod rolled_back;
pub mod sql;
pub mod wal_wait;
pub mod walreceiver;
pub mod wire;
