//! A connection's state at one moment, copied out for the management API.
//!
//! Nodes send reports to each other, and postcard encodes by position: keep the fields in order.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Peer, TrafficCounts};
use crate::base::{ConnectionId, LocalCounters, Name, Timestamp};
use crate::config::Mechanism;
use crate::message::{ConsumerOptions, Table};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionReport {
    pub(crate) id: ConnectionId,
    pub(crate) peer: Peer,
    pub(crate) login: Login,
    pub(crate) connected_at: Timestamp,
    pub(crate) state: ConnectionStatus,
    pub(crate) traffic: TrafficCounts,
    pub(crate) unsent_bytes: usize,
    pub(crate) channels: Vec<ChannelReport>,
}

/// What the client said of itself, and agreed to, when it connected.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Login {
    pub(crate) user: Name,
    pub(crate) vhost: Name,
    pub(crate) mechanism: Mechanism,
    pub(crate) client_properties: Table,
    pub(crate) tuning: Tuning,
}

/// The negotiated limits, which the API shows for a connection of any protocol.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Tuning {
    pub(crate) channel_max: u16,
    pub(crate) frame_max: u32,
    pub(crate) heartbeat_seconds: u16,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ChannelReport {
    pub(crate) number: u16,
    pub(crate) state: ConnectionStatus,
    pub(crate) confirming: bool,
    pub(crate) transactional: bool,
    /// The prefetch of each new consumer.
    pub(crate) prefetch_count: u16,
    /// The prefetch that all of its consumers share.
    pub(crate) global_prefetch_count: u16,
    pub(crate) unacked_count: u64,
    pub(crate) unconfirmed_count: usize,
    pub(crate) uncommitted_message_count: usize,
    pub(crate) uncommitted_ack_count: usize,
    /// The counts since it opened.
    pub(crate) counters: LocalCounters,
    pub(crate) consumers: Vec<ConsumerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConsumerReport {
    pub(crate) tag: String,
    pub(crate) queue: Name,
    pub(crate) options: ConsumerOptions,
    pub(crate) arguments: Table,
    pub(crate) timeout: Duration,
    /// False while it waits its turn to be the single active consumer.
    pub(crate) active: bool,
    pub(crate) unacked_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ConnectionStatus {
    Running,
    /// It has lately run out of credit: it publishes faster than its queues or the disk take.
    Flow,
    /// There is an alarm, and its next publish will block it.
    Blocking,
    /// It has tried to publish during an alarm, and is not read until that clears.
    Blocked,
    Closing,
}

impl ConnectionStatus {
    /// RabbitMQ's word for it.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Flow => "flow",
            Self::Blocking => "blocking",
            Self::Blocked => "blocked",
            Self::Closing => "closing",
        }
    }
}
