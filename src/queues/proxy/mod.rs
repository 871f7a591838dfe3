//! Stands in for a queue that is served elsewhere. It remembers all that its clients still wait for, so that it can ask
//! a quorum queue's next leader again, or tell them that a classic queue's node is down.
//!
//! A purge is never repeated, since a second one would remove messages published after the first.
//! A client withdraws the calls that have not reached the queue by sending `Op::Release`.

mod pending_publishes;
mod sessions;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use foldhash::HashMap;

pub use self::pending_publishes::PendingPublishes;
pub(crate) use self::pending_publishes::{PendingPublish, ProxyResult};
pub(crate) use self::sessions::ProxySessions;
use super::peer_outbox::PeerOutbox;
use super::wire::{self, PeerMessage, ProxyRequest, ProxyResponse, QueueStatus};
use crate::base::{ConsumerAddress, NodeId, QueueId, Seq, SteadyTime};
use crate::message::{
    BUDGET_POLL_INTERVAL, ConsumerOptions, Event, LARGE_MESSAGE_BYTES, Meta, Outbox, QueueMetrics,
    QueueRequest, Refusal, Reply,
};

/// How often a relay without a session asks for one. A node remembers who asked, so this only covers a restart.
const RETRY_INTERVAL: Duration = Duration::from_millis(500);
/// How long a quorum queue may lack a leader before it is deleted without being asked.
const DELETE_PATIENCE: Duration = Duration::from_secs(5);
/// Credit bounds what one connection leaves waiting, but connections come and go. A relay that has lacked a session for
/// this long takes no more publishes once it has this much.
const PUBLISH_PATIENCE: Duration = Duration::from_secs(10);
const MAX_WAITING_BYTES: u64 = 64 << 20;
const FORCED_DELETE: QueueRequest = QueueRequest::Delete {
    if_unused: false,
    if_empty: false,
};

pub struct QueueProxy {
    queue: QueueId,
    /// A classic queue's node. A quorum queue's leader must be sought.
    home: Option<NodeId>,
    session: u32,
    /// The node that has opened the session.
    server: Option<NodeId>,
    lost_at: SteadyTime,
    retry_at: SteadyTime,
    /// The publishes from the oldest that has no verdict. Their numbers rise across restarts.
    publishes: VecDeque<Option<ProxiedPublish>>,
    waiting_bytes: u64,
    first_number: u64,
    /// By handle, which is how the queue's node knows a client.
    consumers: BTreeMap<u32, ProxiedConsumer>,
    handles: HashMap<ConsumerAddress, u32>,
    last_handle: u32,
    status: Option<Box<QueueStatus>>,
    /// The large messages that have come in this session, and that the server has not been told of.
    received_large_count: u32,
}

/// Where a relay's output goes.
pub struct ProxyContext<'a> {
    pub peers: &'a mut PeerOutbox,
    pub outbox: &'a mut Outbox,
    pub pending_publishes: &'a mut PendingPublishes,
    pub now: SteadyTime,
}

/// A publish that waits for its verdict.
pub(crate) struct ProxiedPublish {
    pub(crate) pending: Seq,
    pub(crate) meta: Meta,
    pub(crate) message: Bytes,
    /// A full queue that dead-letters a dead letter has taken charge of it. Sending it again would only copy it.
    pub(crate) takes_refusal: bool,
}

/// A client that is subscribed, holds messages or waits for an answer.
struct ProxiedConsumer {
    client: ConsumerAddress,
    options: Option<ConsumerOptions>,
    /// Whether the next reply is to a resubscription, of which the client knows nothing.
    is_resuming: bool,
    calls: VecDeque<QueueRequest>,
    held_count: u64,
    /// What this session has taken from the consumer's window.
    spent_bytes: u32,
    /// How far its purge of a quorum queue has come. A client has at most one at a time.
    purge: Option<PurgeStep>,
    /// Whether a leader or the catalog has heard of its delete, which can then not be withdrawn.
    has_sent_delete: bool,
}

