//! Publishes a shard's dead letters and delayed messages, like a client that waits for its confirms. A queue keeps each
//! one until it is told the result.

use std::collections::VecDeque;

use foldhash::HashMap;

use crate::amqp::Value;
use crate::catalog::{QueueDef, delay_of};
use crate::connection::Context;
use crate::message::{
    Client, ConnectionId, ConsumerId, Counter, Event, Message, Now, QueueId, QueueKind, QueueRef,
    Receipts, Sent, Seq, ShardId,
};
use crate::queue::{Death, Effects, History, Queue, Reason};

/// While its publishes cost more than this, the forwarder reports no results, and so the queues send it no more.
const CREDIT_BYTES: u64 = 1 << 20;

#[derive(Debug)]
pub struct Forwarder {
    connection: ConnectionId,
    /// By the consumer serial that each goes by. There is one for each queue that has letters under way.
    lanes: HashMap<u32, Lane>,
    serials: HashMap<QueueId, u32>,
    last_serial: u32,
    /// The lanes that may have results.
    answered: Vec<u32>,
    in_flight_bytes: u64,
    /// The targets that have taken a dead letter which others refused. They are not sent it again.
    reached: HashMap<QueueId, HashMap<Seq, Vec<QueueId>>>,
}

/// One queue's letters. Their results come in order, so a target that does not answer holds up this queue and no other.
#[derive(Debug, Default)]
struct Lane {
    receipts: Receipts,
    /// One for each receipt.
    flights: VecDeque<Flight>,
    /// The worst that has befallen the letter which is part-way through its results.
    fate: Fate,
}

/// One dead letter, or delayed message, and what has become of it.
#[derive(Clone, Copy, Debug)]
pub struct Letter {
    pub source: QueueRef,
    seq: Seq,
    reason: Reason,
    fate: Fate,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Fate {
    #[default]
    Taken,
    /// It has no target, or one refused it.
    Refused,
    /// A target's node is down.
    Stranded,
}

/// One publish of a letter. Where it may be sent again there is one for each target, and a last one to none.
#[derive(Debug)]
struct Flight {
    letter: Letter,
    /// `None` for the letter's last.
    target: Option<QueueId>,
    is_at_least_once: bool,
}

impl Letter {
    /// Tells the queue that it came from.
    pub fn report(self, queue: &mut Queue, now: Now, effects: &mut Effects) {
        match self.fate {
            Fate::Stranded => queue.postpone_forward(self.seq, self.reason, now, effects),
            fate => {
                queue.handle_forwarded(self.seq, self.reason, fate == Fate::Taken, now, effects)
            }
        }
    }
}

impl Forwarder {
    /// The serial that no connection has.
    pub const SERIAL: u64 = 0;

