//! The driver's loop that carries out the planned reads, a few at a time.

use std::task::Poll;

use futures_lite::future::poll_fn;

use super::Log;
use super::read_scheduler::Load;
use crate::runtime::disk::Disk;
use crate::storage::Error;

const MAX_READS: usize = 16;
const MAX_READING_BYTES: usize = 1 << 20;

pub(crate) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    let mut reads = Vec::new();
    poll_fn(|cx| {
        loop {
            while reads.len() < MAX_READS
                && reads.iter().map(|(bytes, _)| bytes).sum::<usize>() < MAX_READING_BYTES
            {
                let Some(load) = log.state.borrow_mut().reads.next_load() else {
                    break;
                };
                reads.push((load.range.len(), Box::pin(read(log, load))));
            }
            let mut results = reads
                .iter_mut()
                .map(|(_, read)| read.as_mut().poll(cx))
                .enumerate();
            let Some((index, Poll::Ready(result))) = results.find(|(_, poll)| poll.is_ready())
            else {
                return Poll::Pending;
            };
            result?;
            drop(reads.swap_remove(index));
        }
    })
    .await
}

async fn read<D: Disk>(log: &Log<D>, load: Load) -> Result<(), Error> {
    let result = log.files.read(load.slot, load.range.clone()).await;
    let state = &mut *log.state.borrow_mut();
    let bytes = state
        .segments
        .find(load.slot, load.segment)
        .map(|_| result)
        .transpose()?;
    state
        .reads
        .finish(load, bytes, &state.queues, &state.segments);
    state.note_bad_bodies();
    state.trim_cache();
    Ok(())
}
