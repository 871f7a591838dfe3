//! A cluster's defaults. All nodes must judge a command alike, so the cluster has one set of them.
//! It begins with its founder's, and changes only once every member has started with the same.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::{Catalog, Defaults, queue_type_name};
use crate::base::{Error, NodeId};

/// What each member's configuration said at its last start.
pub(crate) type ConfiguredDefaults = BTreeMap<NodeId, Defaults>;

impl Catalog {
    pub(crate) fn configured_defaults(&self) -> ConfiguredDefaults {
        let cluster = self.cluster.as_ref();
        cluster
            .map(|cluster| cluster.configured.clone())
            .unwrap_or_default()
    }

    /// To be called after [`install`](Self::install), since a snapshot does not hold these.
    pub(crate) fn restore_configured_defaults(&mut self, configured: ConfiguredDefaults) {
        if let Some(cluster) = &mut self.cluster {
            Arc::make_mut(cluster).configured = configured;
        }
    }

    /// Names the settings of a member that are not in effect, if there are any.
    pub(crate) fn unmet_defaults(&self, node: NodeId) -> Option<String> {
        let configured = self.cluster.as_ref()?.configured.get(&node)?;
        let mut differences = Vec::new();
        for ((key, wanted), (_, in_effect)) in
            configured.settings().iter().zip(&self.defaults.settings())
        {
            if wanted != in_effect {
                differences.push(format!(
                    "{key} = {wanted} where the cluster has {in_effect}"
                ));
            }
        }
        (!differences.is_empty()).then(|| differences.join(", and "))
    }

    /// Adopts the members' configured defaults, if every member has started with the same.
    pub(super) fn adopt_defaults_if_agreed(&mut self) -> Result<(), Error> {
        let Some(cluster) = &self.cluster else {
            return Ok(());
        };
        let configured: Vec<Option<Defaults>> = cluster
            .members
            .ids()
            .map(|node| cluster.configured.get(&node).copied())
            .collect();
        if let Some(&Some(first)) = configured.first()
            && configured.iter().all(|&other| other == Some(first))
        {
            self.adopt_defaults(first)?;
        }
        Ok(())
    }

    pub(super) fn adopt_defaults(&mut self, defaults: Defaults) -> Result<(), Error> {
        self.defaults = defaults;
        for vhost in self.vhosts.clone().values() {
            if !vhost.has_own_queue_type && vhost.default_queue_type != defaults.default_queue_type
            {
                self.vhost_mut(&vhost.name)?.default_queue_type = defaults.default_queue_type;
            }
        }
        Ok(())
    }
}

impl Defaults {
    /// The key and the value of each, as in a configuration file.
    fn settings(&self) -> [(&'static str, String); 3] {
        let queue_type = queue_type_name(self.default_queue_type);
        let vhost_max = self.vhost_max.map(|limit| limit.to_string());
        [
            ("default_queue_type", queue_type.into()),
            ("vhost_max", vhost_max.unwrap_or_else(|| "infinity".into())),
            ("password_hashing_module", self.hashing.name().into()),
        ]
    }
}
