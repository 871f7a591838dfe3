//! Deleted queues that may still hold dead letters.
//!
//! Deleting a durable queue that has a dead-letter exchange frees its name and removes its bindings
//! at once. But the catalog keeps it, hidden, so that its log records and its replicas outlive a
//! restart or a failover. The queue asks to be removed once its dead letters have left.

use std::sync::Arc;
use std::time::Duration;

use super::record::DrainingQueueRecord;
use super::topology::Topology;
use super::{CatalogChange, Command, Outcome, QueueDef, Record};
use crate::base::{Error, LogId, Name, QueueId, QueueRef, Timestamp};
use crate::message::{DeadLetter, QueueKind, QueueSettings};

impl QueueDef {
    /// Whether it has been deleted, and is kept only until its dead letters have left.
    pub fn is_draining(&self) -> bool {
        self.settings.deleted_at.is_some()
    }

    /// Removes this draining queue, with any dead letters that it still has.
    pub(crate) fn remove_command(&self) -> Command {
        Command::RemoveDrainingQueue {
            vhost: self.vhost.clone(),
            id: self.queue.id,
        }
    }
}

impl Command {
    /// Turns a queue's deletion into one that keeps the messages which are dead letters by `now`.
    /// Other commands stay as they are.
    pub(crate) fn keep_dead_letters(&mut self, now: Timestamp) {
        if let Self::DeleteQueue { vhost, name, id } = self {
            *self = Self::DeleteAndDrainQueue {
                vhost: vhost.clone(),
                name: name.clone(),
                id: *id,
                deleted_at: now,
            };
        }
    }
}

impl CatalogChange {
    /// Whether a shard that is told of this change answers clients that a queue is gone. Such a
    /// change must not reach the shards while the published catalog still shows the queue.
    pub(crate) fn ends_a_queue(&self) -> bool {
        match self {
            Self::QueueDeleted(_) => true,
            Self::QueueChanged(def) => def.is_draining(),
            Self::QueueCreated(_)
            | Self::PoliciesChanged(_)
            | Self::AccessChanged
            | Self::BoundToHistory { .. } => false,
        }
    }
}

impl DrainingQueueRecord {
    /// `def` must have the settings in effect. `None` for a queue that has no dead letters to keep
    /// across a restart.
    pub(super) fn of(def: &QueueDef, deleted_at: Timestamp) -> Option<Self> {
        let settings = &def.settings;
        let dead_letter = settings.dead_letter.as_ref()?;
        settings.survives_restart.then(|| Self {
            vhost: def.vhost.clone(),
            name: def.name.clone(),
            log: def.queue.log.0,
            id: def.queue.id.0,
            placement: def.placement.clone(),
            is_quorum: settings.kind == QueueKind::Quorum,
            deleted_at_ms: deleted_at.0,
            message_ttl_ms: settings.message_ttl.map(|ttl| ttl.as_millis() as u64),
            max_priority: settings.max_priority,
            dead_letter_exchange: dead_letter.exchange.clone(),
            dead_letter_routing_key: dead_letter.routing_key.clone(),
            at_least_once: dead_letter.at_least_once,
        })
    }

    pub(super) fn define(&self) -> QueueDef {
        let settings = QueueSettings {
            kind: if self.is_quorum {
                QueueKind::Quorum
            } else {
                QueueKind::Classic
            },
            survives_restart: true,
            max_priority: self.max_priority,
            message_ttl: self.message_ttl_ms.map(Duration::from_millis),
            dead_letter: Some(DeadLetter {
                exchange: self.dead_letter_exchange.clone(),
                routing_key: self.dead_letter_routing_key.clone(),
                at_least_once: self.at_least_once,
            }),
            deleted_at: Some(Timestamp(self.deleted_at_ms)),
            ..QueueSettings::default()
        };
        let queue = QueueRef {
            log: LogId(self.log),
            id: QueueId(self.id),
        };
        QueueDef {
            placement: self.placement.clone(),
            ..QueueDef::new(&self.vhost, &self.name, queue, None, settings)
        }
    }
}

impl Topology<'_> {
    pub(super) fn delete_and_drain_queue(
        &mut self,
        vhost: &Name,
        name: &Name,
        id: QueueId,
        deleted_at: Timestamp,
    ) -> Result<Outcome, Error> {
        let current = self
            .catalog
            .vhost(vhost)
            .and_then(|vhost| vhost.queue(name));
        let Some(queue) = current.filter(|queue| queue.queue.id == id) else {
            return Ok(Outcome::Absent);
        };
        let queue = self.catalog.def_in_effect(queue);
        let Some(record) = DrainingQueueRecord::of(&queue, deleted_at) else {
            return self.delete_queue(vhost, name, Some(id));
        };
        let draining = Arc::new(QueueDef {
            metrics: queue.metrics.clone(),
            ..record.define()
        });
        self.note_queue_deletion(&queue);
        let vhost_state = self.catalog.vhost_mut(vhost)?;
        let sources = vhost_state.remove_queue(name);
        vhost_state.put_queue(draining.clone());
        self.effects.records.push(Record::DrainingQueue(record));
        self.effects
            .changes
            .push(CatalogChange::QueueChanged(draining));
        self.auto_delete_exchanges(vhost, sources)?;
        Ok(Outcome::Deleted)
    }

    pub(super) fn remove_draining_queue(&mut self, vhost: &Name, id: QueueId) -> Outcome {
        let Ok(vhost_state) = self.catalog.vhost_mut(vhost) else {
            return Outcome::Absent;
        };
        let Some(queue) = vhost_state.remove_draining_queue(id) else {
            return Outcome::Absent;
        };
        self.effects.records.push(Record::DrainingQueueRemoved {
            vhost: vhost.clone(),
            id: id.0,
        });
        self.queue_removed(&queue);
        Outcome::Deleted
    }
}
