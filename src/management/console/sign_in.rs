//! Signs a browser in with OAuth 2. No token is ever given to the browser, which gets only the
//! cookie of a session.
//!
//! 1. [`START`] remembers the sign-in in a cookie, and redirects to the provider.
//! 2. The provider redirects to [`CALLBACK`] with a code, which is exchanged for tokens.
//!
//! A portal may instead have the browser post a token to [`POSTED_TOKEN`].

use std::sync::Arc;

use axum::body::Body;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use axum::response::{AppendHeaders, IntoResponse, Redirect, Response};
use subtle::ConstantTimeEq;
use url::{Url, form_urlencoded};

use super::form::Form;
use super::link::Link;
use super::routes::ROUTES;
use super::session::{Login, cookie_name, cookie_value, random_secret};
use super::{Console, MAX_LOGIN_BYTES, peer_of};
use crate::auth::backends::Backends;
use crate::auth::backends::oauth::{Authorization, Grant, Tokens};
use crate::auth::{LoginAttempt, Proof};
use crate::config::{CodeFlow, Flow};
use crate::management::http::server::Peer;
use crate::management::{Error, ManagementState, Result};

pub(super) const START: &str = "sign-in";
/// These two are RabbitMQ's paths, so a client that is registered with a provider stays valid.
pub(super) const CALLBACK: &str = "js/oidc-oauth/login-callback.html";
pub(crate) const POSTED_TOKEN: &str = "login";
/// How long the user may take at the provider.
const SIGN_IN_SECONDS: u32 = 900;

/// What a session needs in order to go back to the provider.
#[derive(Clone)]
pub(super) struct ProviderSession {
    client: Client,
    refresh_token: Option<String>,
    id_token: Option<String>,
}

#[derive(Clone)]
struct Client {
    resource_server: usize,
    flow: CodeFlow,
    /// The console's scheme, host and port, as the browser knows them.
    origin: String,
}

impl Console {
    /// The query has the `client`, by its position, and the page to go `to` afterwards.
    pub(super) async fn start_sign_in(&self, head: &Parts) -> Result<Response> {
        let query = Link::parse(START, head.uri.query().unwrap_or_default());
        let client = self.client(query.get("client"), head)?;
        let authorization = self.authorization(&client, random_secret()?, random_secret()?);
        let remembered = form_urlencoded::Serializer::new(String::new())
            .append_pair("client", query.get("client"))
            .append_pair("to", query.get("to"))
            .append_pair("state", &authorization.state)
            .append_pair("verifier", &authorization.verifier)
            .finish();
        let url = client.authorization_url(authorization, &self.state).await?;
        let cookie = self.sign_in_cookie(head, &remembered, SIGN_IN_SECONDS);
        Ok(([(header::SET_COOKIE, cookie)], Redirect::to(url.as_str())).into_response())
    }

    pub(super) async fn finish_sign_in(&self, head: &Parts) -> Result<Response> {
        let query = Link::parse(CALLBACK, head.uri.query().unwrap_or_default());
        let remembered = cookie_value(&head.headers, &sign_in_cookie_name(&head.headers));
        let remembered = Link::parse(CALLBACK, remembered.unwrap_or_default());
        let state = remembered.get("state");
        if state.is_empty() || !bool::from(state.as_bytes().ct_eq(query.get("state").as_bytes())) {
            return Err(Error::not_authorized(
                "This sign-in was not started here, or is too old. Try again",
            ));
        }
        if query.get("code").is_empty() {
            let error = query.get("error");
            return Err(Error::not_authorized(format!(
                "The provider has refused the sign-in ({error:.80})"
            )));
        }

        let client = self.client(remembered.get("client"), head)?;
        let verifier = remembered.get("verifier").to_owned();
        let authorization = self.authorization(&client, state.to_owned(), verifier);
        let grant = Grant::Code(query.get("code").to_owned(), authorization);
        let tokens = client.exchange(grant, &self.state).await?;
        let provider = ProviderSession {
            client,
            refresh_token: tokens.refresh_token,
            id_token: tokens.id_token,
        };
        let session = self
            .open_with_token(&tokens.access_token, Some(provider), head)
            .await?;
        let cookies = [session, self.sign_in_cookie(head, "", 0)];
        let cookies = AppendHeaders(cookies.map(|cookie| (header::SET_COOKIE, cookie)));
        Ok((cookies, self.redirect(&own_page(remembered.get("to")))).into_response())
    }

    pub(super) async fn take_posted_token(&self, head: &Parts, body: Body) -> Result<Response> {
        let form = Form::read(head, body, MAX_LOGIN_BYTES).await?;
        let cookie = self
            .open_with_token(form.get("access_token"), None, head)
            .await?;
        Ok(([(header::SET_COOKIE, cookie)], self.redirect("")).into_response())
    }

    /// Returns the value of `Set-Cookie`.
    async fn open_with_token(
        &self,
        token: &str,
        provider: Option<ProviderSession>,
        head: &Parts,
    ) -> Result<String> {
        let peer = peer_of(head);
        let attempt = LoginAttempt {
            user: "".into(),
            proof: Proof::Token(token.as_bytes().into()),
            address: peer.address(),
        };
        let login = Login::check(attempt, provider, &self.state).await?;
        self.sessions.open(login, head)
    }

