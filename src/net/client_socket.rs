//! Moves bytes between one socket and its protocol's state machine, and notices when the client has
//! gone. The connection table decides when each of these steps runs.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use super::Protocol;
use super::probe::Probe;
use super::proxy::Origin;
use super::transport::{ReadBuffer, Transport};
use crate::base::SteadyTime;
use crate::client::ShardContext;

#[derive(Debug)]
pub(super) struct ClientSocket<P> {
    pub(super) protocol: P,
    /// `None` once the socket is closed. The protocol may still have work to finish.
    transport: Option<Transport>,
    /// When the TLS handshake must be over. `None` once it is, and without TLS.
    tls_deadline: Option<SteadyTime>,
    probe: Probe,
}

impl<P: Protocol> ClientSocket<P> {
    pub(super) fn new(protocol: P, transport: Transport, tls_deadline: SteadyTime) -> Self {
        Self {
            protocol,
            tls_deadline: transport.is_handshaking().then_some(tls_deadline),
            transport: Some(transport),
            probe: Probe::default(),
        }
    }

    /// Whether the client may have sent something that has not been read. If not, the runtime will
    /// report the socket as ready once it has.
    pub(super) fn poll_readable(&mut self) -> bool {
        self.transport
            .as_mut()
            .is_some_and(Transport::poll_readable)
    }

    pub(super) fn wants_input(&self) -> bool {
        self.protocol.status().wants_input
    }

    pub(super) fn is_connected(&self) -> bool {
        self.transport.is_some() && !self.protocol.status().has_hung_up
    }

    /// Whether the protocol has finished, and TLS holds no output that the client could still read.
    pub(super) fn is_finished(&self) -> bool {
        let is_flushed = self.transport.as_ref().is_none_or(Transport::is_flushed);
        self.protocol.status().is_finished && (is_flushed || !self.is_connected())
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        let times = [
            self.tls_deadline,
            self.probe.next_timeout(),
            self.protocol.poll_timeout(),
        ];
        times.into_iter().flatten().min()
    }

    /// Call it after each write, before [`next_timeout`](Self::next_timeout). `is_postponed` says
    /// whether the table is holding back the socket's input.
    pub(super) fn schedule_probe(&mut self, is_postponed: bool, now: SteadyTime) {
        let status = self.protocol.status();
        let is_connected = self.is_connected();
        let is_paused = is_postponed || !status.wants_input;
        self.probe.set_paused(is_connected && is_paused, now);
        self.probe
            .set_sending_large(is_connected && status.has_large_output, now);
    }

    /// Reads once, and returns what has arrived. An error or the end of input closes the socket.
    pub(super) fn read<'a>(
        &mut self,
        buffer: &'a mut ReadBuffer,
        context: &ShardContext,
    ) -> &'a [u8] {
        let Some(transport) = &mut self.transport else {
            return &[];
        };
        let result = transport.read(buffer, self.protocol.status().has_large_input);
        if let Some(Origin::Client { remote, local }) = transport.take_origin() {
            self.protocol
                .handle_proxied_addresses(canonical(remote), canonical(local));
        }
        if self.tls_deadline.is_some() && !transport.is_handshaking() {
            self.tls_deadline = None;
            if let Some(info) = transport.tls_info() {
                self.protocol.handle_tls_established(info);
            }
        }
        match result {
            Ok(input) => input,
            Err(error) => {
                self.log_loss(&error);
                self.close_socket(context);
                &[]
            }
        }
    }

    /// Writes until the output is empty or the socket is full.
    pub(super) fn write(&mut self, context: &mut ShardContext) {
        if self.protocol.status().has_hung_up {
            return;
        }
        while let Some(transport) = &mut self.transport {
            // Even with no output, TLS may have records of its own to send.
            let output = self.protocol.poll_transmit();
            let offered = output.len();
            match transport.write(output) {
                Ok(0) => return,
                Ok(written) => {
                    self.protocol.handle_written(written, context);
                    if written < offered || self.protocol.poll_transmit().is_empty() {
                        return;
                    }
                }
                Err(error) => {
                    // The socket stays open, since what the client sent can still be read.
                    self.log_loss(&error);
                    self.protocol.handle_hang_up(context);
                    return;
                }
            }
        }
    }

    pub(super) fn handle_timeout(&mut self, context: &mut ShardContext) {
        let now = context.now.steady;
        if self.tls_deadline.is_some_and(|deadline| deadline <= now) {
            self.time_out("the TLS handshake timed out", context);
        }
        if self.probe.take_due(now) && self.is_connected() {
            self.probe_client(context);
        }
        // A busy shard must not blame the client for heartbeats that it has yet to read.
        if self.wants_input() && self.poll_readable() {
            self.protocol.handle_unread_input(context);
        }
        self.protocol.handle_timeout(context);
        if self.protocol.status().is_finished {
            // A client that does not read must not keep the socket open by leaving TLS unflushed.
            self.transport = None;
        }
    }

    /// Asks the kernel about the client, and acts on the answer.
    fn probe_client(&mut self, context: &ShardContext) {
        let now = context.now.steady;
        // A failed call says nothing about the client, and the next probe repeats it.
        let Some(Ok(peer)) = self.transport.as_ref().map(Transport::peer_state) else {
            return;
        };
        self.probe.record_progress(peer, now);
        if peer.has_hung_up {
            self.protocol.handle_hang_up(context);
        } else if peer.unresponsive_for > self.protocol.status().silence_limit {
            self.time_out("the client's host does not answer", context);
        } else if self.probe.has_stalled(now) && self.protocol.blocks_other_consumers(now) {
            // Half of a message may have been sent, so there is no way to tell the client why.
            tracing::warn!(
                target: "connection",
                connection = %self.protocol.peer(),
                "dropping a connection that has stopped reading large messages, \
                 because other consumers wait for their memory"
            );
            self.close_socket(context);
        } else if self.probe.is_long_pause(now) {
            self.protocol.send_probe(context);
        }
    }

    fn time_out(&mut self, reason: &str, context: &ShardContext) {
        self.log_loss(&io::Error::new(ErrorKind::TimedOut, reason));
        self.close_socket(context);
    }

    fn close_socket(&mut self, context: &ShardContext) {
        self.transport = None;
        self.tls_deadline = None;
        self.protocol.handle_eof(context);
    }

    /// Logs the first error of a socket. The end of its input is not an error.
    fn log_loss(&self, error: &io::Error) {
        if error.kind() != ErrorKind::UnexpectedEof && !self.protocol.status().has_hung_up {
            tracing::info!(
                target: "connection",
                connection = %self.protocol.peer(),
                "connection lost: {error}"
            );
        }
    }
}

/// Turns `::ffff:a.b.c.d`, which is how a dual-stack socket shows an IPv4 address, into `a.b.c.d`.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
