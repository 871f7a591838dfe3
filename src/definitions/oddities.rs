//! What RabbitMQ accepts in an entry of a definitions file, and not in a request. Each function
//! makes the entry an ordinary one.

use serde_json::{Value, json};

use super::json::Object;

pub(super) fn normalise_user(fields: &mut Object) {
    // Before users had tags, an export said only whether one was an administrator.
    let is_administrator = fields.get("administrator") == Some(&Value::Bool(true));
    let default_tags = json!(if is_administrator {
        "administrator"
    } else {
        ""
    });
    if let Value::Array(tags) = fields.0.entry("tags").or_insert(default_tags) {
        tags.iter_mut().for_each(number_to_text);
    }
}

/// Returns a warning if something is given up.
pub(super) fn normalise_vhost(fields: &mut Object) -> Option<&'static str> {
    if let Some(description) = fields.0.get_mut("description") {
        number_to_text(description);
    }
    remove_unknown_queue_type(fields, "default_queue_type");
    let traces = fields.flag("tracing").is_ok_and(|flag| flag == Some(true));
    fields.0.remove("tracing");
    traces.then_some("tracing is not imported: turn it on with trace_on")
}

pub(super) fn normalise_exchange(fields: &mut Object) {
    numbers_to_flags(fields);
}

pub(super) fn normalise_queue(fields: &mut Object) {
    numbers_to_flags(fields);
    remove_unknown_queue_type(fields, "type");
}

/// RabbitMQ does not read these fields from a file. A type that it knows is still honoured or
/// refused, since the file's author meant it.
fn remove_unknown_queue_type(fields: &mut Object, name: &str) {
    let Ok(Some(word)) = fields.keyword(name) else {
        return;
    };
    let kind = word
        .trim_start_matches("rabbit_")
        .trim_end_matches("_queue");
    if !matches!(kind, "classic" | "quorum" | "stream") {
        fields.0.remove(name);
    }
}

fn numbers_to_flags(fields: &mut Object) {
    for name in ["durable", "auto_delete", "internal"] {
        if let Some(value) = fields.0.get_mut(name)
            && let Some(number @ (0 | 1)) = value.as_u64()
        {
            *value = Value::Bool(number == 1);
        }
    }
}

fn number_to_text(value: &mut Value) {
    if value.is_number() {
        *value = value.to_string().into();
    }
}
