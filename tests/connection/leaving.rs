//! A client hangs up or closes while a request, a publish or a delivery of its own is waiting.

use lepus::base::Alarm;
use lepus::message::{Event, LARGE_MESSAGE_BYTES, QueueRequest, Reply, Settlement};
use lepus::net::Protocol;
use lepus::protocols::amqp091::codec::{FrameKind, Method, MethodId};

use crate::script::{CHANNEL_CLOSE, CONNECTION_CLOSE, Script, ack, get, requests_from};

const RELEASE: QueueRequest = QueueRequest::Release(Settlement::RequeuedAsFailed);

#[test]
fn hang_up_releases_consumers_at_once_while_a_get_waits() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.send(1, get("b", false));
    let getter = script.take_requests()[0].from;

    script.hang_up();
    let requests = script.take_requests();
    assert!(requests_from(&requests, consumer).contains(&RELEASE));
    assert_eq!(requests_from(&requests, getter), [RELEASE]);
    script.answer_releases(&requests);
    assert!(script.is_finished());
}

#[test]
fn acks_and_publishes_behind_a_get_that_is_never_answered_are_carried_out() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.deliver(consumer, "order");
    script.send(1, get("b", false));
    script.publish(1, "a", "result");
    script.send(1, ack(1));
    script.send(1, get("a", true));
    script.take_requests();

    script.hang_up();
    assert_eq!(
        requests_from(&script.take_requests(), consumer),
        [QueueRequest::RevokeCredit]
    );
    script.wait(2);
    let requests = script.take_requests();
    assert!(matches!(
        requests_from(&requests, consumer)[..],
        [
            QueueRequest::Settle {
                settlement: Settlement::Acked,
                ..
            },
            RELEASE
        ]
    ));
    assert!(
        !requests
            .iter()
            .any(|sent| matches!(sent.request, QueueRequest::Get { .. }))
    );
    assert_eq!(script.take_published_bodies(), ["result"]);
}

#[test]
fn ack_behind_a_publish_that_an_alarm_blocks_is_dropped_with_it() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.deliver(consumer, "order");
    script.context.alarm = Some(Alarm::Memory);
    script.publish(2, "b", "result");
    script.send(1, ack(1));

    script.hang_up();
    assert_eq!(
        requests_from(&script.take_requests(), consumer),
        [QueueRequest::RevokeCredit, RELEASE]
    );
    assert!(script.take_published().is_empty());
}

#[test]
fn input_that_waited_for_credit_is_carried_out_after_a_hang_up() {
    let mut script = Script::new();
    script.publish(1, "a", &"x".repeat(600 << 10));
    script.publish(1, "a", "last");
    let published = script.take_published();
    assert_eq!(published.len(), 1);

    script.hang_up();
    script.send_event(published[0].from, Event::Credit { bytes: 600 << 10 });
    assert_eq!(script.take_published_bodies(), ["last"]);
}

#[test]
fn connection_that_has_hung_up_ends_even_if_nothing_ever_answers() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.publish(1, "b", &"x".repeat(600 << 10));
    script.publish(1, "b", "never read");

    script.hang_up();
    script.wait(2);
    assert!(requests_from(&script.take_requests(), consumer).contains(&RELEASE));
    script.wait(13);
    assert!(script.is_finished());
}

#[test]
fn purge_of_a_client_that_has_gone_is_withdrawn() {
    let mut script = Script::new();
    script.send(
        1,
        Method::QueuePurge {
            queue: "a",
            nowait: false,
        },
    );
    let purger = script.take_requests()[0].from;

    script.hang_up();
    script.wait(2);
    let requests = script.take_requests();
    assert_eq!(
        requests_from(&requests, purger),
        [QueueRequest::Release(Settlement::Unsent)]
    );
    assert_eq!(requests[0].queue, script.queue("a"));
}

#[test]
fn close_is_answered_while_a_get_waits() {
    let cases = [
        (1, CHANNEL_CLOSE, MethodId::CHANNEL_CLOSE_OK),
        (0, CONNECTION_CLOSE, MethodId::CONNECTION_CLOSE_OK),
    ];
    for (channel, close, close_ok) in cases {
        let mut script = Script::new();
        let consumer = script.consume("a", true);
        script.send(1, get("b", false));
        script.send(channel, close);
        assert_eq!(
            requests_from(&script.take_requests(), consumer),
            [QueueRequest::RevokeCredit]
        );

        script.wait(2);
        let requests = script.take_requests();
        script.answer_releases(&requests);
        assert_eq!(script.take_methods(), [close_ok]);
    }
}

#[test]
fn no_ack_messages_that_were_never_written_in_full_go_back_to_their_queue() {
    let large = "x".repeat(2 * LARGE_MESSAGE_BYTES);
    let mut script = Script::new();
    let consumer = script.consume("a", true);
    let acking = script.consume("b", false);
    script.is_writable = false;
    script.deliver(consumer, "written");
    let first_bytes = script.connection.poll_transmit().len();
    script.deliver(consumer, "half written");
    script.deliver(acking, "still in its queue");
    script.deliver(consumer, &large);
    script.deliver(consumer, "unwritten");
    script.write(first_bytes + 20);

    script.hang_up();
    script.deliver(consumer, "on its way");
    let published = script.take_published();
    assert!(
        published
            .iter()
            .all(|message| message.queues == [script.queue("a")])
    );
    let bodies: Vec<_> = published.iter().map(|message| &message.body).collect();
    assert_eq!(bodies, ["half written", &large, "unwritten", "on its way"]);
}

#[test]
fn large_messages_keep_their_place_however_the_socket_cuts_the_output() {
    let large: String = (0..100_000).map(|number| number.to_string()).collect();
    for step_bytes in [1000, 4096, 200_000] {
        let mut script = Script::new();
        let consumer = script.consume("a", false);
        script.is_writable = false;
        let bodies = ["first", &large, &large, "between", &large, "last"];
        for body in bodies {
            script.deliver(consumer, body);
        }
        while !script.connection.poll_transmit().is_empty() {
            script.write(step_bytes);
        }
        let written = script.take_payloads(FrameKind::Body).concat();
        assert!(written == bodies.concat().as_bytes());
    }
}

#[test]
fn client_that_consumes_and_cancels_without_reading_is_no_longer_read() {
    let mut script = Script::new();
    script.is_writable = false;
    let body = "x".repeat(100_000);
    let mut round_count = 0;
    while script.connection.status().wants_input {
        round_count += 1;
        assert!(round_count < 20, "the output grows without bound");
        let consumer = script.consume_as("a", b"tag", false);
        script.deliver(consumer, &body);
        let cancel = Method::BasicCancel {
            consumer_tag: b"tag",
            nowait: true,
        };
        script.send(1, cancel);
        script.send_event(consumer, Event::Reply(Reply::Done));
        script.take_requests();
    }
    script.write(usize::MAX);
    assert!(script.connection.status().wants_input);
}
