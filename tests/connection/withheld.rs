//! Messages reach a connection while its node may have missed a revocation.

use lepus::message::{Event, QueueRequest, Reply, Settlement};
use lepus::protocols::amqp091::codec::{FrameKind, Method, MethodId};

use crate::revocation::revoke_read;
use crate::script::{CHANNEL_CLOSE, Script, ack, get};

/// Whether the script's one message has gone back to its queue, in the way that suits `no_ack`.
fn is_returned(script: &mut Script, no_ack: bool) -> bool {
    if no_ack {
        return script.take_published_bodies() == ["secret"];
    }
    script
        .take_requests()
        .iter()
        .any(|sent| match sent.request {
            QueueRequest::Settle { settlement, .. } => settlement == Settlement::Unsent,
            _ => false,
        })
}

#[test]
fn deliveries_wait_in_order_for_the_lease_while_acks_go_on() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.deliver(consumer, "first");
    script.set_lease(false);
    script.deliver(consumer, "second");
    script.send(1, ack(1));
    assert!(matches!(
        script.take_requests()[0].request,
        QueueRequest::Settle { .. }
    ));
    script.wait(60);
    assert_eq!(script.take_payloads(FrameKind::Body), [b"first"]);

    script.context.has_lease = true;
    script.deliver(consumer, "latest");
    assert_eq!(
        script.take_payloads(FrameKind::Body),
        [b"second", b"latest"]
    );
}

#[test]
fn revocation_that_comes_with_the_lease_returns_what_was_withheld() {
    for (no_ack, is_get) in [(false, false), (true, false), (false, true), (true, true)] {
        let mut script = Script::new();
        script.set_lease(false);
        if is_get {
            script.send(1, get("a", no_ack));
            let getter = script.take_requests()[0].from;
            script.answer_get(getter, "secret");
        } else {
            let consumer = script.consume("a", no_ack);
            script.deliver(consumer, "secret");
        }
        script.apply(revoke_read());
        script.set_lease(true);
        assert_eq!(script.take_methods(), [MethodId::CHANNEL_CLOSE]);
        assert!(is_returned(&mut script, no_ack));
    }
}

#[test]
fn cancel_returns_what_was_withheld() {
    for no_ack in [false, true] {
        let mut script = Script::new();
        let consumer = script.consume_as("a", b"tag", no_ack);
        script.set_lease(false);
        script.deliver(consumer, "secret");
        let cancel = Method::BasicCancel {
            consumer_tag: b"tag",
            nowait: false,
        };
        script.send(1, cancel);
        script.send_event(consumer, Event::Reply(Reply::Done));
        script.set_lease(true);
        assert_eq!(script.take_methods(), [MethodId::BASIC_CANCEL_OK]);
        assert!(is_returned(&mut script, no_ack));
    }
}

#[test]
fn get_waits_for_the_lease_and_fails_without_it() {
    for lease_returns in [true, false] {
        let mut script = Script::new();
        script.set_lease(false);
        script.send(1, get("a", false));
        let getter = script.take_requests()[0].from;
        script.answer_get(getter, "secret");
        script.wait(9);
        assert!(script.take_methods().is_empty());

        script.set_lease(lease_returns);
        script.wait(1);
        let expected = if lease_returns {
            MethodId::BASIC_GET_OK
        } else {
            MethodId::CONNECTION_CLOSE
        };
        assert_eq!(script.take_methods(), [expected]);
        assert_eq!(is_returned(&mut script, false), !lease_returns);
    }
}

#[test]
fn message_that_a_failover_has_requeued_is_not_also_sent_late() {
    let mut script = Script::new();
    let consumer = script.consume("a", false);
    script.set_lease(false);
    script.deliver(consumer, "order");
    script.send_event(consumer, Event::DeliveriesRequeued);
    script.set_lease(true);
    assert!(script.take_methods().is_empty());
}

#[test]
fn get_that_is_given_up_is_released_although_an_ack_behind_it_settles_the_last_message() {
    let mut script = Script::new();
    script.send(1, get("a", false));
    let getter = script.take_requests()[0].from;
    script.answer_get(getter, "first");
    script.send(1, get("a", false));
    script.send(1, ack(1));
    script.send(1, CHANNEL_CLOSE);
    script.wait(2);
    let requests = script.take_requests();
    assert!(
        requests
            .iter()
            .any(|sent| matches!(sent.request, QueueRequest::Release(_)))
    );
}
