//! The state machine of one AMQP connection. Bytes, events and the time go in; bytes, requests and commands come out.
//! It does no I/O and reads no clock, and nothing that a client sends can make it panic.

mod channel;
mod channel_context;
mod channels;
pub mod codec;
mod content_assembler;
mod deliveries;
mod departure;
mod handshake;
mod heartbeat;
mod lease;
mod method_error;
mod open_connection;
mod output;
mod pending_method;
mod publisher;
mod topology;
mod transaction;

use std::mem;
use std::time::Duration;

use self::codec::{AmqpError, FRAME_OVERHEAD_BYTES, FrameKind, Method, MethodId, ReplyCode};
use self::handshake::{Handshake, HandshakeError};
use self::heartbeat::Heartbeat;
use self::method_error::{MethodError, take_frame};
use self::open_connection::OpenConnection;
use self::output::Output;
use crate::base::{ChannelId, ConnectionId, ConsumerAddress, ConsumerId, Error, SteadyTime};
use crate::client::{ConnectionReport, Login, Peer, ShardContext, TlsInfo, undelivered};
use crate::message::{Event, Payload, Value};

/// How long a closing connection may take to answer, or to read what is left for it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// After any of the `handle_*` calls, or a run of them, call [`advance`](Self::advance) and write the output.
#[derive(Debug)]
pub struct Connection {
    id: ConnectionId,
    peer: Peer,
    phase: Phase,
    /// The start of a frame, or all that came after the session paused.
    unread: Vec<u8>,
    /// Whether `unread` may hold whole frames.
    is_behind: bool,
    presence: Presence,
    out: Output,
    heartbeat: Heartbeat,
    received_bytes: u64,
    sent_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Presence {
    Connected,
    /// The client has gone, but the socket may still hold what it sent.
    HungUp,
    /// The client has gone, and there is no more input.
    Drained,
}

#[derive(Debug)]
enum Phase {
    Handshake {
        handshake: Handshake,
        deadline: SteadyTime,
    },
    Open(Box<OpenConnection>),
    /// The broker has sent `connection.close` or answered one, and discards frames until `close-ok` or the hang-up.
    Closing {
        deadline: SteadyTime,
    },
    /// Only the output is left.
    Closed {
        deadline: SteadyTime,
    },
}

impl Connection {
    pub fn new(id: ConnectionId, peer: Peer, context: &ShardContext) -> Self {
        let deadline = context.now.steady + context.server.amqp.handshake_timeout;
        Self {
            id,
            peer,
            phase: Phase::Handshake {
                handshake: Handshake::Header,
                deadline,
            },
            unread: Vec::new(),
            is_behind: false,
            presence: Presence::Connected,
            out: Output::default(),
            heartbeat: Heartbeat::new(context.now.steady),
            received_bytes: 0,
            sent_bytes: 0,
        }
    }

    pub(crate) fn peer(&self) -> &Peer {
        &self.peer
    }

    /// Says what the TLS handshake agreed on. It must come before the first input.
    pub(crate) fn set_tls(&mut self, info: TlsInfo) {
        self.peer.tls = Some(info.into());
    }

    /// The next bytes to write. Once the socket has taken them all, there may be more.
    pub fn output(&self) -> &[u8] {
        self.out.pending()
    }

    pub(crate) fn has_large_output(&self) -> bool {
        self.out.has_large_messages()
    }

    /// Whether other consumers wait for memory that its output takes.
    pub(crate) fn is_in_the_way(&self, now: SteadyTime) -> bool {
        self.out.is_in_the_way(now)
    }

    pub(crate) fn has_hung_up(&self) -> bool {
        self.presence != Presence::Connected
    }

    /// For how long the client may give no sign of life.
    pub(crate) fn silence_limit(&self) -> Duration {
        self.heartbeat.silence_limit()
    }

    /// Writes a heartbeat unless something was written lately. Call it while the socket is not read.
    pub(crate) fn send_probe(&mut self, context: &ShardContext) {
        let is_due = self.heartbeat.probe_at() <= context.now.steady;
        if is_due && self.session().is_some() && self.output().is_empty() {
            self.out.heartbeat();
        }
    }

    /// Whether to read from the socket. Not reading is how a client is slowed down.
    pub fn wants_input(&self) -> bool {
        !self.is_behind && !self.is_paused()
    }

    /// Whether [`advance`](Self::advance) has frames to go on with.
    pub fn can_catch_up(&self) -> bool {
        self.can_parse()
            || self.session().is_some_and(OpenConnection::is_stalled) && !self.out.is_backed_up()
    }

    /// Whether the socket can be closed.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. }) && self.output().is_empty()
    }

