//! Writes definitions. What the broker makes by itself is left out: `amq.` exchanges, the default exchange's bindings,
//! and exclusive queues with theirs.

use serde_json::{Value, json};

use super::definition_json;
use super::json::{from_table, joined};
use crate::catalog::{BindingDef, Catalog, Destination, Exchange, PolicyKind, Vhost};

/// What an export covers.
#[derive(Clone, Copy)]
pub(crate) enum ExportScope<'a> {
    Cluster { catalog: &'a Catalog, name: &'a str },
    Vhost(&'a Vhost),
}

type Section = (&'static str, Box<dyn Iterator<Item = Value> + Send>);

/// The file for one vhost or for the whole broker, in pieces that are made as they are taken.
pub(crate) fn export(
    scope: ExportScope<'_>,
    rabbitmq_version: &str,
) -> impl Iterator<Item = Vec<u8>> + Send + use<> {
    let (mut head, mut sections, vhosts) = match scope {
        ExportScope::Vhost(vhost) => (vhost_head(vhost), Vec::new(), vec![vhost]),
        ExportScope::Cluster { catalog, name } => (
            cluster_head(name),
            cluster_sections(catalog),
            catalog.vhosts().collect(),
        ),
    };
    for field in ["rabbit_version", "rabbitmq_version", "product_version"] {
        head[field] = rabbitmq_version.into();
    }
    head["product_name"] = "RabbitMQ".into();
    sections.extend(vhost_sections(&vhosts));

    let mut opening = head.to_string().into_bytes();
    opening.pop();
    let is_portable = matches!(scope, ExportScope::Vhost(_));
    let sections = sections.into_iter().flat_map(move |(name, entries)| {
        let entries = entries.map(move |mut entry| {
            if is_portable && let Some(fields) = entry.as_object_mut() {
                fields.remove("vhost");
            }
            entry
        });
        [format!(",\n\"{name}\":[").into_bytes()]
            .into_iter()
            .chain(joined(entries))
            .chain([b"]".into()])
    });
    [opening].into_iter().chain(sections).chain([b"}\n".into()])
}

fn cluster_head(name: &str) -> Value {
    let explanation = format!("Definitions of cluster '{name}'");
    json!({ "rabbitmq_definition_format": "cluster", "original_cluster_name": name, "explanation": explanation })
}

fn vhost_head(vhost: &Vhost) -> Value {
    json!({
        "rabbitmq_definition_format": "single_virtual_host",
        "original_vhost_name": vhost.name,
        "explanation": format!("Definitions of virtual host '{}'", vhost.name),
        "description": vhost.description,
        "metadata": definition_json::vhost_metadata(vhost),
    })
}

fn cluster_sections(catalog: &Catalog) -> Vec<Section> {
    let vhost = |vhost: &Vhost| {
        let metadata = definition_json::vhost_metadata(vhost);
        json!({ "name": vhost.name, "description": vhost.description, "tags": vhost.tags, "metadata": metadata })
    };
    vec![
        section("users", catalog.users().cloned(), |user| {
            definition_json::user(&user)
        }),
        section("vhosts", catalog.vhosts().map(vhost), Value::from),
        section(
            "permissions",
            catalog
                .users()
                .flat_map(|user| definition_json::permissions(user, None)),
            Value::from,
        ),
        section(
            "topic_permissions",
            catalog
                .users()
                .flat_map(|user| definition_json::topic_permissions(user, None)),
            Value::from,
        ),
        section(
            "global_parameters",
            definition_json::global_parameters(catalog),
            Value::from,
        ),
    ]
}

fn vhost_sections(vhosts: &[&Vhost]) -> [Section; 5] {
    let (mut policies, mut queues, mut exchanges, mut bindings) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for &vhost in vhosts {
        policies.extend(
            vhost
                .policies(PolicyKind::Ordinary)
                .map(|policy| definition_json::policy(vhost, policy)),
        );
        queues.extend(
            vhost
                .queues()
                .filter(|queue| queue.owner.is_none())
                .cloned(),
        );
        let mut sorted: Vec<_> = vhost.exchanges().collect();
        sorted.sort_unstable_by_key(|exchange| &exchange.name);
        for exchange in sorted {
            exchanges.extend(
                (!exchange.is_predeclared()).then(|| (vhost.name.clone(), exchange.clone())),
            );
            let shared = exchange
                .bindings()
                .filter(|binding| !is_exclusive(vhost, binding));
            bindings.extend(shared.map(|binding| (vhost.name.clone(), binding.clone())));
        }
    }
    [
        section(
            "parameters",
            vhosts
                .iter()
                .flat_map(|vhost| definition_json::parameters(vhost)),
            Value::from,
        ),
        section("policies", policies, Value::from),
        section("queues", queues, |queue| {
            json!({
                "name": queue.name,
                "vhost": queue.vhost,
                "durable": queue.durable,
                "auto_delete": queue.settings.auto_delete,
                "arguments": from_table(&queue.arguments),
            })
        }),
        section("exchanges", exchanges, |(vhost, exchange)| {
            exchange_entry(&vhost, &exchange)
        }),
        section("bindings", bindings, |(vhost, binding)| {
            definition_json::binding(&vhost, &binding)
        }),
    ]
}

fn exchange_entry(vhost: &str, exchange: &Exchange) -> Value {
    json!({
        "name": exchange.name,
        "vhost": vhost,
        "type": exchange.kind,
        "durable": exchange.durable,
        "auto_delete": exchange.auto_delete,
        "internal": exchange.internal,
        "arguments": from_table(&exchange.arguments),
    })
}

fn is_exclusive(vhost: &Vhost, binding: &BindingDef) -> bool {
    matches!(&binding.destination, Destination::Queue(name) if vhost.usable_queue(name, None).is_err())
}

fn section<T: Send + 'static>(
    name: &'static str,
    items: impl IntoIterator<Item = T>,
    entry: fn(T) -> Value,
) -> Section {
    (name, Box::new(Vec::from_iter(items).into_iter().map(entry)))
}
