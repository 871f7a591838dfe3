//! An issuer of tokens: its signing keys and its discovery document, fetched when they are needed.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use arc_swap::ArcSwapOption;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};
use url::Url;

use super::keys::{SigningKey, WebKey};
use super::token::Token;
use crate::auth::backends::Failure;
use crate::auth::backends::http_client::{HttpClient, HttpRequest, shown};
use crate::config;

/// For all that one login asks of the issuer.
const TIMEOUT: Duration = Duration::from_secs(5);
/// Anybody can present a token with a new key id, so fetches are at least this far apart.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// A login that finds the keys older than this waits for new ones, so that a withdrawn key fails.
const MAX_KEY_AGE: Duration = Duration::from_secs(300);
/// While the issuer cannot be reached, the old keys serve, and a login tries it again this often.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Provider {
    pub(super) settings: config::Provider,
    pub(super) client: HttpClient,
    configured_keys: HashMap<String, SigningKey>,
    fetched_keys: ArcSwapOption<FetchedKeys>,
    /// It is held during a fetch, so that the logins that wait share the next one.
    last_fetch: Mutex<Option<Fetch>>,
    metadata: ArcSwapOption<Metadata>,
}

struct FetchedKeys {
    by_id: Arc<HashMap<String, SigningKey>>,
    refresh_at: Instant,
}

#[derive(PartialEq)]
enum Signature {
    Valid,
    Invalid,
    UnknownKey,
}

struct Fetch {
    started_at: Instant,
    result: Result<(), Failure>,
}

/// What Lepus uses of an OpenID discovery document.
#[derive(Deserialize)]
pub(super) struct Metadata {
    issuer: Option<String>,
    jwks_uri: Option<String>,
    pub(super) authorization_endpoint: Option<String>,
    pub(super) token_endpoint: Option<String>,
    pub(super) end_session_endpoint: Option<String>,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<serde_json::Value>,
}

impl Provider {
    pub(super) fn load(settings: &config::Provider) -> anyhow::Result<Arc<Self>> {
        let mut configured_keys = HashMap::new();
        for (id, source) in &settings.signing_keys {
            configured_keys.insert(id.clone(), SigningKey::load(id, source)?);
        }
        Ok(Arc::new(Self {
            settings: settings.clone(),
            client: HttpClient::new(&settings.tls, TIMEOUT, TIMEOUT)?,
            configured_keys,
            fetched_keys: ArcSwapOption::empty(),
            last_fetch: Mutex::default(),
            metadata: ArcSwapOption::empty(),
        }))
    }

    pub(super) async fn verify_signature(&self, token: &Token<'_>) -> Result<(), Failure> {
        let algorithms = &self.settings.algorithms;
        if !algorithms.is_empty() && !algorithms.contains(&token.header.alg) {
            return Err(Failure::refused(
                "the token's algorithm is not among the allowed ones",
            ));
        }
        let id = token
            .header
            .kid
            .as_ref()
            .unwrap_or(&self.settings.default_key);
        self.refresh_keys_if_old().await;
        let mut signature = self.check_signature(id, token);
        if signature == Signature::UnknownKey && self.settings.fetches_keys() {
            self.fetch_keys_in_time().await?;
            signature = self.check_signature(id, token);
        }
        match signature {
            Signature::Valid => Ok(()),
            Signature::Invalid => Err(Failure::refused("the token's signature is wrong")),
            Signature::UnknownKey => Err(Failure::refused("the token's signing key is unknown")),
        }
    }

    /// A provider that is reached under an internal name issues tokens under its public one, which
    /// its discovery document has.
    pub(super) async fn verify_issuer(&self, token: &Token<'_>) -> Result<(), Failure> {
        let accepted = &self.settings.issuers;
        let claimed = token.text("iss").unwrap_or_default();
        let is_claimed =
            |issuer: &String| issuer.trim_end_matches('/') == claimed.trim_end_matches('/');
        if accepted.is_empty() || accepted.iter().any(is_claimed) {
            return Ok(());
        }
        if self.settings.discovery_url.is_some()
            && self
                .metadata()
                .await?
                .issuer
                .as_ref()
                .is_some_and(is_claimed)
        {
            return Ok(());
        }
        Err(Failure::Refused(format!(
            "the token's iss is '{claimed:.200}', which is not the issuer or one of accepted_issuers"
        )))
    }

