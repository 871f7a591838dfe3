//! The settings of the OAuth 2 backend: the audiences that the broker answers to, and who signs
//! their tokens.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jsonwebtoken::Algorithm;
use url::Url;

use crate::config::settings::{Settings, bare, unescape};
use crate::config::value::Value;
use crate::config::{ClientTls, Secret};

const ROOT: &str = "auth_oauth2";
const PROVIDERS: &str = "auth_oauth2.oauth_providers";
const RESOURCE_SERVERS: &str = "auth_oauth2.resource_servers";

#[derive(Clone, Debug)]
pub(crate) struct OAuth {
    /// Never empty. The first is the one for a token that need not name an audience.
    pub(crate) resource_servers: Vec<ResourceServer>,
    pub(crate) providers: Vec<Provider>,
    pub(crate) verifies_audience: bool,
}

/// An audience, and how the claims of its tokens are read.
#[derive(Clone, Debug, Default)]
pub(crate) struct ResourceServer {
    pub(crate) id: String,
    /// An index into [`OAuth::providers`].
    pub(crate) provider: usize,
    pub(crate) scope_prefix: String,
    /// The claims with further scopes. `a.b` is a nested claim.
    pub(crate) additional_scope_claims: Vec<String>,
    /// The first of these that a token has names its user.
    pub(crate) username_claims: Vec<String>,
    pub(crate) scope_aliases: BTreeMap<String, Vec<String>>,
    /// The `type` of the entries of `authorization_details` that are meant for the broker.
    pub(crate) authorization_type: Option<String>,
}

/// An issuer of tokens. Every URL is HTTPS. An endpoint that is not set comes from discovery.
#[derive(Clone, Debug)]
pub(crate) struct Provider {
    pub(crate) discovery_url: Option<Url>,
    /// The values that `iss` may have, besides the one that discovery gives. If there are none,
    /// the signing keys alone stand for the issuer.
    pub(crate) issuers: Vec<String>,
    pub(crate) jwks_url: Option<Url>,
    pub(crate) authorization_url: Option<Url>,
    pub(crate) token_url: Option<Url>,
    pub(crate) end_session_url: Option<Url>,
    /// By key id.
    pub(crate) signing_keys: Vec<(String, KeySource)>,
    /// The key for a token that names none.
    pub(crate) default_key: String,
    /// If it is empty, a key serves every algorithm of its kind.
    pub(crate) algorithms: Vec<Algorithm>,
    pub(crate) tls: ClientTls,
}

/// Either holds a PEM public key, a PEM certificate or a JSON web key.
#[derive(Clone, Debug)]
pub(crate) enum KeySource {
    File(PathBuf),
    Text(Secret),
}

impl OAuth {
    pub(super) fn read(settings: &mut Settings) -> Self {
        // The provider at the root has no name, and comes first.
        let mut provider_names = vec![String::new()];
        let mut providers = vec![Provider::read(settings, ROOT)];
        for label in settings.group_labels(PROVIDERS) {
            providers.push(Provider::read(settings, &format!("{PROVIDERS}.{label}")));
            provider_names.push(unescape(&label));
        }
        let resource_servers = read_resource_servers(settings, &provider_names);
        if resource_servers.is_empty() {
            let text = format!("the OAuth 2 backend needs {ROOT}.resource_server_id");
            settings.fail(ROOT, text);
        }
        for server in &resource_servers {
            if !providers[server.provider].has_keys() {
                let text = format!(
                    "no token for '{}' could be verified: set {ROOT}.issuer, {ROOT}.jwks_uri or \
                     {ROOT}.signing_keys.*",
                    server.id
                );
                settings.fail(ROOT, text);
            }
        }
        Self {
            resource_servers,
            providers,
            verifies_audience: settings.get("auth_oauth2.verify_aud", true),
        }
    }
}

/// The settings at the root describe one resource server, and are the defaults of the others.
fn read_resource_servers(settings: &mut Settings, providers: &[String]) -> Vec<ResourceServer> {
    let mut root = ResourceServer {
        username_claims: vec!["sub".to_owned(), "client_id".to_owned()],
        ..ResourceServer::default()
    };
    root.read_claim_rules(settings, ROOT);
    let default_provider = format!("{ROOT}.default_oauth_provider");
    root.provider = read_provider_index(settings, &default_provider, providers).unwrap_or(0);
    let root_prefix = read_prefix(settings, ROOT);
    let named = |id: String, prefix: Option<String>| ResourceServer {
        scope_prefix: prefix.unwrap_or_else(|| format!("{id}.")),
        id,
        ..root.clone()
    };

    let root_id = settings.optional_bare("auth_oauth2.resource_server_id");
    let mut servers = Vec::from_iter(root_id.map(|id| named(id, root_prefix.clone())));
    for label in settings.group_labels(RESOURCE_SERVERS) {
        let family = format!("{RESOURCE_SERVERS}.{label}");
        let id = settings.optional_bare(&format!("{family}.id"));
        let prefix = read_prefix(settings, &family).or_else(|| root_prefix.clone());
        let mut server = named(id.unwrap_or_else(|| unescape(&label)), prefix);
        server.read_claim_rules(settings, &family);
        let key = format!("{family}.oauth_provider_id");
        server.provider = read_provider_index(settings, &key, providers).unwrap_or(root.provider);
        servers.retain(|earlier| earlier.id != server.id);
        servers.push(server);
    }
    servers
}

fn read_prefix(settings: &mut Settings, family: &str) -> Option<String> {
    settings.optional_bare(&format!("{family}.scope_prefix"))
}

