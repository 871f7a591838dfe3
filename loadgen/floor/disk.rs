//! The disk alone: synced direct writes over blocks that the file already has, so that the file
//! system has nothing of its own to sync.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub const BLOCK_BYTES: usize = 4096;

const FILE_BYTES: usize = 64 * 1024 * 1024;

pub const LARGEST_WRITE_BYTES: usize = FILE_BYTES / 4;

/// A scratch file. It has no name, so nothing is left behind however the process ends.
pub struct Disk {
    file: File,
    /// Random, so that the disk gains nothing by compressing. It has a block to spare, for
    /// alignment.
    content: Vec<u8>,
}

impl Disk {
    pub fn open(directory: &Path) -> Result<Self> {
        Self::create(directory)
            .with_context(|| format!("cannot make direct writes in {}", directory.display()))
    }

    fn create(directory: &Path) -> io::Result<Self> {
        let path = directory.join(format!("loadgen-floor-{:08x}", fastrand::u32(..)));
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .custom_flags(libc::O_DSYNC)
            .open(&path)?;
        fs::remove_file(&path)?;
        rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT)?;
        let mut content = vec![0; LARGEST_WRITE_BYTES + BLOCK_BYTES];
        fastrand::fill(&mut content);
        let disk = Self { file, content };
        for offset in (0..FILE_BYTES).step_by(LARGEST_WRITE_BYTES) {
            disk.write(LARGEST_WRITE_BYTES, offset)?;
        }
        Ok(disk)
    }

    /// Writes a second, from `writers` threads that each wait for their last. `write_bytes` is
    /// rounded up to whole blocks.
    pub fn measure(
        &self,
        write_bytes: usize,
        writers: usize,
        duration: Duration,
        is_interrupted: &(impl Fn() -> bool + Sync),
    ) -> Result<f64> {
        let write_bytes = write_bytes.next_multiple_of(BLOCK_BYTES);
        let region_bytes = FILE_BYTES / writers;
        debug_assert!(write_bytes <= region_bytes.min(LARGEST_WRITE_BYTES));
        let start = Instant::now();
        let write_region = |region: usize| -> io::Result<usize> {
            let mut count = 0;
            loop {
                let slot = count % (region_bytes / write_bytes);
                self.write(write_bytes, region * region_bytes + slot * write_bytes)?;
                count += 1;
                if start.elapsed() >= duration || is_interrupted() {
                    return Ok(count);
                }
            }
        };
        let count: io::Result<usize> = thread::scope(|scope| {
            let threads: Vec<_> = (0..writers)
                .map(|region| scope.spawn(move || write_region(region)))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().expect("a writer panicked"))
                .sum()
        });
        Ok(count.context("cannot write to the disk")? as f64 / start.elapsed().as_secs_f64())
    }

    fn write(&self, bytes: usize, offset: usize) -> io::Result<()> {
        let aligned = self.content.as_ptr().align_offset(BLOCK_BYTES);
        self.file
            .write_all_at(&self.content[aligned..][..bytes], offset as u64)
    }
}
