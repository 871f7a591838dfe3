//! Gathers a shard's requests and events into batches, one for each destination. It merges what it
//! can, and must never reorder what goes to one destination.

use std::mem;
use std::num::NonZeroU64;

use super::{
    DeliveryBudget, Event, Events, LARGE_MESSAGE_BYTES, Message, Meta, Publish, QueueRequest,
    Request, Requests, SharedMessage,
};
use crate::base::{Address, ClientAddress, LogId, QueueRef, ShardId};

/// A batch whose buffers grew past this is not kept for reuse.
const MAX_SPARE_BYTES: usize = 2 << 20;

/// What a shard has yet to send.
///
/// Add to it at any time in a turn. Nothing leaves until the shard takes the batches with the
/// `take_` methods. A shard that has dealt with a batch gives it to its own outbox to recycle, so
/// that steady traffic allocates nothing.
///
/// To send one message to many consumers with few copies, call
/// [`begin_fan_out`](Self::begin_fan_out), and then [`can_fan_out`](Self::can_fan_out) and
/// [`fan_out`](Self::fan_out) for each.
#[derive(Debug, Default)]
pub struct Outbox {
    /// Accounts for the large messages that leave through this outbox.
    pub(crate) budget: DeliveryBudget,
    /// Indexed by log.
    requests: Vec<RequestBatch>,
    events: EventBatches,
    /// The number of the current publish. They start at 1.
    current_publish: u64,
    /// The number of the current fan-out. They start at 1.
    fan_out_number: u64,
    /// The latest fan-out of a large message, until its batches are taken.
    large_fan_out: Option<LargeFanOut>,
    spare_requests: Option<Requests>,
    spare_events: Option<Events>,
}

#[derive(Debug, Default)]
struct RequestBatch {
    requests: Requests,
    /// The number of the last publish whose message was copied into it.
    last_publish: u64,
}

#[derive(Debug, Default)]
struct EventBatch {
    events: Events,
    /// The number of the last fan-out whose message was copied into it, and where that copy is.
    last_fan_out: u64,
    last_fan_out_start: usize,
}

#[derive(Debug)]
struct LargeFanOut {
    number: u64,
    message: SharedMessage,
}

/// A batch for each place that events can go to.
#[derive(Debug, Default)]
struct EventBatches {
    by_shard: Vec<EventBatch>,
    management: EventBatch,
    /// For clients that come through a proxy, this node's too, by the log of their queue.
    by_proxied_log: Vec<EventBatch>,
}

impl EventBatches {
    #[inline(always)]
    fn batch_for(&mut self, to: ClientAddress) -> &mut EventBatch {
        match to.owner {
            Address::Connection { shard, .. } | Address::DeadLetters(shard) => {
                get_or_grow(&mut self.by_shard, shard.0)
            }
            Address::Management { .. } => &mut self.management,
            Address::ProxiedClient { log, .. } => get_or_grow(&mut self.by_proxied_log, log.0),
            Address::Nobody => unreachable!("nobody subscribes without an address"),
        }
    }

    fn is_empty(&self) -> bool {
        let batches = self.by_shard.iter().chain(&self.by_proxied_log);
        let mut batches = batches.chain([&self.management]);
        batches.all(|batch| batch.events.items.is_empty())
    }
}

/// What a publisher must expect back for one publish.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    /// How many logs it went to. Each will confirm it, if it has a confirm number.
    pub(crate) partition_count: u16,
    /// The credit that will come back.
    pub(crate) cost_bytes: u64,
}

