//! Everything on disk: the data directory, the catalog's journal and the message logs.
//!
//! Start at [`Store`] for messages, [`Journal`] for definitions and [`DataDir`] for the directory
//! that holds both. Nothing here may report data as durable before it is synced.
//!
//! `docs/storage.md` describes the format. It is released: a change to it needs a new format
//! version.

pub(crate) mod backup;
mod blocking_dir;
mod boot_file;
mod data_dir;
mod disk_health;
mod error;
pub mod format;
mod io_watch;
mod journal;
mod log;
mod log_end;
mod peers_file;
pub mod repair;

pub use self::blocking_dir::{BlockingDir, BlockingFile};
pub use self::data_dir::DataDir;
pub(crate) use self::disk_health::DiskHealth;
pub use self::error::Error;
pub use self::format::Target;
pub use self::io_watch::IoWatch;
pub use self::journal::Journal;
pub use self::log::{LogMetrics, Lsn, Options, Recovered, ScrubOptions, Store, TransientRoom};
pub(crate) use self::log_end::{LogEnd, SyncedEnd};
pub(crate) use self::peers_file::PeersFile;
