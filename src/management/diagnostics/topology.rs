//! A vhost as a graph of exchanges and queues, or as much of it as lies nearest to one of them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use crate::base::Name;
use crate::catalog::{BindingDef, Destination, Exchange, QueueDef, Vhost};
use crate::management::{Error, Result};

/// How many links a node may have on average, so that one queue with a million bindings is cut short too.
const LINKS_PER_NODE: usize = 20;

pub(crate) type Node = Destination;

pub(crate) struct Topology {
    pub(crate) nodes: BTreeSet<Node>,
    /// Both ends of each are among the nodes.
    pub(crate) links: Vec<Link>,
    pub(crate) truncated: bool,
}

pub(crate) struct Link {
    pub(crate) from: Node,
    pub(crate) to: Node,
    pub(crate) via: Via,
}

pub(crate) enum Via {
    Binding(Arc<BindingDef>),
    Alternate,
    /// With the key that dead letters are given.
    DeadLetter(Option<Name>),
}

impl Topology {
    /// The queue or exchange that a query names, if it names one.
    pub(crate) fn focus(
        vhost: &Vhost,
        queue: Option<&str>,
        exchange: Option<&str>,
    ) -> Result<Option<Node>> {
        Ok(match (queue, exchange) {
            (Some(_), Some(_)) => {
                return Err(Error::bad_request(
                    "give either 'queue' or 'exchange', not both",
                ));
            }
            (Some(name), None) => Some(Node::Queue(vhost.find_queue(name)?.name.clone())),
            (None, Some("amq.default")) => Some(Node::Exchange(Name::default())),
            (None, Some(name)) => Some(Node::Exchange(vhost.find_exchange(name)?.name.clone())),
            (None, None) => None,
        })
    }

    /// The whole vhost if it fits in `max_nodes`. Predeclared exchanges that nothing is linked to are left out.
    pub(crate) fn of_vhost(vhost: &Vhost, max_nodes: usize) -> Self {
        let mut survey = Survey::new(vhost, max_nodes);
        let mut exchanges: Vec<_> = vhost
            .exchanges()
            .filter(|exchange| survey.is_of_interest(exchange))
            .collect();
        exchanges.sort_unstable_by_key(|exchange| &exchange.name);
        let exchanges = exchanges
            .into_iter()
            .map(|exchange| Node::Exchange(exchange.name.clone()));
        for node in exchanges.chain(vhost.queues().map(|queue| Node::Queue(queue.name.clone()))) {
            if !survey.admit(&node) && survey.truncated {
                break;
            }
        }
        survey.finish()
    }

    /// What is linked to `focus`, nearest first. No exchange on the way may fill the room with its other queues.
    pub(crate) fn around(vhost: &Vhost, focus: Node, max_nodes: usize) -> Self {
        let mut survey = Survey::new(vhost, max_nodes);
        survey.admit(&focus);
        let mut waiting = VecDeque::from([(focus, max_nodes * 3 / 4)]);
        while let Some((node, share)) = waiting.pop_front() {
            let strangers: Vec<_> = survey
                .neighbours(&node)
                .filter(|other| !survey.nodes.contains(other))
                .take(share + 1)
                .collect();
            survey.truncated |= strangers.len() > share;
            let admitted = strangers
                .into_iter()
                .take(share)
                .filter(|other| survey.admit(other));
            waiting.extend(admitted.map(|other| (other, max_nodes / 5)));
        }
        survey.finish()
    }
}

struct Survey<'a> {
    vhost: &'a Vhost,
    /// Where dead letters and unroutable messages come from. The catalog does not index that.
    feeders: HashMap<Node, Vec<Node>>,
    max_nodes: usize,
    nodes: BTreeSet<Node>,
    truncated: bool,
}

