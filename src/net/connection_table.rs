//! A shard's connections, and whose turn it is: to be read, to finish a batch, or to be written.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;
use std::{io, mem};

use rustls::ServerConfig;

use super::client_socket::ClientSocket;
use super::reassembly_budget::ReassemblyBudget;
use super::transport::{ReadBuffer, Transport};
use crate::base::{ConnectionId, Deadline, LastKeyMap, ShardId, SteadyTime, Timers};
use crate::client::{ConnectionReport, Peer, ShardContext};
use crate::config::Amqp;
use crate::protocols::amqp091::Connection;
use crate::runtime::{AcceptedSocket, Inbox};

/// How often hoarders are looked at while staging is over its budget.
const REVIEW_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct ConnectionTable {
    shard: ShardId,
    all: LastKeyMap<u64, Box<ClientSocket>>,
    last_serial: u64,
    tls_handshake_timeout: Duration,
    buffer: ReadBuffer,
    /// The sockets that the ring has found ready.
    ready_sockets: Arc<Inbox<u64>>,
    readable: VecDeque<u64>,
    dirty: Vec<u64>,
    unwritten: Vec<u64>,
    timers: Timers<u64>,
    reassembly: ReassemblyBudget,
    /// Those that have input and wait for room in staging.
    postponed: Vec<u64>,
    review_at: Option<SteadyTime>,
}

