//! A vhost as a graph of exchanges and queues, or the part of it that is nearest to one of them.
//! The graph is bounded in size, however large the vhost is.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;

use foldhash::HashMap;

use crate::base::Name;
use crate::catalog::{BindingDef, Destination, Exchange, QueueDef, Vhost};
use crate::management::{Error, Result};

/// How many links a node may have on average, so that one queue with a million bindings is cut
/// short too.
const LINKS_PER_NODE: usize = 20;

/// A vertex of the graph: an exchange or a queue.
pub(crate) type GraphNode = Destination;

pub(crate) struct Topology {
    pub(crate) nodes: BTreeSet<GraphNode>,
    /// Both ends of each are among the nodes.
    pub(crate) links: Vec<Link>,
    /// Whether nodes or links were left out for lack of room.
    pub(crate) truncated: bool,
}

pub(crate) struct Link {
    pub(crate) from: GraphNode,
    pub(crate) to: GraphNode,
    pub(crate) via: Via,
}

pub(crate) enum Via {
    Binding(Arc<BindingDef>),
    /// From an exchange to its alternate exchange.
    Alternate,
    /// From a queue to where its dead letters go, with the routing key that they are given.
    DeadLetter(Option<Name>),
}

impl Topology {
    /// The queue or exchange that a query names, if it names one.
    pub(crate) fn focus(
        vhost: &Vhost,
        queue: Option<&str>,
        exchange: Option<&str>,
    ) -> Result<Option<GraphNode>> {
        Ok(match (queue, exchange) {
            (Some(_), Some(_)) => {
                return Err(Error::bad_request(
                    "give either 'queue' or 'exchange', not both",
                ));
            }
            (Some(name), None) => Some(GraphNode::Queue(vhost.find_queue(name)?.name.clone())),
            (None, Some("amq.default")) => Some(GraphNode::Exchange(Name::default())),
            (None, Some(name)) => {
                Some(GraphNode::Exchange(vhost.find_exchange(name)?.name.clone()))
            }
            (None, None) => None,
        })
    }

    /// The whole vhost if it fits in `max_nodes`. Predeclared exchanges that nothing is linked to
    /// are left out.
    pub(crate) fn of_vhost(vhost: &Vhost, max_nodes: usize) -> Self {
        let mut builder = GraphBuilder::new(vhost, max_nodes);
        let mut exchanges: Vec<_> = vhost
            .exchanges()
            .filter(|exchange| builder.is_of_interest(exchange))
            .collect();
        exchanges.sort_unstable_by_key(|exchange| &exchange.name);
        let exchanges = exchanges
            .into_iter()
            .map(|exchange| GraphNode::Exchange(exchange.name.clone()));
        let queues = vhost
            .queues()
            .map(|queue| GraphNode::Queue(queue.name.clone()));
        for node in exchanges.chain(queues) {
            builder.try_add(&node);
            // The missing end of a broken route is in neither list.
            if let Some(link) = builder.fallback_link(&node) {
                builder.try_add(&link.to);
            }
            if builder.truncated {
                break;
            }
        }
        builder.finish()
    }

    /// What is linked to `focus`, nearest first. Each node may add only a share of `max_nodes`, so
    /// that one exchange on the way cannot fill the graph with its other queues.
    pub(crate) fn around(vhost: &Vhost, focus: GraphNode, max_nodes: usize) -> Self {
        let share_of_focus = max_nodes * 3 / 4;
        let share_of_others = max_nodes / 5;
        let mut builder = GraphBuilder::new(vhost, max_nodes);
        builder.try_add(&focus);
        let mut to_visit = VecDeque::from([(focus, share_of_focus)]);
        while let Some((node, share)) = to_visit.pop_front() {
            // One more than the share is taken, to learn whether any are left out.
            let mut new_neighbours: Vec<_> = builder
                .neighbours(&node)
                .filter(|other| !builder.nodes.contains(other))
                .take(share + 1)
                .collect();
            if new_neighbours.len() > share {
                builder.truncated = true;
                new_neighbours.truncate(share);
            }
            for neighbour in new_neighbours {
                if builder.try_add(&neighbour) {
                    to_visit.push_back((neighbour, share_of_others));
                }
            }
        }
        builder.finish()
    }
}

struct GraphBuilder<'a> {
    vhost: &'a Vhost,
    /// For each node, the nodes that send it their dead letters or unroutable messages. The catalog
    /// has no index in that direction.
    fallback_sources: HashMap<GraphNode, Vec<GraphNode>>,
    max_nodes: usize,
    nodes: BTreeSet<GraphNode>,
    truncated: bool,
}

