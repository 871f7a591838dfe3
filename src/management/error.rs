//! Why a request failed: a status, and JSON with RabbitMQ's word for the kind of failure and a reason in plain words.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::base::{Error as BrokerError, ErrorKind};
use crate::definitions;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Error {
    pub(crate) status: StatusCode,
    pub(crate) kind: &'static str,
    pub(crate) reason: String,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(status: StatusCode, kind: &'static str, reason: impl Into<String>) -> Self {
        Self {
            status,
            kind,
            reason: reason.into(),
        }
    }

    pub(crate) fn bad_request(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "bad_request", reason)
    }

    pub(crate) fn not_authorized(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, "not_authorized", reason)
    }

    pub(crate) fn forbidden(reason: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, "forbidden", reason)
    }

    /// Tools compare this body word for word.
    pub(crate) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", "Not Found")
    }

    pub(crate) fn unavailable(reason: impl Into<String>) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "service_unavailable",
            reason,
        )
    }

    /// For when what is missing was named in the body, and is not what the path stands for.
    #[must_use]
    pub(crate) fn blaming_body(self) -> Self {
        if self.status == StatusCode::NOT_FOUND {
            Self::bad_request(self.reason)
        } else {
            self
        }
    }

    /// Says in what the fault lies.
    #[must_use]
    pub(crate) fn within(self, what: &str) -> Self {
        Self {
            reason: format!("{what}: {}", self.reason),
            ..self
        }
    }
}

impl From<BrokerError> for Error {
    fn from(error: BrokerError) -> Self {
        let BrokerError { kind, text } = error;
        match kind {
            ErrorKind::NotFound => Self::new(StatusCode::NOT_FOUND, "not_found", text),
            ErrorKind::AccessRefused => Self::not_authorized(text),
            ErrorKind::Unavailable | ErrorKind::Terminated => Self::unavailable(text),
            _ => Self::bad_request(text),
        }
    }
}

impl From<definitions::Error> for Error {
    fn from(error: definitions::Error) -> Self {
        Self::bad_request(error.reason)
    }
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        (
            self.status,
            Json(json!({ "error": self.kind, "reason": self.reason })),
        )
            .into_response()
    }
}
