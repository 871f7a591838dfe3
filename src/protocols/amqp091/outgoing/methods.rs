//! Translates a bridge's requests into methods, and the server's methods into notices.

use super::{Arrival, Confirm, Notice, Request};
use crate::auth::Resource;
use crate::base::{Error, ErrorKind};
use crate::client::{Answer, BindingRequest, Call};
use crate::message::{Message, TableView};
use crate::protocols::amqp091::codec::{Method, ReplyCode};

pub(super) fn of_request(request: Request) -> Method {
    match request {
        Request::Call(call) => of_call(call),
        Request::SetPrefetch(prefetch_count) => Method::BasicQos {
            prefetch_size: 0,
            prefetch_count,
            global: false,
        },
        Request::SelectConfirms => Method::ConfirmSelect { nowait: false },
    }
}

fn of_call(call: Call) -> Method {
    let nowait = false;
    match call {
        Call::DeclareExchange(it) => Method::ExchangeDeclare {
            exchange: it.name,
            kind: it.kind,
            passive: false,
            durable: it.durable,
            auto_delete: it.auto_delete,
            internal: it.internal,
            nowait,
            arguments: it.arguments,
        },
        Call::CheckExchange { name } => Method::ExchangeDeclare {
            exchange: name,
            kind: "direct",
            passive: true,
            durable: false,
            auto_delete: false,
            internal: false,
            nowait,
            arguments: TableView::EMPTY,
        },
        Call::DeleteExchange { name, if_unused } => Method::ExchangeDelete {
            exchange: name,
            if_unused,
            nowait,
        },
        Call::Bind(binding) => bind(binding),
        Call::Unbind(binding) => unbind(binding),
        Call::DeclareQueue(it) => Method::QueueDeclare {
            queue: it.name,
            passive: it.passive,
            durable: it.durable,
            exclusive: it.exclusive,
            auto_delete: it.auto_delete,
            nowait,
            arguments: it.arguments,
        },
        Call::PurgeQueue { name } => Method::QueuePurge {
            queue: name,
            nowait,
        },
        Call::DeleteQueue {
            name,
            if_unused,
            if_empty,
        } => Method::QueueDelete {
            queue: name,
            if_unused,
            if_empty,
            nowait,
        },
        Call::Consume(it) => Method::BasicConsume {
            queue: it.queue,
            consumer_tag: it.consumer_tag,
            no_local: false,
            no_ack: it.no_ack,
            exclusive: it.exclusive,
            nowait,
            arguments: it.arguments,
        },
        Call::Cancel { consumer_tag } => Method::BasicCancel {
            consumer_tag,
            nowait,
        },
        Call::Get { queue, no_ack } => Method::BasicGet { queue, no_ack },
        Call::Commit => Method::TxCommit,
    }
}

fn bind(binding: BindingRequest) -> Method {
    let BindingRequest {
        source,
        routing_key,
        arguments,
        ..
    } = binding;
    match binding.destination {
        Resource::Queue(queue) => Method::QueueBind {
            queue,
            exchange: source,
            routing_key,
            nowait: false,
            arguments,
        },
        Resource::Exchange(destination) => Method::ExchangeBind {
            destination,
            source,
            routing_key,
            nowait: false,
            arguments,
        },
    }
}

fn unbind(binding: BindingRequest) -> Method {
    let BindingRequest {
        source,
        routing_key,
        arguments,
        ..
    } = binding;
    match binding.destination {
        Resource::Queue(queue) => Method::QueueUnbind {
            queue,
            exchange: source,
            routing_key,
            arguments,
        },
        Resource::Exchange(destination) => Method::ExchangeUnbind {
            destination,
            source,
            routing_key,
            nowait: false,
            arguments,
        },
    }
}

/// For a method that content follows: why it comes, and a message with only its exchange and key.
pub(super) fn arrival(method: Method) -> Option<(Arrival, Message)> {
    let (arrival, exchange, routing_key) = match method {
        Method::BasicDeliver {
            delivery_tag: tag,
            redelivered,
            exchange,
            routing_key,
            ..
        } => (
            Arrival::Delivery { tag, redelivered },
            exchange,
            routing_key,
        ),
        Method::BasicGetOk {
            delivery_tag: tag,
            redelivered,
            exchange,
            routing_key,
            ..
        } => (Arrival::Get { tag, redelivered }, exchange, routing_key),
        Method::BasicReturn {
            exchange,
            routing_key,
            ..
        } => (Arrival::Return, exchange, routing_key),
        _ => return None,
    };
    Some((
        arrival,
        Message {
            exchange,
            routing_key,
            ..Message::default()
        },
    ))
}

/// `None` for a method that a bridge has no use for.
pub(super) fn notice(method: Method) -> Option<Notice<'static>> {
    let confirmed = |number, is_cumulative, is_accepted| {
        Notice::Confirmed(Confirm {
            number,
            is_cumulative,
            is_accepted,
        })
    };
    Some(match method {
        Method::BasicAck {
            delivery_tag,
            multiple,
        } => confirmed(delivery_tag, multiple, true),
        Method::BasicNack {
            delivery_tag,
            multiple,
            ..
        } => confirmed(delivery_tag, multiple, false),
        Method::ConnectionBlocked { .. } => Notice::Blocked(true),
        Method::ConnectionUnblocked => Notice::Blocked(false),
        Method::BasicCancel { .. } => Notice::ConsumerCancelled,
        _ => Notice::Answered(answer(method)?),
    })
}

fn answer(method: Method) -> Option<Answer> {
    Some(match method {
        Method::QueueDeclareOk {
            queue,
            message_count,
            consumer_count,
        } => Answer::QueueDeclared {
            name: queue.into(),
            message_count,
            consumer_count,
        },
        Method::QueuePurgeOk { message_count } => Answer::QueuePurged { message_count },
        Method::QueueDeleteOk { message_count } => Answer::QueueDeleted { message_count },
        Method::BasicConsumeOk { consumer_tag } => Answer::Subscribed {
            consumer_tag: consumer_tag.into(),
        },
        Method::BasicCancelOk { consumer_tag } => Answer::Cancelled {
            consumer_tag: consumer_tag.into(),
        },
        Method::BasicGetEmpty => Answer::QueueEmpty,
        Method::ExchangeDeclareOk
        | Method::ExchangeDeleteOk
        | Method::ExchangeBindOk
        | Method::ExchangeUnbindOk
        | Method::QueueBindOk
        | Method::QueueUnbindOk
        | Method::BasicQosOk
        | Method::ConfirmSelectOk
        | Method::TxCommitOk => Answer::Done,
        _ => return None,
    })
}

/// The error that the server's close amounts to.
pub(super) fn refusal(reply_code: u16, reply_text: &str) -> Error {
    let kind = match ReplyCode::from_number(reply_code) {
        Some(ReplyCode::NotFound) => ErrorKind::NotFound,
        Some(ReplyCode::AccessRefused) => ErrorKind::AccessRefused,
        Some(ReplyCode::ResourceLocked) => ErrorKind::Locked,
        Some(ReplyCode::PreconditionFailed) => ErrorKind::PreconditionFailed,
        Some(ReplyCode::CommandInvalid | ReplyCode::NotImplemented) => ErrorKind::NotImplemented,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, reply_text)
}
