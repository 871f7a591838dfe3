//! A message reaches a connection before the news that its user has lost access.

use lepus::catalog::Command;
use lepus::protocols::amqp091::codec::MethodId;

use crate::script::{Script, get};

pub fn revoke_read() -> Command {
    Command::SetPermissions {
        vhost: "/".into(),
        user: "guest".into(),
        configure: ".*".into(),
        write: ".*".into(),
        read: "^$".into(),
    }
}

fn revocations() -> [(Command, MethodId); 2] {
    let delete_user = Command::DeleteUser {
        name: "guest".into(),
    };
    [
        (revoke_read(), MethodId::CHANNEL_CLOSE),
        (delete_user, MethodId::CONNECTION_CLOSE),
    ]
}

/// A queue keeps a message until it is acked, so only a no-ack message is published to it again.
fn expected_requeues(no_ack: bool) -> &'static [&'static str] {
    if no_ack { &["secret"] } else { &[] }
}

#[test]
fn delivery_after_a_revocation_is_withheld_and_requeued() {
    for no_ack in [false, true] {
        for (revocation, close) in revocations() {
            let mut script = Script::new();
            let consumer = script.consume("a", no_ack);
            script.apply(revocation);
            script.deliver(consumer, "secret");
            assert_eq!(script.take_methods(), [close]);
            assert_eq!(script.take_published_bodies(), expected_requeues(no_ack));
        }
    }
}

#[test]
fn no_delivery_of_a_batch_gets_past_a_revocation() {
    for (revocation, close) in revocations() {
        let mut script = Script::new();
        let consumer = script.consume("a", true);
        script.apply(revocation);
        script.deliver_batch(consumer, &["first", "second"]);
        assert_eq!(script.take_methods(), [close]);
        assert_eq!(script.take_published_bodies(), ["first", "second"]);
    }
}

#[test]
fn answer_to_a_get_after_a_revocation_is_withheld_and_requeued() {
    for no_ack in [false, true] {
        for (revocation, close) in revocations() {
            let mut script = Script::new();
            script.send(1, get("a", no_ack));
            let getter = script.take_requests()[0].from;
            script.apply(revocation);
            script.answer_get(getter, "secret");
            assert_eq!(script.take_methods(), [close]);
            assert_eq!(script.take_published_bodies(), expected_requeues(no_ack));
        }
    }
}
