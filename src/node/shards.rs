//! The shards' threads. They start together, and stop in two steps, so that no shard ends while
//! another still waits for its answers.

use std::collections::BTreeSet;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::base::{IoBackend, ShardId};
use crate::runtime::machine::Cpus;
use crate::runtime::{Executor, Linux};
use crate::shard::{LogSetup, NodeState, Shard, ShardMessage};
use crate::storage::DataDir;

/// How long clients get to answer `connection.close` at a stop.
const CLOSE_GRACE_PERIOD: Duration = Duration::from_secs(2);

pub(super) struct Shards {
    node_state: Arc<NodeState>,
    threads: Vec<JoinHandle<()>>,
}

/// What one shard's thread starts with.
struct ShardThread {
    id: ShardId,
    cpu: Option<usize>,
    busy_poll: Duration,
    node_state: Arc<NodeState>,
    setup: LogSetup,
    /// Told which backend the shard runs on and why, as a line for the log.
    chosen_backend: mpsc::Sender<anyhow::Result<String>>,
    /// Told once the shard has restored its queues, or has failed to.
    opened: mpsc::Sender<anyhow::Result<()>>,
}

impl Shards {
    /// Returns once every shard has restored its queues. If there are more shards than `cpus`, some
    /// share a CPU.
    pub(super) fn start(
        node_state: &Arc<NodeState>,
        data_dir: &DataDir,
        cpus: &Cpus,
    ) -> anyhow::Result<Self> {
        let config = &node_state.config;
        let shard_count = usize::from(node_state.inboxes.shard_count());
        // Busy polling on a shared CPU would only hold up the other shard.
        let busy_poll = if shard_count > cpus.usable_count {
            Duration::ZERO
        } else {
            config.busy_poll
        };
        // A queue is on the same shard of every node. So nodes that share a machine start at
        // different CPUs, or all replicas of a busy queue would run on one.
        let cpu_count = cpus.allowed.len();
        let stride = if shard_count < cpu_count {
            shard_count
        } else {
            1
        };
        let first_cpu = config.clustering.node_name.port_offset() * stride;

        let (chosen_backend, chosen_backends) = mpsc::channel();
        let (opened, open_results) = mpsc::channel();
        let mut threads = Vec::new();
        for id in node_state.inboxes.shards() {
            let cpu = cpus.allowed[(first_cpu + usize::from(id.0)) % cpu_count];
            let shard = ShardThread {
                id,
                cpu: (!cpus.are_shared()).then_some(cpu),
                busy_poll,
                node_state: node_state.clone(),
                setup: LogSetup::of(data_dir, config.scrub),
                chosen_backend: chosen_backend.clone(),
                opened: opened.clone(),
            };
            // glommio's helper thread inherits this name, and the shard then takes its own.
            let builder = thread::Builder::new().name("io-helper".into());
            threads.push(builder.spawn(move || shard.run())?);
        }
        // Shards differ only if the locked memory was enough for some of their rings.
        let lines = chosen_backends.iter().take(shard_count);
        for line in lines.collect::<Result<BTreeSet<_>, _>>()? {
            tracing::info!("{line}");
        }
        for result in open_results.iter().take(shard_count) {
            result?;
        }
        Ok(Self {
            node_state: node_state.clone(),
            threads,
        })
    }

    /// Closes every connection, and waits until the dead letters in transit have arrived.
    pub(super) fn quiesce(&self) {
        let (waiter, answers) = mpsc::channel();
        self.node_state
            .inboxes
            .broadcast(|| ShardMessage::Quiesce(waiter.clone()));
        let deadline = Instant::now() + CLOSE_GRACE_PERIOD;
        for _ in &self.threads {
            _ = answers.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Returns once every log is flushed.
    pub(super) fn stop(self) {
        self.node_state.inboxes.broadcast(|| ShardMessage::Stop);
        for thread in self.threads {
            thread.join().expect("a panic ends the process");
        }
    }
}

impl ShardThread {
    fn run(self) {
        let (executor, line) = match self.start_executor() {
            Ok(started) => started,
            Err(error) => {
                _ = self.chosen_backend.send(Err(error));
                return;
            }
        };
        _ = self.chosen_backend.send(Ok(line));
        executor.name_thread(&format!("shard-{}", self.id.0));
        let result = executor.run(self.busy_poll, self.serve());
        if let Err(error) = result.map_err(anyhow::Error::from).flatten() {
            _ = self.opened.send(Err(error));
        }
    }

    /// Takes io_uring where it works and epoll elsewhere, unless the configuration names one.
    fn start_executor(&self) -> anyhow::Result<(Executor, String)> {
        const ON_EPOLL: &str = "running on epoll with disk threads";
        let start = |backend| Executor::new(backend, self.cpu);
        let started = match self.node_state.config.io_backend {
            Some(IoBackend::Epoll) => {
                let line = format!("{ON_EPOLL}, as io_backend says. Set it to auto for io_uring");
                (start(IoBackend::Epoll)?, line)
            }
            forced => match start(IoBackend::IoUring) {
                Ok(executor) => {
                    let line = "running on io_uring. For epoll, set io_backend = epoll";
                    (executor, line.to_owned())
                }
                Err(cause) if forced.is_some() => {
                    anyhow::bail!("{cause}. To run without it, set io_backend = auto")
                }
                Err(cause) => (
                    start(IoBackend::Epoll)?,
                    format!("{ON_EPOLL}, because {cause}"),
                ),
            },
        };
        Ok(started)
    }

    async fn serve(&self) -> anyhow::Result<()> {
        let node_state = self.node_state.clone();
        let shard = Shard::open(self.id, node_state, &self.setup, Linux::default()).await?;
        _ = self.opened.send(Ok(()));
        if let Err(error) = shard.run().await {
            // What the disk holds is now unknown, and only the recovery at a restart can find out.
            tracing::error!("stopping, because the log cannot go on: {error}");
            std::process::exit(1);
        }
        Ok(())
    }
}
