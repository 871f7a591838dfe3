//! What a shard does with a store, for tests that run beside its driver.

use std::task::Poll;

use futures_lite::future::poll_fn;
use lepus::base::{QueueId, Seq};
use lepus::message::Meta;
use lepus::runtime::disk::Disk;
use lepus::storage::{Store, Target};

/// Bytes that no other message has, and that can be made again to check them.
pub fn body(id: u64, bytes: usize) -> Vec<u8> {
    let mut body = id
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .to_le_bytes()
        .repeat(bytes.div_ceil(8));
    body.truncate(bytes);
    body
}

/// Waits for `condition`, which is checked again only when the store reports progress.
pub async fn until<D: Disk>(store: &Store<D>, mut condition: impl FnMut() -> bool) {
    poll_fn(|context| {
        while !condition() {
            std::task::ready!(store.poll_progress(context));
        }
        Poll::Ready(())
    })
    .await;
}

pub async fn sync<D: Disk>(store: &Store<D>) {
    let lsn = store.request_sync();
    until(store, || store.synced() >= lsn).await;
}

/// Appends `body(seq, bytes)`, as soon as the store is not congested.
pub async fn publish<D: Disk>(store: &Store<D>, queue: u64, seq: u64, bytes: usize, durable: bool) {
    until(store, || !store.is_congested()).await;
    store.append(
        &body(seq, bytes),
        Meta::new(bytes, 0),
        &[Target {
            queue: QueueId(queue),
            seq: Seq(seq),
            durable,
        }],
    );
}

pub async fn read<D: Disk>(store: &Store<D>, queue: u64, seq: u64) -> Vec<u8> {
    let body = try_read(store, queue, seq).await;
    body.expect("the message is whole")
}

/// Returns `None` for a damaged message. It tries again only when the store names the queue.
pub async fn try_read<D: Disk>(store: &Store<D>, queue: u64, seq: u64) -> Option<Vec<u8>> {
    let queue = QueueId(queue);
    store.take_loaded(&mut Vec::new());
    loop {
        let body = store.read(queue, Seq(seq), <[u8]>::to_vec);
        if body.is_some() || store.is_damaged(queue, Seq(seq)) {
            return body;
        }
        store.prefetch(queue, (seq..seq + 60).map(Seq));
        let mut loaded = Vec::new();
        until(store, || {
            store.take_loaded(&mut loaded);
            loaded.contains(&queue)
        })
        .await;
    }
}
