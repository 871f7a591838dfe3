//! Definitions: all that an operator has set up, as one JSON file in RabbitMQ's format.

mod boot;
mod export;
mod import;
mod mirroring;
mod plan;
mod vhost_defaults;

pub use self::boot::{boot_command, check_first_start};
pub use self::export::export;
pub use self::import::{Import, Report};
pub use self::vhost_defaults::with_defaults;
