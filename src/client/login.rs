//! Logs a client in, at once if the catalog can decide that and otherwise through the backends.
//! The reason for a refusal goes to the log, and never to the client.

use super::{Peer, ShardContext};
use crate::auth::{LoginAttempt, Principal};
use crate::base::{ConnectionId, Error, ErrorKind, Name};
use crate::config::Mechanism;

/// A login that the backends are deciding. Give their reply to [`finish`](Self::finish).
#[derive(Debug)]
pub(crate) struct PendingLogin {
    mechanism: Mechanism,
    /// As the client gave it, for the log.
    user: Option<Name>,
}

pub(crate) enum LoginProgress {
    Decided(Result<Principal, Error>),
    Pending(PendingLogin),
}

impl PendingLogin {
    /// `response` is the client's answer to the SASL mechanism.
    pub(crate) fn start(
        id: ConnectionId,
        mechanism: Mechanism,
        response: &[u8],
        peer: &Peer,
        context: &mut ShardContext,
    ) -> LoginProgress {
        let auth = &context.server.auth;
        let address = peer.remote.ip();
        let attempt =
            LoginAttempt::from_sasl(mechanism, response, peer.certificate(), address, auth);
        let login = Self {
            mechanism,
            user: attempt.as_ref().ok().map(|attempt| attempt.user.clone()),
        };
        let result = match attempt {
            Err(reason) => Err(reason),
            Ok(attempt) => {
                match attempt.check_locally(&auth.backends.chain, auth, &context.catalog) {
                    Some(result) => result,
                    None => {
                        context.ask_backends(id, attempt.into());
                        return LoginProgress::Pending(login);
                    }
                }
            }
        };
        LoginProgress::Decided(login.finish(result, peer, context))
    }

    /// Counts the result, and logs a refusal.
    pub(crate) fn finish(
        self,
        result: Result<Principal, String>,
        peer: &Peer,
        context: &mut ShardContext,
    ) -> Result<Principal, Error> {
        let user = result
            .as_ref()
            .map(Principal::name)
            .ok()
            .or(self.user.as_ref());
        context.announce_login(
            result.is_ok(),
            user.map_or("", |name| name),
            self.mechanism,
            peer,
        );
        let churn = &context.server.churn;
        let reason = match result {
            Ok(principal) => {
                churn.logins_accepted.add(1);
                return Ok(principal);
            }
            Err(reason) => reason,
        };
        churn.logins_refused.add(1);
        let mechanism = self.mechanism.name();
        tracing::warn!(
            target: "connection",
            connection = %peer,
            user = self.user.as_deref(),
            "{mechanism} login refused: {reason}"
        );
        let text = format!(
            "Login was refused using authentication mechanism {mechanism}. \
             The broker's log has the cause."
        );
        Err(Error::new(ErrorKind::AccessRefused, text))
    }
}
