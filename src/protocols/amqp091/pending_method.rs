//! The methods that a channel cannot answer alone. Each is a short exchange with the catalog or a queue, and the channel
//! holds its later frames until that is over.

use std::time::Duration;

use super::channel_context::ChannelContext;
use super::codec::{AmqpError, Method, ReplyCode};
use super::deliveries::{ConsumeRequest, Deliveries, SettledDelivery};
use super::lease::no_lease;
use super::publisher::{Publisher, REPLY_TO};
use super::topology::{Topology, TopologyChange, authorise, strip_newlines};
use crate::auth::{Permission, Resource};
use crate::base::{ChannelId, Counter, Name, QueueRef};
use crate::catalog::{Command, Membership, QueueDef};
use crate::message::{ConsumerOptions, QueueKind, QueueRequest, Reply, TableView};

/// The serial under which a channel asks for a queue's counts. Calls that change something use 0,
/// so the late reply to a read that was given up is never taken for theirs.
pub(crate) const DESCRIBE_SERIAL: u32 = u32::MAX;

/// What a channel is waiting for.
#[derive(Debug)]
pub(crate) enum PendingMethod {
    /// The catalog's outcome, and then this reply.
    Command(Method<'static>),
    /// The catalog's outcome, and then the queue's counts.
    Declare {
        name: Name,
        command: Box<Command>,
    },
    /// The counts for a `declare-ok`. A passive declare has no command.
    Describe {
        name: Name,
        command: Option<Box<Command>>,
        queue: QueueRef,
    },
    DeclareReplyQueue {
        name: Name,
        application: Box<ConsumeRequest>,
    },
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
    Purge(Name, QueueRef),
    /// In a cluster: the catalog's outcome, and then the deletion.
    PrepareDelete(Name, QueueRequest),
    Delete(Name, QueueRef),
    Commit {
        awaited_syncs: usize,
        /// Those whose deliveries it settles.
        entries: Vec<u32>,
    },
}

/// The parts of a channel that calls work on.
pub(crate) struct MethodHandler<'a, 'b> {
    pub(crate) id: ChannelId,
    /// Whether the client asked for no reply.
    pub(crate) nowait: bool,
    /// Whether the client is leaving, and the calls that only read are passed over.
    pub(crate) has_stopped_reading: bool,
    pub(crate) topology: &'a mut Topology,
    pub(crate) publisher: &'a mut Publisher,
    pub(crate) deliveries: &'a mut Deliveries,
    pub(crate) cx: &'a mut ChannelContext<'b>,
}

/// What is still to be waited for, if anything.
pub(crate) type Progress = Result<Option<PendingMethod>, AmqpError>;

impl MethodHandler<'_, '_> {
    pub(crate) fn start(&mut self, method: Method, prefetch_count: u16) -> Progress {
        match method {
            Method::BasicConsume { .. } | Method::BasicGet { .. }
                if self.has_stopped_reading || self.cx.connection.has_hung_up =>
            {
                Ok(None)
            }
            Method::BasicCancel { .. } if self.has_stopped_reading => Ok(None),
            Method::ExchangeDeclare {
                exchange,
                passive: true,
                nowait,
                ..
            } if !exchange.is_empty() => {
                self.nowait = nowait;
                self.cx.vhost()?.find_exchange(&strip_newlines(exchange))?;
                self.reply(Method::ExchangeDeclareOk)
            }
            Method::QueueDeclare {
                queue,
                passive,
                durable,
                exclusive,
                auto_delete,
                nowait,
                arguments,
            } => {
                self.nowait = nowait;
                self.cx.server.churn.queues_declared.add(1);
                if queue == REPLY_TO {
                    return self.reply(Method::QueueDeclareOk {
                        queue,
                        message_count: 0,
                        consumer_count: 1,
                    });
                }
                if passive
                    || queue
                        .strip_prefix(REPLY_TO)
                        .is_some_and(|rest| rest.starts_with('.'))
                {
                    return self.declare(self.topology.queue_name(queue)?, None);
                }
                let (vhost, server_named) = (
                    self.cx.connection.login.vhost.clone(),
                    strip_newlines(queue).is_empty(),
                );
                let name = if server_named {
                    self.cx.generate_name("amq.gen-").into()
                } else {
                    strip_newlines(queue)
                };
                let (owner, arguments) = (
                    exclusive.then_some(self.cx.connection.id),
                    arguments.to_table(),
                );
                self.cx.connection.owns_queues |= exclusive;
                let command = Command::DeclareQueue {
                    vhost,
                    name: name.clone(),
                    durable,
                    auto_delete,
                    owner,
                    server_named,
                    arguments,
                };
                self.declare(name, Some(command.into()))
            }
            Method::QueuePurge { queue, nowait } => {
                self.nowait = nowait;
                let queue = self.topology.readable_queue(queue, self.cx)?;
                self.ask(
                    queue.queue,
                    QueueRequest::Purge,
                    PendingMethod::Purge(queue.name.clone(), queue.queue),
                )
            }
            Method::QueueDelete {
                queue,
                if_unused,
                if_empty,
                nowait,
            } => {
                self.nowait = nowait;
                let (name, op) = (
                    self.topology.queue_name(queue)?,
                    QueueRequest::Delete {
                        if_unused,
                        if_empty,
                    },
                );
                let def = self.deletable_queue(&name)?;
                let Some(prelude) = def.and_then(QueueDef::pre_delete_command) else {
                    return self.delete(name, op);
                };
                self.cx.submit(self.id, prelude);
                Ok(Some(PendingMethod::PrepareDelete(name, op)))
            }
            Method::BasicConsume {
                queue,
                consumer_tag,
                no_ack,
                exclusive,
                nowait,
                arguments,
                ..
            } => {
                self.nowait = nowait;
                let borrows = !no_ack && self.deliveries.shared_prefetch() != 0;
                let options = ConsumerOptions {
                    no_ack,
                    exclusive,
                    prefetch_count,
                    uses_global_prefetch: borrows,
                    ..ConsumerOptions::default()
                };
                let application = self.check_application(consumer_tag, options, arguments)?;
                if queue == REPLY_TO {
                    return self.consume_replies(application);
                }
                let queue = self.topology.readable_queue(queue, self.cx)?;
                self.consume(queue, application)
            }
            Method::BasicCancel {
                consumer_tag,
                nowait,
            } => {
                self.nowait = nowait;
                let Some(serial) = self.deliveries.serial_of(consumer_tag) else {
                    return self.reply(Method::BasicCancelOk { consumer_tag });
                };
                self.deliveries
                    .send_request(serial, QueueRequest::Cancel, self.cx);
                Ok(Some(PendingMethod::Cancel {
                    serial,
                    tag: consumer_tag.into(),
                }))
            }
            Method::BasicGet { queue, no_ack } => {
                let queue = self.topology.readable_queue(queue, self.cx)?;
                Ok(Some(PendingMethod::Get {
                    serial: self.deliveries.get(queue, no_ack, self.cx),
                }))
            }
            Method::TxCommit => self.commit(),
            _ => self.change(method),
        }
    }

