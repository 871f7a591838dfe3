//! One connection and its socket: moves bytes between the two.

use std::io::{self, ErrorKind};

use super::Probe;
use super::transport::{ReadBuffer, Transport};
use crate::base::{SteadyTime, TimerHandle};
use crate::client::ShardContext;
use crate::protocols::amqp091::Connection;

#[derive(Debug)]
pub(crate) struct ClientSocket {
    pub(crate) connection: Connection,
    /// `None` once all of the client's input has been read, or given up. The connection may still have work to finish.
    transport: Option<Transport>,
    /// When the TLS handshake must be over, until it is.
    tls_deadline: Option<SteadyTime>,
    probe: Probe,
    pub(crate) timer: TimerHandle,
    pub(crate) is_dirty: bool,
    pub(crate) is_unwritten: bool,
    pub(crate) is_readable: bool,
    /// Whether it has input, and waits for room in the reassembly budget.
    pub(crate) is_postponed: bool,
}

impl ClientSocket {
    pub(crate) fn new(
        connection: Connection,
        transport: Transport,
        tls_deadline: SteadyTime,
    ) -> Self {
        Self {
            connection,
            tls_deadline: transport.is_handshaking().then_some(tls_deadline),
            transport: Some(transport),
            timer: TimerHandle::default(),
            is_dirty: false,
            is_unwritten: false,
            is_readable: false,
            is_postponed: false,
            probe: Probe::default(),
        }
    }

    /// Whether the client may have sent something that has not been read.
    pub(crate) fn has_input(&mut self) -> bool {
        self.transport.as_mut().is_some_and(Transport::is_readable)
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.transport.is_some() && !self.connection.has_hung_up()
    }

    pub(crate) fn is_finished(&self) -> bool {
        let is_flushed = self.transport.as_ref().is_none_or(Transport::is_flushed);
        self.connection.is_finished() && (is_flushed || !self.is_connected())
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        let times = [
            self.tls_deadline,
            self.probe.next_timeout(),
            self.connection.next_timeout(),
        ];
        times.into_iter().flatten().min()
    }

    /// Call it after each write, before [`next_timeout`](Self::next_timeout).
    pub(crate) fn schedule_probe(&mut self, now: SteadyTime) {
        let is_connected = self.is_connected();
        let is_paused = self.is_postponed || !self.connection.wants_input();
        let is_sending_large = self.connection.has_large_output();
        self.probe.set_paused(is_connected && is_paused, now);
        self.probe
            .set_sending_large(is_connected && is_sending_large, now);
    }

    pub(crate) fn read<'a>(
        &mut self,
        buffer: &'a mut ReadBuffer,
        context: &ShardContext,
    ) -> &'a [u8] {
        let Some(transport) = &mut self.transport else {
            return &[];
        };
        let result = transport.read(buffer);
        if self
            .tls_deadline
            .take_if(|_| !transport.is_handshaking())
            .is_some()
            && let Some(facts) = transport.tls_info()
        {
            self.connection.set_tls(facts);
        }
        result
            .map_err(|error| self.close_socket(&error, context))
            .unwrap_or_default()
    }

    /// Writes until the output is empty or the socket is full.
    pub(crate) fn write(&mut self, context: &mut ShardContext) {
        if self.connection.has_hung_up() {
            return;
        }
        while let Some(transport) = &mut self.transport {
            let output = self.connection.output();
            let offered = output.len();
            match transport.write(output) {
                Ok(0) => return,
                Ok(written) => {
                    self.connection.handle_written(written, context);
                    if written < offered || self.connection.output().is_empty() {
                        return;
                    }
                }
                // The socket stays open, since what the client sent before it left can still be read.
                Err(error) => {
                    self.log_loss(&error);
                    return self.connection.handle_hang_up(context);
                }
            }
        }
    }

    pub(crate) fn handle_timeout(&mut self, context: &mut ShardContext) {
        if self
            .tls_deadline
            .is_some_and(|deadline| deadline <= context.now.steady)
        {
            self.close_socket(
                &io::Error::new(ErrorKind::TimedOut, "the TLS handshake timed out"),
                context,
            );
        }
        if self.probe.take_due(context.now.steady) && self.is_connected() {
            self.probe_client(context);
        }
        if self.connection.wants_input() && self.has_input() {
            self.connection.handle_unread_input(context);
        }
        self.connection.handle_timeout(context);
        if self.connection.is_finished() {
            self.transport = None;
        }
    }

    fn probe_client(&mut self, context: &ShardContext) {
        let now = context.now.steady;
        // A failed call says nothing about the client, and the next probe repeats it.
        let Some(Ok(peer)) = self.transport.as_ref().map(Transport::peer_state) else {
            return;
        };
        self.probe.note_progress(peer, now);
        if peer.has_hung_up {
            self.connection.handle_hang_up(context);
        } else if peer.unresponsive_for > self.connection.silence_limit() {
            let error = io::Error::new(ErrorKind::TimedOut, "the client's host does not answer");
            self.close_socket(&error, context);
        } else if self.probe.has_stalled(now) && self.connection.is_in_the_way(now) {
            // Half of a message may have been sent, so there is no way to tell the client why.
            tracing::warn!(
                target: "connection",
                connection = %self.connection.peer(),
                "dropping a connection that has stopped reading large messages, \
                 because other consumers wait for their memory"
            );
            self.close_socket(&ErrorKind::UnexpectedEof.into(), context);
        } else if self.probe.is_long_pause(now) {
            self.connection.send_probe(context);
        }
    }

    fn close_socket(&mut self, error: &io::Error, context: &ShardContext) {
        self.log_loss(error);
        self.transport = None;
        self.tls_deadline = None;
        self.connection.handle_eof(context);
    }

    fn log_loss(&self, error: &io::Error) {
        if error.kind() != ErrorKind::UnexpectedEof && !self.connection.has_hung_up() {
            tracing::info!(target: "connection", connection = %self.connection.peer(), "connection lost: {error}");
        }
    }
}
