//! What a connection does while its node's definitions may be out of date.

use lepus::catalog::Command;
use lepus::message::{Event, QueueRequest, Table};
use lepus::net::Protocol;
use lepus::protocols::amqp091::codec::{Method, MethodId};

use crate::script::{Script, ack, get};

const TIMEOUT_SECONDS: u64 = 10;

fn confirming_without_lease() -> Script {
    let mut script = Script::new();
    script.send(1, Method::ConfirmSelect { nowait: true });
    script.set_lease(false);
    script
}

#[test]
fn publishes_wait_in_order_and_are_routed_by_the_definitions_that_come_with_the_lease() {
    let mut script = confirming_without_lease();
    script.publish(1, "new", "first");
    script.publish(1, "a", "second");
    script.wait(TIMEOUT_SECONDS - 1);
    assert!(script.take_methods().is_empty() && script.take_published().is_empty());

    script.declare("new", "classic");
    script.context.has_lease = true;
    script.publish(1, "a", "third");
    let published = script.take_published();
    assert_eq!(published[0].queues, [script.queue("new")]);
    let bodies: Vec<_> = published.iter().map(|message| &message.body).collect();
    assert_eq!(bodies, ["first", "second", "third"]);
}

#[test]
fn publishes_are_nacked_and_never_returned_if_the_lease_stays_away() {
    let mut script = confirming_without_lease();
    script.publish(1, "unknown", "first");
    script.wait(TIMEOUT_SECONDS);
    assert_eq!(script.take_methods(), [MethodId::BASIC_NACK]);
    script.publish(1, "a", "second");
    assert_eq!(script.take_methods(), [MethodId::BASIC_NACK]);

    script.set_lease(true);
    script.set_lease(false);
    script.publish(1, "a", "third");
    assert!(script.take_methods().is_empty() && script.take_published().is_empty());
}

#[test]
fn waiting_publishes_let_acks_pass_and_are_bounded_by_credit() {
    let mut script = Script::new();
    script.send(1, Method::ConfirmSelect { nowait: true });
    let consumer = script.consume("a", false);
    script.deliver(consumer, "order");
    script.set_lease(false);
    script.publish(1, "b", "result");
    script.send(1, ack(1));
    assert!(matches!(
        script.take_requests()[0].request,
        QueueRequest::Settle { .. }
    ));

    script.publish(1, "b", &"x".repeat(512 << 10));
    assert!(!script.connection.status().wants_input);
    script.wait(TIMEOUT_SECONDS);
    assert!(script.connection.status().wants_input);
}

#[test]
fn commit_waits_for_the_lease_and_fails_without_it() {
    for lease_returns in [true, false] {
        let mut script = Script::new();
        script.send(1, Method::TxSelect);
        script.set_lease(false);
        script.publish(1, "a", "order");
        script.send(1, Method::TxCommit);
        assert_eq!(script.take_methods(), [MethodId::TX_SELECT_OK]);
        assert!(script.take_published().is_empty());

        script.set_lease(lease_returns);
        script.wait(TIMEOUT_SECONDS);
        assert_eq!(script.take_published().len(), usize::from(lease_returns));
        assert_eq!(
            script.take_methods() == [MethodId::CONNECTION_CLOSE],
            !lease_returns
        );
    }
}

#[test]
fn publishes_without_confirms_take_the_last_known_route_in_the_end() {
    let mut script = Script::new();
    script.set_lease(false);
    script.publish(1, "unknown", "first");
    script.publish(1, "a", "second");
    assert!(script.take_published().is_empty());
    script.wait(TIMEOUT_SECONDS);
    assert_eq!(script.take_published_bodies(), ["second"]);
    assert_eq!(script.take_methods(), [MethodId::CONNECTION_CLOSE]);
}

#[test]
fn named_quorum_queue_confirms_without_a_lease_unless_it_has_been_replaced() {
    for (is_replaced, expected) in [(false, MethodId::BASIC_ACK), (true, MethodId::BASIC_NACK)] {
        let mut script = confirming_without_lease();
        script.declare("q", "quorum");
        script.publish(1, "q", "order");
        let publisher = script.take_published()[0].from;
        if is_replaced {
            let id = script.queue("q");
            script.apply(Command::DeleteQueue {
                vhost: "/".into(),
                name: "q".into(),
                id,
            });
            script.declare("q", "quorum");
        }
        script.send_event(
            publisher,
            Event::Confirmed {
                first: 1,
                count: 1,
                accepted: true,
            },
        );
        assert_eq!(script.take_methods(), [expected]);
    }
}

#[test]
fn no_method_is_answered_from_definitions_that_may_be_stale() {
    let table = Table::default().encoded();
    let arguments = table.view();
    let methods = [
        Method::QueueDelete {
            queue: "unknown",
            if_unused: false,
            if_empty: false,
            nowait: false,
        },
        Method::QueueDeclare {
            queue: "unknown",
            passive: true,
            durable: true,
            exclusive: false,
            auto_delete: false,
            nowait: false,
            arguments,
        },
        Method::ExchangeDeclare {
            exchange: "amq.direct",
            kind: "direct",
            passive: false,
            durable: true,
            auto_delete: false,
            internal: false,
            nowait: false,
            arguments,
        },
        get("unknown", false),
    ];
    for method in methods {
        for lease_returns in [true, false] {
            let mut script = Script::new();
            script.set_lease(false);
            script.send(1, method);
            script.send(2, Method::TxSelect);
            script.wait(TIMEOUT_SECONDS - 1);
            assert_eq!(
                script.take_methods(),
                [MethodId::TX_SELECT_OK],
                "{method:?}"
            );

            script.set_lease(lease_returns);
            script.wait(1);
            let answers = script.take_methods();
            assert_eq!(answers.len(), 1, "{method:?}");
            assert_eq!(
                answers[0] == MethodId::CONNECTION_CLOSE,
                !lease_returns,
                "{method:?}"
            );
        }
    }
}
