//! Turns records into a catalog, and a catalog into the fewest records that restore it.

use std::sync::Arc;

use super::exchange::{DEFAULT_EVENT_VHOST, EVENT_EXCHANGE};
use super::record::{BindingRecord, PolicyRecord, UserRecord, VhostRecord};
use super::{
    ApplyTo, Catalog, CatalogEffects, Hashing, Password, Permissions, Policy, PolicyKind,
    PolicySpec, Record, TopicPermissions, User, Vhost, precondition_failed,
};
use crate::base::{Error, ErrorKind, QueueId};
use crate::message::QueueKind;

/// An entry of the journal passed its checksum and still makes no sense.
#[derive(Debug, thiserror::Error)]
#[error(
    "entry {entry} of the catalog's journal cannot be used ({why}). Was it written by a newer release of Lepus?"
)]
/// An entry of the journal passed its checksum, but cannot be decoded or applied.
pub struct JournalError {
    entry: usize,
    why: String,
}

impl Catalog {
    /// Fills an empty catalog from the entries of a journal.
    ///
    /// A repaired journal has gaps. So a record that refers to something absent is skipped, and a
    /// queue or exchange replaces an earlier one whose deletion was lost.
    pub fn load(mut self, entries: &[impl AsRef<[u8]>]) -> Result<Self, JournalError> {
        let mut effects = CatalogEffects::default();
        for (entry, bytes) in entries.iter().enumerate() {
            let unreadable = |why| JournalError { entry, why };
            let record =
                Record::decode(bytes.as_ref()).map_err(|why| unreadable(why.to_string()))?;
            match self.replay(&record, &mut effects) {
                Ok(()) => {}
                Err(error) if error.kind == ErrorKind::NotFound => {
                    tracing::warn!(entry, why = error.text, "skipped a record of the catalog");
                }
                Err(error) => return Err(unreadable(error.text)),
            }
        }
        self.version += 1;
        self.recount_queues(self.allocator.shard_count());
        Ok(self)
    }

    /// The records of all that is durable. Each comes after those that it depends on.
    pub fn records(&self) -> Vec<Record> {
        let mut records = Vec::new();
        for (name, json) in &self.parameters {
            records.push(Record::Parameter {
                name: name.clone(),
                json: json.clone(),
            });
        }
        for vhost in self.vhosts() {
            push_vhost_records(vhost, &mut records);
        }
        records.extend(self.traced_vhosts.iter().map(|vhost| Record::Tracing {
            vhost: vhost.clone(),
            is_on: true,
        }));
        for user in self.users() {
            push_user_records(user, &mut records);
        }
        records
    }

    /// Makes a change by replaying the record that stores it, so that a restart cannot give another
    /// result.
    pub(super) fn apply_record(
        &mut self,
        record: Record,
        effects: &mut CatalogEffects,
    ) -> Result<(), Error> {
        self.replay(&record, effects)?;
        effects.records.push(record);
        Ok(())
    }

