//! The driver's loops that reclaim space: one copies what is live out of sparse segments, one sweeps dropped queues.

use std::collections::VecDeque;
use std::ops::Range;

use futures_lite::future::yield_now;
use smallvec::SmallVec;

use super::files::RETRY_DELAY;
use super::loads::{MAX_GAP_BYTES, blocks};
use super::segments::Segments;
use super::state::State;
use super::{Log, Options};
use crate::message::Meta;
use crate::runtime::disk::Disk;
use crate::store::format::frame;
use crate::store::format::notes::EntryReader;
use crate::store::format::segment::Slot;
use crate::store::{Error, Target};

/// How many messages either loop handles before it lets the shard run.
const SLICE_MESSAGES: usize = 2048;
/// Compaction starts when sealed segments take 1.5 times their live bytes, and this many segments more.
const SLACK_SEGMENTS: usize = 3;
/// Publishers wait when they take 1.75 times their live bytes, and this many segments more.
const MAX_SLACK_SEGMENTS: usize = 6;

/// Messages that have been read from a sparse segment and wait for a commit.
#[derive(Default)]
pub struct Moves {
    queue: VecDeque<Move>,
    bytes: usize,
    is_due: bool,
    was_refused: bool,
}

pub struct Move {
    pub body: Vec<u8>,
    pub meta: Meta,
    pub targets: SmallVec<[Target; 1]>,
}

impl Moves {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_due(&self) -> bool {
        self.is_due && !self.queue.is_empty()
    }

    pub fn front(&self) -> Option<&Move> {
        self.queue.front()
    }

    pub fn pop(&mut self) {
        self.bytes -= self.queue.pop_front().map_or(0, |gone| gone.bytes());
    }

    /// There is no room for them, so the compactor must give up its segment for now.
    pub fn refuse(&mut self) {
        *self = Self {
            was_refused: true,
            ..Self::default()
        };
    }
}

impl Move {
    fn bytes(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

pub fn lags(segments: &Segments, options: &Options) -> bool {
    let sealed = segments.sealed();
    sealed.file_bytes + segments.retiring_bytes()
        > sealed.live_bytes / 4 * 7 + MAX_SLACK_SEGMENTS * options.segment_bytes
}

#[derive(Clone, Copy)]
struct Victim {
    slot: Slot,
    number: u64,
    salt: u64,
    file_bytes: usize,
}

pub async fn run<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        let victim = log.until(|state| choose(state)).await;
        let outcome = copy_forward(log, victim).await;
        let was_refused = log.change(|state| {
            // If the segment emptied meanwhile, its file may have been recycled under the reads.
            if let Some(segment) = state.segments.find(victim.slot, victim.number) {
                outcome?;
                if segment.live_entries == 0 {
                    state.segments.retire(victim.slot);
                }
            }
            Ok::<_, Error>(std::mem::take(&mut state.moves).was_refused)
        })?;
        if was_refused {
            log.files.disk.sleep(5 * RETRY_DELAY).await
        } else {
            yield_now().await
        }
    }
}

fn choose(state: &State) -> Option<Victim> {
    // What a dropped queue holds is about to be free, and need not be copied.
    if !state.dropped.is_empty() || state.is_closing {
        return None;
    }
    let sealed = state.segments.sealed();
    let excess_bytes = sealed.file_bytes.saturating_sub(sealed.live_bytes / 2 * 3);
    let is_over = excess_bytes > SLACK_SEGMENTS * state.options.segment_bytes;
    if !(is_over || state.is_full() || state.is_idle && excess_bytes > 0) {
        return None;
    }
    let (slot, segment) = state.segments.emptiest()?;
    let (file_bytes, live_bytes) = (segment.usage.file_bytes, segment.usage.live_bytes);
    (is_over || live_bytes < file_bytes / 3).then_some(Victim {
        slot,
        number: segment.number,
        salt: segment.salt,
        file_bytes,
    })
}

