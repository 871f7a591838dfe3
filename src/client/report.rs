//! A connection's state at one moment, copied out for the management API.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Login, Peer};
use crate::base::{ConnectionId, LocalCounters, Name, Timestamp};
use crate::message::{ConsumerOptions, Table};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectionReport {
    pub id: ConnectionId,
    pub peer: Peer,
    pub login: Login,
    pub connected_at: Timestamp,
    pub state: ConnectionStatus,
    pub received_bytes: u64,
    pub sent_bytes: u64,
    pub unsent_bytes: usize,
    pub channels: Vec<ChannelReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ChannelReport {
    pub number: u16,
    pub state: ConnectionStatus,
    pub confirming: bool,
    pub transactional: bool,
    pub prefetch_count: u16,
    pub shared_prefetch_count: u16,
    pub unacked_count: u64,
    pub unconfirmed_count: usize,
    pub uncommitted_message_count: usize,
    pub uncommitted_ack_count: usize,
    pub tally: LocalCounters,
    pub consumers: Vec<ConsumerReport>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConsumerReport {
    pub tag: String,
    pub queue: Name,
    pub options: ConsumerOptions,
    pub arguments: Table,
    pub timeout: Duration,
    /// False while it waits its turn to be the single active consumer.
    pub active: bool,
    pub unacked_count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ConnectionStatus {
    Running,
    /// It has lately run out of credit: it publishes faster than its queues or the disk take.
    Flow,
    /// There is an alarm, and its next publish will block it.
    Blocking,
    Blocked,
    Closing,
}

impl ConnectionStatus {
    /// RabbitMQ's word for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Flow => "flow",
            Self::Blocking => "blocking",
            Self::Blocked => "blocked",
            Self::Closing => "closing",
        }
    }
}
