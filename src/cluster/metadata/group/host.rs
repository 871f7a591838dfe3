//! Stores, sends and applies what the catalog's Raft group produces. Between one batch and the next
//! it publishes the catalog, and makes this node's proposals.

use super::peers::Peers;
use super::{MetadataMessage, MetadataRaft, Publication, Publications, RaftOutput, flush_leases};
use crate::base::SteadyTime;
use crate::catalog::{Command, MembershipCommand};
use crate::cluster::links::Incarnation;
use crate::cluster::metadata::lease::Leases;
use crate::cluster::metadata::proposer::Proposer;
use crate::cluster::metadata::reconciler::{self, Evictions};
use crate::cluster::metadata::{CatalogRaft, RaftStorage};
use crate::message::GroupMembers;
use crate::raft::{Entry, GroupHost, Message, MessageKind, Writes, Written};

/// The parts of a [`MetadataRaft`] that Raft's output changes, for the length of one `advance`.
struct CatalogHost<'a, O> {
    incarnation: Incarnation,
    peers: &'a Peers,
    proposer: &'a mut Proposer,
    evictions: &'a mut Evictions,
    leases: &'a mut Leases,
    publications: &'a mut Publications,
    is_journal_failing: &'a mut bool,
    now: SteadyTime,
    output: &'a mut O,
}

impl MetadataRaft {
    pub(super) fn advance_raft(
        &mut self,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) -> anyhow::Result<()> {
        self.raft.advance(&mut CatalogHost {
            incarnation: self.incarnation,
            peers: &self.peers,
            proposer: &mut self.proposer,
            evictions: &mut self.evictions,
            leases: &mut self.leases,
            publications: &mut self.publications,
            is_journal_failing: &mut self.is_journal_failing,
            now,
            output,
        })
    }
}

impl<O: RaftOutput> GroupHost<RaftStorage> for CatalogHost<'_, O> {
    fn write(&mut self, storage: &mut RaftStorage, writes: Writes) -> anyhow::Result<Written<()>> {
        // Every earlier batch is synced, so only this one can hold a term that is not.
        let is_term_synced = writes
            .hard_state
            .is_none_or(|hard_state| hard_state.term == storage.term());
        if let Some(snapshot) = &writes.snapshot {
            storage.install(snapshot)?;
        }
        for entry in writes.entries {
            storage.append(entry);
        }
        // The commit index goes last, so that it is never past the entries on disk.
        if let Some(hard_state) = writes.hard_state {
            storage.set_hard_state(hard_state);
        }
        Ok(Written {
            sync_point: (),
            is_term_synced,
        })
    }

    /// Blocks until the journal is synced.
    fn try_sync(&mut self, storage: &mut RaftStorage, (): ()) -> anyhow::Result<bool> {
        match storage.save() {
            Ok(()) => {
                *self.is_journal_failing = false;
                Ok(true)
            }
            Err(error) if error.is_fatal() => Err(error.into()),
            Err(error) => {
                if !*self.is_journal_failing {
                    tracing::error!(
                        %error,
                        "this node takes no part in changes until it can store them"
                    );
                }
                *self.is_journal_failing = true;
                Ok(false)
            }
        }
    }

    fn send(&mut self, raft: &mut CatalogRaft, message: Message) {
        let mut bytes = Vec::new();
        message.encode_into(&mut bytes);
        self.output
            .send(message.recipient(), &MetadataMessage::Raft(bytes));
        if message.kind() == MessageKind::Snapshot {
            raft.report_snapshot_sent(message.recipient());
        }
    }

    fn apply(
        &mut self,
        raft: &mut CatalogRaft,
        entry: &Entry,
        new_members: Option<GroupMembers>,
    ) -> anyhow::Result<()> {
        let state = &mut raft.log_mut().state;
        if let Some(members) = new_members {
            state.raft_members = members;
        } else if let Some(proposal) = entry.proposal()
            && let Some(own) = state.apply(proposal)?
        {
            self.proposer.handle_applied(own, entry.index, self.now);
        }
        state.applied = entry.position();
        Ok(())
    }

    fn between_batches(&mut self, raft: &mut CatalogRaft) -> anyhow::Result<()> {
        if self.publications.last_index < raft.log().state.applied.index {
            self.publish(raft.log_mut())?;
        }
        // A command that was never proposed is known not to have been applied, so it is kept back
        // while it could not commit.
        if self.can_commit(raft) {
            if raft.is_leader() {
                self.change_raft_members(raft);
                self.evict_dead_nodes(raft.term());
            }
            self.propose_commands(raft);
        }
        Ok(())
    }
}

impl<O: RaftOutput> CatalogHost<'_, O> {
    /// Shows the applied catalog to the shards, and only then tells the other nodes of it.
    fn publish(&mut self, storage: &mut RaftStorage) -> anyhow::Result<()> {
        let state = &mut storage.state;
        let index = state.applied.index;
        let changes = std::mem::take(&mut state.unpublished_changes);
        self.output.publish(&state.catalog, changes);
        self.publications.last_index = index;
        self.publications.unacknowledged.push_back(Publication {
            index,
            version: state.catalog.version(),
        });
        self.leases
            .set_applied(index, &state.raft_members, state.member_ids().collect());
        flush_leases(self.leases, self.output);

        let me = storage.identity().id;
        if let Some(expulsion) = storage.membership_view().expulsion(me, self.incarnation) {
            return Err(storage.record_expulsion(expulsion));
        }
        match storage.compact() {
            Ok(()) => {}
            Err(error) if error.is_fatal() => return Err(error.into()),
            Err(error) => tracing::warn!(%error, "cannot compact the catalog's journal"),
        }
        Ok(())
    }

    /// As far as this node can tell.
    fn can_commit(&self, raft: &CatalogRaft) -> bool {
        if raft.is_leader() {
            return self.peers.sees_quorum(&raft.log().state.raft_members);
        }
        raft.leader()
            .is_some_and(|leader| self.peers.is_linked(leader))
    }

    fn change_raft_members(&self, raft: &mut CatalogRaft) {
        // Raft's configuration takes effect when it is applied. Waiting until a majority has
        // applied the last step keeps any two quorums that can still act within one step.
        if !self.leases.is_membership_acknowledged() {
            return;
        }
        if let Some(change) = reconciler::next_change(raft, |node| self.peers.is_up(node)) {
            raft.propose_membership_change(&change);
        }
    }

    fn evict_dead_nodes(&mut self, term: u64) {
        while let Some(node) = self.evictions.take_due(term, self.now) {
            let eviction = Command::Membership(MembershipCommand::Evict(node));
            self.proposer.submit_unanswered(eviction, self.now);
        }
    }

    fn propose_commands(&mut self, raft: &mut CatalogRaft) {
        let origin = || self.peers.origin();
        if let Some(proposal) = self.proposer.poll(raft.term(), self.now, origin) {
            // If Raft drops the proposal, the proposer sends it again.
            _ = raft.propose(proposal);
        }
    }
}
