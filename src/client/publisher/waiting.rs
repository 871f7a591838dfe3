//! Publishes that cannot be routed yet. Later ones wait behind them, to keep their order.
//!
//! While the node has no lease its bindings may be out of date, so a publish waits, unless it names
//! just one quorum queue through the default exchange. It also waits while a login backend decides
//! on its permission.

use std::sync::Arc;

use super::{Mode, Publisher};
use crate::base::{Error, ErrorKind};
use crate::catalog::{IfUnroutable, QueueDef, Vhost};
use crate::client::{ClientContext, Sink, no_lease};
use crate::message::{Message, QueueKind, header_keys};

#[derive(Debug)]
pub(super) struct WaitingPublish {
    /// In its stored form.
    message: Vec<u8>,
    if_unroutable: IfUnroutable,
}

/// What has become of a publish that may have had to wait.
#[derive(PartialEq)]
enum Fate {
    /// It has been sent, or its publisher gets a nack.
    Handled,
    /// Its route may be out of date.
    MustWait,
    /// It has no known route, and its publisher takes no confirms.
    Lost,
}

impl Fate {
    fn of_stale_route(queue_count: usize) -> Self {
        if queue_count == 0 {
            Self::Lost
        } else {
            Self::Handled
        }
    }
}

impl WaitingPublish {
    fn cost_bytes(&self) -> u64 {
        (self.message.len() + size_of::<Self>()) as u64
    }
}

impl Publisher {
    #[inline]
    pub(crate) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Routes the publishes that waited, if the lease is back. If it is not, the wait has run out,
    /// and the client is told in the way that its mode allows. If a publish must be routed in
    /// slices or waits for a verdict, those behind it go on waiting.
    pub(crate) fn resume_waiting(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let mut lost_count = 0;
        while !self.is_routing()
            && !self.verdicts.is_awaiting_answer()
            && let Some(waiting) = self.waiting.pop_front()
        {
            context.session.return_credit(waiting.cost_bytes());
            self.verdicts.begin_operation(context.now);
            match self.end_wait_of(&waiting, context, sink) {
                Ok(fate) => lost_count += usize::from(fate == Fate::Lost),
                Err(error) if error.is_undecided() => {
                    context.session.in_flight_bytes += waiting.cost_bytes();
                    self.waiting.push_front(waiting);
                    context.send_inquiry(self.channel, &mut self.verdicts);
                }
                Err(error) => return Err(error),
            }
        }
        if lost_count > 0 {
            let consequence = format!("{lost_count} messages had no known route");
            return Err(no_lease(&consequence));
        }
        Ok(())
    }

