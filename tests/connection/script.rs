//! One connection on a virtual clock. The test plays its client, its socket and its queues.

use std::sync::Arc;
use std::time::Duration;

use lepus::base::{BootEpoch, ClientAddress, ConnectionId, Now, QueueId, Seq, ShardId};
use lepus::catalog::{self, Catalog, Command, Defaults};
use lepus::client::{Peer, Server, ShardContext};
use lepus::config::Config;
use lepus::message::{Delivery, Event, Message, QueueRequest, Reply, Request, Table, Value};
use lepus::net::{CloseReason, Protocol};
use lepus::protocols::amqp091::Connection;
use lepus::protocols::amqp091::codec::{
    Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode, write_content, write_heartbeat,
};

const NO_PROPERTIES: &[u8] = &[0, 0];
const FRAME_MAX: u32 = 4096;

/// Each action runs one turn of a shard. The `take_*` methods return what the connection has
/// produced since they were last called. Those that look at frames all empty the same output.
pub struct Script {
    pub connection: Connection,
    pub context: ShardContext,
    /// Whether the socket takes output.
    pub is_writable: bool,
    output: Vec<u8>,
    requests: Vec<SentRequest>,
    published: Vec<Published>,
}

/// What the client asks for in its handshake.
#[derive(Default)]
pub struct ClientOptions {
    pub heartbeat_seconds: u16,
    pub consumer_cancel_notify: bool,
}

/// A request that the connection has sent to a queue.
#[derive(Clone, Copy, Debug)]
pub struct SentRequest {
    pub from: ClientAddress,
    pub queue: QueueId,
    pub request: QueueRequest,
}

#[derive(Debug)]
pub struct Published {
    pub from: ClientAddress,
    pub queues: Vec<QueueId>,
    pub body: String,
}

impl Script {
    /// A connection whose client has sent nothing yet, on a broker with the queues `a` and `b`.
    pub fn connect() -> Self {
        let config = Config::default();
        let mut catalog = Catalog::new(BootEpoch(1), 1, Defaults::default());
        let seed = lepus::definitions::boot_command(&config, &catalog, true).unwrap();
        catalog
            .apply(&seed, &mut catalog::CatalogEffects::default())
            .unwrap();
        let server = Server::new(&config).into();
        let context = ShardContext::new(server, catalog.into(), Now::from_millis(1 << 40), 1);
        let address = ([127, 0, 0, 1], 5672).into();
        let peer = Peer {
            remote: address,
            local: address,
            tls: None,
        };
        let id = ConnectionId {
            shard: ShardId(0),
            serial: 1,
        };
        let mut script = Self {
            connection: Connection::new(id, peer, &context),
            context,
            is_writable: true,
            output: Vec::new(),
            requests: Vec::new(),
            published: Vec::new(),
        };
        script.declare("a", "classic");
        script.declare("b", "classic");
        script
    }

    /// An open connection without heartbeats, with channels 1 and 2.
    pub fn new() -> Self {
        Self::open(ClientOptions::default())
    }

    /// An open connection with channels 1 and 2.
    pub fn open(options: ClientOptions) -> Self {
        let mut script = Self::connect();
        script.feed(PROTOCOL_HEADER);
        let cancel_notify = Value::Bool(options.consumer_cancel_notify);
        let capabilities = Table::from([("consumer_cancel_notify", cancel_notify)]);
        let properties = Table::from([("capabilities", Value::Table(capabilities))]).encoded();
        let start_ok = Method::ConnectionStartOk {
            client_properties: properties.view(),
            mechanism: "PLAIN",
            response: b"\0guest\0guest",
            locale: "",
        };
        script.send(0, start_ok);
        script.send(
            0,
            Method::ConnectionTuneOk {
                channel_max: 8,
                frame_max: FRAME_MAX,
                heartbeat: options.heartbeat_seconds,
            },
        );
        script.send(0, Method::ConnectionOpen { virtual_host: "/" });
        script.send(1, Method::ChannelOpen);
        script.send(2, Method::ChannelOpen);
        assert_eq!(
            script.take_methods().last(),
            Some(&MethodId::CHANNEL_OPEN_OK)
        );
        script
    }

    /// Changes the catalog without telling the connection.
    pub fn apply(&mut self, command: Command) {
        let catalog = Arc::make_mut(&mut self.context.catalog);
        catalog
            .apply(&command, &mut catalog::CatalogEffects::default())
            .unwrap();
    }