    /// The bytes of half-received messages and open transactions.
    pub(crate) fn staged_bytes(&self) -> usize {
        self.session()
            .map_or(0, |session| session.state().staged_bytes)
    }

    /// The bytes of whole messages, beyond its credit, that its queues have yet to take.
    pub(crate) fn overdraft_bytes(&self) -> usize {
        self.session().map_or(0, OpenConnection::overdraft_bytes)
    }

    /// The client has sent something that the shard has not yet read, so it is alive.
    pub(crate) fn handle_unread_input(&mut self, context: &ShardContext) {
        self.heartbeat.heard_at = context.now.steady;
    }

    pub fn handle_input(&mut self, mut input: &[u8], context: &mut ShardContext) {
        self.heartbeat.heard_at = context.now.steady;
        self.received_bytes += input.len() as u64;
        // Only the frame that straddles two reads is copied. The rest is parsed where it lies.
        while !self.unread.is_empty() && !self.is_behind && !input.is_empty() {
            let (missing, rest) = input.split_at(self.missing_bytes().min(input.len()));
            self.unread.extend_from_slice(missing);
            input = rest;
            self.catch_up(context);
        }
        if self.unread.is_empty() {
            self.parse(&mut input, context);
        }
        self.unread.extend_from_slice(input);
    }

