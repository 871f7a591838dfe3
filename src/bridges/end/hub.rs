//! Does for the ends on this broker what a shard does for its connections: keeps their context
//! current, sends their requests, and hands them their events.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;

use super::local::LocalClient;
use super::mailbox::Mailbox;
use crate::base::{Address, ConnectionId, Error, ErrorKind, LastKeyMap};
use crate::client::ShardContext;
use crate::message::{DeliveryBudget, Events};
use crate::shard::{self, NodeState, ShardMessage};

/// The consumers' windows are sized from this.
const DELIVERY_BUDGET_BYTES: usize = 64 << 20;

pub(crate) struct LocalHub {
    node_state: Arc<NodeState>,
    state: RefCell<HubState>,
}

struct HubState {
    context: ShardContext,
    /// By the serial of their connection ids.
    clients: LastKeyMap<u64, LocalClient>,
    last_serial: u64,
    /// Whether there was an alarm and a lease, and the access version, at the last review.
    reviewed: (bool, bool, u64),
}

/// Dropping it closes its client.
pub(super) struct LocalEnd {
    hub: Rc<LocalHub>,
    serial: u64,
}

impl LocalHub {
    /// Starts the task that takes the thread's inbox.
    pub(in crate::bridges) fn start(node_state: Arc<NodeState>) -> Rc<Self> {
        let mut context = ShardContext::new(
            node_state.server.clone(),
            node_state.catalog.snapshot(),
            node_state.now(),
            fastrand::u64(..),
        );
        context.outbox.budget = DeliveryBudget::new(DELIVERY_BUDGET_BYTES);
        let state = HubState {
            context,
            clients: LastKeyMap::default(),
            // It keeps the names in a cluster's listing apart.
            last_serial: fastrand::u64(..1 << 39),
            reviewed: Default::default(),
        };
        let hub = Rc::new(Self {
            node_state,
            state: RefCell::new(state),
        });
        tokio::task::spawn_local(hub.clone().serve());
        hub
    }

    /// Tells the ends of any change of the alarm, the lease or the vhosts.
    pub(in crate::bridges) fn review(&self) {
        let HubState {
            context,
            clients,
            reviewed,
            ..
        } = &mut *self.state.borrow_mut();
        shard::refresh(context, &self.node_state);
        let present = (
            context.alarm.is_some(),
            context.has_lease,
            context.catalog.access_version(),
        );
        if std::mem::replace(reviewed, present) != present {
            for client in clients.values_mut() {
                client.advance(context);
            }
            self.dispatch(context);
        }
    }

    pub(super) fn open(
        self: &Rc<Self>,
        vhost: &str,
        connection_name: String,
        mailbox: Rc<RefCell<Mailbox>>,
    ) -> Result<LocalEnd, Error> {
        let state = &mut *self.state.borrow_mut();
        shard::refresh(&mut state.context, &self.node_state);
        state.last_serial += 1;
        let serial = state.last_serial;
        let id = ConnectionId {
            shard: self.node_state.inboxes.bridges(),
            serial,
        };
        let client = LocalClient::open(id, vhost, connection_name, mailbox, &mut state.context)?;
        state.clients.insert(serial, client);
        Ok(LocalEnd {
            hub: self.clone(),
            serial,
        })
    }

    async fn serve(self: Rc<Self>) {
        let inboxes = &self.node_state.inboxes;
        let inbox = inboxes.inbox(inboxes.bridges());
        loop {
            poll_fn(|task| inbox.poll_ready(task)).await;
            for message in inbox.take() {
                let state = &mut *self.state.borrow_mut();
                shard::refresh(&mut state.context, &self.node_state);
                state.handle(message);
                self.dispatch(&mut state.context);
            }
            tokio::task::yield_now().await;
        }
    }

    fn dispatch(&self, context: &mut ShardContext) {
        context.pending_counts.flush();
        self.node_state.inboxes.dispatch(&mut context.outbox);
        for submission in context.commands.drain(..) {
            shard::submit_command(&self.node_state, submission);
        }
    }
}

impl HubState {
    fn handle(&mut self, message: ShardMessage) {
        match message {
            ShardMessage::Events(events) => self.handle_events(&events),
            ShardMessage::CommandResult(to, result) => {
                if let Some(client) = self.clients.get_mut(&to.connection.serial) {
                    client.handle_command_result(result, &mut self.context);
                }
            }
            ShardMessage::Inspect(reply) => {
                reply(self.clients.values().map(LocalClient::report).collect())
            }
            ShardMessage::Close(id, reason) => {
                if let Some(client) = self.clients.get_mut(&id.serial) {
                    client.fail(Error::new(ErrorKind::Terminated, reason));
                }
            }
            _ => unreachable!("the rest is sent only to shards"),
        }
    }

    fn handle_events(&mut self, events: &Events) {
        let context = &mut self.context;
        for run in events.runs() {
            if !context.removals.is_empty() {
                context.record_removals(run);
            }
            if let Address::Connection { serial, .. } = run.owner()
                && let Some(client) = self.clients.get_mut(&serial)
            {
                for (to, group) in run.groups() {
                    client.handle_events(to.consumer, group, context);
                }
                client.advance(context);
            } else {
                for (to, event, payload) in run.iter() {
                    context.handle_stray_event(to, event, payload.bytes);
                }
            }
        }
    }
}

impl LocalEnd {
    #[inline]
    pub(super) fn with(&self, action: impl FnOnce(&mut LocalClient, &mut ShardContext)) {
        let HubState {
            context, clients, ..
        } = &mut *self.hub.state.borrow_mut();
        shard::refresh(context, &self.hub.node_state);
        action(
            clients
                .get_mut(&self.serial)
                .expect("a client lasts as long as its end"),
            context,
        );
    }

    pub(super) fn has_credit(&self) -> bool {
        self.hub.state.borrow().clients[&self.serial].has_credit()
    }

    pub(super) fn flush(&self) {
        self.with(|client, context| {
            client.advance(context);
            self.hub.dispatch(context);
        });
    }
}

impl Drop for LocalEnd {
    fn drop(&mut self) {
        let HubState {
            context, clients, ..
        } = &mut *self.hub.state.borrow_mut();
        if let Some(client) = clients.remove(&self.serial) {
            client.close(context);
            self.hub.dispatch(context);
        }
    }
}
