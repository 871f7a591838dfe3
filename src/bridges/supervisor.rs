//! Keeps one worker running for each bridge that this node is to run, and none for any other.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use super::bridge::{Bridge, Cleanup, Environment};
use super::end::LocalHub;
use super::exchange_link::ExchangeLink;
use super::placement::{Place, Placer};
use super::queue_link::QueueLink;
use super::shovel::Shovel;
use super::status::{Board, Reporter};
use super::wanted::{self, Definition, Wanted};
use super::worker::Worker;
use super::{BridgeId, State};
use crate::audit::Actor;
use crate::catalog::{BridgeChange, CLUSTER_NAME, Catalog, Command, ParameterKey};
use crate::definitions::parameters;
use crate::shard::NodeState;

/// How often the catalog, the lease and the other nodes are looked at, while there are bridges.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// How long the workers get when the node stops.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum Order {
    Restart(BridgeId),
    Stop,
}

pub(super) struct Supervisor {
    node_state: Arc<NodeState>,
    board: Arc<Board>,
    hub: Rc<LocalHub>,
    /// The snapshot that `wanted` follows from.
    catalog: watch::Sender<Arc<Catalog>>,
    wanted: BTreeMap<BridgeId, Wanted>,
    workers: BTreeMap<BridgeId, WorkerHandle>,
    /// The claims that the catalog has yet to answer.
    claims: BTreeMap<ParameterKey, JoinHandle<()>>,
    /// The parameters that were claimed from a node whose connections may still seem to be open.
    taken_over: BTreeSet<ParameterKey>,
    /// The command that stores the name of the cluster, while it is under way.
    naming: Option<JoinHandle<()>>,
}

struct WorkerHandle {
    started_for: Wanted,
    /// The queue that it declares for itself at its source, if any.
    own_queue: Option<String>,
    /// `None` once it has been told to stop.
    stop: Option<oneshot::Sender<Cleanup>>,
    task: JoinHandle<()>,
}

impl Supervisor {
    /// Call it inside the thread's `LocalSet`.
    pub(super) fn new(node_state: Arc<NodeState>, board: Arc<Board>) -> Self {
        let catalog = node_state.catalog.snapshot();
        Self {
            hub: LocalHub::start(node_state.clone()),
            wanted: wanted::all(&catalog),
            catalog: watch::Sender::new(catalog),
            node_state,
            board,
            workers: BTreeMap::new(),
            claims: BTreeMap::new(),
            taken_over: BTreeSet::new(),
            naming: None,
        }
    }

