//! Runs a channel's calls, one at a time. The steps of those on the topology are in
//! `client::topology`, and those of a commit in `commit`.

use super::ClientChannel;
use crate::base::{Error, ErrorKind, Name};
use crate::catalog::{Command, QueueDef};
use crate::client::call::{PendingCall, Progress};
use crate::client::lease::needs_lease;
use crate::client::publisher::REPLY_TO;
use crate::client::subscriptions::NewConsumer;
use crate::client::topology::end_refused_call;
use crate::client::{Answer, Call, ClientContext, ConsumeRequest, Sink};
use crate::message::{Delivery, Event, Payload, QueueRequest, Reply};

impl ClientChannel {
    /// Whether `call` may not be started now, because its answer could rest on an outdated catalog.
    /// The protocol keeps the call, starts the context's lease wait, and asks again after it.
    pub(crate) fn must_await_lease(
        &self,
        call: &Call,
        context: &mut ClientContext,
    ) -> Result<bool, Error> {
        Ok(!context.has_lease && needs_lease(call, &self.topology, context.vhost()?))
    }

    /// Starts a call, and returns its answer if that needs no wait. The channel must not be busy.
    ///
    /// If it fails as undecided, nothing has been done and a backend is being asked. The protocol
    /// keeps the call, and starts it again after [`handle_verdict`](Self::handle_verdict).
    pub(crate) fn start_call(
        &mut self,
        call: Call,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Option<Answer>, Error> {
        self.topology.verdicts.begin_operation(context.now);
        let result = self.try_call(call, context, sink);
        if result.as_ref().is_err_and(Error::is_undecided) {
            context.send_inquiry(self.id, &mut self.topology.verdicts);
        }
        result
    }

    /// Whether a call or a publish waits for a backend. The protocol must hold back the client's
    /// later requests, and must not end a lease wait.
    #[inline]
    pub(crate) fn awaits_verdict(&self) -> bool {
        self.topology.verdicts.is_awaiting_answer() || self.publisher.verdicts.is_awaiting_answer()
    }

    /// Takes the backend's answer. Publishes that waited for it go on as after a lease wait.
    pub(crate) fn handle_verdict(&mut self, is_allowed: bool, context: &mut ClientContext) {
        self.topology.verdicts.record(is_allowed);
        self.publisher.verdicts.record(is_allowed);
        if !context.has_lease {
            context.start_lease_wait();
        }
    }

    fn try_call(
        &mut self,
        call: Call,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Option<Answer>, Error> {
        debug_assert!(!self.is_busy());
        let is_leaving = self.skips_read_only_calls || context.session.has_hung_up;
        let progress = match call {
            Call::Consume(_) | Call::Get { .. } if is_leaving => Progress::Skipped,
            Call::Cancel { .. } if self.skips_read_only_calls => Progress::Skipped,
            Call::DeclareExchange(declaration) => {
                self.topology.declare_exchange(declaration, context)?
            }
            Call::CheckExchange { name } => self.topology.check_exchange(name, context)?,
            Call::DeleteExchange { name, if_unused } => {
                self.topology.delete_exchange(name, if_unused, context)?
            }
            Call::Bind(binding) => self.topology.bind(binding, context)?,
            Call::Unbind(binding) => self.topology.unbind(binding, context)?,
            Call::DeclareQueue(declaration) => self.topology.declare_queue(declaration, context)?,
            Call::PurgeQueue { name } => self.topology.purge_queue(name, context)?,
            Call::DeleteQueue {
                name,
                if_unused,
                if_empty,
            } => {
                let request = QueueRequest::Delete {
                    if_unused,
                    if_empty,
                };
                self.topology.delete_queue(name, request, context)?
            }
            Call::Consume(request) => self.start_consume(request, context)?,
            Call::Cancel { consumer_tag } => self.start_cancel(consumer_tag, context),
            Call::Get { queue, no_ack } => {
                let queue = self.topology.readable_queue(queue, context)?;
                let serial = self.subscriptions.start_get(queue, no_ack, context);
                Progress::Waiting(PendingCall::Get { serial })
            }
            Call::Commit => self.start_commit(context, sink)?,
        };
        Ok(self.store_pending_or_answer(progress))
    }

    /// Takes the catalog's answer to the pending call's command. An outcome that comes after the
    /// channel has closed is dropped.
    pub(crate) fn handle_command_result(
        &mut self,
        outcome: Result<(), Error>,
        context: &mut ClientContext,
    ) -> Result<Option<Answer>, Error> {
        let Some(call) = self.pending_call.take() else {
            return Ok(None);
        };
        outcome?;
        let progress = match call {
            PendingCall::Topology(call) => self.topology.handle_command_succeeded(call, context)?,
            PendingCall::DeclareReplyQueue { .. } if self.skips_read_only_calls => {
                Progress::Skipped
            }
            PendingCall::DeclareReplyQueue { name, consumer } => {
                let queue = context.vhost()?.find_queue(&name)?;
                self.publisher.reply_queue = Some(name);
                self.subscribe(queue, *consumer, context)?
            }
            PendingCall::Consume { .. }
            | PendingCall::Cancel { .. }
            | PendingCall::Get { .. }
            | PendingCall::Commit(_) => Progress::Waiting(call),
        };
        Ok(self.store_pending_or_answer(progress))
    }

    /// Whether a queue has answered the pending get with a message that waits for the lease.
    pub(crate) fn is_withholding_get(&self) -> bool {
        self.awaited_getter()
            .is_some_and(|serial| self.subscriptions.is_withholding(serial))
    }

    /// Ends the get whose message was withheld. The lease must be back.
    pub(crate) fn send_withheld_get(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        if let Some(serial) = self.awaited_getter() {
            self.subscriptions.send_withheld_get(serial, context, sink);
            self.pending_call = None;
        }
    }

    /// The serial of the getter whose get is under way.
    pub(super) fn awaited_getter(&self) -> Option<u32> {
        match self.pending_call {
            Some(PendingCall::Get { serial }) => Some(serial),
            _ => None,
        }
    }

    pub(super) fn handle_get_ok(
        &mut self,
        serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        if self.awaited_getter() != Some(serial) {
            let event = Event::GetOk(delivery, remaining_count);
            return context.handle_stray_event(self.id, serial, event, payload.bytes);
        }
        self.subscriptions
            .handle_get_ok(serial, delivery, remaining_count, payload, context, sink);
        if !self.subscriptions.is_withholding(serial) {
            self.pending_call = None;
        }
    }

    /// Takes a queue's reply to the pending call. One that comes after the channel has closed is
    /// dropped.
    pub(super) fn handle_reply(
        &mut self,
        reply: Reply,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Option<Answer>, Error> {
        let Some(call) = self.pending_call.take() else {
            return Ok(None);
        };
        let progress = match call {
            PendingCall::Topology(call) => self.topology.handle_reply(call, reply, context)?,
            PendingCall::Consume { tag, .. } if reply == Reply::Done => {
                Progress::Answered(Answer::Subscribed { consumer_tag: tag })
            }
            PendingCall::Get { serial } if reply == Reply::Empty => {
                self.subscriptions.handle_get_empty(serial);
                Progress::Answered(Answer::QueueEmpty)
            }
            PendingCall::Consume { serial, .. } | PendingCall::Get { serial } => {
                let queue = self.subscriptions.queue_name(serial);
                end_refused_call(queue.map_or("", |name| name), reply, context)?
            }
            PendingCall::Cancel { serial, tag } => {
                if self.subscriptions.queue_name(serial) == self.publisher.reply_queue.as_ref() {
                    self.publisher.reply_queue = None;
                }
                self.subscriptions.unsubscribe(serial, context, sink);
                Progress::Answered(Answer::Cancelled { consumer_tag: tag })
            }
            PendingCall::Commit(commit) => self.handle_synced(commit)?,
            PendingCall::DeclareReplyQueue { .. } => Progress::Waiting(call),
        };
        Ok(self.store_pending_or_answer(progress))
    }

    /// Keeps a call that must wait, and returns the answer of one that has ended.
    pub(super) fn store_pending_or_answer(&mut self, progress: Progress) -> Option<Answer> {
        match progress {
            Progress::Answered(answer) => Some(answer),
            Progress::Waiting(call) => {
                self.pending_call = Some(call);
                None
            }
            Progress::Skipped => None,
        }
    }

    fn start_consume(
        &mut self,
        request: ConsumeRequest,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let consumer = self.subscriptions.prepare_consumer(request, context)?;
        if request.queue == REPLY_TO {
            return self.declare_reply_queue(consumer, context);
        }
        let queue = self.topology.readable_queue(request.queue, context)?;
        self.subscribe(queue, consumer, context)
    }

    /// Starts direct reply-to: the channel gets a queue of its own, which `consumer` then consumes.
    fn declare_reply_queue(
        &mut self,
        consumer: NewConsumer,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        if self.publisher.reply_queue.is_some() {
            let text = "reply consumer already set";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        if !consumer.options.no_ack {
            let text = "reply consumer cannot acknowledge";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        let name: Name = context.generate_name(&format!("{REPLY_TO}.")).into();
        let command = Command::DeclareReplyQueue {
            vhost: context.session.vhost().clone(),
            name: name.clone(),
            owner: context.session.id,
        };
        context.session.owns_queues = true;
        context.submit(self.id, command);
        Ok(Progress::Waiting(PendingCall::DeclareReplyQueue {
            name,
            consumer: Box::new(consumer),
        }))
    }

    fn subscribe(
        &mut self,
        queue: &QueueDef,
        consumer: NewConsumer,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let tag = consumer.tag.clone();
        let serial = self.subscriptions.subscribe(queue, consumer, context)?;
        Ok(Progress::Waiting(PendingCall::Consume { serial, tag }))
    }

    fn start_cancel(&mut self, consumer_tag: &[u8], context: &mut ClientContext) -> Progress {
        let tag = consumer_tag.into();
        // The broker may just have cancelled the consumer itself, so an unknown tag is no error.
        let Some(serial) = self.subscriptions.serial_of(consumer_tag) else {
            return Progress::Answered(Answer::Cancelled { consumer_tag: tag });
        };
        self.subscriptions
            .send_request(serial, QueueRequest::Cancel, context);
        Progress::Waiting(PendingCall::Cancel { serial, tag })
    }
}
