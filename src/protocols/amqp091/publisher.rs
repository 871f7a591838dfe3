//! The publishing half of a channel: checks and routes each message, and confirms it or holds it for a commit.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Method, ReplyCode};
use super::lease::{no_lease, sole_quorum_target};
use super::transaction::Transaction;
use crate::auth::Permission;
use crate::base::{ChannelId, Counter, LocalCounters, Name, QueueRef};
use crate::catalog::QueueDef;
use crate::message::{Message, Meta, Properties, Unconfirmed};

/// The name that stands for a channel's own address in direct reply-to.
pub(crate) const REPLY_TO: &str = "amq.rabbitmq.reply-to";

#[derive(Debug)]
pub(crate) struct Publisher {
    channel: ChannelId,
    mode: Mode,
    unconfirmed: Unconfirmed,
    /// The publishes that wait for the lease, unrouted and in order. They take the connection's
    /// credit, which bounds them.
    waiting: VecDeque<WaitingPublish>,
    /// The queues of the unconfirmed publishes that were sent without a lease, by publish number.
    sent_without_lease: BTreeMap<u64, Arc<QueueDef>>,
    /// The queue that the channel's direct replies go to, while it consumes them.
    pub(crate) reply_address: Option<Name>,
    pub(crate) tally: LocalCounters,
}

#[derive(Debug)]
struct WaitingPublish {
    /// In its stored form.
    message: Vec<u8>,
    mandatory: bool,
}

impl WaitingPublish {
    fn cost_bytes(&self) -> u64 {
        (self.message.len() + size_of::<Self>()) as u64
    }
}

#[derive(Debug)]
enum Mode {
    Plain,
    Confirming,
    Transactional(Box<Transaction>),
}

impl Publisher {
    pub(crate) fn new(channel: ChannelId) -> Self {
        Self {
            channel,
            mode: Mode::Plain,
            unconfirmed: Unconfirmed::default(),
            waiting: VecDeque::new(),
            sent_without_lease: BTreeMap::new(),
            reply_address: None,
            tally: LocalCounters::default(),
        }
    }

    pub(crate) fn is_confirming(&self) -> bool {
        matches!(self.mode, Mode::Confirming)
    }

    pub(crate) fn unconfirmed_count(&self) -> usize {
        let waiting_count = if self.is_confirming() {
            self.waiting.len()
        } else {
            0
        };
        self.unconfirmed.open_count() + waiting_count
    }

