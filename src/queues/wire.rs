//! What the nodes say to each other about one queue, and the framing that parcels and Raft's entries share.
//!
//! A frame is a payload's length (4 bytes, little-endian), the payload, and a head in postcard's encoding.

use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::quorum::BodyMessage;
use crate::base::{Gauge, LocalCounters, Seq};
use crate::cluster::links::Priority;
use crate::message::{Event, GroupMembers, Meta, QueueMetrics, QueueRequest};

const USUAL_HEAD_BYTES: usize = 64;
const MAX_STRIDE_BYTES: usize = 256 << 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum PeerMessage {
    /// From a relay, in its session of this number.
    ProxyRequest(u32, ProxyRequest),
    /// To a relay, in its session of this number.
    ProxyResponse(u32, ProxyResponse),
    /// Between the replicas of the generation with this number.
    Replica(u64, ReplicaMessage),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProxyRequest {
    Open,
    /// The payload is the message. The relay has had the verdicts on all but the last `open_count` up to this one.
    Publish {
        number: u64,
        open_count: u32,
        meta: Meta,
    },
    Request {
        handle: u32,
        op: QueueRequest,
    },
    /// The relay has taken this many more large messages, and its shard has room for others.
    Received {
        count: u32,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ProxyResponse {
    Opened,
    /// The session's clients have been released.
    Closed,
    /// The payload is the event's message, if it has one.
    Event {
        handle: u32,
        event: Event,
    },
    /// The payload is a [`Status`].
    Status,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ReplicaMessage {
    /// The payload is one of Raft's own messages.
    Raft,
    /// The leader sends no more heartbeats. The link vouches for it instead.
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
    /// The payload is a snapshot's inventory.
    SnapshotDone { term: u64 },
    /// The removal of every message before this is committed.
    LowWaterMark(Seq),
    /// The sender lacks entries that it acknowledged to the leader of this term, and has stored that fact.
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
    /// Each note names the term, index or offer that it is valid for, so any of them is safe to overtake. The parts
    /// of a snapshot keep their order only so that none has to be sent twice.
    pub(crate) fn priority(self) -> Priority {
        match self {
            // `Rest` stands in for heartbeats, so the followers would hold an election if it were late.
            Self::Quiesce { .. } | Self::Forgotten { .. } | Self::DiskBehind | Self::Report => {
                Priority::Control
            }
            _ => Priority::Bulk,
        }
    }
}

/// A queue's counts, as its node tells them to the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct QueueStatus {
    levels: [u64; 8],
    totals: LocalCounters,
    members: Option<Arc<GroupMembers>>,
}

impl QueueStatus {
    pub(crate) fn of(metrics: &QueueMetrics) -> Self {
        Self {
            levels: gauges(metrics).map(Gauge::get),
            totals: metrics.counters.read(),
            members: metrics.members.load_full(),
        }
    }

    /// Sets the levels, and counts what has happened since `earlier`.
    pub(crate) fn show(&self, earlier: Option<&Self>, metrics: &QueueMetrics) {
        gauges(metrics)
            .into_iter()
            .zip(self.levels)
            .for_each(|(gauge, level)| gauge.set(level));
        metrics
            .counters
            .absorb(&self.totals.since(&earlier.unwrap_or(self).totals));
        if earlier.is_none_or(|earlier| earlier.members != self.members) {
            metrics.members.store(self.members.clone());
        }
    }
}

fn gauges(metrics: &QueueMetrics) -> [&Gauge; 8] {
    let QueueMetrics {
        ready,
        ready_bytes,
        unacked,
        unacked_bytes,
        delayed,
        pending_dead_letters: dying,
        consumers,
        ..
    } = metrics;
    [
        ready,
        ready_bytes,
        unacked,
        unacked_bytes,
        delayed,
        dying,
        consumers,
        &metrics.oldest_enqueued_at,
    ]
}

#[inline]
pub(crate) fn put(out: &mut Vec<u8>, head: &impl Serialize, payload: &[u8]) {
    put_with(out, head, |out| extend(out, payload));
}

/// Shows `take` the pieces of a frame, without copying its payload.
pub(crate) fn in_parts(head: &impl Serialize, payload: &[u8], take: impl FnOnce(&[&[u8]])) {
    let mut encoded = Vec::new();
    encode(&mut encoded, head);
    take(&[&(payload.len() as u32).to_le_bytes(), payload, &encoded]);
}

/// Appends a payload. A buffer that has to grow is copied, so it grows in long strides.
#[inline]
pub(crate) fn extend(out: &mut Vec<u8>, payload: &[u8]) {
    let needed_bytes = payload.len() + USUAL_HEAD_BYTES;
    if out.capacity() - out.len() < needed_bytes {
        out.reserve(needed_bytes + MAX_STRIDE_BYTES.min(7 * out.len()));
    }
    out.extend_from_slice(payload);
}

/// Appends a frame whose payload `write` appends.
#[inline]
pub(crate) fn put_with(out: &mut Vec<u8>, head: &impl Serialize, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    out.extend_from_slice(&[0; 4]);
    write(out);
    let payload_bytes = (out.len() - start - 4) as u32;
    out[start..start + 4].copy_from_slice(&payload_bytes.to_le_bytes());
    encode(out, head);
}

#[inline]
pub(crate) fn encode(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect("plain data can be written to memory");
}

/// Each frame's head and payload. Checksums and the links' encryption vouch for the bytes.
pub fn frames<T: DeserializeOwned>(mut rest: &[u8]) -> impl Iterator<Item = (T, &[u8])> {
    std::iter::from_fn(move || {
        let (length, after) = rest.split_first_chunk()?;
        let (payload, after) = after.split_at(u32::from_le_bytes(*length) as usize);
        let head;
        (head, rest) =
            postcard::take_from_bytes(after).expect("all nodes of a cluster write one format");
        Some((head, payload))
    })
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> T {
    postcard::from_bytes(bytes).expect("all nodes of a cluster write one format")
}
