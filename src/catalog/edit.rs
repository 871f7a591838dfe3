//! What a command has done to the definitions, one object at a time, for the audit trail.

use std::sync::Arc;

use super::record::ExchangeRecord;
use super::topology::Topology;
use super::{BindingDef, CatalogEffects, Destination, Outcome, QueueDef, Record};
use crate::base::{Error, Name};

/// What the sender of a command is told.
#[derive(Debug)]
pub struct Answer {
    pub result: Result<Outcome, Error>,
    /// In a cluster there may be some even with an error, if the change was made and then not
    /// acknowledged in time.
    pub(crate) edits: Vec<Edit>,
}

impl From<Error> for Answer {
    fn from(error: Error) -> Self {
        Self {
            result: Err(error),
            edits: Vec::new(),
        }
    }
}

#[derive(Debug)]
pub(crate) enum Edit {
    QueueCreated(Arc<QueueDef>),
    QueueDeleted(Arc<QueueDef>),
    QueueConverted(Arc<QueueDef>),
    /// The definition says which.
    QueuePausedOrResumed(Arc<QueueDef>),
    ExchangeCreated {
        exchange: ExchangeRecord,
        durable: bool,
    },
    ExchangeDeleted {
        vhost: Name,
        name: Name,
        /// The messages that were waiting in a delayed exchange.
        message_count: u64,
    },
    Binding {
        vhost: Name,
        binding: Arc<BindingDef>,
        change: BindingChange,
    },
    VhostDeleted {
        name: Name,
        message_count: u64,
    },
    /// A change to a vhost, user, permission, policy or parameter. `old` is what it has replaced.
    Recorded {
        old: Option<Box<Record>>,
        new: Box<Record>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BindingChange {
    Created,
    Deleted,
    /// It has gone with the queue or the exchange at one of its ends.
    DeletedWithEnd,
}

impl CatalogEffects {
    pub(super) fn note_bindings<'a>(
        &mut self,
        vhost: &Name,
        bindings: impl IntoIterator<Item = &'a Arc<BindingDef>>,
        change: BindingChange,
    ) {
        let edits = bindings.into_iter().map(|binding| Edit::Binding {
            vhost: vhost.clone(),
            binding: binding.clone(),
            change,
        });
        self.edits.extend(edits);
    }
}

/// These are called before the deletion, while the bindings are still there.
impl Topology<'_> {
    pub(super) fn note_queue_deletion(&mut self, def: &Arc<QueueDef>) {
        if let Some(vhost) = self.catalog.vhost(&def.vhost) {
            let bindings = vhost.bindings_to(&Destination::Queue(def.name.clone()));
            self.effects
                .note_bindings(&def.vhost, bindings, BindingChange::DeletedWithEnd);
        }
        self.effects.edits.push(Edit::QueueDeleted(def.clone()));
    }

    pub(super) fn note_exchange_deletion(
        &mut self,
        vhost: &Name,
        name: &Name,
    ) -> Result<(), Error> {
        let vhost_state = self.catalog.find_vhost(vhost)?;
        let Some(exchange) = vhost_state.exchange(name) else {
            return Ok(());
        };
        let mut bindings = vhost_state.bindings_to(&Destination::Exchange(name.clone()));
        bindings.retain(|binding| binding.source != *name);
        bindings.extend(exchange.bindings());
        self.effects
            .note_bindings(vhost, bindings, BindingChange::DeletedWithEnd);
        let holding_queue = exchange.holding_queue.as_ref();
        self.effects.edits.push(Edit::ExchangeDeleted {
            vhost: vhost.clone(),
            name: name.clone(),
            message_count: holding_queue.map_or(0, |queue| queue.metrics.delayed.get()),
        });
        Ok(())
    }
}
