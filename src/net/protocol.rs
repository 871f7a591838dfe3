//! The contract between the connection table and a protocol's state machine.

use std::net::SocketAddr;
use std::time::Duration;

use crate::auth::Reply;
use crate::base::{ChannelId, Error, SteadyTime};
use crate::client::{ConnectionReport, Peer, ShardContext, TlsInfo};
use crate::message::EventRun;

/// The state machine of one client connection.
///
/// It does no I/O and reads no clock. The time and the catalog come with the [`ShardContext`], and
/// its requests to queues and commands for the catalog go there too.
///
/// # Calling order
///
/// 1. Give it any amount of input with the `handle_*` methods and [`close`](Self::close). Call
///    [`handle_input`](Self::handle_input) only while [`Status::wants_input`] is set.
/// 2. Call [`advance`](Self::advance), once for the whole batch.
/// 3. Dispatch the context's outbox. Doing so before any write means that whatever a client does
///    after reading a reply reaches a queue behind the request that caused the reply.
/// 4. Write the bytes of [`poll_transmit`](Self::poll_transmit), and report each write with
///    [`handle_written`](Self::handle_written), until no bytes are left or the socket is full.
/// 5. Read the [`status`](Self::status). Drop the connection if it is finished, and return to step
///    2 if it can advance. Otherwise wait for more input, or until
///    [`poll_timeout`](Self::poll_timeout).
///
/// Refresh the context's catalog after input or events arrive, and before passing them on. A client
/// then never knows of a definition that its connection does not, and a user whose access was
/// revoked is never sent a message that was published afterwards.
pub trait Protocol {
    /// Records the two ends of the client's connection to a proxy. This comes before all else.
    fn handle_proxied_addresses(&mut self, remote: SocketAddr, local: SocketAddr);

    /// Records what the TLS handshake agreed on. With TLS, this comes before the first input.
    fn handle_tls_established(&mut self, info: TlsInfo);

    /// Takes bytes from the client, cut at any point. It keeps those that it cannot handle yet.
    fn handle_input(&mut self, input: &[u8], context: &mut ShardContext);

    /// Notes that the socket holds input which has not been read yet, so the client is alive.
    fn handle_unread_input(&mut self, context: &ShardContext);

    /// Takes consecutive events that queues have sent to this connection. It must review the
    /// user's access against the context's catalog before it handles the first.
    fn handle_events(&mut self, events: EventRun, context: &mut ShardContext);

    /// Takes the result of a command that `channel` has submitted to the catalog.
    fn handle_command_result(
        &mut self,
        channel: ChannelId,
        result: Result<(), Error>,
        context: &mut ShardContext,
    );

    /// Takes the backends' reply to a request of `channel`, or of the connection itself.
    fn handle_auth_reply(&mut self, channel: ChannelId, reply: Reply, context: &mut ShardContext);

    /// Does whatever is due. It may be called early.
    fn handle_timeout(&mut self, context: &mut ShardContext);

    /// Notes that the socket has taken the first `bytes` of [`poll_transmit`](Self::poll_transmit).
    fn handle_written(&mut self, bytes: usize, context: &mut ShardContext);

    /// Notes that the client has gone, so its consumers stop and the output is discarded. Input may
    /// still follow, because whatever the client sent in full before it left is carried out.
    fn handle_hang_up(&mut self, context: &ShardContext);

    /// Notes that the client has gone, and that no more input will follow.
    fn handle_eof(&mut self, context: &ShardContext);

    /// Starts to close the connection, and tells the client why if the protocol can.
    fn close(&mut self, reason: CloseReason, context: &mut ShardContext);

    /// Sends something harmless, unless anything was sent lately. It is called while the socket is
    /// not read, when only a write can reveal that the client has gone.
    fn send_probe(&mut self, context: &ShardContext);

    /// Finishes a batch: applies any change of the alarm, the lease or the user's access, and
    /// resumes the work that was waiting.
    fn advance(&mut self, context: &mut ShardContext);

    /// The next bytes to write. Once the socket has taken them all, there may be more.
    fn poll_transmit(&self) -> &[u8];

    /// When [`handle_timeout`](Self::handle_timeout) is next needed.
    fn poll_timeout(&self) -> Option<SteadyTime>;

    /// It is called several times for each batch, so it must be cheap.
    fn status(&self) -> Status;

    /// Whether other consumers are waiting for the memory of large messages in the output.
    fn blocks_other_consumers(&self, now: SteadyTime) -> bool;

    fn peer(&self) -> &Peer;

    /// Describes the connection for the management API, if it is open.
    fn report(&self, context: &ShardContext) -> Option<ConnectionReport>;

    /// Panics if the state is inconsistent. The simulation calls it after each turn.
    fn check_invariants(&self);
}

/// What the connection table needs to know in order to schedule a connection.
#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// Whether to read from the socket. Not reading is how a client is slowed down.
    pub wants_input: bool,
    /// Whether [`Protocol::advance`] has work to do even without further input.
    pub can_advance: bool,
    /// Whether the socket can be closed and the connection dropped.
    pub is_finished: bool,
    /// Whether the client is known to have gone.
    pub(crate) has_hung_up: bool,
    /// Whether the input that has yet to be parsed starts with a large frame.
    pub(crate) has_large_input: bool,
    /// Whether the output holds messages that count against the shard's delivery budget.
    pub(crate) has_large_output: bool,
    /// The bytes of half-received messages and open transactions.
    pub(crate) staged_bytes: usize,
    /// By how much the publishes that queues have yet to take exceed the connection's credit.
    pub(crate) over_credit_bytes: usize,
    /// For how long the client may give no sign of life.
    pub(crate) silence_limit: Duration,
}

/// Why the broker closes a connection that has broken no rule of its protocol.
#[derive(Clone, Copy, Debug)]
pub enum CloseReason<'a> {
    /// An operator has asked for it, or the node is stopping or under maintenance.
    Forced(&'a str),
    /// The connection holds memory that others need.
    Evicted(&'a str),
}