    /// Goes on once the catalog has carried out the call's command.
    pub(crate) fn handle_applied(&mut self, call: PendingMethod) -> Progress {
        match call {
            PendingMethod::Command(reply) => self.reply(reply),
            PendingMethod::Declare { name, command } => match self.cx.vhost()?.queue(&name) {
                Some(queue) => self.describe(queue.queue, name, Some(command)),
                None => self.declared(name, 0, 0),
            },
            PendingMethod::DeclareReplyQueue { .. } if self.has_stopped_reading => Ok(None),
            PendingMethod::DeclareReplyQueue { name, application } => {
                let queue = self.cx.vhost()?.find_queue(&name)?;
                self.publisher.reply_address = Some(name);
                self.consume(queue, *application)
            }
            PendingMethod::PrepareDelete(name, op) => self.delete(name, op),
            call => Ok(Some(call)),
        }
    }

    pub(crate) fn handle_reply(&mut self, call: PendingMethod, reply: Reply) -> Progress {
        match (call, reply) {
            (PendingMethod::Describe { name, .. }, Reply::Counts { ready, consumers }) => {
                self.declared(name, ready, consumers)
            }
            (PendingMethod::Describe { name, .. }, Reply::Refused(_)) => self.refuse(&name, reply),
            (PendingMethod::Describe { name, .. }, _) if !self.cx.has_lease => {
                self.refuse(&name, reply)
            }
            (PendingMethod::Describe { name, command, .. }, _) => self.declare(name, command),
            (PendingMethod::Consume { tag, .. }, Reply::Done) => {
                self.reply(Method::BasicConsumeOk { consumer_tag: &tag })
            }
            (PendingMethod::Cancel { serial, tag }, _) => {
                if self.deliveries.queue_name(serial) == self.publisher.reply_address.as_ref() {
                    self.publisher.reply_address = None;
                }
                self.deliveries.unsubscribe(serial, self.cx);
                self.reply(Method::BasicCancelOk { consumer_tag: &tag })
            }
            (PendingMethod::Get { serial, .. }, Reply::Empty) => {
                self.deliveries.tally.add(Counter::GetEmpty, 1);
                self.deliveries.end_get(serial);
                self.reply(Method::BasicGetEmpty)
            }
            (PendingMethod::Purge(..), Reply::Removed(message_count)) => {
                self.reply(Method::QueuePurgeOk { message_count })
            }
            (PendingMethod::Delete(..), Reply::Removed(message_count)) => {
                self.reply(Method::QueueDeleteOk { message_count })
            }
            (
                PendingMethod::Commit {
                    awaited_syncs,
                    entries,
                },
                _,
            ) => self.finish_commit(awaited_syncs - 1, entries),
            (PendingMethod::Consume { serial, .. } | PendingMethod::Get { serial, .. }, _) => self
                .refuse(
                    self.deliveries.queue_name(serial).map_or("", |name| name),
                    reply,
                ),
            (PendingMethod::Purge(name, _) | PendingMethod::Delete(name, _), _) => {
                self.refuse(&name, reply)
            }
            (
                call @ (PendingMethod::Command(_)
                | PendingMethod::Declare { .. }
                | PendingMethod::DeclareReplyQueue { .. }
                | PendingMethod::PrepareDelete(..)),
                _,
            ) => Ok(Some(call)),
        }
    }

