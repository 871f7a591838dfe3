//! A cluster's whole catalog as plain data, transient definitions included. This is the Raft
//! snapshot of the metadata group: a node stores it in place of old commands, and sends it to a
//! node that is far behind.
//!
//! The types here are a stored format. Never reorder, add or change a field.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::members::ClusterState;
use super::owner::Owner;
use super::queue::QueueDeclare;
use super::record::{BindingRecord, ExchangeRecord, QueueStateRecord};
use super::{
    Catalog, CatalogChange, CatalogEffects, Defaults, Members, Placement, QueueAllocator, QueueDef,
    Record, Vhost,
};
use crate::base::{ConnectionId, Error, LogId, Name, NodeId, QueueId, QueueRef};
use crate::message::{QueueKind, Table};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CatalogSnapshot {
    /// The node that took the snapshot. A queue's log and its owner's id differ from node to node,
    /// and those below are the author's.
    author: NodeId,
    members: Members,
    defaults: Defaults,
    next_id: u64,
    /// Parameters, vhosts, policies, users, permissions, draining queues and the states of queues.
    records: Vec<Record>,
    exchanges: Vec<ExchangeSnapshot>,
    /// Without draining queues and holding queues, which are above.
    queues: Vec<QueueSnapshot>,
    bindings: Vec<BindingRecord>,
}

#[derive(Debug, Serialize, Deserialize)]
struct ExchangeSnapshot {
    record: ExchangeRecord,
    durable: bool,
    holding_queue_placement: Option<Placement>,
}

#[derive(Debug, Serialize, Deserialize)]
struct QueueSnapshot {
    vhost: Name,
    name: Name,
    queue: QueueRef,
    placement: Placement,
    kind: QueueKind,
    owner: Option<ConnectionId>,
    durable: bool,
    auto_delete: bool,
    arguments: Table,
}

impl Catalog {
    /// Takes a snapshot of a cluster member's catalog.
    pub(crate) fn to_snapshot(&self) -> CatalogSnapshot {
        let cluster = self.cluster.as_ref().expect("a lone node stores records");
        self.to_snapshot_as(cluster.me, cluster.members.clone())
    }

    /// Takes a snapshot as the node `author`. From a lone node's catalog this makes the first
    /// snapshot of a cluster, in which that node keeps all its queues.
    pub(crate) fn to_snapshot_as(&self, author: NodeId, members: Members) -> CatalogSnapshot {
        let mut snapshot = CatalogSnapshot {
            author,
            members,
            defaults: self.defaults,
            next_id: self.next_queue_id().0,
            records: self.records(),
            exchanges: Vec::new(),
            queues: Vec::new(),
            bindings: Vec::new(),
        };
        // These records leave out what is transient, and where a queue is placed in a cluster.
        snapshot.records.retain(|record| {
            !matches!(
                record,
                Record::Exchange(_)
                    | Record::Queue(_)
                    | Record::QueueState(_)
                    | Record::Bound(_)
                    | Record::DrainingQueue(_)
            )
        });
        for vhost in self.vhosts() {
            snapshot.add_exchanges(vhost);
            snapshot.add_queues(vhost);
        }
        snapshot
    }

    /// Replaces this catalog, which is that of node `me`, with the snapshot's. Adds the differences
    /// to `changes`. A queue that was here before keeps its log, and all counters keep their
    /// values.
    pub(crate) fn install(
        &mut self,
        snapshot: CatalogSnapshot,
        me: NodeId,
        changes: &mut Vec<CatalogChange>,
    ) -> Result<(), Error> {
        let replaced_count: usize = self.vhosts().map(Vhost::definition_count).sum();
        let mut installer = Installer {
            catalog: Self {
                version: self.version + 1,
                access_version: self.access_version + 1,
                dropped_count: self.dropped_count + replaced_count,
                allocator: QueueAllocator::new(
                    QueueId(snapshot.next_id),
                    self.allocator.shard_count(),
                ),
                cluster: Some(ClusterState::new(me, snapshot.members)),
                ..Self::new(Default::default(), 1, snapshot.defaults)
            },
            old_queues: self
                .all_queues()
                .map(|def| (def.queue.id, def.clone()))
                .collect(),
            queue_states: HashMap::default(),
            author: snapshot.author,
            me,
            changes: Vec::new(),
        };
        for record in snapshot.records {
            installer.add_record(record)?;
        }
        for exchange in snapshot.exchanges {
            installer.add_exchange(exchange)?;
        }
        for queue in snapshot.queues {
            installer.add_queue(queue)?;
        }
        for binding in &snapshot.bindings {
            installer
                .catalog
                .vhost_mut(&binding.vhost)?
                .bind(binding.into())?;
        }
        installer.catalog.inherit_counters(self);
        installer
            .catalog
            .add_policies_to(&mut installer.changes, self, self.vhosts.keys());

        changes.extend(installer.changes);
        changes.extend(
            installer
                .old_queues
                .into_values()
                .map(CatalogChange::QueueDeleted),
        );
        changes.push(CatalogChange::AccessChanged);
        *self = installer.catalog;
        Ok(())
    }