    fn replay(&mut self, record: &Record, effects: &mut CatalogEffects) -> Result<(), Error> {
        match record {
            Record::Vhost(vhost) => self.restore_vhost(vhost),
            Record::VhostDeleted { name } => self.remove_vhost(name)?,
            Record::User(user) => self.restore_user(user)?,
            Record::UserDeleted { name } => {
                self.users.remove(name);
            }
            Record::Permissions {
                vhost,
                user,
                configure,
                write,
                read,
            } => {
                let vhost = self.find_vhost(vhost)?.name.clone();
                self.user_mut(user)?
                    .permissions
                    .insert(vhost, Arc::new(Permissions::new(configure, write, read)?));
            }
            Record::PermissionsCleared { vhost, user } => {
                self.user_mut(user)?.permissions.remove(vhost);
            }
            Record::TopicPermissions {
                vhost,
                user,
                exchange,
                write,
                read,
            } => {
                let vhost = self.find_vhost(vhost)?.name.clone();
                let topics = Arc::new(TopicPermissions::new(user, &vhost, write, read)?);
                self.user_mut(user)?
                    .topic_permissions
                    .entry(vhost)
                    .or_default()
                    .insert(exchange.clone(), topics);
            }
            Record::TopicPermissionsCleared {
                vhost,
                user,
                exchange,
            } => {
                self.user_mut(user)?
                    .clear_topic_permissions(vhost, exchange.as_deref());
            }
            Record::Policy(policy) => {
                restore_policy(self.vhost_mut(&policy.vhost)?, policy)?;
                effects.policies_changed_in.insert(policy.vhost.clone());
            }
            Record::PolicyDeleted {
                vhost,
                operator,
                name,
            } => {
                self.vhost_mut(vhost)?
                    .policies
                    .of_mut(policy_kind(*operator))
                    .remove(name);
                effects.policies_changed_in.insert(vhost.clone());
            }
            Record::Parameter { name, json } => {
                self.parameters.insert(name.clone(), json.clone());
            }
            Record::ParameterCleared { name } => {
                self.parameters.remove(name);
            }
            Record::Exchange(record) => {
                let vhost = self.vhost_mut(&record.vhost)?;
                vhost.remove_exchange(&record.name);
                vhost.put_exchange(record.define(true)?);
            }
            Record::ExchangeDeleted { vhost, name } => {
                self.vhost_mut(vhost)?.remove_exchange(name);
            }
            Record::Queue(record) => {
                let vhost = self.vhost_mut(&record.vhost)?;
                if vhost.queue(&record.name).is_some() {
                    vhost.remove_queue(&record.name);
                }
                vhost.put_queue(Arc::new(record.define(vhost)?));
            }
            Record::QueueDeleted { vhost, name } => {
                self.vhost_mut(vhost)?.remove_queue(name);
            }
            Record::DrainingQueue(record) => {
                let vhost = self.vhost_mut(&record.vhost)?;
                // In a rewritten journal, the queue of this name may be a later one.
                let namesake = vhost.queue(&record.name);
                if namesake.is_some_and(|def| def.queue.id.0 == record.id) {
                    vhost.remove_queue(&record.name);
                }
                vhost.put_queue(Arc::new(record.define()));
            }
            Record::DrainingQueueRemoved { vhost, id } => {
                self.vhost_mut(vhost)?.remove_draining_queue(QueueId(*id));
            }
            Record::QueueState(state) => {
                let vhost = self.vhost_mut(&state.vhost)?;
                let def = vhost.find_queue(&state.name)?.with_state(state);
                vhost.put_queue(Arc::new(def));
            }
            Record::Tracing { vhost, is_on } => {
                let vhost = self.find_vhost(vhost)?.name.clone();
                if *is_on {
                    self.traced_vhosts.insert(vhost);
                } else {
                    self.traced_vhosts.remove(&vhost);
                }
            }
            Record::EventExchange { vhost } => self.vhost_mut(vhost)?.add_event_exchange(),
            Record::BridgeParameter(parameter) => {
                let key = &parameter.key;
                self.vhost_mut(&key.vhost)?
                    .bridge_parameters
                    .insert((key.component, key.name.clone()), parameter.clone());
                self.has_had_bridges = true;
            }
            Record::BridgeParameterCleared(key) => {
                self.vhost_mut(&key.vhost)?
                    .bridge_parameters
                    .remove(&(key.component, key.name.clone()));
            }
            Record::Bound(binding) => self.vhost_mut(&binding.vhost)?.bind(binding.into())?,
            Record::Unbound(binding) => self.vhost_mut(&binding.vhost)?.unbind(&binding.into()),
        }
        Ok(())
    }

    fn restore_vhost(&mut self, record: &VhostRecord) {
        let default = self.defaults.default_queue_type;
        let node = self.cluster.as_ref().map(|cluster| cluster.me);
        let new = || Arc::new(Vhost::new(record.name.clone(), default, node));
        let vhost = Arc::make_mut(self.vhosts.entry(record.name.clone()).or_insert_with(new));
        vhost.description = record.description.as_str().into();
        vhost.tags = record.tags.as_slice().into();
        vhost.has_own_queue_type = record.default_queue_type.is_some();
        vhost.default_queue_type = match record.default_queue_type.as_deref() {
            Some("quorum") => QueueKind::Quorum,
            Some(_) => QueueKind::Classic,
            None => default,
        };
        vhost.protected = record.protected;
        vhost.max_connections = record.max_connections;
        vhost.max_queues = record.max_queues;
    }

