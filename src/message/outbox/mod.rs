//! Gathers a shard's requests and events into batches, one for each destination. It merges what it
//! can, and must never reorder what goes to one destination.

mod batches;

use std::iter;
use std::ops::Range;

use self::batches::Batches;
use super::event_batch::PlacedDelivery;
use super::request_batch::Item;
use super::{
    Delivery, DeliveryBudget, Event, Events, LARGE_MESSAGE_BYTES, Message, Messages, Meta,
    QueueRequest, Requests, SharedMessage, publish_cost_bytes,
};
use crate::base::{Address, ClientAddress, LogId, QueueRef, Seq, ShardId};

/// A batch whose buffers grew past this is not kept for reuse.
const MAX_SPARE_BYTES: usize = 2 << 20;
/// A longer run would save little more, and the queues' work on a run is not split.
pub(crate) const MAX_RUN_MESSAGES: usize = 64;

/// What a shard has yet to send.
///
/// Add to it at any time in a turn. Nothing leaves until the shard takes the batches with the
/// `take_` methods. A shard that has dealt with a batch gives it to its own outbox to recycle, so
/// that steady traffic allocates nothing.
///
/// To send a run of published messages to many consumers with few copies, call
/// [`begin_fan_out`](Self::begin_fan_out), and then [`can_fan_out`](Self::can_fan_out) and
/// [`fan_out`](Self::fan_out) for each consumer.
#[derive(Debug, Default)]
pub struct Outbox {
    /// Accounts for the large messages that leave through this outbox.
    pub(crate) budget: DeliveryBudget,
    /// By log.
    requests: Batches<RequestBatch>,
    /// The size of the messages in `requests`.
    publish_bytes: usize,
    run: LastRun,
    events: EventBatches,
    /// The number of the current fan-out. They start at 1.
    fan_out_number: u64,
    /// The latest fan-out of a large message, until its batches are taken.
    large_fan_out: Option<LargeFanOut>,
}

#[derive(Debug, Default)]
struct RequestBatch {
    requests: Requests,
    /// The number of the last run that was begun in it.
    last_run: u64,
}

/// The run that the latest publish belongs to.
#[derive(Debug, Default)]
struct LastRun {
    /// They start at 1.
    number: u64,
    queues: Vec<QueueRef>,
    /// The logs of `queues`, each once.
    logs: Vec<LogId>,
    message_count: usize,
    /// What a publish must have to join the run. `None` once the run has ended.
    next: Option<RunKey>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct RunKey {
    from: ClientAddress,
    confirm_number: u64,
    is_persistent: bool,
}

#[derive(Debug, Default)]
struct EventBatch {
    events: Events,
    /// The latest messages of a fan-out that were copied into it.
    last_copy: FanOutCopy,
}

#[derive(Debug, Default)]
struct FanOutCopy {
    fan_out_number: u64,
    /// Where the messages lie in their batch of requests.
    source: Range<usize>,
    /// Where their copy starts in the batch of events.
    start: usize,
}

#[derive(Debug)]
struct LargeFanOut {
    number: u64,
    message: SharedMessage,
}

/// A batch for each place that events can go to.
#[derive(Debug, Default)]
struct EventBatches {
    by_shard: Batches<EventBatch>,
    management: Option<EventBatch>,
    /// For clients that come through a proxy, this node's too, by the log of their queue.
    by_proxied_log: Batches<EventBatch>,
}

impl EventBatches {
    #[inline(always)]
    fn batch_for(&mut self, to: ClientAddress) -> &mut EventBatch {
        match to.owner {
            Address::Connection { shard, .. } | Address::DeadLetters(shard) => {
                self.by_shard.get_or_begin(shard.0)
            }
            Address::Management { .. } => self.management.get_or_insert_default(),
            Address::ProxiedClient { log, .. } => self.by_proxied_log.get_or_begin(log.0),
            Address::Nobody => unreachable!("nobody subscribes without an address"),
        }
    }

