//! The read cache. It holds *extents*: ranges of segment files that are in memory or are being
//! read. Extents never overlap, and the oldest is evicted first.
//!
//! A commit stays here after it is written, unless nobody is likely to read it. Its memory then
//! serves the next commit, while the CPU still has it cached.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, Range};

use super::segments::{SegmentId, Segments};
use crate::runtime::AlignedBuf;

/// This many of the latest commits are dropped as soon as all their messages are removed.
const WATCHED_COMMITS: usize = 8;

/// Where an extent starts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ExtentKey {
    /// The segment's number. Its slot could be reused while the extent is still here.
    segment: u64,
    offset: usize,
}

impl ExtentKey {
    pub(super) fn new(segment: u64, offset: usize) -> Self {
        Self { segment, offset }
    }
}

#[derive(Default)]
pub(super) struct Cache {
    extents: BTreeMap<ExtentKey, Extent>,
    /// The commits that may be evicted, oldest first: all but those that are pinned.
    written: VecDeque<Evictable>,
    /// The extents that have been read from the disk, oldest first.
    loaded: VecDeque<Evictable>,
    next_arrival: u64,
    bytes: usize,
    /// The part of `bytes` that has been read from the disk.
    loaded_bytes: usize,
    /// Oldest first.
    watched_commits: VecDeque<CachedCommit>,
    /// How much has been committed since a queue last read from a segment.
    unread_bytes: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Evictable {
    /// Orders the extents of both kinds by age.
    arrival: u64,
    key: ExtentKey,
}

/// A commit whose frame is in the cache.
#[derive(Clone)]
pub(super) struct CachedCommit {
    pub(super) segment: SegmentId,
    pub(super) offset: usize,
    pub(super) entries: Range<u32>,
    /// They outlive its messages, and are not read while their queue runs.
    pub(super) key_record_count: usize,
}

impl CachedCommit {
    fn key(&self) -> ExtentKey {
        ExtentKey::new(self.segment.number, self.offset)
    }

    fn has_live_messages(&self, segments: &Segments) -> bool {
        let segment = segments.find(self.segment.slot, self.segment.number);
        segment.is_some_and(|segment| {
            let live = segment.tombstones.live_ranges(self.entries.clone());
            live.flatten().nth(self.key_record_count).is_some()
        })
    }
}

struct Extent {
    end: usize,
    /// `None` while it is being read.
    bytes: Option<Box<dyn Deref<Target = [u8]>>>,
    allocated_bytes: usize,
    is_from_disk: bool,
}

pub(super) enum Lookup<'a> {
    Found {
        bytes: Cow<'a, [u8]>,
        /// If so, the caller must verify the checksum.
        is_from_disk: bool,
    },
    /// Part of the range is in this extent, which is being read.
    Loading(ExtentKey),
    Absent,
}

