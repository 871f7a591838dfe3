//! What a node's configuration says about the queues and exchanges that are declared through it.
//!
//! The rules travel with the command, so every node of a cluster judges it alike whatever its own
//! configuration is.

use serde::{Deserialize, Serialize};

use super::{
    Catalog, CatalogEffects, Command, EVENT_EXCHANGE, Outcome, QueueDef, Vhost, precondition_failed,
};
use crate::base::Error;
use crate::config::DeclareLimits;
use crate::message::QueueKind;

/// A cluster stores this inside a command, so never change a field: add another command.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeclareRules {
    /// The replicas of a quorum queue that does not say how many it wants.
    quorum_group_size: Option<u16>,
    queue_limit: Option<u64>,
    exchange_limit: Option<u64>,
    forbids_classic_queues: bool,
    forbids_quorum_queues: bool,
    forbids_transient_shared_queues: bool,
}

impl From<DeclareLimits> for DeclareRules {
    fn from(config: DeclareLimits) -> Self {
        Self {
            quorum_group_size: config.quorum_group_size,
            queue_limit: config.queue_limit,
            exchange_limit: config.exchange_limit,
            forbids_classic_queues: !config.allows_classic_queues,
            forbids_quorum_queues: !config.allows_quorum_queues,
            forbids_transient_shared_queues: !config.allows_transient_shared_queues,
        }
    }
}

impl DeclareRules {
    /// Puts a declare or the end of a conversion under these rules, and leaves any other command as
    /// it is. Whoever submits one of those must call this first.
    pub(crate) fn attach(self, command: Command) -> Command {
        let is_declare = matches!(
            command,
            Command::DeclareQueue { .. }
                | Command::DeclareExchange { .. }
                | Command::FinishConversion { .. }
        );
        if !is_declare || self == Self::default() {
            return command;
        }
        Command::DeclareUnder {
            rules: self,
            declare: Box::new(command),
        }
    }

    /// Only something new is held to the rules, so a redeclare of what exists always passes.
    pub(super) fn run(
        self,
        declare: &Command,
        catalog: &mut Catalog,
        effects: &mut CatalogEffects,
    ) -> Result<Outcome, Error> {
        catalog.default_group_size = self.quorum_group_size;
        let outcome = declare.run(catalog, effects);
        catalog.default_group_size = None;
        if !matches!(outcome, Ok(Outcome::Created)) {
            return outcome;
        }
        // Only now is a queue's type known. An error undoes the whole command.
        match declare {
            Command::DeclareQueue { vhost, name, .. } => {
                let queue = catalog.find_vhost(vhost)?.find_queue(name)?;
                if let Some(why) = self.objection_to_queue(queue, catalog) {
                    return Err(cannot_declare("queue", name, vhost, &why));
                }
            }
            Command::DeclareExchange { vhost, name, .. } => {
                if let Some(why) = self.objection_to_exchange(catalog) {
                    return Err(cannot_declare("exchange", name, vhost, &why));
                }
            }
            _ => {}
        }
        outcome
    }

    /// The rule that a new queue breaks. `catalog` already holds the queue, and so counts it.
    fn objection_to_queue(self, queue: &QueueDef, catalog: &Catalog) -> Option<String> {
        let kind = queue.settings.kind;
        if kind == QueueKind::Classic && self.forbids_classic_queues {
            return Some("queue_types.classic.enabled is false".into());
        }
        if kind == QueueKind::Quorum && self.forbids_quorum_queues {
            return Some("queue_types.quorum.enabled is false".into());
        }
        if !queue.durable && queue.owner.is_none() && self.forbids_transient_shared_queues {
            return Some(
                "it must be durable or exclusive, as deprecated_features.permit.transient_nonexcl_queues is false".into(),
            );
        }
        let limit = self.queue_limit?;
        let count: usize = catalog.vhosts().map(|vhost| vhost.queues().len()).sum();
        (count as u64 > limit).then(|| format!("cluster_queue_limit ({limit}) is reached"))
    }

    fn objection_to_exchange(self, catalog: &Catalog) -> Option<String> {
        let limit = self.exchange_limit?;
        // RabbitMQ has the event exchange only with a plugin, so a limit need not allow for it.
        let count_in = |vhost: &Vhost| {
            vhost.exchanges().len() - usize::from(vhost.exchange(EVENT_EXCHANGE).is_some())
        };
        let count: usize = catalog.vhosts().map(count_in).sum();
        (count as u64 > limit).then(|| format!("cluster_exchange_limit ({limit}) is reached"))
    }
}

fn cannot_declare(noun: &str, name: &str, vhost: &str, why: &str) -> Error {
    precondition_failed(format!(
        "cannot declare {noun} '{name}' in vhost '{vhost}': {why}"
    ))
}
