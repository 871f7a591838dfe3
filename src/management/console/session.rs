//! Logins. A session names a user and nothing more: tags and permissions are looked up again at every request, and it
//! ends when the user's password changes.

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

/// One more ends the oldest.
const MAX_SESSIONS_PER_USER: usize = 256;

pub(crate) struct Sessions {
    /// By the secret in their cookies.
    open: Mutex<HashMap<String, Arc<Session>>>,
    lifetime: Duration,
    cookie_path: String,
}

pub(crate) struct Session {
    /// As it was at the login.
    user: Arc<User>,
    opened_at: Instant,
    /// Every form carries it, and another site cannot read it.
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

    /// Returns the value of `Set-Cookie`.
    pub(crate) fn open(&self, caller: &Caller, peer: Peer, headers: &HeaderMap) -> Result<String> {
        let user = caller
            .user()
            .ok_or_else(|| Error::not_authorized("only a user can log in"))?
            .clone();
        let (id, form_token) = (secret()?, secret()?);
        let mut open = lock(&self.open);
        open.retain(|_, session| session.opened_at.elapsed() < self.lifetime);
        let own = || {
            open.iter()
                .filter(|(_, session)| session.user.name == user.name)
        };
        if own().count() >= MAX_SESSIONS_PER_USER
            && let Some(oldest) = own()
                .min_by_key(|(_, session)| session.opened_at)
                .map(|(id, _)| id.clone())
        {
            open.remove(&oldest);
        }
        open.insert(
            id.clone(),
            Arc::new(Session {
                user,
                opened_at: Instant::now(),
                form_token,
                notice: None.into(),
            }),
        );
        let secure = if matches!(peer, Peer::Network { tls: true, .. }) {
            "; Secure"
        } else {
            ""
        };
        Ok(self.cookie(headers, &id, self.lifetime) + secure)
    }

    pub(crate) fn resume(
        &self,
        headers: &HeaderMap,
        catalog: &Catalog,
        auth: &Auth,
        peer: Peer,
    ) -> Option<(Arc<Session>, Caller)> {
        let session = lock(&self.open).get(presented_id(headers)?)?.clone();
        let user = catalog
            .user(&session.user.name)
            .filter(|user| user.password.hash == session.user.password.hash)?;
        let caller = Caller::admit(user, auth, peer).ok()?;
        (session.opened_at.elapsed() < self.lifetime).then_some((session, caller))
    }

    /// Returns the value of `Set-Cookie`.
    pub(crate) fn close(&self, headers: &HeaderMap) -> String {
        lock(&self.open).remove(presented_id(headers).unwrap_or_default());
        self.cookie(headers, "", Duration::ZERO)
    }

    fn cookie(&self, headers: &HeaderMap, id: &str, lifetime: Duration) -> String {
        let (name, path, seconds) = (cookie_name(headers), &self.cookie_path, lifetime.as_secs());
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

    pub(crate) fn leave_notice(&self, text: String) {
        *lock(&self.notice) = Some(text).filter(|text| !text.is_empty());
    }

    pub(crate) fn take_notice(&self) -> Option<String> {
        lock(&self.notice).take()
    }
}

/// A browser shares cookies between the ports of a host, where there may be several brokers.
fn cookie_name(headers: &HeaderMap) -> String {
    let port = headers
        .get(header::HOST)
        .and_then(|host| Authority::try_from(host.as_bytes()).ok()?.port_u16());
    port.map_or_else(|| "lepus".into(), |port| format!("lepus-{port}"))
}

fn presented_id(headers: &HeaderMap) -> Option<&str> {
    let start = cookie_name(headers) + "=";
    // Other cookies of this host need not be text.
    let cookies = headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies
        .filter_map(|cookie| str::from_utf8(cookie).ok())
        .find_map(|cookie| cookie.trim().strip_prefix(&start))
}

fn secret() -> Result<String> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes)
        .map_err(|why| Error::unavailable(format!("no random numbers are to be had: {why}")))?;
    Ok(BASE64_URL_SAFE_NO_PAD.encode(bytes))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
