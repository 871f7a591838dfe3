//! Decides whether one user may do something in one vhost. Every protocol and the HTTP API ask
//! here, so they cannot disagree.

use std::fmt;
use std::sync::Arc;

use imbl::OrdMap;

use super::backends::Authority;
use super::principal::Grants;
use super::scopes::VhostScopes;
use super::verdicts::{Check, ResourceKind};
use super::{Principal, Verdicts};
use crate::base::{Error, ErrorKind, Name};
use crate::catalog::EVENT_EXCHANGE;
use crate::catalog::{
    Command, Destination, Exchange, Permissions, TopicPermissions, Vhost, access_refused,
};
use crate::message::{Properties, Table, Value};
use crate::routing::Matching;

/// One user's permissions in one vhost. It is a copy, and is out of date once the catalog's
/// [`access_version`](crate::catalog::Catalog::access_version) has changed.
///
/// If it [`is_remote`](Self::is_remote), a check that takes [`Verdicts`] may fail as undecided.
#[derive(Clone, Debug)]
pub(crate) struct Access {
    user: Name,
    vhost: Name,
    rules: Rules,
    /// Whether the user may put another user's name in a message's `user_id`.
    may_impersonate: bool,
    /// Whether its tags let it see what happens in every vhost.
    may_monitor: bool,
}

