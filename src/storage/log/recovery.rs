//! Opening a log: finding its segments, reading their indexes, and telling a torn tail from damage.
//!
//! It needs no new disk space, and it writes nothing until it knows the log's state. It refuses to
//! open only if damage has made that unknowable.

use std::collections::{BTreeMap, HashMap};

use super::files::Files;
use super::location::{Location, QueueIndex, Queues};
use super::read_scheduler::MessageId;
use super::segments::Segments;
use super::set_aside::SetAside;
use super::spare_segments::{Spare, Spares};
use super::state::State;
use super::tombstones::TombstoneKey;
use super::writer::Head;
use super::{DriverState, Options, Recovered};
use crate::base::QueueId;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::correction::{correct_commits, correct_start};
use crate::storage::format::frame::{self, BLOCK_BYTES, Frame, Header, Kind};
use crate::storage::format::notes::{Change, EntryReader, Malformed};
use crate::storage::format::segment::{self, Index, STARTED_NAME, Scan, Seal, Slot, Start};

/// A segment that the log needs.
struct Found {
    slot: Slot,
    number: u64,
    salt: u64,
    file_bytes: usize,
    index: Index,
}

/// What is on the disk, before any of it is believed.
struct Survey<'a, D: Disk> {
    files: &'a Files<D>,
    file_bytes: BTreeMap<Slot, usize>,
    /// The number and salt of each file that starts like a segment.
    starts: BTreeMap<Slot, (u64, u64)>,
    /// Where each segment's commits end, by number, according to its successor's start.
    commits_ends: BTreeMap<u64, usize>,
    newest: Option<(Slot, Start)>,
    listing: Vec<(String, u64)>,
    /// For each file with damage that another copy or a correction has made up for, what and where.
    damaged_frames: BTreeMap<Slot, (usize, &'static str)>,
    /// The messages that fail their checksums in the commits that were read, with slot and offset.
    bad_bodies: Vec<(MessageId, Slot, usize)>,
    was_started: bool,
    /// What must be written before the log is used.
    mending: Vec<(Slot, usize, Vec<u8>)>,
}

pub(crate) async fn recover<D: Disk>(
    files: &Files<D>,
    options: &Options,
    is_live: impl Fn(QueueId) -> bool,
) -> Result<(State, DriverState, HashMap<QueueId, Recovered>), Error> {
    let mut survey = Survey::take(files).await?;
    let (slot, start) = match survey.newest.take() {
        Some(newest) => newest,
        None => survey.begin_log(options).await?,
    };
    let (newest, end) = survey.read_newest(slot, &start).await?;
    let head = Head {
        slot,
        end,
        index: newest.index.clone(),
    };
    let mut found = survey.read_sealed(&newest, &start, end).await?;
    found.push(newest);

    let mut replay = Replay::default();
    let malformed = |slot| move |Malformed| files.damaged(slot, 0, "the index is malformed");
    let slots: HashMap<u64, Slot> = found
        .iter()
        .map(|segment| (segment.number, segment.slot))
        .collect();
    found.iter().for_each(|it| {
        replay
            .segments
            .begin(it.slot, it.number, it.salt, it.file_bytes)
    });
    found.iter().try_for_each(|segment| {
        replay
            .changes(segment, &slots)
            .map_err(malformed(segment.slot))
    })?;
    let mut sealed = Vec::new();
    for segment in found {
        replay
            .entries(&segment, &is_live)
            .map_err(malformed(segment.slot))?;
        sealed
            .extend((segment.slot != slot).then_some((segment.slot, segment.index.entries.len())));
        survey.file_bytes.remove(&segment.slot);
    }
    let (queues, mut segments, recovered) = replay.finish();
    sealed
        .into_iter()
        .for_each(|(slot, entries_bytes)| segments.seal(slot, entries_bytes));

    let previous = slots.get(&start.number.wrapping_sub(1)).copied();
    survey.mend(previous.into_iter().chain([slot])).await?;
    let slots: Vec<Slot> = slots.into_values().collect();
    let spares = survey.gather_spares(slots.clone(), options).await?;

    let mut state = State::new(options.clone(), queues, segments, spares);
    state.head_end = end;
    for (slot, (offset, what)) in survey.damaged_frames {
        if slots.contains(&slot) {
            state.damage.rewrite(slot);
            files.log_damaged_frame(slot, offset, what);
        }
    }
    for (id, slot, offset) in survey.bad_bodies {
        state.report_bad_body(id, slot, offset, None);
    }
    let set_aside = SetAside::new(&survey.listing, options.metrics.clone());
    Ok((state, DriverState { head, set_aside }, recovered))
}

