//! What all the clusters of a run share: the server's programs, the user who runs them, a
//! temporary folder, and the reaper that clears it all away.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{env, fs};

use crate::lock;

pub(crate) static SANDBOX: LazyLock<Sandbox> = LazyLock::new(Sandbox::new);

pub(crate) struct Sandbox {
    pub bindir: PathBuf,
    pub major: u32,
    pub root: PathBuf,
    /// Whether servers run as users run them: with fsync on, and on a disk.
    pub is_durable: bool,
    /// The uid and gid to run as. Set under root alone, which PostgreSQL refuses.
    user: Option<(u32, u32)>,
    reaper: Mutex<Child>,
}

impl Sandbox {
    fn new() -> Sandbox {
        let pg_config = env::var("PG_CONFIG")
            .expect("PG_CONFIG must name a staged server: use `make scenario` or scripts/stage.sh");
        let version = answer(&pg_config, &["--version"]);
        let major = version.split(|c: char| !c.is_ascii_digit()).find_map(|part| part.parse().ok());
        let id = |flag| answer("id", &[flag, "nobody"]).parse().expect("a number from id");
        let user = rustix::process::geteuid().is_root().then(|| (id("-u"), id("-g")));
        let bindir = answer(&pg_config, &["--bindir"]).into();

        // A killed postmaster's children then fall to this process, which can wait for them.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).expect("become a subreaper");

        let unique = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let name = format!("slotguard-{}-{:x}", std::process::id(), unique.subsec_nanos());
        let is_durable = env::var_os("SLOTGUARD_TEST_FSYNC").is_some_and(|value| value == "on");
        let root = base_folder(is_durable).join(name);
        make_folder(&root, user);
        let reaper = Command::new("bash")
            .args(["-c", include_str!("reaper.sh"), "slotguard-reaper"])
            .arg(&root)
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()
            .expect("start bash");
        Sandbox { bindir, major: major.expect("a version"), root, is_durable, user, reaper: reaper.into() }
    }

    /// One of the server's programs, or else one on the PATH, to be run as the servers' user and
    /// with nothing in its environment that leads to another cluster.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let own = self.bindir.join(program.as_ref());
        let mut command = if own.exists() { Command::new(own) } else { Command::new(program) };
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(name);
            }
        }
        command.env("LC_ALL", "C").env("TZ", "GMT").env("HOME", &self.root);
        command.env("PGHOST", &self.root).env("PGUSER", "postgres");
        command.current_dir(&self.root).stdin(Stdio::null()).process_group(0);
        if let Some((uid, gid)) = self.user {
            command.uid(uid).gid(gid);
        }
        command
    }

    pub fn tell_reaper(&self, verb: &str, pid: i32) {
        let mut reaper = lock(&self.reaper);
        let pipe = reaper.stdin.as_mut().expect("piped");
        pipe.write_all(format!("{verb} {pid}\n").as_bytes()).expect("the reaper is alive");
    }

    pub fn make_folder(&self, path: &Path) {
        make_folder(path, self.user);
    }

    pub fn write_file(&self, path: &Path, contents: &[u8]) {
        let written = fs::write(path, contents).and_then(|()| hand_over(path, self.user));
        written.unwrap_or_else(|error| panic!("write {}: {error}", path.display()));
    }
}

/// Private, as the sockets in it let anyone in as a superuser.
fn make_folder(path: &Path, user: Option<(u32, u32)>) {
    let made = fs::DirBuilder::new().mode(0o700).create(path).and_then(|()| hand_over(path, user));
    made.unwrap_or_else(|error| panic!("create {}: {error}", path.display()));
}

fn hand_over(path: &Path, user: Option<(u32, u32)>) -> std::io::Result<()> {
    user.map_or(Ok(()), |(uid, gid)| chown(path, Some(uid), Some(gid)))
}

/// Unless the run needs a disk, it is in memory if there is room: a container's /dev/shm often has 64 MB.
fn base_folder(needs_disk: bool) -> PathBuf {
    const ROOM: u64 = 4 << 30;
    let chosen = env::var_os("SLOTGUARD_TEST_DIR");
    let chosen = chosen.map(|folder| fs::canonicalize(folder).expect("SLOTGUARD_TEST_DIR exists"));
    if needs_disk {
        let folder = chosen.unwrap_or_else(|| "/var/tmp".into());
        assert!(
            !is_in_memory(&folder),
            "fsync does nothing in {}, which is in memory: name a folder on a disk with SLOTGUARD_TEST_DIR",
            folder.display()
        );
        return folder;
    }
    if let Some(chosen) = chosen {
        return chosen;
    }
    match rustix::fs::statvfs("/dev/shm") {
        Ok(shm) if shm.f_bavail * shm.f_frsize >= ROOM => "/dev/shm".into(),
        _ => env::temp_dir(),
    }
}

fn is_in_memory(folder: &Path) -> bool {
    let path = folder.to_str().expect("a folder whose name is text");
    matches!(answer("stat", &["--file-system", "--format=%T", path]).as_str(), "tmpfs" | "ramfs")
}

fn answer(program: &str, arguments: &[&str]) -> String {
    match Command::new(program).args(arguments).output() {
        Ok(done) if done.status.success() => String::from_utf8_lossy(&done.stdout).trim().into(),
        failure => panic!("{program} {arguments:?}: {failure:?}"),
    }
}
