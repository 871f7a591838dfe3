//! One core's loop. It joins sockets to connections and queues to their logs, and trades batches with other shards.
//! It is a single task that never waits in the middle of a turn, so nothing in it needs a lock.

mod answers;
mod broker;
mod deadlines;
mod forwarder;
mod group;
mod host;
mod leader;
mod line;
mod lines;
mod mail;
mod recovery;
mod resident;
mod resources;
mod site;
mod sites;
mod staging;
mod tenant;
mod transport;

use std::future::poll_fn;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::time::{Duration, Instant};

pub use broker::{Broker, Listener, ShardMeters};
pub use forwarder::Forwarder;
use futures_lite::future::yield_now;
pub use host::Host;
use lines::Lines;
pub use mail::{Mail, Post};
pub use resources::Resources;
pub use sites::Sites;

use crate::catalog::Change;
use crate::connection::Context;
use crate::message::{Events, LogId, Seq, ShardId};
use crate::runtime::Timer;
use crate::runtime::disk::DirectDisk;
use crate::store::{DataDir, Recovered};

/// Publishes are passed on once this much has been read, while their bytes are still in the CPU's cache.
const BATCH_BYTES: usize = 128 << 10;
/// Enough for a request to reach a local queue and its answer to come back within one turn.
const MAIL_ROUNDS: usize = 3;
const SHUTDOWN: &str = "broker forced connection closure with reason 'shutdown'";

pub struct Shard {
    id: ShardId,
    broker: Arc<Broker>,
    context: Context,
    lines: Lines,
    hosts: Hosts,
    forwarder: Forwarder,
    timer: Timer,
    stage: Stage,
}

/// The logs whose number is the shard's, modulo the shard count, in order.
struct Hosts {
    all: Vec<Host<DirectDisk>>,
    shard_count: u16,
}

impl Hosts {
    fn of(&mut self, log: LogId) -> &mut Host<DirectDisk> {
        &mut self.all[usize::from(log.0 / self.shard_count)]
    }

    /// None on a lone node.
    fn sites(&mut self) -> impl Iterator<Item = &mut Sites<DirectDisk>> {
        self.all
            .iter_mut()
            .filter_map(|host| host.sites.as_deref_mut())
    }

