//! The publishing half of a channel. It authorises and routes each message, sends it to its queues,
//! and tracks its confirm or holds it for a commit.

mod exchange_cache;
mod routing;
mod sliced;
mod transaction;
mod waiting;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;

pub(super) use self::exchange_cache::ExchangeCache;
pub(crate) use self::routing::DirectPublisher;
use self::routing::{PublishContext, ReplyTo, Scratch};
use self::sliced::SlicedPublish;
pub(super) use self::transaction::Transaction;
use self::waiting::WaitingPublish;
use super::client_context::NO_CONSUMER_SERIAL;
use super::{ClientContext, Sink};
use crate::auth::Verdicts;
use crate::base::{ChannelId, Counter, Error, ErrorKind, LocalCounters, Name, QueueRef};
use crate::catalog::{IfUnroutable, QueueDef, Routes, Routing, count_publish};
use crate::message::{ConfirmRun, Message, Meta, Unconfirmed};
use crate::routing::Allowance;

/// In RabbitMQ's direct reply-to, the name that stands for the channel's own reply queue.
pub(super) const REPLY_TO: &str = "amq.rabbitmq.reply-to";

/// Whether `name` is that of a channel's reply queue: [`REPLY_TO`], a dot and a random suffix.
pub(super) fn is_reply_queue(name: &str) -> bool {
    name.strip_prefix(REPLY_TO)
        .is_some_and(|suffix| suffix.starts_with('.'))
}

/// A protocol calls [`publish`](Self::publish) for each message. In confirm mode it also calls
/// [`pop_confirm`](Self::pop_confirm) at the end of each batch, until that returns `None`.
///
/// While it [`has_waiting`](Self::has_waiting), call [`resume_waiting`](Self::resume_waiting) as
/// soon as the context says that the wait is over. While it [`is_routing`](Self::is_routing), call
/// [`resume_routing`](Self::resume_routing) in each turn instead, and give it no other publish.
#[derive(Debug)]
pub(crate) struct Publisher {
    channel: ChannelId,
    mode: Mode,
    unconfirmed: Unconfirmed,
    /// The publish that is being routed over several turns. It is older than any in `waiting`.
    sliced: Option<Box<SlicedPublish>>,
    /// The publishes that wait for the lease or for a backend's verdict, unrouted and in order.
    /// They take the connection's credit, which bounds them.
    waiting: VecDeque<WaitingPublish>,
    /// The queues of the unconfirmed publishes that were sent without a lease, by publish number.
    sent_without_lease: BTreeMap<u64, Arc<QueueDef>>,
    /// The queue that the channel's direct replies go to, while it consumes them.
    pub(super) reply_queue: Option<Name>,
    pub(super) verdicts: Verdicts,
    /// The counts since the channel last flushed them.
    pub(super) counters: LocalCounters,
}

#[derive(Debug)]
enum Mode {
    /// The client hears nothing of a publish that succeeds.
    Plain,
    Confirming,
    Transactional(Box<Transaction>),
}

/// The queues that a message is sent to.
#[derive(Clone, Copy)]
enum Targets<'a> {
    /// Those in the context's `routes`.
    JustRouted,
    /// Those that it was routed to earlier: in slices, or when it joined a transaction.
    Listed(&'a [QueueRef]),
}

impl<'a> Targets<'a> {
    #[inline(always)]
    fn queues(self, routes: &'a Routes) -> &'a [QueueRef] {
        match self {
            Self::JustRouted => routes.queues(),
            Self::Listed(queues) => queues,
        }
    }
}

/// What the queues have made of the messages of a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CommitStatus {
    Pending,
    AllAccepted,
    SomeRefused,
}

impl Publisher {
    pub(super) fn new(channel: ChannelId) -> Self {
        Self {
            channel,
            mode: Mode::Plain,
            unconfirmed: Unconfirmed::default(),
            sliced: None,
            waiting: VecDeque::new(),
            sent_without_lease: BTreeMap::new(),
            reply_queue: None,
            verdicts: Verdicts::default(),
            counters: LocalCounters::default(),
        }
    }

    #[inline(always)]
    pub(crate) fn publish(
        &mut self,
        message: Message,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        // `|` and not `||`, so that this is a single branch.
        if !context.can_publish_at_once | self.has_waiting() {
            // The rare path gets a copy, so that the usual one can keep the message in registers.
            let copy = Message { ..message };
            return self.send_or_wait(&copy, if_unroutable, context, sink);
        }
        self.route_and_send(message, if_unroutable, context, sink)
    }

