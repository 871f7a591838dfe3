//! Gives each page its URL and its section of the menu.

use std::pin::Pin;

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};

use super::menu::{self, Section};
use super::page_request::PageRequest;
use super::pages::{
    activity, bindings, bridges, clients, definitions, exchanges, explain, findings, follow,
    messages, nodes, overview, policies, queues, topology, users, vhosts,
};
use super::view::layout::{self, Page};
use crate::management::Result;
use crate::management::operations::policies::{Operator, Ordinary};

pub(super) struct Route {
    /// Relative to the console's root.
    pub(super) path: &'static str,
    pub(super) section: &'static Section,
    content: Content,
}

enum Content {
    Page(Build<Page>),
    File(Build<Response>),
}

type Build<T> = for<'a> fn(&'a PageRequest) -> Pin<Box<dyn Future<Output = Result<T>> + Send + 'a>>;

/// A route to the page that an `async fn` builds.
macro_rules! page {
    ($path:literal, $section:ident, $build:expr) => {
        Route {
            path: $path,
            section: &menu::$section,
            content: Content::Page(|request| Box::pin($build(request))),
        }
    };
}

pub(super) static ROUTES: [Route; 36] = [
    page!("", OVERVIEW, overview::show),
    page!("findings", FINDINGS, findings::list),
    page!("topology", TOPOLOGY, topology::show),
    page!("activity", ACTIVITY, activity::list),
    page!("nodes", NODES, nodes::list),
    page!("node", NODES, nodes::show),
    page!("follow-queue", QUEUES, follow::of_queue),
    page!("follow-exchange", EXCHANGES, follow::of_exchange),
    page!("permission", USERS, users::edit_permissions),
    page!("queues", QUEUES, queues::list),
    page!("queue", QUEUES, queues::show),
    page!("messages", QUEUES, messages::show),
    page!("exchanges", EXCHANGES, exchanges::list),
    page!("exchange", EXCHANGES, exchanges::show),
    page!("explain", EXCHANGES, explain::show),
    page!("bindings", BINDINGS, bindings::list),
    page!("binding", BINDINGS, bindings::show),
    page!("connections", CONNECTIONS, clients::list_connections),
    page!("connection", CONNECTIONS, clients::show_connection),
    page!("channels", CHANNELS, clients::list_channels),
    page!("channel", CHANNELS, clients::show_channel),
    page!("consumers", CONSUMERS, clients::list_consumers),
    page!("consumer", CONSUMERS, clients::show_consumer),
    page!("shovels", SHOVELS, bridges::shovels),
    page!("federation", FEDERATION, bridges::federation),
    page!("vhosts", VHOSTS, vhosts::list),
    page!("vhost", VHOSTS, vhosts::show),
    page!("policies", POLICIES, policies::list::<Ordinary>),
    page!("policy", POLICIES, policies::show::<Ordinary>),
    page!("operator-policies", POLICIES, policies::list::<Operator>),
    page!("operator-policy", POLICIES, policies::show::<Operator>),
    page!("users", USERS, users::list),
    page!("user", USERS, users::show),
    page!("definitions", DEFINITIONS, definitions::show),
    Route {
        path: "download",
        section: &menu::DEFINITIONS,
        content: Content::File(|request| Box::pin(definitions::download(request))),
    },
    Route {
        path: "body",
        section: &menu::QUEUES,
        content: Content::File(|request| Box::pin(messages::download(request))),
    },
];

impl Route {
    /// The page, or else one that says why it cannot be shown. `notice` says what the last action
    /// did.
    pub(super) async fn render(&self, request: &PageRequest, notice: Option<String>) -> Response {
        let result = self.try_render(request, notice).await;
        result.unwrap_or_else(|error| layout::failure(request, &error))
    }

    async fn try_render(&self, request: &PageRequest, notice: Option<String>) -> Result<Response> {
        request.caller.require(self.section.tag)?;
        let page = match self.content {
            Content::Page(build) => build(request).await?,
            Content::File(build) => return build(request).await,
        };
        let status = request.failure().map_or(StatusCode::OK, layout::status_of);
        Ok((status, layout::page(request, &page, notice)).into_response())
    }
}
