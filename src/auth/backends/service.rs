//! The thread on which the backends are called.

use std::sync::Arc;
use std::{future, thread};

use tokio::runtime::{self, Handle};
use tokio::sync::Semaphore;

use super::Backends;
use crate::auth::request::RequestKind;
use crate::auth::{Inquiry, LoginAttempt, Principal, Reply, Request};
use crate::catalog::Catalog;
use crate::config::{Auth, ChainLink};

/// A request outlives a client that hangs up. Beyond this many logins, or as many checks of
/// permissions, new ones are refused at once.
const MAX_PENDING: usize = 16_384;
const OVERLOADED: &str = "too many logins and checks are waiting for their backends";

/// A handle that any thread may use. The thread lives as long as the process.
#[derive(Clone)]
pub struct BackendService {
    backends: Arc<Backends>,
    runtime: Handle,
    pending_logins: Arc<Semaphore>,
    /// Anybody can start logins, so they must not take the room of those who have logged in.
    pending_checks: Arc<Semaphore>,
}

impl BackendService {
    /// `None` if the chains name only the internal backend.
    pub(crate) fn start(auth: &Auth) -> anyhow::Result<Option<Self>> {
        if !auth.backends.has_external() {
            return Ok(None);
        }
        let backends = Arc::new(Backends::load(auth)?);
        let runtime = runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let service = Self {
            backends,
            runtime: runtime.handle().clone(),
            pending_logins: Arc::new(Semaphore::new(MAX_PENDING)),
            pending_checks: Arc::new(Semaphore::new(MAX_PENDING)),
        };
        let thread = thread::Builder::new().name("auth-backends".into());
        thread.spawn(move || runtime.block_on(future::pending::<()>()))?;
        Ok(Some(service))
    }

    /// Returns at once. `reply` is called exactly once, on any thread.
    pub(crate) fn submit(
        &self,
        request: Request,
        catalog: Arc<Catalog>,
        reply: impl FnOnce(Reply) + Send + 'static,
    ) {
        let pending = match request.0 {
            RequestKind::LogIn(_) => &self.pending_logins,
            RequestKind::Ask(_) => &self.pending_checks,
        };
        let Ok(permit) = pending.clone().try_acquire_owned() else {
            return reply(match request.0 {
                RequestKind::LogIn(_) => Reply::Login(Err(OVERLOADED.into())),
                RequestKind::Ask(_) => {
                    tracing::warn!(reason = OVERLOADED, "a permission could not be checked");
                    Reply::Verdict(false)
                }
            });
        };
        let backends = self.backends.clone();
        self.runtime.spawn(async move {
            reply(match request.0 {
                RequestKind::LogIn(attempt) => {
                    let chain = &backends.auth.backends.chain;
                    let result = backends.log_in(&attempt, chain, &catalog).await;
                    Reply::Login(result.map(Box::new))
                }
                RequestKind::Ask(inquiry) => {
                    Reply::Verdict(ask(&backends, inquiry).await.unwrap_or(false))
                }
            });
            drop(permit);
        });
    }

    pub(crate) async fn log_in(
        &self,
        attempt: LoginAttempt,
        chain: Vec<ChainLink>,
        catalog: Arc<Catalog>,
    ) -> Result<Principal, String> {
        self.run(|backends| async move { backends.log_in(&attempt, &chain, &catalog).await })
            .await
    }

    /// Forgets what the cache backend has remembered.
    pub(crate) fn clear_cache(&self) {
        self.backends.logins.clear();
        self.backends.verdicts.clear();
    }

    /// Fails if the backend gives no answer.
    pub(crate) async fn ask(&self, inquiry: Inquiry) -> Result<bool, String> {
        self.run(|backends| async move { ask(&backends, inquiry).await })
            .await
    }

    /// Does `work` on the backends' thread. Their connections must belong to that thread, or a
    /// busy caller would hold up everybody's logins.
    pub(crate) async fn run<T, F>(&self, work: impl FnOnce(Arc<Backends>) -> F) -> Result<T, String>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, String>> + Send + 'static,
    {
        let permit = self.pending_logins.clone().try_acquire_owned();
        let permit = permit.map_err(|_| OVERLOADED)?;
        let work = work(self.backends.clone());
        let task = self.runtime.spawn(async move {
            let _permit = permit;
            work.await
        });
        task.await.expect("a panic ends the process")
    }
}

async fn ask(backends: &Backends, inquiry: Inquiry) -> Result<bool, String> {
    let subject = &inquiry.authority.subject;
    let answer = backends.ask(&inquiry.authority, &inquiry.question).await;
    answer.map_err(|failure| {
        let reason = format!("{}: {failure}", subject.backend.kind.name());
        tracing::warn!(
            user = &*subject.name,
            ?reason,
            "a permission could not be checked"
        );
        reason
    })
}
