//! Two threads that let a cluster recognise a member which restarts from an old copy of its data.
//!
//! One tells the other members how far the logs here are synced. The other saves what they report
//! of theirs. On an idle cluster neither does any I/O.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::task::{Wake, Waker};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use crate::cluster::Cluster;
use crate::cluster::links::{Links, NodeStatus};
use crate::storage::{DataDir, LogMetrics, PeersFile};

/// A busy node sends no more than one extra status in this time.
const REPORT_INTERVAL: Duration = Duration::from_millis(20);
const SAVE_INTERVAL: Duration = Duration::from_millis(100);
/// How long a stop waits for the others to have heard where the logs end.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct ProgressThreads {
    cluster: Arc<Cluster>,
    /// Dropping it ends the saving thread.
    stop_signal: Sender<()>,
    saver: JoinHandle<()>,
}

/// A waker that unparks a thread.
struct Unpark(Thread);

impl ProgressThreads {
    pub(super) fn start(
        cluster: Arc<Cluster>,
        logs: Vec<Arc<LogMetrics>>,
        data_dir: &DataDir,
    ) -> anyhow::Result<Self> {
        let links = cluster.links.clone();
        links.progress().follow_logs(logs.clone());
        thread::Builder::new()
            .name("progress-report".into())
            .spawn(move || report(&links, &logs))?;

        let links = cluster.links.clone();
        let file = PeersFile::open(data_dir)?;
        let (stop_signal, stop) = mpsc::channel();
        let saver = thread::Builder::new()
            .name("progress-save".into())
            .spawn(move || save(&links, file, &stop))?;
        Ok(Self {
            cluster,
            stop_signal,
            saver,
        })
    }

    /// Reports where the logs end, and saves one last time. Call it once the logs are closed.
    pub(super) fn stop(self) {
        let links = &self.cluster.links;
        let me = self.cluster.me();
        let report = links.progress().report();
        let has_heard = |peer: &NodeStatus| match (peer.progress.of(me), report.of(me)) {
            (Some(known), Some(own)) => known.synced.covers(&own.synced),
            // The peer is not a member of this cluster yet.
            _ => true,
        };
        links.announce();
        let deadline = Instant::now() + LAST_REPORT_TIMEOUT;
        while !links.peers().iter().all(has_heard) && Instant::now() < deadline {
            thread::sleep(REPORT_INTERVAL);
        }
        drop(self.stop_signal);
        self.saver.join().expect("a panic ends the process");
    }
}

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn report(links: &Links, logs: &[Arc<LogMetrics>]) -> ! {
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        // Watch before announcing, so that a commit which the announcement misses unparks us.
        for log in logs {
            log.end.watch(&waker);
        }
        links.announce();
        thread::sleep(REPORT_INTERVAL);
        thread::park();
    }
}

/// Saves whenever there is news, and once more after `stop` is dropped.
fn save(links: &Links, mut file: PeersFile, stop: &mpsc::Receiver<()>) {
    let mut saved = None;
    let mut is_failing = false;
    let mut is_stopping = false;
    loop {
        let known = links.progress().to_save();
        if let Some(known) = known.filter(|known| Some(known) != saved.as_ref()) {
            let result = file.write(&known.encode());
            match &result {
                Ok(()) => saved = Some(known),
                Err(error) if !is_failing => {
                    tracing::warn!(%error, "cannot save how far the other members' disks have got");
                }
                Err(_) => {}
            }
            is_failing = result.is_err();
        }
        if is_stopping {
            return;
        }
        is_stopping = stop.recv_timeout(SAVE_INTERVAL) != Err(RecvTimeoutError::Timeout);
    }
}
