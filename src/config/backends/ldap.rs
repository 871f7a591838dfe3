//! The settings of the LDAP backend.

use std::time::Duration;

use super::ldap_query::{LdapQuery, TagQueries, Written};
use crate::config::settings::{Settings, bare};
use crate::config::value::keywords;
use crate::config::{ClientTls, Secret};

const SERVERS: &str = "auth_ldap.servers";
const TIMEOUT: &str = "auth_ldap.timeout";
const POOL_SIZE: &str = "auth_ldap.connection_pool_size";
const LOOKUP_ATTRIBUTE: &str = "auth_ldap.dn_lookup_attribute";
const LOOKUP_BASE: &str = "auth_ldap.dn_lookup_base";
/// It leaves a client time to be let in by a later link of the chain.
const DEFAULT_TIMEOUT_MS: u64 = 5_000;

/// A pattern may have variables such as `${username}`.
#[derive(Clone, Debug)]
pub(crate) struct Ldap {
    /// Host names or addresses, tried in order.
    pub(crate) servers: Vec<String>,
    pub(crate) port: u16,
    pub(crate) security: LdapSecurity,
    pub(crate) tls: ClientTls,
    /// For a whole login or check.
    pub(crate) timeout: Duration,
    pub(crate) pool_size: usize,
    /// `None` keeps an unused connection for ever.
    pub(crate) idle_timeout: Option<Duration>,
    /// Gives the user's DN or, with `dn_lookup`, the value to search for.
    pub(crate) user_dn_pattern: String,
    /// Gives the name to bind with, if that is not the DN.
    pub(crate) user_bind_pattern: Option<String>,
    pub(crate) dn_lookup: Option<DnLookup>,
    pub(crate) group_lookup_base: Option<String>,
    /// The account for the queries about vhosts and resources, and for logins without a password.
    pub(crate) other_bind: LdapBind,
    pub(crate) vhost_query: LdapQuery,
    pub(crate) resource_query: LdapQuery,
    pub(crate) topic_query: LdapQuery,
    pub(crate) tag_queries: Vec<(String, LdapQuery)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LdapSecurity {
    Plain,
    Tls,
    StartTls,
}

/// How a user's DN is searched for.
#[derive(Clone, Debug)]
pub(crate) struct DnLookup {
    pub(crate) attribute: String,
    pub(crate) base: String,
    pub(crate) bind: LdapBind,
}

#[derive(Clone, Debug)]
pub(crate) enum LdapBind {
    /// With the name and password of the user who logs in.
    AsUser,
    Anonymous,
    Account {
        dn: String,
        password: Secret,
    },
}

impl Ldap {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let servers = settings.list::<String>(SERVERS, Vec::new());
        if servers.is_empty() {
            settings.fail(SERVERS, format!("the LDAP backend needs {SERVERS}.1"));
        } else if servers.iter().any(|server| !is_host(bare(server))) {
            let text = format!(
                "each of {SERVERS}.* must be one host name or address, and not a URL. \
                 The port is auth_ldap.port"
            );
            settings.fail(SERVERS, text);
        }
        let pool_size = settings.get(POOL_SIZE, 64_u16);
        settings.require_within(POOL_SIZE, pool_size.into(), 1..=1024);
        let idle_timeout_ms = if settings.has("auth_ldap.idle_timeout") {
            settings.limit("auth_ldap.idle_timeout")
        } else {
            Some(300_000)
        };
        let user_dn_pattern = read_text(settings, "auth_ldap.user_dn_pattern");
        let lookup_base = read_text(settings, LOOKUP_BASE);
        let tags = settings.optional::<Written<TagQueries>>("auth_ldap.queries.tags");
        let ldap = Self {
            servers: servers.iter().map(|host| bare(host).to_owned()).collect(),
            port: settings.get("auth_ldap.port", 389),
            security: read_security(settings),
            tls: ClientTls::read(settings, "auth_ldap.ssl_options"),
            timeout: read_timeout(settings),
            pool_size: pool_size.into(),
            idle_timeout: idle_timeout_ms.map(Duration::from_millis),
            user_dn_pattern: user_dn_pattern.unwrap_or_else(|| "${username}".to_owned()),
            user_bind_pattern: read_text(settings, "auth_ldap.user_bind_pattern"),
            dn_lookup: read_dn_lookup(settings, lookup_base.clone()),
            group_lookup_base: read_text(settings, "auth_ldap.group_lookup_base").or(lookup_base),
            other_bind: read_bind(settings, "auth_ldap.other_bind"),
            vhost_query: read_query(settings, "auth_ldap.queries.vhost_access"),
            resource_query: read_query(settings, "auth_ldap.queries.resource_access"),
            topic_query: read_query(settings, "auth_ldap.queries.topic_access"),
            tag_queries: tags.map(|tags| tags.value.0).unwrap_or_default(),
        };
        if ldap.group_lookup_base.is_none() && ldap.queries().any(LdapQuery::has_nested_group) {
            let text = "in_group_nested needs auth_ldap.group_lookup_base";
            settings.fail("auth_ldap.queries", text.to_owned());
        }
        ldap
    }

