//! The OAuth 2 backend. A client presents a signed JSON web token, whose claims say who it is, what
//! it may do and until when.

mod claims;
mod code_flow;
mod keys;
mod provider;
mod token;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use self::code_flow::{Authorization, Grant, Tokens};
use self::provider::Provider;
use self::token::Token;
use super::Failure;
use crate::auth::principal::{Grants, Identity};
use crate::base::{Now, SystemClock, Timestamp};
use crate::config::{self, ResourceServer};

/// How far the issuer's clock may be ahead of this node's. A token is often used the moment that it
/// is issued.
const CLOCK_SKEW: Duration = Duration::from_secs(30);

pub(crate) struct OAuthBackend {
    resource_servers: Vec<ResourceServer>,
    providers: Vec<Arc<Provider>>,
    verifies_audience: bool,
}

impl OAuthBackend {
    pub(super) fn load(settings: &config::OAuth) -> anyhow::Result<Self> {
        let providers = settings.providers.iter().map(Provider::load);
        Ok(Self {
            resource_servers: settings.resource_servers.clone(),
            providers: providers.collect::<Result<_, _>>()?,
            verifies_audience: settings.verifies_audience,
        })
    }

    pub(super) async fn identify(&self, text: &str) -> Result<Identity, Failure> {
        let token = Token::parse(text).ok_or_else(|| Failure::refused("this is no token"))?;
        // The audience chooses the keys, so it is read before the signature has been checked.
        let server = self.resource_server_of(&token)?;
        let provider = &self.providers[server.provider];
        provider.verify_signature(&token).await?;
        provider.verify_issuer(&token).await?;

        let now = Now::read(&SystemClock);
        let expiry = check_times(&token, now.wall)?;
        let (scopes, tags) = claims::scopes_and_tags(&token, server)?;
        let name = claims::user_name(&token, server);
        if scopes.is_empty() && tags.is_empty() {
            let prefix = &server.scope_prefix;
            tracing::warn!(user = name, ?prefix, "a token has no scope with the prefix");
        }
        Ok(Identity {
            name: name.into(),
            tags,
            grants: Grants::Scopes(scopes.into()),
            is_catalog_user: false,
            rests_on_backend: true,
            expires_at: Some(now.steady + expiry.since(now.wall)),
        })
    }

    fn resource_server_of(&self, token: &Token) -> Result<&ResourceServer, Failure> {
        let is_named = |server: &&ResourceServer| token.audiences().any(|it| it == server.id);
        let mut named = self.resource_servers.iter().filter(is_named);
        match (named.next(), named.next()) {
            (Some(server), None) => Ok(server),
            (Some(_), Some(_)) => Err(Failure::refused(
                "the token is for several resource servers",
            )),
            (None, _) if !self.verifies_audience => Ok(&self.resource_servers[0]),
            (None, _) => Err(Failure::refused(
                "the token's aud does not name this broker",
            )),
        }
    }
}

/// Returns when the token expires, if it is valid now.
fn check_times(token: &Token, now: Timestamp) -> Result<Timestamp, Failure> {
    if token.claim("nbf").is_some() {
        let start = token.time("nbf");
        let start = start.ok_or_else(|| Failure::refused("the token's nbf is not a number"))?;
        if now + CLOCK_SKEW < start {
            return Err(Failure::refused("the token is not valid yet"));
        }
    }
    match token.time("exp") {
        Some(expiry) if now < expiry => Ok(expiry),
        Some(_) => Err(Failure::refused("the token has expired")),
        None => Err(Failure::refused(
            "the token's exp is missing or not a number",
        )),
    }
}
