//! An end on this broker: one session and one channel of the client core, with no socket and no
//! frames. It acts as the broker itself, so no permission is checked.

use std::cell::RefCell;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use super::mailbox::Mailbox;
use crate::audit::Actor;
use crate::auth::Principal;
use crate::base::{ChannelId, ConnectionId, ConsumerId, Error, ErrorKind};
use crate::catalog::IfUnroutable;
use crate::client::{
    Answer, ClientChannel, ClientContext, ClientSession, ConnectionReport, ConnectionStatus,
    DeliveryTags, Login, OutgoingDelivery, Peer, ShardContext, Sink, TrafficCounts, Tuning,
    no_lease,
};
use crate::config::Mechanism;
use crate::message::{Event, EventGroup, Message, Settlement, Table};
use crate::protocols::amqp091::outgoing::{Confirm, Request};

/// Every result and every error goes to the mailbox.
pub(super) struct LocalClient {
    id: ConnectionId,
    connection_name: String,
    session: ClientSession,
    channel: ClientChannel,
    mailbox: Rc<RefCell<Mailbox>>,
}

impl LocalClient {
    pub(super) fn open(
        id: ConnectionId,
        vhost: &str,
        connection_name: String,
        mailbox: Rc<RefCell<Mailbox>>,
        shard: &mut ShardContext,
    ) -> Result<Self, Error> {
        let principal = Principal::internal(Actor::broker().user, &shard.catalog);
        let mut session = ClientSession::open(id, &peer_of(id), principal, vhost, shard)?;
        let first_channel = ChannelId {
            number: 1,
            opening: 1,
        };
        let channel = ClientChannel::open(first_channel, &ClientContext::new(&mut session, shard))?;
        Ok(Self {
            id,
            connection_name,
            session,
            channel,
            mailbox,
        })
    }

    pub(super) fn has_credit(&self) -> bool {
        self.session.has_credit()
    }

    pub(super) fn request(&mut self, request: Request, shard: &mut ShardContext) {
        self.step(shard, |channel, context, mailbox| match request {
            Request::Call(call) if channel.must_await_lease(&call, context)? => {
                Err(no_lease("nothing was declared"))
            }
            Request::Call(call) => channel.start_call(call, context, mailbox),
            Request::SetPrefetch(count) => {
                channel.subscriptions.set_consumer_prefetch(count, context);
                Ok(Some(Answer::Done))
            }
            Request::SelectConfirms => channel
                .publisher
                .select_confirms()
                .map(|()| Some(Answer::Done)),
        });
    }

    pub(super) fn publish(
        &mut self,
        message: Message,
        if_unroutable: IfUnroutable,
        shard: &mut ShardContext,
    ) {
        self.step(shard, |channel, context, mailbox| {
            let max_bytes = context.server.amqp.max_message_bytes;
            if message.body.len() as u64 > max_bytes {
                let text = format!(
                    "message size {} is larger than configured max size {max_bytes}",
                    message.body.len()
                );
                return Err(Error::new(ErrorKind::PreconditionFailed, text));
            }
            channel
                .publisher
                .publish(message, if_unroutable, context, mailbox)?;
            Ok(None)
        });
        self.finish_sliced_work(shard);
    }

    pub(super) fn ack(&mut self, tags: DeliveryTags, shard: &mut ShardContext) {
        self.step(shard, |channel, context, _| {
            channel
                .settle(tags, Settlement::Acked, context)
                .map(|()| None)
        });
    }

    pub(super) fn handle_events(
        &mut self,
        to: ConsumerId,
        events: EventGroup,
        shard: &mut ShardContext,
    ) {
        if let EventGroup::Single(Event::Credit { bytes }, _) = events {
            self.session.return_credit(bytes);
            return self.mailbox.borrow().wake.notify_one();
        }
        self.step(shard, |channel, context, mailbox| match events {
            _ if to.channel != channel.id() => {
                for (event, payload) in events.iter() {
                    context.handle_stray_event(to.channel, to.serial, event, payload.bytes);
                }
                Ok(None)
            }
            EventGroup::Deliveries(deliveries) => {
                channel.subscriptions.handle_deliveries(
                    to.serial,
                    deliveries.iter(),
                    context,
                    mailbox,
                );
                Ok(None)
            }
            EventGroup::Single(event, payload) => {
                channel.handle_event(to.serial, event, payload, context, mailbox)
            }
        });
    }

    pub(super) fn handle_command_result(
        &mut self,
        result: Result<(), Error>,
        shard: &mut ShardContext,
    ) {
        self.step(shard, |channel, context, _| {
            channel.handle_command_result(result, context)
        });
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.mailbox.borrow_mut().fail(error);
    }

