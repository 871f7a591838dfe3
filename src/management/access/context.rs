//! One caller's view of the broker: the vhosts and resources that its permissions reach.

use std::sync::Arc;

use axum::http::StatusCode;

use super::caller::Caller;
use crate::audit::{Actor, Fact};
use crate::auth::{Access, Permission, Resource, Verdicts};
use crate::base;
use crate::catalog::{Catalog, QueueDef, Vhost};
use crate::config::Config;
use crate::management::cluster::nodes::Nodes;
use crate::management::http::server::Peer;
use crate::management::{Error, ManagementState, Result};
use crate::shard::NodeState;

/// A caller, with the catalog and the nodes as they were when its request arrived.
///
/// Reach a vhost through [`vhost`](Self::vhost) or [`vhosts`](Self::vhosts), which check the
/// caller's permissions. Reading `catalog` directly checks nothing.
#[derive(Clone)]
pub(crate) struct RequestContext {
    pub(crate) state: Arc<ManagementState>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) caller: Caller,
    pub(crate) peer: Peer,
    pub(crate) nodes: Arc<Nodes>,
}

impl RequestContext {
    pub(crate) fn new(
        state: Arc<ManagementState>,
        catalog: Arc<Catalog>,
        caller: Caller,
        peer: Peer,
    ) -> Self {
        Self {
            nodes: Arc::new(Nodes::of(&state.node_state)),
            state,
            catalog,
            caller,
            peer,
        }
    }

    /// For an operation that lasts so long that nodes may come and go.
    pub(crate) fn refresh_nodes(&mut self) {
        self.nodes = Arc::new(Nodes::of(self.node_state()));
    }

    pub(crate) fn actor(&self) -> Actor {
        Actor {
            user: self.caller.name(),
            peer: self.peer.to_string().into(),
        }
    }

    /// Notes something that the caller has done. The catalog notes changes of definitions itself.
    pub(crate) fn record(&self, fact: Fact) {
        self.node_state().record(&self.actor(), [fact]);
    }

    pub(crate) fn node_state(&self) -> &Arc<NodeState> {
        &self.state.node_state
    }

    pub(crate) fn config(&self) -> &Config {
        self.state.config()
    }

    /// The vhost, if it exists and the caller may look inside it.
    pub(crate) fn vhost(&self, name: &str) -> Result<&Vhost> {
        let vhost = self.catalog.vhost(name).ok_or_else(Error::not_found)?;
        if !self.caller.may_view_vhost(name) {
            return Err(self.caller.no_permissions_in(name));
        }
        Ok(vhost)
    }

    /// The vhosts that the caller may look inside.
    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog
            .vhosts()
            .filter(|vhost| self.caller.may_view_vhost(&vhost.name))
    }

    /// What a listing covers: the vhost named `only`, or else all that the caller may look inside.
    pub(crate) fn vhosts_in_scope(&self, only: Option<&str>) -> Result<Vec<&Vhost>> {
        match only {
            Some(name) => Ok(vec![self.vhost(name)?]),
            None => Ok(self.vhosts().collect()),
        }
    }

    /// The vhost, if it exists and the caller may see its totals.
    pub(crate) fn monitored_vhost(&self, name: &str) -> Result<&Vhost> {
        let vhost = self.catalog.vhost(name).ok_or_else(Error::not_found)?;
        if !self.caller.may_view_vhost_totals(name) {
            return Err(self.caller.no_permissions_in(name));
        }
        Ok(vhost)
    }

    /// The vhosts whose totals the caller may see.
    pub(crate) fn monitored_vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog
            .vhosts()
            .filter(|vhost| self.caller.may_view_vhost_totals(&vhost.name))
    }

    /// Runs `attempt` with the caller's permissions in a vhost. No tag stands in for those, not
    /// even `administrator`. If a backend keeps them, `attempt` is repeated until none of its checks
    /// is undecided, so it must change nothing before the last of them.
    pub(crate) async fn with_access<T>(
        &self,
        vhost: &str,
        mut attempt: impl FnMut(&Access, &mut Verdicts) -> std::result::Result<T, base::Error>,
    ) -> Result<T> {
        let access = self.access(vhost).await?;
        let mut verdicts = Verdicts::default();
        loop {
            let result = attempt(&access, &mut verdicts);
            match verdicts.take_inquiry() {
                Some(inquiry) => verdicts.record(self.state.ask(inquiry).await?),
                None => return Ok(result?),
            }
        }
    }

    pub(crate) async fn check(
        &self,
        vhost: &str,
        permission: Permission,
        resource: Resource<'_>,
    ) -> Result<()> {
        self.with_access(vhost, |access, verdicts| {
            access.check(permission, resource, verdicts)
        })
        .await
    }

    /// The queue, if the caller has `permission` on it and it is not exclusive to a connection.
    pub(crate) async fn queue(
        &self,
        vhost: &str,
        name: &str,
        permission: Permission,
    ) -> Result<&Arc<QueueDef>> {
        // Tools expect the API's own 404 body, and not the error text of `usable_queue`.
        if self.vhost(vhost)?.queue(name).is_none() {
            self.access(vhost).await?;
            return Err(Error::not_found());
        }
        self.check(vhost, permission, Resource::Queue(name)).await?;
        Ok(self.vhost(vhost)?.usable_queue(name, None)?)
    }

    async fn access(&self, vhost: &str) -> Result<Access> {
        let vhost = &self.vhost(vhost)?.name;
        let Caller::User(principal) = &self.caller else {
            return Ok(Access::unrestricted(self.caller.name(), vhost.clone()));
        };
        let mut principal = principal.clone();
        self.state.ask_about_vhost(&mut principal, vhost).await?;
        let access = principal.access(vhost);
        access.ok_or_else(|| self.caller.no_permissions_in(vhost))
    }

    pub(crate) fn require_operator_policy_changes(&self) -> Result<()> {
        if self.config().api.locks_operator_policies {
            return self.refuse_unless_control_socket(
                "Broker settings disallow editing of operator policies.",
            );
        }
        Ok(())
    }

    pub(crate) fn require_replica_operations(&self) -> Result<()> {
        if self.config().api.locks_replicas {
            return self.refuse_unless_control_socket(
                "Broker settings disallow quorum queue replica operations.",
            );
        }
        Ok(())
    }

    /// As in RabbitMQ, `management.restrictions.*` binds every user, but not the command line on
    /// the node's own host.
    fn refuse_unless_control_socket(&self, reason: &str) -> Result<()> {
        match self.caller {
            Caller::Owner => Ok(()),
            Caller::User(_) => Err(Error::new(
                StatusCode::METHOD_NOT_ALLOWED,
                "method_not_allowed",
                reason,
            )),
        }
    }
}
