//! A vhost: its exchanges, queues and bindings, and the indexes over them. The methods that change it keep those in
//! step and judge nothing, so that live commands and the replay of stored ones can share them.

use std::sync::Arc;

use imbl::OrdMap;

use super::exchange::{ExchangeDeclare, PREDECLARED};
use super::policy::{self, Policies};
use super::{
    BindingDef, Change, Destination, Exchange, Policy, PolicyKind, QueueDef, precondition_failed,
};
use crate::base::{ConnectionId, Error, ErrorKind, Name, QueueId, Quota, SharedCounters};
use crate::message::{QueueKind, Table};
use crate::routing::{HashMap, SmallMap, Target};

#[derive(Clone, Debug)]
pub struct Vhost {
    pub(crate) name: Name,
    pub(crate) description: Arc<str>,
    pub(crate) tags: Arc<[String]>,
    /// Its own choice, or else the node's.
    pub(crate) default_queue_type: QueueKind,
    pub(super) chose_queue_type: bool,
    /// Against deletion.
    pub(crate) protected: bool,
    pub(crate) max_connections: Option<u64>,
    pub(crate) max_queues: Option<u64>,
    pub(crate) connections: Quota,
    pub(crate) metrics: Arc<SharedCounters>,
    pub(super) policies: Policies,
    exchanges: HashMap<Name, Arc<Exchange>>,
    /// The one without a name, which is also in `exchanges`. Most publishes go through it.
    default_exchange: Arc<Exchange>,
    queues: HashMap<Name, Arc<QueueDef>>,
    /// The same but for reply queues, so that a page of a listing needs no sort.
    listed_queues: OrdMap<Name, Arc<QueueDef>>,
    /// Deleted queues that may still hold dead letters. Several may have had the same name.
    draining_queues: OrdMap<QueueId, Arc<QueueDef>>,
    inbound: HashMap<Destination, SmallMap<Arc<BindingDef>, ()>>,
}

impl Vhost {
    pub(super) fn new(name: Name, default_queue_type: QueueKind) -> Self {
        let policies = Policies::default();
        let exchanges = PREDECLARED.into_iter().filter_map(|(exchange, kind)| {
            let declare = ExchangeDeclare {
                vhost: &name,
                name: &exchange.into(),
                kind,
                durable: true,
                auto_delete: false,
                internal: exchange.starts_with("amq.rabbitmq."),
                arguments: &Table::default(),
            };
            Some((
                declare.name.clone(),
                Arc::new(declare.define(&policies, || None).ok()?),
            ))
        });
        let exchanges: HashMap<Name, Arc<Exchange>> = exchanges.collect();
        Self {
            default_exchange: exchanges[""].clone(),
            exchanges,
            name,
            description: Arc::default(),
            tags: Arc::default(),
            default_queue_type,
            chose_queue_type: false,
            protected: false,
            max_connections: None,
            max_queues: None,
            connections: Quota::default(),
            metrics: Arc::default(),
            policies,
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
            Err(self.locked(name))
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

    /// The deleted queues that may still hold dead letters, oldest first.
    pub(crate) fn draining_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.draining_queues.values()
    }

    /// The queues of its delayed exchanges, in no particular order.
    pub(crate) fn delay_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.exchanges()
            .filter_map(|exchange| exchange.delay_queue.as_ref())
    }

    /// Finds a hidden queue too. That of a delayed exchange has the exchange's name.
    pub(crate) fn queue_with_id(&self, name: &str, id: QueueId) -> Option<&Arc<QueueDef>> {
        let delay_queue = self.exchange(name).and_then(|it| it.delay_queue.as_ref());
        [self.queue(name), delay_queue, self.draining_queues.get(&id)]
            .into_iter()
            .flatten()
            .find(|def| def.queue.id == id)
    }

    pub(super) fn all_queues(&self) -> impl Iterator<Item = &Arc<QueueDef>> {
        self.queues
            .values()
            .chain(self.delay_queues())
            .chain(self.draining_queues())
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

    pub(crate) fn policy(&self, kind: PolicyKind, name: &str) -> Option<&Arc<Policy>> {
        self.policies.of(kind).get(name)
    }

    /// In the order of their names.
    pub(crate) fn policies(&self, kind: PolicyKind) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.of(kind).values()
    }

    pub(super) fn put_exchange(&mut self, exchange: Exchange) {
        let exchange = Arc::new(exchange);
        if exchange.name.is_empty() {
            self.default_exchange = exchange.clone();
        }
        self.exchanges.insert(exchange.name.clone(), exchange);
    }