    pub(crate) fn select_confirms(&mut self) -> Result<(), Error> {
        if self.transaction().is_some() {
            let text = "cannot switch from tx to confirm mode";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        self.mode = Mode::Confirming;
        Ok(())
    }

    pub(crate) fn select_transactions(&mut self) -> Result<(), Error> {
        match self.mode {
            Mode::Plain => self.mode = Mode::Transactional(Box::default()),
            Mode::Confirming => {
                let text = "cannot switch from confirm to tx mode";
                return Err(Error::new(ErrorKind::PreconditionFailed, text));
            }
            Mode::Transactional(_) => {}
        }
        Ok(())
    }

    /// Takes the next run of publishes that were all accepted, or all refused. Runs come out in the
    /// order of publishing, and the first publish in confirm mode has the number 1.
    pub(crate) fn pop_confirm(&mut self) -> Option<ConfirmRun> {
        if !self.is_confirming() {
            return None;
        }
        let confirm = self.unconfirmed.pop_confirm()?;
        if confirm.accepted {
            self.counters.add(Counter::Confirmed, confirm.count);
        }
        Some(confirm)
    }

    pub(crate) fn unconfirmed_count(&self) -> usize {
        let mut count = self.unconfirmed.pending_count();
        if self.is_confirming() {
            count += self.waiting.len() + usize::from(self.is_routing());
        }
        count
    }

    pub(super) fn is_confirming(&self) -> bool {
        matches!(self.mode, Mode::Confirming)
    }

    /// Takes one partition's answer for `count` publishes, numbered from `first`.
    pub(super) fn handle_confirmed(
        &mut self,
        first: u64,
        count: u32,
        accepted: bool,
        context: &mut ClientContext,
    ) {
        if self.sent_without_lease.is_empty() {
            self.unconfirmed
                .record_partition_confirm(first, count, accepted);
        } else {
            self.handle_confirmed_without_lease(first, count, accepted, context);
        }
    }

    pub(super) fn transaction(&self) -> Option<&Transaction> {
        match &self.mode {
            Mode::Transactional(transaction) => Some(transaction),
            Mode::Plain | Mode::Confirming => None,
        }
    }

    pub(super) fn transaction_mut(&mut self) -> Option<&mut Transaction> {
        match &mut self.mode {
            Mode::Transactional(transaction) => Some(transaction),
            Mode::Plain | Mode::Confirming => None,
        }
    }

    /// Ends the open transaction and starts the next. It is `None` outside transactional mode.
    pub(super) fn take_transaction(&mut self, context: &mut ClientContext) -> Option<Transaction> {
        let transaction = mem::take(self.transaction_mut()?);
        context.session.staged_bytes -= transaction.staged_bytes();
        Some(transaction)
    }

    /// Sends the messages of a transaction. [`poll_commit`](Self::poll_commit) says when they are
    /// safe.
    pub(super) fn commit(
        &mut self,
        transaction: &Transaction,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        for staged in transaction.messages() {
            let targets = Targets::Listed(staged.queues);
            self.send(
                &staged.message,
                staged.meta,
                targets,
                staged.if_unroutable,
                context,
                sink,
            );
        }
    }

    /// Takes the confirms of the last commit, once every queue has answered.
    pub(super) fn poll_commit(&mut self) -> CommitStatus {
        if !self.unconfirmed.are_all_answered() {
            return CommitStatus::Pending;
        }
        let mut status = CommitStatus::AllAccepted;
        while let Some(confirm) = self.unconfirmed.pop_confirm() {
            if !confirm.accepted {
                status = CommitStatus::SomeRefused;
            }
        }
        status
    }

    #[inline(always)]
    fn route_and_send(
        &mut self,
        message: Message,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        let mut scratch = Scratch::default();
        // The new binding has a shorter lifetime, so that the message can borrow from `scratch`.
        let mut message = message;
        let route = PublishContext {
            vhost: context.vhost()?,
            access: &context.session.access,
            verdicts: &mut self.verdicts,
            exchange_cache: &mut context.session.exchange_cache,
            routes: context.routes,
            routed_exchange: &mut context.routed_exchange,
            reply_to: ReplyTo::Resolve(self.reply_queue.as_ref()),
            allowance: Allowance {
                budget: context.routing_budget,
                share: &mut context.session.routing_share,
            },
        };
        match route.authorise_and_route(&mut message, if_unroutable, &mut scratch)? {
            Routing::Done(meta) => {
                let targets = Targets::JustRouted;
                self.stage_or_send(&message, meta, targets, if_unroutable, context, sink)
            }
            Routing::Sliced(route) => {
                self.route_in_slices(&message, route, context);
                Ok(())
            }
        }
    }

    #[inline(always)]
    fn stage_or_send(
        &mut self,
        message: &Message,
        meta: Meta,
        targets: Targets,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        if let Mode::Transactional(transaction) = &mut self.mode {
            transaction.check_room(meta, context.server.amqp.max_message_bytes)?;
            let queues = targets.queues(context.routes);
            context.session.staged_bytes += transaction.stage(message, meta, queues, if_unroutable);
        } else {
            self.send(message, meta, targets, if_unroutable, context, sink);
        }
        Ok(())
    }

    #[inline(always)]
    fn send(
        &mut self,
        message: &Message,
        meta: Meta,
        targets: Targets,
        if_unroutable: IfUnroutable,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) {
        let from = context.address(self.channel, NO_CONSUMER_SERIAL);
        let queues = targets.queues(context.routes);
        // A transaction's commit uses confirms internally. A `confirm_number` of 0 asks for no
        // confirm.
        let wants_confirm = !matches!(self.mode, Mode::Plain);
        let confirm_number = if wants_confirm {
            self.unconfirmed.next_confirm_number()
        } else {
            0
        };
        let sent = context
            .outbox
            .publish(from, message, meta, queues, confirm_number);
        context.session.in_flight_bytes += sent.cost_bytes;
        if wants_confirm {
            self.unconfirmed.push(sent.partition_count);
            self.counters
                .add(Counter::PublishedForConfirm, self.is_confirming().into());
        }

        context.shard_counters.count_body(message.body.len() as u64);
        count_publish(&mut self.counters, queues.len(), if_unroutable);
        if queues.is_empty() && if_unroutable == IfUnroutable::Return {
            sink.return_unroutable(self.channel, message);
        }
        if context.is_observed {
            let queues = queues.to_vec();
            context.observe_publish(self.channel, Message { ..*message }, &queues);
        }
    }
}
