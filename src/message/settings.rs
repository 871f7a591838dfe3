//! How a queue behaves, parsed once from its arguments and policies. Nothing later looks in a field
//! table.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DeduplicationSettings, KeySettings, KeySource};
use crate::base::{Name, Timestamp};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueSettings {
    pub kind: QueueKind,
    /// Whether the queue, and the persistent messages in it, outlive a restart. An exclusive queue
    /// never does.
    pub survives_restart: bool,
    pub auto_delete: bool,
    pub single_active_consumer: bool,
    /// The highest priority: 0 for a queue without priorities, and 31 for a quorum queue.
    pub max_priority: u8,
    pub message_ttl: Option<Duration>,
    /// How long the queue may go unused.
    pub expires: Option<Duration>,
    pub max_length: Option<u64>,
    pub max_length_bytes: Option<u64>,
    pub overflow: Overflow,
    pub dead_letter: Option<DeadLetter>,
    /// How often a message may be requeued. One more time dead-letters it.
    pub delivery_limit: Option<u32>,
    pub delayed_retry: Option<DelayedRetry>,
    pub consumer_timeout: Option<Duration>,
    /// `None` unless the queue deduplicates or keeps order per key.
    pub keys: Option<Arc<KeySettings>>,
    /// When the queue was deleted, if the catalog keeps it only until its dead letters have left.
    pub deleted_at: Option<Timestamp>,
    /// Whether it holds the messages of a queue whose declaration was lost. They may have been
    /// delayed or dead, and now have nowhere to go. So all are ready, and none expires by its own
    /// TTL.
    pub is_salvaged: bool,
    /// Whether an operator has stopped its deliveries.
    pub is_paused: bool,
}

impl QueueSettings {
    pub(crate) fn deduplication(&self) -> Option<&DeduplicationSettings> {
        self.keys.as_ref()?.deduplication.as_ref()
    }

    pub(crate) fn order_by(&self) -> Option<&KeySource> {
        self.keys.as_ref()?.order_by.as_ref()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueKind {
    #[default]
    Classic,
    Quorum,
    /// Holds the messages of a delayed or a deduplication exchange until it routes them. Clients never
    /// see it.
    Holding,
    /// Holds one channel's direct replies. It is in no listing.
    Reply,
}

impl QueueKind {
    /// Whether a message is kept across a restart whatever its delivery mode.
    pub(crate) fn persists_everything(self) -> bool {
        self == Self::Quorum
    }
}

/// What a full queue does with one more message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Overflow {
    #[default]
    DropHead,
    DropLowestPriority,
    RejectPublish,
    RejectPublishDlx,
}

impl Overflow {
    /// Whether a full queue makes room by dropping messages that it has.
    pub(crate) fn drops_queued(self) -> bool {
        matches!(self, Self::DropHead | Self::DropLowestPriority)
    }
}

/// Where a queue's dead letters are published.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeadLetter {
    pub exchange: Name,
    /// If set, it replaces the message's own routing keys.
    pub routing_key: Option<Name>,
    /// Keep a dead letter, and try again, while its target is missing or refuses it.
    pub at_least_once: bool,
}

/// A requeued message waits for `min` times the number of its requeues so far, and at most for
/// `max`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DelayedRetry {
    pub(crate) on: RetryOn,
    pub(crate) min: Duration,
    pub(crate) max: Duration,
}

/// Which requeues are delayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryOn {
    All,
    /// `basic.reject`, or a lost channel.
    Failed,
    /// `basic.nack`.
    Returned,
}
