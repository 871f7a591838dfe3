//! Keeps the console's logins, in memory and on this node only.
//!
//! A session must never outlast the right to log in. The catalog's tags and permissions are looked
//! up again at every request, and the session ends when the password changes. A backend is asked
//! again each minute, and a token is refreshed when it expires.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use subtle::ConstantTimeEq;

use super::sign_in::{ProviderSession, secure_attribute};
use super::submissions::Submissions;
use crate::auth::{LoginAttempt, Principal, Proof};
use crate::base::Name;
use crate::catalog::Catalog;
use crate::config;
use crate::management::http::server::Peer;
use crate::management::{Caller, Error, ManagementState, Result};
use axum::http::request::Parts;

/// How long a backend's word holds for a session.
const RECHECK_INTERVAL: Duration = Duration::from_secs(60);
/// A login beyond this ends the user's oldest session.
const MAX_SESSIONS_PER_USER: usize = 256;

pub(crate) struct Sessions {
    /// By session id, which is the secret in the cookie.
    open: Mutex<HashMap<String, Arc<Session>>>,
    lifetime: Duration,
    cookie_path: String,
}

pub(crate) struct Session {
    user: Name,
    /// It is locked while it is renewed, since a refresh token can be used only once.
    login: tokio::sync::Mutex<Login>,
    opened_at: Instant,
    /// The CSRF token. Every form carries it, and another site cannot read it.
    pub(crate) form_token: String,
    /// What the last action did, for the page that follows it.
    notice: Mutex<Option<String>>,
    pub(super) submissions: Submissions,
}

pub(super) struct Login {
    principal: Arc<Principal>,
    checked_at: Instant,
    /// What to present to the backends again. A password of the catalog's is not kept.
    attempt: Option<LoginAttempt>,
    provider: Option<ProviderSession>,
}

impl Login {
    pub(super) async fn check(
        attempt: LoginAttempt,
        provider: Option<ProviderSession>,
        state: &ManagementState,
    ) -> Result<Self> {
        let catalog = state.node_state.catalog.snapshot();
        let principal = state.log_in(attempt.clone(), None, &catalog).await?;
        Ok(Self {
            attempt: principal.rests_on_backend().then_some(attempt),
            principal,
            checked_at: Instant::now(),
            provider,
        })
    }

    /// The principal as it is now, or `None` if it could no longer log in.
    async fn current(
        &mut self,
        state: &ManagementState,
        catalog: &Catalog,
    ) -> Option<Arc<Principal>> {
        let Some(attempt) = &self.attempt else {
            let user = self.principal.catalog_user()?;
            let is_same_login =
                Arc::ptr_eq(&catalog.user(&user.name)?.login_epoch, &user.login_epoch);
            return is_same_login.then(|| self.principal.clone());
        };
        let has_expired = self
            .principal
            .check_expiry(state.node_state.now().steady)
            .is_err();
        if has_expired || self.checked_at.elapsed() >= RECHECK_INTERVAL {
            let mut attempt = attempt.clone();
            if has_expired {
                let token = self.provider.as_mut()?.refresh(state).await?;
                attempt.proof = Proof::Token(token.as_bytes().into());
            }
            let renewed = Self::check(attempt, self.provider.clone(), state)
                .await
                .ok()?;
            if renewed.principal.name() != self.principal.name() {
                return None;
            }
            *self = renewed;
        }
        Some(self.principal.clone())
    }
}

impl Sessions {
    pub(crate) fn new(settings: &config::Api) -> Self {
        let cookie_path = if settings.path_prefix.is_empty() {
            "/".into()
        } else {
            settings.path_prefix.clone()
        };
        Self {
            open: Mutex::default(),
            lifetime: settings.session_timeout,
            cookie_path,
        }
    }

    /// Starts a session. Returns the value of `Set-Cookie`.
    pub(super) fn open(&self, login: Login, head: &Parts) -> Result<String> {
        let id = random_secret()?;
        let session = Session {
            user: login.principal.name().clone(),
            login: login.into(),
            opened_at: Instant::now(),
            form_token: random_secret()?,
            notice: Mutex::new(None),
            submissions: Submissions::default(),
        };
        self.make_room_for(&session.user);
        lock(&self.open).insert(id.clone(), Arc::new(session));

        Ok(self.cookie(&head.headers, &id, self.lifetime) + secure_attribute(head))
    }

