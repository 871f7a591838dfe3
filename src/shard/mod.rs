//! One core's loop. It drives the shard's connections and queues, and carries batches between them
//! and other shards.
//!
//! A shard is a single task that never waits in the middle of a turn, so it needs no lock. It makes
//! no decision about a message: those belong to the protocols and the queues.

mod inboxes;
mod node_state;
mod recovery;

use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::task::{self, Poll};
use std::time::{Duration, Instant};

use futures_lite::future::yield_now;

pub use self::inboxes::{Inboxes, ShardMessage};
pub(crate) use self::node_state::{Listener, ShardMetrics};
pub use self::node_state::{NodeState, ResourceMonitor};
pub use self::recovery::LogSetup;
use crate::audit::Actor;
use crate::auth;
use crate::base::{Address, ChannelAddress, LogId, ShardId};
use crate::catalog::{Answer, Edit};
use crate::catalog::{CatalogChange, DeclareRules};
use crate::client::ShardContext;
use crate::message::{DeliveryBudget, Events};
use crate::net::{CloseReason, ConnectionTable, Protocol};
use crate::protocols::AnyProtocol;
use crate::queues::Submission;
use crate::queues::{DeadLetterMode, QueueContext, ShardQueues};
use crate::runtime::Runtime;
use crate::storage;

/// Publishes are passed on once this much has been read, while they are still in the CPU's cache.
const BATCH_BYTES: usize = 128 << 10;
/// How often the inbox is emptied before a write. It is enough for a request to reach a local queue
/// and for the reply to come back.
const INBOX_ROUNDS: usize = 3;
const SHUTDOWN_REASON: &str = "broker forced connection closure with reason 'shutdown'";

/// The connections and queues of one core.
///
/// Call [`open`](Self::open), and then poll [`run`](Self::run) to its end on the same thread. Other
/// threads reach a shard only by sending it a [`ShardMessage`]. To stop a node, send every shard
/// [`ShardMessage::Quiesce`], wait for all to answer, and then send [`ShardMessage::Stop`].
///
/// In each turn a shard:
///
/// 1. handles the timeouts that are due;
/// 2. reads once from each connection that has input;
/// 3. dispatches the resulting requests, as one batch for each log;
/// 4. empties its inbox of requests for its queues and events for its connections;
/// 5. writes to each socket that has output.
pub struct Shard<R: Runtime> {
    id: ShardId,
    node_state: Arc<NodeState>,
    context: ShardContext,
    connections: ConnectionTable<AnyProtocol>,
    queues: ShardQueues<R::Disk>,
    runtime: R,
    stage: Stage,
}

enum Stage {
    Serving,
    /// The connections are closing. The sender is told once they have gone and the queues are idle.
    Quiescing(mpsc::Sender<()>),
    /// The shard goes on serving the other shards, which may not be quiet yet.
    Quiet,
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
        let mut partitions = Vec::new();
        for log in (id.0..setup.paths.len() as u16).step_by(shard_count.into()) {
            partitions.push(recovery::restore(LogId(log), &node_state, setup, &mut runtime).await?);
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
        // This flush makes the queues' counts right before the first request can ask for them. Its
        // output stays in the outbox until the shard runs.
        let mut queues = ShardQueues::new(id, shard_count, partitions);
        queues.flush(DeadLetterMode::Publish, &mut queue_context(&mut context));
        let connections = ConnectionTable::new(id, &node_state.config.amqp);
        Ok(Self {
            id,
            node_state,
            context,
            connections,
            queues,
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
                Stage::Serving | Stage::Quiescing(_) | Stage::Quiet => {}
                Stage::Stopped => return self.close_logs().await,
                Stage::Failed(error) => return Err(error),
            }
            // Even a shard that always has work must let its stores and sockets be served.
            yield_now().await;
            poll_fn(|task| self.poll_work(task)).await;
        }
    }

