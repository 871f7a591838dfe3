//! A node's share of one quorum queue: its replica, if it has one, and the queue itself while that replica leads.

use std::sync::Arc;

use bytes::Bytes;

use super::leader::QuorumLeader;
use super::{Loader, Replica, ReplicaContext, Survey};
use crate::base::{Deadline, NodeId, Now};
use crate::catalog::QueueDef;
use crate::queues::classic::EffectContext;
use crate::queues::dead_letter::Notice;
use crate::queues::proxy::ProxySessions;
use crate::queues::wire::{self, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::Recovered;

pub(crate) struct QuorumQueue {
    initial: Vec<NodeId>,
    /// What is on the disk, until it has been read and this node is a member.
    unopened: Option<(Loader, Recovered)>,
    pub(crate) replica: Option<Box<Replica>>,
    pub(crate) leader: Option<Box<QuorumLeader>>,
    pub(crate) survey: Survey,
}

impl QuorumQueue {
    pub(crate) fn new(initial: Vec<NodeId>, loader: Loader, found: Recovered) -> Self {
        Self {
            initial,
            unopened: Some((loader, found)),
            replica: None,
            leader: None,
            survey: Survey::default(),
        }
    }

    /// Starts the replica, if there is to be one and its log has been read.
    pub(crate) fn open<D: Disk>(&mut self, def: &QueueDef, cx: &mut ReplicaContext<D>) {
        let me = cx.peers.me();
        let is_ready = |(loader, found): &mut (Loader, Recovered)| {
            let has_data = !loader.is_empty() || !found.messages.is_empty();
            (has_data || self.initial.contains(&me) || cx.wanted.contains(&me))
                && loader.advance(cx.store)
        };
        if let Some(found) = self.unopened.take_if(is_ready) {
            self.replica = Some(Replica::new(def.queue.id, found, &self.initial, cx).into());
        }
    }

    pub(crate) fn handle_replica_message<D: Disk>(
        &mut self,
        from: NodeId,
        note: ReplicaMessage,
        payload: Bytes,
        cx: &mut ReplicaContext<D>,
    ) {
        if let ReplicaMessage::Report = note {
            self.survey
                .handle_report(wire::decode(&payload), cx.now.steady);
        } else if let Some(replica) = &mut self.replica {
            replica.handle_message(from, note, payload, cx);
        }
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(leader) = &mut self.leader {
            leader.handle_notice(notice, now);
        }
    }

    /// Passes the lead to `heir`. Without one, passes it to any other member if it is here.
    pub(crate) fn transfer_leadership<D: Disk>(
        &mut self,
        transferee: Option<NodeId>,
        cx: &mut ReplicaContext<D>,
    ) {
        let Some(replica) = &mut self.replica else {
            return;
        };
        match &mut self.leader {
            Some(leader) if replica.serving_term() == Some(leader.term) => {
                leader.propose(true, replica, cx)
            }
            _ if transferee.is_none() => return,
            _ => {}
        }
        replica.transfer_leadership(transferee, cx);
    }

    pub(crate) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        sessions: &mut ProxySessions,
        cx: &mut ReplicaContext<D>,
        services: &mut EffectContext<D>,
    ) {
        self.open(def, cx);
        let Some(replica) = &mut self.replica else {
            return;
        };
        let mut applied_entries = Vec::new();
        loop {
            replica.advance(&mut applied_entries, cx);
            if let Some(command) = replica.take_repair_command(def) {
                services.context.submit(command);
            }
            let term = replica.serving_term();
            if self.leader.as_ref().map(|leader| leader.term) != term {
                self.leader =
                    term.map(|term| QuorumLeader::new(term, def, replica.state(), cx.now).into());
                sessions.close_all(cx.peers);
                applied_entries.clear();
            }
            let Some(leader) = &mut self.leader else {
                return;
            };
            applied_entries
                .drain(..)
                .for_each(|applied| leader.handle_applied(applied, sessions, cx.now));
            leader.advance(def, replica.state(), services);
            leader.drop_lost(def, replica.lost_messages(), cx.now);
            leader.propose(false, replica, cx);
            if !replica.has_work() {
                return;
            }
        }
    }

    pub(crate) fn check_invariants(&self) {
        if let Some(replica) = &self.replica {
            replica.check_invariants();
        }
        if let Some(leader) = &self.leader {
            leader.queue.check_invariants();
            let term = self
                .replica
                .as_ref()
                .and_then(|replica| replica.serving_term());
            assert_eq!(
                term,
                Some(leader.term),
                "a queue is served without the lead"
            );
        }
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        let of_replica = self
            .replica
            .as_ref()
            .and_then(|replica| replica.next_timeout());
        let of_queue = self
            .leader
            .as_ref()
            .map(|leader| leader.queue.next_timeout());
        Deadline::steady(of_replica)
            .or(Deadline::steady(self.survey.next_timeout()))
            .or(of_queue.unwrap_or_default())
    }
}
