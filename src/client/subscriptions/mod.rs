//! The consuming half of a channel: its consumers and gets, and the deliveries that the client has
//! not yet settled.
//!
//! A message must never be lost on its way to a client. One that cannot be sent, because its
//! consumer has ended or has lost the right to read, goes back to its queue.

mod consumers;
mod delivery;
mod entry;
mod flow;
mod global_prefetch;
mod settlement;
mod sliced_settlement;
mod timeouts;
mod withheld;

use std::collections::BTreeMap;
use std::time::Duration;

use foldhash::HashMap;
use indexmap::map::Entry;

pub(super) use self::consumers::NewConsumer;
use self::entry::{Consumer, ConsumerEntry};
use self::global_prefetch::GlobalPrefetch;
pub(crate) use self::settlement::DeliveryTags;
pub(super) use self::settlement::SettledDelivery;
use self::settlement::Unacked;
use self::sliced_settlement::SlicedSettlement;
use self::withheld::Withheld;
use super::client_context::{DESCRIBE_SERIAL, NO_CONSUMER_SERIAL};
use super::{ClientContext, ConsumerReport, Sink};
use crate::base::{
    ChannelId, LastKeyMap, LocalCounters, Name, QueueId, QueueRef, Seq, SeqMap, SteadyTime,
};
use crate::catalog::QueueDef;
use crate::message::{QueueRequest, Settlement};

/// Everything that can hold a message has an *entry*: each consumer, and for each queue one
/// *getter* that stands for the channel's gets from it. Queues know an entry by its *serial*.
///
/// The [`ClientChannel`](super::ClientChannel) passes the queues' events on. The protocol calls
/// [`flush`](Self::flush) at the end of each batch, and [`update_windows`](Self::update_windows)
/// once the socket has taken all the output.
#[derive(Debug)]
pub(crate) struct Subscriptions {
    channel: ChannelId,
    /// By serial.
    entries: LastKeyMap<u32, ConsumerEntry>,
    /// The serials of the consumers, by consumer tag.
    consumers: HashMap<Box<[u8]>, u32>,
    /// The serials of the getters.
    getters: HashMap<QueueId, u32>,
    last_serial: u32,

    /// By delivery tag. Settling a delivery whose entry has been released does nothing.
    unacked: SeqMap<Unacked>,
    last_delivery_tag: Seq,
    sliced_settlement: Option<SlicedSettlement>,
    /// By serial, the messages that wait for the node's lease.
    withheld: BTreeMap<u32, Vec<Withheld>>,

    /// The prefetch of consumers that start from now on, or 0 for no limit.
    prefetch_count: u16,
    global_prefetch: GlobalPrefetch,
    /// How many messages, unacknowledged or withheld, count against the global prefetch.
    prefetched_count: u64,
    /// The consumers whose windows should be refilled when the socket has caught up.
    awaiting_window_update: Vec<u32>,
    /// Whether the consumers get no more deliveries, because the client is leaving.
    is_paused: bool,

    /// No delivery times out before this.
    check_at: Option<SteadyTime>,
    /// How many `Release` requests the queues have yet to answer.
    awaited_releases: usize,
    /// The counts since the channel last flushed them.
    pub(super) counters: LocalCounters,
}

impl Subscriptions {
    pub(super) fn new(channel: ChannelId) -> Self {
        Self {
            channel,
            entries: LastKeyMap::default(),
            consumers: HashMap::default(),
            getters: HashMap::default(),
            last_serial: NO_CONSUMER_SERIAL,
            unacked: SeqMap::default(),
            last_delivery_tag: Seq(0),
            sliced_settlement: None,
            withheld: BTreeMap::new(),
            prefetch_count: 0,
            global_prefetch: GlobalPrefetch::default(),
            prefetched_count: 0,
            awaiting_window_update: Vec::new(),
            is_paused: false,
            check_at: None,
            awaited_releases: 0,
            counters: LocalCounters::default(),
        }
    }

