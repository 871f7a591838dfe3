//! The part of recovery that touches the disk: it reads a log's files, and works around the damage
//! that has a second copy.

use std::collections::{BTreeMap, HashSet};

use super::StoredSegment;
use super::in_order::InOrder;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::format::Corruption;
use crate::storage::format::correction::{correct_commits, correct_start};
use crate::storage::format::frame::{self, BLOCK_BYTES, Frame, Header};
use crate::storage::format::index_records::{Change, EntryReader};
use crate::storage::format::scan::Scan;
use crate::storage::format::segment::{
    self, Index, IntactCommits, STARTED_NAME, Seal, Slot, Start,
};
use crate::storage::log::Options;
use crate::storage::log::files::Files;
use crate::storage::log::location::{MessageId, StoredBody};
use crate::storage::log::segments::SegmentId;
use crate::storage::log::spare_segments::{Spare, Spares};
use crate::storage::log::state::State;
use crate::storage::log::writer::HeadSegment;

/// What has been learnt about a log's directory so far.
pub(super) struct Directory<'a, D: Disk> {
    files: &'a Files<D>,
    /// The name and size of every file.
    listing: Vec<(String, u64)>,
    /// The size of each segment file, in whole blocks.
    file_bytes: BTreeMap<Slot, usize>,
    /// The identity of each file that has a valid start. Some are retired segments.
    ids: BTreeMap<Slot, SegmentId>,
    /// Where each segment's commits end according to its successor's start, by number.
    commits_ends: BTreeMap<u64, usize>,
    newest: Option<NewestStart>,
    /// The number of the segment whose sealing a crash may have interrupted.
    maybe_unsealed: Option<u64>,
    /// For each file, damage that a second copy or a correction has made up for.
    damaged_frames: BTreeMap<Slot, Corruption>,
    bad_bodies: Vec<BadBody>,
    deferred_writes: Vec<DeferredWrite>,
}

/// The start with the highest number.
#[derive(Clone)]
pub(super) struct NewestStart {
    slot: Slot,
    pub(super) start: Start,
}

/// A message of the head segment that fails its checksum.
struct BadBody {
    id: MessageId,
    body: StoredBody,
}

/// Frames that must be written before the log is used, but not before its state is known.
struct DeferredWrite {
    slot: Slot,
    offset: usize,
    bytes: Vec<u8>,
}

impl<'a, D: Disk> Directory<'a, D> {
    /// Lists the files, and reads the start of each.
    pub(super) async fn read(files: &'a Files<D>) -> Result<Self, Error> {
        let listing = files
            .disk
            .list()
            .await
            .map_err(|cause| Error::io("list", files.disk.path(""), cause))?;
        let mut file_bytes = BTreeMap::new();
        for (name, bytes) in &listing {
            if let Some(slot) = segment::slot_of(name) {
                file_bytes.insert(slot, frame::round_down_to_block(*bytes as usize));
            }
        }
        let mut directory = Self {
            files,
            listing,
            file_bytes: file_bytes.clone(),
            ids: BTreeMap::new(),
            commits_ends: BTreeMap::new(),
            newest: None,
            maybe_unsealed: None,
            damaged_frames: BTreeMap::new(),
            bad_bodies: Vec::new(),
            deferred_writes: Vec::new(),
        };
        file_bytes.retain(|_, bytes| *bytes > 0);
        let read_start = async |(slot, bytes)| (slot, files.read_start(slot, bytes).await);
        let mut reads = InOrder::new(file_bytes.into_iter().map(&read_start));
        while let Some((slot, frame)) = reads.next().await {
            directory.add_start(slot, frame?);
        }
        Ok(directory)
    }

    pub(super) fn listing(&self) -> &[(String, u64)] {
        &self.listing
    }

    pub(super) fn newest_start(&self) -> Option<NewestStart> {
        self.newest.clone()
    }

