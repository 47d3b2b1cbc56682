//! Consumers, and the walsenders that take them through the gate.

use slotguard_engine::ask::{self, Ticket};
use slotguard_engine::divergence::{self, Probation, Verdict};
use slotguard_engine::gate::{self, Claim, Recorded, Refusal};
use slotguard_engine::handed_out::{self, Recipient};
use slotguard_engine::{files, slots};
use slotguard_model::slot::{HELD_PLUGIN, Slot};
use slotguard_model::{Lsn, Name};

use crate::cluster::{Cluster, tell};
use crate::node::Node;
use crate::process::Process;
use crate::story::describe;
use crate::wal::{Content, Position, RECORD, SEGMENT, narrow};

/// All consumers have the same.
const ROLE: u32 = 10;

#[derive(Clone, Copy)]
pub struct Connection {
    pub pid: i32,
    /// See `divergence::free_until`.
    free_until: Lsn,
    /// How far the walsender has decoded.
    sent: Lsn,
    probation: Option<Probation>,
}

impl Connection {
    pub fn is_past_fork(&self) -> bool {
        self.free_until == Lsn::MAX && self.probation.is_none()
    }
}

/// The file that decoding saves at `lsn`. Another era's is no good.
pub fn snapshot_at(node: &Node, lsn: Lsn) -> Vec<u8> {
    format!("{:?}", node.position(lsn)).into_bytes()
}

impl Cluster {
    /// START_REPLICATION, from where the slot's consumer has got to. Returns whether it is let in.
    pub fn connect(&self, at: usize, name: Name, wants_two_phase: bool) -> bool {
        let node = self.node(at);
        if node.run.connections.contains_key(&name) {
            return true;
        }
        let may_decode = node.is_primary() || (self.major > 15 && node.config.has_library);
        if !node.is_open() || node.is_locked() || !may_decode {
            return false;
        }
        drop(node);
        let pid = self.spawn(at);
        let connection =
            self.run(at, pid, |world| self.start_stream(world, at, name, wants_two_phase)).flatten();
        match connection {
            Some(connection) => _ = self.node(at).run.connections.insert(name, connection),
            None => self.node(at).end_process(pid),
        }
        connection.is_some()
    }

    fn start_stream(
        &self,
        world: &Process<'_>,
        at: usize,
        name: Name,
        wants_two_phase: bool,
    ) -> Option<Connection> {
        let has_library = world.node().config.has_library;
        if has_library {
            gate::await_takeover(world);
        }
        let mut node = world.node();
        let mut slot =
            node.find(&name).filter(|slot| slot.active_pid.is_none() && slot.state.is_logical())?;
        if !slot.state.is_valid() || slot.state.plugin == HELD_PLUGIN || !node.config.has_plugin {
            tell!(self, at, "the server refuses the consumer of {}", describe(&slot));
            return None;
        }
        if !has_library && !self.may_read_unguarded(&node, &slot.state) {
            return None;
        }
        let start = self.facts(&slot.state).read;
        slot.active_pid = Some(world.pid);
        node.place(slot.index).now = slot;
        if wants_two_phase && !slot.state.two_phase && node.is_primary() {
            let before = slot.state;
            (slot.state.two_phase, slot.state.two_phase_at) = (true, start.lsn.max(slot.state.confirmed));
            node.place(slot.index).now = slot;
            node.save_slot(slot.index);
            self.note_two_phase(&before, &slot.state);
        }
        drop(node);
        tell!(self, at, "a consumer asks for {} from {}", start.lsn, describe(&slot));
        let (mut free_until, mut probation) = (Lsn::MAX, None);
        if has_library {
            // The server has read the slot by now, and goes by that.
            world.pause(10);
            let now = world.node().place(slot.index).now;
            let local = slots::with_tag(world, now);
            // Many clients resume at their last position + 1.
            let asked = Lsn(start.lsn.0 + u64::from(!wants_two_phase && self.once_in(3)));
            let checked = gate::check_slot(world, &local)
                .and_then(|()| divergence::check(world, &local, ROLE, Claim::Start, asked));
            if let Err(refusal) = checked {
                tell!(self, at, "the consumer is refused: {refusal:?}");
                match refusal {
                    Refusal::Diverged { .. } => self.check_divergence(at, &slot.state),
                    Refusal::Held(..) => self.count("consumers of held slots refused"),
                    _ => {}
                }
                return None;
            }
            free_until = divergence::free_until(world, &local);
            probation = Probation::begin(world, &local, ROLE);
            // All records here have one length, so an old position is often one that this node has handed out too.
            let is_diverged = !world.node().has(start);
            if is_diverged
                && handed_out::includes(world, Recipient::Stream(name, ROLE), start.lsn) != Ok(false)
            {
                self.facts(&slot.state).read = Position::default();
                return None;
            }
        }
        self.check_admission(at, &slot);
        Some(Connection { pid: world.pid, free_until, sent: slot.state.restart, probation })
    }