    /// Takes over the metrics and the counts of open connections, which are in no snapshot.
    fn inherit_counters(&mut self, old: &Self) {
        for old_user in old.users() {
            if let Ok(user) = self.user_mut(&old_user.name) {
                user.connections = old_user.connections.clone();
                user.channels = old_user.channels.clone();
                if user.password == old_user.password && !user.tags.is_empty() {
                    user.login_epoch = old_user.login_epoch.clone();
                }
            }
        }
        for old_vhost in old.vhosts() {
            let Ok(vhost) = self.vhost_mut(&old_vhost.name) else {
                continue;
            };
            vhost.connections = old_vhost.connections.clone();
            vhost.metrics = old_vhost.metrics.clone();
            vhost.remote_metrics = old_vhost.remote_metrics.clone();
            for old_exchange in old_vhost.exchanges() {
                if let Some(mut exchange) = vhost.exchange(&old_exchange.name).cloned() {
                    exchange.metrics = old_exchange.metrics.clone();
                    exchange.remote_metrics = old_exchange.remote_metrics.clone();
                    exchange.unroutable_keys = old_exchange.unroutable_keys.clone();
                    if exchange.kind == old_exchange.kind {
                        exchange.history = old_exchange.history.clone();
                    }
                    vhost.put_exchange(exchange);
                }
            }
        }
    }
}

impl CatalogSnapshot {
    fn add_exchanges(&mut self, vhost: &Vhost) {
        for exchange in vhost.exchanges() {
            if !exchange.is_predeclared() {
                let holding_queue = exchange.holding_queue.as_deref();
                let holding_queue_placement = holding_queue.map(|def| self.placement_of(def));
                self.exchanges.push(ExchangeSnapshot {
                    record: ExchangeRecord::new(&vhost.name, exchange),
                    durable: exchange.durable,
                    holding_queue_placement,
                });
            }
            for binding in exchange.bindings() {
                self.bindings.push(BindingRecord::new(&vhost.name, binding));
            }
        }
    }

    fn add_queues(&mut self, vhost: &Vhost) {
        for def in vhost.all_queues() {
            let placement = self.placement_of(def);
            if def.is_draining() {
                let placed = QueueDef {
                    placement,
                    ..QueueDef::clone(def)
                };
                self.records.extend(Record::draining_queue(&placed));
            } else if def.settings.kind != QueueKind::Holding {
                self.records.extend(def.state_record());
                self.queues.push(QueueSnapshot {
                    vhost: def.vhost.clone(),
                    name: def.name.clone(),
                    queue: def.queue,
                    placement,
                    kind: def.settings.kind,
                    owner: def.owner,
                    durable: def.durable,
                    auto_delete: def.settings.auto_delete,
                    arguments: Table::clone(&def.arguments),
                });
            }
        }
    }

    /// A lone node's queue is placed on the author.
    fn placement_of(&self, def: &QueueDef) -> Placement {
        match (&def.placement, def.settings.kind) {
            (Placement::Local, QueueKind::Quorum) => Placement::replicas(vec![self.author]),
            (Placement::Local, _) => Placement::Home(self.author),
            (placement, _) => placement.clone(),
        }
    }
}

