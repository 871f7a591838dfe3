//! What shards are sent, and the inboxes that it goes to. Local requests take the same way as those of other shards.

use std::sync::{Arc, mpsc};

use rustls::ServerConfig;

use crate::base::{ChannelAddress, ConnectionId, Error, LogId, NodeId, QueueRef, ShardId};
use crate::catalog::Change;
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
    CatalogChange(Change),
    /// The catalog's answer to a connection's command.
    CommandResult(ChannelAddress, Result<(), Error>),
    /// What the queue's counterpart on another node sent.
    PeerBatch {
        from: NodeId,
        log: LogId,
        batch: PeerBatch,
    },
    /// A link came up or went down. Parcels may have been lost at a `down`, and nowhere else.
    LinkChanged {
        node: NodeId,
        is_up: bool,
    },
    /// Passes the lead of a quorum queue to a member, or with `None`, to any other if this node has it.
    TransferLeadership {
        queue: QueueRef,
        to: Option<NodeId>,
    },
    AlarmChanged,
    /// The node has a lease on its catalog again, so what waited for that can go on.
    LeaseChanged,
    ShrinkCaches,
    /// Follows a `down`. There is no new link to that node until every shard has dropped it.
    Fence(Fence),
    Inspect(Box<dyn FnOnce(Vec<ConnectionReport>) + Send>),
    /// Closes one connection, or all, with 320 and this reason.
    Close(Option<ConnectionId>, String),
    /// The first step of a stop: close the connections, and start nothing new. The shard answers once it is quiet.
    Quiesce(mpsc::Sender<()>),
    /// The second, once all shards are quiet: flush the logs and end.
    Stop,
    /// One of the shard's logs has been closed and flushed, or has failed.
    LogEnded(Result<(), storage::Error>),
}

/// An inbox for each shard, and one for the events that queues send to the management thread.
pub struct Inboxes {
    inboxes: Vec<Inbox<ShardMessage>>,
    management: Inbox<Events>,
}

impl Inboxes {
    pub(crate) fn new(shard_count: u16) -> Self {
        Self {
            inboxes: (0..shard_count).map(|_| Inbox::default()).collect(),
            management: Inbox::default(),
        }
    }

    pub fn shard_count(&self) -> u16 {
        self.inboxes.len() as u16
    }

    pub fn shards(&self) -> impl Iterator<Item = ShardId> + Clone + use<> {
        (0..self.shard_count()).map(ShardId)
    }

    pub(crate) fn management(&self) -> &Inbox<Events> {
        &self.management
    }

    pub fn inbox(&self, shard: ShardId) -> &Inbox<ShardMessage> {
        &self.inboxes[usize::from(shard.0)]
    }

    pub fn broadcast(&self, mut message: impl FnMut() -> ShardMessage) {
        self.shards()
            .for_each(|shard| self.inbox(shard).send(message()));
    }

    /// Sends each of the outbox's batches as one item.
    pub(crate) fn dispatch(&self, outbox: &mut Outbox) {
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