impl Outbox {
    /// Sends a message to `queues`, as one copy for each log. A `confirm_number` of 0 asks for no
    /// confirm.
    #[inline]
    pub(crate) fn publish(
        &mut self,
        from: ClientAddress,
        message: &Message,
        meta: Meta,
        queues: &[QueueRef],
        confirm_number: u64,
    ) -> Sent {
        self.current_publish += 1;
        let mut sent = Sent::default();
        for queue in queues {
            let batch = get_or_grow(&mut self.requests, queue.log.0);
            let has_message = batch.last_publish == self.current_publish;
            batch.last_publish = self.current_publish;
            let requests = &mut batch.requests;
            requests.targets.push(queue.id);
            if has_message && let Some((_, Request::Publish(publish))) = requests.items.last_mut() {
                publish.target_count += 1;
                sent.cost_bytes += Publish::TARGET_COST_BYTES;
                continue;
            }
            let message_bytes = message.write(&mut requests.bytes);
            let publish = Publish {
                meta,
                message_bytes,
                target_count: 1,
                confirm_number: NonZeroU64::new(confirm_number),
            };
            requests.items.push((from, Request::Publish(publish)));
            sent.partition_count += 1;
            sent.cost_bytes += publish.cost_bytes();
        }
        sent
    }

    /// A settlement that continues the last request in the batch is merged into it, so a run of
    /// acks travels as one.
    #[inline(always)]
    pub(crate) fn send_request(
        &mut self,
        from: ClientAddress,
        queue: QueueRef,
        request: QueueRequest,
    ) {
        let items = &mut get_or_grow(&mut self.requests, queue.log.0).requests.items;
        if let QueueRequest::Settle {
            first,
            count,
            settlement,
        } = request
            && let Some((last_from, Request::Queue(last_queue, last_request))) = items.last_mut()
            && let QueueRequest::Settle {
                first: last_first,
                count: last_count,
                settlement: last_settlement,
            } = last_request
            && *last_from == from
            && *last_queue == queue.id
            && *last_settlement == settlement
            && last_first.0 + u64::from(*last_count) == first.0
        {
            *last_count += count;
        } else {
            items.push((from, Request::Queue(queue.id, request)));
        }
    }

    /// Sends an event that has no message.
    #[inline]
    pub fn send_event(&mut self, to: ClientAddress, event: Event) {
        if to.owner != Address::Nobody {
            self.events.batch_for(to).events.push(to, event, 0);
        }
    }

    /// Sends an event with a message that has to be encoded first. `write` appends the message's
    /// bytes, and returns the event that describes them.
    #[inline(always)]
    pub fn deliver(&mut self, to: ClientAddress, write: impl FnOnce(&mut Vec<u8>) -> Event) {
        let events = &mut self.events.batch_for(to).events;
        let start = events.bytes.len();
        let event = write(&mut events.bytes);
        if events.bytes.len() - start < LARGE_MESSAGE_BYTES {
            events.push(to, event, start);
            return;
        }
        let shared = self.budget.share(&events.bytes[start..]);
        events.bytes.truncate(start);
        self.deliver_shared(to, event, &shared);
    }

    /// Sends an event with the stored message that it describes.
    #[inline(always)]
    pub(crate) fn deliver_stored(&mut self, to: ClientAddress, event: Event, message: &[u8]) {
        if message.len() >= LARGE_MESSAGE_BYTES {
            let shared = self.budget.share(message);
            self.deliver_shared(to, event, &shared);
            return;
        }
        let events = &mut self.events.batch_for(to).events;
        events.push(to, event, events.bytes.len());
        events.bytes.extend_from_slice(message);
    }

    /// Starts the [`fan_out`](Self::fan_out) calls for one message. No batch may be taken until the
    /// last of them.
    #[inline]
    pub(crate) fn begin_fan_out(&mut self) {
        self.fan_out_number += 1;
    }

    /// Whether the budget lets the message of the current fan-out go to `to` now.
    #[inline(always)]
    pub(crate) fn can_fan_out(&self, to: ClientAddress, message: &[u8]) -> bool {
        if message.len() < LARGE_MESSAGE_BYTES {
            return true;
        }
        // One more reference to a shared message costs nothing, but another node needs a copy.
        let is_local = !matches!(to.owner, Address::ProxiedClient { .. });
        let costs_nothing = is_local && self.current_large_fan_out().is_some();
        costs_nothing || self.budget.has_room()
    }

