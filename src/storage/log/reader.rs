//! The driver's loop that carries out the reads that the read scheduler plans, a few at a time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_lite::future::poll_fn;

use super::Log;
use super::read_scheduler::PlannedRead;
use crate::runtime::disk::Disk;
use crate::storage::Error;

const MAX_READS_IN_FLIGHT: usize = 16;
const MAX_BYTES_IN_FLIGHT: usize = 1 << 20;

struct ReadInFlight<F> {
    bytes: usize,
    future: Pin<Box<F>>,
}

/// Returns only with an error.
pub(super) async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    let mut in_flight = Vec::new();
    poll_fn(|context| {
        loop {
            while has_capacity(&in_flight) {
                let Some(planned) = log.state.borrow_mut().reads.pop_planned_read() else {
                    break;
                };
                in_flight.push(ReadInFlight {
                    bytes: planned.range.len(),
                    future: Box::pin(read(log, planned)),
                });
            }
            ready!(poll_any(&mut in_flight, context))?;
        }
    })
    .await
}

fn has_capacity<F>(in_flight: &[ReadInFlight<F>]) -> bool {
    let bytes: usize = in_flight.iter().map(|read| read.bytes).sum();
    in_flight.len() < MAX_READS_IN_FLIGHT && bytes < MAX_BYTES_IN_FLIGHT
}

/// Removes the first read that has finished, and returns its result.
fn poll_any<F: Future>(
    in_flight: &mut Vec<ReadInFlight<F>>,
    context: &mut Context<'_>,
) -> Poll<F::Output> {
    for index in 0..in_flight.len() {
        if let Poll::Ready(result) = in_flight[index].future.as_mut().poll(context) {
            in_flight.swap_remove(index);
            return Poll::Ready(result);
        }
    }
    Poll::Pending
}

async fn read<D: Disk>(log: &Log<D>, planned: PlannedRead) -> Result<(), Error> {
    let result = log.files.read(planned.slot, planned.range.clone()).await;
    let state = &mut *log.state.borrow_mut();
    let bytes = match state.segments.find(planned.slot, planned.segment) {
        Some(_) => Some(result?),
        // The segment was retired during the read, so neither bytes nor an error mean anything.
        None => None,
    };
    state
        .reads
        .finish(planned, bytes, &state.queues, &state.segments);
    state.report_failed_checksums();
    state.trim_cache();
    if state.reads.wanted_sizes.first().is_some() {
        state.wake_driver();
    }
    Ok(())
}
