//! Identifiers, time, errors, counters and collections. Nothing here knows about messages or queues.

mod clock;
mod counters;
mod error;
mod id;
mod last_key_map;
pub mod pages;
mod quota;
mod seq_map;
mod seq_set;
mod time;
mod timers;

pub use self::clock::{Clock, SystemClock};
pub use self::counters::{AtomicCounter, Counter, Gauge, LocalCounters, SharedCounters};
pub use self::error::{Error, ErrorKind};
pub use self::id::{
    BootEpoch, ChannelId, ConnectionId, ConsumerAddress, ConsumerId, LogId, Name, NodeId, QueueId,
    QueueRef, Seq, ShardId,
};
pub use self::last_key_map::LastKeyMap;
pub use self::quota::{Permit, Quota};
pub use self::seq_map::SeqMap;
pub use self::seq_set::SeqSet;
pub use self::time::{Deadline, Now, SteadyTime, Timestamp};
pub use self::timers::{TimerHandle, Timers};