    /// Drops all expired sessions, and the user's oldest if the user has too many.
    fn make_room_for(&self, user: &Name) {
        let mut open = lock(&self.open);
        open.retain(|_, session| !self.has_expired(session));
        let own = open.iter().filter(|(_, session)| session.user == *user);
        if own.clone().count() >= MAX_SESSIONS_PER_USER
            && let Some((oldest, _)) = own.min_by_key(|(_, session)| session.opened_at)
        {
            let oldest = oldest.clone();
            open.remove(&oldest);
        }
    }

    /// The session that a request's cookie names, and its caller as of now. `None` if there is no
    /// such session, or the user could no longer log in.
    pub(crate) async fn resume(
        &self,
        headers: &HeaderMap,
        peer: Peer,
        state: &Arc<ManagementState>,
        catalog: &Arc<Catalog>,
    ) -> Option<(Arc<Session>, Caller)> {
        let id = cookie_value(headers, &cookie_name(headers))?;
        let session = lock(&self.open).get(id)?.clone();
        // In a task of its own, a renewal ends even if the browser gives the request up.
        let renewal = session
            .clone()
            .current_principal(state.clone(), catalog.clone());
        let principal = tokio::spawn(renewal)
            .await
            .expect("a panic ends the process");
        let principal = principal.filter(|_| !self.has_expired(&session));
        let caller = principal.and_then(|principal| {
            let caller = Caller::of(principal, peer.address(), &state.config().auth);
            caller.and_then(|caller| caller.refreshed(catalog)).ok()
        });
        if caller.is_none() {
            lock(&self.open).remove(id);
        }
        Some((session, caller?))
    }

    /// Ends the request's session. Returns the value of `Set-Cookie`.
    pub(crate) fn close(&self, headers: &HeaderMap) -> String {
        if let Some(id) = cookie_value(headers, &cookie_name(headers)) {
            lock(&self.open).remove(id);
        }
        self.cookie(headers, "", Duration::ZERO)
    }

    fn has_expired(&self, session: &Session) -> bool {
        session.opened_at.elapsed() >= self.lifetime
    }

    fn cookie(&self, headers: &HeaderMap, id: &str, lifetime: Duration) -> String {
        let name = cookie_name(headers);
        let path = &self.cookie_path;
        let seconds = lifetime.as_secs();
        format!("{name}={id}; Path={path}; Max-Age={seconds}; HttpOnly; SameSite=Lax")
    }
}

impl Session {
    async fn current_principal(
        self: Arc<Self>,
        state: Arc<ManagementState>,
        catalog: Arc<Catalog>,
    ) -> Option<Arc<Principal>> {
        self.login.lock().await.current(&state, &catalog).await
    }

    pub(super) async fn provider(&self) -> Option<ProviderSession> {
        self.login.lock().await.provider.clone()
    }

    pub(crate) fn check_form_token(&self, token: &str) -> Result<()> {
        if token.as_bytes().ct_eq(self.form_token.as_bytes()).into() {
            return Ok(());
        }
        Err(Error::forbidden(
            "This form is from another session, so nothing was done. Load its page again",
        ))
    }

    /// An empty text clears the notice.
    pub(crate) fn leave_notice(&self, text: String) {
        *lock(&self.notice) = (!text.is_empty()).then_some(text);
    }

    pub(crate) fn take_notice(&self) -> Option<String> {
        lock(&self.notice).take()
    }
}

/// The name includes the port. A browser shares cookies between the ports of a host, and each port
/// may be another broker.
pub(super) fn cookie_name(headers: &HeaderMap) -> String {
    let port = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok()?.port_u16());
    port.map_or_else(|| "lepus".into(), |port| format!("lepus-{port}"))
}

pub(super) fn cookie_value<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    let prefix = format!("{name}=");
    // The header is split as bytes, since the host's other cookies need not be valid text.
    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies
        .filter_map(|cookie| str::from_utf8(cookie).ok())
        .find_map(|cookie| cookie.trim().strip_prefix(&prefix))
}

pub(super) fn random_secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|why| Error::unavailable(format!("no random numbers are to be had: {why}")))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
