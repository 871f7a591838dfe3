//! Describes a vhost.

use serde_json::Value;

use super::projection::{Document, Fields};
use crate::catalog::{Vhost, queue_type_name};
use crate::definitions::definition_json;
use crate::management::RequestContext;
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS, TRAFFIC_STATS};

impl Document for Vhost {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        let default_queue_type = queue_type_name(self.default_queue_type);
        fields.put("name", &*self.name);
        fields.put("description", &*self.description);
        fields.put("tags", &*self.tags);
        fields.put("default_queue_type", default_queue_type);
        fields.put("protected_from_deletion", self.protected);
        fields.put("tracing", context.catalog.is_traced(&self.name));
        fields.put_with("metadata", || definition_json::vhost_metadata(self));
        fields.put_with("cluster_state", || {
            Value::from_iter(context.nodes.all().iter().map(|node| {
                let state = if node.is_up { "running" } else { "nodedown" };
                (&*node.name, state)
            }))
        });
        let trend = context.state.rates.of_vhosts([self]);
        trend.describe_depths(fields);
        trend.describe(TRAFFIC_STATS, fields);
        trend.describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
    }
}
