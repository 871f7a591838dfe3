//! One run: the nodes, the network, the clients and the faults, moved on together in small steps.

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use crate::clients::{Clients, Environment, Phase};
use crate::faults::Faults;
use crate::network::Network;
use crate::node::{Crash, Node};
use crate::plan::Plan;

const STEP: Duration = Duration::from_millis(2);
/// How long each phase but that of the faults may take.
const PATIENCE: Duration = Duration::from_secs(120);

/// All that a fault can touch.
pub struct Cluster {
    pub env: Rc<Environment>,
    pub nodes: Vec<Node>,
    pub network: Network,
}

/// Call `set_up`, do harm, and call `finish`. Any of them panics as soon as the broker breaks a
/// promise.
pub struct World {
    pub cluster: Cluster,
    clients: Clients,
    faults: Faults,
}

/// What a run did.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Summary {
    pub simulated: Duration,
    pub fault_count: usize,
    pub confirmed_count: usize,
    pub delivery_count: u64,
    pub digest: u32,
}

impl World {
    pub fn new(plan: Plan, mut random: Rng, start_clients: fn(Rc<Environment>) -> Clients) -> Self {
        let new_node = |number| Node::new(number, &plan, random.fork());
        let nodes: Vec<Node> = (0..plan.node_count).map(new_node).collect();
        let network = Network::new(plan.node_count, random.fork());
        let env = Environment::new(plan, random.fork());
        for (endpoint, node) in env.endpoints.borrow_mut().iter_mut().zip(&nodes) {
            endpoint.clock = node.clock.clone();
        }
        Self {
            clients: start_clients(env.clone()),
            cluster: Cluster {
                env,
                nodes,
                network,
            },
            faults: Faults::new(random),
        }
    }

    pub fn set_up(&mut self) {
        let env = self.cluster.env.clone();
        for node in &mut self.cluster.nodes {
            node.start(&mut self.cluster.network);
        }
        self.run_until("the queues are not declared", |_| {
            env.phase.get() == Phase::Faults
        });
    }

    pub fn inject_faults(&mut self) {
        let env = self.cluster.env.clone();
        let end = env.now.get() + env.plan.fault_time;
        while env.now.get() < end {
            self.faults.inject_if_due(&mut self.cluster);
            self.step();
        }
    }

    /// For a script, whose faults excuse any wait.
    pub fn run_for(&mut self, duration: Duration) {
        let env = self.cluster.env.clone();
        let end = env.now.get() + duration;
        while env.now.get() < end {
            self.step();
            env.outage_at.set(env.now.get());
        }
    }

    /// Waits for the faults to be mended, and accounts for every message.
    pub fn finish(mut self) -> Summary {
        let env = self.cluster.env.clone();
        self.run_until("the nodes do not come back", |world| {
            world.faults.are_over() && world.cluster.is_whole()
        });

        tracing::info!("all is mended");
        env.phase.set(Phase::Drain);
        self.run_until("the cluster does not drain", |_| {
            env.phase.get() == Phase::Leave
        });
        self.run_until("the clients cannot leave", |world| {
            world.clients.have_left()
        });
        self.run_until("something of the clients is left behind", |world| {
            let leftover = world.cluster.find_leftover();
            env.complaint.replace(leftover.clone().unwrap_or_default());
            leftover.is_none()
        });

        let audit = env.audit();
        Summary {
            simulated: env.now.get(),
            fault_count: self.faults.count(),
            confirmed_count: audit.confirmed_count(),
            delivery_count: audit.delivery_count,
            digest: audit.digest.clone().finalize(),
        }
    }

    fn run_until(&mut self, failure: &str, mut is_done: impl FnMut(&Self) -> bool) {
        let env = self.cluster.env.clone();
        let deadline = env.now.get() + PATIENCE;
        while !is_done(self) {
            let complaint = env.complaint.borrow().clone();
            assert!(env.now.get() < deadline, "{failure}: {complaint}");
            for _ in 0..50 {
                self.step();
            }
        }
    }

    fn step(&mut self) {
        let Cluster {
            env,
            nodes,
            network,
        } = &mut self.cluster;
        let now = env.now.get() + STEP;
        env.now.set(now);
        crate::logging::set_time(now);
        network.advance(now);
        for (node, endpoint) in nodes.iter_mut().zip(env.endpoints.borrow_mut().iter_mut()) {
            let was_running = node.is_running();
            node.step(now, STEP, &env.plan, network);
            if was_running && !node.is_running() {
                env.audit().excuse_transient();
            }
            if node.clock.is_wrong() {
                env.audit().clock_wrong_at = Some(now);
            }
            if !node.is_frozen {
                endpoint.running_time += STEP;
            }
            endpoint.broker = node.serving_broker().cloned();
        }
        self.clients.step();
        self.faults.mend_what_is_due(&mut self.cluster);
        if self.faults.explain_waiting() || !self.cluster.is_whole() {
            self.cluster.env.outage_at.set(now);
        }
    }
}

impl Cluster {
    pub fn crash(&mut self, node: usize, crash: Crash) {
        tracing::warn!(node, ?crash, "CRASH");
        self.env.endpoints.borrow_mut()[node].broker = None;
        self.nodes[node].crash(crash, &mut self.network);
        self.env.audit().excuse_transient();
    }

    fn is_whole(&self) -> bool {
        self.nodes
            .iter()
            .all(|node| node.serving_broker().is_some())
    }

    /// A connection or a queue that should have gone with its client.
    fn find_leftover(&self) -> Option<String> {
        for node in &self.nodes {
            let broker = node.serving_broker()?;
            let connection_count = broker.server.connections.taken();
            if connection_count > 0 {
                return Some(format!(
                    "node {} has {connection_count} connections",
                    node.number
                ));
            }
            let catalog = broker.catalog.snapshot();
            if let Some(queue) = catalog.all_queues().find(|queue| queue.owner.is_some()) {
                return Some(format!("node {} has the queue {}", node.number, queue.name));
            }
        }
        None
    }
}

impl Summary {
    pub fn add(&mut self, other: &Self) {
        self.simulated += other.simulated;
        self.fault_count += other.fault_count;
        self.confirmed_count += other.confirmed_count;
        self.delivery_count += other.delivery_count;
    }
}
