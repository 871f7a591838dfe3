//! One channel: the order of its frames, the methods that it answers at once, and the ways in which it ends.

use std::mem;

use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Frame, FrameKind, Method, MethodId, ReplyCode};
use super::content_assembler::{ContentAssembler, take_content};
use super::deliveries::{Deliveries, SettledDelivery};
use super::lease::{may_overtake_publishes, needs_lease, no_lease};
use super::method_error::{MethodError, parse_method, take_frame};
use super::pending_method::{DESCRIBE_SERIAL, MethodHandler, PendingMethod, Progress};
use super::publisher::Publisher;
use super::topology::Topology;
use crate::auth::{Permission, Resource};
use crate::base::{ChannelId, Counter, LocalCounters, Permit, SteadyTime};
use crate::client::{ChannelReport, ConnectionStatus};
use crate::message::{Event, Message, Payload, Reply, Settlement};

#[derive(Debug)]
pub(crate) struct Channel {
    id: ChannelId,
    state: State,
    topology: Topology,
    publisher: Publisher,
    deliveries: Deliveries,
    /// The prefetch of consumers that start from now on.
    prefetch_count: u16,
    /// See [`stop_reading`](Self::stop_reading).
    has_stopped_reading: bool,
    tally: LocalCounters,
    _slots: [Permit; 2],
}

#[derive(Debug)]
enum State {
    Idle,
    Receiving(Box<ContentAssembler>),
    Calling {
        call: PendingMethod,
        method: MethodId,
        nowait: bool,
    },
    /// The frame of a method that waits for the lease, or for publishes that do.
    AwaitingLease(Vec<u8>),
    /// Waits for its queues to take back what it held. `answer` is whether the client waits for `close-ok`.
    Closing {
        answer: bool,
    },
    /// The broker has sent `channel.close`, and discards frames until `close-ok`.
    Failed,
    Closed,
}

impl Channel {
    pub(crate) fn new(id: ChannelId, slots: [Permit; 2]) -> Self {
        Self {
            id,
            state: State::Idle,
            topology: Topology::default(),
            publisher: Publisher::new(id),
            deliveries: Deliveries::new(id),
            prefetch_count: 0,
            has_stopped_reading: false,
            tally: LocalCounters::default(),
            _slots: slots,
        }
    }

    pub(crate) fn id(&self) -> ChannelId {
        self.id
    }