impl Cache {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn lookup(&self, segment: u64, range: Range<usize>) -> Lookup<'_> {
        let mut parts = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let Some((start, extent)) = self.covering(segment, at) else {
                return Lookup::Absent;
            };
            let Some(bytes) = &extent.bytes else {
                return Lookup::Loading(ExtentKey::new(segment, start));
            };
            let part = &bytes[at - start..range.end.min(extent.end) - start];
            if part.len() == range.len() {
                return Lookup::Found {
                    bytes: Cow::Borrowed(part),
                    is_from_disk: extent.is_from_disk,
                };
            }
            parts.push(part);
            at = extent.end;
        }
        Lookup::Found {
            bytes: Cow::Owned(parts.concat()),
            is_from_disk: true,
        }
    }

    /// Finds the first part of `range` that no extent covers, and adds an extent of at most
    /// `max_bytes` there. The caller must read the returned range and [`fill`](Self::fill) it.
    pub(super) fn claim(
        &mut self,
        segment: u64,
        mut range: Range<usize>,
        max_bytes: usize,
    ) -> Option<Range<usize>> {
        while !range.is_empty()
            && let Some((_, extent)) = self.covering(segment, range.start)
        {
            range.start = extent.end;
        }
        if range.is_empty() {
            return None;
        }
        let key = ExtentKey::new(segment, range.start);
        let next_extent = self
            .extents
            .range(key..ExtentKey::new(segment, range.end))
            .next();
        let gap_end = next_extent.map_or(range.end, |(next, _)| next.offset);
        let end = gap_end.min(range.start + max_bytes);
        let extent = Extent {
            end,
            bytes: None,
            allocated_bytes: 0,
            is_from_disk: true,
        };
        self.extents.insert(key, extent);
        Some(range.start..end)
    }

    /// Completes a claim, unless its segment has been forgotten.
    pub(super) fn fill(&mut self, key: ExtentKey, bytes: Vec<u8>) {
        if let Some(extent) = self.extents.get_mut(&key) {
            self.bytes += bytes.capacity();
            self.loaded_bytes += bytes.capacity();
            extent.allocated_bytes = bytes.capacity();
            extent.bytes = Some(Box::new(bytes));
            let evictable = self.new_evictable(key);
            self.loaded.push_back(evictable);
        }
    }

    /// Adds a commit that is about to be written. It stays at least until [`unpin`](Self::unpin).
    pub(super) fn pin(&mut self, commit: &CachedCommit, frame: AlignedBuf) {
        let key = commit.key();
        let end = key.offset + frame.len();
        let allocated_bytes = frame.allocated_bytes();
        self.bytes += allocated_bytes;
        self.extents.insert(
            key,
            Extent {
                end,
                bytes: Some(Box::new(frame)),
                allocated_bytes,
                is_from_disk: false,
            },
        );
    }

    /// Call it when a commit has been written. `max_bytes` is what the cache may take now.
    pub(super) fn unpin(&mut self, commit: CachedCommit, max_bytes: usize) {
        let key = commit.key();
        let frame_bytes = self.extents[&key].allocated_bytes;
        // While nobody reads, a backlog's oldest messages are worth more than its newest.
        let is_unwanted = self.unread_bytes > max_bytes / 2 && self.bytes > max_bytes / 2;
        // One huge message must not push everything else out.
        let is_huge = frame_bytes > max_bytes / 4;
        self.unread_bytes = self.unread_bytes.saturating_add(frame_bytes);
        if is_unwanted || is_huge {
            self.drop_extent(key);
            return;
        }
        let evictable = self.new_evictable(key);
        self.written.push_back(evictable);
        if self.watched_commits.len() == WATCHED_COMMITS {
            self.watched_commits.pop_front();
        }
        self.watched_commits.push_back(commit);
    }

    /// Records that a queue reads from a segment.
    #[inline]
    pub(super) fn record_read(&mut self) {
        self.unread_bytes = 0;
    }

    /// Drops those of the latest commits whose messages have all been removed.
    pub(super) fn drop_consumed_commits(&mut self, segments: &Segments) {
        let mut watched = std::mem::take(&mut self.watched_commits);
        watched.retain(|commit| {
            if commit.has_live_messages(segments) {
                return true;
            }
            let key = commit.key();
            if let Some(position) = self.written.iter().rposition(|other| other.key == key) {
                self.written.remove(position);
                self.drop_extent(key);
            }
            false
        });
        self.watched_commits = watched;
    }

    pub(super) fn evict_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes
            && let Some(oldest) = self.pop_oldest()
        {
            self.drop_extent(oldest.key);
        }
    }

    /// As [`evict_to`](Self::evict_to), among the extents that have been read from the disk.
    pub(super) fn evict_loaded_to(&mut self, max_bytes: usize) {
        while self.loaded_bytes > max_bytes
            && let Some(oldest) = self.loaded.pop_front()
        {
            self.drop_extent(oldest.key);
        }
    }

    pub(super) fn forget_segment(&mut self, segment: u64) {
        let keys = ExtentKey::new(segment, 0)..ExtentKey::new(segment + 1, 0);
        while let Some((&key, _)) = self.extents.range(keys.clone()).next() {
            self.drop_extent(key);
        }
        for extents in [&mut self.written, &mut self.loaded] {
            extents.retain(|extent| extent.key.segment != segment);
        }
    }

    fn new_evictable(&mut self, key: ExtentKey) -> Evictable {
        let arrival = self.next_arrival;
        self.next_arrival += 1;
        Evictable { arrival, key }
    }

    fn pop_oldest(&mut self) -> Option<Evictable> {
        let kinds = [&mut self.written, &mut self.loaded].into_iter();
        let filled = kinds.filter(|extents| !extents.is_empty());
        filled.min_by_key(|extents| extents[0])?.pop_front()
    }

    fn drop_extent(&mut self, key: ExtentKey) {
        if let Some(extent) = self.extents.remove(&key) {
            self.bytes -= extent.allocated_bytes;
            if extent.is_from_disk {
                self.loaded_bytes -= extent.allocated_bytes;
            }
        }
    }

    /// The extent that contains `offset`, with the offset at which it starts.
    fn covering(&self, segment: u64, offset: usize) -> Option<(usize, &Extent)> {
        let (key, extent) = self
            .extents
            .range(..=ExtentKey::new(segment, offset))
            .next_back()?;
        (key.segment == segment && offset < extent.end).then_some((key.offset, extent))
    }
}
