//! Findings about dead letters and delayed messages that were dropped, or that wait out of sight.

use super::recent::LONG_STEPS;
use super::symptom::SymptomKind;
use crate::base::Name;
use crate::catalog::Vhost;
use crate::management::RequestContext;
use crate::management::cluster::nodes::Availability;
use crate::management::format::counted;
use crate::message::{DropReason, Dropped};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Undelivered {
    Dropped(Dropped),
    /// A deleted queue has been draining for longer than a sample interval.
    InDeletedQueue {
        queue: Name,
    },
    DelayedExchangeDown {
        exchange: Name,
    },
}

impl Undelivered {
    pub(crate) fn find(
        request: &RequestContext,
        vhost: &Vhost,
        recent_drops: &[Dropped],
    ) -> Vec<Self> {
        let drops = recent_drops
            .iter()
            .filter(|dropped| dropped.vhost == vhost.name);
        let mut found: Vec<_> = drops.cloned().map(Self::Dropped).collect();

        let now = request.state.node_state.now().wall;
        let interval = request.state.config().api.sample_interval;
        for queue in vhost.draining_queues() {
            let deleted_at = queue.settings.deleted_at.unwrap_or_default();
            if now.since(deleted_at) >= interval {
                let queue = queue.name.clone();
                found.push(Self::InDeletedQueue { queue });
            }
        }
        for queue in vhost.holding_queues() {
            if !matches!(request.nodes.availability(queue), Availability::Running) {
                let exchange = queue.name.clone();
                found.push(Self::DelayedExchangeDown { exchange });
            }
        }
        found
    }

    /// What this node's shards have dropped lately, with one entry for each source and reason.
    pub(crate) fn recent_drops(request: &RequestContext) -> Vec<Dropped> {
        let node_state = &request.state.node_state;
        let max_age = request.state.config().api.sample_interval * LONG_STEPS;
        let now = node_state.now().steady;
        let mut all: Vec<Dropped> = Vec::new();
        let shards = node_state.shard_metrics.iter();
        for dropped in shards.flat_map(|shard| shard.totals.drops.recent()) {
            if now.since(dropped.last_at) >= max_age {
                continue;
            }
            match all.iter_mut().find(|known| known.has_same_cause(&dropped)) {
                Some(known) => known.count += dropped.count,
                None => all.push(dropped),
            }
        }
        all
    }

    pub(crate) fn name(&self) -> &Name {
        match self {
            Self::Dropped(dropped) => &dropped.name,
            Self::InDeletedQueue { queue } => queue,
            Self::DelayedExchangeDown { exchange } => exchange,
        }
    }

    pub(crate) fn kind(&self) -> SymptomKind {
        let (rank, name) = match self {
            Self::DelayedExchangeDown { .. } => (2, "delayed_exchange_down"),
            Self::Dropped(dropped) if dropped.is_delayed => (4, "delayed_messages_dropped"),
            Self::Dropped(_) => (4, "dead_letters_dropped"),
            Self::InDeletedQueue { .. } => (9, "deleted_queue_draining"),
        };
        SymptomKind { rank, name }
    }

    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Dropped(dropped) => describe_drop(dropped),
            Self::InDeletedQueue { queue } => format!(
                "Queue '{queue}' was deleted, and stays out of sight until its dead letters have \
                 left. Bring back its nodes and those of its targets, make room in a full target, \
                 or restore its dead-letter route."
            ),
            Self::DelayedExchangeDown { exchange } => format!(
                "Too few of the nodes that hold the messages of exchange '{exchange}' are \
                 within reach, so it takes and releases none. Bring them back, and it goes on by \
                 itself."
            ),
        }
    }
}

fn describe_drop(dropped: &Dropped) -> String {
    let (source, noun) = if dropped.is_delayed {
        ("Exchange", "delayed message")
    } else {
        ("Queue", "dead letter")
    };
    let advice = match dropped.reason {
        DropReason::MissingExchange => " Declare that exchange.",
        DropReason::Unroutable => " Add a binding or an alternate exchange.",
        DropReason::Cycle => " Route them to a queue that they have not died in.",
        DropReason::Refused => {
            " Drain that queue, or set the dead-letter strategy to at-least-once."
        }
        DropReason::Deleted => "",
        DropReason::DeliveryLimit => " Give it one, or set its delivery limit to -1.",
    };
    format!(
        "{source} '{}' dropped {}: {}.{advice}",
        dropped.name,
        counted(dropped.count, noun),
        dropped.reason.explanation()
    )
}
