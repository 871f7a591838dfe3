//! Declares, binds, purges and deletes for a client, and finds the queues that its calls name.
//!
//! This module checks permissions and exclusive ownership. Whether a definition is valid, or agrees
//! with one that exists, is for the catalog to say.

use std::sync::Arc;

use super::Removal;
use super::call::{PendingCall, Progress};
use super::client_context::{DESCRIBE_SERIAL, NO_CONSUMER_SERIAL};
use super::publisher::{REPLY_TO, is_reply_queue};
use super::{
    Answer, BindingRequest, ClientContext, ExchangeDeclaration, QueueDeclaration, no_lease,
};
use crate::auth::{Permission, Resource, Verdicts};
use crate::base::{ChannelId, Error, ErrorKind, Name, QueueRef};
use crate::catalog::{Binding, Command, Destination, MembershipCommand, QueueDef};
use crate::message::{QueueKind, QueueRequest, Reply};

/// One channel's calls on exchanges, queues and bindings.
///
/// A method that starts a call returns its [`Progress`]. If the call is waiting, the channel keeps
/// it, and passes it to [`handle_applied`](Self::handle_applied) when the catalog has answered or
/// to [`handle_reply`](Self::handle_reply) when a queue has.
#[derive(Debug)]
pub(super) struct Topology {
    channel: ChannelId,
    /// The queue that an empty name stands for.
    last_declared: Option<Name>,
    /// Whether a declare ends without asking for the queue's counts, as the client is leaving.
    skips_counts: bool,
    pub(super) verdicts: Verdicts,
    /// The name that the broker chose for a declare that was undecided. Its repeat needs the same.
    generated_name: Option<Name>,
}

/// What a call on the topology waits for.
#[derive(Debug)]
pub(super) enum PendingTopologyCall {
    /// The catalog, to change an exchange or a binding.
    Change,
    /// The catalog, to make the queue. `Describe` follows.
    Declare { name: Name, command: Box<Command> },
    /// The queue's counts. The command, which a passive declare lacks, is tried again if the queue
    /// has been deleted meanwhile.
    Describe {
        name: Name,
        command: Option<Box<Command>>,
        queue: QueueRef,
    },
    /// The queue's reply.
    Purge { name: Name, queue: QueueRef },
    /// In a cluster: the catalog, to prepare the deletion. `Delete` follows.
    PrepareDelete { name: Name, request: QueueRequest },
    /// The queue's reply.
    Delete { name: Name, queue: QueueRef },
    /// In a cluster: the catalog, to show that no node has the queue any longer.
    ConfirmAbsent,
}

impl Topology {
    pub(super) fn new(channel: ChannelId) -> Self {
        Self {
            channel,
            last_declared: None,
            skips_counts: false,
            verdicts: Verdicts::default(),
            generated_name: None,
        }
    }

    /// The queue name that the client means by `given`.
    pub(super) fn resolve_queue_name(&self, given: &str) -> Result<Name, Error> {
        if !given.is_empty() {
            return Ok(strip_newlines(given));
        }
        self.last_declared
            .clone()
            .ok_or_else(|| Error::new(ErrorKind::NotFound, "no previously declared queue"))
    }

