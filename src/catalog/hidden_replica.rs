//! Adds and deletes the replicas of queues that cannot be addressed by their name: those of delayed
//! exchanges, and deleted ones that are draining.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalog, Change, Effects, Outcome, Placement, QueueDef, precondition_failed};
use crate::base::{Error, Name, QueueId};
use crate::message::QueueKind;

/// A cluster stores this inside a command, so never change a field.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HiddenReplica {
    pub(crate) vhost: Name,
    /// That of the delayed exchange, or the one that the deleted queue had.
    pub(crate) name: Name,
    pub(crate) id: QueueId,
    pub(crate) node: Name,
    pub(crate) is_wanted: bool,
}

impl QueueDef {
    /// Whether clients cannot reach it by its name.
    pub(crate) fn is_hidden(&self) -> bool {
        self.settings.kind == QueueKind::Delay || self.is_draining()
    }
}

impl HiddenReplica {
    pub(super) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut Effects,
    ) -> Result<Outcome, Error> {
        let site = catalog.cluster.clone();
        let site = site.ok_or_else(|| precondition_failed("this node is not part of a cluster"))?;
        let node = site.roster.find(&self.node)?;
        let vhost = catalog.vhost_mut(&self.vhost)?;
        let Some(def) = vhost.queue_with_id(&self.name, self.id) else {
            return Ok(Outcome::Absent);
        };
        let mut changed = QueueDef::clone(def);
        let refusal = |why: &str| -> Result<Outcome, Error> {
            let Self {
                vhost, name, node, ..
            } = self;
            Err(precondition_failed(format!(
                "cannot change the replica of '{name}' in vhost '{vhost}' on node '{node}': {why}"
            )))
        };
        let Placement::Replicas { members, .. } = &mut changed.placement else {
            return refusal("its messages are not replicated");
        };
        let outcome = match (members.contains(&node), self.is_wanted) {
            (true, true) => return Ok(Outcome::Unchanged),
            (false, false) => return Ok(Outcome::Absent),
            (false, true) if !site.origin.up.contains(&node) => return refusal("the node is down"),
            (true, false) if members.len() == 1 => return refusal("it is the only one"),
            (false, true) => {
                members.push(node);
                Outcome::Created
            }
            (true, false) => {
                members.retain(|&member| member != node);
                Outcome::Deleted
            }
        };
        let changed = Arc::new(changed);
        vhost.put_queue(changed.clone());
        effects.changes.push(Change::QueueChanged(changed));
        Ok(outcome)
    }
}