    pub fn disconnect(&self, at: usize, name: Name) {
        let mut node = self.node(at);
        if let Some(&Connection { pid, .. }) = node.run.connections.get(&name) {
            node.end_process(pid);
        }
    }

    fn stream(&self, at: usize, name: Name) -> Option<(Connection, Slot)> {
        let node = self.node(at);
        Some((*node.run.connections.get(&name)?, node.find(&name)?))
    }

    /// The walsender decodes up to `to`, if the gate lets it.
    pub fn read(&self, at: usize, name: Name, to: Lsn) -> Option<()> {
        let (mut connection, slot) = self.stream(at, name).filter(|_| !self.node(at).is_locked())?;
        let is_gated = self.node(at).config.has_library && self.node(at).is_primary();
        if is_gated {
            // No other event may use the walsender while it is busy.
            self.node(at).run.connections.remove(&name);
            let is_clear =
                self.run(at, connection.pid, |world| self.clear(world, &mut connection, &slot, to))?;
            self.node(at).run.connections.insert(name, connection);
            if !is_clear {
                return None;
            }
            self.check_recorded(at, &slot.state);
        }
        let mut node = self.node(at);
        let passed =
            node.wal.between(connection.sent, to).iter().filter(|item| item.content == Content::RunningXacts);
        for lsn in passed.map(|item| item.start).filter(|&lsn| lsn > slot.state.restart).collect::<Vec<_>>() {
            let file = snapshot_at(&node, lsn);
            node.disk.put(&files::snapshot_path(lsn), &file);
        }
        node.run.connections.insert(name, Connection { sent: connection.sent.max(to), ..connection });
        let mut facts = self.facts(&slot.state);
        if to > facts.read.lsn {
            tell!(self, at, "the consumer of {name} reads up to {to}");
            facts.read = node.position(to);
        }
        Some(())
    }

    /// What the walsender does before it decodes up to `to`. Returns false if it must wait.
    fn clear(&self, world: &Process<'_>, connection: &mut Connection, slot: &Slot, to: Lsn) -> bool {
        let is_passing = to > connection.free_until;
        if is_passing {
            divergence::pass_fork(world, slot, true);
            connection.free_until = Lsn::MAX;
            // The consumer goes on when the tag cannot be written, and the fork is then remembered.
            self.facts(&slot.state).may_be_refused |= world.has_failed.get();
        }
        if let Some(probation) = &mut connection.probation {
            probation.note_sent(to, 0);
            let is_remembered = handed_out::remember(world, Recipient::Stream(slot.name(), ROLE), to).is_ok();
            // The start of a segment is never remembered.
            self.facts(&slot.state).may_be_refused |= !is_remembered || to.0.is_multiple_of(SEGMENT);
        }
        match gate::recorded(world, &slot.name()) {
            Recorded::Needless => true,
            Recorded::At(lsn, _) => {
                self.facts(&slot.state).awaited_record = Some(world.node().position(lsn));
                true
            }
            Recorded::NotYet => {
                Ticket::draw(world);
                false
            }
        }
    }

    /// The consumer confirms what it has read, and the slot restarts at the last snapshot before that.
    pub fn confirm(&self, at: usize, name: Name) -> Option<()> {
        let (connection, slot) = self.stream(at, name)?;
        if connection.probation.is_some() {
            let read = self.facts(&slot.state).read.lsn;
            return self.confirm_on_probation(at, name, read.min(connection.sent));
        }
        let (mut node, mut state) = (self.node(at), slot.state);
        state.confirmed = state.confirmed.max(self.facts(&state).read.lsn.min(connection.sent));
        let decoded = node.wal.between(Lsn(state.restart.0 + RECORD), state.confirmed.min(connection.sent));
        if let Some(item) = decoded.iter().rfind(|item| item.content == Content::RunningXacts) {
            (state.restart, state.catalog_xmin) = (item.start, narrow(item.after.next_xid));
            self.note_restart(&node, &state, true);
        }
        node.place(slot.index).now.state = state;
        if state.restart != slot.state.restart {
            node.save_slot(slot.index);
            node.place(slot.index).now.effective_catalog_xmin = state.catalog_xmin;
            node.recompute();
        }
        self.note_confirmation(&node, &state);
        if state != slot.state {
            tell!(self, at, "the consumer confirms: {}", describe(&node.place(slot.index).now));
        }
        drop(node);
        self.run(at, connection.pid, |world| ask::nudge(world))
    }

