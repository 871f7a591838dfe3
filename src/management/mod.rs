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

pub use actor::Actor;
pub use caller::{Caller, Rank};
pub use definitions::{boot_command, check_first_start};
pub use error::{Error, Result};
pub use service::{Running, Sockets};

use crate::config::Config;
use crate::shard::{Broker, Listener};
use clients::Listings;
use gateway::Gateway;
use insight::Insight;
use rates::Rates;

/// What all requests share.
pub struct Context {
    pub broker: Arc<Broker>,
    pub gateway: Arc<Gateway>,
    pub rates: Rates,
    listings: Listings,
    insight: Insight,
}

impl Context {
    pub fn config(&self) -> &Config {
        &self.broker.config
    }

    pub fn listeners(&self) -> &[Listener] {
        self.broker.listeners.get().map_or(&[], Vec::as_slice)
    }
}
