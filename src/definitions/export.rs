//! Writes a definitions file. It leaves out what the broker creates by itself or for one
//! connection: `amq.` exchanges, the default exchange's bindings, and exclusive queues with their
//! bindings.

use std::iter;
use std::sync::Arc;

use serde_json::{Value, json};

use super::definition_json;
use super::json::{comma_separated, from_table};
use crate::catalog::{
    BindingDef, Catalog, Destination, Exchange, PolicyKind, QueueDef, User, Vhost,
};

/// What an export covers.
#[derive(Clone, Copy)]
pub(crate) enum ExportScope<'a> {
    Cluster { catalog: &'a Catalog, name: &'a str },
    Vhost(&'a Vhost),
}

/// One list of the file.
struct Section {
    key: &'static str,
    entries: Box<dyn Iterator<Item = Value> + Send>,
}

impl Section {
    /// A section whose JSON is made at once, for objects of which there are few.
    fn eager(key: &'static str, entries: impl Iterator<Item = Value>) -> Self {
        Self::lazy(key, entries.collect(), |entry| entry)
    }

    /// A section that makes the JSON for an object only when it is written.
    fn lazy<T: Send + 'static>(
        key: &'static str,
        objects: Vec<T>,
        to_json: fn(T) -> Value,
    ) -> Self {
        let entries = Box::new(objects.into_iter().map(to_json));
        Self { key, entries }
    }

    /// Makes the entries fit to be imported into any vhost.
    fn without_vhost(self) -> Self {
        let entries = self.entries.map(|mut entry| {
            if let Some(fields) = entry.as_object_mut() {
                fields.remove("vhost");
            }
            entry
        });
        Self {
            key: self.key,
            entries: Box::new(entries),
        }
    }

    /// Starts with a comma, since a section always follows another field.
    fn into_pieces(self) -> impl Iterator<Item = Vec<u8>> + Send {
        let opening = format!(",\n\"{}\":[", self.key).into_bytes();
        iter::once(opening)
            .chain(comma_separated(self.entries))
            .chain([b"]".to_vec()])
    }
}

/// The file, in pieces that are made on demand, so that a large one is never in memory whole. It
/// shows the catalog as it is now, however late the pieces are taken.
///
/// The file claims to come from RabbitMQ in the given version.
pub(crate) fn export(
    scope: ExportScope<'_>,
    rabbitmq_version: &str,
) -> impl Iterator<Item = Vec<u8>> + Send + use<> {
    let mut sections = Vec::new();
    let mut head = match scope {
        ExportScope::Vhost(vhost) => {
            sections.extend(vhost_sections(&[vhost]).map(Section::without_vhost));
            vhost_head(vhost)
        }
        ExportScope::Cluster { catalog, name } => {
            let vhosts: Vec<&Vhost> = catalog.vhosts().collect();
            sections.extend(cluster_sections(catalog));
            sections.extend(vhost_sections(&vhosts));
            cluster_head(name)
        }
    };
    for field in ["rabbit_version", "rabbitmq_version", "product_version"] {
        head[field] = rabbitmq_version.into();
    }
    head["product_name"] = "RabbitMQ".into();

    // The sections are further fields of the same object, so its closing brace moves to the end.
    let mut opening = head.to_string().into_bytes();
    opening.pop();
    iter::once(opening)
        .chain(sections.into_iter().flat_map(Section::into_pieces))
        .chain([b"}\n".to_vec()])
}

fn cluster_head(name: &str) -> Value {
    json!({
        "rabbitmq_definition_format": "cluster",
        "original_cluster_name": name,
        "explanation": format!("Definitions of cluster '{name}'"),
    })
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

fn cluster_sections(catalog: &Catalog) -> [Section; 5] {
    let users = catalog.users().cloned().collect();
    let permissions = catalog
        .users()
        .flat_map(|user| definition_json::permissions(user, None));
    let topic_permissions = catalog
        .users()
        .flat_map(|user| definition_json::topic_permissions(user, None));
    let global_parameters = definition_json::global_parameters(catalog);
    [
        Section::lazy("users", users, |user: Arc<User>| {
            definition_json::user(&user)
        }),
        Section::eager("vhosts", catalog.vhosts().map(vhost_entry)),
        Section::eager("permissions", permissions),
        Section::eager("topic_permissions", topic_permissions),
        Section::eager("global_parameters", global_parameters),
    ]
}

fn vhost_sections(vhosts: &[&Vhost]) -> [Section; 5] {
    let mut parameters = Vec::new();
    let mut policies = Vec::new();
    let mut queues = Vec::new();
    let mut exchanges = Vec::new();
    let mut bindings = Vec::new();
    for &vhost in vhosts {
        parameters.extend(definition_json::parameters(vhost));
        for policy in vhost.policies(PolicyKind::Ordinary) {
            policies.push(definition_json::policy(vhost, policy));
        }
        let shared_queues = vhost.queues().filter(|queue| queue.owner.is_none());
        queues.extend(shared_queues.cloned());

        let mut sorted_exchanges: Vec<_> = vhost.exchanges().collect();
        sorted_exchanges.sort_unstable_by_key(|exchange| &exchange.name);
        for exchange in sorted_exchanges {
            if !exchange.is_predeclared() {
                exchanges.push((vhost.name.clone(), exchange.clone()));
            }
            for binding in exchange.bindings() {
                if !binds_exclusive_queue(vhost, binding) {
                    bindings.push((vhost.name.clone(), binding.clone()));
                }
            }
        }
    }
    [
        Section::eager("parameters", parameters.into_iter()),
        Section::eager("policies", policies.into_iter()),
        Section::lazy("queues", queues, |queue| queue_entry(&queue)),
        Section::lazy("exchanges", exchanges, |(vhost, exchange)| {
            exchange_entry(&vhost, &exchange)
        }),
        Section::lazy("bindings", bindings, |(vhost, binding)| {
            definition_json::binding(&vhost, &binding)
        }),
    ]
}

fn vhost_entry(vhost: &Vhost) -> Value {
    json!({
        "name": vhost.name,
        "description": vhost.description,
        "tags": vhost.tags,
        "metadata": definition_json::vhost_metadata(vhost),
    })
}

fn queue_entry(queue: &QueueDef) -> Value {
    json!({
        "name": queue.name,
        "vhost": queue.vhost,
        "durable": queue.durable,
        "auto_delete": queue.settings.auto_delete,
        "arguments": from_table(&queue.arguments),
    })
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

fn binds_exclusive_queue(vhost: &Vhost, binding: &BindingDef) -> bool {
    match &binding.destination {
        Destination::Queue(name) => vhost.usable_queue(name, None).is_err(),
        Destination::Exchange(_) => false,
    }
}
