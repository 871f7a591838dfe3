//! Prometheus metrics under RabbitMQ's names, with Lepus's own beside them. A scrape needs no
//! login, so it must never show a message or a secret.

mod bridges;
mod clients;
mod cluster;
mod exchanges;
mod node;
mod page;
mod queues;
mod scrape;
mod shards;
mod traffic;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::RawQuery;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use futures_lite::{StreamExt, stream};

use self::page::{Endpoint, Page};
use self::scrape::Scrape;
use super::ManagementState;

/// How long shards have to describe their connections. After that the page goes out without those
/// metrics, since the others matter most just when a shard is stuck.
const SHARD_TIMEOUT: Duration = Duration::from_secs(2);

/// A group of metrics: the name by which `/metrics/detailed?family=` asks for it, and the function
/// that writes it.
type Family = (&'static str, fn(&Scrape, &mut Page));

/// These only read shared counters.
const FROM_COUNTERS: &[Family] = &[
    ("connection_churn_metrics", node::churn),
    ("node_coarse_metrics", node::usage),
    ("node_metrics", node::limits),
    ("auth_attempt_metrics", node::logins),
    ("queue_coarse_metrics", queues::depths),
    ("queue_consumer_count", queues::consumers),
    ("queue_metrics", queues::contents),
    ("queue_delivery_metrics", queues::deliveries),
    ("queue_exchange_metrics", queues::arrivals),
    (
        "channel_queue_exchange_metrics",
        queues::arrivals_from_channels,
    ),
    ("exchange_metrics", exchanges::publishes),
    ("ra_metrics", cluster::raft),
    ("lepus_queue_metrics", queues::waits_and_dead_letters),
    ("lepus_exchange_metrics", exchanges::delayed),
    ("lepus_cluster_metrics", cluster::all),
    ("lepus_shard_metrics", shards::load),
    ("lepus_log_metrics", shards::logs),
];

/// These need a request to every shard.
const FROM_SHARDS: &[Family] = &[
    ("connection_coarse_metrics", clients::connection_bytes),
    ("connection_metrics", clients::connection_channels),
    ("channel_metrics", clients::channel_levels),
    ("channel_exchange_metrics", clients::channel_publishes),
    ("channel_queue_metrics", clients::channel_deliveries),
];

/// These are written only if they are asked for by name.
const ON_REQUEST: &[Family] = &[
    ("vhost_status", exchanges::vhosts),
    ("exchange_bindings", exchanges::bindings),
    ("exchange_names", exchanges::names),
];

/// All that the Prometheus port serves.
pub(crate) fn router(state: &Arc<ManagementState>) -> Router {
    let node_state = &state.node_state;
    let path = &node_state.config.metrics.path;
    let default_endpoint = if node_state.config.metrics.per_object {
        Endpoint::PerObject
    } else {
        Endpoint::Aggregated
    };
    let not_found = format!(
        "Not found. Try {path}, {path}/per-object or {path}/detailed?family=queue_coarse_metrics\n"
    );
    let mut router = Router::new().fallback(async move || (StatusCode::NOT_FOUND, not_found));
    for (suffix, endpoint) in [
        ("", default_endpoint),
        ("/per-object", Endpoint::PerObject),
        ("/detailed", Endpoint::Detailed),
    ] {
        let state = state.clone();
        let handler = get(async move |RawQuery(query)| {
            let selection = Selection::new(endpoint, &query.unwrap_or_default());
            stream_page(write_page(&state, &selection).await)
        });
        router = router
            .route(&format!("{path}{suffix}"), handler.clone())
            .route(&format!("{path}{suffix}/"), handler);
    }
    router
}

/// What a scrape asks for. Only the detailed endpoint reads its query.
struct Selection {
    endpoint: Endpoint,
    /// As in RabbitMQ, an unknown family is ignored, so a scrape configuration carries over as it
    /// is.
    families: BTreeSet<String>,
    /// Empty for all.
    vhosts: BTreeSet<String>,
}

impl Selection {
    fn new(endpoint: Endpoint, query: &str) -> Self {
        let query = if endpoint == Endpoint::Detailed {
            query
        } else {
            ""
        };
        Self {
            endpoint,
            families: query_values(query, "family"),
            vhosts: query_values(query, "vhost"),
        }
    }

    fn is_detailed(&self) -> bool {
        self.endpoint == Endpoint::Detailed
    }

    /// Whether the page has a family that is not [`ON_REQUEST`].
    fn includes(&self, family: &str) -> bool {
        !self.is_detailed() || self.families.contains(family)
    }
}

async fn write_page(state: &ManagementState, selection: &Selection) -> Page {
    let ManagementState {
        node_state,
        direct_client,
        ..
    } = state;
    let needs_shards = FROM_SHARDS.iter().any(|(name, _)| selection.includes(name));
    let connections = if needs_shards {
        let reports = tokio::time::timeout(SHARD_TIMEOUT, direct_client.connections());
        reports.await.ok()
    } else {
        None
    };
    if selection.endpoint != Endpoint::Aggregated && selection.includes("queue_metrics") {
        let queues = Scrape::new(node_state, None, &selection.vhosts)
            .queues()
            .clone();
        direct_client.read_head_timestamps(queues.iter()).await;
    }
    let scrape = Scrape::new(node_state, connections, &selection.vhosts);
    let mut page = Page::new(selection.endpoint);
    node::identity(&scrape, &mut page);
    for &(name, write) in FROM_COUNTERS.iter().chain(FROM_SHARDS) {
        if selection.includes(name) {
            write(&scrape, &mut page);
        }
    }
    if selection.includes("lepus_bridge_metrics") {
        bridges::all(state.bridges.reports(), &scrape, &mut page);
    }
    for &(name, write) in ON_REQUEST {
        if selection.families.contains(name) {
            write(&scrape, &mut page);
        }
    }
    if !selection.is_detailed() {
        node::health(&scrape, &mut page);
        traffic::all(&scrape, &mut page);
    }
    page
}

fn stream_page(page: Page) -> Response {
    const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
    let body = Body::from_stream(stream::iter(page.into_chunks()).then(async |chunk| {
        // With a fast reader the socket is never full, so without this the API's requests would
        // wait for the whole page.
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(chunk)
    }));
    ([(header::CONTENT_TYPE, CONTENT_TYPE)], body).into_response()
}

fn query_values(query: &str, key: &str) -> BTreeSet<String> {
    let pairs = url::form_urlencoded::parse(query.as_bytes());
    pairs
        .filter(|(name, _)| name == key)
        .map(|(_, value)| value.into_owned())
        .collect()
}