#[derive(Clone, Debug)]
enum Rules {
    All,
    Patterns {
        permissions: Arc<Permissions>,
        /// By exchange. An exchange that is not here takes any key.
        topics: OrdMap<Name, Arc<TopicPermissions>>,
    },
    Scopes(Arc<VhostScopes>),
    Remote(Arc<Authority>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl Access {
    pub(super) fn of(principal: &Principal, grants: &Grants, vhost: &Name) -> Option<Self> {
        let rules = match grants {
            Grants::Catalog => {
                let user = principal.catalog_user()?;
                let topics = user.topic_permissions.get(vhost);
                Rules::Patterns {
                    permissions: user.permissions.get(vhost)?.clone(),
                    topics: topics.cloned().unwrap_or_default(),
                }
            }
            Grants::Scopes(scopes) => Rules::Scopes(VhostScopes::of(scopes, vhost)?.into()),
            Grants::Remote(authority) => Rules::Remote(authority.clone()),
            Grants::All => Rules::All,
        };
        Some(Self {
            user: principal.name().clone(),
            vhost: vhost.clone(),
            rules,
            may_impersonate: principal.has_tag("impersonator"),
            may_monitor: principal.has_tag("monitoring") || principal.has_tag("administrator"),
        })
    }

    /// Allows everything. It is for the owner of the data directory, who needs no user.
    pub(crate) fn unrestricted(user: Name, vhost: Name) -> Self {
        Self {
            user,
            vhost,
            rules: Rules::All,
            may_impersonate: true,
            may_monitor: true,
        }
    }

    pub(crate) fn vhost(&self) -> &Name {
        &self.vhost
    }

    /// Whether a backend must be asked about each resource.
    #[inline]
    pub(crate) fn is_remote(&self) -> bool {
        matches!(self.rules, Rules::Remote(_))
    }

    pub(crate) fn check(
        &self,
        permission: Permission,
        resource: Resource,
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        let (kind, name) = match resource {
            Resource::Queue(name) => (ResourceKind::Queue, name),
            // As in RabbitMQ, permissions know the default exchange by this name.
            Resource::Exchange("") => (ResourceKind::Exchange, "amq.default"),
            Resource::Exchange(name) => (ResourceKind::Exchange, name),
        };
        let check = Check {
            kind,
            name,
            permission,
            routing_key: &[],
        };
        if self.allows(check, verdicts)? {
            return Ok(());
        }
        Err(self.refusal(permission, kind.name(), name))
    }

    /// Checks that a queue that is being read may still be. A backend is not asked again.
    pub(crate) fn check_still_readable(&self, queue: &str) -> Result<(), Error> {
        if self.is_remote() {
            return Ok(());
        }
        self.check(
            Permission::Read,
            Resource::Queue(queue),
            &mut Verdicts::default(),
        )
    }

    /// Checks that the user may publish to `exchange` at all.
    pub(crate) fn check_publish(
        &self,
        exchange: &Exchange,
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        self.check(
            Permission::Write,
            Resource::Exchange(&exchange.name),
            verdicts,
        )?;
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

    /// Whether [`check_message`](Self::check_message) could refuse a message to `exchange`.
    pub(crate) fn checks_each_message(&self, exchange: &Exchange) -> bool {
        let is_topic = exchange.matching == Matching::Topic;
        match &self.rules {
            Rules::All => false,
            Rules::Patterns { topics, .. } => is_topic && topics.contains_key(&exchange.name),
            Rules::Scopes(_) => is_topic,
            Rules::Remote(_) => true,
        }
    }

    /// Checks the keys of a message to an exchange that has passed
    /// [`check_publish`](Self::check_publish).
    pub(crate) fn check_message(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        // A backend's answer holds only for one channel, and only for a while.
        if self.is_remote() {
            self.check_publish(exchange, verdicts)?;
        }
        keys.iter()
            .try_for_each(|key| self.check_topic(Permission::Write, exchange, key, verdicts))
    }

    /// Checks a key that is bound (`Read`) or published (`Write`) to `exchange`.
    pub(crate) fn check_topic(
        &self,
        permission: Permission,
        exchange: &Exchange,
        routing_key: &[u8],
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        let check = Check {
            kind: ResourceKind::Topic,
            name: &exchange.name,
            permission,
            routing_key,
        };
        if exchange.matching != Matching::Topic || self.allows(check, verdicts)? {
            return Ok(());
        }
        let topic = format!(
            "topic '{}' in exchange",
            String::from_utf8_lossy(routing_key)
        );
        Err(self.refusal(permission, &topic, &exchange.name))
    }

    /// For a node whose operator has not asked for the event exchange. Its events are about every
    /// vhost, so a permission to read everything in this one is not enough to bind to it.
    pub(crate) fn check_event_listener(
        &self,
        command: &Command,
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        let is_listening = matches!(command, Command::Bind(it) if *it.source == *EVENT_EXCHANGE);
        if !is_listening || self.may_monitor {
            return Ok(());
        }
        let any_other = Resource::Exchange("amq.rabbitmq.other");
        match self.check(Permission::Read, any_other, verdicts) {
            Err(error) if error.is_undecided() => Err(error),
            Err(_) => Ok(()),
            Ok(()) => Err(access_refused(format!(
                "user '{}' needs the tag 'monitoring' to bind to '{EVENT_EXCHANGE}', or a read \
                 permission that names it, unless enabled_plugins names rabbitmq_event_exchange",
                self.user
            ))),
        }
    }

    /// Checks all that a declare, delete, bind or unbind needs. Any other command is refused, since
    /// no permission in a vhost allows administration.
    pub(crate) fn check_command(
        &self,
        command: &Command,
        vhost: &Vhost,
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        match command {
            Command::DeclareExchange {
                name, arguments, ..
            } => {
                let target = named_exchange(arguments, "alternate-exchange");
                self.check_declare(Resource::Exchange(name), target, verdicts)
            }
            Command::DeclareQueue {
                name, arguments, ..
            } => {
                let target = named_exchange(arguments, "x-dead-letter-exchange");
                self.check_declare(Resource::Queue(name), target, verdicts)
            }
            Command::DeleteExchange { name, .. } => {
                self.check(Permission::Configure, Resource::Exchange(name), verdicts)
            }
            Command::DeleteQueue { name, .. } => {
                self.check(Permission::Configure, Resource::Queue(name), verdicts)
            }
            Command::Bind(binding) | Command::Unbind(binding) => {
                let destination = match &binding.destination {
                    Destination::Queue(name) => Resource::Queue(name),
                    Destination::Exchange(name) => Resource::Exchange(name),
                };
                self.check(Permission::Write, destination, verdicts)?;
                self.check(
                    Permission::Read,
                    Resource::Exchange(&binding.source),
                    verdicts,
                )?;
                match vhost.exchange(&binding.source) {
                    Some(source) => {
                        self.check_topic(Permission::Read, source, &binding.routing_key, verdicts)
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

    /// `target` is the exchange that the new object would forward messages to. Naming it needs the
    /// same permissions as a binding to it.
    fn check_declare(
        &self,
        declared: Resource,
        target: Option<&str>,
        verdicts: &mut Verdicts,
    ) -> Result<(), Error> {
        self.check(Permission::Configure, declared, verdicts)?;
        if let Some(exchange) = target {
            self.check(Permission::Read, declared, verdicts)?;
            self.check(Permission::Write, Resource::Exchange(exchange), verdicts)?;
        }
        Ok(())
    }

    fn allows(&self, check: Check, verdicts: &mut Verdicts) -> Result<bool, Error> {
        let is_topic = check.kind == ResourceKind::Topic;
        Ok(match &self.rules {
            Rules::All => true,
            Rules::Patterns { topics, .. } if is_topic => {
                topics.get(check.name).is_none_or(|topic| {
                    let is_read = check.permission == Permission::Read;
                    let pattern = if is_read { &topic.read } else { &topic.write };
                    pattern.matches(check.routing_key)
                })
            }
            Rules::Patterns { permissions, .. } => {
                let pattern = match check.permission {
                    Permission::Configure => &permissions.configure,
                    Permission::Write => &permissions.write,
                    Permission::Read => &permissions.read,
                };
                pattern.matches(check.name.as_bytes())
            }
            Rules::Scopes(scopes) => scopes.allow(check),
            Rules::Remote(authority) if is_topic && authority.allows_all_topics => true,
            Rules::Remote(authority) => verdicts.look_up(authority, &self.vhost, check)?,
        })
    }

    fn refusal(&self, permission: Permission, kind: &str, name: &str) -> Error {
        let Self { user, vhost, .. } = self;
        access_refused(format!(
            "{permission} access to {kind} '{name}' in vhost '{vhost}' refused for user '{user}'"
        ))
    }
}

fn named_exchange<'a>(arguments: &'a Table, argument: &str) -> Option<&'a str> {
    arguments.get(argument).and_then(Value::as_str)
}

impl Permission {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Configure => "configure",
            Self::Write => "write",
            Self::Read => "read",
        }
    }
}

impl fmt::Display for Permission {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
