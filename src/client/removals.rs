//! The purges and deletions that clients have asked for, until their queues say how many messages
//! went. The shard keeps these, so that they are recorded even if the client has left by then.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::ShardContext;
use crate::audit::{Actor, Fact, Output};
use crate::base::ClientAddress;
use crate::catalog::QueueDef;
use crate::message::{Event, EventRun, QueueRequest, Refusal, Reply};

/// A channel has at most one at a time.
#[derive(Debug, Default)]
pub(crate) struct Removals(BTreeMap<ClientAddress, Removal>);

#[derive(Debug)]
pub(crate) struct Removal {
    pub(crate) actor: Actor,
    queue: Arc<QueueDef>,
    /// A purge or a delete.
    request: QueueRequest,
    /// A deletion takes these too, and its reply does not count them.
    unacked_count: u64,
}

impl Removals {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn expect(&mut self, reply_to: ClientAddress, removal: Removal) {
        self.0.insert(reply_to, removal);
    }
}

impl Removal {
    pub(crate) fn new(actor: Actor, queue: &Arc<QueueDef>, request: QueueRequest) -> Self {
        Self {
            actor,
            queue: queue.clone(),
            request,
            unacked_count: queue.metrics.unacked.get(),
        }
    }

    /// What has happened, by the queue's reply. `None` if nothing has.
    pub(crate) fn fact(&self, reply: Reply) -> Option<Fact> {
        let (mut fact, unreported_count) = match self.request {
            QueueRequest::Purge => (Fact::of_queue("queue.purged", &self.queue), 0),
            _ => (Fact::queue_deleted(&self.queue, 0), self.unacked_count),
        };
        match reply {
            Reply::Removed(count) => Some(fact.affecting(u64::from(count) + unreported_count)),
            Reply::Refused(Refusal::Interrupted) => {
                fact.message_count = None;
                Some(fact.with("outcome", "unknown"))
            }
            _ => None,
        }
    }
}

impl ShardContext {
    /// Records the removals that these events end. Call it before the events are handled.
    #[cold]
    pub(crate) fn record_removals(&mut self, events: EventRun) {
        for (to, event, _) in events.iter() {
            if let Event::Reply(reply) = event
                && reply != Reply::Released
                && let Some(removal) = self.removals.0.remove(&to)
                && let Some(fact) = removal.fact(reply)
            {
                self.record(&removal.actor, fact);
            }
        }
    }

    pub(crate) fn record(&mut self, actor: &Actor, fact: Fact) {
        let mut output = Output {
            catalog: &self.catalog,
            outbox: &mut self.outbox,
            now: self.now.wall,
        };
        self.server.audit.record(actor, fact, &mut output);
    }
}