    /// Only confirmed_flush moves, and the walsender then judges it.
    fn confirm_on_probation(&self, at: usize, name: Name, position: Lsn) -> Option<()> {
        let (mut connection, mut slot) = self.stream(at, name).filter(|_| !self.node(at).is_locked())?;
        let mut probation = connection.probation.take()?;
        let is_its_own = position <= connection.sent;
        slot.state.confirmed = slot.state.confirmed.max(position);
        tell!(self, at, "the consumer of {name} confirms {position}, on probation");
        let mut node = self.node(at);
        node.run.connections.remove(&name);
        node.place(slot.index).now.state.confirmed = slot.state.confirmed;
        if is_its_own {
            self.note_confirmation(&node, &slot.state);
            // It has thereby confirmed the fork too, which a new worker logs until the walsender has judged.
            let fork = (node.position(probation.fork.lsn.min(position)), slot.state.two_phase_at);
            self.facts(&slot.state).confirmations.push(fork);
        }
        drop(node);
        match self.run(at, connection.pid, |world| (probation.judge(world, &slot), ask::nudge(world)).0)? {
            Ok(Verdict::Passed(_)) => self.count("forks forgotten at a confirmation"),
            Ok(Verdict::Undecided) => connection.probation = Some(probation),
            Err(_) => {
                self.count("confirmations refused");
                self.node(at).end_process(connection.pid);
                return None;
            }
        }
        self.node(at).run.connections.insert(name, connection);
        Some(())
    }

    /// Connects if need be, reads up to `to`, and confirms that.
    pub fn consume(&self, at: usize, name: Name, to: Lsn) -> Option<()> {
        self.connect(at, name, false).then_some(())?;
        // The node may have been replaced meanwhile.
        let to = to.min(self.node(at).end());
        self.read(at, name, to).or_else(|| {
            self.work_on(at, 4)?;
            self.read(at, name, to)
        })?;
        self.confirm(at, name)
    }

    /// A stale reply moves the position back, as minors before 15.14, 16.10 and 17.6 allow.
    pub fn confirm_backwards(&self, at: usize, name: Name) -> Option<()> {
        let (_, slot) = self
            .stream(at, name)
            .filter(|(connection, _)| connection.probation.is_none())
            .filter(|(_, slot)| self.major == 15 && slot.state.confirmed <= self.node(at).end())?;
        let mut node = self.node(at);
        let state = &mut node.place(slot.index).now.state;
        state.confirmed = Lsn(state.confirmed.0 - 3 * RECORD).max(state.restart);
        let state = *state;
        tell!(self, at, "the consumer of {name} confirms {} again", state.confirmed);
        self.note_confirmation(&node, &state);
        drop(node);
        // Until the worker has looked, nothing durable has the highest position: a checkpoint may save the
        // lower one. Nor does a worker that has only just been started know of it.
        let is_informed = {
            let run = &self.node(at).run;
            run.worker_pid.is_some() && run.worker_pid == run.last_logger
        };
        let has_looked = is_informed && !self.once_in(4) && self.status(at).is_some();
        self.facts(&state).may_move_back |= !has_looked;
        Some(())
    }

    /// The consumer confirms a position that the WAL has not reached.
    pub fn confirm_beyond(&self, at: usize, name: Name) -> Option<()> {
        let (_, slot) = self.stream(at, name).filter(|(connection, _)| connection.is_past_fork())?;
        let end = self.node(at).end();
        self.read(at, name, end)?;
        let mut node = self.node(at);
        let confirmed = Lsn(node.end().0 + (1 + self.below(12) as u64) * RECORD).max(slot.state.confirmed);
        tell!(self, at, "the consumer of {name} confirms {confirmed}, beyond the WAL");
        node.place(slot.index).now.state.confirmed = confirmed;
        let state = node.place(slot.index).now.state;
        self.note_confirmation(&node, &state);
        let mut facts = self.facts(&state);
        (facts.read, facts.has_overshot) = (node.position(confirmed), true);
        Some(())
    }
}