    fn end_wait_of(
        &mut self,
        waiting: &WaitingPublish,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Fate, Error> {
        let message = Message::read(&waiting.message);
        if context.has_lease {
            self.route_and_send(message, waiting.if_unroutable, context, sink)?;
            return Ok(Fate::Handled);
        }
        match self.mode {
            Mode::Confirming => {
                self.refuse_unsent();
                Ok(Fate::Handled)
            }
            Mode::Transactional(_) => Err(no_lease("the transaction was not committed")),
            // Nothing can make this publisher send it again, so a route that may be out of date is
            // its best chance. It is never returned, since a route may exist elsewhere.
            Mode::Plain => match self.route_and_send(message, IfUnroutable::Drop, context, sink) {
                Ok(()) if self.is_routing() => {
                    self.finish_routing(context, sink).map(Fate::of_stale_route)
                }
                Ok(()) => Ok(Fate::of_stale_route(context.routes.queues().len())),
                Err(error) if error.kind == ErrorKind::NotFound => Ok(Fate::Lost),
                Err(error) => Err(error),
            },
        }
    }

    /// Sends what is being routed or still waits, by the last known routes, if the client takes no
    /// confirms. It is for a channel that must close before the wait is over.
    pub(crate) fn send_waiting_by_stale_routes(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        if !matches!(self.mode, Mode::Plain) {
            return;
        }
        // There is nobody left to tell of an error.
        let mut result = Ok(());
        while result.is_ok()
            && !self.verdicts.is_awaiting_answer()
            && (self.is_routing() || self.has_waiting())
        {
            if self.is_routing() {
                _ = self.finish_routing(context, sink);
            }
            result = self.resume_waiting(context, sink);
        }
    }

    pub(in crate::client) fn drop_waiting(&mut self, context: &mut ClientContext) {
        self.take_sliced(context);
        for waiting in self.waiting.drain(..) {
            context.session.return_credit(waiting.cost_bytes());
        }
    }

    /// Makes a publish wait if earlier ones do, if its route may be stale, or if a backend has yet
    /// to allow it. This is also the path of publishes that are to be stamped.
    #[cold]
    pub(super) fn send_or_wait(
        &mut self,
        message: &Message,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let mut scratch = Vec::new();
        let message = &match &context.server.stamps {
            Some(stamps) => stamps.apply(*message, context.wall_time, &mut scratch)?,
            None => *message,
        };
        if !self.has_waiting() {
            self.verdicts.begin_operation(context.now);
            match self.send_if_route_is_current(message, if_unroutable, context, sink) {
                Ok(Fate::MustWait) => {}
                Ok(_) => return Ok(()),
                Err(error) if error.is_undecided() => {
                    context.send_inquiry(self.channel, &mut self.verdicts);
                }
                Err(error) => return Err(error),
            }
        }
        let mut waiting = WaitingPublish {
            message: Vec::new(),
            if_unroutable,
        };
        message.write(&mut waiting.message);
        context.session.in_flight_bytes += waiting.cost_bytes();
        if !self.verdicts.is_awaiting_answer() {
            context.start_lease_wait();
        }
        self.waiting.push_back(waiting);
        Ok(())
    }

    fn send_if_route_is_current(
        &mut self,
        message: &Message,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Fate, Error> {
        if context.has_lease {
            self.route_and_send(*message, if_unroutable, context, sink)?;
            return Ok(Fate::Handled);
        }
        let target = sole_quorum_target(message, context.vhost()?);
        let Some(queue) = target.filter(|_| self.transaction().is_none()) else {
            return Ok(Fate::MustWait);
        };
        let confirm_number = self.unconfirmed.next_confirm_number();
        self.route_and_send(*message, if_unroutable, context, sink)?;
        debug_assert!(!self.is_routing(), "one name is within the free steps");
        if self.is_confirming() {
            self.sent_without_lease
                .insert(confirm_number, queue.clone());
        }
        Ok(Fate::Handled)
    }

    /// A partition acks a publish to a deleted queue without storing it, as if it had come just
    /// before the deletion. One sent without a lease may have come long after, when another queue
    /// had the name. So it counts as accepted only if its queue is still the one in the catalog.
    pub(super) fn handle_confirmed_without_lease(
        &mut self,
        first: u64,
        count: u32,
        accepted: bool,
        context: &mut ClientContext,
    ) {
        for confirm_number in first..first + u64::from(count) {
            let is_target_current = match self.sent_without_lease.remove(&confirm_number) {
                Some(target) => {
                    let current = context
                        .vhost()
                        .ok()
                        .and_then(|vhost| vhost.queue(&target.name));
                    current.is_some_and(|current| current.queue == target.queue)
                }
                None => true,
            };
            self.unconfirmed.record_partition_confirm(
                confirm_number,
                1,
                accepted && is_target_current,
            );
        }
    }

    /// Numbers a publish that goes to no queue, and refuses it in its turn.
    fn refuse_unsent(&mut self) {
        let confirm_number = self.unconfirmed.next_confirm_number();
        self.unconfirmed.push(1);
        self.unconfirmed
            .record_partition_confirm(confirm_number, 1, false);
    }
}

/// The quorum queue that a message names through the default exchange, if that is all it names.
///
/// Such a message needs no lease. No binding bears on it, and only a queue that still has a
/// majority can confirm it. A classic queue would confirm it even after it had been replaced.
fn sole_quorum_target<'a>(message: &Message, vhost: &'a Vhost) -> Option<&'a Arc<QueueDef>> {
    if !message.exchange.is_empty() {
        return None;
    }
    let properties = message.decoded_properties();
    for header in ["CC", "BCC"] {
        if header_keys(&properties, header).ok()?.next().is_some() {
            return None;
        }
    }
    let queue = vhost.queue(str::from_utf8(message.routing_key).ok()?)?;
    (queue.settings.kind == QueueKind::Quorum && !queue.is_converting()).then_some(queue)
}
