//! Compares the logs of a group that has no leader, and has the catalog found it anew if that
//! provably loses nothing.
//!
//! A replica without a leader reports its log to every node. If the group can never have a quorum
//! again, because the catalog has retired too many of its voters, the replica with the best log
//! takes two steps:
//!
//! 1. If the rule below holds, it has the catalog *seal* the generation. A sealed replica listens
//!    to nobody, retired or not, and a restart does not change that. It reports once all of its log
//!    is synced, so that report is final.
//! 2. If the rule holds for the sealed reports, it has the catalog begin the next generation with
//!    itself as founder.
//!
//! **The rule.** Call the intact replicas that reported the *survivors*, and the most up to date of
//! their logs L. Take the configuration that L's replica has applied, and each that follows it in
//! L. The *deciding set* of a joint one is its outgoing voters, and that of any other is its
//! voters. Every majority of every deciding set must include a survivor.
//!
//! **Why L then has every entry that was or ever will be committed.** Otherwise take the first
//! entry E, not in L, that a leader committed by counting replicas. The configuration C by which it
//! counted was committed before E, so is in L. A leader is at most one change behind its own log,
//! so C is the applied configuration, a later one, or the one just before. A quorum of each of
//! these includes a majority of a deciding set: the one before a joint configuration has its
//! outgoing voters, the one before the end of a joint change needs the new voters too, and a change
//! of learners leaves the voters as they were. So a survivor stored E before it was sealed. L is at
//! least as up to date as that survivor's log, and so has E by Raft's leader completeness.
//!
//! A pair that loses one node meets the rule. Three voters that lose two do not, and only an
//! operator can decide to go on.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::{Replica, ReplicaContext};
use crate::base::{NodeId, SteadyTime};
use crate::catalog::{Command, Generation, QueueDef};
use crate::message::{ReplicaReport, is_majority};
use crate::queues::wire::{self, ReplicaMessage};
use crate::runtime::disk::Disk;

/// An ordinary election is over before the first report is due.
const FIRST_REPORT_DELAY: Duration = Duration::from_secs(1);
const REPORT_INTERVAL: Duration = Duration::from_millis(500);
/// A replica that has not reported for this long has found a leader, or is down.
const REPORT_LIFETIME: Duration = Duration::from_secs(3);
/// How long a command may take before it is submitted again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// After this long without a leader, a queue is shown as unavailable whatever its members' state.
const ELECTION_GRACE: Duration = Duration::from_secs(3);

/// One node's view of one group while that has no leader. Call [`advance`](Self::advance) whenever
/// the queue is advanced, and at [`next_timeout`](Self::next_timeout).
#[derive(Default)]
pub(crate) struct Survey {
    /// `None` while there is a leader.
    outage: Option<Box<Outage>>,
    /// When a founder next tells the catalog that it leads.
    confirm_at: SteadyTime,
}

struct Outage {
    generation: Generation,
    since: SteadyTime,
    report_at: SteadyTime,
    /// No command goes to the catalog before this.
    submit_at: SteadyTime,
    reports: BTreeMap<NodeId, ReceivedReport>,
}

struct ReceivedReport {
    report: ReplicaReport,
    arrived_at: SteadyTime,
}

impl Survey {
    /// The report must have been sent in the catalog's current generation.
    pub(crate) fn handle_report(&mut self, report: ReplicaReport, now: SteadyTime) {
        if let Some(outage) = &mut self.outage {
            outage.add_report(report, now);
        }
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.outage.as_ref().map(|outage| outage.report_at)
    }

    /// Reports this node's replica when that is due, and shows the reports of all replicas in the
    /// queue's metrics. Returns a command for the catalog, if this node is to take a step of the
    /// recovery.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        def: &QueueDef,
        has_leader: bool,
        replica: Option<&Replica>,
        context: &mut ReplicaContext<D>,
    ) -> Option<Command> {
        if has_leader && !context.generation.is_sealed {
            self.end_outage(def);
            return self.confirm_founding(def, replica, context);
        }
        let now = context.now.steady;
        let outage = self
            .outage
            .get_or_insert_with(|| Box::new(Outage::new(context.generation, now)));
        outage.follow_generation(context.generation, now);
        if now < outage.report_at {
            return None;
        }
        outage.report_at = now + REPORT_INTERVAL;
        let is_past_grace = outage.since + ELECTION_GRACE <= now;
        def.metrics.is_leaderless.set(is_past_grace.into());

        if let Some(report) = replica.and_then(|replica| replica.report(context)) {
            let mut payload = Vec::new();
            wire::encode(&mut payload, &report);
            context.broadcast(def.queue.id, ReplicaMessage::Report, &payload);
            outage.add_report(report, now);
        }
        outage.reports.retain(|&node, received| {
            context.peers.reaches(node) && now < received.arrived_at + REPORT_LIFETIME
        });
        let received = outage.reports.values();
        let reports: Vec<_> = received.map(|received| received.report.clone()).collect();
        let mut command = None;
        if outage.submit_at <= now {
            command = next_command(def, &reports, context);
        }
        if command.is_some() {
            outage.submit_at = now + RETRY_INTERVAL;
        }
        def.metrics.reports.store(Some(Arc::new(reports)));
        command
    }

    fn end_outage(&mut self, def: &QueueDef) {
        if self.outage.is_some() {
            self.outage = None;
            def.metrics.is_leaderless.set(0);
            def.metrics.reports.store(None);
        }
    }

    /// A founder that serves the queue has its founding on disk. It tells the catalog so until the
    /// catalog no longer names it as founder.
    fn confirm_founding<D: Disk>(
        &mut self,
        def: &QueueDef,
        replica: Option<&Replica>,
        context: &ReplicaContext<D>,
    ) -> Option<Command> {
        let has_founded = context.is_founder()
            && replica.is_some_and(|replica| replica.established_term().is_some());
        if !has_founded || context.now.steady < self.confirm_at {
            return None;
        }
        self.confirm_at = context.now.steady + RETRY_INTERVAL;
        Some(def.confirm_founding_command())
    }
}