    /// Sends an event with the message of the current fan-out. A small message is copied once for
    /// each shard, and a large one once in all.
    #[inline(always)]
    pub(crate) fn fan_out(&mut self, to: ClientAddress, event: Event, message: &[u8]) {
        if message.len() >= LARGE_MESSAGE_BYTES {
            self.fan_out_large(to, event, message);
            return;
        }
        let batch = self.events.batch_for(to);
        if batch.last_fan_out != self.fan_out_number {
            batch.last_fan_out = self.fan_out_number;
            batch.last_fan_out_start = batch.events.bytes.len();
            batch.events.bytes.extend_from_slice(message);
        }
        batch.events.push(to, event, batch.last_fan_out_start);
    }

    #[inline(never)]
    fn fan_out_large(&mut self, to: ClientAddress, event: Event, message: &[u8]) {
        let shared = match self.current_large_fan_out() {
            Some(shared) => shared.clone(),
            None => self.budget.share(message),
        };
        self.deliver_shared(to, event, &shared);
        self.large_fan_out = Some(LargeFanOut {
            number: self.fan_out_number,
            message: shared,
        });
    }

    fn current_large_fan_out(&self) -> Option<&SharedMessage> {
        let latest = self.large_fan_out.as_ref()?;
        (latest.number == self.fan_out_number).then_some(&latest.message)
    }

    fn deliver_shared(&mut self, to: ClientAddress, event: Event, message: &SharedMessage) {
        let events = &mut self.events.batch_for(to).events;
        events.push(to, event, events.large.len());
        events.large.push(self.budget.reference_for(message, to));
    }

    /// The bytes of the messages that wait to be published.
    pub(crate) fn publish_bytes(&self) -> usize {
        self.requests
            .iter()
            .map(|batch| batch.requests.bytes.len())
            .sum()
    }

    pub fn is_empty(&self) -> bool {
        let mut batches = self.requests.iter();
        batches.all(|batch| batch.requests.items.is_empty()) && self.events.is_empty()
    }

    /// Takes each log's batch of requests, if it has any.
    pub fn take_requests(&mut self) -> impl Iterator<Item = (LogId, Requests)> {
        let spare = &mut self.spare_requests;
        (0..)
            .zip(&mut self.requests)
            .filter_map(move |(log, batch)| Some((LogId(log), batch.take(spare)?)))
    }

    /// Takes each shard's batch of events, if it has any.
    pub fn take_events(&mut self) -> impl Iterator<Item = (ShardId, Events)> {
        self.large_fan_out = None;
        let spare = &mut self.spare_events;
        (0..)
            .zip(&mut self.events.by_shard)
            .filter_map(move |(shard, batch)| Some((ShardId(shard), batch.take(spare)?)))
    }

    pub(crate) fn take_management_events(&mut self) -> Option<Events> {
        self.events.management.take(&mut self.spare_events)
    }

    /// The events for the proxied clients of `log`'s queues, including those of this node.
    pub(crate) fn take_proxy_events(&mut self, log: LogId) -> Option<Events> {
        let batch = self.events.by_proxied_log.get_mut(usize::from(log.0))?;
        batch.take(&mut self.spare_events)
    }

    /// Keeps the buffers of a batch that has been dealt with, for a later one.
    pub(crate) fn recycle_requests(&mut self, mut batch: Requests) {
        if batch.bytes.capacity() <= MAX_SPARE_BYTES
            && size_of_val(&batch.items[..]) <= MAX_SPARE_BYTES
        {
            batch.items.clear();
            batch.targets.clear();
            batch.bytes.clear();
            self.spare_requests = Some(batch);
        }
    }

    pub(crate) fn recycle_events(&mut self, mut batch: Events) {
        if batch.bytes.capacity() <= MAX_SPARE_BYTES
            && size_of_val(&batch.items[..]) <= MAX_SPARE_BYTES
        {
            batch.items.clear();
            batch.bytes.clear();
            batch.large.clear();
            self.spare_events = Some(batch);
        }
    }
}

