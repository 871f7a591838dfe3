//! Heartbeats in both directions, with an agreed timeout of 10 seconds unless a test says none.

use lepus::base::Alarm;
use lepus::message::QueueRequest;
use lepus::net::Protocol;
use lepus::protocols::amqp091::codec::Method;

use crate::script::{ClientOptions, Script};

fn with_heartbeats() -> Script {
    Script::open(ClientOptions {
        heartbeat_seconds: 10,
        ..ClientOptions::default()
    })
}

#[test]
fn idle_connection_is_sent_a_heartbeat_twice_in_each_timeout() {
    let mut script = with_heartbeats();
    script.wait(4);
    assert_eq!(script.take_heartbeat_count(), 0);
    script.wait(1);
    assert_eq!(script.take_heartbeat_count(), 1);
    script.wait(20);
    assert_eq!(script.take_heartbeat_count(), 4);
}

#[test]
fn other_output_puts_off_the_next_heartbeat() {
    let mut script = with_heartbeats();
    script.wait(4);
    script.send(1, Method::TxSelect);
    script.wait(4);
    assert_eq!(script.take_heartbeat_count(), 0);
    script.wait(1);
    assert_eq!(script.take_heartbeat_count(), 1);
}

#[test]
fn heartbeats_do_not_pile_up_behind_a_full_socket() {
    let mut script = with_heartbeats();
    script.is_writable = false;
    script.wait(25);
    script.write(usize::MAX);
    assert_eq!(script.take_heartbeat_count(), 1);
}

#[test]
fn client_that_is_silent_for_three_timeouts_is_dropped_without_a_close() {
    let mut script = with_heartbeats();
    let consumer = script.consume("a", false);
    script.wait(29);
    assert!(!script.is_finished());

    script.wait(1);
    assert!(script.is_finished());
    assert_eq!(script.take_methods(), []);
    assert!(
        script.take_requests().iter().any(|sent| {
            sent.from == consumer && matches!(sent.request, QueueRequest::Release(_))
        })
    );
}

#[test]
fn any_input_counts_as_a_heartbeat_even_before_it_is_read() {
    let signs_of_life: [fn(&mut Script); 3] = [
        Script::send_heartbeat,
        |script| script.send(1, Method::TxSelect),
        |script| script.connection.handle_unread_input(&script.context),
    ];
    for sign_of_life in signs_of_life {
        let mut script = with_heartbeats();
        script.wait(29);
        sign_of_life(&mut script);
        script.wait(29);
        assert!(!script.is_finished());
        script.wait(1);
        assert!(script.is_finished());
    }
}

#[test]
fn without_agreed_heartbeats_none_are_sent_or_expected() {
    let mut script = Script::new();
    assert_eq!(script.connection.poll_timeout(), None);
    script.wait(3600);
    script.connection.handle_timeout(&mut script.context);
    script.run();
    assert_eq!(script.take_heartbeat_count(), 0);
    assert!(script.connection.status().wants_input);
}

#[test]
fn blocked_publisher_is_sent_heartbeats_and_need_send_none_until_it_is_read_again() {
    let mut script = with_heartbeats();
    script.context.alarm = Some(Alarm::Memory);
    script.publish(1, "a", "order");
    assert!(!script.connection.status().wants_input);
    script.wait(100);
    assert_eq!(script.take_heartbeat_count(), 20);

    script.context.alarm = None;
    script.run();
    assert_eq!(script.take_published_bodies(), ["order"]);
    script.wait(29);
    assert!(!script.is_finished());
    script.wait(1);
    assert!(script.is_finished());
}

#[test]
fn client_whose_output_is_backed_up_stays_only_while_it_reads() {
    let mut script = with_heartbeats();
    script.is_writable = false;
    script.publish(1, "unknown", &"x".repeat(2 << 20));
    assert!(!script.connection.status().wants_input);
    for _ in 0..3 {
        script.wait(29);
        assert!(!script.is_finished());
        script.write(1000);
    }
    script.wait(30);
    assert!(script.is_finished());
}

#[test]
fn probe_sends_at_most_one_heartbeat_a_second_even_if_none_were_agreed() {
    let mut script = Script::new();
    script.wait(1);
    for _ in 0..2 {
        script.connection.send_probe(&script.context);
        script.run();
    }
    assert_eq!(script.take_heartbeat_count(), 1);
}
