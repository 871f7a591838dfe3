//! The provider's side of a sign-in to the console: the authorization code flow, with PKCE.

use std::sync::Arc;

use anyhow::{Context, bail};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hyper::header::ORIGIN;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use url::{Url, form_urlencoded};

use super::provider::{Metadata, Provider, endpoint};
use crate::auth::backends::Backends;
use crate::auth::backends::http_client::{HttpRequest, shown};
use crate::config::CodeFlow;

/// One sign-in, from the redirect to the provider until the browser comes back.
#[derive(Clone)]
pub(crate) struct Authorization {
    pub(crate) redirect_uri: String,
    /// Comes back with the code, and shows that this browser has asked for it.
    pub(crate) state: String,
    /// Only whoever knows this can exchange the code.
    pub(crate) verifier: String,
}

/// What is exchanged for tokens.
pub(crate) enum Grant {
    Code(String, Authorization),
    RefreshToken(String),
}

/// It has no `Debug`, so that no token can end up in a log.
#[derive(Deserialize)]
pub(crate) struct Tokens {
    pub(crate) access_token: String,
    pub(crate) refresh_token: Option<String>,
    pub(crate) id_token: Option<String>,
}

/// The console as a client of one resource server's provider.
pub(crate) struct CodeFlowClient<'a> {
    flow: &'a CodeFlow,
    provider: &'a Provider,
}

impl Backends {
    /// `resource_server` and `flow` must come from the console's settings.
    pub(crate) fn code_flow_client<'a>(
        &'a self,
        resource_server: usize,
        flow: &'a CodeFlow,
    ) -> CodeFlowClient<'a> {
        let oauth = self
            .oauth
            .as_ref()
            .expect("the console has clients only with this backend");
        let server = &oauth.resource_servers[resource_server];
        CodeFlowClient {
            flow,
            provider: &oauth.providers[server.provider],
        }
    }
}

impl CodeFlowClient<'_> {
    /// Where to send the browser.
    pub(crate) async fn authorization_url(&self, request: &Authorization) -> anyhow::Result<Url> {
        let mut url = match &self.provider.settings.authorization_url {
            Some(url) => url.clone(),
            None => endpoint(
                "authorization_endpoint",
                &self.metadata().await?.authorization_endpoint,
            )?,
        };
        let challenge = BASE64_URL_SAFE_NO_PAD.encode(Sha256::digest(&request.verifier));
        url.query_pairs_mut()
            .append_pair("response_type", "code")
            .append_pair("client_id", &self.flow.client_id)
            .append_pair("redirect_uri", &request.redirect_uri)
            .append_pair("scope", &self.flow.scopes)
            .append_pair("state", &request.state)
            .append_pair("code_challenge", &challenge)
            .append_pair("code_challenge_method", "S256")
            .extend_pairs(&self.flow.authorization_parameters);
        Ok(url)
    }

    /// `origin` is the console's, as the browser knows it.
    pub(crate) async fn exchange(&self, grant: &Grant, origin: &str) -> anyhow::Result<Tokens> {
        let url = match &self.provider.settings.token_url {
            Some(url) => url.clone(),
            None => endpoint("token_endpoint", &self.metadata().await?.token_endpoint)?,
        };
        // RabbitMQ's console makes this request from the browser. Some providers give tokens to a
        // client that was registered for that only if the request has an origin.
        let origin = self
            .flow
            .client_secret
            .is_none()
            .then_some((ORIGIN, origin));
        let request = HttpRequest {
            url: &url,
            form: Some(self.token_form(grant).into()),
            headers: origin.as_slice(),
            is_repeatable: false,
        };
        let response = self.provider.client.send(request).await?;
        if !response.status.is_success() {
            let body: serde_json::Value =
                serde_json::from_slice(&response.body).unwrap_or_default();
            let error = body["error"].as_str().unwrap_or_default();
            bail!(
                "{} answered with status {} {error:.80}",
                shown(&url),
                response.status
            );
        }
        let tokens = serde_json::from_slice(&response.body).ok();
        tokens.with_context(|| format!("{} answered without an access token", shown(&url)))
    }

    /// Where to send the browser so that the provider ends its own session too, if it can.
    pub(crate) async fn end_session_url(
        &self,
        id_token: Option<&str>,
        back_to: &str,
    ) -> Option<Url> {
        let mut url = match &self.provider.settings.end_session_url {
            Some(url) => url.clone(),
            None => endpoint("", &self.metadata().await.ok()?.end_session_endpoint).ok()?,
        };
        url.query_pairs_mut()
            .append_pair("client_id", &self.flow.client_id)
            .append_pair("post_logout_redirect_uri", back_to)
            .extend_pairs(id_token.map(|token| ("id_token_hint", token)));
        Some(url)
    }

    fn token_form(&self, grant: &Grant) -> String {
        let mut form = form_urlencoded::Serializer::new(String::new());
        match grant {
            Grant::Code(code, request) => form
                .append_pair("grant_type", "authorization_code")
                .append_pair("code", code)
                .append_pair("redirect_uri", &request.redirect_uri)
                .append_pair("code_verifier", &request.verifier),
            Grant::RefreshToken(token) => form
                .append_pair("grant_type", "refresh_token")
                .append_pair("refresh_token", token),
        };
        let secret = self.flow.client_secret.as_ref();
        form.append_pair("client_id", &self.flow.client_id)
            .extend_pairs(secret.map(|secret| ("client_secret", secret.expose())))
            .extend_pairs(&self.flow.token_parameters)
            .finish()
    }

    /// The provider's own issuer comes first, as its keys are the ones that count.
    async fn metadata(&self) -> anyhow::Result<Arc<Metadata>> {
        match (
            &self.provider.settings.discovery_url,
            &self.flow.discovery_url,
        ) {
            (None, Some(url)) => Ok(Arc::new(self.provider.get(url).await?)),
            _ => self.provider.metadata().await,
        }
    }
}
