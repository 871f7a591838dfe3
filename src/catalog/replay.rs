//! Turns records into a catalog, and a catalog into the fewest records that give it back.

use std::sync::Arc;

use super::exchange::ExchangeDeclare;
use super::queue::QueueDeclare;
use super::record::{
    BindingRecord, ExchangeRecord, PolicyRecord, QueueRecord, UserRecord, VhostRecord,
};
use super::{
    ApplyTo, BindingDef, Catalog, Destination, Effects, Hashing, Password, Permissions, Policy,
    PolicyKind, PolicySpec, Record, TopicPermissions, User, Vhost, precondition_failed,
};
use crate::base::{Error, ErrorKind, LogId, Name, QueueId, QueueRef};
use crate::message::QueueKind;
use crate::routing::BindingArguments;

/// An entry of the journal passed its checksum and still makes no sense.
#[derive(Debug, thiserror::Error)]
#[error(
    "entry {entry} of the catalog's journal cannot be used ({why}). Was it written by a newer release of Lepus?"
)]
pub struct Unreadable {
    entry: usize,
    why: String,
}

impl Catalog {
    /// Fills an empty catalog from the entries of a journal. A repaired one has gaps, so a record about something
    /// absent is skipped, and a queue or exchange replaces one whose deletion was lost.
    pub fn load(mut self, entries: &[impl AsRef<[u8]>]) -> Result<Self, Unreadable> {
        let mut effects = Effects::default();
        for (entry, bytes) in entries.iter().enumerate() {
            let record = Record::decode(bytes.as_ref()).map_err(|why| Unreadable {
                entry,
                why: why.to_string(),
            })?;
            match self.replay(&record, &mut effects) {
                Err(Error {
                    kind: ErrorKind::NotFound,
                    text,
                }) => {
                    tracing::warn!(entry, why = text, "skipped a record of the catalog")
                }
                replayed => replayed.map_err(|error| Unreadable {
                    entry,
                    why: error.text,
                })?,
            }
        }
        self.finish(&mut effects);
        let mut allocator = self.allocator.clone();
        self.all_queues()
            .for_each(|def| *allocator.count_mut(def.queue.log) += 1);
        Ok(Self { allocator, ..self })
    }

    /// All that is durable, each thing after those it depends on.
    pub fn records(&self) -> Vec<Record> {
        let mut records: Vec<_> = self
            .parameters
            .iter()
            .map(|(name, json)| Record::Parameter {
                name: name.clone(),
                json: json.clone(),
            })
            .collect();
        self.vhosts()
            .for_each(|vhost| vhost_records(vhost, &mut records));
        for user in self.users() {
            records.push(Record::User(user.as_ref().into()));
            records.extend(
                user.permissions
                    .iter()
                    .map(|(vhost, held)| Record::permissions(vhost, &user.name, held)),
            );
            for (vhost, exchanges) in &user.topic_permissions {
                records.extend(
                    exchanges.iter().map(|(name, held)| {
                        Record::topic_permissions(vhost, &user.name, name, held)
                    }),
                );
            }
        }
        records
    }

    /// Makes a change by the very record that will bring it back after a restart.
    pub(super) fn commit(&mut self, record: Record, effects: &mut Effects) -> Result<(), Error> {
        self.replay(&record, effects)?;
        effects.records.push(record);
        Ok(())
    }

    fn replay(&mut self, record: &Record, effects: &mut Effects) -> Result<(), Error> {
        match record {
            Record::Vhost(vhost) => self.restore_vhost(vhost),
            Record::VhostDeleted { name } => self.forget_vhost(name)?,
            Record::User(user) => self.restore_user(user)?,
            Record::UserDeleted { name } => drop(self.users.remove(name)),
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
                drop(self.user_mut(user)?.permissions.remove(vhost))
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
                effects.stale_policies.insert(policy.vhost.clone());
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
                effects.stale_policies.insert(vhost.clone());
            }
            Record::Parameter { name, json } => {
                drop(self.parameters.insert(name.clone(), json.clone()))
            }
            Record::ParameterCleared { name } => drop(self.parameters.remove(name)),
            Record::Exchange(exchange) => {
                restore_exchange(self.vhost_mut(&exchange.vhost)?, exchange)?
            }
            Record::ExchangeDeleted { vhost, name } => {
                drop(self.vhost_mut(vhost)?.take_exchange(name, &mut Vec::new()))
            }
            Record::Queue(queue) => restore_queue(self.vhost_mut(&queue.vhost)?, queue)?,
            Record::QueueDeleted { vhost, name } => {
                drop(self.vhost_mut(vhost)?.take_queue(name, &mut Vec::new()))
            }
            Record::DrainingQueue(record) => {
                let vhost = self.vhost_mut(&record.vhost)?;
                if vhost
                    .queue(&record.name)
                    .is_some_and(|def| def.queue.id.0 == record.id)
                {
                    vhost.take_queue(&record.name, &mut Vec::new());
                }
                vhost.put_queue(Arc::new(record.define()));
            }
            Record::DrainingQueueRemoved { vhost, id } => {
                self.vhost_mut(vhost)?.take_draining_queue(QueueId(*id));
            }
            Record::Bound(binding) => self.vhost_mut(&binding.vhost)?.bind(binding.into())?,
            Record::Unbound(binding) => self.vhost_mut(&binding.vhost)?.unbind(&binding.into()),
        }
        Ok(())
    }

    fn restore_vhost(&mut self, record: &VhostRecord) {
        let default = self.defaults.default_queue_type;
        let new = || Arc::new(Vhost::new(record.name.clone(), default));
        let vhost = Arc::make_mut(self.vhosts.entry(record.name.clone()).or_insert_with(new));
        vhost.description = record.description.as_str().into();
        vhost.tags = record.tags.as_slice().into();
        vhost.chose_queue_type = record.default_queue_type.is_some();
        vhost.default_queue_type = match record.default_queue_type.as_deref() {
            Some("quorum") => QueueKind::Quorum,
            Some(_) => QueueKind::Classic,
            None => default,
        };
        vhost.protected = record.protected;
        (vhost.max_connections, vhost.max_queues) = (record.max_connections, record.max_queues);
    }

    fn forget_vhost(&mut self, vhost: &str) -> Result<(), Error> {
        self.vhosts.remove(vhost);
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
        user.password = Password {
            hashing,
            hash: record.password_hash.clone(),
        };
        user.tags.clone_from(&record.tags);
        (user.max_connections, user.max_channels) = (record.max_connections, record.max_channels);
        Ok(())
    }
}

