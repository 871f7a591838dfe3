//! Who has logged in. A connection asks its principal about permissions and limits, and never looks
//! its user up in the catalog.

use std::sync::Arc;

use super::Access;
use crate::base::{Error, ErrorKind, Name, Permit, SteadyTime};
use crate::catalog::{Catalog, User};

/// A client's identity, with its permissions and limits as of one version of the catalog.
///
/// Before relying on it, ask [`is_current`](Self::is_current), which costs one comparison, and
/// [`refresh`](Self::refresh) it if it is not. That is how a change of permissions reaches running
/// connections at once.
#[derive(Clone, Debug)]
pub(crate) struct Principal {
    user: Arc<User>,
    /// The catalog's [`access_version`](Catalog::access_version) when `user` was read.
    access_version: u64,
    expires_at: Option<SteadyTime>,
}

impl Principal {
    /// `user` must come from `catalog`.
    pub(crate) fn new(user: Arc<User>, catalog: &Catalog, expires_at: Option<SteadyTime>) -> Self {
        Self {
            user,
            access_version: catalog.access_version(),
            expires_at,
        }
    }

    pub(crate) fn name(&self) -> &Name {
        &self.user.name
    }

    /// When the login stops being valid, if it ever does.
    pub(crate) fn expires_at(&self) -> Option<SteadyTime> {
        self.expires_at
    }

    pub(crate) fn check_expiry(&self, now: SteadyTime) -> Result<(), Error> {
        if self.expires_at.is_some_and(|expiry| expiry <= now) {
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
        let Some(user) = catalog.user(self.name()) else {
            let text = format!("user '{}' is deleted", self.name());
            return Err(Error::new(ErrorKind::Terminated, text));
        };
        self.user = user.clone();
        self.access_version = catalog.access_version();
        Ok(())
    }

    /// Its permissions in a vhost, or `None` if it may not use the vhost at all.
    pub(crate) fn access(&self, vhost: &Name) -> Option<Access> {
        Access::of(&self.user, vhost)
    }

    /// Counts one more connection, or returns `None` if the user is at its limit.
    pub(crate) fn take_connection_permit(&self) -> Option<Permit> {
        self.user.connections.take(self.user.max_connections)
    }

    /// Counts one more channel, or returns `None` if the user is at its limit.
    pub(crate) fn take_channel_permit(&self) -> Option<Permit> {
        self.user.channels.take(self.user.max_channels)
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
        let user = catalog.user("ann").unwrap().clone();
        let principal = Principal::new(user, &catalog, expires_at);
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
