//! Who is asking: the user whose password came with a request, or the owner of the data directory.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::http::server::Peer;
use super::{Error, Result};
use crate::auth::Access;
use crate::base::Name;
use crate::catalog::{Catalog, User};
use crate::config::Auth;

#[derive(Clone, Debug)]
pub(crate) enum Caller {
    User(Arc<User>),
    /// Whoever can open the control socket. It is an administrator with every permission.
    Owner,
}

/// What a route asks of a user's tags. Any of the last three includes the first, and the last includes all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UserTag {
    Management,
    Policymaker,
    Monitoring,
    Administrator,
}

impl UserTag {
    pub(crate) fn tag(self) -> &'static str {
        match self {
            Self::Management => "management",
            Self::Policymaker => "policymaker",
            Self::Monitoring => "monitoring",
            Self::Administrator => "administrator",
        }
    }
}

impl Caller {
    /// By the socket that a request came through, or else by its Basic credentials.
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
            // A name that is nobody's may be a password typed into the wrong field.
            let user = catalog.user(name).map(|user| &*user.name);
            tracing::warn!(?user, %peer, "refused an HTTP login");
            return Err(Error::not_authorized("Login failed"));
        };
        Self::admit(user, auth, peer)
    }

    /// For a user who has already proved who it is.
    pub(crate) fn admit(user: &Arc<User>, auth: &Auth, peer: Peer) -> Result<Self> {
        if !peer.is_local() && auth.loopback_users.iter().any(|name| **name == *user.name) {
            return Err(Error::not_authorized("User can only log in via localhost"));
        }
        let caller = Self::User(user.clone());
        caller.require(UserTag::Management).map(|()| caller)
    }

    pub(crate) fn user(&self) -> Option<&Arc<User>> {
        match self {
            Self::User(user) => Some(user),
            Self::Owner => None,
        }
    }

    pub(crate) fn name(&self) -> Name {
        self.user()
            .map_or_else(|| "(control socket)".into(), |user| user.name.clone())
    }

    pub(crate) fn is(&self, rank: UserTag) -> bool {
        let Self::User(user) = self else { return true };
        let has = |rank: UserTag| user.has_tag(rank.tag());
        has(rank)
            || has(UserTag::Administrator)
            || rank == UserTag::Management
                && (has(UserTag::Policymaker) || has(UserTag::Monitoring))
    }

    pub(crate) fn require(&self, rank: UserTag) -> Result<()> {
        if self.is(rank) {
            return Ok(());
        }
        Err(Error::not_authorized(format!(
            "user '{}' needs the tag '{}' for this",
            self.name(),
            rank.tag()
        )))
    }

    /// Whether it may look inside a vhost. Changing anything there also takes [`access`](Self::access).
    pub(crate) fn may_enter(&self, vhost: &str) -> bool {
        self.is(UserTag::Administrator)
            || self
                .user()
                .is_some_and(|user| user.permissions.contains_key(vhost))
    }

    /// Whether it may know of a vhost and its totals.
    pub(crate) fn may_monitor(&self, vhost: &str) -> bool {
        self.is(UserTag::Monitoring) || self.may_enter(vhost)
    }

    /// Whether it may see a user's connections and channels.
    pub(crate) fn may_watch(&self, user: &str) -> bool {
        self.is(UserTag::Monitoring) || *self.name() == *user
    }

    /// Its permissions in a vhost. No tag stands in for them.
    pub(crate) fn access(&self, catalog: &Catalog, vhost: &Name) -> Result<Access> {
        match self {
            Self::User(user) => catalog
                .access(&user.name, vhost)
                .ok_or_else(|| self.shut_out_of(vhost)),
            Self::Owner => Ok(Access::unrestricted(self.name(), vhost.clone())),
        }
    }

    pub(super) fn shut_out_of(&self, vhost: &str) -> Error {
        Error::not_authorized(format!(
            "user '{}' has no permissions in vhost '{vhost}'",
            self.name()
        ))
    }
}

fn basic_credentials(headers: &HeaderMap) -> Option<(String, Vec<u8>)> {
    let (scheme, encoded) = headers
        .get(header::AUTHORIZATION)?
        .to_str()
        .ok()?
        .split_once(' ')?;
    let decoded = BASE64_STANDARD
        .decode(encoded.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    let colon = decoded.iter().position(|&byte| byte == b':')?;
    Some((
        str::from_utf8(&decoded[..colon]).ok()?.into(),
        decoded[colon + 1..].into(),
    ))
}
