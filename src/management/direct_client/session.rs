//! One HTTP request's exchange with queues. Every wait here has a time limit.

use std::iter;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};

use super::{DirectClient, Fetched, MessageId};
use crate::audit::Actor;
use crate::auth::{Access, Verdicts};
use crate::base::{Address, ClientAddress, Error, ErrorKind, QueueRef};
use crate::catalog::{Placement, QueueDef};
use crate::client::transfer::{Progress, Selection, Target, Transfer, TransferContext};
use crate::client::{DirectPublisher, Publisher};
use crate::management::access::lease::has_lease;
use crate::management::http::server::has_client_hung_up;
use crate::message::Meta;
use crate::message::{
    Event, Message, Outbox, QueueRequest, Refusal, Reply, Settlement, Unconfirmed,
};

/// How long a call waits for a queue that has no leader. It outlasts an election, and the wait of a
/// proxy before it deletes such a queue through the catalog.
const LEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a call waits for a queue that is served. Its disk may hang.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(75);
const CONFIRM_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a call on a quorum queue waits once its client has hung up. A healthy queue answers
/// sooner, so a client that has only closed its sending half gets its reply.
const HANG_UP_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the proxy gets to say whether a call that is given up may still take effect.
const WITHDRAWAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a call that waits is checked against the timeouts.
const CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// Requests and publishes are collected, and go out when the session next waits for an event.
///
/// When it is dropped, the messages that it holds go back untouched, and its calls that have not
/// reached the queue are withdrawn.
pub(super) struct DirectSession<'a> {
    client: &'a DirectClient,
    id: u64,
    /// The queue that must be released at the end.
    queue: Option<QueueRef>,
    /// If not, the caller's permissions were checked against definitions that may be out of date.
    began_with_lease: bool,
    /// Whether a call has failed, and may have taken effect all the same.
    has_call_in_doubt: bool,
    incoming: mpsc::UnboundedReceiver<Incoming>,
    outbox: Outbox,
    unconfirmed: Unconfirmed,
}

/// An event for a session, with a copy of its message if it has one.
pub(super) struct Incoming {
    pub(super) event: Event,
    pub(super) message: Vec<u8>,
}

/// A queue's reply, with the messages that came before it.
pub(super) struct Response {
    pub(super) messages: Vec<Fetched>,
    pub(super) reply: Reply,
}

enum Answer {
    Message(Fetched),
    Reply(Reply),
}

impl<'a> DirectSession<'a> {
    pub(super) fn open(client: &'a DirectClient, id: u64, queue: Option<QueueRef>) -> Self {
        let (mailbox, incoming) = mpsc::unbounded_channel();
        client.mailboxes().insert(id, mailbox);
        Self {
            client,
            id,
            queue,
            began_with_lease: has_lease(&client.node_state),
            has_call_in_doubt: false,
            incoming,
            outbox: Outbox::default(),
            unconfirmed: Unconfirmed::default(),
        }
    }

    pub(super) fn has_call_in_doubt(&self) -> bool {
        self.has_call_in_doubt
    }

    fn send_request(&mut self, queue: QueueRef, request: QueueRequest) {
        self.outbox.send_request(self.address(), queue, request);
    }

    pub(super) async fn call(
        &mut self,
        queue: &QueueDef,
        request: QueueRequest,
    ) -> Result<Response, Error> {
        self.send_request(queue.queue, request);
        let mut messages = Vec::new();
        loop {
            match self.next_answer(queue).await? {
                Answer::Message(fetched) => messages.push(fetched),
                Answer::Reply(reply) => return Ok(Response { messages, reply }),
            }
        }
    }

    /// Takes the next message, to be settled later. A pause stops consumers, but not an operator.
    pub(super) async fn get(&mut self, queue: &QueueDef) -> Result<Option<Fetched>, Error> {
        let request = if queue.settings.is_paused {
            QueueRequest::Take(None)
        } else {
            QueueRequest::Get { no_ack: false }
        };
        self.send_request(queue.queue, request);
        Ok(match self.next_answer(queue).await? {
            Answer::Message(fetched) => Some(fetched),
            Answer::Reply(_) => None,
        })
    }

