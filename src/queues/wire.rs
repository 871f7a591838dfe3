//! What the nodes say to each other about one queue, and the framing that peer batches and Raft
//! entries share.
//!
//! A frame is a payload's length (4 bytes, little-endian), the payload, and a trailer in postcard's
//! encoding. postcard encodes by position, so never reorder
//! the variants or fields of these types.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::quorum::BodyMessage;
use crate::base::{Gauge, LocalCounters, Seq};
use crate::cluster::links::{ByteChain, Priority};
use crate::message::{Event, GroupMembers, Meta, QueueMetrics, QueueRequest};

/// Room for a frame's trailer, which is reserved along with that for its payload.
const USUAL_TRAILER_BYTES: usize = 64;
/// A buffer that must grow reserves this many times its length, up to `MAX_GROWTH_BYTES`.
const GROWTH_FACTOR: usize = 7;
const MAX_GROWTH_BYTES: usize = 256 << 10;

/// The trailer of a frame in a peer batch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    /// From a proxy, in its session of this number.
    ProxyRequest(u32, ProxyRequest),
    /// To a proxy, in its session of this number.
    ProxyResponse(u32, ProxyResponse),
    /// Between the replicas of the generation with this number.
    Replica(u64, ReplicaMessage),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProxyRequest {
    /// Asks for a session. The node that serves the queue answers, now or once it does.
    Open,
    /// The payload is a `PackedRun` of the messages.
    Publish(PublishHeader),
    /// A request of the client that the proxy calls `handle`.
    Request { handle: u32, request: QueueRequest },
    /// The proxy has taken this many more large messages, and its shard has room for others.
    Received { count: u32 },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PublishHeader {
    /// The number of the run's first message. Numbers rise with each publish of one node to one
    /// queue, even across restarts.
    pub(crate) first_number: u64,
    /// The proxy's oldest unfinished run begins at `first_number + 1 - unconfirmed_span`. It never
    /// repeats an earlier publish, so replicas may forget those outcomes.
    pub(crate) unconfirmed_span: u32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProxyResponse {
    Opened,
    /// The queue's leader has changed, and the session's clients have been released.
    Closed,
    /// The payload is the event's message, if it has one.
    Event {
        handle: u32,
        event: Event,
    },
    /// The payload is a `QueueStatus`.
    Status,
    /// Consecutive deliveries to one client. The payload has a frame for each, of its message and
    /// its `Delivery`.
    Deliveries {
        handle: u32,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ReplicaMessage {
    /// The payload is one of Raft's own messages.
    Raft,
    /// The leader sends no more heartbeats. The link's failure detector watches it instead.
    Quiesce { term: u64, commit: u64 },
    /// The sender has a replica that the catalog does not want.
    Unwanted,
    /// The addressee is no member as of this entry.
    Retire { term: u64, index: u64 },
    /// The leader has more of a snapshot to send.
    SnapshotOffer { number: u64 },
    /// Takes up an offer, for the messages at and after `from`.
    SnapshotRequest { number: u64, from: Seq },
    /// The payload is a message that was live when the entry `applied` had been applied.
    SnapshotChunk { applied: u64, seq: Seq, meta: Meta },
    /// The payload is a snapshot's index of live messages.
    SnapshotDone { term: u64 },
    /// The removal of every message before this is committed.
    LowWaterMark(Seq),
    /// The sender lacks entries that it acknowledged to the leader of this term, and has stored
    /// that fact.
    Forgotten { term: u64 },
    /// The sender's disk, and not the link, is why it has not acknowledged more.
    DiskBehind,
    /// The sender has no leader. The payload is its `ReplicaReport`.
    Report,
    /// A step in the repair of one damaged message.
    Body(Seq, BodyMessage),
    /// The sender's Raft log is damaged, and it asks for a `LogStatus`.
    LogPoll,
    /// The payload says how far the sender's Raft log goes.
    LogStatus,
}

impl ReplicaMessage {
    /// Each message names the term, index or offer that it is valid for, so any of them is safe to
    /// overtake. The parts of a snapshot keep their order only so that none has to be sent twice.
    ///
    /// This is not used for `Raft`. The replica sends Raft's appends as bulk, and its other
    /// messages as control.
    pub(crate) fn priority(self) -> Priority {
        match self {
            // `Quiesce` stands in for heartbeats, so if it were late there would be an election.
            Self::Quiesce { .. } | Self::Forgotten { .. } | Self::DiskBehind | Self::Report => {
                Priority::Control
            }
            _ => Priority::Bulk,
        }
    }
}

/// A queue's counts, as the node that serves it sends them to the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct QueueStatus {
    gauges: [u64; 13],
    totals: LocalCounters,
    members: Option<Arc<GroupMembers>>,
}

impl QueueStatus {
    pub(crate) fn of(metrics: &QueueMetrics) -> Self {
        Self {
            gauges: gauges(metrics).map(Gauge::get),
            totals: metrics.counters.read(),
            members: metrics.members.load_full(),
        }
    }

    /// Brings this node's metrics of the queue up to date. `previous` is the session's last status.
    pub(crate) fn update_metrics(&self, previous: Option<&Self>, metrics: &QueueMetrics) {
        for (gauge, value) in gauges(metrics).into_iter().zip(self.gauges) {
            gauge.set(value);
        }
        // Each node has totals of its own, so a session's first status only sets the baseline.
        let start = previous.unwrap_or(self);
        metrics.counters.absorb(&self.totals.since(&start.totals));
        if previous.is_none_or(|previous| previous.members != self.members) {
            metrics.members.store(self.members.clone());
        }
    }
}

/// Their order is part of the protocol.
fn gauges(metrics: &QueueMetrics) -> [&Gauge; 13] {
    [
        &metrics.ready,
        &metrics.ready_bytes,
        &metrics.unacked,
        &metrics.unacked_bytes,
        &metrics.delayed,
        &metrics.pending_dead_letters,
        &metrics.consumers,
        &metrics.oldest_enqueued_at,
        &metrics.transient,
        &metrics.transient_bytes,
        &metrics.remembered_keys,
        &metrics.last_key_evicted_at,
        &metrics.held_back,
    ]
}

/// Appends a frame.
#[inline]
pub(crate) fn put(buffer: &mut Vec<u8>, trailer: &impl Serialize, payload: &[u8]) {
    put_with(buffer, trailer, |buffer| extend(buffer, payload));
}

/// Appends a frame whose payload is these parts, of which the long ones are shared and not copied.
#[inline]
pub(crate) fn put_shared(chain: &mut ByteChain, trailer: &impl Serialize, payload: &[Bytes]) {
    let payload_bytes: usize = payload.iter().map(Bytes::len).sum();
    let length = (payload_bytes as u32).to_le_bytes();
    chain.tail().extend_from_slice(&length);
    for part in payload {
        chain.push(part);
    }
    encode(chain.tail(), trailer);
}

/// Makes room for this many frames, whose payloads have `payload_bytes` in all.
pub(crate) fn reserve(buffer: &mut Vec<u8>, frame_count: usize, payload_bytes: usize) {
    buffer.reserve(payload_bytes + frame_count * USUAL_TRAILER_BYTES);
}

/// Shows `take` the pieces of a frame, without copying its payload.
pub(crate) fn in_parts(trailer: &impl Serialize, payload: &[u8], take: impl FnOnce(&[&[u8]])) {
    let mut encoded = Vec::new();
    encode(&mut encoded, trailer);
    take(&[&(payload.len() as u32).to_le_bytes(), payload, &encoded]);
}

/// Appends a payload. A buffer that has to grow is copied, so it grows by much at a time.
#[inline]
pub(crate) fn extend(buffer: &mut Vec<u8>, payload: &[u8]) {
    let needed_bytes = payload.len() + USUAL_TRAILER_BYTES;
    if buffer.capacity() - buffer.len() < needed_bytes {
        buffer.reserve(needed_bytes + MAX_GROWTH_BYTES.min(GROWTH_FACTOR * buffer.len()));
    }
    buffer.extend_from_slice(payload);
}

/// Appends a frame whose payload `write` appends.
#[inline]
pub(crate) fn put_with(
    buffer: &mut Vec<u8>,
    trailer: &impl Serialize,
    write: impl FnOnce(&mut Vec<u8>),
) {
    let start = buffer.len();
    buffer.extend_from_slice(&[0; 4]);
    write(buffer);
    let payload_bytes = (buffer.len() - start - 4) as u32;
    buffer[start..start + 4].copy_from_slice(&payload_bytes.to_le_bytes());
    encode(buffer, trailer);
}

#[inline]
pub(crate) fn encode(buffer: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, buffer).expect("plain data can be written to memory");
}

/// Each frame's trailer and payload. It panics on bytes that are not frames, so they must have
/// passed the store's checksums or a link's authentication.
pub(crate) fn frames<T: DeserializeOwned>(mut rest: &[u8]) -> impl Iterator<Item = (T, &[u8])> {
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (payload, after) = after.split_at(u32::from_le_bytes(*length) as usize);
        let (trailer, after) =
            postcard::take_from_bytes(after).expect("all nodes of a cluster write one format");
        rest = after;
        Some((trailer, payload))
    })
}

/// As [`frames`], for a peer batch. Each payload shares the buffer that it came in.
pub fn peer_messages(batch: ByteChain) -> impl Iterator<Item = (PeerMessage, Bytes)> {
    let mut rest = batch.into_reader();
    std::iter::from_fn(move || {
        let payload_bytes = rest.try_get_u32_le().ok()?;
        let payload = rest.copy_to_bytes(payload_bytes as usize);
        // A trailer is written in one go, so it lies in one part of the chain.
        let (message, after) = postcard::take_from_bytes(rest.chunk())
            .expect("all nodes of a cluster write one format");
        let trailer_bytes = rest.chunk().len() - after.len();
        rest.advance(trailer_bytes);
        Some((message, payload))
    })
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes).expect("all nodes of a cluster write one format")
}
