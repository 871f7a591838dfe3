//! What is left of one log: which messages are still live and whole, and how to copy them to a new
//! log. It never writes to the damaged one.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;

use bytes::Bytes;
use futures_lite::future::{self};

use super::selection::{NeededSegment, Selection};
use super::{
    DamagedSegment, Fault, Messages, ProgressCounter, QueueEdit, read_skipping_bad_blocks,
};
use crate::base::{QueueId, Seq, SeqSet};
use crate::message::DeliveryState;
use crate::runtime::disk::DirectDisk;
use crate::storage::format::Corruption;
use crate::storage::format::index_records::{Change, ENTRIES_PER_WORD, EntryReader, MessageRecord};
use crate::storage::format::segment::{self, Slot};
use crate::storage::{Error, Options, Store, Target};

#[derive(Default)]
pub(super) struct Salvage {
    /// Oldest first.
    segments: Vec<NeededSegment>,
    /// By segment number and word.
    tombstones: HashMap<(u64, u32), u64>,
    /// By segment number and entry.
    delivery_states: HashMap<(u64, u32), DeliveryState>,
    pub(super) faults: Vec<Fault>,
    /// Whether messages or acks are lost without a trace.
    pub(super) has_gap: bool,
    /// Changes to make while copying.
    pub(super) edits: BTreeMap<QueueId, QueueEdit>,
}

impl Salvage {
    /// Reads every file of a log. `had_files` says that the log is known to have had some.
    pub(super) fn check(
        path: &Path,
        had_files: bool,
        progress: &ProgressCounter,
    ) -> Result<Self, Error> {
        if !path.is_dir() {
            return Ok(Self::new(Selection::lost(
                path,
                Corruption::MISSING_DIRECTORY,
            )));
        }
        let mut files = BTreeMap::new();
        for slot in list_slots(path)? {
            let file = read_skipping_bad_blocks(&path.join(segment::file_name(slot)))?;
            files.insert(slot, DamagedSegment::read(&file));
            progress.add(file.len() as u64);
        }
        if had_files && files.is_empty() {
            return Ok(Self::new(Selection::lost(path, Corruption::NO_SEGMENTS)));
        }
        Ok(Self::new(Selection::new(path, files)))
    }

    fn new(selection: Selection) -> Self {
        let mut salvage = Self {
            faults: selection.faults,
            has_gap: selection.has_gap,
            ..Self::default()
        };
        for segment in &selection.segments {
            for &change in &segment.contents.changes {
                salvage.apply_change(change);
            }
        }
        salvage.segments = selection.segments;
        salvage
    }

    pub(super) fn is_damaged(&self) -> bool {
        !self.faults.is_empty()
    }

    /// How much a copy has to read.
    pub(super) fn needed_bytes(&self) -> u64 {
        self.segments
            .iter()
            .map(|segment| segment.contents.file_bytes as u64)
            .sum()
    }

    /// The live messages of each queue. One that is there twice, because the tombstone of its move
    /// is lost, counts once, and is whole if either copy is.
    pub(super) fn messages(&self) -> BTreeMap<QueueId, Messages> {
        let mut queues = BTreeMap::<_, Messages>::new();
        for segment in &self.segments {
            let mut reader = EntryReader::new(&segment.contents.entries);
            while let Ok(Some(message)) = reader.next_message() {
                let is_whole = segment.is_whole(&message);
                for (_, target) in self.live_entries(segment.number, &message) {
                    let queue = queues.entry(target.queue).or_default();
                    if is_whole {
                        queue.whole.insert(target.seq);
                        queue.lost.remove(target.seq);
                    } else if !queue.whole.contains(target.seq) {
                        queue.lost.insert(target.seq);
                    }
                }
            }
        }
        queues
    }

    /// Loads the whole messages of some queues.
    pub(super) fn read(
        &self,
        is_wanted: impl Fn(QueueId) -> bool,
    ) -> Result<BTreeMap<QueueId, BTreeMap<Seq, Bytes>>, Error> {
        let mut queues = BTreeMap::<_, BTreeMap<_, _>>::new();
        for segment in &self.segments {
            // It is read only if it has a wanted message.
            let mut file = Vec::new();
            let mut reader = EntryReader::new(&segment.contents.entries);
            while let Ok(Some(message)) = reader.next_message() {
                for (_, target) in self.live_entries(segment.number, &message) {
                    if !is_wanted(target.queue) || !segment.is_whole(&message) {
                        continue;
                    }
                    if file.is_empty() {
                        file = read_skipping_bad_blocks(&segment.path)?;
                    }
                    let body = segment.verify_again(&file, &message)?;
                    let queue = queues.entry(target.queue).or_default();
                    queue.insert(target.seq, Bytes::copy_from_slice(body));
                }
            }
        }
        Ok(queues)
    }

