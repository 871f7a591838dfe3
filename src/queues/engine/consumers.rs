//! The consumers of one queue: which of them gets the next message, and which messages each client
//! has not yet settled.
//!
//! A consumer is *ready* while all of these allow it another message:
//!
//! | Limit | Renewed by |
//! |---|---|
//! | Its *window*: the bytes that may be on their way to its socket | `WindowUpdate` |
//! | Its own prefetch count | `Settle` |
//! | Its *credit*: its share of its channel's global prefetch | `GrantCredit` |
//! | On a queue with a single active consumer, being that one | The others leaving |

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::{Effect, Effects};
use crate::base::{ClientAddress, LastKeyMap, Seq, SeqSet};
use crate::message::{ConsumerOptions, Event, QueueKind, QueueSettings, Refusal};

#[derive(Debug, Default)]
pub(super) struct Consumers {
    /// Every client that is subscribed or has unacked messages.
    clients: LastKeyMap<ClientAddress, ClientState>,
    /// All consumers, in the order in which they would become the single active one.
    subscribed: BTreeMap<Rank, ClientAddress>,
    /// The consumers that can take a message now. The first gets the next one.
    ready: BTreeMap<Rank, ClientAddress>,
    /// The consumers that have no credit left, and have not yet asked their channel for more.
    out_of_credit: BTreeSet<ClientAddress>,
    /// How many of them have a negative priority. The others are *regular*.
    low_priority_count: usize,
    last_order: u64,
    has_exclusive: bool,
    /// `None` unless the queue has a single active consumer.
    single_active: Option<SingleActive>,
}

/// Sorts consumers: higher priorities first, and then in the order in which they were ranked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    priority: Reverse<i32>,
    order: u64,
}

#[derive(Debug, Default)]
struct ClientState {
    unacked: SeqSet,
    /// `None` for a client that has cancelled, or that only uses `basic.get`.
    consumer: Option<Consumer>,
}

#[derive(Debug)]
struct Consumer {
    options: ConsumerOptions,
    /// What is left of `options.window_bytes`. One message may take it below zero.
    window_bytes: i64,
    /// How many more messages its channel's global prefetch allows it. `None` if that sets no
    /// limit.
    credit: Option<u32>,
    /// Its key in [`Consumers::subscribed`].
    subscribed_rank: Rank,
    /// Its key in [`Consumers::ready`], while it is there.
    ready_rank: Option<Rank>,
}

#[derive(Clone, Copy, Debug)]
struct SingleActive {
    active: Option<ClientAddress>,
    /// On a quorum queue, a consumer of higher priority takes over once the active one has settled
    /// all its messages.
    by_priority: bool,
}

/// The consumer that gets the next `count` messages.
#[derive(Clone, Copy, Debug)]
pub(super) struct SelectedConsumer {
    pub(super) client: ClientAddress,
    pub(super) no_ack: bool,
    pub(super) count: usize,
}

impl Consumers {
    pub(super) fn new(settings: &QueueSettings) -> Self {
        let single_active = settings.single_active_consumer.then_some(SingleActive {
            active: None,
            by_priority: settings.kind == QueueKind::Quorum,
        });
        Self {
            single_active,
            ..Self::default()
        }
    }

    pub(super) fn count(&self) -> usize {
        self.subscribed.len()
    }

    pub(super) fn has_regular(&self) -> bool {
        self.count() > self.low_priority_count
    }

    pub(super) fn subscribed(&self) -> impl Iterator<Item = ClientAddress> {
        self.subscribed.values().copied()
    }

    pub(super) fn with_options(&self) -> impl Iterator<Item = (ClientAddress, ConsumerOptions)> {
        self.subscribed()
            .filter_map(|client| Some((client, self.clients[&client].consumer.as_ref()?.options)))
    }

    /// They are sorted, because the order of the hash map must not decide the order of events.
    pub(super) fn with_unacked(&self) -> Vec<ClientAddress> {
        let holders = self.clients.iter().filter(|(_, it)| !it.unacked.is_empty());
        let mut clients: Vec<_> = holders.map(|(&client, _)| client).collect();
        clients.sort_unstable();
        clients
    }

