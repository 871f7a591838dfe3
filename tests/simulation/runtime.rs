//! The simulation's side of the runtime traits: clocks that are set by hand, and a thread that runs
//! one real shard on fake disks.

use std::cell::{Cell, RefCell};
use std::io;
use std::path::Path;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use fastrand::Rng;
use lepus::base::{Clock, ShardId};
use lepus::runtime::Runtime;
use lepus::runtime::disk::Disk;
use lepus::shard::{LogSetup, NodeState, Shard};
use lepus::storage;

use crate::fake_disk::FakeDisk;

/// The true time of day when a run starts.
const START_SINCE_EPOCH: Duration = Duration::from_secs(1_800_000_000);
/// How many turns a shard may take in one step of the world.
const TURNS_PER_STEP: usize = 3;

/// One machine's clocks.
#[derive(Debug, Default)]
pub struct FakeClock {
    world_micros: AtomicU64,
    /// The steady clocks of two machines have nothing in common.
    steady_origin: Duration,
    error_ms: AtomicI64,
}

impl FakeClock {
    pub fn new(steady_origin: Duration) -> Self {
        Self {
            world_micros: 0.into(),
            steady_origin,
            error_ms: 0.into(),
        }
    }

    pub fn set(&self, now: Duration) {
        self.world_micros.store(now.as_micros() as u64, Relaxed);
    }

    /// Steps the system clock to this far from the true time of day.
    pub fn set_error_ms(&self, error_ms: i64) {
        self.error_ms.store(error_ms, Relaxed);
    }

    pub fn is_wrong(&self) -> bool {
        self.error_ms.load(Relaxed) != 0
    }

    fn world_time(&self) -> Duration {
        Duration::from_micros(self.world_micros.load(Relaxed))
    }
}

impl Clock for FakeClock {
    fn steady(&self) -> Duration {
        self.steady_origin + self.world_time()
    }

    fn since_epoch(&self) -> Duration {
        let true_ms = (START_SINCE_EPOCH + self.world_time()).as_millis() as u64;
        Duration::from_millis(true_ms.saturating_add_signed(self.error_ms.load(Relaxed)))
    }
}

/// A future that is polled only after its waker was used, so that a lost wake-up shows as a hang.
struct Task {
    future: Option<Pin<Box<dyn Future<Output = ()>>>>,
    is_woken: Arc<Flag>,
}

struct Flag(AtomicBool);

impl Wake for Flag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

impl Task {
    fn new(future: impl Future<Output = ()> + 'static) -> Self {
        Self {
            future: Some(Box::pin(future)),
            is_woken: Arc::new(Flag(true.into())),
        }
    }

    /// Returns whether it had been woken.
    fn poll(&mut self) -> bool {
        if !self.is_woken.0.swap(false, Relaxed) {
            return false;
        }
        let waker = Waker::from(self.is_woken.clone());
        if let Some(future) = &mut self.future
            && future
                .as_mut()
                .poll(&mut Context::from_waker(&waker))
                .is_ready()
        {
            self.future = None;
        }
        true
    }
}

/// What a thread shares with the shard that runs on it.
struct Executor {
    clock: Arc<FakeClock>,
    /// All of the machine's, by log.
    disks: Vec<FakeDisk>,
    opened_disks: RefCell<Vec<FakeDisk>>,
    spawned: RefCell<Vec<Task>>,
    timer: Cell<Option<Duration>>,
    has_opened: Cell<bool>,
    failure: Cell<Option<storage::Error>>,
}

struct FakeRuntime {
    executor: Rc<Executor>,
    random: Rng,
}

impl Runtime for FakeRuntime {
    type Disk = FakeDisk;

    const CHECKS_INVARIANTS: bool = true;

    /// The path of a log is its number.
    fn open_disk(&mut self, path: &Path) -> io::Result<FakeDisk> {
        let log: usize = path.to_str().and_then(|text| text.parse().ok()).unwrap();
        let disk = &self.executor.disks[log];
        self.executor.opened_disks.borrow_mut().push(disk.clone());
        Ok(disk.clone())
    }

    fn spawn(&mut self, task: impl Future<Output = ()> + 'static) -> io::Result<()> {
        self.executor.spawned.borrow_mut().push(Task::new(task));
        Ok(())
    }

    fn poll_timer(&mut self, deadline: Duration, _: &mut Context) -> Poll<()> {
        if deadline <= self.executor.clock.steady() {
            return Poll::Ready(());
        }
        self.executor.timer.set(Some(deadline));
        Poll::Pending
    }

    fn random_seed(&mut self) -> io::Result<u64> {
        Ok(self.random.u64(..))
    }
}

pub struct ShardThread {
    executor: Rc<Executor>,
    main: Task,
    tasks: Vec<Task>,
}

impl ShardThread {
    pub fn start(
        id: ShardId,
        node_state: Arc<NodeState>,
        setup: LogSetup,
        clock: Arc<FakeClock>,
        disks: Vec<FakeDisk>,
        random: Rng,
    ) -> Self {
        let executor = Rc::new(Executor {
            clock,
            disks,
            opened_disks: RefCell::default(),
            spawned: RefCell::default(),
            timer: Cell::new(None),
            has_opened: Cell::new(false),
            failure: Cell::new(None),
        });
        let runtime = FakeRuntime {
            executor: executor.clone(),
            random,
        };
        let shared = executor.clone();
        let main = Task::new(async move {
            let shard = Shard::open(id, node_state, &setup, runtime).await;
            let shard = shard.unwrap_or_else(|error| panic!("a shard does not start: {error:#}"));
            shared.has_opened.set(true);
            shared.failure.set(shard.run().await.err());
        });
        Self {
            executor,
            main,
            tasks: Vec::new(),
        }
    }

    pub fn has_opened(&self) -> bool {
        self.executor.has_opened.get()
    }

    /// Why one of its logs has failed.
    pub fn take_failure(&self) -> Option<storage::Error> {
        self.executor.failure.take()
    }

    pub fn has_ended(&self) -> bool {
        self.main.future.is_none()
    }

    /// Lets the shard take its turns, and its disks work for `disk_time`.
    pub fn step(&mut self, disk_time: Duration) {
        let timer = &self.executor.timer;
        if timer
            .get()
            .is_some_and(|deadline| deadline <= self.executor.clock.steady())
        {
            timer.set(None);
            self.main.is_woken.0.store(true, Relaxed);
        }
        for _ in 0..TURNS_PER_STEP {
            if !self.main.poll() {
                break;
            }
            self.tasks.append(&mut self.executor.spawned.borrow_mut());
        }
        self.poll_tasks();

        let executor = self.executor.clone();
        for disk in executor.opened_disks.borrow().iter() {
            // The disk has a clock of its own, which jumps from one of its timers to the next.
            let mut end = pin!(disk.sleep(disk_time));
            while end
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
            {
                let timer = disk.device().next_timer();
                timer.expect("the step has an end").wake();
                self.poll_tasks();
            }
        }
    }

    fn poll_tasks(&mut self) {
        for task in &mut self.tasks {
            // A busy store yields to the shard, which may be what it is waiting for.
            for _ in 0..TURNS_PER_STEP {
                if !task.poll() {
                    break;
                }
            }
        }
    }
}
