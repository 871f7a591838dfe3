//! RabbitMQ's management HTTP API: the table of routes, and a handler for each.
//!
//! A handler reads the path, the query and the body, calls one of the
//! [`operations`](super::operations), and writes the result as JSON. It must hold no rule of its
//! own, or the console would lack that rule.
//!
//! The type of a handler's [`ApiRequest`](request::ApiRequest) names the user tag that its route
//! needs, and whether it needs the lease. The compiler makes it match the operation's.

mod audit;
mod bindings;
mod bridges;
mod cluster;
mod connections;
mod definitions;
mod diagnostics;
mod exchanges;
mod features;
mod health;
mod messages;
mod nodes;
mod parameters;
mod policies;
mod queues;
mod recovery;
mod request;
mod response;
mod route_table;
mod users;
mod vhosts;

use std::sync::Arc;

use axum::Router;

use self::route_table::{DELETE, GET, POST, PUT, RouteTable};
use super::ManagementState;
use super::operations::policies::{Operator, Ordinary};

/// The routes under `/api`. `tests/blackbox/test_routes.py` reads the `add` calls in this file, and
/// fails unless it knows who may use each route.
pub(crate) fn router(state: &Arc<ManagementState>) -> Router {
    let mut table = RouteTable::new(state.clone());
    add_queues_and_exchanges(&mut table);
    add_audit(&mut table);
    add_bindings(&mut table);
    add_connections(&mut table);
    add_vhosts(&mut table);
    add_users(&mut table);
    add_policies_and_parameters(&mut table);
    add_bridges(&mut table);
    add_nodes(&mut table);
    add_cluster(&mut table);
    add_health_checks(&mut table);
    table.into_router()
}

#[rustfmt::skip]
fn add_queues_and_exchanges(table: &mut RouteTable) {
    table
        .add(GET, &["queues", "queues/detailed", "queues/{vhost}"], queues::list)
        .add(GET, &["queues/{vhost}/{name}"], queues::show)
        .add(PUT, &["queues/{vhost}/{name}"], queues::declare)
        .add(DELETE, &["queues/{vhost}/{name}"], queues::delete)
        .add(DELETE, &["queues/{vhost}/{name}/contents"], queues::purge)
        .add(DELETE, &["queues/{vhost}/{name}/draining"], queues::discard_draining)
        .add(POST, &["queues/{vhost}/{name}/get"], messages::get)
        .add(GET, &["queues/{vhost}/{name}/peek"], messages::peek)
        .add(GET, &["queues/{vhost}/{name}/replay"], messages::replay_progress)
        .add(POST, &["queues/{vhost}/{name}/replay"], messages::replay)
        .add(GET, &["queues/{vhost}/{name}/keys"], messages::key_backlogs)
        .add(GET, &["queues/{vhost}/{name}/search"], messages::search)
        .add(GET, &["queues/{vhost}/{name}/body"], messages::body)
        .add(POST, &["queues/{vhost}/{name}/move"], messages::move_messages)
        .add(POST, &["queues/{vhost}/{name}/append"], messages::append)
        .add(POST, &["queues/{vhost}/{name}/remove"], messages::remove)
        .add(POST, &["queues/{vhost}/{name}/convert"], queues::convert)
        .add(POST, &["queues/{vhost}/{name}/pause"], queues::pause)
        .add(POST, &["queues/{vhost}/{name}/resume"], queues::resume)
        .add(PUT, &["queues/{vhost}/{name}/pause"], queues::pause)
        .add(PUT, &["queues/{vhost}/{name}/resume"], queues::resume)
        .add(GET, &["exchanges", "exchanges/{vhost}"], exchanges::list)
        .add(GET, &["exchanges/{vhost}/{name}"], exchanges::show)
        .add(PUT, &["exchanges/{vhost}/{name}"], exchanges::declare)
        .add(DELETE, &["exchanges/{vhost}/{name}"], exchanges::delete)
        .add(POST, &["exchanges/{vhost}/{name}/publish"], messages::publish)
        .add(POST, &["exchanges/{vhost}/{name}/explain"], diagnostics::explain)
        .add(GET, &["topology/{vhost}"], diagnostics::topology)
        .add(GET, &["findings"], diagnostics::findings);
}

