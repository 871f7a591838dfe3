//! The management thread's way to queues and connections. To a queue it is one more client, on one more shard.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use super::http::server::has_client_hung_up;
use super::lease::has_lease;
use crate::auth::{Access, Permission, Resource};
use crate::base::{
    Address, ConnectionId, ConsumerAddress, Counter, Error, ErrorKind, LocalCounters, QueueRef, Seq,
};
use crate::catalog::{self, Command, Placement, QueueDef, Routes};
use crate::client::ConnectionReport;
use crate::message::{
    Event, Message, Outbox, Properties, QueueRequest, Refusal, Reply, Settlement, Unconfirmed,
};
use crate::queues::engine::XDeath;
use crate::shard::{NodeState, ShardMessage};

/// A get stops after the message that takes it past this.
const MAX_GET_BYTES: usize = 32 << 20;
/// About how much a replay has in hand at once.
const REPLAY_BATCH_BYTES: usize = 4 << 20;
const REPLAY_BATCH_COUNT: u64 = 256;
/// How long a call waits for a queue that has no leader. It outlasts an election, and the wait of a
/// relay before it deletes such a queue through the catalog.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call waits for a queue that is served. Its disk may hang.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(75);
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a call on a quorum queue waits once its client has hung up. A healthy queue answers
/// sooner, so a client that has only closed its sending half gets its reply.
const HANG_UP_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the relay gets to say whether a call that is given up may still take effect.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a call that waits is checked against the timeouts.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

type Mailbox = mpsc::UnboundedSender<(Event, Vec<u8>)>;

/// It checks permissions only where it is given an [`Access`].
pub(crate) struct DirectClient {
    node_state: Arc<NodeState>,
    mailboxes: Mutex<HashMap<u64, Mailbox>>,
    last_serial: AtomicU64,
}

/// A message from a get or a peek.
#[derive(Debug)]
pub(crate) struct Fetched {
    stored: Vec<u8>,
    seq: Seq,
    pub(crate) redelivered: bool,
    /// How many ready messages were behind it.
    pub(crate) remaining: u32,
}

impl Fetched {
    pub(crate) fn message(&self) -> Message<'_> {
        Message::read(&self.stored)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Replayed {
    pub(crate) replayed: u64,
    pub(crate) skipped: u64,
    /// How many it set out to look at.
    pub(crate) total: u64,
}

impl DirectClient {
    /// Starts the task that takes the queues' events. Call it once, inside the runtime.
    pub(crate) fn start(node_state: Arc<NodeState>) -> Arc<Self> {
        let direct_client = Arc::new(Self {
            node_state,
            mailboxes: Mutex::default(),
            last_serial: AtomicU64::new(0),
        });
        tokio::spawn(direct_client.clone().sort_mail());
        direct_client
    }

    /// Changes the catalog. The current snapshot shows the change by the time this returns.
    pub(crate) async fn apply(&self, command: Command) -> Result<catalog::Outcome, Error> {
        let (reply, outcome) = oneshot::channel();
        self.node_state
            .catalog
            .submit(command, Box::new(|outcome| _ = reply.send(outcome)));
        outcome.await.unwrap_or_else(|_| {
            Err(Error::new(
                ErrorKind::Terminated,
                "the broker is shutting down",
            ))
        })
    }

    /// The open connections of every shard, as they are now.
    pub(crate) async fn connections(&self) -> Vec<ConnectionReport> {
        let (reply, mut replies) = mpsc::unbounded_channel();
        self.node_state.inboxes.broadcast(move || {
            let reply = reply.clone();
            ShardMessage::Inspect(Box::new(move |reports| _ = reply.send(reports)))
        });
        let mut all = Vec::new();
        while let Some(reports) = replies.recv().await {
            all.extend(reports);
        }
        all
    }

    pub(crate) fn close_connection(&self, id: ConnectionId, reason: &str) {
        self.node_state
            .inboxes
            .inbox(id.shard)
            .send(ShardMessage::Close(Some(id), reason.into()));
    }

