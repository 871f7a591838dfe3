//! The definitions: vhosts, users, permissions, policies, exchanges, bindings and queues.
//!
//! One thread, the writer, applies [`Command`]s and publishes each new [`Catalog`] through a
//! [`CatalogHandle`]. Nothing here does I/O, reads a clock or stores a message, and the same
//! commands in the same order give the same definitions on every node.
//!
//! | To learn | Read |
//! |---|---|
//! | What is defined | `vhost`, `exchange`, `queue`, `binding`, `user`, `policy`, `setting`, `bridge` |
//! | Which policy applies | `policies`, `policy_index`, `policy_change` |
//! | How it changes | `command`, then `topology`, `administration`, `conversion` and `membership` |
//! | How a message finds its queues | `route` |
//! | Which nodes and which log hold a queue | `placement`, `allocator`, `generation` |
//! | How a lone node stores it | `record`, `replay` |
//! | How a cluster stores it | `command`, `snapshot` |

mod administration;
mod allocator;
mod binding;
mod bridge;
mod command;
mod conversion;
mod declare_error;
mod draining;
mod edit;
mod exchange;
mod format_1_rules;
mod generation;
mod handle;
mod key_settings;
mod members;
mod membership;
mod message_router;
mod owner;
mod password;
mod pattern;
mod placement;
mod policies;
mod policy;
mod policy_change;
mod policy_index;
mod queue;
mod recent_history;
mod record;
mod replay;
mod route;
mod rules;
mod salvage;
mod setting;
mod shared_defaults;
mod snapshot;
#[cfg(test)]
mod tests;
mod topology;
mod user;
mod vhost;

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use serde::{Deserialize, Serialize};

use self::allocator::QueueAllocator;
pub(crate) use self::binding::BindingDef;
pub use self::binding::{Binding, Destination};
pub use self::bridge::{BridgeChange, BridgeParameter, Component, ParameterKey};
pub use self::command::{CatalogChange, CatalogEffects, Command, ImportEntry, Limit, Outcome};
pub use self::edit::Answer;
pub(crate) use self::edit::{BindingChange, Edit};
pub use self::exchange::Exchange;
pub(crate) use self::exchange::delay_of;
pub(crate) use self::exchange::{EVENT_EXCHANGE, FEDERATION_UPSTREAM, TRACE_EXCHANGE};
pub use self::generation::Generation;
pub use self::handle::{CatalogHandle, Reply};
pub(crate) use self::handle::{CatalogMessage, SnapshotWriter};
pub use self::members::Members;
pub(crate) use self::members::Origin;
pub use self::membership::{HiddenReplica, MembershipCommand};
pub(crate) use self::message_router::{
    IfUnroutable, MessageRouter, Routing, SlicedRoute, count_publish,
};
use self::owner::ExclusiveQueues;
pub(crate) use self::password::Hashing;
pub use self::password::Password;
pub(crate) use self::pattern::Pattern;
pub use self::placement::Placement;
pub(crate) use self::policy::Policy;
pub use self::policy::{ApplyTo, PolicyKind, PolicySpec};
pub use self::policy_change::PolicyChange;
pub(crate) use self::policy_change::PolicySweep;
pub use self::queue::QueueDef;
pub(crate) use self::queue::queue_type_name;
pub use self::recent_history::RecentHistory;
pub use self::record::Record;
pub(crate) use self::record::{ExchangeRecord, UserRecord, VhostRecord};
pub use self::replay::JournalError;
pub(crate) use self::route::Hop;
pub use self::route::Routes;
pub use self::rules::DeclareRules;
pub(crate) use self::salvage::SalvagedQueue;
pub(crate) use self::snapshot::CatalogSnapshot;
pub use self::user::{Permissions, TopicPermissions, User};
pub use self::vhost::Vhost;
use crate::base::{BootEpoch, Error, ErrorKind, Name, QueueId};
use crate::config::{Config, PasswordHashing, QueueType};
use crate::message::QueueKind;

/// The global parameter that names the cluster.
pub(crate) const CLUSTER_NAME: &str = "cluster_name";
/// The longest name or binding key: what a short string of AMQP holds.
pub(crate) const MAX_NAME_BYTES: usize = 255;

