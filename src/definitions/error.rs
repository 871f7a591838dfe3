//! The one error of this module.

/// The input is at fault: a definitions file, the fields of a request, or a configured default.
/// Trying again with the same input cannot help.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub(crate) struct Error {
    pub(crate) reason: String,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(super) fn new(reason: impl Into<String>) -> Self {
        Self {
            reason: reason.into(),
        }
    }

    /// Prefixes the reason with the field or entry in which the fault was found.
    #[must_use]
    pub(crate) fn within(self, place: &str) -> Self {
        Self::new(format!("{place}: {}", self.reason))
    }
}
