//! Named points at which tests make slotguard fail. A build without the `failpoints` feature has none.
//!
//! A test writes an action into the file `slotguard_failpoints/NAME` of the data directory:
//!
//! | Action | At the point |
//! |---|---|
//! | `crash` | the process is killed, once: the file is removed first |
//! | `exit` | the process ends with a FATAL error, once |
//! | `error` | a server error is raised |
//! | `enospc`, `eio` | the step fails as on a full or broken disk |
//! | `slow` | the step takes 10 ms longer |
//! | `pause` | the process waits until the file is gone |
//! | `skip` | the step is left out, where the point is a [`skips`] |
//!
//! For any action, the file `NAME.hit` shows that the point was reached.

use slotguard_engine::world::Fault;

#[cfg(feature = "failpoints")]
fn armed(name: &str) -> Option<(std::path::PathBuf, String)> {
    let path = std::path::Path::new("slotguard_failpoints").join(name);
    let action = std::fs::read_to_string(&path).ok().filter(|action| !action.is_empty())?;
    let _ = std::fs::write(path.with_file_name(format!("{name}.hit")), "");
    Some((path, action.trim().to_owned()))
}

#[cfg(feature = "failpoints")]
pub fn pass(name: &str) -> Result<(), Fault> {
    use slotguard_pg::log::Message;
    use slotguard_pg::process;

    let Some((path, action)) = armed(name) else { return Ok(()) };
    let io = |code| Err(Fault::new(format!("failpoint {name}: {}", std::io::Error::from_raw_os_error(code))));
    if matches!(action.as_str(), "crash" | "exit") {
        let _ = std::fs::remove_file(&path);
    }
    match action.as_str() {
        "crash" => process::kill_self(),
        "exit" => Message::new(format!("failpoint {name}")).fatal(),
        "error" => Message::new(format!("failpoint {name}")).error(),
        "enospc" => io(libc::ENOSPC),
        "eio" => io(libc::EIO),
        "slow" => {
            std::thread::sleep(std::time::Duration::from_millis(10));
            Ok(())
        }
        "pause" => {
            while path.exists() && !process::shutdown_requested() {
                std::thread::sleep(std::time::Duration::from_millis(1));
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// Whether a test has taken this safeguard out, to show that it is needed.
#[cfg(feature = "failpoints")]
pub fn skips(name: &str) -> bool {
    armed(name).is_some_and(|(_, action)| action == "skip")
}

#[cfg(not(feature = "failpoints"))]
pub fn pass(_name: &str) -> Result<(), Fault> {
    Ok(())
}

#[cfg(not(feature = "failpoints"))]
pub fn skips(_name: &str) -> bool {
    false
}
