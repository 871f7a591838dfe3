//! The HTTP side of the broker, on a thread of its own. It reads counts from shared meters and definitions from the
//! catalog's snapshot, and asks the shards only about connections and messages.

mod actor;
pub mod api;
pub mod call;
mod caller;
pub mod clients;
pub mod commands;
mod console;
pub mod definitions;
pub mod document;
pub mod entries;
mod error;
mod figures;
pub mod gateway;
mod insight;
pub mod json;
mod leadership;
mod lease;
pub mod listing;
pub mod messages;
mod nodes;
pub mod parameters;
mod peers;
pub mod prometheus;
pub mod rates;
pub mod server;
mod service;
pub mod site;

use std::sync::Arc;

pub use actor::RequestContext;
pub use caller::{Caller, UserTag};
pub use definitions::{boot_command, check_first_start};
pub use error::{Error, Result};
pub use service::{Running, Sockets};

use crate::config::Config;
use crate::shard::{Listener, NodeState};
use clients::Listings;
use gateway::DirectClient;
use insight::Diagnostics;
use rates::Rates;

/// What all requests share.
pub struct ManagementState {
    pub broker: Arc<NodeState>,
    pub gateway: Arc<DirectClient>,
    pub rates: Rates,
    listings: Listings,
    insight: Diagnostics,
}

impl ManagementState {
    pub fn config(&self) -> &Config {
        &self.broker.config
    }

    pub fn listeners(&self) -> &[Listener] {
        self.broker.listeners.get().map_or(&[], Vec::as_slice)
    }
}
