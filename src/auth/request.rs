//! What a shard asks the backends' thread on behalf of a connection, and what comes back.

use super::{Inquiry, LoginAttempt, Principal};

#[derive(Debug)]
pub struct Request(pub(super) RequestKind);

#[derive(Debug)]
pub(super) enum RequestKind {
    LogIn(LoginAttempt),
    Ask(Inquiry),
}

/// Every request gets one, within the timeouts of the backends that it needs.
#[derive(Debug)]
pub enum Reply {
    /// A refusal has its reason, which is for the log only.
    Login(Result<Box<Principal>, String>),
    /// Whether the backend allows it. One that fails to answer does not.
    Verdict(bool),
}

impl From<LoginAttempt> for Request {
    fn from(attempt: LoginAttempt) -> Self {
        Self(RequestKind::LogIn(attempt))
    }
}

impl From<Inquiry> for Request {
    fn from(inquiry: Inquiry) -> Self {
        Self(RequestKind::Ask(inquiry))
    }
}