impl<'a> Survey<'a> {
    fn new(vhost: &'a Vhost, max_nodes: usize) -> Self {
        let mut feeders: HashMap<_, Vec<_>> = HashMap::default();
        let dead_letters = vhost
            .queues()
            .filter_map(|queue| dead_letter_link(vhost, queue));
        for link in dead_letters.chain(
            vhost
                .exchanges()
                .filter_map(|exchange| alternate_link(vhost, exchange)),
        ) {
            feeders.entry(link.to).or_default().push(link.from);
        }
        Self {
            vhost,
            feeders,
            max_nodes,
            nodes: BTreeSet::new(),
            truncated: false,
        }
    }

    fn is_of_interest(&self, exchange: &Exchange) -> bool {
        !exchange.is_predeclared()
            || self
                .neighbours(&Node::Exchange(exchange.name.clone()))
                .next()
                .is_some()
    }

    /// Returns whether it is new, and there was room.
    fn admit(&mut self, node: &Node) -> bool {
        let has_room = self.nodes.len() < self.max_nodes;
        self.truncated |= !has_room && !self.nodes.contains(node);
        has_room && self.nodes.insert(node.clone())
    }

    fn neighbours(&self, node: &Node) -> impl Iterator<Item = Node> {
        let sources = self
            .vhost
            .bindings_to(node)
            .into_iter()
            .map(|binding| Node::Exchange(binding.source.clone()));
        let exchange = self
            .vhost
            .exchange(node.name())
            .filter(|_| matches!(node, Node::Exchange(_)));
        let destinations = exchange
            .into_iter()
            .flat_map(Exchange::bindings)
            .map(|binding| binding.destination.clone());
        let feeders = self.feeders.get(node).into_iter().flatten().cloned();
        let all = self
            .fallback(node)
            .map(|link| link.to)
            .into_iter()
            .chain(sources)
            .chain(destinations)
            .chain(feeders);
        // Bindings between the same two ends come together.
        let mut last = None;
        all.filter(move |other| last.replace(other.clone()).as_ref() != Some(other))
    }

    /// Where a node sends what it cannot deal with.
    fn fallback(&self, node: &Node) -> Option<Link> {
        match node {
            Node::Queue(name) => dead_letter_link(self.vhost, self.vhost.queue(name)?),
            Node::Exchange(name) => alternate_link(self.vhost, self.vhost.exchange(name)?),
        }
    }

    fn finish(self) -> Topology {
        let fallbacks = self.nodes.iter().filter_map(|node| self.fallback(node));
        let bindings = self
            .nodes
            .iter()
            .flat_map(|node| self.vhost.bindings_to(node))
            .map(|binding| Link {
                from: Node::Exchange(binding.source.clone()),
                to: binding.destination.clone(),
                via: Via::Binding(binding.clone()),
            });
        let mut inside = fallbacks
            .chain(bindings)
            .filter(|link| self.nodes.contains(&link.from) && self.nodes.contains(&link.to));
        let links = inside
            .by_ref()
            .take(self.max_nodes * LINKS_PER_NODE)
            .collect();
        let truncated = self.truncated || inside.next().is_some();
        Topology {
            nodes: self.nodes.clone(),
            links,
            truncated,
        }
    }
}

/// A route through the default exchange leads straight to the queue that its key names.
fn dead_letter_link(vhost: &Vhost, queue: &QueueDef) -> Option<Link> {
    let route = queue.settings.dead_letter.as_ref()?;
    let (to, key) = match &route.routing_key {
        Some(key) if route.exchange.is_empty() => {
            (Node::Queue(vhost.queue(key)?.name.clone()), None)
        }
        key => (
            Node::Exchange(vhost.exchange(&route.exchange)?.name.clone()),
            key.clone(),
        ),
    };
    Some(Link {
        from: Node::Queue(queue.name.clone()),
        to,
        via: Via::DeadLetter(key),
    })
}

fn alternate_link(vhost: &Vhost, exchange: &Exchange) -> Option<Link> {
    let to = Node::Exchange(vhost.exchange(exchange.alternate.as_ref()?)?.name.clone());
    Some(Link {
        from: Node::Exchange(exchange.name.clone()),
        to,
        via: Via::Alternate,
    })
}
