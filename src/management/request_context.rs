//! What one caller may see and do. Nothing here knows of HTTP, so the API and the console obey the same rules.

use std::sync::Arc;

use axum::http::StatusCode;

use super::direct_client::Fetched;
use super::messages::Outgoing;
use super::nodes::Nodes;
use super::{Caller, Error, ManagementState, Result, UserTag};
use crate::auth::{Access, Permission, Resource};
use crate::base::ErrorKind;
use crate::catalog::{
    Binding, Catalog, Command, DeclareRules, Destination, Outcome, PolicyKind, QueueDef, Vhost,
};
use crate::definitions::{parameters, with_defaults};
use crate::message::{self, Message, QueueRequest};

/// A frame's header and end, and the class, weight and body size that come before the properties.
const CONTENT_HEADER_OVERHEAD_BYTES: usize = 8 + 12;

/// A caller, with the catalog and the nodes as they were when the request came.
#[derive(Clone)]
pub(crate) struct RequestContext {
    pub(crate) context: Arc<ManagementState>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) caller: Caller,
    pub(super) nodes: Arc<Nodes>,
}

impl RequestContext {
    pub(crate) fn new(
        context: Arc<ManagementState>,
        catalog: Arc<Catalog>,
        caller: Caller,
    ) -> Self {
        Self {
            nodes: Nodes::of(&context.node_state).into(),
            context,
            catalog,
            caller,
        }
    }

    /// The vhost, if the caller may look inside it.
    pub(crate) fn vhost(&self, name: &str) -> Result<&Vhost> {
        let vhost = self.catalog.vhost(name).ok_or_else(Error::not_found)?;
        if self.caller.may_enter(name) {
            Ok(vhost)
        } else {
            Err(self.caller.shut_out_of(name))
        }
    }

