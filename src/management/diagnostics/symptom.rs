//! Everything that can be wrong, with its name in the API, its urgency and the advice for it.

use std::time::Duration;

use super::broken_route::BrokenRoute;
use super::dead_letters::Undelivered;
use super::policies::PassedOver;
use crate::base::{Alarm, Name};
use crate::bridges::BridgeId;
use crate::management::format::{amount, counted, span};

/// What findings are named and sorted by.
#[derive(Clone, Copy)]
pub(crate) struct SymptomKind {
    /// Its place in a list of findings. The most pressing has the lowest.
    pub(crate) rank: u8,
    /// Its name in the API.
    pub(crate) name: &'static str,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Symptom {
    NodeDown,
    DefinitionsStale,
    EmptyNodeWaiting {
        losses: String,
    },
    DefaultsDiffer {
        differences: String,
    },
    LinkRelayed {
        relay: Name,
    },
    ClocksDisagree {
        /// Positive if the other node is ahead of this one.
        offset_millis: i64,
    },
    NoMajority {
        online: usize,
        replicas: usize,
    },
    QueueDown {
        node: Name,
    },
    PublishersBlocked(Alarm),
    DiskStalled {
        waited: Duration,
    },
    DiskDamage {
        found: u64,
        unrepaired: u64,
    },
    MessagesLost {
        count: u64,
    },
    RedeliveryLoop {
        redelivered: u64,
        within: Duration,
    },
    UnackedStuck {
        unacked: u64,
        held_for: Duration,
    },
    BacklogGrowing {
        growth: u64,
        arrived: u64,
        ready: u64,
        within: Duration,
    },
    NoConsumers {
        ready: u64,
    },
    UnroutableMessages {
        count: u64,
        last_key: Option<String>,
    },
    DeadLettersWaiting {
        ready: u64,
    },
    PriorityDefeatedByPrefetch {
        unacked: u64,
        consumers: u64,
    },
    Paused {
        ready: u64,
    },
    DeduplicationCacheFull {
        is_exchange: bool,
        cache_size: u64,
    },
    BridgeDown {
        id: BridgeId,
        reason: String,
    },
    BridgeBlocked {
        id: BridgeId,
        reason: String,
    },
    BridgePaused(BridgeId),
    BrokenRoute(BrokenRoute),
    PolicyPassedOver(PassedOver),
    Undelivered(Undelivered),
    ConnectionChurn {
        closed: u64,
        within: Duration,
    },
}

impl Symptom {
    pub(crate) fn kind(&self) -> SymptomKind {
        let (rank, name) = match self {
            Self::NodeDown => (0, "node_down"),
            Self::DefinitionsStale => (0, "definitions_stale"),
            Self::EmptyNodeWaiting { .. } => (0, "empty_node_waiting"),
            Self::DefaultsDiffer { .. } => (10, "defaults_differ"),
            Self::LinkRelayed { .. } => (3, "link_relayed"),
            Self::ClocksDisagree { .. } => (3, "clocks_disagree"),
            Self::NoMajority { .. } => (1, "no_majority"),
            Self::QueueDown { .. } => (2, "queue_down"),
            Self::PublishersBlocked(_) => (3, "publishers_blocked"),
            Self::DiskStalled { .. } => (0, "disk_stalled"),
            Self::DiskDamage { .. } => (2, "disk_damage"),
            Self::MessagesLost { .. } => (2, "messages_lost"),
            Self::RedeliveryLoop { .. } => (4, "redelivery_loop"),
            Self::UnackedStuck { .. } => (5, "unacked_stuck"),
            Self::BacklogGrowing { .. } => (6, "backlog_growing"),
            Self::NoConsumers { .. } => (7, "no_consumers"),
            Self::UnroutableMessages { .. } => (8, "unroutable_messages"),
            Self::DeadLettersWaiting { .. } => (9, "dead_letters_waiting"),
            Self::PriorityDefeatedByPrefetch { .. } => (10, "priority_defeated_by_prefetch"),
            Self::Undelivered(undelivered) => return undelivered.kind(),
            Self::Paused { .. } => (7, "queue_paused"),
            Self::DeduplicationCacheFull { .. } => (4, "deduplication_cache_full"),
            Self::BridgeDown { .. } => (3, "bridge_down"),
            Self::BridgeBlocked { .. } => (5, "bridge_blocked"),
            Self::BridgePaused(_) => (7, "bridge_paused"),
            Self::BrokenRoute(_) => (4, "dead_letters_dropped"),
            Self::PolicyPassedOver(_) => (10, "policy_passed_over"),
            Self::ConnectionChurn { .. } => (11, "connection_churn"),
        };
        SymptomKind { rank, name }
    }

