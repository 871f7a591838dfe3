//! What a queue needs done outside itself. Its shard carries the effects out in order.

use std::collections::VecDeque;

use super::Departures;
use crate::base::{ClientAddress, Seq};
use crate::message::{DeliveryState, Event, Reply};

/// The effects that have not been carried out yet, oldest first.
pub type Effects = VecDeque<Effect>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Send a client a copy of a message.
    Deliver(Dispatch),
    /// Send a client a copy of a message with its status, if the queue still has it.
    SendScanned { to: ClientAddress, seq: Seq },
    /// Store a transient message durably, if the queue still has it.
    MakeDurable(Seq),
    /// Remove the message from the store.
    Remove(Seq),
    /// Remove the messages from `first` up to, but not including, `end`.
    RemoveRange { first: Seq, end: Seq },
    /// Store the message's delivery state, so that it outlives a restart.
    SaveDeliveryState(Seq, DeliveryState),
    /// Send a client an event.
    Notify(ClientAddress, Event),
    /// Send a client an event, once all earlier effects are on disk.
    NotifyWhenSynced(ClientAddress, Event),
    /// Call `handle_durable_departures` with these, once all earlier effects are on disk.
    SyncDepartures(Departures),
    /// Have the catalog delete this queue, and then call `close`.
    Delete,
    /// Have the catalog remove this deleted queue, which has no dead letters left.
    Drained,
}

impl Effect {
    pub(super) fn reply(to: ClientAddress, reply: Reply) -> Self {
        Self::Notify(to, Event::Reply(reply))
    }
}

/// All that a delivery needs but the body, which the shard reads from the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub to: ClientAddress,
    pub seq: Seq,
    /// What it takes from the consumer's window.
    pub weight_bytes: u32,
    pub redelivered: bool,
    /// The value of `x-delivery-count`, or 0 to leave it out.
    pub(crate) delivery_count: u32,
    /// For a get or a peek, how many messages stay ready. It is `None` for a delivery to a
    /// consumer.
    pub remaining: Option<u32>,
    /// The message is only shown, and stays ready.
    pub(crate) is_peek: bool,
    /// No ack will come, and the engine emits no [`Effect::Remove`] for the message. Whoever sends
    /// the delivery must remove it from the store.
    pub(crate) no_ack: bool,
}
