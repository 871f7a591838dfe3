//! The routing step that every published message takes, whether it comes from a client, from the
//! HTTP API or from dead-lettering. It checks no permission, and sends nothing.

use smallvec::SmallVec;

use super::route::SlicedWalk;
use super::{Exchange, Routes, Vhost};
use crate::base::{Counter, Error, LocalCounters, QueueRef};
use crate::message::{Message, Meta, Properties, UnroutableKeys};
use crate::routing::{Allowance, Progress, Subject};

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
    /// Whether the message passes through deduplication exchanges as through fanouts. That is for one
    /// that has been through one already, and for a dead letter, which may have.
    pub(crate) skips_deduplication: bool,
    /// The exchange's counts for the current batch. The caller adds them to its metrics.
    pub(crate) counters: &'a mut LocalCounters,
    pub(crate) allowance: Allowance<'a>,
}

/// How far a message has been routed.
pub(crate) enum Routing {
    /// Its queues are in the router's `routes`, and it has been counted.
    Done(Meta),
    /// The allowance has run out, and the router's `routes` mean nothing.
    Sliced(Box<SlicedRoute>),
}

/// The routing of one message, spread over several turns.
///
/// Call [`advance`](Self::advance) in each turn until it is done, and then
/// [`finish`](Self::finish), once. A caller that keeps no client waiting may finish it at once.
#[derive(Debug)]
pub(crate) struct SlicedRoute {
    walk: SlicedWalk,
    pub(crate) meta: Meta,
    pub(crate) if_unroutable: IfUnroutable,
}

impl MessageRouter<'_> {
    /// Finds the queues of `message`, and counts it, if the allowance is enough.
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
    ) -> Result<Routing, Error> {
        let meta = message.meta(properties)?;
        let mut keys = SmallVec::new();
        message.add_routing_keys(properties, &mut keys)?;
        check_keys(&keys)?;

        if !(self.continues_exchange && self.routes.are_valid_for(&keys)) {
            let Self {
                vhost, exchange, ..
            } = self;
            let subject = Subject {
                keys: &keys,
                properties,
            };
            self.routes.skips_deduplication = self.skips_deduplication;
            let progress = vhost.route_within(exchange, subject, self.routes, self.allowance);
            for history in &self.routes.histories {
                history.add(*message, properties);
            }
            if progress == Progress::Paused {
                return Ok(Routing::Sliced(Box::new(SlicedRoute {
                    walk: SlicedWalk::new(
                        vhost,
                        exchange,
                        message,
                        properties,
                        self.skips_deduplication,
                    ),
                    meta,
                    if_unroutable,
                })));
            }
        }
        let queue_count = self.routes.queues().len();
        count_publish(self.counters, queue_count, if_unroutable);
        if queue_count == 0 {
            note_unroutable(
                self.exchange,
                message.routing_key,
                self.counters,
                if_unroutable,
            );
        }
        Ok(Routing::Done(meta))
    }
}

impl SlicedRoute {
    pub(crate) fn advance(&mut self, allowance: Allowance) -> Progress {
        self.walk.advance(allowance)
    }

    /// Does whatever is left, and counts the message in the exchange's `counters`.
    pub(crate) fn finish(&mut self, counters: &mut LocalCounters) {
        self.walk.finish();
        count_publish(counters, self.queues().len(), self.if_unroutable);
        if self.queues().is_empty() {
            let routing_key = self.walk.routing_key();
            note_unroutable(self.exchange(), routing_key, counters, self.if_unroutable);
        }
    }

    /// The message's queues, once the route is finished.
    pub(crate) fn queues(&self) -> &[QueueRef] {
        self.walk.queues()
    }

    pub(crate) fn exchange(&self) -> &Exchange {
        self.walk.exchange()
    }
}

/// Noting a key takes a lock, so one that is known is noted again only early in a batch.
fn note_unroutable(
    exchange: &Exchange,
    routing_key: &[u8],
    counters: &LocalCounters,
    if_unroutable: IfUnroutable,
) {
    let is_early = counters.get(if_unroutable.counter()) <= UnroutableKeys::KEPT as u64;
    if is_early || !exchange.unroutable_keys.contains(routing_key) {
        exchange.unroutable_keys.note(routing_key);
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
