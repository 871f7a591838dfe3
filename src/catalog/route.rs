//! Follows a message from exchange to exchange until it has reached its queues.
//!
//! Explaining a route runs the same code with an observer, so an explanation cannot differ from
//! what a publish does.

use std::sync::Arc;

use super::{BindingDef, Destination, Exchange, Vhost, delay_of};
use crate::base::{Name, QueueRef};
use crate::message::Properties;
use crate::routing::{Router, Seen, Target};

/// The queues that one message was routed to. Reuse one for many messages, so that routing does not
/// allocate.
#[derive(Debug, Default)]
pub struct Routes {
    queues: Seen<QueueRef>,
    /// The exchanges that were reached from the first one. Each is visited once, which ends cycles.
    exchanges: Seen<Name>,
}

impl Routes {
    /// No queue appears twice.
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
    /// The alternate exchange that got the message because nothing matched. It may not exist.
    pub(crate) alternate: Option<Name>,
    /// The exchange holds the message back, and matches its bindings only when the delay is over.
    pub(crate) delayed: bool,
}

/// What routing reports to its observer.
enum Step<'a> {
    Entered(&'a Exchange),
    Delayed,
    /// The default exchange found a queue of this name.
    Named(&'a Name),
    Matched(&'a Target),
    Alternate(&'a Name),
}

impl Vhost {
    /// Replaces `routes` with the queues of a message. `keys` holds its routing key, then those of
    /// CC and BCC.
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
        let mut trace = Trace::default();
        self.walk(
            exchange,
            keys,
            properties,
            &mut Routes::default(),
            &mut |step| trace.record(step),
        );

        let mut queues = trace.named_queues;
        let mut hops = Vec::new();
        for mut visit in trace.visits {
            if !visit.hop.delayed {
                self.classify_bindings(&mut visit, keys, properties);
            }
            for binding in &visit.hop.matched {
                if let Destination::Queue(name) = &binding.destination {
                    queues.push(name.clone());
                }
            }
            hops.push(visit.hop);
        }
        queues.sort_unstable();
        queues.dedup();
        Explanation { queues, hops }
    }

    /// Sorts the bindings of a visited exchange into those that matched and those that did not.
    fn classify_bindings(
        &self,
        visit: &mut TracedExchange,
        keys: &[&[u8]],
        properties: &Properties,
    ) {
        for binding in visit.exchange.bindings() {
            let is_match = self.target(&binding.destination).is_ok_and(|target| {
                visit.reached.contains(&target)
                    && matches_alone(visit.exchange, binding, &target, keys, properties)
            });
            if is_match {
                visit.hop.matched.push(binding.clone());
            } else {
                visit.hop.unmatched.push(binding.clone());
            }
        }
    }

    /// Visits `first`, and then breadth first the exchanges that the message reaches from there.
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
            // An alternate exchange may not exist, and a cycle may lead back to the first exchange.
            if let Some(exchange) = self.exchange(name)
                && exchange.name != first.name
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
        // The default exchange has no bindings: each key is the name of a queue.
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
        if let Some(delay_queue) = &exchange.delay_queue
            && delay_of(properties).is_some()
        {
            observe(Step::Delayed);
            routes.queues.insert(&delay_queue.queue);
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
        if !matched && let Some(alternate) = &exchange.alternate {
            observe(Step::Alternate(alternate));
            routes.exchanges.insert(alternate);
        }
    }
}

/// The steps of one message, collected for an [`Explanation`].
#[derive(Default)]
struct Trace<'a> {
    /// The queues that the default exchange found.
    named_queues: Vec<Name>,
    visits: Vec<TracedExchange<'a>>,
}

struct TracedExchange<'a> {
    exchange: &'a Exchange,
    reached: foldhash::HashSet<&'a Target>,
    hop: Hop,
}

impl<'a> Trace<'a> {
    fn record(&mut self, step: Step<'a>) {
        match step {
            Step::Entered(exchange) => self.visits.push(TracedExchange {
                exchange,
                reached: foldhash::HashSet::default(),
                hop: Hop {
                    exchange: exchange.name.clone(),
                    matched: Vec::new(),
                    unmatched: Vec::new(),
                    alternate: None,
                    delayed: false,
                },
            }),
            Step::Named(queue) => self.named_queues.push(queue.clone()),
            Step::Matched(target) => {
                self.current().reached.insert(target);
            }
            Step::Alternate(name) => self.current().hop.alternate = Some(name.clone()),
            Step::Delayed => self.current().hop.delayed = true,
        }
    }

    fn current(&mut self) -> &mut TracedExchange<'a> {
        self.visits
            .last_mut()
            .expect("the first step enters an exchange")
    }
}

/// Whether the message would match if this were the exchange's only binding. A router reports only
/// targets, and several bindings may lead to the same one.
fn matches_alone(
    exchange: &Exchange,
    binding: &BindingDef,
    target: &Target,
    keys: &[&[u8]],
    properties: &Properties,
) -> bool {
    let mut router = Router::new(&exchange.matching);
    let mut matched = false;
    if router.add(binding.rule(target)).is_ok() {
        router.route(keys, properties, &mut |_| matched = true);
    }
    matched
}
