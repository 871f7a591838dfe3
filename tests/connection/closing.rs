//! The close handshake, started by the client, by the broker, or by both at once.

use lepus::message::QueueRequest;
use lepus::net::CloseReason;
use lepus::protocols::amqp091::codec::{Method, MethodId, ReplyCode};

use crate::script::{CHANNEL_CLOSE, CONNECTION_CLOSE, Script, ack, requests_from};

const CLOSE_SECONDS: u64 = 5;
const BY_OPERATOR: CloseReason = CloseReason::Forced("closed by an operator");

fn closed_by_broker() -> Script {
    let mut script = Script::new();
    script.close(BY_OPERATOR);
    assert_eq!(script.take_methods(), [MethodId::CONNECTION_CLOSE]);
    script
}

#[test]
fn close_ok_is_sent_only_once_the_queues_have_their_messages_back() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.deliver(consumer, "order");
    script.send(0, CONNECTION_CLOSE);
    assert_eq!(script.take_methods(), [MethodId::BASIC_DELIVER]);

    let requests = script.take_requests();
    script.answer_releases(&requests);
    assert_eq!(script.take_methods(), [MethodId::CONNECTION_CLOSE_OK]);
}

#[test]
fn after_close_ok_the_client_is_left_to_hang_up_for_a_while() {
    for hangs_up in [true, false] {
        let mut script = Script::new();
        script.send(0, CONNECTION_CLOSE);
        assert_eq!(script.take_methods(), [MethodId::CONNECTION_CLOSE_OK]);
        script.wait(CLOSE_SECONDS - 1);
        assert!(!script.is_finished());

        if hangs_up {
            script.hang_up();
        } else {
            script.wait(1);
        }
        assert!(script.is_finished());
    }
}

#[test]
fn close_by_the_broker_gives_its_reason_and_releases_consumers_at_once() {
    let cases = [
        (BY_OPERATOR, ReplyCode::ConnectionForced),
        (CloseReason::Evicted("too large"), ReplyCode::ResourceError),
    ];
    for (reason, code) in cases {
        let mut script = Script::new();
        let consumer = script.consume("a", false);
        script.close(reason);
        assert_eq!(script.take_closes(), [(0, code)]);
        let requests = requests_from(&script.take_requests(), consumer);
        assert!(matches!(requests[..], [.., QueueRequest::Release(_)]));
        assert!(!script.is_finished());

        script.send(0, Method::ConnectionCloseOk);
        assert!(script.is_finished());
    }
}

#[test]
fn closing_connection_ignores_other_frames_and_a_second_close() {
    let mut script = closed_by_broker();
    script.publish(1, "a", "too late");
    script.send(3, Method::ChannelOpen);
    script.feed(b"not a frame");
    script.close(BY_OPERATOR);
    assert_eq!(script.take_methods(), []);
    assert!(script.take_published().is_empty());

    script.send(0, Method::ConnectionCloseOk);
    assert!(script.is_finished());
}

#[test]
fn client_that_never_sends_close_ok_is_dropped_although_it_sends_heartbeats() {
    let mut script = closed_by_broker();
    script.wait(CLOSE_SECONDS - 1);
    script.send_heartbeat();
    assert!(!script.is_finished());
    script.wait(1);
    assert!(script.is_finished());
}

#[test]
fn output_that_a_closing_client_never_reads_is_dropped_and_its_no_ack_messages_requeued() {
    let mut script = Script::new();
    let consumer = script.consume("a", true);
    script.is_writable = false;
    script.deliver(consumer, "order");
    script.close(BY_OPERATOR);
    script.wait(CLOSE_SECONDS - 1);
    assert!(script.take_published().is_empty());

    script.wait(1);
    assert!(script.is_finished());
    assert_eq!(script.take_published_bodies(), ["order"]);
}

#[test]
fn connection_close_that_crosses_the_brokers_is_answered() {
    let mut script = closed_by_broker();
    script.send(0, CONNECTION_CLOSE);
    assert_eq!(script.take_methods(), [MethodId::CONNECTION_CLOSE_OK]);
    assert!(script.is_finished());
}

#[test]
fn channel_close_that_crosses_the_brokers_is_answered_and_the_number_can_be_used_again() {
    let mut script = Script::new();
    script.send(1, ack(99));
    assert_eq!(script.take_closes(), [(1, ReplyCode::PreconditionFailed)]);

    script.send(1, CHANNEL_CLOSE);
    assert_eq!(script.take_methods(), [MethodId::CHANNEL_CLOSE_OK]);
    script.send(1, Method::ChannelCloseOk);
    script.send(1, Method::ChannelOpen);
    assert_eq!(script.take_methods(), [MethodId::CHANNEL_OPEN_OK]);
}
