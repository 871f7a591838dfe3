//! A batch of events for one destination of an [`Outbox`](super::Outbox).
//!
//! Consecutive deliveries to one consumer are one item, so that its connection, channel and
//! subscription are looked up once for all of them.

use std::ops::Range;

use super::{Delivery, Event, LARGE_MESSAGE_BYTES, SharedMessage};
use crate::base::{Address, ClientAddress};

#[derive(Debug, Default)]
pub struct Events {
    items: Vec<Item>,
    deliveries: Vec<PlacedDelivery>,
    /// The small messages. The deliveries of a fan-out share one copy.
    pub(super) bytes: Vec<u8>,
    pub(super) large: Vec<SharedMessage>,
}

#[derive(Debug)]
struct Item {
    to: ClientAddress,
    content: Content,
}

#[derive(Debug)]
enum Content {
    /// A range of [`Events::deliveries`].
    Deliveries(Range<usize>),
    /// Any other event, and the position of its message if it has one.
    Other(Event, usize),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct PlacedDelivery {
    pub(super) delivery: Delivery,
    /// An index into [`Events::large`] for a large message, and an offset into [`Events::bytes`]
    /// for any other.
    pub(super) position: usize,
}

/// Consecutive events of a batch that go to the same [`Address`]. A run is never empty.
#[derive(Clone, Copy, Debug)]
pub struct EventRun<'a> {
    batch: &'a Events,
    items: &'a [Item],
}

/// One item of a batch.
#[derive(Clone, Copy, Debug)]
pub(crate) enum EventGroup<'a> {
    Deliveries(Deliveries<'a>),
    Single(Event, Payload<'a>),
}

/// Consecutive deliveries to one consumer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deliveries<'a> {
    batch: &'a Events,
    placed: &'a [PlacedDelivery],
}

/// The message that travels with an event, in its stored form. It is empty if there is none.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Payload<'a> {
    pub(crate) bytes: &'a [u8],
    /// The owner of `bytes`, if the message is large.
    pub(crate) shared: Option<&'a SharedMessage>,
}

impl<'a> From<&'a [u8]> for Payload<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self {
            bytes,
            shared: None,
        }
    }
}

impl Events {
    /// Each event with its addressee and its message's bytes, if it has a message.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (ClientAddress, Event, &[u8])> {
        let events = self.runs().flat_map(EventRun::iter);
        events.map(|(to, event, payload)| (to, event, payload.bytes))
    }

    /// Splits the batch, in order, wherever the addressee changes.
    #[inline]
    pub fn runs(&self) -> impl Iterator<Item = EventRun<'_>> {
        self.items
            .chunk_by(|item, next| item.to.owner == next.to.owner)
            .map(|items| EventRun { batch: self, items })
    }

    /// `position` is that of the event's message, if it has one.
    #[inline(always)]
    pub(super) fn push(&mut self, to: ClientAddress, event: Event, position: usize) {
        if let Event::Deliver(delivery) = event {
            self.push_deliveries(to, [PlacedDelivery { delivery, position }]);
        } else {
            let content = Content::Other(event, position);
            self.items.push(Item { to, content });
        }
    }

    #[inline(always)]
    pub(super) fn push_deliveries(
        &mut self,
        to: ClientAddress,
        deliveries: impl IntoIterator<Item = PlacedDelivery>,
    ) {
        let start = self.deliveries.len();
        self.deliveries.extend(deliveries);
        let end = self.deliveries.len();
        if let Some(last) = self.items.last_mut()
            && last.to == to
            && let Content::Deliveries(range) = &mut last.content
        {
            range.end = end;
        } else {
            let content = Content::Deliveries(start..end);
            self.items.push(Item { to, content });
        }
    }

    pub(super) fn allocated_bytes(&self) -> usize {
        self.bytes.capacity()
            + self.items.capacity() * size_of::<Item>()
            + self.deliveries.capacity() * size_of::<PlacedDelivery>()
    }

    pub(super) fn clear(&mut self) {
        self.items.clear();
        self.deliveries.clear();
        self.bytes.clear();
        self.large.clear();
    }

    #[inline(always)]
    fn resolve(&self, content: &Content) -> EventGroup<'_> {
        match *content {
            Content::Deliveries(ref range) => EventGroup::Deliveries(Deliveries {
                batch: self,
                placed: &self.deliveries[range.clone()],
            }),
            Content::Other(event @ Event::GetOk(delivery, _), position) => {
                EventGroup::Single(event, self.payload(delivery, position))
            }
            Content::Other(event, _) => EventGroup::Single(event, Payload::default()),
        }
    }

    #[inline(always)]
    fn payload(&self, delivery: Delivery, position: usize) -> Payload<'_> {
        let message_bytes = delivery.message_bytes as usize;
        if message_bytes < LARGE_MESSAGE_BYTES {
            return Payload::from(&self.bytes[position..][..message_bytes]);
        }
        let shared = &self.large[position];
        Payload {
            bytes: shared.bytes(),
            shared: Some(shared),
        }
    }
}

impl<'a> EventRun<'a> {
    #[inline]
    pub(crate) fn owner(self) -> Address {
        self.items[0].to.owner
    }

    #[inline]
    pub(crate) fn groups(self) -> impl Iterator<Item = (ClientAddress, EventGroup<'a>)> {
        let items = self.items.iter();
        items.map(|item| (item.to, self.batch.resolve(&item.content)))
    }

    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = (ClientAddress, Event, Payload<'a>)> {
        self.groups().flat_map(|(to, group)| {
            let events = group.iter();
            events.map(move |(event, payload)| (to, event, payload))
        })
    }
}

impl<'a> EventGroup<'a> {
    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = (Event, Payload<'a>)> {
        let count = match self {
            Self::Deliveries(deliveries) => deliveries.placed.len(),
            Self::Single(..) => 1,
        };
        (0..count).map(move |index| match self {
            Self::Deliveries(Deliveries { batch, placed }) => {
                let PlacedDelivery { delivery, position } = placed[index];
                (Event::Deliver(delivery), batch.payload(delivery, position))
            }
            Self::Single(event, payload) => (event, payload),
        })
    }
}

impl<'a> Deliveries<'a> {
    #[inline(always)]
    pub(crate) fn iter(self) -> impl Iterator<Item = (Delivery, Payload<'a>)> {
        self.placed.iter().map(|placed| {
            let payload = self.batch.payload(placed.delivery, placed.position);
            (placed.delivery, payload)
        })
    }
}
