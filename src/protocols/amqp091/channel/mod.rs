//! One AMQP channel: the order of its frames, and the ways in which it ends.
//!
//! What its methods mean is up to the [`ClientChannel`] inside it. No rule about queues, exchanges
//! or permissions belongs here.

mod methods;
mod waits;

use std::mem;

use super::calls::CallingMethod;
use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Frame, FrameKind, Method, MethodId, ReplyCode};
use super::content_assembler::ContentAssembler;
use super::method_error::{MethodError, parse_method};
use crate::base::{ChannelId, Error, SteadyTime};
use crate::client::{Answer, ChannelReport, ClientChannel, ConnectionStatus};
use crate::message::{Deliveries, Event, Payload, Reply};

/// Give it frames only while it is not [busy](Self::is_busy), and events and outcomes at any time.
/// [`flush`](Self::flush) ends each batch. Drop it once it [`is_closed`](Self::is_closed).
///
/// The channel closes itself for an error that concerns only it. An error that one of its methods
/// returns ends the connection.
#[derive(Debug)]
pub(super) struct Channel {
    core: ClientChannel,
    state: State,
    /// The method that started the core's latest call.
    calling: CallingMethod,
}

#[derive(Debug)]
enum State {
    /// The next frame must be a method.
    Open,
    /// Between a `basic.publish` and the end of its body.
    Receiving(Box<ContentAssembler>),
    /// Holds the frame of a method that waits for the lease or a verdict, or behind publishes
    /// that do.
    Holding(Vec<u8>),
    /// Waits for its queues to take back what it held.
    Closing(CloseReply),
    /// The broker has sent `channel.close`, and discards frames until `close-ok`.
    Failed,
    Closed,
}

/// Whether the client waits for a `close-ok`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CloseReply {
    Expected,
    NotExpected,
}

impl Channel {
    pub(super) fn new(core: ClientChannel) -> Self {
        Self {
            core,
            state: State::Open,
            calling: CallingMethod::default(),
        }
    }

    #[inline]
    pub(super) fn id(&self) -> ChannelId {
        self.core.id()
    }

