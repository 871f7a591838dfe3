//! Definitions: all that an operator has set up, as one JSON file in RabbitMQ's format.

mod boot;
mod export;
mod import;

pub use boot::boot_command;
pub use export::export;
pub use import::{Import, Report};
