//! Follows a message from exchange to exchange until it has reached its queues. Explaining a route walks the same
//! code with an observer, so an explanation cannot differ from what a publish does.

use std::sync::Arc;

use super::{BindingDef, Exchange, Vhost, delay_of};
use crate::base::{Name, QueueRef};
use crate::message::Properties;
use crate::routing::{Router, Seen, Target};

/// The queues of one message. Keep one and use it again, and routing does not allocate.
#[derive(Debug, Default)]
pub struct Routes {
    queues: Seen<QueueRef>,
    /// Those reached from the first one. Each is visited once, which ends cycles.
    exchanges: Seen<Name>,
}

impl Routes {
    /// Each once.
    pub fn queues(&self) -> &[QueueRef] {
        self.queues.as_slice()
    }
}

/// Where a message would go, and why.
#[derive(Debug)]
pub(crate) struct Explanation {
    /// In the order of their names. The hidden queue of a delayed exchange is not among them.
    pub(crate) queues: Vec<Name>,
    /// In the order in which they are visited.
    pub(crate) hops: Vec<Hop>,
}

/// What one exchange does with a message.
#[derive(Debug)]
pub(crate) struct Hop {
    pub(crate) exchange: Name,
    pub(crate) matched: Vec<Arc<BindingDef>>,
    pub(crate) unmatched: Vec<Arc<BindingDef>>,
    /// Where it went because nothing matched. That exchange may not exist.
    pub(crate) alternate: Option<Name>,
    /// The exchange holds it back, and looks at its bindings only when the delay is over.
    pub(crate) delayed: bool,
}

enum Step<'a> {
    Entered(&'a Exchange),
    Delayed,
    /// The default exchange found a queue of this name.
    Named(&'a Name),
    Matched(&'a Target),
    Alternate(&'a Name),
}

impl Vhost {
    /// Replaces `routes` with the queues of a message. `keys` holds its routing key, then those of CC and BCC.
    pub fn route(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
    ) {
        self.walk(exchange, keys, properties, routes, &mut |_| ());
    }

    pub(crate) fn explain(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> Explanation {
        let (mut queues, mut visits) = (
            Vec::new(),
            Vec::<(&Exchange, foldhash::HashSet<&Target>, Hop)>::new(),
        );
        self.walk(
            exchange,
            keys,
            properties,
            &mut Routes::default(),
            &mut |step| match (step, visits.last_mut()) {
                (Step::Entered(exchange), _) => {
                    visits.push((exchange, Default::default(), Hop::through(exchange)))
                }
                (Step::Named(queue), _) => queues.push(queue.clone()),
                (Step::Matched(target), Some((_, reached, _))) => drop(reached.insert(target)),
                (Step::Alternate(name), Some((.., hop))) => hop.alternate = Some(name.clone()),
                (Step::Delayed, Some((.., hop))) => hop.delayed = true,
                (_, None) => {}
            },
        );
        for (exchange, reached, hop) in visits.iter_mut().filter(|(.., hop)| !hop.delayed) {
            for binding in exchange.bindings() {
                let target = self
                    .target(&binding.destination)
                    .ok()
                    .filter(|target| reached.contains(target));
                match target
                    .filter(|target| matches_alone(exchange, binding, target, keys, properties))
                {
                    Some(target) => {
                        queues.extend(
                            matches!(target, Target::Queue(_))
                                .then(|| binding.destination.name().clone()),
                        );
                        hop.matched.push(binding.clone());
                    }
                    None => hop.unmatched.push(binding.clone()),
                }
            }
        }
        queues.sort_unstable();
        queues.dedup();
        Explanation {
            queues,
            hops: visits.into_iter().map(|(.., hop)| hop).collect(),
        }
    }

    #[inline]
    fn walk<'a>(
        &'a self,
        first: &'a Exchange,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        observe: &mut impl FnMut(Step<'a>),
    ) {
        routes.queues.clear();
        routes.exchanges.clear();
        self.visit(first, keys, properties, routes, observe);
        let mut visited = 0;
        while let Some(name) = routes.exchanges.as_slice().get(visited) {
            visited += 1;
            if let Some(exchange) = self
                .exchange(name)
                .filter(|exchange| exchange.name != first.name)
            {
                self.visit(exchange, keys, properties, routes, observe);
            }
        }
    }

    #[inline]
    fn visit<'a>(
        &'a self,
        exchange: &'a Exchange,
        keys: &[&[u8]],
        properties: &Properties,
        routes: &mut Routes,
        observe: &mut impl FnMut(Step<'a>),
    ) {
        observe(Step::Entered(exchange));
        if exchange.name.is_empty() {
            for queue in keys
                .iter()
                .filter_map(|key| self.queue(str::from_utf8(key).ok()?))
            {
                observe(Step::Named(&queue.name));
                routes.queues.insert(&queue.queue);
            }
            return;
        }
        if let Some(waiting) = exchange
            .delay_queue
            .as_ref()
            .filter(|_| delay_of(properties).is_some())
        {
            observe(Step::Delayed);
            routes.queues.insert(&waiting.queue);
            return;
        }
        let mut matched = false;
        exchange.router.route(keys, properties, &mut |target| {
            observe(Step::Matched(target));
            matched = true;
            match target {
                Target::Queue(queue) => routes.queues.insert(queue),
                Target::Exchange(name) => routes.exchanges.insert(name),
            };
        });
        if let Some(alternate) = exchange.alternate.as_ref().filter(|_| !matched) {
            observe(Step::Alternate(alternate));
            routes.exchanges.insert(alternate);
        }
    }
}

impl Hop {
    fn through(exchange: &Exchange) -> Self {
        let exchange = exchange.name.clone();
        Self {
            exchange,
            matched: Vec::new(),
            unmatched: Vec::new(),
            alternate: None,
            delayed: false,
        }
    }
}

/// A router tells only which targets were reached. Of several bindings to one, this finds those that did it.
fn matches_alone(
    exchange: &Exchange,
    binding: &BindingDef,
    target: &Target,
    keys: &[&[u8]],
    properties: &Properties,
) -> bool {
    let (mut router, mut matched) = (Router::new(&exchange.matching), false);
    if router.add(binding.rule(target)).is_ok() {
        router.route(keys, properties, &mut |_| matched = true);
    }
    matched
}
