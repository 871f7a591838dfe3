//! Stretches of segments that are in memory, or on their way there. They never overlap, and the oldest leaves first.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::ops::{Deref, Range};

use crate::runtime::AlignedBuf;

/// A segment's number and an offset in it.
pub(crate) type Address = (u64, usize);

#[derive(Default)]
pub(crate) struct Cache {
    extents: BTreeMap<Address, Extent>,
    /// The extents that may be dropped.
    oldest_first: VecDeque<Address>,
    bytes: usize,
}

struct Extent {
    end: usize,
    /// `None` while it is being read.
    bytes: Option<Box<dyn Deref<Target = [u8]>>>,
    allocated_bytes: usize,
    is_from_disk: bool,
}

pub(crate) enum Lookup<'a> {
    /// What has come from the disk must be checked before it is used.
    Found {
        bytes: Cow<'a, [u8]>,
        is_from_disk: bool,
    },
    /// Some of it is in the extent at this address, which is being read.
    Loading(Address),
    Absent,
}

impl Cache {
    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn lookup(&self, segment: u64, range: Range<usize>) -> Lookup<'_> {
        let (mut parts, mut at) = (Vec::new(), range.start);
        while at < range.end {
            let Some((start, extent)) = self.covering(segment, at) else {
                return Lookup::Absent;
            };
            let Some(bytes) = &extent.bytes else {
                return Lookup::Loading((segment, start));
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

    /// Claims the first stretch of `range` that is not here, for a read of at most `max_bytes`.
    pub(crate) fn claim(
        &mut self,
        segment: u64,
        mut range: Range<usize>,
        max_bytes: usize,
    ) -> Option<Range<usize>> {
        while let Some((_, extent)) = self
            .covering(segment, range.start)
            .filter(|_| !range.is_empty())
        {
            range.start = extent.end;
        }
        if range.is_empty() {
            return None;
        }
        let next = self
            .extents
            .range((segment, range.start)..(segment, range.end))
            .next();
        let end = next
            .map_or(range.end, |(&(_, start), _)| start)
            .min(range.start + max_bytes);
        self.extents.insert(
            (segment, range.start),
            Extent {
                end,
                bytes: None,
                allocated_bytes: 0,
                is_from_disk: true,
            },
        );
        Some(range.start..end)
    }

    /// Completes a claim, unless its segment has been forgotten.
    pub(crate) fn fill(&mut self, address: Address, bytes: Vec<u8>) {
        if let Some(extent) = self.extents.get_mut(&address) {
            self.bytes += bytes.capacity();
            extent.allocated_bytes = bytes.capacity();
            extent.bytes = Some(Box::new(bytes));
            self.oldest_first.push_back(address);
        }
    }

    /// Adds a commit that is about to be written. It stays at least until [`unpin`](Self::unpin).
    pub(crate) fn pin(&mut self, address: Address, frame: AlignedBuf) {
        let (end, allocated_bytes) = (address.1 + frame.len(), frame.allocated_bytes());
        self.bytes += allocated_bytes;
        self.extents.insert(
            address,
            Extent {
                end,
                bytes: Some(Box::new(frame)),
                allocated_bytes,
                is_from_disk: false,
            },
        );
    }

    pub(crate) fn unpin(&mut self, address: Address) {
        self.oldest_first.push_back(address);
    }

    pub(crate) fn evict_to(&mut self, max_bytes: usize) {
        while self.bytes > max_bytes
            && let Some(address) = self.oldest_first.pop_front()
        {
            self.drop_extent(address);
        }
    }

    pub(crate) fn forget_segment(&mut self, segment: u64) {
        while let Some((&address, _)) = self.extents.range((segment, 0)..(segment + 1, 0)).next() {
            self.drop_extent(address);
        }
        self.oldest_first.retain(|address| address.0 != segment);
    }

    pub(crate) fn drop_extent(&mut self, address: Address) {
        self.bytes -= self
            .extents
            .remove(&address)
            .map_or(0, |extent| extent.allocated_bytes);
    }

    fn covering(&self, segment: u64, offset: usize) -> Option<(usize, &Extent)> {
        let (&(found, start), extent) = self.extents.range(..=(segment, offset)).next_back()?;
        (found == segment && offset < extent.end).then_some((start, extent))
    }
}
