//! A drawing of a vhost. If the vhost is too large, it shows the neighbourhood of one queue or
//! exchange.

use maud::{Markup, html};

use crate::catalog::Vhost;
use crate::management::Result;
use crate::management::console::link::{Link, exchange_label};
use crate::management::console::page_request::PageRequest;
use crate::management::console::view::drawing::draw;
use crate::management::console::view::layout::Page;
use crate::management::console::view::widgets::live;
use crate::management::diagnostics::{GraphNode, Topology};

const MAX_NODES: usize = 40;

/// The part of a vhost that is drawn.
struct Excerpt {
    topology: Topology,
    /// The node in the middle. `None` if the topology starts from the whole vhost.
    focus: Option<GraphNode>,
}

pub(crate) async fn show(request: &PageRequest) -> Result<Page> {
    let vhost = match request.optional_query("vhost") {
        Some(name) => Some(request.vhost(name)?),
        None => request.vhosts().next(),
    };
    let Some(vhost) = vhost else {
        let body = html! { .card { p.empty { "You have permissions in no vhost." } } };
        return Ok(Page::new("Topology", body));
    };
    let queue = request.optional_query("queue");
    let exchange = request.optional_query("exchange");
    let mut wanted = Topology::focus(vhost, queue, exchange)?;
    // A search overrides the queue or exchange that the link named.
    let sought = request.optional_query("q");
    if let Some(part) = sought {
        wanted = search(vhost, part);
    }
    let has_search_failed = sought.is_some() && wanted.is_none();
    let has_chosen = sought.is_some() || queue.is_some() || exchange.is_some();

    let excerpt = choose_excerpt(vhost, wanted);
    let is_fitted = request.query("size") != "full";
    let drawing = html! {
        p.context {
            @if has_search_failed { "No queue or exchange has that in its name. " }
            (caption(vhost, &excerpt, has_chosen)) " "
            @if is_fitted {
                (request.here().with("size", "full").labelled("Show it at full size"))
            } @else {
                (request.here().with("size", "").labelled("Fit it to the screen"))
            }
        }
        .card.scroll.fitted[is_fitted] {
            @if excerpt.topology.nodes.is_empty() {
                p.empty { "Nothing has been declared in this vhost." }
            } @else {
                (draw(vhost, &excerpt.topology, excerpt.focus.as_ref()))
            }
        }
    };
    let body = html! {
        form.search role="search" action="topology" {
            input type="search" name="q" value=(request.query("q"))
                placeholder="Find a queue or exchange" aria-label="Find a queue or exchange"
                autocomplete="off" autocapitalize="off" spellcheck="false";
            select name="vhost" aria-label="In vhost" {
                @for other in request.vhosts() {
                    option value=(other.name) selected[other.name == vhost.name] { (other.name) }
                }
            }
            noscript { button { "Show" } }
        }
        (live("topology", drawing))
    };
    Ok(Page::new("Topology", body))
}

/// The neighbourhood of `wanted`. Without that, the whole vhost if it fits, or else the
/// neighbourhood of its deepest queue.
fn choose_excerpt(vhost: &Vhost, wanted: Option<GraphNode>) -> Excerpt {
    let around = |focus: GraphNode| Excerpt {
        topology: Topology::around(vhost, focus.clone(), MAX_NODES),
        focus: Some(focus),
    };
    if let Some(focus) = wanted {
        return around(focus);
    }
    let topology = Topology::of_vhost(vhost, MAX_NODES);
    if topology.truncated
        && let Some(deepest) = vhost.queues().max_by_key(|queue| queue.metrics.ready.get())
    {
        return around(GraphNode::Queue(deepest.name.clone()));
    }
    Excerpt {
        topology,
        focus: None,
    }
}

/// `has_chosen` says that the user asked for a queue or an exchange.
fn caption(vhost: &Vhost, excerpt: &Excerpt, has_chosen: bool) -> Markup {
    let Some(focus) = &excerpt.focus else {
        return html! {
            "Solid arrows are bindings. Dashed ones carry dead letters and unroutable messages."
        };
    };
    html! {
        "Around " (focus.kind()) " " b { (exchange_label(focus.name())) } ". "
        @if excerpt.topology.truncated { "More is linked to it than is drawn. " }
        @if has_chosen {
            (Link::to("topology").with("vhost", &vhost.name).labelled("Show the whole vhost"))
        } @else {
            "The vhost is too large to draw, and this is its deepest queue. Search for another."
        }
    }
}

/// The queue or exchange with the shortest name that contains `part`.
fn search(vhost: &Vhost, part: &str) -> Option<GraphNode> {
    let part = part.trim().to_lowercase();
    let queues = vhost
        .queues()
        .map(|queue| GraphNode::Queue(queue.name.clone()));
    let nodes = queues.chain(
        vhost
            .exchanges()
            .map(|exchange| GraphNode::Exchange(exchange.name.clone())),
    );
    nodes
        .filter(|node| node.name().to_lowercase().contains(&part))
        .min_by_key(|node| node.name().len())
}