    pub fn new(shard: ShardId) -> Self {
        let (lanes, serials, answered, reached) = Default::default();
        let connection = ConnectionId {
            shard,
            serial: Self::SERIAL,
        };
        Self {
            connection,
            lanes,
            serials,
            last_serial: 0,
            answered,
            in_flight_bytes: 0,
            reached,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.lanes.is_empty()
    }

    pub fn has_results(&self) -> bool {
        self.in_flight_bytes <= CREDIT_BYTES && !self.answered.is_empty()
    }

    pub fn forward(
        &mut self,
        source: &QueueDef,
        seq: Seq,
        reason: Reason,
        stored: &[u8],
        context: &mut Context,
    ) {
        let mut letter = Letter {
            source: source.queue,
            seq,
            reason,
            fate: Fate::Taken,
        };
        let mut scratch = Vec::new();
        let Some(route) = &source.settings.dead_letter else {
            return self.finish(letter);
        };
        let (message, history) = match source.settings.kind {
            QueueKind::Delay => (
                release(Message::read(stored), &mut scratch),
                History::default(),
            ),
            _ => Death {
                queue: &source.name,
                reason,
                time: context.now.wall,
                route,
            }
            .apply(Message::read(stored), &mut scratch),
        };
        let properties = message.decoded_properties();
        let vhost = context.catalog.vhost(&source.vhost);
        let exchange = vhost.and_then(|vhost| vhost.exchange(&route.exchange));
        let (Some(vhost), Some(exchange), Ok(keys), Ok(meta)) = (
            vhost,
            exchange,
            message.routing_keys(&properties),
            message.meta(&properties),
        ) else {
            return self.finish(letter);
        };

        vhost.route(exchange, &keys, &properties, &mut context.routes);
        let cycle: Vec<_> = history
            .cycle_queues()
            .filter_map(|name| Some(vhost.queue(name)?.queue))
            .collect();
        let mut targets: Vec<_> = context
            .routes
            .queues()
            .iter()
            .copied()
            .filter(|to| !cycle.contains(to))
            .collect();
        if targets.is_empty() {
            letter.fate = Fate::Refused;
            exchange.meters.add(Counter::UnroutableDropped, 1);
            exchange.unroutable_keys.note(message.routing_key);
        }
        if let Some(reached) = self
            .reached
            .get(&source.queue.id)
            .and_then(|letters| letters.get(&seq))
        {
            targets.retain(|to| !reached.contains(&to.id));
        }

        let is_at_least_once = route.at_least_once;
        let may_be_resent = is_at_least_once || context.catalog.roster().is_some();
        let mut send = |queues: &[QueueRef], target| {
            self.launch(
                Flight {
                    letter,
                    target,
                    is_at_least_once,
                },
                |from, receipt| {
                    context
                        .outbox
                        .publish(from, &message, meta, queues, receipt)
                },
            );
        };
        if may_be_resent && targets.len() > 1 {
            targets.drain(..).for_each(|to| send(&[to], Some(to.id)));
        }
        send(&targets, None);
    }

    /// `serial` is that of the consumer that the event is for.
    pub fn handle_event(&mut self, serial: u32, event: Event) {
        match (event, self.lanes.get_mut(&serial)) {
            (Event::Credit { bytes }, _) => self.in_flight_bytes -= bytes,
            (
                Event::Confirmed {
                    first,
                    count,
                    accepted,
                },
                Some(lane),
            ) => {
                lane.receipts.answer(first, count, accepted);
                self.answered.push(serial);
            }
            (Event::Stranded { receipt }, Some(lane)) => {
                let place = lane.flights.len() - (lane.receipts.next_number() - receipt) as usize;
                lane.flights[place].letter.fate = Fate::Stranded;
            }
            _ => {}
        }
    }

    /// The letters whose targets have all answered.
    pub fn take_results(&mut self) -> Vec<Letter> {
        let mut results = Vec::new();
        while self.has_results()
            && let Some(serial) = self.answered.pop()
        {
            self.land(serial, &mut results);
        }
        results
    }

    pub fn forget_queue(&mut self, source: QueueId) {
        self.reached.remove(&source);
    }

    /// Ends a letter that has nowhere to go. Its result comes in turn with the others.
    fn finish(&mut self, letter: Letter) {
        let letter = Letter {
            fate: Fate::Refused,
            ..letter
        };
        self.launch(
            Flight {
                letter,
                target: None,
                is_at_least_once: true,
            },
            |_, _| Sent::default(),
        );
    }

    /// `publish` is given the sender and the receipt.
    fn launch(&mut self, flight: Flight, publish: impl FnOnce(Client, u64) -> Sent) {
        let serial = *self
            .serials
            .entry(flight.letter.source.id)
            .or_insert_with(|| {
                self.last_serial = self.last_serial.wrapping_add(1);
                while self.lanes.contains_key(&self.last_serial) {
                    self.last_serial = self.last_serial.wrapping_add(1);
                }
                self.last_serial
            });
        let lane = self.lanes.entry(serial).or_default();
        let from = Client {
            connection: self.connection,
            consumer: ConsumerId {
                serial,
                ..ConsumerId::default()
            },
        };
        let sent = publish(from, lane.receipts.next_number());
        self.in_flight_bytes += sent.cost_bytes;
        self.answered
            .extend((sent.log_count == 0).then_some(serial));
        lane.receipts.issue(sent.log_count);
        lane.flights.push_back(flight);
    }

    fn land(&mut self, serial: u32, results: &mut Vec<Letter>) {
        let Some(lane) = self.lanes.get_mut(&serial) else {
            return;
        };
        let source = lane.flights[0].letter.source.id;
        while let Some(verdict) = lane.receipts.pop_verdict() {
            for Flight {
                letter,
                target,
                is_at_least_once,
            } in lane.flights.drain(..verdict.count as usize)
            {
                lane.fate = lane.fate.max(letter.fate).max(if verdict.accepted {
                    Fate::Taken
                } else {
                    Fate::Refused
                });
                if let Some(target) = target {
                    let reached = self
                        .reached
                        .entry(source)
                        .or_default()
                        .entry(letter.seq)
                        .or_default();
                    reached.extend(verdict.accepted.then_some(target));
                    continue;
                }
                let fate = std::mem::take(&mut lane.fate);
                let is_over = fate == Fate::Taken || fate == Fate::Refused && !is_at_least_once;
                if let Some(letters) = self.reached.get_mut(&source).filter(|_| is_over) {
                    letters.remove(&letter.seq);
                    if letters.is_empty() {
                        self.reached.remove(&source);
                    }
                }
                results.push(Letter { fate, ..letter });
            }
        }
        if lane.flights.is_empty() {
            self.lanes.remove(&serial);
            self.serials.remove(&source);
        }
    }
}

/// A delayed message as it leaves. A negative `x-delay` says that it has waited, as with RabbitMQ's plugin.
fn release<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let delay_ms = delay_of(&message.decoded_properties())
        .unwrap_or_default()
        .as_millis() as i64;
    message.set_header(
        "x-delay",
        i32::try_from(-delay_ms).map_or(Value::I64(-delay_ms), Value::I32),
        scratch,
    );
    message
}
