//! A disk in memory, with a clock of its own, that does all the harm a real one may:
//!
//! | fault | what happens |
//! |---|---|
//! | power cut | an unsynced sector keeps any of its versions; lengths and names may be lost |
//! | kill | unsynced data stays readable, and a later power cut can still take it |
//! | short transfer | a read or write does only its first few blocks |
//! | ENOSPC | a file grows part of the way, or a write is refused after some of it has landed |
//! | EIO | a read, write or sync fails, and a write may have landed in part |
//! | EMFILE | a file cannot be opened for now |
//! | rot | see [`Device::flip_bit`] and [`Device::spoil_block`] |
//! | hang | after [`Device::hang`] no operation of a log completes, though the journal's do |
//!
//! Operations take random times, so they finish out of order.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{pending, poll_fn};
use lepus::runtime::disk::Disk;
use lepus::storage::{BlockingDir, BlockingFile};

const SECTOR_BYTES: usize = 512;
const BLOCK_BYTES: usize = 4096;

/// The chances are per operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    pub short_chance: f64,
    pub refusal_chance: f64,
    pub failure_chance: f64,
    /// The chance that a write is called synced and is not. No store can survive that.
    pub lie_chance: f64,
    pub capacity_bytes: Option<usize>,
}

#[derive(Clone)]
pub struct FakeDisk(Arc<Mutex<Device>>);

pub struct Device {
    pub faults: Faults,
    /// The machine stops after this many more operations.
    pub operations_left: u64,
    /// Whether an operation has failed with EIO since the last kill.
    pub has_failed: bool,
    random: Rng,
    inodes: Vec<Inode>,
    names: BTreeMap<String, usize>,
    synced_names: BTreeMap<String, usize>,
    /// Each change is a list of names with their new inodes, or `None` for a removal. It survives a
    /// power cut whole or not at all.
    unsynced_names: Vec<Vec<(String, Option<usize>)>>,
    in_flight: BTreeMap<u64, WriteInFlight>,
    now: Duration,
    timers: BTreeMap<(Duration, u64), Waker>,
    last_id: u64,
    /// While the disk hangs, the tasks that wait for it.
    hung: Option<Vec<Waker>>,
}

struct WriteInFlight {
    inode: usize,
    offset: usize,
    bytes: Vec<u8>,
}

#[derive(Default)]
struct Inode {
    bytes: Vec<u8>,
    synced_len: usize,
    /// What each unsynced sector held before.
    unsynced_sectors: BTreeMap<usize, Vec<Vec<u8>>>,
    /// The offsets of the blocks that cannot be read.
    bad_blocks: BTreeSet<usize>,
}

impl FakeDisk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(Device {
            faults: Faults::default(),
            operations_left: u64::MAX,
            has_failed: false,
            random: Rng::with_seed(seed),
            inodes: Vec::new(),
            names: BTreeMap::new(),
            synced_names: BTreeMap::new(),
            unsynced_names: Vec::new(),
            in_flight: BTreeMap::new(),
            now: Duration::ZERO,
            timers: BTreeMap::new(),
            last_id: 0,
            hung: None,
        })))
    }

    pub fn device(&self) -> MutexGuard<'_, Device> {
        self.0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Does an operation in the middle of a random wait. Once the machine has stopped, it never
    /// returns.
    async fn operate<T>(
        &self,
        operation: impl FnOnce(&mut Device) -> io::Result<T>,
    ) -> io::Result<T> {
        self.delay().await;
        let result = operation(&mut self.device());
        self.delay().await;
        result
    }

    async fn delay(&self) {
        let micros = {
            let random = &mut self.device().random;
            if random.u8(..20) == 0 {
                random.u64(..20_000)
            } else {
                random.u64(1..200)
            }
        };
        self.sleep(Duration::from_micros(micros)).await;
        poll_fn(|context| {
            let device = &mut *self.device();
            let Some(waiting) = &mut device.hung else {
                return Poll::Ready(());
            };
            if !waiting.iter().any(|other| other.will_wake(context.waker())) {
                waiting.push(context.waker().clone());
            }
            Poll::Pending
        })
        .await;
        if self.device().count_operation().is_err() {
            pending().await
        }
    }
}

impl Device {
    pub fn used_bytes(&self) -> usize {
        self.names
            .values()
            .map(|&inode| self.inodes[inode].bytes.len())
            .sum()
    }