fn vhost_records(vhost: &Vhost, records: &mut Vec<Record>) {
    records.push(Record::Vhost(vhost.into()));
    for kind in [PolicyKind::Ordinary, PolicyKind::Operator] {
        records.extend(
            vhost
                .policies(kind)
                .map(|policy| Record::policy(&vhost.name, kind, &policy.spec)),
        );
    }
    let mut exchanges: Vec<_> = vhost
        .exchanges()
        .filter(|exchange| exchange.durable)
        .collect();
    exchanges.sort_unstable_by_key(|exchange| &exchange.name);
    let declared = exchanges
        .iter()
        .filter(|exchange| !exchange.is_predeclared());
    records.extend(declared.map(|exchange| Record::exchange(&vhost.name, exchange)));
    records.extend(
        vhost
            .queues()
            .filter(|queue| queue.settings.survives_restart)
            .map(|queue| Record::queue(queue)),
    );
    records.extend(
        vhost
            .draining_queues()
            .filter_map(|queue| Record::draining_queue(queue)),
    );
    let bindings = exchanges
        .iter()
        .flat_map(|exchange| exchange.bindings())
        .filter(|binding| vhost.is_durable(binding));
    records.extend(bindings.map(|binding| Record::Bound(Record::binding(&vhost.name, binding))));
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
        .insert(record.name.clone(), Arc::new(policy));
    Ok(())
}

fn restore_exchange(vhost: &mut Vhost, record: &ExchangeRecord) -> Result<(), Error> {
    vhost.take_exchange(&record.name, &mut Vec::new());
    let &ExchangeRecord {
        ref name,
        ref kind,
        auto_delete,
        internal,
        ref arguments,
        delay_queue,
        ..
    } = record;
    let declare = ExchangeDeclare {
        vhost: &vhost.name,
        name,
        kind,
        durable: true,
        auto_delete,
        internal,
        arguments,
    };
    let place = || {
        delay_queue.map(|(log, id)| QueueRef {
            log: LogId(log),
            id: QueueId(id),
        })
    };
    vhost.put_exchange(declare.define(&vhost.policies, place)?);
    Ok(())
}

fn restore_queue(vhost: &mut Vhost, record: &QueueRecord) -> Result<(), Error> {
    if vhost.queue(&record.name).is_some() {
        vhost.take_queue(&record.name, &mut Vec::new());
    }
    let &QueueRecord {
        ref name,
        log,
        id,
        auto_delete,
        ref arguments,
        ..
    } = record;
    let declare = QueueDeclare {
        vhost: &vhost.name,
        name,
        durable: true,
        auto_delete,
        owner: None,
        server_named: false,
        arguments,
    };
    let queue = QueueRef {
        log: LogId(log),
        id: QueueId(id),
    };
    vhost.put_queue(Arc::new(declare.define(
        declare.kind(QueueKind::Classic)?,
        queue,
        &vhost.policies,
    )));
    Ok(())
}

impl From<&BindingRecord> for BindingDef {
    fn from(record: &BindingRecord) -> Self {
        let destination: fn(Name) -> Destination = if record.to_exchange {
            Destination::Exchange
        } else {
            Destination::Queue
        };
        Self {
            source: record.source.clone(),
            destination: destination(record.destination.clone()),
            routing_key: record.routing_key.as_slice().into(),
            arguments: BindingArguments::new(&record.arguments),
        }
    }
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
