//! The log on a real disk: what a cached message costs, how fast commits go, and how a deep backlog comes back.
//!
//! `LEPUS_BACKLOG` is the number of 256-byte messages in the backlog, 500,000 by default.

use std::collections::VecDeque;
use std::hint::black_box;
use std::path::Path;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use futures_lite::future::{self, poll_fn};
use lepus::base::{QueueId, Seq};
use lepus::message::Meta;
use lepus::runtime::disk::{DirectDisk, block_on};
use lepus::storage::format::notes::Target;
use lepus::storage::{Options, Store};

type Log = Store<DirectDisk>;

/// About what one read from a socket brings.
const BATCH: u64 = 100;

fn directory() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Returns how long the log took to open, and how long `work` took.
fn session(path: &Path, work: impl AsyncFnOnce(&Log)) -> (Duration, Duration) {
    let session = async {
        let started = Instant::now();
        let (store, _) = Store::open(DirectDisk::open(path).unwrap(), Options::default(), |_| {
            true
        })
        .await
        .unwrap();
        let opened = Instant::now();
        let client = async {
            work(&store).await;
            store.close();
            opened.elapsed()
        };
        let (work_time, outcome) = future::zip(client, store.run()).await;
        outcome.map(|()| (opened - started, work_time)).unwrap()
    };
    block_on(session).unwrap()
}

async fn until(store: &Log, mut holds: impl FnMut() -> bool) {
    poll_fn(|cx| {
        while !holds() {
            ready!(store.poll_progress(cx));
        }
        Poll::Ready(())
    })
    .await;
}

fn append(store: &Log, queue: u64, seq: u64, body: &[u8], durable: bool) {
    store.append(
        body,
        Meta::new(body.len(), 0),
        &[Target {
            queue: QueueId(queue),
            seq: Seq(seq),
            durable,
        }],
    );
}

fn cached(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("append, read and remove in memory");
    group.throughput(Throughput::Elements(BATCH));
    for body in [&[7; 24][..], &[7; 1024]] {
        group.bench_function(format!("{} B", body.len()), |bencher| {
            let work = async |store: &Log| {
                bencher.iter(|| {
                    (0..BATCH).for_each(|seq| append(store, 1, seq, body, false));
                    for seq in (0..BATCH).map(Seq) {
                        black_box(store.read(QueueId(1), seq, <[u8]>::len));
                        store.remove(QueueId(1), seq);
                    }
                });
            };
            session(directory().path(), work);
        });
    }
}

/// Publishes batches with at most `window` of them unconfirmed, and acks each once it is confirmed if `acks`.
async fn publish(store: &Log, count: u64, batch: u64, window: usize, acks: bool) {
    let mut unconfirmed = VecDeque::new();
    for first in (0..count).step_by(batch as usize) {
        (first..first + batch).for_each(|seq| append(store, 1, seq, &[7; 1024], true));
        unconfirmed.push_back((store.lsn(), first));
        while unconfirmed.len() >= window || first + batch >= count {
            let Some((lsn, first)) = unconfirmed.pop_front() else {
                break;
            };
            until(store, || store.synced() >= lsn).await;
            (first..first + batch)
                .filter(|_| acks)
                .for_each(|seq| store.remove(QueueId(1), Seq(seq)));
        }
    }
}

fn commits(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("persistent 1 KiB");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (name, count, batch, window, acks) in [
        ("1,000 unconfirmed, acked", 100_000, BATCH, 10, true),
        ("1,000 unconfirmed, kept", 100_000, BATCH, 10, false),
        ("one by one", 2000, 1, 1, false),
    ] {
        let once = || {
            session(directory().path(), async |store| {
                publish(store, count, batch, window, acks).await
            })
            .1
        };
        group.throughput(Throughput::Elements(count));
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum())
        });
    }
}

/// Reads the first `queue_count` queues to their ends, each as far as it can before the next has its turn.
async fn read_cold(store: &Log, queue_count: u64, depth: u64) {
    let (mut next, mut ready) = (
        vec![0; queue_count as usize],
        Vec::from_iter((0..queue_count).map(QueueId)),
    );
    while next.iter().any(|&seq| seq < depth) {
        until(store, || {
            store.take_loaded(&mut ready);
            !ready.is_empty()
        })
        .await;
        for queue in ready.drain(..) {
            let seq = &mut next[queue.0 as usize];
            while *seq < depth
                && store
                    .read(queue, Seq(*seq), |body| black_box(body[0]))
                    .is_some()
            {
                *seq += 1;
            }
            store.prefetch(queue, (*seq..depth).map(Seq));
        }
    }
}

fn backlog(criterion: &mut Criterion) {
    let count: u64 = std::env::var("LEPUS_BACKLOG").map_or(500_000, |count| count.parse().unwrap());
    let mut group = criterion.benchmark_group(format!("backlog of {count}"));
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    for (queue_count, read_counts) in [(1, &[1][..]), (100, &[100, 1])] {
        let depth = count / queue_count;
        let filled = std::cell::LazyCell::new(|| {
            let temp = directory();
            session(temp.path(), async |store| {
                for number in 0..depth * queue_count {
                    until(store, || !store.is_congested()).await;
                    append(
                        store,
                        number % queue_count,
                        number / queue_count,
                        &[7; 256],
                        true,
                    );
                }
            });
            temp
        });
        group.throughput(Throughput::Elements(count));
        group.bench_function(format!("recover {queue_count} queues"), |bencher| {
            bencher.iter_custom(|rounds| {
                (0..rounds)
                    .map(|_| session(filled.path(), async |_| {}).0)
                    .sum()
            });
        });
        for &read_count in read_counts {
            let once = || {
                session(filled.path(), async |store| {
                    read_cold(store, read_count, depth).await
                })
                .1
            };
            group.throughput(Throughput::Elements(read_count * depth));
            group.bench_function(
                format!("read {read_count} of {queue_count} queues"),
                |bencher| {
                    bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum());
                },
            );
        }
    }
}

criterion_group!(benches, cached, commits, backlog);
criterion_main!(benches);