impl<'a, D: Disk> Survey<'a, D> {
    async fn take(files: &'a Files<D>) -> Result<Self, Error> {
        let listing = files
            .disk
            .list()
            .await
            .map_err(|cause| Error::io("list", files.disk.path(""), cause))?;
        let was_started = listing.iter().any(|(name, _)| name == STARTED_NAME);
        let whole_blocks = |bytes: u64| bytes as usize / BLOCK_BYTES * BLOCK_BYTES;
        let file_bytes: BTreeMap<_, _> = listing
            .iter()
            .filter_map(|(name, bytes)| Some((segment::slot_of(name)?, whole_blocks(*bytes))))
            .collect();
        let (mut starts, mut newest) = (BTreeMap::new(), None::<(Slot, Start)>);
        let mut commits_ends = BTreeMap::new();
        let mut damaged_frames = BTreeMap::new();
        for (&slot, &bytes) in file_bytes.iter().filter(|(_, bytes)| **bytes > 0) {
            let mut frame = files.read_start(slot, bytes).await?;
            if correct_start(&mut frame) {
                damaged_frames.insert(slot, (0, "the first block has a flipped bit"));
            }
            if let Some(start) = Start::parse(&frame) {
                commits_ends.insert(start.number.wrapping_sub(1), start.previous_end);
                starts.insert(slot, (start.number, start.salt));
                if newest
                    .as_ref()
                    .is_none_or(|(_, newest)| newest.number < start.number)
                {
                    newest = Some((slot, start));
                }
            }
        }
        Ok(Self {
            files,
            file_bytes,
            starts,
            commits_ends,
            newest,
            listing,
            damaged_frames,
            bad_bodies: Vec::new(),
            was_started,
            mending: Vec::new(),
        })
    }

    async fn begin_log(&mut self, options: &Options) -> Result<(Slot, Start), Error> {
        if self.was_started || self.file_bytes.keys().any(|&slot| slot > 0) {
            return Err(self.lost_newest(0).await?);
        }
        if !self.files.create(0, options.min_file_bytes).await? {
            return Err(Error::Full {
                path: self.files.path(0),
            });
        }
        let start = Start::new(1, 0, std::iter::empty());
        self.files.write(0, 0, &start.to_frame()).await?;
        self.file_bytes.insert(0, options.min_file_bytes);
        Ok((0, start))
    }

    /// Names the file that was the newest segment, if one has frames but no start.
    async fn lost_newest(&self, number_before: u64) -> Result<Error, Error> {
        for (&slot, _) in self
            .file_bytes
            .iter()
            .filter(|(slot, bytes)| !self.starts.contains_key(slot) && **bytes > BLOCK_BYTES)
        {
            if self
                .files
                .read(slot, 0..2 * BLOCK_BYTES)
                .await?
                .iter()
                .any(|&byte| byte != 0)
            {
                return Ok(self
                    .files
                    .damaged(slot, 0, "the first block fails its checksum"));
            }
        }
        let before = self
            .starts
            .iter()
            .find(|(_, (number, _))| *number == number_before);
        Ok(match before {
            Some((&slot, _)) => self.files.damaged(
                slot,
                self.file_bytes[&slot],
                "the segment that follows is missing",
            ),
            None => Error::Damaged {
                path: self.files.disk.path(""),
                offset: 0,
                what: "all segments are missing",
            },
        })
    }

