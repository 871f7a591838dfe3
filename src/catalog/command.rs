//! What the catalog can be told to do, and what comes of it. The same commands in the same order give the same
//! catalog: whatever is random, such as a salt or a generated name, is chosen by the caller.
//!
//! A cluster stores and sends commands, so never reorder or change a variant: add one at the end.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::administration::Administration;
use super::exchange::DELAYED;
use super::topology::Topology;
use super::{
    Binding, Catalog, DeclareRules, HiddenReplica, Membership, Password, PolicyKind, PolicySpec,
    QueueDef, Record,
};
use crate::base::{ConnectionId, Error, Name, QueueId, Timestamp};
use crate::message::{QueueKind, Table};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    DeclareExchange {
        vhost: Name,
        name: Name,
        kind: String,
        durable: bool,
        auto_delete: bool,
        internal: bool,
        arguments: Table,
    },
    DeleteExchange {
        vhost: Name,
        name: Name,
        if_unused: bool,
    },
    DeclareQueue {
        vhost: Name,
        name: Name,
        durable: bool,
        auto_delete: bool,
        owner: Option<ConnectionId>,
        /// The broker made the name, which may therefore start with `amq.`.
        server_named: bool,
        arguments: Table,
    },
    /// Makes the hidden queue that holds one channel's direct replies.
    DeclareReplyQueue {
        vhost: Name,
        name: Name,
        owner: ConnectionId,
    },
    /// Deletes only that incarnation. Whether it is empty or unused is for the queue to say.
    DeleteQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
    },
    /// Deletes a connection's exclusive queues.
    ReleaseOwner(ConnectionId),
    Bind(Binding),
    Unbind(Binding),
    /// Makes or updates a vhost. What is `None` stays as it is.
    PutVhost {
        name: Name,
        description: Option<String>,
        tags: Option<Vec<String>>,
        default_queue_type: Option<QueueKind>,
        protected: Option<bool>,
        /// A user who gets every permission in the vhost, if it is new.
        creator: Option<Name>,
    },
    DeleteVhost {
        name: Name,
    },
    /// Makes or updates a user. What is `None` stays as it is.
    PutUser {
        name: Name,
        password: Option<Password>,
        tags: Option<Vec<String>>,
    },
    DeleteUser {
        name: Name,
    },
    SetPermissions {
        vhost: Name,
        user: Name,
        configure: String,
        write: String,
        read: String,
    },
    ClearPermissions {
        vhost: Name,
        user: Name,
    },
    SetTopicPermissions {
        vhost: Name,
        user: Name,
        exchange: Name,
        write: String,
        read: String,
    },
    /// Clears those for one exchange, or for all.
    ClearTopicPermissions {
        vhost: Name,
        user: Name,
        exchange: Option<Name>,
    },
    /// Sets or lifts a limit of the vhost or user that `of` names.
    SetLimit {
        limit: Limit,
        of: Name,
        value: Option<u64>,
    },
    PutPolicy {
        vhost: Name,
        kind: PolicyKind,
        policy: PolicySpec,
    },
    DeletePolicy {
        vhost: Name,
        kind: PolicyKind,
        name: Name,
    },
    /// Sets a global parameter to some JSON text, or clears it.
    SetParameter {
        name: Name,
        json: Option<Arc<str>>,
    },
    /// Carries out all the entries or none.
    Import(Vec<Entry>),
    Membership(Membership),
    /// Declares a queue or an exchange under the configuration of the node that was asked.
    DeclareUnder {
        rules: DeclareRules,
        declare: Box<Command>,
    },
    /// Carries out `put`, and `if_created` too if that made something new. The outcome is that of `put`.
    Provision {
        put: Box<Command>,
        if_created: Vec<Entry>,
    },
    /// Like `DeleteQueue`, but a durable queue with a dead-letter exchange stays, hidden, until it has drained.
    DeleteAndDrainQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
        deleted_at: Timestamp,
    },
    RemoveDrainingQueue {
        vhost: Name,
        id: QueueId,
    },
    /// Carries out a command, and gives the delayed exchanges that it declares replicated queues. A bare
    /// declare keeps the messages on one node, and must go on doing so for the journals that hold one.
    ReplicatingDelays(Box<Command>),
    SetHiddenReplica(HiddenReplica),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    VhostConnections,
    VhostQueues,
    UserConnections,
    UserChannels,
}

