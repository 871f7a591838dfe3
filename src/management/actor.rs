//! What one caller may see and do. Nothing here knows of HTTP, so the API and the console obey the same rules.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{Caller, Context, Error, Rank, Result};
use crate::catalog::{Access, Binding, Catalog, Command, Destination, Outcome, PolicyKind, Vhost};

/// A caller, with the catalog as it was when the request came.
#[derive(Clone)]
pub struct Actor {
    pub context: Arc<Context>,
    pub catalog: Arc<Catalog>,
    pub caller: Caller,
}

impl Actor {
    /// The vhost, if the caller may look inside it.
    pub fn vhost(&self, name: &str) -> Result<&Vhost> {
        let vhost = self.catalog.vhost(name).ok_or_else(Error::not_found)?;
        if self.caller.may_enter(name) { Ok(vhost) } else { Err(self.caller.shut_out_of(name)) }
    }

    /// Those that the caller may look inside.
    pub fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog.vhosts().filter(|vhost| self.caller.may_enter(&vhost.name))
    }

    /// Those whose totals the caller may see.
    pub fn monitored_vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog.vhosts().filter(|vhost| self.caller.may_monitor(&vhost.name))
    }

    pub fn access(&self, vhost: &str) -> Result<Access> {
        self.caller.access(&self.catalog, &self.vhost(vhost)?.name)
    }

    /// Carries out a command if the caller may give it. It is synced by the time this returns.
    pub async fn run(&self, command: Command) -> Result<Outcome> {
        self.authorize(&command)?;
        let (reply, outcome) = oneshot::channel();
        self.context.catalog().submit(command, Box::new(|outcome| drop(reply.send(outcome))));
        Ok(outcome.await.map_err(|_| Error::unavailable("the broker is shutting down"))??)
    }

    pub(super) fn authorize(&self, command: &Command) -> Result<()> {
        match command {
            Command::DeclareExchange { vhost, .. }
            | Command::DeleteExchange { vhost, .. }
            | Command::DeclareQueue { vhost, .. }
            | Command::DeleteQueue { vhost, .. } => {
                Ok(self.access(vhost)?.check_command(command, self.vhost(vhost)?)?)
            }
            Command::Bind(Binding { vhost, destination, .. }) | Command::Unbind(Binding { vhost, destination, .. }) => {
                self.access(vhost)?.check_command(command, self.vhost(vhost)?)?;
                if let Destination::Queue(queue) = destination {
                    self.vhost(vhost)?.usable_queue(queue, None)?;
                }
                Ok(())
            }
            Command::PutPolicy { vhost, kind: PolicyKind::Ordinary, .. }
            | Command::DeletePolicy { vhost, kind: PolicyKind::Ordinary, .. } => {
                self.vhost(vhost)?;
                self.caller.require(Rank::Policymaker)
            }
            Command::SetParameter { name, .. } if !super::parameters::is_reserved(name) => {
                self.caller.require(Rank::Policymaker)
            }
            _ => self.caller.require(Rank::Administrator),
        }
    }
}
