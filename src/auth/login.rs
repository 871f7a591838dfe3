//! What a client presents in order to log in, and the part of its check that needs no I/O.
//!
//! The reason for a refusal is for the broker's log. It must never reach the client, who could
//! learn from it which users exist.

use std::fmt;
use std::net::IpAddr;
use std::sync::Arc;

use super::Principal;
use super::principal::{Grants, Identity};
use crate::base::Name;
use crate::catalog::Catalog;
use crate::config::{Auth, BackendKind, ChainLink};

#[derive(Clone, Debug)]
pub(crate) struct LoginAttempt {
    /// As the client gave it. A token names its user itself.
    pub(crate) user: Name,
    pub(crate) proof: Proof,
    pub(crate) address: IpAddr,
}

#[derive(Clone)]
pub(crate) enum Proof {
    /// It may be a token too, since that is how AMQP clients send one.
    Password(Arc<[u8]>),
    /// It is shown to the OAuth 2 backend only.
    Token(Arc<[u8]>),
    /// The TLS handshake has verified a certificate that names the user.
    Certificate { former_name: Option<String> },
}

impl LoginAttempt {
    /// Tries the links at the start of `chain` that use only the catalog. It is `None` if none of
    /// them accepts the login and other backends remain, which then have to be asked.
    pub(crate) fn check_locally(
        &self,
        chain: &[ChainLink],
        auth: &Auth,
        catalog: &Catalog,
    ) -> Option<Result<Principal, String>> {
        let mut refusal = String::new();
        for link in chain {
            if !(link.authn.is_internal() && link.authz.is_internal()) {
                return None;
            }
            let identity = self
                .check_address(link.authz.kind)
                .and_then(|()| self.check_in_catalog(link.authn.kind, catalog));
            match identity {
                Ok(identity) => return Some(self.admit(identity, auth, catalog)),
                Err(reason) => refusal = reason,
            }
        }
        Some(Err(refusal))
    }

    /// The internal backend's check of the proof.
    pub(super) fn check_in_catalog(
        &self,
        backend: BackendKind,
        catalog: &Catalog,
    ) -> Result<Identity, String> {
        self.check_address(backend)?;
        let name = &self.user;
        let user = match &self.proof {
            Proof::Password(password) => catalog
                .authenticate(name, password)
                .ok_or("the user is unknown or has another password")?,
            Proof::Token(_) => return Err("a token is no password".into()),
            Proof::Certificate { former_name } => catalog
                .user(name)
                .or_else(|| catalog.user(former_name.as_ref()?))
                .ok_or_else(|| format!("the certificate names the unknown user '{name}'"))?,
        };
        Ok(Identity::of_catalog_user(user.name.clone()))
    }

    /// The internal backend's part for a user whom another backend has authenticated.
    pub(super) fn find_in_catalog(
        &self,
        backend: BackendKind,
        catalog: &Catalog,
    ) -> Result<Grants, String> {
        self.check_address(backend)?;
        match catalog.user(&self.user) {
            Some(_) => Ok(Grants::Catalog),
            None => Err("there is no such user".into()),
        }
    }

    /// The last step of every login, whichever backend has accepted it.
    pub(super) fn admit(
        &self,
        identity: Identity,
        auth: &Auth,
        catalog: &Catalog,
    ) -> Result<Principal, String> {
        let principal = Principal::new(identity, self.address, catalog);
        if !principal.may_connect_from(self.address, auth) {
            return Err(format!(
                "user '{}' can only connect via localhost (see loopback_users)",
                principal.name()
            ));
        }
        Ok(principal)
    }

    fn check_address(&self, backend: BackendKind) -> Result<(), String> {
        if backend == BackendKind::InternalLoopback && !self.address.is_loopback() {
            return Err("internal_loopback admits clients only via localhost".into());
        }
        Ok(())
    }
}

/// It shows no secret, so that none can end up in a log.
impl fmt::Debug for Proof {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Password(_) => "Password",
            Self::Token(_) => "Token",
            Self::Certificate { .. } => "Certificate",
        })
    }
}
