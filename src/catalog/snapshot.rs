//! A cluster's whole catalog as plain data, transient things included: what a node stores in place of old commands, and
//! what it sends to one that is far behind.

use std::sync::Arc;

use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::exchange::ExchangeDeclare;
use super::members::ClusterState;
use super::placement::translate;
use super::queue::QueueDeclare;
use super::record::{BindingRecord, ExchangeRecord};
use super::{
    Catalog, Change, Defaults, Effects, Members, Placement, QueueAllocator, QueueDef, Record, Vhost,
};
use crate::base::{ConnectionId, Error, LogId, Name, NodeId, QueueId, QueueRef};
use crate::message::{QueueKind, QueueSettings, Table};

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct CatalogSnapshot {
    /// The logs and owners below are as this node knows them.
    author: NodeId,
    roster: Members,
    defaults: Defaults,
    next_id: u64,
    /// All but exchanges, bindings and the queues in service.
    administration: Vec<Record>,
    /// With whether each is durable, and where its delayed messages wait.
    exchanges: Vec<(ExchangeRecord, bool, Option<Placement>)>,
    queues: Vec<QueueSnapshot>,
    bindings: Vec<BindingRecord>,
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
    /// The image of a cluster's catalog.
    pub(crate) fn to_snapshot(&self) -> CatalogSnapshot {
        let site = self.cluster.as_ref().expect("a lone node stores records");
        self.to_snapshot_by(site.me, site.roster.clone())
    }

    /// Turns a lone node's catalog into the first image of a cluster, in which that node keeps all its queues.
    pub(crate) fn to_snapshot_by(&self, author: NodeId, roster: Members) -> CatalogSnapshot {
        let placed = |def: &QueueDef| match (&def.placement, def.settings.kind) {
            (Placement::Local, QueueKind::Quorum) => Placement::replicas(vec![author]),
            (Placement::Local, _) => Placement::Home(author),
            (placement, _) => placement.clone(),
        };
        let mut administration = self.records();
        administration.retain(|record| {
            !matches!(
                record,
                Record::Exchange(_)
                    | Record::Queue(_)
                    | Record::Bound(_)
                    | Record::DrainingQueue(_)
            )
        });
        for def in self.vhosts().flat_map(Vhost::draining_queues) {
            administration.extend(Record::draining_queue(&QueueDef {
                placement: placed(def),
                ..QueueDef::clone(def)
            }));
        }
        let (mut exchanges, mut bindings) = (Vec::new(), Vec::new());
        for vhost in self.vhosts() {
            for exchange in vhost.exchanges() {
                if let (Record::Exchange(record), false) = (
                    Record::exchange(&vhost.name, exchange),
                    exchange.is_predeclared(),
                ) {
                    exchanges.push((
                        record,
                        exchange.durable,
                        exchange.delay_queue.as_deref().map(placed),
                    ));
                }
                bindings.extend(
                    exchange
                        .bindings()
                        .map(|binding| Record::binding(&vhost.name, binding)),
                );
            }
        }
        let queues = self
            .all_queues()
            .filter(|def| def.settings.kind != QueueKind::Delay && !def.is_draining())
            .map(|def| QueueSnapshot {
                vhost: def.vhost.clone(),
                name: def.name.clone(),
                queue: def.queue,
                placement: placed(def),
                kind: def.settings.kind,
                owner: def.owner,
                durable: def.durable,
                auto_delete: def.settings.auto_delete,
                arguments: def.arguments.clone(),
            });
        let (defaults, next_id) = (self.defaults, self.allocator.next_id);
        CatalogSnapshot {
            author,
            roster,
            defaults,
            next_id,
            administration,
            exchanges,
            queues: queues.collect(),
            bindings,
        }
    }

    /// Becomes what `image` shows, as node `me`. What was here before keeps its log and its counts.
    pub(crate) fn install(
        &mut self,
        image: CatalogSnapshot,
        me: NodeId,
        changes: &mut Vec<Change>,
    ) -> Result<(), Error> {
        let queue_counts = vec![0; self.allocator.queue_counts.len()].into();
        let next = Self {
            version: self.version + 1,
            access_version: self.access_version + 1,
            allocator: QueueAllocator {
                next_id: image.next_id,
                queue_counts,
            },
            cluster: Some(ClusterState::new(me, image.roster)),
            ..Self::new(Default::default(), 1, image.defaults)
        };
        let former = self
            .all_queues()
            .map(|def| (def.queue.id, def.clone()))
            .collect();
        let mut installer = Installer {
            next,
            former,
            author: image.author,
            me,
            changes: Vec::new(),
        };
        let mut effects = Effects::default();
        for record in image.administration {
            if let Record::DrainingQueue(queue) = &record {
                let def = installer.localise(queue.define());
                installer.next.vhost_mut(&queue.vhost)?.put_queue(def);
            } else {
                installer.next.commit(record, &mut effects)?;
            }
        }
        for (record, durable, placement) in image.exchanges {
            installer.add_exchange(&record, durable, placement)?;
        }
        image
            .queues
            .into_iter()
            .try_for_each(|queue| installer.add_queue(queue))?;
        let Installer {
            mut next,
            former,
            changes: mut caused,
            ..
        } = installer;
        image
            .bindings
            .iter()
            .try_for_each(|binding| next.vhost_mut(&binding.vhost)?.bind(binding.into()))?;
        next.inherit_counts(self);
        caused.extend(former.into_values().map(Change::QueueDeleted));
        changes.extend(caused.into_iter().chain([Change::AccessChanged]));
        *self = next;
        Ok(())
    }

    /// Spreads the queues to come over this many logs.
    pub(crate) fn set_shard_count(&mut self, shard_count: u16) {
        let mut allocator = QueueAllocator {
            queue_counts: vec![0; shard_count.into()].into(),
            ..self.allocator
        };
        self.all_queues()
            .for_each(|def| *allocator.count_mut(def.queue.log) += 1);
        self.allocator = allocator;
    }

    /// No queue has this id or a higher one yet.
    pub(crate) fn next_queue_id(&self) -> QueueId {
        QueueId(self.allocator.next_id)
    }

    fn inherit_counts(&mut self, before: &Self) {
        for old in before.users() {
            if let Ok(user) = self.user_mut(&old.name) {
                (user.connections, user.channels) = (old.connections.clone(), old.channels.clone());
            }
        }
        for old in before.vhosts() {
            let Ok(vhost) = self.vhost_mut(&old.name) else {
                continue;
            };
            (vhost.connections, vhost.metrics) = (old.connections.clone(), old.metrics.clone());
            for old in old.exchanges() {
                if let Some(mut exchange) = vhost.exchange(&old.name).cloned() {
                    (exchange.metrics, exchange.unroutable_keys) =
                        (old.metrics.clone(), old.unroutable_keys.clone());
                    vhost.put_exchange(exchange);
                }
            }
        }
    }
}

