//! How the management thread reaches the catalog, the queues and the connections.
//!
//! To a queue it is one more client, with an inbox of its own. It never touches a shard's state.

mod heads;
mod message_id;
mod scan;
mod session;

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use tokio::sync::{mpsc, oneshot};

pub(crate) use self::message_id::MessageId;
pub(crate) use self::scan::ScanBatch;
use self::session::{DirectSession, Incoming};
use crate::audit::Actor;
use crate::auth::{Access, Verdicts};
use crate::base::{Address, ConnectionId, Error, ErrorKind};
use crate::catalog::{self, Command, QueueDef};
use crate::client::transfer::{Progress, Selection, Target};
use crate::client::{Appended, ConnectionReport, Removal, Room};
use crate::message::{Message, Meta, QueueRequest, Refusal, Reply, Settlement};
use crate::shard::{NodeState, ShardMessage};

/// A get stops after the message that takes it past this.
const MAX_GET_BYTES: usize = 32 << 20;

type Mailbox = mpsc::UnboundedSender<Incoming>;

/// A client of the broker that needs no socket.
///
/// Only the methods that take an [`Access`] check permissions. For the others, the caller must.
/// Any of its futures may be dropped: the messages that it held then go back to their queue.
pub(crate) struct DirectClient {
    node_state: Arc<NodeState>,
    /// Where the events of each open session go, by its id.
    mailboxes: Mutex<HashMap<u64, Mailbox>>,
    last_session_id: AtomicU64,
}

/// A message from a get or a peek.
#[derive(Debug)]
pub(crate) struct Fetched {
    pub(crate) stored: Vec<u8>,
    pub(crate) id: MessageId,
    pub(crate) redelivered: bool,
    /// How many ready messages were behind it.
    pub(crate) remaining: u32,
}

impl Fetched {
    pub(crate) fn message(&self) -> Message<'_> {
        Message::read(&self.stored)
    }
}

/// One publish, made as a confirming client would make it.
pub(crate) struct Publish<'a>(DirectSession<'a>);

impl Publish<'_> {
    /// Returns whether the message goes to any queue. After a failure nothing has been sent.
    pub(crate) fn send(
        &mut self,
        access: &Access,
        verdicts: &mut Verdicts,
        actor: &Actor,
        message: Message,
    ) -> Result<bool, Error> {
        Ok(self.0.publish(access, verdicts, actor, message)? > 0)
    }

    /// Returns once the message that was sent is safe in its queues.
    pub(crate) async fn await_confirm(mut self) -> Result<(), Error> {
        if self.0.await_confirms().await? != [true] {
            let text = "the message was refused by a queue that is full";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        Ok(())
    }
}

impl DirectClient {
    /// Starts the task that takes the queues' events. Call it once, inside the runtime.
    pub(crate) fn start(node_state: Arc<NodeState>) -> Arc<Self> {
        let client = Arc::new(Self {
            node_state,
            mailboxes: Mutex::default(),
            last_session_id: AtomicU64::new(0),
        });
        tokio::spawn(client.clone().forward_events());
        client
    }

    /// Changes the catalog. The current snapshot shows the change by the time this returns.
    pub(crate) async fn apply(
        &self,
        command: Command,
        actor: &Actor,
    ) -> Result<catalog::Outcome, Error> {
        let (reply, answer) = oneshot::channel();
        self.node_state
            .catalog
            .submit(command, Box::new(|answer| _ = reply.send(answer)));
        let Ok(answer) = answer.await else {
            return Err(Error::new(
                ErrorKind::Terminated,
                "the broker is shutting down",
            ));
        };
        self.node_state.record_edits(actor, answer.edits);
        answer.result
    }

    /// Returns once the changes that the catalog has applied have reached every queue of this node.
    pub(crate) async fn await_catalog_backlog(&self) {
        let (waiter, mut closed) = mpsc::channel::<()>(1);
        self.node_state
            .inboxes
            .broadcast(move || ShardMessage::AwaitCatalogBacklog(Box::new(waiter.clone())));
        // The channel closes once every shard has dropped its sender.
        closed.recv().await;
    }

    /// The open connections of every shard, as they are now.
    pub(crate) async fn connections(&self) -> Vec<ConnectionReport> {
        let (reply, mut replies) = mpsc::unbounded_channel();
        let inboxes = &self.node_state.inboxes;
        for shard in inboxes.shards().chain([inboxes.bridges()]) {
            let reply = reply.clone();
            inboxes
                .inbox(shard)
                .send(ShardMessage::Inspect(Box::new(move |reports| {
                    _ = reply.send(reports)
                })));
        }
        drop(reply);
        // The channel closes once every shard has answered, and so has dropped its sender.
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
            .send(ShardMessage::Close(id, reason.into()));
    }

