//! The requests that a channel cannot answer alone, and their answers.
//!
//! A call is a short exchange with the catalog or with a queue. A channel runs one at a time.
//! In a call, an empty queue name stands for the queue that the channel declared last.

use super::channel::PendingCommit;
use super::subscriptions::NewConsumer;
use super::topology::PendingTopologyCall;
use crate::auth::Resource;
use crate::base::Name;
use crate::message::TableView;

/// A client's request, with names and arguments as it gave them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Call<'a> {
    DeclareExchange(ExchangeDeclaration<'a>),
    /// Fails unless the exchange exists. AMQP calls this a passive declare.
    CheckExchange {
        name: &'a str,
    },
    DeleteExchange {
        name: &'a str,
        if_unused: bool,
    },
    Bind(BindingRequest<'a>),
    Unbind(BindingRequest<'a>),
    /// The answer is [`Answer::QueueDeclared`].
    DeclareQueue(QueueDeclaration<'a>),
    /// The answer is [`Answer::QueuePurged`].
    PurgeQueue {
        name: &'a str,
    },
    /// The answer is [`Answer::QueueDeleted`], even if there was no such queue.
    DeleteQueue {
        name: &'a str,
        if_unused: bool,
        if_empty: bool,
    },
    /// The answer is [`Answer::Subscribed`], and comes before the first delivery.
    Consume(ConsumeRequest<'a>),
    /// The answer is [`Answer::Cancelled`], and comes after the last delivery.
    Cancel {
        consumer_tag: &'a [u8],
    },
    /// Takes one message, which goes to the sink. If there is none, the answer is
    /// [`Answer::QueueEmpty`].
    Get {
        queue: &'a str,
        no_ack: bool,
    },
    /// Commits the open transaction.
    Commit,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExchangeDeclaration<'a> {
    pub(crate) name: &'a str,
    pub(crate) kind: &'a str,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: TableView<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueDeclaration<'a> {
    /// If it is empty and the declare is not passive, the broker chooses a name.
    pub(crate) name: &'a str,
    /// Whether only to ask for the counts of a queue that must exist already.
    pub(crate) passive: bool,
    pub(crate) durable: bool,
    pub(crate) exclusive: bool,
    pub(crate) auto_delete: bool,
    pub(crate) arguments: TableView<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct BindingRequest<'a> {
    pub(crate) source: &'a str,
    pub(crate) destination: Resource<'a>,
    pub(crate) routing_key: &'a [u8],
    pub(crate) arguments: TableView<'a>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct ConsumeRequest<'a> {
    pub(crate) queue: &'a str,
    /// If it is empty, the broker chooses a tag.
    pub(crate) consumer_tag: &'a [u8],
    pub(crate) no_ack: bool,
    pub(crate) exclusive: bool,
    pub(crate) arguments: TableView<'a>,
}

/// How a call has succeeded.
#[derive(Debug)]
pub(crate) enum Answer {
    /// The answer to each call that names no other.
    Done,
    QueueDeclared {
        name: Name,
        message_count: u32,
        consumer_count: u32,
    },
    QueuePurged {
        message_count: u32,
    },
    QueueDeleted {
        message_count: u32,
    },
    Subscribed {
        consumer_tag: Box<[u8]>,
    },
    Cancelled {
        consumer_tag: Box<[u8]>,
    },
    QueueEmpty,
}

/// Where a call stands after one of its steps.
#[derive(Debug)]
pub(super) enum Progress {
    Answered(Answer),
    Waiting(PendingCall),
    /// The call is over and gets no answer, as when it only reads and the client is leaving.
    Skipped,
}

/// What a call waits for.
#[derive(Debug)]
pub(super) enum PendingCall {
    Topology(PendingTopologyCall),
    /// The catalog, to make the queue for direct replies that `consumer` will then consume.
    DeclareReplyQueue {
        name: Name,
        consumer: Box<NewConsumer>,
    },
    /// The queue's reply. So do the next two.
    Consume {
        serial: u32,
        tag: Box<[u8]>,
    },
    Cancel {
        serial: u32,
        tag: Box<[u8]>,
    },
    Get {
        serial: u32,
    },
    Commit(PendingCommit),
}
