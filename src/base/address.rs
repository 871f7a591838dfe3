//! Who sends a request to a queue, and so gets its events.

use std::hash::{Hash, Hasher};

use super::id::{ChannelId, ConnectionId, ConsumerId, LogId, QueueId, ShardId};

/// One of the parties on this node that can use a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Address {
    /// The fields of a [`ConnectionId`]. Nesting that type would make every event 8 bytes larger.
    Connection { shard: ShardId, serial: u64 },
    /// The shard's publisher of dead letters and delayed messages.
    DeadLetters(ShardId),
    /// One request to the management API.
    Management { session: u64 },
    /// On the node that serves this queue, a client that comes through any node's proxy. The
    /// consumer's id names the session and the client.
    ProxiedClient { log: LogId, queue: QueueId },
    /// A sender that wants no events.
    Nobody,
}

/// A consumer at an address. A channel's own requests use reserved consumer serials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClientAddress {
    pub(crate) owner: Address,
    pub(crate) consumer: ConsumerId,
}

/// The channel that waits for the catalog's answer to a command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelAddress {
    pub(crate) connection: ConnectionId,
    pub channel: ChannelId,
}

impl From<ConnectionId> for Address {
    #[inline]
    fn from(ConnectionId { shard, serial }: ConnectionId) -> Self {
        Self::Connection { shard, serial }
    }
}

impl From<Address> for ClientAddress {
    fn from(owner: Address) -> Self {
        Self {
            owner,
            consumer: ConsumerId::default(),
        }
    }
}

impl From<ConnectionId> for ClientAddress {
    fn from(connection: ConnectionId) -> Self {
        Address::from(connection).into()
    }
}

/// A queue looks a consumer up for each message, so the fields are folded into one write.
impl Hash for ClientAddress {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        let owner = match self.owner {
            Address::Connection { shard, serial } => serial ^ (u64::from(shard.0) << 48),
            Address::Management { session } => session,
            Address::DeadLetters(_) | Address::ProxiedClient { .. } | Address::Nobody => 0,
        };
        let opening = u64::from(self.consumer.channel.opening);
        let consumer = (opening << 32) | u64::from(self.consumer.serial);
        state.write_u128((u128::from(owner) << 64) | u128::from(consumer));
    }
}

const _: () = assert!(size_of::<Address>() == size_of::<ConnectionId>());