#[rustfmt::skip]
fn add_audit(table: &mut RouteTable) {
    table
        .add(GET, &["audit", "audit/{vhost}"], audit::list)
        .add(POST, &["follows/{vhost}"], audit::start_follow)
        .add(GET, &["follows/{vhost}/{id}"], audit::read_follow)
        .add(DELETE, &["follows/{vhost}/{id}"], audit::stop_follow)
        .add(POST, &["backup"], audit::backup);
}

#[rustfmt::skip]
fn add_bindings(table: &mut RouteTable) {
    table
        .add(GET, &["bindings", "bindings/{vhost}"], bindings::list)
        .add(GET, &["exchanges/{vhost}/{name}/bindings/source"], bindings::from_exchange)
        .add(GET, &["exchanges/{vhost}/{name}/bindings/destination"], bindings::to_exchange)
        .add(GET, &["queues/{vhost}/{name}/bindings"], bindings::to_queue)
        .add(GET, &["bindings/{vhost}/e/{source}/{kind}/{name}"], bindings::between)
        .add(POST, &["bindings/{vhost}/e/{source}/{kind}/{name}"], bindings::bind)
        .add(GET, &["bindings/{vhost}/e/{source}/{kind}/{name}/{key}"], bindings::show)
        .add(DELETE, &["bindings/{vhost}/e/{source}/{kind}/{name}/{key}"], bindings::unbind);
}

#[rustfmt::skip]
fn add_connections(table: &mut RouteTable) {
    table
        .add(GET, &["connections", "vhosts/{vhost}/connections"], connections::list)
        .add(GET, &["connections/username/{user}"], connections::list)
        .add(DELETE, &["connections/username/{user}"], connections::close_all_of_user)
        .add(GET, &["connections/{name}"], connections::show)
        .add(DELETE, &["connections/{name}"], connections::close)
        .add(GET, &["connections/{name}/channels"], connections::channels_of_connection)
        .add(GET, &["channels", "vhosts/{vhost}/channels"], connections::channels)
        .add(GET, &["channels/{name}"], connections::show_channel)
        .add(GET, &["consumers", "consumers/{vhost}"], connections::consumers);
}

#[rustfmt::skip]
fn add_vhosts(table: &mut RouteTable) {
    table
        .add(GET, &["vhosts"], vhosts::list)
        .add(GET, &["vhosts/{name}"], vhosts::show)
        .add(PUT, &["vhosts/{name}"], vhosts::put)
        .add(DELETE, &["vhosts/{name}"], vhosts::delete)
        .add(POST, &["vhosts/{name}/deletion/protection"], vhosts::protect)
        .add(DELETE, &["vhosts/{name}/deletion/protection"], vhosts::unprotect)
        .add(GET, &["vhost-limits", "vhost-limits/{vhost}"], vhosts::limits)
        .add(PUT, &["vhost-limits/{vhost}/{limit}"], vhosts::set_limit)
        .add(DELETE, &["vhost-limits/{vhost}/{limit}"], vhosts::lift_limit)
        .add(GET, &["definitions", "all-configuration", "definitions/{vhost}"], definitions::export)
        .add(POST, &["definitions", "all-configuration", "definitions/{vhost}"], definitions::import);
}

