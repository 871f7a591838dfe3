//! The backends that are outside the broker: OAuth 2, LDAP and HTTP, and the cache in front of them.
//!
//! All of this runs on the thread of the [`BackendService`], so a slow backend holds up no shard.
//! Every call to a backend has a timeout, and a failure never allows anything.

mod cache;
mod chain;
mod http;
mod http_client;
mod ldap;
pub(crate) mod oauth;
mod service;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use self::cache::Cache;
use self::http::HttpBackend;
use self::ldap::{LdapBackend, LdapUser};
use self::oauth::OAuthBackend;
pub use self::service::BackendService;
use super::principal::Identity;
use super::verdicts::Question;
use crate::base::Name;
use crate::config::{self, Auth};

/// Why a backend has not accepted a login. Either way, the next backend of the chain is tried.
#[derive(Clone, Debug, thiserror::Error)]
enum Failure {
    /// The backend has said no.
    #[error("{0}")]
    Refused(String),
    /// It could not be asked, or its answer made no sense. This is never cached.
    #[error("{0}")]
    Unavailable(String),
}

/// The backends that the chains name. It needs a tokio runtime only when it is used.
pub(crate) struct Backends {
    auth: Auth,
    oauth: Option<OAuthBackend>,
    ldap: Option<Arc<LdapBackend>>,
    http: Option<Arc<HttpBackend>>,
    logins: Cache<chain::LoginKey, Result<Identity, Failure>>,
    verdicts: Cache<(Subject, Question), bool>,
    /// When the log last said that a backend is unavailable.
    warned_at: Mutex<Option<Instant>>,
}

/// The backend that keeps one user's permissions, and what it must be told about that user.
#[derive(Debug)]
pub(super) struct Authority {
    subject: Subject,
    source: Source,
    /// Whether the backend need not be asked about routing keys.
    pub(super) allows_all_topics: bool,
}

/// All that a backend's answer may depend on, besides the question.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Subject {
    backend: config::Backend,
    name: Name,
    tags: Vec<String>,
}

#[derive(Debug)]
enum Source {
    Http(Arc<HttpBackend>),
    Ldap(Arc<LdapBackend>, LdapUser),
}

impl Backends {
    /// Reads the keys and certificates that the settings name. It calls no backend.
    pub(crate) fn load(auth: &Auth) -> anyhow::Result<Self> {
        let settings = &auth.backends;
        let ldap = settings.ldap.as_ref().map(LdapBackend::load).transpose()?;
        let http = settings.http.as_ref().map(HttpBackend::load).transpose()?;
        Ok(Self {
            auth: auth.clone(),
            oauth: settings
                .oauth
                .as_ref()
                .map(OAuthBackend::load)
                .transpose()?,
            ldap: ldap.map(Arc::new),
            http: http.map(Arc::new),
            logins: Cache::new(settings.cache),
            verdicts: Cache::new(settings.cache),
            warned_at: Mutex::default(),
        })
    }

    async fn ask(&self, authority: &Authority, question: &Question) -> Result<bool, Failure> {
        let subject = &authority.subject;
        let key = subject
            .backend
            .is_cached
            .then(|| (subject.clone(), question.clone()));
        if let Some(is_allowed) = key.as_ref().and_then(|key| self.verdicts.get(key)) {
            return Ok(is_allowed);
        }
        let is_allowed = match &authority.source {
            Source::Http(http) => http.ask(subject, question).await?,
            Source::Ldap(ldap, user) => ldap.ask(user, question).await?,
        };
        if let Some(key) = key {
            self.verdicts.insert(key, is_allowed, is_allowed);
        }
        Ok(is_allowed)
    }
}

impl Source {
    fn allows_all_topics(&self) -> bool {
        match self {
            Self::Http(_) => false,
            Self::Ldap(ldap, _) => ldap.allows_all_topics(),
        }
    }
}

impl Failure {
    fn refused(reason: impl Into<String>) -> Self {
        Self::Refused(reason.into())
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Unavailable(format!("{error:#}"))
    }
}
