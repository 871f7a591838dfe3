//! Takes a login through the links of a chain, until one accepts it.

use std::sync::{Arc, LazyLock, PoisonError};
use std::time::{Duration, Instant};

use ring::hmac;

use super::{Authority, Backends, Failure, Source, Subject};
use crate::auth::principal::{Grants, Identity};
use crate::auth::{LoginAttempt, Principal, Proof};
use crate::base::Name;
use crate::catalog::Catalog;
use crate::config::{Backend, BackendKind, ChainLink};

/// The failure of a backend that a later one covers for is logged at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(5);

/// A cached login is found by a keyed hash of its name and password. So another password never
/// finds it, and a long name takes no more memory than a short one.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct LoginKey {
    backend: BackendKind,
    hash: Vec<u8>,
}

impl Backends {
    /// A refusal has the reason of each link.
    pub(super) async fn log_in(
        &self,
        attempt: &LoginAttempt,
        chain: &[ChainLink],
        catalog: &Catalog,
    ) -> Result<Principal, String> {
        let mut reasons = Vec::new();
        for &link in chain {
            match self.try_link(attempt, link, catalog).await {
                Ok(identity) => return attempt.admit(identity, &self.auth, catalog),
                Err(reason) => reasons.push(reason),
            }
        }
        Err(reasons.join("; "))
    }

    async fn try_link(
        &self,
        attempt: &LoginAttempt,
        ChainLink { authn, authz }: ChainLink,
        catalog: &Catalog,
    ) -> Result<Identity, String> {
        let blame = |backend: Backend, reason: String| format!("{}: {reason}", backend.kind.name());
        let identified = self.identify(attempt, authn, catalog).await;
        if let Err(Failure::Unavailable(reason)) = &identified {
            self.warn_of_outage(authn, reason);
        }
        let mut identity = identified.map_err(|failure| blame(authn, failure.to_string()))?;
        if authz.kind == authn.kind {
            return Ok(identity);
        }

        let as_identified = LoginAttempt {
            user: identity.name.clone(),
            proof: match &attempt.proof {
                Proof::Token(token) => Proof::Password(token.clone()),
                other => other.clone(),
            },
            address: attempt.address,
        };
        if authz.is_internal() {
            let grants = as_identified.find_in_catalog(authz.kind, catalog);
            identity.grants = grants.map_err(|reason| blame(authz, reason))?;
            identity.is_catalog_user = true;
            return Ok(identity);
        }
        // As in RabbitMQ, the second backend sees the same password and must accept it too. Of the
        // tags that it gives, only LDAP's count.
        let second = self.identify(&as_identified, authz, catalog).await;
        let second = second.map_err(|failure| blame(authz, failure.to_string()))?;
        identity.grants = second.grants;
        identity.rests_on_backend = true;
        identity.expires_at = identity.expires_at.or(second.expires_at);
        if authz.kind == BackendKind::Ldap {
            identity.tags.extend(second.tags);
        }
        Ok(identity)
    }

    /// A login that a later link accepts leaves no other trace of this.
    fn warn_of_outage(&self, backend: Backend, reason: &str) {
        let mut warned_at = self
            .warned_at
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if warned_at.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL) {
            *warned_at = Some(Instant::now());
            let backend = backend.kind.name();
            tracing::warn!(backend, ?reason, "a login backend is unavailable");
        }
    }

    /// What one backend makes of the attempt. The catalog and a token's signature need no cache.
    async fn identify(
        &self,
        attempt: &LoginAttempt,
        backend: Backend,
        catalog: &Catalog,
    ) -> Result<Identity, Failure> {
        if backend.is_internal() {
            let identity = attempt.check_in_catalog(backend.kind, catalog);
            return identity.map_err(Failure::Refused);
        }
        let password = match (&attempt.proof, backend.kind) {
            (Proof::Password(secret), _) | (Proof::Token(secret), BackendKind::OAuth) => {
                let text = str::from_utf8(secret);
                Some(text.map_err(|_| Failure::refused("the password is not UTF-8"))?)
            }
            (Proof::Token(_), _) => return Err(Failure::refused("a token is no password")),
            (Proof::Certificate { .. }, _) => None,
        };
        if let (BackendKind::OAuth, Some(oauth)) = (backend.kind, &self.oauth) {
            let token = password.ok_or_else(|| Failure::refused("a certificate is no token"))?;
            return oauth.identify(token).await;
        }
        if !backend.is_cached {
            return self
                .identify_remotely(&attempt.user, password, backend)
                .await;
        }
        let key = LoginKey::new(backend.kind, &attempt.user, password);
        if let Some(result) = self.logins.get(&key) {
            return result;
        }
        let result = self
            .identify_remotely(&attempt.user, password, backend)
            .await;
        if !matches!(result, Err(Failure::Unavailable(_))) {
            self.logins.insert(key, result.clone(), result.is_ok());
        }
        result
    }

    async fn identify_remotely(
        &self,
        name: &Name,
        password: Option<&str>,
        backend: Backend,
    ) -> Result<Identity, Failure> {
        let (tags, source) = match (backend.kind, &self.ldap, &self.http) {
            // A directory ignores such spaces, so one user could log in under many names.
            (BackendKind::Ldap, ..) if name.trim() != &**name => {
                return Err(Failure::refused("the name begins or ends with a space"));
            }
            (BackendKind::Ldap, Some(ldap), _) => {
                let (user, tags) = ldap.log_in(name, password).await?;
                (tags, Source::Ldap(ldap.clone(), user))
            }
            (BackendKind::Http, _, Some(http)) => (
                http.log_in(name, password).await?,
                Source::Http(http.clone()),
            ),
            _ => unreachable!("every backend that a chain names has been loaded"),
        };
        let grants = match &source {
            Source::Ldap(ldap, _) if ldap.allows_everything() => Grants::All,
            _ => Grants::Remote(Arc::new(Authority {
                allows_all_topics: source.allows_all_topics(),
                subject: Subject {
                    backend,
                    name: name.clone(),
                    tags: tags.clone(),
                },
                source,
            })),
        };
        Ok(Identity {
            name: name.clone(),
            tags,
            grants,
            is_catalog_user: false,
            rests_on_backend: true,
            expires_at: None,
        })
    }
}

impl LoginKey {
    fn new(backend: BackendKind, user: &Name, password: Option<&str>) -> Self {
        static SECRET: LazyLock<hmac::Key> = LazyLock::new(|| {
            let key = hmac::Key::generate(hmac::HMAC_SHA256, &ring::rand::SystemRandom::new());
            key.expect("the kernel gives random bytes")
        });
        let mut hash = hmac::Context::with_key(&SECRET);
        hash.update(&user.len().to_le_bytes());
        hash.update(user.as_bytes());
        // A login with a certificate has no password, which is not the same as an empty one.
        if let Some(password) = password {
            hash.update(b":");
            hash.update(password.as_bytes());
        }
        Self {
            backend,
            hash: hash.sign().as_ref().to_vec(),
        }
    }
}
