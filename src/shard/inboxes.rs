//! The messages that a shard can be sent, and the inboxes that carry them.
//!
//! A request for a queue on the same shard goes through the inbox too, so that local and remote
//! queues behave alike.

use std::sync::{Arc, mpsc};

use rustls::ServerConfig;

use crate::auth;
use crate::base::{ChannelAddress, ConnectionId, Error, LogId, NodeId, QueueRef, ShardId};
use crate::catalog::CatalogChange;
use crate::client::ConnectionReport;
use crate::cluster::links::{Fence, PeerBatch};
use crate::message::{Events, Outbox, Requests};
use crate::runtime::{AcceptedSocket, Inbox};
use crate::storage;

pub enum ShardMessage {
    Requests(LogId, Requests),
    Events(Events),
    /// A new connection, and the TLS that it must speak, if any.
    Accepted(Box<dyn AcceptedSocket>, Option<Arc<ServerConfig>>),
    CatalogChange(CatalogChange),
    /// The shard drops this once the earlier changes of the catalog have reached all its queues.
    AwaitCatalogBacklog(Box<dyn Send>),
    /// The catalog's answer to a connection's command.
    CommandResult(ChannelAddress, Result<(), Error>),
    /// The backends' reply to a connection's login or question.
    AuthReply(ChannelAddress, auth::Reply),
    /// A batch from the node `from`, for a queue in this node's `log`.
    PeerBatch {
        from: NodeId,
        log: LogId,
        batch: PeerBatch,
    },
    /// A link came up or went down. Peer batches can be lost only when a link goes down.
    LinkChanged {
        node: NodeId,
        is_up: bool,
    },
    /// Passes the lead of a quorum queue to the node `to`, or with `None`, away from this node.
    TransferLeadership {
        queue: QueueRef,
        to: Option<NodeId>,
    },
    AlarmChanged,
    /// The node has a lease on its catalog again, so what waited for that can go on.
    LeaseChanged,
    /// No backup holds the dead letters back any longer.
    DeadLettersReleased,
    /// Memory is running short.
    ShrinkCaches,
    /// Follows the loss of a link. No new link to that node starts until every shard has dropped
    /// its fence, and so has handled the loss.
    Fence(Fence),
    /// Asks for a report on each open connection.
    Inspect(Box<dyn FnOnce(Vec<ConnectionReport>) + Send>),
    /// Closes a connection, and gives its client this reason.
    Close(ConnectionId, String),
    CloseAll(String),
    /// The first step of a stop: close the connections, and start nothing new. The shard answers
    /// once it is quiet.
    Quiesce(mpsc::Sender<()>),
    /// The second step, once all shards are quiet: flush the logs and end.
    Stop,
    /// One of the shard's logs has been closed and flushed, or has failed.
    LogEnded(Result<(), storage::Error>),
}

/// An inbox for each shard, one for the bridges, and one for the events that queues send to the
/// management thread.
pub struct Inboxes {
    /// The last is that of the bridges' thread, which has connections as a shard does, but no queues.
    shards: Vec<Inbox<ShardMessage>>,
    management: Inbox<Events>,
}

impl Inboxes {
    pub(crate) fn new(shard_count: u16) -> Self {
        Self {
            shards: (0..=shard_count).map(|_| Inbox::default()).collect(),
            management: Inbox::default(),
        }
    }

    pub fn shard_count(&self) -> u16 {
        self.shards.len() as u16 - 1
    }

    /// What stands for the bridges' thread in the ids of its connections.
    pub(crate) fn bridges(&self) -> ShardId {
        ShardId(self.shard_count())
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> + Clone + use<> {
        (0..self.shard_count()).map(ShardId)
    }

    pub fn management(&self) -> &Inbox<Events> {
        &self.management
    }

    pub fn inbox(&self, shard: ShardId) -> &Inbox<ShardMessage> {
        &self.shards[usize::from(shard.0)]
    }

    pub fn broadcast(&self, mut message: impl FnMut() -> ShardMessage) {
        for shard in self.shards() {
            self.inbox(shard).send(message());
        }
    }

    /// Sends each of the outbox's batches as one item.
    pub fn dispatch(&self, outbox: &mut Outbox) {
        for (log, requests) in outbox.take_requests() {
            self.inbox(log.shard(self.shard_count()))
                .send(ShardMessage::Requests(log, requests));
        }
        for (shard, events) in outbox.take_events() {
            self.inbox(shard).send(ShardMessage::Events(events));
        }
        if let Some(events) = outbox.take_management_events() {
            self.management.send(events);
        }
    }
}