    pub fn files(&self) -> Vec<(String, u64)> {
        self.names
            .iter()
            .map(|(name, &inode)| (name.clone(), self.inodes[inode].bytes.len() as u64))
            .collect()
    }

    pub fn contents(&self, name: &str) -> &[u8] {
        &self.inodes[self.names[name]].bytes
    }

    /// The file and offset of each copy of `bytes`.
    pub fn search(&self, bytes: &[u8]) -> Vec<(String, usize)> {
        let mut places = Vec::new();
        for name in self.names.keys() {
            let windows = self.contents(name).windows(bytes.len()).enumerate();
            let copies = windows.filter(|(_, window)| *window == bytes);
            places.extend(copies.map(|(offset, _)| (name.clone(), offset)));
        }
        places
    }

    /// Changes bit 0 to 7 of the byte at `offset`.
    pub fn flip_bit(&mut self, name: &str, offset: usize, bit: u8) {
        self.inodes[self.names[name]].bytes[offset] ^= 1 << bit;
    }

    /// Makes a bad sector of the block that holds `offset`. It fails every read until it is
    /// written.
    pub fn spoil_block(&mut self, name: &str, offset: usize) {
        let block = offset / BLOCK_BYTES * BLOCK_BYTES;
        self.inodes[self.names[name]].bad_blocks.insert(block);
    }

    /// It lasts until [`release`](Self::release), or the end of the process.
    pub fn hang(&mut self) {
        self.hung.get_or_insert_default();
    }

    pub fn release(&mut self) {
        for waker in self.hung.take().unwrap_or_default() {
            waker.wake();
        }
    }

    pub fn now(&self) -> Duration {
        self.now
    }

    /// Moves the clock to the next timer, if there is one.
    pub fn next_timer(&mut self) -> Option<Waker> {
        let ((deadline, _), waker) = self.timers.pop_first()?;
        self.now = deadline;
        Some(waker)
    }

    /// Ends the process. Writes under way still arrive, and are not synced.
    pub fn kill(&mut self) {
        for WriteInFlight {
            inode,
            offset,
            bytes,
        } in std::mem::take(&mut self.in_flight).into_values()
        {
            if self.random.bool() {
                self.inodes[inode].write(offset, &bytes);
            }
        }
        self.timers.clear();
        self.hung = None;
        self.operations_left = u64::MAX;
        self.has_failed = false;
    }

    pub fn cut_power(&mut self) {
        self.kill();
        for inode in &mut self.inodes {
            // Losing one sector in many is the hardest tear to notice.
            let loss_chance = [0.02, 0.5, 1.0][self.random.usize(..3)];
            if self.random.bool() {
                inode.bytes.resize(inode.synced_len, 0);
            }
            for (sector, versions) in std::mem::take(&mut inode.unsynced_sectors) {
                if self.random.f64() < loss_chance && sector * SECTOR_BYTES < inode.bytes.len() {
                    let version = &versions[self.random.usize(..versions.len())];
                    inode.bytes[sector * SECTOR_BYTES..][..SECTOR_BYTES].copy_from_slice(version);
                }
            }
            inode.sync();
        }
        self.names = self.synced_names.clone();
        for change in std::mem::take(&mut self.unsynced_names) {
            if self.random.bool() {
                self.change_names(change);
            }
        }
        self.sync_names();
    }

    fn count_operation(&mut self) -> io::Result<()> {
        self.operations_left = self.operations_left.saturating_sub(1);
        if self.operations_left == 0 {
            Err(io::Error::other("the machine has stopped"))
        } else {
            Ok(())
        }
    }

    fn may_fail(&mut self) -> io::Result<()> {
        let fails = self.random.f64() < self.faults.failure_chance;
        self.has_failed |= fails;
        if fails {
            Err(io::Error::from_raw_os_error(libc::EIO))
        } else {
            Ok(())
        }
    }

    fn may_refuse(&mut self, errno: i32) -> io::Result<()> {
        if self.random.f64() < self.faults.refusal_chance {
            Err(io::Error::from_raw_os_error(errno))
        } else {
            Ok(())
        }
    }

    fn may_shorten(&mut self, bytes: usize) -> usize {
        let is_short = bytes > BLOCK_BYTES && self.random.f64() < self.faults.short_chance;
        if is_short {
            self.random.usize(1..bytes / BLOCK_BYTES) * BLOCK_BYTES
        } else {
            bytes
        }
    }

