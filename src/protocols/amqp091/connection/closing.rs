//! The ways in which a connection ends. Each has a deadline, so that no client can keep a closing
//! connection alive.
//!
//! | Cause | The client is sent | Next phase |
//! |---|---|---|
//! | It sends `connection.close` | `close-ok`, once its channels have closed | `Closing` |
//! | It breaks a rule, or the broker closes it | `connection.close` | `Closing` |
//! | Its handshake takes too long | `connection.close`, if it has sent its header | `Closed` |
//! | It misses its heartbeats, or hangs up | Nothing | `Closed` |

use std::mem;
use std::time::Duration;

use super::{ClientState, Connection, Phase};
use crate::base::SteadyTime;
use crate::client::{ShardContext, undelivered};
use crate::net::{CloseReason, Protocol};
use crate::protocols::amqp091::codec::{
    AmqpError, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode,
};
use crate::protocols::amqp091::method_error::{MethodError, take_frame};

/// How long the client of a closing connection may take to answer, or to read what is left for it.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) fn error_for(reason: CloseReason) -> AmqpError {
    match reason {
        CloseReason::Forced(text) => AmqpError::new(ReplyCode::ConnectionForced, text),
        CloseReason::Evicted(text) => AmqpError::new(ReplyCode::ResourceError, text),
    }
}

impl Connection {
    /// Releases all that the connection holds, and sends `connection.close`. It does nothing if the
    /// connection is already closing.
    #[cold]
    pub(super) fn close_with_error(&mut self, error: MethodError, context: &mut ShardContext) {
        let has_sent_header = self.traffic.counts.received_bytes >= PROTOCOL_HEADER.len() as u64;
        match &self.phase {
            Phase::Closing { .. } | Phase::Closed { .. } => return,
            // A client that has not yet named its protocol may not understand a frame.
            Phase::Handshake { .. } if !has_sent_header => self.close_after_output(context),
            Phase::Handshake { .. } | Phase::Open(_) => {
                let deadline = context.now.steady + CLOSE_TIMEOUT;
                self.release_and_enter(Phase::Closing { deadline }, context);
                error.report(0, &mut self.output);
            }
        }
        tracing::warn!(
            target: "connection",
            connection = %self.peer,
            "closing a connection: {}",
            error.error
        );
    }

    /// Closes the socket once the output is written, without waiting for an answer.
    pub(super) fn close_after_output(&mut self, context: &ShardContext) {
        debug_assert!(self.as_open().is_none());
        let deadline = context.now.steady + CLOSE_TIMEOUT;
        self.phase = Phase::Closed { deadline };
    }

    /// Closes the socket without writing any more to it.
    pub(super) fn close_at_once(&mut self, context: &mut ShardContext) {
        let deadline = context.now.steady;
        self.release_and_enter(Phase::Closed { deadline }, context);
        self.discard_output(context);
    }

    pub(super) fn time_out_handshake(&mut self, context: &mut ShardContext) {
        let timeout_ms = context.server.amqp.handshake_timeout.as_millis();
        let text = format!("the handshake was not finished within {timeout_ms} ms");
        self.close(CloseReason::Forced(&text), context);
        self.close_after_output(context);
    }

    /// Ends a connection that its client has closed or left, once its channels have finished.
    pub(super) fn finish_client_close(&mut self, context: &mut ShardContext) {
        tracing::info!(target: "connection", connection = %self.peer, "connection closed");
        // The client is left to hang up, because lapin takes an end of file right behind `close-ok`
        // for a failure.
        let deadline = context.now.steady + CLOSE_TIMEOUT;
        self.release_and_enter(Phase::Closing { deadline }, context);
    }

    /// Ends a handshake or a close whose client has gone. An open connection goes on, because it
    /// may have input left to carry out.
    pub(super) fn stop_waiting_for_client(&mut self, context: &ShardContext) {
        if self.as_open().is_none() {
            let deadline = context.now.steady;
            self.phase = Phase::Closed { deadline };
        }
    }

    /// Starts to close the channels of a client that has gone, once no more of its input is usable.
    ///
    /// A publish that an alarm has blocked is dropped, and so is all input behind it. An ack there
    /// may be for a message whose result was that publish, and carrying it out would lose both.
    pub(super) fn end_input_if_exhausted(&mut self) {
        let has_handled_all = self.client == ClientState::EndOfInput && !self.has_backlog;
        if let Phase::Open(open) = &mut self.phase
            && (has_handled_all || open.is_blocked())
        {
            open.handle_end_of_input();
        }
    }

    /// Discards frames until `connection.close-ok`, or a `connection.close` that has crossed ours.
    pub(super) fn parse_while_closing(
        &mut self,
        input: &mut &[u8],
        deadline: SteadyTime,
        frame_max: u32,
    ) {
        loop {
            let frame = match take_frame(input, frame_max) {
                Ok(Some(frame)) => frame,
                Ok(None) => return,
                // There is no telling where the next frame starts, but the next read may well
                // begin with one.
                Err(_) => break,
            };
            if frame.kind != FrameKind::Method || frame.channel != 0 {
                continue;
            }
            match MethodId::peek(frame.payload) {
                Some(MethodId::CONNECTION_CLOSE) => {
                    self.output.method(0, Method::ConnectionCloseOk);
                }
                Some(MethodId::CONNECTION_CLOSE_OK) => {}
                _ => continue,
            }
            self.phase = Phase::Closed { deadline };
            break;
        }
        *input = &[];
    }

    /// Drops the output, and requeues the no-ack messages in it, since those have no other copy.
    pub(super) fn discard_output(&mut self, context: &mut ShardContext) {
        self.output
            .discard(|queue, message| undelivered::requeue(queue, message, &mut context.outbox));
    }

    /// Moves to `next`. An open connection first releases its consumers, messages and queues.
    fn release_and_enter(&mut self, next: Phase, context: &mut ShardContext) {
        if let Phase::Open(mut open) = mem::replace(&mut self.phase, next) {
            open.abort(&mut self.output, context);
            context.server.churn.connections_closed.add(1);
            context.announce_connection(
                "connection.closed",
                open.session(),
                &self.peer,
                open.login(),
            );
        }
    }
}