    /// Publishes as a confirming client would. Returns whether the message reached a queue, once it is safe there.
    pub(crate) async fn publish(
        &self,
        access: &Access,
        message: Message<'_>,
    ) -> Result<bool, Error> {
        let catalog = self.node_state.catalog.snapshot();
        let vhost = catalog.find_vhost(access.vhost())?;
        let exchange = vhost.find_exchange(message.exchange)?;
        access.check_publish(exchange)?;
        let mut without_bcc = Vec::new();
        let mut message = message;
        let properties = Properties::parse(message.properties)?;
        access.check_user_id(&properties)?;
        message.hide_bcc(&mut without_bcc)?;
        let (meta, keys) = (
            message.meta(&properties)?,
            message.routing_keys(&properties)?,
        );
        keys.iter()
            .try_for_each(|key| access.check_topic(Permission::Write, exchange, key))?;

        let mut routes = Routes::default();
        vhost.route(exchange, &keys, &properties, &mut routes);
        let mut tally = LocalCounters::default();
        tally.add(Counter::Published, 1);
        tally.add(Counter::Routed, routes.queues().len() as u64);
        if routes.queues().is_empty() {
            tally.add(Counter::UnroutableReturned, 1);
            exchange.unroutable_keys.note(message.routing_key);
        }
        [
            &*exchange.metrics,
            &*vhost.metrics,
            &self.node_state.server.metrics,
        ]
        .iter()
        .for_each(|each| each.absorb(&tally));

        let mut visit = self.visit(None);
        let sent = visit.outbox.publish(
            visit.client,
            &message,
            meta,
            routes.queues(),
            visit.unconfirmed.next_number(),
        );
        visit.unconfirmed.push(sent.log_count);
        match visit.verdicts().await?[..] {
            [true] => Ok(sent.log_count > 0),
            _ => Err(Error::new(
                ErrorKind::PreconditionFailed,
                "the message was refused by a queue that is full",
            )),
        }
    }

    /// Takes up to `count` messages, and then settles them all with `outcome`.
    pub(crate) async fn get(
        &self,
        queue: &QueueDef,
        count: u64,
        outcome: Settlement,
    ) -> Result<Vec<Fetched>, Error> {
        let mut visit = self.visit(Some(queue.queue));
        let (mut all, mut total_bytes) = (Vec::new(), 0);
        while (all.len() as u64) < count
            && total_bytes < MAX_GET_BYTES
            && let Some(fetched) = visit.get(queue, 1).await?.pop()
        {
            total_bytes += fetched.stored.len();
            all.push(fetched);
        }
        visit.call(queue, QueueRequest::Release(outcome)).await?;
        Ok(all)
    }

    /// Lists ready messages in delivery order, and changes nothing.
    pub(crate) async fn peek(
        &self,
        queue: &QueueDef,
        offset: u64,
        count: u32,
    ) -> Result<Vec<Fetched>, Error> {
        self.visit(Some(queue.queue))
            .call(queue, QueueRequest::Peek { offset, count })
            .await
            .map(|(fetched, _)| fetched)
    }

    /// Carries out `Op::Purge` or `Op::Delete`, and returns how many ready messages went.
    pub(crate) async fn remove(&self, queue: &QueueDef, op: QueueRequest) -> Result<u32, Error> {
        let (_, reply) = self.visit(Some(queue.queue)).call(queue, op).await?;
        Ok(if let Reply::Removed(count) = reply {
            count
        } else {
            0
        })
    }

    /// Returns dead letters to the queues that they last died in. Each leaves `queue` only once it is safe in the other,
    /// and one that has nowhere to go keeps its place. It looks at those that are ready at the start, or at `count`.
    pub(crate) async fn replay(
        &self,
        access: &Access,
        queue: &QueueDef,
        count: Option<u64>,
        mut on_progress: impl FnMut(Replayed),
    ) -> Result<Replayed, Error> {
        access.check(Permission::Read, Resource::Queue(&queue.name))?;
        access.check(Permission::Write, Resource::Exchange(""))?;
        let mut visit = self.visit(Some(queue.queue));
        let mut done = Replayed {
            total: queue.metrics.ready.get().min(count.unwrap_or(u64::MAX)),
            ..Replayed::default()
        };
        let mut batch_count = 1;
        loop {
            on_progress(done);
            let letters = visit
                .get(
                    queue,
                    batch_count.min(done.total - done.replayed - done.skipped),
                )
                .await?;
            let Some(largest_bytes) = letters.iter().map(|letter| letter.stored.len()).max() else {
                break;
            };
            batch_count = (2 * batch_count)
                .min((REPLAY_BATCH_BYTES / largest_bytes) as u64)
                .clamp(1, REPLAY_BATCH_COUNT);

            let sent: Vec<_> = letters
                .iter()
                .filter(|letter| visit.send_back(letter, queue).is_some())
                .collect();
            done.skipped += letters.len() as u64;
            for (letter, _) in sent
                .into_iter()
                .zip(visit.verdicts().await?)
                .filter(|&(_, accepted)| accepted)
            {
                let ack = QueueRequest::Settle {
                    first: letter.seq,
                    count: 1,
                    settlement: Settlement::Acked,
                };
                visit.outbox.send_request(visit.client, queue.queue, ack);
                (done.replayed, done.skipped) = (done.replayed + 1, done.skipped - 1);
            }
        }
        visit
            .call(queue, QueueRequest::Release(Settlement::Released))
            .await?;
        visit.call(queue, QueueRequest::Sync).await?;
        Ok(done)
    }

