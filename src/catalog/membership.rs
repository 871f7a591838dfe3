//! Carries out the commands about a cluster's members and a queue's replicas, and what follows for the queues of a node
//! that restarts, dies, leaves or is replaced.

mod recovery;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::members::ClusterState;
use super::topology::Topology;
use super::{
    Catalog, Change, Command, Defaults, Destination, Effects, Outcome, Placement, QueueDef,
    precondition_failed,
};
use crate::base::{Error, Name, NodeId, QueueId};
use crate::message::QueueKind;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Membership {
    /// Like `Booted`, but the proposer's defaults become the cluster's at once. Nodes no longer propose
    /// this, and it is here for the journals that hold it.
    Started { name: Name, defaults: Defaults },
    /// Adds a node. It succeeds a member of the same name, whatever is lost by that, so this takes an
    /// operator's word.
    Admit { node: NodeId, name: Name },
    /// Removes a member that is down, and the queues that it alone held.
    Forget { name: Name },
    /// Deletes the queues that cannot outlive a node which has been down for a while.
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
    /// Changes nothing, and so only shows that there is a majority.
    Probe,
    /// See [`QueueDef::sealing`].
    SealQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
        generation: u64,
    },
    /// See [`QueueDef::refounding`]. `generation` is the number of the new one, and may be any above the current.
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
    /// Adds a node that has an old or repaired copy of `predecessor`'s data directory, in its place.
    /// The queues that only the predecessor held move to it with their messages.
    Rejoin {
        node: NodeId,
        name: Name,
        predecessor: NodeId,
    },
    /// See [`QueueDef::founding_confirmation`].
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
    pub(crate) fn deletion(&self) -> Command {
        Command::DeleteQueue {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
        }
    }

    /// What must be applied before a queue in a cluster is asked to delete itself. Once asked, it serves nobody until it
    /// is gone, so there had better be a majority.
    pub(crate) fn pre_delete_command(&self) -> Option<Command> {
        (self.placement != Placement::Local).then_some(Command::Membership(Membership::Probe))
    }
}

impl Membership {
    pub(super) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut Effects,
    ) -> Result<Outcome, Error> {
        let site = catalog
            .cluster
            .clone()
            .ok_or_else(|| precondition_failed("this node is not part of a cluster"))?;
        let mut members = MembershipEditor {
            catalog,
            effects,
            before: &site,
        };
        match self {
            Self::Started { name, defaults } => {
                members.catalog.adopt_defaults(*defaults)?;
                members.start(name)
            }
            Self::Booted { name, defaults } => {
                let configured = &mut members.site().configured;
                configured.insert(site.origin.node, *defaults);
                members.catalog.adopt_defaults_if_agreed()?;
                members.start(name)
            }
            Self::AdmitWithoutLoss {
                node,
                name,
                predecessor,
            } => members.admit_without_loss(*node, name, *predecessor),
            Self::Rejoin {
                node,
                name,
                predecessor,
            } => members.rejoin(*node, name, *predecessor),
            Self::Admit { node, name } => members.admit(*node, name),
            Self::Forget { name } => {
                members.retire(site.roster.find(name)?, name, None)?;
                members.catalog.adopt_defaults_if_agreed()?;
                Ok(Outcome::Deleted)
            }
            Self::Evict(node) => members.evict(*node),
            Self::AddReplica { vhost, queue, node } => {
                members.set_replica(vhost, queue, node, true)
            }
            Self::DeleteReplica { vhost, queue, node } => {
                members.set_replica(vhost, queue, node, false)
            }
            Self::Probe => Ok(Outcome::Unchanged),
            Self::SealQueue {
                vhost,
                name,
                id,
                generation,
            } => {
                members.change_placement(vhost, name, *id, |placement| placement.seal(*generation))
            }
            Self::ConfirmFounding {
                vhost,
                name,
                id,
                generation,
            } => members.change_placement(vhost, name, *id, |placement| {
                placement.confirm_founding(*generation)
            }),
            Self::RefoundQueue {
                vhost,
                name,
                id,
                generation,
                founder,
            } => {
                if site.roster.name(*founder).is_none() {
                    return Err(precondition_failed(format!(
                        "the node that was to found queue '{name}' anew has left the cluster"
                    )));
                }
                members.change_placement(vhost, name, *id, |placement| {
                    placement.refound(*generation, *founder)
                })
            }
        }
    }
}

struct MembershipEditor<'a> {
    catalog: &'a mut Catalog,
    effects: &'a mut Effects,
    before: &'a ClusterState,
}

