//! The changes that can be asked of the catalog, and their results.
//!
//! The same commands in the same order give the same catalog. Whatever is random, such as a salt or
//! a generated name, is chosen by the caller.
//!
//! A cluster stores commands in its Raft log and replays them at each start. So never reorder a
//! variant, change its fields, or change what it does: add a variant at the end. Even to accept
//! what was refused is a change: see `format_1_rules`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::administration::Administration;
use super::exchange::{DEDUPLICATION, DELAYED};
use super::topology::Topology;
use super::{
    Answer, Binding, BridgeChange, Catalog, DeclareRules, Destination, Edit, HiddenReplica,
    MembershipCommand, ParameterKey, Password, PolicyChange, PolicyKind, PolicySpec, QueueDef,
    RecentHistory, Record,
};
use crate::base::{ConnectionId, Error, Name, NodeId, QueueId, Timestamp};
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
    /// Creates the hidden queue that holds one channel's direct replies.
    DeclareReplyQueue {
        vhost: Name,
        name: Name,
        owner: ConnectionId,
    },
    /// Deletes the queue only if it still has this id, so a later queue of the same name is safe.
    /// The conditions `if-empty` and `if-unused` are checked beforehand, by the queue itself.
    DeleteQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
    },
    /// Deletes a connection's exclusive queues.
    ReleaseOwner(ConnectionId),
    Bind(Binding),
    Unbind(Binding),
    /// Creates or updates a vhost. A field that is `None` stays as it is.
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
    /// Creates or updates a user. A field that is `None` stays as it is.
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
    /// Clears a user's topic permissions for one exchange, or with `None` for all.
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
    Import(Vec<ImportEntry>),
    Membership(MembershipCommand),
    /// Declares a queue or an exchange under the configuration of the node that was asked.
    DeclareUnder {
        rules: DeclareRules,
        declare: Box<Command>,
    },
    /// Carries out `put`, and then `if_created` if `put` created something. The outcome is that of
    /// `put`.
    Provision {
        put: Box<Command>,
        if_created: Vec<ImportEntry>,
    },
    /// Like `DeleteQueue`, but a durable queue with a dead-letter exchange stays, hidden, until its
    /// dead letters have left.
    DeleteAndDrainQueue {
        vhost: Name,
        name: Name,
        id: QueueId,
        deleted_at: Timestamp,
    },
    /// Removes the hidden queue that `DeleteAndDrainQueue` left.
    RemoveDrainingQueue {
        vhost: Name,
        id: QueueId,
    },
    /// Carries out a command, and replicates the holding queue of each exchange that it declares.
    /// Without this wrapper that queue is on one node, which is how older logs must still replay.
    ReplicatingDelays(Box<Command>),
    SetHiddenReplica(HiddenReplica),
    /// Turns a vhost's firehose on or off.
    SetTracing {
        vhost: Name,
        is_on: bool,
    },
    /// Gives a vhost the event exchange, which the vhost `/` has from the start.
    AddEventExchange {
        vhost: Name,
    },
    PauseQueue {
        vhost: Name,
        name: Name,
        is_paused: bool,
    },
    /// See [`QueueDef::convert_command`].
    ConvertQueue {
        vhost: Name,
        name: Name,
        kind: QueueKind,
        home: Option<NodeId>,
    },
    /// The proposer, which serves the queue, is ready for the placement that goes with its type.
    FinishConversion {
        vhost: Name,
        name: Name,
        id: QueueId,
        generation: u64,
    },
    ChangeBridge(ParameterKey, BridgeChange),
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
pub struct ImportEntry {
    /// The name of this step in an error message.
    pub label: String,
    pub command: Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Created,
    Updated,
    /// The catalog was already as the command wanted it.
    Unchanged,
    Deleted,
    /// There was nothing to delete.
    Absent,
}

/// A change that the shards must be told of. A new or changed definition has the settings in
/// effect.
#[derive(Clone, Debug)]
pub enum CatalogChange {
    QueueCreated(Arc<QueueDef>),
    /// The queue's placement changed, or it was deleted and now drains.
    QueueChanged(Arc<QueueDef>),
    QueueDeleted(Arc<QueueDef>),
    PoliciesChanged(Arc<PolicyChange>),
    /// Connections must look their user, vhost and permissions up again.
    AccessChanged,
    /// A queue or an exchange has been bound to an exchange whose last messages it is to get.
    BoundToHistory {
        history: Arc<RecentHistory>,
        vhost: Name,
        destination: Destination,
    },
}

