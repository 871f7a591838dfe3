//! What a queue needs done outside itself. Its shard carries the effects out in order.

use std::collections::VecDeque;

use crate::base::{ConsumerAddress, Seq};
use crate::message::{DeliveryState, Event};

pub type Effects = VecDeque<Effect>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Send a client a copy of a message.
    Deliver(Dispatch),
    /// The message is done with: forget its body.
    Remove(Seq),
    /// Remember this across a restart.
    SaveDeliveryState(Seq, DeliveryState),
    Notify(ConsumerAddress, Event),
    /// Tell the client once all earlier effects are on disk.
    NotifyWhenSynced(ConsumerAddress, Event),
    /// Have the catalog delete this queue, and then call `close`.
    Delete,
    /// Have the catalog remove this deleted queue, which has no dead letters left.
    Drained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dispatch {
    pub to: ConsumerAddress,
    pub seq: Seq,
    pub weight_bytes: u32,
    pub redelivered: bool,
    /// The value of `x-delivery-count`, or 0 to leave it out.
    pub(crate) delivery_count: u32,
    /// For a get or a peek, how many messages stay ready.
    pub remaining: Option<u32>,
    /// The message is only shown, and stays ready.
    pub(crate) is_peek: bool,
    /// No ack will come, so the body can be forgotten once it is sent.
    pub(crate) settled: bool,
}