    /// The context's catalog must have been refreshed since the event arrived. It is then no older
    /// than the publish of the event's message, so no revoked reader is sent that message.
    #[inline]
    pub fn handle_event<'a>(
        &mut self,
        to: ConsumerId,
        event: Event,
        payload: impl Into<Payload<'a>>,
        context: &mut ShardContext,
    ) {
        let payload = payload.into();
        self.with_session(context, OpenConnection::review_access);
        if self.session().is_none() {
            let client = ConsumerAddress {
                owner: self.id.into(),
                consumer: to,
            };
            return context.handle_stray_event(client, event, payload.bytes);
        }
        self.with_session(context, |session, out, context| {
            session.handle_event(to, event, payload, out, context)
        });
    }

    /// Takes the catalog's answer to one of [`Context::commands`].
    pub fn handle_outcome(
        &mut self,
        to: ChannelId,
        outcome: Result<(), Error>,
        context: &mut ShardContext,
    ) {
        self.with_session(context, |session, out, context| {
            session.handle_outcome(to, outcome.map_err(AmqpError::from), out, context)
        });
    }

    /// The socket has taken the first `bytes` of the output.
    pub fn handle_written(&mut self, bytes: usize, context: &mut ShardContext) {
        if self.out.is_backed_up() {
            self.heartbeat.heard_at = context.now.steady;
        }
        self.heartbeat.spoke_at = context.now.steady;
        self.sent_bytes += bytes as u64;
        self.out.advance(bytes);
        if let Phase::Open(session) = &mut self.phase
            && self.out.pending().is_empty()
        {
            session.handle_drained(&mut self.out, context);
        }
    }

    /// The client has gone, so its consumers stop and the output is discarded. Go on reading while
    /// it [wants input](Self::wants_input): what the client sent in full is still carried out.
    pub(crate) fn handle_hang_up(&mut self, context: &ShardContext) {
        if self.presence == Presence::Connected {
            self.presence = Presence::HungUp;
        }
        if self.session().is_none() {
            let deadline = context.now.steady;
            self.phase = Phase::Closed { deadline };
        }
    }

    /// The client has gone, and there is no more input.
    pub fn handle_eof(&mut self, context: &ShardContext) {
        self.presence = Presence::Drained;
        self.handle_hang_up(context);
    }

    pub fn next_timeout(&self) -> Option<SteadyTime> {
        match &self.phase {
            Phase::Open(session) => {
                let heartbeat = [self.heartbeat.speak_at(), self.heartbeat.give_up_at()];
                heartbeat
                    .into_iter()
                    .chain([session.next_timeout()])
                    .flatten()
                    .min()
            }
            Phase::Handshake { deadline, .. }
            | Phase::Closing { deadline }
            | Phase::Closed { deadline } => Some(*deadline),
        }
    }

    pub fn handle_timeout(&mut self, context: &mut ShardContext) {
        let is_due = |time: Option<SteadyTime>| time.is_some_and(|time| time <= context.now.steady);
        match &self.phase {
            Phase::Open(session) => {
                if session.is_paused() {
                    self.heartbeat.heard_at = context.now.steady;
                }
                if is_due(self.heartbeat.give_up_at()) {
                    tracing::warn!(target: "connection", connection = %self.peer, "dropping a connection that has missed its heartbeats");
                    self.end_session(
                        Phase::Closed {
                            deadline: context.now.steady,
                        },
                        context,
                    );
                    return self.discard_output(context);
                }
                if is_due(self.heartbeat.speak_at()) {
                    self.heartbeat.spoke_at = context.now.steady;
                    if self.out.pending().is_empty() {
                        self.out.heartbeat();
                    }
                }
                self.with_session(context, OpenConnection::handle_timeout);
            }
            _ if !is_due(self.next_timeout()) => {}
            Phase::Handshake { .. } => {
                let timeout_ms = context.server.amqp.handshake_timeout.as_millis();
                self.close(
                    format!("the handshake was not finished within {timeout_ms} ms"),
                    context,
                );
                self.phase = Phase::Closed {
                    deadline: context.now.steady + CLOSE_TIMEOUT,
                };
            }
            Phase::Closing { .. } | Phase::Closed { .. } => {
                let deadline = context.now.steady;
                self.phase = Phase::Closed { deadline };
                self.discard_output(context);
            }
        }
    }

    /// Goes on with whatever has become possible, and finishes the batch.
    pub fn advance(&mut self, context: &mut ShardContext) {
        let has_hung_up = self.has_hung_up();
        if let Phase::Open(session) = &mut self.phase {
            session.review_alarm(&mut self.out, context);
            if has_hung_up {
                session.handle_hang_up(&mut self.out, context);
            }
        }
        if self.can_parse() {
            self.catch_up(context);
        }
        if has_hung_up {
            self.end_input_if_exhausted();
        }
        self.with_session(context, OpenConnection::flush);
        if self.session().is_some_and(OpenConnection::is_over) {
            tracing::info!(target: "connection", connection = %self.peer, "connection closed");
            // Hanging up is left to the client: lapin takes an end of file right behind `close-ok` for a failure.
            let deadline = context.now.steady + CLOSE_TIMEOUT;
            self.end_session(Phase::Closing { deadline }, context);
        }
        if has_hung_up {
            // The consumers have been paused by now, so what is requeued does not come back here.
            self.discard_output(context);
            self.handle_hang_up(context);
        }
    }

    /// Closes the connection with 320, as an operator or a shutdown does.
    pub(crate) fn close(&mut self, reason: String, context: &mut ShardContext) {
        self.fail(
            AmqpError::new(ReplyCode::ConnectionForced, reason).into(),
            context,
        );
    }

    /// Closes the connection with 506, because it holds memory that others need.
    pub(crate) fn evict(&mut self, reason: String, context: &mut ShardContext) {
        self.fail(
            AmqpError::new(ReplyCode::ResourceError, reason).into(),
            context,
        );
    }

    pub(crate) fn check_invariants(&self) {
        if let Some(session) = self.session() {
            session.check_invariants();
        }
    }

    pub(crate) fn report(&self, context: &ShardContext) -> Option<ConnectionReport> {
        let session = self.session()?;
        let (state, channels) = session.report(context);
        Some(ConnectionReport {
            id: self.id,
            peer: self.peer.clone(),
            login: session.state().login.clone(),
            connected_at: session.state().connected_at,
            state,
            received_bytes: self.received_bytes,
            sent_bytes: self.sent_bytes,
            unsent_bytes: self.out.unsent_bytes(),
            channels,
        })
    }

    /// Starts to close the session of a client that has gone, once no more of its input can be used.
    ///
    /// A publish that an alarm has blocked is dropped, and so is all behind it. An ack behind it may
    /// be for the message that the publish was the result of.
    fn end_input_if_exhausted(&mut self) {
        let has_handled_all = self.presence == Presence::Drained && !self.is_behind;
        if let Phase::Open(session) = &mut self.phase
            && (has_handled_all || session.is_blocked())
        {
            session.handle_end_of_input();
        }
    }

    fn discard_output(&mut self, context: &mut ShardContext) {
        self.out
            .discard(|queue, message| undelivered::requeue(queue, message, &mut context.outbox));
    }

    fn session(&self) -> Option<&OpenConnection> {
        if let Phase::Open(session) = &self.phase {
            Some(session)
        } else {
            None
        }
    }

    fn can_parse(&self) -> bool {
        self.is_behind && !self.is_paused()
    }

    fn is_paused(&self) -> bool {
        match &self.phase {
            Phase::Open(session) => session.is_paused() || self.out.is_backed_up(),
            Phase::Handshake { .. } | Phase::Closing { .. } => false,
            Phase::Closed { .. } => true,
        }
    }

    /// How many more bytes are sure to belong to the frame, or the protocol header, that `unread` starts with.
    fn missing_bytes(&self) -> usize {
        let payload_bytes = self
            .unread
            .get(3..7)
            .and_then(|size| size.try_into().ok())
            .map_or(0, u32::from_be_bytes);
        (FRAME_OVERHEAD_BYTES + payload_bytes as usize)
            .saturating_sub(self.unread.len())
            .max(1)
    }

    fn catch_up(&mut self, context: &mut ShardContext) {
        let mut unread = mem::take(&mut self.unread);
        let mut rest = &unread[..];
        self.parse(&mut rest, context);
        if !rest.is_empty() {
            unread.drain(..unread.len() - rest.len());
            self.unread = unread;
        }
    }

    /// Takes all that can be handled now off `input`.
    fn parse(&mut self, input: &mut &[u8], context: &mut ShardContext) {
        if let Phase::Handshake { handshake, .. } = &mut self.phase {
            match handshake.handle(input, &self.peer, &mut self.out, context) {
                Ok(None) => {}
                Ok(Some(login)) => self.open(login, context),
                Err(HandshakeError::Close(failure)) => self.fail(failure, context),
                Err(HandshakeError::Drop(error)) => {
                    tracing::info!(target: "connection", connection = %self.peer, "connection refused: {}", error.text);
                    self.phase = Phase::Closed {
                        deadline: context.now.steady + CLOSE_TIMEOUT,
                    };
                }
            }
        }
        self.with_session(context, |session, out, context| {
            session.handle_frames(input, out, context)
        });
        if let Phase::Closing { deadline } = self.phase {
            self.await_close_ok(input, deadline, context.server.amqp.frame_max);
        }
        self.is_behind = !input.is_empty() && self.is_paused();
    }

    fn await_close_ok(&mut self, input: &mut &[u8], deadline: SteadyTime, frame_max: u32) {
        // After a framing error there is no telling where frames start, but a fresh read may well begin with one.
        while let Some(frame) = take_frame(input, frame_max).unwrap_or_else(|_| discard(input)) {
            match MethodId::peek(frame.payload)
                .filter(|_| frame.kind == FrameKind::Method && frame.channel == 0)
            {
                Some(MethodId::CONNECTION_CLOSE) => self.out.method(0, Method::ConnectionCloseOk),
                Some(MethodId::CONNECTION_CLOSE_OK) => {}
                _ => continue,
            }
            self.phase = Phase::Closed { deadline };
            *input = &[];
        }
    }

    fn open(&mut self, login: Login, context: &mut ShardContext) {
        let session = match OpenConnection::open(self.id, login, context) {
            Ok(session) => session,
            Err(error) => {
                return self.fail(
                    MethodError {
                        error,
                        method: MethodId::CONNECTION_OPEN,
                    },
                    context,
                );
            }
        };
        let Login {
            user,
            vhost,
            client_properties,
            tuning,
            ..
        } = &session.state().login;
        let name = client_properties
            .get("connection_name")
            .and_then(Value::as_str);
        tracing::info!(target: "connection", connection = %self.peer, user = &**user, vhost = &**vhost, name, "connection opened");
        context.server.churn.connections_opened.add(1);
        let timeout = Duration::from_secs(tuning.heartbeat_seconds.into());
        self.heartbeat.timeout = Some(timeout).filter(|timeout| !timeout.is_zero());
        self.out.method(0, Method::ConnectionOpenOk);
        self.phase = Phase::Open(session.into());
    }

    #[inline]
    fn with_session(
        &mut self,
        context: &mut ShardContext,
        act: impl FnOnce(&mut OpenConnection, &mut Output, &mut ShardContext) -> Result<(), MethodError>,
    ) {
        if let Phase::Open(session) = &mut self.phase
            && let Err(failure) = act(session, &mut self.out, context)
        {
            self.fail(failure, context);
        }
    }

    #[cold]
    fn fail(&mut self, failure: MethodError, context: &mut ShardContext) {
        let deadline = context.now.steady + CLOSE_TIMEOUT;
        match &self.phase {
            Phase::Closing { .. } | Phase::Closed { .. } => return,
            Phase::Handshake {
                handshake: Handshake::Header,
                ..
            } if self.received_bytes < 8 => {
                self.phase = Phase::Closed { deadline };
            }
            _ => {
                self.end_session(Phase::Closing { deadline }, context);
                failure.report(0, &mut self.out);
            }
        }
        tracing::warn!(target: "connection", connection = %self.peer, "closing a connection: {}", failure.error);
    }

    fn end_session(&mut self, next: Phase, context: &mut ShardContext) {
        if let Phase::Open(mut session) = mem::replace(&mut self.phase, next) {
            session.abort(&mut self.out, context);
            context.server.churn.connections_closed.add(1);
        }
    }
}

fn discard<T>(input: &mut &[u8]) -> Option<T> {
    *input = &[];
    None
}
