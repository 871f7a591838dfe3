//! Holds a method back while the node has no lease, or while a backend decides its permission.
//! `client::lease` says which methods need the lease, and why.

use std::mem;

use super::{Channel, State};
use crate::base::Error;
use crate::client::no_lease;
use crate::protocols::amqp091::calls::to_call;
use crate::protocols::amqp091::channel_context::ChannelContext;
use crate::protocols::amqp091::codec::{Method, MethodId};
use crate::protocols::amqp091::method_error::{MethodError, parse_method, take_frame};

impl Channel {
    /// What has waited for a verdict counts as waiting for the lease once the verdict has come.
    pub(in crate::protocols::amqp091) fn awaits_lease(&self) -> bool {
        let has_work_waiting = self.core.publisher.has_waiting()
            || self.core.is_withholding_get()
            || matches!(self.state, State::Holding(_));
        has_work_waiting && !self.core.awaits_verdict()
    }

    /// The flush that follows goes on with what has waited.
    pub(in crate::protocols::amqp091) fn handle_verdict(
        &mut self,
        is_allowed: bool,
        context: &mut ChannelContext,
    ) {
        self.core.handle_verdict(is_allowed, &mut context.client);
    }

    /// Goes on with what waited for the lease, or refuses it if there is still none.
    pub(in crate::protocols::amqp091) fn end_lease_wait(
        &mut self,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let publisher = &mut self.core.publisher;
        if let Err(error) = publisher.resume_waiting(&mut context.client, &mut context.writer) {
            return self.fail(MethodError::of(MethodId::BASIC_PUBLISH)(error), context);
        }
        if self.has_sliced_work() || self.core.awaits_verdict() {
            return Ok(());
        }
        if self.core.is_withholding_get() {
            if !context.client.has_lease {
                return Err(not_carried_out(MethodId::BASIC_GET));
            }
            self.core
                .send_withheld_get(&mut context.client, &mut context.writer);
        }
        self.resume_held_method(context)
    }

    pub(super) fn must_await_lease(
        &self,
        method: Method,
        context: &mut ChannelContext,
    ) -> Result<bool, Error> {
        if self.core.publisher.has_waiting() && !may_overtake_publishes(&method) {
            return Ok(true);
        }
        if context.client.has_lease {
            return Ok(false);
        }
        match to_call(method) {
            Some(call) => self.core.must_await_lease(&call, &mut context.client),
            None => Ok(false),
        }
    }

    #[cold]
    pub(super) fn await_lease(&mut self, method: Method, context: &mut ChannelContext) {
        if matches!(method, Method::ChannelClose { .. }) {
            self.pause_consumers(context);
        }
        self.hold(method);
        context.client.start_lease_wait();
    }

    /// The method borrows from the input, so it is kept as a frame of its own.
    #[cold]
    pub(super) fn hold(&mut self, method: Method) {
        let mut frame = Vec::new();
        method.write(self.id().number, &mut frame);
        self.state = State::Holding(frame);
    }

    fn resume_held_method(&mut self, context: &mut ChannelContext) -> Result<(), MethodError> {
        debug_assert!(!self.core.publisher.has_waiting());
        let State::Holding(bytes) = &mut self.state else {
            return Ok(());
        };
        let bytes = mem::take(bytes);
        self.state = State::Open;
        let mut rest = &bytes[..];
        let Some(frame) = take_frame(&mut rest, 0)? else {
            return Ok(());
        };
        let method = parse_method(frame.payload)?;
        let still_needs_lease = self
            .must_await_lease(method, context)
            .map_err(MethodError::of(MethodId::NONE))?;
        if still_needs_lease {
            return Err(not_carried_out(method.id()));
        }
        self.handle_frame(frame, &mut rest, context)
    }
}

/// Whether `method` may be carried out ahead of earlier publishes that wait for the lease. Those
/// that only concern consumers may, so that a client can go on draining its queues.
fn may_overtake_publishes(method: &Method) -> bool {
    matches!(
        method,
        Method::BasicNack { .. }
            | Method::BasicReject { .. }
            | Method::BasicRecover { .. }
            | Method::BasicRecoverAsync { .. }
            | Method::BasicQos { .. }
            | Method::BasicConsume { .. }
            | Method::BasicCancel { .. }
            | Method::BasicCancelOk { .. }
    )
}

fn not_carried_out(method: MethodId) -> MethodError {
    MethodError::of(method)(no_lease(&format!("{method} was not carried out")))
}
