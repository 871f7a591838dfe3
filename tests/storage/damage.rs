//! Damage costs only what is damaged, and a hung disk shows.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_lite::future::pending;
use lepus::base::{QueueId, Seq};
use lepus::message::Meta;
use lepus::runtime::disk::Disk;
use lepus::storage::format::frame::{BLOCK_BYTES, Header, Kind};
use lepus::storage::{Error, Options, ScrubOptions, Store, TransientRoom};

use crate::client::{body, publish, read, sync, try_read, until};
use crate::fake_disk::FakeDisk;
use crate::real_disk::small_options;
use crate::scheduler::{self, until_idle};

const QUEUE: QueueId = QueueId(1);
const COUNT: u64 = 100;
const BYTES: usize = 10_000;
const IN_A_SEALED_SEGMENT: u64 = 17;
const IN_THE_NEWEST_SEGMENT: u64 = COUNT - 1;

/// Opens the log, does `work` beside its driver, and closes it.
pub fn with_open_log(
    disk: &FakeDisk,
    options: Options,
    work: impl AsyncFnOnce(&Store<FakeDisk>, BTreeSet<u64>),
) -> Result<(), Error> {
    let open = Store::open(disk.clone(), options, |_| true);
    let (store, recovered) = scheduler::run(disk, open, pending()).unwrap()?;
    let found = recovered.values().flat_map(|queue| queue.messages.iter());
    let client = async {
        work(&store, found.map(|(seq, _)| seq.0).collect()).await;
        store.close();
        pending().await
    };
    let result = scheduler::run(disk, store.run(), client).unwrap();
    disk.device().kill();
    result
}

fn filled() -> FakeDisk {
    let disk = FakeDisk::new(1);
    with_open_log(&disk, small_options(), async |store, _| {
        for seq in 0..COUNT {
            publish(store, 1, seq, BYTES, true).await;
        }
    })
    .unwrap();
    disk
}

/// The file and offset of a message's body.
fn find_body(disk: &FakeDisk, seq: u64) -> (String, usize) {
    disk.device().search(&body(seq, BYTES)).remove(0)
}

fn flip_body(disk: &FakeDisk, seq: u64) {
    let (name, offset) = find_body(disk, seq);
    disk.device().flip_bit(&name, offset + 5, 0);
}

/// That is more damage than a checksum can correct.
fn invert_byte(disk: &FakeDisk, name: &str, offset: usize) {
    for bit in 0..8 {
        disk.device().flip_bit(name, offset, bit);
    }
}

/// The offsets of a file's frames of one kind.
pub fn frames(disk: &FakeDisk, name: &str, kind: Kind) -> Vec<usize> {
    let file = disk.device().contents(name).to_vec();
    let salt = Header::parse(&file, 0).unwrap().salt;
    let is_of_kind =
        |&at: &usize| Header::at(&file, at, salt).is_some_and(|header| header.kind == kind);
    (0..file.len())
        .step_by(BLOCK_BYTES)
        .filter(is_of_kind)
        .collect()
}

/// Reads every message, removes those that are damaged, and returns their numbers.
async fn remove_damaged(store: &Store<FakeDisk>, seqs: BTreeSet<u64>) -> Vec<u64> {
    let mut lost = Vec::new();
    for seq in seqs {
        if let Some(read) = try_read(store, 1, seq).await {
            assert!(read == body(seq, BYTES));
        } else {
            store.remove(QUEUE, Seq(seq));
            lost.push(seq);
        }
    }
    lost
}

fn assert_whole(disk: &FakeDisk, count: u64) {
    let options = scrubbed(1 << 30);
    let metrics = options.metrics.clone();
    with_open_log(disk, options, async |store, found| {
        assert_eq!(found.len() as u64, count);
        assert!(remove_damaged(store, found).await.is_empty());
        disk.sleep(Duration::from_secs(5)).await;
    })
    .unwrap();
    assert_eq!(metrics.scrub_passes.get(), 1);
    assert_eq!(metrics.damaged_segments.get(), 0);
}

