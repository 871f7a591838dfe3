//! Adds a replica to a queue, or deletes one. This only records the members that the queue should
//! have. Its leader then changes the Raft group to match.

use serde::{Deserialize, Serialize};

use super::MembershipEditor;
use crate::base::{Error, Name, NodeId, QueueId};
use crate::catalog::{Catalog, CatalogEffects, Outcome, Placement, QueueDef, precondition_failed};

/// Adds or deletes a replica of a queue that its name does not identify: that of a delayed
/// exchange, or a deleted one that is draining. A cluster stores this inside a command, so never
/// change a field.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HiddenReplica {
    pub(crate) vhost: Name,
    /// The name of the delayed exchange, or the one that the deleted queue had.
    pub(crate) name: Name,
    pub(crate) id: QueueId,
    pub(crate) node: Name,
    /// True to add the replica, false to delete it.
    pub(crate) is_wanted: bool,
}

#[derive(Clone, Copy)]
pub(super) enum ReplicaChange {
    Add,
    Delete,
}

enum Refusal {
    NotReplicated,
    NodeDown,
    OnlyReplica,
}

impl HiddenReplica {
    pub(in crate::catalog) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        let Self {
            vhost,
            name,
            node: node_name,
            ..
        } = self;
        let before = catalog.find_cluster()?;
        let node = before.members.find(node_name)?;
        let Some(def) = catalog
            .find_vhost(vhost)?
            .queue_with_id(name, self.id)
            .cloned()
        else {
            return Ok(Outcome::Absent);
        };
        let change = if self.is_wanted {
            ReplicaChange::Add
        } else {
            ReplicaChange::Delete
        };
        let mut editor = MembershipEditor {
            catalog,
            effects,
            before: &before,
        };
        editor.apply_replica_change(&def, node, change, |refusal| {
            let why = match refusal {
                Refusal::NotReplicated => "its messages are not replicated",
                Refusal::NodeDown => "the node is down",
                Refusal::OnlyReplica => "it is the only one",
            };
            format!(
                "cannot change the replica of '{name}' in vhost '{vhost}' on node '{node_name}': {why}"
            )
        })
    }
}

impl MembershipEditor<'_> {
    pub(super) fn change_replica(
        &mut self,
        vhost: &str,
        queue: &str,
        node_name: &str,
        change: ReplicaChange,
    ) -> Result<Outcome, Error> {
        let def = self.catalog.find_vhost(vhost)?.find_queue(queue)?.clone();
        let node = self.before.members.find(node_name)?;
        let subject = format!("queue '{queue}' in vhost '{vhost}'");
        self.apply_replica_change(&def, node, change, |refusal| match refusal {
            Refusal::NotReplicated => format!("{subject} is not a quorum queue"),
            Refusal::NodeDown => {
                format!("node '{node_name}' is down, and cannot take a replica of {subject}")
            }
            Refusal::OnlyReplica => format!("node '{node_name}' has the only replica of {subject}"),
        })
    }

    /// `explain` gives the text of the error.
    fn apply_replica_change(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        change: ReplicaChange,
        explain: impl FnOnce(Refusal) -> String,
    ) -> Result<Outcome, Error> {
        let refuse = |refusal| Err(precondition_failed(explain(refusal)));
        let Placement::Replicas { members, .. } = &def.placement else {
            return refuse(Refusal::NotReplicated);
        };
        if def.is_converting() {
            return refuse(Refusal::NotReplicated);
        }
        let mut members = members.clone();
        let has_replica = members.contains(&node);
        let is_up = self.before.origin.up.contains(&node);
        let outcome = match change {
            ReplicaChange::Add if has_replica => return Ok(Outcome::Unchanged),
            ReplicaChange::Add if !is_up => return refuse(Refusal::NodeDown),
            ReplicaChange::Add => {
                members.push(node);
                Outcome::Created
            }
            ReplicaChange::Delete if !has_replica => return Ok(Outcome::Absent),
            ReplicaChange::Delete if members.len() == 1 => return refuse(Refusal::OnlyReplica),
            ReplicaChange::Delete => {
                members.retain(|&member| member != node);
                Outcome::Deleted
            }
        };
        self.set_members(def, members)?;
        Ok(outcome)
    }
}
