//! What a queue's shard publishes about it, for other threads to read without asking.

use std::sync::OnceLock;

use arc_swap::ArcSwapOption;

use super::{GroupMembers, ReplicaReport};
use crate::base::{Counter, Gauge, Seq, SharedCounters};

/// A queue's state as of its shard's last batch, which is before any client hears of that batch.
#[derive(Debug, Default)]
pub struct QueueMetrics {
    pub(crate) counters: SharedCounters,
    pub ready: Gauge,
    pub(crate) ready_bytes: Gauge,
    pub unacked: Gauge,
    pub(crate) unacked_bytes: Gauge,
    /// Messages in any state that were not published as persistent.
    pub(crate) transient: Gauge,
    pub(crate) transient_bytes: Gauge,
    /// Messages that wait for a retry delay, or in a delayed exchange.
    pub(crate) delayed: Gauge,
    /// Dead letters that their targets have not yet taken.
    pub(crate) pending_dead_letters: Gauge,
    /// The deduplication keys of messages that have left the queue.
    pub(crate) remembered_keys: Gauge,
    /// When it last forgot one within its window, as a [`Timestamp`](crate::base::Timestamp).
    pub(crate) last_key_evicted_at: Gauge,
    /// Messages that wait for an earlier one of their key.
    pub(crate) held_back: Gauge,
    pub consumers: Gauge,
    /// 1 while this node serves the queue, and a consumer's priority is not negative. A federation
    /// link's is.
    pub(crate) has_regular_consumer: Gauge,
    /// 1 once this node has served the queue with a consumer.
    pub(crate) has_had_consumers: Gauge,
    /// 1 once the queue has been given messages of different priority levels.
    pub(crate) mixes_priorities: Gauge,
    /// When the oldest ready message was enqueued, as a [`Timestamp`](crate::base::Timestamp). Zero
    /// if there is none.
    pub(crate) oldest_enqueued_at: Gauge,
    /// For a classic queue on this node, the [`Seq`] that its next message was to get when it was
    /// last served under the lease. Zero for any other queue.
    pub(crate) next_seq_under_lease: Gauge,
    /// In a cluster, the [`NodeId`](crate::base::NodeId) of the node that serves the queue. Zero if
    /// this one knows of none.
    pub leader: Gauge,
    /// In a cluster, how many of the nodes in the queue's placement this node can reach.
    pub(crate) online: Gauge,
    /// At a quorum queue's leader, how many of those nodes vote and have caught up. Zero elsewhere.
    pub in_sync: Gauge,
    /// A quorum queue's Raft configuration, as last heard. It moves towards the queue's placement
    /// one step at a time.
    pub members: ArcSwapOption<GroupMembers>,
    /// 1 once this node has known of no leader for a quorum queue for longer than an election
    /// takes.
    pub is_leaderless: Gauge,
    /// While a quorum queue has no leader, what the replicas that this node reaches have on their
    /// disks.
    pub(crate) reports: ArcSwapOption<Vec<ReplicaReport>>,
    /// Management reads this from the queue when it is asked for, so the shard never does.
    pub(crate) head: ArcSwapOption<HeadReading>,
    /// Set once this node has had a replica of a quorum queue.
    pub(crate) raft: OnceLock<Box<RaftMetrics>>,
}

/// What was found in the message that is next to be delivered.
#[derive(Debug)]
pub(crate) struct HeadReading {
    /// [`QueueMetrics::head_marker`] just before it was read.
    pub(crate) marker: [u64; 3],
    /// Its `timestamp` property.
    pub(crate) timestamp: Option<u64>,
}

/// How far this node's replica has got. All but the term are indexes in the Raft log.
#[derive(Debug, Default)]
pub(crate) struct RaftMetrics {
    pub(crate) term: Gauge,
    pub(crate) last: Gauge,
    pub(crate) synced: Gauge,
    pub(crate) committed: Gauge,
    pub(crate) applied: Gauge,
    pub(crate) checkpointed: Gauge,
}

impl QueueMetrics {
    /// The messages that are ready, delayed or unacked.
    pub(crate) fn message_count(&self) -> u64 {
        self.ready.get() + self.delayed.get() + self.unacked.get()
    }

    /// Stays the same for as long as no message becomes ready or leaves.
    pub(crate) fn head_marker(&self) -> [u64; 3] {
        let published_count = self.counters.read().get(Counter::Published);
        [
            self.ready.get(),
            self.oldest_enqueued_at.get(),
            published_count,
        ]
    }

    /// As it was last read.
    pub(crate) fn head_timestamp(&self) -> Option<u64> {
        let timestamp = self.head.load().as_ref()?.timestamp;
        timestamp.filter(|_| self.ready.get() > 0)
    }

    /// Whether the message was in a classic queue of this node while the node still had its lease.
    ///
    /// A revocation of permissions that this node has missed was not yet acknowledged then. So the
    /// permissions that it knows are current enough for this message, which lets consumers drain a
    /// node that is cut off.
    pub(crate) fn predates_lease_loss(&self, seq: Seq) -> bool {
        seq.0 < self.next_seq_under_lease.get()
    }
}
