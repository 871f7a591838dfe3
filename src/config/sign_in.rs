//! How people sign in to the console with OAuth 2, and whether passwords are taken over HTTP.

use url::Url;

use super::Secret;
use super::backends::{BackendKind, Backends, OAuth, discovery_url, read_https_url};
use super::settings::{Settings, bare, unescape};
use super::value::{Word, keywords};

const ENABLED: &str = "management.oauth_enabled";
const SERVERS: &str = "management.oauth_resource_servers";
const NO_PASSWORDS: &str = "management.disable_basic_auth";

#[derive(Clone, Debug)]
pub(crate) struct SignIn {
    /// One for each button of the login page. Empty unless OAuth 2 is enabled for the console.
    pub(crate) clients: Vec<OAuthClient>,
    /// Whether the API takes HTTP Basic credentials.
    pub(crate) api_takes_passwords: bool,
    pub(crate) console_takes_passwords: bool,
}

/// The console, as a client of the provider of one resource server.
#[derive(Clone, Debug)]
pub(crate) struct OAuthClient {
    /// An index into [`OAuth::resource_servers`].
    pub(crate) resource_server: usize,
    pub(crate) label: String,
    pub(crate) flow: Flow,
}

#[derive(Clone, Debug)]
pub(crate) enum Flow {
    /// The console sends the browser to the provider, and exchanges the code that it brings back.
    AuthorizationCode(CodeFlow),
    /// The portal at this URL has the browser post a token to the console.
    ProviderInitiated(Url),
}

