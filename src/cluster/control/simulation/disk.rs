//! A folder in memory. It can be full, and it can lose power at a sync, which drops what that sync was to cover.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::{Folder, FolderFile};

#[derive(Clone, Default)]
pub struct Disk(Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    names: HashMap<String, usize>,
    files: Vec<Contents>,
    pub is_full: bool,
    /// How many more syncs succeed.
    pub fuse: Option<u32>,
}

#[derive(Default)]
struct Contents {
    synced: Vec<u8>,
    file_bytes: usize,
    unsynced: Vec<(usize, Vec<u8>)>,
}

struct File(Disk, usize);

impl Disk {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn power_on(&self) {
        let mut state = self.state();
        (state.fuse, state.is_full) = (None, false);
        state
            .files
            .iter_mut()
            .for_each(|file| file.unsynced.clear());
    }
}

impl Folder for Disk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn FolderFile>> {
        Ok(Box::new(File(
            self.clone(),
            *self
                .state()
                .names
                .get(name)
                .ok_or(io::ErrorKind::NotFound)?,
        )))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn FolderFile>> {
        let mut state = self.state();
        let number = state.files.len();
        state.files.push(Contents::default());
        state.names.insert(name.into(), number);
        Ok(Box::new(File(self.clone(), number)))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let mut state = self.state();
        let number = state.names.remove(from).ok_or(io::ErrorKind::NotFound)?;
        state.names.insert(to.into(), number);
        Ok(())
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.state()
            .names
            .remove(name)
            .map(drop)
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl FolderFile for File {
    fn read_all(&self) -> io::Result<Vec<u8>> {
        let file = &self.0.state().files[self.1];
        let mut bytes = vec![0; file.file_bytes];
        bytes[..file.synced.len()].copy_from_slice(&file.synced);
        Ok(bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.0.state().files[self.1]
            .unsynced
            .push((offset as usize, bytes.to_vec()));
        Ok(())
    }

    fn allocate(&self, file_bytes: u64) -> io::Result<()> {
        let mut state = self.0.state();
        if state.is_full {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        state.files[self.1].file_bytes = file_bytes as usize;
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        let mut state = self.0.state();
        if let Some(fuse) = &mut state.fuse {
            *fuse = fuse
                .checked_sub(1)
                .ok_or_else(|| io::Error::other("power cut"))?;
        }
        let Contents {
            synced, unsynced, ..
        } = &mut state.files[self.1];
        for (offset, bytes) in unsynced.drain(..) {
            synced.extend_from_slice(&vec![
                0;
                (offset + bytes.len()).saturating_sub(synced.len())
            ]);
            synced[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        Ok(())
    }
}
