//! The consuming half of a channel: its consumers, the deliveries that are not yet acknowledged, and their deadlines.

mod withheld;

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use indexmap::map::Entry;

use self::withheld::Withheld;
use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Method, ReplyCode};
use super::output::Recipient;
use super::pending_method::DESCRIBE_SERIAL;
use crate::base::{
    ChannelId, Counter, LastKeyMap, LocalCounters, Name, QueueId, QueueRef, Seq, SeqMap, SteadyTime,
};
use crate::catalog::QueueDef;
use crate::client::{ConsumerReport, GlobalPrefetch, Window};
use crate::message::{
    ConsumerOptions, Delivery, Event, Message, Payload, QueueRequest, Settlement, Table,
};

/// The unit in which a delivery's time is kept. Thirty-two bits of it last thirteen years.
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Deliveries {
    channel: ChannelId,
    entries: LastKeyMap<u32, ConsumerEntry>,
    by_tag: HashMap<Box<[u8]>, u32>,
    getters: HashMap<QueueId, u32>,
    /// By delivery tag. An entry whose holder is gone timed out, and acknowledging it does nothing.
    unacked: SeqMap<Unacked>,
    /// By holder, the messages that wait for the node's lease.
    withheld: BTreeMap<u32, Vec<Withheld>>,
    /// How many messages, unacknowledged or withheld, count against the channel-wide prefetch.
    consumed_count: u64,
    global_prefetch: GlobalPrefetch,
    /// The consumers whose windows should be refilled when the socket has caught up.
    awaiting_window_update: Vec<u32>,
    last_tag: Seq,
    last_serial: u32,
    /// No holder times out before this.
    check_at: Option<SteadyTime>,
    awaited_releases: usize,
    /// Whether its consumers get no more deliveries, because the client is leaving.
    is_paused: bool,
    pub(crate) tally: LocalCounters,
}

/// A consumer, or all of the channel's gets from one queue. It lasts while it is subscribed,
/// waits for the answer to a get, or holds a message.
#[derive(Debug)]
struct ConsumerEntry {
    queue: QueueRef,
    queue_name: Name,
    unacked_count: u64,
    timeout: Duration,
    is_getter: bool,
    awaits_get: bool,
    /// Whether it is a no-ack consumer, or a getter whose latest get is no-ack.
    no_ack: bool,
    /// The deliveries up to this tag were taken back by a failover.
    requeued_through: Seq,
    consumer: Option<Consumer>,
}

#[derive(Debug)]
struct Consumer {
    tag: Box<[u8]>,
    options: ConsumerOptions,
    arguments: Table,
    has_own_timeout: bool,
    window: Window,
    /// What has been written since the window was last refilled.
    spent_bytes: u32,
    active: bool,
}

#[derive(Clone, Copy, Debug)]
struct Unacked {
    seq: Seq,
    entry: u32,
    /// Ticks since the connection opened.
    delivered_at: u32,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Written {
    Done,
    AwaitsAck,
}

/// The end of one delivery.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SettledDelivery {
    tag: Seq,
    unacked: Unacked,
    outcome: Settlement,
}

/// A `basic.consume` that has been checked.
#[derive(Debug)]
pub(crate) struct ConsumeRequest {
    pub(crate) tag: Box<[u8]>,
    pub(crate) options: ConsumerOptions,
    pub(crate) arguments: Table,
    pub(crate) timeout: Option<Duration>,
}

/// A holder that has sat on a message for too long.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overdue {
    pub(crate) serial: u32,
    pub(crate) timeout: Duration,
    pub(crate) is_subscribed: bool,
}

impl Deliveries {
    pub(crate) fn new(channel: ChannelId) -> Self {
        Self {
            channel,
            entries: LastKeyMap::default(),
            by_tag: HashMap::default(),
            getters: HashMap::default(),
            unacked: SeqMap::default(),
            withheld: BTreeMap::new(),
            consumed_count: 0,
            global_prefetch: GlobalPrefetch::default(),
            awaiting_window_update: Vec::new(),
            last_tag: Seq(0),
            last_serial: 0,
            check_at: None,
            awaited_releases: 0,
            is_paused: false,
            tally: LocalCounters::default(),
        }
    }