/// What the writer must do after applying commands. The `pub(super)` fields are working state, and
/// matter only while one command runs.
#[derive(Debug, Default)]
pub struct CatalogEffects {
    /// A lone node syncs these before anybody sees the new catalog. A cluster has the command in
    /// its Raft log instead. Transient definitions have no records.
    pub(crate) records: Vec<Record>,
    pub changes: Vec<CatalogChange>,
    pub(super) edits: Vec<Edit>,
    /// The vhosts in which a policy was set or deleted.
    pub(super) policies_changed_in: BTreeSet<Name>,
    pub(super) access_changed: bool,
    /// Set while a [`Command::ReplicatingDelays`] runs.
    pub(super) replicates_delays: bool,
}

impl CatalogEffects {
    /// The answer to the command that has just been applied with this result.
    pub(crate) fn answer(&mut self, result: Result<Outcome, Error>) -> Answer {
        let edits = std::mem::take(&mut self.edits);
        Answer { result, edits }
    }
}

impl Outcome {
    pub(crate) fn is_change(self) -> bool {
        !matches!(self, Self::Unchanged | Self::Absent)
    }
}

impl Command {
    /// Creates a vhost if it is missing, and changes nothing about one that exists.
    pub(crate) fn ensure_vhost(name: Name) -> Self {
        Self::PutVhost {
            name,
            description: None,
            tags: None,
            default_queue_type: None,
            protected: None,
            creator: None,
        }
    }

    /// The form in which a member of a cluster proposes this command.
    pub(crate) fn for_cluster(self) -> Self {
        if self.declares_holding_queue() {
            Self::ReplicatingDelays(Box::new(self))
        } else {
            self
        }
    }

    fn declares_holding_queue(&self) -> bool {
        match self {
            Self::DeclareExchange { kind, .. } => kind == DELAYED || kind == DEDUPLICATION,
            Self::DeclareUnder { declare, .. } => declare.declares_holding_queue(),
            Self::Import(entries) => entries
                .iter()
                .any(|entry| entry.command.declares_holding_queue()),
            _ => false,
        }
    }

    /// An error may leave `catalog` and `effects` half changed, so the caller must discard them.
    pub(super) fn run(
        &self,
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        match self {
            Self::Import(entries) => {
                let outcomes = ImportEntry::run_all(entries, catalog, effects)?;
                if outcomes.into_iter().any(Outcome::is_change) {
                    Ok(Outcome::Updated)
                } else {
                    Ok(Outcome::Unchanged)
                }
            }
            Self::Membership(command) => command.run(catalog, effects),
            Self::SetHiddenReplica(change) => change.run(catalog, effects),
            Self::ChangeBridge(key, change) => change.run(key, catalog, effects),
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
                    ImportEntry::run_all(if_created, catalog, effects)?;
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
            | Self::PauseQueue { .. }
            | Self::ConvertQueue { .. }
            | Self::FinishConversion { .. }
            | Self::DeleteVhost { .. } => Topology { catalog, effects }.run(self),
            Self::PutVhost { .. }
            | Self::PutUser { .. }
            | Self::DeleteUser { .. }
            | Self::SetPermissions { .. }
            | Self::ClearPermissions { .. }
            | Self::SetTopicPermissions { .. }
            | Self::ClearTopicPermissions { .. }
            | Self::SetLimit { .. }
            | Self::PutPolicy { .. }
            | Self::DeletePolicy { .. }
            | Self::SetTracing { .. }
            | Self::AddEventExchange { .. }
            | Self::SetParameter { .. } => Administration { catalog, effects }.run(self),
        }
    }
}

impl ImportEntry {
    /// Stops at the first error, and puts that entry's label in front of its text.
    pub(super) fn run_all(
        entries: &[Self],
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Vec<Outcome>, Error> {
        entries
            .iter()
            .map(|Self { label, command }| {
                command
                    .run(catalog, effects)
                    .map_err(|Error { kind, text }| Error::new(kind, format!("{label}: {text}")))
            })
            .collect()
    }
}
