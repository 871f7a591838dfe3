//! Publishes a shard's dead letters and delayed messages, like a client that waits for its confirms. A queue keeps each
//! one until it is told the result.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::amqp::Value;
use crate::catalog::{QueueDef, delay_of};
use crate::connection::Context;
use crate::message::{
    Client, ConnectionId, Counter, Event, Message, QueueId, QueueKind, QueueRef, Receipts, Seq, ShardId,
};
use crate::queue::{Death, History, Reason};

/// While its publishes cost more than this, the forwarder reports no results, and so the queues send it no more.
const CREDIT_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Forwarder {
    client: Client,
    receipts: Receipts,
    /// One for each receipt.
    flights: VecDeque<Flight>,
    in_flight_bytes: u64,
    /// The targets that have taken a dead letter which others refused. They are not sent it again.
    reached: HashMap<QueueId, HashMap<Seq, Vec<QueueId>>>,
    /// Whether a target has refused the letter that is part-way through its results.
    was_refused: bool,
}

/// One dead letter, or delayed message, and what has become of it.
#[derive(Clone, Copy, Debug)]
pub struct Letter {
    pub source: QueueRef,
    pub seq: Seq,
    pub reason: Reason,
    pub taken: bool,
}

/// One publish of a letter. With at-least-once there is one for each target, and a last one to none.
#[derive(Debug)]
enum Flight {
    To(Letter, QueueId),
    Last(Letter),
}

impl Forwarder {
    /// The serial that no connection has.
    pub const SERIAL: u64 = 0;

    pub fn new(shard: ShardId) -> Self {
        Self {
            client: ConnectionId { shard, serial: Self::SERIAL }.into(),
            receipts: Receipts::default(),
            flights: VecDeque::new(),
            in_flight_bytes: 0,
            reached: HashMap::default(),
            was_refused: false,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.flights.is_empty()
    }

    pub fn has_results(&self) -> bool {
        self.in_flight_bytes <= CREDIT_BYTES && self.receipts.has_verdict()
    }

    pub fn forward(&mut self, source: &QueueDef, seq: Seq, reason: Reason, stored: &[u8], context: &mut Context) {
        let mut letter = Letter { source: source.queue, seq, reason, taken: false };
        let mut scratch = Vec::new();
        let Some(route) = &source.settings.dead_letter else { return self.finish(letter) };
        let (message, history) = match source.settings.kind {
            QueueKind::Delay => (release(Message::read(stored), &mut scratch), History::default()),
            _ => Death { queue: &source.name, reason, time: context.now, route }
                .apply(Message::read(stored), &mut scratch),
        };
        let properties = message.decoded_properties();
        let vhost = context.catalog.vhost(&source.vhost);
        let exchange = vhost.and_then(|vhost| vhost.exchange(&route.exchange));
        let (Some(vhost), Some(exchange), Ok(keys), Ok(meta)) =
            (vhost, exchange, message.routing_keys(&properties), message.meta(&properties))
        else {
            return self.finish(letter);
        };

        vhost.route(exchange, &keys, &properties, &mut context.routes);
        let cycle: Vec<_> = history.cycle_queues().filter_map(|name| Some(vhost.queue(name)?.queue)).collect();
        let mut targets: Vec<_> = context.routes.queues().iter().copied().filter(|to| !cycle.contains(to)).collect();
        letter.taken = !targets.is_empty();
        if !letter.taken {
            exchange.meters.add(Counter::UnroutableDropped, 1);
            exchange.unroutable_keys.note(message.routing_key);
        }
        if let Some(reached) = self.reached.get(&source.queue.id).and_then(|letters| letters.get(&seq)) {
            targets.retain(|to| !reached.contains(&to.id));
        }

        let mut send = |queues: &[QueueRef], flight| {
            let sent = context.outbox.publish(self.client, &message, meta, queues, self.receipts.next_number());
            self.in_flight_bytes += sent.cost_bytes;
            self.receipts.issue(sent.log_count);
            self.flights.push_back(flight);
        };
        if route.at_least_once && targets.len() > 1 {
            targets.drain(..).for_each(|to| send(&[to], Flight::To(letter, to.id)));
        }
        send(&targets, Flight::Last(letter));
    }

    pub fn handle_event(&mut self, event: Event) {
        match event {
            Event::Confirmed { first, count, accepted } => self.receipts.answer(first, count, accepted),
            Event::Credit { bytes } => self.in_flight_bytes -= bytes,
            _ => {}
        }
    }

    /// The letters whose targets have all answered.
    pub fn take_results(&mut self) -> Vec<Letter> {
        let mut results = Vec::new();
        while self.has_results()
            && let Some(verdict) = self.receipts.pop_verdict()
        {
            for flight in self.flights.drain(..verdict.count as usize) {
                self.was_refused |= !verdict.accepted;
                match flight {
                    Flight::To(Letter { source, seq, .. }, target) if verdict.accepted => {
                        self.reached.entry(source.id).or_default().entry(seq).or_default().push(target);
                    }
                    Flight::To(..) => {}
                    Flight::Last(mut letter) => {
                        letter.taken &= !std::mem::take(&mut self.was_refused);
                        if let Some(letters) = self.reached.get_mut(&letter.source.id).filter(|_| letter.taken) {
                            letters.remove(&letter.seq);
                        }
                        results.push(letter);
                    }
                }
            }
        }
        results
    }

    pub fn forget_queue(&mut self, source: QueueId) {
        self.reached.remove(&source);
    }

    /// Ends a letter that has nowhere to go. Its result comes in turn with the others.
    fn finish(&mut self, letter: Letter) {
        self.receipts.issue(0);
        self.flights.push_back(Flight::Last(letter));
    }
}

/// A delayed message as it leaves. A negative `x-delay` says that it has waited, as with RabbitMQ's plugin.
fn release<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let delay_ms = delay_of(&message.decoded_properties()).unwrap_or_default().as_millis() as i64;
    message.set_header("x-delay", i32::try_from(-delay_ms).map_or(Value::I64(-delay_ms), Value::I32), scratch);
    message
}
