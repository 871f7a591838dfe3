//! What a connection does with a publish or an ack that is too much work for one turn.

use lepus::catalog::{Binding, Command, Destination};
use lepus::message::{QueueRequest, Table};
use lepus::net::{CloseReason, Protocol};
use lepus::protocols::amqp091::codec::{Method, MethodId, write_content};

use crate::script::{CHANNEL_CLOSE, Script, SentRequest, get};

/// A key of many words is expensive to match, and reaches the queue `a` if it ends in `z`.
fn with_expensive_patterns() -> Script {
    let mut script = Script::new();
    for number in 0..256 {
        let words = (0..8).map(|bit| ["#.a.", "#.*."][(number >> bit) & 1]);
        script.apply(Command::Bind(binding(&(words.collect::<String>() + "z"))));
    }
    script
}

fn binding(pattern: &str) -> Binding {
    Binding {
        vhost: "/".into(),
        source: "amq.topic".into(),
        destination: Destination::Queue("a".into()),
        routing_key: pattern.into(),
        arguments: Table::new(),
    }
}

/// The frames of a mandatory publish on channel 1.
fn frames(word_count: usize, last_word: &str, body: &str) -> Vec<u8> {
    let key = "a.".repeat(word_count - 1) + last_word;
    let method = Method::BasicPublish {
        exchange: "amq.topic",
        routing_key: key.as_bytes(),
        mandatory: true,
        immediate: false,
    };
    let mut bytes = Vec::new();
    method.write(1, &mut bytes);
    write_content(1, &[0, 0], body.as_bytes(), 4096, &mut bytes);
    bytes
}

/// Returns how many turns it took.
fn run_until_idle(script: &mut Script) -> usize {
    let mut turn_count = 0;
    while script.connection.status().can_advance {
        script.run();
        turn_count += 1;
    }
    turn_count
}

#[test]
fn expensive_publish_takes_many_turns_and_nothing_behind_it_overtakes_it() {
    let mut script = with_expensive_patterns();
    script.feed(&frames(128, "z", "first"));
    assert!(!script.connection.status().wants_input);
    script.publish(1, "a", "second");
    script.send(2, get("a", true));
    assert!(script.take_published().is_empty() && script.take_requests().is_empty());

    assert!(run_until_idle(&mut script) > 10);
    assert_eq!(script.take_published_bodies(), ["first", "second"]);
    assert_eq!(script.take_requests().len(), 1);
    assert!(script.connection.status().wants_input);
}

#[test]
fn burst_of_publishes_that_match_nothing_is_parsed_over_many_turns() {
    let mut script = with_expensive_patterns();
    let burst = (0..500).flat_map(|number| frames(8, &number.to_string(), ""));
    script.feed(&burst.collect::<Vec<_>>());
    let returned_count = script.take_methods().len();
    assert!((1..50).contains(&returned_count), "{returned_count}");

    run_until_idle(&mut script);
    assert_eq!(returned_count + script.take_methods().len(), 500);
}

#[test]
fn cheap_publishes_never_wait_for_the_routing_budget() {
    let mut script = with_expensive_patterns();
    script.apply(Command::Bind(Binding {
        source: "amq.direct".into(),
        ..binding("key")
    }));
    let mut burst = Vec::new();
    for number in 0..20_000 {
        let method = Method::BasicPublish {
            exchange: "amq.direct",
            routing_key: &u32::to_le_bytes(number),
            mandatory: false,
            immediate: false,
        };
        method.write(1, &mut burst);
        write_content(1, &[0, 0], b"", 4096, &mut burst);
    }
    script.feed(&burst);
    assert!(script.connection.status().wants_input);
}

#[test]
fn sliced_publish_goes_by_the_bindings_that_it_began_with() {
    let mut script = with_expensive_patterns();
    script.send(1, Method::ConfirmSelect { nowait: true });
    script.feed(&frames(128, "y", "unroutable"));
    script.apply(Command::Bind(binding("#")));
    run_until_idle(&mut script);
    assert_eq!(
        script.take_methods(),
        [MethodId::BASIC_RETURN, MethodId::BASIC_ACK]
    );
}

#[test]
fn sliced_publish_joins_its_transaction() {
    let mut script = with_expensive_patterns();
    script.send(1, Method::TxSelect);
    script.feed(&frames(128, "z", "staged"));
    run_until_idle(&mut script);
    assert!(script.take_published().is_empty());
    script.send(1, Method::TxCommit);
    assert_eq!(script.take_published_bodies(), ["staged"]);
}

