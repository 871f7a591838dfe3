//! The store with direct I/O on a real file system.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use futures_lite::future;
use lepus::base::{IoBackend, QueueId, Seq};
use lepus::runtime::disk::{DirectDisk, Disk, block_on};
use lepus::storage::{Error, Options, Recovered, Store};

use crate::client::{body, publish, read, sync, try_read, until};

pub fn directory() -> tempfile::TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

pub fn small_options() -> Options {
    Options {
        cache_bytes: 512 << 10,
        commit_bytes: 64 << 10,
        min_file_bytes: 64 << 10,
        segment_bytes: 256 << 10,
        ..Options::default()
    }
}

pub fn with_open_log(
    path: &Path,
    options: Options,
    work: impl AsyncFnOnce(&Store<DirectDisk>, HashMap<QueueId, Recovered>),
) -> Result<(), Error> {
    with_log_on(IoBackend::IoUring, path, options, work)
}

/// Opens a log, does `work` beside its driver, and closes it.
fn with_log_on(
    backend: IoBackend,
    path: &Path,
    options: Options,
    work: impl AsyncFnOnce(&Store<DirectDisk>, HashMap<QueueId, Recovered>),
) -> Result<(), Error> {
    let session = async {
        let (store, recovered) =
            Store::open(DirectDisk::open(path).unwrap(), options, |_| true).await?;
        let client = async {
            work(&store, recovered).await;
            store.close();
            future::pending().await
        };
        future::or(store.run(), client).await
    };
    block_on(backend, session).unwrap()
}

/// Flips a bit in the middle of a body, and returns the file and offset of that body.
pub fn damage_body(log: &Path, body: &[u8]) -> (PathBuf, u64) {
    let mut paths = log.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let find = |path: PathBuf| {
        let offset = memchr::memmem::find(&std::fs::read(&path).unwrap(), body)?;
        Some((offset as u64, path))
    };
    let (offset, path) = paths.find_map(find).unwrap();
    let middle = body.len() / 2;
    File::options()
        .write(true)
        .open(&path)
        .unwrap()
        .write_all_at(&[body[middle] ^ 1], offset + middle as u64)
        .unwrap();
    (path, offset)
}

/// Fills several segments with messages 0 to 999 of queue 1.
pub fn fill(path: &Path) {
    with_open_log(path, small_options(), async |store, _| {
        for seq in 0..1000 {
            publish(store, 1, seq, 1000, true).await;
        }
    })
    .unwrap();
}

#[test]
fn durable_messages_of_any_size_return_and_nothing_else_does() {
    write_and_read_back(IoBackend::IoUring, IoBackend::Epoll);
    write_and_read_back(IoBackend::Epoll, IoBackend::IoUring);
}

fn write_and_read_back(writer: IoBackend, reader: IoBackend) {
    let temp = directory();
    let sizes = [0, 1, 4096, 300_000, 20 << 20, 7];
    with_log_on(writer, temp.path(), Options::default(), async |store, _| {
        for (seq, bytes) in (0..).zip(sizes) {
            publish(store, 1, seq, bytes, true).await;
            publish(store, 2, seq, bytes, false).await;
        }
        publish(store, 1, 9, 10, true).await;
        sync(store).await;
        store.remove(QueueId(1), Seq(9));
    })
    .unwrap();
    with_log_on(
        reader,
        temp.path(),
        Options::default(),
        async |store, recovered| {
            assert_eq!(
                (recovered.len(), recovered[&QueueId(1)].messages.len()),
                (1, sizes.len())
            );
            for (seq, bytes) in (0..).zip(sizes) {
                assert!(read(store, 1, seq).await == body(seq, bytes));
            }
        },
    )
    .unwrap();
}

#[test]
fn transient_messages_touch_the_disk_only_when_memory_is_short() {
    let temp = directory();
    let options = small_options();
    let metrics = options.metrics.clone();
    with_open_log(temp.path(), options, async |store, _| {
        let written_at_start = metrics.written_bytes.get();
        for seq in 0..3000 {
            publish(store, 1, seq, 1000, false).await;
            store.remove(QueueId(1), Seq(seq));
            future::yield_now().await;
        }
        assert_eq!(metrics.written_bytes.get(), written_at_start);
        for seq in 3000..6000 {
            publish(store, 1, seq, 1000, false).await;
        }
        for seq in 3000..6000 {
            assert_eq!(read(store, 1, seq).await, body(seq, 1000));
            assert!(metrics.cache_bytes.get() < 600 << 10);
        }
    })
    .unwrap();
}

#[test]
fn damage_that_a_read_finds_is_set_aside_and_the_rest_is_served() {
    let temp = directory();
    fill(temp.path());
    let (_, offset) = damage_body(temp.path(), &body(17, 1000));
    with_open_log(temp.path(), small_options(), async |store, _| {
        for seq in 0..1000 {
            let expected = (seq != 17).then(|| body(seq, 1000));
            assert_eq!(try_read(store, 1, seq).await, expected);
        }
    })
    .unwrap();
    let kept = std::fs::read(temp.path().join(format!("1-{offset}.damaged"))).unwrap();
    assert!(kept.len() == 1000 && kept[..500] == body(17, 500));
}

#[test]
fn damage_to_the_last_commit_is_not_taken_for_a_torn_tail() {
    let temp = directory();
    with_open_log(temp.path(), small_options(), async |store, _| {
        publish(store, 1, 5, 1000, true).await
    })
    .unwrap();
    damage_body(temp.path(), &body(5, 1000));
    with_open_log(temp.path(), small_options(), async |store, _| {
        until(store, || store.is_damaged(QueueId(1), Seq(5))).await;
    })
    .unwrap();
}

#[test]
fn file_that_is_unlinked_while_it_is_opened_causes_no_panic() {
    let temp = directory();
    let disk = DirectDisk::open(temp.path()).unwrap();
    let path = disk.path("file");
    block_on(IoBackend::IoUring, async move {
        for unlink_at in 0..8 {
            File::create(&path).unwrap();
            let mut open = std::pin::pin!(disk.open("file"));
            let mut poll_count = 0;
            let opened = future::poll_fn(|context| {
                if poll_count == unlink_at {
                    std::fs::remove_file(&path).unwrap();
                }
                poll_count += 1;
                open.as_mut().poll(context)
            });
            if let Err(error) = opened.await {
                assert_eq!(error.kind(), std::io::ErrorKind::NotFound);
            }
        }
    })
    .unwrap();
}

#[test]
fn loss_of_any_file_with_messages_is_noticed() {
    let temp = directory();
    fill(temp.path());
    let mut noticed = 0;
    let files = temp.path().read_dir().unwrap();
    let paths: Vec<_> = files.map(|entry| entry.unwrap().path()).collect();
    for path in paths {
        let bytes = std::fs::read(&path).unwrap();
        if bytes.iter().any(|&byte| byte != 0) {
            for damaged in [&bytes[..8192], &[]] {
                std::fs::write(&path, damaged).unwrap();
                assert!(matches!(
                    with_open_log(temp.path(), small_options(), async |_, _| {}),
                    Err(Error::Damaged { .. })
                ));
            }
            std::fs::remove_file(&path).unwrap();
            assert!(matches!(
                with_open_log(temp.path(), small_options(), async |_, _| {}),
                Err(Error::Damaged { .. })
            ));
            std::fs::write(&path, bytes).unwrap();
            noticed += 1;
        }
    }
    assert!(noticed >= 4);
    with_open_log(temp.path(), small_options(), async |_, found| {
        assert_eq!(found[&QueueId(1)].messages.len(), 1000)
    })
    .unwrap();
}
