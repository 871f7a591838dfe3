//! What a channel knows about one consumer, or about its gets from one queue.

use std::time::Duration;

use crate::base::{Name, QueueRef, Seq};
use crate::catalog::QueueDef;
use crate::client::ConsumerReport;
use crate::client::window::Window;
use crate::message::{ConsumerOptions, Table};

/// A consumer or a getter. It lasts while it is subscribed, waits for the answer to a get, or holds
/// a message, so it outlives a consumer that is cancelled with deliveries unacknowledged.
#[derive(Debug)]
pub(super) struct ConsumerEntry {
    pub(super) queue: QueueRef,
    pub(super) queue_name: Name,
    pub(super) unacked_count: u64,
    /// For how long a delivery may stay unacknowledged.
    pub(super) timeout: Duration,
    pub(super) is_getter: bool,
    pub(super) awaits_get: bool,
    /// Whether it is a no-ack consumer, or a getter whose latest get is no-ack.
    pub(super) no_ack: bool,
    /// The deliveries up to this tag were taken back by a failover.
    pub(super) requeued_through: Seq,
    /// `None` for a getter, and for a consumer that has been cancelled.
    pub(super) consumer: Option<Consumer>,
}

/// The part of an entry that exists only while it is subscribed.
#[derive(Debug)]
pub(super) struct Consumer {
    pub(super) tag: Box<[u8]>,
    pub(super) options: ConsumerOptions,
    pub(super) arguments: Table,
    /// Whether the client chose the timeout, so that no policy changes it.
    pub(super) has_own_timeout: bool,
    pub(super) window: Window,
    /// What has gone to the sink since the window was last refilled.
    pub(super) spent_bytes: u32,
    /// False while it waits its turn to be the single active consumer.
    pub(super) is_active: bool,
}

impl ConsumerEntry {
    pub(super) fn new(queue: &QueueDef, consumer: Option<Consumer>, timeout: Duration) -> Self {
        Self {
            queue: queue.queue,
            queue_name: queue.name.clone(),
            unacked_count: 0,
            timeout,
            is_getter: consumer.is_none(),
            awaits_get: false,
            no_ack: consumer
                .as_ref()
                .is_some_and(|consumer| consumer.options.no_ack),
            requeued_through: Seq(0),
            consumer,
        }
    }

    /// Whether a message from its queue would be passed on to the client.
    pub(super) fn expects_messages(&self) -> bool {
        self.consumer.is_some() || self.awaits_get
    }

    pub(super) fn is_idle(&self) -> bool {
        self.unacked_count == 0 && !self.expects_messages()
    }

    pub(super) fn counts_against_prefetch(&self) -> bool {
        !self.is_getter && !self.no_ack
    }

    /// `None` unless it is subscribed.
    pub(super) fn report(&self) -> Option<ConsumerReport> {
        let consumer = self.consumer.as_ref()?;
        Some(ConsumerReport {
            tag: String::from_utf8_lossy(&consumer.tag).into_owned(),
            queue: self.queue_name.clone(),
            options: consumer.options,
            arguments: consumer.arguments.clone(),
            timeout: self.timeout,
            active: consumer.is_active,
            unacked_count: self.unacked_count,
        })
    }
}

impl Consumer {
    /// Whether enough of the window is spent for a refill to be worth a request to the queue.
    #[inline]
    pub(super) fn needs_window_update(&self) -> bool {
        self.spent_bytes >= self.window.bytes() / 4
    }
}
