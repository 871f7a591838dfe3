//! A small AMQP client on a simulated socket. Dropping it hangs up without a word.

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use lepus::base::ShardId;
use lepus::message::{Properties, Table, TableView, Value};
use lepus::protocols::amqp091::codec::{
    ContentHeader, Frame, FrameKind, Method, PROTOCOL_HEADER, write_content, write_heartbeat,
};
use lepus::shard::ShardMessage;

use super::Environment;
use crate::socket::{self, ClientSocket};

/// The longest that a client may be kept waiting once no fault gives cause for it.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const CHANNEL: u16 = 1;

pub const NOT_FOUND: u16 = 404;
const CONNECTION_FORCED: u16 = 320;
const PRECONDITION_FAILED: u16 = 406;
const RESOURCE_ERROR: u16 = 506;

#[derive(Debug)]
pub enum Failure {
    /// The node takes no connections, or the socket has closed.
    Lost,
    /// The broker closed the channel or the connection with this code.
    Closed(u16),
    OutOfPatience,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub enum Event {
    Deliver(Delivery),
    Return,
    Confirm {
        tag: u64,
        multiple: bool,
        is_ack: bool,
    },
    /// The broker has cancelled the consumer.
    Cancel,
}

#[derive(Debug)]
pub struct Delivery {
    pub tag: u64,
    pub is_redelivered: bool,
    pub properties: Vec<u8>,
    pub body: Vec<u8>,
}

/// The answer to a synchronous method.
#[derive(Debug)]
pub enum Reply {
    Ok,
    Declared {
        name: String,
        ready: u32,
        consumers: u32,
    },
    Purged,
    Got(Delivery),
}

/// A message whose content frames are still coming.
struct Incoming {
    method: Vec<u8>,
    properties: Vec<u8>,
    body_bytes: Option<usize>,
    body: Vec<u8>,
}

pub struct Connection {
    env: Rc<Environment>,
    pub node: usize,
    /// How long a call waits before the client gives up.
    pub patience: Duration,
    socket: ClientSocket,
    frame_max: u32,
    heartbeat: Option<Duration>,
    spoke_at: Duration,
    input: Vec<u8>,
    output: Vec<u8>,
    incoming: Option<Incoming>,
    replies: VecDeque<Reply>,
    events: VecDeque<Event>,
    closed_with: Option<u16>,
}

impl Connection {
    /// Logs in to `node`, and opens a channel.
    pub async fn open(env: &Rc<Environment>, node: usize) -> Result<Self> {
        let broker = env.endpoints.borrow()[node].broker.clone();
        let broker = broker.ok_or(Failure::Lost)?;
        let (socket, accepted) = socket::pair(env.pick(&[2 << 10, 32 << 10, 1 << 20]));
        let shard = ShardId(env.number(0..broker.inboxes.shard_count().into()) as u16);
        let mail = ShardMessage::Accepted(Box::new(accepted), None);
        broker.inboxes.inbox(shard).send(mail);
        drop(broker);

        let heartbeat_seconds = env.pick(&[0, 0, 4]);
        let mut connection = Self {
            env: env.clone(),
            node,
            patience: env.pick(&[8, 20, 600]) * Duration::from_secs(1),
            socket,
            frame_max: env.pick(&[8 << 10, 128 << 10]),
            heartbeat: (heartbeat_seconds > 0).then_some(Duration::from_secs(1)),
            spoke_at: env.now(),
            input: Vec::new(),
            output: PROTOCOL_HEADER.to_vec(),
            incoming: None,
            replies: VecDeque::new(),
            events: VecDeque::new(),
            closed_with: None,
        };
        connection.log_in(heartbeat_seconds).await?;
        connection.call(Method::ChannelOpen).await?;
        Ok(connection)
    }

    pub fn has_heartbeats(&self) -> bool {
        self.heartbeat.is_some()
    }