    /// Goes on once some of the channel's publishes have their verdicts.
    pub(crate) fn handle_confirmed(&mut self, call: PendingMethod) -> Progress {
        match call {
            PendingMethod::Commit {
                awaited_syncs,
                entries,
            } => self.finish_commit(awaited_syncs, entries),
            call => Ok(Some(call)),
        }
    }

    /// A queue has lost what the holder `serial` had of it. With the serial 0, it has lost a sync that was under way.
    pub(crate) fn handle_lapsed(&mut self, call: PendingMethod, serial: u32) -> Progress {
        match &call {
            PendingMethod::Commit {
                awaited_syncs: 1..,
                entries,
            } if serial == 0 || entries.contains(&serial) => {
                let text = "partial tx completion: a failover may have lost its acknowledgements";
                Err(AmqpError::new(ReplyCode::PreconditionFailed, text))
            }
            _ => Ok(Some(call)),
        }
    }

    /// Ends a commit if its messages are confirmed and its acknowledgements are synced.
    fn finish_commit(&mut self, awaited_syncs: usize, entries: Vec<u32>) -> Progress {
        match (awaited_syncs == 0)
            .then(|| self.publisher.commit_result())
            .flatten()
        {
            None => Ok(Some(PendingMethod::Commit {
                awaited_syncs,
                entries,
            })),
            Some(true) => self.reply(Method::TxCommitOk),
            Some(false) => Err(AmqpError::new(
                ReplyCode::PreconditionFailed,
                "partial tx completion: a queue is full or down",
            )),
        }
    }

    fn change(&mut self, method: Method) -> Progress {
        let unexpected = || {
            AmqpError::new(
                ReplyCode::CommandInvalid,
                format!("unexpected method {}", method.id()),
            )
        };
        let TopologyChange {
            command,
            reply,
            nowait,
        } = self
            .topology
            .change(method, &self.cx.connection.login.vhost)?
            .ok_or_else(unexpected)?;
        self.nowait = nowait;
        if self.may_skip(&command)? {
            return self.reply(reply);
        }
        self.cx.submit(self.id, command);
        Ok(Some(PendingMethod::Command(reply)))
    }