    fn check_invariants(&self) {
        self.connections.check_invariants();
        self.queues.check_invariants();
    }

    fn update_shard_metrics(&self, metrics: &ShardMetrics) {
        metrics.connections.set(self.connections.count() as u64);
        metrics.queues.set(self.queues.queue_count() as u64);
        metrics.disk_full.set(self.queues.is_disk_full().into());
    }

    /// Tells the logs to flush and close, and waits until all have. Other messages are dropped.
    async fn close_logs(mut self) -> Result<(), storage::Error> {
        self.queues.close(&mut queue_context(&mut self.context));
        let inbox = self.node_state.inboxes.inbox(self.id);
        let mut open_count = self.queues.log_count();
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

    /// Ready if another turn is needed now. Otherwise the task is woken when one is.
    fn poll_work(&mut self, task: &mut task::Context) -> Poll<()> {
        let context = queue_context(&mut self.context);
        let inbox = self.node_state.inboxes.inbox(self.id);
        let has_work = inbox.poll_ready(task).is_ready()
            || self.connections.poll_ready(task).is_ready()
            || self.queues.poll_ready(task, &context).is_ready();
        if has_work {
            return Poll::Ready(());
        }
        let deadline = self
            .connections
            .next_timeout()
            .or(self.queues.next_timeout(&context));
        match deadline.wake_at(self.node_state.now()) {
            Some(time) => self.runtime.poll_timer(Duration::from_millis(time.0), task),
            None => Poll::Pending,
        }
    }

    /// Reads once from each connection that has input, and does all that follows from it.
    fn turn(&mut self, node_state: &NodeState) {
        refresh(&mut self.context, node_state);
        self.context.routing_budget.renew();
        self.connections.begin_turn(&mut self.context);
        self.queues
            .begin_turn(&mut queue_context(&mut self.context));
        for _ in 0..self.connections.readable_count() {
            self.connections
                .read_next(&mut self.context, |context| refresh(context, node_state));
            if self.context.outbox.publish_bytes() >= BATCH_BYTES {
                self.process_and_flush(node_state);
            }
        }
        self.process_and_flush(node_state);
        if let Stage::Quiescing(waiter) = &self.stage
            && self.connections.count() == 0
            && self.queues.is_idle()
        {
            _ = waiter.send(());
            self.stage = Stage::Quiet;
        }
    }

    /// Dispatches the outbox, handles the inbox, and only then writes to the sockets.
    ///
    /// By that order, the requests behind any reply are in their inboxes before a client can read
    /// the reply. So whatever any client of this node does next reaches a queue after them.
    fn process_and_flush(&mut self, node_state: &NodeState) {
        for round in 1..=INBOX_ROUNDS {
            self.dispatch(node_state);
            for message in node_state.inboxes.inbox(self.id).take() {
                // A refresh after a message has arrived gives a catalog at least as new as its
                // sender's. `Protocol` relies on that for events.
                refresh(&mut self.context, node_state);
                self.handle(message, node_state);
            }
            let mode = match self.stage {
                Stage::Serving if !node_state.holds_dead_letters() => DeadLetterMode::Publish,
                _ => DeadLetterMode::Keep,
            };
            self.queues
                .flush(mode, &mut queue_context(&mut self.context));
            // The connections are about to get the queues' first events, so advancing them now
            // would mean advancing them twice.
            if round == 1 && !self.context.outbox.is_empty() {
                continue;
            }
            self.connections.advance(&mut self.context);
            if self.context.outbox.is_empty() {
                break;
            }
        }
        self.dispatch(node_state);
        self.context.pending_counts.flush();
        self.connections.write(&mut self.context);
        // A socket that has taken all its output reopens its consumers' windows.
        self.dispatch(node_state);
    }

    /// Sends all that the connections and queues have produced for others.
    fn dispatch(&mut self, node_state: &NodeState) {
        while let Some(fact) = self.context.facts.pop() {
            self.context.record(&Actor::broker(), fact);
        }
        node_state.inboxes.dispatch(&mut self.context.outbox);
        self.send_peer_batches(node_state);
        for submission in self.context.commands.drain(..) {
            submit_command(&self.node_state, submission);
        }
        if !self.context.auth_requests.is_empty() {
            for (reply_to, request) in self.context.auth_requests.drain(..) {
                submit_auth_request(&self.node_state, request, reply_to);
            }
        }
    }

    fn send_peer_batches(&mut self, node_state: &NodeState) {
        let Some(cluster) = &node_state.cluster else {
            return;
        };
        let own_inbox = node_state.inboxes.inbox(self.id);
        self.queues.send_peer_batches(|to, log, batch| {
            if to == cluster.me() {
                own_inbox.send(ShardMessage::PeerBatch {
                    from: to,
                    log,
                    batch,
                });
            } else {
                cluster.links.send(to, batch);
            }
        });
    }

    fn handle(&mut self, message: ShardMessage, node_state: &NodeState) {
        if matches!(self.stage, Stage::Failed(_)) {
            return;
        }
        let context = &mut self.context;
        match message {
            ShardMessage::Requests(log, requests) => {
                self.queues
                    .handle_requests(log, &requests, &mut queue_context(context));
                context.outbox.recycle_requests(requests);
            }
            ShardMessage::Events(events) => {
                self.handle_events(&events);
                self.context.outbox.recycle_events(events);
            }
            ShardMessage::Accepted(socket, tls) => {
                let is_accepting = matches!(self.stage, Stage::Serving) && !node_state.is_drained();
                if !is_accepting {
                    return;
                }
                let added = self
                    .connections
                    .add(socket, tls, AnyProtocol::amqp091, context);
                if let Err(error) = added {
                    // A load balancer's health check does this every few seconds.
                    tracing::debug!(
                        target: "connection",
                        "a new connection was lost at once: {error}"
                    );
                }
            }
            ShardMessage::CatalogChange(CatalogChange::AccessChanged) => {
                self.connections.mark_all_dirty()
            }
            ShardMessage::CatalogChange(change) => self
                .queues
                .handle_catalog_change(change, &mut queue_context(context)),
            ShardMessage::AwaitCatalogBacklog(waiter) => self.queues.await_catalog_backlog(waiter),
            ShardMessage::CommandResult(to, result) => {
                if let Some(connection) = self.connections.connection(to.connection.serial) {
                    connection.handle_command_result(to.channel, result, context);
                }
            }
            ShardMessage::AuthReply(to, reply) => {
                if let Some(connection) = self.connections.connection(to.connection.serial) {
                    connection.handle_auth_reply(to.channel, reply, context);
                }
            }
            ShardMessage::PeerBatch { from, log, batch } => {
                self.queues
                    .handle_peer_batch(from, log, batch, &mut queue_context(context));
            }
            ShardMessage::LinkChanged { node, is_up } => {
                self.queues
                    .handle_link_change(node, is_up, &mut queue_context(context));
            }
            ShardMessage::TransferLeadership { queue, to } => {
                self.queues.transfer_leadership(queue, to, context.now);
            }
            ShardMessage::AlarmChanged | ShardMessage::LeaseChanged => {
                self.connections.mark_all_dirty()
            }
            ShardMessage::DeadLettersReleased => self.queues.wake_all(),
            ShardMessage::Fence(fence) => drop(fence),
            ShardMessage::ShrinkCaches => {
                self.queues.shrink_caches();
                mimalloc::collect(true);
            }
            ShardMessage::Inspect(reply) => reply(self.connections.report(context)),
            ShardMessage::Close(id, reason) => {
                if let Some(connection) = self.connections.connection(id.serial) {
                    connection.close(CloseReason::Forced(&reason), context);
                }
            }
            ShardMessage::CloseAll(reason) => {
                self.connections
                    .close_all(CloseReason::Forced(&reason), context);
            }
            ShardMessage::Quiesce(waiter) => {
                self.connections
                    .close_all(CloseReason::Forced(SHUTDOWN_REASON), context);
                self.queues.transfer_all_leaderships(context.now);
                self.stage = Stage::Quiescing(waiter);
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
        for run in events.runs() {
            let Address::Connection { serial, .. } = run.owner() else {
                debug_assert_eq!(run.owner(), Address::DeadLetters(self.id));
                let context = queue_context(&mut self.context);
                for (_, event, _) in run.iter() {
                    self.queues.handle_dead_letter_event(event, &context);
                }
                continue;
            };
            if !self.context.removals.is_empty() {
                self.context.record_removals(run);
            }
            if let Some(connection) = self.connections.connection(serial) {
                connection.handle_events(run, &mut self.context);
            } else {
                for (to, event, payload) in run.iter() {
                    self.context.handle_stray_event(to, event, payload.bytes);
                }
            }
        }
    }
}

/// Sends a command to the catalog's thread. Its result comes back through the shard's inbox.
pub(crate) fn submit_command(
    node_state: &Arc<NodeState>,
    Submission { command, sender }: Submission,
) {
    let command = DeclareRules::from(node_state.config.declares).attach(command);
    let shared = node_state.clone();
    let reply = move |Answer { result, mut edits }| {
        let Some((to, actor)) = sender else {
            // A queue's deletion is recorded by the client that asked for it, or by the queue.
            edits.retain(|edit| !matches!(edit, Edit::QueueDeleted(_)));
            return shared.record_edits(&Actor::broker(), edits);
        };
        shared.record_edits(&actor, edits);
        let inbox = shared.inboxes.inbox(to.connection.shard);
        inbox.send(ShardMessage::CommandResult(to, result.map(drop)));
    };
    node_state.catalog.submit(command, Box::new(reply));
}

/// Sends a request to the backends' thread. Its reply comes back through the shard's inbox.
fn submit_auth_request(node_state: &Arc<NodeState>, request: auth::Request, to: ChannelAddress) {
    let shared = node_state.clone();
    let reply = move |reply| {
        let inbox = shared.inboxes.inbox(to.connection.shard);
        inbox.send(ShardMessage::AuthReply(to, reply));
    };
    node_state
        .backends()
        .submit(request, node_state.catalog.snapshot(), reply);
}

/// Lends the queues the parts of the context that they share with the connections.
fn queue_context(context: &mut ShardContext) -> QueueContext<'_> {
    QueueContext {
        now: context.now,
        catalog: &context.catalog,
        has_lease: context.has_lease,
        outbox: &mut context.outbox,
        commands: &mut context.commands,
        facts: &mut context.facts,
        routes: &mut context.routes,
        routing_budget: &mut context.routing_budget,
        counters: &context.counters,
    }
}

/// All shards together may fill a quarter of the memory watermark with large deliveries.
fn delivery_budget(node_state: &NodeState) -> DeliveryBudget {
    let node_bytes = node_state.resources.memory_limit_bytes.get() as usize / 4;
    let shard_bytes = node_bytes / usize::from(node_state.inboxes.shard_count());
    DeliveryBudget::new(shard_bytes)
}

/// Brings the time, the alarm, the lease and the catalog up to date.
pub(crate) fn refresh(context: &mut ShardContext, node_state: &NodeState) {
    context.now = node_state.now();
    context.alarm = node_state.alarm();
    // Read the lease first: it covers only a snapshot that is at least as new as the lease.
    context.has_lease = context.now.steady < node_state.catalog.lease_until();
    if context.catalog.version() != node_state.catalog.version() {
        node_state.catalog.refresh(&mut context.catalog);
    }
    context.is_catalog_acknowledged = node_state.catalog.is_acknowledged(&context.catalog);
}
