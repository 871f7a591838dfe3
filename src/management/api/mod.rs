//! RabbitMQ's management API. This table is the only way in, and names the tag that each route needs; whether the
//! caller may enter the vhost or touch the resource is decided by its [`Actor`](super::Actor).

mod bindings;
mod cluster;
mod connections;
mod definitions;
mod diagnostics;
mod exchanges;
mod features;
mod health;
mod node;
mod policies;
mod queue_recovery;
mod queues;
mod replacement;
pub mod request;
mod users;
mod vhosts;

use std::sync::Arc;

use axum::Router;
use axum::body::HttpBody;
use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, on};

pub(crate) use self::exchanges::ExchangeIn;
use self::request::{ApiRequest, Reply};
use super::{Error, ManagementState, UserTag};
use crate::catalog::PolicyKind::{Operator, Ordinary};

const GET: MethodFilter = MethodFilter::GET;
const PUT: MethodFilter = MethodFilter::PUT;
const POST: MethodFilter = MethodFilter::POST;
const DELETE: MethodFilter = MethodFilter::DELETE;

pub(crate) fn router(context: &Arc<ManagementState>) -> Router {
    let table = Table {
        context: context.clone(),
        rank: UserTag::Management,
        router: Router::new(),
    };
    let table = for_administrators(for_monitors(for_policymakers(for_all(table))));
    table.router.method_not_allowed_fallback(async || {
        Error::new(
            StatusCode::METHOD_NOT_ALLOWED,
            "method_not_allowed",
            "this path does not take that method",
        )
    })
}

