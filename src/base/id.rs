//! Identifiers. None is ever reused, so a late request cannot touch something new.

use serde::{Deserialize, Serialize};

/// A name of a vhost, user, exchange or queue. Cloning it copies no text.
pub type Name = std::sync::Arc<str>;

/// Counts the starts of a data directory. It is synced before any client is served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BootEpoch(pub u32);

impl BootEpoch {
    /// Where this boot's counters start, above those of earlier boots.
    pub fn first_id(self) -> u64 {
        u64::from(self.0) << 40
    }
}

/// A member of a cluster, and its id in every Raft group. It is never 0, and a node that has lost
/// its data gets a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub u64);

/// One core's loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ShardId(pub u16);

/// One log of the data directory. A queue belongs to one for life, however many shards there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LogId(pub u16);

impl LogId {
    /// The shard that has this log open.
    pub fn shard(self, shard_count: u16) -> ShardId {
        ShardId(self.0 % shard_count)
    }
}

/// One incarnation of a queue: declaring a deleted name again gives a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueId(pub u64);

/// All that is needed to send a request to a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct QueueRef {
    pub log: LogId,
    pub id: QueueId,
}

/// A place in a rising sequence: of a message in its queue, or of a delivery on its channel.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Seq(pub u64);

impl Seq {
    #[must_use]
    pub(crate) fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A client's connection, within its node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ConnectionId {
    pub shard: ShardId,
    pub serial: u64,
}

/// One opening of a channel, within its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId {
    pub(crate) number: u16,
    /// Tells apart the channels that have had the same number.
    pub(crate) opening: u32,
}

/// A holder of deliveries, within its connection: a consumer, or a channel's gets from one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ConsumerId {
    pub(crate) channel: ChannelId,
    pub(crate) serial: u32,
}
