//! What a proxy remembers of each client: enough to subscribe it again, and to repeat or refuse
//! each request that has not been answered. A request that expects a reply gets exactly one.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use foldhash::HashMap;

use super::ProxyTarget;
use crate::base::{ClientAddress, Seq};
use crate::message::{ConsumerOptions, Event, Outbox, QueueRequest, Refusal, Reply};

/// The only deletion that needs no answer from the queue itself.
pub(super) const FORCED_DELETE: QueueRequest = QueueRequest::Delete {
    if_unused: false,
    if_empty: false,
};

/// The clients that are subscribed, hold messages or wait for a reply. The queue's node knows each
/// by a *handle*, since an address means nothing on another node.
#[derive(Default)]
pub(super) struct ProxiedClients {
    by_handle: BTreeMap<u32, ProxiedClient>,
    handles: HashMap<ClientAddress, u32>,
    last_handle: u32,
}

pub(super) struct ProxiedClient {
    address: ClientAddress,
    subscription: Option<ConsumerOptions>,
    /// Whether the next reply is to a repeated subscription, of which the client knows nothing.
    is_resubscribing: bool,
    /// The requests that wait for a reply, oldest first.
    unanswered: VecDeque<QueueRequest>,
    unacked_count: u64,
    /// What this session's deliveries have taken from the consumer's window.
    spent_window_bytes: u32,
    /// How far its purge of a quorum queue has come. A client has at most one at a time.
    purge: Option<PurgeStep>,
    /// Whether a queue or the catalog has heard of its delete, which can then not be withdrawn.
    has_sent_delete: bool,
}

/// A leader that has lost its majority, and does not know it yet, would put a purge in its log, and
/// commit it whenever the majority returned. So the leader first has to commit a `Sync`.
#[derive(Clone, Copy, PartialEq, Eq)]
enum PurgeStep {
    AwaitingSync,
    /// The client left before the sync was answered.
    Withdrawn,
    Sent,
}

/// What an event from the queue leads to.
pub(super) enum Reaction {
    TellClient(Event),
    AskQueue(QueueRequest),
    Nothing,
}

impl ProxiedClients {
    /// Returns the handle of the client at `address`, and the client, which may be new.
    #[inline]
    pub(super) fn get_or_add(&mut self, address: ClientAddress) -> (u32, &mut ProxiedClient) {
        let handle = *self.handles.entry(address).or_insert_with(|| {
            loop {
                self.last_handle = self.last_handle.wrapping_add(1);
                if !self.by_handle.contains_key(&self.last_handle) {
                    return self.last_handle;
                }
            }
        });
        let client = self.by_handle.entry(handle);
        (
            handle,
            client.or_insert_with(|| ProxiedClient::new(address)),
        )
    }

    #[inline]
    pub(super) fn get_mut(&mut self, handle: u32) -> Option<&mut ProxiedClient> {
        self.by_handle.get_mut(&handle)
    }

    /// Each with its handle, in the order of those.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut ProxiedClient)> {
        self.by_handle
            .iter_mut()
            .map(|(&handle, client)| (handle, client))
    }

    pub(super) fn any_awaits_forced_delete(&self) -> bool {
        self.by_handle
            .values()
            .any(ProxiedClient::awaits_forced_delete)
    }

    /// Notes that the catalog has been asked for the deletion that some clients wait for.
    pub(super) fn mark_forced_deletes_sent(&mut self) {
        for client in self.by_handle.values_mut() {
            client.has_sent_delete |= client.awaits_forced_delete();
        }
    }

    /// Warns those whose deliveries, or whose latest acks, have been lost with the session.
    pub(super) fn report_requeues(&self, outbox: &mut Outbox) {
        for client in self.by_handle.values() {
            if client.unacked_count > 0 || client.unanswered.contains(&QueueRequest::Sync) {
                outbox.send_event(client.address, Event::DeliveriesRequeued);
            }
        }
    }

    /// Refuses the purges that must not be repeated in the next session.
    pub(super) fn refuse_purges(&mut self, outbox: &mut Outbox) {
        for client in self.by_handle.values_mut() {
            let refusal = match client.purge {
                Some(PurgeStep::Sent) => Refusal::Interrupted,
                Some(PurgeStep::Withdrawn) => Refusal::NoMajority,
                Some(PurgeStep::AwaitingSync) | None => continue,
            };
            client.purge = None;
            client.take_unanswered(|request| *request == QueueRequest::Purge);
            outbox.send_event(client.address, Event::Reply(Reply::Refused(refusal)));
        }
    }

    /// Cancels every consumer, and ends each request for which `reply_to` has a reply.
    pub(super) fn abandon(
        &mut self,
        reply_to: impl Fn(QueueRequest) -> Option<Event>,
        outbox: &mut Outbox,
    ) {
        for client in self.by_handle.values_mut() {
            let was_leaving = client.is_leaving();
            for request in mem::take(&mut client.unanswered) {
                match reply_to(request) {
                    Some(reply) => outbox.send_event(client.address, reply),
                    None => client.unanswered.push_back(request),
                }
            }
            if client.subscription.is_some() && !was_leaving {
                outbox.send_event(client.address, Event::ConsumerCancelled);
            }
            client.subscription = None;
            client.unacked_count = 0;
        }
        self.forget_idle();
    }

    /// The credit that a channel has given such a consumer cannot pass to another session.
    pub(super) fn cancel_those_with_global_prefetch(&mut self, outbox: &mut Outbox) {
        for client in self.by_handle.values_mut() {
            let shared = client.subscription.take_if(|it| it.uses_global_prefetch);
            if shared.is_some() && !client.is_leaving() {
                outbox.send_event(client.address, Event::ConsumerCancelled);
            }
        }
        self.forget_idle();
    }

    /// Answers the clients that have asked to leave. Call it only without a session: no queue then
    /// knows them, so they have nothing to wait for.
    pub(super) fn release_leaving(&mut self, target: ProxyTarget, outbox: &mut Outbox) {
        for client in self.by_handle.values_mut() {
            if client.is_leaving() {
                client.finish_leaving(target, outbox);
            }
        }
        self.forget_idle();
    }

    pub(super) fn forget(&mut self, handle: u32) {
        if let Some(client) = self.by_handle.remove(&handle) {
            debug_assert!(client.is_idle());
            self.handles.remove(&client.address);
        }
    }

    pub(super) fn check_invariants(&self) {
        assert_eq!(self.handles.len(), self.by_handle.len());
        for (handle, client) in &self.by_handle {
            assert_eq!(self.handles.get(&client.address), Some(handle));
        }
    }

    fn forget_idle(&mut self) {
        for (_, client) in self.by_handle.extract_if(.., |_, client| client.is_idle()) {
            self.handles.remove(&client.address);
        }
    }
}

