//! One core's loop. It joins sockets to connections and queues to their logs, and trades batches with other shards.
//! It is a single task that never waits in the middle of a turn, so nothing in it needs a lock.

mod cluster_events;
mod inboxes;
mod node_state;
mod recovery;
mod resource_monitor;

use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

pub use self::inboxes::{Inboxes, ShardMessage};
pub use self::node_state::NodeState;
pub(crate) use self::node_state::{Listener, ShardMetrics};
pub use self::recovery::LogSetup;
pub use self::resource_monitor::ResourceMonitor;
use crate::base::{Address, Deadline, LogId, Seq, ShardId};
use crate::catalog::{Change, DeclareRules};
use crate::client::ShardContext;
use crate::message::{BUDGET_POLL_INTERVAL, DeliveryBudget, DropReason, Events};
use crate::net::ConnectionTable;
use crate::queues::dead_letter::DeadLetterPublisher;
use crate::queues::{ClusterQueues, Partition};
use crate::runtime::Runtime;
use crate::runtime::disk::Disk;
use crate::storage::{self, Recovered};

/// Publishes are passed on once this much has been read, while their bytes are still in the CPU's cache.
const BATCH_BYTES: usize = 128 << 10;
/// Enough for a request to reach a local queue and its answer to come back within one turn.
const MAIL_ROUNDS: usize = 3;
const SHUTDOWN: &str = "broker forced connection closure with reason 'shutdown'";

/// Call [`open`](Self::open), and then poll [`run`](Self::run) to its end on the same thread.
/// Everything else reaches a shard as [`Mail`].
pub struct Shard<R: Runtime> {
    id: ShardId,
    node_state: Arc<NodeState>,
    context: ShardContext,
    connections: ConnectionTable,
    partitions: Partitions<R::Disk>,
    dead_letter_publisher: DeadLetterPublisher,
    runtime: R,
    stage: Stage,
}

/// The logs whose number is the shard's, modulo the shard count, in order.
struct Partitions<D: Disk> {
    all: Vec<Partition<D>>,
    shard_count: u16,
}

impl<D: Disk> Partitions<D> {
    fn of(&mut self, log: LogId) -> &mut Partition<D> {
        &mut self.all[usize::from(log.0 / self.shard_count)]
    }

    /// None on a lone node.
    fn cluster_queues(&mut self) -> impl Iterator<Item = &mut ClusterQueues<D>> {
        self.all
            .iter_mut()
            .filter_map(|partition| partition.cluster_queues.as_deref_mut())
    }

    fn send_peer_batches(&mut self, node_state: &NodeState) {
        let Some(cluster) = &node_state.cluster else {
            return;
        };
        for cluster_queues in self.cluster_queues() {
            let log = cluster_queues.log();
            for (to, batch) in cluster_queues.take_batches() {
                if to == cluster.me() {
                    node_state
                        .inboxes
                        .inbox(log.shard(node_state.inboxes.shard_count()))
                        .send(ShardMessage::PeerBatch {
                            from: to,
                            log,
                            batch,
                        });
                } else {
                    cluster.links.send(to, batch);
                }
            }
        }
    }
}

enum Stage {
    Serving,
    /// Whom to tell once the shard is quiet, until it has.
    Quiescing(Option<mpsc::Sender<()>>),
    Stopped,
    /// A log has failed, so nothing more may be confirmed.
    Failed(storage::Error),
}

impl<R: Runtime> Shard<R> {
    /// Opens the shard's logs, and restores their queues.
    pub async fn open(
        id: ShardId,
        node_state: Arc<NodeState>,
        setup: &LogSetup,
        mut runtime: R,
    ) -> anyhow::Result<Self> {
        let shard_count = node_state.inboxes.shard_count();
        let mut partitions = Partitions {
            all: Vec::new(),
            shard_count,
        };
        for log in (id.0..setup.paths.len() as u16).step_by(shard_count.into()) {
            partitions
                .all
                .push(recovery::restore(LogId(log), &node_state, setup, &mut runtime).await?);
        }
        let mut context = ShardContext::new(
            node_state.server.clone(),
            node_state.catalog.snapshot(),
            node_state.now(),
            runtime.random_seed()?,
        );
        refresh(&mut context, &node_state);
        context.outbox.budget = delivery_budget(&node_state);
        context.counters = node_state.shard_metrics[usize::from(id.0)].totals.clone();
        // Counts are right from the first request on. What fell due meanwhile goes out when the shards run.
        let mut dead_letter_publisher = DeadLetterPublisher::new(id);
        partitions
            .all
            .iter_mut()
            .for_each(|partition| partition.flush(Some(&mut dead_letter_publisher), &mut context));
        let connections = ConnectionTable::new(id, &node_state.config.amqp);
        Ok(Self {
            id,
            node_state,
            context,
            connections,
            partitions,
            dead_letter_publisher,
            runtime,
            stage: Stage::Serving,
        })
    }

