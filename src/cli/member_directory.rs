//! The data directory of a cluster's stopped member, as `lepus repair` and `lepus recover` see it:
//! its catalog, matched with the messages that are really in its logs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use super::repair::{self, QueueRow};
use crate::base::{LogId, QueueRef};
use crate::catalog::{Placement, QueueDef};
use crate::cluster::metadata::{self, StoredMember};
use crate::cluster::progress::SavedProgress;
use crate::message::QueueKind;
use crate::queues::quorum::{owner_of, raft_log_queue_id, salvage};
use crate::storage::repair::{MessageCounts, Messages, QueueEdit, Repair};

/// A damaged replica's messages move up by a random number from this range. Their own numbers are
/// uncertain, and a leader that sends a snapshot must not take one of them for one of its own.
const SEQ_OFFSETS: Range<u64> = 1 << 41..1 << 42;

/// A locked directory that has been read. [`read`](Self::read) works out in memory what a repair
/// would do, and only [`apply`](Self::apply) changes the disk.
pub(crate) struct MemberDirectory {
    pub(crate) repair: Repair,
    pub(crate) stored: StoredMember,
    /// The durable or replicated queues that have a copy here.
    pub(crate) queues: Vec<QueueRow>,
    path: PathBuf,
    random: Rng,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Recovery {
    /// Serve without the other members, as a new cluster of one
    Alone,
    /// Go back to the running cluster as a new member, and keep the queues that only this node has
    Rejoin,
}

/// What the logs hold of one queue.
#[derive(Default)]
struct StoredQueue {
    messages: Messages,
    /// A replica's Raft entries, which are stored as the messages of a second queue id.
    raft_log: Option<Messages>,
}

impl MemberDirectory {
    /// If the journal is lost, the other files of the directory decide.
    pub(crate) fn belongs_to_cluster(path: &Path, repair: &Repair) -> bool {
        if repair.records().is_empty() {
            repair.has_served_in_cluster() || SavedProgress::read(path).next().is_some()
        } else {
            metadata::is_member(repair.records())
        }
    }

    pub(crate) fn read(path: &Path, repair: Repair) -> anyhow::Result<Self> {
        let mut random = Rng::with_seed(getrandom::u64()?);
        let known_as = SavedProgress::read(path)
            .next()
            .map(|progress| (progress.node, progress.cluster));
        let log_count = repair.log_count();
        let stored = StoredMember::read(repair.records(), known_as, log_count, &mut random)?;
        let found = stored_queues(&repair);
        let mut member = Self {
            repair,
            stored,
            queues: Vec::new(),
            path: path.to_owned(),
            random,
        };
        member.align_catalog_with_logs(&found)?;
        for log in (0..log_count).map(LogId) {
            member.examine_log(log, &found)?;
        }
        member
            .queues
            .sort_by_cached_key(|row| (row.def.vhost.clone(), row.def.name.clone()));
        Ok(member)
    }

    /// The durable queues that have no copy here.
    pub(crate) fn absent_queues(&self) -> impl Iterator<Item = &QueueDef> {
        let present: BTreeSet<_> = self.queues.iter().map(|row| row.def.queue.id).collect();
        let all = self.stored.catalog.all_queues().map(AsRef::as_ref);
        all.filter(move |def| def.settings.survives_restart && !present.contains(&def.queue.id))
    }

    /// The names of the members other than this one, sorted.
    pub(crate) fn other_members(&self) -> Vec<&str> {
        let Some(roster) = self.stored.catalog.members() else {
            return Vec::new();
        };
        let others = roster.members().filter(|&(id, _)| id != self.stored.id);
        let mut names: Vec<&str> = others.map(|(_, name)| &**name).collect();
        names.sort_unstable();
        names
    }

    /// The names of the members that hold a queue.
    pub(crate) fn holder_names(&self, def: &QueueDef) -> Vec<&str> {
        let Some(roster) = self.stored.catalog.members() else {
            return Vec::new();
        };
        let holders = def.placement.nodes().iter();
        let names = holders.filter_map(|&node| roster.name(node));
        names.map(|name| &**name).collect()
    }

    /// A node that is waiting to rejoin may have lost the list of members, but does have others.
    fn is_only_member(&self) -> bool {
        self.other_members().is_empty() && !self.stored.is_rejoining()
    }

    /// How the node must come back once it is repaired. `None` if it has lost nothing that it
    /// acknowledged, and can start as it is.
    pub(crate) fn recovery_after_repair(&self) -> Option<Recovery> {
        if self.repair.is_journal_damaged() {
            Some(Recovery::Rejoin)
        } else if !self.repair.has_damaged_logs() || !self.stored.has_catalog {
            None
        } else if self.is_only_member() {
            Some(Recovery::Alone)
        } else {
            Some(Recovery::Rejoin)
        }
    }

