//! A deep backlog costs little for each message, and saving memory on it costs no message.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_lite::future::pending;
use lepus::base::{QueueId, Seq};
use lepus::message::DeliveryState;
use lepus::storage::format::frame::{Header, Kind};
use lepus::storage::format::segment::slot_of;
use lepus::storage::{Options, Store};

use crate::client::{body, publish, read, sync, try_read};
use crate::damage::{frames, with_open_log};
use crate::fake_disk::FakeDisk;
use crate::real_disk::small_options;
use crate::scheduler::{self, until_idle};

const QUEUE: QueueId = QueueId(1);
const COUNT: u64 = 6000;

fn varying_bytes(seq: u64) -> usize {
    16 + (seq * 97 % 241) as usize
}

/// Only the segment that was sealed or loaded last has its sizes in memory.
fn evicting_options() -> Options {
    Options {
        sizes_bytes: 0,
        ..small_options()
    }
}

async fn fill_with_varying_sizes(store: &Store<FakeDisk>) {
    for seq in 0..COUNT {
        publish(store, 1, seq, varying_bytes(seq), true).await;
    }
    sync(store).await;
}

/// The size of the index records in all commits.
fn index_records_bytes(disk: &FakeDisk) -> usize {
    let files = disk.device().files();
    let mut bytes = 0;
    for (name, _) in files.iter().filter(|(name, _)| slot_of(name).is_some()) {
        let file = disk.device().contents(name).to_vec();
        let Some(start) = Header::parse(&file, 0) else {
            continue;
        };
        for offset in frames(disk, name, Kind::Commit) {
            let header = Header::at(&file, offset, start.salt).unwrap();
            let records = header.index_records(&file[offset..]).unwrap();
            bytes += records.entries.len() + records.changes.len();
        }
    }
    bytes
}

#[test]
fn interleaved_queues_and_their_mass_requeue_take_few_index_records() {
    let disk = FakeDisk::new(1);
    let state = DeliveryState {
        count: 3,
        ..DeliveryState::default()
    };
    let options = Options {
        min_file_bytes: 2 << 20,
        ..Options::default()
    };
    with_open_log(&disk, options.clone(), async |store, _| {
        for number in 0..4 * COUNT {
            publish(store, number % 4, number / 4, 20, true).await;
        }
        sync(store).await;
        assert!(index_records_bytes(&disk) < 4 * COUNT as usize / 2);
        for number in 0..4 * COUNT {
            store.save_delivery_state(QueueId(number % 4), Seq(number / 4), state);
        }
        sync(store).await;
        assert!(index_records_bytes(&disk) < 4 * COUNT as usize);
    })
    .unwrap();

    let open = Store::open(disk.clone(), options, |_| true);
    let (_, recovered) = scheduler::run(&disk, open, pending()).unwrap().unwrap();
    for queue in (0..4).map(QueueId) {
        let expected = (0..COUNT).map(|seq| (Seq(seq), state));
        assert!(recovered[&queue].delivery_states.iter().eq(expected));
    }
}

#[test]
fn backlog_is_served_though_its_sizes_and_indexes_do_not_fit_in_memory() {
    let disk = FakeDisk::new(1);
    with_open_log(&disk, small_options(), async |store, _| {
        fill_with_varying_sizes(store).await;
    })
    .unwrap();
    let options = Options {
        cache_bytes: 8 << 10,
        ..evicting_options()
    };
    with_open_log(&disk, options, async |store, found| {
        assert!(found.into_iter().eq(0..COUNT));
        // Each read is in another segment than the one before.
        for seq in (0..200).map(|step| step * 2503 % COUNT) {
            assert!(read(store, 1, seq).await == body(seq, varying_bytes(seq)));
        }
    })
    .unwrap();
}

