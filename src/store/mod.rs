//! Everything on disk: the data directory, the catalog's journal and the message logs.
//!
//! `docs/storage.md` describes the format. It is released: a change to it needs a new format version.

mod data_dir;
mod disk_health;
mod error;
mod folder;
pub mod format;
mod io_watch;
mod journal;
mod log;
mod log_end;
mod peers_file;
pub mod repair;

pub use data_dir::DataDir;
pub use disk_health::DiskHealth;
pub use error::Error;
pub use folder::{BlockingDir, BlockingFile};
pub use format::notes::Target;
pub use io_watch::IoWatch;
pub use journal::Journal;
pub use log::{LogMetrics, Lsn, Options, Recovered, ScrubOptions, Store, TransientRoom};
pub use log_end::{LogEnd, SyncedEnd};
pub use peers_file::PeersFile;
