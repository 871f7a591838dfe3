//! The ways in which a broker ends a connection or a channel.

use lepus::protocols::amqp091::codec::{Method, ReplyCode};

/// The connection is of no more use, though the broker has refused nothing.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Disconnect(pub &'static str);

/// The broker closed the channel or the connection.
#[derive(Debug, thiserror::Error)]
#[error("the broker closed the {scope}: {code} {text}")]
pub struct Refusal {
    scope: &'static str,
    code: u16,
    text: String,
}

impl Refusal {
    /// Answers a close from the broker and turns it into an error. Any other method passes.
    pub fn check(method: &Method, channel: u16, out: &mut Vec<u8>) -> Result<(), Self> {
        let (scope, code, text) = match *method {
            Method::ChannelClose {
                reply_code,
                reply_text,
                ..
            } => {
                Method::ChannelCloseOk.write(channel, out);
                ("channel", reply_code, reply_text)
            }
            Method::ConnectionClose {
                reply_code,
                reply_text,
                ..
            } => {
                Method::ConnectionCloseOk.write(0, out);
                ("connection", reply_code, reply_text)
            }
            _ => return Ok(()),
        };
        Err(Self {
            scope,
            code,
            text: text.replace(char::is_control, " "),
        })
    }

    pub fn is(error: &anyhow::Error, code: ReplyCode) -> bool {
        error
            .downcast_ref::<Self>()
            .is_some_and(|refusal| refusal.code == code.number())
    }
}
