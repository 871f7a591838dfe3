//! The protocols that clients speak. Each is a codec and a state machine with no I/O and no clock.
//!
//! To add one, implement [`Protocol`] for its state machine and give it a variant in
//! [`AnyProtocol`].

pub mod amqp091;

use std::net::SocketAddr;

use crate::auth::Reply;
use crate::base::{ChannelId, ConnectionId, Error, SteadyTime};
use crate::client::{ConnectionReport, Peer, ShardContext, TlsInfo};
use crate::message::EventRun;
use crate::net::{CloseReason, Protocol, Status};

/// A connection's state machine, whichever protocol it speaks. It is an enum and not a trait
/// object, so that the calls can be inlined.
#[derive(Debug)]
pub(crate) enum AnyProtocol {
    Amqp091(amqp091::Connection),
}

impl AnyProtocol {
    pub(crate) fn amqp091(id: ConnectionId, peer: Peer, context: &ShardContext) -> Self {
        Self::Amqp091(amqp091::Connection::new(id, peer, context))
    }
}

/// Calls a method of whichever state machine the enum holds.
macro_rules! delegate {
    ($any:ident.$method:ident($($argument:expr),*)) => {
        match $any {
            AnyProtocol::Amqp091(connection) => connection.$method($($argument),*),
        }
    };
}

impl Protocol for AnyProtocol {
    fn handle_proxied_addresses(&mut self, remote: SocketAddr, local: SocketAddr) {
        delegate!(self.handle_proxied_addresses(remote, local))
    }

    fn handle_tls_established(&mut self, info: TlsInfo) {
        delegate!(self.handle_tls_established(info))
    }

    fn handle_input(&mut self, input: &[u8], context: &mut ShardContext) {
        delegate!(self.handle_input(input, context))
    }

    fn handle_unread_input(&mut self, context: &ShardContext) {
        delegate!(self.handle_unread_input(context))
    }

    #[inline]
    fn handle_events(&mut self, events: EventRun, context: &mut ShardContext) {
        delegate!(self.handle_events(events, context))
    }

    fn handle_command_result(
        &mut self,
        channel: ChannelId,
        result: Result<(), Error>,
        context: &mut ShardContext,
    ) {
        delegate!(self.handle_command_result(channel, result, context))
    }

    fn handle_auth_reply(&mut self, channel: ChannelId, reply: Reply, context: &mut ShardContext) {
        delegate!(self.handle_auth_reply(channel, reply, context))
    }

    fn handle_timeout(&mut self, context: &mut ShardContext) {
        delegate!(self.handle_timeout(context))
    }

    fn handle_written(&mut self, bytes: usize, context: &mut ShardContext) {
        delegate!(self.handle_written(bytes, context))
    }

    fn handle_hang_up(&mut self, context: &ShardContext) {
        delegate!(self.handle_hang_up(context))
    }

    fn handle_eof(&mut self, context: &ShardContext) {
        delegate!(self.handle_eof(context))
    }

    fn close(&mut self, reason: CloseReason, context: &mut ShardContext) {
        delegate!(self.close(reason, context))
    }

    fn send_probe(&mut self, context: &ShardContext) {
        delegate!(self.send_probe(context))
    }

    fn advance(&mut self, context: &mut ShardContext) {
        delegate!(self.advance(context))
    }

    #[inline]
    fn poll_transmit(&self) -> &[u8] {
        delegate!(self.poll_transmit())
    }

    fn poll_timeout(&self) -> Option<SteadyTime> {
        delegate!(self.poll_timeout())
    }

    #[inline(always)]
    fn status(&self) -> Status {
        delegate!(self.status())
    }

    fn blocks_other_consumers(&self, now: SteadyTime) -> bool {
        delegate!(self.blocks_other_consumers(now))
    }

    fn peer(&self) -> &Peer {
        delegate!(self.peer())
    }

    fn report(&self, context: &ShardContext) -> Option<ConnectionReport> {
        delegate!(self.report(context))
    }

    fn check_invariants(&self) {
        delegate!(self.check_invariants())
    }
}