    fn remove_vhost(&mut self, vhost: &str) -> Result<(), Error> {
        self.vhosts.remove(vhost);
        self.traced_vhosts.remove(vhost);
        for user in self.users.clone().values() {
            if user.permissions.contains_key(vhost) || user.topic_permissions.contains_key(vhost) {
                let user = self.user_mut(&user.name)?;
                user.permissions.remove(vhost);
                user.topic_permissions.remove(vhost);
            }
        }
        Ok(())
    }

    fn restore_user(&mut self, record: &UserRecord) -> Result<(), Error> {
        let hashing =
            Hashing::from_name(&record.hashing).ok_or_else(|| unknown(&record.hashing))?;
        let new = || Arc::new(User::new(record.name.clone(), Password::none(hashing)));
        let user = Arc::make_mut(self.users.entry(record.name.clone()).or_insert_with(new));
        let password = Password {
            hashing,
            hash: record.password_hash.clone(),
        };
        if password != user.password || record.tags.is_empty() {
            user.login_epoch = Arc::default();
        }
        user.password = password;
        user.tags.clone_from(&record.tags);
        user.max_connections = record.max_connections;
        user.max_channels = record.max_channels;
        Ok(())
    }
}

fn push_vhost_records(vhost: &Vhost, records: &mut Vec<Record>) {
    records.push(Record::Vhost(vhost.into()));
    if &*vhost.name != DEFAULT_EVENT_VHOST && vhost.exchange(EVENT_EXCHANGE).is_some() {
        let vhost = vhost.name.clone();
        records.push(Record::EventExchange { vhost });
    }
    records.extend(
        vhost
            .bridge_parameters()
            .cloned()
            .map(Record::BridgeParameter),
    );
    for kind in [PolicyKind::Ordinary, PolicyKind::Operator] {
        for policy in vhost.policies(kind) {
            records.push(Record::policy(&vhost.name, kind, &policy.spec));
        }
    }

    let mut exchanges: Vec<_> = vhost
        .exchanges()
        .filter(|exchange| exchange.durable)
        .collect();
    exchanges.sort_unstable_by_key(|exchange| &exchange.name);
    for exchange in &exchanges {
        if !exchange.is_predeclared() {
            records.push(Record::exchange(&vhost.name, exchange));
        }
    }

    for queue in vhost.queues() {
        if queue.settings.survives_restart {
            records.push(Record::queue(queue));
            records.extend(queue.state_record());
        }
    }
    records.extend(
        vhost
            .draining_queues()
            .filter_map(|queue| Record::draining_queue(queue)),
    );

    for binding in exchanges.iter().flat_map(|exchange| exchange.bindings()) {
        if vhost.is_durable(binding) {
            records.push(Record::Bound(BindingRecord::new(&vhost.name, binding)));
        }
    }
}

fn push_user_records(user: &User, records: &mut Vec<Record>) {
    records.push(Record::User(user.into()));
    for (vhost, permissions) in &user.permissions {
        records.push(Record::permissions(vhost, &user.name, permissions));
    }
    for (vhost, exchanges) in &user.topic_permissions {
        for (exchange, permissions) in exchanges {
            records.push(Record::topic_permissions(
                vhost,
                &user.name,
                exchange,
                permissions,
            ));
        }
    }
}

fn restore_policy(vhost: &mut Vhost, record: &PolicyRecord) -> Result<(), Error> {
    let policy = Policy::new(PolicySpec {
        name: record.name.clone(),
        pattern: record.pattern.clone(),
        apply_to: ApplyTo::from_name(&record.apply_to).ok_or_else(|| unknown(&record.apply_to))?,
        priority: record.priority,
        definition: record.definition.clone(),
    })?;
    vhost
        .policies
        .of_mut(policy_kind(record.operator))
        .insert(policy);
    Ok(())
}

fn policy_kind(operator: bool) -> PolicyKind {
    if operator {
        PolicyKind::Operator
    } else {
        PolicyKind::Ordinary
    }
}

fn unknown(word: &str) -> Error {
    precondition_failed(format!("'{word}' is unknown"))
}