    /// Returns the segment and where its commits end.
    async fn read_newest(&mut self, slot: Slot, start: &Start) -> Result<(Found, usize), Error> {
        let (salt, file_bytes) = (start.salt, self.file_bytes[&slot]);
        let mut file = self.files.read(slot, 0..file_bytes).await?;
        if Seal::of(&file, salt).is_some() {
            return Err(self.lost_newest(start.number).await?);
        }
        if let Some(&offset) = correct_commits(&mut file, salt, start.frame_bytes()).first() {
            let damage = (offset, "a commit has a flipped bit");
            self.damaged_frames.insert(slot, damage);
        }
        let scan = Scan::new(&file, salt, start.frame_bytes(), None);
        let index = self.whole_index(slot, &scan)?;
        if !scan.damage.is_empty() {
            self.note_bad_bodies(slot, salt, &file, &index);
        }
        if scan.is_torn {
            let file = self.files.path(slot);
            tracing::warn!(file = %file.display(), offset = scan.end, "dropped a commit that was never synced");
        }
        // The mark vouches for what is kept, and covers the header of what is dropped so that it can never revive.
        if !scan.is_marked {
            self.mending.push((
                slot,
                scan.end,
                Frame::plain(Kind::CommitMarker, salt, scan.end as u64, &[]),
            ));
        }
        Ok((
            Found {
                slot,
                number: start.number,
                salt,
                file_bytes,
                index,
            },
            scan.end,
        ))
    }

    /// The segments that were in use when the newest began and that it has not retired, oldest first.
    async fn read_sealed(
        &mut self,
        newest: &Found,
        start: &Start,
        newest_end: usize,
    ) -> Result<Vec<Found>, Error> {
        let (mut changes, mut retired) =
            (&newest.index.changes[..], std::collections::HashSet::new());
        while let Ok(Some(change)) = Change::read(&mut changes) {
            if let Change::Retired { slot } = change {
                retired.insert(slot);
            }
        }
        let mut found = Vec::new();
        for slot in start.slots_in_use().filter(|slot| !retired.contains(slot)) {
            let file_bytes = *self
                .file_bytes
                .get(&slot)
                .ok_or_else(|| self.files.damaged(slot, 0, "the file is missing"))?;
            let start_of_older = self
                .starts
                .get(&slot)
                .filter(|(number, _)| *number < start.number);
            let (number, salt) = match start_of_older {
                Some(&identity) => identity,
                None => self.identify_by_seal(slot, start.number).await?,
            };
            let index = match self.files.read_index(slot, salt, file_bytes).await {
                // Nothing is committed to a segment until the one before it is sealed.
                Err(Error::Damaged { .. })
                    if number + 1 == start.number && newest_end == start.frame_bytes() =>
                {
                    self.reseal(slot, number, salt, start.previous_end).await?
                }
                Err(Error::Damaged { offset, what, .. }) => {
                    self.damaged_frames.insert(slot, (offset as usize, what));
                    let rebuilt = self.rebuild_index(slot, number, salt).await?;
                    rebuilt.ok_or_else(|| self.files.damaged(slot, offset as usize, what))?
                }
                index => index?,
            };
            found.push(Found {
                slot,
                number,
                salt,
                file_bytes,
                index,
            });
        }
        found.sort_by_key(|segment| segment.number);
        Ok(found)
    }

    fn note_bad_bodies(&mut self, slot: Slot, salt: u64, file: &[u8], index: &Index) {
        let mut reader = EntryReader::new(&index.entries);
        while let Ok(Some(message)) = reader.next_message() {
            let record = file.get(message.record()).unwrap_or_default();
            if frame::verify_body(salt, message.offset as u64, record).is_none() {
                for target in message.targets {
                    let id = (target.queue, target.seq);
                    self.bad_bodies.push((id, slot, message.offset));
                }
            }
        }
    }

