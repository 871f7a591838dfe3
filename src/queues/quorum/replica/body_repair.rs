//! Fetches the bodies that this replica's disk has damaged from the other replicas.
//!
//! A sequence number names the same message on every replica of a generation, so any whole copy
//! will do. Reads of a damaged message wait, and with them its delivery or the snapshot that needs
//! it. Only the leader gives a message up, and only when every other member has said that it has no
//! whole copy. A member that is down has not said so.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Replica;
use crate::base::{NodeId, Seq, SteadyTime};
use crate::message::Meta;
use crate::queues::quorum::ReplicaContext;
use crate::queues::wire::ReplicaMessage;
use crate::raft::Replication;
use crate::runtime::disk::Disk;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// A replica counts as damaged for this long after it last asked for a body.
const DAMAGE_LIFETIME: Duration = Duration::from_millis(2500);
/// Bounds what is asked for at once. The first message is asked for whatever its size.
const WINDOW_COUNT: usize = 64;
const WINDOW_BYTES: u64 = 4 << 20;
/// A large body is asked for again only after the time that it takes at this rate.
const SLOWEST_BYTES_PER_SECOND: u64 = 1 << 20;

/// A step in the repair of one message: a request, or one of the three answers to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum BodyMessage {
    /// The sender's copy is damaged.
    Request,
    /// The payload is the message.
    Whole,
    /// The sender's copy is damaged too, or it has removed the message.
    Lacking,
    /// The sender has not got as far as this message.
    Behind,
}

#[derive(Default)]
pub(super) struct BodyRepair {
    /// The damaged messages that this replica is asking for.
    requests: BTreeMap<Seq, Request>,
    /// The damaged messages that no replica has whole. Only a leader has any.
    lost: BTreeSet<Seq>,
    /// What other replicas have asked for, until the store has loaded it.
    unanswered: BTreeSet<(Seq, NodeId)>,
    /// Until when each replica that has asked counts as damaged.
    damaged_until: BTreeMap<NodeId, SteadyTime>,
}

struct Request {
    retry_at: SteadyTime,
    /// The replicas that have no whole copy.
    lacking: BTreeSet<NodeId>,
}

impl BodyRepair {
    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        let retries = self.requests.values().map(|request| request.retry_at);
        retries.chain(self.damaged_until.values().copied()).min()
    }

    /// `node` has asked for a body or polled for logs, so its replica has damage.
    pub(super) fn record_damage_of(&mut self, node: NodeId, now: SteadyTime) {
        self.damaged_until.insert(node, now + DAMAGE_LIFETIME);
    }
}

impl Replica {
    /// The damaged messages that no replica has whole, which the leader's queue must drop.
    pub(crate) fn lost_messages(&self) -> &BTreeSet<Seq> {
        &self.body_repair.lost
    }

    /// Whether a replica, which may be this one, is known to have damage that is not yet repaired.
    pub(super) fn has_damage<D: Disk>(&self, node: NodeId, context: &ReplicaContext<D>) -> bool {
        if node == context.peers.me() {
            !context.store.damaged(self.queue, 1).is_empty()
        } else {
            self.body_repair.damaged_until.contains_key(&node)
        }
    }

    pub(super) fn handle_body_message<D: Disk>(
        &mut self,
        from: NodeId,
        seq: Seq,
        step: BodyMessage,
        payload: &[u8],
        context: &mut ReplicaContext<D>,
    ) {
        if self.state.applied.generation != context.generation.number {
            return;
        }
        match step {
            BodyMessage::Request => {
                self.body_repair.record_damage_of(from, context.now.steady);
                self.body_repair.unanswered.insert((seq, from));
            }
            BodyMessage::Whole => {
                // Once the queue has been told to drop a message, it must stay unreadable.
                let was_requested = self.body_repair.requests.remove(&seq).is_some();
                if was_requested && let Some(meta) = self.meta_of(seq) {
                    context.store.replace(self.queue, seq, payload, meta);
                    tracing::warn!(
                        queue_id = self.queue.0,
                        from_node = from.0,
                        "repaired a damaged message from another replica"
                    );
                }
            }
            // A follower that is behind will get the message in an entry, unless it needs a
            // snapshot.
            BodyMessage::Behind if !self.needs_snapshot(from) => {}
            BodyMessage::Lacking | BodyMessage::Behind => {
                if let Some(request) = self.body_repair.requests.get_mut(&seq) {
                    request.lacking.insert(from);
                }
            }
        }
    }

