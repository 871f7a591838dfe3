//! The vocabulary that connections, queues, the store and the catalog share. It holds plain data and no behaviour of
//! any one of them.

mod delivery_budget;
mod drops;
mod envelope;
mod event;
mod hint_map;
mod id;
mod meta;
mod meter;
mod outbox;
pub mod pages;
mod receipts;
mod replicas;
mod request;
mod seq_map;
mod seq_set;
mod settings;
mod time;
mod totals;

pub use delivery_budget::{
    BUDGET_POLL_INTERVAL, DeliveryBudget, LARGE_MESSAGE_BYTES, SharedMessage, TransitCharge,
};
pub use drops::{DropReason, Dropped, Drops};
pub use envelope::{Message, RoutingKeys, header_keys};
pub use event::{Delivery, Event, Events, Payload, Refusal, Reply};
pub use hint_map::LastKeyMap;
pub use id::{
    BootEpoch, ChannelId, ConnectionId, ConsumerAddress, ConsumerId, LogId, NodeId, QueueId,
    QueueRef, Seq, ShardId,
};
pub use meta::{DeliveryState, Meta};
pub use meter::{
    AtomicCounter, Counter, Gauge, LocalCounters, Permit, QueueMetrics, Quota, SharedCounters,
    UnroutableKeys,
};
pub use outbox::{Outbox, Sent};
pub use receipts::{Confirm, Unconfirmed};
pub use replicas::{GroupMembers, LogPosition, ReplicaReport, is_majority};
pub use request::{
    ConsumerOptions, Publish, PublishPayload, QueueRequest, Request, Requests, Settlement,
    WINDOW_BYTES,
};
pub use seq_map::SeqMap;
pub use seq_set::SeqSet;
pub use settings::{DeadLetter, DelayedRetry, Overflow, QueueKind, QueueSettings, RetryOn};
pub use time::{Deadline, Now, SteadyTime, Timestamp};
pub use totals::{DeadLetterStrategy, ShardCounters};

/// A name of a vhost, user, exchange or queue. Cloning it copies no text.
pub type Name = std::sync::Arc<str>;