    /// The number and salt of a sealed segment whose start is damaged.
    async fn identify_by_seal(
        &mut self,
        slot: Slot,
        newest_number: u64,
    ) -> Result<(u64, u64), Error> {
        const WHAT: &str = "the first block fails its checksum";
        let file = self.files.read(slot, 0..self.file_bytes[&slot]).await?;
        // A recycled file may still end in the seal of an earlier use, but it is written from its
        // start, so the first header has the salt of its latest.
        let first_header = (0..file.len())
            .step_by(BLOCK_BYTES)
            .find_map(|offset| Header::parse(&file[offset..], offset as u64));
        if let Some(Header { salt, .. }) = first_header
            && let Some(seal) = Seal::of(&file, salt)
            && seal.number < newest_number
        {
            self.damaged_frames.insert(slot, (0, WHAT));
            return Ok((seal.number, salt));
        }
        Err(self.files.damaged(slot, 0, WHAT))
    }

    /// The index of a sealed segment whose seal or index is damaged, if all of it can be had.
    async fn rebuild_index(
        &self,
        slot: Slot,
        number: u64,
        salt: u64,
    ) -> Result<Option<Index>, Error> {
        let mut file = self.files.read(slot, 0..self.file_bytes[&slot]).await?;
        if let Some(index) = Index::search(&file, salt) {
            return Ok(Some(index));
        }
        let start = segment::commits_start(&file);
        correct_commits(&mut file, salt, start);
        let (index, end) = Index::of_commits(&file, salt, start);
        // Without word of where the commits end, the last ones could be missing unnoticed.
        let by_seal = Seal::of(&file, salt).map(|seal| seal.commits_end);
        let known_end = by_seal.or(self.commits_ends.get(&number).copied());
        Ok((known_end == Some(end)).then_some(index))
    }

    async fn reseal(
        &mut self,
        slot: Slot,
        number: u64,
        salt: u64,
        end: usize,
    ) -> Result<Index, Error> {
        let mut file = self.files.read(slot, 0..self.file_bytes[&slot]).await?;
        correct_start(&mut file);
        let start = segment::commits_start(&file);
        correct_commits(&mut file, salt, start);
        let index = self.whole_index(slot, &Scan::new(&file, salt, start, Some(end)))?;
        let (offset, frames) = index.to_frames(salt, number, end, file.len());
        self.mending.push((slot, offset, frames));
        Ok(index)
    }

    fn whole_index(&self, slot: Slot, scan: &Scan) -> Result<Index, Error> {
        let (index, file_bytes) = (scan.index(), self.file_bytes[&slot]);
        match scan.fatal_damage {
            Some((offset, what)) => Err(self.files.damaged(slot, offset, what)),
            None if !index.fits(scan.end, file_bytes) => {
                Err(self
                    .files
                    .damaged(slot, file_bytes, "the file is cut short"))
            }
            None => Ok(index),
        }
    }

    /// What a killed process was writing can be read before it is on the disk, so `last_written` are synced first.
    async fn mend(&mut self, last_written: impl Iterator<Item = Slot>) -> Result<(), Error> {
        for slot in last_written {
            self.files.sync(slot).await?;
        }
        for (slot, offset, bytes) in self.mending.drain(..) {
            self.files.write(slot, offset, &bytes).await?;
        }
        if !self.was_started {
            let created = self.files.disk.create(STARTED_NAME).await;
            created
                .map_err(|cause| Error::io("create", self.files.disk.path(STARTED_NAME), cause))?;
        }
        self.files.sync_names().await
    }

