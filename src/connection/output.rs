//! The frames that wait for the socket. An idle connection holds no buffer.

use crate::amqp::{Method, write_content, write_heartbeat};
use crate::message::Message;

/// A client that leaves this much of its replies, confirms and returns unread is itself no longer read.
const MAX_REPLY_BYTES: usize = 1 << 20;
const MAX_FIRST_ALLOCATION_BYTES: usize = 1 << 20;

#[derive(Debug, Default)]
pub struct Output {
    bytes: Vec<u8>,
    written: usize,
    /// How many of `bytes` are deliveries. Consumers' windows bound those.
    delivery_bytes: usize,
    /// Room for the next burst, going by the last few. A buffer that has to grow is copied.
    guess_bytes: usize,
}

impl Output {
    pub fn pending(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    pub fn is_backed_up(&self) -> bool {
        self.bytes.len() - self.delivery_bytes > MAX_REPLY_BYTES
    }

    pub fn advance(&mut self, written: usize) {
        self.written += written;
        if self.written == self.bytes.len() {
            let guess_bytes = (2 * self.written)
                .max(self.guess_bytes / 4 * 3)
                .min(MAX_FIRST_ALLOCATION_BYTES);
            *self = Self {
                guess_bytes,
                ..Self::default()
            };
        }
    }

    pub fn raw(&mut self, bytes: &[u8]) {
        self.buffer().extend_from_slice(bytes);
    }

    pub fn heartbeat(&mut self) {
        write_heartbeat(self.buffer());
    }

    pub fn method(&mut self, channel: u16, method: Method) {
        method.write(channel, self.buffer());
    }

    #[inline(always)]
    pub fn message(&mut self, channel: u16, method: Method, message: &Message, frame_max: u32) {
        let start = self.bytes.len();
        let bytes = self.buffer();
        method.write(channel, bytes);
        write_content(channel, message.properties, message.body, frame_max, bytes);
        if matches!(method, Method::BasicDeliver { .. }) {
            self.delivery_bytes += self.bytes.len() - start;
        }
    }

    #[inline]
    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.bytes.capacity() == 0 {
            self.bytes.reserve(self.guess_bytes);
        }
        &mut self.bytes
    }
}