    fn is_empty(&self) -> bool {
        self.by_shard.is_empty() && self.by_proxied_log.is_empty() && self.management.is_none()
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
    #[inline(always)]
    pub(crate) fn publish(
        &mut self,
        from: ClientAddress,
        message: &Message,
        meta: Meta,
        queues: &[QueueRef],
        confirm_number: u64,
    ) -> Sent {
        let key = RunKey {
            from,
            confirm_number,
            is_persistent: meta.is_persistent(),
        };
        let is_large = message.stored_bytes() >= LARGE_MESSAGE_BYTES;
        if self.run.next != Some(key) || is_large || self.run.queues != queues {
            self.begin_run(key, queues);
        }

        let run = &mut self.run;
        for log in &run.logs {
            let batch = self.requests.get_or_begin(log.0);
            self.publish_bytes += batch.requests.add_message(message, meta);
        }
        run.message_count += 1;
        if is_large || run.message_count == MAX_RUN_MESSAGES {
            run.next = None;
        } else if let Some(next) = &mut run.next
            && confirm_number != 0
        {
            next.confirm_number += 1;
        }
        Sent {
            partition_count: run.logs.len() as u16,
            cost_bytes: publish_cost_bytes(meta, queues.len(), run.logs.len()),
        }
    }

    #[inline(never)]
    fn begin_run(&mut self, key: RunKey, queues: &[QueueRef]) {
        let run = &mut self.run;
        run.number += 1;
        run.next = Some(key);
        run.message_count = 0;
        queues.clone_into(&mut run.queues);
        run.logs.clear();
        for queue in queues {
            let batch = self.requests.get_or_begin(queue.log.0);
            if batch.last_run != run.number {
                batch.last_run = run.number;
                batch.requests.begin_run(key.from, key.confirm_number);
                run.logs.push(queue.log);
            }
            batch.requests.add_target(queue.id);
        }
    }

    /// A settlement that continues the last request in the batch is merged into it, so a run of
    /// acks travels as one.
    #[inline(always)]
    pub fn send_request(&mut self, from: ClientAddress, queue: QueueRef, request: QueueRequest) {
        // A later publish must not overtake this request.
        self.run.next = None;
        let items = &mut self.requests.get_or_begin(queue.log.0).requests.items;
        if let QueueRequest::Settle {
            first,
            count,
            settlement,
        } = request
            && let Some((last_from, Item::Queue(last_queue, last_request))) = items.last_mut()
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
            items.push((from, Item::Queue(queue.id, request)));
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

    /// Starts the [`fan_out`](Self::fan_out) calls for one run of messages. No batch may be taken
    /// until the last of them.
    #[inline]
    pub(crate) fn begin_fan_out(&mut self) {
        self.fan_out_number += 1;
    }

    /// Whether the budget lets these messages of the current fan-out go to `to` now. Only a large
    /// message is ever refused.
    #[inline(always)]
    pub(crate) fn can_fan_out(&self, to: ClientAddress, messages: Messages) -> bool {
        if !is_one_large_message(messages) {
            return true;
        }
        // One more reference to a shared message costs nothing, but another node needs a copy.
        let is_local = !matches!(to.owner, Address::ProxiedClient { .. });
        let costs_nothing = is_local && self.current_large_fan_out().is_some();
        costs_nothing || self.budget.has_room()
    }

    /// Delivers some of the current fan-out's messages, which the consumer's queue has numbered
    /// from `first_seq`. Small messages are copied once for each shard, and a large one once in
    /// all.
    #[inline]
    pub(crate) fn fan_out(&mut self, to: ClientAddress, first_seq: Seq, messages: Messages) {
        let numbered = messages.iter().enumerate();
        let mut deliveries = numbered.map(|(index, (meta, message))| Delivery {
            seq: Seq(first_seq.0 + index as u64),
            message_bytes: message.len() as u32,
            weight_bytes: meta.weight_bytes(),
            redelivered: false,
        });
        if is_one_large_message(messages)
            && let Some(delivery) = deliveries.next()
        {
            self.fan_out_large(to, Event::Deliver(delivery), messages.bytes());
            return;
        }
        let batch = self.events.batch_for(to);
        let mut next_position = batch.copy_once(self.fan_out_number, messages);
        let placed = deliveries.map(|delivery| {
            let position = next_position;
            next_position += delivery.message_bytes as usize;
            PlacedDelivery { delivery, position }
        });
        batch.events.push_deliveries(to, placed);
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
        self.publish_bytes
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.events.is_empty()
    }

    /// Takes each log's batch of requests, if it has any.
    pub fn take_requests(&mut self) -> impl Iterator<Item = (LogId, Requests)> {
        self.run.next = None;
        self.publish_bytes = 0;
        iter::from_fn(|| self.requests.take_next()).map(|(log, batch)| (LogId(log), batch.requests))
    }

    /// Takes each shard's batch of events, if it has any.
    pub fn take_events(&mut self) -> impl Iterator<Item = (ShardId, Events)> {
        self.large_fan_out = None;
        iter::from_fn(|| self.events.by_shard.take_next())
            .map(|(shard, batch)| (ShardId(shard), batch.events))
    }

    pub(crate) fn take_management_events(&mut self) -> Option<Events> {
        Some(self.events.management.take()?.events)
    }

    /// The events for the proxied clients of `log`'s queues, including those of this node.
    pub(crate) fn take_proxy_events(&mut self, log: LogId) -> Option<Events> {
        Some(self.events.by_proxied_log.take(log.0)?.events)
    }

    /// Keeps the buffers of a batch that has been dealt with, for a later one.
    pub(crate) fn recycle_requests(&mut self, mut requests: Requests) {
        if requests.allocated_bytes() <= MAX_SPARE_BYTES {
            requests.clear();
            self.requests.recycle(RequestBatch {
                requests,
                last_run: 0,
            });
        }
    }

    pub(crate) fn recycle_events(&mut self, events: Events) {
        if let Some(batch) = EventBatch::reuse(events) {
            self.events.by_shard.recycle(batch);
        }
    }

    pub(crate) fn recycle_proxy_events(&mut self, events: Events) {
        if let Some(batch) = EventBatch::reuse(events) {
            self.events.by_proxied_log.recycle(batch);
        }
    }
}

impl EventBatch {
    fn reuse(mut events: Events) -> Option<Self> {
        events.clear();
        (events.allocated_bytes() <= MAX_SPARE_BYTES).then(|| Self {
            events,
            last_copy: FanOutCopy::default(),
        })
    }

    /// Returns where the batch has a copy of `messages`, and makes one if it has none.
    #[inline]
    fn copy_once(&mut self, fan_out_number: u64, messages: Messages) -> usize {
        let wanted = messages.range_in_batch();
        let bytes = &mut self.events.bytes;
        let copy = &mut self.last_copy;
        let can_use_copy = copy.fan_out_number == fan_out_number
            && (copy.source.start..=copy.source.end).contains(&wanted.start)
            && (wanted.end <= copy.source.end || copy.start + copy.source.len() == bytes.len());
        if !can_use_copy {
            *copy = FanOutCopy {
                fan_out_number,
                source: wanted.start..wanted.start,
                start: bytes.len(),
            };
        }
        if copy.source.end < wanted.end {
            bytes.extend_from_slice(&messages.bytes()[copy.source.end - wanted.start..]);
            copy.source.end = wanted.end;
        }
        copy.start + (wanted.start - copy.source.start)
    }
}

#[inline(always)]
fn is_one_large_message(messages: Messages) -> bool {
    messages.count() == 1 && messages.bytes().len() >= LARGE_MESSAGE_BYTES
}

#[cfg(test)]
mod tests;