    /// Serves until told to stop, and returns once its logs are flushed. An error means that a log
    /// has failed, and the node must not go on.
    pub async fn run(mut self) -> Result<(), storage::Error> {
        let node_state = self.node_state.clone();
        let metrics = &node_state.shard_metrics[usize::from(self.id.0)];
        loop {
            let started = Instant::now();
            self.turn(&node_state);
            if R::CHECKS_INVARIANTS {
                self.check_invariants();
            }
            self.update_shard_metrics(metrics);
            metrics.busy_nanos.add(started.elapsed().as_nanos() as u64);
            match self.stage {
                Stage::Serving | Stage::Quiescing(_) => {}
                Stage::Stopped => return self.close_logs().await,
                Stage::Failed(error) => return Err(error),
            }
            yield_now().await;
            poll_fn(|task| self.poll_work(task)).await;
        }
    }

    fn check_invariants(&self) {
        self.connections.check_invariants();
        for partition in &self.partitions.all {
            partition.check_invariants();
        }
    }

    fn update_shard_metrics(&self, metrics: &ShardMetrics) {
        let partitions = &self.partitions.all;
        let queue_count: usize = partitions.iter().map(Partition::queue_count).sum();
        let is_disk_full = partitions.iter().any(|partition| partition.store.is_full());
        metrics.connections.set(self.connections.count() as u64);
        metrics.queues.set(queue_count as u64);
        metrics.disk_full.set(is_disk_full.into());
    }

    async fn close_logs(mut self) -> Result<(), storage::Error> {
        for partition in &mut self.partitions.all {
            partition.close(&mut self.context);
        }
        let inbox = self.node_state.inboxes.inbox(self.id);
        let mut open_count = self.partitions.all.len();
        while open_count > 0 {
            poll_fn(|task| inbox.poll_ready(task)).await;
            for message in inbox.take() {
                if let ShardMessage::LogEnded(result) = message {
                    result?;
                    open_count -= 1;
                }
            }
        }
        Ok(())
    }

    fn poll_work(&mut self, task: &mut std::task::Context) -> Poll<()> {
        let partitions = &self.partitions.all;
        let has_work = self
            .node_state
            .inboxes
            .inbox(self.id)
            .poll_ready(task)
            .is_ready()
            || self.dead_letter_publisher.has_work(&self.context)
            || self.connections.poll_ready(task).is_ready()
            || partitions
                .iter()
                .any(|partition| partition.store.poll_progress(task).is_ready());
        if has_work {
            return Poll::Ready(());
        }
        let mut deadline = partitions
            .iter()
            .map(Partition::next_timeout)
            .fold(self.connections.next_timeout(), Deadline::or)
            .or(self.dead_letter_publisher.next_timeout());
        if self.context.outbox.budget.has_waiters() {
            let poll_at = self.context.now.steady + BUDGET_POLL_INTERVAL;
            deadline = deadline.or(Deadline::steady(Some(poll_at)));
        }
        match deadline.wake_at(self.node_state.now()) {
            Some(time) => self.runtime.poll_timer(Duration::from_millis(time.0), task),
            None => Poll::Pending,
        }
    }

