//! The HTTP side of the broker: RabbitMQ's management API, on a thread of its own. It reads counts from shared meters
//! and definitions from the catalog's snapshot, so however much is asked of it, no shard is held up.

mod actor;
pub mod api;
pub mod call;
mod caller;
pub mod commands;
pub mod definitions;
pub mod document;
pub mod entries;
mod error;
pub mod gateway;
pub mod json;
pub mod listing;
pub mod messages;
pub mod parameters;
pub mod rates;
pub mod server;
pub mod site;

use std::sync::Arc;

pub use actor::Actor;
pub use caller::{Caller, Rank};
pub use definitions::boot_command;
pub use error::{Error, Result};

use crate::catalog::Handle;
use crate::config::Config;
use rates::Rates;

const RABBITMQ_VERSION: &str = "4.2.5";

/// What all requests share.
pub struct Context {
    config: Arc<Config>,
    catalog: Handle,
    pub rates: Rates,
}

impl Context {
    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn catalog(&self) -> &Handle {
        &self.catalog
    }
}
