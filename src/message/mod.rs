//! The vocabulary that connections, queues, the store and the catalog share. It holds plain data and no behaviour of
//! any one of them.

mod id;
mod meta;
mod meter;
mod seq_map;
mod seq_set;
mod settings;
mod time;

pub use id::{BootEpoch, ChannelId, ConnectionId, ConsumerId, LogId, QueueId, QueueRef, Seq, ShardId};
pub use meta::{Meta, Returns};
pub use meter::{Count, Counter, Gauge, Meters, QueueMeters, Slot, Slots, Tally, UnroutableKeys};
pub use seq_map::SeqMap;
pub use seq_set::SeqSet;
pub use settings::{DeadLetter, DelayedRetry, Overflow, QueueKind, QueueSettings, RetryOn};
pub use time::Timestamp;

/// A name of a vhost, user, exchange or queue. Cloning it copies no text.
pub type Name = std::sync::Arc<str>;
