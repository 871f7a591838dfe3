//! A user, with what it may do in each vhost.

use std::sync::Arc;

use imbl::OrdMap;

use super::{Password, Pattern};
use crate::base::{Error, Name, Quota};

#[derive(Clone, Debug)]
pub struct User {
    pub(crate) name: Name,
    pub(crate) password: Password,
    pub(crate) tags: Vec<String>,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_channels: Option<u64>,
    pub(crate) connections: Quota,
    pub(crate) channels: Quota,
    /// It is replaced when the password changes or the last tag goes. A session compares it by
    /// address, and so stays ended even if the user is later restored.
    pub(crate) login_epoch: Arc<()>,
    /// By vhost. A user may open only these.
    pub(crate) permissions: OrdMap<Name, Arc<Permissions>>,
    /// By vhost, then by exchange. An exchange that is not here takes any key.
    pub(crate) topic_permissions: OrdMap<Name, OrdMap<Name, Arc<TopicPermissions>>>,
}

/// Patterns for the names of queues and exchanges.
#[derive(Debug, PartialEq)]
pub struct Permissions {
    pub(crate) configure: Pattern,
    pub(crate) write: Pattern,
    pub(crate) read: Pattern,
}

/// Patterns for the keys that may be published to a topic exchange, and bound to it.
#[derive(Debug, PartialEq)]
pub struct TopicPermissions {
    pub(crate) write: Pattern,
    pub(crate) read: Pattern,
}

impl User {
    pub(super) fn new(name: Name, password: Password) -> Self {
        Self {
            name,
            password,
            tags: Vec::new(),
            max_connections: None,
            max_channels: None,
            connections: Quota::default(),
            channels: Quota::default(),
            login_epoch: Arc::default(),
            permissions: OrdMap::new(),
            topic_permissions: OrdMap::new(),
        }
    }

    /// Clears the topic permissions for one exchange, or with `None` for all.
    pub(super) fn clear_topic_permissions(&mut self, vhost: &str, exchange: Option<&str>) {
        let Some(exchanges) = self.topic_permissions.get_mut(vhost) else {
            return;
        };
        match exchange {
            Some(exchange) => {
                exchanges.remove(exchange);
            }
            None => exchanges.clear(),
        }
        if exchanges.is_empty() {
            self.topic_permissions.remove(vhost);
        }
    }
}

impl Permissions {
    pub(super) fn new(configure: &str, write: &str, read: &str) -> Result<Self, Error> {
        Ok(Self {
            configure: Pattern::permission(configure)?,
            write: Pattern::permission(write)?,
            read: Pattern::permission(read)?,
        })
    }
}

impl TopicPermissions {
    pub(super) fn new(user: &str, vhost: &str, write: &str, read: &str) -> Result<Self, Error> {
        Ok(Self {
            write: Pattern::topic_permission(write, user, vhost)?,
            read: Pattern::topic_permission(read, user, vhost)?,
        })
    }
}
