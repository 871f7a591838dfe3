//! Gathers requests and events into batches, one for each destination. It merges what it can and never reorders.

use std::mem;
use std::num::NonZeroU64;

use super::{
    DeliveryBudget, Event, Events, LARGE_MESSAGE_BYTES, Message, Meta, Publish, QueueRequest,
    Request, Requests, SharedMessage,
};
use crate::base::{Address, ConsumerAddress, LogId, QueueRef, ShardId};

/// A batch whose buffer grew past this is not kept for reuse.
const MAX_SPARE_BYTES: usize = 2 << 20;

#[derive(Debug, Default)]
pub struct Outbox {
    /// Accounts for the large messages that leave through this outbox.
    pub(crate) budget: DeliveryBudget,
    /// By log, each with the number of the last publish that it got.
    requests: Vec<(Requests, u64)>,
    events: EventBatches,
    publish_count: u64,
    fan_out_count: u64,
    /// The message of the latest large fan-out, with that run's number, until its batches are taken.
    large_fan_out: Option<(u64, SharedMessage)>,
    spare_requests: Option<Requests>,
    spare_events: Option<Events>,
}

/// A batch of events for each place that they can go to, each with the last fan-out that it got.
#[derive(Debug, Default)]
struct EventBatches {
    by_shard: Vec<(Events, FanOut)>,
    management: (Events, FanOut),
    /// For the clients of other nodes, by the log of their queue.
    by_proxied_log: Vec<(Events, FanOut)>,
}

impl EventBatches {
    #[inline(always)]
    fn of(&mut self, to: ConsumerAddress) -> &mut (Events, FanOut) {
        match to.owner {
            Address::Connection { shard, .. } | Address::DeadLetters(shard) => {
                grown_to(&mut self.by_shard, shard.0)
            }
            Address::Management { .. } => &mut self.management,
            Address::Proxy { log, .. } => grown_to(&mut self.by_proxied_log, log.0),
            Address::Nobody => unreachable!("nobody subscribes without an address"),
        }
    }

    fn is_empty(&self) -> bool {
        let batches = self.by_shard.iter().chain(&self.by_proxied_log);
        let mut batches = batches.chain([&self.management]);
        batches.all(|(batch, _)| batch.items.is_empty())
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct FanOut {
    number: u64,
    /// Where its message is among the batch's bytes.
    start: usize,
}

/// What a publish has set in motion.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sent {
    /// How many logs it went to. Each will confirm it, if it has a receipt.
    pub(crate) log_count: u16,
    /// The credit that will come back.
    pub(crate) cost_bytes: u64,
}

impl Outbox {
    /// Sends a message to `queues`, as one copy for each log.
    #[inline]
    pub(crate) fn publish(
        &mut self,
        from: ConsumerAddress,
        message: &Message,
        meta: Meta,
        queues: &[QueueRef],
        publish_seq: u64,
    ) -> Sent {
        self.publish_count += 1;
        let mut sent = Sent::default();
        for queue in queues {
            let (batch, last_publish) = grown_to(&mut self.requests, queue.log.0);
            batch.targets.push(queue.id);
            if mem::replace(last_publish, self.publish_count) == self.publish_count
                && let Some((_, Request::Publish(publish))) = batch.items.last_mut()
            {
                publish.target_count += 1;
                sent.cost_bytes += Publish::TARGET_COST_BYTES;
                continue;
            }
            let message_bytes = message.write(&mut batch.bytes);
            let publish = Publish {
                meta,
                message_bytes,
                target_count: 1,
                publish_seq: NonZeroU64::new(publish_seq),
            };
            batch.items.push((from, Request::Publish(publish)));
            sent.log_count += 1;
            sent.cost_bytes += publish.cost_bytes();
        }
        sent
    }

    #[inline(always)]
    pub(crate) fn send_request(
        &mut self,
        from: ConsumerAddress,
        queue: QueueRef,
        op: QueueRequest,
    ) {
        let items = &mut grown_to(&mut self.requests, queue.log.0).0.items;
        if let QueueRequest::Settle {
            first: next,
            count: more,
            settlement: same,
        } = op
            && let Some((
                client,
                Request::Queue(
                    id,
                    QueueRequest::Settle {
                        first,
                        count,
                        settlement,
                    },
                ),
            )) = items.last_mut()
            && (*client, *id, *settlement, first.0 + u64::from(*count))
                == (from, queue.id, same, next.0)
        {
            *count += more;
        } else {
            items.push((from, Request::Queue(queue.id, op)));
        }
    }

    #[inline]
    pub fn send_event(&mut self, to: ConsumerAddress, event: Event) {
        if to.owner != Address::Nobody {
            let (batch, _) = self.events.of(to);
            batch.items.push((to, event, 0));
        }
    }

    /// Sends an event with a message that has to be encoded first. `write` appends the message's
    /// bytes, and returns the event that describes them.
    #[inline(always)]
    pub fn deliver(&mut self, to: ConsumerAddress, write: impl FnOnce(&mut Vec<u8>) -> Event) {
        let (batch, _) = self.events.of(to);
        let start = batch.bytes.len();
        let event = write(&mut batch.bytes);
        if batch.bytes.len() - start < LARGE_MESSAGE_BYTES {
            return batch.items.push((to, event, start));
        }
        let shared = self.budget.share(&batch.bytes[start..]);
        batch.bytes.truncate(start);
        self.deliver_shared(to, event, &shared);
    }