    /// What is wrong with the queue, exchange or node called `name`, and the next step.
    pub(crate) fn describe(&self, name: &str) -> String {
        match *self {
            Self::NodeDown => format!(
                "Node '{name}' is stopped or out of reach. Start it, or mend the network. If it \
                 is gone for good, start an empty node under its name, or remove it with \
                 forget_cluster_node."
            ),
            Self::DefinitionsStale => format!(
                "Node '{name}' cannot tell whether its definitions are current, so it confirms no \
                 publishes and makes no changes. Bring back a majority of the nodes, or mend this \
                 node's network or disk."
            ),
            Self::EmptyNodeWaiting { ref losses } => format!(
                "Node '{name}' has started with an empty data directory, and waits. To let it in \
                 would give up: {losses}. Start it on its real directory. If that is lost for \
                 good, run replace_cluster_node."
            ),
            Self::DefaultsDiffer { ref differences } => format!(
                "Node '{name}' is configured with {differences}. The cluster's defaults change \
                 once all members have started with the same. Give them one configuration, and \
                 restart those that differ."
            ),
            Self::LinkRelayed { ref relay } => format!(
                "Node '{name}' cannot be reached directly from this node, so '{relay}' relays \
                 their link. All works, but more slowly, and only while that node is up. Check \
                 the firewall, routes and MTU between the two."
            ),
            Self::ClocksDisagree { offset_millis } => format!(
                "The clock of node '{name}' is {:.1} s {} this node's, so after a failover \
                 messages may expire or be released at the wrong time. Check NTP on both.",
                offset_millis.unsigned_abs() as f64 / 1000.0,
                if offset_millis > 0 {
                    "ahead of"
                } else {
                    "behind"
                },
            ),
            Self::NoMajority { online, replicas } => format!(
                "Queue '{name}' has {online} of its {replicas} replicas within reach, so it \
                 confirms and delivers nothing. Bring its nodes back, and it goes on by itself."
            ),
            Self::QueueDown { ref node } => format!(
                "Queue '{name}' is on node '{node}', which is down, so publishes to it are \
                 nacked. Bring the node back. Only a quorum queue can do without one."
            ),
            Self::PublishersBlocked(Alarm::Memory) => {
                "Publishers are blocked because memory use is above the \
                watermark. Drain or purge the deepest queues, or raise vm_memory_high_watermark."
                    .into()
            }
            Self::PublishersBlocked(Alarm::Disk) => {
                "Publishers are blocked because the disk is nearly full. Free some \
                space, drain or purge the deepest queues, or lower disk_free_limit."
                    .into()
            }
            Self::RedeliveryLoop {
                redelivered,
                within,
            } => format!(
                "Queue '{name}' made {} redeliveries in the last {}, because its consumers keep \
                 returning messages. Have them reject without requeueing, or set a delivery \
                 limit, and add a dead-letter exchange.",
                amount(redelivered),
                span(within)
            ),
            Self::UnackedStuck { unacked, held_for } => format!(
                "Consumers of queue '{name}' hold {} and have acknowledged none for {}. Check \
                 whether they hang or forget to ack; closing their connections returns the \
                 messages.",
                counted(unacked, "message"),
                span(held_for)
            ),
            Self::BacklogGrowing {
                growth,
                arrived,
                ready,
                within,
            } => format!(
                "Queue '{name}' grew by {} to {} in the last {}: {} came in and {} went out. Add \
                 consumers, make them faster, or slow the publishers.",
                amount(growth),
                counted(ready, "message"),
                span(within),
                amount(arrived),
                amount(arrived - growth)
            ),
            Self::DiskStalled { waited } => format!(
                "The disk of node '{name}' has not answered for {}, so persistent messages are \
                 not confirmed there. Check the device, and whether its file system is frozen. \
                 The node goes on by itself.",
                span(waited)
            ),
            Self::DiskDamage {
                found,
                unrepaired: 0,
            } => format!(
                "Node '{name}' has found damage in {} on its disk. Its log says where. Check the \
                 disk and the memory, and replace them if it recurs.",
                counted(found, "place")
            ),
            Self::DiskDamage { unrepaired, .. } => format!(
                "Node '{name}' has {} to repair or drop. A quorum queue's deliveries wait at one \
                 until every other replica has been asked for it, so start the nodes that are \
                 down. Then check the disk.",
                counted(unrepaired, "damaged message")
            ),
            Self::MessagesLost { count } => format!(
                "Queue '{name}' has dropped {} of which no whole copy was left. The bytes are in \
                 the '.damaged' files of the data directory. Have the publishers send what is \
                 missing again.",
                counted(count, "damaged message")
            ),
            Self::NoConsumers { ready } => format!(
                "Queue '{name}' has {} waiting and no consumer. Start its consumer, or delete the \
                 queue if nothing needs it.",
                counted(ready, "message")
            ),
            Self::UnroutableMessages {
                count,
                ref last_key,
            } => format!(
                "Exchange '{name}' found no queue for {}{}. Explain the key to see why, then add \
                 a binding or an alternate exchange.",
                counted(count, "message"),
                last_key
                    .as_ref()
                    .map(|key| format!(", the last with the key '{key}'"))
                    .unwrap_or_default()
            ),
            Self::DeadLettersWaiting { ready } => format!(
                "Queue '{name}' holds {}. Peek to see why they died, then replay or purge them.",
                counted(ready, "dead letter")
            ),
            Self::PriorityDefeatedByPrefetch { unacked, consumers } => format!(
                "Queue '{name}' has sent {} ahead to {}, and an urgent message cannot overtake \
                 those. Set a small prefetch count with basic.qos.",
                counted(unacked, "message"),
                counted(consumers, "consumer")
            ),
            Self::Paused { ready } => format!(
                "Queue '{name}' is paused, with {} waiting. It delivers nothing until it is resumed.",
                counted(ready, "message")
            ),
            Self::DeduplicationCacheFull {
                is_exchange,
                cache_size,
            } => format!(
                "{} '{name}' remembers at most {}, and has forgotten some before their time. A \
                 duplicate of those would get through. Raise x-cache-size, or shorten x-cache-ttl.",
                if is_exchange { "Exchange" } else { "Queue" },
                counted(cache_size, "key")
            ),
            Self::BridgeDown { ref id, ref reason } => {
                format!("{id} is down, and moves nothing. The cause is at its {reason}")
            }
            Self::BridgeBlocked { ref id, ref reason } => {
                format!("{id} is waiting: {reason}. It goes on by itself once there is room.")
            }
            Self::BridgePaused(ref id) => format!(
                "{id} is paused. If it was copied from another broker, resume it once it has stopped there."
            ),
            Self::BrokenRoute(ref route) => format!(
                "The dead letters of queue '{name}' have nowhere to go: {}",
                route.explanation()
            ),
            Self::Undelivered(ref undelivered) => undelivered.describe(),
            Self::PolicyPassedOver(ref passed_over) => passed_over.describe(),
            Self::ConnectionChurn { closed, within } => format!(
                "{} closed in the last {}. Find the client that connects for each message, or \
                 keeps failing, in the log, and have it keep one connection open.",
                counted(closed, "connection"),
                span(within)
            ),
        }
    }
}
