//! The backends that check logins and permissions, and the order in which they are tried.
//!
//! The keys of a backend that no chain names have no effect, and are not checked.

mod erlang;
mod http;
mod ldap;
mod ldap_query;
mod oauth;

use std::time::Duration;

pub(super) use self::erlang::translate_parameter;
pub(crate) use self::http::{HttpBackend, HttpMethod};
pub(crate) use self::ldap::{Ldap, LdapBind, LdapSecurity};
pub(crate) use self::ldap_query::{LdapQuery, LdapText, SearchScope};
pub(crate) use self::oauth::{KeySource, OAuth, Provider, ResourceServer};
pub(super) use self::oauth::{discovery_url, read_https_url};
use super::settings::Settings;
use super::value::keywords;

const CHAIN: &str = "auth_backends";
const API_CHAIN: &str = "http_dispatch.auth_backends";
const CACHED: &str = "auth_cache.cached_backend";

/// The settings of a backend are present exactly when a chain names it.
#[derive(Clone, Debug)]
pub(crate) struct Backends {
    /// Tried in order, until one accepts the login.
    pub(crate) chain: Vec<ChainLink>,
    /// The same for the API and the console.
    pub(crate) api_chain: Vec<ChainLink>,
    pub(crate) oauth: Option<OAuth>,
    pub(crate) ldap: Option<Ldap>,
    pub(crate) http: Option<HttpBackend>,
    pub(crate) cache: Cache,
}

/// One way to log in. Often one backend has both roles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ChainLink {
    /// Says who the client is.
    pub(crate) authn: Backend,
    /// Says what it may do.
    pub(crate) authz: Backend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Backend {
    pub(crate) kind: BackendKind,
    /// Whether it was named through the cache backend.
    pub(crate) is_cached: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BackendKind {
    Internal,
    /// The catalog's users, from this host only.
    InternalLoopback,
    OAuth,
    Ldap,
    Http,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Cache {
    pub(crate) ttl: Duration,
    pub(crate) keeps_refusals: bool,
}

/// A backend as a chain names it.
#[derive(Clone, Copy, PartialEq)]
enum Named {
    Internal,
    InternalLoopback,
    OAuth,
    Ldap,
    Http,
    Cache,
}

keywords!(Named {
    Internal = "internal" | "rabbit_auth_backend_internal",
    InternalLoopback = "internal_loopback" | "rabbit_auth_backend_internal_loopback",
    OAuth = "oauth2" | "oauth" | "rabbit_auth_backend_oauth2",
    Ldap = "ldap" | "rabbit_auth_backend_ldap",
    Http = "http" | "rabbit_auth_backend_http",
    Cache = "cache" | "rabbit_auth_backend_cache",
});

/// The backends for authentication and for authorisation.
type NamedLink = [Named; 2];

impl Backends {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let chain = read_chain(settings, CHAIN).unwrap_or_else(|| {
            settings.record_list(CHAIN, &[Named::Internal]);
            vec![[Named::Internal; 2]]
        });
        let api_chain = read_chain(settings, API_CHAIN).unwrap_or_else(|| chain.clone());

        let mut named = chain.iter().chain(&api_chain).flatten();
        let uses_cache = named.any(|&backend| backend == Named::Cache);
        let (cached, cache) = read_if(uses_cache, "auth_cache", settings, read_cache)
            .unwrap_or(([Named::Internal; 2], Cache::default()));
        let resolve = |chain: Vec<NamedLink>| -> Vec<ChainLink> {
            let link = |[authn, authz]: NamedLink| ChainLink {
                authn: authn.resolve(cached[0]),
                authz: authz.resolve(cached[1]),
            };
            chain.into_iter().map(link).collect()
        };
        let chain = resolve(chain);
        let api_chain = resolve(api_chain);

        let uses = |kind| {
            let mut links = chain.iter().chain(&api_chain);
            links.any(|link| link.authn.kind == kind || link.authz.kind == kind)
        };
        Self {
            oauth: read_if(
                uses(BackendKind::OAuth),
                "auth_oauth2",
                settings,
                OAuth::read,
            ),
            ldap: read_if(uses(BackendKind::Ldap), "auth_ldap", settings, Ldap::read),
            http: read_if(
                uses(BackendKind::Http),
                "auth_http",
                settings,
                HttpBackend::read,
            ),
            cache,
            chain,
            api_chain,
        }
    }

    /// Whether any backend other than the catalog is in use.
    pub(crate) fn has_external(&self) -> bool {
        self.oauth.is_some() || self.ldap.is_some() || self.http.is_some()
    }
}

impl Backend {
    pub(crate) fn is_internal(self) -> bool {
        matches!(
            self.kind,
            BackendKind::Internal | BackendKind::InternalLoopback
        )
    }
}

impl BackendKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Internal => "internal",
            Self::InternalLoopback => "internal_loopback",
            Self::OAuth => "oauth2",
            Self::Ldap => "ldap",
            Self::Http => "http",
        }
    }
}

impl Named {
    /// `cached` is the backend behind the cache.
    fn resolve(self, cached: Named) -> Backend {
        let is_cached = self == Self::Cache;
        let kind = match if is_cached { cached } else { self } {
            // A cache behind the cache has been reported as an error.
            Self::Internal | Self::Cache => BackendKind::Internal,
            Self::InternalLoopback => BackendKind::InternalLoopback,
            Self::OAuth => BackendKind::OAuth,
            Self::Ldap => BackendKind::Ldap,
            Self::Http => BackendKind::Http,
        };
        Backend { kind, is_cached }
    }
}

/// Reads the keys under `family` if their backend `is_used`, and otherwise passes over them.
fn read_if<T>(
    is_used: bool,
    family: &str,
    settings: &mut Settings,
    read: fn(&mut Settings) -> T,
) -> Option<T> {
    if !is_used {
        settings.ignore_under(family, "auth_backends does not name that backend");
    }
    is_used.then(|| read(settings))
}

/// `None` if nothing is written.
fn read_chain(settings: &mut Settings, key: &str) -> Option<Vec<NamedLink>> {
    let labels = settings.first_labels(key);
    let links = labels
        .iter()
        .filter_map(|label| read_link(settings, &format!("{key}.{label}")));
    let links: Vec<_> = links.collect();
    (!links.is_empty()).then_some(links)
}

/// Reads `KEY`, `KEY.authn` and `KEY.authz`. As in RabbitMQ, a role that is left out goes to the
/// backend that has the other.
fn read_link(settings: &mut Settings, key: &str) -> Option<NamedLink> {
    let both = settings.optional(key);
    let authn = settings.optional(&format!("{key}.authn")).or(both);
    let authz = settings.optional(&format!("{key}.authz")).or(both);
    Some([authn.or(authz)?, authz.or(authn)?])
}

fn read_cache(settings: &mut Settings) -> (NamedLink, Cache) {
    let cached = read_link(settings, CACHED).unwrap_or([Named::Internal; 2]);
    if cached.contains(&Named::Cache) {
        settings.fail(CACHED, format!("{CACHED} must name another backend"));
    }
    let cache = Cache {
        ttl: Duration::from_millis(settings.get("auth_cache.cache_ttl", 15_000_u32).into()),
        keeps_refusals: settings.get("auth_cache.cache_refusals", false),
    };
    (cached, cache)
}