/// One step of an import.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    /// What an error calls it.
    pub label: String,
    pub command: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Created,
    Updated,
    /// It was already as the command wanted it.
    Unchanged,
    Deleted,
    /// There was nothing to delete.
    Absent,
}

/// What the shards must hear of.
#[derive(Clone, Debug)]
pub enum Change {
    QueueCreated(Arc<QueueDef>),
    /// A policy changed its settings, it gained or lost a replica, or it was deleted and now drains.
    QueueChanged(Arc<QueueDef>),
    QueueDeleted(Arc<QueueDef>),
    /// Connections must look their user, vhost and permissions up again.
    AccessChanged,
}

#[derive(Debug, Default)]
pub struct Effects {
    /// To be synced before anybody sees the new snapshot. Transient things make none.
    pub(crate) records: Vec<Record>,
    pub changes: Vec<Change>,
    pub(super) stale_policies: BTreeSet<Name>,
    pub(super) access_changed: bool,
    /// Set while a [`Command::ReplicatingDelays`] runs.
    pub(super) replicates_delays: bool,
}

impl Outcome {
    pub(crate) fn is_change(self) -> bool {
        !matches!(self, Self::Unchanged | Self::Absent)
    }
}

impl Command {
    /// The form in which a member of a cluster proposes this command.
    pub(crate) fn for_cluster(self) -> Self {
        if self.declares_delayed_exchange() {
            Self::ReplicatingDelays(Box::new(self))
        } else {
            self
        }
    }

    fn declares_delayed_exchange(&self) -> bool {
        match self {
            Self::DeclareExchange { kind, .. } => kind == DELAYED,
            Self::DeclareUnder { declare, .. } => declare.declares_delayed_exchange(),
            Self::Import(entries) => entries
                .iter()
                .any(|entry| entry.command.declares_delayed_exchange()),
            _ => false,
        }
    }

    /// May leave half of its work behind on an error.
    pub(super) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut Effects,
    ) -> Result<Outcome, Error> {
        match self {
            Self::Import(entries) => {
                let changed = Entry::run_all(entries, catalog, effects)?
                    .into_iter()
                    .any(Outcome::is_change);
                Ok(if changed {
                    Outcome::Updated
                } else {
                    Outcome::Unchanged
                })
            }
            Self::Membership(command) => command.run(catalog, effects),
            Self::SetHiddenReplica(change) => change.run(catalog, effects),
            Self::ReplicatingDelays(command) => {
                effects.replicates_delays = true;
                let outcome = command.run(catalog, effects);
                effects.replicates_delays = false;
                outcome
            }
            Self::DeclareUnder { rules, declare } => rules.run(declare, catalog, effects),
            Self::Provision { put, if_created } => {
                let outcome = put.run(catalog, effects)?;
                if outcome == Outcome::Created {
                    Entry::run_all(if_created, catalog, effects)?;
                }
                Ok(outcome)
            }
            Self::DeclareExchange { .. }
            | Self::DeleteExchange { .. }
            | Self::DeclareQueue { .. }
            | Self::DeclareReplyQueue { .. }
            | Self::DeleteQueue { .. }
            | Self::DeleteAndDrainQueue { .. }
            | Self::RemoveDrainingQueue { .. }
            | Self::ReleaseOwner(_)
            | Self::Bind(_)
            | Self::Unbind(_)
            | Self::DeleteVhost { .. } => Topology { catalog, effects }.run(self),
            _ => Administration { catalog, effects }.run(self),
        }
    }
}

impl Entry {
    pub(super) fn run_all(
        all: &[Self],
        catalog: &mut Catalog,
        effects: &mut Effects,
    ) -> Result<Vec<Outcome>, Error> {
        all.iter()
            .map(|Self { label, command }| {
                command
                    .run(catalog, effects)
                    .map_err(|Error { kind, text }| Error::new(kind, format!("{label}: {text}")))
            })
            .collect()
    }
}
