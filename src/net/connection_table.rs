//! A shard's connections, and the lists of those that need to be read, advanced or written.
//!
//! A turn visits only the connections on those lists, so an idle connection costs no time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use rustls::ServerConfig;

use super::client_socket::{ClientSocket, canonical};
use super::reassembly_budget::ReassemblyBudget;
use super::transport::{ReadBuffer, Transport};
use super::{CloseReason, Protocol};
use crate::base::{ConnectionId, Deadline, LastKeyMap, ShardId, SteadyTime, TimerHandle, Timers};
use crate::client::{ConnectionReport, Peer, ShardContext};
use crate::config::Amqp;
use crate::runtime::{AcceptedSocket, Inbox};

/// How often to look for stalled connections while the reassembly budget is exceeded.
const STALL_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// The part of a [`ConnectionId`] that is unique within its shard. It is never reused.
type Serial = u64;

/// Drives each connection of a shard in the order that [`Protocol`] requires.
///
/// In each turn the shard calls:
///
/// 1. [`begin_turn`](Self::begin_turn), once.
/// 2. [`read_next`](Self::read_next), [`readable_count`](Self::readable_count) times.
/// 3. [`connection`](Self::connection), to pass on events and the results of commands.
/// 4. [`advance`](Self::advance).
/// 5. [`write`](Self::write), after it has dispatched the outbox.
///
/// Steps 3 to 5 may be repeated, also between reads. The shard may then sleep until
/// [`poll_ready`](Self::poll_ready) wakes it, or until [`next_timeout`](Self::next_timeout).
pub(crate) struct ConnectionTable<P> {
    shard: ShardId,
    entries: LastKeyMap<Serial, Box<Entry<P>>>,
    last_serial: Serial,
    tls_handshake_timeout: Duration,
    /// Whether each connection starts with a PROXY header.
    is_proxied: bool,
    read_buffer: ReadBuffer,
    /// The sockets that the runtime has found ready for a read or a write.
    ready_sockets: Arc<Inbox<Serial>>,
    /// The connections to read, in turn. This and the next lists may name one that has gone.
    to_read: VecDeque<Serial>,
    /// The connections to advance.
    dirty: Vec<Serial>,
    to_write: Vec<Serial>,
    /// The connections that have input, and wait for room in the reassembly budget.
    postponed: Vec<Serial>,
    timers: Timers<Serial>,
    reassembly: ReassemblyBudget,
    stall_check_at: Option<SteadyTime>,
}

/// A connection, with the flags that keep it from being on one of the table's lists twice.
struct Entry<P> {
    serial: Serial,
    socket: ClientSocket<P>,
    timer: TimerHandle,
    /// Whether it is in `to_read` or in `postponed`.
    is_to_read: bool,
    is_dirty: bool,
    is_to_write: bool,
    /// Whether its last read was put off for lack of room in the reassembly budget.
    is_postponed: bool,
}

impl<P: Protocol> ConnectionTable<P> {
    pub(crate) fn new(shard: ShardId, settings: &Amqp) -> Self {
        Self {
            shard,
            entries: LastKeyMap::default(),
            last_serial: 0,
            tls_handshake_timeout: settings.tls_handshake_timeout,
            is_proxied: settings.proxy_protocol,
            read_buffer: ReadBuffer::default(),
            ready_sockets: Arc::default(),
            to_read: VecDeque::new(),
            dirty: Vec::new(),
            to_write: Vec::new(),
            postponed: Vec::new(),
            timers: Timers::default(),
            reassembly: ReassemblyBudget::new(settings.max_message_bytes),
            stall_check_at: None,
        }
    }