/// One version of all the definitions.
///
/// A clone costs O(1) and shares all that neither copy changes, so readers hold a version for as
/// long as they like, and take no lock.
///
/// The writer starts from [`new`](Self::new), and fills it with [`load`](Self::load) on a lone node
/// or [`install`](Self::install) in a cluster. For each command it then:
///
/// 1. calls [`apply`](Self::apply), or [`apply_from`](Self::apply_from) in a cluster;
/// 2. on a lone node, syncs the records of the [`CatalogEffects`];
/// 3. tells the shards of the [`CatalogChange`]s, and publishes the new version;
/// 4. replies.
#[derive(Clone, Debug)]
pub struct Catalog {
    version: u64,
    access_version: u64,
    /// About how many queues, exchanges and bindings have been deleted, or replaced by a snapshot.
    /// It tells how much work it is to free an older version.
    dropped_count: usize,
    defaults: Defaults,
    vhosts: OrdMap<Name, Arc<Vhost>>,
    users: OrdMap<Name, Arc<User>>,
    /// Global parameters, as JSON text.
    parameters: OrdMap<Name, Arc<str>>,
    /// The vhosts whose firehose is on.
    traced_vhosts: OrdSet<Name>,
    has_had_bridges: bool,
    exclusive_queues: ExclusiveQueues,
    allocator: QueueAllocator,
    /// `None` on a lone node.
    cluster: Option<Arc<members::ClusterState>>,
    /// The quorum group size in the [`DeclareRules`] of the command being applied. `None` between
    /// commands.
    default_group_size: Option<u16>,
}

/// The configuration that applies to new vhosts, queues and users. A cluster stores this inside
/// commands and snapshots, so never change a field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Defaults {
    pub(crate) default_queue_type: QueueKind,
    pub(crate) vhost_max: Option<u64>,
    pub(crate) hashing: Hashing,
}

impl From<&Config> for Defaults {
    fn from(config: &Config) -> Self {
        Self {
            default_queue_type: match config.default_queue_type {
                QueueType::Classic => QueueKind::Classic,
                QueueType::Quorum => QueueKind::Quorum,
            },
            vhost_max: config.vhost_max,
            hashing: match config.auth.password_hashing {
                PasswordHashing::Sha256 => Hashing::Sha256,
                PasswordHashing::Sha512 => Hashing::Sha512,
                PasswordHashing::Md5 => Hashing::Md5,
            },
        }
    }
}

impl Catalog {
    /// An empty catalog whose queues will be spread over the first `shard_count` logs.
    pub fn new(epoch: BootEpoch, shard_count: u16, defaults: Defaults) -> Self {
        Self {
            version: 0,
            access_version: 0,
            dropped_count: 0,
            defaults,
            vhosts: OrdMap::new(),
            users: OrdMap::new(),
            parameters: OrdMap::new(),
            traced_vhosts: OrdSet::new(),
            has_had_bridges: false,
            exclusive_queues: ExclusiveQueues::default(),
            cluster: None,
            default_group_size: None,
            allocator: QueueAllocator::new(QueueId(epoch.first_id()), shard_count.into()),
        }
    }

    /// Carries out a command, and adds to `effects` what must be stored and what the shards must be
    /// told. After an error, the catalog and `effects` are as they were.
    pub fn apply(
        &mut self,
        command: &Command,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        // A command may fail halfway, so it runs on a copy.
        let mut next = self.clone();
        let mut new_effects = CatalogEffects::default();
        let outcome = command.run(&mut next, &mut new_effects)?;
        if outcome.is_change() {
            next.finish_command(self, &mut new_effects);
            *self = next;
            effects.records.append(&mut new_effects.records);
            effects.changes.append(&mut new_effects.changes);
            effects.edits.append(&mut new_effects.edits);
        }
        Ok(outcome)
    }

    /// What importing each entry would do.
    pub(crate) fn preview(&self, entries: &[ImportEntry]) -> Result<Vec<Outcome>, Error> {
        ImportEntry::run_all(entries, &mut self.clone(), &mut CatalogEffects::default())
    }