/// A leader that has lost its majority, and does not know it yet, would put a purge in its log, and
/// commit it whenever the majority returned. So the leader first has to commit an `Op::Sync`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PurgeStep {
    AwaitingSync,
    /// The client left before the sync was answered.
    Withdrawn,
    Sent,
}

impl QueueProxy {
    pub fn new(queue: QueueId, home: Option<NodeId>, first_number: u64, now: SteadyTime) -> Self {
        Self {
            queue,
            home,
            session: 0,
            server: None,
            lost_at: now,
            retry_at: now,
            publishes: VecDeque::new(),
            waiting_bytes: 0,
            first_number,
            consumers: BTreeMap::new(),
            handles: HashMap::default(),
            last_handle: 0,
            status: None,
            received_large_count: 0,
        }
    }

    /// Follows a classic queue whose node has rejoined under a new id. Its old id was down by then.
    pub(crate) fn set_home(&mut self, home: NodeId, now: SteadyTime) {
        if self.home.replace(home) != Some(home) {
            self.retry_at = now;
        }
    }

    pub(crate) fn check_invariants(&self) {
        let waiting = self.publishes.iter().flatten();
        let waiting_bytes: u64 = waiting
            .map(|publish| u64::from(publish.meta.weight_bytes()))
            .sum();
        assert_eq!(
            self.waiting_bytes, waiting_bytes,
            "unconfirmed publishes are miscounted"
        );
        assert_eq!(self.handles.len(), self.consumers.len());
        for (handle, consumer) in &self.consumers {
            assert_eq!(self.handles.get(&consumer.client), Some(handle));
        }
    }

    pub(crate) fn server(&self) -> Option<NodeId> {
        self.server
    }

    pub(crate) fn publish(
        &mut self,
        publish: ProxiedPublish,
        now: SteadyTime,
        peers: &mut PeerOutbox,
        pending_publishes: &mut PendingPublishes,
    ) {
        if self.server.is_none()
            && self.waiting_bytes > MAX_WAITING_BYTES
            && self.lost_at + PUBLISH_PATIENCE <= now
        {
            return pending_publishes.answer(publish.pending, ProxyResult::Unreachable);
        }
        self.waiting_bytes += u64::from(publish.meta.weight_bytes());
        self.publishes.push_back(Some(publish));
        self.send_publish(self.publishes.len() - 1, peers);
    }

    pub fn handle_request(
        &mut self,
        from: ConsumerAddress,
        mut op: QueueRequest,
        peers: &mut PeerOutbox,
    ) {
        let handle = self.handle_of(from);
        let consumer = self
            .consumers
            .get_mut(&handle)
            .expect("a handle has an account");
        match (&mut op, &mut consumer.options) {
            (QueueRequest::Settle { count, .. }, _) => {
                consumer.held_count = consumer.held_count.saturating_sub((*count).into())
            }
            (QueueRequest::WindowUpdate { bytes }, _) => {
                *bytes = consumer.spent_bytes.min(*bytes);
                consumer.spent_bytes -= *bytes;
            }
            (QueueRequest::ResizeWindow { bytes }, Some(options)) => options.window_bytes = *bytes,
            (QueueRequest::RevokeCredit, Some(options)) => options.uses_global_prefetch = true,
            (QueueRequest::RemoveLimit, Some(options)) => options.uses_global_prefetch = false,
            (QueueRequest::Purge, _) if self.home.is_none() => {
                consumer.purge = Some(PurgeStep::AwaitingSync)
            }
            (QueueRequest::Delete { .. }, _) => consumer.has_sent_delete = self.server.is_some(),
            (QueueRequest::Release(_), _) if consumer.purge == Some(PurgeStep::AwaitingSync) => {
                consumer.purge = Some(PurgeStep::Withdrawn);
            }
            _ => {}
        }
        consumer.calls.extend(op.reply_if_gone().map(|_| op));
        let op = consumer.first_step(op);
        self.send(ProxyRequest::Request { handle, op }, &[], peers);
        self.forget_if_idle(handle);
    }

