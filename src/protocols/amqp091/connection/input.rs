//! Passes a connection's input to the phase that it is in, and keeps what cannot be handled yet.

use std::mem;

use super::{Connection, Phase};
use crate::client::ShardContext;
use crate::message::Value;
use crate::protocols::amqp091::codec::{FRAME_OVERHEAD_BYTES, Method, MethodId};
use crate::protocols::amqp091::handshake::{
    Handshake, HandshakeContext, HandshakeError, OpenRequest,
};
use crate::protocols::amqp091::method_error::MethodError;
use crate::protocols::amqp091::open_connection::OpenConnection;

const LARGE_FRAME_BYTES: usize = 16 << 10;

impl Connection {
    /// Parses the bytes of one read where they lie. Only a frame that straddles two reads is
    /// copied, and whatever follows a pause.
    pub(super) fn parse_input(&mut self, mut input: &[u8], context: &mut ShardContext) {
        while !self.unparsed.is_empty() && !self.has_backlog && !input.is_empty() {
            let (missing, rest) = input.split_at(self.missing_bytes().min(input.len()));
            self.unparsed.extend_from_slice(missing);
            input = rest;
            self.parse_buffered(context);
        }
        if self.unparsed.is_empty() {
            self.parse(&mut input, context);
        }
        self.unparsed.extend_from_slice(input);
    }

    /// Parses `unparsed`, and frees its memory if nothing is left.
    pub(super) fn parse_buffered(&mut self, context: &mut ShardContext) {
        let mut buffer = mem::take(&mut self.unparsed);
        let mut rest = &buffer[..];
        self.parse(&mut rest, context);
        if !rest.is_empty() {
            let parsed_bytes = buffer.len() - rest.len();
            buffer.drain(..parsed_bytes);
            self.unparsed = buffer;
        }
    }

    #[inline]
    pub(super) fn is_inside_large_frame(&self) -> bool {
        self.unparsed_frame_bytes() >= LARGE_FRAME_BYTES
    }

    /// How many more bytes are sure to belong to the frame that `unparsed` starts with, and at
    /// least one. The protocol header, which is as long as an empty frame, is completed likewise.
    fn missing_bytes(&self) -> usize {
        let frame_bytes = self.unparsed_frame_bytes();
        frame_bytes.saturating_sub(self.unparsed.len()).max(1)
    }

    /// The size of the frame that `unparsed` starts with, or of an empty one if it is not yet known.
    #[inline]
    fn unparsed_frame_bytes(&self) -> usize {
        let payload_bytes = match self.unparsed[..] {
            // A frame starts with its kind, its channel and the size of its payload.
            [_, _, _, a, b, c, d, ..] => u32::from_be_bytes([a, b, c, d]) as usize,
            _ => 0,
        };
        FRAME_OVERHEAD_BYTES + payload_bytes
    }

    /// Takes all that can be handled now off `input`. One call may pass through several phases.
    fn parse(&mut self, input: &mut &[u8], context: &mut ShardContext) {
        self.step_handshake(context, |handshake, context| {
            handshake.handle_input(input, context)
        });
        self.if_open(context, |open, output, context| {
            open.handle_frames(input, output, context)
        });
        if let Phase::Closing { deadline } = self.phase {
            self.parse_while_closing(input, deadline, context.server.amqp.frame_max);
        }
        self.has_backlog = !input.is_empty() && self.is_paused();
    }

    /// Runs `step` if the connection is in its handshake, and acts on the result.
    #[inline]
    pub(super) fn step_handshake<F>(&mut self, context: &mut ShardContext, step: F)
    where
        F: FnOnce(
            &mut Handshake,
            &mut HandshakeContext,
        ) -> Result<Option<OpenRequest>, HandshakeError>,
    {
        let Phase::Handshake { handshake, .. } = &mut self.phase else {
            return;
        };
        let mut handshake_context = HandshakeContext {
            id: self.id,
            peer: &self.peer,
            output: &mut self.output,
            shard: context,
        };
        match step(handshake, &mut handshake_context) {
            Ok(None) => {}
            Ok(Some(request)) => self.open(request, context),
            Err(HandshakeError::Close(error)) => self.close_with_error(error, context),
            Err(HandshakeError::Drop(error)) => {
                tracing::info!(
                    target: "connection",
                    connection = %self.peer,
                    "connection refused: {}",
                    error.text
                );
                self.close_after_output(context);
            }
        }
    }

    /// Answers `connection.open`, the last step of the handshake.
    fn open(&mut self, request: OpenRequest, context: &mut ShardContext) {
        let open = match OpenConnection::open(self.id, &self.peer, request, context) {
            Ok(open) => open,
            Err(error) => {
                let method = MethodId::CONNECTION_OPEN;
                self.close_with_error(MethodError { error, method }, context);
                return;
            }
        };
        let login = open.login();
        let name = login
            .client_properties
            .get("connection_name")
            .and_then(Value::as_str);
        tracing::info!(
            target: "connection",
            connection = %self.peer,
            user = &*login.user,
            vhost = &*login.vhost,
            name,
            "connection opened"
        );
        context.server.churn.connections_opened.add(1);
        context.announce_connection("connection.created", open.session(), &self.peer, login);
        self.heartbeat.set_timeout(login.tuning.heartbeat_seconds);
        self.output.method(0, Method::ConnectionOpenOk);
        self.phase = Phase::Open(Box::new(open));
    }
}