    pub(super) async fn transfer(
        &mut self,
        source: &Arc<QueueDef>,
        selection: Selection,
        target: Target,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<(), Error> {
        let mut transfer = Transfer::start(
            source.clone(),
            selection,
            target,
            self.address(),
            &mut self.outbox,
        );
        on_progress(transfer.progress());
        while !transfer.is_finished() {
            let awaited = transfer.awaited_queue();
            let Some(Incoming { event, message }) = self.next_event_from(awaited).await else {
                // The proxy's refusal names the cause.
                self.withdraw(awaited).await?;
                return Err(no_answer(awaited));
            };
            let context = TransferContext {
                catalog: &self.client.node_state.catalog.snapshot(),
                outbox: &mut self.outbox,
            };
            let result = transfer.handle_event(event, message, context);
            on_progress(transfer.progress());
            result.map_err(|error| blame_lost_leader(error, event))?;
        }
        Ok(())
    }

    /// Authorises, routes and publishes a message. Returns how many queues it goes to.
    pub(super) fn publish(
        &mut self,
        access: &Access,
        verdicts: &mut Verdicts,
        actor: &Actor,
        message: Message,
    ) -> Result<usize, Error> {
        let node_state = &self.client.node_state;
        let catalog = node_state.catalog.snapshot();
        let publisher = DirectPublisher {
            access,
            verdicts,
            catalog: &catalog,
            server: &node_state.server,
            now: node_state.now(),
            actor,
            address: self.address(),
            outbox: &mut self.outbox,
            unconfirmed: &mut self.unconfirmed,
        };
        Publisher::publish_direct(publisher, message)
    }

    /// Sends a message straight to a queue, with the exchange and the key that it has.
    pub(super) fn enqueue(&mut self, queue: &QueueDef, message: &Message, meta: Meta) {
        let number = self.unconfirmed.next_confirm_number();
        let sent = self
            .outbox
            .publish(self.address(), message, meta, &[queue.queue], number);
        self.unconfirmed.push(sent.partition_count);
    }

    /// Says for each publish since the last call, in order, whether its queues accepted it.
    pub(super) async fn await_confirms(&mut self) -> Result<Vec<bool>, Error> {
        let deadline = Instant::now() + CONFIRM_TIMEOUT;
        while !self.unconfirmed.are_all_answered() {
            let Ok(incoming) = timeout_at(deadline, self.next_event()).await else {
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
            } = incoming.event
            {
                self.unconfirmed
                    .record_partition_confirm(first, count, accepted);
            }
        }
        let mut accepted = Vec::new();
        while let Some(confirm) = self.unconfirmed.pop_confirm() {
            accepted.extend(iter::repeat_n(confirm.accepted, confirm.count as usize));
        }
        Ok(accepted)
    }

    fn address(&self) -> ClientAddress {
        Address::Management { session: self.id }.into()
    }

    async fn next_answer(&mut self, queue: &QueueDef) -> Result<Answer, Error> {
        loop {
            let Some(incoming) = self.next_event_from(queue).await else {
                return self.withdraw(queue).await.map(Answer::Reply);
            };
            match incoming.event {
                Event::GetOk(delivery, remaining) => {
                    // A newer message could postdate a revocation that this node has not seen.
                    if !self.began_with_lease && !queue.metrics.predates_lease_loss(delivery.seq) {
                        return Err(refused_without_lease(queue));
                    }
                    return Ok(Answer::Message(Fetched {
                        stored: incoming.message,
                        id: MessageId {
                            queue: queue.queue.id,
                            seq: delivery.seq,
                        },
                        redelivered: delivery.redelivered,
                        remaining,
                    }));
                }
                Event::Reply(reply) => return self.reply_or_error(reply, queue).map(Answer::Reply),
                _ => {}
            }
        }
    }

    /// Gives up on a call. The proxy's answer says whether the call may still take effect.
    async fn withdraw(&mut self, queue: &QueueDef) -> Result<Reply, Error> {
        self.send_request(queue.queue, QueueRequest::Release(Settlement::Released));
        while let Ok(incoming) = timeout(WITHDRAWAL_TIMEOUT, self.next_event()).await {
            if let Event::Reply(reply @ (Reply::Refused(_) | Reply::Removed(_))) = incoming.event {
                return self.reply_or_error(reply, queue);
            }
        }
        self.has_call_in_doubt = true;
        Err(no_answer(queue))
    }

    fn reply_or_error(&mut self, reply: Reply, queue: &QueueDef) -> Result<Reply, Error> {
        self.has_call_in_doubt |= reply == Reply::Refused(Refusal::Interrupted);
        let result = reply.into_result(&queue.name, &queue.vhost);
        result.map_err(|error| blame_lost_leader(error, Event::Reply(reply)))
    }

    /// `None` if `queue` takes too long.
    async fn next_event_from(&mut self, queue: &QueueDef) -> Option<Incoming> {
        let began = Instant::now();
        loop {
            match timeout(CHECK_INTERVAL, self.next_event()).await {
                Ok(incoming) => return Some(incoming),
                Err(_) if began.elapsed() >= current_timeout(queue) => return None,
                Err(_) => {}
            }
        }
    }

    async fn next_event(&mut self) -> Incoming {
        self.dispatch();
        self.incoming
            .recv()
            .await
            .expect("a session's mailbox lasts as long as the session")
    }

    fn dispatch(&mut self) {
        self.client.node_state.inboxes.dispatch(&mut self.outbox);
    }
}

impl Drop for DirectSession<'_> {
    fn drop(&mut self) {
        self.client.mailboxes().remove(&self.id);
        if let Some(queue) = self.queue {
            self.send_request(queue, QueueRequest::Release(Settlement::Released));
            self.dispatch();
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

/// The usual kind for a lost leader is chosen so that it closes only a client's channel. Over HTTP
/// that kind would blame the request.
fn blame_lost_leader(mut error: Error, cause: Event) -> Error {
    if matches!(cause, Event::Reply(Reply::Refused(Refusal::Interrupted))) {
        error.kind = ErrorKind::Unavailable;
    }
    error
}

fn no_answer(queue: &QueueDef) -> Error {
    let text = format!(
        "queue '{}' in vhost '{}' did not answer in time, and the request may yet take effect",
        queue.name, queue.vhost
    );
    Error::new(ErrorKind::Unavailable, text)
}

fn refused_without_lease(queue: &QueueDef) -> Error {
    let text = format!(
        "no message was taken from queue '{}': this node cannot reach a majority \
         of the cluster, so it hands out only what its own classic queues held before",
        queue.name
    );
    Error::new(ErrorKind::Unavailable, text)
}
