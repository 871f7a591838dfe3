//! Authorises a command for the catalog, and runs it. Only a request under the lease can.

use super::caller::UserTag;
use super::rule::{Admitted, Leased};
use crate::audit::{Fact, ObjectKind};
use crate::auth::{Permission, Resource};
use crate::catalog::MembershipCommand;
use crate::catalog::{Command, DeclareRules, Destination, Outcome, PolicyKind};
use crate::definitions::{parameters, with_defaults};
use crate::management::cluster::rpc::{self, Request};
use crate::management::{Error, Result};

impl<R> Admitted<Leased<R>> {
    /// Runs a command if the caller may give it. By the time this returns the change is synced,
    /// and has reached the queues of every node that answers.
    pub(crate) async fn run(&self, command: Command) -> Result<Outcome> {
        self.authorize(&command).await?;
        let config = self.config();
        if config.declares.relaxes_redeclares
            && let Command::DeclareQueue { vhost, .. } = &command
            && self.vhost(vhost)?.is_relaxed_redeclare(&command)
        {
            return Ok(Outcome::Unchanged);
        }
        let command = with_defaults(command, &config.vhost_defaults, &self.catalog)?;
        let command = DeclareRules::from(config.declares).attach(command);
        let concerns_other_nodes = matches!(
            command,
            Command::PutPolicy { .. }
                | Command::DeletePolicy { .. }
                | Command::DeleteVhost { .. }
                | Command::Import(_)
                | Command::PauseQueue { .. }
                | Command::SetTracing { .. }
        );
        let fact = membership_fact(&command);
        let outcome = self
            .state
            .direct_client
            .apply(command, &self.actor())
            .await?;
        if let Some(fact) = fact.filter(|_| outcome.is_change()) {
            self.record(fact);
        }
        if concerns_other_nodes {
            rpc::ask_all(self, Request::AwaitCatalogBacklog).await;
        }
        Ok(outcome)
    }

    /// Like [`run`](Self::run), but fails with 404 if the command found nothing to act on.
    pub(crate) async fn run_or_not_found(&self, command: Command) -> Result<Outcome> {
        match self.run(command).await? {
            Outcome::Absent => Err(Error::not_found()),
            outcome => Ok(outcome),
        }
    }

    /// A command can need more than the rule of its operation. For example, a policymaker may set
    /// runtime parameters, but not one that stands for an operator policy.
    async fn authorize(&self, command: &Command) -> Result<()> {
        match command {
            Command::DeclareExchange { vhost, .. }
            | Command::DeleteExchange { vhost, .. }
            | Command::DeclareQueue { vhost, .. }
            | Command::DeleteQueue { vhost, .. } => self.check_permissions(vhost, command).await,
            Command::PauseQueue { vhost, name, .. } | Command::ConvertQueue { vhost, name, .. } => {
                self.check(vhost, Permission::Configure, Resource::Queue(name))
                    .await
            }
            Command::Bind(binding) | Command::Unbind(binding) => {
                self.check_permissions(&binding.vhost, command).await?;
                if let Destination::Queue(queue) = &binding.destination {
                    // Only its own connection may bind an exclusive queue.
                    self.vhost(&binding.vhost)?.usable_queue(queue, None)?;
                }
                Ok(())
            }
            Command::PutPolicy { vhost, kind, .. } | Command::DeletePolicy { vhost, kind, .. } => {
                match kind {
                    PolicyKind::Ordinary => {
                        self.vhost(vhost)?;
                        self.caller.require(UserTag::Policymaker)
                    }
                    PolicyKind::Operator => {
                        self.caller.require(UserTag::Administrator)?;
                        self.require_operator_policy_changes()
                    }
                }
            }
            Command::ChangeBridge(key, _) => {
                self.vhost(&key.vhost)?;
                self.caller.require(UserTag::Policymaker)
            }
            Command::SetParameter { name, .. } if !parameters::is_reserved(name) => {
                self.caller.require(UserTag::Policymaker)
            }
            _ => self.caller.require(UserTag::Administrator),
        }
    }

    async fn check_permissions(&self, name: &str, command: &Command) -> Result<()> {
        let vhost = self.vhost(name)?;
        let guards_events = self.node_state().server.guards_events;
        self.with_access(name, |access, verdicts| {
            access.check_command(command, vhost, verdicts)?;
            if guards_events {
                access.check_event_listener(command, verdicts)?;
            }
            Ok(())
        })
        .await
    }
}

/// The catalog reports its changes of definitions, but not those of members and replicas.
fn membership_fact(command: &Command) -> Option<Fact> {
    let Command::Membership(change) = command else {
        return None;
    };
    let of_queue = |action, vhost: &str, name: &str| {
        Fact::new(action, ObjectKind::Queue, name).in_vhost(vhost)
    };
    let of_replica = |action, vhost, name, node: &str| {
        let fact = of_queue(action, vhost, name).with("node", node);
        fact.also_about(ObjectKind::Node, node)
    };
    Some(match change {
        MembershipCommand::Admit { name, .. } => Fact::new("node.replaced", ObjectKind::Node, name),
        MembershipCommand::Forget { name } => Fact::new("node.forgotten", ObjectKind::Node, name),
        MembershipCommand::AddReplica { vhost, queue, node } => {
            of_replica("queue.replica.added", vhost, queue, node)
        }
        MembershipCommand::DeleteReplica { vhost, queue, node } => {
            of_replica("queue.replica.deleted", vhost, queue, node)
        }
        MembershipCommand::RefoundQueue { vhost, name, .. } => {
            of_queue("queue.recovered", vhost, name)
        }
        _ => return None,
    })
}
