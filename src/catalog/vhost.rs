//! A vhost: its exchanges, queues and bindings, and the indexes over them.
//!
//! The methods that change a vhost keep the indexes in step, and enforce none of AMQP's rules. That
//! is left to `topology`, so that live commands and the replay of records can share these methods.

use std::sync::Arc;

use imbl::OrdMap;

use super::exchange::{DEFAULT_EVENT_VHOST, EVENT_EXCHANGE, ExchangeDeclare, PREDECLARED};
use super::policies::Policies;
use super::{
    BindingDef, BridgeParameter, Component, Destination, Exchange, QueueDef, precondition_failed,
};
use crate::base::{
    ConnectionId, Error, ErrorKind, LocalCounters, Name, NodeId, QueueId, Quota, SharedCounters,
};
use crate::message::{QueueKind, Table};
use crate::routing::{HashMap, SmallMap, Target};

#[derive(Clone, Debug)]
pub struct Vhost {
    pub(crate) name: Name,
    pub(crate) description: Arc<str>,
    pub(crate) tags: Arc<[String]>,
    /// The vhost's own choice if `has_own_queue_type`, and otherwise the node's default.
    pub(crate) default_queue_type: QueueKind,
    pub(super) has_own_queue_type: bool,
    /// Whether the vhost is protected from deletion.
    pub(crate) protected: bool,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_queues: Option<u64>,
    pub(crate) connections: Quota,
    pub(crate) metrics: Arc<SharedCounters>,
    /// What the other nodes have counted, as far as management has heard.
    pub(crate) remote_metrics: Arc<SharedCounters>,
    pub(super) policies: Policies,
    pub(super) bridge_parameters: OrdMap<(Component, Name), BridgeParameter>,
    /// The member of a cluster whose catalog this is.
    node: Option<NodeId>,
    exchanges: HashMap<Name, Arc<Exchange>>,
    /// The exchange without a name. It is in `exchanges` too, but most publishes go through it, and
    /// this saves them a look-up.
    default_exchange: Arc<Exchange>,
    queues: HashMap<Name, Arc<QueueDef>>,
    /// `queues` without the reply queues, in order, so that a page of a listing needs no sort.
    listed_queues: OrdMap<Name, Arc<QueueDef>>,
    /// Deleted queues that may still hold dead letters. Several may have had the same name.
    draining_queues: OrdMap<QueueId, Arc<QueueDef>>,
    /// The bindings by destination. Each exchange holds those of which it is the source.
    inbound: HashMap<Destination, SmallMap<Arc<BindingDef>, ()>>,
}

impl Vhost {
    /// The counts of all nodes together.
    pub(crate) fn cluster_counters(&self) -> LocalCounters {
        let mut counters = self.metrics.read();
        counters.absorb(&self.remote_metrics.read());
        counters
    }

    pub(super) fn new(name: Name, default_queue_type: QueueKind, node: Option<NodeId>) -> Self {
        let mut exchanges: HashMap<Name, Arc<Exchange>> = HashMap::default();
        let events = (&*name == DEFAULT_EVENT_VHOST).then_some((EVENT_EXCHANGE, "topic"));
        for (exchange, kind) in PREDECLARED.into_iter().chain(events) {
            let exchange = predeclared_exchange(&name, exchange, kind);
            exchanges.insert(exchange.name.clone(), Arc::new(exchange));
        }
        Self {
            node,
            default_exchange: exchanges[""].clone(),
            exchanges,
            name,
            description: Arc::default(),
            tags: Arc::default(),
            default_queue_type,
            has_own_queue_type: false,
            protected: false,
            max_connections: None,
            max_queues: None,
            connections: Quota::default(),
            metrics: Arc::default(),
            remote_metrics: Arc::default(),
            policies: Policies::default(),
            bridge_parameters: OrdMap::new(),
            queues: HashMap::default(),
            listed_queues: OrdMap::new(),
            draining_queues: OrdMap::new(),
            inbound: HashMap::default(),
        }
    }

    #[inline]
    pub fn exchange(&self, name: &str) -> Option<&Exchange> {
        if name.is_empty() {
            return Some(&self.default_exchange);
        }
        self.exchanges.get(name).map(Arc::as_ref)
    }

    pub fn queue(&self, name: &str) -> Option<&Arc<QueueDef>> {
        self.queues.get(name)
    }

    pub(crate) fn find_exchange(&self, name: &str) -> Result<&Exchange, Error> {
        self.exchange(name)
            .ok_or_else(|| self.not_found("exchange", name))
    }

    pub(crate) fn find_queue(&self, name: &str) -> Result<&Arc<QueueDef>, Error> {
        self.queue(name)
            .ok_or_else(|| self.not_found("queue", name))
    }