impl ProxiedClient {
    fn new(address: ClientAddress) -> Self {
        Self {
            address,
            subscription: None,
            is_resubscribing: false,
            unanswered: VecDeque::new(),
            unacked_count: 0,
            spent_window_bytes: 0,
            purge: None,
            has_sent_delete: false,
        }
    }

    #[inline]
    pub(super) fn address(&self) -> ClientAddress {
        self.address
    }

    pub(super) fn set_subscription(&mut self, options: ConsumerOptions) {
        self.subscription = Some(options);
    }

    /// Whether there is nothing to remember.
    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.subscription.is_none() && self.unanswered.is_empty() && self.unacked_count == 0
    }

    /// Takes account of the client's request, and returns what to send to the queue for it.
    #[inline]
    pub(super) fn handle_request(
        &mut self,
        mut request: QueueRequest,
        target: ProxyTarget,
        has_session: bool,
    ) -> QueueRequest {
        match (&mut request, &mut self.subscription) {
            (QueueRequest::Settle { count, .. }, _) => {
                self.unacked_count = self.unacked_count.saturating_sub((*count).into());
            }
            // A new session starts with a full window, so only its own deliveries are refunded.
            (QueueRequest::WindowUpdate { bytes }, _) => {
                *bytes = self.spent_window_bytes.min(*bytes);
                self.spent_window_bytes -= *bytes;
            }
            (QueueRequest::ResizeWindow { bytes }, Some(options)) => options.window_bytes = *bytes,
            (QueueRequest::RevokeCredit, Some(options)) => options.uses_global_prefetch = true,
            (QueueRequest::RemoveLimit, Some(options)) => options.uses_global_prefetch = false,
            (QueueRequest::Purge, _) if target == ProxyTarget::Leader => {
                self.purge = Some(PurgeStep::AwaitingSync);
            }
            (QueueRequest::Delete { .. }, _) => self.has_sent_delete = has_session,
            (QueueRequest::Release(_), _) if self.purge == Some(PurgeStep::AwaitingSync) => {
                self.purge = Some(PurgeStep::Withdrawn);
            }
            _ => {}
        }
        let expects_reply = request.reply_if_gone().is_some();
        if expects_reply {
            self.unanswered.push_back(request);
        }
        self.first_step(request)
    }

    /// Takes account of an event from the queue.
    #[inline]
    pub(super) fn handle_event(&mut self, event: Event) -> Reaction {
        match event {
            Event::Deliver(delivery) => {
                if self.subscription.is_some_and(|options| !options.no_ack) {
                    self.unacked_count += 1;
                }
                self.spent_window_bytes = self
                    .spent_window_bytes
                    .saturating_add(delivery.weight_bytes);
            }
            Event::GetOk(delivery, _) => self.handle_get_ok(delivery.seq),
            Event::CreditRevoked => {
                self.take_unanswered(|request| *request == QueueRequest::RevokeCredit);
            }
            Event::Reply(reply) => return self.handle_reply(reply),
            _ => {}
        }
        Reaction::TellClient(event)
    }

    /// Begins a new session. Returns the request that subscribes the client again, if it must be.
    pub(super) fn resubscribe(&mut self) -> Option<QueueRequest> {
        self.is_resubscribing = self.subscription.is_some();
        self.spent_window_bytes = 0;
        self.subscription.map(QueueRequest::Consume)
    }

    /// Returns what to send in a new session for the requests that are still unanswered.
    pub(super) fn repeat_requests(&mut self) -> Vec<QueueRequest> {
        let mut repeats = Vec::new();
        for &request in &self.unanswered {
            self.has_sent_delete |= matches!(request, QueueRequest::Delete { .. });
            repeats.push(self.first_step(request));
        }
        repeats
    }

    fn handle_reply(&mut self, mut reply: Reply) -> Reaction {
        if mem::take(&mut self.is_resubscribing) {
            // Another consumer may have taken exclusive use of the queue meanwhile.
            if reply != Reply::Done && self.subscription.take().is_some() {
                return Reaction::TellClient(Event::ConsumerCancelled);
            }
            return Reaction::Nothing;
        }
        if reply == Reply::Released {
            self.take_unanswered(|request| matches!(request, QueueRequest::Release(_)));
            self.subscription = None;
            self.unacked_count = 0;
            return Reaction::TellClient(Event::Reply(reply));
        }
        match self.purge.take() {
            Some(PurgeStep::AwaitingSync) => {
                self.purge = Some(PurgeStep::Sent);
                return Reaction::AskQueue(QueueRequest::Purge);
            }
            Some(PurgeStep::Withdrawn) => reply = Reply::Refused(Refusal::NoMajority),
            Some(PurgeStep::Sent) | None => {}
        }
        // A release and a revocation each have an answer of their own kind.
        let answered = self.take_unanswered(|request| {
            !matches!(
                request,
                QueueRequest::Release(_) | QueueRequest::RevokeCredit
            )
        });
        match answered {
            Some(QueueRequest::Consume(options)) if reply == Reply::Done => {
                self.subscription = Some(options);
            }
            Some(QueueRequest::Cancel) => self.subscription = None,
            _ => {}
        }
        Reaction::TellClient(Event::Reply(reply))
    }

    fn handle_get_ok(&mut self, seq: Seq) {
        // If a peek or a scan is repeated, it goes on behind this message.
        match self.unanswered.iter_mut().find(|it| yields_messages(it)) {
            Some(QueueRequest::Peek { offset, count }) => {
                *offset += 1;
                *count = count.saturating_sub(1);
            }
            Some(QueueRequest::Scan { from, count }) => {
                *from = seq.next();
                *count = count.saturating_sub(1);
            }
            Some(QueueRequest::ShowKeyBacklogs) => {}
            _ => {
                let get = self.take_unanswered(yields_messages);
                if get.is_some_and(|get| get != QueueRequest::Get { no_ack: true }) {
                    self.unacked_count += 1;
                }
            }
        }
    }

    fn finish_leaving(&mut self, target: ProxyTarget, outbox: &mut Outbox) {
        self.subscription = None;
        self.purge = None;
        for request in self.unanswered.drain(..) {
            if let QueueRequest::Release(_) = request {
                self.unacked_count = 0;
            }
            let refusal = match (request, target) {
                (QueueRequest::Delete { .. }, _) if self.has_sent_delete => Refusal::Interrupted,
                (_, ProxyTarget::Home(_)) => Refusal::Unreachable,
                (_, ProxyTarget::Leader) => Refusal::NoMajority,
            };
            if let Some(reply) = reply_without_queue(request, refusal) {
                outbox.send_event(self.address, reply);
            }
        }
    }

    /// What to send to the queue when a request begins, or begins again.
    fn first_step(&self, request: QueueRequest) -> QueueRequest {
        match request {
            QueueRequest::Purge if self.purge.is_some() => QueueRequest::Sync,
            request => request,
        }
    }

    fn is_leaving(&self) -> bool {
        self.unanswered
            .iter()
            .any(|request| matches!(request, QueueRequest::Cancel | QueueRequest::Release(_)))
    }

    fn awaits_forced_delete(&self) -> bool {
        self.unanswered.contains(&FORCED_DELETE)
    }

    /// Removes the oldest unanswered request that matches.
    fn take_unanswered(&mut self, matches: impl Fn(&QueueRequest) -> bool) -> Option<QueueRequest> {
        let index = self.unanswered.iter().position(matches)?;
        self.unanswered.remove(index)
    }
}

fn yields_messages(request: &QueueRequest) -> bool {
    matches!(
        request,
        QueueRequest::Get { .. }
            | QueueRequest::Take(_)
            | QueueRequest::Peek { .. }
            | QueueRequest::Scan { .. }
            | QueueRequest::ShowKeyBacklogs
    )
}

/// The reply to a request that no queue will see. One that only lets go of something succeeds.
pub(super) fn reply_without_queue(request: QueueRequest, refusal: Refusal) -> Option<Event> {
    match request.reply_if_gone()? {
        Event::Reply(Reply::Gone | Reply::Removed(_)) => {
            Some(Event::Reply(Reply::Refused(refusal)))
        }
        reply => Some(reply),
    }
}