    /// The clients that are on the same channel as `client`. They are sorted, because the order of
    /// the hash map must not decide the order of effects.
    pub(super) fn on_channel_of(&self, client: ClientAddress) -> BTreeSet<ClientAddress> {
        let is_on_channel = |other: &ClientAddress| {
            other.owner == client.owner && other.consumer.channel == client.consumer.channel
        };
        self.clients.keys().copied().filter(is_on_channel).collect()
    }

    /// The sum over all clients.
    pub(super) fn unacked_count(&self) -> u64 {
        self.clients
            .values()
            .map(|state| state.unacked.len() as u64)
            .sum()
    }

    /// It takes time in proportion to the number of clients.
    pub(super) fn is_unacked(&self, seq: Seq) -> bool {
        self.clients
            .values()
            .any(|state| state.unacked.contains(seq))
    }

    pub(super) fn has_ready_consumer(&self) -> bool {
        !self.ready.is_empty()
    }

    pub(super) fn subscribe(
        &mut self,
        client: ClientAddress,
        options: ConsumerOptions,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        let can_be_exclusive = self.count() == 0 && self.single_active.is_none();
        if self.has_exclusive || (options.exclusive && !can_be_exclusive) {
            return Err(Refusal::InExclusiveUse);
        }
        self.has_exclusive = options.exclusive;

        let by_priority = self.single_active.is_some_and(|single| single.by_priority);
        let priority = if by_priority { options.priority } else { 0 };
        let subscribed_rank = Rank::last_of(priority, &mut self.last_order);
        self.subscribed.insert(subscribed_rank, client);
        self.low_priority_count += usize::from(options.priority < 0);
        self.clients.entry(client).or_default().consumer = Some(Consumer {
            options,
            window_bytes: options.window_bytes.into(),
            credit: options.uses_global_prefetch.then_some(0),
            subscribed_rank,
            ready_rank: None,
        });
        if options.uses_global_prefetch {
            self.out_of_credit.insert(client);
        }
        if self.single_active.is_some() {
            effects.push_back(Effect::Notify(client, Event::Active(false)));
        }
        self.refresh(client, effects);
        Ok(())
    }

    /// Returns whether the client was subscribed. It keeps its unacked messages.
    pub(super) fn cancel(&mut self, client: ClientAddress, effects: &mut Effects) -> bool {
        let Some(state) = self.clients.get_mut(&client) else {
            return false;
        };
        let Some(consumer) = state.consumer.take() else {
            return false;
        };
        self.subscribed.remove(&consumer.subscribed_rank);
        self.low_priority_count -= usize::from(consumer.options.priority < 0);
        self.out_of_credit.remove(&client);
        if let Some(rank) = consumer.ready_rank {
            self.ready.remove(&rank);
        }
        // An exclusive consumer is the only one, so it was either this one or there was none.
        self.has_exclusive = false;
        self.refresh(client, effects);
        true
    }

    /// Forgets a client that is not subscribed, and returns its unacked messages.
    pub(super) fn remove(&mut self, client: ClientAddress) -> SeqSet {
        let state = self.clients.remove(&client).unwrap_or_default();
        debug_assert!(state.consumer.is_none());
        state.unacked
    }

    /// Takes the unacked messages away from every client.
    pub(super) fn take_all_unacked(&mut self) -> Vec<SeqSet> {
        let mut all = Vec::new();
        for state in self.clients.values_mut() {
            all.push(mem::take(&mut state.unacked));
        }
        // The order of the hash map must not decide the order of effects.
        all.sort_by_key(SeqSet::first);
        all
    }