    /// Checks that the client may give a command, and returns whether every node already is as the
    /// command would make it.
    fn may_skip(&mut self, command: &Command) -> Result<bool, AmqpError> {
        Ok(authorise(command, self.cx)? && self.cx.is_acknowledged)
    }

    fn declare(&mut self, name: Name, command: Option<Box<Command>>) -> Progress {
        if let Some(needed) = &command
            && !self.may_skip(needed)?
        {
            let command = needed.clone();
            self.cx.submit(self.id, Command::clone(needed));
            return Ok(Some(PendingMethod::Declare { name, command }));
        }
        let queue = self.cx.vhost()?.find_queue(&name)?;
        if queue.settings.kind != QueueKind::Reply {
            self.cx
                .vhost()?
                .usable_queue(&name, Some(self.cx.connection.id))?;
        }
        self.describe(queue.queue, name, command)
    }

    fn describe(&mut self, queue: QueueRef, name: Name, command: Option<Box<Command>>) -> Progress {
        if self.has_stopped_reading {
            self.topology.last_declared = Some(name);
            return Ok(None);
        }
        self.cx
            .send_request(self.id, DESCRIBE_SERIAL, queue, QueueRequest::Describe);
        Ok(Some(PendingMethod::Describe {
            name,
            command,
            queue,
        }))
    }

    fn declared(&mut self, name: Name, message_count: u32, consumer_count: u32) -> Progress {
        self.topology.last_declared = Some(name.clone());
        self.reply(Method::QueueDeclareOk {
            queue: &name,
            message_count,
            consumer_count,
        })
    }

    fn delete(&mut self, name: Name, op: QueueRequest) -> Progress {
        let was_absent = Method::QueueDeleteOk { message_count: 0 };
        match self.deletable_queue(&name)?.map(|def| def.queue) {
            Some(queue) => self.ask(queue, op, PendingMethod::Delete(name, queue)),
            None if self.cx.is_acknowledged => self.reply(was_absent),
            // Another node may still have the queue, until a change that comes after is acknowledged.
            None => {
                let probe = Command::Membership(Membership::Probe);
                self.cx.submit(self.id, probe);
                Ok(Some(PendingMethod::Command(was_absent)))
            }
        }
    }

    fn deletable_queue(&mut self, name: &str) -> Result<Option<&QueueDef>, AmqpError> {
        self.cx
            .connection
            .access
            .check(Permission::Configure, Resource::Queue(name))?;
        let vhost = self.cx.vhost()?;
        vhost
            .queue(name)
            .map(|_| Ok(&**vhost.usable_queue(name, Some(self.cx.connection.id))?))
            .transpose()
    }

    fn check_application(
        &mut self,
        tag: &[u8],
        options: ConsumerOptions,
        arguments: TableView,
    ) -> Result<ConsumeRequest, AmqpError> {
        if self.deliveries.serial_of(tag).is_some() {
            let text = format!(
                "attempt to reuse consumer tag '{}'",
                String::from_utf8_lossy(tag)
            );
            return Err(AmqpError::new(ReplyCode::NotAllowed, text));
        }
        let limit = self.cx.server.amqp.consumer_max_per_channel;
        if let Some(limit) = limit.filter(|&limit| self.deliveries.consumer_count() as u64 >= limit)
        {
            return Err(AmqpError::new(
                ReplyCode::NotAllowed,
                format!("reached maximum ({limit}) of consumers per channel"),
            ));
        }
        let integer = |name: &str, least: i64, allowed: &str| {
            let invalid = || {
                AmqpError::new(
                    ReplyCode::PreconditionFailed,
                    format!("invalid arg '{name}': {allowed}"),
                )
            };
            arguments
                .get(name)
                .map(|value| value.as_i64().filter(|&n| n >= least).ok_or_else(invalid))
                .transpose()
        };
        let priority = integer("x-priority", i64::MIN, "it must be an integer")?.unwrap_or(0);
        let timeout = integer(
            "x-consumer-timeout",
            1,
            "it must be a positive number of milliseconds",
        )?;
        if arguments.get("x-stream-offset").is_some() {
            return Err(AmqpError::new(
                ReplyCode::PreconditionFailed,
                "invalid arg 'x-stream-offset': there are no streams",
            ));
        }
        Ok(ConsumeRequest {
            tag: if tag.is_empty() {
                self.cx.generate_name("amq.ctag-").into_bytes().into()
            } else {
                tag.into()
            },
            options: ConsumerOptions {
                priority: priority.clamp(i32::MIN.into(), i32::MAX.into()) as i32,
                ..options
            },
            arguments: arguments.to_table(),
            timeout: timeout.map(|ms| Duration::from_millis(ms as u64)),
        })
    }