    /// Adds or replaces a queue, hidden or not.
    pub(super) fn put_queue(&mut self, queue: Arc<QueueDef>) {
        if queue.is_draining() {
            self.draining_queues.insert(queue.queue.id, queue);
            return;
        }
        if queue.settings.kind == QueueKind::Delay {
            if let Some(exchange) = self.exchanges.get_mut(&queue.name) {
                Arc::make_mut(exchange).delay_queue = Some(queue);
            }
            return;
        }
        if queue.settings.kind != QueueKind::Reply {
            self.listed_queues.insert(queue.name.clone(), queue.clone());
        }
        self.queues.insert(queue.name.clone(), queue);
    }

    /// Removes an exchange and its bindings, and adds the exchanges that were bound to it to `sources`.
    pub(super) fn take_exchange(
        &mut self,
        name: &Name,
        sources: &mut Vec<Name>,
    ) -> Option<Arc<Exchange>> {
        self.unbind_all(&Destination::Exchange(name.clone()), sources);
        let exchange = self.exchanges.remove(name)?;
        exchange
            .bindings()
            .for_each(|binding| self.forget_inbound(binding));
        Some(exchange)
    }

    /// Removes a queue and its bindings, and adds the exchanges that were bound to it to `sources`.
    pub(super) fn take_queue(
        &mut self,
        name: &Name,
        sources: &mut Vec<Name>,
    ) -> Option<Arc<QueueDef>> {
        self.unbind_all(&Destination::Queue(name.clone()), sources);
        self.listed_queues.remove(name);
        self.queues.remove(name)
    }

    pub(super) fn take_draining_queue(&mut self, id: QueueId) -> Option<Arc<QueueDef>> {
        self.draining_queues.remove(&id)
    }

    pub(super) fn bind(&mut self, mut binding: BindingDef) -> Result<(), Error> {
        if self.has_binding(&binding) {
            return Ok(());
        }
        binding.source = self.find_exchange(&binding.source)?.name.clone();
        let target = self.target(&binding.destination)?;
        if let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut) {
            source
                .router
                .add(binding.rule(&target))
                .map_err(|why| precondition_failed(why.to_string()))?;
            let binding = Arc::new(binding);
            source.bindings.insert(binding.clone());
            self.inbound
                .entry(binding.destination.clone())
                .or_default()
                .get_or_insert(binding, || ());
        }
        Ok(())
    }

    pub(super) fn unbind(&mut self, binding: &BindingDef) {
        if let Ok(target) = self.target(&binding.destination)
            && let Some(source) = self.exchanges.get_mut(&binding.source).map(Arc::make_mut)
            && source.bindings.remove(binding).is_some()
        {
            source.router.remove(binding.rule(&target));
            self.forget_inbound(binding);
        }
    }

    /// Brings every queue and exchange under the policies as they now are.
    pub(super) fn reapply_policies(&mut self, changes: &mut Vec<Change>) {
        for queue in self.listed_queues.clone().values() {
            if let Some(changed) = queue.with_policies(&self.policies).map(Arc::new) {
                if changed.settings != queue.settings {
                    changes.push(Change::QueueChanged(changed.clone()));
                }
                self.put_queue(changed);
            }
        }
        for exchange in self.exchanges.clone().values() {
            if !policy::is_same(
                self.policies.for_exchange(&exchange.name).as_ref(),
                exchange.policy.as_ref(),
            ) {
                let mut changed = Exchange::clone(exchange);
                changed.apply_policies(&self.policies);
                self.put_exchange(changed);
            }
        }
    }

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

    pub(super) fn locked(&self, queue: &str) -> Error {
        let text = format!(
            "cannot obtain exclusive access to locked queue '{queue}' in vhost '{}'. It could be originally declared \
             on another connection or the exclusive property value does not match that of the original declaration.",
            self.name
        );
        Error::new(ErrorKind::Locked, text)
    }

    fn unbind_all(&mut self, destination: &Destination, sources: &mut Vec<Name>) {
        let bindings: Vec<_> = self.bindings_to(destination).into_iter().cloned().collect();
        for binding in bindings {
            self.unbind(&binding);
            sources.push(binding.source.clone());
        }
    }

    fn forget_inbound(&mut self, binding: &BindingDef) {
        let Some(inbound) = self.inbound.get_mut(&binding.destination) else {
            return;
        };
        inbound.retain_if(binding, |()| false);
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
