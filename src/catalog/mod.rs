//! What exists: vhosts, users, permissions, policies, exchanges, bindings and the definitions of queues.
//!
//! One writer applies deterministic commands and publishes immutable snapshots, which share all that did not change.
//! Nothing here touches a disk, a clock or a message.

mod administration;
mod binding;
mod command;
mod declare_error;
mod draining;
mod exchange;
mod generation;
mod handle;
mod hidden_replica;
mod members;
mod membership;
mod password;
mod pattern;
mod placement;
mod policy;
mod queue;
mod record;
mod replay;
mod route;
mod rules;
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

pub(crate) use self::binding::BindingDef;
pub use self::binding::{Binding, Destination};
pub use self::command::{Change, Command, Effects, Entry, Limit, Outcome};
pub use self::exchange::Exchange;
pub(crate) use self::exchange::delay_of;
pub use self::generation::Generation;
pub use self::handle::{CatalogHandle, Reply};
pub(crate) use self::handle::{CatalogMessage, SnapshotWriter};
pub use self::hidden_replica::HiddenReplica;
pub use self::members::Members;
pub(crate) use self::members::Origin;
pub use self::membership::Membership;
pub(crate) use self::password::Hashing;
pub use self::password::Password;
pub(crate) use self::pattern::Pattern;
pub use self::placement::Placement;
pub(crate) use self::policy::Policy;
pub use self::policy::{ApplyTo, PolicyKind, PolicySpec};
pub use self::queue::QueueDef;
pub(crate) use self::queue::{queue_type_name, salvage_arguments};
pub use self::record::Record;
pub use self::replay::Unreadable;
pub(crate) use self::route::Hop;
pub use self::route::Routes;
pub use self::rules::DeclareRules;
pub(crate) use self::snapshot::CatalogSnapshot;
pub use self::user::{Permissions, TopicPermissions, User};
pub use self::vhost::Vhost;
use crate::base::{BootEpoch, ConnectionId, Error, ErrorKind, LogId, Name, QueueId, QueueRef};
use crate::config::{Config, PasswordHashing, QueueType};
use crate::message::QueueKind;

/// The global parameter that names the cluster.
pub(crate) const CLUSTER_NAME: &str = "cluster_name";
/// The longest name or binding key: what a short string of AMQP holds.
pub(crate) const MAX_NAME_BYTES: usize = 255;

/// A snapshot. Cloning it is O(1).
#[derive(Clone, Debug)]
pub struct Catalog {
    version: u64,
    access_version: u64,
    defaults: Defaults,
    vhosts: OrdMap<Name, Arc<Vhost>>,
    users: OrdMap<Name, Arc<User>>,
    /// Global parameters, as JSON text.
    parameters: OrdMap<Name, Arc<str>>,
    /// The owner, vhost and name of each exclusive queue.
    owned: OrdSet<(ConnectionId, Name, Name)>,
    allocator: QueueAllocator,
    cluster: Option<Arc<members::ClusterState>>,
    /// What the [`DeclareRules`] of the command being applied say. `None` between commands.
    default_group_size: Option<u16>,
}

/// What the configuration says about things that are yet to be made.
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
            defaults,
            vhosts: OrdMap::new(),
            users: OrdMap::new(),
            parameters: OrdMap::new(),
            owned: OrdSet::new(),
            cluster: None,
            default_group_size: None,
            allocator: QueueAllocator {
                next_id: epoch.first_id(),
                queue_counts: vec![0; shard_count.into()].into(),
            },
        }
    }

    /// Carries out a command, and adds to `effects` what must be stored and told. On an error neither changes.
    pub fn apply(&mut self, command: &Command, effects: &mut Effects) -> Result<Outcome, Error> {
        let (mut next, mut caused) = (self.clone(), Effects::default());
        let outcome = command.run(&mut next, &mut caused)?;
        if outcome.is_change() {
            next.finish(&mut caused);
            *self = next;
            effects.records.append(&mut caused.records);
            effects.changes.append(&mut caused.changes);
        }
        Ok(outcome)
    }

    /// What importing each entry would do.
    pub(crate) fn preview(&self, entries: &[Entry]) -> Result<Vec<Outcome>, Error> {
        Entry::run_all(entries, &mut self.clone(), &mut Effects::default())
    }

    /// Carries out one entry of an import on a copy that will be thrown away, so nothing is stored or told and no
    /// policy is applied again. On an error nothing changes.
    pub(crate) fn rehearse(&mut self, command: &Command) -> Result<Outcome, Error> {
        let mut next = self.clone();
        let outcome = command.run(&mut next, &mut Effects::default())?;
        *self = next;
        Ok(outcome)
    }

    /// Rises with every change.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// Rises when a user or a permission changes or a vhost goes, so that an [`Access`] may be out of date.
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
        let nobody = Password::none(self.defaults.hashing);
        let admitted = user.map_or(&nobody, |user| &user.password).admits(password);
        user.filter(|_| admitted)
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

    /// Does once for a whole command what would be wasteful to do for each of its steps.
    fn finish(&mut self, effects: &mut Effects) {
        for name in std::mem::take(&mut effects.stale_policies) {
            if let Ok(vhost) = self.vhost_mut(&name) {
                vhost.reapply_policies(&mut effects.changes);
            }
        }
        self.version += 1;
        if std::mem::take(&mut effects.access_changed) {
            self.access_version += 1;
            effects.changes.push(Change::AccessChanged);
        }
    }
}

/// Gives each new queue its id and its log.
#[derive(Clone, Debug)]
struct QueueAllocator {
    next_id: u64,
    /// For each shard.
    queue_counts: Arc<[u64]>,
}

impl QueueAllocator {
    fn place(&mut self, log: Option<LogId>) -> QueueRef {
        let least_loaded = || {
            (0..)
                .zip(self.queue_counts.iter())
                .min_by_key(|&(_, count)| count)
                .map(|(log, _)| log)
        };
        let log = LogId(
            log.map(|log| log.0)
                .or_else(least_loaded)
                .unwrap_or_default(),
        );
        self.next_id += 1;
        *self.count_mut(log) += 1;
        QueueRef {
            log,
            id: QueueId(self.next_id - 1),
        }
    }

    fn count_mut(&mut self, log: LogId) -> &mut u64 {
        let shard = usize::from(log.0) % self.queue_counts.len();
        &mut Arc::make_mut(&mut self.queue_counts)[shard]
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

/// AMQP cannot carry a longer name, but HTTP can.
fn check_name(what: &str, name: &str) -> Result<(), Error> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        length => Err(precondition_failed(format!(
            "{what} must have 1 to {MAX_NAME_BYTES} bytes, not {length}"
        ))),
    }
}