#[test]
fn publishes_that_waited_for_the_lease_keep_their_order_and_their_share() {
    let mut script = with_expensive_patterns();
    script.set_lease(false);
    script.feed(&frames(128, "z", "first"));
    script.publish(1, "a", "second");
    script.send(1, CHANNEL_CLOSE);
    script.set_lease(true);
    assert!(script.take_published().is_empty());

    script.set_lease(false);
    run_until_idle(&mut script);
    assert_eq!(script.take_published_bodies(), ["first"]);
    assert!(script.take_methods().is_empty());
    script.set_lease(true);
    assert_eq!(script.take_published_bodies(), ["second"]);
    assert_eq!(script.take_methods(), [MethodId::CHANNEL_CLOSE_OK]);
}

#[test]
fn method_behind_a_sliced_publish_is_refused_if_the_lease_goes_again_for_good() {
    let mut script = with_expensive_patterns();
    script.set_lease(false);
    script.feed(&frames(128, "z", "first"));
    script.send(1, get("unknown", true));
    script.set_lease(true);
    script.set_lease(false);
    run_until_idle(&mut script);
    script.wait(60);
    assert_eq!(script.take_closes().len(), 1);
}

#[test]
fn publishes_behind_a_call_are_routed_in_slices_too() {
    let mut script = with_expensive_patterns();
    script.send(1, get("a", true));
    script.feed(&frames(128, "z", "first"));
    script.publish(1, "a", "second");
    let getter = script.take_requests()[0].from;
    script.answer_get(getter, "answer");
    assert!(script.take_published().is_empty());
    run_until_idle(&mut script);
    assert_eq!(script.take_published_bodies(), ["first", "second"]);
}

#[test]
fn client_that_has_gone_has_its_publishes_routed_however_long_that_takes() {
    let mut script = with_expensive_patterns();
    script.feed(&[frames(128, "z", "first"), frames(127, "z", "second")].concat());
    script.hang_up();
    while !script.is_finished() {
        script.wait(5);
        script.run();
    }
    assert_eq!(script.take_published_bodies(), ["first", "second"]);
}

#[test]
fn forced_close_sends_a_sliced_publish_only_if_its_publisher_takes_no_confirms() {
    for takes_confirms in [false, true] {
        let mut script = with_expensive_patterns();
        if takes_confirms {
            script.send(1, Method::ConfirmSelect { nowait: true });
        }
        script.feed(&frames(128, "z", "last"));
        script.close(CloseReason::Forced("maintenance"));
        assert_eq!(run_until_idle(&mut script), 0);
        assert_eq!(script.take_published().len(), usize::from(!takes_confirms));
    }
}

/// Gives each of 1,000 consumers a delivery, and acks all but the last with one frame.
fn ack_many_consumers() -> Script {
    let mut script = Script::new();
    for _ in 0..1000 {
        let consumer = script.consume("a", false);
        script.deliver(consumer, "");
        script.take_requests();
    }
    let ack = Method::BasicAck {
        delivery_tag: 999,
        multiple: true,
    };
    script.send(1, ack);
    script
}

/// How many settlements come before the first release.
fn leading_settlement_count(script: &mut Script) -> usize {
    let is_settlement = |sent: &SentRequest| matches!(sent.request, QueueRequest::Settle { .. });
    let requests = script.take_requests().into_iter();
    requests
        .take_while(|sent| !matches!(sent.request, QueueRequest::Release(_)))
        .filter(is_settlement)
        .count()
}

#[test]
fn ack_for_many_consumers_takes_several_turns_and_nothing_overtakes_it() {
    let mut script = ack_many_consumers();
    let first_count = leading_settlement_count(&mut script);
    assert!(first_count < 500, "{first_count}");
    script.send(1, CHANNEL_CLOSE);
    run_until_idle(&mut script);
    assert_eq!(first_count + leading_settlement_count(&mut script), 999);
}

#[test]
fn forced_close_requeues_nothing_that_an_unfinished_ack_covers() {
    let mut script = ack_many_consumers();
    script.close(CloseReason::Forced("maintenance"));
    assert_eq!(leading_settlement_count(&mut script), 999);
}