#[rustfmt::skip]
fn add_users(table: &mut RouteTable) {
    table
        .add(GET, &["whoami"], users::whoami)
        .add(GET, &["auth/hash_password/{password}"], users::hash_password)
        .add(GET, &["users"], users::list)
        .add(GET, &["users/without-permissions"], users::without_permissions)
        .add(POST, &["users/bulk-delete"], users::delete_many)
        .add(GET, &["users/{user}"], users::show)
        .add(PUT, &["users/{user}"], users::put)
        .add(DELETE, &["users/{user}"], users::delete)
        .add(POST, &["users/{user}/authenticate"], users::authenticate)
        .add(GET, &["user-limits", "user-limits/{user}"], users::limits)
        .add(PUT, &["user-limits/{user}/{limit}"], users::set_limit)
        .add(DELETE, &["user-limits/{user}/{limit}"], users::lift_limit)
        .add(GET, &["permissions", "users/{user}/permissions"], users::list_permissions)
        .add(GET, &["vhosts/{vhost}/permissions"], users::list_permissions)
        .add(GET, &["permissions/{vhost}/{user}"], users::show_permissions)
        .add(PUT, &["permissions/{vhost}/{user}"], users::set_permissions)
        .add(DELETE, &["permissions/{vhost}/{user}"], users::clear_permissions)
        .add(GET, &["topic-permissions"], users::list_topic_permissions)
        .add(GET, &["users/{user}/topic-permissions"], users::list_topic_permissions)
        .add(GET, &["vhosts/{vhost}/topic-permissions"], users::list_topic_permissions)
        .add(
            GET,
            &["topic-permissions/{vhost}/{user}", "topic-permissions/{vhost}/{user}/{exchange}"],
            users::show_topic_permissions,
        )
        .add(PUT, &["topic-permissions/{vhost}/{user}"], users::set_topic_permissions)
        .add(
            DELETE,
            &["topic-permissions/{vhost}/{user}", "topic-permissions/{vhost}/{user}/{exchange}"],
            users::clear_topic_permissions,
        );
}

#[rustfmt::skip]
fn add_policies_and_parameters(table: &mut RouteTable) {
    table
        .add(GET, &["policies", "policies/{vhost}"], policies::list::<Ordinary>)
        .add(GET, &["policies/{vhost}/{name}"], policies::show::<Ordinary>)
        .add(PUT, &["policies/{vhost}/{name}"], policies::put::<Ordinary>)
        .add(DELETE, &["policies/{vhost}/{name}"], policies::delete::<Ordinary>)
        .add(GET, &["operator-policies", "operator-policies/{vhost}"], policies::list::<Operator>)
        .add(GET, &["operator-policies/{vhost}/{name}"], policies::show::<Operator>)
        .add(PUT, &["operator-policies/{vhost}/{name}"], policies::put::<Operator>)
        .add(DELETE, &["operator-policies/{vhost}/{name}"], policies::delete::<Operator>)
        .add(GET, &["parameters", "parameters/{component}"], parameters::list)
        .add(GET, &["parameters/{component}/{vhost}"], parameters::list)
        .add(GET, &["parameters/{component}/{vhost}/{name}"], parameters::show)
        .add(PUT, &["parameters/{component}/{vhost}/{name}"], parameters::put)
        .add(DELETE, &["parameters/{component}/{vhost}/{name}"], parameters::delete)
        .add(GET, &["global-parameters"], parameters::list_global)
        .add(GET, &["global-parameters/{name}"], parameters::show_global)
        .add(PUT, &["global-parameters/{name}"], parameters::put_global)
        .add(DELETE, &["global-parameters/{name}"], parameters::delete_global)
        .add(GET, &["cluster-name"], parameters::cluster_name)
        .add(PUT, &["cluster-name"], parameters::rename_cluster);
}

#[rustfmt::skip]
fn add_bridges(table: &mut RouteTable) {
    table
        .add(POST, &["parameters/{component}/{vhost}/{name}/pause"], parameters::pause)
        .add(POST, &["parameters/{component}/{vhost}/{name}/resume"], parameters::resume)
        .add(GET, &["shovels", "shovels/{vhost}"], bridges::list_shovels)
        .add(GET, &["shovels/vhost/{vhost}/{name}"], bridges::show_shovel)
        .add(DELETE, &["shovels/vhost/{vhost}/{name}"], bridges::delete_shovel)
        .add(DELETE, &["shovels/vhost/{vhost}/{name}/restart"], bridges::restart_shovel)
        .add(GET, &["federation-links", "federation-links/{vhost}"], bridges::list_links)
        .add(GET, &["federation-links/state/down"], bridges::list_links_down)
        .add(GET, &["federation-links/{vhost}/state/down"], bridges::list_links_down)
        .add(DELETE, &["federation-links/vhost/{vhost}/{id}/{node}/restart"], bridges::restart_link);
}

