//! Closes files away from the shards. The last close of an unlinked file frees its blocks, and
//! waits for the disk to do so. Even through the ring that happens on the calling thread.

use std::os::fd::OwnedFd;
use std::sync::{OnceLock, mpsc};
use std::thread;

use rustix::fs::{FlockOperation, flock};

/// While the thread waits for a hung disk, files beyond these are closed in place.
const MAX_WAITING: usize = 256;

/// Unlocks and closes `file`, on another thread if possible.
pub(super) fn close(file: OwnedFd) {
    static CLOSER: OnceLock<mpsc::SyncSender<OwnedFd>> = OnceLock::new();
    if let Err(mpsc::TrySendError::Full(file) | mpsc::TrySendError::Disconnected(file)) =
        CLOSER.get_or_init(start).try_send(file)
    {
        unlock_and_close(file);
    }
}

/// If the thread cannot be started, the channel is disconnected.
fn start() -> mpsc::SyncSender<OwnedFd> {
    let (sender, files) = mpsc::sync_channel(MAX_WAITING);
    let thread = thread::Builder::new().name("file-closer".into());
    _ = thread.spawn(move || files.into_iter().for_each(unlock_and_close));
    sender
}

fn unlock_and_close(file: OwnedFd) {
    _ = flock(&file, FlockOperation::Unlock);
}
