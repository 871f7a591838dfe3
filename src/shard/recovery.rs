//! Brings one log back at start-up: opens its store, gives each queue its messages, and starts the store's task.

use std::sync::Arc;

use anyhow::Context;
use foldhash::HashMap;

use super::host::Host;
use super::{Broker, Mail, Sites};
use crate::cluster::queues::{Guests, Limits, owner_of};
use crate::message::{LogId, Seq, ShardId};
use crate::runtime::{self, disk::DirectDisk};
use crate::store::{DataDir, Options, Store};

pub async fn restore(
    log: LogId,
    broker: &Arc<Broker>,
    data_dir: &DataDir,
) -> anyhow::Result<Host<DirectDisk>> {
    let catalog = broker.catalog.snapshot();
    let defs: HashMap<_, _> = catalog
        .all_queues()
        .filter(|def| def.queue.log == log)
        .map(|def| (def.queue.id, def))
        .collect();

    let path = data_dir.log_path(log);
    let disk =
        DirectDisk::open(&path).with_context(|| format!("cannot open {}", path.display()))?;
    let options = Options {
        meters: broker.log_meters[usize::from(log.0)].clone(),
        ..Options::default()
    };
    let (store, mut recovered) =
        Store::open(disk, options, |id| defs.contains_key(&owner_of(id))).await?;

    let first_seq = Seq(data_dir.epoch().first_id());
    let mut host = Host::new(store.clone(), first_seq);
    if let Some(cluster) = &broker.cluster {
        let guests = Guests(ShardId(broker.post.management().0 + 1 + log.0));
        host.sites = Some(
            Sites::new(
                cluster.me(),
                (log, guests),
                store.clone(),
                first_seq,
                Limits::default(),
                getrandom::u64()?,
            )
            .into(),
        );
    }
    let maybe_delivered_below = data_dir.maybe_delivered_below();
    for def in defs.into_values() {
        host.add_queue(
            def.clone(),
            |id| recovered.remove(&id).unwrap_or_default(),
            maybe_delivered_below,
            broker.now(),
        );
    }

    let broker = broker.clone();
    runtime::spawn(async move {
        if let Err(error) = store.run().await {
            // Nobody knows what the disk holds now. Nothing more may be confirmed, and a restart finds out.
            tracing::error!("stopping, because the log cannot go on: {error}");
            std::process::exit(1);
        }
        broker
            .post
            .inbox(log.shard(broker.post.shard_count()))
            .send(Mail::LogClosed);
    })?;
    Ok(host)
}
