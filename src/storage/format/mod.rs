//! The bytes of data formats 1 and 2. Nothing here does I/O, and no input may make it panic.
//!
//! From the outside in: a [`segment`] file is a series of [`frame`]s, and a frame holds message
//! bodies and the [`index_records`] that describe them. `docs/storage.md` has the layout.

pub mod correction;
pub mod frame;
pub mod index_records;
pub(crate) mod scan;
pub mod segment;

pub use self::index_records::Target;

/// Synced bytes of a file that are missing or fail a check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corruption {
    pub(crate) offset: usize,
    /// What is wrong, in the words that the operator is shown.
    pub(crate) what: &'static str,
}

impl Corruption {
    pub(crate) const BAD_START: Self = Self::at(0, "the first block fails its checksum");
    pub(crate) const MALFORMED_INDEX: Self = Self::at(0, "the index is malformed");
    pub(crate) const MISSING_FILE: Self = Self::at(0, "the file is missing");
    pub(crate) const MISSING_DIRECTORY: Self = Self::at(0, "the directory is missing");
    pub(crate) const NO_SEGMENTS: Self = Self::at(0, "all segments are missing");

    pub(crate) const fn at(offset: usize, what: &'static str) -> Self {
        Self { offset, what }
    }

    pub(crate) fn bad_commit(offset: usize) -> Self {
        Self::at(offset, "a synced commit fails its checksum")
    }

    pub(crate) fn bad_index(offset: usize) -> Self {
        Self::at(offset, "the index fails its checksum")
    }

    pub(crate) fn missing_seal(offset: usize) -> Self {
        Self::at(offset, "the seal is missing")
    }

    pub(crate) fn cut_short(file_bytes: usize) -> Self {
        Self::at(file_bytes, "the file is cut short")
    }
}