    pub fn handle_response(
        &mut self,
        (from, session): (NodeId, u32),
        answer: ProxyResponse,
        payload: &[u8],
        metrics: &QueueMetrics,
        out: &mut ProxyContext,
    ) {
        match answer {
            _ if session != self.session => {}
            ProxyResponse::Opened if self.server.is_none() => self.attach(from, out),
            _ if self.server != Some(from) => {}
            ProxyResponse::Opened => {}
            ProxyResponse::Closed => self.detach(out),
            ProxyResponse::Event {
                event:
                    Event::Confirmed {
                        first,
                        count,
                        accepted,
                    },
                ..
            } => {
                self.confirm(
                    first,
                    count,
                    if accepted {
                        ProxyResult::Accepted
                    } else {
                        ProxyResult::Refused
                    },
                    out.pending_publishes,
                );
            }
            ProxyResponse::Event { handle, event } => self.pass_on(handle, event, payload, out),
            ProxyResponse::Status => {
                let status: QueueStatus = wire::decode(payload);
                status.show(self.status.as_deref(), metrics);
                **self.status.get_or_insert_default() = status;
            }
        }
    }

    pub(crate) fn handle_peer(&mut self, node: NodeId, is_up: bool, out: &mut ProxyContext) {
        match self.server {
            Some(server) if server == node && !is_up => self.detach(out),
            Some(_) => {}
            None => self.retry_at = out.now,
        }
    }

    /// Seeks a session if there is none, and answers what need not wait for one. Returns whether to have the catalog
    /// delete the queue, because a client wants that and the queue cannot be asked.
    pub(crate) fn advance(&mut self, out: &mut ProxyContext) -> bool {
        if self.server.is_some() {
            self.report_received(out);
            return false;
        }
        let is_home_down = self.home.is_some_and(|home| !out.peers.reaches(home));
        if is_home_down {
            self.give_up(ProxyResult::Unreachable, out, |op| {
                (op != FORCED_DELETE).then(|| answer_if_down(op)).flatten()
            });
        }
        self.let_leavers_go(out.outbox);
        if out.now < self.retry_at {
            return false;
        }
        self.retry_at = out.now + RETRY_INTERVAL;
        let open = PeerMessage::ProxyRequest(self.session, ProxyRequest::Open);
        match self.home {
            Some(home) => out.peers.send(home, self.queue, open, &[]),
            None => out.peers.broadcast(self.queue, open),
        }
        let has_waited = is_home_down || self.lost_at + DELETE_PATIENCE <= out.now;
        if !has_waited || !self.awaits_deletion() {
            return false;
        }
        for consumer in self.consumers.values_mut() {
            consumer.has_sent_delete |= consumer.calls.contains(&FORCED_DELETE);
        }
        true
    }

    pub(crate) fn next_timeout(&self, peers: &PeerOutbox) -> Option<SteadyTime> {
        let has_hope =
            || self.home.is_none_or(|home| peers.reaches(home)) || self.awaits_deletion();
        let has_work = match self.server {
            Some(_) => self.received_large_count > 0,
            None => has_hope(),
        };
        has_work.then_some(self.retry_at)
    }

    /// Answers everyone who waits for the queue, which the catalog has deleted.
    pub(crate) fn close(&mut self, metrics: &QueueMetrics, out: &mut ProxyContext) {
        let removed = Event::Reply(Reply::Removed(
            (metrics.ready.get() + metrics.delayed.get()) as u32,
        ));
        // What never reached a queue that is replaced by an empty one must not pass for stored.
        let result = if self.server.is_some() {
            ProxyResult::Accepted
        } else {
            ProxyResult::Unreachable
        };
        self.give_up(result, out, |op| {
            if matches!(op, QueueRequest::Delete { .. }) {
                Some(removed)
            } else {
                op.reply_if_gone()
            }
        });
    }

