//! A timer that outlives many commits, so that none of them pays for setting one.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use crate::runtime::disk::Disk;

#[derive(Default)]
pub(super) struct Timer<'a> {
    sleep: Option<Pin<Box<dyn Future<Output = ()> + 'a>>>,
}

impl<'a> Timer<'a> {
    /// Does nothing if the timer is already running.
    pub(super) fn start(&mut self, disk: &'a impl Disk, duration: Duration) {
        if self.sleep.is_none() {
            self.sleep = Some(Box::pin(disk.sleep(duration)));
        }
    }

    /// Is ready once when the time is up. A timer that is not running is pending.
    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some(sleep) = &mut self.sleep else {
            return Poll::Pending;
        };
        ready!(sleep.as_mut().poll(context));
        self.sleep = None;
        Poll::Ready(())
    }
}
