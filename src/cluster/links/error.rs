//! Why a connection to another node ended. Each text completes a log line about that node.

use super::{Protocols, Refusal};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// What the operating system said.
    #[error("{0}")]
    Io(String),
    #[error("it closed the link")]
    Closed,
    #[error("it does not answer")]
    Silent,
    #[error(
        "it answered small packets, but not full-size ones. Check the MTU along the path, in both \
         directions"
    )]
    NoFullSizePackets,
    #[error("it does not read what it is sent")]
    NotReading,
    #[error("it has given up on the link")]
    Replaced,
    #[error("{0}, which relayed the link, no longer does")]
    RelayLost(crate::base::Name),
    #[error("this node's catalog is too far behind")]
    CatalogBehind,
    #[error("it broke the cluster protocol with {0}")]
    Violation(&'static str),
    #[error("it has another cluster secret")]
    WrongSecret,
    #[error("it did not prove that it has the cluster secret")]
    Unproven,
    #[error("too many wrong cluster secrets were tried lately, so this one was not checked")]
    TooManyGuesses,
    #[error("it does not speak Lepus's cluster protocol ({0})")]
    Foreign(String),
    #[error(
        "it seems to run a release of Lepus with cluster protocol 2, which cannot link with this \
         one. Stop all the nodes, and start them all with the new release"
    )]
    Protocol2,
    #[error("it runs Lepus {release} with cluster protocol {theirs}, and this node speaks {ours}")]
    Incompatible {
        release: String,
        theirs: Protocols,
        ours: Protocols,
    },
    #[error("it has this node's identity, so one data directory is a copy of the other")]
    SameIdentity,
    /// This node refuses the peer.
    #[error("{0}")]
    Refused(Refusal),
    /// The peer refuses this node.
    #[error("it says of this node: {0}")]
    RefusedByPeer(Refusal),
}

impl LinkError {
    /// Whether the peer was reached and the failure is not the network's, so that dialing again at
    /// once would be of no use.
    pub(super) fn is_refusal(&self) -> bool {
        !matches!(
            self,
            Self::Io(_)
                | Self::Closed
                | Self::Silent
                | Self::NoFullSizePackets
                | Self::RelayLost(_)
        )
    }
}
