//! The console's pages. Each reads its query, calls the operations that it needs, and renders what
//! they return. A page must change nothing: that is left to the actions of its forms.

pub(super) mod activity;
pub(super) mod bindings;
pub(super) mod bridges;
pub(super) mod clients;
pub(super) mod definitions;
pub(super) mod exchanges;
pub(super) mod explain;
pub(super) mod findings;
pub(super) mod follow;
pub(super) mod messages;
pub(super) mod nodes;
pub(super) mod overview;
pub(super) mod policies;
pub(super) mod queues;
pub(super) mod topology;
pub(super) mod users;
pub(super) mod vhosts;