    pub(super) async fn metadata(&self) -> anyhow::Result<Arc<Metadata>> {
        if let Some(metadata) = self.metadata.load_full() {
            return Ok(metadata);
        }
        let url = self.settings.discovery_url.as_ref();
        let metadata = Arc::new(self.get(url.context("no issuer is set")?).await?);
        self.metadata.store(Some(Arc::clone(&metadata)));
        Ok(metadata)
    }

    pub(super) async fn get<T: DeserializeOwned>(&self, url: &Url) -> anyhow::Result<T> {
        let request = HttpRequest {
            url: require_https(url)?,
            form: None,
            headers: &[],
            is_repeatable: true,
        };
        let response = self.client.send(request).await?;
        if !response.status.is_success() {
            bail!("{} answered with status {}", shown(url), response.status);
        }
        serde_json::from_slice(&response.body).with_context(|| shown(url))
    }

    fn check_signature(&self, id: &str, token: &Token) -> Signature {
        let fetched = self.fetched_keys.load();
        let key = self.configured_keys.get(id);
        match key.or_else(|| fetched.as_ref()?.by_id.get(id)) {
            Some(key) if key.has_signed(token) => Signature::Valid,
            Some(_) => Signature::Invalid,
            None => Signature::UnknownKey,
        }
    }

    async fn refresh_keys_if_old(&self) {
        let fetched = self.fetched_keys.load_full();
        let Some(old) = fetched.filter(|keys| keys.refresh_at <= Instant::now()) else {
            return;
        };
        if let Err(failure) = self.fetch_keys_in_time().await {
            tracing::warn!(reason = ?failure.to_string(), "keeping the issuer's old keys");
            let kept = Arc::new(FetchedKeys {
                by_id: old.by_id.clone(),
                refresh_at: Instant::now() + RETRY_INTERVAL,
            });
            // Another login may have fetched new keys meanwhile.
            self.fetched_keys.compare_and_swap(&Some(old), Some(kept));
        }
    }

    async fn fetch_keys_in_time(&self) -> Result<(), Failure> {
        let fetched = timeout(TIMEOUT, self.fetch_keys_anew()).await;
        fetched.context("the issuer's keys have not come in time")?
    }

    /// Returns the result of a fetch that has started after this call.
    async fn fetch_keys_anew(&self) -> Result<(), Failure> {
        let asked_at = Instant::now();
        let mut last_fetch = self.last_fetch.lock().await;
        match &*last_fetch {
            Some(fetch) if fetch.started_at > asked_at => return fetch.result.clone(),
            Some(fetch) => sleep_until(fetch.started_at + FETCH_INTERVAL).await,
            None => {}
        }
        // If this login times out and drops the fetch, those that wait behind it fail with it.
        let fetch = last_fetch.insert(Fetch {
            started_at: Instant::now(),
            result: Err(Failure::Unavailable(
                "the issuer does not answer".to_owned(),
            )),
        });
        fetch.result = self.fetch_keys().await.map_err(Failure::from);
        if fetch.result.is_err() {
            // The keys may have moved.
            self.metadata.store(None);
        }
        fetch.result.clone()
    }

    /// The fetched set replaces the one before. A key that cannot be used is left out of it.
    async fn fetch_keys(&self) -> anyhow::Result<()> {
        let url = match &self.settings.jwks_url {
            Some(url) => url.clone(),
            None => endpoint("jwks_uri", &self.metadata().await?.jwks_uri)?,
        };
        let KeySet { keys } = self.get(&url).await?;
        let keys = keys
            .into_iter()
            .filter_map(|key| WebKey::deserialize(key).ok());
        // A secret that is published proves nothing.
        let public = keys.filter(|key| !key.is_shared_secret());
        let by_id = public.filter_map(|key| {
            let id = key
                .kid
                .clone()
                .unwrap_or_else(|| self.settings.default_key.clone());
            Some((id, key.into_key().ok()?))
        });
        self.fetched_keys.store(Some(Arc::new(FetchedKeys {
            by_id: Arc::new(by_id.collect()),
            refresh_at: Instant::now() + MAX_KEY_AGE,
        })));
        Ok(())
    }
}

/// The URL that a discovery document has under `name`.
pub(super) fn endpoint(name: &str, value: &Option<String>) -> anyhow::Result<Url> {
    let missing = || format!("the issuer's discovery document has no valid {name}");
    let url = value.as_ref().and_then(|text| Url::parse(text).ok());
    require_https(&url.with_context(missing)?).cloned()
}

fn require_https(url: &Url) -> anyhow::Result<&Url> {
    if url.scheme() != "https" {
        bail!("{} is not HTTPS", shown(url));
    }
    Ok(url)
}
