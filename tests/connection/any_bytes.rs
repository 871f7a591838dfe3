//! Feeds any bytes to a connection with a real catalog and real queues behind it, all in memory.
//!
//! Nothing may panic, and the output must be whole frames. Once the client has gone, no queue may
//! still have it as an owner or a consumer.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use lepus::base::{BootEpoch, ConnectionId, Now, QueueId, Seq, ShardId};
use lepus::catalog::{self, Catalog, CatalogChange, Command, Defaults, QueueDef};
use lepus::client::{Peer, Server, ShardContext};
use lepus::config::Config;
use lepus::message::{Delivery, Event, Request, Table, TableView, Value};
use lepus::net::Protocol;
use lepus::protocols::amqp091::Connection;
use lepus::protocols::amqp091::codec::{Frame, Method, PROTOCOL_HEADER};
use lepus::queues::Submission;
use lepus::queues::engine::{
    DeadLetterResult, DeadMessage, Effect, Effects, Queue, Stored, WorkBudget,
};

/// A catalog with the default user and vhost.
static SEEDED: LazyLock<(Config, Catalog)> = LazyLock::new(|| {
    let config = Config::default();
    let mut catalog = Catalog::new(BootEpoch(1), 1, Defaults::default());
    let seed = lepus::definitions::boot_command(&config, &catalog, true).unwrap();
    catalog
        .apply(&seed, &mut catalog::CatalogEffects::default())
        .unwrap();
    (config, catalog)
});

/// A queue, with a map in place of its store.
struct TestQueue {
    queue: Queue,
    def: Arc<QueueDef>,
    effects: Effects,
    bodies: HashMap<Seq, Vec<u8>>,
}

struct World {
    connection: Connection,
    context: ShardContext,
    queues: BTreeMap<QueueId, TestQueue>,
    output: Vec<u8>,
}

/// Sends `input` as a client would, and returns all that the broker wrote.
///
/// The first two bytes are not sent, but say how to send the rest:
///
/// - In the first, bits 0 to 2 ask for a good handshake beforehand unless all are clear. Bit 3
///   gives the client `consumer_cancel_notify`. Bits 4 to 7 are the time between reads, in 10 ms.
/// - The second is the size of each read, or 0 for a single read.
pub fn converse(input: &[u8]) -> Vec<u8> {
    let [mode, read_bytes, bytes @ ..] = input else {
        return Vec::new();
    };
    let mut world = World::new();
    if mode % 8 != 0 {
        world.feed(&handshake(mode & 8 != 0));
    }
    let read_bytes = match *read_bytes {
        0 => usize::MAX,
        count => usize::from(count),
    };
    for chunk in bytes.chunks(read_bytes) {
        world.feed(chunk);
        world.wait(Duration::from_millis(u64::from(mode >> 4) * 10));
    }
    world.connection.handle_eof(&world.context);
    world.run_until_idle();
    world.wait(Duration::from_secs(60));

    assert!(world.connection.status().is_finished);
    for TestQueue { def, .. } in world.queues.values() {
        assert_eq!(def.owner, None);
        assert_eq!(def.metrics.consumers.get(), 0);
        assert_eq!(def.metrics.unacked.get(), 0);
    }
    let mut frames = world
        .output
        .strip_prefix(PROTOCOL_HEADER)
        .unwrap_or(&world.output);
    while !frames.is_empty() {
        let (_, used) = Frame::parse(frames, 0).unwrap().expect("a whole frame");
        frames = &frames[used..];
    }
    world.output
}

fn handshake(consumer_cancel_notify: bool) -> Vec<u8> {
    let capabilities = Table::from([(
        "consumer_cancel_notify",
        Value::Bool(consumer_cancel_notify),
    )]);
    let properties = Table::from([("capabilities", Value::Table(capabilities))]).encoded();
    let client_properties: TableView = properties.view();
    let mut bytes = PROTOCOL_HEADER.to_vec();
    for method in [
        Method::ConnectionStartOk {
            client_properties,
            mechanism: "PLAIN",
            response: b"\0guest\0guest",
            locale: "",
        },
        Method::ConnectionTuneOk {
            channel_max: 8,
            frame_max: 4096,
            heartbeat: 1,
        },
        Method::ConnectionOpen { virtual_host: "/" },
    ] {
        method.write(0, &mut bytes);
    }
    bytes
}

impl World {
    fn new() -> Self {
        let (config, catalog) = &*SEEDED;
        let context = ShardContext::new(
            Server::new(config).into(),
            catalog.clone().into(),
            Now::from_millis(1 << 40),
            1,
        );
        let address = ([127, 0, 0, 1], 5672).into();
        let peer = Peer {
            remote: address,
            local: address,
            tls: None,
        };
        let connection = Connection::new(
            ConnectionId {
                shard: ShardId(0),
                serial: 1,
            },
            peer,
            &context,
        );
        Self {
            connection,
            context,
            queues: BTreeMap::new(),
            output: Vec::new(),
        }
    }

    fn feed(&mut self, bytes: &[u8]) {
        if self.connection.status().wants_input {
            self.connection.handle_input(bytes, &mut self.context);
            self.run_until_idle();
        }
    }

    fn wait(&mut self, time: Duration) {
        self.context.now = self.context.now + time;
        if self
            .connection
            .poll_timeout()
            .is_some_and(|timeout| timeout <= self.context.now.steady)
        {
            self.connection.handle_timeout(&mut self.context);
        }
        self.run_until_idle();
    }