    /// Tells the server of the large messages that have come, once this shard has room for more.
    fn report_received(&mut self, out: &mut ProxyContext) {
        if self.received_large_count == 0 {
            return;
        }
        if out.outbox.budget.admit_proxy(out.now) {
            let count = std::mem::take(&mut self.received_large_count);
            self.send(ProxyRequest::Received { count }, &[], out.peers);
        } else {
            self.retry_at = out.now + BUDGET_POLL_INTERVAL;
        }
    }

    fn attach(&mut self, server: NodeId, out: &mut ProxyContext) {
        self.let_leavers_go(out.outbox);
        self.server = Some(server);
        let (mut subscriptions, mut calls) = (Vec::new(), Vec::new());
        for (&handle, consumer) in &mut self.consumers {
            (consumer.is_resuming, consumer.spent_bytes) = (consumer.options.is_some(), 0);
            subscriptions.extend(consumer.options.map(|options| ProxyRequest::Request {
                handle,
                op: QueueRequest::Consume(options),
            }));
            for &op in &consumer.calls {
                consumer.has_sent_delete |= matches!(op, QueueRequest::Delete { .. });
                let op = consumer.first_step(op);
                calls.push(ProxyRequest::Request { handle, op });
            }
        }
        subscriptions
            .into_iter()
            .for_each(|ask| self.send(ask, &[], out.peers));
        (0..self.publishes.len()).for_each(|index| self.send_publish(index, out.peers));
        calls
            .into_iter()
            .for_each(|ask| self.send(ask, &[], out.peers));
    }

    fn detach(&mut self, out: &mut ProxyContext) {
        (self.server, self.status, self.session) = (None, None, self.session.wrapping_add(1));
        (self.lost_at, self.retry_at) = (out.now, out.now);
        for consumer in self
            .consumers
            .values()
            .filter(|it| it.held_count > 0 || it.calls.contains(&QueueRequest::Sync))
        {
            out.outbox
                .send_event(consumer.client, Event::DeliveriesRequeued);
        }
        // A classic queue cannot tell a resend from a new message.
        if self.home.is_some() {
            self.give_up(ProxyResult::Unreachable, out, answer_if_down);
        }
        for consumer in self.consumers.values_mut() {
            let refusal = match consumer.purge {
                Some(PurgeStep::Sent) => Refusal::Interrupted,
                Some(PurgeStep::Withdrawn) => Refusal::NoMajority,
                Some(PurgeStep::AwaitingSync) | None => continue,
            };
            consumer.purge = None;
            consumer.end_call(|op| *op == QueueRequest::Purge);
            let reply = Event::Reply(Reply::Refused(refusal));
            out.outbox.send_event(consumer.client, reply);
        }
        self.received_large_count = 0;
    }

    /// Gives every publish its verdict, ends the consumers, and ends the calls for which there is an `answer`.
    fn give_up(
        &mut self,
        result: ProxyResult,
        out: &mut ProxyContext,
        answer: impl Fn(QueueRequest) -> Option<Event>,
    ) {
        self.confirm(
            self.first_number,
            self.publishes.len() as u32,
            result,
            out.pending_publishes,
        );
        for consumer in self.consumers.values_mut() {
            let is_leaving = consumer.is_leaving();
            consumer.calls.retain(|&op| {
                answer(op)
                    .map(|event| out.outbox.send_event(consumer.client, event))
                    .is_none()
            });
            if consumer.options.take().is_some() && !is_leaving {
                out.outbox
                    .send_event(consumer.client, Event::ConsumerCancelled);
            }
            consumer.held_count = 0;
        }
        self.forget_idle();
    }

