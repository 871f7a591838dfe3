//! Reads and sets global parameters, which the catalog stores as JSON text, and names those that
//! mean something to the broker itself.

use serde_json::{Map, Value, json};

use crate::catalog::{CLUSTER_NAME, Catalog, Command};
use crate::config::Config;

pub(crate) const CLUSTER_TAGS: &str = "cluster_tags";
/// A digest of the definitions that were last imported at a start.
pub(crate) const IMPORTED_DIGEST: &str = "imported_definition_hash_value";

/// Whether only an administrator may set the parameter.
pub(crate) fn is_reserved(name: &str) -> bool {
    name == CLUSTER_NAME || is_private(name)
}

/// Whether the parameter describes this very cluster, and so is neither exported nor imported.
pub(crate) fn is_private(name: &str) -> bool {
    name == IMPORTED_DIGEST || name == "internal_cluster_id"
}

pub(crate) fn get(catalog: &Catalog, name: &str) -> Option<Value> {
    serde_json::from_str(catalog.parameter(name)?).ok()
}

pub(crate) fn set(name: &str, value: &Value) -> Command {
    Command::SetParameter {
        name: name.into(),
        json: Some(value.to_string().into()),
    }
}

/// The name in the catalog, or else the configured one.
pub(crate) fn cluster_name(catalog: &Catalog, config: &Config) -> String {
    catalog
        .cluster_name()
        .unwrap_or_else(|| config.cluster_name.clone())
}

pub(crate) fn cluster_tags(catalog: &Catalog) -> Value {
    get(catalog, CLUSTER_TAGS)
        .filter(Value::is_object)
        .unwrap_or(json!({}))
}

/// Configured node or cluster tags, as a JSON object.
pub(crate) fn tags(pairs: &[(String, String)]) -> Value {
    pairs
        .iter()
        .map(|(name, value)| (name.clone(), value.as_str().into()))
        .collect::<Map<_, _>>()
        .into()
}