    /// Reads once from each connection that has input, and does all that follows from it.
    fn turn(&mut self, node_state: &NodeState) {
        refresh(&mut self.context, node_state);
        self.connections.wake(&mut self.context);
        self.partitions
            .all
            .iter_mut()
            .for_each(|partition| partition.wake(self.context.now));
        let budget = &mut self.context.outbox.budget;
        while let Some(queue) = budget.next_admitted(self.context.now.steady) {
            self.partitions.of(queue.log).resume_deliveries(queue.id);
        }
        for _ in 0..self.connections.readable_count() {
            self.connections
                .read_next(&mut self.context, |context| refresh(context, node_state));
            if self.context.outbox.publish_bytes() >= BATCH_BYTES {
                self.process_and_flush(node_state);
            }
        }
        self.process_and_flush(node_state);
        if let Stage::Quiescing(waiter) = &mut self.stage
            && self.connections.count() == 0
            && self.dead_letter_publisher.is_idle()
        {
            waiter
                .take()
                .into_iter()
                .for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Trades mail, and then writes. In that order, so whatever a client has been told is already in the inboxes, ahead
    /// of anything that it or another client does next.
    fn process_and_flush(&mut self, node_state: &NodeState) {
        for _ in 0..MAIL_ROUNDS {
            self.dispatch(node_state);
            for message in node_state.inboxes.inbox(self.id).take() {
                refresh(&mut self.context, node_state);
                self.handle(message, node_state);
            }
            for notice in self.dead_letter_publisher.take_notices(&mut self.context) {
                self.partitions
                    .of(notice.source.log)
                    .handle_notice(notice, self.context.now);
            }
            let is_serving = matches!(self.stage, Stage::Serving);
            for partition in &mut self.partitions.all {
                partition.flush(
                    is_serving.then_some(&mut self.dead_letter_publisher),
                    &mut self.context,
                );
            }
            self.connections.advance(&mut self.context);
            if self.context.outbox.is_empty() {
                break;
            }
        }
        self.dispatch(node_state);
        self.connections.write(&mut self.context);
        self.dispatch(node_state);
    }

    fn dispatch(&mut self, node_state: &NodeState) {
        node_state.inboxes.dispatch(&mut self.context.outbox);
        self.partitions.send_peer_batches(node_state);
        for (asker, command) in self.context.commands.drain(..) {
            let sender = self.node_state.clone();
            let reply = move |outcome: Result<_, _>| {
                if let Some(to) = asker {
                    sender
                        .inboxes
                        .inbox(to.connection.shard)
                        .send(ShardMessage::CommandResult(to, outcome.map(drop)));
                }
            };
            let command = DeclareRules::from(node_state.config.declares).attach(command);
            node_state.catalog.submit(command, Box::new(reply));
        }
    }

    fn handle(&mut self, message: ShardMessage, node_state: &NodeState) {
        let context = &mut self.context;
        match message {
            _ if matches!(self.stage, Stage::Failed(_)) => {}
            ShardMessage::Requests(log, requests) => {
                self.partitions.of(log).handle_requests(
                    &requests,
                    context.now,
                    &mut context.outbox,
                );
                context.outbox.recycle_requests(requests);
            }
            ShardMessage::Events(events) => {
                self.handle_events(&events);
                self.context.outbox.recycle_events(events);
            }
            ShardMessage::Accepted(socket, tls) => {
                if matches!(self.stage, Stage::Serving)
                    && !node_state.is_drained()
                    && let Err(error) = self.connections.add(socket, tls, context)
                {
                    tracing::info!(target: "connection", "a new connection was lost at once: {error}");
                }
            }
            ShardMessage::CatalogChange(change) => self.handle_change(change),
            ShardMessage::CommandResult(to, outcome) => {
                if let Some(connection) = self.connections.connection(to.connection.serial) {
                    connection.handle_outcome(to.channel, outcome, context);
                }
            }
            ShardMessage::PeerBatch { from, log, batch } => {
                if let Some(cluster_queues) = &mut self.partitions.of(log).cluster_queues {
                    cluster_queues.handle_batch(from, batch, context.now, &mut context.outbox);
                }
            }
            ShardMessage::LinkChanged { node, is_up } => {
                self.partitions.cluster_queues().for_each(|cluster_queues| {
                    cluster_queues.handle_peer(node, is_up, context.now, &mut context.outbox)
                });
            }
            ShardMessage::TransferLeadership { queue, to } => {
                self.partitions.cluster_queues().for_each(|cluster_queues| {
                    cluster_queues.transfer_leadership(queue.id, to, context.now)
                })
            }
            ShardMessage::AlarmChanged | ShardMessage::LeaseChanged => {
                self.connections.mark_all_dirty()
            }
            ShardMessage::Fence(fence) => drop(fence),
            ShardMessage::ShrinkCaches => {
                self.partitions
                    .all
                    .iter()
                    .for_each(|partition| partition.store.shrink_cache());
                mimalloc::collect(true);
            }
            ShardMessage::Inspect(reply) => reply(self.connections.report(context)),
            ShardMessage::Close(Some(id), reason) => {
                self.connections
                    .connection(id.serial)
                    .into_iter()
                    .for_each(|one| one.close(reason.clone(), context));
            }
            ShardMessage::Close(None, reason) => self
                .connections
                .connections()
                .for_each(|each| each.close(reason.clone(), context)),
            ShardMessage::Quiesce(waiter) => {
                self.connections
                    .connections()
                    .for_each(|each| each.close(SHUTDOWN.into(), context));
                self.partitions.cluster_queues().for_each(|cluster_queues| {
                    cluster_queues.transfer_all_leaderships(context.now)
                });
                self.stage = Stage::Quiescing(Some(waiter));
            }
            ShardMessage::Stop => self.stage = Stage::Stopped,
            ShardMessage::LogEnded(Err(error)) => self.stage = Stage::Failed(error),
            ShardMessage::LogEnded(Ok(())) => {
                unreachable!("a log closes only when its shard has stopped")
            }
        }
    }

    #[inline(never)]
    fn handle_events(&mut self, events: &Events) {
        for (to, event, payload) in events.with_payloads() {
            let Address::Connection { serial, .. } = to.owner else {
                debug_assert_eq!(to.owner, Address::DeadLetters(self.id));
                self.dead_letter_publisher
                    .handle_event(event, &self.context);
                continue;
            };
            if let Some(connection) = self.connections.connection(serial) {
                connection.handle_event(to.consumer, event, payload, &mut self.context);
            } else {
                self.context.handle_stray_event(to, event, payload.bytes);
            }
        }
    }

    fn handle_change(&mut self, change: Change) {
        let now = self.context.now;
        match change {
            Change::QueueCreated(def) => self.partitions.of(def.queue.log).add_queue(
                def,
                |_| Recovered::default(),
                Seq(0),
                now,
            ),
            Change::QueueChanged(def) if def.settings.deleted_at.is_some() => {
                let partition = self.partitions.of(def.queue.log);
                partition.close_queue(def, now, &mut self.context.outbox);
            }
            Change::QueueChanged(def) => self.partitions.of(def.queue.log).change_queue(def, now),
            Change::QueueDeleted(def) => {
                let partition = self.partitions.of(def.queue.log);
                let count = partition.remove_queue(def.queue.id, now, &mut self.context.outbox);
                self.dead_letter_publisher.count_dropped(
                    &def,
                    DropReason::Deleted,
                    count,
                    &self.context,
                );
            }
            Change::AccessChanged => self.connections.mark_all_dirty(),
        }
    }
}

/// All shards together may fill a quarter of the memory watermark with large deliveries.
fn delivery_budget(node_state: &NodeState) -> DeliveryBudget {
    let node_bytes = node_state.resources.memory_limit_bytes.get() as usize / 4;
    let shard_bytes = node_bytes / usize::from(node_state.inboxes.shard_count());
    DeliveryBudget::new(shard_bytes)
}

/// Brings the time, the alarm, the lease and the catalog up to date.
fn refresh(context: &mut ShardContext, node_state: &NodeState) {
    context.now = node_state.now();
    context.alarm = node_state.alarm();
    // The lease is read before the snapshot, since it vouches only for a snapshot at least as new.
    context.has_lease = context.now.steady < node_state.catalog.lease_until();
    if context.catalog.version() != node_state.catalog.version() {
        context.catalog = node_state.catalog.snapshot();
    }
    context.is_acknowledged = node_state.catalog.is_acknowledged(&context.catalog);
}