/// Builds a catalog from a snapshot, and works out how its queues differ from the old catalog's.
struct Installer {
    catalog: Catalog,
    /// The old catalog's queues that have not been found in the snapshot so far.
    old_queues: HashMap<QueueId, Arc<QueueDef>>,
    /// By vhost and name, for the queues that have yet to be added.
    queue_states: HashMap<(Name, Name), QueueStateRecord>,
    author: NodeId,
    me: NodeId,
    changes: Vec<CatalogChange>,
}

impl Installer {
    fn add_record(&mut self, record: Record) -> Result<(), Error> {
        if let Record::DrainingQueue(queue) = &record {
            let def = self.adopt_queue(queue.define());
            self.catalog.vhost_mut(&queue.vhost)?.put_queue(def);
            return Ok(());
        }
        if let Record::QueueState(state) = record {
            let key = (state.vhost.clone(), state.name.clone());
            self.queue_states.insert(key, state);
            return Ok(());
        }
        // The effects can be dropped. The snapshot is already stored, and `install` compares the
        // policies of every vhost.
        self.catalog
            .apply_record(record, &mut CatalogEffects::default())
    }

    fn add_exchange(&mut self, snapshot: ExchangeSnapshot) -> Result<(), Error> {
        let record = &snapshot.record;
        let mut exchange = record.define(snapshot.durable)?;
        if let Some(def) = exchange.holding_queue.take()
            && let Some(placement) = snapshot.holding_queue_placement
        {
            let def = QueueDef {
                placement,
                ..Arc::unwrap_or_clone(def)
            };
            exchange.holding_queue = Some(self.adopt_queue(def));
        }
        self.catalog
            .vhost_mut(&record.vhost)?
            .put_exchange(exchange);
        Ok(())
    }

    fn add_queue(&mut self, snapshot: QueueSnapshot) -> Result<(), Error> {
        let owner = self.owner_here(&snapshot);
        let def = if snapshot.kind == QueueKind::Reply {
            QueueDef::reply_queue(&snapshot.vhost, &snapshot.name, snapshot.queue, owner)
        } else {
            let declare = QueueDeclare {
                vhost: &snapshot.vhost,
                name: &snapshot.name,
                durable: snapshot.durable,
                auto_delete: snapshot.auto_delete,
                owner,
                server_named: false,
                arguments: &snapshot.arguments,
            };
            declare.define(snapshot.kind, snapshot.queue)
        };
        let key = (snapshot.vhost.clone(), snapshot.name.clone());
        let def = match self.queue_states.get(&key) {
            Some(state) => def.with_state(state),
            None => def,
        };
        let def = self.adopt_queue(QueueDef {
            placement: snapshot.placement,
            ..def
        });
        self.catalog.exclusive_queues.insert(&def);
        self.catalog.vhost_mut(&snapshot.vhost)?.put_queue(def);
        Ok(())
    }

    /// The id that an exclusive queue's owner has in this node's catalog.
    fn owner_here(&self, snapshot: &QueueSnapshot) -> Option<ConnectionId> {
        // An exclusive queue is on the node of its connection.
        let node = *snapshot.placement.nodes().first()?;
        Some(Owner::from_id_at(self.author, snapshot.owner?, node).id_at(self.me))
    }

    /// Gives a queue its log on this node, counts it, and notes the change for the shards.
    fn adopt_queue(&mut self, mut def: QueueDef) -> Arc<QueueDef> {
        let old = self.old_queues.remove(&def.queue.id);
        if let Some(old) = &old {
            def.queue = old.queue;
            def.metrics = old.metrics.clone();
        } else if self.author != self.me {
            // The author may have more logs than this node.
            let shard_count = self.catalog.allocator.shard_count() as u16;
            def.queue.log = LogId(def.queue.log.0 % shard_count);
        }
        self.catalog.allocator.count_added(def.queue.log);
        self.catalog.adjust_leader_count(&def.placement, 1);

        let def = Arc::new(def);
        match old {
            Some(old) if old.settings == def.settings && old.placement == def.placement => {}
            Some(_) => self.changes.push(CatalogChange::QueueChanged(def.clone())),
            None => self.changes.push(CatalogChange::QueueCreated(def.clone())),
        }
        def
    }
}
