//! Draws a topology as SVG: each exchange and queue is a link to its page, and each arrow says what travels along it.

use std::collections::BTreeMap;
use std::fmt::Write;

use maud::{Markup, html};

use super::graph_layout::{self, Place};
use super::link::{Link, exchange_name};
use crate::catalog::Vhost;
use crate::management::diagnostics::{Node, Topology, Via, unroutable_count};
use crate::management::format::{amount, brief, counted};

const NODE_WIDTH: f64 = 164.0;
const NODE_HEIGHT: f64 = 52.0;
const GAP_WIDTH: f64 = 100.0;
const ROW_HEIGHT: f64 = 72.0;
const MARGIN: f64 = 8.0;
/// A link that runs back keeps this far below one that runs forward between the same nodes.
const RETURN_DROP: f64 = 16.0;
/// How far from the middle of a gap an arrow bends.
const LEAN_WIDTH: f64 = 44.0;
const NAME_CHARS: usize = 19;
const LABEL_CHARS: usize = 13;

pub(crate) fn draw(vhost: &Vhost, topology: &Topology, focus: Option<&Node>) -> Markup {
    // Starting from where clients publish makes a retry loop read in the order in which a message goes round it.
    let mut nodes: Vec<_> = topology.nodes.iter().collect();
    nodes.sort_by_cached_key(|node| {
        (
            is_fallback(vhost, topology, node),
            matches!(node, Node::Queue(_)),
        )
    });
    let index = |node: &Node| {
        nodes
            .iter()
            .position(|known| *known == node)
            .unwrap_or_default()
    };

    let mut arrows: BTreeMap<_, Vec<_>> = BTreeMap::new();
    topology.links.iter().for_each(|link| {
        arrows
            .entry((index(&link.from), index(&link.to)))
            .or_default()
            .push(&link.via)
    });
    let layout = graph_layout::arrange(nodes.len(), &arrows.keys().copied().collect::<Vec<_>>());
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
            @for ((&(from, _), vias), route) in arrows.iter().zip(&layout.routes) {
                (arrow(route, route[0] != layout.nodes[from], vias))
            }
            @for (&each, &place) in nodes.iter().zip(&layout.nodes) { (node(vhost, each, place, focus == Some(each))) }
        }
    }
}

/// Whether it takes what others have failed with. The end of a retry delay is no failure.
fn is_fallback(vhost: &Vhost, topology: &Topology, node: &Node) -> bool {
    topology
        .links
        .iter()
        .filter(|link| link.to == *node)
        .any(|link| match link.via {
            Via::Binding(_) => false,
            Via::Alternate => true,
            Via::DeadLetter(_) => vhost
                .queue(link.from.name())
                .is_some_and(|queue| queue.settings.message_ttl.is_none()),
        })
}

fn node(vhost: &Vhost, node: &Node, place: Place, is_focus: bool) -> Markup {
    let (x, y) = (left_of(place), middle_of(place) - NODE_HEIGHT / 2.0);
    let (link, name, detail, has_waiting) = match node {
        Node::Queue(name) => {
            let metrics = vhost
                .queue(name)
                .map(|queue| queue.metrics.clone())
                .unwrap_or_default();
            let (depth, consumers) = (
                metrics.ready.get() + metrics.unacked.get(),
                metrics.consumers.get(),
            );
            let shown = if depth < 10_000 {
                amount(depth)
            } else {
                brief(depth as f64)
            };
            let detail = format!("{shown} queued · {}", counted(consumers, "consumer"));
            (
                Link::queue(&vhost.name, name),
                &**name,
                detail,
                metrics.ready.get() > 0,
            )
        }
        Node::Exchange(name) => {
            let (kind, unroutable) = vhost
                .exchange(name)
                .map(|exchange| (&*exchange.kind, unroutable_count(exchange)))
                .unwrap_or_default();
            let detail = if unroutable > 0 {
                format!("{kind} · {} unroutable", brief(unroutable as f64))
            } else {
                kind.into()
            };
            (
                Link::exchange(&vhost.name, name),
                exchange_name(name),
                detail,
                false,
            )
        }
    };
    let radius = if matches!(node, Node::Queue(_)) {
        8.0
    } else {
        NODE_HEIGHT / 2.0
    };
    html! {
        a.node.(node.kind()).focus[is_focus].waiting[has_waiting] href=(link)
            aria-label={ (node.kind()) " " (name) ", " (detail) } {
            title { (name) }
            rect x=(x) y=(y) width=(NODE_WIDTH) height=(NODE_HEIGHT) rx=(radius) {}
            text.name x=(x + NODE_WIDTH / 2.0) y=(y + 22.0) { (shortened(name, NAME_CHARS)) }
            text.detail x=(x + NODE_WIDTH / 2.0) y=(y + 39.0) { (detail) }
        }
    }
}

/// One arrow stands for all the links between two nodes.
fn arrow(route: &[Place], runs_back: bool, vias: &[&Via]) -> Markup {
    let labels: Vec<_> = vias.iter().map(|via| label(via)).collect();
    // Bindings fan out, and dead-letter routes fan in. Each bends by its crowded end, and has its label by the other.
    let is_binding = matches!(vias[0], Via::Binding(_));
    let (lean, labelled_end) = if is_binding == runs_back {
        (LEAN_WIDTH, 0)
    } else {
        (-LEAN_WIDTH, route.len() - 1)
    };
    let drop = if runs_back { RETURN_DROP } else { 0.0 };
    let start = route[0];
    let mut path = format!(
        "M{} {}",
        left_of(start) + NODE_WIDTH,
        middle_of(start) + drop
    );
    for (index, pair) in route.windows(2).enumerate() {
        let (x, from, to) = (
            left_of(pair[1]),
            middle_of(pair[0]) + drop,
            middle_of(pair[1]) + drop,
        );
        _ = write!(
            path,
            "C{bend} {from} {bend} {to} {x} {to}",
            bend = x - GAP_WIDTH / 2.0 + lean
        );
        if index + 2 < route.len() {
            _ = write!(path, "h{NODE_WIDTH}");
        }
    }
    if route.len() == 1 {
        path.push_str("c10 -20 0 -46 -24 -27");
    }
    let place = route[labelled_end];
    let (x, anchor) = if labelled_end == 0 {
        (left_of(place) + NODE_WIDTH + 6.0, "start")
    } else {
        (left_of(place) - 10.0, "end")
    };
    let y = middle_of(place) + if runs_back { drop + 15.0 } else { -7.0 };
    let more = if labels.len() > 1 {
        format!(" +{}", labels.len() - 1)
    } else {
        String::new()
    };
    let head = Some("url(#head)");
    html! {
        g.arrow.fallback[!is_binding] {
            title { (labels.join("\n")) }
            path d=(path) marker-start=[head.filter(|_| runs_back)] marker-end=[head.filter(|_| !runs_back)] {}
            text x=(x) y=(y) text-anchor=(anchor) { (shortened(&labels[0], LABEL_CHARS - more.len())) (more) }
        }
    }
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

fn left_of(place: Place) -> f64 {
    MARGIN + place.column as f64 * (NODE_WIDTH + GAP_WIDTH)
}

fn middle_of(place: Place) -> f64 {
    (MARGIN + place.row * ROW_HEIGHT).round()
}

/// Names often differ only at their ends, so it is the middle that goes.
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
