//! A purge on its way to a quorum queue whose leader changes. The test plays the leaders.

use lepus::base::{ConnectionId, ConsumerAddress, NodeId, QueueId, ShardId, SteadyTime};
use lepus::message::{Event, Outbox, QueueMetrics, QueueRequest, Refusal, Reply, Settlement};
use lepus::queues::PeerOutbox;
use lepus::queues::proxy::{PendingPublishes, ProxyContext, ProxyTarget, QueueProxy, SessionId};
use lepus::queues::wire::{self, PeerMessage, ProxyRequest, ProxyResponse};

const LEADER: NodeId = NodeId(2);
const CLIENT: ConnectionId = ConnectionId {
    shard: ShardId(0),
    serial: 1,
};
/// The first client that a relay sees gets this handle.
const HANDLE: u32 = 1;

struct Rig {
    relay: QueueProxy,
    network: PeerOutbox,
    outbox: Outbox,
    session: u32,
}

impl Rig {
    /// A relay with a session, whose client has just asked for a purge.
    fn purging() -> Self {
        let mut rig = Self {
            relay: QueueProxy::new(QueueId(1), ProxyTarget::Leader, 1, SteadyTime(0)),
            network: PeerOutbox::new(NodeId(1)),
            outbox: Outbox::default(),
            session: 0,
        };
        rig.network.set_reachable(LEADER, true);
        rig.answer(ProxyResponse::Opened);
        rig.ask(QueueRequest::Purge);
        rig
    }

    fn ask(&mut self, op: QueueRequest) {
        self.relay
            .handle_request(ConsumerAddress::from(CLIENT), op, &mut self.network);
    }

    fn answer(&mut self, answer: ProxyResponse) {
        let mut out = ProxyContext {
            peers: &mut self.network,
            outbox: &mut self.outbox,
            pending_publishes: &mut PendingPublishes::default(),
            now: SteadyTime(0),
        };
        let metrics = QueueMetrics::default();
        self.relay.handle_response(
            SessionId {
                node: LEADER,
                number: self.session,
            },
            answer,
            &[],
            &metrics,
            &mut out,
        );
    }

    fn reply(&mut self, reply: Reply) {
        self.answer(ProxyResponse::Event {
            handle: HANDLE,
            event: Event::Reply(reply),
        });
    }

    fn change_leader(&mut self) {
        self.answer(ProxyResponse::Closed);
        self.session += 1;
        self.answer(ProxyResponse::Opened);
    }

    fn take_sent(&mut self) -> Vec<QueueRequest> {
        let mut ops = Vec::new();
        for (_, batch) in self.network.take_batches() {
            for (note, _) in wire::frames(&batch.bytes) {
                if let PeerMessage::ProxyRequest(_, ProxyRequest::Request { request, .. }) = note {
                    ops.push(request);
                }
            }
        }
        ops
    }

    fn take_told(&mut self) -> Vec<Event> {
        let Some((_, events)) = self.outbox.take_events().next() else {
            return Vec::new();
        };
        events.iter().map(|(_, event, _)| event).collect()
    }
}

#[test]
fn purge_goes_only_to_a_leader_that_has_just_shown_its_majority() {
    let mut rig = Rig::purging();
    rig.change_leader();
    assert_eq!(rig.take_sent(), [QueueRequest::Sync, QueueRequest::Sync]);
    rig.reply(Reply::Done);
    assert_eq!(rig.take_sent(), [QueueRequest::Purge]);
    rig.reply(Reply::Removed(3));
    assert_eq!(rig.take_told(), [Event::Reply(Reply::Removed(3))]);
}

#[test]
fn purge_that_a_lost_leader_may_have_carried_out_is_not_repeated() {
    let mut rig = Rig::purging();
    rig.reply(Reply::Done);
    rig.take_sent();
    rig.change_leader();
    assert_eq!(rig.take_sent(), []);
    assert_eq!(
        rig.take_told(),
        [Event::Reply(Reply::Refused(Refusal::Interrupted))]
    );
}

#[test]
fn purge_that_is_withdrawn_before_the_majority_answers_is_never_sent() {
    let mut rig = Rig::purging();
    rig.ask(QueueRequest::Release(Settlement::Released));
    rig.reply(Reply::Done);
    assert!(!rig.take_sent().contains(&QueueRequest::Purge));
    assert_eq!(
        rig.take_told(),
        [Event::Reply(Reply::Refused(Refusal::NoMajority))]
    );
}
