//! What a queue's state machine costs for each message, and that the cost does not grow with the
//! queue's depth.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};
use lepus::base::{ClientAddress, ConnectionId, Deadline, Now, Seq, ShardId};
use lepus::message::{
    ConsumerOptions, DeadLetter, Meta, QueueKind, QueueRequest, QueueSettings, Settlement,
};
use lepus::queues::engine::{
    DeadLetterResult, DeadMessage, Effect, Effects, Queue, Stored, WorkBudget,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const DEPTHS: [u64; 2] = [100_000, 1_000_000];
const MAX_TTL_MS: u64 = 600_000;
const START: Now = Now::from_millis(1 << 40);
const CLIENT: ConnectionId = ConnectionId {
    shard: ShardId(0),
    serial: 1,
};

/// Does what a shard would, with no store: acknowledges each delivery and confirms each dead
/// letter.
fn settle_all(queue: &mut Queue, now: Now, effects: &mut Effects) {
    while !effects.is_empty() {
        while let Some(effect) = effects.pop_front() {
            if let Effect::Deliver(dispatch) = black_box(effect) {
                let ack = QueueRequest::Settle {
                    first: dispatch.seq,
                    count: 1,
                    settlement: Settlement::Acked,
                };
                let window_update = QueueRequest::WindowUpdate {
                    bytes: dispatch.weight_bytes,
                };
                queue.handle(dispatch.to, ack, now, effects);
                queue.handle(dispatch.to, window_update, now, effects);
            }
        }
        advance(queue, now, effects);
    }
}

fn advance(queue: &mut Queue, now: Now, effects: &mut Effects) {
    queue.advance(now, &mut WorkBudget::for_turn(), effects);
    while let Some(DeadMessage { seq, reason, .. }) = queue.next_dead_letter() {
        queue.mark_dead_letter_sent();
        queue.handle_dead_letter_result(seq, reason, DeadLetterResult::Finished, now, effects);
    }
}

fn filled(settings: QueueSettings, depth: u64, effects: &mut Effects) -> Queue {
    let mut queue = Queue::new(settings, Stored::default(), Seq(0), START);
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..depth {
        let ttl = Duration::from_millis(random.u64(1..MAX_TTL_MS));
        queue.enqueue(
            Meta::new(256, 32)
                .with_priority(Some(random.u8(..10)))
                .with_ttl(Some(ttl)),
            START,
            effects,
        );
    }
    queue
}

/// Fills a queue with random priorities and TTLs, and delivers it all.
fn prioritised(depth: u64) {
    let effects = &mut Effects::new();
    let mut queue = filled(
        QueueSettings {
            max_priority: 9,
            ..QueueSettings::default()
        },
        depth,
        effects,
    );
    queue.handle(
        CLIENT.into(),
        QueueRequest::Consume(ConsumerOptions::default()),
        START,
        effects,
    );
    settle_all(&mut queue, START, effects);
}

/// Fills a delayed exchange's queue with random delays, and releases each message when it is due.
fn delayed(depth: u64) {
    let effects = &mut Effects::new();
    let dead_letter = Some(DeadLetter {
        exchange: "delayed".into(),
        routing_key: None,
        at_least_once: false,
    });
    let mut queue = filled(
        QueueSettings {
            kind: QueueKind::Holding,
            dead_letter,
            ..QueueSettings::default()
        },
        depth,
        effects,
    );
    let mut now = START;
    while queue.next_timeout() != Deadline::NEVER {
        now = now + Duration::from_millis(MAX_TTL_MS * 100 / depth);
        advance(&mut queue, now, effects);
        settle_all(&mut queue, now, effects);
    }
}

fn deep(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("queue");
    group.sampling_mode(SamplingMode::Flat).sample_size(10);
    for (name, run) in [
        ("priorities and TTLs", prioritised as fn(u64)),
        ("delayed", delayed),
    ] {
        for depth in DEPTHS {
            group.throughput(Throughput::Elements(depth));
            group.bench_function(BenchmarkId::new(name, depth), |bencher| {
                bencher.iter(|| run(depth))
            });
        }
    }
}

/// A consumer that keeps up: each message is delivered as it comes, and then acknowledged.
fn flowing(criterion: &mut Criterion) {
    criterion.bench_function("queue/flowing", |bencher| {
        bencher.iter_custom(|count| {
            let effects = &mut Effects::new();
            let mut queue = Queue::new(QueueSettings::default(), Stored::default(), Seq(0), START);
            queue.handle(
                ClientAddress::from(CLIENT),
                QueueRequest::Consume(ConsumerOptions::default()),
                START,
                effects,
            );
            let started = Instant::now();
            for number in 0..count {
                queue.enqueue(Meta::new(256, 32), START, effects);
                if number % 100 == 99 {
                    settle_all(&mut queue, START, effects);
                }
            }
            started.elapsed()
        });
    });
}

criterion_group!(benches, flowing, deep);
criterion_main!(benches);
