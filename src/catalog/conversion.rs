//! Changes a queue in place: pauses it, or gives it another type. It keeps its id, and with that
//! its messages and its bindings.
//!
//! On a lone node a conversion is one step. In a cluster the queue first gets its new type, while
//! its placement stays that of the old one. The node that serves it then makes its messages safe in
//! the form that both types read, and asks for [`Command::FinishConversion`].
//!
//! | From | In between | To |
//! |---|---|---|
//! | classic, `Home` | quorum, `Home` | quorum, `Replicas` of a generation that the home founds |
//! | quorum, `Replicas` | classic, `Replicas` of one member | classic, `Home` on that member |

use std::sync::Arc;

use super::edit::Edit;
use super::queue::QueueDeclare;
use super::record::{BindingRecord, QueueStateRecord};
use super::topology::Topology;
use super::{
    CatalogChange, Command, Destination, Generation, Outcome, Placement, QueueDef, Record,
    precondition_failed,
};
use crate::base::{Error, Name, NodeId, QueueId};
use crate::message::{QueueKind, Table};

/// The arguments that the other type refuses, or that mean nothing to it.
const CLASSIC_ARGUMENTS: &[&str] = &["x-queue-mode", "x-queue-version", "x-max-priority"];
const QUORUM_ARGUMENTS: &[&str] = &["x-quorum-initial-group-size", "x-quorum-target-group-size"];

/// What a queue remembers of its conversions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Conversions {
    /// Whether there has been one. A declare of either type then passes.
    pub(crate) has_any: bool,
    /// The number of its last Raft group's generation. A later group must have a higher one, since
    /// a node that was down may still have a replica of that one.
    pub(crate) last_generation: u64,
}

impl QueueDef {
    /// Whether it has its new type, and still the placement of its old one.
    pub fn is_converting(&self) -> bool {
        let is_between = matches!(
            (self.settings.kind, &self.placement),
            (QueueKind::Quorum, Placement::Home(_))
                | (QueueKind::Classic, Placement::Replicas { .. })
        );
        is_between && !self.is_draining()
    }

    /// `home` is the replica on which a quorum queue of a cluster is to stay as a classic one.
    pub fn convert_command(&self, kind: QueueKind, home: Option<NodeId>) -> Command {
        Command::ConvertQueue {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            kind,
            home,
        }
    }

    pub(crate) fn finish_conversion_command(&self) -> Command {
        Command::FinishConversion {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            id: self.queue.id,
            generation: self.latest_generation(),
        }
    }

    /// `None` for a queue that is not paused and has never been converted.
    pub(super) fn state_record(&self) -> Option<Record> {
        let is_plain = !self.settings.is_paused && !self.conversions.has_any;
        (!is_plain).then(|| Record::QueueState(self.state()))
    }

    pub(super) fn with_state(&self, state: &QueueStateRecord) -> Self {
        let mut def = self.clone();
        def.settings.is_paused = state.is_paused;
        def.conversions = Conversions {
            has_any: state.was_converted,
            last_generation: state.last_generation,
        };
        def
    }

    fn state(&self) -> QueueStateRecord {
        QueueStateRecord {
            vhost: self.vhost.clone(),
            name: self.name.clone(),
            is_paused: self.settings.is_paused,
            was_converted: self.conversions.has_any,
            last_generation: self.conversions.last_generation,
        }
    }

    fn latest_generation(&self) -> u64 {
        let current = self.placement.generation().number;
        current.max(self.conversions.last_generation)
    }

    fn arguments_as(&self, kind: QueueKind) -> Table {
        let unfit = match kind {
            QueueKind::Quorum => CLASSIC_ARGUMENTS,
            _ => QUORUM_ARGUMENTS,
        };
        let mut arguments = Table::clone(&self.arguments);
        for name in unfit {
            while arguments.remove(name).is_some() {}
        }
        arguments
    }
}

