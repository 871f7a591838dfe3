//! Draws a topology as SVG. Each exchange and queue links to its page, and each arrow is labelled
//! with what travels along it.

use std::collections::BTreeMap;

use maud::{Markup, html};

use super::graph_layout::{self, Position};
use crate::catalog::Vhost;
use crate::management::console::link::{Link, exchange_label};
use crate::management::diagnostics::{GraphNode, Topology, Via, unroutable_count};
use crate::management::format::{amount, brief, counted};

const NODE_WIDTH: f64 = 164.0;
const NODE_HEIGHT: f64 = 52.0;
const GAP_WIDTH: f64 = 100.0;
const ROW_HEIGHT: f64 = 72.0;
const MARGIN: f64 = 8.0;
/// An arrow that runs back stays this far below one that runs forward between the same nodes.
const BACKWARD_OFFSET: f64 = 16.0;
/// How far from the middle of the gap between two columns an arrow bends.
const BEND_OFFSET: f64 = 44.0;
/// The curve of an arrow from a node to itself, relative to the node's right edge.
const SELF_LOOP_PATH: &str = "c10 -20 0 -46 -24 -27";
const MAX_NAME_CHARS: usize = 19;
const MAX_LABEL_CHARS: usize = 13;

/// `focus` is highlighted.
pub(crate) fn draw(vhost: &Vhost, topology: &Topology, focus: Option<&GraphNode>) -> Markup {
    // The layout starts a cycle at its first node. Starting where clients publish makes a retry
    // loop read in the order in which a message goes round it.
    let mut nodes: Vec<_> = topology.nodes.iter().collect();
    nodes.sort_by_cached_key(|node| {
        let is_queue = matches!(node, GraphNode::Queue(_));
        (receives_failures(vhost, topology, node), is_queue)
    });
    let index_of = |node: &GraphNode| {
        let index = nodes.iter().position(|known| *known == node);
        index.unwrap_or_default()
    };

    // One arrow stands for all the links from one node to another.
    let mut arrows: BTreeMap<(usize, usize), Vec<&Via>> = BTreeMap::new();
    for link in &topology.links {
        let ends = (index_of(&link.from), index_of(&link.to));
        arrows.entry(ends).or_default().push(&link.via);
    }
    let ends: Vec<_> = arrows.keys().copied().collect();
    let layout = graph_layout::arrange(nodes.len(), &ends);
    let width = layout.column_count as f64 * (NODE_WIDTH + GAP_WIDTH) - GAP_WIDTH + 2.0 * MARGIN;
    let height = (layout.row_count * ROW_HEIGHT + 2.0 * MARGIN).round();
    html! {
        svg.topology width=(width) height=(height) viewBox={ "0 0 " (width) " " (height) }
            role="group" aria-label="Topology" {
            defs {
                marker #head viewBox="0 0 8 8" refX="7" refY="4" markerWidth="6" markerHeight="6"
                    orient="auto-start-reverse" {
                    path d="M0 0L8 4L0 8z" {}
                }
            }
            @for ((&(from, to), vias), route) in arrows.iter().zip(&layout.routes) {
                @let runs_back = route[0] != layout.nodes[from];
                g.broken[!exists(vhost, nodes[to])] { (draw_arrow(route, runs_back, vias)) }
            }
            @for (&node, &position) in nodes.iter().zip(&layout.nodes) {
                (draw_node(vhost, node, position, focus == Some(node)))
            }
        }
    }
}

/// Whether a node receives unroutable messages or dead letters. Dead letters from a queue with a
/// TTL do not count, since such a queue is the delay of a retry loop.
fn receives_failures(vhost: &Vhost, topology: &Topology, node: &GraphNode) -> bool {
    topology
        .links
        .iter()
        .filter(|link| link.to == *node)
        .any(|link| match link.via {
            Via::Binding(_) => false,
            Via::Alternate => true,
            Via::DeadLetter(_) => vhost
                .queue(link.from.name())
                .is_some_and(|queue| vhost.settings_of(queue).message_ttl.is_none()),
        })
}

/// What the box of a queue or an exchange shows.
struct NodeBox<'a> {
    link: Link,
    name: &'a str,
    detail: String,
    has_ready_messages: bool,
    corner_radius: f64,
}

impl<'a> NodeBox<'a> {
    fn of_queue(vhost: &Vhost, name: &'a str) -> Self {
        let metrics = vhost
            .queue(name)
            .map(|queue| queue.metrics.clone())
            .unwrap_or_default();
        let depth = match metrics.ready.get() + metrics.unacked.get() {
            depth @ ..10_000 => amount(depth),
            depth => brief(depth as f64),
        };
        let consumers = counted(metrics.consumers.get(), "consumer");
        Self {
            link: Link::queue(&vhost.name, name),
            name,
            detail: format!("{depth} queued · {consumers}"),
            has_ready_messages: metrics.ready.get() > 0,
            corner_radius: 8.0,
        }
    }

    fn of_exchange(vhost: &Vhost, name: &'a str) -> Self {
        let mut detail = String::new();
        if let Some(exchange) = vhost.exchange(name) {
            detail += &exchange.kind;
            let unroutable = unroutable_count(exchange);
            if unroutable > 0 {
                detail += &format!(" · {} unroutable", brief(unroutable as f64));
            }
        }
        Self {
            link: Link::exchange(&vhost.name, name),
            name: exchange_label(name),
            detail,
            has_ready_messages: false,
            corner_radius: NODE_HEIGHT / 2.0,
        }
    }
}

