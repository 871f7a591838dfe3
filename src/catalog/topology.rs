//! Carries out the commands that make and remove exchanges, queues and bindings, by the rules of AMQP.

use std::sync::Arc;

use super::exchange::ExchangeDeclare;
use super::queue::QueueDeclare;
use super::{
    Binding, BindingDef, Catalog, Change, Command, Destination, Effects, MAX_NAME_BYTES, Outcome,
    QueueDef, Record, Vhost, access_refused, check_name, precondition_failed,
};
use crate::base::{ConnectionId, Error, Name, QueueId};
use crate::message::{QueueKind, QueueSettings, Table};

impl Vhost {
    /// Whether a command would change nothing, as with an equivalent redeclare, and so need not go to the writer.
    /// The error is the one that the writer would give.
    pub(crate) fn is_noop(&self, command: &Command) -> Result<bool, Error> {
        if let Some(declare) = command.as_queue_declare() {
            let Some(current) = self.queue(declare.name) else {
                return Ok(false);
            };
            if current.owner != declare.owner {
                return Err(self.locked(declare.name));
            }
            return declare
                .check_equivalent(declare.kind(self.default_queue_type)?, current)
                .map(|()| true);
        }
        if let Some(declare) = command.as_exchange_declare() {
            refuse_default_exchange(declare.name)?;
            let current = self.exchange(declare.name);
            return current.map_or(Ok(false), |current| {
                declare.check_equivalent(current).map(|()| true)
            });
        }
        Ok(matches!(command, Command::Bind(binding) if self.has_binding(&binding.into())))
    }
}

impl Command {
    fn as_queue_declare(&self) -> Option<QueueDeclare<'_>> {
        let &Self::DeclareQueue {
            ref vhost,
            ref name,
            durable,
            auto_delete,
            owner,
            server_named,
            ref arguments,
        } = self
        else {
            return None;
        };
        Some(QueueDeclare {
            vhost,
            name,
            durable,
            auto_delete,
            owner,
            server_named,
            arguments,
        })
    }

    fn as_exchange_declare(&self) -> Option<ExchangeDeclare<'_>> {
        let &Self::DeclareExchange {
            ref vhost,
            ref name,
            ref kind,
            durable,
            auto_delete,
            internal,
            ref arguments,
        } = self
        else {
            return None;
        };
        Some(ExchangeDeclare {
            vhost,
            name,
            kind,
            durable,
            auto_delete,
            internal,
            arguments,
        })
    }
}

pub(super) struct Topology<'a> {
    pub(crate) catalog: &'a mut Catalog,
    pub(crate) effects: &'a mut Effects,
}

