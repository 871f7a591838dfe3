//! What a seed decides before a run starts. Each run has only some kinds of fault, so that the rare
//! combinations are not always hidden by the common ones.

use std::time::Duration;

use fastrand::Rng;
use lepus::queues::quorum::ReplicaLimits;
use lepus::storage::Options;

use crate::faults::Fault;

#[derive(Clone, Debug)]
pub struct Plan {
    pub node_count: usize,
    pub faults: Vec<Fault>,
    pub fault_time: Duration,
    /// The longest time from one fault to the next.
    pub longest_calm_ms: u64,
    pub has_rot: bool,
    /// The chance that a queue is a quorum queue.
    pub quorum_share: f64,
    /// Classic queues are declared only on this many of the nodes.
    pub classic_node_count: usize,
    pub largest_body_bytes: usize,
    pub longest_pause_ms: u64,
    /// Far smaller than a real node's, so that little traffic reaches compaction, cold reads,
    /// checkpoints and snapshots.
    pub store_options: Options,
    pub replica_limits: ReplicaLimits,
}

impl Plan {
    pub fn new(node_count: usize, random: &mut Rng) -> Self {
        let is_cluster = node_count > 1;
        let share = pick(random, &[0.15, 0.3, 0.6, 1.0]);
        let mut faults = Fault::ALL.to_vec();
        faults.retain(|fault| (is_cluster || !fault.needs_cluster()) && random.f64() < share);

        // Rot must always leave a whole replica somewhere, or the loss would be its due.
        let has_rot = faults.contains(&Fault::Rot) && random.bool();
        match has_rot {
            true => faults.retain(|fault| !fault.removes_replicas() && *fault != Fault::Convert),
            false => faults.retain(|fault| *fault != Fault::Rot),
        }
        if faults.is_empty() {
            faults.push(Fault::PowerCut);
        }
        let quorum_share = match has_rot && !is_cluster {
            true => 0.0,
            false => pick(random, &[0.5, 0.8, 1.0]),
        };

        let min_file_bytes = pick(random, &[32 << 10, 64 << 10]);
        Self {
            node_count,
            faults,
            fault_time: Duration::from_secs(random.u64(20..70)),
            longest_calm_ms: pick(random, &[1_500, 4_000, 8_000]),
            has_rot,
            quorum_share,
            classic_node_count: pick(random, &[1, node_count]),
            largest_body_bytes: pick(random, &[10_000, 10_000, 400_000]),
            longest_pause_ms: pick(random, &[300, 1_000, 2_000]),
            store_options: Options {
                cache_bytes: 64 << 10 << random.u8(..6),
                commit_bytes: 8 << 10 << random.u8(..3),
                min_file_bytes,
                segment_bytes: min_file_bytes << random.u8(1..3),
                ..Options::default()
            },
            replica_limits: ReplicaLimits {
                soft_limit_bytes: 1 << random.u32(12..22),
                chunk_bytes: 1 << random.u32(13..17),
            },
        }
    }
}

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
