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

pub struct QuorumQueue {
    initial: Vec<NodeId>,
    /// What is on the disk, until it has been read and this node is a member.
    unopened: Option<(Loader, Recovered)>,
    pub replica: Option<Box<Replica>>,
    pub leader: Option<Box<QuorumLeader>>,
    pub survey: Survey,
}

impl QuorumQueue {
    pub fn new(initial: Vec<NodeId>, loader: Loader, found: Recovered) -> Self {
        Self {
            initial,
            unopened: Some((loader, found)),
            replica: None,
            leader: None,
            survey: Survey::default(),
        }
    }

    /// Starts the replica, if there is to be one and its log has been read.
    pub fn open<D: Disk>(&mut self, def: &QueueDef, around: &mut ReplicaContext<D>) {
        let me = around.peers.me();
        let is_ready = |(loader, found): &mut (Loader, Recovered)| {
            let has_data = !loader.is_empty() || !found.messages.is_empty();
            (has_data || self.initial.contains(&me) || around.wanted.contains(&me))
                && loader.advance(around.store)
        };
        if let Some(found) = self.unopened.take_if(is_ready) {
            self.replica = Some(Replica::new(def.queue.id, found, &self.initial, around).into());
        }
    }

    pub fn handle_replica_message<D: Disk>(
        &mut self,
        from: NodeId,
        note: ReplicaMessage,
        payload: Bytes,
        around: &mut ReplicaContext<D>,
    ) {
        if let ReplicaMessage::Report = note {
            self.survey
                .handle_report(wire::decode(&payload), around.now.steady);
        } else if let Some(replica) = &mut self.replica {
            replica.handle_message(from, note, payload, around);
        }
    }

    pub fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(leader) = &mut self.leader {
            leader.handle_notice(notice, now);
        }
    }

    /// Passes the lead to `heir`. Without one, passes it to any other member if it is here.
    pub fn transfer_leadership<D: Disk>(
        &mut self,
        heir: Option<NodeId>,
        around: &mut ReplicaContext<D>,
    ) {
        let Some(replica) = &mut self.replica else {
            return;
        };
        match &mut self.leader {
            Some(leader) if replica.serving_term() == Some(leader.term) => {
                leader.propose(true, replica, around)
            }
            _ if heir.is_none() => return,
            _ => {}
        }
        replica.transfer_leadership(heir, around);
    }

    pub fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        sessions: &mut ProxySessions,
        around: &mut ReplicaContext<D>,
        services: &mut EffectContext<D>,
    ) {
        self.open(def, around);
        let Some(replica) = &mut self.replica else {
            return;
        };
        let mut arrivals = Vec::new();
        loop {
            replica.advance(&mut arrivals, around);
            if let Some(command) = replica.take_repair_command(def) {
                services.context.commands.push((None, command));
            }
            let term = replica.serving_term();
            if self.leader.as_ref().map(|leader| leader.term) != term {
                self.leader = term
                    .map(|term| QuorumLeader::new(term, def, replica.state(), around.now).into());
                sessions.close_all(around.peers);
                arrivals.clear();
            }
            let Some(leader) = &mut self.leader else {
                return;
            };
            arrivals
                .drain(..)
                .for_each(|arrival| leader.handle_applied(arrival, sessions, around.now));
            leader.advance(def, replica.state(), services);
            leader.drop_lost(def, replica.lost_messages(), around.now);
            leader.propose(false, replica, around);
            if !replica.has_work() {
                return;
            }
        }
    }

    pub fn check_invariants(&self) {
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

    pub fn next_timeout(&self) -> Deadline {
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