#[rustfmt::skip]
fn add_nodes(table: &mut RouteTable) {
    table
        .add(GET, &["overview"], nodes::overview)
        .add(GET, &["nodes"], nodes::list)
        .add(GET, &["nodes/{name}"], nodes::show)
        .add(GET, &["nodes/{name}/memory"], nodes::memory)
        .add(GET, &["nodes/{name}/memory/relative"], nodes::relative_memory)
        .add(GET, &["auth/attempts/{name}"], nodes::auth_attempts)
        .add(PUT, &["node/memory-watermark"], nodes::set_memory_watermark)
        .add(PUT, &["node/disk-limit"], nodes::set_disk_limit)
        .add(PUT, &["node/maintenance"], nodes::drain)
        .add(DELETE, &["node/maintenance"], nodes::revive)
        .add(PUT, &["node/listeners"], nodes::resume_listeners)
        .add(DELETE, &["node/listeners"], nodes::suspend_listeners)
        .add(PUT, &["node/log-level"], nodes::set_log_level)
        .add(POST, &["node/reopen-log"], nodes::reopen_log)
        .add(DELETE, &["node/auth-cache"], nodes::clear_auth_cache)
        .add(POST, &["node/stop"], nodes::stop)
        .add_public("node/startup", nodes::startup)
        .add_public("version", nodes::version)
        .add(GET, &["feature-flags"], features::list_flags)
        .add(PUT, &["feature-flags/{name}/enable"], features::enable_flag)
        .add(GET, &["deprecated-features"], features::list_deprecated)
        .add(GET, &["deprecated-features/used", "extensions"], features::empty_list);
}

#[rustfmt::skip]
fn add_cluster(table: &mut RouteTable) {
    table
        .add(POST, &["node/join"], cluster::join)
        .add(DELETE, &["nodes/{name}"], cluster::forget)
        .add(POST, &["nodes/{name}/replace"], cluster::replace)
        .add(GET, &["queues/quorum/{vhost}/{name}/status"], queues::quorum_status)
        .add(POST, &["queues/quorum/{vhost}/{name}/replicas/add"], cluster::add_replica)
        .add(DELETE, &["queues/quorum/{vhost}/{name}/replicas/delete"], cluster::remove_replica)
        .add(POST, &["queues/quorum/replicas/on/{node}/grow"], cluster::grow)
        .add(DELETE, &["queues/quorum/replicas/on/{node}/shrink"], cluster::shrink)
        .add(POST, &["rebalance/queues"], cluster::rebalance)
        .add(GET, &["recovery/queues", "recovery/queues/{vhost}/{name}"], recovery::preview)
        .add(POST, &["recovery/queues", "recovery/queues/{vhost}/{name}"], recovery::recover);
}

#[rustfmt::skip]
fn add_health_checks(table: &mut RouteTable) {
    table
        .add(GET, &["health/checks/alarms"], health::cluster_alarms)
        .add(GET, &["health/checks/local-alarms"], health::local_alarms)
        .add(GET, &["health/checks/node-is-quorum-critical"], health::quorum_critical)
        .add_public("health/checks/is-in-service", health::in_service)
        .add_public("health/checks/ready-to-serve-clients", health::ready)
        .add_public("health/checks/reached-target-cluster-size", health::target_cluster_size)
        .add(
            GET,
            &[
                "health/checks/quorum-queues-without-elected-leaders/all-vhosts",
                "health/checks/quorum-queues-without-elected-leaders/all-vhosts/pattern/{pattern}",
                "health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}",
                "health/checks/quorum-queues-without-elected-leaders/vhost/{vhost}/pattern/{pattern}",
            ],
            health::leaders_elected,
        )
        .add(GET, &["health/checks/below-node-connection-limit"], health::below_connection_limit)
        .add(GET, &["health/checks/port-listener/{port}"], health::port_listener)
        .add(GET, &["health/checks/protocol-listener/{protocols}"], health::protocol_listener)
        .add(GET, &["health/checks/certificate-expiration/{count}/{unit}"], health::certificates)
        .add(GET, &["health/checks/virtual-hosts"], health::definitions_current)
        .add(GET, &["health/checks/metadata-store/initialized"], health::definitions_current)
        .add(GET, &["health/checks/metadata-store/initialized/with-data"], health::definitions_current)
        .add(GET, &["healthchecks/node/{name}"], health::node_running)
        .add(GET, &["healthchecks/node", "aliveness-test/{vhost}"], health::definitions_current);
}