    /// Picks the consumer for the next message, and counts the message against its limits. If no
    /// other consumer is ready, it also gets as many of the following ones as it has room for. The
    /// messages are numbered from `first_seq`. A consumer must be ready.
    #[inline(always)]
    pub(super) fn select_consumer(
        &mut self,
        first_seq: Seq,
        weights: impl Iterator<Item = u32>,
    ) -> SelectedConsumer {
        let (_, &client) = self.ready.first_key_value().expect("a consumer is ready");
        let state = self
            .clients
            .get_mut(&client)
            .expect("a ready consumer is a known client");
        let consumer = state
            .consumer
            .as_mut()
            .expect("a ready consumer is subscribed");
        let no_ack = consumer.options.no_ack;
        let has_rivals = self.ready.len() > 1;
        let mut unacked_count = state.unacked.len();
        let mut count = 0;
        for weight_bytes in weights {
            count += 1;
            unacked_count += usize::from(!no_ack);
            consumer.window_bytes -= i64::from(weight_bytes);
            if let Some(credit) = &mut consumer.credit {
                *credit -= 1;
            }
            if has_rivals || !consumer.has_room(unacked_count) {
                break;
            }
        }
        match count {
            _ if no_ack => {}
            1 => _ = state.unacked.insert(first_seq),
            _ => state
                .unacked
                .insert_range(first_seq..Seq(first_seq.0 + count as u64)),
        }
        if consumer.credit == Some(0) {
            self.out_of_credit.insert(client);
        }

        if !consumer.has_room(state.unacked.len()) {
            self.ready.pop_first();
            consumer.ready_rank = None;
        } else if has_rivals {
            // Round robin: it goes behind the other ready consumers of its priority.
            self.ready.pop_first();
            let rank = Rank::last_of(consumer.options.priority, &mut self.last_order);
            consumer.ready_rank = Some(rank);
            self.ready.insert(rank, client);
        }
        SelectedConsumer {
            client,
            no_ack,
            count,
        }
    }

    /// Records a message that a client has taken with a get.
    pub(super) fn add_unacked(&mut self, client: ClientAddress, seq: Seq) {
        self.clients.entry(client).or_default().unacked.insert(seq);
    }

    /// A client's unacked messages, to settle some. Call [`refresh`](Self::refresh) afterwards.
    pub(super) fn unacked_mut(&mut self, client: ClientAddress) -> Option<&mut SeqSet> {
        Some(&mut self.clients.get_mut(&client)?.unacked)
    }

    pub(super) fn update_window(
        &mut self,
        client: ClientAddress,
        bytes: u32,
        effects: &mut Effects,
    ) {
        if let Some(consumer) = self.consumer_mut(client) {
            consumer.window_bytes += i64::from(bytes);
            self.refresh(client, effects);
        }
    }

    pub(super) fn resize_window(
        &mut self,
        client: ClientAddress,
        bytes: u32,
        effects: &mut Effects,
    ) {
        if let Some(consumer) = self.consumer_mut(client) {
            let old_bytes = mem::replace(&mut consumer.options.window_bytes, bytes);
            consumer.window_bytes += i64::from(bytes) - i64::from(old_bytes);
            self.refresh(client, effects);
        }
    }

    /// Adds to a consumer's credit. One that had no limit now has one.
    pub(super) fn grant_credit(
        &mut self,
        client: ClientAddress,
        count: u32,
        effects: &mut Effects,
    ) {
        if let Some(consumer) = self.consumer_mut(client) {
            let credit = consumer.credit.unwrap_or(0) + count;
            self.set_credit(client, Some(credit), effects);
        }
    }

    /// Gives back the credit that a consumer spent on a message that it never got.
    pub(super) fn refund_credit(&mut self, client: ClientAddress, effects: &mut Effects) {
        if let Some(consumer) = self.consumer_mut(client)
            && let Some(credit) = consumer.credit
        {
            self.set_credit(client, Some(credit + 1), effects);
        }
    }

    /// `None` removes the limit.
    pub(super) fn set_credit(
        &mut self,
        client: ClientAddress,
        credit: Option<u32>,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.consumer_mut(client) else {
            return;
        };
        consumer.credit = credit;
        if credit == Some(0) {
            self.out_of_credit.insert(client);
        } else {
            self.out_of_credit.remove(&client);
        }
        self.refresh(client, effects);
    }