    /// Takes over a new socket. `new_protocol` makes the state machine that will serve it.
    pub(crate) fn add(
        &mut self,
        socket: Box<dyn AcceptedSocket>,
        tls: Option<Arc<ServerConfig>>,
        new_protocol: impl FnOnce(ConnectionId, Peer, &ShardContext) -> P,
        context: &ShardContext,
    ) -> io::Result<()> {
        let peer = Peer {
            remote: canonical(socket.remote_address()?),
            local: canonical(socket.local_address()?),
            tls: None,
        };
        self.last_serial += 1;
        let serial = self.last_serial;
        let id = ConnectionId {
            shard: self.shard,
            serial,
        };
        let socket = socket.register(serial, self.ready_sockets.clone())?;
        let transport = Transport::new(socket, tls, self.is_proxied)?;
        let tls_deadline = context.now.steady + self.tls_handshake_timeout;
        let mut entry = Box::new(Entry {
            serial,
            socket: ClientSocket::new(new_protocol(id, peer, context), transport, tls_deadline),
            timer: TimerHandle::default(),
            is_to_read: false,
            is_dirty: false,
            is_to_write: false,
            is_postponed: false,
        });
        entry.mark_dirty(&mut self.dirty);
        self.entries.insert(serial, entry);
        Ok(())
    }

    /// Lists the connections whose sockets are ready, and handles the timeouts that are due.
    pub(crate) fn begin_turn(&mut self, context: &mut ShardContext) {
        for serial in self.ready_sockets.take() {
            let Some(entry) = self.entries.get_mut(&serial) else {
                continue;
            };
            // The runtime does not say in which direction the socket is ready.
            entry.schedule_write(&mut self.to_write);
            if entry.socket.poll_readable() {
                entry.schedule_read(&mut self.to_read);
            }
        }
        while let Some(serial) = self.timers.due(context.now) {
            let entry = self
                .entries
                .get_mut(&serial)
                .expect("a connection's timer is cancelled when it is removed");
            self.timers.cancel(serial, &mut entry.timer);
            entry.mark_dirty(&mut self.dirty);
            entry.socket.handle_timeout(context);
        }
        let now = context.now.steady;
        if self.stall_check_at.is_some_and(|time| time <= now) {
            self.stall_check_at = None;
            self.evict_stalled(context);
        }
    }

    /// Reads once from the connection whose turn it is.
    ///
    /// `refresh` is called after the read and before the input is handled, so that the input meets
    /// a catalog with every definition that the client can know of.
    pub(crate) fn read_next(
        &mut self,
        context: &mut ShardContext,
        refresh: impl FnOnce(&mut ShardContext),
    ) {
        let Some(serial) = self.to_read.pop_front() else {
            return;
        };
        let Some(entry) = self.entries.get_mut(&serial) else {
            return;
        };
        entry.is_postponed = !self.reassembly.admits(serial);
        if entry.is_postponed {
            // The write step schedules the probes that notice a hang-up meanwhile.
            entry.schedule_write(&mut self.to_write);
            self.postponed.push(serial);
            return;
        }
        entry.is_to_read = false;
        if !entry.socket.wants_input() {
            return;
        }
        entry.mark_dirty(&mut self.dirty);
        let input = entry.socket.read(&mut self.read_buffer, context);
        if !input.is_empty() {
            refresh(context);
            entry.socket.protocol.handle_input(input, context);
        }
    }

    /// Returns a connection's state machine, unless it has gone, and marks it as dirty.
    #[inline]
    pub(crate) fn connection(&mut self, serial: Serial) -> Option<&mut P> {
        let entry = self.entries.get_mut(&serial)?;
        entry.mark_dirty(&mut self.dirty);
        Some(&mut entry.socket.protocol)
    }

    /// Makes every connection review the alarm, the lease and its user's access.
    pub(crate) fn mark_all_dirty(&mut self) {
        for entry in self.entries.values_mut() {
            entry.mark_dirty(&mut self.dirty);
        }
    }

    pub(crate) fn close_all(&mut self, reason: CloseReason, context: &mut ShardContext) {
        for entry in self.entries.values_mut() {
            entry.mark_dirty(&mut self.dirty);
            entry.socket.protocol.close(reason, context);
        }
    }