fn for_all(table: Table) -> Table {
    table
        .needing(UserTag::Management)
        .add(GET, &["overview"], node::overview)
        .add(GET, &["whoami"], users::whoami)
        .add(GET, &["cluster-name"], features::cluster_name)
        .add(GET, &["feature-flags"], features::flags)
        .add(
            GET,
            &[
                "extensions",
                "deprecated-features",
                "deprecated-features/used",
            ],
            features::none,
        )
        .add(GET, &["vhosts"], vhosts::list)
        .add(GET, &["vhosts/{name}"], vhosts::show)
        .add(
            GET,
            &["vhost-limits", "vhost-limits/{vhost}"],
            vhosts::limits,
        )
        .add(GET, &["exchanges", "exchanges/{vhost}"], exchanges::list)
        .add(GET, &["exchanges/{vhost}/{name}"], exchanges::show)
        .add(PUT, &["exchanges/{vhost}/{name}"], exchanges::declare)
        .add(DELETE, &["exchanges/{vhost}/{name}"], exchanges::delete)
        .add(
            POST,
            &["exchanges/{vhost}/{name}/publish"],
            exchanges::publish,
        )
        .add(
            GET,
            &["exchanges/{vhost}/{name}/bindings/source"],
            bindings::from_exchange,
        )
        .add(
            GET,
            &["exchanges/{vhost}/{name}/bindings/destination"],
            bindings::to_exchange,
        )
        .add(
            GET,
            &["queues", "queues/detailed", "queues/{vhost}"],
            queues::list,
        )
        .add(GET, &["queues/{vhost}/{name}"], queues::show)
        .add(PUT, &["queues/{vhost}/{name}"], queues::declare)
        .add(DELETE, &["queues/{vhost}/{name}"], queues::delete)
        .add(DELETE, &["queues/{vhost}/{name}/contents"], queues::purge)
        .add(
            DELETE,
            &["queues/{vhost}/{name}/draining"],
            queues::discard_draining,
        )
        .add(POST, &["queues/{vhost}/{name}/get"], queues::get)
        .add(GET, &["queues/{vhost}/{name}/bindings"], bindings::to_queue)
        .add(GET, &["queues/{vhost}/{name}/peek"], diagnostics::peek)
        .add(
            GET,
            &["queues/{vhost}/{name}/replay"],
            diagnostics::replay_progress,
        )
        .add(POST, &["queues/{vhost}/{name}/replay"], diagnostics::replay)
        .add(
            POST,
            &["exchanges/{vhost}/{name}/explain"],
            diagnostics::explain,
        )
        .add(GET, &["topology/{vhost}"], diagnostics::topology)
        .add(GET, &["findings"], diagnostics::findings)
        .add(GET, &["bindings", "bindings/{vhost}"], bindings::list)
        .add(
            GET,
            &["bindings/{vhost}/e/{source}/{kind}/{name}"],
            bindings::list_between,
        )
        .add(
            POST,
            &["bindings/{vhost}/e/{source}/{kind}/{name}"],
            bindings::bind,
        )
        .add(
            GET,
            &["bindings/{vhost}/e/{source}/{kind}/{name}/{key}"],
            bindings::show,
        )
        .add(
            DELETE,
            &["bindings/{vhost}/e/{source}/{kind}/{name}/{key}"],
            bindings::unbind,
        )
        .add(GET, &["policies", "policies/{vhost}"], |call| {
            policies::list(call, Ordinary)
        })
        .add(
            GET,
            &["operator-policies", "operator-policies/{vhost}"],
            |call| policies::list(call, Operator),
        )
        .add(
            GET,
            &[
                "connections",
                "vhosts/{vhost}/connections",
                "connections/username/{user}",
            ],
            connections::list,
        )
        .add(GET, &["connections/{name}"], connections::show)
        .add(DELETE, &["connections/{name}"], connections::close)
        .add(
            DELETE,
            &["connections/username/{user}"],
            connections::close_all_of_user,
        )
        .add(
            GET,
            &["connections/{name}/channels"],
            connections::channels_of_connection,
        )
        .add(
            GET,
            &["channels", "vhosts/{vhost}/channels"],
            connections::channels,
        )
        .add(GET, &["channels/{name}"], connections::channel)
        .add(
            GET,
            &["consumers", "consumers/{vhost}"],
            connections::consumers,
        )
        .add(GET, &["health/checks/alarms"], health::cluster_alarms)
        .add(GET, &["health/checks/local-alarms"], health::local_alarms)
        .add(
            GET,
            &["health/checks/node-is-quorum-critical"],
            health::quorum_critical,
        )
        .add(GET, &["health/checks/is-in-service"], health::in_service)
        .add(
            GET,
            &["health/checks/ready-to-serve-clients"],
            health::ready,
        )
        .add(
            GET,
            &["health/checks/below-node-connection-limit"],
            health::below_connection_limit,
        )
        .add(
            GET,
            &["health/checks/port-listener/{port}"],
            health::port_listener,
        )
        .add(
            GET,
            &["health/checks/protocol-listener/{protocols}"],
            health::protocol_listener,
        )
        .add(
            GET,
            &["health/checks/certificate-expiration/{count}/{unit}"],
            health::certificate_expiration,
        )
        .add(
            GET,
            &["health/checks/virtual-hosts"],
            health::definitions_current,
        )
        .add(
            GET,
            &[
                "health/checks/metadata-store/initialized",
                "healthchecks/node",
            ],
            health::definitions_current,
        )
        .add(
            GET,
            &["aliveness-test/{vhost}"],
            health::definitions_current,
        )
}

fn for_policymakers(table: Table) -> Table {
    table
        .needing(UserTag::Policymaker)
        .add(GET, &["policies/{vhost}/{name}"], |call| {
            policies::show(call, Ordinary)
        })
        .add(PUT, &["policies/{vhost}/{name}"], |call| {
            policies::put(call, Ordinary)
        })
        .add(DELETE, &["policies/{vhost}/{name}"], |call| {
            policies::delete(call, Ordinary)
        })
        .add(
            GET,
            &[
                "parameters",
                "parameters/{component}",
                "parameters/{component}/{vhost}",
            ],
            policies::parameters,
        )
        .add(
            GET,
            &["parameters/{component}/{vhost}/{name}"],
            policies::parameter,
        )
        .add(
            PUT,
            &["parameters/{component}/{vhost}/{name}"],
            policies::put_parameter,
        )
        .add(
            DELETE,
            &["parameters/{component}/{vhost}/{name}"],
            policies::delete_parameter,
        )
        .add(GET, &["global-parameters"], policies::globals)
        .add(GET, &["global-parameters/{name}"], policies::global)
        .add(PUT, &["global-parameters/{name}"], policies::put_global)
        .add(
            DELETE,
            &["global-parameters/{name}"],
            policies::delete_global,
        )
}

