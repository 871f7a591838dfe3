//! The id by which an operator names one message.

use std::fmt;
use std::str::FromStr;

use crate::base::{QueueId, Seq};
use crate::management::Error;

/// No other message ever has it, not even in a later queue of the same name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MessageId {
    pub(crate) queue: QueueId,
    pub(crate) seq: Seq,
}

impl fmt::Display for MessageId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:x}-{:x}", self.queue.0, self.seq.0)
    }
}

impl FromStr for MessageId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let number = |digits| u64::from_str_radix(digits, 16).ok();
        let id = text.split_once('-').and_then(|(queue, seq)| {
            Some(Self {
                queue: QueueId(number(queue)?),
                seq: Seq(number(seq)?),
            })
        });
        id.ok_or_else(|| {
            Error::bad_request(format!(
                "'{text:.60}' is not the id of a message, as a peek gives it"
            ))
        })
    }
}
