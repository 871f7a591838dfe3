//! What the shard lends to its queues with each call.

use crate::audit::{Actor, Fact};
use crate::base::{ChannelAddress, Now};
use crate::catalog::{Catalog, Command, Routes};
use crate::message::{Outbox, ShardCounters};
use crate::routing::RoutingBudget;

/// A command on its way from a shard to the catalog.
#[derive(Debug)]
pub struct Submission {
    pub command: Command,
    /// The channel that waits for the outcome, and its user. `None` if a queue has sent it.
    pub sender: Option<(ChannelAddress, Actor)>,
}

/// The queues' view of the node, and the places for their output.
pub(crate) struct QueueContext<'a> {
    pub(crate) now: Now,
    pub(crate) catalog: &'a Catalog,
    /// Whether `catalog` is known to hold every change that any node has acknowledged. Dead
    /// letters are routed only while it is.
    pub(crate) has_lease: bool,
    pub(crate) outbox: &'a mut Outbox,
    /// Changes for the catalog. Queues add theirs with [`submit`](Self::submit).
    pub(crate) commands: &'a mut Vec<Submission>,
    /// What queues have done unasked, for the audit trail.
    pub(crate) facts: &'a mut Vec<Fact>,
    /// Scratch space for routing dead letters.
    pub(crate) routes: &'a mut Routes,
    pub(crate) routing_budget: &'a mut RoutingBudget,
    pub(crate) counters: &'a ShardCounters,
}

impl QueueContext<'_> {
    /// Asks the catalog for a change. No reply comes: a queue repeats its command until it sees
    /// the change.
    pub(super) fn submit(&mut self, mut command: Command) {
        // A queue that is deleted from here keeps its dead letters until they have left.
        command.keep_dead_letters(self.now.wall);
        self.commands.push(Submission {
            command,
            sender: None,
        });
    }

    /// The same context for a shorter time, to put into a larger one.
    pub(super) fn reborrow(&mut self) -> QueueContext<'_> {
        QueueContext {
            now: self.now,
            catalog: self.catalog,
            has_lease: self.has_lease,
            outbox: self.outbox,
            commands: self.commands,
            facts: self.facts,
            routes: self.routes,
            routing_budget: self.routing_budget,
            counters: self.counters,
        }
    }
}
