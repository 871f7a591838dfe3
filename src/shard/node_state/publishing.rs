//! What the threads that are not shards publish on the broker's own behalf: events, and the history
//! of an exchange.

use super::NodeState;
use crate::audit::{Actor, Fact, Output, facts_of};
use crate::base::Address;
use crate::catalog::{Destination, Edit, RecentHistory, Routes};
use crate::message::{Message, Outbox};

impl NodeState {
    /// Puts facts in the log, in the audit trail and on the event exchange.
    pub(crate) fn record(&self, actor: &Actor, facts: impl IntoIterator<Item = Fact>) {
        let mut outbox = Outbox::default();
        let mut output = Output {
            catalog: &self.catalog.snapshot(),
            outbox: &mut outbox,
            now: self.now().wall,
        };
        for fact in facts {
            self.server.audit.record(actor, fact, &mut output);
        }
        self.inboxes.dispatch(&mut outbox);
    }

    pub(crate) fn record_edits(&self, actor: &Actor, edits: Vec<Edit>) {
        if !edits.is_empty() {
            self.record(actor, edits.into_iter().flat_map(facts_of));
        }
    }

    pub(super) fn replay_history(&self, history: &RecentHistory, vhost: &str, to: &Destination) {
        let catalog = self.catalog.snapshot();
        let Some(vhost) = catalog.vhost(vhost) else {
            return;
        };
        let mut outbox = Outbox::default();
        let mut routes = Routes::default();
        for stored in history.messages() {
            let message = Message::read(&stored);
            let properties = message.decoded_properties();
            // The default exchange leads to the queue that its key names.
            let (exchange, key) = match to {
                Destination::Queue(name) => (vhost.exchange(""), name.as_bytes()),
                Destination::Exchange(name) => (vhost.exchange(name), message.routing_key),
            };
            if let (Some(exchange), Ok(meta)) = (exchange, message.meta(&properties)) {
                vhost.route(exchange, &[key], &properties, &mut routes);
                outbox.publish(Address::Nobody.into(), &message, meta, routes.queues(), 0);
            }
        }
        self.inboxes.dispatch(&mut outbox);
    }
}
