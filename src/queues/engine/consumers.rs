//! The consumers of one queue, in the order they will next be offered a message, and the messages that clients hold.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use super::{Effect, Effects};
use crate::base::{ConsumerAddress, LastKeyMap, Seq, SeqSet};
use crate::message::{ConsumerOptions, Event, QueueKind, QueueSettings, Refusal};

/// A place in a line: higher priorities first, and then in order of arrival.
type Rank = (Reverse<i32>, u64);

#[derive(Debug, Default)]
pub(crate) struct Consumers {
    /// Every client that is subscribed or holds a message.
    clients: LastKeyMap<ConsumerAddress, ConsumerState>,
    /// The subscribed, in the order in which they would become the single active consumer.
    subscribed: BTreeMap<Rank, ConsumerAddress>,
    /// Those that can take a message now.
    line: BTreeMap<Rank, ConsumerAddress>,
    /// Those that have used up their loan of the channel's prefetch, and have not asked for another.
    out_of_prefetch: BTreeSet<ConsumerAddress>,
    next_ticket: u64,
    has_exclusive: bool,
    single_active: Option<SingleActive>,
}

#[derive(Debug, Default)]
struct ConsumerState {
    held: SeqSet,
    consumer: Option<Consumer>,
}

#[derive(Debug)]
struct Consumer {
    options: ConsumerOptions,
    /// What is left of `terms.window_bytes`.
    window_bytes: i64,
    loan: Option<u32>,
    rank: Rank,
    place_in_line: Option<Rank>,
}

#[derive(Debug)]
struct SingleActive {
    active: Option<ConsumerAddress>,
    /// On a quorum queue, a consumer of higher priority takes over once the active one has settled all it holds.
    by_priority: bool,
}

/// The consumer that gets a message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SelectedConsumer {
    pub(crate) client: ConsumerAddress,
    pub(crate) no_ack: bool,
}

