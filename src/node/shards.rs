//! The shards' threads: starts them together, and stops them in two steps so that none leaves another waiting.

use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::runtime::{self, Uring};
use crate::shard::{LogSetup, NodeState, Shard, ShardMessage};
use crate::storage::DataDir;

/// How long clients get to answer `connection.close` at a stop.
const GRACE: Duration = Duration::from_secs(2);

pub(crate) struct Shards {
    node_state: Arc<NodeState>,
    threads: Vec<JoinHandle<()>>,
}

impl Shards {
    /// Returns once every shard has restored its queues. With more shards than `cpus`, they share.
    pub(crate) fn start(
        node_state: &Arc<NodeState>,
        data_dir: &Arc<DataDir>,
        cpus: &[usize],
    ) -> anyhow::Result<Self> {
        let (report, reports) = mpsc::channel();
        let (mut threads, shard_count) =
            (Vec::new(), usize::from(node_state.inboxes.shard_count()));
        let busy_poll = if shard_count > cpus.len() {
            Duration::ZERO
        } else {
            node_state.config.busy_poll
        };
        // A queue is on the same shard of every node, so nodes that share a machine must not pin their shards alike.
        let stride = if shard_count < cpus.len() {
            shard_count
        } else {
            1
        };
        let first_cpu = node_state.config.clustering.node_name.port_offset() * stride % cpus.len();
        for (id, &cpu) in node_state
            .inboxes
            .shards()
            .zip(cpus.iter().cycle().skip(first_cpu))
        {
            let node_state = node_state.clone();
            let setup = LogSetup::of(data_dir, node_state.config.scrub);
            let report = report.clone();
            let serve = move || {
                let name = format!("shard-{}", id.0);
                let result = runtime::run_pinned(&name, cpu, busy_poll, async {
                    let shard = Shard::open(id, node_state, &setup, Uring::default()).await?;
                    _ = report.send(Ok(()));
                    if let Err(error) = shard.run().await {
                        // Nobody knows what the disk holds now. A restart finds out.
                        tracing::error!("stopping, because the log cannot go on: {error}");
                        std::process::exit(1);
                    }
                    Ok(())
                });
                if let Err(error) = result.map_err(anyhow::Error::from).flatten() {
                    _ = report.send(Err(error));
                }
            };
            threads.push(
                thread::Builder::new()
                    .name("io-helper".into())
                    .spawn(serve)?,
            );
        }
        reports
            .iter()
            .take(threads.len())
            .collect::<anyhow::Result<()>>()?;
        Ok(Self {
            node_state: node_state.clone(),
            threads,
        })
    }

    /// Closes every connection, and waits until the dead letters in transit have arrived.
    pub(crate) fn quiesce(&self) {
        let (waiter, answers) = mpsc::channel();
        self.node_state
            .inboxes
            .broadcast(|| ShardMessage::Quiesce(waiter.clone()));
        let deadline = Instant::now() + GRACE;
        for _ in &self.threads {
            _ = answers.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Returns once every log is flushed.
    pub(crate) fn stop(self) {
        self.node_state.inboxes.broadcast(|| ShardMessage::Stop);
        self.threads
            .into_iter()
            .for_each(|thread| thread.join().expect("a panic ends the process"));
    }
}