    /// Without a session nobody is subscribed and nothing is held, so whoever is leaving has left.
    fn let_leavers_go(&mut self, outbox: &mut Outbox) {
        for consumer in self
            .consumers
            .values_mut()
            .filter(|consumer| consumer.is_leaving())
        {
            if consumer
                .calls
                .iter()
                .any(|op| matches!(op, QueueRequest::Release(_)))
            {
                consumer.held_count = 0;
            }
            consumer.options = None;
            consumer.purge = None;
            for op in consumer.calls.drain(..) {
                let refusal = match op {
                    QueueRequest::Delete { .. } if consumer.has_sent_delete => Refusal::Interrupted,
                    _ if self.home.is_some() => Refusal::Unreachable,
                    _ => Refusal::NoMajority,
                };
                if let Some(event) = answer_without_queue(op, refusal) {
                    outbox.send_event(consumer.client, event);
                }
            }
        }
        self.forget_idle();
    }

    fn confirm(
        &mut self,
        first: u64,
        count: u32,
        result: ProxyResult,
        pending_publishes: &mut PendingPublishes,
    ) {
        for number in first.max(self.first_number)..first + u64::from(count) {
            if let Some(publish) = self
                .publishes
                .get_mut((number - self.first_number) as usize)
                .and_then(Option::take)
            {
                self.waiting_bytes -= u64::from(publish.meta.weight_bytes());
                let is_taken = result == ProxyResult::Refused && publish.takes_refusal;
                pending_publishes.answer(
                    publish.pending,
                    if is_taken {
                        ProxyResult::Accepted
                    } else {
                        result
                    },
                );
            }
        }
        while self
            .publishes
            .pop_front_if(|publish| publish.is_none())
            .is_some()
        {
            self.first_number += 1;
        }
    }

    #[inline]
    fn pass_on(&mut self, handle: u32, mut event: Event, message: &[u8], out: &mut ProxyContext) {
        self.received_large_count += u32::from(message.len() >= LARGE_MESSAGE_BYTES);
        let Some(consumer) = self.consumers.get_mut(&handle) else {
            return;
        };
        if let Event::Reply(reply) = event
            && reply != Reply::Released
            && !consumer.is_resuming
        {
            match consumer.purge.take() {
                Some(PurgeStep::AwaitingSync) => {
                    consumer.purge = Some(PurgeStep::Sent);
                    let op = QueueRequest::Purge;
                    return self.send(ProxyRequest::Request { handle, op }, &[], out.peers);
                }
                Some(PurgeStep::Withdrawn) => {
                    event = Event::Reply(Reply::Refused(Refusal::NoMajority));
                }
                Some(PurgeStep::Sent) | None => {}
            }
        }
        if let Some(event) = consumer.note(event) {
            out.outbox.deliver_stored(consumer.client, event, message);
        }
        if consumer.options.is_none() {
            self.forget_if_idle(handle);
        }
    }

    fn send_publish(&self, index: usize, peers: &mut PeerOutbox) {
        if let Some(ProxiedPublish { meta, message, .. }) = &self.publishes[index] {
            let (number, open_count) = (self.first_number + index as u64, index as u32 + 1);
            self.send(
                ProxyRequest::Publish {
                    number,
                    open_count,
                    meta: *meta,
                },
                message,
                peers,
            );
        }
    }

    fn send(&self, ask: ProxyRequest, payload: &[u8], peers: &mut PeerOutbox) {
        if let Some(server) = self.server {
            peers.send(
                server,
                self.queue,
                PeerMessage::ProxyRequest(self.session, ask),
                payload,
            );
        }
    }

    fn awaits_deletion(&self) -> bool {
        self.consumers
            .values()
            .any(|consumer| consumer.calls.contains(&FORCED_DELETE))
    }

    fn handle_of(&mut self, client: ConsumerAddress) -> u32 {
        *self.handles.entry(client).or_insert_with(|| {
            self.last_handle = self.last_handle.wrapping_add(1);
            while self.consumers.contains_key(&self.last_handle) {
                self.last_handle = self.last_handle.wrapping_add(1);
            }
            let calls = VecDeque::new();
            let consumer = ProxiedConsumer {
                client,
                options: None,
                is_resuming: false,
                calls,
                held_count: 0,
                spent_bytes: 0,
                purge: None,
                has_sent_delete: false,
            };
            self.consumers.insert(self.last_handle, consumer);
            self.last_handle
        })
    }

