//! The intervals that several roles share.

use std::time::Duration;

/// How often the worker looks when nothing wakes it. Walsenders, the SQL functions and replay do wake it; the start of a
/// checkpoint, and what the server does to a slot by itself, are noticed by looking.
pub const TICK: Duration = Duration::from_millis(100);
/// While the WAL stands still, the time between two looks grows to this.
pub const IDLE_TICK: Duration = Duration::from_secs(1);
/// The longest stretch of work between two looks at signals and requests. It is what keeps one slow slot
/// from delaying the others.
pub const SLICE: Duration = Duration::from_millis(50);
/// The sleep while the server's start or promotion is moments away from its next step.
pub const MOMENT: Duration = Duration::from_millis(1);
