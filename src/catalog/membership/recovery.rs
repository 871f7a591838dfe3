//! What becomes of a cluster's queues when an operator recovers one member's data directory: the
//! member goes on alone, or rejoins under a new id. Neither may drop a queue that has messages
//! there.

use std::sync::Arc;

use super::{MembershipEditor, is_delay};
use crate::base::{Error, Name, NodeId, QueueRef};
use crate::catalog::members::ClusterState;
use crate::catalog::queue::QueueDeclare;
use crate::catalog::{
    Catalog, CatalogEffects, Command, Members, Outcome, Placement, QueueDef, SalvagedQueue,
    precondition_failed,
};
use crate::message::QueueKind;

/// A replica on disk may be of a later generation than a catalog that is damaged or old. A group
/// that is founded anew without its cluster skips this many, so as to be later than both.
const GENERATION_GAP: u64 = 1 << 20;

impl Catalog {
    /// Turns an empty catalog into that of a cluster member, to replace one that cannot be read.
    pub(crate) fn for_unknown_cluster(mut self, me: NodeId) -> Self {
        self.cluster = Some(ClusterState::new(me, Members::default()));
        self
    }

    /// Retires every member but `me`, which takes over all queues. Those that had no copy there are
    /// empty, and keep their bindings.
    pub(crate) fn continue_alone(&mut self, me: NodeId) -> Result<(), Error> {
        let members = self.members().expect("only a member has others").clone();
        // As this node sees the cluster, no other is up.
        let before = ClusterState::new(me, members);
        let mut editor = MembershipEditor {
            catalog: self,
            effects: &mut CatalogEffects::default(),
            before: &before,
        };
        // This includes queues that should have no replica here: one that was being removed may
        // still have messages.
        let queues: Vec<_> = editor.catalog.all_queues().cloned().collect();
        for def in queues {
            if matches!(def.placement, Placement::Replicas { .. }) {
                editor.move_to(&def, me, GENERATION_GAP)?;
            }
        }
        for (node, name) in before.members.members().filter(|&(node, _)| node != me) {
            editor.retire(node, name, Some(me))?;
        }

        let members = &mut editor.cluster_mut().members;
        members.retired.remove(&me);
        // The node's next start gives it its name, if the catalog has lost that.
        members.names.entry(me).or_default();
        Ok(())
    }

    /// Declares `salvaged-ID` on `me`, for messages whose own queue is not in the catalog.
    pub(crate) fn declare_salvaged(
        &mut self,
        queue: QueueRef,
        kind: QueueKind,
        me: NodeId,
    ) -> Result<(), Error> {
        let SalvagedQueue {
            vhost,
            name,
            arguments,
        } = SalvagedQueue::new(queue.id);
        self.apply(
            &Command::ensure_vhost(vhost.clone()),
            &mut CatalogEffects::default(),
        )?;
        let declare = QueueDeclare::durable(&vhost, &name, &arguments);
        let mut def = declare.define(kind, queue);
        def.placement = match kind {
            QueueKind::Quorum => Placement::replicas(vec![me]),
            _ => Placement::Home(me),
        };
        self.vhost_mut(&vhost)?.put_queue(Arc::new(def));
        self.allocator.reserve(queue.id);
        Ok(())
    }

    /// Says which of this node's logs a queue's messages are in, where the catalog has that wrong.
    pub(crate) fn correct_log(&mut self, def: &QueueDef, queue: QueueRef) -> Result<(), Error> {
        let before = self
            .cluster
            .clone()
            .expect("only a member replays commands");
        let moved = QueueDef {
            queue,
            ..def.clone()
        };
        let mut editor = MembershipEditor {
            catalog: self,
            effects: &mut CatalogEffects::default(),
            before: &before,
        };
        editor.set_placement(&moved, def.placement.clone())
    }
}

impl Members {
    /// Whether `predecessor` is still a member, and no other member has taken this name.
    pub(crate) fn can_rejoin(&self, name: &str, predecessor: NodeId) -> bool {
        let is_name_free = self.id(name).is_none_or(|holder| holder == predecessor);
        self.name(predecessor).is_some() && is_name_free
    }
}

impl MembershipEditor<'_> {
    pub(super) fn rejoin(
        &mut self,
        node: NodeId,
        name: &Name,
        predecessor: NodeId,
    ) -> Result<Outcome, Error> {
        let members = &self.before.members;
        if members.has_ever_included(node) {
            return Ok(Outcome::Unchanged);
        }
        if !members.can_rejoin(name, predecessor) {
            return Err(precondition_failed(format!(
                "node '{name}' has no place in the cluster to go back to"
            )));
        }
        // These keep their ids, which is how the node finds their messages in its logs.
        for def in self.queues_on(predecessor) {
            let outlives_node = def.settings.survives_restart || is_delay(&def);
            if outlives_node && def.placement.nodes() == [predecessor] {
                self.move_to(&def, node, 1)?;
            }
        }
        self.retire(predecessor, name, Some(node))?;
        self.cluster_mut().members.names.insert(node, name.clone());
        Ok(Outcome::Created)
    }

    /// Puts a queue on `node` alone, with the messages that are on that node's disk.
    fn move_to(&mut self, def: &QueueDef, node: NodeId, generation_step: u64) -> Result<(), Error> {
        let mut placement = def.placement.clone();
        match &mut placement {
            Placement::Replicas { members, .. } => *members = vec![node],
            Placement::Home(home) => *home = node,
            Placement::Local => {}
        }
        placement.refound(placement.generation().number + generation_step, node);
        self.set_placement(def, placement)
    }
}