    /// Sends an event with the stored message that it describes.
    #[inline(always)]
    pub(crate) fn deliver_stored(&mut self, to: ConsumerAddress, event: Event, message: &[u8]) {
        if message.len() >= LARGE_MESSAGE_BYTES {
            let shared = self.budget.share(message);
            return self.deliver_shared(to, event, &shared);
        }
        let (batch, _) = self.events.of(to);
        batch.items.push((to, event, batch.bytes.len()));
        batch.bytes.extend_from_slice(message);
    }

    /// Starts a run of [`fan_out`](Self::fan_out) calls for one message. No batch may be taken during the run.
    #[inline]
    pub(crate) fn begin_fan_out(&mut self) {
        self.fan_out_count += 1;
    }

    /// Whether the budget lets the message of the current run go to `to` now.
    #[inline(always)]
    pub(crate) fn can_fan_out(&self, to: ConsumerAddress, message: &[u8]) -> bool {
        let costs_nothing =
            || self.current_large_fan_out().is_some() && !matches!(to.owner, Address::Proxy { .. });
        message.len() < LARGE_MESSAGE_BYTES || costs_nothing() || self.budget.has_room()
    }

    /// Sends an event with the message of the current run. A small one is copied once for each
    /// shard, and a large one once.
    #[inline(always)]
    pub(crate) fn fan_out(&mut self, to: ConsumerAddress, event: Event, message: &[u8]) {
        if message.len() >= LARGE_MESSAGE_BYTES {
            return self.fan_out_large(to, event, message);
        }
        let (batch, last) = self.events.of(to);
        if last.number != self.fan_out_count {
            *last = FanOut {
                number: self.fan_out_count,
                start: batch.bytes.len(),
            };
            batch.bytes.extend_from_slice(message);
        }
        batch.items.push((to, event, last.start));
    }

    #[inline(never)]
    fn fan_out_large(&mut self, to: ConsumerAddress, event: Event, message: &[u8]) {
        let shared = match self.current_large_fan_out() {
            Some(shared) => shared.clone(),
            None => self.budget.share(message),
        };
        self.deliver_shared(to, event, &shared);
        self.large_fan_out = Some((self.fan_out_count, shared));
    }

    fn current_large_fan_out(&self) -> Option<&SharedMessage> {
        let (number, shared) = self.large_fan_out.as_ref()?;
        (*number == self.fan_out_count).then_some(shared)
    }

    fn deliver_shared(&mut self, to: ConsumerAddress, event: Event, message: &SharedMessage) {
        let (batch, _) = self.events.of(to);
        batch.items.push((to, event, batch.large.len()));
        batch.large.push(self.budget.address(message, to));
    }

    /// The bytes of the messages that wait to be published.
    pub(crate) fn publish_bytes(&self) -> usize {
        self.requests
            .iter()
            .map(|(batch, _)| batch.bytes.len())
            .sum()
    }

    pub fn is_empty(&self) -> bool {
        self.requests
            .iter()
            .all(|(batch, _)| batch.items.is_empty())
            && self.events.is_empty()
    }

    pub fn take_requests(&mut self) -> impl Iterator<Item = (LogId, Requests)> {
        let filled = (0..)
            .zip(&mut self.requests)
            .filter(|(_, (batch, _))| !batch.items.is_empty());
        filled.map(|(log, (batch, _))| {
            (
                LogId(log),
                mem::replace(batch, self.spare_requests.take().unwrap_or_default()),
            )
        })
    }

    pub fn take_events(&mut self) -> impl Iterator<Item = (ShardId, Events)> {
        self.large_fan_out = None;
        let filled = (0..)
            .zip(&mut self.events.by_shard)
            .filter(|(_, (batch, _))| !batch.items.is_empty());
        filled.map(|(shard, (batch, _))| {
            (
                ShardId(shard),
                mem::replace(batch, self.spare_events.take().unwrap_or_default()),
            )
        })
    }

    pub(crate) fn take_management_events(&mut self) -> Option<Events> {
        let (batch, _) = &mut self.events.management;
        take_if_filled(batch, &mut self.spare_events)
    }

    /// The events for the clients that other nodes have on the queues of `log`.
    pub(crate) fn take_proxy_events(&mut self, log: LogId) -> Option<Events> {
        let (batch, _) = self.events.by_proxied_log.get_mut(usize::from(log.0))?;
        take_if_filled(batch, &mut self.spare_events)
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

fn take_if_filled(batch: &mut Events, spare: &mut Option<Events>) -> Option<Events> {
    if batch.items.is_empty() {
        return None;
    }
    Some(mem::replace(batch, spare.take().unwrap_or_default()))
}

#[inline]
fn grown_to<T: Default>(batches: &mut Vec<T>, index: u16) -> &mut T {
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

    fn client() -> ConsumerAddress {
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

        let (mut seen, mut cost_bytes) = (Vec::new(), 0);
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
        assert_eq!((sent.log_count, sent.cost_bytes), (2, cost_bytes));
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
            (0..2).for_each(|_| outbox.fan_out(client(), event, message));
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
                .eq(expected.map(|op| Request::Queue(QueueId(1), op)))
        );
    }
}