    /// Has each consumer that lacks only credit ask its channel for some, once. Call it when
    /// messages are ready.
    pub(super) fn request_prefetch(&mut self, effects: &mut Effects) {
        let mut out_of_credit = mem::take(&mut self.out_of_credit);
        for client in out_of_credit.extract_if(.., |&client| self.lacks_only_credit(client)) {
            effects.push_back(Effect::Notify(client, Event::PrefetchWanted));
        }
        self.out_of_credit = out_of_credit;
    }

    /// Must follow any change to a client. It updates whether the client is ready and which
    /// consumer is the active one, and forgets a client of which nothing is left.
    pub(super) fn refresh(&mut self, client: ClientAddress, effects: &mut Effects) {
        self.update_readiness(client);
        if let Some(single_active) = self.single_active {
            self.update_single_active(single_active, effects);
        }
    }

    /// Makes the first subscribed consumer the active one, as soon as the one before it has
    /// cancelled or has settled all its messages.
    fn update_single_active(&mut self, single_active: SingleActive, effects: &mut Effects) {
        let previous = single_active.active;
        let first = self.subscribed().next();
        let still_subscribed = previous.filter(|client| {
            self.clients
                .get(client)
                .is_some_and(|state| state.consumer.is_some())
        });
        let must_wait_for_acks =
            still_subscribed.is_some_and(|client| !self.clients[&client].unacked.is_empty());
        if previous != first && !must_wait_for_acks {
            if let Some(client) = still_subscribed {
                effects.push_back(Effect::Notify(client, Event::Active(false)));
            }
            if let Some(client) = first {
                effects.push_back(Effect::Notify(client, Event::Active(true)));
            }
            self.single_active = Some(SingleActive {
                active: first,
                ..single_active
            });
        }
        for client in [previous, first].into_iter().flatten() {
            self.update_readiness(client);
        }
    }

    /// Whether the rule of a single active consumer lets this one receive. An active consumer that
    /// is about to be replaced gets nothing more.
    fn is_active(&self, client: ClientAddress) -> bool {
        match self.single_active {
            None => true,
            Some(SingleActive { active, .. }) => {
                active == Some(client) && self.subscribed().next() == Some(client)
            }
        }
    }

    fn lacks_only_credit(&self, client: ClientAddress) -> bool {
        let ClientState { unacked, consumer } = &self.clients[&client];
        let Some(consumer) = consumer else {
            return false;
        };
        self.is_active(client) && consumer.has_room_apart_from_credit(unacked.len())
    }

    fn update_readiness(&mut self, client: ClientAddress) {
        let is_active = self.is_active(client);
        let Some(state) = self.clients.get_mut(&client) else {
            return;
        };
        let Some(consumer) = &mut state.consumer else {
            if state.unacked.is_empty() {
                self.clients.remove(&client);
            }
            return;
        };
        let is_ready = is_active && consumer.has_room(state.unacked.len());
        if is_ready && consumer.ready_rank.is_none() {
            let rank = Rank::last_of(consumer.options.priority, &mut self.last_order);
            consumer.ready_rank = Some(rank);
            self.ready.insert(rank, client);
        } else if !is_ready && let Some(rank) = consumer.ready_rank.take() {
            self.ready.remove(&rank);
        }
    }

    fn consumer_mut(&mut self, client: ClientAddress) -> Option<&mut Consumer> {
        self.clients.get_mut(&client)?.consumer.as_mut()
    }
}

impl Rank {
    /// A new rank, behind all others of the same priority.
    #[inline]
    fn last_of(priority: i32, last_order: &mut u64) -> Self {
        *last_order += 1;
        Self {
            priority: Reverse(priority),
            order: *last_order,
        }
    }
}

impl Consumer {
    fn has_room(&self, unacked_count: usize) -> bool {
        self.credit != Some(0) && self.has_room_apart_from_credit(unacked_count)
    }

    fn has_room_apart_from_credit(&self, unacked_count: usize) -> bool {
        let prefetch_count = usize::from(self.options.prefetch_count);
        let is_below_prefetch = prefetch_count == 0 || unacked_count < prefetch_count;
        self.window_bytes > 0 && is_below_prefetch
    }
}