    /// Ends a batch, and takes up any change of the alarm, the lease or the vhost.
    pub(super) fn advance(&mut self, shard: &mut ShardContext) {
        if !self.session.is_access_current(&shard.catalog)
            && let Err(error) = self.session.refresh_access(&shard.catalog)
        {
            self.fail(error);
        }
        if shard.has_lease {
            self.session.lease_deadline = None;
        }
        self.mailbox.borrow_mut().set_blocked(shard.alarm.is_some());
        self.step(shard, |channel, context, mailbox| {
            if channel.publisher.has_waiting() && context.is_lease_wait_over() {
                channel.publisher.resume_waiting(context, mailbox)?;
            }
            while let Some(run) = channel.publisher.pop_confirm() {
                mailbox.add_confirm(Confirm {
                    number: run.last,
                    is_cumulative: true,
                    is_accepted: run.accepted,
                });
            }
            channel.subscriptions.flush(context, mailbox);
            if mailbox.has_room() {
                channel.subscriptions.update_windows(context);
            }
            channel.flush_counters(context);
            Ok(None)
        });
        self.finish_sliced_work(shard);
        self.session.flush_counters(&mut shard.pending_counts);
    }

    /// The messages in hand go back to their queue, which does not count that against them.
    pub(super) fn close(mut self, shard: &mut ShardContext) {
        self.step(shard, |channel, context, mailbox| {
            let result = channel.settle(DeliveryTags::All, Settlement::Unsent, context);
            channel.close(context, mailbox);
            channel.flush_counters(context);
            result.map(|()| None)
        });
        self.session.flush_counters(&mut shard.pending_counts);
    }

    pub(super) fn report(&self) -> ConnectionReport {
        let client_properties = Table::from([
            ("product", "Lepus".into()),
            ("connection_name", self.connection_name.as_str().into()),
        ]);
        ConnectionReport {
            id: self.id,
            peer: peer_of(self.id),
            login: Login {
                user: self.session.user().clone(),
                vhost: self.session.vhost().clone(),
                mechanism: Mechanism::Anonymous,
                client_properties,
                tuning: Tuning {
                    channel_max: 1,
                    frame_max: 0,
                    heartbeat_seconds: 0,
                },
            },
            connected_at: self.session.connected_at,
            state: ConnectionStatus::Running,
            traffic: TrafficCounts::default(),
            unsent_bytes: 0,
            channels: vec![self.channel.report(ConnectionStatus::Running)],
        }
    }

    /// No client waits for this thread, so a costly route need not be spread over turns.
    fn finish_sliced_work(&mut self, shard: &mut ShardContext) {
        while self.channel.has_sliced_work() {
            shard.routing_budget.renew();
            self.step(shard, |channel, context, mailbox| {
                channel.resume_sliced_work(context, mailbox).map(|()| None)
            });
        }
    }

    /// After an error the channel is closed and another is opened, as over a connection.
    #[inline]
    fn step<F>(&mut self, shard: &mut ShardContext, action: F)
    where
        F: FnOnce(
            &mut ClientChannel,
            &mut ClientContext,
            &mut Mailbox,
        ) -> Result<Option<Answer>, Error>,
    {
        let mailbox = &mut *self.mailbox.borrow_mut();
        let context = &mut ClientContext::new(&mut self.session, shard);
        match action(&mut self.channel, context, mailbox) {
            Ok(None) => {}
            Ok(Some(answer)) => mailbox.answer(Ok(answer)),
            Err(error) => {
                mailbox.answer(Err(error));
                self.channel.close(context, mailbox);
                let id = self.channel.id();
                match ClientChannel::open(
                    ChannelId {
                        opening: id.opening + 1,
                        ..id
                    },
                    context,
                ) {
                    Ok(channel) => self.channel = channel,
                    Err(error) => mailbox.fail(error),
                }
            }
        }
    }
}

/// Listings name a connection by its addresses. These belong to no socket, and differ for each end.
fn peer_of(id: ConnectionId) -> Peer {
    let number = Ipv4Addr::from_bits((id.serial >> u16::BITS) as u32 & 0x00ff_ffff);
    Peer {
        remote: SocketAddr::from((number, id.serial as u16)),
        local: SocketAddr::from((Ipv4Addr::UNSPECIFIED, 0)),
        tls: None,
    }
}

impl Sink for Mailbox {
    fn deliver(&mut self, _: &[u8], delivery: OutgoingDelivery) {
        self.add_delivery(
            delivery.tag,
            delivery.redelivered,
            Message::read(delivery.payload.bytes),
        );
    }

    fn answer_get(&mut self, delivery: OutgoingDelivery, _: u32) {
        self.deliver(&[], delivery);
        self.answer(Ok(Answer::Done));
    }

    fn return_unroutable(&mut self, _: ChannelId, _: &Message) {
        self.handle_return();
    }

    fn can_notify_cancel(&self) -> bool {
        true
    }

    fn notify_cancel(&mut self, _: ChannelId, _: &[u8]) {
        self.handle_consumer_cancelled();
    }

    fn handle_consumer_ended(&mut self, _: usize) {}
}