async fn copy_forward<D: Disk>(log: &Log<D>, victim: Victim) -> Result<(), Error> {
    let has_live_entries = |state: &State| {
        !state.moves.was_refused
            && state
                .segments
                .find(victim.slot, victim.number)
                .is_some_and(|it| it.live_entries > 0)
    };
    if !has_live_entries(&log.state.borrow()) {
        return Ok(());
    }
    let index = log
        .files
        .read_index(victim.slot, victim.salt, victim.file_bytes)
        .await?;
    let malformed = |_| log.files.damaged(victim.slot, 0, "the index is malformed");
    let (mut reader, mut run, mut seen) = (
        EntryReader::new(&index.entries),
        Vec::<(Range<usize>, Move)>::new(),
        0,
    );
    while let Some(message) = reader.next_message().map_err(malformed)? {
        let targets: SmallVec<_> = {
            let state = log.state.borrow();
            if !has_live_entries(&state) {
                return Ok(());
            }
            let ledger = &state.segments.get(victim.slot).ledger;
            message
                .entries()
                .filter(|&(entry, _)| !ledger.is_dead(entry))
                .map(|(_, target)| target)
                .collect()
        };
        if let (Some((first, _)), Some((last, _))) = (run.first(), run.last())
            && (message.offset > last.end + MAX_GAP_BYTES
                || message.offset > first.start + log.options.commit_bytes / 2
                || run.len() >= SLICE_MESSAGES)
        {
            read_run(log, victim, std::mem::take(&mut run)).await?;
        }
        if !targets.is_empty() {
            run.push((
                message.record(),
                Move {
                    body: Vec::new(),
                    meta: message.meta,
                    targets,
                },
            ));
        }
        seen += 1;
        if seen % SLICE_MESSAGES == 0 {
            yield_now().await;
        }
    }
    read_run(log, victim, run).await?;
    hand_to_writer(log).await;
    Ok(())
}

/// Reads neighbouring messages at once, and queues them.
async fn read_run<D: Disk>(
    log: &Log<D>,
    victim: Victim,
    run: Vec<(Range<usize>, Move)>,
) -> Result<(), Error> {
    let (Some((first, _)), Some((last, _))) = (run.first(), run.last()) else {
        return Ok(());
    };
    let range = blocks(first.start..last.end);
    let bytes = log.files.read(victim.slot, range.clone()).await?;
    for (record, mut next) in run {
        let stored = &bytes[record.start - range.start..record.end - range.start];
        let body = frame::verify_body(victim.salt, record.start as u64, stored);
        next.body = body
            .ok_or_else(|| {
                log.files
                    .damaged(victim.slot, record.start, "a message fails its checksum")
            })?
            .to_vec();
        let moves = &mut log.state.borrow_mut().moves;
        moves.bytes += next.bytes();
        moves.queue.push_back(next);
    }
    if log.state.borrow().moves.bytes >= log.options.commit_bytes / 2 {
        hand_to_writer(log).await;
    }
    Ok(())
}

async fn hand_to_writer<D: Disk>(log: &Log<D>) {
    log.change(|state| state.moves.is_due = true);
    log.until(|state| {
        state
            .moves
            .queue
            .is_empty()
            .then(|| state.moves.is_due = false)
    })
    .await;
}

/// Removes the messages of dropped queues, a slice at a time.
pub async fn sweep<D: Disk>(log: &Log<D>) -> Result<(), Error> {
    loop {
        log.until(|state| (!state.dropped.is_empty()).then_some(()))
            .await;
        log.change(|state| {
            for _ in 0..SLICE_MESSAGES {
                let Some((queue, places)) = state.dropped.last_mut() else {
                    break;
                };
                let (queue, Some((seq, place))) = (*queue, places.first()) else {
                    state.dropped.pop();
                    continue;
                };
                places.remove(seq);
                state.release(queue, seq, place.unpack());
            }
        });
        yield_now().await;
    }
}
