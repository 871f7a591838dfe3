//! One end of a bridge: a channel on another broker, or on this one. Both behave alike.

mod declares;
mod dial;
mod hub;
mod local;
mod mailbox;
mod remote;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::timeout;

use self::hub::LocalEnd;
pub(crate) use self::hub::LocalHub;
pub(crate) use self::mailbox::Delivery;
use self::mailbox::{CallState, Mailbox};
use self::remote::RemoteEnd;
use crate::base::{Error, ErrorKind, Name};
use crate::catalog::IfUnroutable;
use crate::client::{Answer, Call, ConsumeRequest, DeliveryTags};
use crate::definitions::bridges::{AckMode, Forwarding, RemoteAddress};
use crate::message::{Message, Table};
use crate::protocols::amqp091::outgoing::{Confirm, Request};

const CALL_TIMEOUT: Duration = Duration::from_secs(60);

/// A message may stay in hand for as long as a destination is full. RabbitMQ's default of 30 minutes
/// would then count it as a failed delivery again and again.
const CONSUMER_TIMEOUT: Duration = Duration::from_hours(30 * 24);

/// It needs a tokio `LocalSet`, and notifies its `wake` whenever it has news.
///
/// Make one call at a time. A call that is refused resets the channel, so declare first, and select
/// confirms or subscribe last. Publishes and acks go out at [`flush`](Self::flush). Once
/// [`check`](Self::check) fails, the end is of no more use.
pub(crate) struct End {
    transport: Transport,
    mailbox: Rc<RefCell<Mailbox>>,
    cluster_name: String,
    consumer_tag: Cell<Option<Box<[u8]>>>,
}

enum Transport {
    Local(LocalEnd),
    Remote(RemoteEnd),
}

impl End {
    pub(crate) async fn connect(
        address: &RemoteAddress,
        vhost: &Name,
        connection_name: String,
        wake: Rc<Notify>,
    ) -> Result<Self, Error> {
        let mailbox = Rc::new(RefCell::new(Mailbox::new(wake)));
        let connect = async {
            let stream = dial::dial(address).await?;
            mailbox.borrow_mut().call = CallState::Waiting;
            let remote = RemoteEnd::start(stream, address, vhost, connection_name, mailbox.clone());
            await_answer(&mailbox).await?;
            Ok::<_, Error>(remote)
        };
        let connected = timeout(address.connection_timeout, connect).await;
        let remote = connected.map_err(|_| no_answer(address.connection_timeout))??;
        Ok(Self {
            cluster_name: remote.cluster_name(),
            transport: Transport::Remote(remote),
            mailbox,
            consumer_tag: Cell::default(),
        })
    }

    pub(super) fn open_local(
        hub: &Rc<LocalHub>,
        vhost: &str,
        connection_name: String,
        cluster_name: &str,
        wake: Rc<Notify>,
    ) -> Result<Self, Error> {
        let mailbox = Rc::new(RefCell::new(Mailbox::new(wake)));
        Ok(Self {
            transport: Transport::Local(hub.open(vhost, connection_name, mailbox.clone())?),
            mailbox,
            cluster_name: cluster_name.into(),
            consumer_tag: Cell::default(),
        })
    }

    /// That of the broker at this end.
    pub(super) fn cluster_name(&self) -> &str {
        &self.cluster_name
    }

    pub(crate) async fn call(&self, call: Call<'_>) -> Result<Answer, Error> {
        self.request(Request::Call(call)).await
    }

    pub(crate) async fn select_confirms(&self) -> Result<(), Error> {
        self.mailbox.borrow_mut().confirms = Some(VecDeque::new());
        self.request(Request::SelectConfirms).await.map(drop)
    }

    /// An empty `tag` lets the broker choose one.
    pub(crate) async fn subscribe(
        &self,
        queue: &str,
        tag: &str,
        mut arguments: Table,
        forwarding: Forwarding,
    ) -> Result<(), Error> {
        self.request(Request::SetPrefetch(forwarding.prefetch_count))
            .await?;
        if arguments.get("x-consumer-timeout").is_none() {
            arguments.insert(
                "x-consumer-timeout",
                (CONSUMER_TIMEOUT.as_millis() as i64).into(),
            );
        }
        let arguments = arguments.encoded();
        let consume = Call::Consume(ConsumeRequest {
            queue,
            consumer_tag: &tag.as_bytes()[..tag.floor_char_boundary(u8::MAX.into())],
            no_ack: forwarding.ack_mode == AckMode::NoAck,
            exclusive: false,
            arguments: arguments.view(),
        });
        if let Answer::Subscribed { consumer_tag } = self.call(consume).await? {
            self.consumer_tag.set(Some(consumer_tag));
        }
        Ok(())
    }