fn scrubbed(bytes_per_second: u64) -> Options {
    let scrub = Some(ScrubOptions {
        bytes_per_second,
        interval: Duration::from_secs(100),
        start_count: 0,
    });
    Options {
        scrub,
        ..small_options()
    }
}

#[test]
fn bad_body_costs_one_message_and_its_bytes_are_kept() {
    for seq in [IN_A_SEALED_SEGMENT, IN_THE_NEWEST_SEGMENT] {
        let disk = filled();
        flip_body(&disk, seq);
        with_open_log(&disk, small_options(), async |store, found| {
            assert_eq!(remove_damaged(store, found).await, [seq]);
        })
        .unwrap();

        let mut damaged = body(seq, BYTES);
        damaged[5] ^= 1;
        let files = disk.device().files();
        let kept = files.iter().find(|(name, _)| name.ends_with(".damaged"));
        assert!(disk.device().contents(&kept.unwrap().0) == damaged);
        assert_whole(&disk, COUNT - 1);
    }
}

#[test]
fn bad_sector_costs_only_the_message_in_it() {
    for seq in [IN_A_SEALED_SEGMENT, IN_THE_NEWEST_SEGMENT] {
        let disk = filled();
        let (name, offset) = find_body(&disk, seq);
        disk.device().spoil_block(&name, offset + BLOCK_BYTES);
        with_open_log(&disk, small_options(), async |store, found| {
            assert_eq!(remove_damaged(store, found).await, [seq]);
        })
        .unwrap();
        assert_whole(&disk, COUNT - 1);
    }
}

#[test]
fn disk_that_fails_every_read_costs_no_message() {
    let disk = filled();
    let result = with_open_log(&disk, small_options(), async |store, found| {
        until_idle().await;
        disk.device().faults.failure_chance = 1.0;
        remove_damaged(store, found).await;
    });
    assert!(matches!(result, Err(Error::Unreadable { .. })));
    disk.device().faults.failure_chance = 0.0;
    assert_whole(&disk, COUNT);
}

#[test]
fn replaced_body_is_whole_after_a_restart() {
    let disk = filled();
    let seq = IN_A_SEALED_SEGMENT;
    flip_body(&disk, seq);
    with_open_log(&disk, small_options(), async |store, _| {
        assert_eq!(try_read(store, 1, seq).await, None);
        store.replace(QUEUE, Seq(seq), &body(seq, BYTES), Meta::new(BYTES, 0));
        assert!(read(store, 1, seq).await == body(seq, BYTES));
    })
    .unwrap();
    assert_whole(&disk, COUNT);
}

#[test]
fn compactor_reports_a_bad_body_and_frees_all_else() {
    let disk = filled();
    flip_body(&disk, IN_A_SEALED_SEGMENT);
    with_open_log(&disk, small_options(), async |store, found| {
        for seq in found.into_iter().filter(|seq| seq % 17 != 0) {
            store.remove(QUEUE, Seq(seq));
        }
        until_idle().await;
        assert_eq!(store.damaged(QUEUE, 9), [Seq(IN_A_SEALED_SEGMENT)]);
        store.remove(QUEUE, Seq(IN_A_SEALED_SEGMENT));
        until_idle().await;
        assert!(disk.device().used_bytes() < 2 * small_options().segment_bytes);
    })
    .unwrap();
    assert_whole(&disk, 5);
}

#[test]
fn loss_of_any_one_frame_of_a_sealed_segment_costs_nothing() {
    for kind in [Kind::Start, Kind::Index, Kind::Seal] {
        let disk = filled();
        let (name, _) = find_body(&disk, IN_A_SEALED_SEGMENT);
        let offset = frames(&disk, &name, kind)[0];
        disk.device().spoil_block(&name, offset);
        with_open_log(&disk, small_options(), async |_, found| {
            assert_eq!(found.len() as u64, COUNT);
            until_idle().await;
        })
        .unwrap();
        assert_whole(&disk, COUNT);
    }
    let disk = filled();
    let (name, _) = find_body(&disk, IN_A_SEALED_SEGMENT);
    let offset = frames(&disk, &name, Kind::Commit)[0];
    invert_byte(&disk, &name, offset);
    assert_whole(&disk, COUNT);
}

