//! Describes an entry of the audit trail, and a message that a follow has seen.

use serde_json::{Value, json};

use super::message::PayloadFormat;
use super::projection::{Document, Fields};
use crate::audit::{Entry, Sighted};
use crate::management::RequestContext;

impl Document for Entry {
    fn name(&self) -> &str {
        self.object().1
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let (kind, name) = self.object();
        fields.put("time", self.time.0);
        fields.put("node", &*self.node);
        fields.put("user", &*self.actor.user);
        fields.put("peer", &*self.actor.peer);
        fields.put("action", self.action.as_str());
        fields.put("vhost", self.vhost.as_deref());
        fields.put_with("kind", || json!(kind));
        fields.put("name", &**name);
        fields.put("messages", self.message_count);
        // Details that were cut short are no longer JSON, and are given as text.
        fields.put_with("detail", || {
            serde_json::from_str(&self.detail).unwrap_or_else(|_| Value::from(self.detail.as_str()))
        });
    }
}

pub(crate) fn describe_sighted(node: &str, sighted: &Sighted) -> Value {
    let mut document = PayloadFormat::default().describe_content(&sighted.message());
    document["payload_bytes"] = sighted.body_bytes.into();
    document["redelivered"] = sighted.redelivered.into();
    document["node"] = node.into();
    document["number"] = sighted.number.into();
    document["time"] = sighted.time.0.into();
    document["user"] = (*sighted.client.user).into();
    document["connection"] = (*sighted.client.peer).into();
    document["channel"] = sighted.channel_number.into();
    document["queues"] = json!(sighted.queues);
    document
}