    fn forget_if_idle(&mut self, handle: u32) {
        if let Some(consumer) = self
            .consumers
            .get(&handle)
            .filter(|consumer| consumer.is_idle())
        {
            self.handles.remove(&consumer.client);
            self.consumers.remove(&handle);
        }
    }

    fn forget_idle(&mut self) {
        for (_, consumer) in self
            .consumers
            .extract_if(.., |_, consumer| consumer.is_idle())
        {
            self.handles.remove(&consumer.client);
        }
    }
}

impl ProxiedConsumer {
    fn is_idle(&self) -> bool {
        self.options.is_none() && self.calls.is_empty() && self.held_count == 0
    }

    /// What to send to the queue when a call begins.
    fn first_step(&self, op: QueueRequest) -> QueueRequest {
        match op {
            QueueRequest::Purge if self.purge.is_some() => QueueRequest::Sync,
            op => op,
        }
    }

    fn is_leaving(&self) -> bool {
        self.calls
            .iter()
            .any(|op| matches!(op, QueueRequest::Cancel | QueueRequest::Release(_)))
    }

    /// Takes account of an event, and returns what the client is to see of it.
    #[inline]
    fn note(&mut self, event: Event) -> Option<Event> {
        match event {
            Event::Deliver(delivery) => {
                self.held_count += u64::from(self.options.is_some_and(|options| !options.no_ack));
                self.spent_bytes = self.spent_bytes.saturating_add(delivery.weight_bytes);
            }
            Event::GetOk(..) => match self
                .calls
                .iter_mut()
                .find(|op| matches!(op, QueueRequest::Get { .. } | QueueRequest::Peek { .. }))
            {
                Some(QueueRequest::Peek { offset, count }) => {
                    (*offset, *count) = (*offset + 1, count.saturating_sub(1))
                }
                _ => {
                    let get = self.end_call(|op| matches!(op, QueueRequest::Get { .. }));
                    self.held_count += u64::from(get == Some(QueueRequest::Get { no_ack: false }));
                }
            },
            Event::CreditRevoked => _ = self.end_call(|op| *op == QueueRequest::RevokeCredit),
            Event::Reply(reply) if std::mem::take(&mut self.is_resuming) => {
                return self
                    .options
                    .take_if(|_| reply != Reply::Done)
                    .map(|_| Event::ConsumerCancelled);
            }
            Event::Reply(Reply::Released) => {
                self.end_call(|op| matches!(op, QueueRequest::Release(_)));
                (self.options, self.held_count) = (None, 0);
            }
            Event::Reply(reply) => {
                match self.end_call(|op| {
                    !matches!(op, QueueRequest::Release(_) | QueueRequest::RevokeCredit)
                }) {
                    Some(QueueRequest::Consume(options)) if reply == Reply::Done => {
                        self.options = Some(options)
                    }
                    Some(QueueRequest::Cancel) => self.options = None,
                    _ => {}
                }
            }
            _ => {}
        }
        Some(event)
    }

    fn end_call(&mut self, is_answered: impl Fn(&QueueRequest) -> bool) -> Option<QueueRequest> {
        self.calls.remove(self.calls.iter().position(is_answered)?)
    }
}

fn answer_if_down(op: QueueRequest) -> Option<Event> {
    answer_without_queue(op, Refusal::Unreachable)
}

/// The answer to a call that no queue will see. Those that only let go of something succeed.
fn answer_without_queue(op: QueueRequest, refusal: Refusal) -> Option<Event> {
    match op.reply_if_gone()? {
        Event::Reply(Reply::Gone | Reply::Removed(_)) => {
            Some(Event::Reply(Reply::Refused(refusal)))
        }
        answer => Some(answer),
    }
}
