//! A copy of a message with all that its queue knows of it, for a search or a backup.

use serde::{Deserialize, Serialize};

use super::{DeliveryState, Meta};

/// On its way from the queue, it is `status` in postcard's encoding and then `stored`.
#[derive(Clone, Copy, Debug)]
pub struct ScannedMessage<'a> {
    pub status: MessageStatus,
    /// The message in its stored form.
    pub stored: &'a [u8],
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct MessageStatus {
    pub(crate) meta: Meta,
    pub(crate) delivery_state: Option<DeliveryState>,
    /// If not, it is unacked, delayed or dead.
    pub(crate) is_ready: bool,
}

impl<'a> ScannedMessage<'a> {
    /// Appends the encoded form, and returns its size.
    pub(crate) fn write(&self, output: &mut Vec<u8>) -> u32 {
        let start = output.len();
        postcard::to_io(&self.status, &mut *output).expect("plain data can be written to memory");
        output.extend_from_slice(self.stored);
        (output.len() - start) as u32
    }

    /// Reads what [`write`](Self::write) wrote, and may panic on anything else.
    pub fn read(bytes: &'a [u8]) -> Self {
        let (status, stored) = postcard::take_from_bytes(bytes).expect("a queue has written it");
        Self { status, stored }
    }
}
