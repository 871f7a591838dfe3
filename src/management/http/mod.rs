//! Serves HTTP: the management thread, its listeners, and what holds for every request.

pub(super) mod body;
pub mod middleware;
pub mod server;
mod service;
mod startup;

pub(crate) use self::service::ManagementThread;