    fn consume(&mut self, queue: &QueueDef, application: ConsumeRequest) -> Progress {
        if queue.settings.kind == QueueKind::Quorum && self.deliveries.shared_prefetch() != 0 {
            let text = format!(
                "queue '{}' in vhost '{}' does not support global qos",
                queue.name, queue.vhost
            );
            return Err(AmqpError::new(ReplyCode::NotImplemented, text));
        }
        let tag = application.tag.clone();
        Ok(Some(PendingMethod::Consume {
            serial: self.deliveries.subscribe(queue, application, self.cx),
            tag,
        }))
    }

    fn consume_replies(&mut self, application: ConsumeRequest) -> Progress {
        if self.publisher.reply_address.is_some() {
            return Err(AmqpError::new(
                ReplyCode::PreconditionFailed,
                "reply consumer already set",
            ));
        }
        if !application.options.no_ack {
            return Err(AmqpError::new(
                ReplyCode::PreconditionFailed,
                "reply consumer cannot acknowledge",
            ));
        }
        let name: Name = self.cx.generate_name(&format!("{REPLY_TO}.")).into();
        let (vhost, owner) = (
            self.cx.connection.login.vhost.clone(),
            self.cx.connection.id,
        );
        self.cx.connection.owns_queues = true;
        self.cx.submit(
            self.id,
            Command::DeclareReplyQueue {
                vhost,
                name: name.clone(),
                owner,
            },
        );
        Ok(Some(PendingMethod::DeclareReplyQueue {
            name,
            application: application.into(),
        }))
    }

    fn commit(&mut self) -> Progress {
        let transaction = self.publisher.take_transaction(self.cx)?;
        if transaction
            .settlements
            .iter()
            .any(|settlement| self.deliveries.was_requeued(settlement))
        {
            let text = "the transaction was not committed: a failover or a timeout has requeued a message that it acknowledges";
            return Err(AmqpError::new(ReplyCode::PreconditionFailed, text));
        }
        self.publisher.commit(&transaction, self.cx);
        let mut entries: Vec<u32> = transaction
            .settlements
            .iter()
            .map(SettledDelivery::entry)
            .collect();
        entries.dedup();
        let settle = |settlement| self.deliveries.settle(settlement, self.cx);
        let mut queues: Vec<QueueRef> = transaction
            .settlements
            .into_iter()
            .filter_map(settle)
            .collect();
        queues.sort_unstable();
        queues.dedup();
        queues
            .iter()
            .for_each(|&queue| self.cx.send_request(self.id, 0, queue, QueueRequest::Sync));
        self.finish_commit(queues.len(), entries)
    }

    fn ask(&mut self, queue: QueueRef, op: QueueRequest, call: PendingMethod) -> Progress {
        self.cx.send_request(self.id, 0, queue, op);
        Ok(Some(call))
    }

    fn reply(&mut self, method: Method) -> Progress {
        if !self.nowait {
            self.cx.out.method(self.id.number, method);
        }
        Ok(None)
    }

    /// Ends a call that its queue has turned down.
    fn refuse(&self, queue: &str, reply: Reply) -> Progress {
        if reply == Reply::Gone && !self.cx.has_lease {
            return Err(no_lease(&format!("queue '{queue}' could not be looked up")));
        }
        reply.into_result(queue, &self.cx.connection.login.vhost)?;
        Ok(None)
    }
}
