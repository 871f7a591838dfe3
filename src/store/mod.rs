//! Everything on disk: the data directory, the catalog's journal and the message logs.
//!
//! `docs/storage.md` describes the format. It is released: a change to it needs a new format version.

mod data_dir;
mod error;
mod folder;
pub mod format;
mod journal;
mod log;
pub mod repair;

pub use data_dir::DataDir;
pub use error::Error;
pub use folder::{Folder, FolderFile};
pub use format::notes::Target;
pub use journal::Journal;
pub use log::{LogMeters, Options, Recovered, Store, Ticket};