    /// Every file that is not a needed segment is a spare.
    async fn gather_spares(
        &self,
        mut slots: Vec<Slot>,
        options: &Options,
    ) -> Result<Spares, Error> {
        let mut kept = Vec::new();
        for (&slot, &file_bytes) in &self.file_bytes {
            if file_bytes < options.min_file_bytes {
                self.files.remove(slot).await?;
            } else {
                self.files.sync(slot).await?;
                kept.push(Spare {
                    slot,
                    file_bytes,
                    warm_bytes: 0,
                });
                slots.push(slot);
            }
        }
        slots.sort_unstable();
        let mut spares = Spares::new(&slots);
        kept.into_iter().for_each(|spare| spares.put(spare));
        Ok(spares)
    }
}

/// The state that the indexes add up to. All changes go in first, so that a dead entry costs next to nothing.
#[derive(Default)]
struct Replay {
    segments: Segments,
    /// `None` for a queue that is not live.
    queues: foldhash::HashMap<QueueId, Option<(QueueIndex, Recovered)>>,
}

impl Replay {
    fn changes(&mut self, holder: &Found, slots: &HashMap<u64, Slot>) -> Result<(), Malformed> {
        let mut changes = &holder.index.changes[..];
        while let Some(change) = Change::read(&mut changes)? {
            match change {
                Change::Dead {
                    segment,
                    word,
                    bits,
                } => {
                    let Some(&slot) = slots.get(&segment) else {
                        continue;
                    };
                    self.segments.get_mut(slot).tombstones.add_dead(word, bits);
                    self.segments
                        .hold(holder.slot, slot, TombstoneKey::DeadWord(word));
                }
                Change::Returned {
                    segment,
                    entry,
                    returns,
                } => {
                    let Some(&slot) = slots.get(&segment) else {
                        continue;
                    };
                    self.segments
                        .get_mut(slot)
                        .tombstones
                        .set_returns(entry, returns);
                    self.segments
                        .hold(holder.slot, slot, TombstoneKey::Returns(entry));
                }
                Change::Retired { .. } => {}
            }
        }
        Ok(())
    }

    fn entries(
        &mut self,
        segment: &Found,
        is_live: impl Fn(QueueId) -> bool,
    ) -> Result<(), Malformed> {
        let (slot, mut reader) = (segment.slot, EntryReader::new(&segment.index.entries));
        while let Some(message) = reader.next_message()? {
            let (offset, body_bytes) = (message.offset, message.body_bytes);
            let first_entry = self
                .segments
                .get_mut(slot)
                .tombstones
                .add_entries(message.targets.len() as u32);
            if message.first_entry != first_entry || message.record().end > segment.file_bytes {
                return Err(Malformed);
            }
            let mut is_needed = false;
            for (entry, target) in message.entries() {
                let segment = self.segments.get_mut(slot);
                let queue = (target.durable && !segment.tombstones.is_dead(entry)).then(|| {
                    self.queues
                        .entry(target.queue)
                        .or_insert_with(|| is_live(target.queue).then(Default::default))
                });
                let Some(Some((index, recovered))) = queue else {
                    self.segments.bury(slot, entry);
                    continue;
                };
                let location = Location {
                    is_staged: false,
                    is_durable: true,
                    slot,
                    entry,
                    offset,
                    body_bytes,
                };
                if target.seq.0 == u64::MAX
                    || index.places.insert(target.seq, location.pack()).is_some()
                {
                    return Err(Malformed);
                }
                recovered.messages.insert(target.seq, message.meta);
                if let Some(returns) = segment.tombstones.returns(entry) {
                    recovered.returns.insert(target.seq, returns);
                }
                segment.live_entries += 1;
                is_needed = true;
            }
            if is_needed {
                self.segments.get_mut(slot).usage.live_bytes += message.record().len();
            }
        }
        Ok(())
    }

    fn finish(self) -> (Queues, Segments, HashMap<QueueId, Recovered>) {
        let live = self
            .queues
            .into_iter()
            .filter_map(|(id, queue)| Some((id, queue?)));
        let (queues, recovered) = live
            .map(|(id, (index, recovered))| ((id, index), (id, recovered)))
            .unzip();
        (queues, self.segments, recovered)
    }
}