    fn client(&self, position: &str, head: &Parts) -> Result<Client> {
        let clients = &self.state.config().api.sign_in.clients;
        let client = position
            .parse()
            .ok()
            .and_then(|index: usize| clients.get(index));
        match client.map(|client| (client.resource_server, &client.flow)) {
            Some((resource_server, Flow::AuthorizationCode(flow))) => Ok(Client {
                resource_server,
                flow: flow.clone(),
                origin: origin(head),
            }),
            _ => Err(Error::bad_request("There is no such way to sign in")),
        }
    }

    fn authorization(&self, client: &Client, state: String, verifier: String) -> Authorization {
        Authorization {
            redirect_uri: format!("{}{}/{CALLBACK}", client.origin, self.prefix()),
            state,
            verifier,
        }
    }

    fn sign_in_cookie(&self, head: &Parts, value: &str, seconds: u32) -> String {
        let name = sign_in_cookie_name(&head.headers);
        let secure = secure_attribute(head);
        let path = format!("{}/{CALLBACK}", self.prefix());
        format!("{name}={value}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}")
    }
}

impl ProviderSession {
    /// Returns a new access token, if the provider still gives one.
    pub(super) async fn refresh(&mut self, state: &ManagementState) -> Option<String> {
        let grant = Grant::RefreshToken(self.refresh_token.clone()?);
        let tokens = self.client.exchange(grant, state).await.ok()?;
        self.refresh_token = tokens.refresh_token.or(self.refresh_token.take());
        self.id_token = tokens.id_token.or(self.id_token.take());
        Some(tokens.access_token)
    }

    /// The provider's page that ends its own session, and then leads back to the console.
    pub(super) async fn end_session_url(self, state: &ManagementState) -> Option<Url> {
        let back_to = format!("{}{}/", self.client.origin, state.config().api.path_prefix);
        let url = state.node_state.backends().run(|backends| async move {
            let client = backends.code_flow_client(self.client.resource_server, &self.client.flow);
            Ok(client
                .end_session_url(self.id_token.as_deref(), &back_to)
                .await)
        });
        url.await.ok()?
    }
}

impl Client {
    async fn authorization_url(
        &self,
        request: Authorization,
        state: &ManagementState,
    ) -> Result<Url> {
        let own = self.clone();
        call_provider(state, |backends| async move {
            let client = backends.code_flow_client(own.resource_server, &own.flow);
            client.authorization_url(&request).await
        })
        .await
    }

    async fn exchange(&self, grant: Grant, state: &ManagementState) -> Result<Tokens> {
        let own = self.clone();
        call_provider(state, |backends| async move {
            let client = backends.code_flow_client(own.resource_server, &own.flow);
            client.exchange(&grant, &own.origin).await
        })
        .await
    }
}

/// The cause of a failure goes to the log, and not to a browser that has yet to sign in.
async fn call_provider<T, F>(
    state: &ManagementState,
    call: impl FnOnce(Arc<Backends>) -> F,
) -> Result<T>
where
    T: Send + 'static,
    F: Future<Output = anyhow::Result<T>> + Send + 'static,
{
    let result = state.node_state.backends().run(|backends| {
        let call = call(backends);
        async move { call.await.map_err(|error| format!("{error:#}")) }
    });
    result.await.map_err(|reason| {
        tracing::warn!("a sign-in to the console has failed: {reason}");
        Error::unavailable("The sign-in has failed at the provider. The broker's log has the cause")
    })
}

/// A false host harms only the browser that sent it, since a provider redirects to registered
/// addresses alone.
fn origin(head: &Parts) -> String {
    let scheme = if is_https(head) { "https" } else { "http" };
    let host = first_value(head, "x-forwarded-host").or(first_value(head, "host"));
    format!("{scheme}://{}", host.unwrap_or_default())
}

/// What keeps a cookie off plain HTTP, if the browser has come over HTTPS.
pub(super) fn secure_attribute(head: &Parts) -> &'static str {
    if is_https(head) { "; Secure" } else { "" }
}

fn is_https(head: &Parts) -> bool {
    matches!(peer_of(head), Peer::Network { tls: true, .. })
        || first_value(head, "x-forwarded-proto") == Some("https")
}

fn first_value<'a>(head: &'a Parts, header: &str) -> Option<&'a str> {
    let values = head.headers.get(header)?.to_str().ok()?;
    values.split(',').next().map(str::trim)
}

/// `link` if it leads to a page of the console, and otherwise the overview.
fn own_page(link: &str) -> String {
    let (path, query) = link.split_once('?').unwrap_or((link, ""));
    let route = ROUTES.iter().find(|route| route.path == path);
    route.map_or_else(String::new, |route| {
        Link::parse(route.path, query).to_string()
    })
}

fn sign_in_cookie_name(headers: &HeaderMap) -> String {
    cookie_name(headers) + "-sign-in"
}
