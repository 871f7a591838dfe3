//! A publisher's frames, built once. Sending a message only patches the few bytes that differ, so
//! the cost does not grow with the body.

use lepus::protocols::amqp091::codec::{FRAME_OVERHEAD_BYTES, Method, write_content};

use super::keys::{Keys, UniqueKeys};
use super::payload_header::{PAYLOAD_HEADER_BYTES, PayloadHeader};
use super::topology::Route;
use crate::scenario::Load;

/// Enough to make the system call's own cost vanish, and little enough to stay in a core's cache.
const BATCH_BYTES: usize = 256 * 1024;

/// Copies of one message's frames, side by side. Call `shape` before the first `fill`, and `fill`
/// only once the socket has taken the last batch.
pub struct Template {
    bytes: Vec<u8>,
    channel: u16,
    method_bytes: usize,
    properties: Vec<u8>,
    /// Where the priority is among the properties, if it varies.
    priority_offset: Option<usize>,
    /// The keys to cycle through, and where in a message they go.
    keys: Option<(Keys, usize)>,
    /// The keys for a header, and where their digits are among the properties.
    unique_keys: Option<(UniqueKeys, usize)>,
    layout: Layout,
}

/// What depends on the size of the body and of a frame.
#[derive(Default)]
struct Layout {
    body_bytes: usize,
    frame_max: u32,
    message_bytes: usize,
    capacity: u64,
    payload_header_at: usize,
    properties_at: usize,
}

impl Template {
    pub fn new(load: &Load, route: Route, channel: u16) -> Self {
        let mut bytes = Vec::new();
        Method::BasicPublish {
            exchange: route.exchange,
            routing_key: route.key,
            mandatory: load.mandatory,
            immediate: false,
        }
        .write(channel, &mut bytes);
        // After the key come the octet of flags and the frame's end.
        let key_at = bytes.len() - 2 - route.key.len();

        let encode = |priority, key: &str| {
            let priority = (load.priorities > 1).then_some(priority);
            let keyed =
                (load.key_header.as_ref()).map(|name| load.properties.with_header(name, key));
            let properties = keyed.as_ref().unwrap_or(&load.properties);
            properties.encode(load.persistent, priority)
        };
        let properties = encode(0, UniqueKeys::BLANK);
        let first_difference =
            |other: Vec<u8>| properties.iter().zip(other).position(|(&a, b)| a != b);
        let priority_offset = first_difference(encode(1, UniqueKeys::BLANK));
        let key_offset = first_difference(encode(0, &UniqueKeys::BLANK.replace('0', "1")));
        Self {
            method_bytes: bytes.len(),
            bytes,
            channel,
            properties,
            priority_offset,
            keys: route.varying_keys.map(|keys| (keys, key_at)),
            unique_keys: key_offset.map(|offset| (UniqueKeys::new(), offset)),
            layout: Layout::default(),
        }
    }

    /// Builds the message anew, if either size has changed.
    #[inline]
    pub fn shape(&mut self, body_bytes: usize, frame_max: u32) {
        if body_bytes != self.layout.body_bytes || frame_max != self.layout.frame_max {
            self.build(body_bytes, frame_max);
        }
    }

    fn build(&mut self, body_bytes: usize, frame_max: u32) {
        let Self {
            bytes,
            channel,
            properties,
            ..
        } = self;
        bytes.truncate(self.method_bytes);
        write_content(*channel, properties, &[], frame_max, bytes);
        let header_end = bytes.len();
        let properties_at = header_end - 1 - properties.len();

        // Random, so that a broker or a disk gains nothing by compressing.
        let mut body = vec![0; body_bytes];
        fastrand::fill(&mut body);
        bytes.truncate(self.method_bytes);
        write_content(*channel, properties, &body, frame_max, bytes);
        self.layout = Layout {
            body_bytes,
            frame_max,
            message_bytes: bytes.len(),
            capacity: (BATCH_BYTES / bytes.len()).max(1) as u64,
            payload_header_at: header_end + FRAME_OVERHEAD_BYTES - 1,
            properties_at,
        };
    }

    /// The most messages for one batch.
    pub fn capacity(&self) -> u64 {
        self.layout.capacity
    }

    /// Makes the first `count` copies into the next messages, and returns how many bytes they take
    /// up.
    #[inline]
    pub fn fill(
        &mut self,
        count: usize,
        mut next_payload_header: impl FnMut() -> PayloadHeader,
    ) -> usize {
        let Layout {
            message_bytes,
            payload_header_at,
            properties_at,
            ..
        } = self.layout;
        let batch_bytes = count * message_bytes;
        while self.bytes.len() < batch_bytes {
            self.bytes.extend_from_within(..message_bytes);
        }
        for message in self.bytes[..batch_bytes].chunks_exact_mut(message_bytes) {
            let payload_header = next_payload_header();
            message[payload_header_at..][..PAYLOAD_HEADER_BYTES]
                .copy_from_slice(&payload_header.to_bytes());
            if let Some(offset) = self.priority_offset {
                message[properties_at + offset] = payload_header.series_id.priority();
            }
            if let Some((keys, offset)) = &mut self.unique_keys {
                keys.write_next(&mut message[properties_at + *offset..]);
            }
            if let Some((keys, at)) = &mut self.keys {
                keys.write_next(&mut message[*at..]);
            }
        }
        batch_bytes
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }
}