fn read_provider_index(settings: &mut Settings, key: &str, providers: &[String]) -> Option<usize> {
    let name = settings.optional_bare(key)?;
    let index = providers.iter().position(|provider| *provider == name);
    if index.is_none() {
        settings.fail(key, format!("{key} names no provider under {PROVIDERS}"));
    }
    index
}

impl ResourceServer {
    /// Replaces those of its rules that are written under `family`.
    fn read_claim_rules(&mut self, settings: &mut Settings, family: &str) {
        if let Some(claims) = settings.optional_bare(&format!("{family}.additional_scopes_key")) {
            self.additional_scope_claims = words(&claims);
        }
        let claims = read_names(settings, &format!("{family}.preferred_username_claims"));
        if !claims.is_empty() {
            self.username_claims = claims;
        }
        let aliases = read_aliases(settings, &format!("{family}.scope_aliases"));
        if !aliases.is_empty() {
            self.scope_aliases = aliases;
        }
        if let Some(kind) = settings.optional_bare(&format!("{family}.resource_server_type")) {
            self.authorization_type = Some(kind);
        }
    }
}

/// An alias is `KEY.ALIAS = SCOPES`, or the pair `KEY.N.alias` and `KEY.N.scope`.
fn read_aliases(settings: &mut Settings, key: &str) -> BTreeMap<String, Vec<String>> {
    let mut aliases = BTreeMap::new();
    for label in settings.group_labels(key) {
        let alias_key = format!("{key}.{label}.alias");
        let alias = settings.optional_bare(&alias_key);
        match (
            alias,
            settings.optional_bare(&format!("{key}.{label}.scope")),
        ) {
            (Some(alias), Some(scopes)) => _ = aliases.insert(alias, words(&scopes)),
            (None, None) => {}
            _ => settings.fail(key, format!("{key}.{label} needs both .alias and .scope")),
        }
    }
    for (alias, scopes) in settings.labelled::<String>(key).unwrap_or_default() {
        aliases.insert(alias, words(bare(&scopes)));
    }
    aliases
}

impl Provider {
    fn read(settings: &mut Settings, family: &str) -> Self {
        let key = |name: &str| format!("{family}.{name}");
        settings.rename(&key("jwks_url"), &key("jwks_uri"));
        settings.rename(&key("https.peer_verification"), &key("https.verify"));

        let issuer = read_https_url(settings, &key("issuer"));
        let mut issuers = read_names(settings, &key("accepted_issuers"));
        issuers.extend(issuer.as_ref().map(Url::to_string));
        if issuers.is_empty() && settings.has(&key("jwks_uri")) {
            let text = format!(
                "a token's iss is not checked: set {} if these keys also sign for other issuers",
                key("accepted_issuers.1")
            );
            settings.warn(&key("jwks_uri"), text);
        }
        let path = settings.optional_bare(&key("discovery_endpoint_path"));
        let parameters = settings.labelled::<String>(&key("discovery_endpoint_params"));
        let discovery_url = issuer.map(|issuer| discovery_url(issuer, path, parameters));

        let files = settings.labelled(&key("signing_keys")).unwrap_or_default();
        let texts = settings.labelled(&key("inline_signing_keys"));
        let files = files
            .into_iter()
            .map(|(id, file)| (id, KeySource::File(file)));
        let texts = texts.into_iter().flatten();
        let texts = texts.map(|(id, text)| (id, KeySource::Text(text)));
        let default_key = settings.optional_bare(&key("default_key"));
        Self {
            discovery_url,
            issuers,
            jwks_url: read_https_url(settings, &key("jwks_uri")),
            authorization_url: read_https_url(settings, &key("authorization_endpoint")),
            token_url: read_https_url(settings, &key("token_endpoint")),
            end_session_url: read_https_url(settings, &key("end_session_endpoint")),
            signing_keys: files.chain(texts).collect(),
            default_key: default_key.unwrap_or_else(|| "default".to_owned()),
            algorithms: settings.list(&key("algorithms"), Vec::new()),
            tls: ClientTls::read(settings, &key("https")),
        }
    }

    fn has_keys(&self) -> bool {
        !self.signing_keys.is_empty() || self.fetches_keys()
    }

    pub(crate) fn fetches_keys(&self) -> bool {
        self.jwks_url.is_some() || self.discovery_url.is_some()
    }
}

pub(in crate::config) fn discovery_url(
    mut url: Url,
    path: Option<String>,
    parameters: Option<Vec<(String, String)>>,
) -> Url {
    let path = path
        .as_deref()
        .unwrap_or(".well-known/openid-configuration");
    let issuer_path = url.path().trim_end_matches('/');
    url.set_path(&format!("{issuer_path}/{}", path.trim_start_matches('/')));
    for (name, value) in parameters.into_iter().flatten() {
        url.query_pairs_mut().append_pair(&name, bare(&value));
    }
    url
}

pub(in crate::config) fn read_https_url(settings: &mut Settings, key: &str) -> Option<Url> {
    let url = settings.optional::<Url>(key)?;
    if url.scheme() != "https" {
        settings.fail(key, format!("{key} must start with https://"));
    }
    Some(url)
}

fn read_names(settings: &mut Settings, key: &str) -> Vec<String> {
    let names = settings.list::<String>(key, Vec::new());
    names.iter().map(|name| bare(name).to_owned()).collect()
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

impl Value for Algorithm {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse().map_err(|_| {
            "one of RS256, RS384, RS512, PS256, PS384, PS512, ES256, ES384, EdDSA, HS256, HS384 \
             and HS512"
                .to_owned()
        })
    }

    fn show(&self) -> String {
        format!("{self:?}")
    }
}