    fn send_parcels(&mut self, broker: &Broker) {
        let Some(cluster) = &broker.cluster else {
            return;
        };
        for sites in self.sites() {
            let log = sites.log();
            for (to, parcel) in sites.take_parcels() {
                if to == cluster.me() {
                    broker
                        .post
                        .inbox(log.shard(broker.post.shard_count()))
                        .send(Mail::Parcel {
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
}

impl Shard {
    /// Opens the shard's logs, and restores their queues.
    pub async fn open(
        id: ShardId,
        broker: Arc<Broker>,
        data_dir: &DataDir,
    ) -> anyhow::Result<Self> {
        let shard_count = broker.post.shard_count();
        let mut hosts = Hosts {
            all: Vec::new(),
            shard_count,
        };
        for log in (id.0..data_dir.log_count()).step_by(shard_count.into()) {
            hosts
                .all
                .push(recovery::restore(LogId(log), &broker, data_dir).await?);
        }
        let mut context = Context::new(
            broker.frontage.clone(),
            broker.catalog.snapshot(),
            broker.now(),
            getrandom::u64()?,
        );
        context.totals = broker.shard_meters[usize::from(id.0)].totals.clone();
        // Counts are right from the first request on. What fell due meanwhile goes out when the shards run.
        let mut forwarder = Forwarder::new(id);
        hosts
            .all
            .iter_mut()
            .for_each(|host| host.flush(Some(&mut forwarder), &mut context));
        let lines = Lines::new(id, &broker.config.amqp);
        Ok(Self {
            id,
            broker,
            context,
            lines,
            hosts,
            forwarder,
            timer: Timer::default(),
            stage: Stage::Serving,
        })
    }

    /// Serves until told to stop, and returns once its logs are flushed.
    pub async fn run(mut self) {
        let broker = self.broker.clone();
        let (inbox, meters) = (
            broker.post.inbox(self.id),
            &broker.shard_meters[usize::from(self.id.0)],
        );
        while !matches!(self.stage, Stage::Stopped) {
            let started = Instant::now();
            self.turn(&broker);
            meters.connections.set(self.lines.count() as u64);
            meters
                .queues
                .set(self.hosts.all.iter().map(Host::queue_count).sum::<usize>() as u64);
            meters.disk_full.set(
                self.hosts
                    .all
                    .iter()
                    .any(|host| host.store.is_full())
                    .into(),
            );
            meters.busy_nanos.add(started.elapsed().as_nanos() as u64);
            yield_now().await;
            poll_fn(|task| self.poll_work(task)).await;
        }
        self.hosts
            .all
            .iter_mut()
            .for_each(|host| host.close(&mut self.context));
        let mut open_count = self.hosts.all.len();
        while open_count > 0 {
            poll_fn(|task| inbox.poll_ready(task)).await;
            open_count -= inbox
                .take()
                .filter(|mail| matches!(mail, Mail::LogClosed))
                .count();
        }
    }

    fn poll_work(&mut self, task: &mut std::task::Context) -> Poll<()> {
        let has_work = matches!(self.stage, Stage::Stopped)
            || self.broker.post.inbox(self.id).poll_ready(task).is_ready()
            || self.forwarder.has_results()
            || self.lines.poll_ready(task).is_ready()
            || self
                .hosts
                .all
                .iter()
                .any(|host| host.store.poll_progress(task).is_ready());
        if has_work {
            return Poll::Ready(());
        }
        match self
            .hosts
            .all
            .iter()
            .filter_map(Host::next_timeout)
            .chain(self.lines.next_timeout())
            .min()
        {
            Some(deadline) => {
                self.timer
                    .poll_until(Duration::from_millis(deadline.0), &self.broker.clock, task)
            }
            None => Poll::Pending,
        }
    }

    /// Reads once from each connection that has input, and does all that follows from it.
    fn turn(&mut self, broker: &Broker) {
        refresh(&mut self.context, broker);
        self.lines.wake(&mut self.context);
        self.hosts
            .all
            .iter_mut()
            .for_each(|host| host.wake(self.context.now));
        for _ in 0..self.lines.readable_count() {
            self.lines
                .read_next(&mut self.context, |context| refresh(context, broker));
            if self.context.outbox.publish_bytes() >= BATCH_BYTES {
                self.settle(broker);
            }
        }
        self.settle(broker);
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
    fn settle(&mut self, broker: &Broker) {
        for _ in 0..MAIL_ROUNDS {
            self.dispatch(broker);
            for mail in broker.post.inbox(self.id).take() {
                refresh(&mut self.context, broker);
                self.handle(mail, broker);
            }
            for letter in self.forwarder.take_results() {
                self.hosts
                    .of(letter.source.log)
                    .handle_forwarded(letter, self.context.now);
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

    fn dispatch(&mut self, broker: &Broker) {
        broker.post.dispatch(&mut self.context.outbox);
        self.hosts.send_parcels(broker);
        for (asker, command) in self.context.commands.drain(..) {
            let sender = self.broker.clone();
            let reply = move |outcome: Result<_, _>| {
                if let Some(to) = asker {
                    sender
                        .post
                        .inbox(to.connection.shard)
                        .send(Mail::Outcome(to, outcome.map(drop)));
                }
            };
            broker.catalog.submit(command, Box::new(reply));
        }
    }

    fn handle(&mut self, mail: Mail, broker: &Broker) {
        let context = &mut self.context;
        match mail {
            Mail::Requests(log, requests) => {
                self.hosts
                    .of(log)
                    .handle_requests(&requests, context.now, &mut context.outbox);
                context.outbox.recycle_requests(requests);
            }
            Mail::Events(events) => {
                self.handle_events(&events);
                self.context.outbox.recycle_events(events);
            }
            Mail::Accepted(stream, tls) => {
                if matches!(self.stage, Stage::Serving)
                    && !broker.is_drained()
                    && let Err(error) = self.lines.add(stream, tls, context)
                {
                    tracing::info!(target: "connection", "a new connection was lost at once: {error}");
                }
            }
            Mail::Change(change) => self.handle_change(change),
            Mail::Outcome(to, outcome) => {
                if let Some(connection) = self.lines.connection(to.connection.serial) {
                    connection.handle_outcome(to.consumer.channel, outcome, context);
                }
            }
            Mail::Parcel { from, log, parcel } => {
                if let Some(sites) = &mut self.hosts.of(log).sites {
                    sites.handle_parcel(from, parcel, context.now, &mut context.outbox);
                }
            }
            Mail::Peer { node, is_up } => {
                self.hosts.sites().for_each(|sites| {
                    sites.handle_peer(node, is_up, context.now, &mut context.outbox)
                });
            }
            Mail::Lead { queue, to } => self
                .hosts
                .sites()
                .for_each(|sites| sites.hand_over(queue.id, to, context.now)),
            Mail::AlarmChanged => self.lines.touch_all(),
            Mail::Fence(fence) => drop(fence),
            Mail::ShrinkCaches => {
                self.hosts
                    .all
                    .iter()
                    .for_each(|host| host.store.shrink_cache());
                mimalloc::collect(true);
            }
            Mail::Inspect(reply) => reply(self.lines.report(context)),
            Mail::Close(Some(id), reason) => {
                self.lines
                    .connection(id.serial)
                    .into_iter()
                    .for_each(|one| one.close(reason.clone(), context));
            }
            Mail::Close(None, reason) => self
                .lines
                .connections()
                .for_each(|each| each.close(reason.clone(), context)),
            Mail::Quiesce(waiter) => {
                self.lines
                    .connections()
                    .for_each(|each| each.close(SHUTDOWN.into(), context));
                self.hosts
                    .sites()
                    .for_each(|sites| sites.hand_over_all(context.now));
                self.stage = Stage::Quiescing(Some(waiter));
            }
            Mail::Stop => self.stage = Stage::Stopped,
            Mail::LogClosed => unreachable!("a log closes only when its shard has stopped"),
        }
    }

    #[inline(never)]
    fn handle_events(&mut self, events: &Events) {
        for (to, event, message) in events.iter() {
            if to.connection.serial == Forwarder::SERIAL {
                self.forwarder.handle_event(to.consumer.serial, event);
            } else if let Some(connection) = self.lines.connection(to.connection.serial) {
                connection.handle_event(to.consumer, event, message, &mut self.context);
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
            Change::QueueChanged(def) => self.hosts.of(def.queue.log).change_queue(def, now),
            Change::QueueDeleted(def) => {
                self.hosts.of(def.queue.log).remove_queue(
                    def.queue.id,
                    now,
                    &mut self.context.outbox,
                );
                self.forwarder.forget_queue(def.queue.id);
            }
            Change::AccessChanged => self.lines.touch_all(),
        }
    }
}

/// Brings the time, the catalog and the alarm up to date.
fn refresh(context: &mut Context, broker: &Broker) {
    context.now = broker.now();
    context.alarm = broker.alarm();
    if context.catalog.version() != broker.catalog.version() {
        context.catalog = broker.catalog.snapshot();
    }
}