    pub(crate) fn awaits_lease(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub(crate) fn transaction(&self) -> Option<&Transaction> {
        if let Mode::Transactional(transaction) = &self.mode {
            Some(transaction)
        } else {
            None
        }
    }

    pub(crate) fn transaction_mut(&mut self) -> Option<&mut Transaction> {
        if let Mode::Transactional(transaction) = &mut self.mode {
            Some(transaction)
        } else {
            None
        }
    }

    pub(crate) fn select_confirms(&mut self) -> Result<(), AmqpError> {
        if self.transaction().is_some() {
            return Err(AmqpError::new(
                ReplyCode::PreconditionFailed,
                "cannot switch from tx to confirm mode",
            ));
        }
        self.mode = Mode::Confirming;
        Ok(())
    }

    pub(crate) fn select_transactions(&mut self) -> Result<(), AmqpError> {
        match self.mode {
            Mode::Plain => self.mode = Mode::Transactional(Box::default()),
            Mode::Confirming => {
                return Err(AmqpError::new(
                    ReplyCode::PreconditionFailed,
                    "cannot switch from confirm to tx mode",
                ));
            }
            Mode::Transactional(_) => {}
        }
        Ok(())
    }

    /// Ends the open transaction and starts the next.
    pub(crate) fn take_transaction(
        &mut self,
        cx: &mut ChannelContext,
    ) -> Result<Transaction, AmqpError> {
        let not_selected = || {
            AmqpError::new(
                ReplyCode::PreconditionFailed,
                "channel is not transactional",
            )
        };
        let transaction = std::mem::take(self.transaction_mut().ok_or_else(not_selected)?);
        cx.connection.staged_bytes -= transaction.staged_bytes();
        Ok(transaction)
    }

    #[inline]
    pub(crate) fn publish(
        &mut self,
        message: Message,
        mandatory: bool,
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        // `|` and not `||`, so that this is a single branch.
        if !cx.has_lease | self.awaits_lease() {
            return self.publish_without_lease(message, mandatory, cx);
        }
        self.route_and_send(message, mandatory, cx)
    }

    /// Routes the publishes that waited, if the lease is back. If it is not, the wait has run out,
    /// and the publisher is told in the way that its mode allows.
    pub(crate) fn end_lease_wait(&mut self, cx: &mut ChannelContext) -> Result<(), AmqpError> {
        let mut lost_count = 0;
        while let Some(waiting) = self.waiting.pop_front() {
            cx.connection.in_flight_bytes -= waiting.cost_bytes();
            let message = Message::read(&waiting.message);
            if cx.has_lease {
                self.route_and_send(message, waiting.mandatory, cx)?;
                continue;
            }
            match self.mode {
                Mode::Confirming => {
                    let number = self.unconfirmed.next_number();
                    self.unconfirmed.push(1);
                    self.unconfirmed.handle_confirmed(number, 1, false);
                }
                Mode::Transactional(_) => {
                    return Err(no_lease("the transaction was not committed"));
                }
                // Nothing can make this publisher send it again, so a route that may be out of date
                // is its best chance. It is never returned, since a route may exist elsewhere.
                Mode::Plain => {
                    let routed = self.route_and_send(message, false, cx);
                    match routed {
                        Err(error) if error.code != ReplyCode::NotFound => return Err(error),
                        Ok(()) if !cx.routes.queues().is_empty() => {}
                        _ => lost_count += 1,
                    }
                }
            }
        }
        if lost_count > 0 {
            return Err(no_lease(&format!(
                "{lost_count} messages had no known route"
            )));
        }
        Ok(())
    }

    /// Sends what still waits by the last known routes, if the publisher takes no confirms and the
    /// broker is closing its connection.
    pub(crate) fn salvage_waiting(&mut self, cx: &mut ChannelContext) {
        if matches!(self.mode, Mode::Plain) && !cx.has_lease {
            // There is nobody left to tell of a message that has no route.
            _ = self.end_lease_wait(cx);
        }
    }

    pub(crate) fn drop_waiting(&mut self, cx: &mut ChannelContext) {
        for waiting in self.waiting.drain(..) {
            cx.connection.in_flight_bytes -= waiting.cost_bytes();
        }
    }

    #[cold]
    fn publish_without_lease(
        &mut self,
        message: Message,
        mandatory: bool,
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        if !self.awaits_lease()
            && self.transaction().is_none()
            && let Some(queue) = sole_quorum_target(&message, cx.vhost()?)
        {
            let number = self.unconfirmed.next_number();
            self.route_and_send(message, mandatory, cx)?;
            if self.is_confirming() {
                self.sent_without_lease.insert(number, queue.clone());
            }
            return Ok(());
        }
        let mut waiting = WaitingPublish {
            message: Vec::new(),
            mandatory,
        };
        message.write(&mut waiting.message);
        cx.connection.in_flight_bytes += waiting.cost_bytes();
        cx.start_lease_wait();
        self.waiting.push_back(waiting);
        Ok(())
    }

    #[inline]
    fn route_and_send(
        &mut self,
        message: Message,
        mandatory: bool,
        cx: &mut ChannelContext,
    ) -> Result<(), AmqpError> {
        let vhost = cx.vhost()?;
        let exchange = vhost.find_exchange(message.exchange)?;
        let connection = &mut *cx.connection;
        let cached = connection
            .exchange_cache
            .get_or_check(exchange, &connection.access)?;

        let (mut readdressed, mut without_bcc) = (Vec::new(), Vec::new());
        let mut message = message;
        let properties = Properties::parse(message.properties)?;
        connection.access.check_user_id(&properties)?;
        if properties.reply_to == Some(REPLY_TO.as_bytes()) {
            let no_consumer = || {
                AmqpError::new(
                    ReplyCode::PreconditionFailed,
                    "fast reply consumer does not exist",
                )
            };
            let address = self.reply_address.as_ref().ok_or_else(no_consumer)?;
            Properties {
                reply_to: Some(address.as_bytes()),
                ..properties
            }
            .encode(&mut readdressed);
            message.properties = &readdressed;
        }
        if properties
            .headers
            .is_some_and(|headers| headers.get("BCC").is_some())
        {
            message.hide_bcc(&mut without_bcc)?;
        }
        let meta = message.meta(&properties)?;
        let keys = message.routing_keys(&properties)?;
        if cached.restricts_topics {
            keys.iter().try_for_each(|key| {
                connection
                    .access
                    .check_topic(Permission::Write, exchange, key)
            })?;
        }

        vhost.route(exchange, &keys, &properties, cx.routes);
        cached.count(
            exchange,
            message.routing_key,
            cx.routes.queues().len(),
            mandatory,
        );
        if let Mode::Transactional(transaction) = &mut self.mode {
            let max_message_bytes = cx.server.amqp.max_message_bytes;
            connection.staged_bytes += transaction.stage(
                &message,
                meta,
                cx.routes.queues(),
                mandatory,
                max_message_bytes,
            )?;
        } else {
            self.send(&message, meta, None, mandatory, cx);
        }
        Ok(())
    }

    /// Sends the messages of a transaction. [`commit_verdict`](Self::commit_verdict) says when they are safe.
    pub(crate) fn commit(&mut self, transaction: &Transaction, cx: &mut ChannelContext) {
        for (message, meta, queues, mandatory) in transaction.messages() {
            self.send(&message, meta, Some(queues), mandatory, cx);
        }
    }

    /// Whether every queue took the messages of the last commit, once all have answered.
    pub(crate) fn commit_result(&mut self) -> Option<bool> {
        self.unconfirmed.are_all_answered().then(|| {
            std::iter::from_fn(|| self.unconfirmed.pop_confirm())
                .filter(|verdict| !verdict.accepted)
                .count()
                == 0
        })
    }

    pub(crate) fn handle_confirmed(
        &mut self,
        first: u64,
        count: u32,
        accepted: bool,
        cx: &mut ChannelContext,
    ) {
        if self.sent_without_lease.is_empty() {
            return self.unconfirmed.handle_confirmed(first, count, accepted);
        }
        // A publish to a queue that has been deleted is accepted, as if it had come just before
        // that. Without a lease it may have come long after, when another queue had the name.
        for number in first..first + u64::from(count) {
            let target = self.sent_without_lease.remove(&number);
            let is_current = target.is_none_or(|target| {
                let current = cx.vhost().ok().and_then(|vhost| vhost.queue(&target.name));
                current.is_some_and(|current| current.queue == target.queue)
            });
            self.unconfirmed
                .handle_confirmed(number, 1, accepted && is_current);
        }
    }

    /// Writes the confirms that are due, one frame for each run of the same verdict.
    pub(crate) fn write_confirms(&mut self, cx: &mut ChannelContext) {
        while self.is_confirming()
            && let Some(verdict) = self.unconfirmed.pop_confirm()
        {
            let (delivery_tag, multiple) = (verdict.last, verdict.count > 1);
            let confirm = if verdict.accepted {
                self.tally.add(Counter::Confirmed, verdict.count);
                Method::BasicAck {
                    delivery_tag,
                    multiple,
                }
            } else {
                Method::BasicNack {
                    delivery_tag,
                    multiple,
                    requeue: false,
                }
            };
            cx.out.method(self.channel.number, confirm);
        }
    }

    /// Sends a message to `queues`, or else to those that it has just been routed to.
    #[inline]
    fn send(
        &mut self,
        message: &Message,
        meta: Meta,
        queues: Option<&[QueueRef]>,
        mandatory: bool,
        cx: &mut ChannelContext,
    ) {
        let from = cx.client(self.channel, 0);
        let queues = queues.unwrap_or(cx.routes.queues());
        let wants_publish_seq = !matches!(self.mode, Mode::Plain);
        let publish_seq = if wants_publish_seq {
            self.unconfirmed.next_number()
        } else {
            0
        };
        let sent = cx.outbox.publish(from, message, meta, queues, publish_seq);
        cx.connection.in_flight_bytes += sent.cost_bytes;
        if wants_publish_seq {
            self.unconfirmed.push(sent.log_count);
            self.tally
                .add(Counter::PublishedForConfirm, self.is_confirming().into());
        }
        cx.totals.count_body(message.body.len() as u64);
        self.tally.add(Counter::Published, 1);
        self.tally.add(Counter::Routed, queues.len() as u64);
        if queues.is_empty() {
            self.bounce(message, mandatory, cx);
        }
    }

    fn bounce(&mut self, message: &Message, mandatory: bool, cx: &mut ChannelContext) {
        self.tally.add(
            if mandatory {
                Counter::UnroutableReturned
            } else {
                Counter::UnroutableDropped
            },
            1,
        );
        if mandatory {
            let (reply_code, reply_text) = (ReplyCode::NoRoute.number(), ReplyCode::NoRoute.name());
            let Message {
                exchange,
                routing_key,
                ..
            } = *message;
            let method = Method::BasicReturn {
                reply_code,
                reply_text,
                exchange,
                routing_key,
            };
            cx.out.message(
                self.channel.number,
                method,
                message,
                cx.connection.login.tuning.frame_max,
            );
        }
    }
}