    /// Those that the caller may look inside.
    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog
            .vhosts()
            .filter(|vhost| self.caller.may_enter(&vhost.name))
    }

    /// Those whose totals the caller may see.
    pub(crate) fn monitored_vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog
            .vhosts()
            .filter(|vhost| self.caller.may_monitor(&vhost.name))
    }

    pub(crate) fn access(&self, vhost: &str) -> Result<Access> {
        self.caller.access(&self.catalog, &self.vhost(vhost)?.name)
    }

    /// Carries out a command if the caller may give it. It is synced by the time this returns.
    pub(crate) async fn run(&self, command: Command) -> Result<Outcome> {
        self.authorize(&command)?;
        let config = self.context.config();
        let command = with_defaults(command, &config.vhost_defaults, &self.catalog)?;
        let command = DeclareRules::from(config.declares).attach(command);
        Ok(self.context.direct_client.apply(command).await?)
    }

    /// Whether the message reached a queue. It is as safe there as a confirm would say.
    pub(crate) async fn publish(
        &self,
        vhost: &str,
        exchange: &str,
        outgoing: &Outgoing,
    ) -> Result<bool> {
        let Outgoing {
            routing_key,
            properties,
            body,
        } = outgoing;
        let max_bytes = self.context.config().amqp.max_message_bytes;
        if body.len() as u64 > max_bytes {
            return Err(Error::bad_request(format!(
                "the payload is larger than {max_bytes} bytes, which is max_message_size"
            )));
        }
        // No consumer could be sent it, and it would break the connection of each one that tried.
        let frame_max = self.context.config().amqp.frame_max;
        if CONTENT_HEADER_OVERHEAD_BYTES + properties.len() > frame_max as usize {
            return Err(Error::bad_request(format!(
                "the properties and headers do not fit a frame of {frame_max} bytes, which is frame_max"
            )));
        }
        let message = Message {
            exchange,
            routing_key: routing_key.as_bytes(),
            properties,
            bcc_keys: &[],
            body,
            is_dead_lettered: false,
        };
        // As in RabbitMQ, a refusal by the exchange is a bad request and not a failed login.
        self.context
            .direct_client
            .publish(&self.access(vhost)?, message)
            .await
            .map_err(|error| match error.kind {
                ErrorKind::AccessRefused => Error::bad_request(error.text),
                _ => error.into(),
            })
    }

    /// The queue, if the caller has that permission on it and no connection has it to itself.
    pub(crate) fn queue(
        &self,
        vhost: &str,
        name: &str,
        permission: Permission,
    ) -> Result<&Arc<QueueDef>> {
        let (access, vhost) = (self.access(vhost)?, self.vhost(vhost)?);
        vhost.queue(name).ok_or_else(Error::not_found)?;
        access.check(permission, Resource::Queue(name))?;
        Ok(vhost.usable_queue(name, None)?)
    }

    /// Takes up to `count` messages, and settles them all in one way.
    pub(crate) async fn get(
        &self,
        vhost: &str,
        name: &str,
        count: u64,
        outcome: message::Settlement,
    ) -> Result<Vec<Fetched>> {
        Ok(self
            .context
            .direct_client
            .get(self.queue(vhost, name, Permission::Read)?, count, outcome)
            .await?)
    }

    /// How many ready messages went.
    pub(crate) async fn purge(&self, vhost: &str, name: &str) -> Result<u32> {
        Ok(self
            .context
            .direct_client
            .remove(
                self.queue(vhost, name, Permission::Read)?,
                QueueRequest::Purge,
            )
            .await?)
    }

    /// How many ready messages went with it.
    pub(crate) async fn delete_queue(
        &self,
        vhost: &str,
        name: &str,
        if_unused: bool,
        if_empty: bool,
    ) -> Result<u32> {
        let queue = self.queue(vhost, name, Permission::Configure)?;
        if let Some(prelude) = queue.pre_delete_command() {
            self.context.direct_client.apply(prelude).await?;
        }
        Ok(self
            .context
            .direct_client
            .remove(
                queue,
                QueueRequest::Delete {
                    if_unused,
                    if_empty,
                },
            )
            .await?)
    }

    pub(crate) fn require_operator_policy_changes(&self) -> Result<()> {
        self.unless_restricted(
            self.context.config().api.locks_operator_policies,
            "Broker settings disallow editing of operator policies.",
        )
    }

    pub(crate) fn require_replica_operations(&self) -> Result<()> {
        self.unless_restricted(
            self.context.config().api.locks_replicas,
            "Broker settings disallow quorum queue replica operations.",
        )
    }

    /// As in RabbitMQ, `management.restrictions.*` binds every user, but not the command line on the node's own host.
    fn unless_restricted(&self, is_restricted: bool, reason: &str) -> Result<()> {
        if is_restricted && !matches!(self.caller, Caller::Owner) {
            let status = StatusCode::METHOD_NOT_ALLOWED;
            return Err(Error::new(status, "method_not_allowed", reason));
        }
        Ok(())
    }

    fn authorize(&self, command: &Command) -> Result<()> {
        match command {
            Command::DeclareExchange { vhost, .. }
            | Command::DeleteExchange { vhost, .. }
            | Command::DeclareQueue { vhost, .. }
            | Command::DeleteQueue { vhost, .. } => Ok(self
                .access(vhost)?
                .check_command(command, self.vhost(vhost)?)?),
            Command::Bind(Binding {
                vhost, destination, ..
            })
            | Command::Unbind(Binding {
                vhost, destination, ..
            }) => {
                self.access(vhost)?
                    .check_command(command, self.vhost(vhost)?)?;
                if let Destination::Queue(queue) = destination {
                    self.vhost(vhost)?.usable_queue(queue, None)?;
                }
                Ok(())
            }
            Command::PutPolicy {
                vhost,
                kind: PolicyKind::Ordinary,
                ..
            }
            | Command::DeletePolicy {
                vhost,
                kind: PolicyKind::Ordinary,
                ..
            } => {
                self.vhost(vhost)?;
                self.caller.require(UserTag::Policymaker)
            }
            Command::PutPolicy { .. } | Command::DeletePolicy { .. } => {
                self.caller.require(UserTag::Administrator)?;
                self.require_operator_policy_changes()
            }
            Command::SetParameter { name, .. } if !parameters::is_reserved(name) => {
                self.caller.require(UserTag::Policymaker)
            }
            _ => self.caller.require(UserTag::Administrator),
        }
    }
}