    fn queries(&self) -> impl Iterator<Item = &LdapQuery> {
        let tags = self.tag_queries.iter().map(|(_, query)| query);
        tags.chain([&self.vhost_query, &self.resource_query, &self.topic_query])
    }
}

fn is_host(text: &str) -> bool {
    text.parse::<std::net::IpAddr>().is_ok() || !text.contains(['/', ':', ',', ' '])
}

/// A pattern, a DN or an attribute. None can start with a quote, and `none` stands for no value.
fn read_text(settings: &mut Settings, key: &str) -> Option<String> {
    if settings.take_word(key, "none") {
        return None;
    }
    let text = settings.optional_bare(key)?;
    if let Err(expected) = super::ldap_query::check_variables(&text) {
        settings.fail(key, format!("{key} must have {expected}"));
    }
    Some(text)
}

fn read_security(settings: &mut Settings) -> LdapSecurity {
    let uses_tls = settings.get("auth_ldap.use_ssl", false);
    let uses_start_tls = settings.get("auth_ldap.use_starttls", false);
    if uses_tls && uses_start_tls {
        let text = "auth_ldap.use_starttls has no effect beside auth_ldap.use_ssl";
        settings.warn("auth_ldap.use_starttls", text.to_owned());
    }
    match (uses_tls, uses_start_tls) {
        (true, _) => LdapSecurity::Tls,
        (false, true) => LdapSecurity::StartTls,
        (false, false) => LdapSecurity::Plain,
    }
}

fn read_timeout(settings: &mut Settings) -> Duration {
    if settings.take_word(TIMEOUT, "infinity") {
        let text = format!("{TIMEOUT} is {DEFAULT_TIMEOUT_MS}, as no login may wait for ever");
        settings.warn(TIMEOUT, text);
    }
    settings.duration(TIMEOUT, DEFAULT_TIMEOUT_MS)
}

fn read_dn_lookup(settings: &mut Settings, base: Option<String>) -> Option<DnLookup> {
    let bind = read_bind(settings, "auth_ldap.dn_lookup_bind");
    let attribute = read_text(settings, LOOKUP_ATTRIBUTE)?;
    if base.is_none() {
        let text = format!("{LOOKUP_ATTRIBUTE} needs {LOOKUP_BASE}");
        settings.fail(LOOKUP_ATTRIBUTE, text);
    }
    Some(DnLookup {
        attribute,
        base: base?,
        bind,
    })
}

fn read_bind(settings: &mut Settings, key: &str) -> LdapBind {
    enum Word {
        AsUser,
        Anonymous,
    }
    keywords!(Word { AsUser = "as_user", Anonymous = "anon" });

    let word = settings.optional(key);
    let dn = settings.optional_bare(&format!("{key}.user_dn"));
    let password = settings.optional::<Secret>(&format!("{key}.password"));
    match (dn, password, word) {
        (Some(dn), Some(password), _) => {
            settings.refuse_encrypted(&format!("{key}.password"), password.expose());
            LdapBind::Account { dn, password }
        }
        (None, None, Some(Word::Anonymous)) => LdapBind::Anonymous,
        (None, None, _) => LdapBind::AsUser,
        _ => {
            settings.fail(
                key,
                format!("{key} needs both {key}.user_dn and {key}.password"),
            );
            LdapBind::AsUser
        }
    }
}

fn read_query(settings: &mut Settings, key: &str) -> LdapQuery {
    let written = settings.optional::<Written<LdapQuery>>(key);
    written.map_or(LdapQuery::Constant(true), |written| written.value)
}
