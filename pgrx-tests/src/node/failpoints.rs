//! slotguard's failpoints. `src/server/failpoint.rs` lists the actions.

use std::fs;
use std::path::PathBuf;

use super::Node;
use crate::sandbox::SANDBOX;
use crate::wait_until;

const FOLDER: &str = "slotguard_failpoints";

impl Node {
    /// Sets what happens at a point, whether or not the node is running. A base backup inherits it.
    pub fn arm(&self, point: &str, action: &str) {
        if !self.data().join(FOLDER).exists() {
            SANDBOX.make_folder(&self.data().join(FOLDER));
        }
        let _ = fs::remove_file(self.failpoint_file(point, ".hit"));
        // By rename, lest the server read half an action.
        let draft = self.failpoint_file(point, ".new");
        SANDBOX.write_file(&draft, action.as_bytes());
        fs::rename(draft, self.failpoint_file(point, "")).expect("arm a failpoint");
    }

    pub fn disarm(&self, point: &str) {
        // `crash` and `exit` remove the file themselves.
        let _ = fs::remove_file(self.failpoint_file(point, ""));
    }

    /// Waits until a process has reached the point since it was armed.
    #[track_caller]
    pub fn wait_hit(&self, point: &str) {
        wait_until(&format!("{} reaches {point}", self.name()), || {
            self.failpoint_file(point, ".hit").exists()
        });
    }

    fn failpoint_file(&self, point: &str, suffix: &str) -> PathBuf {
        self.data().join(FOLDER).join(format!("{point}{suffix}"))
    }
}