    /// Lets the dirty connections finish their batch, and charges them for the memory they hold.
    pub(crate) fn advance(&mut self, context: &mut ShardContext) {
        let now = context.now.steady;
        for serial in self.dirty.drain(..) {
            let Some(entry) = self.entries.get_mut(&serial) else {
                continue;
            };
            entry.is_dirty = false;
            let protocol = &mut entry.socket.protocol;
            protocol.advance(context);
            let limit_bytes = self.reassembly.connection_limit_bytes();
            if protocol.status().staged_bytes > limit_bytes {
                let reason =
                    format!("over {limit_bytes} bytes of half-sent messages and open transactions");
                protocol.close(CloseReason::Evicted(&reason), context);
            }
            // A complete large message counts until its queues have taken it. Otherwise each of
            // many connections could leave one in memory.
            let status = protocol.status();
            let held_bytes = status.staged_bytes + status.over_credit_bytes;
            self.reassembly.set_usage(serial, held_bytes, now);
            entry.schedule_write(&mut self.to_write);
        }
        if self.reassembly.is_over_budget() && self.stall_check_at.is_none() {
            self.stall_check_at = Some(now + STALL_CHECK_INTERVAL);
        }
        let readmitted = self
            .postponed
            .extract_if(.., |&mut serial| self.reassembly.try_readmit(serial, now));
        self.to_read.extend(readmitted);
    }

    /// Writes what the connections have for their clients. Then it removes those that have
    /// finished, and schedules the next step of the others.
    pub(crate) fn write(&mut self, context: &mut ShardContext) {
        for serial in self.to_write.drain(..) {
            let Some(entry) = self.entries.get_mut(&serial) else {
                continue;
            };
            entry.is_to_write = false;
            let was_connected = entry.socket.is_connected();
            entry.socket.write(context);
            if entry.socket.is_finished() {
                self.timers.cancel(serial, &mut entry.timer);
                self.entries.remove(&serial);
                continue;
            }
            let status = entry.socket.protocol.status();
            let has_just_hung_up = was_connected && !entry.socket.is_connected();
            if status.can_advance || has_just_hung_up {
                entry.mark_dirty(&mut self.dirty);
            }
            if status.wants_input && entry.socket.poll_readable() {
                entry.schedule_read(&mut self.to_read);
            }
            entry
                .socket
                .schedule_probe(entry.is_postponed, context.now.steady);
            let deadline = Deadline::steady(entry.socket.next_timeout());
            self.timers.schedule(serial, &mut entry.timer, deadline);
        }
    }

    /// Ready if another turn is needed now. Otherwise a socket that becomes ready wakes the task.
    pub(crate) fn poll_ready(&self, task: &mut task::Context) -> Poll<()> {
        if self.to_read.is_empty() && self.dirty.is_empty() {
            self.ready_sockets.poll_ready(task)
        } else {
            Poll::Ready(())
        }
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        self.timers.next().or(Deadline::steady(self.stall_check_at))
    }

    pub(crate) fn count(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn readable_count(&self) -> usize {
        self.to_read.len()
    }

    pub(crate) fn report(&self, context: &ShardContext) -> Vec<ConnectionReport> {
        self.entries
            .values()
            .filter_map(|entry| entry.socket.protocol.report(context))
            .collect()
    }

    pub(crate) fn check_invariants(&self) {
        for entry in self.entries.values() {
            entry.socket.protocol.check_invariants();
        }
    }

    /// Closes the connections that hold much of the reassembly budget and have stopped sending.
    fn evict_stalled(&mut self, context: &mut ShardContext) {
        const REASON: &str =
            "a half-sent message or an open transaction has stalled, and others need its memory";
        for serial in self.reassembly.stalled_connections(context.now.steady) {
            let Some(entry) = self.entries.get_mut(&serial) else {
                continue;
            };
            entry.mark_dirty(&mut self.dirty);
            // The client is not to blame if it is the broker that has stopped reading.
            let socket = &mut entry.socket;
            if socket.wants_input() && !socket.poll_readable() {
                socket.protocol.close(CloseReason::Evicted(REASON), context);
            }
        }
    }
}

impl<P> Entry<P> {
    #[inline]
    fn schedule_read(&mut self, to_read: &mut VecDeque<Serial>) {
        if !self.is_to_read {
            self.is_to_read = true;
            to_read.push_back(self.serial);
        }
    }

    #[inline]
    fn mark_dirty(&mut self, dirty: &mut Vec<Serial>) {
        if !self.is_dirty {
            self.is_dirty = true;
            dirty.push(self.serial);
        }
    }

    #[inline]
    fn schedule_write(&mut self, to_write: &mut Vec<Serial>) {
        if !self.is_to_write {
            self.is_to_write = true;
            to_write.push(self.serial);
        }
    }
}