    /// The queue that a get, consume or purge names, if the client may read it.
    pub(super) fn readable_queue<'a>(
        &mut self,
        given: &str,
        context: &mut ClientContext<'a>,
    ) -> Result<&'a Arc<QueueDef>, Error> {
        let name = self.resolve_queue_name(given)?;
        context.session.access.check(
            Permission::Read,
            Resource::Queue(&name),
            &mut self.verdicts,
        )?;
        context
            .vhost()?
            .usable_queue(&name, Some(context.session.id))
    }

    pub(super) fn declare_exchange(
        &mut self,
        declaration: ExchangeDeclaration,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let command = Command::DeclareExchange {
            vhost: context.session.vhost().clone(),
            name: strip_newlines(declaration.name),
            kind: declaration.kind.into(),
            durable: declaration.durable,
            auto_delete: declaration.auto_delete,
            internal: declaration.internal,
            arguments: declaration.arguments.to_table(),
        };
        self.change(command, context)
    }

    pub(super) fn check_exchange(
        &self,
        name: &str,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        context.vhost()?.find_exchange(&strip_newlines(name))?;
        Ok(Progress::Answered(Answer::Done))
    }

    pub(super) fn delete_exchange(
        &mut self,
        name: &str,
        if_unused: bool,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let command = Command::DeleteExchange {
            vhost: context.session.vhost().clone(),
            name: strip_newlines(name),
            if_unused,
        };
        self.change(command, context)
    }

    pub(super) fn bind(
        &mut self,
        request: BindingRequest,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let binding = self.resolve_binding(request, context)?;
        self.change(Command::Bind(binding), context)
    }

    pub(super) fn unbind(
        &mut self,
        request: BindingRequest,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let binding = self.resolve_binding(request, context)?;
        self.change(Command::Unbind(binding), context)
    }

    pub(super) fn declare_queue(
        &mut self,
        declaration: QueueDeclaration,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let progress = self.start_declare(declaration, context);
        if !progress.as_ref().is_err_and(Error::is_undecided) {
            self.generated_name = None;
            context.server.churn.queues_declared.add(1);
        }
        progress
    }

    fn start_declare(
        &mut self,
        declaration: QueueDeclaration,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        // Clients declare the direct reply-to name as if it were a queue. RabbitMQ allows that.
        if declaration.name == REPLY_TO {
            return Ok(Progress::Answered(Answer::QueueDeclared {
                name: REPLY_TO.into(),
                message_count: 0,
                consumer_count: 1,
            }));
        }
        // A responder declares a reply queue to learn whether the requester is still there.
        if declaration.passive || is_reply_queue(declaration.name) {
            let name = self.resolve_queue_name(declaration.name)?;
            return self.ensure_queue(name, None, context);
        }

        let mut name = strip_newlines(declaration.name);
        let server_named = name.is_empty();
        if server_named {
            let generate = || context.generate_name("amq.gen-").into();
            name = self.generated_name.get_or_insert_with(generate).clone();
        }
        context.session.owns_queues |= declaration.exclusive;
        let command = Command::DeclareQueue {
            vhost: context.session.vhost().clone(),
            name: name.clone(),
            durable: declaration.durable,
            auto_delete: declaration.auto_delete,
            owner: declaration.exclusive.then_some(context.session.id),
            server_named,
            arguments: declaration.arguments.to_table(),
        };
        self.ensure_queue(name, Some(Box::new(command)), context)
    }

    pub(super) fn purge_queue(
        &mut self,
        name: &str,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let def = self.readable_queue(name, context)?;
        self.send_removal(def, QueueRequest::Purge, context);
        Ok(waiting(PendingTopologyCall::Purge {
            name: def.name.clone(),
            queue: def.queue,
        }))
    }

    /// `request` is the `QueueRequest::Delete` with the client's conditions.
    pub(super) fn delete_queue(
        &mut self,
        name: &str,
        request: QueueRequest,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        let name = self.resolve_queue_name(name)?;
        match deletable_queue(&name, &mut self.verdicts, context)?
            .and_then(|def| def.pre_delete_command())
        {
            Some(command) => {
                context.submit(self.channel, command);
                Ok(waiting(PendingTopologyCall::PrepareDelete {
                    name,
                    request,
                }))
            }
            None => self.send_delete(name, request, context),
        }
    }

    /// Goes on once the call's command has succeeded, and no node can serve a catalog without it.
    pub(super) fn handle_command_succeeded(
        &mut self,
        call: PendingTopologyCall,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        match call {
            PendingTopologyCall::Change => Ok(Progress::Answered(Answer::Done)),
            PendingTopologyCall::Declare { name, command } => match context.vhost()?.queue(&name) {
                Some(def) => Ok(self.describe(def.queue, name, Some(command), context)),
                // The declare succeeded, and somebody has already deleted the queue again.
                None => Ok(self.finish_declare(name, 0, 0)),
            },
            PendingTopologyCall::PrepareDelete { name, request } => {
                self.send_delete(name, request, context)
            }
            PendingTopologyCall::ConfirmAbsent => Ok(deleted(0)),
            PendingTopologyCall::Describe { .. }
            | PendingTopologyCall::Purge { .. }
            | PendingTopologyCall::Delete { .. } => Ok(waiting(call)),
        }
    }

    /// Goes on once a queue has replied.
    pub(super) fn handle_reply(
        &mut self,
        call: PendingTopologyCall,
        reply: Reply,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        match call {
            PendingTopologyCall::Describe { name, command, .. } => match reply {
                Reply::Counts { ready, consumers } => {
                    Ok(self.finish_declare(name, ready, consumers))
                }
                Reply::Refused(_) => end_refused_call(&name, reply, context),
                _ if !context.has_lease => end_refused_call(&name, reply, context),
                // The queue was deleted before it could answer, and the catalog now shows that.
                _ => self.ensure_queue(name, command, context),
            },
            PendingTopologyCall::Purge { name, .. } => match reply {
                Reply::Removed(message_count) => {
                    Ok(Progress::Answered(Answer::QueuePurged { message_count }))
                }
                _ => end_refused_call(&name, reply, context),
            },
            PendingTopologyCall::Delete { name, .. } => match reply {
                Reply::Removed(message_count) => Ok(deleted(message_count)),
                _ => end_refused_call(&name, reply, context),
            },
            PendingTopologyCall::Change
            | PendingTopologyCall::Declare { .. }
            | PendingTopologyCall::PrepareDelete { .. }
            | PendingTopologyCall::ConfirmAbsent => Ok(waiting(call)),
        }
    }

    /// Makes later declares end as soon as the queue exists.
    pub(super) fn skip_counts(&mut self) {
        self.skips_counts = true;
    }

    /// Makes `name` the queue that an empty name stands for.
    pub(super) fn set_last_declared(&mut self, name: Name) {
        self.last_declared = Some(name);
    }

    fn resolve_binding(
        &self,
        request: BindingRequest,
        context: &ClientContext,
    ) -> Result<Binding, Error> {
        let mut routing_key = request.routing_key.to_vec();
        let destination = match request.destination {
            Resource::Exchange(name) => Destination::Exchange(strip_newlines(name)),
            Resource::Queue(given) => {
                let name = self.resolve_queue_name(given)?;
                // When the queue's name is left out, an empty key stands for that name too.
                if given.is_empty() && routing_key.is_empty() {
                    routing_key.extend_from_slice(name.as_bytes());
                }
                Destination::Queue(name)
            }
        };
        Ok(Binding {
            vhost: context.session.vhost().clone(),
            source: strip_newlines(request.source),
            destination,
            routing_key,
            arguments: request.arguments.to_table(),
        })
    }

    /// Starts a call that the catalog alone can carry out.
    fn change(&mut self, command: Command, context: &mut ClientContext) -> Result<Progress, Error> {
        authorise(&command, &mut self.verdicts, context)?;
        if is_in_effect(&command, context)? {
            return Ok(Progress::Answered(Answer::Done));
        }
        context.submit(self.channel, command);
        Ok(waiting(PendingTopologyCall::Change))
    }

    /// Carries out a declare's `command` if that is needed, and then asks for the queue's counts.
    fn ensure_queue(
        &mut self,
        name: Name,
        command: Option<Box<Command>>,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        if let Some(command) = &command {
            authorise(command, &mut self.verdicts, context)?;
            if !is_in_effect(command, context)? {
                context.submit(self.channel, Command::clone(command));
                let command = command.clone();
                return Ok(waiting(PendingTopologyCall::Declare { name, command }));
            }
        }
        let vhost = context.vhost()?;
        let def = vhost.find_queue(&name)?;
        // A reply queue is exclusive to the requester, but any responder may ask about it.
        if def.settings.kind != QueueKind::Reply {
            vhost.usable_queue(&name, Some(context.session.id))?;
        }
        Ok(self.describe(def.queue, name, command, context))
    }

    fn describe(
        &mut self,
        queue: QueueRef,
        name: Name,
        command: Option<Box<Command>>,
        context: &mut ClientContext,
    ) -> Progress {
        if self.skips_counts {
            self.set_last_declared(name);
            return Progress::Skipped;
        }
        context.send_request(self.channel, DESCRIBE_SERIAL, queue, QueueRequest::Describe);
        waiting(PendingTopologyCall::Describe {
            name,
            command,
            queue,
        })
    }

    fn finish_declare(&mut self, name: Name, message_count: u32, consumer_count: u32) -> Progress {
        self.set_last_declared(name.clone());
        Progress::Answered(Answer::QueueDeclared {
            name,
            message_count,
            consumer_count,
        })
    }

    fn send_removal(
        &self,
        def: &Arc<QueueDef>,
        request: QueueRequest,
        context: &mut ClientContext,
    ) {
        let reply_to = context.address(self.channel, NO_CONSUMER_SERIAL);
        let removal = Removal::new(context.session.actor(), def, request);
        context.removals.expect(reply_to, removal);
        context.send_request(self.channel, NO_CONSUMER_SERIAL, def.queue, request);
    }

    /// Asks the queue to delete itself. Only it knows whether it is empty or unused.
    fn send_delete(
        &mut self,
        name: Name,
        request: QueueRequest,
        context: &mut ClientContext,
    ) -> Result<Progress, Error> {
        if let Some(def) = deletable_queue(&name, &mut self.verdicts, context)? {
            let queue = def.queue;
            self.send_removal(def, request, context);
            return Ok(waiting(PendingTopologyCall::Delete { name, queue }));
        }
        if context.is_catalog_acknowledged {
            return Ok(deleted(0));
        }
        // Another node may still serve the queue, until a later change has been acknowledged.
        context.submit(self.channel, Command::Membership(MembershipCommand::Probe));
        Ok(waiting(PendingTopologyCall::ConfirmAbsent))
    }
}

