//! Turns the methods that declare, bind and delete into commands for the catalog, and finds the queues that methods name.

use std::sync::Arc;

use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Method, ReplyCode};
use crate::auth::{Permission, Resource};
use crate::base::Name;
use crate::catalog::{Binding, Command, Destination, QueueDef};
use crate::message::TableView;

/// What a channel remembers of the topology: the queue that an empty name stands for.
#[derive(Debug, Default)]
pub(crate) struct Topology {
    pub(crate) last_declared: Option<Name>,
}

/// A method that the catalog alone can carry out.
pub(crate) struct TopologyChange {
    pub(crate) command: Command,
    pub(crate) reply: Method<'static>,
    pub(crate) nowait: bool,
}

impl Topology {
    pub(crate) fn queue_name(&self, given: &str) -> Result<Name, AmqpError> {
        let none = || AmqpError::new(ReplyCode::NotFound, "no previously declared queue");
        if given.is_empty() {
            self.last_declared.clone().ok_or_else(none)
        } else {
            Ok(strip_newlines(given))
        }
    }

    /// The queue that a get, consume or purge names, if the client may read it.
    pub(crate) fn readable_queue<'a>(
        &self,
        given: &str,
        cx: &mut ChannelContext<'a>,
    ) -> Result<&'a Arc<QueueDef>, AmqpError> {
        let name = self.queue_name(given)?;
        cx.connection
            .access
            .check(Permission::Read, Resource::Queue(&name))?;
        Ok(cx.vhost()?.usable_queue(&name, Some(cx.connection.id))?)
    }

    /// The change that `method` asks for, or `None` if it is another kind of method.
    pub(crate) fn change(
        &self,
        method: Method,
        vhost: &Name,
    ) -> Result<Option<TopologyChange>, AmqpError> {
        let vhost = vhost.clone();
        let binding =
            |source: &str, destination, routing_key: &[u8], arguments: TableView| Binding {
                vhost: vhost.clone(),
                source: strip_newlines(source),
                destination,
                routing_key: routing_key.to_vec(),
                arguments: arguments.to_table(),
            };
        let queue_binding = |given: &str, source, routing_key: &[u8], arguments| {
            let name = self.queue_name(given)?;
            // When the queue's name is left out, an empty key stands for it too.
            let routing_key = if given.is_empty() && routing_key.is_empty() {
                name.as_bytes()
            } else {
                routing_key
            };
            Ok::<_, AmqpError>(binding(
                source,
                Destination::Queue(name.clone()),
                routing_key,
                arguments,
            ))
        };
        let (command, reply, nowait) = match method {
            Method::ExchangeDeclare {
                exchange,
                kind,
                durable,
                auto_delete,
                internal,
                nowait,
                arguments,
                ..
            } => {
                let (name, kind, arguments) =
                    (strip_newlines(exchange), kind.into(), arguments.to_table());
                let command = Command::DeclareExchange {
                    vhost,
                    name,
                    kind,
                    durable,
                    auto_delete,
                    internal,
                    arguments,
                };
                (command, Method::ExchangeDeclareOk, nowait)
            }
            Method::ExchangeDelete {
                exchange,
                if_unused,
                nowait,
            } => (
                Command::DeleteExchange {
                    vhost,
                    name: strip_newlines(exchange),
                    if_unused,
                },
                Method::ExchangeDeleteOk,
                nowait,
            ),
            Method::ExchangeBind {
                destination,
                source,
                routing_key,
                nowait,
                arguments,
            } => {
                let binding = binding(
                    source,
                    Destination::Exchange(strip_newlines(destination)),
                    routing_key,
                    arguments,
                );
                (Command::Bind(binding), Method::ExchangeBindOk, nowait)
            }
            Method::ExchangeUnbind {
                destination,
                source,
                routing_key,
                nowait,
                arguments,
            } => {
                let binding = binding(
                    source,
                    Destination::Exchange(strip_newlines(destination)),
                    routing_key,
                    arguments,
                );
                (Command::Unbind(binding), Method::ExchangeUnbindOk, nowait)
            }
            Method::QueueBind {
                queue,
                exchange,
                routing_key,
                nowait,
                arguments,
            } => (
                Command::Bind(queue_binding(queue, exchange, routing_key, arguments)?),
                Method::QueueBindOk,
                nowait,
            ),
            Method::QueueUnbind {
                queue,
                exchange,
                routing_key,
                arguments,
            } => (
                Command::Unbind(queue_binding(queue, exchange, routing_key, arguments)?),
                Method::QueueUnbindOk,
                false,
            ),
            _ => return Ok(None),
        };
        Ok(Some(TopologyChange {
            command,
            reply,
            nowait,
        }))
    }
}

/// Checks that the client may give a command. Returns whether the catalog already is as the command would make it.
pub(crate) fn authorise(command: &Command, cx: &mut ChannelContext) -> Result<bool, AmqpError> {
    let vhost = cx.vhost()?;
    cx.connection.access.check_command(command, vhost)?;
    if let Command::Bind(binding) | Command::Unbind(binding) = command
        && let Destination::Queue(name) = &binding.destination
        && vhost.queue(name).is_some()
    {
        vhost.usable_queue(name, Some(cx.connection.id))?;
    }
    Ok(vhost.is_noop(command)?)
}

/// A name without line breaks, which RabbitMQ drops too.
pub(crate) fn strip_newlines(name: &str) -> Name {
    name.replace(['\r', '\n'], "").into()
}
