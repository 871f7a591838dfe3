//! Identifiers, time, errors, counters and collections. Nothing here may use another module.

mod address;
mod alarm;
mod clock;
mod counters;
mod error;
mod id;
mod io_backend;
mod last_key_map;
mod paged_map;
pub mod pages;
pub(crate) mod pcre;
mod quota;
mod seq_map;
mod seq_set;
mod short_bytes;
mod time;
mod timers;

pub use self::address::{Address, ChannelAddress, ClientAddress};
pub use self::alarm::Alarm;
pub use self::clock::Clock;
pub(crate) use self::clock::SystemClock;
pub use self::counters::{AtomicCounter, Gauge};
pub(crate) use self::counters::{Counter, LocalCounters, SharedCounters};
pub use self::error::Error;
pub(crate) use self::error::ErrorKind;
pub(crate) use self::id::ConsumerId;
pub use self::id::{
    BootEpoch, ChannelId, ConnectionId, LogId, Name, NodeId, QueueId, QueueRef, Seq, ShardId,
};
pub use self::io_backend::IoBackend;
pub(crate) use self::short_bytes::{Appender, append, is_same};

pub(crate) use self::last_key_map::LastKeyMap;
pub(crate) use self::paged_map::PagedMap;
pub(crate) use self::quota::Permit;
pub use self::quota::Quota;
pub(crate) use self::seq_map::{BlockView, Numbers};
pub use self::seq_map::{Columnar, DuplicateSeq, SeqMap, SeqMapBuilder};
pub use self::seq_set::SeqSet;
pub use self::time::{Deadline, Now, SteadyTime, Timestamp};
pub(crate) use self::timers::{TimerHandle, Timers};
