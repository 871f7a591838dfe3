//! Starts and ends consumers.

use std::ops::RangeFrom;
use std::time::Duration;

use super::{Consumer, Subscriptions};
use crate::base::{Error, ErrorKind, Name};
use crate::catalog::QueueDef;
use crate::client::window::Window;
use crate::client::{ClientContext, ConsumeRequest, Sink};
use crate::message::{ConsumerOptions, QueueKind, QueueRequest, Table, TableView};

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
        let priority = integer_argument(arguments, "x-priority", i64::MIN.., "an integer")?;
        let timeout_ms = integer_argument(
            arguments,
            "x-consumer-timeout",
            1..,
            "a positive number of milliseconds",
        )?;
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
            uses_global_prefetch: !request.no_ack && self.global_prefetch.is_limited(),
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
        if queue.settings.kind == QueueKind::Quorum && self.global_prefetch.is_limited() {
            let text = format!(
                "queue '{}' in vhost '{}' does not support global qos",
                queue.name, queue.vhost
            );
            return Err(Error::new(ErrorKind::NotImplemented, text));
        }
        let window = Window::open(context.windows, context.outbox.budget.window_pool_bytes());
        let options = ConsumerOptions {
            window_bytes: window.bytes(),
            ..new.options
        };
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
        self.consumers.insert(new.tag, serial);
        if !options.no_ack {
            self.global_prefetch.add(serial);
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
        let consumer = self.entries.get_mut(&serial)?.consumer.take();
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

/// `expected` says in words what `allowed` holds.
fn integer_argument(
    arguments: TableView,
    name: &str,
    allowed: RangeFrom<i64>,
    expected: &str,
) -> Result<Option<i64>, Error> {
    let Some(value) = arguments.get(name) else {
        return Ok(None);
    };
    match value.as_i64() {
        Some(number) if allowed.contains(&number) => Ok(Some(number)),
        _ => {
            let text = format!("invalid arg '{name}': it must be {expected}");
            Err(Error::new(ErrorKind::PreconditionFailed, text))
        }
    }
}