#[test]
fn live_bytes_become_exact_after_removals_whose_sizes_were_evicted() {
    let live_bytes_with = |options: Options| {
        let metrics = Arc::clone(&options.metrics);
        with_open_log(&FakeDisk::new(1), options, async |store, _| {
            fill_with_varying_sizes(store).await;
            for seq in (0..COUNT).filter(|&seq| varying_bytes(seq) > 250) {
                store.remove(QUEUE, Seq(seq));
            }
            until_idle().await;
        })
        .unwrap();
        metrics.live_bytes.get()
    };
    assert_eq!(
        live_bytes_with(evicting_options()),
        live_bytes_with(small_options())
    );
}

/// Damages both copies of the first segment's index records while its sizes are evicted, and the
/// body of `damaged_seq` too. Returns the messages that can then not be read.
fn lost_without_an_index(damaged_seq: Option<u64>) -> BTreeSet<u64> {
    let disk = FakeDisk::new(1);
    let mut lost = BTreeSet::new();
    with_open_log(&disk, evicting_options(), async |store, _| {
        fill_with_varying_sizes(store).await;
        store.shrink_cache();
        let find = |seq| {
            disk.device()
                .search(&body(seq, varying_bytes(seq)))
                .remove(0)
        };
        let (name, _) = find(1);
        for kind in [Kind::Commit, Kind::Index] {
            let offset = frames(&disk, &name, kind)[0];
            for bit in 0..8 {
                disk.device().flip_bit(&name, offset + 20, bit);
            }
        }
        if let Some((name, offset)) = damaged_seq.map(find) {
            disk.device().flip_bit(&name, offset, 0);
        }
        for seq in 0..COUNT {
            match try_read(store, 1, seq).await {
                Some(read) => assert!(read == body(seq, varying_bytes(seq))),
                None => _ = lost.insert(seq),
            }
            store.remove(QUEUE, Seq(seq));
        }
    })
    .unwrap();
    with_open_log(&disk, small_options(), async |_, found| {
        assert!(found.is_empty());
    })
    .unwrap();
    lost
}

#[test]
fn running_log_serves_a_segment_that_has_lost_both_copies_of_its_index() {
    assert_eq!(lost_without_an_index(None), BTreeSet::new());
}

#[test]
fn bad_body_in_a_segment_without_an_index_costs_only_its_neighbours() {
    let lost = lost_without_an_index(Some(300));
    let lost_bytes: usize = lost.iter().map(|&seq| varying_bytes(seq)).sum();
    assert!(lost.contains(&300) && lost_bytes < 64 << 10);
}

#[test]
fn commits_whose_messages_are_consumed_leave_the_cache() {
    let options = small_options();
    let metrics = options.metrics.clone();
    with_open_log(&FakeDisk::new(1), options, async |store, _| {
        for seq in 0..100 {
            publish(store, 1, seq, 10_000, true).await;
            sync(store).await;
            store.remove(QUEUE, Seq(seq));
            assert!(metrics.cache_bytes.get() < 50_000);
        }
    })
    .unwrap();
}

#[test]
fn backlog_that_nobody_reads_keeps_its_oldest_messages_cached() {
    with_open_log(&FakeDisk::new(1), small_options(), async |store, _| {
        for seq in 0..300 {
            publish(store, 1, seq, 10_000, true).await;
            sync(store).await;
        }
        assert!(store.read(QUEUE, Seq(3), |_| ()).is_some());
    })
    .unwrap();
}

#[test]
fn one_queue_that_reads_a_backlog_takes_only_part_of_the_cache() {
    let disk = FakeDisk::new(1);
    with_open_log(&disk, small_options(), async |store, _| {
        fill_with_varying_sizes(store).await;
    })
    .unwrap();
    let options = small_options();
    let metrics = options.metrics.clone();
    let max_bytes = options.cache_bytes as u64 / 4;
    with_open_log(&disk, options, async |store, found| {
        for seq in found {
            read(store, 1, seq).await;
            assert!(metrics.cache_bytes.get() <= max_bytes);
        }
    })
    .unwrap();
    assert!(metrics.read_bytes.get() < 2 * disk.device().used_bytes() as u64);
}
