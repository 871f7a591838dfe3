//! The console's pages, and the table that gives each its URL.

mod bindings;
mod clients;
mod definitions;
mod exchanges;
mod explain;
mod findings;
mod messages;
mod overview;
mod policies;
mod queues;
mod topology;
mod users;
mod vhosts;

use std::pin::Pin;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use maud::{Markup, html};

use super::layout;
use super::link::Link;
use super::page_request::PageRequest;
use crate::catalog::PolicyKind::{Operator, Ordinary};
use crate::management::Result;
use crate::management::UserTag::{self, Administrator, Management};

pub(crate) struct Route {
    pub(crate) path: &'static str,
    /// The entry of the menu that it belongs to.
    pub(crate) section: &'static str,
    /// The heading that it has in the menu. Empty if it is not in the menu itself.
    pub(crate) group: &'static str,
    pub(crate) rank: UserTag,
    view: View,
}

enum View {
    Page(Render),
    Download,
}

type Render =
    for<'a> fn(&'a PageRequest) -> Pin<Box<dyn Future<Output = Result<Page>> + Send + 'a>>;

#[derive(Default)]
pub(crate) struct Page {
    pub(crate) title: String,
    /// Above the title: what kind of thing this is, and where.
    pub(crate) context: Markup,
    /// Beside the title.
    pub(crate) tools: Markup,
    pub(crate) body: Markup,
}

#[rustfmt::skip]
pub(crate) static ROUTES: [Route; 27] = [
    Route::new("", "Overview", |visit| Box::pin(overview::show(visit))).under("Status"),
    Route::new("findings", "Findings", |visit| Box::pin(findings::list(visit))).under("Status"),
    Route::new("topology", "Topology", |visit| Box::pin(topology::show(visit))).under("Status"),
    Route::new("queues", "Queues", |visit| Box::pin(queues::list(visit))).under("Routing"),
    Route::new("queue", "Queues", |visit| Box::pin(queues::show(visit))),
    Route::new("messages", "Queues", |visit| Box::pin(messages::show(visit))),
    Route::new("exchanges", "Exchanges", |visit| Box::pin(exchanges::list(visit))).under("Routing"),
    Route::new("exchange", "Exchanges", |visit| Box::pin(exchanges::show(visit))),
    Route::new("explain", "Exchanges", |visit| Box::pin(explain::show(visit))),
    Route::new("bindings", "Bindings", |visit| Box::pin(bindings::list(visit))).under("Routing"),
    Route::new("binding", "Bindings", |visit| Box::pin(bindings::show(visit))),
    Route::new("connections", "Connections", |visit| Box::pin(clients::connections(visit))).under("Clients"),
    Route::new("connection", "Connections", |visit| Box::pin(clients::connection(visit))),
    Route::new("channels", "Channels", |visit| Box::pin(clients::channels(visit))).under("Clients"),
    Route::new("channel", "Channels", |visit| Box::pin(clients::channel(visit))),
    Route::new("consumers", "Consumers", |visit| Box::pin(clients::consumers(visit))).under("Clients"),
    Route::new("consumer", "Consumers", |visit| Box::pin(clients::consumer(visit))),
    Route::new("vhosts", "Vhosts", |visit| Box::pin(vhosts::list(visit))).under("Admin"),
    Route::new("vhost", "Vhosts", |visit| Box::pin(vhosts::show(visit))),
    Route::new("policies", "Policies", |visit| Box::pin(policies::list(visit, Ordinary))).under("Admin"),
    Route::new("policy", "Policies", |visit| Box::pin(policies::show(visit, Ordinary))),
    Route::new("operator-policies", "Policies", |visit| Box::pin(policies::list(visit, Operator))),
    Route::new("operator-policy", "Policies", |visit| Box::pin(policies::show(visit, Operator))),
    Route::new("users", "Users", |visit| Box::pin(users::list(visit))).under("Admin").needing(Administrator),
    Route::new("user", "Users", |visit| Box::pin(users::show(visit))).needing(Administrator),
    Route::new("definitions", "Definitions", |visit| Box::pin(definitions::show(visit)))
        .under("Admin").needing(Administrator),
    Route { path: "download", section: "Definitions", group: "", rank: Administrator, view: View::Download },
];

/// `notice` says what the last action did.
pub(crate) async fn render(visit: &PageRequest, notice: Option<String>) -> Response {
    let attempt = async {
        visit.caller.require(visit.route.rank)?;
        let page = match visit.route.view {
            View::Page(render) => render(visit).await?,
            View::Download => return definitions::download(visit).await,
        };
        Ok((
            visit.failure().map_or(StatusCode::OK, layout::status_of),
            layout::page(visit, &page, notice),
        )
            .into_response())
    };
    attempt
        .await
        .unwrap_or_else(|error| layout::failure(visit, &error))
}

impl Route {
    const fn new(path: &'static str, section: &'static str, render: Render) -> Self {
        Self {
            path,
            section,
            group: "",
            rank: Management,
            view: View::Page(render),
        }
    }

    const fn under(self, group: &'static str) -> Self {
        Self { group, ..self }
    }

    const fn needing(self, rank: UserTag) -> Self {
        Self { rank, ..self }
    }
}

impl Page {
    pub(crate) fn new(title: &str, body: Markup) -> Self {
        Self {
            title: title.into(),
            body,
            ..Self::default()
        }
    }

    /// For a page about one thing of this kind. `vhost` is empty if it is in none.
    fn about(self, kind: &str, vhost: &str) -> Self {
        let context = html! { (kind) @if !vhost.is_empty() { " in vhost " (Link::named("vhost", vhost).labelled(vhost)) } };
        Self { context, ..self }
    }

    fn with_tools(self, tools: Markup) -> Self {
        Self { tools, ..self }
    }
}
