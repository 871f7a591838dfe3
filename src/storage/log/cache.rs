//! The read cache. It holds *extents*: ranges of segment files that are in memory or are being
//! read. Extents never overlap, and the oldest is evicted first.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, Range};

use crate::runtime::AlignedBuf;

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
    /// The extents that may be evicted: all but those that are pinned or being read.
    oldest_first: VecDeque<ExtentKey>,
    bytes: usize,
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
            extent.allocated_bytes = bytes.capacity();
            extent.bytes = Some(Box::new(bytes));
            self.oldest_first.push_back(key);
        }
    }

    /// Adds a commit that is about to be written. It stays at least until [`unpin`](Self::unpin).
    pub(super) fn pin(&mut self, key: ExtentKey, frame: AlignedBuf) {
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

    pub(super) fn unpin(&mut self, key: ExtentKey) {
        self.oldest_first.push_back(key);
    }

    pub(super) fn evict_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes
            && let Some(key) = self.oldest_first.pop_front()
        {
            self.drop_extent(key);
        }
    }

    pub(super) fn forget_segment(&mut self, segment: u64) {
        let keys = ExtentKey::new(segment, 0)..ExtentKey::new(segment + 1, 0);
        while let Some((&key, _)) = self.extents.range(keys.clone()).next() {
            self.drop_extent(key);
        }
        self.oldest_first.retain(|key| key.segment != segment);
    }

    pub(super) fn drop_extent(&mut self, key: ExtentKey) {
        if let Some(extent) = self.extents.remove(&key) {
            self.bytes -= extent.allocated_bytes;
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
