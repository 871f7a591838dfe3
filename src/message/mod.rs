//! The vocabulary that connections, queues, the store and the catalog share. It holds plain data and no behaviour of
//! any one of them.

mod delivery_budget;
mod drops;
mod envelope;
mod event;
mod fields;
mod meta;
mod outbox;
mod properties;
mod queue_metrics;
mod replicas;
mod request;
mod settings;
mod shard_counters;
mod unconfirmed;
mod unroutable_keys;

pub use self::delivery_budget::{
    BUDGET_POLL_INTERVAL, DeliveryBudget, LARGE_MESSAGE_BYTES, SharedMessage, TransitCharge,
};
pub use self::drops::{DropReason, Dropped, Drops};
pub use self::envelope::{Message, RoutingKeys, header_keys};
pub use self::event::{Delivery, Event, Events, Payload, Refusal, Reply};
pub use self::fields::{
    ArrayView, EncodedTable, Fault, MAX_SHORT_STRING_BYTES, MAX_TABLE_DEPTH, Reader, Table,
    TableView, Value, ValueView, Writer,
};
pub use self::meta::{DeliveryState, Meta};
pub use self::outbox::{Outbox, Sent};
pub use self::properties::Properties;
pub use self::queue_metrics::QueueMetrics;
pub use self::replicas::{GroupMembers, LogPosition, ReplicaReport, is_majority};
pub use self::request::{
    ConsumerOptions, Publish, PublishPayload, QueueRequest, Request, Requests, Settlement,
    WINDOW_BYTES,
};
pub use self::settings::{DeadLetter, DelayedRetry, Overflow, QueueKind, QueueSettings, RetryOn};
pub use self::shard_counters::{DeadLetterStrategy, ShardCounters};
pub use self::unconfirmed::{Confirm, Unconfirmed};
pub use self::unroutable_keys::UnroutableKeys;
