use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::base::{ConnectionId, QueueId};
use crate::message::{PublishRun, Request, Settlement};

fn client(serial: u64) -> ClientAddress {
    let shard = ShardId(0);
    ConnectionId { shard, serial }.into()
}

fn queue(log: u16, id: u64) -> QueueRef {
    QueueRef {
        log: LogId(log),
        id: QueueId(id),
    }
}

fn publish(outbox: &mut Outbox, body: &[u8], queues: &[QueueRef], confirm_number: u64) -> Sent {
    let message = Message {
        body,
        ..Message::default()
    };
    let meta = Meta::new(body.len(), 11);
    outbox.publish(client(1), &message, meta, queues, confirm_number)
}

fn runs(batch: &Requests) -> impl Iterator<Item = PublishRun<'_>> {
    batch.iter().map(|(_, request)| match request {
        Request::Publish(run) => run,
        Request::Queue(..) => panic!("{request:?}"),
    })
}

#[test]
fn a_fan_out_is_copied_once_for_each_log_and_its_cost_adds_up() {
    let mut outbox = Outbox::default();
    let queues = [queue(0, 1), queue(2, 2), queue(0, 3)];
    let sent = publish(&mut outbox, b"body", &queues, 7);

    let mut seen = Vec::new();
    let mut cost_bytes = 0;
    for (log, batch) in outbox.take_requests() {
        for run in runs(&batch) {
            assert_eq!(Message::read(run.messages.bytes()).body, b"body");
            seen.push((log.0, run.targets.to_vec()));
            cost_bytes += run.cost_bytes();
        }
    }
    assert_eq!(
        seen,
        [(0, vec![QueueId(1), QueueId(3)]), (2, vec![QueueId(2)])]
    );
    assert_eq!((sent.partition_count, sent.cost_bytes), (2, cost_bytes));
}

#[test]
fn like_publishes_travel_in_runs_and_a_large_message_alone() {
    let mut outbox = Outbox::default();
    for confirm_number in 1..=100 {
        let body_bytes = if confirm_number == 90 {
            LARGE_MESSAGE_BYTES
        } else {
            1
        };
        publish(
            &mut outbox,
            &vec![0; body_bytes],
            &[queue(0, 1)],
            confirm_number,
        );
    }
    let (_, batch) = outbox.take_requests().next().unwrap();
    let counts: Vec<_> = runs(&batch).map(|run| run.messages.count()).collect();
    assert_eq!(counts, [64, 25, 1, 10]);
}

#[test]
fn deliveries_of_a_fan_out_share_their_bytes() {
    let mut outbox = Outbox::default();
    for body in [b"one", b"two", b"six"] {
        publish(&mut outbox, body, &[queue(0, 1)], 0);
    }
    let (_, requests) = outbox.take_requests().next().unwrap();
    let messages = runs(&requests).next().unwrap().messages;
    outbox.begin_fan_out();
    for (consumer, indexes) in [(1, 0..1), (2, 1..2), (3, 0..3), (4, 1..3)] {
        outbox.fan_out(client(consumer), Seq(0), messages.slice(indexes));
    }
    let (_, batch) = outbox.take_events().next().unwrap();
    let bodies = batch
        .iter()
        .map(|(.., message)| Message::read(message).body);
    assert!(bodies.eq([b"one", b"two", b"one", b"two", b"six", b"two", b"six"]));
    assert_eq!(batch.bytes, messages.bytes());
}

#[test]
fn only_neighbouring_settlements_with_one_outcome_merge() {
    let settle = |first, count, settlement| QueueRequest::Settle {
        first: Seq(first),
        count,
        settlement,
    };
    let mut outbox = Outbox::default();
    for (seq, settlement) in [
        (1, Settlement::Acked),
        (2, Settlement::Acked),
        (3, Settlement::RequeuedAsFailed),
        (5, Settlement::RequeuedAsFailed),
    ] {
        outbox.send_request(client(1), queue(0, 1), settle(seq, 1, settlement));
    }
    let (_, batch) = outbox.take_requests().next().unwrap();
    let expected = [
        settle(1, 2, Settlement::Acked),
        settle(3, 1, Settlement::RequeuedAsFailed),
        settle(5, 1, Settlement::RequeuedAsFailed),
    ];
    let requests = batch.iter().map(|(_, request)| match request {
        Request::Queue(queue, request) => (queue, request),
        Request::Publish(_) => panic!("{request:?}"),
    });
    assert!(requests.eq(expected.map(|request| (QueueId(1), request))));
}

/// What one queue is told, without regard to runs.
#[derive(Debug, PartialEq)]
enum Arrival {
    Message {
        from: ClientAddress,
        body: Vec<u8>,
        is_persistent: bool,
        confirm_number: u64,
    },
    Purge,
}

proptest! {
    #[test]
    fn runs_change_nothing_of_what_each_queue_is_told(
        steps in vec((0..12u8, 0..8u8, 1..6usize), 0..60),
    ) {
        let all_queues = [queue(0, 0), queue(1, 1), queue(0, 2)];
        let mut outbox = Outbox::default();
        let mut expected: [Vec<Arrival>; 3] = Default::default();
        let mut sent_cost_bytes = 0;
        let mut last_confirm_number = 0;
        for (kind, target_bits, repeats) in steps {
            let mut queues = all_queues.to_vec();
            queues.retain(|queue| target_bits >> queue.id.0 & 1 == 1);
            let from = client((kind & 1).into());
            if kind >= 8 {
                for queue in queues {
                    outbox.send_request(from, queue, QueueRequest::Purge);
                    expected[queue.id.0 as usize].push(Arrival::Purge);
                }
                continue;
            }
            let is_persistent = kind & 2 != 0;
            for _ in 0..repeats {
                last_confirm_number += 1;
                let confirm_number = if kind & 4 == 0 { 0 } else { last_confirm_number };
                let body = u64::to_string(&last_confirm_number).into_bytes();
                let message = Message { body: &body, ..Message::default() };
                let meta = Meta::new(body.len(), 11).with_persistent(is_persistent);
                let sent = outbox.publish(from, &message, meta, &queues, confirm_number);
                sent_cost_bytes += sent.cost_bytes;
                for queue in &queues {
                    let body = body.clone();
                    let arrival = Arrival::Message { from, body, is_persistent, confirm_number };
                    expected[queue.id.0 as usize].push(arrival);
                }
            }
        }

        let mut arrived: [Vec<Arrival>; 3] = Default::default();
        let mut cost_bytes = 0;
        for (_, batch) in outbox.take_requests() {
            for (from, request) in batch.iter() {
                let run = match request {
                    Request::Publish(run) => run,
                    Request::Queue(queue, _) => {
                        arrived[queue.0 as usize].push(Arrival::Purge);
                        continue;
                    }
                };
                cost_bytes += run.cost_bytes();
                let is_persistent = run.messages.first().unwrap().0.is_persistent();
                for (index, (_, message)) in (0..).zip(run.messages.iter()) {
                    let first = run.first_confirm_number;
                    let confirm_number = first.map_or(0, |first| first.get() + index);
                    for queue in run.targets {
                        let body = Message::read(message).body.to_vec();
                        let arrival = Arrival::Message { from, body, is_persistent, confirm_number };
                        arrived[queue.0 as usize].push(arrival);
                    }
                }
            }
        }
        prop_assert_eq!(arrived, expected);
        prop_assert_eq!(cost_bytes, sent_cost_bytes);
        prop_assert!(outbox.is_empty());
    }
}
