//! Finds the credentials in an HTTP request, and has them checked.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Caller, UserTag};
use crate::auth::{Inquiry, LoginAttempt, Principal, Proof};
use crate::base::Name;
use crate::catalog::Catalog;
use crate::config::ChainLink;
use crate::management::http::server::Peer;
use crate::management::{Error, ManagementState, Result};
use tokio::task::JoinSet;

impl ManagementState {
    /// Identifies the caller by the socket that the request came through, or else by its
    /// `Authorization` header. `vhost` is the only one that the request is about, if there is one.
    pub(super) async fn identify(
        &self,
        peer: Peer,
        headers: &HeaderMap,
        vhost: Option<&str>,
        catalog: &Arc<Catalog>,
    ) -> Result<Caller> {
        let Peer::Network { address, .. } = peer else {
            return Ok(Caller::Owner);
        };
        let (user, proof) =
            credentials(headers).ok_or_else(|| Error::not_authorized("Login required"))?;
        if matches!(proof, Proof::Password(_)) && !self.config().api.sign_in.api_takes_passwords {
            return Err(Error::not_authorized("Login with a password is disabled"));
        }
        let attempt = LoginAttempt {
            user: user.into(),
            proof,
            address,
        };
        Ok(Caller::User(self.log_in(attempt, vhost, catalog).await?))
    }

    /// Returns a principal that may use management, and that knows which vhosts it may view: among
    /// them all, or `only` that one.
    pub(crate) async fn log_in(
        &self,
        attempt: LoginAttempt,
        only: Option<&str>,
        catalog: &Arc<Catalog>,
    ) -> Result<Arc<Principal>> {
        let auth = &self.config().auth;
        let chain = &auth.backends.api_chain;
        let result = self.authenticate(&attempt, chain, catalog).await;
        let principal = result.map_err(|reason| {
            // An unknown name is not logged: it may be a password typed into the wrong field.
            let user = catalog.user(&attempt.user).map(|user| &*user.name);
            tracing::warn!(?user, peer = %attempt.address, "refused an HTTP login: {reason}");
            Error::not_authorized("Login failed")
        })?;
        let mut principal = Arc::new(principal);
        let caller = Caller::of(principal.clone(), attempt.address, auth)?;
        // An administrator views every vhost, and is asked about one when it changes it.
        if !caller.is(UserTag::Administrator) {
            let wanted = |name: &str| only.is_none_or(|only| only == name);
            let mut questions = JoinSet::new();
            for vhost in catalog.vhosts().filter(|vhost| wanted(&vhost.name)) {
                if let Some(inquiry) = principal.vhost_inquiry(&vhost.name) {
                    let backends = self.node_state.backends().clone();
                    let vhost = vhost.name.clone();
                    questions.spawn(async move { (vhost, backends.ask(inquiry).await) });
                }
            }
            for (vhost, verdict) in questions.join_all().await {
                let is_allowed = verdict.map_err(|_| unchecked())?;
                Arc::make_mut(&mut principal).record_vhost_verdict(vhost, is_allowed);
            }
        }
        Ok(principal)
    }

    /// The error is the reason for a refusal, and is for the log.
    pub(crate) async fn authenticate(
        &self,
        attempt: &LoginAttempt,
        chain: &[ChainLink],
        catalog: &Arc<Catalog>,
    ) -> std::result::Result<Principal, String> {
        if let Some(result) = attempt.check_locally(chain, &self.config().auth, catalog) {
            return result;
        }
        let backends = self.node_state.backends();
        backends
            .log_in(attempt.clone(), chain.to_vec(), catalog.clone())
            .await
    }

    /// Does nothing unless a backend keeps the principal's permissions, and has not been asked.
    pub(super) async fn ask_about_vhost(
        &self,
        principal: &mut Arc<Principal>,
        vhost: &Name,
    ) -> Result<()> {
        if let Some(inquiry) = principal.vhost_inquiry(vhost) {
            let is_allowed = self.ask(inquiry).await?;
            Arc::make_mut(principal).record_vhost_verdict(vhost.clone(), is_allowed);
        }
        Ok(())
    }

    pub(super) async fn ask(&self, inquiry: Inquiry) -> Result<bool> {
        let verdict = self.node_state.backends().ask(inquiry).await;
        verdict.map_err(|_| unchecked())
    }
}

fn unchecked() -> Error {
    Error::unavailable("the permission could not be checked: see the log")
}

/// The user and its proof, from HTTP Basic credentials or a bearer token.
fn credentials(headers: &HeaderMap) -> Option<(String, Proof)> {
    let authorization = headers.get(header::AUTHORIZATION)?.to_str().ok()?;
    let (scheme, value) = authorization.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some((String::new(), Proof::Token(value.as_bytes().into())));
    }
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let decoded = BASE64_STANDARD.decode(value.trim()).ok()?;
    let colon = decoded.iter().position(|&byte| byte == b':')?;
    let name = str::from_utf8(&decoded[..colon]).ok()?;
    Some((name.into(), Proof::Password(decoded[colon + 1..].into())))
}