    /// Ends a batch. The client's permissions must have been reviewed since the lease was read,
    /// because this sends what was withheld if the lease is back.
    pub(crate) fn flush(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        self.send_withheld(context, sink);
        self.rebalance_prefetch(context);
    }

    /// Whether a queue has yet to say that it has taken back what was released.
    pub(crate) fn awaits_releases(&self) -> bool {
        self.awaited_releases > 0
    }

    pub(super) fn queue_name(&self, serial: u32) -> Option<&Name> {
        self.entries.get(&serial).map(|entry| &entry.queue_name)
    }

    pub(super) fn unacked_count(&self) -> u64 {
        self.entries.values().map(|entry| entry.unacked_count).sum()
    }

    pub(super) fn report(&self) -> Vec<ConsumerReport> {
        self.entries
            .values()
            .filter_map(ConsumerEntry::report)
            .collect()
    }

    /// Gives an entry's messages back to its queue, and ends it. Returns its consumer tag, if it
    /// was still subscribed.
    pub(super) fn release(
        &mut self,
        serial: u32,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Option<Box<[u8]>> {
        self.return_withheld(serial, context);
        let release = QueueRequest::Release(Settlement::RequeuedAsFailed);
        self.send_request(serial, release, context);
        self.awaited_releases += 1;

        let entry = self.entries.get_mut(&serial)?;
        if entry.no_ack {
            context.expect_undelivered(self.channel, serial, entry.queue);
        }
        if !entry.is_getter {
            self.prefetched_count -= entry.unacked_count;
        }
        entry.unacked_count = 0;
        entry.awaits_get = false;
        self.unsubscribe(serial, context, sink)
    }

    /// Releases every entry, oldest first. The delivery tags stay known, so a late ack is no error.
    pub(super) fn release_all(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        let mut serials: Vec<u32> = self.entries.keys().copied().collect();
        serials.sort_unstable();
        for serial in serials {
            self.release(serial, context, sink);
        }
        debug_assert_eq!(self.prefetched_count, 0);
        self.check_at = None;
    }

    /// Withdraws the request that `serial` has sent to a queue, unless it has reached the queue.
    pub(super) fn withdraw(&mut self, serial: u32, queue: QueueRef, context: &mut ClientContext) {
        let release = QueueRequest::Release(Settlement::Unsent);
        context.send_request(self.channel, serial, queue, release);
        self.awaited_releases += 1;
    }

    pub(super) fn handle_released(&mut self) {
        self.awaited_releases -= 1;
    }

    /// Sends a request to the queue of an entry, which must exist.
    pub(super) fn send_request(
        &self,
        serial: u32,
        request: QueueRequest,
        context: &mut ClientContext,
    ) {
        context.send_request(self.channel, serial, self.entries[&serial].queue, request);
    }

    /// Adds the entry of `consumer`, or a getter if that is `None`. Returns its serial.
    fn add_entry(
        &mut self,
        queue: &QueueDef,
        consumer: Option<Consumer>,
        own_timeout: Option<Duration>,
        context: &mut ClientContext,
    ) -> u32 {
        let timeout = own_timeout
            .or_else(|| context.vhost().ok()?.settings_of(queue).consumer_timeout)
            .unwrap_or(context.server.amqp.consumer_timeout);
        // A channel that polls makes a getter for each get, so serials can wrap round.
        loop {
            self.last_serial += 1;
            if self.last_serial == DESCRIBE_SERIAL {
                self.last_serial = NO_CONSUMER_SERIAL + 1;
            }
            if let Entry::Vacant(vacant) = self.entries.entry(self.last_serial) {
                vacant.insert(ConsumerEntry::new(queue, consumer, timeout));
                return self.last_serial;
            }
        }
    }

    fn remove_if_idle(&mut self, serial: u32) {
        if let Entry::Occupied(occupied) = self.entries.entry(serial)
            && occupied.get().is_idle()
        {
            let entry = occupied.swap_remove();
            if entry.is_getter {
                self.getters.remove(&entry.queue.id);
            }
        }
    }
}
