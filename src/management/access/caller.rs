//! Who sent a request, and what its tags allow.

use std::net::IpAddr;
use std::sync::Arc;

use crate::auth::Principal;
use crate::base::Name;
use crate::catalog::{Catalog, User};
use crate::config::Auth;
use crate::management::{Error, Result};

/// Who sent a request. Every constructor checks for [`UserTag::Management`].
#[derive(Clone, Debug)]
pub(crate) enum Caller {
    User(Arc<Principal>),
    /// Whoever can open the control socket in the data directory. It counts as an administrator
    /// with every permission.
    Owner,
}

/// RabbitMQ's user tags. Each includes `Management`, and `Administrator` includes them all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UserTag {
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl UserTag {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Management => "management",
            Self::Policymaker => "policymaker",
            Self::Monitoring => "monitoring",
            Self::Administrator => "administrator",
        }
    }
}

impl Caller {
    /// Checks that a principal who has logged in may use management from `address`.
    pub(crate) fn of(principal: Arc<Principal>, address: IpAddr, auth: &Auth) -> Result<Self> {
        if !principal.may_connect_from(address, auth) {
            return Err(Error::not_authorized("User can only log in via localhost"));
        }
        let caller = Self::User(principal);
        caller.require(UserTag::Management)?;
        Ok(caller)
    }

    /// The same caller, with the tags and the permissions that it has in `catalog`.
    pub(crate) fn refreshed(mut self, catalog: &Catalog) -> Result<Self> {
        if let Self::User(principal) = &mut self
            && !principal.is_current(catalog)
        {
            let refreshed = Arc::make_mut(principal).refresh(catalog);
            refreshed.map_err(|error| Error::not_authorized(error.text))?;
        }
        self.require(UserTag::Management)?;
        Ok(self)
    }

    /// The catalog's user, if the caller is one.
    pub(crate) fn user(&self) -> Option<&Arc<User>> {
        match self {
            Self::User(principal) => principal.catalog_user(),
            Self::Owner => None,
        }
    }

    pub(crate) fn name(&self) -> Name {
        match self {
            Self::User(principal) => principal.name().clone(),
            Self::Owner => "(control socket)".into(),
        }
    }

    /// Whether the caller has `tag`, or a tag that includes it.
    pub(crate) fn is(&self, tag: UserTag) -> bool {
        let Self::User(principal) = self else {
            return true;
        };
        let has = |tag: UserTag| principal.has_tag(tag.name());
        if has(tag) || has(UserTag::Administrator) {
            return true;
        }
        tag == UserTag::Management && (has(UserTag::Policymaker) || has(UserTag::Monitoring))
    }

    pub(crate) fn require(&self, tag: UserTag) -> Result<()> {
        if self.is(tag) {
            return Ok(());
        }
        Err(Error::not_authorized(format!(
            "user '{}' needs the tag '{}' for this",
            self.name(),
            tag.name()
        )))
    }

    /// Whether the caller may look inside a vhost. A change there also needs permissions.
    pub(crate) fn may_view_vhost(&self, vhost: &str) -> bool {
        let has_permissions =
            matches!(self, Self::User(principal) if principal.may_use_vhost(vhost));
        has_permissions || self.is(UserTag::Administrator)
    }

    /// Whether the caller may know of a vhost and see its totals.
    pub(crate) fn may_view_vhost_totals(&self, vhost: &str) -> bool {
        self.is(UserTag::Monitoring) || self.may_view_vhost(vhost)
    }

    /// Whether the caller may see the connections and channels of `user`.
    pub(crate) fn may_view_connections_of(&self, user: &str) -> bool {
        self.is(UserTag::Monitoring) || *self.name() == *user
    }

    pub(super) fn no_permissions_in(&self, vhost: &str) -> Error {
        Error::not_authorized(format!(
            "user '{}' has no permissions in vhost '{vhost}'",
            self.name()
        ))
    }
}
