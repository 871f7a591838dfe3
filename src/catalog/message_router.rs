//! The routing step that every published message takes, whether it comes from a client, from the
//! HTTP API or from dead-lettering. It checks no permission, and sends nothing.

use smallvec::SmallVec;

use super::{Exchange, Routes, Vhost};
use crate::base::{Counter, Error, LocalCounters};
use crate::message::{Message, Meta, Properties, UnroutableKeys};

/// What becomes of a message that reaches no queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum IfUnroutable {
    Drop,
    /// Its publisher is told. AMQP calls such a message mandatory.
    Return,
}

/// Routes one message from one exchange.
pub(crate) struct MessageRouter<'a> {
    pub(crate) vhost: &'a Vhost,
    pub(crate) exchange: &'a Exchange,
    /// Receives the message's queues.
    pub(crate) routes: &'a mut Routes,
    /// Whether `routes` are those of the previous message to this exchange, by the same catalog.
    pub(crate) continues_exchange: bool,
    /// The exchange's counts for the current batch. The caller adds them to its metrics.
    pub(crate) counters: &'a mut LocalCounters,
}

impl MessageRouter<'_> {
    /// Finds the queues of `message`, counts it, and returns its `Meta`.
    ///
    /// `check_keys` is shown the routing key and the keys of `CC` and `BCC`, and may refuse the
    /// message. A message that is refused or invalid is neither routed nor counted.
    #[inline(always)]
    pub(crate) fn route<'m>(
        self,
        message: &Message<'m>,
        properties: &Properties<'m>,
        if_unroutable: IfUnroutable,
        check_keys: impl FnOnce(&[&[u8]]) -> Result<(), Error>,
    ) -> Result<Meta, Error> {
        let meta = message.meta(properties)?;
        let mut keys = SmallVec::new();
        message.add_routing_keys(properties, &mut keys)?;
        check_keys(&keys)?;

        if !(self.continues_exchange && self.routes.hold_for(&keys)) {
            self.vhost
                .route(self.exchange, &keys, properties, self.routes);
        }
        let queue_count = self.routes.queues().len();
        count_publish(self.counters, queue_count, if_unroutable);
        // Remembering a key takes a lock, so only the first few of a batch are remembered.
        if queue_count == 0
            && self.counters.get(if_unroutable.counter()) <= UnroutableKeys::KEPT as u64
        {
            self.exchange.unroutable_keys.note(message.routing_key);
        }
        Ok(meta)
    }
}

/// Counts one message that was routed to `queue_count` queues.
#[inline]
pub(crate) fn count_publish(
    counters: &mut LocalCounters,
    queue_count: usize,
    if_unroutable: IfUnroutable,
) {
    counters.add(Counter::Published, 1);
    counters.add(Counter::Routed, queue_count as u64);
    if queue_count == 0 {
        counters.add(if_unroutable.counter(), 1);
    }
}

impl IfUnroutable {
    fn counter(self) -> Counter {
        match self {
            Self::Drop => Counter::UnroutableDropped,
            Self::Return => Counter::UnroutableReturned,
        }
    }
}
