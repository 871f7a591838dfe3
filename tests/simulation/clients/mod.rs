//! The applications. Each is a task that speaks AMQP to the nodes, reconnects when it must, and
//! reports what it is told to the [`Audit`].

mod connection;
mod consumer;
mod dead_client;
mod flows;
mod inspector;
mod operator;
mod payer;
mod publisher;
mod rpc;
pub mod scripted;
mod topology;

use std::cell::{Cell, RefCell, RefMut};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use fastrand::Rng;
use lepus::shard::NodeState;

use crate::audit::Audit;
use crate::plan::Plan;
use crate::runtime::FakeClock;

type Task = Pin<Box<dyn Future<Output = ()>>>;

/// The stages of a run, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// The queues are declared, and nothing goes wrong.
    SetUp,
    Faults,
    /// All is mended. Each publisher shows that it is served again, and consumers take everything.
    Drain,
    /// Every message is accounted for, and the clients close their connections.
    Leave,
}

/// One node, as clients find it.
#[derive(Default)]
pub struct Endpoint {
    /// `None` while the node takes no connections.
    pub broker: Option<Arc<NodeState>>,
    /// For how long the node has run. It stands still while the node is frozen.
    pub running_time: Duration,
    pub clock: Arc<FakeClock>,
}

/// All that the clients share with each other and with the world that runs them.
pub struct Environment {
    pub plan: Plan,
    pub now: Cell<Duration>,
    pub phase: Cell<Phase>,
    /// The last time at which a fault was in force that may rightly make a client wait.
    pub outage_at: Cell<Duration>,
    pub endpoints: RefCell<Vec<Endpoint>>,
    /// What the inspector last found wrong with the drained cluster.
    pub complaint: RefCell<String>,
    audit: RefCell<Audit>,
    random: RefCell<Rng>,
    /// How many of the tasks that publish are still at it.
    publisher_count: Cell<usize>,
    spawned: RefCell<Vec<Task>>,
}

/// They begin the phase `Faults` once their queues are declared, and `Leave` once they have
/// accounted for every message.
pub struct Clients {
    env: Rc<Environment>,
    tasks: Vec<Task>,
}

impl Environment {
    pub fn new(plan: Plan, random: Rng) -> Rc<Self> {
        let endpoints = (0..plan.node_count).map(|_| Endpoint::default());
        Rc::new(Self {
            endpoints: RefCell::new(endpoints.collect()),
            plan,
            now: Cell::default(),
            phase: Cell::new(Phase::SetUp),
            outage_at: Cell::default(),
            complaint: RefCell::default(),
            audit: RefCell::default(),
            random: RefCell::new(random),
            publisher_count: Cell::new(0),
            spawned: RefCell::default(),
        })
    }

    pub fn audit(&self) -> RefMut<'_, Audit> {
        self.audit.borrow_mut()
    }

    fn now(&self) -> Duration {
        self.now.get()
    }

    fn has_reached(&self, phase: Phase) -> bool {
        self.phase.get() >= phase
    }

    fn chance(&self, probability: f64) -> bool {
        self.random.borrow_mut().f64() < probability
    }

    fn number(&self, range: Range<usize>) -> usize {
        self.random.borrow_mut().usize(range)
    }

    fn millis(&self, range: Range<u64>) -> Duration {
        Duration::from_millis(self.random.borrow_mut().u64(range))
    }

    fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.number(0..choices.len())].clone()
    }

    fn any_node(&self) -> usize {
        self.number(0..self.plan.node_count)
    }

    /// Every task is polled at every step of the world, so waiting needs no waker.
    async fn until(&self, mut condition: impl FnMut() -> bool) {
        poll_fn(|_| match condition() {
            true => Poll::Ready(()),
            false => Poll::Pending,
        })
        .await;
    }

    async fn sleep(&self, duration: Duration) {
        let end = self.now() + duration;
        self.until(|| self.now() >= end).await;
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.spawned.borrow_mut().push(Box::pin(task));
    }

    /// Starts a task that must end before the inspector takes the cluster for drained.
    fn spawn_publisher(self: &Rc<Self>, task: impl Future<Output = ()> + 'static) {
        let env = self.clone();
        self.publisher_count.update(|count| count + 1);
        self.spawn(async move {
            task.await;
            env.publisher_count.update(|count| count - 1);
        });
    }
}

impl Clients {
    /// Clients that use every feature, as the seed sees fit.
    pub fn random(env: Rc<Environment>) -> Self {
        let tasks: Vec<Task> = vec![Box::pin(direct(env.clone()))];
        Self { env, tasks }
    }

    pub fn scripted(env: Rc<Environment>) -> Self {
        let tasks: Vec<Task> = vec![Box::pin(scripted::direct(env.clone()))];
        Self { env, tasks }
    }

    pub fn step(&mut self) {
        let context = &mut Context::from_waker(Waker::noop());
        self.tasks
            .retain_mut(|task| task.as_mut().poll(context).is_pending());
        self.tasks.append(&mut self.env.spawned.borrow_mut());
    }

    pub fn have_left(&self) -> bool {
        self.tasks.is_empty()
    }
}

async fn direct(env: Rc<Environment>) {
    let mut queues = Vec::new();
    for number in 0..env.number(3..7) {
        queues.extend(flows::start(&env, number).await);
    }
    queues.push(dead_client::start(&env, &queues).await);
    queues.push(topology::start(&env).await);
    if env.chance(0.5) {
        queues.extend(operator::start(&env).await);
    }
    queues.push(payer::start(&env).await);
    rpc::start(&env).await;
    env.phase.set(Phase::Faults);

    env.until(|| env.has_reached(Phase::Drain)).await;
    inspector::await_drained(&env, &queues).await;
    env.phase.set(Phase::Leave);
}