    /// Whether its next frame must wait.
    pub(crate) fn is_busy(&self) -> bool {
        matches!(
            self.state,
            State::Calling { .. } | State::AwaitingLease(_) | State::Closing { .. }
        )
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        self.publisher.awaits_lease()
            || matches!(self.state, State::AwaitingLease(_))
            || self.withheld_getter().is_some()
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub(crate) fn awaits_confirms(&self) -> bool {
        !matches!(self.state, State::Failed) && self.publisher.unconfirmed_count() > 0
    }

    pub(crate) fn needs_window_update(&self) -> bool {
        self.deliveries.needs_window_update()
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        let is_getting = self.awaited_getter().is_some();
        self.deliveries.next_timeout().filter(|_| !is_getting)
    }

    /// The holder whose get is under way.
    fn awaited_getter(&self) -> Option<u32> {
        match self.state {
            State::Calling {
                call: PendingMethod::Get { serial },
                ..
            } => Some(serial),
            _ => None,
        }
    }

    /// The same, if the queue has answered and the message waits for the lease.
    fn withheld_getter(&self) -> Option<u32> {
        self.awaited_getter()
            .filter(|&serial| self.deliveries.is_withholding(serial))
    }

    /// Handles a frame, and those that follow it in `input` if they complete a message. It must not be busy.
    /// An error that is returned ends the connection.
    #[inline]
    pub(crate) fn handle_frame(
        &mut self,
        frame: Frame,
        input: &mut &[u8],
        cx: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let result = match (&self.state, frame.kind) {
            (State::Idle, FrameKind::Method) => {
                let method = parse_method(frame.payload)?;
                self.handle_method(method, input, cx)
                    .map_err(MethodError::of(method.id()))
            }
            (State::Idle, _) => {
                Err(AmqpError::new(ReplyCode::UnexpectedFrame, "expected a method frame").into())
            }
            (State::Receiving(_), _) => self
                .receive(frame, cx)
                .map_err(MethodError::of(MethodId::BASIC_PUBLISH)),
            (_, kind) => {
                match MethodId::peek(frame.payload).filter(|_| kind == FrameKind::Method) {
                    Some(MethodId::CHANNEL_CLOSE) => {
                        cx.out.method(self.id.number, Method::ChannelCloseOk)
                    }
                    Some(MethodId::CHANNEL_CLOSE_OK) => self.state = State::Closed,
                    _ => {}
                }
                Ok(())
            }
        };
        result.or_else(|failure| self.fail(failure, cx))
    }

    #[inline]
    pub(crate) fn handle_event(
        &mut self,
        serial: u32,
        event: Event,
        payload: Payload,
        cx: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        match event {
            Event::Deliver(delivery) => self.deliveries.deliver(serial, delivery, payload, cx),
            Event::GetOk(delivery, remaining) if self.awaited_getter() == Some(serial) => {
                self.deliveries
                    .answer_get(serial, delivery, remaining, payload, cx);
                if !self.deliveries.is_withholding(serial) {
                    self.state = State::Idle;
                }
            }
            Event::GetOk(..) => cx.handle_stray_event(self.id, serial, event, payload.bytes),
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                self.publisher.handle_confirmed(first, count, accepted, cx);
                return self.resume(cx, |caller, call| caller.handle_confirmed(call));
            }
            Event::Reply(Reply::Released) => {
                cx.handle_stray_event(self.id, serial, event, &[]);
                self.deliveries.handle_released();
                self.finish_closing(cx);
            }
            Event::Reply(_) if self.has_stopped_reading && serial != 0 => {}
            Event::Reply(reply) => {
                return self.resume(cx, |caller, call| caller.handle_reply(call, reply));
            }
            Event::DeliveriesRequeued => {
                self.deliveries.handle_requeued(serial, cx);
                return self.resume(cx, |caller, call| caller.handle_lapsed(call, serial));
            }
            Event::ConsumerCancelled => {
                let tag = self.deliveries.unsubscribe(serial, cx);
                self.announce_cancel(serial, tag, cx);
            }
            news => self.deliveries.handle_consumer_event(serial, news, cx),
        }
        Ok(())
    }

    /// Takes the catalog's answer to the channel's command.
    pub(crate) fn handle_outcome(
        &mut self,
        outcome: Result<(), AmqpError>,
        cx: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        self.resume(cx, |caller, call| {
            outcome.and_then(|()| caller.handle_applied(call))
        })
    }

    /// Takes back the messages of consumers that have sat on one for too long.
    pub(crate) fn handle_timeout(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        if self.next_timeout().is_none() {
            return Ok(());
        }
        for overdue in self.deliveries.take_overdue(cx) {
            let (number, timeout_ms) = (self.id.number, overdue.timeout.as_millis());
            let text = format!(
                "delivery acknowledgement on channel {number} timed out after {timeout_ms} ms"
            );
            // Where a cancel cannot tell the client, or would let half of a transaction commit, the channel must go.
            if !overdue.is_subscribed
                || !cx.connection.consumer_cancel_notify
                || self.publisher.transaction().is_some()
            {
                return self.fail(
                    AmqpError::new(ReplyCode::PreconditionFailed, text).into(),
                    cx,
                );
            }
            let queue = self
                .deliveries
                .queue_name(overdue.serial)
                .map(|name| &**name);
            tracing::warn!(
                user = &*cx.connection.login.user,
                queue,
                "cancelling a consumer: {text}"
            );
            let tag = self.deliveries.release(overdue.serial, cx);
            self.announce_cancel(overdue.serial, tag, cx);
        }
        Ok(())
    }

    /// Closes the channel if the client may no longer read a queue that it consumes, or that it has
    /// a get under way on.
    pub(crate) fn review_access(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        self.check_reads(cx)
            .or_else(|failure| self.fail(failure, cx))
    }

