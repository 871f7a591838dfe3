//! Turns a stored message into the dead letter, or the delayed message, that leaves its queue, and
//! finds its targets. No permission is checked: that was done when the queue was declared.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::base::{Counter, LocalCounters, QueueRef};
use crate::catalog::{IfUnroutable, MessageRouter, QueueDef, Routing, SlicedRoute, delay_of};
use crate::message::{DropReason, Message, Meta, QueueKind, Value};
use crate::queues::QueueContext;
use crate::queues::engine::{DeadMessage, DeathRecord, XDeath};
use crate::routing::{Allowance, RoutingShare};

/// A message with the queues that it has yet to be sent to.
#[derive(Debug)]
pub(crate) struct Routed {
    /// In its stored form.
    pub(crate) message: Vec<u8>,
    pub(crate) meta: Meta,
    /// Sorted so that those of one log are together. They are taken from the end.
    targets: SmallVec<[QueueRef; 2]>,
    /// On a lone node the targets of one log share a copy. In a cluster each may need its own.
    shares_copies: bool,
}

impl Routed {
    pub(crate) fn target_count(&self) -> usize {
        self.targets.len()
    }

    /// Whether one more copy reaches all the targets that are left.
    pub(crate) fn is_last_copy(&self) -> bool {
        match &self.targets[..] {
            [first, .., last] => self.shares_copies && first.log == last.log,
            _ => true,
        }
    }

    /// The targets of the next copy.
    pub(crate) fn take_next_targets(&mut self) -> SmallVec<[QueueRef; 1]> {
        let mut next = SmallVec::<[QueueRef; 1]>::new();
        while let Some(&target) = self.targets.last() {
            let can_share = |first: &QueueRef| self.shares_copies && first.log == target.log;
            if !next.first().is_none_or(can_share) {
                break;
            }
            next.push(target);
            self.targets.pop();
        }
        next
    }
}

/// Why a dead letter has not been routed.
pub(crate) enum NotRouted {
    /// It can reach no queue.
    Dropped(DropReason),
    /// Its queue's share of the routing budget has run out.
    Sliced(Box<SlicedRoute>),
}

impl From<DropReason> for NotRouted {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

/// Leaves out the targets that have the message from an earlier attempt, so there may be none.
///
/// `sliced` is what an earlier call for this dead letter returned, once that is done.
pub(crate) fn route(
    source: &QueueDef,
    dead: DeadMessage,
    stored: &[u8],
    mut sliced: Option<Box<SlicedRoute>>,
    share: &mut RoutingShare,
    context: &mut QueueContext,
) -> Result<Routed, NotRouted> {
    debug_assert!(context.has_lease);
    let vhost = context.catalog.vhost(&source.vhost);
    let vhost = vhost.ok_or(DropReason::Deleted)?;
    let settings = source.settings.dead_letter.as_ref();
    let settings = settings.ok_or(DropReason::MissingExchange)?;
    let exchange = vhost.exchange(&settings.exchange);
    let exchange = exchange.ok_or(DropReason::MissingExchange)?;

    let mut scratch = Vec::new();
    let is_held = source.settings.kind == QueueKind::Holding;
    let is_delayed = is_held && source.settings.keys.is_none();
    let (message, x_death) = if is_delayed {
        let released = mark_as_delayed(Message::read(stored), &mut scratch);
        (released, XDeath::default())
    } else if is_held {
        (Message::read(stored), XDeath::default())
    } else {
        let death = DeathRecord {
            queue: &source.name,
            reason: dead.reason,
            queue_kind: source.settings.kind,
            time: context.now.wall,
            route: settings,
        };
        death.apply(Message::read(stored), &mut scratch)
    };
    let properties = message.decoded_properties();
    let mut counters = LocalCounters::default();
    let (meta, queues) = if let Some(route) = &mut sliced {
        route.finish(&mut counters);
        (route.meta, route.queues())
    } else {
        let router = MessageRouter {
            vhost,
            exchange,
            routes: context.routes,
            continues_exchange: false,
            skips_deduplication: !is_delayed,
            counters: &mut counters,
            allowance: Allowance {
                budget: context.routing_budget,
                share,
            },
        };
        match router.route(&message, &properties, IfUnroutable::Drop, |_| Ok(())) {
            Ok(Routing::Done(meta)) => (meta, context.routes.queues()),
            Ok(Routing::Sliced(route)) => return Err(NotRouted::Sliced(route)),
            // This cannot happen: the same properties were checked when the message was published.
            Err(_) => return Err(DropReason::Unroutable.into()),
        }
    };

    let mut targets = SmallVec::<[QueueRef; 2]>::from_slice(queues);
    if targets.is_empty() {
        // An exchange's metrics count only clients' publishes, and the dead letters that it drops.
        // One that is kept is routed again and again, and is not dropped.
        if !settings.at_least_once {
            let dropped_count = counters.get(Counter::UnroutableDropped);
            exchange
                .metrics
                .add(Counter::UnroutableDropped, dropped_count);
        }
        return Err(DropReason::Unroutable.into());
    }
    // Sending it to a queue that it has already left, with no client involved since, would loop.
    for name in x_death.cycle_queues() {
        if let Some(earlier) = vhost.queue(name) {
            targets.retain(|target| *target != earlier.queue);
        }
    }
    if targets.is_empty() {
        return Err(DropReason::Cycle.into());
    }
    targets.retain(|target| dead.taken_by.binary_search(&target.id).is_err());
    targets.sort_unstable_by_key(|target| Reverse((target.log.0, target.id)));

    let mut bytes = Vec::new();
    message.write(&mut bytes);
    Ok(Routed {
        message: bytes,
        meta,
        targets,
        shares_copies: context.catalog.members().is_none(),
    })
}

/// Negates `x-delay`, which says that the message has waited, as RabbitMQ's plugin does.
fn mark_as_delayed<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let delay = delay_of(&message.decoded_properties()).unwrap_or_default();
    let negated_ms = -(delay.as_millis() as i64);
    let header = i32::try_from(negated_ms).map_or(Value::I64(negated_ms), Value::I32);
    message.set_header("x-delay", header, scratch);
    message
}
