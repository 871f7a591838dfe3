//! Translates between methods and the client core's calls. It holds no rule of the broker.

use super::codec::{Method, MethodId};
use crate::auth::Resource;
use crate::client::{
    Answer, BindingRequest, Call, ConsumeRequest, ExchangeDeclaration, QueueDeclaration,
};

/// What a channel must remember of a method in order to answer it later.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallingMethod {
    pub(super) id: MethodId,
    /// Whether the client asked for no reply. An error is reported all the same.
    nowait: bool,
}

/// The call that `method` stands for. It is `None` for a method that the channel handles alone.
pub(super) fn to_call(method: Method<'_>) -> Option<Call<'_>> {
    let call = match method {
        // A passive declare of the default exchange is refused, as any other declare of it is.
        Method::ExchangeDeclare {
            exchange,
            passive: true,
            ..
        } if !exchange.is_empty() => Call::CheckExchange { name: exchange },
        Method::ExchangeDeclare {
            exchange,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
            ..
        } => Call::DeclareExchange(ExchangeDeclaration {
            name: exchange,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
        }),
        Method::ExchangeDelete {
            exchange,
            if_unused,
            ..
        } => Call::DeleteExchange {
            name: exchange,
            if_unused,
        },
        Method::ExchangeBind {
            destination,
            source,
            routing_key,
            arguments,
            ..
        } => Call::Bind(BindingRequest {
            source,
            destination: Resource::Exchange(destination),
            routing_key,
            arguments,
        }),
        Method::ExchangeUnbind {
            destination,
            source,
            routing_key,
            arguments,
            ..
        } => Call::Unbind(BindingRequest {
            source,
            destination: Resource::Exchange(destination),
            routing_key,
            arguments,
        }),
        Method::QueueBind {
            queue,
            exchange,
            routing_key,
            arguments,
            ..
        } => Call::Bind(BindingRequest {
            source: exchange,
            destination: Resource::Queue(queue),
            routing_key,
            arguments,
        }),
        Method::QueueUnbind {
            queue,
            exchange,
            routing_key,
            arguments,
        } => Call::Unbind(BindingRequest {
            source: exchange,
            destination: Resource::Queue(queue),
            routing_key,
            arguments,
        }),
        Method::QueueDeclare {
            queue,
            passive,
            durable,
            exclusive,
            auto_delete,
            arguments,
            ..
        } => Call::DeclareQueue(QueueDeclaration {
            name: queue,
            passive,
            durable,
            exclusive,
            auto_delete,
            arguments,
        }),
        Method::QueuePurge { queue, .. } => Call::PurgeQueue { name: queue },
        Method::QueueDelete {
            queue,
            if_unused,
            if_empty,
            ..
        } => Call::DeleteQueue {
            name: queue,
            if_unused,
            if_empty,
        },
        Method::BasicConsume {
            queue,
            consumer_tag,
            no_ack,
            exclusive,
            arguments,
            ..
        } => Call::Consume(ConsumeRequest {
            queue,
            consumer_tag,
            no_ack,
            exclusive,
            arguments,
        }),
        Method::BasicCancel { consumer_tag, .. } => Call::Cancel { consumer_tag },
        Method::BasicGet { queue, no_ack } => Call::Get { queue, no_ack },
        Method::TxCommit => Call::Commit,
        _ => return None,
    };
    Some(call)
}

impl CallingMethod {
    pub(super) fn new(method: &Method) -> Self {
        let nowait = match *method {
            Method::ExchangeDeclare { nowait, .. }
            | Method::ExchangeDelete { nowait, .. }
            | Method::ExchangeBind { nowait, .. }
            | Method::ExchangeUnbind { nowait, .. }
            | Method::QueueDeclare { nowait, .. }
            | Method::QueueBind { nowait, .. }
            | Method::QueuePurge { nowait, .. }
            | Method::QueueDelete { nowait, .. }
            | Method::BasicConsume { nowait, .. }
            | Method::BasicCancel { nowait, .. } => nowait,
            _ => false,
        };
        Self {
            id: method.id(),
            nowait,
        }
    }

    /// The method that gives `answer` to the client, unless it asked for none.
    pub(super) fn reply(self, answer: &Answer) -> Option<Method<'_>> {
        if self.nowait {
            return None;
        }
        let reply = match *answer {
            Answer::Done => match self.id {
                MethodId::EXCHANGE_DECLARE => Method::ExchangeDeclareOk,
                MethodId::EXCHANGE_DELETE => Method::ExchangeDeleteOk,
                MethodId::EXCHANGE_BIND => Method::ExchangeBindOk,
                MethodId::EXCHANGE_UNBIND => Method::ExchangeUnbindOk,
                MethodId::QUEUE_BIND => Method::QueueBindOk,
                MethodId::QUEUE_UNBIND => Method::QueueUnbindOk,
                MethodId::TX_COMMIT => Method::TxCommitOk,
                other => unreachable!("{other} has an answer of its own"),
            },
            Answer::QueueDeclared {
                ref name,
                message_count,
                consumer_count,
            } => Method::QueueDeclareOk {
                queue: name,
                message_count,
                consumer_count,
            },
            Answer::QueuePurged { message_count } => Method::QueuePurgeOk { message_count },
            Answer::QueueDeleted { message_count } => Method::QueueDeleteOk { message_count },
            Answer::Subscribed { ref consumer_tag } => Method::BasicConsumeOk { consumer_tag },
            Answer::Cancelled { ref consumer_tag } => Method::BasicCancelOk { consumer_tag },
            Answer::QueueEmpty => Method::BasicGetEmpty,
        };
        Some(reply)
    }
}