impl ConnectionTable {
    pub(crate) fn new(shard: ShardId, settings: &Amqp) -> Self {
        Self {
            shard,
            all: LastKeyMap::default(),
            last_serial: 0,
            tls_handshake_timeout: settings.tls_handshake_timeout,
            buffer: ReadBuffer::default(),
            ready_sockets: Arc::default(),
            readable: VecDeque::new(),
            dirty: Vec::new(),
            unwritten: Vec::new(),
            timers: Timers::default(),
            reassembly: ReassemblyBudget::new(settings.max_message_bytes),
            postponed: Vec::new(),
            review_at: None,
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.all.len()
    }

    pub(crate) fn check_invariants(&self) {
        for client_socket in self.all.values() {
            client_socket.connection.check_invariants();
        }
    }

    pub(crate) fn readable_count(&self) -> usize {
        self.readable.len()
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        self.timers.next().or(Deadline::steady(self.review_at))
    }

    pub(crate) fn poll_ready(&self, task: &mut std::task::Context) -> Poll<()> {
        if self.readable.is_empty() && self.dirty.is_empty() {
            self.ready_sockets.poll_ready(task)
        } else {
            Poll::Ready(())
        }
    }

    pub(crate) fn add(
        &mut self,
        socket: Box<dyn AcceptedSocket>,
        tls: Option<Arc<ServerConfig>>,
        context: &ShardContext,
    ) -> io::Result<()> {
        // A socket for both families shows an IPv4 client as `::ffff:a.b.c.d`.
        let canonical =
            |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
        let peer = Peer {
            remote: canonical(socket.remote_address()?),
            local: canonical(socket.local_address()?),
            tls: None,
        };
        self.last_serial += 1;
        let id = ConnectionId {
            shard: self.shard,
            serial: self.last_serial,
        };
        let transport =
            Transport::new(socket.register(id.serial, self.ready_sockets.clone())?, tls)?;
        let client_socket = ClientSocket::new(
            Connection::new(id, peer, context),
            transport,
            context.now.steady + self.tls_handshake_timeout,
        );
        self.all.insert(id.serial, client_socket.into());
        self.mark_dirty(id.serial);
        Ok(())
    }

    /// A connection that is about to be told something, unless it has gone.
    #[inline]
    pub(crate) fn connection(&mut self, serial: u64) -> Option<&mut Connection> {
        self.mark_dirty(serial)
            .map(|client_socket| &mut client_socket.connection)
    }

    pub(crate) fn connections(&mut self) -> impl Iterator<Item = &mut Connection> {
        self.all.iter_mut().map(|(&serial, client_socket)| {
            enlist(&mut client_socket.is_dirty, &mut self.dirty, serial);
            &mut client_socket.connection
        })
    }

    /// Has every connection look again at the alarm and its permissions.
    pub(crate) fn mark_all_dirty(&mut self) {
        self.connections().for_each(drop);
    }

    pub(crate) fn report(&self, context: &ShardContext) -> Vec<ConnectionReport> {
        self.all
            .values()
            .filter_map(|client_socket| client_socket.connection.report(context))
            .collect()
    }

    /// Notes the connections whose sockets are ready, and serves those whose deadlines have come.
    pub(crate) fn wake(&mut self, context: &mut ShardContext) {
        for serial in self.ready_sockets.take() {
            let Some(client_socket) = self.all.get_mut(&serial) else {
                continue;
            };
            enlist(&mut client_socket.is_unwritten, &mut self.unwritten, serial);
            if client_socket.has_input() && !mem::replace(&mut client_socket.is_readable, true) {
                self.readable.push_back(serial);
            }
        }
        while let Some(serial) = self.timers.due(context.now) {
            let client_socket = self
                .all
                .get_mut(&serial)
                .expect("a closed line has no deadline");
            self.timers.cancel(serial, &mut client_socket.timer);
            enlist(&mut client_socket.is_dirty, &mut self.dirty, serial);
            client_socket.handle_timeout(context);
        }
        if self
            .review_at
            .take_if(|review_at| *review_at <= context.now.steady)
            .is_some()
        {
            self.review_reassembly(context);
        }
    }

    /// Reads once from the next connection in line. `refresh` is called between the read and its handling, so that
    /// what a client sends meets a catalog no older than anything that the client can know of.
    pub(crate) fn read_next(
        &mut self,
        context: &mut ShardContext,
        refresh: impl FnOnce(&mut ShardContext),
    ) {
        let Some(serial) = self.readable.pop_front() else {
            return;
        };
        let Some(client_socket) = self.all.get_mut(&serial) else {
            return;
        };
        client_socket.is_postponed = !self.reassembly.admits(serial);
        if client_socket.is_postponed {
            // The write step schedules the probes that notice a hang-up meanwhile.
            enlist(&mut client_socket.is_unwritten, &mut self.unwritten, serial);
            return self.postponed.push(serial);
        }
        client_socket.is_readable = false;
        if !client_socket.connection.wants_input() {
            return;
        }
        enlist(&mut client_socket.is_dirty, &mut self.dirty, serial);
        let input = client_socket.read(&mut self.buffer, context);
        if !input.is_empty() {
            refresh(context);
            client_socket.connection.handle_input(input, context);
        }
    }

    /// Lets the connections that have been told something finish their batch.
    pub(crate) fn advance(&mut self, context: &mut ShardContext) {
        for serial in self.dirty.drain(..) {
            let Some(client_socket) = self.all.get_mut(&serial) else {
                continue;
            };
            client_socket.is_dirty = false;
            client_socket.connection.advance(context);
            let limit_bytes = self.reassembly.limit_bytes();
            if client_socket.connection.staged_bytes() > limit_bytes {
                let reason =
                    format!("over {limit_bytes} bytes of half-sent messages and open transactions");
                client_socket.connection.evict(reason, context);
            }
            // A large message counts until it is written, or each of many connections could leave one in memory.
            self.reassembly.set(
                serial,
                client_socket.connection.staged_bytes()
                    + client_socket.connection.overdraft_bytes(),
                context.now.steady,
            );
            enlist(&mut client_socket.is_unwritten, &mut self.unwritten, serial);
        }
        if self.reassembly.is_over_budget() {
            self.review_at
                .get_or_insert(context.now.steady + REVIEW_INTERVAL);
        }
        self.readable
            .extend(self.postponed.extract_if(.., |&mut serial| {
                self.reassembly.readmit(serial, context.now.steady)
            }));
    }

    /// Writes what the connections have for their clients, and decides what each is to do next.
    pub(crate) fn write(&mut self, context: &mut ShardContext) {
        for serial in self.unwritten.drain(..) {
            let Some(client_socket) = self.all.get_mut(&serial) else {
                continue;
            };
            client_socket.is_unwritten = false;
            let was_connected = client_socket.is_connected();
            client_socket.write(context);
            if client_socket.is_finished() {
                self.timers.cancel(serial, &mut client_socket.timer);
                self.all.remove(&serial);
                continue;
            }
            if client_socket.connection.can_catch_up()
                || was_connected != client_socket.is_connected()
            {
                enlist(&mut client_socket.is_dirty, &mut self.dirty, serial);
            }
            if client_socket.connection.wants_input()
                && client_socket.has_input()
                && !mem::replace(&mut client_socket.is_readable, true)
            {
                self.readable.push_back(serial);
            }
            client_socket.schedule_probe(context.now.steady);
            let deadline = Deadline::steady(client_socket.next_timeout());
            self.timers
                .schedule(serial, &mut client_socket.timer, deadline);
        }
    }

    #[inline]
    fn mark_dirty(&mut self, serial: u64) -> Option<&mut ClientSocket> {
        let client_socket = self.all.get_mut(&serial)?;
        enlist(&mut client_socket.is_dirty, &mut self.dirty, serial);
        Some(client_socket)
    }

    fn review_reassembly(&mut self, context: &mut ShardContext) {
        for serial in self.reassembly.stalled_connections(context.now.steady) {
            let Some(client_socket) = self.mark_dirty(serial) else {
                continue;
            };
            if client_socket.connection.wants_input() && !client_socket.has_input() {
                let reason = "a half-sent message or an open transaction has stalled, and others need its memory";
                client_socket.connection.evict(reason.into(), context);
            }
        }
    }
}

/// Puts `serial` on a list, unless `is_listed` says that it is there.
#[inline]
fn enlist(is_listed: &mut bool, list: &mut Vec<u64>, serial: u64) {
    if !mem::replace(is_listed, true) {
        list.push(serial);
    }
}
