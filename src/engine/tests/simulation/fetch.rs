//! The process that fetches old WAL for backfill.

use std::cell::RefCell;
use std::rc::Rc;

use slotguard_engine::world::{Fault, Fetch, FetchProgress};
use slotguard_model::Lsn;

use crate::cluster::{Cluster, tell};
use crate::node::{Node, Sources};
use crate::promises::Promise;
use crate::wal::{SEGMENT, segment_of};

pub struct Download {
    /// The segments that are still to come.
    segments: std::ops::Range<u64>,
    progress: FetchProgress,
}

struct Handle(Rc<RefCell<Download>>);

impl Fetch for Handle {
    fn progress(&self) -> FetchProgress {
        self.0.borrow().progress.clone()
    }
}

impl Node {
    pub fn start_download(&mut self, first: Lsn, end: Lsn) -> Box<dyn Fetch> {
        let download =
            Download { segments: segment_of(first)..segment_of(end), progress: Default::default() };
        let download = Rc::new(RefCell::new(download));
        self.run.download = Rc::downgrade(&download);
        Box::new(Handle(download))
    }
}

impl Cluster {
    /// Gets one segment, newest first. None if there is nothing to get, or no way to.
    pub fn fetch(&self, at: usize) -> Option<()> {
        let mut node = self.node(at);
        let download = node.run.download.upgrade()?;
        let Download { segments, progress } = &mut *download.borrow_mut();
        if progress.outcome.is_some() || node.config.sources == Sources::Hanging {
            return None;
        }
        let Some(segment) = segments.next_back() else {
            progress.outcome = Some(Ok(()));
            return None;
        };
        // A checkpoint may overtake a fetch whose slot has moved on or lost its WAL. The worker cannot prevent that,
        // so the fetching process has to look for the next segment before it links one.
        let is_overtaken = !node.segments.contains(&(segment + 1)) && segment < node.run.last_removed;
        if node.config.sources != Sources::Working || is_overtaken {
            progress.outcome = Some(Err(Fault::new("the source has failed")));
            return None;
        }
        tell!(self, at, "fetches the segment at {}", Lsn(segment * SEGMENT));
        self.count("segments fetched");
        node.segments.insert(segment);
        progress.bytes += SEGMENT;
        Promise::NoGapInWal.require(node.segments.contains(&(segment + 1)), || &node.segments);
        Some(())
    }
}