    /// A write that fails may still land, in any part.
    fn may_fail_writing(&mut self, inode: usize, offset: usize, bytes: &[u8]) -> io::Result<()> {
        self.may_refuse(libc::ENOSPC)
            .and_then(|()| self.may_fail())
            .inspect_err(|_| {
                let landed = self.random.usize(..=bytes.len() / SECTOR_BYTES) * SECTOR_BYTES;
                self.inodes[inode].write(offset, &bytes[..landed]);
            })
    }

    fn find(&self, name: &str) -> io::Result<usize> {
        self.names
            .get(name)
            .copied()
            .ok_or(io::ErrorKind::NotFound.into())
    }

    fn create(&mut self, name: &str) -> io::Result<usize> {
        self.may_refuse(libc::EMFILE)?;
        self.inodes.push(Inode::default());
        self.change_names(vec![(name.to_owned(), Some(self.inodes.len() - 1))]);
        self.find(name)
    }

    fn remove(&mut self, name: &str) -> io::Result<()> {
        self.find(name)
            .map(|_| self.change_names(vec![(name.to_owned(), None)]))
    }

    fn change_names(&mut self, change: Vec<(String, Option<usize>)>) {
        for (name, inode) in change.clone() {
            match inode {
                Some(inode) => self.names.insert(name, inode),
                None => self.names.remove(&name),
            };
        }
        self.unsynced_names.push(change);
    }

    fn sync_names(&mut self) {
        self.synced_names = self.names.clone();
        self.unsynced_names.clear();
    }

    fn allocate(&mut self, inode: usize, file_bytes: usize) -> io::Result<()> {
        let free_bytes = self
            .faults
            .capacity_bytes
            .map_or(file_bytes, |all| all.saturating_sub(self.used_bytes()));
        let bytes = &mut self.inodes[inode].bytes;
        let grown = file_bytes.min(bytes.len() + free_bytes / BLOCK_BYTES * BLOCK_BYTES);
        bytes.extend_from_slice(&vec![0; grown.saturating_sub(bytes.len())]);
        if grown < file_bytes {
            Err(io::Error::from_raw_os_error(libc::ENOSPC))
        } else {
            Ok(())
        }
    }
}

impl Inode {
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        for (sector, new) in (offset / SECTOR_BYTES..).zip(bytes.chunks(SECTOR_BYTES)) {
            let old = &mut self.bytes[sector * SECTOR_BYTES..][..SECTOR_BYTES];
            self.unsynced_sectors
                .entry(sector)
                .or_default()
                .push(old.to_vec());
            old.copy_from_slice(new);
        }
    }

    fn write_synced(&mut self, offset: usize, bytes: &[u8]) {
        assert!(
            offset + bytes.len() <= self.synced_len,
            "the store writes only into space that is surely there"
        );
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.bad_blocks
            .retain(|block| !(offset..offset + bytes.len()).contains(block));
        self.unsynced_sectors
            .retain(|sector, _| !(offset..offset + bytes.len()).contains(&(sector * SECTOR_BYTES)));
    }

    fn sync(&mut self) {
        self.synced_len = self.bytes.len();
        self.unsynced_sectors.clear();
    }
}

impl Disk for FakeDisk {
    type File = usize;

    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    async fn list(&self) -> io::Result<Vec<(String, u64)>> {
        self.operate(|device| Ok(device.files())).await
    }

    async fn open(&self, name: &str) -> io::Result<usize> {
        self.operate(|device| {
            device
                .may_refuse(libc::EMFILE)
                .and_then(|()| device.find(name))
        })
        .await
    }

    async fn create(&self, name: &str) -> io::Result<usize> {
        self.operate(|device| device.create(name)).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.operate(|device| device.remove(name)).await
    }

    async fn sync_names(&self) -> io::Result<()> {
        self.operate(|device| device.may_fail().map(|()| device.sync_names()))
            .await
    }

    async fn allocate(&self, &inode: &usize, file_bytes: u64) -> io::Result<()> {
        self.operate(|device| device.allocate(inode, file_bytes as usize))
            .await
    }

    async fn truncate(&self, &inode: &usize, file_bytes: u64) -> io::Result<()> {
        self.operate(|device| {
            device.inodes[inode].bytes.truncate(file_bytes as usize);
            Ok(())
        })
        .await
    }

    async fn sync(&self, &inode: &usize) -> io::Result<()> {
        self.operate(|device| device.may_fail().map(|()| device.inodes[inode].sync()))
            .await
    }