    /// Whether its next frame must wait.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.core.is_busy()
            || self.has_sliced_work()
            || matches!(self.state, State::Holding(_) | State::Closing(_))
            || self.core.awaits_verdict()
    }

    /// Whether it needs [`resume_sliced_work`](Self::resume_sliced_work) in the next turn.
    #[inline]
    pub(super) fn has_sliced_work(&self) -> bool {
        self.core.has_sliced_work()
    }

    pub(super) fn resume_sliced_work(
        &mut self,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        self.core
            .resume_sliced_work(&mut context.client, &mut context.writer)
            .or_else(|error| self.fail(MethodError::of(MethodId::BASIC_PUBLISH)(error), context))?;
        // The lease may have gone again since what waits behind a sliced publish began to wait.
        if self.awaits_lease() && !context.client.has_lease {
            context.client.start_lease_wait();
        }
        Ok(())
    }

    pub(super) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub(super) fn awaits_confirms(&self) -> bool {
        !matches!(self.state, State::Failed) && self.core.publisher.unconfirmed_count() > 0
    }

    pub(super) fn needs_window_update(&self) -> bool {
        self.core.subscriptions.needs_window_update()
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.core.next_timeout()
    }

    /// Handles a frame, and those that follow it in `input` if they complete a message or continue
    /// a run of publishes.
    #[inline]
    pub(super) fn handle_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        input: &mut &'a [u8],
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        debug_assert!(!self.is_busy());
        let result = match (&self.state, frame.kind) {
            (State::Open, FrameKind::Method) => {
                let method = parse_method(frame.payload)?;
                self.handle_method(method, input, context)
                    .map_err(MethodError::of(method.id()))
            }
            (State::Open, _) => {
                Err(AmqpError::new(ReplyCode::UnexpectedFrame, "expected a method frame").into())
            }
            (State::Receiving(_), _) => self
                .handle_content(frame, context)
                .map_err(MethodError::of(MethodId::BASIC_PUBLISH)),
            _ => {
                self.handle_frame_after_failure(frame, context);
                Ok(())
            }
        };
        result.or_else(|error| self.fail(error, context))
    }

    #[inline]
    pub(super) fn handle_deliveries(
        &mut self,
        consumer_serial: u32,
        deliveries: Deliveries,
        context: &mut ChannelContext,
    ) {
        self.core.subscriptions.handle_deliveries(
            consumer_serial,
            deliveries.iter(),
            &mut context.client,
            &mut context.writer,
        );
    }

    #[inline]
    pub(super) fn handle_event(
        &mut self,
        consumer_serial: u32,
        event: Event,
        payload: Payload,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let result = self.core.handle_event(
            consumer_serial,
            event,
            payload,
            &mut context.client,
            &mut context.writer,
        );
        match result {
            Ok(None) => {
                if matches!(event, Event::Reply(Reply::Released)) {
                    self.finish_closing(context);
                }
                Ok(())
            }
            Ok(Some(answer)) => {
                self.write_answer(&answer, context);
                Ok(())
            }
            Err(error) => self.fail_call(error, context),
        }
    }

    /// Takes the catalog's answer to the channel's command.
    pub(super) fn handle_command_result(
        &mut self,
        outcome: Result<(), Error>,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        match self
            .core
            .handle_command_result(outcome, &mut context.client)
        {
            Ok(None) => {}
            Ok(Some(answer)) => self.write_answer(&answer, context),
            Err(error) => self.fail_call(error, context)?,
        }
        Ok(())
    }

    pub(super) fn handle_timeout(
        &mut self,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        self.core
            .handle_timeout(&mut context.client, &mut context.writer)
            .map_err(MethodError::of(MethodId::NONE))
            .or_else(|error| self.fail(error, context))
    }

    /// Closes the channel if the client may no longer read a queue that it consumes, or that it has
    /// a get under way on.
    pub(super) fn review_access(
        &mut self,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        if let Err(error) = self.core.check_consumer_access(&context.client) {
            return self.fail(MethodError::of(MethodId::BASIC_CONSUME)(error), context);
        }
        if let Err(error) = self.core.check_get_access(&context.client) {
            return self.fail(MethodError::of(MethodId::BASIC_GET)(error), context);
        }
        Ok(())
    }

    /// Does what is best done once a batch: confirms, prefetch and counts.
    pub(super) fn flush(&mut self, context: &mut ChannelContext) {
        if !matches!(self.state, State::Failed | State::Closed) {
            self.write_confirms(context);
            self.core
                .subscriptions
                .flush(&mut context.client, &mut context.writer);
        }
        self.core.flush_counters(&mut context.client);
    }

    pub(super) fn update_windows(&mut self, context: &mut ChannelContext) {
        self.core.subscriptions.update_windows(&mut context.client);
    }

    pub(super) fn pause_consumers(&mut self, context: &mut ChannelContext) {
        self.core.subscriptions.pause(&mut context.client);
    }

    /// See [`ClientChannel::abandon_read_only_calls`].
    pub(super) fn abandon_read_only_calls(&mut self, context: &mut ChannelContext) {
        self.core.abandon_read_only_calls(&mut context.client);
    }

    /// See [`ClientChannel::withdraw_purge_or_delete`].
    pub(super) fn withdraw_change(&mut self, context: &mut ChannelContext) {
        self.core.withdraw_purge_or_delete(&mut context.client);
    }

    /// See [`ClientChannel::release_deliveries`].
    pub(super) fn release_deliveries(&mut self, context: &mut ChannelContext) {
        self.core
            .release_deliveries(&mut context.client, &mut context.writer);
    }

    /// Fails the channel of a client that is leaving, if it still waits for a call.
    pub(super) fn abandon_call(&mut self, context: &mut ChannelContext) -> Result<(), MethodError> {
        if !self.core.is_busy() {
            return Ok(());
        }
        let method = self.calling.id;
        let text = format!(
            "{method} was still unanswered when the channel had to close: \
             it may yet take effect, and what was sent after it is dropped"
        );
        self.fail(
            MethodError::new(ReplyCode::PreconditionFailed, method, text),
            context,
        )
    }

    /// Gives back all that the channel holds, and ends it once its queues have that.
    pub(super) fn close(&mut self, reply: CloseReply, context: &mut ChannelContext) {
        self.core
            .publisher
            .send_waiting_by_stale_routes(&mut context.client, &mut context.writer);
        self.shut_down(State::Closing(reply), context);
        self.finish_closing(context);
    }

    /// The bytes of its half-received message and its open transaction.
    pub(super) fn staged_bytes(&self) -> usize {
        let content_bytes = match &self.state {
            State::Receiving(assembler) => assembler.staged_bytes(),
            _ => 0,
        };
        content_bytes + self.core.staged_bytes()
    }

    /// `None` once it has begun to close.
    pub(super) fn report(&self, connection: ConnectionStatus) -> Option<ChannelReport> {
        match self.state {
            State::Open | State::Receiving(_) | State::Holding(_) => {
                Some(self.core.report(connection))
            }
            State::Closing(_) | State::Failed | State::Closed => None,
        }
    }

    /// The client may have sent anything before it saw the broker's close, its own close included.
    fn handle_frame_after_failure(&mut self, frame: Frame, context: &mut ChannelContext) {
        if frame.kind != FrameKind::Method {
            return;
        }
        match MethodId::peek(frame.payload) {
            Some(MethodId::CHANNEL_CLOSE) => self.write(Method::ChannelCloseOk, context),
            Some(MethodId::CHANNEL_CLOSE_OK) => self.state = State::Closed,
            _ => {}
        }
    }

    fn write(&self, method: Method, context: &mut ChannelContext) {
        context.writer.method(self.id().number, method);
    }

    fn write_answer(&self, answer: &Answer, context: &mut ChannelContext) {
        if let Some(reply) = self.calling.reply(answer) {
            self.write(reply, context);
        }
    }

    /// Writes the confirms that are due, one frame for each run of acks or of nacks.
    fn write_confirms(&mut self, context: &mut ChannelContext) {
        while let Some(confirm) = self.core.publisher.pop_confirm() {
            let delivery_tag = confirm.last;
            let multiple = confirm.count > 1;
            let method = if confirm.accepted {
                Method::BasicAck {
                    delivery_tag,
                    multiple,
                }
            } else {
                Method::BasicNack {
                    delivery_tag,
                    multiple,
                    requeue: false,
                }
            };
            self.write(method, context);
        }
    }

    #[cold]
    fn fail_call(&mut self, error: Error, context: &mut ChannelContext) -> Result<(), MethodError> {
        self.fail(MethodError::of(self.calling.id)(error), context)
    }

    /// Closes the channel for an error, or returns the error if it must close the connection.
    #[cold]
    fn fail(
        &mut self,
        error: MethodError,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        if error.error.code.closes_connection() {
            return Err(error);
        }
        tracing::info!(
            user = &**context.client.session.user(),
            vhost = &**context.client.session.vhost(),
            channel = self.id().number,
            "closing a channel: {}",
            error.error
        );
        // A client ignores the confirms that come after the close.
        self.write_confirms(context);
        error.report(self.id().number, context.writer.output);
        self.shut_down(State::Failed, context);
        Ok(())
    }

    /// Lets go of everything, and enters `next`.
    fn shut_down(&mut self, next: State, context: &mut ChannelContext) {
        if let State::Receiving(assembler) = mem::replace(&mut self.state, next) {
            context.client.session.staged_bytes -= assembler.staged_bytes();
        }
        self.core.close(&mut context.client, &mut context.writer);
    }

    /// `close-ok` waits for the queues, so that a client who has it finds its messages requeued.
    fn finish_closing(&mut self, context: &mut ChannelContext) {
        if let State::Closing(reply) = self.state
            && !self.core.subscriptions.awaits_releases()
        {
            if reply == CloseReply::Expected {
                self.write_confirms(context);
                self.write(Method::ChannelCloseOk, context);
            }
            self.state = State::Closed;
        }
    }
}