    fn check_reads(&self, cx: &ChannelContext) -> Result<(), MethodError> {
        let check = |name| {
            cx.connection
                .access
                .check(Permission::Read, Resource::Queue(name))
        };
        for name in self.deliveries.consumed_queues() {
            if Some(name) != self.publisher.reply_address.as_ref() {
                check(name).map_err(MethodError::of(MethodId::BASIC_CONSUME))?;
            }
        }
        if let Some(serial) = self.awaited_getter()
            && let Some(name) = self.deliveries.queue_name(serial)
        {
            check(name).map_err(MethodError::of(MethodId::BASIC_GET))?;
        }
        Ok(())
    }

    /// Does what is best done once a batch: confirms, loans and counts.
    pub(crate) fn flush(&mut self, cx: &mut ChannelContext) {
        if !matches!(self.state, State::Failed | State::Closed) {
            self.publisher.write_confirms(cx);
            self.deliveries.send_withheld(cx);
            self.deliveries.rebalance(cx);
        }
        let mut fresh = mem::take(&mut self.publisher.tally);
        fresh.absorb(&mem::take(&mut self.deliveries.tally));
        self.tally.absorb(&fresh);
        cx.server.metrics.absorb(&fresh);
        if let Ok(vhost) = cx.vhost() {
            vhost.metrics.absorb(&fresh);
        }
    }

    pub(crate) fn update_windows(&mut self, cx: &mut ChannelContext) {
        self.deliveries.update_windows(cx);
    }

    /// Goes on with what waited for the lease, or refuses it if there is still none.
    pub(crate) fn end_lease_wait(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        if let Err(error) = self.publisher.end_lease_wait(cx) {
            return self.fail(MethodError::of(MethodId::BASIC_PUBLISH)(error), cx);
        }
        if let Some(serial) = self.withheld_getter() {
            if !cx.has_lease {
                let error = no_lease("basic.get was not carried out");
                return Err(MethodError::of(MethodId::BASIC_GET)(error));
            }
            self.deliveries.send_withheld_get(serial, cx);
            self.state = State::Idle;
        }
        let State::AwaitingLease(bytes) = &mut self.state else {
            return Ok(());
        };
        let bytes = mem::take(bytes);
        self.state = State::Idle;
        let mut rest = &bytes[..];
        let Some(frame) = take_frame(&mut rest, 0)? else {
            return Ok(());
        };
        let method = parse_method(frame.payload)?;
        if !cx.has_lease && needs_lease(&method, &self.topology, cx.vhost()?) {
            let error = no_lease(&format!("{} was not carried out", method.id()));
            return Err(MethodError::of(method.id())(error));
        }
        self.handle_frame(frame, &mut rest, cx)
    }

    pub(crate) fn pause_consumers(&mut self, cx: &mut ChannelContext) {
        self.deliveries.pause(cx);
    }

    /// Gives up the get, consume, cancel or request for counts that is under way, and passes over
    /// later ones. Their answers are of no use to a client that is leaving.
    pub(crate) fn stop_reading(&mut self, cx: &mut ChannelContext) {
        self.has_stopped_reading = true;
        match &self.state {
            State::Calling { call, .. } => match call {
                PendingMethod::Get { .. }
                | PendingMethod::Consume { .. }
                | PendingMethod::Cancel { .. } => {}
                PendingMethod::Describe { name, queue, .. } => {
                    self.topology.last_declared = Some(name.clone());
                    self.deliveries.withdraw(DESCRIBE_SERIAL, *queue, cx);
                }
                _ => return,
            },
            _ => return,
        }
        self.state = State::Idle;
    }

    /// Makes sure that a purge or a delete that has not reached its queue never does. The call
    /// still gets its answer.
    pub(crate) fn withdraw_change(&mut self, cx: &mut ChannelContext) {
        if let State::Calling {
            call: PendingMethod::Purge(_, queue) | PendingMethod::Delete(_, queue),
            ..
        } = self.state
        {
            self.deliveries.withdraw(0, queue, cx);
        }
    }

