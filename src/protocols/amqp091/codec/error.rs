//! What the broker tells a client when it refuses something: a reply code, and a text that names
//! the cause.

use crate::base::{Error, ErrorKind};
use crate::message::MAX_SHORT_STRING_BYTES;

/// A refusal, as it goes into `channel.close`, `connection.close` or `basic.return`.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{} - {text}", code.name())]
pub struct AmqpError {
    pub(crate) code: ReplyCode,
    pub(crate) text: String,
}

impl AmqpError {
    #[cold]
    pub(crate) fn new(code: ReplyCode, text: impl Into<String>) -> Self {
        Self {
            code,
            text: text.into(),
        }
    }

    /// The code's name and the text, cut at a character boundary to fit a short string.
    pub(crate) fn reply_text(&self) -> String {
        const ELLIPSIS: &str = "...";
        let mut text = self.to_string();
        if text.len() > MAX_SHORT_STRING_BYTES {
            text.truncate(text.floor_char_boundary(MAX_SHORT_STRING_BYTES - ELLIPSIS.len()));
            text.push_str(ELLIPSIS);
        }
        text
    }
}

impl From<Error> for AmqpError {
    #[cold]
    fn from(error: Error) -> Self {
        let code = match error.kind {
            ErrorKind::AccessRefused | ErrorKind::Undecided => ReplyCode::AccessRefused,
            ErrorKind::NotFound => ReplyCode::NotFound,
            ErrorKind::Locked => ReplyCode::ResourceLocked,
            ErrorKind::PreconditionFailed => ReplyCode::PreconditionFailed,
            ErrorKind::Malformed => ReplyCode::FrameError,
            ErrorKind::Unavailable => ReplyCode::ResourceError,
            ErrorKind::Terminated => ReplyCode::ConnectionForced,
            ErrorKind::NotAllowed => ReplyCode::NotAllowed,
            ErrorKind::NotImplemented => ReplyCode::NotImplemented,
        };
        Self::new(code, error.text)
    }
}

macro_rules! reply_codes {
    ($($(#[$doc:meta])* $variant:ident = $number:literal $name:literal,)*) => {
        /// Why a channel or connection closes, or a message comes back.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[repr(u16)]
        pub enum ReplyCode {
            $($(#[$doc])* $variant = $number,)*
        }

        impl ReplyCode {
            pub const fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$variant),)*
                    _ => None,
                }
            }

            /// The name that opens a reply text, such as `NOT_FOUND`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

reply_codes! {
    /// An orderly close.
    Success = 200 "OK",
    /// The receiver cannot take a message this large.
    ContentTooLarge = 311 "CONTENT_TOO_LARGE",
    /// A mandatory message reached no queue.
    NoRoute = 312 "NO_ROUTE",
    /// An immediate message reached no consumer.
    NoConsumers = 313 "NO_CONSUMERS",
    /// An operator closed the connection, or the broker is stopping.
    ConnectionForced = 320 "CONNECTION_FORCED",
    /// The vhost's name is malformed.
    InvalidPath = 402 "INVALID_PATH",
    /// The login failed, a permission is missing, or the name is reserved.
    AccessRefused = 403 "ACCESS_REFUSED",
    /// No such queue or exchange.
    NotFound = 404 "NOT_FOUND",
    /// The queue is exclusive to another connection.
    ResourceLocked = 405 "RESOURCE_LOCKED",
    /// The request is well formed, but its arguments or the current state rule it out.
    PreconditionFailed = 406 "PRECONDITION_FAILED",
    /// A frame cannot be decoded.
    FrameError = 501 "FRAME_ERROR",
    /// A field holds an illegal value.
    SyntaxError = 502 "SYNTAX_ERROR",
    /// The method is out of sequence, or names an unknown exchange type.
    CommandInvalid = 503 "COMMAND_INVALID",
    /// The channel is not open, or is opened twice.
    ChannelError = 504 "CHANNEL_ERROR",
    /// Content frames came out of order.
    UnexpectedFrame = 505 "UNEXPECTED_FRAME",
    /// The broker lacks the resources.
    ResourceError = 506 "RESOURCE_ERROR",
    /// A limit or a rule of the broker forbids it.
    NotAllowed = 530 "NOT_ALLOWED",
    /// The broker does not have this feature.
    NotImplemented = 540 "NOT_IMPLEMENTED",
    /// The broker failed.
    InternalError = 541 "INTERNAL_ERROR",
}

impl ReplyCode {
    pub const fn number(self) -> u16 {
        self as u16
    }

    /// Whether the error ends the whole connection. The others end only their channel.
    pub(crate) const fn closes_connection(self) -> bool {
        matches!(self, Self::ConnectionForced | Self::InvalidPath) || self.number() >= 500
    }
}