    /// Ends the subscription, if there is one. What has been delivered can still be acked.
    pub(crate) async fn cancel(&self) -> Result<(), Error> {
        if let Some(consumer_tag) = &self.consumer_tag.take() {
            self.call(Call::Cancel { consumer_tag }).await?;
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        self.mailbox.borrow().failure.clone().map_or(Ok(()), Err)
    }

    pub(crate) fn next_delivery(&self) -> Option<Delivery> {
        self.mailbox.borrow_mut().next_delivery()
    }

    /// Publishes are numbered from 1.
    pub(crate) fn next_confirm(&self) -> Option<Confirm> {
        self.mailbox.borrow_mut().confirms.as_mut()?.pop_front()
    }

    /// Whether its broker has an alarm.
    pub(crate) fn is_blocked(&self) -> bool {
        self.mailbox.borrow().is_blocked
    }

    pub(crate) fn can_publish(&self) -> bool {
        let mailbox = self.mailbox.borrow();
        let has_room = match &self.transport {
            Transport::Local(local) => local.has_credit(),
            Transport::Remote(remote) => remote.has_room(),
        };
        has_room && !mailbox.is_blocked && mailbox.failure.is_none()
    }

    /// A message that is returned fails the end.
    pub(crate) fn publish(&self, message: &Message, if_unroutable: IfUnroutable) {
        match &self.transport {
            Transport::Local(local) => {
                local.with(|client, shard| client.publish(*message, if_unroutable, shard))
            }
            Transport::Remote(remote) => remote.connection().publish(message, if_unroutable),
        }
    }

    pub(crate) fn ack(&self, tag: u64) {
        match &self.transport {
            Transport::Local(local) => {
                local.with(|client, shard| client.ack(DeliveryTags::Only(tag), shard))
            }
            Transport::Remote(remote) => remote.connection().ack(tag, false),
        }
    }

    pub(crate) fn ack_up_to(&self, tag: u64) {
        match &self.transport {
            Transport::Local(local) => {
                local.with(|client, shard| client.ack(DeliveryTags::UpToAnyTag(tag), shard))
            }
            Transport::Remote(remote) => remote.connection().ack(tag, true),
        }
    }

    /// Sends the publishes and acks, and asks for more deliveries if some have been taken.
    pub(crate) fn flush(&self) {
        match &self.transport {
            Transport::Local(local) => local.flush(),
            Transport::Remote(remote) => remote.flush(),
        }
    }

    /// Returns once the broker has had the acks, or has taken too long. A drop does not wait.
    pub(crate) async fn close(self) {
        if let Transport::Remote(remote) = self.transport {
            remote.close().await;
        }
    }

    async fn request(&self, request: Request<'_>) -> Result<Answer, Error> {
        self.check()?;
        if let CallState::Waiting =
            mem::replace(&mut self.mailbox.borrow_mut().call, CallState::Waiting)
        {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "an earlier call has had no answer",
            ));
        }
        match &self.transport {
            Transport::Local(local) => local.with(|client, shard| client.request(request, shard)),
            Transport::Remote(remote) => remote.connection().request(request),
        }
        self.flush();
        let answer = timeout(CALL_TIMEOUT, await_answer(&self.mailbox)).await;
        answer.map_err(|_| no_answer(CALL_TIMEOUT))?
    }
}

async fn await_answer(mailbox: &RefCell<Mailbox>) -> Result<Answer, Error> {
    let wake = mailbox.borrow().wake.clone();
    loop {
        {
            let mut mailbox = mailbox.borrow_mut();
            match mem::replace(&mut mailbox.call, CallState::Idle) {
                CallState::Answered(result) => return result,
                unanswered => mailbox.call = unanswered,
            }
            if let Some(error) = &mailbox.failure {
                return Err(error.clone());
            }
        }
        wake.notified().await;
    }
}

fn no_answer(waited: Duration) -> Error {
    Error::new(
        ErrorKind::Unavailable,
        format!("no answer within {waited:?}"),
    )
}
