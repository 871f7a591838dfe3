//! Authenticates a request, and answers what the caller's tags allow.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use crate::auth::Access;
use crate::base::Name;
use crate::catalog::{Catalog, User};
use crate::config::Auth;
use crate::management::http::server::Peer;
use crate::management::{Error, Result};

/// Who sent a request. Every constructor checks for [`UserTag::Management`].
#[derive(Clone, Debug)]
pub(crate) enum Caller {
    User(Arc<User>),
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
    /// Identifies the caller by the socket that the request came through, or else by its HTTP
    /// Basic credentials.
    pub(crate) fn of_request(
        catalog: &Catalog,
        auth: &Auth,
        peer: Peer,
        headers: &HeaderMap,
    ) -> Result<Self> {
        if peer == Peer::Owner {
            return Ok(Self::Owner);
        }
        let (name, password) =
            basic_credentials(headers).ok_or_else(|| Error::not_authorized("Login required"))?;
        Self::log_in(catalog, auth, peer, &name, &password)
    }

    pub(crate) fn log_in(
        catalog: &Catalog,
        auth: &Auth,
        peer: Peer,
        name: &str,
        password: &[u8],
    ) -> Result<Self> {
        let Some(user) = catalog.authenticate(name, password) else {
            // An unknown name is not logged: it may be a password typed into the wrong field.
            let user = catalog.user(name).map(|user| &*user.name);
            tracing::warn!(?user, %peer, "refused an HTTP login");
            return Err(Error::not_authorized("Login failed"));
        };
        Self::of_authenticated(user, auth, peer)
    }

    /// Checks that a user who has already given the right password may use management from `peer`.
    pub(crate) fn of_authenticated(user: &Arc<User>, auth: &Auth, peer: Peer) -> Result<Self> {
        let is_loopback_only = auth.loopback_users.iter().any(|name| **name == *user.name);
        if is_loopback_only && !peer.is_local() {
            return Err(Error::not_authorized("User can only log in via localhost"));
        }
        let caller = Self::User(user.clone());
        caller.require(UserTag::Management)?;
        Ok(caller)
    }

    pub(crate) fn user(&self) -> Option<&Arc<User>> {
        match self {
            Self::User(user) => Some(user),
            Self::Owner => None,
        }
    }

    pub(crate) fn name(&self) -> Name {
        match self {
            Self::User(user) => user.name.clone(),
            Self::Owner => "(control socket)".into(),
        }
    }

    /// Whether the caller has `tag`, or a tag that includes it.
    pub(crate) fn is(&self, tag: UserTag) -> bool {
        let Self::User(user) = self else { return true };
        let has = |tag: UserTag| user.has_tag(tag.name());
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

    /// Whether the caller may look inside a vhost. A change there also needs
    /// [`access`](Self::access).
    pub(crate) fn may_view_vhost(&self, vhost: &str) -> bool {
        let has_permissions = |user: &Arc<User>| user.permissions.contains_key(vhost);
        self.is(UserTag::Administrator) || self.user().is_some_and(has_permissions)
    }

    /// Whether the caller may know of a vhost and see its totals.
    pub(crate) fn may_view_vhost_totals(&self, vhost: &str) -> bool {
        self.is(UserTag::Monitoring) || self.may_view_vhost(vhost)
    }

    /// Whether the caller may see the connections and channels of `user`.
    pub(crate) fn may_view_connections_of(&self, user: &str) -> bool {
        self.is(UserTag::Monitoring) || *self.name() == *user
    }

    /// The caller's permissions in a vhost. No tag stands in for them, not even `administrator`.
    pub(crate) fn access(&self, catalog: &Catalog, vhost: &Name) -> Result<Access> {
        match self {
            Self::User(user) => catalog
                .access(&user.name, vhost)
                .ok_or_else(|| self.no_permissions_in(vhost)),
            Self::Owner => Ok(Access::unrestricted(self.name(), vhost.clone())),
        }
    }

    pub(super) fn no_permissions_in(&self, vhost: &str) -> Error {
        Error::not_authorized(format!(
            "user '{}' has no permissions in vhost '{vhost}'",
            self.name()
        ))
    }
}

/// The user name and password in the `Authorization` header.
fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, encoded) = authorization.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok()?;
    let colon = decoded.iter().position(|&byte| byte == b':')?;
    let name = str::from_utf8(&decoded[..colon]).ok()?;
    let password = &decoded[colon + 1..];
    Some((name.into(), password.into()))
}