/// Ends a call that its queue has turned down, with the error that `reply` amounts to.
pub(super) fn end_refused_call(
    queue: &str,
    reply: Reply,
    context: &ClientContext,
) -> Result<Progress, Error> {
    // Without a lease, another queue may have taken the name unknown to this node.
    if reply == Reply::Gone && !context.has_lease {
        return Err(no_lease(&format!("queue '{queue}' could not be looked up")));
    }
    reply.into_result(queue, context.session.vhost())?;
    Ok(Progress::Skipped)
}

/// Checks that the client has the permissions for a command, and binds no queue that is exclusive
/// to another connection.
fn authorise(
    command: &Command,
    verdicts: &mut Verdicts,
    context: &mut ClientContext,
) -> Result<(), Error> {
    let vhost = context.vhost()?;
    context
        .session
        .access
        .check_command(command, vhost, verdicts)?;
    if context.server.guards_events {
        context
            .session
            .access
            .check_event_listener(command, verdicts)?;
    }
    if let Command::Bind(binding) | Command::Unbind(binding) = command
        && let Destination::Queue(name) = &binding.destination
        && vhost.queue(name).is_some()
    {
        vhost.usable_queue(name, Some(context.session.id))?;
    }
    Ok(())
}

/// Whether every node's catalog already is as the command would make it.
fn is_in_effect(command: &Command, context: &mut ClientContext) -> Result<bool, Error> {
    let vhost = context.vhost()?;
    if context.server.relaxes_redeclares && vhost.is_relaxed_redeclare(command) {
        return Ok(true);
    }
    Ok(vhost.is_noop(command)? && context.is_catalog_acknowledged)
}

/// Checks that the client may delete the queue, and returns it if it exists.
fn deletable_queue<'a>(
    name: &str,
    verdicts: &mut Verdicts,
    context: &mut ClientContext<'a>,
) -> Result<Option<&'a Arc<QueueDef>>, Error> {
    context
        .session
        .access
        .check(Permission::Configure, Resource::Queue(name), verdicts)?;
    let vhost = context.vhost()?;
    if vhost.queue(name).is_none() {
        return Ok(None);
    }
    let def = vhost.usable_queue(name, Some(context.session.id))?;
    Ok(Some(def))
}

fn waiting(call: PendingTopologyCall) -> Progress {
    Progress::Waiting(PendingCall::Topology(call))
}

fn deleted(message_count: u32) -> Progress {
    Progress::Answered(Answer::QueueDeleted { message_count })
}

/// A name without line breaks, which RabbitMQ drops too.
fn strip_newlines(name: &str) -> Name {
    name.replace(['\r', '\n'], "").into()
}