fn for_monitors(table: Table) -> Table {
    table
        .needing(UserTag::Monitoring)
        .add(GET, &["nodes"], node::list)
        .add(GET, &["nodes/{name}"], node::show)
        .add(GET, &["nodes/{name}/memory"], node::memory)
        .add(GET, &["auth/attempts/{name}"], node::logins)
}

fn for_administrators(table: Table) -> Table {
    table
        .needing(UserTag::Administrator)
        .add(PUT, &["node/memory-watermark"], node::set_memory_watermark)
        .add(PUT, &["node/disk-limit"], node::set_disk_limit)
        .add(PUT, &["node/maintenance"], |call| node::drain(call, true))
        .add(DELETE, &["node/maintenance"], |call| {
            node::drain(call, false)
        })
        .add(POST, &["node/stop"], node::stop)
        .add(PUT, &["cluster-name"], features::rename_cluster)
        .add(PUT, &["feature-flags/{name}/enable"], features::enable)
        .add(POST, &["rebalance/queues"], cluster::rebalance)
        .add(
            GET,
            &["recovery/queues", "recovery/queues/{vhost}/{name}"],
            queue_recovery::preview,
        )
        .add(
            POST,
            &["recovery/queues", "recovery/queues/{vhost}/{name}"],
            queue_recovery::recover,
        )
        .add(POST, &["node/join"], cluster::join)
        .add(DELETE, &["nodes/{name}"], cluster::forget)
        .add(POST, &["nodes/{name}/replace"], replacement::replace)
        .add(
            POST,
            &["queues/quorum/{vhost}/{name}/replicas/add"],
            |call| cluster::set_replica(call, true),
        )
        .add(
            DELETE,
            &["queues/quorum/{vhost}/{name}/replicas/delete"],
            |call| cluster::set_replica(call, false),
        )
        .add(
            POST,
            &["queues/quorum/replicas/on/{node}/grow"],
            cluster::grow,
        )
        .add(
            DELETE,
            &["queues/quorum/replicas/on/{node}/shrink"],
            cluster::shrink,
        )
        .add(
            GET,
            &["definitions", "definitions/{vhost}"],
            definitions::export,
        )
        .add(
            POST,
            &["definitions", "definitions/{vhost}"],
            definitions::import,
        )
        .add(PUT, &["vhosts/{name}"], vhosts::put)
        .add(DELETE, &["vhosts/{name}"], vhosts::delete)
        .add(POST, &["vhosts/{name}/deletion/protection"], |call| {
            vhosts::protect(call, true)
        })
        .add(DELETE, &["vhosts/{name}/deletion/protection"], |call| {
            vhosts::protect(call, false)
        })
        .add(PUT, &["vhost-limits/{vhost}/{limit}"], vhosts::set_limit)
        .add(
            DELETE,
            &["vhost-limits/{vhost}/{limit}"],
            vhosts::lift_limit,
        )
        .add(GET, &["operator-policies/{vhost}/{name}"], |call| {
            policies::show(call, Operator)
        })
        .add(PUT, &["operator-policies/{vhost}/{name}"], |call| {
            policies::put(call, Operator)
        })
        .add(DELETE, &["operator-policies/{vhost}/{name}"], |call| {
            policies::delete(call, Operator)
        })
        .add(GET, &["users"], users::list)
        .add(
            GET,
            &["users/without-permissions"],
            users::without_permissions,
        )
        .add(POST, &["users/bulk-delete"], users::delete_many)
        .add(GET, &["users/{user}"], users::show)
        .add(PUT, &["users/{user}"], users::put)
        .add(DELETE, &["users/{user}"], users::delete)
        .add(GET, &["user-limits", "user-limits/{user}"], users::limits)
        .add(PUT, &["user-limits/{user}/{limit}"], users::set_limit)
        .add(DELETE, &["user-limits/{user}/{limit}"], users::lift_limit)
        .add(
            GET,
            &[
                "permissions",
                "users/{user}/permissions",
                "vhosts/{vhost}/permissions",
            ],
            users::permissions,
        )
        .add(GET, &["permissions/{vhost}/{user}"], users::permission)
        .add(PUT, &["permissions/{vhost}/{user}"], users::permit)
        .add(DELETE, &["permissions/{vhost}/{user}"], users::revoke)
        .add(
            GET,
            &["topic-permissions", "users/{user}/topic-permissions"],
            users::topic_permissions,
        )
        .add(
            GET,
            &[
                "vhosts/{vhost}/topic-permissions",
                "topic-permissions/{vhost}/{user}",
            ],
            users::topic_permissions,
        )
        .add(
            PUT,
            &["topic-permissions/{vhost}/{user}"],
            users::permit_topics,
        )
        .add(
            DELETE,
            &[
                "topic-permissions/{vhost}/{user}",
                "topic-permissions/{vhost}/{user}/{exchange}",
            ],
            users::revoke_topics,
        )
}