    fn visit(&self, queue: Option<QueueRef>) -> DirectSession<'_> {
        let serial = self.last_serial.fetch_add(1, Ordering::Relaxed) + 1;
        let (mailbox, events) = mpsc::unbounded_channel();
        self.mailboxes().insert(serial, mailbox);
        let client = Address::Management { session: serial }.into();
        DirectSession {
            direct_client: self,
            client,
            queue,
            began_with_lease: has_lease(&self.node_state),
            events,
            outbox: Outbox::default(),
            unconfirmed: Unconfirmed::default(),
        }
    }

    fn mailboxes(&self) -> std::sync::MutexGuard<'_, HashMap<u64, Mailbox>> {
        self.mailboxes.lock().expect("a panic ends the process")
    }

    async fn sort_mail(self: Arc<Self>) {
        let inbox = self.node_state.inboxes.management();
        loop {
            poll_fn(|task| inbox.poll_ready(task)).await;
            for events in inbox.take() {
                for (to, event, message) in events.iter() {
                    if let Address::Management { session } = to.owner
                        && let Some(mailbox) = self.mailboxes().get(&session)
                    {
                        _ = mailbox.send((event, message.into()));
                    }
                }
            }
        }
    }
}

/// One request's dealings with queues. If the request fails or is abandoned, what it holds goes back
/// untouched, and its calls that have not reached the queue are withdrawn.
struct DirectSession<'a> {
    direct_client: &'a DirectClient,
    client: ConsumerAddress,
    queue: Option<QueueRef>,
    /// If not, the caller's permissions were checked against definitions that may be out of date.
    began_with_lease: bool,
    events: mpsc::UnboundedReceiver<(Event, Vec<u8>)>,
    outbox: Outbox,
    unconfirmed: Unconfirmed,
}

