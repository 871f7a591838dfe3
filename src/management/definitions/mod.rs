//! Definitions: all that an operator has set up, as one JSON file in RabbitMQ's format.

mod boot;
mod export;
mod import;
mod mirroring;
mod plan;
mod vhost_defaults;

pub use self::boot::boot_command;
pub(crate) use self::boot::check_first_start;
pub(crate) use self::export::export;
pub(crate) use self::import::Import;
pub(crate) use self::vhost_defaults::with_defaults;
