//! One connection from its first byte to its last: its phases, its heartbeats, and the [`Protocol`]
//! contract. What an open connection does with frames and events is up to [`OpenConnection`].

mod closing;
mod input;

use std::net::SocketAddr;

use super::handshake::Handshake;
use super::heartbeat::Heartbeat;
use super::method_error::MethodError;
use super::open_connection::OpenConnection;
use super::output::Output;
use crate::auth::Reply;
use crate::base::{ChannelId, ConnectionId, Error, SteadyTime};
use crate::client::{ConnectionReport, Peer, ShardContext, TlsInfo, Traffic};
use crate::message::{EventGroup, EventRun};
use crate::net::{CloseReason, Protocol, Status};

/// The state machine of an AMQP 0-9-1 connection. [`Protocol`] says how to call it.
#[derive(Debug)]
pub struct Connection {
    id: ConnectionId,
    peer: Peer,
    phase: Phase,
    client: ClientState,
    /// Input that has not been handled: the start of a frame, or all that followed a pause.
    unparsed: Vec<u8>,
    /// Whether parsing stopped at a pause, so that `unparsed` may hold whole frames.
    has_backlog: bool,
    output: Output,
    heartbeat: Heartbeat,
    traffic: Traffic,
}

/// A connection passes through these in order, and may skip any but the first and the last.
#[derive(Debug)]
enum Phase {
    Handshake {
        handshake: Box<Handshake>,
        /// It does not apply while the backends are asked, which have timeouts of their own.
        deadline: SteadyTime,
    },
    Open(Box<OpenConnection>),
    /// The broker has sent `connection.close` or answered one. It discards frames until the client
    /// sends `close-ok` or hangs up.
    Closing {
        deadline: SteadyTime,
    },
    /// Nothing more is read. The rest of the output is written, or discarded at the deadline.
    Closed {
        deadline: SteadyTime,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ClientState {
    Connected,
    /// The client has gone, but the socket may still hold what it sent.
    HungUp,
    /// The client has gone, and there is no more input.
    EndOfInput,
}

impl Connection {
    pub fn new(id: ConnectionId, peer: Peer, context: &ShardContext) -> Self {
        let now = context.now.steady;
        Self {
            id,
            peer,
            phase: Phase::Handshake {
                handshake: Box::new(Handshake::Header),
                deadline: now + context.server.amqp.handshake_timeout,
            },
            client: ClientState::Connected,
            unparsed: Vec::new(),
            has_backlog: false,
            output: Output::default(),
            heartbeat: Heartbeat::new(now),
            traffic: Traffic::default(),
        }
    }

    #[inline]
    fn as_open(&self) -> Option<&OpenConnection> {
        match &self.phase {
            Phase::Open(open) => Some(open),
            _ => None,
        }
    }

    /// Runs `action` if the connection is open, and closes the connection if that fails.
    #[inline]
    fn if_open<F>(&mut self, context: &mut ShardContext, action: F)
    where
        F: FnOnce(&mut OpenConnection, &mut Output, &mut ShardContext) -> Result<(), MethodError>,
    {
        if let Phase::Open(open) = &mut self.phase
            && let Err(error) = action(open, &mut self.output, context)
        {
            self.close_with_error(error, context);
        }
    }

    #[inline]
    fn has_hung_up(&self) -> bool {
        self.client != ClientState::Connected
    }

    /// Whether the broker takes no more frames for now.
    #[inline]
    fn is_paused(&self) -> bool {
        match &self.phase {
            Phase::Open(open) => open.is_paused() || self.output.is_backed_up(),
            Phase::Handshake { handshake, .. } => handshake.awaits_backends(),
            Phase::Closing { .. } => false,
            Phase::Closed { .. } => true,
        }
    }

    #[inline]
    fn can_parse_backlog(&self) -> bool {
        self.has_backlog && !self.is_paused()
    }

    /// Drops a client that has been silent for too long, or sends a heartbeat if one is due.
    fn check_heartbeats(&mut self, context: &mut ShardContext) {
        let now = context.now.steady;
        // The client's heartbeats cannot arrive while the broker chooses not to read.
        if self.as_open().is_some_and(OpenConnection::is_paused) {
            self.heartbeat.mark_peer_alive(now);
        }
        if self.heartbeat.is_peer_dead(now) {
            tracing::warn!(
                target: "connection",
                connection = %self.peer,
                "dropping a connection that has missed its heartbeats"
            );
            self.close_at_once(context);
        } else if self.heartbeat.is_send_due(now) {
            self.heartbeat.mark_sent(now);
            // Output that is already waiting will do as well as a heartbeat.
            if self.output.pending().is_empty() {
                self.output.heartbeat();
            }
        }
    }
}

impl Protocol for Connection {
    fn handle_proxied_addresses(&mut self, remote: SocketAddr, local: SocketAddr) {
        debug_assert_eq!(self.traffic.counts.received_bytes, 0);
        self.peer.remote = remote;
        self.peer.local = local;
    }

    fn handle_tls_established(&mut self, info: TlsInfo) {
        debug_assert_eq!(self.traffic.counts.received_bytes, 0);
        self.peer.tls = Some(Box::new(info));
    }

    fn handle_input(&mut self, input: &[u8], context: &mut ShardContext) {
        self.heartbeat.mark_peer_alive(context.now.steady);
        self.traffic.count_read(input.len());
        self.parse_input(input, context);
    }

    fn handle_unread_input(&mut self, context: &ShardContext) {
        self.heartbeat.mark_peer_alive(context.now.steady);
    }

    #[inline]
    fn handle_events(&mut self, events: EventRun, context: &mut ShardContext) {
        // The context's catalog does not change during this call, so one review covers the run.
        self.if_open(context, OpenConnection::review_access);
        for (to, group) in events.groups() {
            // The review, or an earlier event of the run, may have closed the connection.
            let Phase::Open(open) = &mut self.phase else {
                for (event, payload) in group.iter() {
                    context.handle_stray_event(to, event, payload.bytes);
                }
                continue;
            };
            let output = &mut self.output;
            let result = match group {
                EventGroup::Deliveries(deliveries) => {
                    open.handle_deliveries(to.consumer, deliveries, output, context);
                    continue;
                }
                EventGroup::Single(event, payload) => {
                    open.handle_event(to.consumer, event, payload, output, context)
                }
            };
            if let Err(error) = result {
                self.close_with_error(error, context);
            }
        }
    }

    fn handle_command_result(
        &mut self,
        channel: ChannelId,
        result: Result<(), Error>,
        context: &mut ShardContext,
    ) {
        self.if_open(context, |open, output, context| {
            open.handle_command_result(channel, result, output, context)
        });
    }

    fn handle_auth_reply(&mut self, channel: ChannelId, reply: Reply, context: &mut ShardContext) {
        let Phase::Handshake { deadline, .. } = &mut self.phase else {
            return self.if_open(context, |open, output, context| {
                open.handle_auth_reply(channel, reply, output, context)
            });
        };
        *deadline = context.now.steady + context.server.amqp.handshake_timeout;
        self.step_handshake(context, |handshake, context| {
            handshake.handle_auth_reply(reply, context)
        });
    }

    fn handle_timeout(&mut self, context: &mut ShardContext) {
        let now = context.now.steady;
        match self.phase {
            Phase::Open(_) => {
                self.check_heartbeats(context);
                self.if_open(context, OpenConnection::handle_timeout);
            }
            Phase::Handshake { deadline, .. } => {
                if deadline <= now && !self.is_paused() {
                    self.time_out_handshake(context);
                }
            }
            Phase::Closing { deadline } | Phase::Closed { deadline } => {
                if deadline <= now {
                    self.close_at_once(context);
                }
            }
        }
    }

    fn handle_written(&mut self, bytes: usize, context: &mut ShardContext) {
        let now = context.now.steady;
        // A client whose output is backed up is not read, so its reading is its only sign of life.
        if self.output.is_backed_up() {
            self.heartbeat.mark_peer_alive(now);
        }
        self.heartbeat.mark_sent(now);
        self.traffic.count_write(bytes);
        self.output.advance(bytes);
        if let Phase::Open(open) = &mut self.phase
            && self.output.pending().is_empty()
        {
            open.handle_drained(&mut self.output, context);
        }
    }

    fn handle_hang_up(&mut self, context: &ShardContext) {
        if self.client == ClientState::Connected {
            self.client = ClientState::HungUp;
        }
        self.stop_waiting_for_client(context);
    }

    fn handle_eof(&mut self, context: &ShardContext) {
        self.client = ClientState::EndOfInput;
        self.stop_waiting_for_client(context);
    }

    fn close(&mut self, reason: CloseReason, context: &mut ShardContext) {
        self.close_with_error(closing::error_for(reason).into(), context);
    }

    fn send_probe(&mut self, context: &ShardContext) {
        let is_due = self.heartbeat.is_probe_due(context.now.steady);
        if is_due && self.as_open().is_some() && self.output.pending().is_empty() {
            self.output.heartbeat();
        }
    }

    fn advance(&mut self, context: &mut ShardContext) {
        let has_hung_up = self.has_hung_up();
        if let Phase::Open(open) = &mut self.phase {
            open.review_alarm(&mut self.output, context);
            if has_hung_up {
                open.handle_hang_up(&mut self.output, context);
            }
        }
        if self.can_parse_backlog() {
            self.parse_buffered(context);
        }
        if has_hung_up {
            self.end_input_if_exhausted();
        }
        self.if_open(context, OpenConnection::flush);
        if let Phase::Open(open) = &self.phase {
            self.traffic.share(context.now.steady, || {
                let vhost = context.catalog.vhost(open.session().vhost())?;
                Some(vhost.metrics.clone())
            });
        }
        if self.as_open().is_some_and(OpenConnection::is_over) {
            self.finish_client_close(context);
        }
        if has_hung_up {
            // The consumers have been paused by now, so what is requeued does not come back here.
            self.discard_output(context);
            self.stop_waiting_for_client(context);
        }
    }

    #[inline]
    fn poll_transmit(&self) -> &[u8] {
        self.output.pending()
    }

    fn poll_timeout(&self) -> Option<SteadyTime> {
        match &self.phase {
            Phase::Open(open) => {
                let times = [self.heartbeat.next_timeout(), open.next_timeout()];
                times.into_iter().flatten().min()
            }
            Phase::Handshake { handshake, .. } if handshake.awaits_backends() => None,
            Phase::Handshake { deadline, .. }
            | Phase::Closing { deadline }
            | Phase::Closed { deadline } => Some(*deadline),
        }
    }

    /// Inlining lets each caller pay only for the fields that it reads.
    #[inline(always)]
    fn status(&self) -> Status {
        let open = self.as_open();
        // Channels that stopped because the output was backed up can go on once it no longer is.
        let can_resume_channels =
            open.is_some_and(OpenConnection::is_stalled) && !self.output.is_backed_up();
        let is_closed = matches!(self.phase, Phase::Closed { .. });
        Status {
            wants_input: !self.has_backlog && !self.is_paused(),
            can_advance: self.can_parse_backlog()
                || can_resume_channels
                || open.is_some_and(OpenConnection::has_sliced_work),
            is_finished: is_closed && self.output.pending().is_empty(),
            has_hung_up: self.has_hung_up(),
            has_large_input: self.is_inside_large_frame(),
            has_large_output: self.output.has_large_messages(),
            staged_bytes: open.map_or(0, |open| open.session().staged_bytes),
            over_credit_bytes: open.map_or(0, OpenConnection::over_credit_bytes),
            silence_limit: self.heartbeat.silence_limit(),
        }
    }

    fn blocks_other_consumers(&self, now: SteadyTime) -> bool {
        self.output.blocks_other_consumers(now)
    }

    fn peer(&self) -> &Peer {
        &self.peer
    }

    fn report(&self, context: &ShardContext) -> Option<ConnectionReport> {
        let open = self.as_open()?;
        let (state, channels) = open.report(context);
        Some(ConnectionReport {
            id: self.id,
            peer: self.peer.clone(),
            login: open.login().clone(),
            connected_at: open.session().connected_at,
            state,
            traffic: self.traffic.counts,
            unsent_bytes: self.output.unsent_bytes(),
            channels,
        })
    }

    fn check_invariants(&self) {
        if let Some(open) = self.as_open() {
            open.check_invariants();
        }
    }
}