    pub(crate) fn start_publish(&self) -> Publish<'_> {
        Publish(self.open_session(None))
    }

    /// Takes up to `count` messages, and then ends them all with `settlement`.
    pub(crate) async fn get(
        &self,
        queue: &QueueDef,
        count: u64,
        settlement: Settlement,
    ) -> Result<Vec<Fetched>, Error> {
        let mut session = self.open_session(Some(queue));
        let mut messages = Vec::new();
        let mut total_bytes = 0;
        while (messages.len() as u64) < count
            && total_bytes < MAX_GET_BYTES
            && let Some(fetched) = session.get(queue).await?
        {
            total_bytes += fetched.stored.len();
            messages.push(fetched);
        }
        session
            .call(queue, QueueRequest::Release(settlement))
            .await?;
        Ok(messages)
    }

    /// Lists ready messages in delivery order, and changes nothing.
    pub(crate) async fn peek(
        &self,
        queue: &QueueDef,
        offset: u64,
        count: u32,
    ) -> Result<Vec<Fetched>, Error> {
        let mut session = self.open_session(Some(queue));
        let response = session
            .call(queue, QueueRequest::Peek { offset, count })
            .await?;
        Ok(response.messages)
    }

    /// The oldest message of each of the keys that hold back the most. Its `remaining` is their number.
    pub(crate) async fn key_backlogs(&self, queue: &QueueDef) -> Result<Vec<Fetched>, Error> {
        let mut session = self.open_session(Some(queue));
        let response = session.call(queue, QueueRequest::ShowKeyBacklogs).await?;
        Ok(response.messages)
    }

    /// Carries out `QueueRequest::Purge` or `Delete`.
    pub(crate) async fn remove(
        &self,
        queue: &Arc<QueueDef>,
        request: QueueRequest,
        actor: Actor,
    ) -> Result<(), Error> {
        let removal = Removal::new(actor, queue, request);
        let mut session = self.open_session(Some(queue));
        let result = session.call(queue, request).await;
        let reply = match &result {
            Ok(response) => response.reply,
            Err(_) if session.has_call_in_doubt() => Reply::Refused(Refusal::Interrupted),
            Err(_) => Reply::Gone,
        };
        self.node_state.record(&removal.actor, removal.fact(reply));
        result.map(drop)
    }

    /// Moves, replays or removes messages. `on_progress` has had the final counts even after an error.
    pub(crate) async fn transfer(
        &self,
        source: &Arc<QueueDef>,
        selection: Selection,
        target: Target,
        on_progress: impl FnMut(Progress),
    ) -> Result<(), Error> {
        let mut session = self.open_session(Some(source));
        session
            .transfer(source, selection, target, on_progress)
            .await
    }

    /// Adds messages to a queue as far as it has room. Even with none, it counts as a use of the queue.
    pub(crate) async fn append(
        &self,
        queue: &QueueDef,
        messages: &[(Message<'_>, Meta)],
    ) -> Result<Appended, Error> {
        let mut session = self.open_session(Some(queue));
        let Reply::Counts { ready, .. } = session.call(queue, QueueRequest::Describe).await?.reply
        else {
            unreachable!("a queue describes itself with its counts")
        };
        let mut room = Room::in_queue(queue, ready, &self.node_state.catalog.snapshot());
        // The bytes of a queue on another node are known only from its last report.
        if room.bytes.is_some() && queue.metrics.ready.get() < ready.into() {
            room.count = Some(0);
        }
        for (message, meta) in messages
            .iter()
            .take_while(|(message, _)| room.take(message.body.len()))
        {
            session.enqueue(queue, message, *meta);
        }
        let accepted = session.await_confirms().await?;
        // A queue that has been deleted confirms without storing.
        session.call(queue, QueueRequest::Describe).await?;
        Ok(Appended {
            accepted,
            room,
            was_empty: ready == 0,
        })
    }

    /// Returns once all that the queue has done so far is on its disks.
    pub(crate) async fn sync(&self, queue: &QueueDef) -> Result<(), Error> {
        let mut session = self.open_session(Some(queue));
        session.call(queue, QueueRequest::Sync).await.map(drop)
    }

    /// `queue` is the one that the session will send requests to, if any.
    fn open_session(&self, queue: Option<&QueueDef>) -> DirectSession<'_> {
        let id = self.last_session_id.fetch_add(1, Ordering::Relaxed) + 1;
        DirectSession::open(self, id, queue.map(|def| def.queue))
    }

    fn mailboxes(&self) -> MutexGuard<'_, HashMap<u64, Mailbox>> {
        self.mailboxes.lock().expect("a panic ends the process")
    }

    /// Passes each event on to its session. One for a session that has ended is dropped.
    async fn forward_events(self: Arc<Self>) {
        let inbox = self.node_state.inboxes.management();
        loop {
            poll_fn(|task| inbox.poll_ready(task)).await;
            for events in inbox.take() {
                for (to, event, message) in events.iter() {
                    if let Address::Management { session } = to.owner
                        && let Some(mailbox) = self.mailboxes().get(&session)
                    {
                        let message = message.to_vec();
                        _ = mailbox.send(Incoming { event, message });
                    }
                }
            }
        }
    }
}
