//! One queue of a cluster, as one node has it: a relay to wherever it is served, and the relays' sessions if that is here.

use std::sync::Arc;

use bytes::Bytes;

use super::group::Group;
use super::leader::Offered;
use super::resident::Services;
use super::timers::TimerHandle;
use crate::catalog::{Placement, QueueDef};
use crate::cluster::queues::wire::{self, Ask, Note};
use crate::cluster::queues::{Joins, Network, Outlets, Relay, Sessions, Surroundings};
use crate::message::{Client, Deadline, Message, NodeId, Now, Op, Outbox};
use crate::runtime::disk::Disk;

pub struct Site {
    pub def: Arc<QueueDef>,
    /// `None` at a classic queue's home, where clients reach the queue as on a lone node.
    pub relay: Option<Relay>,
    pub sessions: Sessions,
    /// `None` for a classic queue.
    pub group: Option<Group>,
    pub is_touched: bool,
    pub timer: TimerHandle,
    /// What its replica held in memory at the last flush.
    pub held_bytes: usize,
}

impl Site {
    pub fn handle_parcel<D: Disk>(
        &mut self,
        from: NodeId,
        parcel: &Bytes,
        around: &mut Surroundings<D>,
        (outbox, joins): (&mut Outbox, &mut Joins),
    ) {
        self.group
            .iter_mut()
            .for_each(|group| group.open(&self.def, around));
        for (note, payload) in wire::frames(parcel) {
            match (note, &mut self.relay, &mut self.group) {
                (Note::Ask(session, ask), ..) => {
                    self.handle_ask((from, session), ask, payload, around.now, outbox)
                }
                (Note::Answer(session, answer), Some(relay), _) => {
                    let mut out = Outlets {
                        network: around.network,
                        outbox,
                        joins,
                        now: around.now.steady,
                    };
                    relay.handle_answer(
                        (from, session),
                        answer,
                        payload,
                        &self.def.meters,
                        &mut out,
                    );
                }
                (Note::Replica(generation, note), _, Some(group))
                    if generation == around.generation.number =>
                {
                    group.handle_note(from, note, parcel.slice_ref(payload), around);
                }
                _ => {}
            }
        }
    }

    pub fn handle_peer<D: Disk>(
        &mut self,
        (node, is_up): (NodeId, bool),
        around: &mut Surroundings<D>,
        (outbox, joins): (&mut Outbox, &mut Joins),
    ) {
        if !is_up && let Some(guest) = self.sessions.end(node) {
            self.serve(guest, Op::Leave, around.now, outbox);
        }
        if let Some(relay) = &mut self.relay {
            relay.handle_peer(
                node,
                is_up,
                &mut Outlets {
                    network: around.network,
                    outbox,
                    joins,
                    now: around.now.steady,
                },
            );
        }
        if let Some(replica) = self.group.as_mut().and_then(|group| group.replica.as_mut()) {
            replica.handle_peer(node, is_up, around);
        }
    }

    pub fn advance<D: Disk>(
        &mut self,
        around: &mut Surroundings<D>,
        joins: &mut Joins,
        services: &mut Services<D>,
    ) {
        let meters = &self.def.meters;
        let (outbox, now) = (&mut services.context.outbox, around.now.steady);
        if let (Placement::Home(home), Some(relay)) = (&self.def.placement, &mut self.relay) {
            relay.set_home(*home, now);
        }
        if let Some(relay) = &mut self.relay
            && relay.advance(&mut Outlets {
                network: around.network,
                outbox,
                joins,
                now,
            })
        {
            services.context.commands.push((None, self.def.deletion()));
        }
        if let Some(group) = &mut self.group {
            group.advance(&self.def, &mut self.sessions, around, services);
            meters.in_sync.set(
                group
                    .replica
                    .as_ref()
                    .map_or(0, |replica| replica.in_sync_count(around)) as u64,
            );
        }
        let server = if self.is_serving() {
            Some(around.network.me())
        } else {
            self.relay.as_ref().and_then(Relay::server)
        };
        // While a leader is in touch, its word counts. This node's own replica may be behind.
        if let Some(replica) = self.group.as_ref().and_then(|group| group.replica.as_ref())
            && server.is_none_or(|node| node == around.network.me())
            && !replica.members().voters.is_empty()
            && meters.members.load().as_deref() != Some(replica.members())
        {
            meters
                .members
                .store(Some(Arc::new(replica.members().clone())));
        }
        if let Some(group) = &mut self.group
            && let Some(command) = group.survey.advance(
                &self.def,
                server.is_some(),
                group.replica.as_deref(),
                around,
            )
        {
            services.context.commands.push((None, command));
        }
        meters.leader.set(server.map_or(0, |node| node.0));
        meters.online.set(
            around
                .wanted
                .iter()
                .filter(|&&node| around.network.reaches(node))
                .count() as u64,
        );
    }

    pub fn is_serving(&self) -> bool {
        match &self.group {
            Some(group) => group
                .leader
                .as_ref()
                .is_some_and(|leader| leader.is_ready()),
            None => self.relay.is_none(),
        }
    }

    pub fn next_timeout(&self, network: &Network) -> Deadline {
        let of_relay = self
            .relay
            .as_ref()
            .and_then(|relay| relay.next_timeout(network));
        let of_group = self.group.as_ref().map(Group::next_timeout);
        Deadline::steady(of_relay)
            .or(Deadline::steady(self.sessions.next_timeout()))
            .or(of_group.unwrap_or_default())
    }

    #[inline]
    fn handle_ask(
        &mut self,
        (node, session): (NodeId, u32),
        ask: Ask,
        message: &[u8],
        now: Now,
        outbox: &mut Outbox,
    ) {
        match ask {
            Ask::Open => {
                if let Some(guest) = self.sessions.knock(node, session) {
                    self.serve(guest, Op::Leave, now, outbox);
                }
            }
            Ask::Received { count } => self.sessions.handle_received(node, session, count),
            Ask::Op { handle, op } => {
                let Some(guest) = self.sessions.guest(node, session, handle) else {
                    return;
                };
                if matches!(op, Op::Delete { .. }) {
                    self.sessions.expect_deletion(node, now.steady);
                }
                self.serve(guest, op, now, outbox);
            }
            Ask::Publish {
                number,
                open_count,
                meta,
            } => {
                let Some(guest) = self.sessions.guest(node, session, 0) else {
                    return;
                };
                match &mut self.group {
                    Some(Group {
                        replica: Some(replica),
                        leader: Some(leader),
                        ..
                    }) => match replica.contents().verdict(node, number) {
                        Some(accepted) => self.sessions.confirm(node, number, accepted),
                        None => leader.publish(
                            Offered {
                                node,
                                number,
                                open_count,
                                meta,
                                message,
                            },
                            &self.def,
                            now,
                        ),
                    },
                    Some(_) => {}
                    None => {
                        _ = outbox.publish(
                            guest,
                            &Message::read(message),
                            meta,
                            &[self.def.queue],
                            number,
                        )
                    }
                }
            }
        }
    }

    #[inline]
    fn serve(&mut self, guest: Client, op: Op, now: Now, outbox: &mut Outbox) {
        match &mut self.group {
            Some(group) => group
                .leader
                .iter_mut()
                .for_each(|leader| leader.handle_op(guest, op, now)),
            None => outbox.ask(guest, self.def.queue, op),
        }
    }
}