    /// Writes the whole messages to a new log in the empty directory `to`.
    pub(super) async fn copy(
        &self,
        to: &Path,
        progress: &ProgressCounter<'_>,
    ) -> Result<(), Error> {
        let disk = DirectDisk::open(to).map_err(|cause| Error::io("open", to, cause))?;
        let (store, _) = Store::open(disk, Options::default(), |_| true).await?;
        let copy = async {
            let mut copied = HashMap::new();
            for segment in &self.segments {
                self.copy_segment(segment, &store, &mut copied)?;
                store.sync(to).await?;
                progress.add(segment.contents.file_bytes as u64);
            }
            for (&queue, edit) in &self.edits {
                edit.write_added(queue, &store);
                store.sync(to).await?;
            }
            // The result is the driver's, which returns once it has closed the log.
            store.close();
            future::pending().await
        };
        future::or(store.run(), copy).await
    }

    fn apply_change(&mut self, change: Change) {
        match change {
            Change::Tombstones {
                segment,
                word,
                bits,
            } => {
                *self.tombstones.entry((segment, word)).or_default() |= bits;
            }
            Change::DeliveryStates {
                segment,
                word,
                bits,
                state,
            } => {
                for position in (0..ENTRIES_PER_WORD).filter(|position| bits & (1 << position) != 0)
                {
                    let entry = word * ENTRIES_PER_WORD + position;
                    self.delivery_states.insert((segment, entry), state);
                }
            }
            Change::Retired { .. } => {}
        }
    }

    /// `copied` has each queue's messages so far, so that none is copied twice.
    fn copy_segment(
        &self,
        segment: &NeededSegment,
        store: &Store<DirectDisk>,
        copied: &mut HashMap<QueueId, SeqSet>,
    ) -> Result<(), Error> {
        let file = read_skipping_bad_blocks(&segment.path)?;
        let mut reader = EntryReader::new(&segment.contents.entries);
        while let Ok(Some(message)) = reader.next_message() {
            if !segment.is_whole(&message) {
                continue;
            }
            let body = segment.verify_again(&file, &message)?;
            let mut targets = Vec::new();
            let mut delivery_states = Vec::new();
            for (entry, mut target) in self.live_entries(segment.number, &message) {
                let mut state = self.delivery_states.get(&(segment.number, entry)).copied();
                if let Some(edit) = self.edits.get(&target.queue) {
                    if edit.removed.contains(target.seq) {
                        continue;
                    }
                    state = edit.delivery_states.get(target.seq).or(state);
                    target.seq = edit.renumber(target.seq);
                }
                let is_first_copy = copied.entry(target.queue).or_default().insert(target.seq);
                if is_first_copy {
                    targets.push(target);
                    delivery_states.push(state);
                }
            }
            store.append(body, message.meta, &targets);
            for (target, state) in targets.into_iter().zip(delivery_states) {
                if let Some(state) = state {
                    store.save_delivery_state(target.queue, target.seq, state);
                }
            }
        }
        Ok(())
    }

    fn live_entries(
        &self,
        segment: u64,
        message: &MessageRecord,
    ) -> impl Iterator<Item = (u32, Target)> {
        message
            .entries()
            .filter(move |&(entry, target)| target.durable && !self.is_dead(segment, entry))
    }

    fn is_dead(&self, segment: u64, entry: u32) -> bool {
        let word = self.tombstones.get(&(segment, entry / ENTRIES_PER_WORD));
        word.is_some_and(|bits| bits & (1 << (entry % ENTRIES_PER_WORD)) != 0)
    }
}

impl NeededSegment {
    /// Whether the body passed its checksum when the log was checked.
    fn is_whole(&self, message: &MessageRecord) -> bool {
        !self.contents.bad_bodies.contains(&message.offset)
    }

    /// Checks a second reading of a whole body. A new log would give it a new checksum, and so hide
    /// any fault of this reading.
    fn verify_again<'a>(&self, file: &'a [u8], message: &MessageRecord) -> Result<&'a [u8], Error> {
        self.contents.verify(file, message).ok_or_else(|| {
            let what = "a message reads differently each time";
            Error::damaged(self.path.clone(), Corruption::at(message.offset, what))
        })
    }
}

impl QueueEdit {
    fn renumber(&self, seq: Seq) -> Seq {
        Seq(seq.0 + self.seq_offset)
    }

    fn write_added(&self, queue: QueueId, store: &Store<DirectDisk>) {
        for (&seq, (meta, message)) in &self.added {
            let target = Target {
                queue,
                seq: self.renumber(seq),
                durable: true,
            };
            store.append(message, *meta, &[target]);
            if let Some(state) = self.delivery_states.get(seq) {
                store.save_delivery_state(queue, target.seq, state);
            }
        }
    }
}

/// The slots of a log's segment files, in no order.
pub(super) fn list_slots(log: &Path) -> Result<Vec<Slot>, Error> {
    let cannot_list = |cause: io::Error| Error::io("list", log, cause);
    let mut slots = Vec::new();
    for file in log.read_dir().map_err(cannot_list)? {
        let name = file.map_err(cannot_list)?.file_name();
        if let Some(slot) = name.to_str().and_then(segment::slot_of) {
            slots.push(slot);
        }
    }
    Ok(slots)
}