    /// Does a shard's and the catalog's work until none is left.
    fn run_until_idle(&mut self) {
        loop {
            self.serve_requests();
            for entry in self.queues.values_mut() {
                entry.flush(&mut self.context);
            }
            self.serve_commands();
            for (_, events) in self.context.outbox.take_events().collect::<Vec<_>>() {
                for run in events.runs() {
                    self.connection.handle_events(run, &mut self.context);
                }
            }
            self.connection.advance(&mut self.context);
            self.context.routing_budget.renew();
            let written = self.connection.poll_transmit().len();
            self.output.extend(self.connection.poll_transmit());
            if written > 0 {
                self.connection.handle_written(written, &mut self.context);
            }
            if self.context.outbox.is_empty()
                && self.context.commands.is_empty()
                && !self.connection.status().can_advance
            {
                return;
            }
        }
    }

    fn serve_requests(&mut self) {
        let ShardContext { now, outbox, .. } = &mut self.context;
        for (_, requests) in outbox.take_requests().collect::<Vec<_>>() {
            for (from, request) in requests.iter() {
                match request {
                    Request::Queue(id, request) => match self.queues.get_mut(&id) {
                        Some(entry) => entry.queue.handle(from, request, *now, &mut entry.effects),
                        None => {
                            if let Some(reply) = request.reply_if_gone() {
                                outbox.send_event(from, reply);
                            }
                        }
                    },
                    Request::Publish(run) => {
                        for (index, (meta, message)) in (0..).zip(run.messages.iter()) {
                            let mut accepted = true;
                            for (_, entry) in self
                                .queues
                                .iter_mut()
                                .filter(|(id, _)| run.targets.contains(id))
                            {
                                let admission = entry.queue.enqueue(meta, *now, &mut entry.effects);
                                if let Some(seq) = admission.seq {
                                    entry.bodies.insert(seq, message.to_vec());
                                }
                                accepted &= admission.accepted;
                            }
                            if let Some(first) = run.first_confirm_number {
                                outbox.send_event(
                                    from,
                                    Event::Confirmed {
                                        first: first.get() + index,
                                        count: 1,
                                        accepted,
                                    },
                                );
                            }
                        }
                        outbox.send_event(
                            from,
                            Event::Credit {
                                bytes: run.cost_bytes(),
                            },
                        );
                    }
                }
            }
        }
    }

    fn serve_commands(&mut self) {
        for Submission { command, sender } in std::mem::take(&mut self.context.commands) {
            let reply_to = sender.map(|(channel, _)| channel);
            let mut effects = catalog::CatalogEffects::default();
            let result = Arc::make_mut(&mut self.context.catalog).apply(&command, &mut effects);
            for change in effects.changes {
                match change {
                    CatalogChange::QueueCreated(def) => {
                        let queue = Queue::new(
                            def.settings.clone(),
                            Stored::default(),
                            Seq(0),
                            self.context.now,
                        );
                        self.queues.insert(
                            def.queue.id,
                            TestQueue {
                                queue,
                                def,
                                effects: Effects::new(),
                                bodies: HashMap::new(),
                            },
                        );
                    }
                    CatalogChange::QueueDeleted(def) => {
                        let TestQueue {
                            mut queue,
                            mut effects,
                            ..
                        } = self.queues.remove(&def.queue.id).unwrap();
                        queue.close(self.context.now, &mut effects);
                        for effect in effects {
                            if let Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) =
                                effect
                            {
                                self.context.outbox.send_event(to, event);
                            }
                        }
                    }
                    _ => {}
                }
            }
            if let Some(to) = reply_to {
                self.connection.handle_command_result(
                    to.channel,
                    result.map(drop),
                    &mut self.context,
                );
            }
        }
    }
}

impl TestQueue {
    fn flush(&mut self, context: &mut ShardContext) {
        self.queue
            .advance(context.now, &mut WorkBudget::for_turn(), &mut self.effects);
        while let Some(DeadMessage { seq, reason, .. }) = self.queue.next_dead_letter() {
            self.queue.mark_dead_letter_sent();
            self.queue.handle_dead_letter_result(
                seq,
                reason,
                DeadLetterResult::Finished,
                context.now,
                &mut self.effects,
            );
        }
        while let Some(effect) = self.effects.pop_front() {
            match effect {
                Effect::Deliver(dispatch) => context.outbox.deliver(dispatch.to, |bytes| {
                    let body = &self.bodies[&dispatch.seq];
                    bytes.extend(body);
                    let delivery = Delivery {
                        seq: dispatch.seq,
                        message_bytes: body.len() as u32,
                        weight_bytes: dispatch.weight_bytes,
                        redelivered: dispatch.redelivered,
                    };
                    match dispatch.remaining {
                        Some(remaining) => Event::GetOk(delivery, remaining),
                        None => Event::Deliver(delivery),
                    }
                }),
                Effect::Remove(seq) => assert!(self.bodies.remove(&seq).is_some()),
                Effect::RemoveRange { first, end } => {
                    for seq in first.0..end.0 {
                        assert!(self.bodies.remove(&Seq(seq)).is_some());
                    }
                }
                Effect::SaveDeliveryState(..) | Effect::SyncDepartures(_) | Effect::Drained => {}
                Effect::SendScanned { .. } | Effect::MakeDurable(_) => {
                    unreachable!("only an operator asks for these")
                }
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    context.outbox.send_event(to, event)
                }
                Effect::Delete => {
                    let delete = Command::DeleteQueue {
                        vhost: self.def.vhost.clone(),
                        name: self.def.name.clone(),
                        id: self.def.queue.id,
                    };
                    context.commands.push(Submission {
                        command: delete,
                        sender: None,
                    });
                }
            }
        }
        self.queue.report(&self.def.metrics, &context.counters);
    }
}
