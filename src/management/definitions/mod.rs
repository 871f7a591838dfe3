//! Definitions: all that an operator has set up, as one JSON file in RabbitMQ's format.

mod boot;
mod export;
mod import;
mod mirroring;
mod plan;
mod vhost_defaults;

pub use boot::{boot_command, check_first_start};
pub use export::export;
pub use import::{Import, Report};
pub use vhost_defaults::with_defaults;
