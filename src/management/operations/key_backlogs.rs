//! Names the keys that hold back the most messages, in a queue that keeps order per key.

use serde_json::{Value, json};

use crate::auth::Permission;
use crate::definitions::json::from_field;
use crate::management::{RequestContext, Result};

/// The longest backlog comes first. Keys are parts of messages, so it takes the permission to read.
pub(crate) async fn list(context: &RequestContext, vhost: &str, queue: &str) -> Result<Vec<Value>> {
    let queue = context.queue(vhost, queue, Permission::Read).await?;
    let settings = context.vhost(vhost)?.settings_of(queue);
    let Some(source) = settings.order_by() else {
        return Ok(Vec::new());
    };
    let mut rows: Vec<Value> = Vec::new();
    for oldest in context.state.direct_client.key_backlogs(queue).await? {
        let message = oldest.message();
        let key = source.find(&message, &message.decoded_properties());
        let key = key.map_or(Value::Null, |key| from_field(&key.to_value()));
        // After a failover in mid-answer, the new leader begins again.
        rows.retain(|row| row["key"] != key);
        rows.push(json!({ "key": key, "messages_held_back": oldest.remaining }));
    }
    Ok(rows)
}
