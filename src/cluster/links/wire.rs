//! The control frames with which nodes manage a link, and the versions of the cluster protocol.

use std::fmt;

use bytes::Bytes;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{LinkError, NodeStatus, Refusal};
use crate::base::{Name, NodeId, Timestamp};

/// The versions of the cluster protocol that a node speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protocols {
    pub(crate) oldest: u32,
    pub(crate) newest: u32,
}

impl Protocols {
    /// Raise `newest` with any change to frames, metadata messages, commands or batches that the
    /// last release could not read, and send the new form only to nodes that speak it. `oldest`
    /// must stay at or below the last release's `newest`, or an upgrade cannot roll.
    pub const SUPPORTED: Self = Self {
        oldest: 3,
        newest: 3,
    };

    pub(super) fn highest_shared(self, other: Self) -> Option<u32> {
        let version = self.newest.min(other.newest);
        (version >= self.oldest.max(other.oldest)).then_some(version)
    }
}

impl fmt::Display for Protocols {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "{}", self.newest)
        } else {
            write!(f, "{} to {}", self.oldest, self.newest)
        }
    }
}

/// Each end of a connection sends `Versions`, `Hello` and `Verdict`, each once it has the peer's
/// previous one. Add variants, and fields of a variant, only at the end: a reader ignores what
/// follows the fields that it knows.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ControlFrame {
    Versions {
        protocols: Protocols,
        release: String,
    },
    /// `None` from a node that only wants to know who is there.
    Hello(Option<Sections>),
    /// `None` accepts the peer.
    Verdict(Option<Refusal>),
    /// Makes this connection carry a new link. The node with the lower id asks, and the other
    /// agrees with the same frame. `serial` rises with each link that the asking node starts.
    Start { serial: u64 },
    /// Sent on a link at each change, and at each tick.
    Status(Sections),
    /// The sender will put no more of the link's frames on this connection until `Resume`. The node
    /// with the lower id asks, and the other agrees with the same frame.
    Pause,
    /// The paused link continues on this connection.
    Resume { serial: u64 },
}

impl ControlFrame {
    pub(crate) fn encode(&self) -> Bytes {
        encode(self).into()
    }
}

/// A node that the sender has a direct link to, and will relay to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Neighbor {
    pub(crate) id: NodeId,
    pub(crate) name: Name,
}

/// What a node tells one peer about itself.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Heartbeat {
    pub(crate) status: NodeStatus,
    pub(crate) neighbors: Vec<Neighbor>,
    pub(crate) clock: Option<ClockReading>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct ClockReading {
    pub(crate) sent_at: Timestamp,
    /// By how much the sender has found the receiver's clock to be ahead of its own.
    pub(crate) receiver_lead_millis: u64,
}

/// A [`Heartbeat`] on the wire. It can grow without a new version of the protocol: a reader skips
/// the sections that it does not know, and what follows the fields that it knows in a section.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Sections(Vec<Section>);

#[derive(Debug, Serialize, Deserialize)]
struct Section {
    tag: u32,
    bytes: Vec<u8>,
}

// The tags of sections.
const IDENTITY: u32 = 0;
const STATS: u32 = 1;
const NEIGHBORS: u32 = 2;
const CLOCK: u32 = 3;
const PROGRESS: u32 = 4;

impl Sections {
    fn push(&mut self, tag: u32, value: &impl Serialize) {
        let bytes = encode(value);
        self.0.push(Section { tag, bytes });
    }

    fn get<T: DeserializeOwned>(&self, tag: u32) -> Result<Option<T>, LinkError> {
        let section = self.0.iter().find(|section| section.tag == tag);
        section.map(|section| decode(&section.bytes)).transpose()
    }
}

impl Heartbeat {
    pub(crate) fn to_sections(&self) -> Sections {
        let mut identity = self.status.clone();
        let stats = identity.stats.take();
        let mut sections = Sections(Vec::new());
        sections.push(IDENTITY, &identity);
        if let Some(stats) = &stats {
            sections.push(STATS, stats);
        }
        sections.push(PROGRESS, &identity.progress);
        sections.push(NEIGHBORS, &self.neighbors);
        if let Some(clock) = &self.clock {
            sections.push(CLOCK, clock);
        }
        sections
    }

    pub(crate) fn from_sections(sections: &Sections) -> Result<Self, LinkError> {
        let mut status: NodeStatus = sections
            .get(IDENTITY)?
            .ok_or(LinkError::Violation("a status that names no node"))?;
        status.stats = sections.get(STATS)?;
        status.progress = sections.get(PROGRESS)?.unwrap_or_default();
        Ok(Self {
            status,
            neighbors: sections.get(NEIGHBORS)?.unwrap_or_default(),
            clock: sections.get(CLOCK)?,
        })
    }
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("frames have known lengths")
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, LinkError> {
    postcard::from_bytes(bytes).map_err(|_| LinkError::Violation("a frame that cannot be read"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::links::NodeStats;
    use crate::cluster::links::tests::status;

    #[test]
    fn heartbeat_with_sections_and_fields_of_a_later_release_is_read() {
        let mut status = status(1);
        status.stats = Some(NodeStats::default());
        let heartbeat = Heartbeat {
            status,
            neighbors: Vec::new(),
            clock: None,
        };
        let mut sections = heartbeat.to_sections();
        for section in &mut sections.0 {
            section.bytes.extend(b"a new field");
        }
        sections.push(99, &"a new section");
        sections.0.reverse();
        assert_eq!(Heartbeat::from_sections(&sections), Ok(heartbeat));
    }
}
