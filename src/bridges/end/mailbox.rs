//! What an end has received, until its bridge takes it.

use std::collections::VecDeque;
use std::rc::Rc;

use tokio::sync::Notify;

use crate::base::{Error, ErrorKind};
use crate::client::Answer;
use crate::message::Message;
use crate::protocols::amqp091::outgoing::Confirm;

/// An end asks for no more deliveries while it has this many bytes of them.
const MAX_DELIVERY_BYTES: usize = 1 << 20;

/// The same while a call waits, whose answer comes behind the deliveries.
const MAX_DELIVERY_BYTES_IN_CALL: usize = 64 << 20;

/// A copy of a message from a source.
pub(crate) struct Delivery {
    pub(crate) tag: u64,
    pub(crate) redelivered: bool,
    stored: Vec<u8>,
}

/// Every change notifies the bridge.
pub(super) struct Mailbox {
    deliveries: VecDeque<Delivery>,
    delivery_bytes: usize,
    /// `None` until confirms have been selected.
    pub(super) confirms: Option<VecDeque<Confirm>>,
    pub(super) call: CallState,
    pub(super) is_blocked: bool,
    /// Why the end is of no more use.
    pub(super) failure: Option<Error>,
    pub(super) wake: Rc<Notify>,
}

pub(super) enum CallState {
    Idle,
    Waiting,
    Answered(Result<Answer, Error>),
}

impl Delivery {
    pub(crate) fn message(&self) -> Message<'_> {
        Message::read(&self.stored)
    }

    /// The memory that it takes.
    pub(crate) fn bytes(&self) -> usize {
        self.stored.len() + size_of::<Self>()
    }
}

impl Mailbox {
    pub(super) fn new(wake: Rc<Notify>) -> Self {
        Self {
            deliveries: VecDeque::new(),
            delivery_bytes: 0,
            confirms: None,
            call: CallState::Idle,
            is_blocked: false,
            failure: None,
            wake,
        }
    }

    pub(super) fn has_room(&self) -> bool {
        match self.call {
            CallState::Waiting => self.delivery_bytes < MAX_DELIVERY_BYTES_IN_CALL,
            _ => self.delivery_bytes < MAX_DELIVERY_BYTES,
        }
    }

    /// Keeps only what a consumer is shown of the message.
    pub(super) fn add_delivery(&mut self, tag: u64, redelivered: bool, message: Message) {
        let visible = Message {
            bcc_keys: &[],
            is_dead_lettered: false,
            is_moved: false,
            ..message
        };
        let mut stored = Vec::with_capacity(visible.stored_bytes());
        visible.write(&mut stored);
        let delivery = Delivery {
            tag,
            redelivered,
            stored,
        };
        if self.deliveries.is_empty() {
            self.wake.notify_one();
        }
        self.delivery_bytes += delivery.bytes();
        self.deliveries.push_back(delivery);
    }

    pub(super) fn next_delivery(&mut self) -> Option<Delivery> {
        let delivery = self.deliveries.pop_front()?;
        self.delivery_bytes -= delivery.bytes();
        Some(delivery)
    }

    /// A confirm that follows a failure may be that of a message which was returned.
    pub(super) fn add_confirm(&mut self, confirm: Confirm) {
        if let (Some(confirms), None) = (&mut self.confirms, &self.failure) {
            confirms.push_back(confirm);
            self.wake.notify_one();
        }
    }

    pub(super) fn set_blocked(&mut self, is_blocked: bool) {
        if self.is_blocked != is_blocked {
            self.is_blocked = is_blocked;
            self.wake.notify_one();
        }
    }

    /// An error that no call waits for fails the end.
    pub(super) fn answer(&mut self, result: Result<Answer, Error>) {
        match (&self.call, result) {
            (CallState::Waiting, result) => {
                self.call = CallState::Answered(result);
                self.wake.notify_one();
            }
            (_, Err(error)) => self.fail(error),
            (_, Ok(_)) => {}
        }
    }

    pub(super) fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.wake.notify_one();
    }

    pub(super) fn handle_return(&mut self) {
        self.fail(Error::new(ErrorKind::NotFound, "its queue is gone"));
    }

    pub(super) fn handle_consumer_cancelled(&mut self) {
        let text = "its consumer was cancelled, as when a queue is deleted or its node is lost";
        self.fail(Error::new(ErrorKind::NotFound, text));
    }
}
