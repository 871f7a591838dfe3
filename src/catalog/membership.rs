//! Carries out the commands about a cluster's members and a queue's replicas. That includes what
//! happens to the queues of a node that restarts, dies, leaves or is replaced.

mod recovery;
mod replicas;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::replicas::HiddenReplica;
use self::replicas::ReplicaChange;
use super::members::ClusterState;
use super::topology::Topology;
use super::{
    Catalog, CatalogChange, CatalogEffects, Command, Defaults, Destination, Outcome, Placement,
    QueueDef, precondition_failed,
};
use crate::base::{Error, Name, NodeId, QueueId};
use crate::message::QueueKind;

/// Part of [`Command`], and stored like it: only add variants, at the end.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MembershipCommand {
    /// Like `Booted`, but the proposer's defaults become the cluster's at once. No node proposes
    /// this, but older logs hold it.
    Started { name: Name, defaults: Defaults },
    /// Adds a node. It replaces a member of the same name even if messages are lost by that, so
    /// only an operator may ask for this.
    Admit { node: NodeId, name: Name },
    /// Removes a member that is down, and the queues that it alone held.
    Forget { name: Name },
    /// Deletes the transient queues of a node that has been down for a while.
    Evict(NodeId),
    AddReplica {
        vhost: Name,
        queue: Name,
        node: Name,
    },
    DeleteReplica {
        vhost: Name,
        queue: Name,
        node: Name,
    },
    /// Changes nothing. That it commits shows that there is a majority.
    Probe,
    /// See [`QueueDef::seal_command`].
    SealQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
        generation: u64,
    },
    /// See [`QueueDef::refound_command`]. `generation` is the number of the new one, and may be any
    /// above the current.
    RefoundQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
        generation: u64,
        founder: NodeId,
    },
    /// The proposer has just started with these defaults, and what it held in memory is gone.
    Booted { name: Name, defaults: Defaults },
    /// Like `Admit`, but refuses to give up the only copy of a queue. The proposer has checked that
    /// the replicated queues can do without `predecessor`, the member that has this name.
    AdmitWithoutLoss {
        node: NodeId,
        name: Name,
        predecessor: Option<NodeId>,
    },
    /// Adds a node that has an old or repaired copy of `predecessor`'s data directory, in its
    /// place. The queues that only the predecessor held move to it with their messages.
    Rejoin {
        node: NodeId,
        name: Name,
        predecessor: NodeId,
    },
    /// See [`QueueDef::confirm_founding_command`].
    ConfirmFounding {
        vhost: Name,
        name: Name,
        id: QueueId,
        generation: u64,
    },
}

impl QueueDef {
    /// Whether its messages are meant to outlive a restart, and no other node has them.
    pub(crate) fn is_stored_only_on(&self, node: NodeId) -> bool {
        self.settings.survives_restart && self.placement.nodes() == [node]
    }

    /// Deletes this queue, and not a later one of its name.
    pub(crate) fn delete_command(&self) -> Command {
        Command::DeleteQueue {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
        }
    }

    /// The command that must succeed before a queue in a cluster is asked to delete itself. Once
    /// asked, a queue serves nobody until the catalog has deleted it, and that needs a majority.
    pub(crate) fn pre_delete_command(&self) -> Option<Command> {
        (self.placement != Placement::Local)
            .then_some(Command::Membership(MembershipCommand::Probe))
    }
}

impl MembershipCommand {
    pub(super) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        let before = catalog.find_cluster()?;
        let mut editor = MembershipEditor {
            catalog,
            effects,
            before: &before,
        };
        match self {
            Self::Started { name, defaults } => {
                editor.catalog.adopt_defaults(*defaults)?;
                editor.start(name)
            }
            Self::Booted { name, defaults } => {
                let configured = &mut editor.cluster_mut().configured;
                configured.insert(before.origin.node, *defaults);
                editor.catalog.adopt_defaults_if_agreed()?;
                editor.start(name)
            }
            Self::AdmitWithoutLoss {
                node,
                name,
                predecessor,
            } => editor.admit_without_loss(*node, name, *predecessor),
            Self::Rejoin {
                node,
                name,
                predecessor,
            } => editor.rejoin(*node, name, *predecessor),
            Self::Admit { node, name } => editor.admit(*node, name),
            Self::Forget { name } => {
                editor.retire(before.members.find(name)?, name, None)?;
                editor.catalog.adopt_defaults_if_agreed()?;
                Ok(Outcome::Deleted)
            }
            Self::Evict(node) => editor.evict(*node),
            Self::AddReplica { vhost, queue, node } => {
                editor.change_replica(vhost, queue, node, ReplicaChange::Add)
            }
            Self::DeleteReplica { vhost, queue, node } => {
                editor.change_replica(vhost, queue, node, ReplicaChange::Delete)
            }
            Self::Probe => Ok(Outcome::Unchanged),
            Self::SealQueue {
                vhost,
                name,
                id,
                generation,
            } => editor.change_placement(vhost, name, *id, |placement| placement.seal(*generation)),
            Self::ConfirmFounding {
                vhost,
                name,
                id,
                generation,
            } => editor.change_placement(vhost, name, *id, |placement| {
                placement.confirm_founding(*generation)
            }),
            Self::RefoundQueue {
                vhost,
                name,
                id,
                generation,
                founder,
            } => {
                if before.members.name(*founder).is_none() {
                    return Err(precondition_failed(format!(
                        "the node that was to found queue '{name}' anew has left the cluster"
                    )));
                }
                editor.change_placement(vhost, name, *id, |placement| {
                    placement.refound(*generation, *founder)
                })
            }
        }
    }
}

