//! Explains a route. It runs the same code as a publish, with an observer, so an explanation cannot
//! differ from what a publish does.

use std::sync::Arc;

use super::{Observation, Routes, Walk};
use crate::base::Name;
use crate::catalog::{BindingDef, Destination, Exchange, Vhost};
use crate::message::Properties;
use crate::routing::{Router, Steps, Subject, Target};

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

impl Vhost {
    pub(crate) fn explain(
        &self,
        exchange: &Exchange,
        keys: &[&[u8]],
        properties: &Properties,
    ) -> Explanation {
        let mut trace = Trace::default();
        let subject = Subject { keys, properties };
        // The explanation is that of a message which is no duplicate.
        let mut routes = Routes {
            skips_deduplication: true,
            ..Routes::default()
        };
        Walk::new(self, exchange).finish(subject, &mut routes, &mut |observation| {
            trace.record(observation)
        });

        let mut queues = trace.named_queues;
        let mut hops = Vec::new();
        for mut visit in trace.visits {
            if !visit.hop.delayed {
                self.classify_bindings(&mut visit, subject);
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
    fn classify_bindings(&self, visit: &mut TracedExchange, subject: Subject) {
        for binding in visit.exchange.bindings() {
            let is_match = self.target(&binding.destination).is_ok_and(|target| {
                visit.reached.contains(&target)
                    && matches_alone(visit.exchange, binding, &target, subject)
            });
            if is_match {
                visit.hop.matched.push(binding.clone());
            } else {
                visit.hop.unmatched.push(binding.clone());
            }
        }
    }
}

/// The way of one message, collected for an [`Explanation`].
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
    fn record(&mut self, observation: Observation<'a>) {
        match observation {
            Observation::Entered(exchange) => self.visits.push(TracedExchange {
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
            Observation::Named(queue) => self.named_queues.push(queue.clone()),
            Observation::Matched(target) => {
                self.current().reached.insert(target);
            }
            Observation::Alternate(name) => self.current().hop.alternate = Some(name.clone()),
            Observation::Held => self.current().hop.delayed = true,
        }
    }

    fn current(&mut self) -> &mut TracedExchange<'a> {
        self.visits
            .last_mut()
            .expect("a walk starts by entering an exchange")
    }
}

/// Whether the message would match if this were the exchange's only binding. A router reports only
/// targets, and several bindings may lead to the same one.
fn matches_alone(
    exchange: &Exchange,
    binding: &BindingDef,
    target: &Target,
    subject: Subject,
) -> bool {
    let mut router = Router::new(&exchange.matching);
    let mut matched = false;
    if router.add(binding.rule(target)).is_ok() {
        let mut steps = Steps::UNLIMITED;
        let rest = router.route(subject, &mut steps, &mut |_| matched = true);
        debug_assert!(rest.is_none());
    }
    matched
}