impl Consumers {
    pub(crate) fn new(settings: &QueueSettings) -> Self {
        let by_priority = settings.kind == QueueKind::Quorum;
        let single_active = settings.single_active_consumer.then_some(SingleActive {
            active: None,
            by_priority,
        });
        Self {
            single_active,
            ..Self::default()
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.subscribed.len()
    }

    pub(crate) fn subscribed(&self) -> impl Iterator<Item = ConsumerAddress> {
        self.subscribed.values().copied()
    }

    pub(crate) fn on_channel_of(&self, one: ConsumerAddress) -> BTreeSet<ConsumerAddress> {
        let channel = |client: &ConsumerAddress| (client.owner, client.consumer.channel);
        self.clients
            .keys()
            .copied()
            .filter(|client| channel(client) == channel(&one))
            .collect()
    }

    /// How many messages all clients together hold.
    pub(crate) fn held_count(&self) -> u64 {
        self.clients
            .values()
            .map(|state| state.held.len() as u64)
            .sum()
    }

    pub(crate) fn has_ready_consumer(&self) -> bool {
        !self.line.is_empty()
    }

    pub(crate) fn subscribe(
        &mut self,
        client: ConsumerAddress,
        options: ConsumerOptions,
        effects: &mut Effects,
    ) -> Result<(), Refusal> {
        if self.has_exclusive
            || (options.exclusive && (self.count() > 0 || self.single_active.is_some()))
        {
            return Err(Refusal::InExclusiveUse);
        }
        self.has_exclusive = options.exclusive;
        let by_priority = self
            .single_active
            .as_ref()
            .is_some_and(|single| single.by_priority);
        self.next_ticket += 1;
        let rank = (
            Reverse(if by_priority { options.priority } else { 0 }),
            self.next_ticket,
        );
        self.subscribed.insert(rank, client);
        let loan = options.uses_global_prefetch.then_some(0);
        let consumer = Consumer {
            options,
            window_bytes: options.window_bytes.into(),
            loan,
            rank,
            place_in_line: None,
        };
        self.clients.entry(client).or_default().consumer = Some(consumer);
        if options.uses_global_prefetch {
            self.out_of_prefetch.insert(client);
        }
        if self.single_active.is_some() {
            effects.push_back(Effect::Notify(client, Event::Active(false)));
        }
        self.reconsider(client, effects);
        Ok(())
    }

    /// Returns whether the client was subscribed. It keeps what it holds.
    pub(crate) fn cancel(&mut self, client: ConsumerAddress, effects: &mut Effects) -> bool {
        let Some(consumer) = self
            .clients
            .get_mut(&client)
            .and_then(|state| state.consumer.take())
        else {
            return false;
        };
        self.subscribed.remove(&consumer.rank);
        self.out_of_prefetch.remove(&client);
        if let Some(place) = consumer.place_in_line {
            self.line.remove(&place);
        }
        self.has_exclusive = false;
        self.reconsider(client, effects);
        true
    }

    /// Takes back all that a client holds, once it has cancelled.
    pub(crate) fn release(&mut self, client: ConsumerAddress) -> SeqSet {
        self.clients
            .remove(&client)
            .map(|state| state.held)
            .unwrap_or_default()
    }

    /// Takes back what every client holds.
    pub(crate) fn release_all(&mut self) -> impl Iterator<Item = SeqSet> + use<> {
        let mut all = Vec::new();
        for state in self.clients.values_mut() {
            all.push(mem::take(&mut state.held));
        }
        // The map's order must not decide the order of effects.
        all.sort_by_key(SeqSet::first);
        all.into_iter()
    }

    /// Picks who gets the next message and charges it, or `None` if all are full.
    #[inline(always)]
    pub(crate) fn select_consumer(
        &mut self,
        seq: Seq,
        weight_bytes: u32,
    ) -> Option<SelectedConsumer> {
        let (&place, &client) = self.line.first_key_value()?;
        let state = self
            .clients
            .get_mut(&client)
            .expect("whoever is in line has an account");
        let consumer = state
            .consumer
            .as_mut()
            .expect("whoever is in line is subscribed");
        let no_ack = consumer.options.no_ack;
        if !no_ack {
            state.held.insert(seq);
        }
        consumer.window_bytes -= i64::from(weight_bytes);
        if let Some(loan) = &mut consumer.loan {
            *loan -= 1;
            if *loan == 0 {
                self.out_of_prefetch.insert(client);
            }
        }
        if !consumer.has_room(state.held.len()) {
            self.line.pop_first();
            consumer.place_in_line = None;
        } else if self.line.len() > 1 {
            self.line.pop_first();
            self.next_ticket += 1;
            self.line.insert(
                *consumer.place_in_line.insert((place.0, self.next_ticket)),
                client,
            );
        }
        Some(SelectedConsumer { client, no_ack })
    }

    /// Notes that a client holds a message from a get.
    pub(crate) fn hold(&mut self, client: ConsumerAddress, seq: Seq) {
        self.clients.entry(client).or_default().held.insert(seq);
    }

    /// The messages that a client holds, to settle some. Call [`reconsider`](Self::reconsider) afterwards.
    pub(crate) fn held_by(&mut self, client: ConsumerAddress) -> Option<&mut SeqSet> {
        self.clients.get_mut(&client).map(|state| &mut state.held)
    }

    pub(crate) fn update_window(
        &mut self,
        client: ConsumerAddress,
        bytes: u32,
        effects: &mut Effects,
    ) {
        if let Some(consumer) = self.consumer(client) {
            consumer.window_bytes += i64::from(bytes);
            self.reconsider(client, effects);
        }
    }

    pub(crate) fn resize_window(
        &mut self,
        client: ConsumerAddress,
        bytes: u32,
        effects: &mut Effects,
    ) {
        if let Some(consumer) = self.consumer(client) {
            let old_bytes = mem::replace(&mut consumer.options.window_bytes, bytes);
            consumer.window_bytes += i64::from(bytes) - i64::from(old_bytes);
            self.reconsider(client, effects);
        }
    }

    /// Gives back the share of its channel's prefetch that a consumer spent on a message it never got.
    pub(crate) fn restore_credit(&mut self, client: ConsumerAddress, effects: &mut Effects) {
        if self
            .consumer(client)
            .is_some_and(|consumer| consumer.loan.is_some())
        {
            self.set_credit(client, |loan| Some(loan + 1), effects);
        }
    }

    /// Changes how much of its channel's prefetch a consumer has. `None` is no limit.
    pub(crate) fn set_credit(
        &mut self,
        client: ConsumerAddress,
        change: impl FnOnce(u32) -> Option<u32>,
        effects: &mut Effects,
    ) {
        let Some(consumer) = self.consumer(client) else {
            return;
        };
        consumer.loan = change(consumer.loan.unwrap_or(0));
        if consumer.loan == Some(0) {
            self.out_of_prefetch.insert(client);
        } else {
            self.out_of_prefetch.remove(&client);
        }
        self.reconsider(client, effects);
    }

    /// Has each starved consumer that lacks nothing else ask its channel for a loan. Call it when messages are waiting.
    pub(crate) fn request_prefetch(&mut self, effects: &mut Effects) {
        let mut out_of_prefetch = mem::take(&mut self.out_of_prefetch);
        let could_take = |client: &ConsumerAddress| {
            let ConsumerState { held, consumer } = &self.clients[client];
            self.has_the_floor(*client)
                && consumer
                    .as_ref()
                    .is_some_and(|consumer| consumer.has_own_room(held.len()))
        };
        effects.extend(
            out_of_prefetch
                .extract_if(.., could_take)
                .map(|client| Effect::Notify(client, Event::PrefetchWanted)),
        );
        self.out_of_prefetch = out_of_prefetch;
    }

    /// Puts a client in or out of the line after a change, and forgets it if nothing is left of it.
    pub(crate) fn reconsider(&mut self, client: ConsumerAddress, effects: &mut Effects) {
        self.update_line(client);
        let Some(SingleActive { active, .. }) = self.single_active else {
            return;
        };
        let first = self.subscribed().next();
        let current = active
            .and_then(|active| self.clients.get(&active))
            .filter(|state| state.consumer.is_some());
        if active != first && current.is_none_or(|state| state.held.is_empty()) {
            effects.extend(
                active
                    .filter(|_| current.is_some())
                    .map(|old| Effect::Notify(old, Event::Active(false))),
            );
            effects.extend(first.map(|new| Effect::Notify(new, Event::Active(true))));
            self.single_active
                .iter_mut()
                .for_each(|single| single.active = first);
        }
        active
            .into_iter()
            .chain(first)
            .for_each(|client| self.update_line(client));
    }

    fn has_the_floor(&self, client: ConsumerAddress) -> bool {
        let is_next = |single: &SingleActive| {
            single.active == Some(client) && self.subscribed().next() == Some(client)
        };
        self.single_active.as_ref().is_none_or(is_next)
    }

    fn update_line(&mut self, client: ConsumerAddress) {
        let has_the_floor = self.has_the_floor(client);
        let Some(state) = self.clients.get_mut(&client) else {
            return;
        };
        let Some(consumer) = &mut state.consumer else {
            if state.held.is_empty() {
                self.clients.remove(&client);
            }
            return;
        };
        match (
            has_the_floor && consumer.has_room(state.held.len()),
            consumer.place_in_line,
        ) {
            (true, None) => {
                self.next_ticket += 1;
                let place = (Reverse(consumer.options.priority), self.next_ticket);
                self.line
                    .insert(*consumer.place_in_line.insert(place), client);
            }
            (false, Some(place)) => {
                self.line.remove(&place);
                consumer.place_in_line = None;
            }
            _ => {}
        }
    }

    fn consumer(&mut self, client: ConsumerAddress) -> Option<&mut Consumer> {
        self.clients.get_mut(&client)?.consumer.as_mut()
    }
}

impl Consumer {
    fn has_room(&self, held_count: usize) -> bool {
        self.loan != Some(0) && self.has_own_room(held_count)
    }

    fn has_own_room(&self, held_count: usize) -> bool {
        let prefetch_count = usize::from(self.options.prefetch_count);
        self.window_bytes > 0 && (prefetch_count == 0 || held_count < prefetch_count)
    }
}
