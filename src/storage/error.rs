//! What can go wrong with storage. Each message names the file and, where there is one, the remedy.

use std::io;
use std::path::{Path, PathBuf};

use super::format::Corruption;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another process holds the directory's lock.
    #[error(
        "the data directory {path} is locked: another lepus has it in use. \
         Stop that one, or pass another --data-dir"
    )]
    Locked { path: PathBuf },
    /// The directory cannot be created, opened or written.
    #[error(
        "cannot use the data directory {path}: {cause}. \
         Make it a writable directory, or pass another --data-dir"
    )]
    Unusable { path: PathBuf, cause: io::Error },
    /// A later release wrote the directory.
    #[error(
        "the data directory {path} has format {found}, which is newer than the format {known} of \
         this release. Nothing was changed. Upgrade lepus, or pass another --data-dir"
    )]
    NewerFormat {
        path: PathBuf,
        found: u32,
        known: u32,
    },
    /// The format file is missing or says something else.
    #[error(
        "{path} is missing or does not name a lepus data format. Nothing was changed. \
         Restore that file, or check --data-dir"
    )]
    NoFormat { path: PathBuf },
    /// Data that had been synced is gone or fails its checksum.
    #[error(
        "{path} is damaged at offset {offset}: {what}. With the broker stopped, run `lepus repair`"
    )]
    Damaged {
        path: PathBuf,
        offset: u64,
        what: &'static str,
    },
    /// The disk refuses to give back what it holds.
    #[error(
        "cannot read {path} at offset {offset}: {cause}. \
         Check the disk; `lepus repair` salvages what can be read"
    )]
    Unreadable {
        path: PathBuf,
        offset: u64,
        cause: io::Error,
    },
    /// There is no room. Nothing was changed, and a later attempt may work.
    #[error("no space is left on the disk for {path}. Free some")]
    Full { path: PathBuf },
    /// The disk may have dropped what it was given, so nothing more may be confirmed.
    #[error(
        "cannot sync {path}: {cause}. Nothing further was confirmed. \
         Check the disk, then start again"
    )]
    Sync { path: PathBuf, cause: io::Error },
    /// Any other refusal by the operating system.
    #[error("cannot {action} {path}: {cause}")]
    Io {
        action: &'static str,
        path: PathBuf,
        cause: io::Error,
    },
}

impl Error {
    /// Whether the broker must stop. After any other error the operation did not happen, and may be
    /// tried again.
    pub(crate) fn is_fatal(&self) -> bool {
        match self {
            Self::Full { .. } => false,
            Self::Io { cause, .. } => !lacks_descriptors(cause),
            _ => true,
        }
    }

    pub(super) fn damaged(path: PathBuf, Corruption { offset, what }: Corruption) -> Self {
        Self::Damaged {
            path,
            offset: offset as u64,
            what,
        }
    }

    /// An error of the operating system. A lack of space becomes [`Error::Full`].
    pub(super) fn io(action: &'static str, path: impl AsRef<Path>, cause: io::Error) -> Self {
        let path = path.as_ref().to_owned();
        if lacks_space(&cause) {
            Self::Full { path }
        } else {
            Self::Io {
                action,
                path,
                cause,
            }
        }
    }
}

pub(super) fn lacks_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

pub(super) fn lacks_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}
