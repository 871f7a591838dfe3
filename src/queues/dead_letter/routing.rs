//! Turns a stored message into the letter that leaves its queue, and finds that letter's targets.

use std::cmp::Reverse;

use smallvec::SmallVec;

use crate::base::{Counter, QueueRef};
use crate::catalog::{QueueDef, delay_of};
use crate::message::{DropReason, Message, Meta, QueueKind, Value};
use crate::queues::QueueContext;
use crate::queues::engine::{DeadMessage, DeathRecord, XDeath};

#[derive(Debug)]
pub(crate) struct Routed {
    /// In its stored form.
    pub(crate) message: Vec<u8>,
    pub(crate) meta: Meta,
    /// Those that it has yet to be sent to. They are taken from the end, where each log's are together.
    targets: SmallVec<[QueueRef; 2]>,
    /// On a lone node the targets of one log share a copy. In a cluster each may need its own.
    shares_copies: bool,
}

impl Routed {
    pub(crate) fn target_count(&self) -> usize {
        self.targets.len()
    }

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
            if next
                .first()
                .is_some_and(|first| !self.shares_copies || first.log != target.log)
            {
                break;
            }
            next.push(target);
            self.targets.pop();
        }
        next
    }
}

/// The result leaves out the targets that have the letter from an earlier try, and so may have none.
pub(crate) fn route(
    source: &QueueDef,
    dead: DeadMessage,
    stored: &[u8],
    context: &mut QueueContext,
) -> Result<Routed, DropReason> {
    debug_assert!(context.has_lease);
    let vhost = context.catalog.vhost(&source.vhost);
    let vhost = vhost.ok_or(DropReason::Deleted)?;
    let route = source.settings.dead_letter.as_ref();
    let route = route.ok_or(DropReason::MissingExchange)?;
    let exchange = vhost.exchange(&route.exchange);
    let exchange = exchange.ok_or(DropReason::MissingExchange)?;

    let mut scratch = Vec::new();
    let (message, history) = if source.settings.kind == QueueKind::Delay {
        let released = release(Message::read(stored), &mut scratch);
        (released, XDeath::default())
    } else {
        let death = DeathRecord {
            queue: &source.name,
            reason: dead.reason,
            time: context.now.wall,
            route,
        };
        death.apply(Message::read(stored), &mut scratch)
    };
    let properties = message.decoded_properties();
    // Both were checked when the message was published.
    let (Ok(keys), Ok(meta)) = (message.routing_keys(&properties), message.meta(&properties))
    else {
        return Err(DropReason::Unroutable);
    };

    vhost.route(exchange, &keys, &properties, context.routes);
    let mut targets = SmallVec::<[QueueRef; 2]>::from_slice(context.routes.queues());
    if targets.is_empty() {
        // A letter that is kept comes here again and again, and is not dropped.
        if !route.at_least_once {
            exchange.metrics.add(Counter::UnroutableDropped, 1);
        }
        exchange.unroutable_keys.note(message.routing_key);
        return Err(DropReason::Unroutable);
    }
    for name in history.cycle_queues() {
        if let Some(earlier) = vhost.queue(name) {
            targets.retain(|target| *target != earlier.queue);
        }
    }
    if targets.is_empty() {
        return Err(DropReason::Cycle);
    }
    targets.retain(|target| dead.taken_by.binary_search(&target.id).is_err());
    targets.sort_unstable_by_key(|target| Reverse((target.log.0, target.id)));

    let mut bytes = Vec::new();
    message.write(&mut bytes);
    Ok(Routed {
        message: bytes,
        meta,
        targets,
        shares_copies: context.catalog.roster().is_none(),
    })
}

/// A delayed message as it leaves. A negative `x-delay` says that it has waited, as with RabbitMQ's plugin.
fn release<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let delay = delay_of(&message.decoded_properties()).unwrap_or_default();
    let negated_ms = -(delay.as_millis() as i64);
    let header = i32::try_from(negated_ms).map_or(Value::I64(negated_ms), Value::I32);
    message.set_header("x-delay", header, scratch);
    message
}
