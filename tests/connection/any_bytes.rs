//! Feeds any bytes to a connection that has a real catalog and real queues behind it, all in memory.
//!
//! Nothing may panic, the output must be whole frames, and once the client has gone no queue may still count on it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use lepus::base::{BootEpoch, ConnectionId, Now, QueueId, Seq, ShardId};
use lepus::catalog::{self, Catalog, Change, Command, Defaults, QueueDef};
use lepus::client::{Peer, Server, ShardContext};
use lepus::config::Config;
use lepus::message::{Delivery, Event, Request, Table, TableView, Value};
use lepus::net::Protocol;
use lepus::protocols::amqp091::Connection;
use lepus::protocols::amqp091::codec::{Frame, Method, PROTOCOL_HEADER};
use lepus::queues::engine::{
    DeadLetterResult, DeadMessage, Effect, Effects, Queue, Stored, WorkBudget,
};

/// A catalog with the default user and vhost.
static SEEDED: LazyLock<(Config, Catalog)> = LazyLock::new(|| {
    let (config, mut catalog) = (
        Config::default(),
        Catalog::new(BootEpoch(1), 1, Defaults::default()),
    );
    let seed = lepus::definitions::boot_command(&config, &catalog, true).unwrap();
    catalog
        .apply(&seed, &mut catalog::Effects::default())
        .unwrap();
    (config, catalog)
});

struct Hosted {
    queue: Queue,
    def: Arc<QueueDef>,
    effects: Effects,
    bodies: HashMap<Seq, Vec<u8>>,
}

struct World {
    connection: Connection,
    context: ShardContext,
    queues: BTreeMap<QueueId, Hosted>,
    output: Vec<u8>,
}

/// The first byte of `input` says whether a good handshake comes first, and the second how it is cut into reads.
/// Returns all that the broker wrote.
pub fn converse(input: &[u8]) -> Vec<u8> {
    let [mode, cut, bytes @ ..] = input else {
        return Vec::new();
    };
    let mut world = World::new();
    if mode % 8 != 0 {
        world.feed(&handshake(mode & 8 != 0));
    }
    for chunk in bytes.chunks(if *cut == 0 { usize::MAX } else { (*cut).into() }) {
        world.feed(chunk);
        world.wait(Duration::from_millis(u64::from(mode >> 4) * 10));
    }
    world.connection.handle_eof(&world.context);
    world.settle();
    world.wait(Duration::from_secs(60));

    assert!(world.connection.status().is_finished);
    for Hosted { def, .. } in world.queues.values() {
        assert_eq!(
            (
                def.owner,
                def.metrics.consumers.get(),
                def.metrics.unacked.get()
            ),
            (None, 0, 0)
        );
    }
    let mut frames = world
        .output
        .strip_prefix(PROTOCOL_HEADER)
        .unwrap_or(&world.output);
    while !frames.is_empty() {
        frames = &frames[Frame::parse(frames, 0).unwrap().expect("a whole frame").1..];
    }
    world.output
}

fn handshake(hears_cancels: bool) -> Vec<u8> {
    let capabilities = Table::from([("consumer_cancel_notify", Value::Bool(hears_cancels))]);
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
            self.settle();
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
        self.settle();
    }

    /// Does a shard's and the catalog's work until none is left.
    fn settle(&mut self) {
        loop {
            self.serve_requests();
            self.queues
                .values_mut()
                .for_each(|hosted| hosted.flush(&mut self.context));
            self.serve_commands();
            for (_, events) in self.context.outbox.take_events().collect::<Vec<_>>() {
                for run in events.runs() {
                    self.connection.handle_events(run, &mut self.context);
                }
            }
            self.connection.advance(&mut self.context);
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
            for (from, request, payload) in requests.iter() {
                match request {
                    Request::Queue(id, op) => match self.queues.get_mut(&id) {
                        Some(hosted) => hosted.queue.handle(from, op, *now, &mut hosted.effects),
                        None => op
                            .reply_if_gone()
                            .into_iter()
                            .for_each(|answer| outbox.send_event(from, answer)),
                    },
                    Request::Publish(publish) => {
                        let mut accepted = true;
                        for (_, hosted) in self
                            .queues
                            .iter_mut()
                            .filter(|(id, _)| payload.targets.contains(id))
                        {
                            let admission =
                                hosted
                                    .queue
                                    .enqueue(publish.meta, *now, &mut hosted.effects);
                            hosted
                                .bodies
                                .extend(admission.seq.map(|seq| (seq, payload.message.to_vec())));
                            accepted &= admission.accepted;
                        }
                        if let Some(publish_seq) = publish.publish_seq {
                            outbox.send_event(
                                from,
                                Event::Confirmed {
                                    first: publish_seq.get(),
                                    count: 1,
                                    accepted,
                                },
                            );
                        }
                        outbox.send_event(
                            from,
                            Event::Credit {
                                bytes: publish.cost_bytes(),
                            },
                        );
                    }
                }
            }
        }
    }

    fn serve_commands(&mut self) {
        for (asker, command) in std::mem::take(&mut self.context.commands) {
            let mut effects = catalog::Effects::default();
            let outcome = Arc::make_mut(&mut self.context.catalog).apply(&command, &mut effects);
            for change in effects.changes {
                match change {
                    Change::QueueCreated(def) => {
                        let queue = Queue::new(
                            def.settings.clone(),
                            Stored::default(),
                            Seq(0),
                            self.context.now,
                        );
                        self.queues.insert(
                            def.queue.id,
                            Hosted {
                                queue,
                                def,
                                effects: Effects::new(),
                                bodies: HashMap::new(),
                            },
                        );
                    }
                    Change::QueueDeleted(def) => {
                        let Hosted {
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
            if let Some(to) = asker {
                self.connection
                    .handle_completion(to.channel, outcome.map(drop), &mut self.context);
            }
        }
    }
}

impl Hosted {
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
                    let (seq, weight_bytes, redelivered) =
                        (dispatch.seq, dispatch.weight_bytes, dispatch.redelivered);
                    bytes.extend(&self.bodies[&seq]);
                    let delivery = Delivery {
                        seq,
                        message_bytes: self.bodies[&seq].len() as u32,
                        weight_bytes,
                        redelivered,
                    };
                    dispatch
                        .remaining
                        .map_or(Event::Deliver(delivery), |remaining| {
                            Event::GetOk(delivery, remaining)
                        })
                }),
                Effect::Remove(seq) => assert!(self.bodies.remove(&seq).is_some()),
                Effect::SaveDeliveryState(..) | Effect::Drained => {}
                Effect::Notify(to, event) | Effect::NotifyWhenSynced(to, event) => {
                    context.outbox.send_event(to, event)
                }
                Effect::Delete => {
                    let (vhost, name) = (self.def.vhost.clone(), self.def.name.clone());
                    context.commands.push((
                        None,
                        Command::DeleteQueue {
                            vhost,
                            name,
                            id: self.def.queue.id,
                        },
                    ));
                }
            }
        }
        self.queue.report(&self.def.metrics, &context.counters);
    }
}
