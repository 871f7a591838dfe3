//! An error together with the method that caused it, as `channel.close` and `connection.close`
//! report it.

use super::codec::{AmqpError, Frame, Method, MethodId, ReplyCode};
use super::output::Output;

#[derive(Debug)]
pub(crate) struct MethodError {
    pub(crate) error: AmqpError,
    /// [`MethodId::NONE`] if no method caused it.
    pub(crate) method: MethodId,
}

impl MethodError {
    pub(crate) fn new(code: ReplyCode, method: MethodId, text: impl Into<String>) -> Self {
        Self {
            error: AmqpError::new(code, text),
            method,
        }
    }

    /// For `map_err`: blames an error on `method`.
    pub(crate) fn of<E: Into<AmqpError>>(method: MethodId) -> impl FnOnce(E) -> Self {
        move |error| Self {
            error: error.into(),
            method,
        }
    }

    /// Writes the close of `channel`, or of the connection if that is 0.
    pub(crate) fn report(&self, channel: u16, output: &mut Output) {
        let reply_code = self.error.code.number();
        let reply_text = &self.error.reply_text();
        let class_id = self.method.class;
        let method_id = self.method.method;
        let close = if channel == 0 {
            Method::ConnectionClose {
                reply_code,
                reply_text,
                class_id,
                method_id,
            }
        } else {
            Method::ChannelClose {
                reply_code,
                reply_text,
                class_id,
                method_id,
            }
        };
        output.method(channel, close);
    }
}

impl From<AmqpError> for MethodError {
    fn from(error: AmqpError) -> Self {
        Self {
            error,
            method: MethodId::NONE,
        }
    }
}

/// Takes the next whole frame off `input`. A `frame_max` of 0 is no limit.
#[inline(always)]
pub(crate) fn take_frame<'a>(
    input: &mut &'a [u8],
    frame_max: u32,
) -> Result<Option<Frame<'a>>, AmqpError> {
    let Some((frame, frame_bytes)) = Frame::parse(input, frame_max)? else {
        return Ok(None);
    };
    *input = &input[frame_bytes..];
    Ok(Some(frame))
}

/// Decodes a method frame, and blames the method that it claims to be if that fails.
#[inline(always)]
pub(crate) fn parse_method(payload: &[u8]) -> Result<Method<'_>, MethodError> {
    Method::parse(payload).map_err(|error| MethodError {
        error,
        method: MethodId::peek(payload).unwrap_or_default(),
    })
}