impl RequestBatch {
    /// Takes the requests, if there are any, and puts the spare buffers in their place.
    fn take(&mut self, spare: &mut Option<Requests>) -> Option<Requests> {
        if self.requests.items.is_empty() {
            return None;
        }
        let empty = spare.take().unwrap_or_default();
        Some(mem::replace(&mut self.requests, empty))
    }
}

impl EventBatch {
    /// Takes the events, if there are any, and puts the spare buffers in their place.
    fn take(&mut self, spare: &mut Option<Events>) -> Option<Events> {
        if self.events.items.is_empty() {
            return None;
        }
        let empty = spare.take().unwrap_or_default();
        Some(mem::replace(&mut self.events, empty))
    }
}

#[inline]
fn get_or_grow<T: Default>(batches: &mut Vec<T>, index: u16) -> &mut T {
    let index = usize::from(index);
    if batches.len() <= index {
        batches.resize_with(index + 1, T::default);
    }
    &mut batches[index]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::{ConnectionId, QueueId, Seq};
    use crate::message::{Delivery, Settlement};

    fn client() -> ClientAddress {
        ConnectionId {
            shard: ShardId(0),
            serial: 1,
        }
        .into()
    }

    fn queue(log: u16, id: u64) -> QueueRef {
        QueueRef {
            log: LogId(log),
            id: QueueId(id),
        }
    }

    #[test]
    fn a_fan_out_is_copied_once_for_each_log_and_its_cost_adds_up() {
        let mut outbox = Outbox::default();
        let message = Message {
            body: b"body",
            ..Message::default()
        };
        let queues = [queue(0, 1), queue(2, 2), queue(0, 3)];
        let sent = outbox.publish(client(), &message, Meta::new(4, 11), &queues, 7);

        let mut seen = Vec::new();
        let mut cost_bytes = 0;
        for (log, batch) in outbox.take_requests() {
            for (_, request, payload) in batch.iter() {
                let Request::Publish(publish) = request else {
                    panic!("{request:?}")
                };
                assert_eq!(Message::read(payload.message), message);
                seen.push((log.0, payload.targets.to_vec()));
                cost_bytes += publish.cost_bytes();
            }
        }
        assert_eq!(
            seen,
            [(0, vec![QueueId(1), QueueId(3)]), (2, vec![QueueId(2)])]
        );
        assert_eq!((sent.partition_count, sent.cost_bytes), (2, cost_bytes));
    }

    #[test]
    fn deliveries_of_a_fan_out_share_their_bytes() {
        let mut outbox = Outbox::default();
        let event = Event::Deliver(Delivery {
            seq: Seq(0),
            message_bytes: 3,
            weight_bytes: 0,
            redelivered: false,
        });
        for message in [b"one", b"two"] {
            outbox.begin_fan_out();
            outbox.fan_out(client(), event, message);
            outbox.fan_out(client(), event, message);
        }
        let (_, batch) = outbox.take_events().next().unwrap();
        assert!(
            batch
                .iter()
                .map(|(.., message)| message)
                .eq([b"one", b"one", b"two", b"two"])
        );
        assert_eq!(batch.bytes, b"onetwo");
    }

    #[test]
    fn only_neighbouring_settlements_with_one_outcome_merge() {
        let settle = |first, count, settlement| QueueRequest::Settle {
            first: Seq(first),
            count,
            settlement,
        };
        let mut outbox = Outbox::default();
        for (seq, settlement) in [
            (1, Settlement::Acked),
            (2, Settlement::Acked),
            (3, Settlement::RequeuedAsFailed),
            (5, Settlement::RequeuedAsFailed),
        ] {
            outbox.send_request(client(), queue(0, 1), settle(seq, 1, settlement));
        }
        let (_, batch) = outbox.take_requests().next().unwrap();
        let expected = [
            settle(1, 2, Settlement::Acked),
            settle(3, 1, Settlement::RequeuedAsFailed),
            settle(5, 1, Settlement::RequeuedAsFailed),
        ];
        assert!(
            batch
                .iter()
                .map(|(_, request, _)| request)
                .eq(expected.map(|request| Request::Queue(QueueId(1), request)))
        );
    }
}