    /// Answers requests, makes its own, and at the leader gives up what nobody has.
    pub(super) fn repair_bodies<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let now = context.now.steady;
        let is_serving = self.established_term().is_some();
        let repair = &mut self.body_repair;
        repair.damaged_until.retain(|_, until| now < *until);
        if self.state.applied.generation != context.generation.number {
            *repair = BodyRepair::default();
            return;
        }
        let is_damaged = |seq| context.store.is_damaged(self.queue, seq);
        repair.lost.retain(|&seq| is_serving && is_damaged(seq));
        repair.requests.retain(|&seq, _| is_damaged(seq));
        self.answer_body_requests(context);
        self.request_bodies(context);
        if is_serving {
            let lost_count = self.body_repair.lost.len();
            self.give_up_bodies(context);
            // That may have made room in the window.
            if self.body_repair.lost.len() > lost_count {
                self.request_bodies(context);
            }
        }
    }

    fn answer_body_requests<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let store = context.store;
        for (seq, node) in std::mem::take(&mut self.body_repair.unanswered) {
            let answer = |step| ReplicaMessage::Body(seq, step);
            let is_live = self.state.messages().contains(seq);
            if !is_live && seq >= self.state.applied.next_seq {
                context.send(node, self.queue, answer(BodyMessage::Behind));
            } else if !is_live || store.is_damaged(self.queue, seq) {
                context.send(node, self.queue, answer(BodyMessage::Lacking));
            } else {
                let send = |message: &[u8]| {
                    context.send_payload(node, self.queue, answer(BodyMessage::Whole), message)
                };
                let sent = self.state.read(store, seq, send);
                if sent.is_none() {
                    self.body_repair.unanswered.insert((seq, node));
                }
            }
        }
    }

    fn request_bodies<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let now = context.now.steady;
        let limit = self.body_repair.lost.len() + WINDOW_COUNT;
        let mut window_bytes = 0;
        for seq in context.store.damaged(self.queue, limit) {
            let is_requested = self.body_repair.requests.contains_key(&seq);
            let is_window_full =
                window_bytes >= WINDOW_BYTES || self.body_repair.requests.len() >= WINDOW_COUNT;
            if self.body_repair.lost.contains(&seq) || (is_window_full && !is_requested) {
                continue;
            }
            window_bytes += self.meta_of(seq).map_or(0, |meta| meta.body_bytes());
            let request = self.body_repair.requests.entry(seq).or_insert(Request {
                retry_at: now,
                lacking: BTreeSet::new(),
            });
            if request.retry_at <= now {
                let transfer_time = Duration::from_secs(window_bytes / SLOWEST_BYTES_PER_SECOND);
                request.retry_at = now + RETRY_INTERVAL + transfer_time;
                // An answer holds for one round only: its sender may be repaired by the next.
                request.lacking.clear();
                let message = ReplicaMessage::Body(seq, BodyMessage::Request);
                context.broadcast(self.queue, message, &[]);
            }
        }
        // Damage that was found since may have pushed a request out of the list above.
        let requests = &mut self.body_repair.requests;
        requests.retain(|_, request| now < request.retry_at);
    }

    /// Counts as lost each requested message that every other member has said it lacks.
    fn give_up_bodies<D: Disk>(&mut self, context: &ReplicaContext<D>) {
        let BodyRepair { requests, lost, .. } = &mut self.body_repair;
        let members = &self.state.applied.members;
        requests.retain(|&seq, request| {
            let mut others = members.all_voters().chain(members.learners.iter().copied());
            let may_exist = others.any(|node| {
                node != context.peers.me()
                    && !context.peers.is_retired(node)
                    && !request.lacking.contains(&node)
            });
            if !may_exist {
                lost.insert(seq);
            }
            may_exist
        });
    }

    fn meta_of(&self, seq: Seq) -> Option<Meta> {
        let (found, meta) = self.state.messages().iter_from(seq).next()?;
        (found == seq).then_some(meta)
    }

    fn needs_snapshot(&self, follower: NodeId) -> bool {
        let progress = self.raft.progress(follower);
        self.raft.is_leader()
            && progress.is_some_and(|progress| progress.replication == Replication::NeedsSnapshot)
    }
}