#[test]
fn loss_of_both_copies_of_an_index_refuses_the_start() {
    let disk = filled();
    let (name, _) = find_body(&disk, IN_A_SEALED_SEGMENT);
    for kind in [Kind::Commit, Kind::Index] {
        let offset = *frames(&disk, &name, kind).last().unwrap();
        disk.device().spoil_block(&name, offset);
    }
    let result = with_open_log(&disk, small_options(), async |_, _| {});
    assert!(matches!(result, Err(Error::Damaged { .. })));
}

#[test]
fn scrub_finds_what_nobody_reads_and_keeps_to_its_rate() {
    let disk = filled();
    let options = scrubbed(100_000);
    let metrics = options.metrics.clone();
    with_open_log(&disk, options, async |store, _| {
        flip_body(&disk, IN_A_SEALED_SEGMENT);
        flip_body(&disk, IN_THE_NEWEST_SEGMENT);
        disk.sleep(Duration::from_secs(7)).await;
        assert!((400_000..600_000).contains(&metrics.scrubbed_bytes.get()));
        disk.sleep(Duration::from_secs(20)).await;
        let expected = [IN_A_SEALED_SEGMENT, IN_THE_NEWEST_SEGMENT].map(Seq);
        assert_eq!(store.damaged(QUEUE, 9), expected);

        let read_bytes = metrics.read_bytes.get();
        disk.sleep(Duration::from_secs(60)).await;
        assert_eq!(metrics.read_bytes.get(), read_bytes);
    })
    .unwrap();
}

#[test]
fn scrub_restores_the_newest_segment_from_memory() {
    let disk = FakeDisk::new(1);
    with_open_log(&disk, scrubbed(1 << 30), async |store, _| {
        for seq in 0..3 {
            publish(store, 1, seq, BYTES, true).await;
            sync(store).await;
        }
        flip_body(&disk, 2);
        let (name, _) = find_body(&disk, 0);
        let offset = frames(&disk, &name, Kind::Commit)[0];
        invert_byte(&disk, &name, offset);
        disk.sleep(Duration::from_secs(5)).await;
    })
    .unwrap();
    assert_whole(&disk, 3);
}

#[test]
fn what_is_set_aside_is_bounded() {
    let disk = FakeDisk::new(1);
    with_open_log(&disk, small_options(), async |store, _| {
        for seq in 1..=300 {
            publish(store, 1, seq, 100, true).await;
        }
    })
    .unwrap();
    for seq in 1..=300 {
        let (name, offset) = disk.device().search(&body(seq, 100)).remove(0);
        disk.device().flip_bit(&name, offset, 0);
    }
    with_open_log(&disk, small_options(), async |store, _| {
        until_idle().await;
        assert_eq!(store.damaged(QUEUE, 1000).len(), 300);
    })
    .unwrap();
    let files = disk.device().files();
    let kept = files.iter().filter(|(name, _)| name.ends_with(".damaged"));
    assert_eq!(kept.count(), 256);
}

#[test]
fn hung_disk_shows_and_leaves_room_for_transient_messages() {
    let disk = FakeDisk::new(1);
    let options = small_options();
    let metrics = options.metrics.clone();
    let waited = || metrics.io.check(disk.device().now()).as_secs();
    with_open_log(&disk, options, async |store, _| {
        until_idle().await;
        disk.device().hang();
        let mut seq = 0;
        while !store.is_congested() {
            publish(store, 1, seq, BYTES, true).await;
            disk.sleep(Duration::from_millis(1)).await;
            seq += 1;
        }
        waited();
        disk.sleep(Duration::from_secs(30)).await;
        assert_eq!(waited(), 30);
        assert_eq!(store.transient_room(), TransientRoom::Ample);

        disk.device().release();
        until(store, || !store.is_congested()).await;
        sync(store).await;
        assert_eq!(waited(), 0);
    })
    .unwrap();
}
