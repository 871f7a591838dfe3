//! What can be wrong: the rule that tells each symptom from healthy traffic, and what to say about it.

use std::time::Duration;

use super::dead_letters::Undelivered;
use super::policies::PassedOver;
use super::watch::{Counts, LONG_STEPS, STEPS, Window};
use crate::base::Name;
use crate::client::Alarm;
use crate::management::format::{amount, counted, span};

/// Fewer messages than this make no trend.
const LEAST_COUNT: u64 = 10;
const LEAST_CLOSED_CONNECTIONS: u64 = 30;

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
    PolicyPassedOver(PassedOver),
    Undelivered(Undelivered),
    ConnectionChurn {
        closed: u64,
        within: Duration,
    },
}

/// What a queue is for, as far as can be told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Work,
    /// Messages are meant to wait in it until they expire into another queue.
    Retry,
    DeadLetters,
}

/// All that a queue is judged on.
pub(crate) struct Evidence {
    pub(crate) window: Window<Counts>,
    pub(crate) interval: Duration,
    pub(crate) role: Role,
    pub(crate) consumers: u64,
    /// How many wait for a retry delay.
    pub(crate) delayed: u64,
    /// How long consumers have held messages and settled none.
    pub(crate) held_for: Duration,
    pub(crate) uses_priorities: bool,
}

impl Evidence {
    pub(crate) fn symptoms(&self) -> impl Iterator<Item = Symptom> + use<> {
        [
            self.looping(),
            self.stuck(),
            self.growing(),
            self.unattended(),
            self.priority_defeated(),
        ]
        .into_iter()
        .flatten()
    }

    fn unattended(&self) -> Option<Symptom> {
        let ready = self.now().ready;
        match self.role {
            _ if ready == 0 || self.consumers > 0 => None,
            Role::DeadLetters => Some(Symptom::DeadLettersWaiting { ready }),
            Role::Work if self.rising_steps(|counts| counts.polls) < 2 => {
                Some(Symptom::NoConsumers { ready })
            }
            Role::Work | Role::Retry => None,
        }
    }

    /// A burst rises once, and a queue that keeps up wavers by little of what passes through it.
    fn growing(&self) -> Option<Symptom> {
        let ready = self.now().ready;
        let (growth, arrived) = (
            self.rise(|counts| counts.ready),
            self.rise(|counts| counts.published),
        );
        let is_steady =
            self.rising_steps(|counts| counts.ready) >= 4 && ready > self.window[STEPS - 2].ready;
        let never_emptied = self.window[STEPS - 3..]
            .iter()
            .all(|counts| counts.ready > 0);
        (self.role == Role::Work
            && is_steady
            && never_emptied
            && growth >= LEAST_COUNT.max(arrived / 20))
        .then(|| Symptom::BacklogGrowing {
            growth,
            arrived: arrived.max(growth),
            ready,
            within: self.within(),
        })
    }

    fn stuck(&self) -> Option<Symptom> {
        (self.held_for >= self.interval * LONG_STEPS).then(|| Symptom::UnackedStuck {
            unacked: self.now().unacked,
            held_for: self.held_for,
        })
    }

    /// A consumer that dies returns what it held once. In a loop, returns go on, or far outnumber the messages.
    fn looping(&self) -> Option<Symptom> {
        let (acked, redelivered) = (
            self.rise(|counts| counts.acked),
            self.rise(|counts| counts.redelivered),
        );
        let returns = |counts: &Counts| {
            counts
                .settled()
                .saturating_sub(counts.acked + counts.rejected)
        };
        let depth = self.now().ready + self.now().unacked + self.delayed;
        let goes_on =
            self.rising_steps(|counts| counts.redelivered) >= 3 && self.rising_steps(returns) >= 3;
        let is_most = redelivered.min(self.rise(returns)) >= LEAST_COUNT.max(acked / 2);
        (depth > 0 && is_most && (goes_on || redelivered >= 5 * (depth + acked))).then(|| {
            Symptom::RedeliveryLoop {
                redelivered,
                within: self.within(),
            }
        })
    }

    /// A large prefetch does no harm if the consumers get through it within a second.
    fn priority_defeated(&self) -> Option<Symptom> {
        let acks_a_second = self.rise(|counts| counts.acked) as f64 / self.within().as_secs_f64();
        let is_hoarded = |counts: &Counts| {
            counts.unacked > LEAST_COUNT * self.consumers && counts.unacked as f64 > acks_a_second
        };
        (self.uses_priorities
            && self.consumers > 0
            && self.window[STEPS - 1..].iter().all(is_hoarded))
        .then(|| Symptom::PriorityDefeatedByPrefetch {
            unacked: self.now().unacked,
            consumers: self.consumers,
        })
    }

