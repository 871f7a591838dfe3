//! Runs a store's driver and its client on a fake disk's clock. Each has its own waker, so a lost
//! wake-up is a hang.

use std::cell::RefCell;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_lite::future::poll_fn;

use crate::fake_disk::FakeDisk;

const MAX_POLLS: u32 = 300_000;
const MAX_TIME: Duration = Duration::from_secs(600);

thread_local! {
    /// The task that waits in [`until_idle`].
    static IDLE_WAITER: RefCell<Option<Waker>> = const { RefCell::new(None) };
}

struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// Runs both until one ends, or returns `None` if the machine stops first.
pub fn run<T>(
    disk: &FakeDisk,
    driver: impl Future<Output = T>,
    client: impl Future<Output = T>,
) -> Option<T> {
    let tasks: [Pin<&mut dyn Future<Output = T>>; 2] = [pin!(driver), pin!(client)];
    let mut tasks = tasks.map(|task| (task, Arc::new(WakeFlag(AtomicBool::new(true)))));
    let deadline = disk.device().now() + MAX_TIME;
    IDLE_WAITER.take();
    for _ in 0..MAX_POLLS {
        for (task, flag) in &mut tasks {
            if flag.0.swap(false, Relaxed)
                && let Poll::Ready(result) = task
                    .as_mut()
                    .poll(&mut Context::from_waker(&flag.clone().into()))
            {
                return Some(result);
            }
            if disk.device().operations_left == 0 {
                return None;
            }
        }
        if tasks.iter().all(|(_, flag)| !flag.0.load(Relaxed)) {
            let next = disk.device().next_timer().or_else(|| IDLE_WAITER.take());
            next.expect("the store hangs").wake();
            assert!(
                disk.device().now() < deadline,
                "the store makes no progress with {:?}",
                disk.device().files()
            );
        }
    }
    panic!("the store spins");
}

/// Waits until the store has nothing to do and no timer set.
pub async fn until_idle() {
    let mut is_watching = false;
    poll_fn(|context| {
        // The scheduler takes the waker when it finds nothing else to run.
        if is_watching && IDLE_WAITER.with_borrow(Option::is_none) {
            return Poll::Ready(());
        }
        is_watching = true;
        IDLE_WAITER.set(Some(context.waker().clone()));
        Poll::Pending
    })
    .await;
}