/// Only the end of a broken dead-letter route does not.
fn exists(vhost: &Vhost, node: &GraphNode) -> bool {
    match node {
        GraphNode::Queue(name) => vhost.queue(name).is_some(),
        GraphNode::Exchange(name) => vhost.exchange(name).is_some(),
    }
}

fn draw_node(vhost: &Vhost, node: &GraphNode, position: Position, is_focus: bool) -> Markup {
    let mut shown = match node {
        GraphNode::Queue(name) => NodeBox::of_queue(vhost, name),
        GraphNode::Exchange(name) => NodeBox::of_exchange(vhost, name),
    };
    let is_missing = !exists(vhost, node);
    if is_missing {
        shown.detail = "does not exist".into();
        shown.link = Link::to(&format!("{}s", node.kind())).with("vhost", &vhost.name);
    }
    let left = left_of(position);
    let top = middle_of(position) - NODE_HEIGHT / 2.0;
    let centre = left + NODE_WIDTH / 2.0;
    html! {
        a.node.(node.kind()).focus[is_focus].waiting[shown.has_ready_messages].missing[is_missing] href=(shown.link)
            aria-label={ (node.kind()) " " (shown.name) ", " (shown.detail) } {
            title { (shown.name) }
            rect x=(left) y=(top) width=(NODE_WIDTH) height=(NODE_HEIGHT)
                rx=(shown.corner_radius) {}
            text.name x=(centre) y=(top + 22.0) { (shortened(shown.name, MAX_NAME_CHARS)) }
            text.detail x=(centre) y=(top + 39.0) { (shown.detail) }
        }
    }
}

/// `route` goes from left to right, even if the arrow `runs_back`.
fn draw_arrow(route: &[Position], runs_back: bool, vias: &[&Via]) -> Markup {
    // Bindings fan out from their source, and other links fan in to their target. An arrow bends
    // near that crowded end, and has its label at the other end.
    let is_binding = matches!(vias[0], Via::Binding(_));
    let is_crowded_on_left = if is_binding { !runs_back } else { runs_back };
    let bend_offset = if is_crowded_on_left {
        -BEND_OFFSET
    } else {
        BEND_OFFSET
    };
    let y_offset = if runs_back { BACKWARD_OFFSET } else { 0.0 };
    let path = arrow_path(route, bend_offset, y_offset);

    let label_end = if is_crowded_on_left {
        route.len() - 1
    } else {
        0
    };
    let beside = route[label_end];
    let (x, anchor) = if label_end == 0 {
        (left_of(beside) + NODE_WIDTH + 6.0, "start")
    } else {
        (left_of(beside) - 10.0, "end")
    };
    let y = middle_of(beside) + if runs_back { y_offset + 15.0 } else { -7.0 };

    let labels: Vec<_> = vias.iter().map(|via| label(via)).collect();
    let more = match labels.len() - 1 {
        0 => String::new(),
        other_count => format!(" +{other_count}"),
    };
    let start_marker = runs_back.then_some("url(#head)");
    let end_marker = (!runs_back).then_some("url(#head)");
    html! {
        g.arrow.fallback[!is_binding] {
            title { (labels.join("\n")) }
            path d=(path) marker-start=[start_marker] marker-end=[end_marker] {}
            text x=(x) y=(y) text-anchor=(anchor) {
                (shortened(&labels[0], MAX_LABEL_CHARS - more.len())) (more)
            }
        }
    }
}

/// An SVG path: a curve across each gap, and a straight line across each column in between.
fn arrow_path(route: &[Position], bend_offset: f64, y_offset: f64) -> String {
    let start = route[0];
    let mut path = format!(
        "M{} {}",
        left_of(start) + NODE_WIDTH,
        middle_of(start) + y_offset
    );
    if route.len() == 1 {
        return path + SELF_LOOP_PATH;
    }
    for (index, pair) in route.windows(2).enumerate() {
        if index > 0 {
            path += &format!("h{NODE_WIDTH}");
        }
        let from_y = middle_of(pair[0]) + y_offset;
        let to_y = middle_of(pair[1]) + y_offset;
        let to_x = left_of(pair[1]);
        let bend_x = to_x - GAP_WIDTH / 2.0 + bend_offset;
        path += &format!("C{bend_x} {from_y} {bend_x} {to_y} {to_x} {to_y}");
    }
    path
}

fn label(via: &Via) -> String {
    match via {
        Via::Binding(binding)
            if binding.routing_key.is_empty() && !binding.arguments.is_empty() =>
        {
            "by headers".into()
        }
        Via::Binding(binding) => String::from_utf8_lossy(&binding.routing_key).into(),
        Via::Alternate => "unroutable".into(),
        Via::DeadLetter(None) => "dead letters".into(),
        Via::DeadLetter(Some(key)) => format!("dead: {key}"),
    }
}

fn left_of(position: Position) -> f64 {
    MARGIN + position.column as f64 * (NODE_WIDTH + GAP_WIDTH)
}

fn middle_of(position: Position) -> f64 {
    (MARGIN + position.row * ROW_HEIGHT).round()
}

/// Cuts out the middle, since names often differ only at their start or their end.
fn shortened(text: &str, max_chars: usize) -> String {
    let chars: Vec<_> = text.chars().collect();
    if chars.len() <= max_chars {
        return text.into();
    }
    let half = (max_chars - 1) / 2;
    chars[..half]
        .iter()
        .chain(&['…'])
        .chain(&chars[chars.len() - half..])
        .collect()
}