    pub fn send(&mut self, method: Method) {
        method.write(CHANNEL, &mut self.output);
    }

    pub async fn call(&mut self, method: Method<'_>) -> Result<Reply> {
        self.send(method);
        self.await_reply(method).await
    }

    pub fn publish(&mut self, exchange: &str, key: &str, properties: &Properties, body: &[u8]) {
        self.send(Method::BasicPublish {
            exchange,
            routing_key: key.as_bytes(),
            mandatory: true,
            immediate: false,
        });
        let mut encoded = Vec::new();
        properties.encode(&mut encoded);
        write_content(CHANNEL, &encoded, body, self.frame_max, &mut self.output);
    }

    /// The next event, if one comes within `duration`.
    pub async fn next_event(&mut self, duration: Duration) -> Result<Option<Event>> {
        self.wait(duration, |this| this.events.pop_front()).await
    }

    /// The events that have already been read.
    pub fn take_events(&mut self) -> VecDeque<Event> {
        std::mem::take(&mut self.events)
    }

    /// Keeps the connection alive for `duration`.
    pub async fn idle(&mut self, duration: Duration) -> Result {
        self.wait(duration, |_| None::<()>).await.map(drop)
    }

    /// Fails the run if a client has waited since `since` for longer than the faults can explain.
    pub fn check_wait(&self, since: Duration, what: impl std::fmt::Debug) {
        let waited = self.env.now() - since.max(self.env.outage_at.get());
        assert!(
            waited < LONGEST_WAIT,
            "a client of node {} has waited {waited:?} for {what:?}, with no outage",
            self.node
        );
    }

    pub async fn close(mut self) -> Result {
        let close = Method::ConnectionClose {
            reply_code: 200,
            reply_text: "",
            class_id: 0,
            method_id: 0,
        };
        close.write(0, &mut self.output);
        self.await_reply(close).await.map(drop)
    }

    /// Ends as a client whose machine has lost power: the broker gets no end of file.
    pub fn vanish(self) {
        let clock = self.env.endpoints.borrow()[self.node].clock.clone();
        self.socket.vanish(clock);
    }

    pub async fn declare_queue(&mut self, queue: &str, arguments: &Table) -> Result<Reply> {
        self.call(Method::QueueDeclare {
            queue,
            passive: false,
            durable: true,
            exclusive: false,
            auto_delete: false,
            nowait: false,
            arguments: arguments.encoded().view(),
        })
        .await
    }

    pub async fn describe_queue(&mut self, queue: &str) -> Result<Reply> {
        self.call(Method::QueueDeclare {
            queue,
            passive: true,
            durable: false,
            exclusive: false,
            auto_delete: false,
            nowait: false,
            arguments: TableView::EMPTY,
        })
        .await
    }

    pub async fn declare_exchange(
        &mut self,
        exchange: &str,
        kind: &str,
        arguments: &Table,
    ) -> Result {
        self.call(Method::ExchangeDeclare {
            exchange,
            kind,
            passive: false,
            durable: true,
            auto_delete: false,
            internal: false,
            nowait: false,
            arguments: arguments.encoded().view(),
        })
        .await
        .map(drop)
    }

    pub async fn bind(
        &mut self,
        queue: &str,
        exchange: &str,
        key: &str,
        arguments: &Table,
    ) -> Result {
        self.call(Method::QueueBind {
            queue,
            exchange,
            routing_key: key.as_bytes(),
            nowait: false,
            arguments: arguments.encoded().view(),
        })
        .await
        .map(drop)
    }

    pub async fn consume(&mut self, queue: &str, no_ack: bool, arguments: &Table) -> Result {
        self.call(Method::BasicConsume {
            queue,
            consumer_tag: queue.as_bytes(),
            no_local: false,
            no_ack,
            exclusive: false,
            nowait: false,
            arguments: arguments.encoded().view(),
        })
        .await
        .map(drop)
    }

