//! The backfill process: fetches a run of WAL segments into `pg_wal`, and exits.
//!
//! It is a process of its own so that a dead or frozen upstream holds up nothing else. It tries
//! primary_conninfo and restore_command, the second for what the first has left missing.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use slotguard_model::fork::History;
use slotguard_model::{Lsn, Timeline, conninfo};

use crate::error::Fault;
use crate::pg::upstream::{self, Connection};
use crate::pg::wal::{self, PAGE_SIZE, Segment};
use crate::pg::{process, server, wait};
use crate::shared::{Note, shared};
use crate::{failpoint, files};

/// Whatever name the standby's own connection has, this one must not be taken for it.
const APPLICATION_NAME: &str = "slotguard_backfill";

fn conninfo() -> Option<String> {
    server::setting(c"primary_conninfo").filter(|text| !text.trim().is_empty())
}

fn restore_command() -> Option<Vec<u8>> {
    server::setting_bytes(c"restore_command").filter(|text| !text.trim_ascii().is_empty())
}

pub fn check_sources() -> Result<(), Fault> {
    let has_one = conninfo().is_some() || restore_command().is_some();
    has_one.then_some(()).ok_or_else(|| Fault::new("neither primary_conninfo nor restore_command is set"))
}

/// The server removes files of this prefix when it starts after a crash.
fn draft_path() -> PathBuf {
    format!("pg_wal/xlogtemp.slotguard.{}", process::pid()).into()
}

pub fn run() -> ! {
    process::at_exit(|| {
        process::end_children();
        let _ = fs::remove_file(draft_path());
    });
    let order = shared().fetch.read(|fetch| fetch[0]);
    let history = wal::history(order.timeline);
    let missing =
        || (order.first.0..order.end.0).map(Segment).filter(|&segment| !path_of(segment, &history).exists());
    process::set_title(&format!("fetching {} to {}", order.first.start(), order.end.start()));

    let from_upstream = || {
        let conninfo = conninfo()?;
        let fault = crate::error::catch(|| stream_all(&conninfo, missing, &history)).err()?;
        Some(format!("primary_conninfo: {}", conninfo::without_secrets(&fault.to_string(), &conninfo)))
    };
    let from_archive = || {
        let command = restore_command()?;
        let fault =
            crate::error::catch(|| missing().try_for_each(|segment| restore(&command, segment, &history)))
                .err()?;
        Some(format!("restore_command: {fault}"))
    };
    let problems = if order.archive_first {
        [from_archive(), from_upstream()]
    } else {
        [from_upstream(), from_archive()]
    };
    let problems: Vec<String> = problems.into_iter().flatten().collect();
    let problem = if missing().next().is_none() { Note::default() } else { Note::new(&problems.join("; ")) };
    shared().fetch.write(|fetch| fetch[0].problem = problem);
    shared().worker.doorbell.ring();
    process::exit(false)
}

fn path_of(segment: Segment, history: &History) -> PathBuf {
    Path::new("pg_wal").join(segment.file_name(segment.timeline(history)))
}

fn count(bytes: u64) {
    shared().fetch.write(|fetch| fetch[0].bytes += bytes);
    shared().stats.bytes_fetched.fetch_add(bytes, Relaxed);
}

/// Makes the draft the segment's file. Its records are checked when the follower reads them.
fn install(segment: Segment, history: &History) -> Result<(), Fault> {
    let (draft, path) = (draft_path(), path_of(segment, history));
    let name = segment.file_name(segment.timeline(history));
    let file = File::open(&draft).map_err(|error| Fault::file("open", &draft, error))?;
    let is_whole = file.metadata().is_ok_and(|metadata| metadata.len() == Segment::size());
    if !is_whole
        || !wal::begins_segment(&files::read(&draft, PAGE_SIZE as usize)?.unwrap_or_default(), segment)
    {
        return Err(Fault::new(format!("what arrived is not segment {name} of this cluster")));
    }
    files::sync(&file, &draft)?;
    failpoint::pass("segment_install")?;
    wal::mark_archived(&name);
    // Unlike a rename, a link never replaces a file that is there.
    fs::hard_link(&draft, &path).map_err(|error| Fault::file("create", &path, error))?;
    files::remove(&draft)
}

