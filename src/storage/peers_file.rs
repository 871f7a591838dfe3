//! The two small files in which a cluster's member keeps what it knows of the other members' disks.
//!
//! They are written in turn and in place, so a power cut leaves one whole and a full disk does no
//! harm.

use std::fs;
use std::io;
use std::path::Path;

use super::format::frame::{Frame, Header, Kind, NO_SALT};
use super::{BlockingDir, DataDir, Error};

const NAMES: [&str; 2] = ["peers-0", "peers-1"];

pub(crate) struct PeersFile {
    dir: Box<dyn BlockingDir>,
    next_copy: usize,
}

impl PeersFile {
    /// The contents of the copies that are whole.
    pub(crate) fn read(data_dir: &Path) -> Vec<Vec<u8>> {
        let read_copy = |name: &&str| {
            let file = fs::read(data_dir.join(name)).ok()?;
            let header = Header::at(&file, 0, NO_SALT)?;
            Some(header.index_records(&file)?.changes.to_vec())
        };
        NAMES.iter().filter_map(read_copy).collect()
    }

    pub(crate) fn open(data_dir: &DataDir) -> Result<Self, Error> {
        Ok(Self {
            dir: Box::new(data_dir.dir()?),
            next_copy: 0,
        })
    }

    /// Returns once `contents` are synced. After an error, the next call goes to the same copy.
    pub(crate) fn write(&mut self, contents: &[u8]) -> Result<(), Error> {
        let name = NAMES[self.next_copy];
        let write = || {
            let file = match self.dir.open(name) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {
                    let file = self.dir.create(name)?;
                    self.dir.sync()?;
                    file
                }
                opened => opened?,
            };
            file.write(0, &Frame::plain(Kind::Start, NO_SALT, 0, contents))?;
            file.sync()
        };
        write().map_err(|cause| Error::io("write", self.dir.path(name), cause))?;
        self.next_copy = (self.next_copy + 1) % NAMES.len();
        Ok(())
    }
}