    async fn log_in(&mut self, heartbeat: u16) -> Result {
        let capabilities = Table::from([
            ("consumer_cancel_notify", Value::Bool(true)),
            ("connection.blocked", Value::Bool(true)),
        ]);
        let properties = Table::from([("capabilities", Value::Table(capabilities))]).encoded();
        let start_ok = Method::ConnectionStartOk {
            client_properties: properties.view(),
            mechanism: "PLAIN",
            response: b"\0guest\0guest",
            locale: "en_US",
        };
        let tune_ok = Method::ConnectionTuneOk {
            channel_max: 16,
            frame_max: self.frame_max,
            heartbeat,
        };
        self.await_reply("connection.start").await?;
        start_ok.write(0, &mut self.output);
        self.await_reply("connection.tune").await?;
        tune_ok.write(0, &mut self.output);
        Method::ConnectionOpen { virtual_host: "/" }.write(0, &mut self.output);
        self.await_reply("connection.open-ok").await.map(drop)
    }

    async fn await_reply(&mut self, to: impl std::fmt::Debug) -> Result<Reply> {
        let asked_at = self.env.now();
        while self.env.now() < asked_at + self.patience {
            let reply = self.wait(Duration::from_secs(1), |this| this.replies.pop_front());
            if let Some(reply) = reply.await? {
                return Ok(reply);
            }
            self.check_wait(asked_at, &to);
        }
        Err(Failure::OutOfPatience)
    }