impl Outage {
    fn new(generation: Generation, now: SteadyTime) -> Self {
        Self {
            generation,
            since: now,
            report_at: now + FIRST_REPORT_DELAY,
            submit_at: now,
            reports: BTreeMap::new(),
        }
    }

    fn add_report(&mut self, report: ReplicaReport, arrived_at: SteadyTime) {
        self.reports
            .insert(report.node, ReceivedReport { report, arrived_at });
    }

    /// Once the catalog has taken a step, the next report and the next command are due at once.
    fn follow_generation(&mut self, generation: Generation, now: SteadyTime) {
        if self.generation == generation {
            return;
        }
        if self.generation.number != generation.number {
            self.reports.clear();
        }
        self.generation = generation;
        self.report_at = now;
        self.submit_at = now;
    }
}

/// The step that this node is to take, if its replica has the best log and the rule holds.
fn next_command<D: Disk>(
    def: &QueueDef,
    reports: &[ReplicaReport],
    context: &ReplicaContext<D>,
) -> Option<Command> {
    let generation = context.generation;
    // After a seal, a report from before it may no longer be true.
    let mut valid_reports = reports.to_vec();
    valid_reports.retain(|report| report.is_sealed == generation.is_sealed);
    let best = best_replica(&valid_reports, context.wanted)?;
    if best.node != context.peers.me() || !is_lossless(best, &valid_reports, generation.number) {
        return None;
    }
    if generation.is_sealed {
        return Some(def.refound_command(best.node));
    }
    // A replica that is behind may still count on voters that the group has long done without.
    let most_applied = reports
        .iter()
        .filter(|report| report.generation == generation.number)
        .max_by_key(|report| report.applied_index)?;
    let can_have_quorum = |report: &ReplicaReport| {
        report
            .members
            .has_quorum(|node| !context.peers.is_retired(node))
    };
    let is_quorum_lost = !can_have_quorum(best) || !can_have_quorum(most_applied);
    is_quorum_lost.then(|| def.seal_command())
}

/// The replica to found the next generation from. Among equal logs, one that is `wanted` is
/// preferred.
pub(crate) fn best_replica<'a>(
    reports: &'a [ReplicaReport],
    wanted: &[NodeId],
) -> Option<&'a ReplicaReport> {
    let with_data = reports
        .iter()
        .filter(|report| report.last.index > 0 || report.message_count > 0);
    with_data.max_by_key(|report| {
        // A part of a snapshot is no match for a whole log, even one of an earlier generation.
        let has_log = report.last.index > 0;
        (
            has_log,
            report.generation,
            report.last,
            wanted.contains(&report.node),
            report.message_count,
            Reverse(report.node),
        )
    })
}

/// Whether `best`, as [`best_replica`] chose it, has every entry that was committed in this
/// generation. This is the rule at the top of the module.
pub(crate) fn is_lossless(
    best: &ReplicaReport,
    reports: &[ReplicaReport],
    generation: u64,
) -> bool {
    let is_survivor = |node: NodeId| {
        reports.iter().any(|report| {
            report.node == node && report.is_intact && report.generation == generation
        })
    };
    let Some(sets) = &best.deciding_sets else {
        return false;
    };
    let has_majority_without_survivors =
        |voters: &Vec<NodeId>| is_majority(voters, |node| !is_survivor(node));
    is_survivor(best.node) && !sets.iter().any(has_majority_without_survivors)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::{GroupMembers, LogPosition};

    fn report(node: u64, index: u64, sets: &[&[u64]]) -> ReplicaReport {
        let nodes = |ids: &&[u64]| ids.iter().copied().map(NodeId).collect();
        ReplicaReport {
            node: NodeId(node),
            generation: 0,
            is_sealed: true,
            is_intact: true,
            last: LogPosition { term: 2, index },
            applied_index: 1,
            members: GroupMembers::default(),
            message_count: 0,
            deciding_sets: Some(sets.iter().map(nodes).collect()),
        }
    }

    fn lossless_founder(reports: &[ReplicaReport]) -> Option<u64> {
        let best = best_replica(reports, &[])?;
        is_lossless(best, reports, 0).then_some(best.node.0)
    }

    #[test]
    fn one_of_two_voters_is_enough_and_one_of_three_is_not() {
        assert_eq!(lossless_founder(&[report(2, 9, &[&[1, 2]])]), Some(2));
        assert_eq!(lossless_founder(&[report(2, 9, &[&[1, 2, 3]])]), None);
    }

    #[test]
    fn change_from_three_voters_to_two_needs_the_leaving_voter_too() {
        let staying = report(2, 9, &[&[1, 2, 3], &[1, 2]]);
        let leaving = report(3, 10, &[&[1, 2, 3], &[1, 2]]);
        assert_eq!(lossless_founder(std::slice::from_ref(&staying)), None);
        assert_eq!(lossless_founder(&[staying, leaving]), Some(3));
    }

    #[test]
    fn replica_that_forgot_entries_or_missed_a_generation_proves_nothing() {
        let whole = report(2, 9, &[&[1, 2]]);
        assert!(!is_lossless(&whole, std::slice::from_ref(&whole), 1));
        assert_eq!(
            lossless_founder(&[ReplicaReport {
                is_intact: false,
                ..whole
            }]),
            None
        );
    }
}