    async fn read(
        &self,
        &inode: &usize,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        assert!((offset as usize | bytes).is_multiple_of(BLOCK_BYTES));
        let read = |device: &mut Device| {
            device.may_fail()?;
            let bytes = device.may_shorten(bytes);
            let range = offset as usize..offset as usize + bytes;
            let mut bad_blocks = device.inodes[inode].bad_blocks.range(range);
            if bad_blocks.next().is_some() {
                return Err(io::Error::from_raw_os_error(libc::EIO));
            }
            let rest = device.inodes[inode]
                .bytes
                .get(offset as usize..)
                .unwrap_or_default();
            out.extend_from_slice(&rest[..bytes.min(rest.len())]);
            Ok(bytes.min(rest.len()))
        };
        self.operate(read).await
    }

    async fn write_synced(&self, &inode: &usize, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        assert!((offset as usize | bytes.len()).is_multiple_of(BLOCK_BYTES));
        let id = {
            let device = &mut *self.device();
            let bytes = &bytes[..device.may_shorten(bytes.len())];
            device.last_id += 1;
            device.in_flight.insert(
                device.last_id,
                WriteInFlight {
                    inode,
                    offset: offset as usize,
                    bytes: bytes.to_vec(),
                },
            );
            device.last_id
        };
        let complete = |device: &mut Device| {
            let WriteInFlight {
                inode,
                offset,
                bytes,
            } = device.in_flight.remove(&id).unwrap();
            device.may_fail_writing(inode, offset, &bytes)?;
            let write = if device.random.f64() < device.faults.lie_chance {
                Inode::write
            } else {
                Inode::write_synced
            };
            write(&mut device.inodes[inode], offset, &bytes);
            Ok(bytes.len())
        };
        self.operate(complete).await
    }

    async fn sleep(&self, duration: Duration) {
        let key = {
            let device = &mut *self.device();
            device.last_id += 1;
            (device.now + duration, device.last_id)
        };
        poll_fn(|context| {
            let device = &mut *self.device();
            if device.now >= key.0 {
                return Poll::Ready(());
            }
            device
                .timers
                .entry(key)
                .or_insert_with(|| context.waker().clone());
            Poll::Pending
        })
        .await;
    }
}

/// One of a fake disk's files, for the journal.
struct FakeFile {
    disk: FakeDisk,
    inode: usize,
}

impl FakeDisk {
    fn blocking_operation<T>(
        &self,
        operation: impl FnOnce(&mut Device) -> io::Result<T>,
    ) -> io::Result<T> {
        let device = &mut *self.device();
        device.count_operation().and_then(|()| operation(device))
    }
}

impl BlockingDir for FakeDisk {
    fn path(&self, name: &str) -> PathBuf {
        name.into()
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn BlockingFile>> {
        let inode = self.blocking_operation(|device| device.find(name))?;
        Ok(Box::new(FakeFile {
            disk: self.clone(),
            inode,
        }))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn BlockingFile>> {
        let inode = self.blocking_operation(|device| device.create(name))?;
        Ok(Box::new(FakeFile {
            disk: self.clone(),
            inode,
        }))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.blocking_operation(|device| {
            device.find(from).map(|inode| {
                device.change_names(vec![(from.into(), None), (to.into(), Some(inode))])
            })
        })
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.blocking_operation(|device| device.remove(name))
    }

    fn sync(&self) -> io::Result<()> {
        self.blocking_operation(|device| device.may_fail().map(|()| device.sync_names()))
    }
}

impl BlockingFile for FakeFile {
    fn read_all(&self) -> io::Result<Vec<u8>> {
        self.disk.blocking_operation(|device| {
            device.may_fail()?;
            Ok(device.inodes[self.inode].bytes.clone())
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.disk.blocking_operation(|device| {
            device.may_fail_writing(self.inode, offset as usize, bytes)?;
            device.inodes[self.inode].write(offset as usize, bytes);
            Ok(())
        })
    }

    fn allocate(&self, file_bytes: u64) -> io::Result<()> {
        self.disk
            .blocking_operation(|device| device.allocate(self.inode, file_bytes as usize))
    }

    fn sync(&self) -> io::Result<()> {
        self.disk.blocking_operation(|device| {
            device.may_fail()?;
            device.inodes[self.inode].sync();
            Ok(())
        })
    }
}
