//! Keeps the console's logins, in memory and on this node only.
//!
//! A session must name a user and nothing more. Tags and permissions are looked up again at every
//! request, and the session ends when the user's password changes.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::http::uri::Authority;
use axum::http::{HeaderMap, header};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use subtle::ConstantTimeEq;

use crate::catalog::{Catalog, User};
use crate::config::{self, Auth};
use crate::management::http::server::Peer;
use crate::management::{Caller, Error, Result};

/// A login beyond this ends the user's oldest session.
const MAX_SESSIONS_PER_USER: usize = 256;

pub(crate) struct Sessions {
    /// By session id, which is the secret in the cookie.
    open: Mutex<HashMap<String, Arc<Session>>>,
    lifetime: Duration,
    cookie_path: String,
}

pub(crate) struct Session {
    /// The user as it was at the login, to notice a change of password.
    user: Arc<User>,
    opened_at: Instant,
    /// The CSRF token. Every form carries it, and another site cannot read it.
    pub(crate) form_token: String,
    /// What the last action did, for the page that follows it.
    notice: Mutex<Option<String>>,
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
    pub(crate) fn open(&self, caller: &Caller, peer: Peer, headers: &HeaderMap) -> Result<String> {
        let Some(user) = caller.user() else {
            return Err(Error::not_authorized("only a user can log in"));
        };
        let id = random_secret()?;
        let session = Session {
            user: user.clone(),
            opened_at: Instant::now(),
            form_token: random_secret()?,
            notice: Mutex::new(None),
        };
        self.make_room_for(user);
        lock(&self.open).insert(id.clone(), Arc::new(session));

        let mut cookie = self.cookie(headers, &id, self.lifetime);
        if matches!(peer, Peer::Network { tls: true, .. }) {
            cookie += "; Secure";
        }
        Ok(cookie)
    }

    /// Drops all expired sessions, and the user's oldest if the user has too many.
    fn make_room_for(&self, user: &User) {
        let mut open = lock(&self.open);
        open.retain(|_, session| !self.has_expired(session));
        let own = open
            .iter()
            .filter(|(_, session)| session.user.name == user.name);
        if own.clone().count() >= MAX_SESSIONS_PER_USER
            && let Some((oldest, _)) = own.min_by_key(|(_, session)| session.opened_at)
        {
            let oldest = oldest.clone();
            open.remove(&oldest);
        }
    }

    /// The session that a request's cookie names, and its user as the catalog has it now. `None` if
    /// there is no such session, or the user could no longer log in with the same password.
    pub(crate) fn resume(
        &self,
        headers: &HeaderMap,
        catalog: &Catalog,
        auth: &Auth,
        peer: Peer,
    ) -> Option<(Arc<Session>, Caller)> {
        let session = lock(&self.open).get(presented_id(headers)?)?.clone();
        let user = catalog.user(&session.user.name)?;
        if self.has_expired(&session) || user.password.hash != session.user.password.hash {
            return None;
        }
        let caller = Caller::of_authenticated(user, auth, peer).ok()?;
        Some((session, caller))
    }

    /// Ends the request's session. Returns the value of `Set-Cookie`.
    pub(crate) fn close(&self, headers: &HeaderMap) -> String {
        if let Some(id) = presented_id(headers) {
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
fn cookie_name(headers: &HeaderMap) -> String {
    let port = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok()?.port_u16());
    port.map_or_else(|| "lepus".into(), |port| format!("lepus-{port}"))
}

fn presented_id(headers: &HeaderMap) -> Option<&str> {
    let prefix = cookie_name(headers) + "=";
    // The header is split as bytes, since the host's other cookies need not be valid text.
    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies
        .filter_map(|cookie| str::from_utf8(cookie).ok())
        .find_map(|cookie| cookie.trim().strip_prefix(&prefix))
}

fn random_secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|why| Error::unavailable(format!("no random numbers are to be had: {why}")))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
