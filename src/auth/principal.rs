//! Who has logged in. A connection asks its principal about permissions and limits, and never looks
//! its user up in the catalog.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use imbl::OrdMap;

use super::backends::Authority;
use super::scopes::Scope;
use super::verdicts::Question;
use super::{Access, Inquiry};
use crate::base::{Error, ErrorKind, Name, Permit, Quota, SteadyTime};
use crate::catalog::{Catalog, User};
use crate::config::Auth;

/// A client's identity, with its permissions and limits as of one version of the catalog.
///
/// Before relying on it, ask [`is_current`](Self::is_current), which costs one comparison, and
/// [`refresh`](Self::refresh) it if it is not. That is how a change of permissions reaches running
/// connections at once.
#[derive(Clone, Debug)]
pub struct Principal {
    identity: Arc<Identity>,
    /// The catalog's user of the same name. As in RabbitMQ, its limits apply whichever backend
    /// accepted the login.
    user: Option<Arc<User>>,
    /// The catalog's [`access_version`](Catalog::access_version) when `user` was read.
    access_version: u64,
    address: IpAddr,
    /// What the authority has said about each vhost that it was asked about.
    vhost_verdicts: OrdMap<Name, bool>,
}

/// What the backends have established about a client.
#[derive(Clone, Debug)]
pub(super) struct Identity {
    pub(super) name: Name,
    /// Those that backends other than the catalog gave.
    pub(super) tags: Vec<String>,
    pub(super) grants: Grants,
    /// Whether the catalog's user had a part in the login. Its tags then count, and the login ends
    /// when it is deleted.
    pub(super) is_catalog_user: bool,
    /// Whether a backend other than the catalog had a part in it.
    pub(super) rests_on_backend: bool,
    /// Set exactly for a login with a token.
    pub(super) expires_at: Option<SteadyTime>,
}

/// Where a client's permissions are.
#[derive(Clone, Debug)]
pub(super) enum Grants {
    Catalog,
    Scopes(Arc<[Scope]>),
    /// With a backend, which is asked about each vhost and resource.
    Remote(Arc<Authority>),
    /// The backend is set up to allow everything to whomever it accepts.
    All,
}

impl Identity {
    pub(super) fn of_catalog_user(name: Name) -> Self {
        Self {
            name,
            tags: Vec::new(),
            grants: Grants::Catalog,
            is_catalog_user: true,
            rests_on_backend: false,
            expires_at: None,
        }
    }
}

impl Principal {
    pub(super) fn new(identity: Identity, address: IpAddr, catalog: &Catalog) -> Self {
        Self {
            user: catalog.user(&identity.name).cloned(),
            identity: Arc::new(identity),
            access_version: catalog.access_version(),
            address,
            vhost_verdicts: OrdMap::new(),
        }
    }

    /// The broker itself, which may do everything.
    pub(crate) fn internal(name: Name, catalog: &Catalog) -> Self {
        let identity = Identity {
            tags: vec!["impersonator".into(), "monitoring".into()],
            grants: Grants::All,
            is_catalog_user: false,
            ..Identity::of_catalog_user(name)
        };
        Self::new(identity, Ipv4Addr::LOCALHOST.into(), catalog)
    }

    pub(crate) fn name(&self) -> &Name {
        &self.identity.name
    }

    /// Where the client logged in from.
    pub(crate) fn address(&self) -> IpAddr {
        self.address
    }

    /// The catalog's user, if it had a part in the login.
    pub(crate) fn catalog_user(&self) -> Option<&Arc<User>> {
        self.user.as_ref().filter(|_| self.identity.is_catalog_user)
    }

    /// Whether a backend other than the catalog had a part in the login.
    pub(crate) fn rests_on_backend(&self) -> bool {
        self.identity.rests_on_backend
    }

    /// A tag that two backends gave comes twice.
    pub(crate) fn tags(&self) -> impl Iterator<Item = &str> {
        let of_user = self.catalog_user().into_iter().flat_map(|user| &user.tags);
        self.identity.tags.iter().chain(of_user).map(String::as_str)
    }

    pub(crate) fn has_tag(&self, tag: &str) -> bool {
        self.tags().any(|own| own == tag)
    }

    pub(crate) fn may_connect_from(&self, address: IpAddr, auth: &Auth) -> bool {
        // A directory takes a name in any case.
        let is_same = |name: &str| {
            name == &**self.name()
                || (self.rests_on_backend() && name.to_lowercase() == self.name().to_lowercase())
        };
        let is_loopback_only = auth.loopback_users.iter().any(|name| is_same(name));
        address.is_loopback() || !is_loopback_only
    }

    /// When the login stops being valid. Only one with a token does, and only that can be renewed.
    pub(crate) fn expires_at(&self) -> Option<SteadyTime> {
        self.identity.expires_at
    }