    /// Starts a new log, unless the directory shows that it once had one.
    pub(super) async fn create_first_segment(
        &mut self,
        options: &Options,
    ) -> Result<NewestStart, Error> {
        // A crash during an earlier attempt can have left slot 0, but no other.
        if self.was_started() || self.file_bytes.keys().any(|&slot| slot > 0) {
            return Err(self.diagnose_lost_head(0).await?);
        }
        if !self.files.try_create(0, options.min_file_bytes).await? {
            return Err(Error::Full {
                path: self.files.path(0),
            });
        }
        let start = Start::new(1, 0, std::iter::empty());
        self.files.write(0, 0, &start.to_frame()).await?;
        self.file_bytes.insert(0, options.min_file_bytes);
        Ok(NewestStart { slot: 0, start })
    }

    /// Reads and checks all of the newest segment, which has no index yet.
    pub(super) async fn read_head(&mut self, newest: &NewestStart) -> Result<HeadSegment, Error> {
        let slot = newest.slot;
        let salt = newest.start.salt;
        let commits_start = newest.start.frame_bytes();
        let mut file = self.read_file(slot).await?;
        // A segment is sealed only after its successor has been started.
        if Seal::of_file(&file, salt).is_some() {
            return Err(self.diagnose_lost_head(newest.start.number).await?);
        }
        if let Some(&offset) = correct_commits(&mut file, salt, commits_start).first() {
            let corruption = Corruption::at(offset, "a commit has a flipped bit");
            self.damaged_frames.insert(slot, corruption);
        }
        let scan = Scan::new(&file, salt, commits_start, None);
        let index = self.complete_index(slot, &scan)?;
        if !scan.damage.is_empty() {
            self.find_bad_bodies(slot, salt, &file, &index);
        }
        if scan.is_torn {
            tracing::warn!(
                file = %self.files.path(slot).display(),
                offset = scan.end,
                "dropped a commit that was never synced"
            );
        }
        // The marker proves that the commits which are kept were synced. It also overwrites the
        // header of a torn commit, so that no later recovery can accept that commit.
        if !scan.has_commit_marker {
            self.deferred_writes.push(DeferredWrite {
                slot,
                offset: scan.end,
                bytes: Frame::commit_marker(salt, scan.end),
            });
        }
        Ok(HeadSegment {
            slot,
            end: scan.end,
            index,
        })
    }

    /// The segments that were in use when the head began and that it has not retired, oldest first,
    /// and then the head.
    pub(super) async fn list_needed(
        &mut self,
        head_start: &Start,
        head: &HeadSegment,
    ) -> Result<Vec<StoredSegment>, Error> {
        // Nothing is committed to a segment until the one before it is sealed. So a crash can have
        // interrupted that sealing only if the head is still empty.
        if head.end == head_start.frame_bytes() {
            self.maybe_unsealed = head_start.number.checked_sub(1);
        }
        let retired = retired_slots(&head.index);
        let mut needed = Vec::new();
        for slot in head_start.slots_in_use() {
            if retired.contains(&slot) {
                continue;
            }
            let Some(&file_bytes) = self.file_bytes.get(&slot) else {
                return Err(self.files.damaged(slot, Corruption::MISSING_FILE));
            };
            let id = match self.ids.get(&slot) {
                Some(&id) if id.number < head_start.number => id,
                _ => self.identify_by_seal(slot, head_start.number).await?,
            };
            needed.push(StoredSegment { id, file_bytes });
        }
        needed.sort_by_key(|segment| segment.id.number);
        needed.push(StoredSegment {
            id: SegmentId {
                slot: head.slot,
                number: head_start.number,
                salt: head_start.salt,
            },
            file_bytes: self.file_bytes[&head.slot],
        });
        Ok(needed)
    }

    /// Takes the result of reading a sealed segment's index, and makes up for any damage to it.
    pub(super) async fn index_or_other_copy(
        &mut self,
        segment: StoredSegment,
        read: Result<Index, Corruption>,
    ) -> Result<Index, Error> {
        let id = segment.id;
        match read {
            Ok(index) => Ok(index),
            Err(_) if self.maybe_unsealed == Some(id.number) => {
                let newest = self.newest.as_ref().expect("the head has a start");
                self.finish_sealing(id, newest.start.previous_end).await
            }
            Err(corruption) => {
                self.damaged_frames.insert(id.slot, corruption);
                let rebuilt = self.rebuild_index(id).await?;
                rebuilt.ok_or_else(|| self.files.damaged(id.slot, corruption))
            }
        }
    }