    /// Ends the consumers, and gives back all that the channel holds. It must have stopped reading.
    pub(crate) fn release_deliveries(&mut self, cx: &mut ChannelContext) {
        debug_assert!(self.has_stopped_reading);
        self.deliveries.release_all(cx);
    }

    /// Fails the channel of a client that is leaving, if it still waits for a call.
    pub(crate) fn abandon_call(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        let State::Calling { method, .. } = self.state else {
            return Ok(());
        };
        let text = format!(
            "{method} was still unanswered when the channel had to close: \
             it may yet take effect, and what was sent after it is dropped"
        );
        self.fail(
            MethodError::new(ReplyCode::PreconditionFailed, method, text),
            cx,
        )
    }

    /// Gives back all that the channel holds, and ends it once its queues have that.
    pub(crate) fn close(&mut self, answer: bool, cx: &mut ChannelContext) {
        self.publisher.salvage_waiting(cx);
        self.enter(State::Closing { answer }, cx);
        self.finish_closing(cx);
    }

    /// The bytes of its half-received message and its open transaction.
    pub(crate) fn staged_bytes(&self) -> usize {
        let incoming = match &self.state {
            State::Receiving(incoming) => incoming.staged_bytes(),
            _ => 0,
        };
        let transaction = self.publisher.transaction();
        incoming + transaction.map_or(0, |transaction| transaction.staged_bytes())
    }

    pub(crate) fn report(&self, connection: ConnectionStatus) -> Option<ChannelReport> {
        let transaction = self.publisher.transaction();
        let is_held_back =
            connection == ConnectionStatus::Flow && self.tally.get(Counter::Published) > 0;
        (!matches!(
            self.state,
            State::Closing { .. } | State::Failed | State::Closed
        ))
        .then(|| ChannelReport {
            number: self.id.number,
            state: if is_held_back {
                ConnectionStatus::Flow
            } else {
                ConnectionStatus::Running
            },
            confirming: self.publisher.is_confirming(),
            transactional: transaction.is_some(),
            prefetch_count: self.prefetch_count,
            shared_prefetch_count: self.deliveries.shared_prefetch(),
            unacked_count: self.deliveries.unacked_count(),
            unconfirmed_count: self.publisher.unconfirmed_count(),
            uncommitted_message_count: transaction
                .map_or(0, |transaction| transaction.message_count()),
            uncommitted_ack_count: transaction
                .map_or(0, |transaction| transaction.settlements.len()),
            tally: self.tally,
            consumers: self.deliveries.report(),
        })
    }

    #[inline(always)]
    fn handle_method(
        &mut self,
        method: Method,
        input: &mut &[u8],
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        match method {
            Method::BasicPublish {
                exchange,
                routing_key,
                mandatory,
                immediate: false,
            } => {
                let (frame_max, max_bytes) = (
                    cx.connection.login.tuning.frame_max,
                    cx.server.amqp.max_message_bytes,
                );
                if let Some((properties, body)) =
                    take_content(input, self.id.number, frame_max, max_bytes)
                {
                    let message = Message {
                        exchange,
                        routing_key,
                        properties,
                        body,
                        ..Message::default()
                    };
                    return self.publisher.publish(message, mandatory, cx);
                }
                self.state = State::Receiving(
                    ContentAssembler::new(exchange, routing_key, mandatory).into(),
                );
                Ok(())
            }
            Method::BasicAck {
                delivery_tag,
                multiple,
            } => self.settle(delivery_tag, multiple, Settlement::Acked, cx),
            _ => self.handle_rare_method(method, cx),
        }
    }

