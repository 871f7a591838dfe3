//! What is left of one log: which files it needs, what is wrong with them, and which messages are still whole.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use futures_lite::future::{self, poll_fn};

use super::remains::Remains;
use super::{Fault, Tally, read_what_can_be};
use crate::message::{QueueId, Returns, SeqSet};
use crate::runtime::disk::DirectDisk;
use crate::store::format::notes::{Change, EntryReader, Message};
use crate::store::format::segment::{self, STARTED_NAME, Slot};
use crate::store::{Error, Options, Store, Target};

#[derive(Default)]
pub struct Salvage {
    path: PathBuf,
    /// The needed segments with their numbers, oldest first.
    segments: Vec<(u64, Slot, Remains)>,
    dead: HashMap<(u64, u32), u64>,
    returns: HashMap<(u64, u32), Returns>,
    pub faults: Vec<Fault>,
    /// Whether messages or acks are lost without a trace.
    pub has_gap: bool,
}

impl Salvage {
    /// Reads every file, and tells `advance` the size of each.
    pub fn survey(path: &Path, advance: &dyn Fn(u64)) -> Result<Self, Error> {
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
            files.insert(slot, Remains::of(&file));
            advance(file.len() as u64);
        }
        salvage.choose_segments(files);
        for change in salvage
            .segments
            .iter()
            .flat_map(|(_, _, remains)| &remains.changes)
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

    pub fn needed_bytes(&self) -> u64 {
        self.segments
            .iter()
            .map(|(_, _, remains)| remains.file_bytes as u64)
            .sum()
    }

    /// A message that is there twice, because the note of its move is lost, counts once.
    pub fn tallies(&self) -> BTreeMap<QueueId, Tally> {
        let mut queues = BTreeMap::<_, [SeqSet; 2]>::new();
        for (number, _, remains) in &self.segments {
            let mut reader = EntryReader::new(&remains.entries);
            while let Ok(Some(message)) = reader.next_message() {
                let is_bad = remains.bad_bodies.contains(&message.offset);
                for (_, target) in self.live_entries(*number, &message) {
                    queues.entry(target.queue).or_default()[usize::from(is_bad)].insert(target.seq);
                }
            }
        }
        let tally = |[whole, bad]: [SeqSet; 2]| Tally {
            whole: whole.len() as u64,
            lost: bad.iter().filter(|&seq| !whole.contains(seq)).count() as u64,
            last_seq: whole
                .iter()
                .last()
                .max(bad.iter().last())
                .unwrap_or_default(),
        };
        queues
            .into_iter()
            .map(|(queue, seqs)| (queue, tally(seqs)))
            .collect()
    }

    /// Writes the whole messages to a new log in the empty directory `to`.
    pub async fn copy(&self, to: &Path, advance: &dyn Fn(u64)) -> Result<(), Error> {
        let disk = DirectDisk::open(to).map_err(|cause| Error::io("open", to, cause))?;
        let (store, _) = Store::open(disk, Options::default(), |_| true).await?;
        let copy = async {
            let mut copied = HashMap::new();
            for segment in &self.segments {
                self.copy_segment(segment, &store, &mut copied)?;
                let ticket = store.ticket();
                while store.synced() < ticket {
                    if store.is_full() {
                        return Err(Error::Full {
                            path: to.to_owned(),
                        });
                    }
                    poll_fn(|cx| store.poll_progress(cx)).await;
                }
                advance(segment.2.file_bytes as u64);
            }
            store.close();
            future::pending().await
        };
        future::or(store.run(), copy).await
    }

    fn copy_segment(
        &self,
        &(number, slot, ref remains): &(u64, Slot, Remains),
        store: &Store<DirectDisk>,
        copied: &mut HashMap<QueueId, SeqSet>,
    ) -> Result<(), Error> {
        let (file, mut reader) = (
            read_what_can_be(&self.file(slot))?,
            EntryReader::new(&remains.entries),
        );
        while let Ok(Some(message)) = reader.next_message() {
            if remains.bad_bodies.contains(&message.offset) {
                continue;
            }
            // The new log gives the body a new checksum, so this reading of it must be checked too.
            let body = remains
                .verify(&file, &message)
                .ok_or_else(|| Error::Damaged {
                    path: self.file(slot),
                    offset: message.offset as u64,
                    what: "a message reads differently each time",
                })?;
            let is_new = |(_, target): &(u32, Target)| {
                copied.entry(target.queue).or_default().insert(target.seq)
            };
            let (entries, targets): (Vec<_>, Vec<_>) =
                self.live_entries(number, &message).filter(is_new).unzip();
            store.append(body, message.meta, &targets);
            for (entry, target) in entries.into_iter().zip(targets) {
                if let Some(&returns) = self.returns.get(&(number, entry)) {
                    store.set_returns(target.queue, target.seq, returns);
                }
            }
        }
        Ok(())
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
    fn choose_segments(&mut self, mut files: BTreeMap<Slot, Remains>) {
        let starts = files
            .iter()
            .filter_map(|(&slot, remains)| Some((slot, remains.start.clone()?)));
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
        let starts = files.values().filter_map(|remains| remains.start.as_ref());
        let ends: HashMap<_, _> = starts
            .map(|start| (start.number.wrapping_sub(1), start.previous_end))
            .collect();
        for slot in needed {
            let Some(remains) = files.remove(&slot) else {
                self.lose(self.file(slot), "the file is missing");
                continue;
            };
            let own_number = remains
                .number()
                .or(successors.contains(&slot).then_some(number + 1));
            let known_end = own_number.and_then(|number| ends.get(&number));
            let is_short = remains.seal.is_none() && known_end != Some(&remains.commits_end);
            let is_open =
                own_number >= Some(number) || own_number == Some(first_unsealed) && !is_short;
            // Without its number, a segment cannot be matched with its acks.
            self.has_gap |= remains.has_gap || own_number.is_none() || is_short && !is_open;
            for (offset, what) in remains
                .damage
                .iter()
                .copied()
                .chain(remains.index_damage.filter(|_| !is_open))
            {
                self.faults.push(Fault {
                    path: self.file(slot),
                    offset: offset as u64,
                    what,
                });
            }
            self.segments.push((own_number.unwrap_or(0), slot, remains));
        }
        self.segments.sort_by_key(|&(number, ..)| number);
    }

    /// The files that came after the newest start that can be read. There are some only if that segment is sealed.
    fn successors(
        &mut self,
        files: &BTreeMap<Slot, Remains>,
        newest: Option<Slot>,
        older: &BTreeSet<Slot>,
    ) -> Vec<Slot> {
        let newest = newest.map(|slot| &files[&slot]);
        let was_started =
            || self.path.join(STARTED_NAME).exists() || files.keys().any(|&slot| slot > 0);
        if !newest.map_or_else(was_started, |newest| newest.seal.is_some()) {
            return Vec::new();
        }
        let is_newer = |slot: &Slot, remains: &Remains| match remains.number() {
            Some(number) => Some(number) > newest.and_then(Remains::number),
            None => remains.has_frames && !older.contains(slot),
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

pub fn slots(log: &Path) -> Result<Vec<Slot>, Error> {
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
