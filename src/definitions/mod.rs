//! Definitions are all that an operator has set up: users, vhosts, permissions, policies,
//! exchanges, queues and bindings. This module converts between RabbitMQ's JSON for them and the
//! catalog.
//!
//! - [`commands`] turns the JSON for one object into a catalog command, and [`definition_json`]
//!   writes the JSON for one object.
//! - [`Import`] reads whole files, [`Plan`] tries their entries on a copy of the catalog, and
//!   [`export`](export()) writes a file.
//! - [`bridges`] reads the parameters of shovels and federation.
//! - [`boot_command`] builds what a starting node applies before it serves clients.
//!
//! The module never changes the catalog and never checks permissions. It returns commands, which
//! its callers authorise and submit.

mod boot;
pub(crate) mod bridges;
pub(crate) mod commands;
pub(crate) mod definition_json;
mod differences;
mod error;
mod export;
mod import;
pub(crate) mod json;
mod mirroring;
mod oddities;
pub(crate) mod parameters;
mod plan;
pub(crate) mod properties;
mod vhost_defaults;

pub use self::boot::boot_command;
pub(crate) use self::boot::check_first_start;
pub(crate) use self::error::{Error, Result};
pub(crate) use self::export::{ExportScope, export};
pub(crate) use self::import::Import;
pub(crate) use self::plan::Plan;
pub(crate) use self::vhost_defaults::with_defaults;
