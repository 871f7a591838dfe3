//! The HTTP side of the broker, on a thread of its own. It reads counts from shared meters and definitions from the
//! catalog's snapshot, and asks the shards only about connections and messages.

pub mod api;
mod caller;
pub mod clients;
pub mod commands;
mod console;
pub mod definition_json;
pub mod definitions;
mod diagnostics;
pub mod direct_client;
mod error;
mod format;
mod http;
pub mod json;
mod leadership;
mod lease;
pub mod listing;
pub mod messages;
mod nodes;
pub mod parameters;
pub mod projection;
pub mod prometheus;
pub mod rates;
mod request_context;
mod rpc;

use std::sync::Arc;

pub use self::caller::{Caller, UserTag};
use self::clients::Listings;
pub use self::definitions::{boot_command, check_first_start};
use self::diagnostics::Diagnostics;
use self::direct_client::DirectClient;
pub use self::error::{Error, Result};
pub use self::http::{Running, Sockets};
use self::rates::Rates;
pub use self::request_context::RequestContext;
use crate::config::Config;
use crate::shard::{Listener, NodeState};

/// What all requests share.
pub struct ManagementState {
    pub node_state: Arc<NodeState>,
    pub direct_client: Arc<DirectClient>,
    pub rates: Rates,
    listings: Listings,
    diagnostics: Diagnostics,
}

impl ManagementState {
    pub fn config(&self) -> &Config {
        &self.node_state.config
    }

    pub fn listeners(&self) -> &[Listener] {
        self.node_state.listeners.get().map_or(&[], Vec::as_slice)
    }
}
