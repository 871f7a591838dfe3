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
pub use self::node_state::{Listener, NodeState, ShardMetrics};
pub use self::recovery::LogSetup;
pub use self::resource_monitor::ResourceMonitor;
use crate::base::{Deadline, LogId, Seq, ShardId};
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
    broker: Arc<NodeState>,
    context: ShardContext,
    lines: ConnectionTable,
    hosts: Partitions<R::Disk>,
    forwarder: DeadLetterPublisher,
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
    fn sites(&mut self) -> impl Iterator<Item = &mut ClusterQueues<D>> {
        self.all
            .iter_mut()
            .filter_map(|host| host.sites.as_deref_mut())
    }

    fn send_peer_batches(&mut self, broker: &NodeState) {
        let Some(cluster) = &broker.cluster else {
            return;
        };
        for sites in self.sites() {
            let log = sites.log();
            for (to, parcel) in sites.take_parcels() {
                if to == cluster.me() {
                    broker
                        .inboxes
                        .inbox(log.shard(broker.inboxes.shard_count()))
                        .send(ShardMessage::PeerBatch {
                            from: to,
                            log,
                            parcel,
                        });
                } else {
                    cluster.links.send(to, parcel);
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
        broker: Arc<NodeState>,
        setup: &LogSetup,
        mut runtime: R,
    ) -> anyhow::Result<Self> {
        let shard_count = broker.inboxes.shard_count();
        let mut hosts = Partitions {
            all: Vec::new(),
            shard_count,
        };
        for log in (id.0..setup.paths.len() as u16).step_by(shard_count.into()) {
            hosts
                .all
                .push(recovery::restore(LogId(log), &broker, setup, &mut runtime).await?);
        }
        let mut context = ShardContext::new(
            broker.server.clone(),
            broker.catalog.snapshot(),
            broker.now(),
            runtime.random_seed()?,
        );
        refresh(&mut context, &broker);
        context.outbox.budget = delivery_budget(&broker);
        context.counters = broker.shard_meters[usize::from(id.0)].totals.clone();
        // Counts are right from the first request on. What fell due meanwhile goes out when the shards run.
        let mut forwarder = DeadLetterPublisher::new(id);
        hosts
            .all
            .iter_mut()
            .for_each(|host| host.flush(Some(&mut forwarder), &mut context));
        let lines = ConnectionTable::new(id, &broker.config.amqp);
        Ok(Self {
            id,
            broker,
            context,
            lines,
            hosts,
            forwarder,
            runtime,
            stage: Stage::Serving,
        })
    }

    /// Serves until told to stop, and returns once its logs are flushed. An error means that a log
    /// has failed, and the node must not go on.
    pub async fn run(mut self) -> Result<(), storage::Error> {
        let broker = self.broker.clone();
        let meters = &broker.shard_meters[usize::from(self.id.0)];
        loop {
            let started = Instant::now();
            self.turn(&broker);
            if R::CHECKS_INVARIANTS {
                self.check_invariants();
            }
            self.update_meters(meters);
            meters.busy_nanos.add(started.elapsed().as_nanos() as u64);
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
        self.lines.check_invariants();
        for host in &self.hosts.all {
            host.check_invariants();
        }
    }

    fn update_meters(&self, meters: &ShardMetrics) {
        let hosts = &self.hosts.all;
        let queue_count: usize = hosts.iter().map(Partition::queue_count).sum();
        let is_disk_full = hosts.iter().any(|host| host.store.is_full());
        meters.connections.set(self.lines.count() as u64);
        meters.queues.set(queue_count as u64);
        meters.disk_full.set(is_disk_full.into());
    }

    async fn close_logs(mut self) -> Result<(), storage::Error> {
        for host in &mut self.hosts.all {
            host.close(&mut self.context);
        }
        let inbox = self.broker.inboxes.inbox(self.id);
        let mut open_count = self.hosts.all.len();
        while open_count > 0 {
            poll_fn(|task| inbox.poll_ready(task)).await;
            for mail in inbox.take() {
                if let ShardMessage::LogEnded(result) = mail {
                    result?;
                    open_count -= 1;
                }
            }
        }
        Ok(())
    }

    fn poll_work(&mut self, task: &mut std::task::Context) -> Poll<()> {
        let hosts = &self.hosts.all;
        let has_work = self
            .broker
            .inboxes
            .inbox(self.id)
            .poll_ready(task)
            .is_ready()
            || self.forwarder.has_work(&self.context)
            || self.lines.poll_ready(task).is_ready()
            || hosts
                .iter()
                .any(|host| host.store.poll_progress(task).is_ready());
        if has_work {
            return Poll::Ready(());
        }
        let mut deadline = hosts
            .iter()
            .map(Partition::next_timeout)
            .fold(self.lines.next_timeout(), Deadline::or)
            .or(self.forwarder.next_timeout());
        if self.context.outbox.budget.has_waiters() {
            let poll_at = self.context.now.steady + BUDGET_POLL_INTERVAL;
            deadline = deadline.or(Deadline::steady(Some(poll_at)));
        }
        match deadline.wake_at(self.broker.now()) {
            Some(time) => self.runtime.poll_timer(Duration::from_millis(time.0), task),
            None => Poll::Pending,
        }
    }

    /// Reads once from each connection that has input, and does all that follows from it.
    fn turn(&mut self, broker: &NodeState) {
        refresh(&mut self.context, broker);
        self.lines.wake(&mut self.context);
        self.hosts
            .all
            .iter_mut()
            .for_each(|host| host.wake(self.context.now));
        let budget = &mut self.context.outbox.budget;
        while let Some(queue) = budget.next_admitted(self.context.now.steady) {
            self.hosts.of(queue.log).resume_deliveries(queue.id);
        }
        for _ in 0..self.lines.readable_count() {
            self.lines
                .read_next(&mut self.context, |context| refresh(context, broker));
            if self.context.outbox.publish_bytes() >= BATCH_BYTES {
                self.process_and_flush(broker);
            }
        }
        self.process_and_flush(broker);
        if let Stage::Quiescing(waiter) = &mut self.stage
            && self.lines.count() == 0
            && self.forwarder.is_idle()
        {
            waiter
                .take()
                .into_iter()
                .for_each(|waiter| _ = waiter.send(()));
        }
    }

    /// Trades mail, and then writes. In that order, so whatever a client has been told is already in the inboxes, ahead
    /// of anything that it or another client does next.
    fn process_and_flush(&mut self, broker: &NodeState) {
        for _ in 0..MAIL_ROUNDS {
            self.dispatch(broker);
            for mail in broker.inboxes.inbox(self.id).take() {
                refresh(&mut self.context, broker);
                self.handle(mail, broker);
            }
            for notice in self.forwarder.take_notices(&mut self.context) {
                self.hosts
                    .of(notice.source.log)
                    .handle_notice(notice, self.context.now);
            }
            let is_serving = matches!(self.stage, Stage::Serving);
            for host in &mut self.hosts.all {
                host.flush(is_serving.then_some(&mut self.forwarder), &mut self.context);
            }
            self.lines.advance(&mut self.context);
            if self.context.outbox.is_empty() {
                break;
            }
        }
        self.dispatch(broker);
        self.lines.write(&mut self.context);
        self.dispatch(broker);
    }

    fn dispatch(&mut self, broker: &NodeState) {
        broker.inboxes.dispatch(&mut self.context.outbox);
        self.hosts.send_peer_batches(broker);
        for (asker, command) in self.context.commands.drain(..) {
            let sender = self.broker.clone();
            let reply = move |outcome: Result<_, _>| {
                if let Some(to) = asker {
                    sender
                        .inboxes
                        .inbox(to.connection.shard)
                        .send(ShardMessage::CommandResult(to, outcome.map(drop)));
                }
            };
            let command = DeclareRules::from(broker.config.declares).attach(command);
            broker.catalog.submit(command, Box::new(reply));
        }
    }

    fn handle(&mut self, mail: ShardMessage, broker: &NodeState) {
        let context = &mut self.context;
        match mail {
            _ if matches!(self.stage, Stage::Failed(_)) => {}
            ShardMessage::Requests(log, requests) => {
                self.hosts
                    .of(log)
                    .handle_requests(&requests, context.now, &mut context.outbox);
                context.outbox.recycle_requests(requests);
            }
            ShardMessage::Events(events) => {
                self.handle_events(&events);
                self.context.outbox.recycle_events(events);
            }
            ShardMessage::Accepted(socket, tls) => {
                if matches!(self.stage, Stage::Serving)
                    && !broker.is_drained()
                    && let Err(error) = self.lines.add(socket, tls, context)
                {
                    tracing::info!(target: "connection", "a new connection was lost at once: {error}");
                }
            }
            ShardMessage::CatalogChange(change) => self.handle_change(change),
            ShardMessage::CommandResult(to, outcome) => {
                if let Some(connection) = self.lines.connection(to.connection.serial) {
                    connection.handle_outcome(to.consumer.channel, outcome, context);
                }
            }
            ShardMessage::PeerBatch { from, log, parcel } => {
                if let Some(sites) = &mut self.hosts.of(log).sites {
                    sites.handle_parcel(from, parcel, context.now, &mut context.outbox);
                }
            }
            ShardMessage::LinkChanged { node, is_up } => {
                self.hosts.sites().for_each(|sites| {
                    sites.handle_peer(node, is_up, context.now, &mut context.outbox)
                });
            }
            ShardMessage::TransferLeadership { queue, to } => self
                .hosts
                .sites()
                .for_each(|sites| sites.transfer_leadership(queue.id, to, context.now)),
            ShardMessage::AlarmChanged | ShardMessage::LeaseChanged => self.lines.mark_all_dirty(),
            ShardMessage::Fence(fence) => drop(fence),
            ShardMessage::ShrinkCaches => {
                self.hosts
                    .all
                    .iter()
                    .for_each(|host| host.store.shrink_cache());
                mimalloc::collect(true);
            }
            ShardMessage::Inspect(reply) => reply(self.lines.report(context)),
            ShardMessage::Close(Some(id), reason) => {
                self.lines
                    .connection(id.serial)
                    .into_iter()
                    .for_each(|one| one.close(reason.clone(), context));
            }
            ShardMessage::Close(None, reason) => self
                .lines
                .connections()
                .for_each(|each| each.close(reason.clone(), context)),
            ShardMessage::Quiesce(waiter) => {
                self.lines
                    .connections()
                    .for_each(|each| each.close(SHUTDOWN.into(), context));
                self.hosts
                    .sites()
                    .for_each(|sites| sites.transfer_all_leaderships(context.now));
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
            if to.connection.serial == DeadLetterPublisher::SERIAL {
                self.forwarder.handle_event(event, &self.context);
            } else if let Some(connection) = self.lines.connection(to.connection.serial) {
                connection.handle_event(to.consumer, event, payload, &mut self.context);
            } else {
                self.context.handle_stray_event(to, event, payload.bytes);
            }
        }
    }

    fn handle_change(&mut self, change: Change) {
        let now = self.context.now;
        match change {
            Change::QueueCreated(def) => {
                self.hosts
                    .of(def.queue.log)
                    .add_queue(def, |_| Recovered::default(), Seq(0), now)
            }
            Change::QueueChanged(def) if def.settings.deleted_at.is_some() => {
                let host = self.hosts.of(def.queue.log);
                host.close_queue(def, now, &mut self.context.outbox);
            }
            Change::QueueChanged(def) => self.hosts.of(def.queue.log).change_queue(def, now),
            Change::QueueDeleted(def) => {
                let host = self.hosts.of(def.queue.log);
                let count = host.remove_queue(def.queue.id, now, &mut self.context.outbox);
                self.forwarder
                    .count_dropped(&def, DropReason::Deleted, count, &self.context);
            }
            Change::AccessChanged => self.lines.mark_all_dirty(),
        }
    }
}

/// All shards together may fill a quarter of the memory watermark with large deliveries.
fn delivery_budget(broker: &NodeState) -> DeliveryBudget {
    let node_bytes = broker.resources.memory_limit_bytes.get() as usize / 4;
    let shard_bytes = node_bytes / usize::from(broker.inboxes.shard_count());
    DeliveryBudget::new(shard_bytes, ShardId(broker.inboxes.management().0 + 1))
}

/// Brings the time, the alarm, the lease and the catalog up to date.
fn refresh(context: &mut ShardContext, broker: &NodeState) {
    context.now = broker.now();
    context.alarm = broker.alarm();
    // The lease is read before the snapshot, since it vouches only for a snapshot at least as new.
    context.has_lease = context.now.steady < broker.catalog.lease_until();
    if context.catalog.version() != broker.catalog.version() {
        context.catalog = broker.catalog.snapshot();
    }
    context.is_acknowledged = broker.catalog.is_acknowledged(&context.catalog);
}
