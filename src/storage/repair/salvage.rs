//! What is left of one log: which files it needs, what is wrong with them, and which messages are still whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use futures_lite::future::{self, poll_fn};

use super::{DamagedSegment, Fault, Messages, QueueEdit, read_what_can_be};
use crate::base::{QueueId, Seq, SeqSet};
use crate::message::DeliveryState;
use crate::runtime::disk::DirectDisk;
use crate::storage::format::notes::{Change, EntryReader, Message};
use crate::storage::format::segment::{self, STARTED_NAME, Slot};
use crate::storage::{Error, Options, Store, Target};

#[derive(Default)]
pub(crate) struct Salvage {
    path: PathBuf,
    /// The needed segments with their numbers, oldest first.
    segments: Vec<(u64, Slot, DamagedSegment)>,
    dead: HashMap<(u64, u32), u64>,
    returns: HashMap<(u64, u32), DeliveryState>,
    pub(crate) faults: Vec<Fault>,
    /// Whether messages or acks are lost without a trace.
    pub(crate) has_gap: bool,
    /// How the copy is to differ from what is whole.
    pub(crate) edits: BTreeMap<QueueId, QueueEdit>,
}

impl Salvage {
    /// Reads every file, and tells `advance` the size of each.
    pub(crate) fn survey(
        path: &Path,
        had_files: bool,
        advance: &dyn Fn(u64),
    ) -> Result<Self, Error> {
        let mut salvage = Self {
            path: path.to_owned(),
            ..Self::default()
        };
        if !path.is_dir() {
            salvage.lose(path.to_owned(), "the directory is missing");
            return Ok(salvage);
        }
        let mut files = BTreeMap::new();
        for slot in slots(path)? {
            let file = read_what_can_be(&salvage.file(slot))?;
            files.insert(slot, DamagedSegment::of(&file));
            advance(file.len() as u64);
        }
        if had_files && files.is_empty() {
            salvage.lose(path.to_owned(), "all segments are missing");
            return Ok(salvage);
        }
        salvage.choose_segments(files);
        for change in salvage
            .segments
            .iter()
            .flat_map(|(_, _, damaged)| &damaged.changes)
        {
            match *change {
                Change::Dead {
                    segment,
                    word,
                    bits,
                } => *salvage.dead.entry((segment, word)).or_default() |= bits,
                Change::Returned {
                    segment,
                    entry,
                    returns,
                } => _ = salvage.returns.insert((segment, entry), returns),
                Change::Retired { .. } => {}
            }
        }
        Ok(salvage)
    }

    pub(crate) fn needed_bytes(&self) -> u64 {
        self.segments
            .iter()
            .map(|(_, _, damaged)| damaged.file_bytes as u64)
            .sum()
    }

