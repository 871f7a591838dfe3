//! Keeps connections to the directory for reuse, and moves on to another server when one fails.
//!
//! A connection stays bound as its last user, so every use must begin with a bind.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustls::ClientConfig;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::connection::Connection;
use crate::auth::backends::Failure;
use crate::config;

pub(super) struct Pool {
    settings: config::Ldap,
    tls: Arc<ClientConfig>,
    /// One for each connection that may be in use.
    permits: Semaphore,
    /// The most recently used is last.
    idle: Mutex<Vec<Idle>>,
    /// The server that a new connection goes to first: the last one that has answered.
    preferred_server: AtomicUsize,
}

struct Idle {
    connection: Connection,
    server: usize,
    since: Instant,
}

/// The attempts at one login or question. They share the backend's timeout.
///
/// Call [`connect`](Self::connect), do the work [`in_time`](Self::in_time), and give its result to
/// [`finish`](Self::finish). Repeat that until `finish` returns a result or `connect` fails.
pub(super) struct Checkout<'a> {
    pool: &'a Pool,
    permit: Option<SemaphorePermit<'a>>,
    deadline: Instant,
    /// An attempt gets its share of the time that is left, so that a silent server leaves some for
    /// the others.
    attempt_deadline: Instant,
    /// The server of the current attempt.
    server: usize,
    /// The servers that have yet to get a new connection, the next one last.
    untried: Vec<usize>,
    failures: Vec<String>,
}

impl Pool {
    pub(super) fn new(settings: &config::Ldap) -> anyhow::Result<Self> {
        Ok(Self {
            settings: settings.clone(),
            tls: Arc::new(settings.tls.load()?),
            permits: Semaphore::new(settings.pool_size),
            idle: Mutex::default(),
            preferred_server: AtomicUsize::new(0),
        })
    }

    pub(super) fn check_out(&self) -> Checkout<'_> {
        let count = self.settings.servers.len();
        let first = self.preferred_server.load(Relaxed);
        let deadline = Instant::now() + self.settings.timeout;
        Checkout {
            pool: self,
            permit: None,
            deadline,
            attempt_deadline: deadline,
            server: first,
            untried: (first..first + count).rev().map(|it| it % count).collect(),
            failures: Vec::new(),
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Idle>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn take_idle(&self) -> Option<Idle> {
        let mut idle = self.idle();
        if let Some(timeout) = self.settings.idle_timeout {
            idle.retain(|connection| connection.since.elapsed() < timeout);
        }
        idle.pop()
    }
}

impl Checkout<'_> {
    /// The first attempt may reuse a connection. The later ones open one to each server in turn.
    pub(super) async fn connect(&mut self) -> Result<Connection, Failure> {
        let settings = &self.pool.settings;
        if self.permit.is_none() {
            let permit = timeout_at(self.deadline, self.pool.permits.acquire()).await;
            let all_in_use = || Failure::Unavailable("every connection is in use".to_owned());
            self.permit = Some(permit.ok().and_then(Result::ok).ok_or_else(all_in_use)?);
            if let Some(idle) = self.pool.take_idle() {
                // A firewall may have dropped it in silence, so new connections keep their shares.
                self.begin_attempt(idle.server);
                return Ok(idle.connection);
            }
        }
        while let Some(server) = self.untried.pop() {
            self.begin_attempt(server);
            let host = &settings.servers[server];
            let open = Connection::open(host, settings.port, settings.security, &self.pool.tls);
            match self.in_time(async { Ok(open.await?) }).await {
                Ok(connection) => return Ok(connection),
                Err(failure) => self.note_failure(&failure),
            }
        }
        Err(Failure::Unavailable(self.failures.join(", ")))
    }

    pub(super) fn in_time<T, F>(
        &self,
        work: F,
    ) -> impl Future<Output = Result<T, Failure>> + use<T, F>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let timed = timeout_at(self.attempt_deadline, work);
        let timed_out = |_| Err(Failure::Unavailable("no answer in time".to_owned()));
        async move { timed.await.unwrap_or_else(timed_out) }
    }

    /// Returns the result if the server has given it, and `None` if the connection has failed.
    pub(super) fn finish<T>(
        &mut self,
        result: Result<T, Failure>,
        connection: Connection,
    ) -> Option<Result<T, Failure>> {
        if let Err(failure) = &result
            && !connection.is_settled()
        {
            self.note_failure(failure);
            // The other connections to that server have most likely failed too.
            self.pool.idle().retain(|idle| idle.server != self.server);
            return None;
        }
        self.pool.preferred_server.store(self.server, Relaxed);
        self.pool.idle().push(Idle {
            connection,
            server: self.server,
            since: Instant::now(),
        });
        Some(result)
    }

    fn begin_attempt(&mut self, server: usize) {
        let now = Instant::now();
        let attempt_count = self.untried.len() as u32 + 1;
        self.attempt_deadline = now + self.deadline.saturating_duration_since(now) / attempt_count;
        self.server = server;
    }

    fn note_failure(&mut self, failure: &Failure) {
        let host = &self.pool.settings.servers[self.server];
        self.failures.push(format!("{host}: {failure}"));
    }
}