impl Catalog {
    fn find_cluster(&self) -> Result<Arc<ClusterState>, Error> {
        self.cluster
            .clone()
            .ok_or_else(|| precondition_failed("this node is not part of a cluster"))
    }
}

/// Edits the members and the placement of queues, for the length of one command.
struct MembershipEditor<'a> {
    catalog: &'a mut Catalog,
    effects: &'a mut CatalogEffects,
    /// The cluster as it was when the command began.
    before: &'a ClusterState,
}

impl MembershipEditor<'_> {
    /// Records the name that the proposer has started with, and deletes the transient queues of its
    /// previous run.
    fn start(&mut self, name: &Name) -> Result<Outcome, Error> {
        let node = self.before.origin.node;
        let holder = self.before.members.id(name);
        if holder.is_some_and(|holder| holder != node) {
            return Err(precondition_failed(format!(
                "another member of the cluster has the name '{name}'"
            )));
        }
        self.cluster_mut().members.names.insert(node, name.clone());
        self.evict(node)?;
        Ok(Outcome::Updated)
    }

    fn admit_without_loss(
        &mut self,
        node: NodeId,
        name: &Name,
        predecessor: Option<NodeId>,
    ) -> Result<Outcome, Error> {
        let holds_data = |member| {
            let mut queues = self.catalog.all_queues();
            queues.any(|def| def.is_stored_only_on(member))
        };
        if self.before.members.id(name) != predecessor || predecessor.is_some_and(holds_data) {
            return Err(precondition_failed(format!(
                "node '{name}' cannot be replaced without a loss"
            )));
        }
        self.admit(node, name)
    }

    fn admit(&mut self, node: NodeId, name: &Name) -> Result<Outcome, Error> {
        let members = &self.before.members;
        if members.has_ever_included(node) {
            return Ok(Outcome::Unchanged);
        }
        if let Some(predecessor) = members.id(name) {
            self.retire(predecessor, name, Some(node))?;
        }
        self.cluster_mut().members.names.insert(node, name.clone());
        Ok(Outcome::Created)
    }

    fn evict(&mut self, node: NodeId) -> Result<Outcome, Error> {
        let mut outcome = Outcome::Absent;
        for def in self.queues_on(node) {
            // A holding queue stays for as long as its exchange does.
            if !def.settings.survives_restart && !is_delay(&def) {
                outcome = self.delete(&def)?;
            }
        }
        Ok(outcome)
    }

    /// Removes a member for good. If there is a `successor`, it takes over the member's replicas,
    /// and the queues that the member alone held. Those lose their messages.
    fn retire(
        &mut self,
        node: NodeId,
        name: &Name,
        successor: Option<NodeId>,
    ) -> Result<(), Error> {
        if self.before.origin.up.contains(&node) {
            return Err(precondition_failed(format!(
                "node '{name}' is running: stop it first"
            )));
        }
        self.cluster_mut().members.names.remove(&node);
        self.cluster_mut().members.retired.insert(node);
        self.cluster_mut().configured.remove(&node);
        self.evict(node)?;
        for def in self.queues_on(node) {
            self.remove_from_queue(&def, node, successor)?;
        }
        Ok(())
    }

    fn remove_from_queue(
        &mut self,
        def: &Arc<QueueDef>,
        node: NodeId,
        successor: Option<NodeId>,
    ) -> Result<(), Error> {
        let mut remaining = def.placement.nodes().to_vec();
        remaining.retain(|&other| other != node);
        if !remaining.is_empty() {
            remaining.extend(successor);
            self.set_members(def, remaining)?;
        } else if def.is_draining() {
            // Nothing is published to a deleted queue, so it needs no empty one in its place.
            self.topology()
                .remove_draining_queue(&def.vhost, def.queue.id);
        } else if let Some(successor) = successor {
            self.recreate_empty(def, successor)?;
        } else if is_delay(def) {
            // An exchange belongs to no node, and must have somewhere to keep its waiting messages.
            self.recreate_empty(def, self.before.origin.node)?;
        } else {
            self.delete(def)?;
        }
        Ok(())
    }

    fn set_members(&mut self, def: &QueueDef, wanted: Vec<NodeId>) -> Result<(), Error> {
        let mut placement = def.placement.clone();
        if let Placement::Replicas { members, .. } = &mut placement {
            *members = wanted;
        }
        self.set_placement(def, placement)
    }

    /// Applies `change`, which returns whether it changed anything, to the queue with this name and
    /// id.
    fn change_placement(
        &mut self,
        vhost: &str,
        name: &str,
        id: QueueId,
        change: impl FnOnce(&mut Placement) -> bool,
    ) -> Result<Outcome, Error> {
        let vhost = self.catalog.find_vhost(vhost)?;
        let Some(def) = vhost.queue_with_id(name, id).cloned() else {
            return Ok(Outcome::Absent);
        };
        let mut placement = def.placement.clone();
        if !change(&mut placement) {
            return Ok(Outcome::Unchanged);
        }
        self.set_placement(&def, placement)?;
        Ok(Outcome::Updated)
    }

    fn set_placement(&mut self, def: &QueueDef, placement: Placement) -> Result<(), Error> {
        let changed = Arc::new(QueueDef {
            placement,
            ..def.clone()
        });
        self.catalog
            .vhost_mut(&def.vhost)?
            .put_queue(changed.clone());
        self.effects
            .changes
            .push(CatalogChange::QueueChanged(changed));
        Ok(())
    }

    /// Puts an empty queue on `node` in place of one whose messages are lost, with the same
    /// settings and bindings.
    fn recreate_empty(&mut self, old: &Arc<QueueDef>, node: NodeId) -> Result<(), Error> {
        let placement = match old.placement {
            Placement::Replicas { .. } => Placement::replicas(vec![node]),
            _ => Placement::Home(node),
        };
        self.catalog.adjust_leader_count(&placement, 1);
        let queue = self.catalog.allocator.allocate();
        let new = Arc::new(QueueDef {
            queue,
            placement,
            metrics: Arc::default(),
            ..QueueDef::clone(old)
        });
        let vhost = self.catalog.vhost_mut(&old.vhost)?;
        if is_delay(old) {
            let mut exchange = vhost.find_exchange(&old.name)?.clone();
            exchange.holding_queue = Some(new.clone());
            vhost.put_exchange(exchange);
        } else {
            let bindings = vhost.bindings_to(&Destination::Queue(old.name.clone()));
            let bindings: Vec<_> = bindings
                .into_iter()
                .map(|binding| binding.as_ref().clone())
                .collect();
            // The new queue has a new id, and routers hold ids, so it must be bound afresh.
            vhost.remove_queue(&old.name);
            vhost.put_queue(new.clone());
            for binding in bindings {
                vhost.bind(binding)?;
            }
        }
        self.topology().queue_removed(old);
        self.effects.changes.push(CatalogChange::QueueCreated(new));
        Ok(())
    }

    fn delete(&mut self, def: &QueueDef) -> Result<Outcome, Error> {
        self.topology()
            .delete_queue(&def.vhost, &def.name, Some(def.queue.id))
    }

    /// The queues that have messages on `node`, in an order that all nodes agree on.
    fn queues_on(&self, node: NodeId) -> Vec<Arc<QueueDef>> {
        let held = self
            .catalog
            .all_queues()
            .filter(|def| def.placement.nodes().contains(&node));
        let mut queues: Vec<_> = held.cloned().collect();
        queues.sort_unstable_by_key(|def| def.queue.id);
        queues
    }

    fn topology(&mut self) -> Topology<'_> {
        Topology {
            catalog: self.catalog,
            effects: self.effects,
        }
    }

    fn cluster_mut(&mut self) -> &mut ClusterState {
        Arc::make_mut(
            self.catalog
                .cluster
                .as_mut()
                .expect("only a cluster has members to edit"),
        )
    }
}

fn is_delay(def: &QueueDef) -> bool {
    def.settings.kind == QueueKind::Holding
}