    fn handle_rare_method(
        &mut self,
        method: Method,
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        if self.must_await_lease(&method, cx)? {
            self.await_lease(method, cx);
            return Ok(());
        }
        let not_implemented = |what: &str| Err(AmqpError::new(ReplyCode::NotImplemented, what));
        let requeue_as = |requeue, outcome| {
            if requeue {
                outcome
            } else {
                Settlement::Rejected
            }
        };
        let reply = match method {
            Method::BasicPublish { .. } => return not_implemented("immediate=true"),
            Method::BasicNack {
                delivery_tag,
                multiple,
                requeue,
            } => {
                return self.settle(
                    delivery_tag,
                    multiple,
                    requeue_as(requeue, Settlement::Requeued),
                    cx,
                );
            }
            Method::BasicReject {
                delivery_tag,
                requeue,
            } => {
                return self.settle(
                    delivery_tag,
                    false,
                    requeue_as(requeue, Settlement::RequeuedAsFailed),
                    cx,
                );
            }
            Method::BasicRecover { requeue: false }
            | Method::BasicRecoverAsync { requeue: false } => {
                return not_implemented("requeue=false");
            }
            Method::BasicRecover { .. } | Method::BasicRecoverAsync { .. } => {
                self.deliveries
                    .resolve(0, true, Settlement::Requeued, |deliveries, one| {
                        _ = deliveries.settle(one, cx)
                    })?;
                matches!(method, Method::BasicRecover { .. }).then_some(Method::BasicRecoverOk)
            }
            Method::BasicQos {
                prefetch_size: 0,
                prefetch_count,
                global,
            } => {
                self.deliveries
                    .set_shared_prefetch(if global { prefetch_count } else { 0 }, cx);
                self.prefetch_count = if global {
                    self.prefetch_count
                } else {
                    prefetch_count
                };
                Some(Method::BasicQosOk)
            }
            Method::BasicQos { .. } => return not_implemented("prefetch_size other than 0"),
            Method::BasicCancelOk { .. } => None,
            Method::ConfirmSelect { nowait } => {
                self.publisher.select_confirms()?;
                (!nowait).then_some(Method::ConfirmSelectOk)
            }
            Method::TxSelect => self
                .publisher
                .select_transactions()
                .map(|()| Some(Method::TxSelectOk))?,
            Method::TxRollback => {
                let settlements = self.publisher.take_transaction(cx)?.settlements;
                settlements
                    .into_iter()
                    .for_each(|settlement| self.deliveries.reinstate(settlement, cx.now));
                Some(Method::TxRollbackOk)
            }
            Method::ChannelFlow { active: true } => Some(Method::ChannelFlowOk { active: true }),
            Method::ChannelFlow { active: false } => return not_implemented("active=false"),
            Method::ChannelOpen => {
                return Err(AmqpError::new(
                    ReplyCode::ChannelError,
                    "second 'channel.open' seen",
                ));
            }
            Method::ChannelClose { .. } => {
                self.close(true, cx);
                None
            }
            Method::AccessRequest { .. } => Some(Method::AccessRequestOk { ticket: 1 }),
            _ => {
                let prefetch_count = self.prefetch_count;
                return self.call(method.id(), false, cx, |caller| {
                    caller.start(method, prefetch_count)
                });
            }
        };
        reply
            .into_iter()
            .for_each(|reply| cx.out.method(self.id.number, reply));
        Ok(())
    }

    fn must_await_lease(
        &self,
        method: &Method,
        cx: &mut ChannelContext,
    ) -> Result<bool, AmqpError> {
        if self.publisher.awaits_lease() && !may_overtake_publishes(method) {
            return Ok(true);
        }
        Ok(!cx.has_lease && needs_lease(method, &self.topology, cx.vhost()?))
    }

    #[cold]
    fn await_lease(&mut self, method: Method, cx: &mut ChannelContext) {
        if matches!(method, Method::ChannelClose { .. }) {
            self.pause_consumers(cx);
        }
        let mut frame = Vec::new();
        method.write(self.id.number, &mut frame);
        self.state = State::AwaitingLease(frame);
        cx.start_lease_wait();
    }

