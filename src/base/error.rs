//! Why the broker refuses a request, in terms that belong to no protocol. Each protocol, and the
//! HTTP API, maps the kind to a code of its own.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub(crate) kind: ErrorKind,
    /// Names the cause, for the person who reads the client's log.
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorKind {
    /// The login failed, a permission is missing, or the name is reserved.
    AccessRefused,
    /// A backend has yet to say whether this is allowed. The caller asks it, and tries again.
    Undecided,
    /// No such vhost, user, queue or exchange.
    NotFound,
    /// The queue is exclusive to another connection.
    Locked,
    /// The request is well formed, but its arguments or the current state rule it out.
    PreconditionFailed,
    /// Bytes from the client cannot be decoded.
    Malformed,
    /// The broker lacks memory, disk space, a majority or a lease. A later attempt may work.
    Unavailable,
    /// The broker is stopping, or an operator has ended the client's connection or its access.
    Terminated,
    /// A limit is reached, the vhost is closed to the user, or a consumer tag is in use.
    NotAllowed,
    /// The broker does not have this feature.
    NotImplemented,
}

impl Error {
    pub(crate) fn is_undecided(&self) -> bool {
        self.kind == ErrorKind::Undecided
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, text: impl Into<String>) -> Self {
        Self {
            kind,
            text: text.into(),
        }
    }
}
