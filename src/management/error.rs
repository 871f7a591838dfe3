//! Why a management request failed.

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::base::{self, ErrorKind};
use crate::definitions;

const NOT_FOUND_REASON: &str = "Not Found";

/// The API sends this as JSON, and the console shows its reason.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Error {
    pub(crate) status: StatusCode,
    /// RabbitMQ's word for this kind of failure.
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

    /// RabbitMQ's 404, which does not say what is missing. Tools compare its body word for word.
    pub(crate) fn not_found() -> Self {
        Self::new(StatusCode::NOT_FOUND, "Object Not Found", NOT_FOUND_REASON)
    }

    pub(crate) fn unavailable(reason: impl Into<String>) -> Self {
        Self::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "service_unavailable",
            reason,
        )
    }

    /// Whether this came from [`not_found`](Self::not_found).
    pub(crate) fn is_bare_not_found(&self) -> bool {
        self.reason == NOT_FOUND_REASON
    }

    /// Turns a 404 into a 400. Use it where the missing object is one that the request refers to,
    /// and not the one that it acts on.
    #[must_use]
    pub(crate) fn not_found_as_bad_request(self) -> Self {
        if self.status == StatusCode::NOT_FOUND {
            Self::bad_request(self.reason)
        } else {
            self
        }
    }

    /// Prefixes the reason with the field in which the fault was found.
    #[must_use]
    pub(crate) fn within(self, field: &str) -> Self {
        Self {
            reason: format!("{field}: {}", self.reason),
            ..self
        }
    }
}

impl From<base::Error> for Error {
    fn from(error: base::Error) -> Self {
        let base::Error { kind, text } = error;
        match kind {
            ErrorKind::NotFound => Self::new(StatusCode::NOT_FOUND, "not_found", text),
            ErrorKind::AccessRefused | ErrorKind::Undecided => Self::not_authorized(text),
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
        let body = json!({ "error": self.kind, "reason": self.reason });
        (self.status, Json(body)).into_response()
    }
}