    fn now(&self) -> &Counts {
        &self.window[STEPS + 1]
    }

    fn within(&self) -> Duration {
        self.interval * STEPS as u32
    }

    fn rise(&self, read: impl Fn(&Counts) -> u64) -> u64 {
        read(self.now()).saturating_sub(read(&self.window[0]))
    }

    fn rising_steps(&self, read: impl Fn(&Counts) -> u64) -> usize {
        self.window
            .windows(2)
            .filter(|pair| read(&pair[1]) > read(&pair[0]))
            .count()
    }
}

impl Symptom {
    /// A restart of some clients closes their connections once. Churn goes on, or far outnumbers those that are open.
    pub(crate) fn of_churn(closed: Window<u64>, open: u64, interval: Duration) -> Option<Self> {
        let goes_on = closed.windows(2).filter(|pair| pair[1] > pair[0]).count() >= 4;
        let closed = closed[STEPS + 1] - closed[0];
        (closed >= LEAST_CLOSED_CONNECTIONS && closed > if goes_on { open / 10 } else { open * 2 })
            .then(|| Self::ConnectionChurn {
                closed,
                within: interval * STEPS as u32,
            })
    }

    /// Its place in a list, the most pressing first, and its name in the API.
    pub(crate) fn kind(&self) -> (u8, &'static str) {
        match self {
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
            Self::Undelivered(undelivered) => undelivered.kind(),
            Self::PolicyPassedOver(_) => (10, "policy_passed_over"),
            Self::ConnectionChurn { .. } => (11, "connection_churn"),
        }
    }