    pub fn declare(&mut self, name: &str, kind: &str) {
        self.apply(Command::DeclareQueue {
            vhost: "/".into(),
            name: name.into(),
            durable: true,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments: Table::from([("x-queue-type", kind.into())]),
        });
    }

    pub fn queue(&self, name: &str) -> QueueId {
        let vhost = self.context.catalog.vhost("/").unwrap();
        vhost.queue(name).unwrap().queue.id
    }

    pub fn send(&mut self, channel: u16, method: Method) {
        let mut bytes = Vec::new();
        method.write(channel, &mut bytes);
        self.feed(&bytes);
    }

    pub fn send_heartbeat(&mut self) {
        let mut bytes = Vec::new();
        write_heartbeat(&mut bytes);
        self.feed(&bytes);
    }

    /// Publishes a mandatory message through the default exchange.
    pub fn publish(&mut self, channel: u16, queue: &str, body: &str) {
        let mut bytes = Vec::new();
        let method = Method::BasicPublish {
            exchange: "",
            routing_key: queue.as_bytes(),
            mandatory: true,
            immediate: false,
        };
        method.write(channel, &mut bytes);
        write_content(
            channel,
            NO_PROPERTIES,
            body.as_bytes(),
            FRAME_MAX,
            &mut bytes,
        );
        self.feed(&bytes);
    }

    /// Subscribes on channel 1, and returns the consumer's address.
    pub fn consume(&mut self, queue: &str, no_ack: bool) -> ClientAddress {
        self.consume_as(queue, b"", no_ack)
    }

    pub fn consume_as(&mut self, queue: &str, consumer_tag: &[u8], no_ack: bool) -> ClientAddress {
        let arguments = Table::default().encoded();
        let method = Method::BasicConsume {
            queue,
            consumer_tag,
            no_local: false,
            no_ack,
            exclusive: false,
            nowait: true,
            arguments: arguments.view(),
        };
        self.send(1, method);
        let consumer = self.take_requests()[0].from;
        self.send_event(consumer, Event::Reply(Reply::Done));
        consumer
    }

    pub fn send_event(&mut self, to: ClientAddress, event: Event) {
        self.context.outbox.send_event(to, event);
        self.run();
    }

    pub fn deliver(&mut self, to: ClientAddress, body: &str) {
        self.deliver_batch(to, &[body]);
    }

    /// Delivers several messages in one batch of events.
    pub fn deliver_batch(&mut self, to: ClientAddress, bodies: &[&str]) {
        for body in bodies {
            self.queue_message(to, body, Event::Deliver);
        }
        self.run();
    }

    /// Answers each release among `requests`, as its queue would.
    pub fn answer_releases(&mut self, requests: &[SentRequest]) {
        for sent in requests {
            if matches!(sent.request, QueueRequest::Release(_)) {
                self.send_event(sent.from, Event::Reply(Reply::Released));
            }
        }
    }

    pub fn answer_get(&mut self, to: ClientAddress, body: &str) {
        self.queue_message(to, body, |delivery| Event::GetOk(delivery, 0));
        self.run();
    }

    pub fn set_lease(&mut self, has_lease: bool) {
        self.context.has_lease = has_lease;
        self.run();
    }

    pub fn hang_up(&mut self) {
        self.connection.handle_eof(&self.context);
        self.run();
    }

    /// Closes the connection from the broker's side.
    pub fn close(&mut self, reason: CloseReason) {
        self.connection.close(reason, &mut self.context);
        self.run();
    }

    pub fn is_finished(&self) -> bool {
        self.connection.status().is_finished
    }

    /// Lets time pass, and stops at each timeout that the connection asks for.
    pub fn wait(&mut self, seconds: u64) {
        let end = self.context.now.steady + Duration::from_secs(seconds);
        while let Some(timeout) = self.connection.poll_timeout()
            && timeout <= end
            && !self.is_finished()
        {
            self.context.now = self.context.now + timeout.since(self.context.now.steady);
            self.connection.handle_timeout(&mut self.context);
            self.run();
        }
        self.context.now = self.context.now + end.since(self.context.now.steady);
    }

    pub fn take_requests(&mut self) -> Vec<SentRequest> {
        std::mem::take(&mut self.requests)
    }

    pub fn take_published(&mut self) -> Vec<Published> {
        std::mem::take(&mut self.published)
    }

    pub fn take_published_bodies(&mut self) -> Vec<String> {
        self.take_published()
            .into_iter()
            .map(|message| message.body)
            .collect()
    }