    /// Replaces the journal in one step, and then the damaged logs. Returns where the old ones are
    /// kept.
    pub(crate) fn apply(mut self, recovery: Option<Recovery>) -> anyhow::Result<PathBuf> {
        let records = match recovery {
            Some(Recovery::Alone) => self.stored.records_alone(&mut self.random)?,
            Some(Recovery::Rejoin) => self.stored.records_to_rejoin(&mut self.random),
            None => self.repair.records().to_vec(),
        };
        repair::apply_as_owner(&self.path, &self.repair, &records, &self.stored.catalog)
    }

    /// A start discards the messages that it does not find where the catalog says. So a journal
    /// that is damaged, or older than the logs, is made to agree with them.
    fn align_catalog_with_logs(
        &mut self,
        found: &BTreeMap<QueueRef, StoredQueue>,
    ) -> anyhow::Result<()> {
        let is_deleted = self.stored.deleted_queues();
        let catalog = &mut self.stored.catalog;
        let defs: BTreeMap<_, _> = catalog
            .all_queues()
            .map(|def| (def.queue.id, def.clone()))
            .collect();
        for (&queue, found) in found {
            match defs.get(&queue.id) {
                Some(def) if def.queue != queue => catalog.correct_log(def, queue)?,
                None if !is_deleted(queue.id) => {
                    let kind = match found.raft_log {
                        Some(_) => QueueKind::Quorum,
                        None => QueueKind::Classic,
                    };
                    catalog.declare_salvaged(queue, kind, self.stored.id)?;
                }
                Some(_) | None => {}
            }
        }
        Ok(())
    }

    /// Adds the rows of one log's queues, and stages the edits for its damaged replicas.
    fn examine_log(
        &mut self,
        log: LogId,
        found: &BTreeMap<QueueRef, StoredQueue>,
    ) -> anyhow::Result<()> {
        let mut raft_logs = self.repair.read(log, |id| id != owner_of(id))?;
        let nothing = StoredQueue::default();
        let all_queues = self.stored.catalog.all_queues();
        for def in all_queues.filter(|def| def.queue.log == log) {
            let is_placed_here = def.placement.nodes().contains(&self.stored.id);
            let is_here = is_placed_here || found.contains_key(&def.queue);
            // A start loads every replica's Raft log, even that of a transient delayed exchange.
            let is_replica = matches!(def.placement, Placement::Replicas { .. });
            let is_stored = def.settings.survives_restart || is_replica;
            if !is_stored || !is_here {
                continue;
            }

            let StoredQueue { messages, raft_log } = found.get(&def.queue).unwrap_or(&nothing);
            let raft_log_id = raft_log_queue_id(def.queue.id);
            let raft_records: Vec<_> = raft_logs
                .remove(&raft_log_id)
                .into_iter()
                .flatten()
                .collect();
            // The Raft log may add messages to those that are stored, and remove others.
            let replayed = salvage::replay(&messages.whole, &raft_records);
            let is_live = |seq: &_| !replayed.removed.contains(*seq);
            let whole_count = messages.whole.iter().filter(is_live).count() + replayed.added.len();
            let damaged = messages.lost.iter().filter(is_live);
            let lost_count = damaged
                .filter(|seq| !replayed.added.contains_key(seq))
                .count();
            let has_lost_raft_records = raft_log
                .as_ref()
                .is_some_and(|records| !records.lost.is_empty());
            let has_uncounted_loss = has_lost_raft_records || self.repair.has_gap(log);
            self.queues.push(QueueRow {
                def: def.clone(),
                counts: MessageCounts {
                    whole: whole_count as u64,
                    lost: lost_count as u64,
                },
                has_uncounted_loss,
            });

            // A replica that has lost anything cannot load its Raft log. So a repair stores what
            // the log amounts to as plain messages, and erases the log.
            let has_loss = has_uncounted_loss || !messages.lost.is_empty();
            if is_replica && has_loss {
                let store_as_plain_messages = QueueEdit {
                    removed: replayed.removed,
                    added: replayed.added,
                    delivery_states: replayed.delivery_states,
                    seq_offset: self.random.u64(SEQ_OFFSETS),
                };
                self.repair.edit(def.queue, store_as_plain_messages);
                let erase = QueueEdit {
                    removed: raft_records.iter().map(|&(seq, _)| seq).collect(),
                    ..QueueEdit::default()
                };
                let raft_log_ref = QueueRef {
                    log,
                    id: raft_log_id,
                };
                self.repair.edit(raft_log_ref, erase);
            }
        }
        Ok(())
    }
}

/// Pairs each queue's messages with its Raft log.
fn stored_queues(repair: &Repair) -> BTreeMap<QueueRef, StoredQueue> {
    let mut found = BTreeMap::<QueueRef, StoredQueue>::new();
    for (queue, messages) in repair.messages() {
        let id = owner_of(queue.id);
        let owner = found.entry(QueueRef { id, ..queue }).or_default();
        if id == queue.id {
            owner.messages = messages;
        } else {
            owner.raft_log = Some(messages);
        }
    }
    found
}