impl Topology<'_> {
    pub(crate) fn run(&mut self, command: &Command) -> Result<Outcome, Error> {
        if let Command::DeclareQueue { vhost, .. }
        | Command::DeclareExchange { vhost, .. }
        | Command::Bind(Binding { vhost, .. }) = command
            && self.catalog.find_vhost(vhost)?.is_noop(command)?
        {
            return Ok(Outcome::Unchanged);
        }
        if let Some(declare) = command.as_queue_declare() {
            return self.declare_queue(declare);
        }
        if let Some(declare) = command.as_exchange_declare() {
            return self.declare_exchange(declare);
        }
        match command {
            Command::DeleteExchange {
                vhost,
                name,
                if_unused,
            } => self.delete_exchange(vhost, name, *if_unused),
            Command::DeclareReplyQueue { vhost, name, owner } => {
                self.declare_reply_queue(vhost, name, *owner)
            }
            Command::DeleteQueue { vhost, name, id } => self.delete_queue(vhost, name, Some(*id)),
            Command::DeleteAndDrainQueue {
                vhost,
                name,
                id,
                deleted_at,
            } => self.delete_and_drain_queue(vhost, name, *id, *deleted_at),
            Command::RemoveDrainingQueue { vhost, id } => {
                Ok(self.remove_draining_queue(vhost, *id))
            }
            Command::ReleaseOwner(owner) => self.release(*owner),
            Command::Bind(binding) => self.bind(binding),
            Command::Unbind(binding) => self.unbind(binding),
            Command::DeleteVhost { name } => self.delete_vhost(name),
            _ => unreachable!("not a command about topology"),
        }
    }

    fn declare_exchange(&mut self, declare: ExchangeDeclare) -> Result<Outcome, Error> {
        check_name("an exchange's name", declare.name)?;
        refuse_reserved_name("exchange", declare.name)?;
        let policies = self.catalog.find_vhost(declare.vhost)?.policies.clone();
        let mut placement = self.catalog.home();
        let mut exchange = declare.define(&policies, || {
            if !self.effects.replicates_delays {
                return Some(self.catalog.allocator.place(None));
            }
            let (queue, replicas) = self
                .catalog
                .place(QueueKind::Quorum, None, &Table::default());
            placement = replicas;
            Some(queue)
        })?;
        if let Some(queue) = &mut exchange.delay_queue {
            Arc::make_mut(queue).placement = placement;
        }
        if exchange.durable {
            self.effects
                .records
                .push(Record::exchange(declare.vhost, &exchange));
        }
        self.effects
            .changes
            .extend(exchange.delay_queue.clone().map(Change::QueueCreated));
        self.catalog
            .vhost_mut(declare.vhost)?
            .put_exchange(exchange);
        Ok(Outcome::Created)
    }

    fn delete_exchange(
        &mut self,
        vhost: &Name,
        name: &Name,
        if_unused: bool,
    ) -> Result<Outcome, Error> {
        refuse_default_exchange(name)?;
        if name.starts_with("amq.") {
            return Err(access_refused(format!(
                "deletion of system exchange '{name}' in vhost '{vhost}' not allowed"
            )));
        }
        let Some(exchange) = self.catalog.find_vhost(vhost)?.exchange(name) else {
            return Ok(Outcome::Absent);
        };
        if if_unused && !exchange.bindings.is_empty() {
            return Err(precondition_failed(format!(
                "exchange '{name}' in vhost '{vhost}' in use"
            )));
        }
        let mut sources = Vec::new();
        self.remove_exchange(vhost, name, &mut sources)?;
        self.auto_delete(vhost, sources)
    }

    fn remove_exchange(
        &mut self,
        vhost: &Name,
        name: &Name,
        sources: &mut Vec<Name>,
    ) -> Result<(), Error> {
        if let Some(exchange) = self.catalog.vhost_mut(vhost)?.take_exchange(name, sources) {
            if exchange.durable {
                self.effects.records.push(Record::ExchangeDeleted {
                    vhost: vhost.clone(),
                    name: name.clone(),
                });
            }
            exchange
                .delay_queue
                .iter()
                .for_each(|queue| self.retire(queue));
        }
        Ok(())
    }

    /// Deletes those of `sources` that go with their last binding and have just lost it, then likewise their sources.
    pub(crate) fn auto_delete(
        &mut self,
        vhost: &Name,
        mut sources: Vec<Name>,
    ) -> Result<Outcome, Error> {
        while let Some(name) = sources.pop() {
            let source = self.catalog.find_vhost(vhost)?.exchange(&name);
            if source.is_some_and(|source| source.auto_delete && source.bindings.is_empty()) {
                self.remove_exchange(vhost, &name, &mut sources)?;
            }
        }
        Ok(Outcome::Deleted)
    }

    fn declare_queue(&mut self, declare: QueueDeclare) -> Result<Outcome, Error> {
        check_name("a queue's name", declare.name)?;
        if !declare.server_named {
            refuse_reserved_name("queue", declare.name)?;
        }
        let vhost = self.catalog.find_vhost(declare.vhost)?;
        let kind = declare.kind(vhost.default_queue_type)?;
        declare.check(kind)?;
        if let Some(limit) = vhost
            .max_queues
            .filter(|&limit| vhost.queues().len() as u64 >= limit)
        {
            let QueueDeclare { name, vhost, .. } = declare;
            let text = format!(
                "cannot declare queue '{name}': queue limit in vhost '{vhost}' ({limit}) is reached"
            );
            return Err(precondition_failed(text));
        }
        let (queue, placement) = self.catalog.place(kind, declare.owner, declare.arguments);
        let vhost = self.catalog.find_vhost(declare.vhost)?;
        let def = QueueDeclare {
            vhost: &vhost.name,
            ..declare
        }
        .define(kind, queue, &vhost.policies);
        self.add_queue(QueueDef { placement, ..def })
    }

    fn declare_reply_queue(
        &mut self,
        vhost: &Name,
        name: &Name,
        owner: ConnectionId,
    ) -> Result<Outcome, Error> {
        let host = self.catalog.find_vhost(vhost)?;
        if host.queue(name).is_some() {
            return host
                .usable_queue(name, Some(owner))
                .map(|_| Outcome::Unchanged);
        }
        let settings = QueueSettings {
            kind: QueueKind::Reply,
            auto_delete: true,
            ..QueueSettings::default()
        };
        let (queue, placement) = self
            .catalog
            .place(settings.kind, Some(owner), &Table::default());
        self.add_queue(QueueDef {
            placement,
            ..QueueDef::new(vhost, name, queue, Some(owner), settings)
        })
    }

    fn add_queue(&mut self, queue: QueueDef) -> Result<Outcome, Error> {
        let queue = Arc::new(queue);
        self.catalog
            .vhost_mut(&queue.vhost)?
            .put_queue(queue.clone());
        if let Some(owner) = queue.owner {
            self.catalog
                .owned
                .insert((owner, queue.vhost.clone(), queue.name.clone()));
        }
        if queue.settings.survives_restart {
            self.effects.records.push(Record::queue(&queue));
        }
        self.effects.changes.push(Change::QueueCreated(queue));
        Ok(Outcome::Created)
    }

    pub(crate) fn delete_queue(
        &mut self,
        vhost: &Name,
        name: &Name,
        id: Option<QueueId>,
    ) -> Result<Outcome, Error> {
        let current = self
            .catalog
            .vhost(vhost)
            .and_then(|vhost| vhost.queue(name));
        let Some(queue) = current
            .filter(|queue| id.is_none_or(|id| queue.queue.id == id))
            .cloned()
        else {
            return Ok(Outcome::Absent);
        };
        let mut sources = Vec::new();
        self.catalog
            .vhost_mut(vhost)?
            .take_queue(name, &mut sources);
        if queue.settings.survives_restart {
            self.effects.records.push(Record::QueueDeleted {
                vhost: vhost.clone(),
                name: name.clone(),
            });
        }
        self.retire(&queue);
        self.auto_delete(vhost, sources)
    }

    /// Accounts for a queue that has left its vhost.
    pub(crate) fn retire(&mut self, queue: &Arc<QueueDef>) {
        *self.catalog.allocator.count_mut(queue.queue.log) -= 1;
        self.catalog.count_lead(&queue.placement, -1);
        if let Some(owner) = queue.owner {
            self.catalog
                .owned
                .remove(&(owner, queue.vhost.clone(), queue.name.clone()));
        }
        self.effects
            .changes
            .push(Change::QueueDeleted(queue.clone()));
    }

    fn release(&mut self, owner: ConnectionId) -> Result<Outcome, Error> {
        let from_here = self
            .catalog
            .owned
            .range((owner, Name::default(), Name::default())..);
        let owned: Vec<_> = from_here
            .take_while(|(holder, ..)| *holder == owner)
            .cloned()
            .collect();
        owned
            .iter()
            .try_fold(Outcome::Absent, |_, (_, vhost, name)| {
                self.delete_queue(vhost, name, None)
            })
    }

    fn bind(&mut self, binding: &Binding) -> Result<Outcome, Error> {
        check_ends(binding)?;
        if binding.routing_key.len() > MAX_NAME_BYTES {
            return Err(precondition_failed(format!(
                "a binding key may have at most {MAX_NAME_BYTES} bytes"
            )));
        }
        let (vhost, def) = (
            self.catalog.vhost_mut(&binding.vhost)?,
            BindingDef::from(binding),
        );
        if vhost.is_durable(&def) {
            self.effects
                .records
                .push(Record::Bound(Record::binding(&vhost.name, &def)));
        }
        vhost.bind(def).map(|()| Outcome::Created)
    }

    fn unbind(&mut self, binding: &Binding) -> Result<Outcome, Error> {
        check_ends(binding)?;
        let (vhost, def) = (
            self.catalog.vhost_mut(&binding.vhost)?,
            BindingDef::from(binding),
        );
        if !vhost.has_binding(&def) {
            return Ok(Outcome::Absent);
        }
        if vhost.is_durable(&def) {
            self.effects
                .records
                .push(Record::Unbound(Record::binding(&vhost.name, &def)));
        }
        vhost.unbind(&def);
        self.auto_delete(&binding.vhost, vec![def.source])
    }

    fn delete_vhost(&mut self, name: &Name) -> Result<Outcome, Error> {
        let Some(vhost) = self.catalog.vhosts.get(name).cloned() else {
            return Ok(Outcome::Absent);
        };
        if vhost.protected {
            return Err(precondition_failed(format!(
                "vhost '{name}' is protected from deletion"
            )));
        }
        let mut queues: Vec<_> = vhost.all_queues().collect();
        queues.sort_unstable_by_key(|queue| queue.queue.id);
        queues.into_iter().for_each(|queue| self.retire(queue));
        self.catalog
            .commit(Record::VhostDeleted { name: name.clone() }, self.effects)?;
        self.effects.access_changed = true;
        Ok(Outcome::Deleted)
    }
}

fn check_ends(binding: &Binding) -> Result<(), Error> {
    refuse_default_exchange(&binding.source)?;
    match &binding.destination {
        Destination::Exchange(name) => refuse_default_exchange(name),
        Destination::Queue(_) => Ok(()),
    }
}

fn refuse_default_exchange(name: &str) -> Result<(), Error> {
    if name.is_empty() {
        Err(access_refused(
            "operation not permitted on the default exchange",
        ))
    } else {
        Ok(())
    }
}

fn refuse_reserved_name(kind: &str, name: &str) -> Result<(), Error> {
    if name.starts_with("amq.") {
        return Err(access_refused(format!(
            "{kind} name '{name}' contains reserved prefix 'amq.*'"
        )));
    }
    Ok(())
}