impl MembershipEditor<'_> {
    fn start(&mut self, name: &Name) -> Result<Outcome, Error> {
        let node = self.before.origin.node;
        if self
            .before
            .roster
            .id(name)
            .is_some_and(|holder| holder != node)
        {
            return Err(precondition_failed(format!(
                "another member of the cluster has the name '{name}'"
            )));
        }
        self.site().roster.members.insert(node, name.clone());
        self.evict(node).map(|_| Outcome::Updated)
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
        if self.before.roster.id(name) != predecessor || predecessor.is_some_and(holds_data) {
            return Err(precondition_failed(format!(
                "node '{name}' cannot be replaced without a loss"
            )));
        }
        self.admit(node, name)
    }

    fn admit(&mut self, node: NodeId, name: &Name) -> Result<Outcome, Error> {
        let roster = &self.before.roster;
        if roster.name(node).is_some() || roster.retired.contains(&node) {
            return Ok(Outcome::Unchanged);
        }
        if let Some(predecessor) = roster.id(name) {
            self.retire(predecessor, name, Some(node))?;
        }
        self.site().roster.members.insert(node, name.clone());
        Ok(Outcome::Created)
    }

    fn evict(&mut self, node: NodeId) -> Result<Outcome, Error> {
        let queues = self.queues_on(node);
        let mut doomed = queues
            .iter()
            .filter(|def| !def.settings.survives_restart && !is_delay(def));
        doomed.try_fold(Outcome::Absent, |_, def| self.delete(def))
    }

    /// Removes a member for good. Its replicas, and the queues that it alone held, pass to `successor`
    /// if there is one, but without their messages.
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
        self.site().roster.members.remove(&node);
        self.site().roster.retired.insert(node);
        self.site().configured.remove(&node);
        self.evict(node)?;
        for def in self.queues_on(node) {
            let others: Vec<_> = def
                .placement
                .nodes()
                .iter()
                .copied()
                .filter(|&other| other != node)
                .collect();
            match successor {
                _ if !others.is_empty() => {
                    self.set_members(&def, others.into_iter().chain(successor).collect())?
                }
                // Nothing is published to a deleted queue, so it needs no empty one in its place.
                _ if def.is_draining() => {
                    self.topology()
                        .remove_draining_queue(&def.vhost, def.queue.id);
                }
                Some(successor) => self.remake(&def, successor)?,
                // An exchange belongs to no node, and must have somewhere to keep its waiting messages.
                None if is_delay(&def) => self.remake(&def, self.before.origin.node)?,
                None => drop(self.delete(&def)?),
            }
        }
        Ok(())
    }

    fn set_replica(
        &mut self,
        vhost: &str,
        queue: &str,
        name: &str,
        is_wanted: bool,
    ) -> Result<Outcome, Error> {
        let (def, node) = (
            self.catalog.find_vhost(vhost)?.find_queue(queue)?.clone(),
            self.before.roster.find(name)?,
        );
        let subject = format!("queue '{queue}' in vhost '{vhost}'");
        let Placement::Replicas { members, .. } = &def.placement else {
            return Err(precondition_failed(format!(
                "{subject} is not a quorum queue"
            )));
        };
        let others = members.iter().copied().filter(|&other| other != node);
        match (members.contains(&node), is_wanted) {
            (true, true) => Ok(Outcome::Unchanged),
            (false, false) => Ok(Outcome::Absent),
            (false, true) if !self.before.origin.up.contains(&node) => Err(precondition_failed(
                format!("node '{name}' is down, and cannot take a replica of {subject}"),
            )),
            (false, true) => self
                .set_members(&def, others.chain([node]).collect())
                .map(|()| Outcome::Created),
            (true, false) if members.len() == 1 => Err(precondition_failed(format!(
                "node '{name}' has the only replica of {subject}"
            ))),
            (true, false) => self
                .set_members(&def, others.collect())
                .map(|()| Outcome::Deleted),
        }
    }

    fn set_members(&mut self, def: &QueueDef, wanted: Vec<NodeId>) -> Result<(), Error> {
        let mut placement = def.placement.clone();
        if let Placement::Replicas { members, .. } = &mut placement {
            *members = wanted;
        }
        self.set_placement(def, placement)
    }

    /// Applies `change`, which returns whether it changed anything, to the queue with this name and id.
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
        self.effects.changes.push(Change::QueueChanged(changed));
        Ok(())
    }

    /// Puts an empty queue on `node` in place of one whose messages are lost, with the same settings and bindings.
    fn remake(&mut self, old: &Arc<QueueDef>, node: NodeId) -> Result<(), Error> {
        let placement = match old.placement {
            Placement::Replicas { .. } => Placement::replicas(vec![node]),
            _ => Placement::Home(node),
        };
        self.catalog.count_lead(&placement, 1);
        let queue = self.catalog.allocator.place(None);
        let new = Arc::new(QueueDef {
            queue,
            placement,
            metrics: Arc::default(),
            ..QueueDef::clone(old)
        });
        let vhost = self.catalog.vhost_mut(&old.vhost)?;
        if is_delay(old) {
            let mut exchange = vhost.find_exchange(&old.name)?.clone();
            exchange.delay_queue = Some(new.clone());
            vhost.put_exchange(exchange);
        } else {
            let bindings = vhost.bindings_to(&Destination::Queue(old.name.clone()));
            let bindings: Vec<_> = bindings
                .into_iter()
                .map(|binding| binding.as_ref().clone())
                .collect();
            vhost.take_queue(&old.name, &mut Vec::new());
            vhost.put_queue(new.clone());
            bindings
                .into_iter()
                .try_for_each(|binding| vhost.bind(binding))?;
        }
        self.topology().retire(old);
        self.effects.changes.push(Change::QueueCreated(new));
        Ok(())
    }

    fn delete(&mut self, def: &QueueDef) -> Result<Outcome, Error> {
        self.topology()
            .delete_queue(&def.vhost, &def.name, Some(def.queue.id))
    }

    /// In an order that all nodes agree on.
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

    fn site(&mut self) -> &mut ClusterState {
        Arc::make_mut(self.catalog.cluster.as_mut().expect("it was there before"))
    }
}

fn is_delay(def: &QueueDef) -> bool {
    def.settings.kind == QueueKind::Delay
}
