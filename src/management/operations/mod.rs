//! What can be done through management, as typed functions. The API's handlers and the console's
//! pages both call these, so each rule is written once.
//!
//! An operation must not rely on its caller for any check:
//!
//! - The type of its first parameter states the user tag that it needs, and whether it needs the
//!   lease. See [`rule`](super::access::rule).
//! - It takes names, and looks them up through the [`RequestContext`](super::RequestContext), which
//!   checks the caller's permissions in the vhost.
//! - It takes the settings of a new object as RabbitMQ's JSON fields, and validates them with the
//!   code that also reads a definitions file.
//!
//! An operation never sees a path, a query or a form, and never builds a response.

pub(super) mod append;
pub(super) mod audit;
pub(super) mod backup;
pub(super) mod bindings;
pub(super) mod bridges;
pub(super) mod connections;
pub(super) mod conversion;
pub(super) mod definitions;
pub(super) mod exchanges;
pub(super) mod follows;
pub(super) mod key_backlogs;
pub(super) mod membership;
pub(super) mod messages;
pub(super) mod nodes;
mod pace;
pub(super) mod parameters;
pub(super) mod policies;
pub(super) mod policy_preview;
pub(super) mod queues;
pub(super) mod recovery;
pub(super) mod replicas;
pub(super) mod search;
pub(super) mod transfers;
pub(super) mod users;
pub(super) mod vhosts;
