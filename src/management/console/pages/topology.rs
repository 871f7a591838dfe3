//! A drawing of a vhost. One that is too large to take in shows the neighbourhood of one queue or exchange.

use maud::html;

use super::Page;
use crate::catalog::Vhost;
use crate::management::Result;
use crate::management::console::drawing::draw;
use crate::management::console::link::{Link, exchange_name};
use crate::management::console::page_request::PageRequest;
use crate::management::console::widgets::live;
use crate::management::diagnostics::{Node, Topology};

const MAX_NODES: usize = 40;

pub(crate) async fn show(visit: &PageRequest) -> Result<Page> {
    let given = |name| Some(visit.query(name)).filter(|value| !value.is_empty());
    let Some(vhost) = given("vhost").or_else(|| visit.vhosts().next().map(|vhost| &*vhost.name))
    else {
        return Ok(Page::new(
            "Topology",
            html! { .card { p.empty { "You have permissions in no vhost." } } },
        ));
    };
    let (vhost, sought) = (visit.vhost(vhost)?, given("q"));
    let asked = Topology::focus(vhost, given("queue"), given("exchange"))?;
    let found = sought.and_then(|part| search(vhost, part));
    let is_missing = sought.is_some() && found.is_none();
    let mut focus = if sought.is_some() { found } else { asked };
    let whole = Some(&focus)
        .filter(|focus| focus.is_none())
        .map(|_| Topology::of_vhost(vhost, MAX_NODES));
    if whole.as_ref().is_some_and(|whole| whole.truncated) {
        focus = vhost
            .queues()
            .max_by_key(|queue| queue.metrics.ready.get())
            .map(|queue| Node::Queue(queue.name.clone()));
    }
    let topology = focus
        .clone()
        .map(|focus| Topology::around(vhost, focus, MAX_NODES))
        .or(whole);

    let drawing = html! {
        p.context {
            @if is_missing { "No queue or exchange has that in its name. " }
            @if let Some(focus) = &focus {
                "Around " (focus.kind()) " " b { (exchange_name(focus.name())) } ". "
                @if topology.as_ref().is_some_and(|topology| topology.truncated) {
                    "More is linked to it than is drawn. "
                }
                @if sought.or(given("queue")).or(given("exchange")).is_some() {
                    (Link::to("topology").with("vhost", &vhost.name).labelled("Show the whole vhost"))
                } @else {
                    "The vhost is too large to draw, and this is its deepest queue. Search for another."
                }
            } @else {
                "Solid arrows are bindings. Dashed ones carry dead letters and unroutable messages."
            }
        }
        .card.scroll {
            @match topology.filter(|topology| !topology.nodes.is_empty()) {
                Some(topology) => (draw(vhost, &topology, focus.as_ref())),
                None => p.empty { "Nothing has been declared in this vhost." },
            }
        }
    };
    let body = html! {
        form.search role="search" action="topology" {
            input type="search" name="q" value=(visit.query("q")) placeholder="Find a queue or exchange"
                aria-label="Find a queue or exchange" autocomplete="off" autocapitalize="off" spellcheck="false";
            select name="vhost" aria-label="In vhost" {
                @for each in visit.vhosts() {
                    option value=(each.name) selected[each.name == vhost.name] { (each.name) }
                }
            }
            noscript { button { "Show" } }
        }
        (live("topology", drawing))
    };
    Ok(Page::new("Topology", body))
}

/// The shortest name that has `part` in it.
fn search(vhost: &Vhost, part: &str) -> Option<Node> {
    let part = part.trim().to_lowercase();
    let queues = vhost.queues().map(|queue| Node::Queue(queue.name.clone()));
    let nodes = queues.chain(
        vhost
            .exchanges()
            .map(|exchange| Node::Exchange(exchange.name.clone())),
    );
    nodes
        .filter(|node| node.name().to_lowercase().contains(&part))
        .min_by_key(|node| node.name().len())
}
