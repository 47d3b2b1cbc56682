//! A replication connection. Each direction keeps its order, as TCP does. Either end can die without
//! the other being told, and what it had sent may still arrive.

use std::collections::VecDeque;
use std::time::Duration;

use slotguard_engine::lease::standby::Requester;
use slotguard_engine::lease::walsender::Responder;
use slotguard_model::Lsn;
use slotguard_model::lease::message::{Reply, Request};

use crate::node::{Record, micros};

/// A status message, with the request that it completes.
#[derive(Debug)]
pub struct Up {
    pub flushed: Lsn,
    pub request: Option<Request>,
}

pub struct Way<T> {
    /// Each message with the time at which it arrives.
    queue: VecDeque<(u64, T)>,
    delay: u64,
    /// Nothing arrives until this is undone.
    is_cut: bool,
}

impl<T> Way<T> {
    pub fn new(delay: u64) -> Way<T> {
        Way { queue: VecDeque::new(), delay, is_cut: false }
    }

    pub fn send(&mut self, message: T, time: u64) {
        self.queue.push_back((time + self.delay, message));
    }

    pub fn next_arrival(&self) -> Option<u64> {
        self.queue.front().filter(|_| !self.is_cut).map(|(time, _)| *time)
    }

    pub fn receive(&mut self, time: u64) -> Option<T> {
        self.next_arrival().filter(|&arrival| arrival <= time)?;
        self.queue.pop_front().map(|(_, message)| message)
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// Makes the way this slow, or with None cuts it.
    pub fn spoil(&mut self, delay: Option<Duration>) {
        self.is_cut |= delay.is_none();
        self.delay += delay.map_or(0, micros);
    }

    /// Makes the way fast again, for what is in it too.
    pub fn mend(&mut self, delay: u64, time: u64) {
        (self.delay, self.is_cut) = (delay, false);
        self.queue.iter_mut().for_each(|(arrival, _)| *arrival = (*arrival).min(time + delay));
    }
}

pub struct Link {
    pub standby: usize,
    /// Which start of a primary is at the other end.
    pub run: usize,
    /// Each is None once its process has ended.
    pub walreceiver: Option<Requester>,
    pub walsender: Option<Box<Responder>>,
    pub sent: Lsn,
    pub up: Way<Up>,
    pub down: Way<Reply>,
    /// A reply can overtake WAL that the walsender has yet to read, so that has a way of its own.
    pub wal: Way<Vec<Record>>,
}

impl Link {
    /// Whether nothing can come of this link any more.
    pub fn is_spent(&self) -> bool {
        match (&self.walreceiver, &self.walsender) {
            (Some(_), Some(_)) => false,
            (Some(_), None) => self.down.is_empty() && self.wal.is_empty(),
            (None, Some(_)) => self.up.is_empty(),
            (None, None) => true,
        }
    }
}
