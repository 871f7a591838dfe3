//! Carries out the commands about vhosts, users, permissions, limits, policies and parameters.
//!
//! All of these are durable. So each command works out the record that it wants, compares that with
//! the record of what exists, and applies it if the two differ.

use super::record::{UserRecord, VhostRecord};
use super::{
    Catalog, CatalogEffects, Command, Limit, Outcome, Password, PolicyKind, PolicySpec, Record,
    check_name, precondition_failed, queue_type_name,
};
use super::{EVENT_EXCHANGE, Edit};
use crate::base::{Error, Name};

/// Edits a catalog for the length of one command.
pub(super) struct Administration<'a> {
    pub(super) catalog: &'a mut Catalog,
    pub(super) effects: &'a mut CatalogEffects,
}

impl Administration<'_> {
    pub(super) fn run(&mut self, command: &Command) -> Result<Outcome, Error> {
        match command.clone() {
            Command::PutVhost {
                name,
                description,
                tags,
                default_queue_type,
                protected,
                creator,
            } => self.put_vhost(name, creator, |vhost| VhostRecord {
                description: description.unwrap_or(vhost.description),
                tags: tags.unwrap_or(vhost.tags),
                default_queue_type: default_queue_type
                    .map(|kind| queue_type_name(kind).into())
                    .or(vhost.default_queue_type),
                protected: protected.unwrap_or(vhost.protected),
                ..vhost
            }),
            Command::PutUser {
                name,
                password,
                tags,
            } => self.put_user(name, password, tags),
            Command::DeleteUser { name } => self.delete(
                self.catalog.user(&name).is_some(),
                Record::UserDeleted { name },
            ),
            Command::SetPermissions {
                vhost,
                user,
                configure,
                write,
                read,
            } => {
                let granted = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.permissions.get(&vhost));
                let current = granted.map(|granted| Record::permissions(&vhost, &user, granted));
                self.put(
                    current,
                    Record::Permissions {
                        vhost,
                        user,
                        configure,
                        write,
                        read,
                    },
                )
            }
            Command::ClearPermissions { vhost, user } => {
                let exists = self
                    .catalog
                    .user(&user)
                    .is_some_and(|user| user.permissions.contains_key(&vhost));
                self.delete(exists, Record::PermissionsCleared { vhost, user })
            }
            Command::SetTopicPermissions {
                vhost,
                user,
                exchange,
                write,
                read,
            } => {
                // RabbitMQ's form offers the default exchange, though it has no topics.
                if !exchange.is_empty() {
                    check_name("an exchange's name", &exchange)?;
                }
                let granted = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.topic_permissions.get(&vhost)?.get(&exchange));
                let current = granted
                    .map(|granted| Record::topic_permissions(&vhost, &user, &exchange, granted));
                self.put(
                    current,
                    Record::TopicPermissions {
                        vhost,
                        user,
                        exchange,
                        write,
                        read,
                    },
                )
            }
            Command::ClearTopicPermissions {
                vhost,
                user,
                exchange,
            } => {
                let granted = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.topic_permissions.get(&vhost));
                let exists = granted.is_some_and(|granted| {
                    exchange
                        .as_ref()
                        .is_none_or(|name| granted.contains_key(name))
                });
                self.delete(
                    exists,
                    Record::TopicPermissionsCleared {
                        vhost,
                        user,
                        exchange,
                    },
                )
            }
            Command::SetLimit { limit, of, value } => self.set_limit(limit, &of, value),
            Command::PutPolicy {
                vhost,
                kind,
                policy,
            } => self.put_policy(&vhost, kind, &policy),
            Command::DeletePolicy { vhost, kind, name } => {
                let exists = self
                    .catalog
                    .find_vhost(&vhost)?
                    .policy(kind, &name)
                    .is_some();
                self.delete(
                    exists,
                    Record::PolicyDeleted {
                        vhost,
                        operator: kind == PolicyKind::Operator,
                        name,
                    },
                )
            }
            Command::SetParameter {
                name,
                json: Some(json),
            } => {
                check_name("a parameter's name", &name)?;
                let current = self.catalog.parameter(&name).map(|json| Record::Parameter {
                    name: name.clone(),
                    json: json.into(),
                });
                self.put(current, Record::Parameter { name, json })
            }
            Command::SetParameter { name, json: None } => self.delete(
                self.catalog.parameter(&name).is_some(),
                Record::ParameterCleared { name },
            ),
            Command::SetTracing { vhost, is_on } => {
                self.catalog.find_vhost(&vhost)?;
                let current = Record::Tracing {
                    vhost: vhost.clone(),
                    is_on: self.catalog.is_traced(&vhost),
                };
                self.put(Some(current), Record::Tracing { vhost, is_on })
            }
            Command::AddEventExchange { vhost } => {
                let current = self.catalog.find_vhost(&vhost)?.exchange(EVENT_EXCHANGE);
                let record = Record::EventExchange { vhost };
                self.put(current.map(|_| record.clone()), record)
            }
            _ => unreachable!("not a command about administration"),
        }
    }

    fn put_vhost(
        &mut self,
        name: Name,
        creator: Option<Name>,
        edit: impl FnOnce(VhostRecord) -> VhostRecord,
    ) -> Result<Outcome, Error> {
        if let Some(current) = self.catalog.vhost(&name).map(VhostRecord::from) {
            return self.put(
                Some(Record::Vhost(current.clone())),
                Record::Vhost(edit(current)),
            );
        }
        check_name("a vhost's name", &name)?;
        if let Some(limit) = self.catalog.defaults.vhost_max
            && self.catalog.vhosts.len() as u64 >= limit
        {
            return Err(precondition_failed(format!(
                "cannot create vhost '{name}': vhost limit of {limit} is reached"
            )));
        }
        let blank = VhostRecord {
            name: name.clone(),
            ..VhostRecord::default()
        };
        self.apply_record(Record::Vhost(edit(blank)))?;
        if let Some(user) = creator
            && self.catalog.user(&user).is_some()
        {
            self.apply_record(Record::Permissions {
                vhost: name,
                user,
                configure: ".*".into(),
                write: ".*".into(),
                read: ".*".into(),
            })?;
        }
        Ok(Outcome::Created)
    }

    fn put_user(
        &mut self,
        name: Name,
        password: Option<Password>,
        tags: Option<Vec<String>>,
    ) -> Result<Outcome, Error> {
        check_name("a user's name", &name)?;
        let current = self
            .catalog
            .user(&name)
            .map(|user| UserRecord::from(user.as_ref()));
        let hashing = self.catalog.defaults.hashing.name().into();
        let mut wanted = current.clone().unwrap_or(UserRecord {
            name,
            hashing,
            ..UserRecord::default()
        });
        if let Some(Password { hashing, hash }) = password {
            wanted.hashing = hashing.name().into();
            wanted.password_hash = hash;
        }
        wanted.tags = tags.unwrap_or(wanted.tags);
        self.put(current.map(Record::User), Record::User(wanted))
    }

    fn set_limit(&mut self, limit: Limit, of: &str, value: Option<u64>) -> Result<Outcome, Error> {
        match limit {
            Limit::VhostConnections => self.edit_vhost(of, |vhost| vhost.max_connections = value),
            Limit::VhostQueues => self.edit_vhost(of, |vhost| vhost.max_queues = value),
            Limit::UserConnections => self.edit_user(of, |user| user.max_connections = value),
            Limit::UserChannels => self.edit_user(of, |user| user.max_channels = value),
        }
    }

    fn edit_vhost(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut VhostRecord),
    ) -> Result<Outcome, Error> {
        let current = VhostRecord::from(self.catalog.find_vhost(name)?);
        let mut wanted = current.clone();
        edit(&mut wanted);
        self.put(Some(Record::Vhost(current)), Record::Vhost(wanted))
    }

    fn edit_user(
        &mut self,
        name: &str,
        edit: impl FnOnce(&mut UserRecord),
    ) -> Result<Outcome, Error> {
        let current = UserRecord::from(&*self.catalog.user_mut(name)?);
        let mut wanted = current.clone();
        edit(&mut wanted);
        self.put(Some(Record::User(current)), Record::User(wanted))
    }

    fn put_policy(
        &mut self,
        vhost: &Name,
        kind: PolicyKind,
        policy: &PolicySpec,
    ) -> Result<Outcome, Error> {
        let current = self.catalog.find_vhost(vhost)?.policy(kind, &policy.name);
        policy.check(kind)?;
        self.put(
            current.map(|current| Record::policy(vhost, kind, &current.spec)),
            Record::policy(vhost, kind, policy),
        )
    }

    fn put(&mut self, current: Option<Record>, wanted: Record) -> Result<Outcome, Error> {
        match current {
            Some(current) if current == wanted => Ok(Outcome::Unchanged),
            Some(_) => self
                .replace_record(current, wanted)
                .map(|()| Outcome::Updated),
            None => self.apply_record(wanted).map(|()| Outcome::Created),
        }
    }

    fn delete(&mut self, exists: bool, record: Record) -> Result<Outcome, Error> {
        if exists {
            self.apply_record(record).map(|()| Outcome::Deleted)
        } else {
            Ok(Outcome::Absent)
        }
    }

    fn apply_record(&mut self, record: Record) -> Result<(), Error> {
        self.replace_record(None, record)
    }

    fn replace_record(&mut self, old: Option<Record>, record: Record) -> Result<(), Error> {
        self.effects.edits.push(Edit::Recorded {
            old: old.map(Box::new),
            new: Box::new(record.clone()),
        });
        self.effects.access_changed |= matches!(
            record,
            Record::User(_)
                | Record::UserDeleted { .. }
                | Record::Permissions { .. }
                | Record::PermissionsCleared { .. }
                | Record::TopicPermissions { .. }
                | Record::TopicPermissionsCleared { .. }
        );
        self.catalog.apply_record(record, self.effects)
    }
}