    /// Carries out a command to see what it does. Call it only on a copy that will be thrown away,
    /// since nothing is stored or told to the shards. An error changes nothing.
    pub(crate) fn dry_run(&mut self, command: &Command) -> Result<(Outcome, Vec<Edit>), Error> {
        let mut next = self.clone();
        let mut effects = CatalogEffects::default();
        let outcome = command.run(&mut next, &mut effects)?;
        *self = next;
        Ok((outcome, effects.edits))
    }

    /// Whether some user can log in with a password, and then administer the broker.
    pub(crate) fn has_administrator(&self) -> bool {
        self.users().any(|user| {
            !user.password.hash.is_empty() && user.tags.iter().any(|tag| tag == "administrator")
        })
    }

    /// Rises with every change.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// Rises when a user or a permission changes or a vhost is deleted. Permissions that were
    /// looked up under an earlier value must be looked up again.
    pub(crate) fn access_version(&self) -> u64 {
        self.access_version
    }

    pub(crate) fn defaults(&self) -> Defaults {
        self.defaults
    }

    pub fn vhost(&self, name: &str) -> Option<&Vhost> {
        self.vhosts.get(name).map(Arc::as_ref)
    }

    pub(crate) fn find_vhost(&self, name: &str) -> Result<&Vhost, Error> {
        self.vhost(name).ok_or_else(|| no_vhost(name))
    }

    /// In the order of their names.
    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.vhosts.values().map(Arc::as_ref)
    }

    #[inline]
    pub(crate) fn has_traced_vhosts(&self) -> bool {
        !self.traced_vhosts.is_empty()
    }

    pub(crate) fn is_traced(&self, vhost: &str) -> bool {
        self.traced_vhosts.contains(vhost)
    }

    pub(crate) fn user(&self, name: &str) -> Option<&Arc<User>> {
        self.users.get(name)
    }

    /// In the order of their names.
    pub(crate) fn users(&self) -> impl Iterator<Item = &Arc<User>> {
        self.users.values()
    }

    /// Takes as long for an unknown name as for a wrong password.
    pub(crate) fn authenticate(&self, name: &str, password: &[u8]) -> Option<&Arc<User>> {
        let user = self.user(name);
        let no_password = Password::none(self.defaults.hashing);
        let stored = user.map_or(&no_password, |user| &user.password);
        if stored.matches(password) { user } else { None }
    }

    /// A global parameter, as JSON text.
    pub(crate) fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.get(name).map(Arc::as_ref)
    }

    pub(crate) fn cluster_name(&self) -> Option<String> {
        serde_json::from_str(self.parameter(CLUSTER_NAME)?).ok()
    }

    pub(crate) fn parameters(&self) -> impl Iterator<Item = (&Name, &str)> {
        self.parameters
            .iter()
            .map(|(name, json)| (name, json.as_ref()))
    }

    /// Every queue that a shard must hold, hidden ones included.
    pub fn all_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.vhosts().flat_map(Vhost::all_queues)
    }

    fn vhost_mut(&mut self, name: &str) -> Result<&mut Vhost, Error> {
        self.vhosts
            .get_mut(name)
            .map(Arc::make_mut)
            .ok_or_else(|| no_vhost(name))
    }

    fn user_mut(&mut self, name: &str) -> Result<&mut User, Error> {
        let no_user = || Error::new(ErrorKind::NotFound, format!("no user '{name}'"));
        self.users
            .get_mut(name)
            .map(Arc::make_mut)
            .ok_or_else(no_user)
    }

    /// Raises the versions, and completes the changes of a command that began with `before`.
    fn finish_command(&mut self, before: &Self, effects: &mut CatalogEffects) {
        self.add_policies_to(&mut effects.changes, before, &effects.policies_changed_in);
        self.version += 1;
        if std::mem::take(&mut effects.access_changed) {
            self.access_version += 1;
            effects.changes.push(CatalogChange::AccessChanged);
        }
    }
}

fn no_vhost(name: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("no vhost '{name}'"))
}

fn precondition_failed(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::PreconditionFailed, text.into())
}

pub(crate) fn access_refused(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::AccessRefused, text.into())
}

/// Refuses a name that AMQP could not carry. Such a name can arrive over HTTP.
fn check_name(what: &str, name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        length => Err(precondition_failed(format!(
            "{what} must have 1 to {MAX_NAME_BYTES} bytes, not {length}"
        ))),
    }
}
