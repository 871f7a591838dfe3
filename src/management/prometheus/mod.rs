//! Prometheus metrics under RabbitMQ's names, with Lepus's own beside them. A scrape needs no login, so it must never
//! show a message or a secret.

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
use super::direct_client::DirectClient;
use crate::shard::NodeState;

/// How long shards have to describe their connections. The rest matters most just when one of them is stuck.
const PATIENCE: Duration = Duration::from_secs(2);

/// Some metrics, and the name by which `/metrics/detailed?family=` asks for them.
type Family = (&'static str, fn(&Scrape, &mut Page));

const FROM_METERS: &[Family] = &[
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
    ("lepus_queue_metrics", queues::waits_and_deaths),
    ("lepus_exchange_metrics", exchanges::delayed),
    ("lepus_cluster_metrics", cluster::all),
    ("lepus_shard_metrics", shards::load),
    ("lepus_log_metrics", shards::logs),
];

/// These take a question to every shard.
const FROM_SHARDS: &[Family] = &[
    ("connection_coarse_metrics", clients::connection_bytes),
    ("connection_metrics", clients::connection_channels),
    ("channel_metrics", clients::channel_levels),
    ("channel_exchange_metrics", clients::channel_publishes),
    ("channel_queue_metrics", clients::channel_deliveries),
];

const ON_REQUEST: &[Family] = &[
    ("vhost_status", exchanges::vhosts),
    ("exchange_bindings", exchanges::bindings),
    ("exchange_names", exchanges::names),
];

/// All that the Prometheus port serves.
pub(crate) fn router(node_state: Arc<NodeState>, direct_client: Arc<DirectClient>) -> Router {
    let path = &node_state.config.metrics.path;
    let usual = if node_state.config.metrics.per_object {
        Endpoint::PerObject
    } else {
        Endpoint::Aggregated
    };
    let missing = format!(
        "Not found. Try {path}, {path}/per-object or {path}/detailed?family=queue_coarse_metrics\n"
    );
    let mut router = Router::new().fallback(async move || (StatusCode::NOT_FOUND, missing));
    for (suffix, endpoint) in [
        ("", usual),
        ("/per-object", Endpoint::PerObject),
        ("/detailed", Endpoint::Detailed),
    ] {
        let (node_state, direct_client) = (node_state.clone(), direct_client.clone());
        let handler = get(async move |RawQuery(query)| {
            answer(
                &node_state,
                &direct_client,
                endpoint,
                &query.unwrap_or_default(),
            )
            .await
        });
        router = router
            .route(&format!("{path}{suffix}"), handler.clone())
            .route(&format!("{path}{suffix}/"), handler);
    }
    router
}

async fn answer(
    node_state: &NodeState,
    direct_client: &DirectClient,
    endpoint: Endpoint,
    query: &str,
) -> Response {
    let is_detailed = endpoint == Endpoint::Detailed;
    let (named, vhosts) = if is_detailed {
        (values(query, "family"), values(query, "vhost"))
    } else {
        <_>::default()
    };
    // As in RabbitMQ, a family that does not exist is ignored, so a scrape configuration carries over as it is.
    let is_named = |(name, _): &&Family| named.contains(*name);
    let is_wanted = |family: &&Family| !is_detailed || is_named(family);

    let connections = match FROM_SHARDS.iter().any(|family| is_wanted(&family)) {
        true => tokio::time::timeout(PATIENCE, direct_client.connections())
            .await
            .ok(),
        false => None,
    };
    let scrape = Scrape::new(node_state, connections, &vhosts);
    let mut page = Page::new(endpoint);
    node::identity(&scrape, &mut page);
    let usual = FROM_METERS.iter().chain(FROM_SHARDS).filter(is_wanted);
    for (_, write) in usual.chain(ON_REQUEST.iter().filter(is_named)) {
        write(&scrape, &mut page);
    }
    if !is_detailed {
        node::health(&scrape, &mut page);
        traffic::all(&scrape, &mut page);
    }
    let body = Body::from_stream(stream::iter(page.into_chunks()).then(async |chunk| {
        // A quick reader never makes the socket wait, and would keep the thread from the API's requests.
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(chunk)
    }));
    (
        [(
            header::CONTENT_TYPE,
            "text/plain; version=0.0.4; charset=utf-8",
        )],
        body,
    )
        .into_response()
}

fn values(query: &str, key: &str) -> BTreeSet<String> {
    let pairs = url::form_urlencoded::parse(query.as_bytes());
    pairs
        .filter(|(name, _)| name == key)
        .map(|(_, value)| value.into_owned())
        .collect()
}