fn stream_all<I: Iterator<Item = Segment>>(
    conninfo: &str,
    missing: impl Fn() -> I,
    history: &History,
) -> Result<(), Fault> {
    if !Connection::can_parse(conninfo.as_bytes())? {
        return Err(Fault::new("it is not a valid connection string"));
    }
    let conninfo = conninfo::with(conninfo, "application_name", APPLICATION_NAME);
    // A walsender sends one timeline at a time.
    while let Some(first) = missing().next() {
        let timeline = first.timeline(history);
        let run = missing()
            .zip(first.0..)
            .take_while(|&(segment, next)| segment.0 == next && segment.timeline(history) == timeline);
        stream(&conninfo, first, Segment(first.0 + run.count() as u64), timeline, history)?;
    }
    Ok(())
}

fn stream(
    conninfo: &str,
    first: Segment,
    end: Segment,
    timeline: Timeline,
    history: &History,
) -> Result<(), Fault> {
    let mut connection = Connection::open(conninfo.as_bytes())?;
    if connection.system_id() != Some(server::system_id()) {
        return Err(Fault::new("the server there belongs to another cluster"));
    }
    let ended = |position: Lsn| {
        Fault::new(format!("the server there has no WAL of timeline {timeline} at {position}"))
    };
    let mut position = first.start();
    if !connection.start(position, timeline) {
        return Err(ended(position));
    }
    let (draft, mut file) = (draft_path(), None);
    while position < end.start() {
        let mut data = match connection.receive().ok_or_else(|| ended(position))? {
            [b'w', rest @ ..] if rest.len() >= 24 && rest[..8] == position.0.to_be_bytes() => &rest[24..],
            [b'k', .., 0] => continue,
            [b'k', ..] => {
                // A reply that reports no position, so that nothing takes this for a standby.
                connection.send(&[&b"r"[..], &[0; 24], &server::now().0.to_be_bytes(), &[0]].concat());
                continue;
            }
            _ => {
                return Err(Fault::new(format!(
                    "the server there sent something else than the WAL at {position}"
                )));
            }
        };
        while !data.is_empty() && position < end.start() {
            let segment = Segment::of(position);
            let (part, rest) = data.split_at(data.len().min(segment.next().start().since(position) as usize));
            failpoint::pass("segment_write")?;
            let written = file
                .take()
                .map_or_else(|| File::create(&draft), Ok)
                .and_then(|mut open| open.write_all(part).map(|()| open));
            file = Some(written.map_err(|error| Fault::file("write", &draft, error))?);
            (data, position) = (rest, Lsn(position.0 + part.len() as u64));
            count(part.len() as u64);
            if position == segment.next().start() {
                file = None;
                install(segment, history)?;
            }
        }
    }
    Ok(())
}

fn restore(command: &[u8], segment: Segment, history: &History) -> Result<(), Fault> {
    let (draft, name) = (draft_path(), segment.file_name(segment.timeline(history)));
    files::remove(&draft)?;
    // The command is never quoted in a message: it may hold a secret.
    let command = upstream::restore_command(command, &draft.to_string_lossy(), &name);
    let failed = |cause: &dyn std::fmt::Display| Fault::new(format!("could not restore {name}: {cause}"));
    let mut child = Command::new("/bin/sh")
        .arg("-c")
        .arg(command)
        .stdin(Stdio::null())
        .spawn()
        .map_err(|error| failed(&error))?;
    let status = loop {
        if let Some(status) = child.try_wait().map_err(|error| failed(&error))? {
            break status;
        }
        process::sleep(Duration::from_millis(5));
        wait::check_for_interrupts();
    };
    if !status.success() {
        return Err(failed(&status));
    }
    install(segment, history)?;
    count(Segment::size());
    Ok(())
}