    /// What is wrong with the queue, exchange or node called `name`, and the next step.
    pub(crate) fn describe(&self, name: &str) -> String {
        match *self {
            Self::NodeDown => format!(
                "Node '{name}' is stopped or out of reach. Start it, or mend the network. If it is gone for good, \
                 start an empty node under its name, or remove it with forget_cluster_node."
            ),
            Self::DefinitionsStale => format!(
                "Node '{name}' cannot tell whether its definitions are current, so it confirms no publishes and \
                 makes no changes. Bring back a majority of the nodes, or mend this node's network or disk."
            ),
            Self::EmptyNodeWaiting { ref losses } => format!(
                "Node '{name}' has started with an empty data directory, and waits. To let it in would give up: \
                 {losses}. Start it on its real directory. If that is lost for good, run replace_cluster_node."
            ),
            Self::DefaultsDiffer { ref differences } => format!(
                "Node '{name}' is configured with {differences}. The cluster's defaults change once all members \
                 have started with the same. Give them one configuration, and restart those that differ."
            ),
            Self::LinkRelayed { ref relay } => format!(
                "Node '{name}' cannot be reached directly from this node, so '{relay}' relays their link. All works, \
                 but more slowly, and only while that node is up. Check the firewall, routes and MTU between the two."
            ),
            Self::ClocksDisagree { offset_millis } => format!(
                "The clock of node '{name}' is {:.1} s {} this node's, so after a failover messages may expire or \
                 be released at the wrong time. Check NTP on both.",
                offset_millis.unsigned_abs() as f64 / 1000.0,
                if offset_millis > 0 {
                    "ahead of"
                } else {
                    "behind"
                },
            ),
            Self::NoMajority { online, replicas } => format!(
                "Queue '{name}' has {online} of its {replicas} replicas within reach, so it confirms and delivers \
                 nothing. Bring its nodes back, and it goes on by itself."
            ),
            Self::QueueDown { ref node } => format!(
                "Queue '{name}' is on node '{node}', which is down, so publishes to it are nacked. Bring the node \
                 back. Only a quorum queue can do without one."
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
                "Queue '{name}' made {} redeliveries in the last {}, because its consumers keep returning messages. \
                 Have them reject without requeueing, or set a delivery limit, and add a dead-letter exchange.",
                amount(redelivered),
                span(within)
            ),
            Self::UnackedStuck { unacked, held_for } => format!(
                "Consumers of queue '{name}' hold {} and have acknowledged none for {}. Check whether they hang or \
                 forget to ack; closing their connections returns the messages.",
                counted(unacked, "message"),
                span(held_for)
            ),
            Self::BacklogGrowing {
                growth,
                arrived,
                ready,
                within,
            } => format!(
                "Queue '{name}' grew by {} to {} in the last {}: {} came in and {} went out. Add consumers, make them \
                 faster, or slow the publishers.",
                amount(growth),
                counted(ready, "message"),
                span(within),
                amount(arrived),
                amount(arrived - growth)
            ),
            Self::DiskStalled { waited } => format!(
                "The disk of node '{name}' has not answered for {}, so persistent messages are not confirmed there. \
                 Check the device, and whether its file system is frozen. The node goes on by itself.",
                span(waited)
            ),
            Self::DiskDamage {
                found,
                unrepaired: 0,
            } => format!(
                "Node '{name}' has found damage in {} on its disk. Its log says where. Check the disk and the \
                 memory, and replace them if it recurs.",
                counted(found, "place")
            ),
            Self::DiskDamage { unrepaired, .. } => format!(
                "Node '{name}' has {} to repair or drop. A quorum queue's deliveries wait at one until every \
                 other replica has been asked for it, so start the nodes that are down. Then check the disk.",
                counted(unrepaired, "damaged message")
            ),
            Self::MessagesLost { count } => format!(
                "Queue '{name}' has dropped {} of which no whole copy was left. The bytes are in the '.damaged' \
                 files of the data directory. Have the publishers send what is missing again.",
                counted(count, "damaged message")
            ),
            Self::NoConsumers { ready } => format!(
                "Queue '{name}' has {} waiting and no consumer. Start its consumer, or delete the queue if nothing \
                 needs it.",
                counted(ready, "message")
            ),
            Self::UnroutableMessages {
                count,
                ref last_key,
            } => format!(
                "Exchange '{name}' found no queue for {}{}. Explain the key to see why, then add a binding or an \
                 alternate exchange.",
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
                "Queue '{name}' has sent {} ahead to {}, and an urgent message cannot overtake those. Set a small \
                 prefetch count with basic.qos.",
                counted(unacked, "message"),
                counted(consumers, "consumer")
            ),
            Self::Undelivered(ref undelivered) => undelivered.describe(),
            Self::PolicyPassedOver(ref passed_over) => passed_over.describe(),
            Self::ConnectionChurn { closed, within } => format!(
                "{} closed in the last {}. Find the client that connects for each message, or keeps failing, in the \
                 log, and have it keep one connection open.",
                counted(closed, "connection"),
                span(within)
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(counts_at: impl Fn(u64) -> Counts) -> Vec<&'static str> {
        let evidence = Evidence {
            window: std::array::from_fn(|step| counts_at(step as u64)),
            interval: Duration::from_secs(5),
            role: Role::Work,
            consumers: 1,
            delayed: 0,
            held_for: Duration::ZERO,
            uses_priorities: true,
        };
        evidence
            .symptoms()
            .map(|symptom| symptom.kind().1)
            .collect()
    }

    #[test]
    fn a_fast_queue_that_wavers_is_healthy() {
        let busy = |step| Counts {
            published: step * 50_000,
            lent: step * 50_000,
            acked: step * 50_000,
            ..Counts::default()
        };
        assert_eq!(
            kinds(|step| Counts {
                ready: 100 + step * 30,
                unacked: 200,
                ..busy(step)
            }),
            [""; 0]
        );
        assert_eq!(
            kinds(|step| Counts {
                ready: 100 + step * 5000,
                ..busy(step)
            }),
            ["backlog_growing"]
        );
    }

    #[test]
    fn working_off_what_a_dead_consumer_returned_is_no_loop() {
        let recovering = |step: u64| match step {
            0 => Counts {
                lent: 1000,
                unacked: 1000,
                ..Counts::default()
            },
            _ => Counts {
                lent: 1001 + step * 50,
                redelivered: 1 + step * 50,
                acked: step * 50,
                unacked: 1,
                ready: 999 - step * 50,
                ..Counts::default()
            },
        };
        assert_eq!(kinds(recovering), [""; 0]);
    }

    #[test]
    fn a_fleet_that_reconnects_once_is_no_churn() {
        let interval = Duration::from_secs(5);
        assert_eq!(
            Symptom::of_churn([0, 0, 0, 500, 500, 500, 500, 500], 500, interval),
            None
        );
        assert!(Symptom::of_churn([0, 70, 140, 210, 280, 350, 420, 500], 500, interval).is_some());
    }
}
