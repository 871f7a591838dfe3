//! The HTTP side of the broker, on a thread of its own. It reads counts from shared meters and definitions from the
//! catalog's snapshot, and asks the shards only about connections and messages.

pub mod api;
mod caller;
pub mod clients;
mod console;
mod definitions;
mod diagnostics;
pub mod direct_client;
mod error;
mod format;
mod http;
mod leadership;
mod lease;
pub mod listing;
pub mod messages;
mod nodes;
pub mod projection;
pub mod prometheus;
pub mod rates;
mod request_context;
mod rpc;

use std::sync::Arc;

pub(crate) use self::caller::{Caller, UserTag};
use self::clients::Listings;
use self::diagnostics::Diagnostics;
use self::direct_client::DirectClient;
pub(crate) use self::error::{Error, Result};
pub(crate) use self::http::Sockets;
use self::rates::Rates;
pub(crate) use self::request_context::RequestContext;
use crate::config::Config;
use crate::shard::{Listener, NodeState};

/// What all requests share.
pub(crate) struct ManagementState {
    pub(crate) node_state: Arc<NodeState>,
    pub(crate) direct_client: Arc<DirectClient>,
    pub(crate) rates: Rates,
    listings: Listings,
    diagnostics: Diagnostics,
}

impl ManagementState {
    pub(crate) fn config(&self) -> &Config {
        &self.node_state.config
    }

    pub(crate) fn listeners(&self) -> &[Listener] {
        self.node_state.listeners.get().map_or(&[], Vec::as_slice)
    }
}