impl DirectSession<'_> {
    /// Sends `op`, and returns its reply with the messages that came before it.
    async fn call(
        &mut self,
        queue: &QueueDef,
        op: QueueRequest,
    ) -> Result<(Vec<Fetched>, Reply), Error> {
        self.outbox.send_request(self.client, queue.queue, op);
        let mut fetched = Vec::new();
        loop {
            match self.next_answer(queue).await? {
                Ok(one) => fetched.push(one),
                Err(reply) => return Ok((fetched, reply)),
            }
        }
    }

    /// Takes up to `count` messages, to be settled later.
    async fn get(&mut self, queue: &QueueDef, count: u64) -> Result<Vec<Fetched>, Error> {
        (0..count).for_each(|_| {
            self.outbox.send_request(
                self.client,
                queue.queue,
                QueueRequest::Get { no_ack: false },
            )
        });
        let mut fetched = Vec::new();
        for _ in 0..count {
            fetched.extend(self.next_answer(queue).await?);
        }
        Ok(fetched)
    }

    /// Publishes a dead letter to the queue that it last died in, under the address that it had there.
    fn send_back(&mut self, letter: &Fetched, source: &QueueDef) -> Option<()> {
        let mut message = letter.message();
        let properties = message.decoded_properties();
        let (history, catalog) = (
            XDeath::of(&properties),
            self.direct_client.node_state.catalog.snapshot(),
        );
        let target = catalog
            .vhost(&source.vhost)?
            .queue(history.last_queue()?)?
            .queue;
        (message.exchange, message.routing_key) = history
            .last_address()
            .unwrap_or((message.exchange, message.routing_key));
        let meta = message.meta(&properties).ok()?;
        let sent = self.outbox.publish(
            self.client,
            &message,
            meta,
            &[target],
            self.unconfirmed.next_number(),
        );
        self.unconfirmed.push(sent.log_count);
        Some(())
    }

    /// Whether each publish since the last call was accepted.
    async fn verdicts(&mut self) -> Result<Vec<bool>, Error> {
        let deadline = Instant::now() + CONFIRM_TIMEOUT;
        while !self.unconfirmed.are_all_answered() {
            let Ok((event, _)) = timeout_at(deadline, self.next_event()).await else {
                let text = format!(
                    "a queue did not confirm the message within {} s, and may yet store it: \
                     it lacks a majority of its replicas, or its disk is stalled",
                    CONFIRM_TIMEOUT.as_secs()
                );
                return Err(Error::new(ErrorKind::Unavailable, text));
            };
            if let Event::Confirmed {
                first,
                count,
                accepted,
            } = event
            {
                self.unconfirmed.handle_confirmed(first, count, accepted);
            }
        }
        let verdicts = std::iter::from_fn(|| self.unconfirmed.pop_confirm());
        Ok(verdicts
            .flat_map(|verdict| std::iter::repeat_n(verdict.accepted, verdict.count as usize))
            .collect())
    }

    /// The next message, or else the next reply.
    async fn next_answer(&mut self, queue: &QueueDef) -> Result<Result<Fetched, Reply>, Error> {
        let began = Instant::now();
        loop {
            let Ok(next) = timeout(CHECK_INTERVAL, self.next_event()).await else {
                if began.elapsed() >= current_timeout(queue) {
                    return self.withdraw(queue).await.map(Err);
                }
                continue;
            };
            match next {
                (Event::GetOk(delivery, _), _)
                    if !self.began_with_lease
                        && !queue.metrics.predates_lease_loss(delivery.seq) =>
                {
                    let text = format!(
                        "no message was taken from queue '{}': this node cannot reach a majority \
                         of the cluster, so it hands out only what its own classic queues held before",
                        queue.name
                    );
                    return Err(Error::new(ErrorKind::Unavailable, text));
                }
                (Event::GetOk(delivery, remaining), stored) => {
                    return Ok(Ok(Fetched {
                        stored,
                        seq: delivery.seq,
                        redelivered: delivery.redelivered,
                        remaining,
                    }));
                }
                (Event::Reply(reply), _) => return reply_or_error(reply, queue).map(Err),
                _ => {}
            }
        }
    }

    /// Gives up on a call. The relay's answer says whether the call may still take effect.
    async fn withdraw(&mut self, queue: &QueueDef) -> Result<Reply, Error> {
        let release = QueueRequest::Release(Settlement::Released);
        self.outbox.send_request(self.client, queue.queue, release);
        while let Ok((event, _)) = timeout(WITHDRAWAL_TIMEOUT, self.next_event()).await {
            if let Event::Reply(reply @ (Reply::Refused(_) | Reply::Removed(_))) = event {
                return reply_or_error(reply, queue);
            }
        }
        let text = format!(
            "queue '{}' in vhost '{}' did not answer in time, and the request may yet take effect",
            queue.name, queue.vhost
        );
        Err(Error::new(ErrorKind::Unavailable, text))
    }

    async fn next_event(&mut self) -> (Event, Vec<u8>) {
        self.direct_client
            .node_state
            .inboxes
            .dispatch(&mut self.outbox);
        self.events
            .recv()
            .await
            .expect("a visit's mailbox lasts as long as it does")
    }
}

impl Drop for DirectSession<'_> {
    fn drop(&mut self) {
        if let Address::Management { session } = self.client.owner {
            self.direct_client.mailboxes().remove(&session);
        }
        if let Some(queue) = self.queue {
            self.outbox.send_request(
                self.client,
                queue,
                QueueRequest::Release(Settlement::Released),
            );
            self.direct_client
                .node_state
                .inboxes
                .dispatch(&mut self.outbox);
        }
    }
}

/// How long a call on `queue` may wait, as things stand.
fn current_timeout(queue: &QueueDef) -> Duration {
    if !matches!(queue.placement, Placement::Replicas { .. }) {
        ANSWER_TIMEOUT
    } else if has_client_hung_up() {
        HANG_UP_TIMEOUT
    } else if queue.metrics.leader.get() == 0 {
        LEADER_TIMEOUT
    } else {
        ANSWER_TIMEOUT
    }
}

fn reply_or_error(reply: Reply, queue: &QueueDef) -> Result<Reply, Error> {
    let mut result = reply.into_result(&queue.name, &queue.vhost);
    // On a channel this must not close the connection. Over HTTP it is no fault of the request.
    if let Err(error) = &mut result
        && reply == Reply::Refused(Refusal::Interrupted)
    {
        error.kind = ErrorKind::Unavailable;
    }
    result
}
