//! A publisher's frames, built once. Sending a message only patches the few bytes that differ, so
//! the cost does not grow with the body.

use lepus::message::Properties;
use lepus::protocols::amqp091::codec::{FRAME_OVERHEAD_BYTES, Method, write_content};

use super::payload_header::{PAYLOAD_HEADER_BYTES, PayloadHeader};
use super::topology::{TopicKeys, Topology};
use crate::client::CHANNEL;

/// Enough to make the system call's own cost vanish, and little enough to stay in a core's cache.
const BATCH_BYTES: usize = 256 * 1024;

/// Copies of one message's frames, side by side.
pub struct Template {
    bytes: Vec<u8>,
    message_bytes: usize,
    payload_header_at: usize,
    priority_at: Option<usize>,
    /// The keys to cycle through, and where in a message they go.
    keys: Option<(TopicKeys, usize)>,
}

impl Template {
    pub fn new(topology: &Topology, publisher: usize, frame_max: u32) -> Self {
        let load = &topology.load;
        let (exchange, routing_key, keys) = topology.route(publisher);
        let mut bytes = Vec::new();
        Method::BasicPublish {
            exchange,
            routing_key,
            mandatory: load.mandatory,
            immediate: false,
        }
        .write(CHANNEL, &mut bytes);
        // After the key come the octet of flags and the frame's end.
        let key_at = bytes.len() - 2 - routing_key.len();

        let delivery_mode = load.persistent.then_some(2);
        let priority = (load.priorities > 1).then_some(0);
        let mut properties = Vec::new();
        Properties {
            delivery_mode,
            priority,
            ..Properties::default()
        }
        .encode(&mut properties);
        let mut header = Vec::new();
        write_content(CHANNEL, &properties, &[], frame_max, &mut header);
        let header_end = bytes.len() + header.len();

        // Random, so that a broker or a disk gains nothing by compressing.
        let mut body = vec![0; load.body_bytes];
        fastrand::fill(&mut body);
        write_content(CHANNEL, &properties, &body, frame_max, &mut bytes);
        Self {
            message_bytes: bytes.len(),
            bytes,
            payload_header_at: header_end + FRAME_OVERHEAD_BYTES - 1,
            priority_at: priority.map(|_| header_end - 2),
            keys: keys.map(|keys| (keys, key_at)),
        }
    }

    /// The most messages for one batch.
    pub fn capacity(&self) -> u64 {
        (BATCH_BYTES / self.message_bytes).max(1) as u64
    }

    /// Makes the first `count` copies into the next messages, and returns how many bytes they take
    /// up.
    #[inline]
    pub fn fill(
        &mut self,
        count: usize,
        mut next_payload_header: impl FnMut() -> PayloadHeader,
    ) -> usize {
        let batch_bytes = count * self.message_bytes;
        while self.bytes.len() < batch_bytes {
            self.bytes.extend_from_within(..self.message_bytes);
        }
        for message in self.bytes[..batch_bytes].chunks_exact_mut(self.message_bytes) {
            let payload_header = next_payload_header();
            message[self.payload_header_at..][..PAYLOAD_HEADER_BYTES]
                .copy_from_slice(&payload_header.to_bytes());
            if let Some(at) = self.priority_at {
                message[at] = payload_header.series_id.priority();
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
