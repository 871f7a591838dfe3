//! Describes a shovel or a federation link, with RabbitMQ's fields.

use sha2::{Digest, Sha256};

use super::projection::{Document, Fields};
use crate::base::{Name, NodeId};
use crate::bridges::{BridgeId, BridgeKind, Report, State};
use crate::management::access::RequestContext;

pub(crate) struct BridgeOnNode {
    pub(crate) node: NodeId,
    pub(crate) node_name: Name,
    pub(crate) report: Report,
}

impl BridgeOnNode {
    /// What the API calls a federation link.
    pub(crate) fn link_id(&self) -> String {
        let BridgeId {
            vhost,
            kind,
            name,
            resource,
            upstream_resource,
        } = &self.report.id;
        let digest =
            Sha256::digest([&**vhost, kind.name(), name, resource, upstream_resource].join("\0"));
        digest[..8]
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }
}

impl Document for BridgeOnNode {
    fn name(&self) -> &str {
        &self.report.id.name
    }

    fn describe(&self, _: &RequestContext, fields: &mut Fields) {
        let Report { id, state, .. } = &self.report;
        fields.put("vhost", &*id.vhost);
        fields.put("node", &*self.node_name);
        fields.put_with("timestamp", || {
            let time = jiff::Timestamp::from_millisecond(self.report.changed_at.0.cast_signed());
            time.unwrap_or_default().strftime("%F %T").to_string()
        });
        fields.put("forwarded", self.report.forwarded_count);
        fields.put("pending", self.report.pending_count);
        let is_blocked = matches!(state, State::Blocked(_));
        fields.put(
            "blocked_status",
            if is_blocked { "blocked" } else { "running" },
        );
        for (key, value) in &self.report.ends {
            fields.put(key, value.as_str());
        }
        let reason_key = if id.kind == BridgeKind::Shovel {
            fields.put("name", &*id.name);
            fields.put("type", "dynamic");
            fields.put("state", state.name(id.kind));
            fields.put("src_protocol", "amqp091");
            fields.put("dest_protocol", "amqp091");
            "reason"
        } else {
            fields.put_with("id", || self.link_id());
            fields.put("upstream", &*id.name);
            fields.put("type", id.kind.name());
            fields.put("status", state.name(id.kind));
            "error"
        };
        if let Some(reason) = state.reason() {
            fields.put(reason_key, reason);
        }
    }
}
