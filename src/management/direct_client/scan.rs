//! Reads all the messages of a queue, a batch at a time, and changes nothing.

use super::{DirectClient, Fetched};
use crate::base::{Error, Seq};
use crate::catalog::QueueDef;
use crate::message::{MessageStatus, QueueRequest, Reply, ScannedMessage};

/// Messages in any state, in the order of their numbers.
pub(crate) struct ScanBatch {
    pub(crate) messages: Vec<(MessageStatus, Fetched)>,
    /// Where the scan goes on.
    pub(crate) next: Seq,
    /// The number that the queue's next new message gets.
    pub(crate) end: Seq,
}

impl DirectClient {
    /// Reads at most `count` messages with a number of `from` or higher.
    pub(crate) async fn scan(
        &self,
        queue: &QueueDef,
        from: Seq,
        count: u32,
    ) -> Result<ScanBatch, Error> {
        let mut session = self.open_session(Some(queue));
        let response = session
            .call(queue, QueueRequest::Scan { from, count })
            .await?;
        let Reply::Scanned { next, end } = response.reply else {
            unreachable!("a scan ends with Scanned or with an error");
        };
        Ok(ScanBatch {
            messages: response.messages.into_iter().map(take_status).collect(),
            next,
            end,
        })
    }
}

fn take_status(mut fetched: Fetched) -> (MessageStatus, Fetched) {
    let ScannedMessage { status, stored } = ScannedMessage::read(&fetched.stored);
    let status_bytes = fetched.stored.len() - stored.len();
    fetched.stored.drain(..status_bytes);
    (status, fetched)
}
