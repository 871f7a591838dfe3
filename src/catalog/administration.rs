//! Carries out the commands about vhosts, users, permissions, limits, policies and parameters. All of these are
//! durable, so each command works out the record that it wants, and commits it unless the catalog says so already.

use super::record::{UserRecord, VhostRecord};
use super::{
    Catalog, Command, Effects, Limit, Outcome, Password, PolicyKind, PolicySpec, Record,
    check_name, precondition_failed, queue_type_name,
};
use crate::base::{Error, Name};

pub(super) struct Administration<'a> {
    pub(crate) catalog: &'a mut Catalog,
    pub(crate) effects: &'a mut Effects,
}

impl Administration<'_> {
    pub(crate) fn run(&mut self, command: &Command) -> Result<Outcome, Error> {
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
                let held = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.permissions.get(&vhost));
                let current = held.map(|held| Record::permissions(&vhost, &user, held));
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
                check_name("an exchange's name", &exchange)?;
                let held = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.topic_permissions.get(&vhost)?.get(&exchange));
                let current =
                    held.map(|held| Record::topic_permissions(&vhost, &user, &exchange, held));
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
                let held = self
                    .catalog
                    .user(&user)
                    .and_then(|user| user.topic_permissions.get(&vhost));
                let exists = held.is_some_and(|held| {
                    exchange.as_ref().is_none_or(|name| held.contains_key(name))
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
        if let Some(limit) = self
            .catalog
            .defaults
            .vhost_max
            .filter(|&limit| self.catalog.vhosts.len() as u64 >= limit)
        {
            return Err(precondition_failed(format!(
                "cannot create vhost '{name}': vhost limit of {limit} is reached"
            )));
        }
        self.put(
            None,
            Record::Vhost(edit(VhostRecord {
                name: name.clone(),
                ..VhostRecord::default()
            })),
        )?;
        if let Some(user) = creator.filter(|user| self.catalog.user(user).is_some()) {
            let [configure, write, read] = [".*"; 3].map(String::from);
            self.put(
                None,
                Record::Permissions {
                    vhost: name,
                    user,
                    configure,
                    write,
                    read,
                },
            )?;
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
            (wanted.hashing, wanted.password_hash) = (hashing.name().into(), hash);
        }
        wanted.tags = tags.unwrap_or(wanted.tags);
        self.put(current.map(Record::User), Record::User(wanted))
    }

    fn set_limit(&mut self, limit: Limit, of: &str, value: Option<u64>) -> Result<Outcome, Error> {
        let current = match limit {
            Limit::VhostConnections | Limit::VhostQueues => {
                Record::Vhost(self.catalog.find_vhost(of)?.into())
            }
            Limit::UserConnections | Limit::UserChannels => {
                Record::User((&*self.catalog.user_mut(of)?).into())
            }
        };
        let mut wanted = current.clone();
        match (&mut wanted, limit) {
            (Record::Vhost(vhost), Limit::VhostQueues) => vhost.max_queues = value,
            (Record::Vhost(vhost), _) => vhost.max_connections = value,
            (Record::User(user), Limit::UserChannels) => user.max_channels = value,
            (Record::User(user), _) => user.max_connections = value,
            _ => {}
        }
        self.put(Some(current), wanted)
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
            Some(_) => self.commit(wanted).map(|()| Outcome::Updated),
            None => self.commit(wanted).map(|()| Outcome::Created),
        }
    }

    fn delete(&mut self, exists: bool, record: Record) -> Result<Outcome, Error> {
        if exists {
            self.commit(record).map(|()| Outcome::Deleted)
        } else {
            Ok(Outcome::Absent)
        }
    }

    fn commit(&mut self, record: Record) -> Result<(), Error> {
        self.effects.access_changed |= matches!(
            record,
            Record::User(_)
                | Record::UserDeleted { .. }
                | Record::Permissions { .. }
                | Record::PermissionsCleared { .. }
                | Record::TopicPermissions { .. }
                | Record::TopicPermissionsCleared { .. }
        );
        self.catalog.commit(record, self.effects)
    }
}
