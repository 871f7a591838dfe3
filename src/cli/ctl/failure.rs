//! Why a verb failed, and the exit status that scripts written for RabbitMQ expect of that.

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// An exit status, numbered as in `sysexits.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Usage = 64,
    BadData = 65,
    NoUser = 67,
    /// The broker is down or a check failed. RabbitMQ also says this of most things that the broker
    /// refuses.
    Unavailable = 69,
    Other = 70,
    /// A migration has ended with something left to do.
    Incomplete = 75,
    NotAllowed = 77,
}

impl Status {
    pub(crate) fn because(self, text: impl Into<String>) -> Failure {
        Failure {
            status: self,
            text: text.into(),
            is_not_found: false,
            is_starting: false,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) text: String,
    /// Whether the API answered 404. See [`NotFound`].
    pub(crate) is_not_found: bool,
    /// Whether the broker answered that it is still starting.
    pub(crate) is_starting: bool,
}

/// Gives a meaning to the API's 404, which does not say what is missing.
pub(crate) trait NotFound<T> {
    /// Turns a 404 into `None`.
    fn optional(self) -> Result<Option<T>>;

    /// Turns a 404 into a failure with this status, which says that `what` does not exist.
    fn or_missing(self, status: Status, what: impl AsRef<str>) -> Result<T>
    where
        Self: Sized,
    {
        self.optional()?
            .ok_or_else(|| status.because(format!("{} does not exist", what.as_ref())))
    }
}

impl<T> NotFound<T> for Result<T> {
    fn optional(self) -> Result<Option<T>> {
        match self {
            Err(failure) if failure.is_not_found => Ok(None),
            other => other.map(Some),
        }
    }
}
