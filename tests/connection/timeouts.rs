//! The time limits on the handshake and on acknowledging a delivery, at their default settings.

use lepus::message::{QueueRequest, Settlement};
use lepus::net::Protocol;
use lepus::protocols::amqp091::codec::{Method, MethodId, PROTOCOL_HEADER, ReplyCode};

use crate::script::{ClientOptions, Script, ack, get, requests_from};

const HANDSHAKE_SECONDS: u64 = 10;
const CONSUMER_SECONDS: u64 = 1800;
const REQUEUE: QueueRequest = QueueRequest::Release(Settlement::RequeuedAsFailed);

fn with_cancel_notify() -> Script {
    Script::open(ClientOptions {
        consumer_cancel_notify: true,
        ..ClientOptions::default()
    })
}

#[test]
fn client_that_never_names_its_protocol_is_dropped_without_a_frame() {
    for sent_bytes in [0, 4] {
        let mut script = Script::connect();
        script.feed(&PROTOCOL_HEADER[..sent_bytes]);
        script.wait(HANDSHAKE_SECONDS - 1);
        assert!(!script.is_finished());
        script.wait(1);
        assert!(script.is_finished());
        assert_eq!(script.take_methods(), []);
    }
}

#[test]
fn unfinished_handshake_is_closed_in_time_whatever_the_client_sends_meanwhile() {
    let mut script = Script::connect();
    script.feed(PROTOCOL_HEADER);
    script.wait(HANDSHAKE_SECONDS - 1);
    script.send_heartbeat();
    assert_eq!(script.take_methods(), [MethodId::CONNECTION_START]);

    script.wait(1);
    assert_eq!(script.take_closes(), [(0, ReplyCode::ConnectionForced)]);
    assert!(script.is_finished());
}

#[test]
fn overdue_consumer_is_cancelled_and_its_channel_goes_on() {
    let mut script = with_cancel_notify();
    let overdue = script.consume("a", false);
    let other = script.consume("b", false);
    script.deliver(overdue, "order");
    script.wait(CONSUMER_SECONDS - 1);
    assert_eq!(script.take_methods(), [MethodId::BASIC_DELIVER]);

    script.wait(2);
    let requests = script.take_requests();
    assert!(requests_from(&requests, overdue).contains(&REQUEUE));
    assert_eq!(requests_from(&requests, other), []);
    script.answer_releases(&requests);
    assert_eq!(script.take_methods(), [MethodId::BASIC_CANCEL]);

    // The late ack is no error.
    script.send(1, ack(1));
    script.deliver(other, "next");
    assert_eq!(script.take_methods(), [MethodId::BASIC_DELIVER]);
}

#[test]
fn overdue_delivery_closes_the_channel_where_a_cancel_cannot_do() {
    let mut without_capability = Script::new();
    let consumer = without_capability.consume("a", false);
    without_capability.deliver(consumer, "order");

    let mut in_transaction = with_cancel_notify();
    in_transaction.send(1, Method::TxSelect);
    let consumer = in_transaction.consume("a", false);
    in_transaction.deliver(consumer, "order");

    let mut after_get = with_cancel_notify();
    after_get.send(1, get("a", false));
    let getter = after_get.take_requests()[0].from;
    after_get.answer_get(getter, "order");

    for mut script in [without_capability, in_transaction, after_get] {
        script.wait(CONSUMER_SECONDS - 1);
        assert_eq!(script.take_closes(), []);
        script.wait(2);
        assert_eq!(script.take_closes(), [(1, ReplyCode::PreconditionFailed)]);
        let requests = script.take_requests();
        assert!(requests.iter().any(|sent| sent.request == REQUEUE));
    }
}

#[test]
fn consumer_timeout_counts_from_the_oldest_unacked_delivery() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.deliver(consumer, "first");
    script.wait(100);
    script.deliver(consumer, "second");
    script.send(1, ack(1));
    script.wait(CONSUMER_SECONDS - 1);
    assert_eq!(script.take_closes(), []);
    script.wait(2);
    assert_eq!(script.take_closes(), [(1, ReplyCode::PreconditionFailed)]);
}

#[test]
fn no_ack_consumer_never_times_out() {
    let mut script = Script::new();
    let consumer = script.consume("a", true);
    script.deliver(consumer, "order");
    script.wait(2 * CONSUMER_SECONDS);
    assert_eq!(script.take_methods(), [MethodId::BASIC_DELIVER]);
    assert!(script.connection.status().wants_input);
}
