//! One log's view of the other nodes: which can be reached, and the parcels that wait to go to them.

use std::collections::BTreeSet;

use foldhash::HashMap;

use super::wire::{self, PeerMessage};
use crate::base::{NodeId, QueueId};
use crate::cluster::links::{PeerBatch, Priority};

/// A parcel takes no more notes once it is this large.
const PARCEL_BYTES: usize = 512 << 10;

pub struct PeerOutbox {
    me: NodeId,
    /// It includes this node, whose parcels to itself take the same way as any others.
    reachable: BTreeSet<NodeId>,
    /// Those that were forgotten or replaced, and can never be reached again.
    retired: BTreeSet<NodeId>,
    batches: Vec<(NodeId, PeerBatch)>,
    /// Where in `parcels` the last one for each addressee is.
    latest: HashMap<(NodeId, QueueId, Priority), usize>,
}

impl PeerOutbox {
    pub fn new(me: NodeId) -> Self {
        Self {
            me,
            reachable: [me].into(),
            retired: BTreeSet::new(),
            batches: Vec::new(),
            latest: HashMap::default(),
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

    /// The set only grows.
    pub(crate) fn set_retired(&mut self, retired: &BTreeSet<NodeId>) {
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
            self.latest.clear();
        }
    }

    #[inline]
    pub(crate) fn send(&mut self, to: NodeId, queue: QueueId, note: PeerMessage, payload: &[u8]) {
        self.send_with(to, queue, note, |out| wire::extend(out, payload));
    }

    /// Sends a note whose payload `write` appends, if the addressee can be reached.
    #[inline]
    pub(crate) fn send_with(
        &mut self,
        to: NodeId,
        queue: QueueId,
        note: PeerMessage,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        self.send_at(Priority::Bulk, to, queue, note, write);
    }

    /// As [`send_with`](Self::send_with). Only notes of one priority keep their order.
    #[inline]
    pub(crate) fn send_at(
        &mut self,
        priority: Priority,
        to: NodeId,
        queue: QueueId,
        note: PeerMessage,
        write: impl FnOnce(&mut Vec<u8>),
    ) {
        if !self.reaches(to) {
            return;
        }
        let index = self
            .latest
            .entry((to, queue, priority))
            .or_insert(usize::MAX);
        if self
            .batches
            .get(*index)
            .is_none_or(|(_, batch)| batch.bytes.len() >= PARCEL_BYTES)
        {
            *index = self.batches.len();
            self.batches.push((
                to,
                PeerBatch {
                    priority,
                    queue,
                    bytes: Vec::with_capacity(128),
                },
            ));
        }
        wire::put_with(&mut self.batches[*index].1.bytes, &note, write);
    }

    pub(crate) fn broadcast(&mut self, queue: QueueId, note: PeerMessage) {
        self.reachable
            .clone()
            .into_iter()
            .for_each(|to| self.send(to, queue, note, &[]));
    }

    pub fn take_batches(&mut self) -> impl Iterator<Item = (NodeId, PeerBatch)> {
        self.latest.clear();
        self.batches.drain(..)
    }
}
