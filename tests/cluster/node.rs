//! One machine: a disk, and while it runs, one log with its host, turned as a shard would turn it.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{self, Poll, Wake, Waker};
use std::time::Duration;

use lepus::catalog::{Catalog, Defaults, Placement, QueueDef};
use lepus::cluster::queues::{Guests, Limits};
use lepus::config::Config;
use lepus::connection::{Context, Frontage};
use lepus::message::{
    BootEpoch, LogId, NodeId, Now, QueueId, QueueRef, QueueSettings, Seq, ShardId,
};
use lepus::runtime::disk::Disk;
use lepus::shard::{Host, Sites};
use lepus::store::{Error, Options, Store};

use crate::clients::{Audit, Clients, Pace};
use crate::fake_disk::FakeDisk;

pub const QUEUE: QueueRef = QueueRef {
    log: LogId(0),
    id: QueueId(7),
};

pub struct Node {
    pub id: NodeId,
    pub disk: FakeDisk,
    /// How much of the disk's time passes in one step of the world's.
    pub disk_step: Duration,
    pub process: Option<Process>,
    epoch: BootEpoch,
}

pub struct Process {
    pub host: Host<FakeDisk>,
    pub context: Context,
    pub def: Arc<QueueDef>,
    pub clients: Clients,
    driver: Pin<Box<dyn Future<Output = Result<(), Error>>>>,
    is_woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

pub fn define(settings: QueueSettings, placement: Placement) -> QueueDef {
    QueueDef {
        vhost: "/".into(),
        name: "orders".into(),
        queue: QUEUE,
        placement,
        owner: None,
        durable: true,
        arguments: Default::default(),
        policy: None,
        operator_policy: None,
        settings,
        meters: Arc::default(),
    }
}

impl Node {
    pub const FAST_DISK: Duration = Duration::from_millis(10);

    pub fn new(id: NodeId, seed: u64) -> Self {
        Self {
            id,
            disk: FakeDisk::new(seed),
            disk_step: Self::FAST_DISK,
            process: None,
            epoch: BootEpoch(0),
        }
    }

    pub fn start(&mut self, def: &QueueDef, now: Now, random: &mut fastrand::Rng) {
        self.epoch.0 += 1;
        let options = Options {
            cache_bytes: 128 << 10,
            commit_bytes: 16 << 10,
            min_file_bytes: 32 << 10,
            segment_bytes: 128 << 10,
            ..Options::default()
        };
        let mut opening = pin!(Store::open(self.disk.clone(), options, |_| true));
        let (store, mut found) = loop {
            match opening
                .as_mut()
                .poll(&mut task::Context::from_waker(Waker::noop()))
            {
                Poll::Ready(opened) => break opened.expect("the log opens"),
                Poll::Pending => _ = self.disk.device().next_timer(),
            }
        };
        let first_seq = Seq(self.epoch.first_id());
        let limits = Limits {
            held_bytes: 1 << random.u32(10..18),
            portion_bytes: 1 << random.u32(11..16),
        };
        let mut host = Host::new(store.clone(), first_seq);
        let sites = Sites::new(
            self.id,
            (QUEUE.log, Guests(ShardId(1))),
            store.clone(),
            first_seq,
            limits,
            random.u64(..),
        );
        host.sites = Some(sites.into());
        let def = Arc::new(QueueDef {
            meters: Arc::default(),
            ..def.clone()
        });
        host.add_queue(
            def.clone(),
            |id| found.remove(&id).unwrap_or_default(),
            Seq(0),
            now,
        );

        let catalog = Catalog::new(self.epoch, 1, Defaults::default());
        self.process = Some(Process {
            host,
            context: Context::new(
                Frontage::new(&Config::default()).into(),
                catalog.into(),
                now,
                0,
            ),
            def,
            clients: Clients::new(self.id.0 << 16 | u64::from(self.epoch.0)),
            driver: Box::pin(async move { store.run().await }),
            is_woken: Arc::new(Flag(true.into())),
        });
    }

    pub fn stop(&mut self, cuts_power: bool) {
        self.process = None;
        if cuts_power {
            self.disk.device().cut_power()
        } else {
            self.disk.device().kill()
        }
    }

    pub fn run_disk(&mut self) {
        let Some(Process {
            driver, is_woken, ..
        }) = &mut self.process
        else {
            return;
        };
        let waker = Waker::from(is_woken.clone());
        let mut step = pin!(self.disk.sleep(self.disk_step));
        while step
            .as_mut()
            .poll(&mut task::Context::from_waker(Waker::noop()))
            .is_pending()
        {
            while is_woken.0.swap(false, Relaxed) {
                assert!(
                    driver
                        .as_mut()
                        .poll(&mut task::Context::from_waker(&waker))
                        .is_pending(),
                    "the log has failed"
                );
            }
            let timer = self.disk.device().next_timer();
            timer.expect("the step has an end").wake();
        }
    }
}

impl Process {
    pub fn sites(&mut self) -> &mut Sites<FakeDisk> {
        self.host.sites.as_mut().expect("the node is in a cluster")
    }

    pub fn turn(&mut self, pace: Pace, audit: &mut Audit, random: &mut fastrand::Rng) {
        let Self {
            host,
            context,
            clients,
            ..
        } = self;
        host.wake(context.now);
        clients.act(pace, &mut context.outbox, audit, random);
        let batches: Vec<_> = context.outbox.take_requests().collect();
        batches.iter().for_each(|(_, requests)| {
            host.handle_requests(requests, context.now, &mut context.outbox)
        });
        host.flush(None, context);
        for (_, events) in context.outbox.take_events() {
            events
                .iter()
                .for_each(|(to, event, message)| clients.handle_event(to, event, message, audit));
        }
    }
}