    /// The queue, unless it is exclusive to a connection other than `by`.
    pub(crate) fn usable_queue(
        &self,
        name: &str,
        by: Option<ConnectionId>,
    ) -> Result<&Arc<QueueDef>, Error> {
        let queue = self.find_queue(name)?;
        if queue.owner.is_none() || queue.owner == by {
            Ok(queue)
        } else {
            Err(self.locked_error(name))
        }
    }

    /// In no particular order.
    pub(crate) fn exchanges(&self) -> impl ExactSizeIterator<Item = &Arc<Exchange>> {
        self.exchanges.values()
    }

    /// The queues that clients declared, in the order of their names.
    pub(crate) fn queues(&self) -> impl ExactSizeIterator<Item = &Arc<QueueDef>> {
        self.listed_queues.values()
    }

    /// Those of [`queues`](Self::queues) whose names are not below `first`.
    pub(super) fn queues_from(&self, first: Name) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.listed_queues.range(first..).map(|(_, queue)| queue)
    }

    /// The deleted queues that may still hold dead letters, oldest first.
    pub(crate) fn draining_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.draining_queues.values()
    }

    /// The queues of its delayed and deduplication exchanges, in no particular order.
    pub(crate) fn holding_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.exchanges()
            .filter_map(|exchange| exchange.holding_queue.as_ref())
    }

    /// Finds a queue that may be hidden. A holding queue has its exchange's name.
    pub(crate) fn queue_with_id(&self, name: &str, id: QueueId) -> Option<&Arc<QueueDef>> {
        let holding_queue = self
            .exchange(name)
            .and_then(|exchange| exchange.holding_queue.as_ref());
        [
            self.queue(name),
            holding_queue,
            self.draining_queues.get(&id),
        ]
        .into_iter()
        .flatten()
        .find(|def| def.queue.id == id)
    }

    pub(crate) fn all_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.queues
            .values()
            .chain(self.holding_queues())
            .chain(self.draining_queues())
    }

    /// How many queues, exchanges and bindings it has.
    pub(super) fn definition_count(&self) -> usize {
        let bindings = self.exchanges().map(|exchange| exchange.bindings.len());
        self.queues.len() + self.exchanges.len() + bindings.sum::<usize>()
    }

    /// The bindings that lead to a queue or exchange, by source and key.
    pub(crate) fn bindings_to(&self, destination: &Destination) -> Vec<&Arc<BindingDef>> {
        let mut bindings = Vec::new();
        if let Some(inbound) = self.inbound.get(destination) {
            inbound.for_each(|binding, ()| bindings.push(binding));
        }
        bindings.sort_unstable();
        bindings
    }

    pub(crate) fn has_binding(&self, binding: &BindingDef) -> bool {
        self.inbound
            .get(&binding.destination)
            .is_some_and(|inbound| inbound.get(binding).is_some())
    }

    /// Whether both ends outlive a restart.
    pub(crate) fn is_durable(&self, binding: &BindingDef) -> bool {
        let is_durable = |name| self.exchange(name).is_some_and(|exchange| exchange.durable);
        is_durable(&binding.source)
            && match &binding.destination {
                Destination::Queue(name) => self
                    .queue(name)
                    .is_some_and(|queue| queue.settings.survives_restart),
                Destination::Exchange(name) => is_durable(name),
            }
    }

    pub(super) fn put_exchange(&mut self, exchange: Exchange) {
        let exchange = Arc::new(exchange);
        if exchange.name.is_empty() {
            self.default_exchange = exchange.clone();
        }
        self.exchanges.insert(exchange.name.clone(), exchange);
    }

    pub(super) fn add_event_exchange(&mut self) {
        if self.exchange(EVENT_EXCHANGE).is_none() {
            self.put_exchange(predeclared_exchange(&self.name, EVENT_EXCHANGE, "topic"));
        }
    }

    /// Adds or replaces a queue, hidden or not.
    pub(super) fn put_queue(&mut self, queue: Arc<QueueDef>) {
        if queue.is_draining() {
            self.draining_queues.insert(queue.queue.id, queue);
            return;
        }
        if queue.settings.kind == QueueKind::Holding {
            if let Some(exchange) = self.exchanges.get_mut(&queue.name) {
                Arc::make_mut(exchange).holding_queue = Some(queue);
            }
            return;
        }
        if queue.settings.kind != QueueKind::Reply {
            self.listed_queues.insert(queue.name.clone(), queue.clone());
        }
        self.queues.insert(queue.name.clone(), queue);
    }

    /// Removes an exchange, and the bindings from it and to it.
    pub(super) fn remove_exchange(&mut self, name: &Name) -> Option<Arc<Exchange>> {
        self.unbind_all(&Destination::Exchange(name.clone()));
        let exchange = self.exchanges.remove(name)?;
        for binding in exchange.bindings() {
            self.remove_inbound(binding);
        }
        Some(exchange)
    }

    /// Removes a queue and its bindings, and returns the exchanges that it was bound to.
    pub(super) fn remove_queue(&mut self, name: &Name) -> Vec<Name> {
        let sources = self.unbind_all(&Destination::Queue(name.clone()));
        self.listed_queues.remove(name);
        self.queues.remove(name);
        sources
    }

    pub(super) fn remove_draining_queue(&mut self, id: QueueId) -> Option<Arc<QueueDef>> {
        self.draining_queues.remove(&id)
    }

    /// Fails if either end is missing, or if the source's type cannot take this binding.
    pub(super) fn bind(&mut self, mut binding: BindingDef) -> Result<(), Error> {
        if self.has_binding(&binding) {
            return Ok(());
        }
        // With the exchange's own copy of its name, all its bindings share one allocation.
        binding.source = self.find_exchange(&binding.source)?.name.clone();
        let target = self.target(&binding.destination)?;
        let is_routed_here = self.is_routed_here(&binding)?;
        if let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut) {
            if is_routed_here {
                let added = source.router.add(binding.rule(&target));
                added.map_err(|why| precondition_failed(why.to_string()))?;
            }
            let binding = Arc::new(binding);
            source.bindings.insert(binding.clone());
            self.inbound
                .entry(binding.destination.clone())
                .or_default()
                .get_or_insert(binding, || ());
        }
        Ok(())
    }

    /// An `x-local-random` exchange routes only to the queues of the node that has the message.
    fn is_routed_here(&self, binding: &BindingDef) -> Result<bool, Error> {
        if !self.find_exchange(&binding.source)?.is_local_random() {
            return Ok(true);
        }
        let queue = match &binding.destination {
            Destination::Queue(name) if binding.routing_key.is_empty() => self.queue(name),
            _ => None,
        };
        match queue.filter(|queue| queue.settings.kind == QueueKind::Classic) {
            Some(queue) => Ok(self
                .node
                .is_none_or(|node| queue.placement.nodes() == [node])),
            None => Err(precondition_failed(
                "an x-local-random exchange takes only classic queues, and no binding key",
            )),
        }
    }

    /// Removes the bindings that lead to `destination`, and returns the source of each.
    pub(super) fn unbind_all(&mut self, destination: &Destination) -> Vec<Name> {
        let bindings: Vec<_> = self.bindings_to(destination).into_iter().cloned().collect();
        let mut sources = Vec::new();
        for binding in bindings {
            self.unbind(&binding);
            sources.push(binding.source.clone());
        }
        sources
    }

    pub(super) fn unbind(&mut self, binding: &BindingDef) {
        if let Ok(target) = self.target(&binding.destination)
            && let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut)
            && source.bindings.remove(binding).is_some()
        {
            source.router.remove(binding.rule(&target));
            self.remove_inbound(binding);
        }
    }

    /// Resolves the destination of a binding. A reply queue cannot be bound, so it counts as
    /// absent.
    pub(super) fn target(&self, destination: &Destination) -> Result<Target, Error> {
        match destination {
            Destination::Queue(name) => {
                let queue = self
                    .queue(name)
                    .filter(|queue| queue.settings.kind != QueueKind::Reply);
                queue
                    .map(|queue| Target::Queue(queue.queue))
                    .ok_or_else(|| self.not_found("queue", name))
            }
            Destination::Exchange(name) => {
                Ok(Target::Exchange(self.find_exchange(name)?.name.clone()))
            }
        }
    }

    pub(super) fn locked_error(&self, queue: &str) -> Error {
        let text = format!(
            "cannot obtain exclusive access to locked queue '{queue}' in vhost '{}'. It could be originally declared \
             on another connection or the exclusive property value does not match that of the original declaration.",
            self.name
        );
        Error::new(ErrorKind::Locked, text)
    }

    fn remove_inbound(&mut self, binding: &BindingDef) {
        let Some(inbound) = self.inbound.get_mut(&binding.destination) else {
            return;
        };
        inbound.remove(binding);
        if inbound.is_empty() {
            self.inbound.remove(&binding.destination);
        }
    }

    fn not_found(&self, kind: &str, name: &str) -> Error {
        Error::new(
            ErrorKind::NotFound,
            format!("no {kind} '{name}' in vhost '{}'", self.name),
        )
    }
}

fn predeclared_exchange(vhost: &Name, name: &str, kind: &str) -> Exchange {
    let declare = ExchangeDeclare {
        vhost,
        name: &name.into(),
        kind,
        durable: true,
        auto_delete: false,
        internal: name.starts_with("amq.rabbitmq."),
        arguments: &Table::default(),
    };
    let exchange = declare.define();
    exchange.expect("the predeclared exchanges are valid")
}