    /// A message that is there twice, because the note of its move is lost, counts once.
    pub(crate) fn messages(&self) -> BTreeMap<QueueId, Messages> {
        let mut queues = BTreeMap::<_, Messages>::new();
        for (number, _, damaged) in &self.segments {
            let mut reader = EntryReader::new(&damaged.entries);
            while let Ok(Some(message)) = reader.next_message() {
                let is_bad = damaged.bad_bodies.contains(&message.offset);
                for (_, target) in self.live_entries(*number, &message) {
                    let queue = queues.entry(target.queue).or_default();
                    if !is_bad {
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
    pub(crate) fn read(
        &self,
        is_wanted: impl Fn(QueueId) -> bool,
    ) -> Result<BTreeMap<QueueId, BTreeMap<Seq, Bytes>>, Error> {
        let mut queues = BTreeMap::<_, BTreeMap<_, _>>::new();
        for (number, slot, damaged) in &self.segments {
            let mut file = Vec::new();
            let mut reader = EntryReader::new(&damaged.entries);
            while let Ok(Some(message)) = reader.next_message() {
                for (_, target) in self.live_entries(*number, &message) {
                    if !is_wanted(target.queue) || damaged.bad_bodies.contains(&message.offset) {
                        continue;
                    }
                    if file.is_empty() {
                        file = read_what_can_be(&self.file(*slot))?;
                    }
                    let body = self.verify(*slot, damaged, &file, &message)?;
                    let queue = queues.entry(target.queue).or_default();
                    queue.insert(target.seq, Bytes::copy_from_slice(body));
                }
            }
        }
        Ok(queues)
    }

    /// Writes the whole messages to a new log in the empty directory `to`.
    pub(crate) async fn copy(&self, to: &Path, advance: &dyn Fn(u64)) -> Result<(), Error> {
        let disk = DirectDisk::open(to).map_err(|cause| Error::io("open", to, cause))?;
        let (store, _) = Store::open(disk, Options::default(), |_| true).await?;
        let copy = async {
            let mut copied = HashMap::new();
            for segment in &self.segments {
                self.copy_segment(segment, &store, &mut copied)?;
                sync(&store, to).await?;
                advance(segment.2.file_bytes as u64);
            }
            for (&queue, edit) in &self.edits {
                edit.write_added(queue, &store);
                sync(&store, to).await?;
            }
            store.close();
            future::pending().await
        };
        future::or(store.run(), copy).await
    }

    fn copy_segment(
        &self,
        &(number, slot, ref damaged): &(u64, Slot, DamagedSegment),
        store: &Store<DirectDisk>,
        copied: &mut HashMap<QueueId, SeqSet>,
    ) -> Result<(), Error> {
        let (file, mut reader) = (
            read_what_can_be(&self.file(slot))?,
            EntryReader::new(&damaged.entries),
        );
        while let Ok(Some(message)) = reader.next_message() {
            if damaged.bad_bodies.contains(&message.offset) {
                continue;
            }
            // The new log gives the body a new checksum, so this reading of it must be checked too.
            let body = self.verify(slot, damaged, &file, &message)?;
            let mut targets = Vec::new();
            let mut all_returns = Vec::new();
            for (entry, mut target) in self.live_entries(number, &message) {
                let mut returns = self.returns.get(&(number, entry)).copied();
                if let Some(edit) = self.edits.get(&target.queue) {
                    if edit.removed.contains(target.seq) {
                        continue;
                    }
                    returns = edit.returns.get(target.seq).or(returns);
                    target.seq = edit.renumber(target.seq);
                }
                if copied.entry(target.queue).or_default().insert(target.seq) {
                    targets.push(target);
                    all_returns.push(returns);
                }
            }
            store.append(body, message.meta, &targets);
            for (target, returns) in targets.into_iter().zip(all_returns) {
                if let Some(returns) = returns {
                    store.set_returns(target.queue, target.seq, returns);
                }
            }
        }
        Ok(())
    }

    fn verify<'a>(
        &self,
        slot: Slot,
        damaged: &DamagedSegment,
        file: &'a [u8],
        message: &Message,
    ) -> Result<&'a [u8], Error> {
        damaged.verify(file, message).ok_or_else(|| Error::Damaged {
            path: self.file(slot),
            offset: message.offset as u64,
            what: "a message reads differently each time",
        })
    }

    fn live_entries(&self, number: u64, message: &Message) -> impl Iterator<Item = (u32, Target)> {
        let is_dead = move |entry: u32| {
            self.dead
                .get(&(number, entry / 64))
                .is_some_and(|it| it >> (entry % 64) & 1 != 0)
        };
        message
            .entries()
            .filter(move |&(entry, target)| target.durable && !is_dead(entry))
    }

    /// Follows the newest start that can be read, and then whatever came after it.
    fn choose_segments(&mut self, mut files: BTreeMap<Slot, DamagedSegment>) {
        let starts = files
            .iter()
            .filter_map(|(&slot, damaged)| Some((slot, damaged.start.clone()?)));
        let newest = starts.max_by_key(|(_, start)| start.number);
        let number = newest.as_ref().map_or(0, |(_, start)| start.number);
        let mut needed: BTreeSet<Slot> = newest
            .iter()
            .flat_map(|(_, start)| start.slots_in_use())
            .collect();
        let newest = newest.map(|(slot, _)| slot);
        let successors = self.successors(&files, newest, &needed);
        needed.extend(newest);
        for change in newest
            .iter()
            .chain(&successors)
            .flat_map(|slot| &files[slot].changes)
        {
            if let Change::Retired { slot } = change {
                needed.remove(slot);
            }
        }
        needed.extend(&successors);

        // A crash may leave the segment before an empty one unsealed, and the next start seals it.
        let first_unsealed =
            number - u64::from(newest.is_some_and(|slot| number > 0 && !files[&slot].has_commits));
        let starts = files.values().filter_map(|damaged| damaged.start.as_ref());
        let ends: HashMap<_, _> = starts
            .map(|start| (start.number.wrapping_sub(1), start.previous_end))
            .collect();
        for slot in needed {
            let Some(damaged) = files.remove(&slot) else {
                self.lose(self.file(slot), "the file is missing");
                continue;
            };
            let own_number = damaged
                .number()
                .or(successors.contains(&slot).then_some(number + 1));
            let known_end = own_number.and_then(|number| ends.get(&number));
            let is_short = damaged.seal.is_none() && known_end != Some(&damaged.commits_end);
            let is_open =
                own_number >= Some(number) || own_number == Some(first_unsealed) && !is_short;
            // Without its number, a segment cannot be matched with its acks.
            self.has_gap |= damaged.has_gap || own_number.is_none() || is_short && !is_open;
            for (offset, what) in damaged
                .damage
                .iter()
                .copied()
                .chain(damaged.index_damage.filter(|_| !is_open))
            {
                self.faults.push(Fault {
                    path: self.file(slot),
                    offset: offset as u64,
                    what,
                });
            }
            self.segments.push((own_number.unwrap_or(0), slot, damaged));
        }
        self.segments.sort_by_key(|&(number, ..)| number);
    }

    /// The files that came after the newest start that can be read. There are some only if that segment is sealed.
    fn successors(
        &mut self,
        files: &BTreeMap<Slot, DamagedSegment>,
        newest: Option<Slot>,
        older: &BTreeSet<Slot>,
    ) -> Vec<Slot> {
        let newest = newest.map(|slot| &files[&slot]);
        let was_started =
            || self.path.join(STARTED_NAME).exists() || files.keys().any(|&slot| slot > 0);
        if !newest.map_or_else(was_started, |newest| newest.seal.is_some()) {
            return Vec::new();
        }
        let is_newer = |slot: &Slot, damaged: &DamagedSegment| match damaged.number() {
            Some(number) => Some(number) > newest.and_then(DamagedSegment::number),
            None => damaged.has_frames && !older.contains(slot),
        };
        let slots: Vec<_> = files
            .iter()
            .filter(|(slot, it)| is_newer(slot, it))
            .map(|(&slot, _)| slot)
            .collect();
        if slots.is_empty() {
            self.lose(self.path.clone(), "the newest segment is missing");
        }
        slots
    }

    fn lose(&mut self, path: PathBuf, what: &'static str) {
        self.faults.push(Fault {
            path,
            offset: 0,
            what,
        });
        self.has_gap = true;
    }

    fn file(&self, slot: Slot) -> PathBuf {
        self.path.join(segment::file_name(slot))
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
            if let Some(returns) = self.returns.get(seq) {
                store.set_returns(queue, target.seq, returns);
            }
        }
    }
}

async fn sync(store: &Store<DirectDisk>, path: &Path) -> Result<(), Error> {
    let lsn = store.lsn();
    while store.synced() < lsn {
        if store.is_full() {
            return Err(Error::Full {
                path: path.to_owned(),
            });
        }
        poll_fn(|cx| store.poll_progress(cx)).await;
    }
    Ok(())
}

pub(crate) fn slots(log: &Path) -> Result<Vec<Slot>, Error> {
    let names = || {
        log.read_dir()?
            .map(|entry| Ok(entry?.file_name()))
            .collect::<Result<Vec<_>, _>>()
    };
    let names = names().map_err(|cause| Error::io("list", log, cause))?;
    Ok(names
        .iter()
        .filter_map(|name| segment::slot_of(name.to_str()?))
        .collect())
}
