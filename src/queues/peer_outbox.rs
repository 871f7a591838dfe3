//! One log's view of the other nodes: which can be reached, and the batches that wait for them.
//!
//! Nothing is kept for a node that cannot be reached. Both ends of a link are told when it goes
//! down, and they start afresh when it returns.

use std::collections::BTreeSet;

use bytes::Bytes;
use foldhash::HashMap;

use super::wire::{self, PeerMessage};
use crate::base::{NodeId, QueueId};
use crate::cluster::links::{PeerBatch, Priority};

/// A batch takes no more messages once it is this large.
const BATCH_BYTES: usize = 512 << 10;

pub struct PeerOutbox {
    me: NodeId,
    /// It includes this node. Batches to it are built like any others, but go straight to the
    /// shard's own inbox.
    reachable: BTreeSet<NodeId>,
    /// Those that were forgotten or replaced, and can never be reached again.
    retired: BTreeSet<NodeId>,
    batches: Vec<(NodeId, PeerBatch)>,
    /// Where in `batches` the last one of each lane is.
    last_batches: HashMap<Lane, usize>,
}

/// The messages of one lane keep their order.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Lane {
    to: NodeId,
    queue: QueueId,
    priority: Priority,
}

impl PeerOutbox {
    pub fn new(me: NodeId) -> Self {
        Self {
            me,
            reachable: [me].into(),
            retired: BTreeSet::new(),
            batches: Vec::new(),
            last_batches: HashMap::default(),
        }
    }

    pub(crate) fn me(&self) -> NodeId {
        self.me
    }

    pub(crate) fn reaches(&self, node: NodeId) -> bool {
        self.reachable.contains(&node)
    }

    /// This node is among them.
    pub(crate) fn reachable(&self) -> Vec<NodeId> {
        self.reachable.iter().copied().collect()
    }

    pub(crate) fn is_retired(&self, node: NodeId) -> bool {
        self.retired.contains(&node)
    }

    pub(crate) fn set_retired(&mut self, retired: &BTreeSet<NodeId>) {
        // The set only grows, so its size tells whether it has changed.
        if retired.len() != self.retired.len() {
            self.retired.clone_from(retired);
        }
    }

    pub fn set_reachable(&mut self, node: NodeId, is_up: bool) {
        if is_up {
            self.reachable.insert(node);
        } else {
            self.reachable.remove(&node);
            self.batches.retain(|(to, _)| *to != node);
            // The other batches have moved, so each lane begins a new one.
            self.last_batches.clear();
        }
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        to: NodeId,
        queue: QueueId,
        message: PeerMessage,
        payload: &[u8],
    ) {
        self.send_with(to, queue, message, |bytes| wire::extend(bytes, payload));
    }

    /// Sends a message whose payload `write` appends, if the node can be reached.
    #[inline]
    pub(crate) fn send_with(
        &mut self,
        to: NodeId,
        queue: QueueId,
        message: PeerMessage,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        self.send_with_priority(Priority::Bulk, to, queue, message, write);
    }

    /// As [`send_with`](Self::send_with). Only messages of one priority keep their order.
    #[inline]
    pub(crate) fn send_with_priority(
        &mut self,
        priority: Priority,
        to: NodeId,
        queue: QueueId,
        message: PeerMessage,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        if self.reaches(to) {
            let batch = self.batch_with_room(Lane {
                to,
                queue,
                priority,
            });
            wire::put_with(batch.bytes.tail(), &message, write);
        }
    }

    /// As [`send`](Self::send), for a payload in parts. The long ones are shared, and not copied.
    #[inline]
    pub(crate) fn send_shared(
        &mut self,
        to: NodeId,
        queue: QueueId,
        message: PeerMessage,
        payload: &[Bytes],
    ) {
        if self.reaches(to) {
            let batch = self.batch_with_room(Lane {
                to,
                queue,
                priority: Priority::Bulk,
            });
            wire::put_shared(&mut batch.bytes, &message, payload);
        }
    }

    /// Sends a message to every node that can be reached, including this one.
    pub(crate) fn broadcast(&mut self, queue: QueueId, message: PeerMessage) {
        for to in self.reachable() {
            self.send(to, queue, message, &[]);
        }
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = (NodeId, PeerBatch)> {
        self.last_batches.clear();
        self.batches.drain(..)
    }

    #[inline]
    fn batch_with_room(&mut self, lane: Lane) -> &mut PeerBatch {
        let end = self.batches.len();
        let index = self.last_batches.entry(lane).or_insert(end);
        let last = self.batches.get(*index);
        if last.is_none_or(|(_, batch)| batch.bytes.len() >= BATCH_BYTES) {
            *index = end;
            let batch = PeerBatch {
                priority: lane.priority,
                queue: lane.queue,
                bytes: Vec::with_capacity(128).into(),
            };
            self.batches.push((lane.to, batch));
        }
        &mut self.batches[*index].1
    }
}
