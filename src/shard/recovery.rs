//! Brings one log back at start-up: opens its store, gives each queue its messages, and starts the
//! store's task.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use super::{NodeState, ShardMessage};
use crate::base::{BootEpoch, LogId, Seq};
use crate::config::Scrub;
use crate::queues::quorum::ReplicaLimits;
use crate::queues::{ClusterSetup, Partition, PartitionSetup};
use crate::runtime::Runtime;
use crate::storage::{DataDir, Options, ScrubOptions};

/// What the shards need to know in order to open their logs.
#[derive(Clone, Debug)]
pub struct LogSetup {
    /// The directory of each log, by its number.
    pub paths: Vec<PathBuf>,
    pub epoch: BootEpoch,
    /// Messages below this were there during a crash, so they may have been delivered.
    pub maybe_delivered_below: Seq,
    pub store_options: Options,
    pub replica_limits: ReplicaLimits,
}

impl LogSetup {
    pub(crate) fn of(data_dir: &DataDir, scrub: Scrub) -> Self {
        let log_count = u64::from(data_dir.log_count());
        let scrub = (scrub.bytes_per_second > 0).then(|| ScrubOptions {
            bytes_per_second: scrub.bytes_per_second.div_ceil(log_count),
            interval: scrub.interval,
            start_count: data_dir.epoch().0,
        });
        let logs = (0..data_dir.log_count()).map(LogId);
        Self {
            paths: logs.map(|log| data_dir.log_path(log)).collect(),
            epoch: data_dir.epoch(),
            maybe_delivered_below: data_dir.maybe_delivered_below(),
            store_options: Options {
                scrub,
                ..Options::default()
            },
            replica_limits: ReplicaLimits::default(),
        }
    }
}

pub(crate) async fn restore<R: Runtime>(
    log: LogId,
    node_state: &Arc<NodeState>,
    setup: &LogSetup,
    runtime: &mut R,
) -> anyhow::Result<Partition<R::Disk>> {
    let path = &setup.paths[usize::from(log.0)];
    let disk = runtime
        .open_disk(path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    let cluster = match &node_state.cluster {
        Some(cluster) => Some(ClusterSetup {
            me: cluster.me(),
            replica_limits: setup.replica_limits,
            seed: runtime.random_seed()?,
        }),
        None => None,
    };
    let partition_setup = PartitionSetup {
        log,
        store_options: Options {
            metrics: node_state.log_metrics[usize::from(log.0)].clone(),
            ..setup.store_options.clone()
        },
        first_seq: Seq(setup.epoch.first_id()),
        maybe_delivered_below: setup.maybe_delivered_below,
        cluster,
    };
    let catalog = node_state.catalog.snapshot();
    let partition = Partition::open(disk, partition_setup, &catalog, || node_state.now()).await?;

    let store = partition.store().clone();
    let node_state = node_state.clone();
    runtime.spawn(async move {
        let result = store.run().await;
        let shard = log.shard(node_state.inboxes.shard_count());
        node_state
            .inboxes
            .inbox(shard)
            .send(ShardMessage::LogEnded(result));
    })?;
    Ok(partition)
}
