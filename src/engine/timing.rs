//! The intervals that several roles share.

use std::time::Duration;

/// How often the worker looks when nothing wakes it. Walsenders and replay do wake it; a slot that is
/// dropped or copied through SQL, and the start of a checkpoint, are noticed by looking.
pub const TICK: Duration = Duration::from_millis(100);
/// The longest stretch of work between two looks at signals and requests. It is what keeps one slow slot
/// from delaying the others.
pub const SLICE: Duration = Duration::from_millis(50);
/// The sleep while the server's start or promotion is moments away from its next step.
pub const MOMENT: Duration = Duration::from_millis(1);
