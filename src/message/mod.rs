//! The vocabulary that connections, queues, the store and the catalog share: messages, the requests
//! that go to queues, the events that come back, and the batches that carry both.
//!
//! It must hold no behaviour that belongs to only one of them.

mod delivery_budget;
mod drops;
mod envelope;
mod event;
mod event_batch;
mod fields;
mod keys;
mod meta;
mod outbox;
mod properties;
mod queue_metrics;
mod replicas;
mod request;
mod request_batch;
mod scanned;
mod settings;
mod shard_counters;
mod unconfirmed;
mod unroutable_keys;

pub use self::delivery_budget::LARGE_MESSAGE_BYTES;
pub(crate) use self::delivery_budget::{
    BUDGET_POLL_INTERVAL, DeliveryBudget, SharedMessage, TransitCharge,
};

pub(crate) use self::drops::{DropReason, Dropped, Drops};
pub use self::envelope::Message;
pub(crate) use self::envelope::{DELIVERY_COUNT, header_keys};
pub use self::event::{Delivery, Event, Refusal, Reply};
pub(crate) use self::event_batch::{Deliveries, EventGroup, Payload};
pub use self::event_batch::{EventRun, Events};
#[cfg(test)]
pub(crate) use self::fields::MAX_TABLE_DEPTH;
pub use self::fields::{
    ArrayView, EncodedTable, MAX_SHORT_STRING_BYTES, Table, TableView, Value, ValueView,
};

pub(crate) use self::fields::{Fault, Reader, Writer};

pub use self::keys::KeySettings;
pub(crate) use self::keys::{
    DEDUPLICATION_HEADER, DeduplicationKey, DeduplicationSettings, KeyDigest, KeySource,
    MessageKeys, OrderKey,
};
pub use self::meta::{DeliveryState, Meta};
pub(crate) use self::outbox::MAX_RUN_MESSAGES;
pub use self::outbox::Outbox;
pub use self::properties::Properties;
pub use self::queue_metrics::QueueMetrics;
pub(crate) use self::queue_metrics::{HeadReading, RaftMetrics};
pub use self::replicas::GroupMembers;
pub(crate) use self::replicas::{LogPosition, ReplicaReport, is_majority};
pub(crate) use self::request::WINDOW_BYTES;
pub use self::request::{ConsumerOptions, QueueRequest, Settlement};
pub use self::request_batch::{Messages, PublishRun, Request, Requests};
pub(crate) use self::request_batch::{OwnedMessages, publish_cost_bytes};

pub use self::scanned::{MessageStatus, ScannedMessage};
pub(crate) use self::settings::RetryOn;
pub use self::settings::{DeadLetter, DelayedRetry, Overflow, QueueKind, QueueSettings};
pub(crate) use self::shard_counters::DeadLetterStrategy;
pub use self::shard_counters::ShardCounters;
pub(crate) use self::unconfirmed::{ConfirmRun, Unconfirmed};
pub(crate) use self::unroutable_keys::UnroutableKeys;
