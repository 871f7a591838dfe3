//! Starts and ends consumers.

use std::time::Duration;

use super::{Consumer, Subscriptions};
use crate::base::{Error, ErrorKind, Name};
use crate::catalog::QueueDef;
use crate::client::window::Window;
use crate::client::{ClientContext, ConsumeRequest, Sink};
use crate::message::{ConsumerOptions, QueueKind, QueueRequest, Table, ValueView};

/// A [`ConsumeRequest`] whose tag and arguments have been checked.
#[derive(Debug)]
pub(in crate::client) struct NewConsumer {
    pub(in crate::client) tag: Box<[u8]>,
    pub(in crate::client) options: ConsumerOptions,
    arguments: Table,
    timeout: Option<Duration>,
}

impl Subscriptions {
    pub(in crate::client) fn serial_of(&self, consumer_tag: &[u8]) -> Option<u32> {
        self.consumers.get(consumer_tag).copied()
    }

    pub(in crate::client) fn consumed_queues(&self) -> impl Iterator<Item = &Name> {
        self.entries
            .values()
            .filter(|entry| entry.consumer.is_some())
            .map(|entry| &entry.queue_name)
    }

    /// Checks all of a request but its queue, and chooses a tag if the client has not.
    pub(in crate::client) fn prepare_consumer(
        &self,
        request: ConsumeRequest,
        context: &mut ClientContext,
    ) -> Result<NewConsumer, Error> {
        if self.consumers.contains_key(request.consumer_tag) {
            let tag = String::from_utf8_lossy(request.consumer_tag);
            let text = format!("attempt to reuse consumer tag '{tag}'");
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        if let Some(limit) = context.server.amqp.consumer_max_per_channel
            && self.consumers.len() as u64 >= limit
        {
            let text = format!("reached maximum ({limit}) of consumers per channel");
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }

        let arguments = request.arguments;
        let priority = match arguments.get("x-priority").map(ValueView::as_i64) {
            Some(None) => {
                let text = "invalid arg 'x-priority': it must be an integer";
                return Err(Error::new(ErrorKind::PreconditionFailed, text));
            }
            given => given.flatten(),
        };
        // RabbitMQ takes any value for this, and ignores one that makes no sense.
        let timeout = arguments.get("x-consumer-timeout");
        let timeout_ms = timeout.and_then(ValueView::as_i64).filter(|&ms| ms > 0);
        if arguments.get("x-stream-offset").is_some() {
            let text = "invalid arg 'x-stream-offset': there are no streams";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }

        let tag = if request.consumer_tag.is_empty() {
            context.generate_name("amq.ctag-").into_bytes().into()
        } else {
            request.consumer_tag.into()
        };
        let options = ConsumerOptions {
            no_ack: request.no_ack,
            exclusive: request.exclusive,
            priority: priority
                .unwrap_or(0)
                .clamp(i32::MIN.into(), i32::MAX.into()) as i32,
            prefetch_count: self.prefetch_count,
            uses_global_prefetch: self.global_prefetch.holds_back(request.no_ack),
            ..ConsumerOptions::default()
        };
        Ok(NewConsumer {
            tag,
            options,
            arguments: arguments.to_table(),
            timeout: timeout_ms.map(|ms| Duration::from_millis(ms as u64)),
        })
    }

    /// Asks a queue for deliveries, and returns the new consumer's serial. The client's right to
    /// read the queue must have been checked.
    pub(in crate::client) fn subscribe(
        &mut self,
        queue: &QueueDef,
        new: NewConsumer,
        context: &mut ClientContext,
    ) -> Result<u32, Error> {
        let cannot_share =
            queue.settings.kind == QueueKind::Quorum && self.global_prefetch.is_limited();
        if cannot_share && !queue.conversions.has_any {
            let text = format!(
                "queue '{}' in vhost '{}' does not support global qos",
                queue.name, queue.vhost
            );
            return Err(Error::new(ErrorKind::NotImplemented, text));
        }
        let window = Window::open(context.windows, context.outbox.budget.window_pool_bytes());
        // RabbitMQ's quorum queues ignore the flag, and one active consumer is exclusive enough.
        let is_single_active_quorum =
            queue.settings.kind == QueueKind::Quorum && queue.settings.single_active_consumer;
        let mut options = ConsumerOptions {
            exclusive: new.options.exclusive && !is_single_active_quorum,
            window_bytes: window.bytes(),
            ..new.options
        };
        // The clients of a converted queue must go on as they are, so each consumer gets the limit
        // for itself.
        if cannot_share {
            let limit = self.global_prefetch.limit();
            options.uses_global_prefetch = false;
            if !(1..=limit).contains(&options.prefetch_count) {
                options.prefetch_count = limit;
            }
        }
        let consumer = Consumer {
            tag: new.tag.clone(),
            options,
            arguments: new.arguments,
            has_own_timeout: new.timeout.is_some(),
            window,
            spent_bytes: 0,
            is_active: true,
        };
        let serial = self.add_entry(queue, Some(consumer), new.timeout, context);
        context.announce_consumer(
            "consumer.created",
            self.channel,
            &queue.name,
            &new.tag,
            options,
        );
        self.consumers.insert(new.tag, serial);
        match (cannot_share, options.no_ack) {
            (true, _) => {}
            (false, true) => self.global_prefetch.add_no_ack(serial),
            (false, false) => self.global_prefetch.add(serial),
        }
        self.send_request(serial, QueueRequest::Consume(options), context);
        if self.is_paused {
            self.send_request(serial, QueueRequest::RevokeCredit, context);
        }
        Ok(serial)
    }

    /// Forgets a consumer that its queue no longer has, and returns its tag. What the client has
    /// been sent stays unacknowledged.
    pub(in crate::client) fn unsubscribe(
        &mut self,
        serial: u32,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Option<Box<[u8]>> {
        self.return_withheld(serial, context);
        let entry = self.entries.get_mut(&serial)?;
        let consumer = entry.consumer.take();
        if let Some(Consumer { tag, options, .. }) = &consumer {
            context.announce_consumer(
                "consumer.deleted",
                self.channel,
                &entry.queue_name,
                tag,
                *options,
            );
        }
        self.global_prefetch.remove(serial);
        self.remove_if_idle(serial);
        let consumer = consumer?;
        sink.handle_consumer_ended(consumer.spent_bytes as usize);
        self.consumers.remove(&consumer.tag);
        Some(consumer.tag)
    }

    /// Records whether it is a consumer's turn, on a queue with a single active consumer.
    pub(in crate::client) fn handle_active(&mut self, serial: u32, is_active: bool) {
        if let Some(entry) = self.entries.get_mut(&serial)
            && let Some(consumer) = &mut entry.consumer
        {
            consumer.is_active = is_active;
        }
    }
}
