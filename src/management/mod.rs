//! The HTTP side of the broker: RabbitMQ's management API, the web console and Prometheus metrics.
//!
//! It runs on a thread of its own. It reads counts from shared metrics and definitions from the
//! catalog's snapshot, and asks the shards only about connections and messages, so that watching a
//! broker does not slow it down.
//!
//! ```text
//! http ─┬─ api ─────┐
//!       └─ console ─┴─ access ─ operations ─┬─ direct_client: the catalog and this node's shards
//!                                           └─ cluster: the other nodes
//! ```
//!
//! The API and the console describe what an operation returns with the same [`documents`].

mod access;
mod api;
mod cluster;
mod console;
mod diagnostics;
mod direct_client;
mod documents;
mod error;
mod format;
mod http;
mod operations;
mod prometheus;
mod rates;

use std::sync::Arc;

use self::access::{Caller, RequestContext, UserTag};
use self::cluster::connections::Listings;
use self::cluster::dead_letter_holds::DeadLetterHolds;
use self::cluster::traffic::RemoteTraffic;
use self::diagnostics::Diagnostics;
use self::direct_client::DirectClient;
use self::error::{Error, Result};
pub(crate) use self::http::ManagementThread;
use self::rates::Rates;
use crate::bridges::Bridges;
use crate::config::Config;
use crate::shard::{Listener, NodeState};

/// What all requests share.
pub(crate) struct ManagementState {
    node_state: Arc<NodeState>,
    direct_client: Arc<DirectClient>,
    bridges: Bridges,
    rates: Rates,
    listings: Listings,
    diagnostics: Diagnostics,
    remote_traffic: RemoteTraffic,
    dead_letter_holds: DeadLetterHolds,
}

impl ManagementState {
    fn config(&self) -> &Config {
        &self.node_state.config
    }

    /// Empty until the node has bound its sockets.
    fn listeners(&self) -> &[Listener] {
        self.node_state.listeners.get().map_or(&[], Vec::as_slice)
    }
}