    pub(super) async fn run(mut self, mut orders: mpsc::UnboundedReceiver<Order>) {
        loop {
            self.review();
            let is_idle = self.wanted.is_empty() && self.workers.is_empty();
            let pause = async {
                if is_idle {
                    self.node_state.catalog.await_change_for_bridges().await;
                }
                sleep(REVIEW_INTERVAL).await;
            };
            let order = tokio::select! {
                () = pause => continue,
                order = orders.recv() => order,
            };
            let Some(Order::Restart(id)) = order else {
                break;
            };
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.stop(Cleanup::Keep);
            }
        }
        for worker in self.workers.values_mut() {
            worker.stop(Cleanup::Keep);
        }
        let all_ended = async {
            for worker in self.workers.into_values() {
                _ = worker.task.await;
            }
        };
        _ = timeout(STOP_TIMEOUT, all_ended).await;
    }

    fn review(&mut self) {
        // The lease is read first: it covers only a snapshot that is at least as new.
        let placer = Placer::of(&self.node_state);
        if self.catalog.borrow().version() != self.node_state.catalog.version() {
            let catalog = self.node_state.catalog.snapshot();
            self.wanted = wanted::all(&catalog);
            self.catalog.send_replace(catalog);
        }
        self.hub.review();
        self.workers.retain(|_, worker| !worker.task.is_finished());
        self.claims.retain(|_, claim| !claim.is_finished());
        self.naming.take_if(|naming| naming.is_finished());
        self.stop_unwanted(&placer);
        self.start_missing(&placer);
    }

    fn stop_unwanted(&mut self, placer: &Placer) {
        let cluster_name = self.cluster_name();
        for (id, worker) in &mut self.workers {
            let successor = self.wanted.get(id);
            let goes_on = successor.is_some_and(|it| {
                it.runs_like(&worker.started_for) && placer.place(it) == Place::Here
            });
            if goes_on || worker.stop.is_none() {
                continue;
            }
            let cleanup = worker.cleanup(&self.wanted, &cluster_name);
            worker.stop(cleanup);
        }
    }

    fn start_missing(&mut self, placer: &Placer) {
        let missing = self
            .wanted
            .values()
            .filter(|it| !self.workers.contains_key(&it.id));
        let missing = missing.filter(|it| placer.place(it) != Place::Elsewhere);
        for wanted in Vec::from_iter(missing.cloned()) {
            if self.claims.contains_key(&wanted.key) || !self.fix_cluster_name(&wanted) {
                continue;
            }
            if let Place::Unclaimed(me) = placer.place(&wanted) {
                let claim = BridgeChange::Move {
                    from: wanted.node,
                    to: me,
                };
                let answer = self.submit(Command::ChangeBridge(wanted.key.clone(), claim));
                if wanted.node.is_some() {
                    self.taken_over.insert(wanted.key.clone());
                }
                self.claims.insert(wanted.key, answer);
            } else {
                self.workers.insert(wanted.id.clone(), self.start(wanted));
            }
        }
        self.taken_over.retain(|key| self.claims.contains_key(key));
    }

    /// The cluster's name is part of the names of queues on other brokers, and by default it is the
    /// node's. So it is stored before a bridge uses it. Returns whether the bridge may start.
    fn fix_cluster_name(&mut self, wanted: &Wanted) -> bool {
        let config = &self.node_state.config;
        let uses_name = !matches!(&wanted.definition, Definition::Shovel { .. })
            || own_queue(wanted, "").is_some();
        let is_fixed = config.cluster_name != config.node_name
            || self.catalog.borrow().cluster_name().is_some();
        if is_fixed || !uses_name {
            return true;
        }
        if self.naming.is_none() {
            // Every node arrives at the same name, so it does no harm if several store it.
            let members = self
                .node_state
                .cluster
                .as_ref()
                .map(|cluster| cluster.members())
                .unwrap_or_default();
            let name = members
                .first()
                .map_or(&*config.cluster_name, |first| &first.name);
            self.naming = Some(self.submit(parameters::set(CLUSTER_NAME, &name.into())));
        }
        false
    }

    fn cluster_name(&self) -> String {
        parameters::cluster_name(&self.catalog.borrow(), &self.node_state.config)
    }

    fn submit(&self, command: Command) -> JoinHandle<()> {
        let node_state = self.node_state.clone();
        spawn_local(async move { _ = apply(&node_state, command).await })
    }

    fn start(&self, wanted: Wanted) -> WorkerHandle {
        let environment = Environment {
            id: wanted.id.clone(),
            cluster_name: self.cluster_name(),
            hub: self.hub.clone(),
            wake: Rc::default(),
            other_consumer_count: self.taken_over.contains(&wanted.key).then_some(0),
        };
        let own_queue = own_queue(&wanted, &environment.cluster_name);
        let (stop, stopped) = oneshot::channel();
        let task = match wanted.definition.clone() {
            Definition::Shovel { spec, .. } => {
                self.spawn(Shovel::new(spec, environment), &wanted, stopped)
            }
            Definition::ExchangeLink(upstream) => {
                let link = ExchangeLink::new(upstream, self.catalog.subscribe(), environment);
                self.spawn(link, &wanted, stopped)
            }
            Definition::QueueLink(upstream, queue) => self.spawn(
                QueueLink::new(upstream, queue, environment),
                &wanted,
                stopped,
            ),
        };
        WorkerHandle {
            started_for: wanted,
            own_queue,
            stop: Some(stop),
            task,
        }
    }

    fn spawn(
        &self,
        bridge: impl Bridge + 'static,
        wanted: &Wanted,
        stopped: oneshot::Receiver<Cleanup>,
    ) -> JoinHandle<()> {
        let state = if wanted.is_paused {
            State::Paused
        } else {
            State::Starting
        };
        let mut reporter = Reporter::new(
            wanted.id.clone(),
            state,
            self.board.clone(),
            self.node_state.clone(),
        );
        reporter.set_ends(bridge.describe_ends());
        if wanted.is_paused {
            return spawn_local(Worker::new(bridge, reporter).stay_paused(stopped));
        }
        let node_state = self.node_state.clone();
        let wanted = wanted.clone();
        let delete_parameter = async move {
            if let Definition::Shovel { json, .. } = wanted.definition {
                let finish = Command::ChangeBridge(wanted.key, BridgeChange::Finish { json });
                while !apply(&node_state, finish.clone()).await {
                    sleep(REVIEW_INTERVAL).await;
                }
            }
        };
        spawn_local(Worker::new(bridge, reporter).run(stopped, delete_parameter))
    }
}

impl WorkerHandle {
    /// What is to become of its own queue, given the bridges that are wanted now.
    fn cleanup(&self, wanted: &BTreeMap<BridgeId, Wanted>, cluster_name: &str) -> Cleanup {
        let old = &self.started_for;
        if self.own_queue.is_none() {
            return Cleanup::Keep;
        }
        let names_same_queue = |other: &Wanted| own_queue(other, cluster_name) == self.own_queue;
        match wanted.get(&old.id) {
            // Another URI may lead to the same broker, so the backlog must not be deleted.
            Some(successor) if names_same_queue(successor) => {
                if !old.shares_source_with(successor) {
                    tracing::warn!(
                        vhost = &*old.id.vhost,
                        queue = self.own_queue,
                        "a bridge has a new source. If that is another broker, delete its queue on the old one"
                    );
                }
                if old.binds_like(successor) {
                    Cleanup::Keep
                } else {
                    Cleanup::Unbind
                }
            }
            Some(_) => Cleanup::DeleteIfEmpty,
            None if wanted
                .values()
                .any(|it| old.shares_source_with(it) && names_same_queue(it)) =>
            {
                Cleanup::Keep
            }
            None => Cleanup::Delete,
        }
    }

    fn stop(&mut self, cleanup: Cleanup) {
        if let Some(stop) = self.stop.take() {
            _ = stop.send(cleanup);
        }
    }
}

fn own_queue(wanted: &Wanted, cluster_name: &str) -> Option<String> {
    match &wanted.definition {
        Definition::Shovel { spec, .. } => Shovel::own_queue(spec, &wanted.id, cluster_name),
        Definition::ExchangeLink(upstream) => {
            Some(ExchangeLink::own_queue(upstream, &wanted.id, cluster_name))
        }
        Definition::QueueLink(..) => None,
    }
}

/// Changes the catalog on the broker's own behalf, and returns whether that succeeded.
async fn apply(node_state: &NodeState, command: Command) -> bool {
    let (reply, answer) = oneshot::channel();
    node_state
        .catalog
        .submit(command, Box::new(|answer| _ = reply.send(answer)));
    let Ok(answer) = answer.await else {
        return false;
    };
    node_state.record_edits(&Actor::broker(), answer.edits);
    answer.result.is_ok()
}
