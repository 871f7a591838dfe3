//! The log on a real disk: what a cached message costs, how fast commits go, and how a deep backlog
//! comes back.
//!
//! `LEPUS_BACKLOG` is the number of 256-byte messages in the backlog, 500,000 by default.

use std::collections::VecDeque;
use std::hint::black_box;
use std::path::Path;
use std::task::{Poll, ready};
use std::time::{Duration, Instant};

use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use futures_lite::future::{self, poll_fn};
use lepus::base::{IoBackend, QueueId, Seq};
use lepus::message::Meta;
use lepus::runtime::disk::{DirectDisk, block_on};
use lepus::storage::{Options, Store, Target};

type Log = Store<DirectDisk>;

/// About what one read from a socket brings.
const BATCH: u64 = 100;

fn directory() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

struct Timings {
    open: Duration,
    work: Duration,
}

/// Opens a log, does `work` beside its driver, and closes it.
fn session(path: &Path, work: impl AsyncFnOnce(&Log)) -> Timings {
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
        let (work_time, result) = future::zip(client, store.run()).await;
        result.unwrap();
        Timings {
            open: opened - started,
            work: work_time,
        }
    };
    block_on(IoBackend::IoUring, session).unwrap()
}

async fn until(store: &Log, mut condition: impl FnMut() -> bool) {
    poll_fn(|context| {
        while !condition() {
            ready!(store.poll_progress(context));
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
                    for seq in 0..BATCH {
                        append(store, 1, seq, body, false);
                    }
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

#[derive(Clone, Copy)]
struct Workload {
    count: u64,
    batch: u64,
    /// How many batches may be unconfirmed.
    window: usize,
    /// Whether each message is removed once it is confirmed.
    acks: bool,
}

async fn publish(store: &Log, workload: Workload) {
    let Workload {
        count,
        batch,
        window,
        acks,
    } = workload;
    let mut unconfirmed = VecDeque::new();
    for first in (0..count).step_by(batch as usize) {
        for seq in first..first + batch {
            append(store, 1, seq, &[7; 1024], true);
        }
        unconfirmed.push_back((store.request_sync(), first));
        let is_last_batch = first + batch >= count;
        while unconfirmed.len() >= window || is_last_batch {
            let Some((lsn, first)) = unconfirmed.pop_front() else {
                break;
            };
            until(store, || store.synced() >= lsn).await;
            if acks {
                for seq in first..first + batch {
                    store.remove(QueueId(1), Seq(seq));
                }
            }
        }
    }
}

fn commits(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("persistent 1 KiB");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    let acked = Workload {
        count: 100_000,
        batch: BATCH,
        window: 10,
        acks: true,
    };
    let kept = Workload {
        acks: false,
        ..acked
    };
    let one_by_one = Workload {
        count: 2000,
        batch: 1,
        window: 1,
        acks: false,
    };
    for (name, workload) in [
        ("1,000 unconfirmed, acked", acked),
        ("1,000 unconfirmed, kept", kept),
        ("one by one", one_by_one),
    ] {
        let once = || {
            session(directory().path(), async |store| {
                publish(store, workload).await
            })
            .work
        };
        group.throughput(Throughput::Elements(workload.count));
        group.bench_function(name, |bencher| {
            bencher.iter_custom(|rounds| (0..rounds).map(|_| once()).sum())
        });
    }
}

/// Reads the first `queue_count` queues to their ends, each as far as it can before the next has
/// its turn.
async fn read_cold(store: &Log, queue_count: u64, depth: u64) {
    let mut next = vec![0; queue_count as usize];
    let mut ready: Vec<_> = (0..queue_count).map(QueueId).collect();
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
                    .map(|_| session(filled.path(), async |_| {}).open)
                    .sum()
            });
        });
        for &read_count in read_counts {
            let once = || {
                session(filled.path(), async |store| {
                    read_cold(store, read_count, depth).await
                })
                .work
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