    pub(crate) fn consumer_count(&self) -> usize {
        self.by_tag.len()
    }

    pub(crate) fn unacked_count(&self) -> u64 {
        self.entries.values().map(|entry| entry.unacked_count).sum()
    }

    pub(crate) fn serial_of(&self, tag: &[u8]) -> Option<u32> {
        self.by_tag.get(tag).copied()
    }

    pub(crate) fn queue_name(&self, serial: u32) -> Option<&Name> {
        self.entries.get(&serial).map(|entry| &entry.queue_name)
    }

    pub(crate) fn consumed_queues(&self) -> impl Iterator<Item = &Name> {
        self.by_tag
            .values()
            .filter_map(|&serial| self.queue_name(serial))
    }

    pub(crate) fn shared_prefetch(&self) -> u16 {
        self.global_prefetch.limit()
    }

    pub(crate) fn set_shared_prefetch(&mut self, limit: u16, cx: &mut ChannelContext) {
        if self.is_paused {
            return;
        }
        self.global_prefetch.set_limit(limit, |serial, op| {
            cx.send_request(self.channel, serial, self.entries[&serial].queue, op)
        });
    }

    /// Asks a queue for deliveries. Returns the new consumer's serial.
    pub(crate) fn subscribe(
        &mut self,
        queue: &QueueDef,
        application: ConsumeRequest,
        cx: &mut ChannelContext,
    ) -> u32 {
        let ConsumeRequest {
            tag,
            options,
            arguments,
            timeout,
        } = application;
        let has_own_timeout = timeout.is_some();
        let window = Window::open(cx.windows, cx.outbox.budget.window_pool_bytes());
        let options = ConsumerOptions {
            window_bytes: window.bytes(),
            ..options
        };
        let consumer = Consumer {
            tag: tag.clone(),
            options,
            arguments,
            has_own_timeout,
            window,
            spent_bytes: 0,
            active: true,
        };
        let serial = self.add_holder(queue, timeout, Some(consumer), cx);
        self.by_tag.insert(tag, serial);
        if !options.no_ack {
            self.global_prefetch.add(serial);
        }
        cx.send_request(
            self.channel,
            serial,
            queue.queue,
            QueueRequest::Consume(options),
        );
        if self.is_paused {
            self.send_request(serial, QueueRequest::RevokeCredit, cx);
        }
        serial
    }

    /// Stops all deliveries for good, and leaves the consumers what they hold.
    ///
    /// A recall of their prefetch does that. A cancel would let a queue's next single active
    /// consumer start before these messages were back in front of the others.
    pub(crate) fn pause(&mut self, cx: &mut ChannelContext) {
        if mem::replace(&mut self.is_paused, true) {
            return;
        }
        for (&serial, entry) in self.entries.iter() {
            if entry.consumer.is_some() {
                cx.send_request(
                    self.channel,
                    serial,
                    entry.queue,
                    QueueRequest::RevokeCredit,
                );
            }
        }
    }

    /// Withdraws the call that `serial` has sent to a queue, if that has not reached the queue.
    pub(crate) fn withdraw(&mut self, serial: u32, queue: QueueRef, cx: &mut ChannelContext) {
        cx.send_request(
            self.channel,
            serial,
            queue,
            QueueRequest::Release(Settlement::Unsent),
        );
        self.awaited_releases += 1;
    }

    pub(crate) fn send_request(&self, serial: u32, op: QueueRequest, cx: &mut ChannelContext) {
        cx.send_request(self.channel, serial, self.entries[&serial].queue, op);
    }

    /// Forgets a consumer that its queue no longer has, and returns its tag. What it holds stays unacknowledged.
    pub(crate) fn unsubscribe(
        &mut self,
        serial: u32,
        cx: &mut ChannelContext,
    ) -> Option<Box<[u8]>> {
        self.return_withheld(serial, cx);
        let consumer = self.entries.get_mut(&serial)?.consumer.take();
        self.global_prefetch.remove(serial);
        self.drop_if_idle(serial);
        let consumer = consumer?;
        cx.out.count_as_replies(consumer.spent_bytes as usize);
        self.by_tag.remove(&consumer.tag);
        Some(consumer.tag)
    }