struct Installer {
    next: Catalog,
    /// The queues that were there before, and have not yet been met in the image.
    former: HashMap<QueueId, Arc<QueueDef>>,
    author: NodeId,
    me: NodeId,
    changes: Vec<Change>,
}

impl Installer {
    fn add_exchange(
        &mut self,
        record: &ExchangeRecord,
        durable: bool,
        home: Option<Placement>,
    ) -> Result<(), Error> {
        let &ExchangeRecord {
            ref vhost,
            ref name,
            ref kind,
            auto_delete,
            internal,
            ref arguments,
            delay_queue,
        } = record;
        let declare = ExchangeDeclare {
            vhost,
            name,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
        };
        let place = || {
            delay_queue.map(|(log, id)| QueueRef {
                log: LogId(log),
                id: QueueId(id),
            })
        };
        let mut exchange = declare.define(&self.next.find_vhost(vhost)?.policies, place)?;
        exchange.delay_queue = exchange.delay_queue.zip(home).map(|(def, placement)| {
            self.localise(QueueDef {
                placement,
                ..Arc::unwrap_or_clone(def)
            })
        });
        self.next.vhost_mut(vhost)?.put_exchange(exchange);
        Ok(())
    }

    fn add_queue(&mut self, image: QueueSnapshot) -> Result<(), Error> {
        let QueueSnapshot {
            ref vhost,
            ref name,
            queue,
            placement,
            kind,
            owner,
            durable,
            auto_delete,
            ref arguments,
        } = image;
        let owner = owner.zip(placement.nodes().first());
        let owner = owner
            .map(|(owner, &home)| translate(translate(owner, home, self.author), home, self.me));
        let def = if kind == QueueKind::Reply {
            QueueDef::new(
                vhost,
                name,
                queue,
                owner,
                QueueSettings {
                    kind,
                    auto_delete,
                    ..QueueSettings::default()
                },
            )
        } else {
            let declare = QueueDeclare {
                vhost,
                name,
                durable,
                auto_delete,
                owner,
                server_named: false,
                arguments,
            };
            declare.define(kind, queue, &self.next.find_vhost(vhost)?.policies)
        };
        let def = self.localise(QueueDef { placement, ..def });
        self.next
            .owned
            .extend(owner.map(|owner| (owner, vhost.clone(), name.clone())));
        self.next.vhost_mut(vhost)?.put_queue(def);
        Ok(())
    }

    /// Gives a queue its log on this node, and notes what the shards must hear of it.
    fn localise(&mut self, mut def: QueueDef) -> Arc<QueueDef> {
        let former = self.former.remove(&def.queue.id);
        match &former {
            Some(former) => (def.queue, def.metrics) = (former.queue, former.metrics.clone()),
            None if self.author == self.me => {}
            None => {
                def.queue.log =
                    LogId(def.queue.log.0 % self.next.allocator.queue_counts.len() as u16)
            }
        }
        *self.next.allocator.count_mut(def.queue.log) += 1;
        self.next.count_lead(&def.placement, 1);
        let def = Arc::new(def);
        match former {
            Some(former)
                if former.settings == def.settings && former.placement == def.placement => {}
            Some(_) => self.changes.push(Change::QueueChanged(def.clone())),
            None => self.changes.push(Change::QueueCreated(def.clone())),
        }
        def
    }
}