    pub(crate) fn check_expiry(&self, now: SteadyTime) -> Result<(), Error> {
        if self.expires_at().is_some_and(|expiry| expiry <= now) {
            let text = format!("the login of user '{}' has expired", self.name());
            return Err(Error::new(ErrorKind::Terminated, text));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_current(&self, catalog: &Catalog) -> bool {
        self.access_version == catalog.access_version()
    }

    /// Takes over the permissions and limits in `catalog`. Fails if the user has been deleted.
    pub(crate) fn refresh(&mut self, catalog: &Catalog) -> Result<(), Error> {
        let user = catalog.user(self.name()).cloned();
        if user.is_none() && self.identity.is_catalog_user {
            let text = format!("user '{}' is deleted", self.name());
            return Err(Error::new(ErrorKind::Terminated, text));
        }
        self.user = user;
        self.access_version = catalog.access_version();
        Ok(())
    }

    /// What must be asked before the client may use `vhost`, if anything. Give the answer to
    /// [`record_vhost_verdict`](Self::record_vhost_verdict).
    pub(crate) fn vhost_inquiry(&self, vhost: &Name) -> Option<Inquiry> {
        let Grants::Remote(authority) = &self.identity.grants else {
            return None;
        };
        (!self.vhost_verdicts.contains_key(vhost)).then(|| Inquiry {
            authority: authority.clone(),
            question: Question::Vhost {
                vhost: vhost.clone(),
                address: self.address,
            },
        })
    }

    pub(crate) fn record_vhost_verdict(&mut self, vhost: Name, is_allowed: bool) {
        self.vhost_verdicts.insert(vhost, is_allowed);
    }

    pub(crate) fn may_use_vhost(&self, vhost: &str) -> bool {
        match &self.identity.grants {
            Grants::Catalog => {
                let user = self.user.as_ref();
                user.is_some_and(|user| user.permissions.contains_key(vhost))
            }
            Grants::Scopes(scopes) => scopes.iter().any(|scope| scope.is_for_vhost(vhost)),
            Grants::Remote(_) => self.vhost_verdicts.get(vhost) == Some(&true),
            Grants::All => true,
        }
    }

    /// Its permissions in a vhost, or `None` if it may not use the vhost at all.
    pub(crate) fn access(&self, vhost: &Name) -> Option<Access> {
        if !self.may_use_vhost(vhost) {
            return None;
        }
        Access::of(self, &self.identity.grants, vhost)
    }

    /// Counts one more connection, or returns `None` if the user is at its limit.
    pub(crate) fn take_connection_permit(&self) -> Option<Permit> {
        match &self.user {
            Some(user) => user.connections.take(user.max_connections),
            None => Quota::default().take(None),
        }
    }

    /// Counts one more channel, or returns `None` if the user is at its limit.
    pub(crate) fn take_channel_permit(&self) -> Option<Permit> {
        match &self.user {
            Some(user) => user.channels.take(user.max_channels),
            None => Quota::default().take(None),
        }
    }
}

#[cfg(test)]
impl Catalog {
    /// `None` if the user may not open the vhost.
    pub(crate) fn access(&self, user: &str, vhost: &str) -> Option<Access> {
        let identity = Identity::of_catalog_user(user.into());
        Principal::new(identity, [127, 0, 0, 1].into(), self).access(&vhost.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::BootEpoch;
    use crate::catalog::{CatalogEffects, Command, Defaults, Hashing, Limit, Password};

    fn apply(catalog: &mut Catalog, command: Command) {
        catalog
            .apply(&command, &mut CatalogEffects::default())
            .unwrap();
    }

    fn log_in(expires_at: Option<SteadyTime>) -> (Catalog, Principal) {
        let mut catalog = Catalog::new(BootEpoch(1), 1, Defaults::default());
        let put_user = Command::PutUser {
            name: "ann".into(),
            password: Some(Password::none(Hashing::Sha256)),
            tags: None,
        };
        apply(&mut catalog, put_user);
        let identity = Identity {
            expires_at,
            ..Identity::of_catalog_user("ann".into())
        };
        let principal = Principal::new(identity, [127, 0, 0, 1].into(), &catalog);
        (catalog, principal)
    }

    #[test]
    fn login_is_refused_from_its_expiry_on() {
        let (catalog, mut principal) = log_in(Some(SteadyTime(100)));
        principal.refresh(&catalog).unwrap();
        assert!(principal.check_expiry(SteadyTime(99)).is_ok());
        assert!(principal.check_expiry(SteadyTime(100)).is_err());
    }

    #[test]
    fn new_limit_reaches_a_principal_that_has_logged_in() {
        let (mut catalog, mut principal) = log_in(None);
        let no_channels = Command::SetLimit {
            of: "ann".into(),
            limit: Limit::UserChannels,
            value: Some(0),
        };
        apply(&mut catalog, no_channels);
        assert!(!principal.is_current(&catalog));

        principal.refresh(&catalog).unwrap();
        assert!(principal.take_channel_permit().is_none());
    }

    #[test]
    fn principal_of_a_deleted_user_cannot_be_refreshed() {
        let (mut catalog, mut principal) = log_in(None);
        apply(&mut catalog, Command::DeleteUser { name: "ann".into() });
        assert!(!principal.is_current(&catalog));
        assert!(principal.refresh(&catalog).is_err());
    }
}