impl Topology<'_> {
    pub(super) fn pause_queue(
        &mut self,
        vhost: &str,
        name: &str,
        is_paused: bool,
    ) -> Result<Outcome, Error> {
        let old = self.catalog.find_vhost(vhost)?.find_queue(name)?;
        if old.settings.is_paused == is_paused {
            return Ok(Outcome::Unchanged);
        }
        let state = QueueStateRecord {
            is_paused,
            ..old.state()
        };
        let new = self.replace_queue(old.with_state(&state))?;
        if new.settings.survives_restart {
            self.effects.records.push(Record::QueueState(state));
        }
        self.effects.edits.push(Edit::QueuePausedOrResumed(new));
        Ok(Outcome::Updated)
    }

    pub(super) fn convert_queue(
        &mut self,
        vhost_name: &Name,
        name: &Name,
        kind: QueueKind,
        home: Option<NodeId>,
    ) -> Result<Outcome, Error> {
        let vhost = self.catalog.find_vhost(vhost_name)?;
        let old = vhost.usable_queue(name, None)?;
        if old.settings.kind == kind {
            return Ok(Outcome::Unchanged);
        }
        let refusal = |why: &str| {
            precondition_failed(format!(
                "cannot convert queue '{name}' in vhost '{vhost_name}': {why}"
            ))
        };
        let generation = old.placement.generation();
        if old.is_converting() || generation.founder.is_some() || generation.is_sealed {
            return Err(refusal("an earlier conversion or recovery is not over"));
        }
        if !old.durable {
            return Err(refusal("it is not durable"));
        }
        let bindings = vhost.bindings_to(&Destination::Queue(name.clone()));
        let mut sources = bindings.iter().filter_map(|it| vhost.exchange(&it.source));
        if sources.any(|source| source.is_local_random()) {
            return Err(refusal("it is bound to an x-local-random exchange"));
        }

        let arguments = old.arguments_as(kind);
        let declare = QueueDeclare {
            auto_delete: old.settings.auto_delete,
            server_named: name.starts_with("amq."),
            ..QueueDeclare::durable(&old.vhost, name, &arguments)
        };
        declare.check(kind)?;
        let mut placement = old.placement.clone();
        if let Placement::Replicas { members, .. } = &mut placement {
            let home = home.filter(|home| members.contains(home));
            *members = vec![home.ok_or_else(|| refusal("it has no leader"))?];
        }
        let state = QueueStateRecord {
            was_converted: true,
            ..old.state()
        };
        let new = QueueDef {
            placement,
            metrics: old.metrics.clone(),
            ..declare.define(kind, old.queue).with_state(&state)
        };

        // The record of a queue replaces the old one with its bindings, so those follow it again.
        let mut records = vec![Record::queue(&new), Record::QueueState(state)];
        for binding in bindings {
            if vhost.exchange(&binding.source).is_some_and(|it| it.durable) {
                records.push(Record::Bound(BindingRecord::new(vhost_name, binding)));
            }
        }
        self.effects.records.append(&mut records);
        let new = self.replace_queue(new)?;
        self.effects.edits.push(Edit::QueueConverted(new));
        Ok(Outcome::Updated)
    }

    /// Does nothing unless the queue is still as it was when its node asked.
    pub(super) fn finish_conversion(
        &mut self,
        vhost: &str,
        name: &str,
        id: QueueId,
        generation: u64,
    ) -> Result<Outcome, Error> {
        let current = self.catalog.vhost(vhost).and_then(|it| it.queue(name));
        let (Some(old), Some(cluster)) = (current.cloned(), self.catalog.cluster.clone()) else {
            return Ok(Outcome::Absent);
        };
        let node = cluster.origin.node;
        let is_as_asked = old.queue.id == id
            && old.is_converting()
            && old.latest_generation() == generation
            && old.placement.nodes() == [node];
        if !is_as_asked {
            return Ok(Outcome::Unchanged);
        }

        let mut new = QueueDef::clone(&old);
        new.conversions.last_generation = generation;
        new.placement = if old.settings.kind == QueueKind::Quorum {
            Placement::Replicas {
                initial: vec![node],
                members: self.catalog.members_beside(node, &old.arguments),
                generation: Generation {
                    number: generation + 1,
                    founder: Some(node),
                    is_sealed: false,
                },
            }
        } else {
            Placement::Home(node)
        };
        self.catalog.adjust_leader_count(&old.placement, -1);
        self.catalog.adjust_leader_count(&new.placement, 1);
        self.replace_queue(new)?;
        Ok(Outcome::Updated)
    }

    fn replace_queue(&mut self, def: QueueDef) -> Result<Arc<QueueDef>, Error> {
        let def = Arc::new(def);
        self.catalog.vhost_mut(&def.vhost)?.put_queue(def.clone());
        let change = CatalogChange::QueueChanged(def.clone());
        self.effects.changes.push(change);
        Ok(def)
    }
}
