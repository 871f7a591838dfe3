//! A purge on its way to a quorum queue whose leader changes. The test plays the leaders.

use lepus::base::{ClientAddress, ConnectionId, NodeId, QueueId, ShardId, SteadyTime};
use lepus::message::{Event, Outbox, QueueMetrics, QueueRequest, Refusal, Reply, Settlement};
use lepus::queues::PeerOutbox;
use lepus::queues::proxy::{
    ProxyContext, ProxyTarget, PublishesAwaitingProxies, QueueProxy, SessionId,
};
use lepus::queues::wire::{self, PeerMessage, ProxyRequest, ProxyResponse};

const LEADER: NodeId = NodeId(2);
const CLIENT: ConnectionId = ConnectionId {
    shard: ShardId(0),
    serial: 1,
};
/// The first client that a proxy sees gets this handle.
const HANDLE: u32 = 1;

struct Rig {
    proxy: QueueProxy,
    peers: PeerOutbox,
    outbox: Outbox,
    session: u32,
}

impl Rig {
    /// A proxy with a session, whose client has just asked for a purge.
    fn purging() -> Self {
        let mut rig = Self {
            proxy: QueueProxy::new(QueueId(1), ProxyTarget::Leader, 1, SteadyTime(0)),
            peers: PeerOutbox::new(NodeId(1)),
            outbox: Outbox::default(),
            session: 0,
        };
        rig.peers.set_reachable(LEADER, true);
        rig.respond(ProxyResponse::Opened);
        rig.send_request(QueueRequest::Purge);
        rig
    }

    fn send_request(&mut self, request: QueueRequest) {
        self.proxy
            .handle_request(ClientAddress::from(CLIENT), request, &mut self.peers);
    }

    fn respond(&mut self, response: ProxyResponse) {
        let mut context = ProxyContext {
            peers: &mut self.peers,
            outbox: &mut self.outbox,
            awaiting_proxies: &mut PublishesAwaitingProxies::default(),
            now: SteadyTime(0),
        };
        let metrics = QueueMetrics::default();
        self.proxy.handle_response(
            SessionId {
                node: LEADER,
                number: self.session,
            },
            response,
            &[],
            &metrics,
            &mut context,
        );
    }

    fn reply(&mut self, reply: Reply) {
        self.respond(ProxyResponse::Event {
            handle: HANDLE,
            event: Event::Reply(reply),
        });
    }

    fn change_leader(&mut self) {
        self.respond(ProxyResponse::Closed);
        self.session += 1;
        self.respond(ProxyResponse::Opened);
    }

    fn take_sent(&mut self) -> Vec<QueueRequest> {
        let mut requests = Vec::new();
        for (_, batch) in self.peers.take_batches() {
            for (message, _) in wire::peer_messages(batch.bytes) {
                if let PeerMessage::ProxyRequest(_, ProxyRequest::Request { request, .. }) = message
                {
                    requests.push(request);
                }
            }
        }
        requests
    }

    fn take_events(&mut self) -> Vec<Event> {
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
    assert_eq!(rig.take_events(), [Event::Reply(Reply::Removed(3))]);
}

#[test]
fn purge_that_a_lost_leader_may_have_carried_out_is_not_repeated() {
    let mut rig = Rig::purging();
    rig.reply(Reply::Done);
    rig.take_sent();
    rig.change_leader();
    assert_eq!(rig.take_sent(), []);
    assert_eq!(
        rig.take_events(),
        [Event::Reply(Reply::Refused(Refusal::Interrupted))]
    );
}

#[test]
fn purge_that_is_withdrawn_before_the_majority_answers_is_never_sent() {
    let mut rig = Rig::purging();
    rig.send_request(QueueRequest::Release(Settlement::Released));
    rig.reply(Reply::Done);
    assert!(!rig.take_sent().contains(&QueueRequest::Purge));
    assert_eq!(
        rig.take_events(),
        [Event::Reply(Reply::Refused(Refusal::NoMajority))]
    );
}