    /// Makes sure that the recovered state will survive a power cut.
    ///
    /// What a killed process was writing can be read back before it is on the disk. So the files in
    /// `last_written` are synced before any frame is written after theirs.
    pub(super) async fn make_durable(&mut self, last_written: &[Slot]) -> Result<(), Error> {
        for &slot in last_written {
            self.files.sync(slot).await?;
        }
        for write in self.deferred_writes.drain(..) {
            self.files
                .write(write.slot, write.offset, &write.bytes)
                .await?;
        }
        if !self.was_started() {
            let disk = &self.files.disk;
            let created = disk.create(STARTED_NAME).await;
            created.map_err(|cause| Error::io("create", disk.path(STARTED_NAME), cause))?;
        }
        self.files.sync_names().await
    }

    /// Makes a spare of every segment file that is not in use, or deletes it if it is too small.
    pub(super) async fn collect_spares(
        &self,
        slots_in_use: &[Slot],
        options: &Options,
    ) -> Result<Spares, Error> {
        let mut unused = self.file_bytes.clone();
        for slot in slots_in_use {
            unused.remove(slot);
        }
        let mut slots_with_files = slots_in_use.to_vec();
        let mut kept = Vec::new();
        for (slot, file_bytes) in unused {
            if file_bytes < options.min_file_bytes {
                self.files.remove(slot).await?;
            } else {
                // A killed process may have changed the file's length without syncing it.
                self.files.sync(slot).await?;
                kept.push(Spare::new(slot, file_bytes));
                slots_with_files.push(slot);
            }
        }
        slots_with_files.sort_unstable();
        let mut spares = Spares::new(&slots_with_files);
        for spare in kept {
            spares.put(spare);
        }
        Ok(spares)
    }

    /// Hands the damage that recovery has worked around to the running log.
    pub(super) fn report_damage(&self, state: &mut State, slots_in_use: &[Slot]) {
        for (&slot, &corruption) in &self.damaged_frames {
            if slots_in_use.contains(&slot) {
                state.damage.mark_for_rewrite(slot);
                self.files.log_damaged_frame(slot, corruption);
            }
        }
        for &BadBody { id, body } in &self.bad_bodies {
            state.report_bad_body(id, body, None);
        }
    }

    fn was_started(&self) -> bool {
        self.listing.iter().any(|(name, _)| name == STARTED_NAME)
    }

    async fn read_file(&self, slot: Slot) -> Result<Vec<u8>, Error> {
        self.files.read(slot, 0..self.file_bytes[&slot]).await
    }

    fn add_start(&mut self, slot: Slot, mut frame: Vec<u8>) {
        if correct_start(&mut frame) {
            let corruption = Corruption::at(0, "the first block has a flipped bit");
            self.damaged_frames.insert(slot, corruption);
        }
        let Some(start) = Start::parse(&frame) else {
            return;
        };
        let Start { number, salt, .. } = start;
        self.commits_ends
            .insert(number.wrapping_sub(1), start.previous_end);
        self.ids.insert(slot, SegmentId { slot, number, salt });
        if self
            .newest
            .as_ref()
            .is_none_or(|newest| newest.start.number < number)
        {
            self.newest = Some(NewestStart { slot, start });
        }
    }

    /// Returns the error to report when the successor of segment `previous_number` cannot be found.
    /// It names the file that is most likely at fault.
    async fn diagnose_lost_head(&self, previous_number: u64) -> Result<Error, Error> {
        // A file that has been written to, and has no valid start, was probably the head.
        for (&slot, &file_bytes) in &self.file_bytes {
            if self.ids.contains_key(&slot) || file_bytes <= BLOCK_BYTES {
                continue;
            }
            let first_blocks = self.files.read(slot, 0..2 * BLOCK_BYTES).await?;
            if first_blocks.iter().any(|&byte| byte != 0) {
                return Ok(self.files.damaged(slot, Corruption::BAD_START));
            }
        }
        if let Some(previous) = self.ids.values().find(|id| id.number == previous_number) {
            let end = self.file_bytes[&previous.slot];
            let corruption = Corruption::at(end, "the segment that follows is missing");
            return Ok(self.files.damaged(previous.slot, corruption));
        }
        Ok(Error::damaged(
            self.files.disk.path(""),
            Corruption::NO_SEGMENTS,
        ))
    }