#[derive(Clone, Debug)]
pub(crate) struct CodeFlow {
    /// Where to discover the endpoints, if not at the provider's own issuer.
    pub(crate) discovery_url: Option<Url>,
    pub(crate) client_id: String,
    pub(crate) client_secret: Option<Secret>,
    pub(crate) scopes: String,
    pub(crate) authorization_parameters: Vec<(String, String)>,
    pub(crate) token_parameters: Vec<(String, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Initiator {
    Console,
    Provider,
}

keywords!(Initiator { Console = "sp_initiated", Provider = "idp_initiated" });

/// The `oauth_*` keys at one level. Those of a resource server fall back to those at the root.
#[derive(Clone, Default)]
struct ClientKeys {
    client_id: Option<String>,
    client_secret: Option<Secret>,
    scopes: Option<String>,
    initiator: Option<Initiator>,
    provider_url: Option<Url>,
    metadata_url: Option<Url>,
    authorization_parameters: Option<Vec<(String, String)>>,
    token_parameters: Option<Vec<(String, String)>>,
}

impl SignIn {
    pub(super) fn read(settings: &mut Settings, backends: &Backends) -> Self {
        let mut links = backends.api_chain.iter();
        let takes_tokens = links.any(|link| link.authn.kind == BackendKind::OAuth);
        let oauth = backends.oauth.as_ref().filter(|_| takes_tokens);
        let is_enabled = settings.get(ENABLED, false);
        let api_takes_passwords = !settings.get(NO_PASSWORDS, false);
        for (key, needs_oauth) in [(ENABLED, is_enabled), (NO_PASSWORDS, !api_takes_passwords)] {
            if needs_oauth && oauth.is_none() {
                settings.fail(key, format!("{key} needs oauth2 in auth_backends"));
            }
        }
        let Some(oauth) = oauth.filter(|_| is_enabled) else {
            settings.ignore_starting_with("management.oauth_", "management.oauth_enabled is off");
            return Self {
                clients: Vec::new(),
                api_takes_passwords,
                console_takes_passwords: api_takes_passwords,
            };
        };
        let hides_form = settings.get("management.oauth_disable_basic_auth", true);
        Self {
            clients: read_clients(settings, oauth),
            api_takes_passwords,
            console_takes_passwords: api_takes_passwords && !hides_form,
        }
    }

    /// Whether another site may post a token in order to sign a browser in.
    pub(crate) fn takes_posted_tokens(&self) -> bool {
        let mut flows = self.clients.iter().map(|client| &client.flow);
        flows.any(|flow| matches!(flow, Flow::ProviderInitiated(_)))
    }
}

/// Each resource server gets a button, unless it is disabled.
fn read_clients(settings: &mut Settings, oauth: &OAuth) -> Vec<OAuthClient> {
    let root = ClientKeys::read(settings, "management", &ClientKeys::default());
    let servers = oauth.resource_servers.iter();
    let mut buttons: Vec<_> = servers
        .map(|server| Some((server.id.clone(), root.clone())))
        .collect();
    for label in settings.group_labels(SERVERS) {
        let family = format!("{SERVERS}.{label}");
        let id = settings.optional_bare(&format!("{family}.id"));
        let id = id.unwrap_or_else(|| unescape(&label));
        let text = settings.optional_bare(&format!("{family}.label"));
        let keys = ClientKeys::read(settings, &family, &root);
        let is_disabled = settings.optional(&format!("{family}.disabled")) == Some(true);
        match oauth.resource_servers.iter().position(|it| it.id == id) {
            Some(index) => buttons[index] = (!is_disabled).then(|| (text.unwrap_or(id), keys)),
            None => settings.fail(&family, format!("{family} names no resource server")),
        }
    }

    let mut clients = Vec::new();
    for (resource_server, button) in buttons.into_iter().enumerate() {
        if let Some((label, keys)) = button
            && let Some(flow) = keys.into_flow()
        {
            clients.push(OAuthClient {
                resource_server,
                label,
                flow,
            });
        }
    }
    if clients.is_empty() {
        let text = format!(
            "{ENABLED} needs management.oauth_client_id, or for idp_initiated \
             management.oauth_provider_url"
        );
        settings.fail(ENABLED, text);
    }
    clients
}

impl ClientKeys {
    fn read(settings: &mut Settings, family: &str, defaults: &Self) -> Self {
        let key = |name: &str| format!("{family}.oauth_{name}");
        if let Some(Word(kind)) = settings.optional(&key("response_type"))
            && kind != "code"
        {
            let text = format!("{} must be code", key("response_type"));
            settings.fail(&key("response_type"), text);
        }
        let mut parameters = |name: &str| {
            let pairs = settings.labelled::<String>(&key(name))?.into_iter();
            Some(Vec::from_iter(
                pairs.map(|(name, value)| (name, bare(&value).to_owned())),
            ))
        };
        let defaults = defaults.clone();
        Self {
            authorization_parameters: parameters("authorization_endpoint_params")
                .or(defaults.authorization_parameters),
            token_parameters: parameters("token_endpoint_params").or(defaults.token_parameters),
            client_id: settings
                .optional_bare(&key("client_id"))
                .or(defaults.client_id),
            client_secret: settings
                .optional(&key("client_secret"))
                .or(defaults.client_secret),
            scopes: settings.optional_bare(&key("scopes")).or(defaults.scopes),
            initiator: settings
                .optional(&key("initiated_logon_type"))
                .or(defaults.initiator),
            metadata_url: read_https_url(settings, &key("metadata_url")).or(defaults.metadata_url),
            provider_url: settings
                .optional(&key("provider_url"))
                .or(defaults.provider_url),
        }
    }

    /// `None` if a key that the flow needs is missing.
    fn into_flow(self) -> Option<Flow> {
        if self.initiator == Some(Initiator::Provider) {
            return self.provider_url.map(Flow::ProviderInitiated);
        }
        let of_provider = self.provider_url.map(|url| discovery_url(url, None, None));
        Some(Flow::AuthorizationCode(CodeFlow {
            discovery_url: self.metadata_url.or(of_provider),
            client_id: self.client_id?,
            client_secret: self.client_secret,
            scopes: self.scopes.unwrap_or_else(|| "openid profile".to_owned()),
            authorization_parameters: self.authorization_parameters.unwrap_or_default(),
            token_parameters: self.token_parameters.unwrap_or_default(),
        }))
    }
}
