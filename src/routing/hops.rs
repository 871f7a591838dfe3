//! Keeps a federated message from crossing too many links, or from returning to where it has been.

use crate::message::{Table, TableView, Value, ValueView};

/// The header that lists the brokers which a message has come from, the latest first.
pub(crate) const RECEIVED_FROM: &str = "x-received-from";

/// Which messages may go on to one downstream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HopLimit {
    pub(crate) max_hops: u32,
    pub(crate) cluster_name: String,
    pub(crate) vhost: String,
}

impl HopLimit {
    /// Reads the arguments of an `x-federation-upstream` exchange.
    pub(crate) fn from_arguments(arguments: &Table) -> Self {
        let text = |name| arguments.get(name).and_then(Value::as_str);
        let max_hops = arguments.get("x-max-hops").and_then(Value::as_i64);
        Self {
            max_hops: max_hops.unwrap_or(1).clamp(0, u32::MAX.into()) as u32,
            cluster_name: text("x-downstream-name").unwrap_or_default().into(),
            vhost: text("x-downstream-vhost").unwrap_or_default().into(),
        }
    }

    pub(crate) fn to_arguments(&self) -> Table {
        Table::from([
            ("x-max-hops", self.max_hops.into()),
            ("x-downstream-name", self.cluster_name.as_str().into()),
            ("x-downstream-vhost", self.vhost.as_str().into()),
        ])
    }

    pub(crate) fn admits(&self, headers: TableView) -> bool {
        let Some(hops) = headers.get(RECEIVED_FROM).and_then(ValueView::as_array) else {
            return true;
        };
        let has_visited = hops
            .filter_map(ValueView::as_table)
            .any(|hop| is_hop_at(hop, &self.cluster_name, &self.vhost));
        hops.count() < self.max_hops as usize && !has_visited
    }
}

/// Whether an entry of `x-received-from` or `x-bound-from` names this place.
pub(crate) fn is_hop_at(hop: TableView, cluster_name: &str, vhost: &str) -> bool {
    let text = |name| hop.get(name).and_then(ValueView::as_str);
    text("cluster-name") == Some(cluster_name) && text("vhost") == Some(vhost)
}
