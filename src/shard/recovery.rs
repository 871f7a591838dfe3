//! Brings one log back at start-up: opens its store, gives each queue its messages, and starts the
//! store's task.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;

use super::{NodeState, ShardMessage};
use crate::base::{BootEpoch, LogId, Seq};
use crate::config::Scrub;
use crate::queues::quorum::{ReplicaLimits, owner_of};
use crate::queues::{ClusterQueues, Partition};
use crate::runtime::Runtime;
use crate::storage::{DataDir, Options, ScrubOptions, Store};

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
    let catalog = node_state.catalog.snapshot();
    let defs: BTreeMap<_, _> = catalog
        .all_queues()
        .filter(|def| def.queue.log == log)
        .map(|def| (def.queue.id, def))
        .collect();

    let path = &setup.paths[usize::from(log.0)];
    let disk = runtime
        .open_disk(path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    let options = Options {
        metrics: node_state.log_metrics[usize::from(log.0)].clone(),
        ..setup.store_options.clone()
    };
    let (store, mut recovered) =
        Store::open(disk, options, |id| defs.contains_key(&owner_of(id))).await?;

    let first_seq = Seq(setup.epoch.first_id());
    let mut partition = Partition::new(store.clone(), first_seq);
    if let Some(cluster) = &node_state.cluster {
        let cluster_queues = ClusterQueues::new(
            cluster.me(),
            log,
            store.clone(),
            first_seq,
            setup.replica_limits,
            runtime.random_seed()?,
        );
        partition.cluster_queues = Some(cluster_queues.into());
    }
    for def in defs.into_values() {
        partition.add_queue(
            def.clone(),
            |id| recovered.remove(&id).unwrap_or_default(),
            setup.maybe_delivered_below,
            node_state.now(),
        );
    }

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
