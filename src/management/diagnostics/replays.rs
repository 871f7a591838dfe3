//! The progress of dead-letter replays. A queue has at most one at a time, which is remembered for
//! a minute after it ends.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use axum::http::StatusCode;
use foldhash::HashMap;

use super::lock;
use crate::base::QueueId;
use crate::client::transfer;
use crate::management::{Error, Result};

const REMEMBERED: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Replays(Mutex<HashMap<QueueId, Progress>>);

#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub(crate) counts: transfer::Progress,
    pub(crate) ended_at: Option<Instant>,
    /// Why it ended early, if it did.
    pub(crate) failure: Option<String>,
}

/// A replay counts as running until this is dropped.
pub(crate) struct Running<'a> {
    replays: &'a Replays,
    queue: QueueId,
}

impl Replays {
    /// Fails if the queue is being replayed already.
    pub(crate) fn begin(&self, queue: QueueId) -> Result<Running<'_>> {
        let mut all = lock(&self.0);
        all.retain(|_, progress| progress.is_remembered());
        if all
            .get(&queue)
            .is_some_and(|progress| progress.ended_at.is_none())
        {
            return Err(Error::new(
                StatusCode::CONFLICT,
                "conflict",
                "this queue is already being replayed",
            ));
        }
        all.insert(queue, Progress::default());
        Ok(Running {
            replays: self,
            queue,
        })
    }

    pub(crate) fn progress(&self, queue: QueueId) -> Option<Progress> {
        lock(&self.0)
            .get(&queue)
            .cloned()
            .filter(Progress::is_remembered)
    }
}

impl Progress {
    fn is_remembered(&self) -> bool {
        self.ended_at
            .is_none_or(|ended_at| ended_at.elapsed() < REMEMBERED)
    }
}

impl Running<'_> {
    pub(crate) fn report(&self, counts: transfer::Progress) {
        let progress = Progress {
            counts,
            ..Progress::default()
        };
        lock(&self.replays.0).insert(self.queue, progress);
    }

    pub(crate) fn report_failure(&self, error: &Error) {
        lock(&self.replays.0).entry(self.queue).or_default().failure = Some(error.reason.clone());
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.replays.0);
        all.entry(self.queue).or_default().ended_at = Some(Instant::now());
    }
}