impl<'a> GraphBuilder<'a> {
    fn new(vhost: &'a Vhost, max_nodes: usize) -> Self {
        let mut fallback_sources: HashMap<_, Vec<_>> = HashMap::default();
        let dead_letters = vhost
            .queues()
            .filter_map(|queue| dead_letter_link(vhost, queue));
        let alternates = vhost
            .exchanges()
            .filter_map(|exchange| alternate_link(vhost, exchange));
        for link in dead_letters.chain(alternates) {
            fallback_sources.entry(link.to).or_default().push(link.from);
        }
        Self {
            vhost,
            fallback_sources,
            max_nodes,
            nodes: BTreeSet::new(),
            truncated: false,
        }
    }

    fn is_of_interest(&self, exchange: &Exchange) -> bool {
        !exchange.is_predeclared()
            || self
                .neighbours(&GraphNode::Exchange(exchange.name.clone()))
                .next()
                .is_some()
    }

    /// Returns whether the node was added, which it is if it is new and there is room.
    fn try_add(&mut self, node: &GraphNode) -> bool {
        if self.nodes.contains(node) {
            return false;
        }
        if self.nodes.len() >= self.max_nodes {
            self.truncated = true;
            return false;
        }
        self.nodes.insert(node.clone())
    }

    /// The nodes that are linked to `node` in either direction. Lazy, as an exchange may have very
    /// many.
    fn neighbours(&self, node: &GraphNode) -> impl Iterator<Item = GraphNode> {
        let sources = self
            .vhost
            .bindings_to(node)
            .into_iter()
            .map(|binding| GraphNode::Exchange(binding.source.clone()));
        let exchange = match node {
            GraphNode::Exchange(name) => self.vhost.exchange(name),
            GraphNode::Queue(_) => None,
        };
        let destinations = exchange
            .into_iter()
            .flat_map(Exchange::bindings)
            .map(|binding| binding.destination.clone());
        let fallback_sources = self
            .fallback_sources
            .get(node)
            .into_iter()
            .flatten()
            .cloned();
        let fallback_target = self.fallback_link(node).map(|link| link.to);
        let all = fallback_target
            .into_iter()
            .chain(sources)
            .chain(destinations)
            .chain(fallback_sources);
        // Bindings between the same two ends are adjacent, so this drops their repeats.
        let mut previous = None;
        all.filter(move |neighbour| {
            let is_repeat = previous.as_ref() == Some(neighbour);
            previous = Some(neighbour.clone());
            !is_repeat
        })
    }

    /// A queue's dead-letter route, or an exchange's alternate exchange.
    fn fallback_link(&self, node: &GraphNode) -> Option<Link> {
        match node {
            GraphNode::Queue(name) => dead_letter_link(self.vhost, self.vhost.queue(name)?),
            GraphNode::Exchange(name) => alternate_link(self.vhost, self.vhost.exchange(name)?),
        }
    }

    fn finish(self) -> Topology {
        let fallbacks = self
            .nodes
            .iter()
            .filter_map(|node| self.fallback_link(node));
        let bindings = self
            .nodes
            .iter()
            .flat_map(|node| self.vhost.bindings_to(node))
            .map(|binding| Link {
                from: GraphNode::Exchange(binding.source.clone()),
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

/// A route through the default exchange leads straight to the queue that its key names. Its end
/// need not exist.
fn dead_letter_link(vhost: &Vhost, queue: &QueueDef) -> Option<Link> {
    let settings = vhost.settings_of(queue);
    let route = settings.dead_letter.as_ref()?;
    let from = GraphNode::Queue(queue.name.clone());
    if route.exchange.is_empty()
        && let Some(key) = &route.routing_key
    {
        let to = GraphNode::Queue(key.clone());
        let via = Via::DeadLetter(None);
        return Some(Link { from, to, via });
    }
    let to = GraphNode::Exchange(route.exchange.clone());
    let via = Via::DeadLetter(route.routing_key.clone());
    Some(Link { from, to, via })
}

fn alternate_link(vhost: &Vhost, exchange: &Exchange) -> Option<Link> {
    let to = GraphNode::Exchange(vhost.exchange(vhost.alternate_of(exchange)?)?.name.clone());
    Some(Link {
        from: GraphNode::Exchange(exchange.name.clone()),
        to,
        via: Via::Alternate,
    })
}