    #[inline]
    fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: Settlement,
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        let mut transaction = self.publisher.transaction_mut();
        self.deliveries.resolve(
            tag,
            multiple,
            outcome,
            |deliveries, settlement: SettledDelivery| match &mut transaction {
                Some(transaction) => transaction.settlements.push(settlement),
                None => _ = deliveries.settle(settlement, cx),
            },
        )
    }

    fn receive(&mut self, frame: Frame, cx: &mut ChannelContext) -> Result<(), AmqpError> {
        let State::Receiving(mut incoming) = mem::replace(&mut self.state, State::Idle) else {
            return Ok(());
        };
        cx.connection.staged_bytes -= incoming.staged_bytes();
        incoming.add(frame, cx.server.amqp.max_message_bytes)?;
        if let Some(message) = incoming.message() {
            return self.publisher.publish(message, incoming.mandatory, cx);
        }
        cx.connection.staged_bytes += incoming.staged_bytes();
        self.state = State::Receiving(incoming);
        Ok(())
    }

    /// Takes a step of a call, and waits if it is not the last.
    fn call(
        &mut self,
        method: MethodId,
        nowait: bool,
        cx: &mut ChannelContext,
        step: impl FnOnce(&mut MethodHandler) -> Progress,
    ) -> Result<(), AmqpError> {
        let Self {
            id,
            topology,
            publisher,
            deliveries,
            has_stopped_reading,
            ..
        } = self;
        let mut caller = MethodHandler {
            id: *id,
            has_stopped_reading: *has_stopped_reading,
            nowait,
            topology,
            publisher,
            deliveries,
            cx,
        };
        if let Some(call) = step(&mut caller)? {
            self.state = State::Calling {
                call,
                method,
                nowait: caller.nowait,
            };
        }
        Ok(())
    }

    /// Takes the next step of the call that is under way. An answer that comes after the channel failed is dropped.
    fn resume(
        &mut self,
        cx: &mut ChannelContext,
        step: impl FnOnce(&mut MethodHandler, PendingMethod) -> Progress,
    ) -> Result<(), MethodError> {
        match mem::replace(&mut self.state, State::Idle) {
            State::Calling {
                call,
                method,
                nowait,
            } => self
                .call(method, nowait, cx, |caller| step(caller, call))
                .or_else(|error| self.fail(MethodError { error, method }, cx)),
            other => {
                self.state = other;
                Ok(())
            }
        }
    }

    /// Tells the client that the broker has cancelled a consumer, unless the client is doing so itself.
    fn announce_cancel(&self, serial: u32, tag: Option<Box<[u8]>>, cx: &mut ChannelContext) {
        let is_cancelling = matches!(self.state, State::Calling { call: PendingMethod::Cancel { serial: other, .. }, .. } if other == serial);
        if let Some(tag) = tag.filter(|_| cx.connection.consumer_cancel_notify && !is_cancelling) {
            cx.out.method(
                self.id.number,
                Method::BasicCancel {
                    consumer_tag: &tag,
                    nowait: true,
                },
            );
        }
    }

    /// Closes the channel for an error, or hands the error on if it must close the connection.
    #[cold]
    fn fail(&mut self, failure: MethodError, cx: &mut ChannelContext) -> Result<(), MethodError> {
        if failure.error.code.closes_connection() {
            return Err(failure);
        }
        let (user, vhost) = (&*cx.connection.login.user, &*cx.connection.login.vhost);
        tracing::info!(
            user,
            vhost,
            channel = self.id.number,
            "closing a channel: {}",
            failure.error
        );
        self.publisher.write_confirms(cx);
        failure.report(self.id.number, cx.out);
        self.enter(State::Failed, cx);
        Ok(())
    }

    /// Lets go of everything, on the way to an end.
    fn enter(&mut self, end: State, cx: &mut ChannelContext) {
        self.withdraw_change(cx);
        self.stop_reading(cx);
        self.publisher.drop_waiting(cx);
        if let State::Receiving(incoming) = mem::replace(&mut self.state, end) {
            cx.connection.staged_bytes -= incoming.staged_bytes();
        }
        // Without a transaction there is none to drop.
        _ = self.publisher.take_transaction(cx);
        self.deliveries.release_all(cx);
        self.deliveries.forget_delivery_tags();
    }

    fn finish_closing(&mut self, cx: &mut ChannelContext) {
        if let State::Closing { answer } = self.state
            && !self.deliveries.awaits_releases()
        {
            if answer {
                self.publisher.write_confirms(cx);
                cx.out.method(self.id.number, Method::ChannelCloseOk);
            }
            self.state = State::Closed;
        }
    }
}