struct Table {
    context: Arc<ManagementState>,
    rank: UserTag,
    router: Router,
}

impl Table {
    /// For the routes that follow.
    fn needing(self, rank: UserTag) -> Self {
        Self { rank, ..self }
    }

    fn add<F>(self, method: MethodFilter, paths: &[&str], handler: fn(ApiRequest) -> F) -> Self
    where
        F: Future<Output = Reply> + Send + 'static,
    {
        // Behind one type, axum's machinery is compiled once and not once for each route.
        self.add_boxed(method, paths, Arc::new(move |call| Box::pin(handler(call))))
    }

    fn add_boxed(mut self, method: MethodFilter, paths: &[&str], handler: Handler) -> Self {
        let (context, rank) = (self.context.clone(), self.rank);
        let needs_lease = method != GET && !paths.iter().all(|path| is_local_action(path));
        let endpoint = move |request: Request| async move {
            let has_body = !request.body().is_end_stream();
            let admit = async {
                let catalog = if needs_lease {
                    context.await_current_catalog().await?
                } else {
                    context.node_state.catalog.snapshot()
                };
                ApiRequest::admit(context, catalog, rank, request).await
            };
            match admit.await {
                Ok(call) => handler(call).await.into_response(),
                // The unread body may make hyper hang up, and a client must know not to send its next request here.
                Err(error) if has_body => {
                    ([(header::CONNECTION, "close")], challenge(error)).into_response()
                }
                Err(error) => challenge(error),
            }
        };
        for path in paths {
            self.router = self
                .router
                .route(&format!("/api/{path}"), on(method, endpoint.clone()));
        }
        self
    }
}

/// Whether a route acts only on this node, its connections or a queue's messages. An operator needs
/// these on a node that is cut off. All other changes, and publishes, are judged on current
/// definitions or refused.
fn is_local_action(path: &str) -> bool {
    path.starts_with("node/")
        || path.starts_with("connections/")
        || [
            "queues/{vhost}/{name}/get",
            "queues/{vhost}/{name}/contents",
            "exchanges/{vhost}/{name}/explain",
        ]
        .contains(&path)
}

type Handler = Arc<dyn Fn(ApiRequest) -> futures_lite::future::Boxed<Reply> + Send + Sync>;

/// Some clients send their password only once they have been asked for it.
fn challenge(error: Error) -> Response {
    let mut response = error.into_response();
    if response.status() == StatusCode::UNAUTHORIZED {
        let scheme = HeaderValue::from_static(r#"Basic realm="RabbitMQ Management""#);
        response
            .headers_mut()
            .insert(header::WWW_AUTHENTICATE, scheme);
    }
    response
}