    fn find_bad_bodies(&mut self, slot: Slot, salt: u64, file: &[u8], index: &Index) {
        let mut reader = EntryReader::new(&index.entries);
        while let Ok(Some(message)) = reader.next_message() {
            let offset = message.offset;
            let record = file.get(message.record()).unwrap_or_default();
            if frame::verify_body(salt, offset as u64, record).is_some() {
                continue;
            }
            for (entry, target) in message.entries() {
                let id = target.into();
                let body = StoredBody {
                    slot,
                    entry,
                    offset,
                    bytes: message.body_bytes,
                };
                self.bad_bodies.push(BadBody { id, body });
            }
        }
    }

    /// Identifies a sealed segment whose start is damaged.
    async fn identify_by_seal(&mut self, slot: Slot, head_number: u64) -> Result<SegmentId, Error> {
        let file = self.read_file(slot).await?;
        // A recycled file may still end in the seal of an earlier use, which has another salt.
        if let Some(Header { salt, .. }) = Header::first_in(&file)
            && let Some(Seal { number, .. }) = Seal::of_file(&file, salt)
            && number < head_number
        {
            self.damaged_frames.insert(slot, Corruption::BAD_START);
            return Ok(SegmentId { slot, number, salt });
        }
        Err(self.files.damaged(slot, Corruption::BAD_START))
    }

    /// The index of a sealed segment whose seal or index is damaged, if all of it can be had.
    async fn rebuild_index(&self, id: SegmentId) -> Result<Option<Index>, Error> {
        let mut file = self.read_file(id.slot).await?;
        if let Some(index) = Index::search(&file, id.salt) {
            return Ok(Some(index));
        }
        let commits_start = segment::commits_start(&file);
        correct_commits(&mut file, id.salt, commits_start);
        let intact = IntactCommits::read(&file, id.salt, commits_start);
        // Unless something else says where the commits end, the last ones could be missing
        // unnoticed.
        let known_end = match Seal::of_file(&file, id.salt) {
            Some(seal) => Some(seal.commits_end),
            None => self.commits_ends.get(&id.number).copied(),
        };
        Ok((known_end == Some(intact.end)).then_some(intact.index))
    }

    /// Builds the index of a segment whose sealing was interrupted, and has it written.
    async fn finish_sealing(&mut self, id: SegmentId, commits_end: usize) -> Result<Index, Error> {
        let SegmentId { slot, number, salt } = id;
        let mut file = self.read_file(slot).await?;
        correct_start(&mut file);
        let commits_start = segment::commits_start(&file);
        correct_commits(&mut file, salt, commits_start);
        let scan = Scan::new(&file, salt, commits_start, Some(commits_end));
        let index = self.complete_index(slot, &scan)?;
        let seal = index.to_frames(salt, number, commits_end, file.len());
        // The index may be asked for twice.
        self.deferred_writes.retain(|write| write.slot != slot);
        self.deferred_writes.push(DeferredWrite {
            slot,
            offset: seal.offset,
            bytes: seal.bytes,
        });
        Ok(index)
    }

    /// The index of the scanned commits. It fails if any index record is lost, or if the file has
    /// no room to be sealed, which the writer always leaves.
    fn complete_index(&self, slot: Slot, scan: &Scan) -> Result<Index, Error> {
        if let Some(corruption) = scan.fatal_damage {
            return Err(self.files.damaged(slot, corruption));
        }
        let index = scan.index();
        let file_bytes = self.file_bytes[&slot];
        if !index.fits(scan.end, file_bytes) {
            return Err(self.files.damaged(slot, Corruption::cut_short(file_bytes)));
        }
        Ok(index)
    }
}

/// Stops at a malformed record, which the replay then reports.
fn retired_slots(index: &Index) -> HashSet<Slot> {
    let mut changes = &index.changes[..];
    let mut retired = HashSet::new();
    while let Ok(Some(change)) = Change::read(&mut changes) {
        if let Change::Retired { slot } = change {
            retired.insert(slot);
        }
    }
    retired
}