    /// Moves bytes until `found` finds something. What came before a failure is found first.
    async fn wait<T>(
        &mut self,
        duration: Duration,
        mut found: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<Option<T>> {
        let env = self.env.clone();
        let end = env.now() + duration;
        let mut result = Ok(None);
        env.until(|| {
            let is_open = self.transfer();
            result = match (found(self), self.closed_with) {
                (Some(item), _) => Ok(Some(item)),
                (None, Some(code)) => Err(Failure::Closed(code)),
                (None, None) if !is_open => Err(Failure::Lost),
                (None, None) => return env.now() >= end,
            };
            true
        })
        .await;
        result
    }

    /// Writes and reads what the socket allows. Returns whether it is still open.
    fn transfer(&mut self) -> bool {
        let now = self.env.now();
        if self.output.is_empty() && self.heartbeat.is_some_and(|gap| now >= self.spoke_at + gap) {
            write_heartbeat(&mut self.output);
        }
        if !self.output.is_empty() {
            let written = self.socket.write(&self.output);
            self.output.drain(..written);
            self.spoke_at = now;
        }
        let is_open = self.socket.read(&mut self.input);
        if !self.input.is_empty() {
            let mut input = std::mem::take(&mut self.input);
            let mut used = 0;
            while let Some((frame, size)) = Frame::parse(&input[used..], self.frame_max).unwrap() {
                self.handle_frame(frame);
                used += size;
            }
            input.drain(..used);
            self.input = input;
        }
        is_open
    }

    fn handle_frame(&mut self, frame: Frame) {
        match (frame.kind, &mut self.incoming) {
            (FrameKind::Heartbeat, _) => return,
            (FrameKind::Method, _) if frame.channel == 0 => {
                return self.handle_method(frame.payload);
            }
            (FrameKind::Method, None) => return self.handle_method(frame.payload),
            (FrameKind::Header, Some(incoming)) if incoming.body_bytes.is_none() => {
                let header = ContentHeader::parse(frame.payload).unwrap();
                incoming.properties = header.properties.into();
                incoming.body_bytes = Some(header.body_bytes as usize);
            }
            (FrameKind::Body, Some(incoming)) => incoming.body.extend_from_slice(frame.payload),
            (kind, _) => panic!("the broker sent a {kind:?} frame out of turn"),
        }
        let is_whole = |incoming: &mut Incoming| incoming.body_bytes == Some(incoming.body.len());
        if let Some(incoming) = self.incoming.take_if(is_whole) {
            self.handle_message(incoming);
        }
    }

    fn handle_method(&mut self, payload: &[u8]) {
        let confirm = |tag, multiple, is_ack| Event::Confirm {
            tag,
            multiple,
            is_ack,
        };
        match Method::parse(payload).unwrap() {
            Method::BasicDeliver { .. }
            | Method::BasicGetOk { .. }
            | Method::BasicReturn { .. } => {
                self.incoming = Some(Incoming {
                    method: payload.into(),
                    properties: Vec::new(),
                    body_bytes: None,
                    body: Vec::new(),
                });
            }
            Method::BasicAck {
                delivery_tag,
                multiple,
            } => {
                self.events.push_back(confirm(delivery_tag, multiple, true));
            }
            Method::BasicNack {
                delivery_tag,
                multiple,
                ..
            } => {
                self.events
                    .push_back(confirm(delivery_tag, multiple, false));
            }
            Method::BasicCancel { .. } => self.events.push_back(Event::Cancel),
            Method::ConnectionBlocked { .. } | Method::ConnectionUnblocked => {}
            Method::ChannelClose {
                reply_code,
                reply_text,
                ..
            }
            | Method::ConnectionClose {
                reply_code,
                reply_text,
                ..
            } => {
                self.handle_close(reply_code, reply_text);
            }
            Method::QueueDeclareOk {
                queue,
                message_count,
                consumer_count,
            } => {
                self.replies.push_back(Reply::Declared {
                    name: queue.into(),
                    ready: message_count,
                    consumers: consumer_count,
                });
            }
            Method::QueuePurgeOk { .. } => {
                self.replies.push_back(Reply::Purged);
            }
            _ => self.replies.push_back(Reply::Ok),
        }
    }

    fn handle_message(&mut self, incoming: Incoming) {
        let delivery = |tag, is_redelivered| Delivery {
            tag,
            is_redelivered,
            properties: incoming.properties,
            body: incoming.body,
        };
        match Method::parse(&incoming.method).unwrap() {
            Method::BasicDeliver {
                delivery_tag,
                redelivered,
                ..
            } => {
                self.events
                    .push_back(Event::Deliver(delivery(delivery_tag, redelivered)));
            }
            Method::BasicGetOk {
                delivery_tag,
                redelivered,
                ..
            } => {
                self.replies
                    .push_back(Reply::Got(delivery(delivery_tag, redelivered)));
            }
            _ => self.events.push_back(Event::Return),
        }
    }

    /// The clients keep to the protocol, so only a fault can be a reason to close them.
    fn handle_close(&mut self, code: u16, text: &str) {
        tracing::debug!(node = self.node, code, text, "a client was closed");
        let is_explained = match code {
            CONNECTION_FORCED | NOT_FOUND | RESOURCE_ERROR => true,
            PRECONDITION_FAILED => ["tx", "transaction", "lost its leader"]
                .iter()
                .any(|cause| text.contains(cause)),
            _ => false,
        };
        assert!(is_explained, "a client was closed with {code} {text}");
        self.closed_with = Some(code);
    }
}

/// Runs `action` on new connections to random nodes until it succeeds.
pub async fn persist<T>(
    env: &Rc<Environment>,
    action: impl AsyncFnMut(&mut Connection) -> Result<T>,
) -> T {
    persist_on(env, None, action).await
}

/// The same, on just one node if one is named.
pub async fn persist_on<T>(
    env: &Rc<Environment>,
    node: Option<usize>,
    mut action: impl AsyncFnMut(&mut Connection) -> Result<T>,
) -> T {
    loop {
        let node = node.unwrap_or_else(|| env.any_node());
        if let Ok(mut connection) = Connection::open(env, node).await {
            connection.patience = Duration::from_secs(12);
            if let Ok(result) = action(&mut connection).await {
                _ = connection.close().await;
                return result;
            }
        }
        env.sleep(env.millis(20..300)).await;
    }
}
