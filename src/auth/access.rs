//! Decides whether one user may do something in one vhost. Every protocol and the HTTP API ask
//! here, so they cannot disagree.

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;

use crate::base::{Error, ErrorKind, Name};
use crate::catalog::{
    Catalog, Command, Destination, Exchange, Permissions, TopicPermissions, User, Vhost,
    access_refused,
};
use crate::message::{Properties, Table, Value};
use crate::routing::Matching;

/// One user's permissions in one vhost. It is a copy, and is out of date once the catalog's
/// [`access_version`](Catalog::access_version) has changed.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    user: Name,
    vhost: Name,
    /// `None` allows everything.
    permissions: Option<Arc<Permissions>>,
    /// By exchange. An exchange that is not here takes any key.
    topics: OrdMap<Name, Arc<TopicPermissions>>,
    /// Whether the user may put another user's name in a message's `user_id`.
    may_impersonate: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Permission {
    Configure,
    Write,
    Read,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Resource<'a> {
    Queue(&'a str),
    Exchange(&'a str),
}

impl Catalog {
    /// `None` if the user may not open the vhost.
    pub(crate) fn access(&self, user: &str, vhost: &str) -> Option<Access> {
        Access::of(self.user(user)?, &self.vhost(vhost)?.name)
    }
}

impl Access {
    pub(super) fn of(user: &User, vhost: &Name) -> Option<Self> {
        Some(Self {
            permissions: Some(user.permissions.get(vhost)?.clone()),
            topics: user
                .topic_permissions
                .get(vhost)
                .cloned()
                .unwrap_or_default(),
            may_impersonate: user.has_tag("impersonator"),
            user: user.name.clone(),
            vhost: vhost.clone(),
        })
    }

    /// Allows everything. It is for the owner of the data directory, who needs no user.
    pub(crate) fn unrestricted(user: Name, vhost: Name) -> Self {
        Self {
            user,
            vhost,
            permissions: None,
            topics: OrdMap::new(),
            may_impersonate: true,
        }
    }

    pub(crate) fn vhost(&self) -> &Name {
        &self.vhost
    }

    pub(crate) fn check(&self, permission: Permission, resource: Resource) -> Result<(), Error> {
        let Some(permissions) = &self.permissions else {
            return Ok(());
        };
        let (kind, name) = match resource {
            Resource::Queue(name) => ("queue", name),
            // As in RabbitMQ, patterns know the default exchange by this name.
            Resource::Exchange("") => ("exchange", "amq.default"),
            Resource::Exchange(name) => ("exchange", name),
        };
        let pattern = match permission {
            Permission::Configure => &permissions.configure,
            Permission::Write => &permissions.write,
            Permission::Read => &permissions.read,
        };
        if pattern.matches(name.as_bytes()) {
            Ok(())
        } else {
            Err(self.refusal(permission, kind, name))
        }
    }

    /// Checks that the user may publish to `exchange` at all.
    pub(crate) fn check_publish(&self, exchange: &Exchange) -> Result<(), Error> {
        self.check(Permission::Write, Resource::Exchange(&exchange.name))?;
        if exchange.internal {
            let text = format!(
                "cannot publish to internal exchange '{}' in vhost '{}'",
                exchange.name, self.vhost
            );
            return Err(Error::new(ErrorKind::AccessRefused, text));
        }
        Ok(())
    }

    /// Checks that a message does not claim to come from another user.
    #[inline]
    pub(crate) fn check_user_id(&self, properties: &Properties) -> Result<(), Error> {
        let Some(claimed) = properties.user_id else {
            return Ok(());
        };
        if self.may_impersonate || claimed == self.user.as_bytes() {
            return Ok(());
        }
        let text = format!(
            "user_id property set to '{}' but authenticated user was '{}'",
            String::from_utf8_lossy(claimed),
            self.user
        );
        Err(Error::new(ErrorKind::PreconditionFailed, text))
    }

    /// Whether [`check_topic`](Self::check_topic) could refuse any key.
    pub(crate) fn restricts_topics(&self, exchange: &Exchange) -> bool {
        self.topic_permissions(exchange).is_some()
    }

    /// Checks a key that is bound (`Read`) or published (`Write`) to `exchange`.
    pub(crate) fn check_topic(
        &self,
        permission: Permission,
        exchange: &Exchange,
        routing_key: &[u8],
    ) -> Result<(), Error> {
        let Some(topics) = self.topic_permissions(exchange) else {
            return Ok(());
        };
        let pattern = if permission == Permission::Read {
            &topics.read
        } else {
            &topics.write
        };
        if pattern.matches(routing_key) {
            return Ok(());
        }
        let topic = format!(
            "topic '{}' in exchange",
            String::from_utf8_lossy(routing_key)
        );
        Err(self.refusal(permission, &topic, &exchange.name))
    }

    /// Checks all that a declare, delete, bind or unbind needs. Any other command is refused, since
    /// no permission in a vhost allows administration.
    pub(crate) fn check_command(&self, command: &Command, vhost: &Vhost) -> Result<(), Error> {
        match command {
            Command::DeclareExchange {
                name, arguments, ..
            } => self.check_declare(Resource::Exchange(name), arguments, "alternate-exchange"),
            Command::DeclareQueue {
                name, arguments, ..
            } => self.check_declare(Resource::Queue(name), arguments, "x-dead-letter-exchange"),
            Command::DeleteExchange { name, .. } => {
                self.check(Permission::Configure, Resource::Exchange(name))
            }
            Command::DeleteQueue { name, .. } => {
                self.check(Permission::Configure, Resource::Queue(name))
            }
            Command::Bind(binding) | Command::Unbind(binding) => {
                let destination = match &binding.destination {
                    Destination::Queue(name) => Resource::Queue(name),
                    Destination::Exchange(name) => Resource::Exchange(name),
                };
                self.check(Permission::Write, destination)?;
                self.check(Permission::Read, Resource::Exchange(&binding.source))?;
                match vhost.exchange(&binding.source) {
                    Some(source) => {
                        self.check_topic(Permission::Read, source, &binding.routing_key)
                    }
                    // The catalog refuses a binding from an exchange that does not exist.
                    None => Ok(()),
                }
            }
            Command::DeclareReplyQueue { .. } | Command::ReleaseOwner(_) => Ok(()),
            _ => Err(access_refused(format!(
                "user '{}' may not administer the broker",
                self.user
            ))),
        }
    }

    /// `exchange_argument` is the argument that can name an exchange to forward messages to. Using
    /// it needs the same permissions as a binding to that exchange.
    fn check_declare(
        &self,
        declared: Resource,
        arguments: &Table,
        exchange_argument: &str,
    ) -> Result<(), Error> {
        self.check(Permission::Configure, declared)?;
        if let Some(exchange) = arguments.get(exchange_argument).and_then(Value::as_str) {
            self.check(Permission::Read, declared)?;
            self.check(Permission::Write, Resource::Exchange(exchange))?;
        }
        Ok(())
    }

    fn topic_permissions(&self, exchange: &Exchange) -> Option<&Arc<TopicPermissions>> {
        self.topics
            .get(&exchange.name)
            .filter(|_| exchange.matching == Matching::Topic)
    }

    fn refusal(&self, permission: Permission, kind: &str, name: &str) -> Error {
        let Self { user, vhost, .. } = self;
        access_refused(format!(
            "{permission} access to {kind} '{name}' in vhost '{vhost}' refused for user '{user}'"
        ))
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        })
    }
}