    /// Asks a queue for one message. Returns the serial that will hold it.
    pub(crate) fn get(&mut self, queue: &QueueDef, no_ack: bool, cx: &mut ChannelContext) -> u32 {
        let known = self.getters.get(&queue.queue.id).copied();
        let serial = known.unwrap_or_else(|| self.add_holder(queue, None, None, cx));
        self.getters.insert(queue.queue.id, serial);
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.no_ack = no_ack;
            entry.awaits_get = true;
        }
        cx.send_request(
            self.channel,
            serial,
            queue.queue,
            QueueRequest::Get { no_ack },
        );
        serial
    }

    /// The queue has answered the get of the holder `serial`.
    pub(crate) fn end_get(&mut self, serial: u32) {
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.awaits_get = false;
        }
        self.drop_if_idle(serial);
    }

    fn drop_if_idle(&mut self, serial: u32) {
        if let Entry::Occupied(entry) = self.entries.entry(serial)
            && entry.get().unacked_count == 0
            && entry.get().consumer.is_none()
            && !entry.get().awaits_get
        {
            let entry = entry.swap_remove();
            if entry.is_getter {
                self.getters.remove(&entry.queue.id);
            }
        }
    }

    /// Takes a message for a consumer. One for a consumer that has been released goes back to its queue.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        serial: u32,
        delivery: Delivery,
        payload: Payload,
        cx: &mut ChannelContext,
    ) {
        let may_have_to_wait = !cx.has_lease | !self.withheld.is_empty();
        if may_have_to_wait && self.try_withhold(serial, delivery, 0, payload, cx) {
            return;
        }
        if self.write_delivery(serial, delivery, payload, cx) == Written::AwaitsAck {
            self.charge_prefetch(serial);
        }
    }

    /// Takes the answer to the get of the holder `serial`. It is written unless it is
    /// [withheld](Self::is_withholding).
    pub(crate) fn answer_get(
        &mut self,
        serial: u32,
        delivery: Delivery,
        remaining_count: u32,
        payload: Payload,
        cx: &mut ChannelContext,
    ) {
        if cx.has_lease || !self.try_withhold(serial, delivery, remaining_count, payload, cx) {
            self.write_get_ok(serial, delivery, remaining_count, payload, cx);
        }
    }

    #[inline]
    fn charge_prefetch(&mut self, serial: u32) {
        self.consumed_count += 1;
        self.global_prefetch.handle_delivery(serial);
    }

    #[inline(always)]
    fn write_delivery(
        &mut self,
        serial: u32,
        delivery: Delivery,
        payload: Payload,
        cx: &mut ChannelContext,
    ) -> Written {
        let Some(ConsumerEntry {
            consumer: Some(consumer),
            queue,
            ..
        }) = self.entries.get_mut(&serial)
        else {
            let event = Event::Deliver(delivery);
            cx.handle_stray_event(self.channel, serial, event, payload.bytes);
            return Written::Done;
        };
        let message = Message::read(payload.bytes);
        self.last_tag = self.last_tag.next();
        let method = Method::BasicDeliver {
            consumer_tag: &consumer.tag,
            delivery_tag: self.last_tag.0,
            redelivered: delivery.redelivered,
            exchange: message.exchange,
            routing_key: message.routing_key,
        };
        let recipient = Recipient {
            channel: self.channel.number,
            frame_max: cx.connection.login.tuning.frame_max,
            no_ack_queue: consumer.options.no_ack.then_some(*queue),
        };
        cx.out.delivery(recipient, method, &message, payload);
        let needed_window_update = consumer.needs_window_update();
        consumer.spent_bytes += delivery.weight_bytes;
        if consumer.needs_window_update() && !needed_window_update {
            self.awaiting_window_update.push(serial);
        }
        self.tally
            .add(Counter::Redelivered, delivery.redelivered.into());
        if consumer.options.no_ack {
            self.tally.add(Counter::DeliveredNoAck, 1);
            Written::Done
        } else {
            self.tally.add(Counter::Delivered, 1);
            self.await_ack(serial, delivery.seq, cx);
            Written::AwaitsAck
        }
    }

    fn write_get_ok(
        &mut self,
        serial: u32,
        delivery: Delivery,
        message_count: u32,
        payload: Payload,
        cx: &mut ChannelContext,
    ) {
        let ConsumerEntry { queue, no_ack, .. } = self.entries[&serial];
        let message = Message::read(payload.bytes);
        self.last_tag = self.last_tag.next();
        let method = Method::BasicGetOk {
            delivery_tag: self.last_tag.0,
            redelivered: delivery.redelivered,
            exchange: message.exchange,
            routing_key: message.routing_key,
            message_count,
        };
        let recipient = Recipient {
            channel: self.channel.number,
            frame_max: cx.connection.login.tuning.frame_max,
            no_ack_queue: no_ack.then_some(queue),
        };
        cx.out.delivery(recipient, method, &message, payload);
        self.tally
            .add(Counter::Redelivered, delivery.redelivered.into());
        if no_ack {
            self.tally.add(Counter::GotNoAck, 1);
        } else {
            self.tally.add(Counter::Got, 1);
            self.await_ack(serial, delivery.seq, cx);
        }
        self.end_get(serial);
    }

    /// Takes what a queue says about a consumer's standing.
    pub(crate) fn handle_consumer_event(&mut self, serial: u32, news: Event, cx: &ChannelContext) {
        let Some(ConsumerEntry {
            consumer: Some(consumer),
            timeout,
            ..
        }) = self.entries.get_mut(&serial)
        else {
            return;
        };
        match news {
            Event::PrefetchWanted | Event::CreditRevoked if self.is_paused => {}
            Event::PrefetchWanted => self.global_prefetch.handle_prefetch_wanted(serial),
            Event::CreditRevoked => self.global_prefetch.handle_credit_revoked(serial),
            Event::Active(active) => consumer.active = active,
            Event::ConsumerTimeout(by_queue) if !consumer.has_own_timeout => {
                *timeout = by_queue.unwrap_or(cx.server.amqp.consumer_timeout);
                self.check_at = Some(cx.now);
            }
            _ => {}
        }
    }

    pub(crate) fn handle_requeued(&mut self, serial: u32, cx: &mut ChannelContext) {
        self.forget_requeued(serial, cx);
        if let Some(entry) = self.entries.get_mut(&serial) {
            entry.requeued_through = self.last_tag;
        }
    }

    /// Whether a settlement comes too late to keep its message from being delivered again.
    pub(crate) fn was_requeued(&self, settlement: &SettledDelivery) -> bool {
        self.entries
            .get(&settlement.entry())
            .is_none_or(|entry| settlement.tag <= entry.requeued_through)
    }

    /// Takes the deliveries that an ack, nack or reject names off the list. `then` settles each, now or at a commit.
    #[inline]
    pub(crate) fn resolve(
        &mut self,
        tag: u64,
        multiple: bool,
        outcome: Settlement,
        mut then: impl FnMut(&mut Self, SettledDelivery),
    ) -> Result<(), AmqpError> {
        let unknown = || {
            AmqpError::new(
                ReplyCode::PreconditionFailed,
                format!("unknown delivery tag {tag}"),
            )
        };
        if !multiple {
            let unacked = self.unacked.remove(Seq(tag)).ok_or_else(unknown)?;
            then(
                self,
                SettledDelivery {
                    tag: Seq(tag),
                    unacked,
                    outcome,
                },
            );
            return Ok(());
        }
        let last = if tag == 0 {
            self.last_tag
        } else {
            self.unacked
                .get(Seq(tag))
                .map(|_| Seq(tag))
                .ok_or_else(unknown)?
        };
        while let Some((tag, unacked)) = self.unacked.first().filter(|&(tag, _)| tag <= last) {
            self.unacked.remove(tag);
            then(
                self,
                SettledDelivery {
                    tag,
                    unacked,
                    outcome,
                },
            );
        }
        Ok(())
    }

    /// Tells the queue how a delivery ended. Returns that queue, unless the delivery had timed out.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        settlement: SettledDelivery,
        cx: &mut ChannelContext,
    ) -> Option<QueueRef> {
        let SettledDelivery {
            unacked: Unacked {
                seq, entry: serial, ..
            },
            outcome,
            ..
        } = settlement;
        let entry = self.entries.get_mut(&serial)?;
        let queue = entry.queue;
        cx.send_request(
            self.channel,
            serial,
            queue,
            QueueRequest::Settle {
                first: seq,
                count: 1,
                settlement: outcome,
            },
        );
        self.tally
            .add(Counter::Acked, (outcome == Settlement::Acked).into());
        self.consumed_count -= u64::from(!entry.is_getter);
        entry.unacked_count -= 1;
        if entry.consumer.is_none() {
            self.drop_if_idle(serial);
        }
        Some(queue)
    }

    /// Undoes [`resolve`](Self::resolve), for a transaction that is rolled back.
    pub(crate) fn reinstate(&mut self, settlement: SettledDelivery, now: SteadyTime) {
        self.unacked.insert(settlement.tag, settlement.unacked);
        self.check_at = Some(now);
    }

    /// Gives a holder's messages back to its queue, and ends it. Returns its tag if it was subscribed.
    pub(crate) fn release(&mut self, serial: u32, cx: &mut ChannelContext) -> Option<Box<[u8]>> {
        self.return_withheld(serial, cx);
        self.send_request(
            serial,
            QueueRequest::Release(Settlement::RequeuedAsFailed),
            cx,
        );
        self.awaited_releases += 1;
        let entry = self.entries.get_mut(&serial)?;
        if entry.no_ack {
            cx.expect_undelivered(self.channel, serial, entry.queue);
        }
        self.consumed_count -= if entry.is_getter {
            0
        } else {
            entry.unacked_count
        };
        entry.unacked_count = 0;
        entry.awaits_get = false;
        self.unsubscribe(serial, cx)
    }

    /// Releases every holder. Their delivery tags stay known, and acknowledging one does nothing.
    pub(crate) fn release_all(&mut self, cx: &mut ChannelContext) {
        let mut serials: Vec<u32> = self.entries.keys().copied().collect();
        serials.sort_unstable();
        serials
            .into_iter()
            .for_each(|serial| _ = self.release(serial, cx));
        self.check_at = None;
    }

    pub(crate) fn forget_delivery_tags(&mut self) {
        self.unacked = SeqMap::default();
    }

    pub(crate) fn handle_released(&mut self) {
        self.awaited_releases -= 1;
    }

    pub(crate) fn awaits_releases(&self) -> bool {
        self.awaited_releases > 0
    }

    pub(crate) fn rebalance(&mut self, cx: &mut ChannelContext) {
        if self.is_paused {
            return;
        }
        let ask =
            |serial, op| cx.send_request(self.channel, serial, self.entries[&serial].queue, op);
        self.global_prefetch.rebalance(self.consumed_count, ask);
    }

    pub(crate) fn needs_window_update(&self) -> bool {
        !self.awaiting_window_update.is_empty()
    }

    /// Lets queues deliver again as much as has been written. Call it when the socket has taken everything.
    pub(crate) fn update_windows(&mut self, cx: &mut ChannelContext) {
        for serial in self.awaiting_window_update.drain(..) {
            if let Some(ConsumerEntry {
                consumer: Some(consumer),
                queue,
                ..
            }) = self.entries.get_mut(&serial)
            {
                let bytes = mem::take(&mut consumer.spent_bytes);
                let pool_bytes = cx.outbox.budget.window_pool_bytes();
                if let Some(bytes) = consumer.window.resize(bytes, pool_bytes) {
                    cx.send_request(
                        self.channel,
                        serial,
                        *queue,
                        QueueRequest::ResizeWindow { bytes },
                    );
                }
                cx.send_request(
                    self.channel,
                    serial,
                    *queue,
                    QueueRequest::WindowUpdate { bytes },
                );
            }
        }
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.check_at
    }

    /// The holders whose oldest delivery is past its timeout.
    pub(crate) fn take_overdue(&mut self, cx: &ChannelContext) -> Vec<Overdue> {
        let mut overdue = Vec::new();
        if self
            .check_at
            .take_if(|check_at| *check_at <= cx.now)
            .is_none()
        {
            return overdue;
        }
        let mut unseen: HashSet<u32> = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.unacked_count > 0)
            .map(|(&serial, _)| serial)
            .collect();
        let mut oldest_first = self.unacked.iter();
        while !unseen.is_empty()
            && let Some((
                _,
                Unacked {
                    entry: serial,
                    delivered_at,
                    ..
                },
            )) = oldest_first.next()
        {
            if unseen.remove(&serial) {
                let (timeout, is_subscribed) = (
                    self.entries[&serial].timeout,
                    self.entries[&serial].consumer.is_some(),
                );
                match cx.connection.opened_at + TICK * delivered_at + TICK + timeout {
                    deadline if deadline <= cx.now => overdue.push(Overdue {
                        serial,
                        timeout,
                        is_subscribed,
                    }),
                    deadline => self.check_at = Some(deadline.or_sooner(self.check_at)),
                }
            }
        }
        // Those that are left hold only what an open transaction has acknowledged.
        for serial in unseen {
            let deadline = cx.now + self.entries[&serial].timeout;
            self.check_at = Some(deadline.or_sooner(self.check_at));
        }
        overdue
    }

    pub(crate) fn report(&self) -> Vec<ConsumerReport> {
        let report = |entry: &ConsumerEntry| {
            let Consumer {
                tag,
                options,
                arguments,
                active,
                ..
            } = entry.consumer.as_ref()?;
            Some(ConsumerReport {
                tag: String::from_utf8_lossy(tag).into_owned(),
                queue: entry.queue_name.clone(),
                options: *options,
                arguments: arguments.clone(),
                timeout: entry.timeout,
                active: *active,
                unacked_count: entry.unacked_count,
            })
        };
        self.entries.values().filter_map(report).collect()
    }

    fn add_holder(
        &mut self,
        queue: &QueueDef,
        timeout: Option<Duration>,
        consumer: Option<Consumer>,
        cx: &ChannelContext,
    ) -> u32 {
        let timeout = timeout
            .or(queue.settings.consumer_timeout)
            .unwrap_or(cx.server.amqp.consumer_timeout);
        let (queue_name, is_getter) = (queue.name.clone(), consumer.is_none());
        // A channel that polls makes a holder for each get, so serials can come round. Zero is the channel's own.
        loop {
            self.last_serial = self.last_serial % (DESCRIBE_SERIAL - 1) + 1;
            if let Entry::Vacant(place) = self.entries.entry(self.last_serial) {
                let (queue, lapsed_through) = (queue.queue, Seq(0));
                place.insert(ConsumerEntry {
                    queue,
                    queue_name,
                    unacked_count: 0,
                    timeout,
                    is_getter,
                    awaits_get: false,
                    no_ack: consumer.as_ref().is_some_and(|it| it.options.no_ack),
                    requeued_through: lapsed_through,
                    consumer,
                });
                return self.last_serial;
            }
        }
    }

    #[inline]
    fn await_ack(&mut self, serial: u32, seq: Seq, cx: &ChannelContext) {
        let Some(entry) = self.entries.get_mut(&serial) else {
            return;
        };
        let ticks = cx.now.0.saturating_sub(cx.connection.opened_at.0) / TICK.as_millis() as u64;
        self.unacked.insert(
            self.last_tag,
            Unacked {
                seq,
                entry: serial,
                delivered_at: ticks as u32,
            },
        );
        entry.unacked_count += 1;
        if entry.unacked_count == 1 {
            let deadline = cx.now + TICK + entry.timeout;
            self.check_at = Some(deadline.or_sooner(self.check_at));
        }
    }
}

impl SettledDelivery {
    pub(crate) fn entry(&self) -> u32 {
        self.unacked.entry
    }
}

impl ConsumerEntry {
    fn counts_against_prefetch(&self) -> bool {
        !self.is_getter && !self.no_ack
    }
}

impl Consumer {
    fn needs_window_update(&self) -> bool {
        self.spent_bytes >= self.window.bytes() / 4
    }
}