    pub fn take_methods(&mut self) -> Vec<MethodId> {
        let payloads = self.take_payloads(FrameKind::Method);
        payloads
            .iter()
            .filter_map(|payload| MethodId::peek(payload))
            .collect()
    }

    /// The channel and the code of each close that was sent. Channel 0 is the whole connection.
    pub fn take_closes(&mut self) -> Vec<(u16, ReplyCode)> {
        let mut closes = Vec::new();
        for (channel, payload) in self.take_frames(FrameKind::Method) {
            if let Method::ConnectionClose { reply_code, .. }
            | Method::ChannelClose { reply_code, .. } = Method::parse(&payload).unwrap()
            {
                closes.push((channel, ReplyCode::from_number(reply_code).unwrap()));
            }
        }
        closes
    }

    pub fn take_heartbeat_count(&mut self) -> usize {
        self.take_frames(FrameKind::Heartbeat).len()
    }

    pub fn take_payloads(&mut self, kind: FrameKind) -> Vec<Vec<u8>> {
        let frames = self.take_frames(kind);
        frames.into_iter().map(|(_, payload)| payload).collect()
    }

    /// The channel and the payload of each frame of this kind. Other frames are discarded.
    fn take_frames(&mut self, kind: FrameKind) -> Vec<(u16, Vec<u8>)> {
        let output = std::mem::take(&mut self.output);
        let mut rest = &output[..];
        let mut frames = Vec::new();
        while let Some((frame, used)) = Frame::parse(rest, FRAME_MAX).unwrap() {
            if frame.kind == kind {
                frames.push((frame.channel, frame.payload.to_vec()));
            }
            rest = &rest[used..];
        }
        frames
    }

    /// Lets the socket take at most this much of the output.
    pub fn write(&mut self, max_bytes: usize) {
        let output = self.connection.poll_transmit();
        let taken = output.len().min(max_bytes);
        self.output.extend(&output[..taken]);
        self.connection.handle_written(taken, &mut self.context);
    }

    fn queue_message(
        &mut self,
        to: ClientAddress,
        body: &str,
        event: impl FnOnce(Delivery) -> Event,
    ) {
        let message = Message {
            properties: NO_PROPERTIES,
            body: body.as_bytes(),
            ..Message::default()
        };
        self.context.outbox.deliver(to, |bytes| {
            let message_bytes = message.write(bytes);
            event(Delivery {
                seq: Seq(7),
                message_bytes,
                weight_bytes: message_bytes,
                redelivered: false,
            })
        });
    }

    pub fn feed(&mut self, bytes: &[u8]) {
        self.connection.handle_input(bytes, &mut self.context);
        self.run();
    }

    /// One turn of a shard.
    pub fn run(&mut self) {
        let batches: Vec<_> = self.context.outbox.take_events().collect();
        for (_, events) in batches {
            for run in events.runs() {
                self.connection.handle_events(run, &mut self.context);
            }
        }
        self.connection.advance(&mut self.context);
        self.context.routing_budget.renew();
        while self.is_writable && !self.connection.poll_transmit().is_empty() {
            self.write(usize::MAX);
        }
        for (_, requests) in self.context.outbox.take_requests() {
            for (from, request) in requests.iter() {
                match request {
                    Request::Queue(queue, request) => self.requests.push(SentRequest {
                        from,
                        queue,
                        request,
                    }),
                    Request::Publish(run) => {
                        for (_, message) in run.messages.iter() {
                            self.published.push(Published {
                                from,
                                queues: run.targets.to_vec(),
                                body: String::from_utf8_lossy(Message::read(message).body).into(),
                            });
                        }
                    }
                }
            }
        }
    }
}

pub fn requests_from(requests: &[SentRequest], from: ClientAddress) -> Vec<QueueRequest> {
    requests
        .iter()
        .filter(|sent| sent.from == from)
        .map(|sent| sent.request)
        .collect()
}

pub fn get(queue: &str, no_ack: bool) -> Method<'_> {
    Method::BasicGet { queue, no_ack }
}

pub fn ack(delivery_tag: u64) -> Method<'static> {
    Method::BasicAck {
        delivery_tag,
        multiple: false,
    }
}

pub const CHANNEL_CLOSE: Method = Method::ChannelClose {
    reply_code: 200,
    reply_text: "",
    class_id: 0,
    method_id: 0,
};
pub const CONNECTION_CLOSE: Method = Method::ConnectionClose {
    reply_code: 200,
    reply_text: "",
    class_id: 0,
    method_id: 0,
};
