//! Carries out the commands that create and delete exchanges, queues and bindings, by AMQP's rules.

use std::sync::Arc;

use super::exchange::ExchangeDeclare;
use super::queue::QueueDeclare;
use super::record::BindingRecord;
use super::{
    Binding, BindingChange, BindingDef, Catalog, CatalogChange, CatalogEffects, Command,
    Destination, Edit, ExchangeRecord, MAX_NAME_BYTES, Outcome, QueueDef, Record, Vhost,
    access_refused, check_name, precondition_failed,
};
use crate::base::{ConnectionId, Error, Name, QueueId};
use crate::message::{QueueKind, Table};

impl Vhost {
    /// Whether a declare or bind would change nothing in this snapshot. If a
    /// redeclare is not equivalent, the error is the one that the writer would give.
    pub(crate) fn is_noop(&self, command: &Command) -> Result<bool, Error> {
        if let Some(declare) = command.as_queue_declare() {
            let Some(current) = self.queue(declare.name) else {
                return Ok(false);
            };
            if current.owner != declare.owner {
                return Err(self.locked_error(declare.name));
            }
            declare.check_equivalent(declare.kind(self.default_queue_type)?, current)?;
            return Ok(true);
        }
        if let Some(declare) = command.as_exchange_declare() {
            refuse_default_exchange(declare.name)?;
            let Some(current) = self.exchange(declare.name) else {
                return Ok(false);
            };
            declare.check_equivalent(current)?;
            return Ok(true);
        }
        Ok(matches!(command, Command::Bind(binding) if self.has_binding(&binding.into())))
    }

    /// Whether a declare of a classic queue is to succeed on the quorum queue of its name, under
    /// `quorum_queue.property_equivalence.relaxed_checks_on_redeclaration`. Such a command changes
    /// nothing, and must not be submitted.
    pub(crate) fn is_relaxed_redeclare(&self, command: &Command) -> bool {
        let Some(declare) = command.as_queue_declare() else {
            return false;
        };
        let current = self.queue(declare.name);
        current.is_some_and(|current| declare.is_relaxed_redeclare(current))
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

/// Edits the exchanges, queues and bindings of a catalog, for the length of one command.
pub(super) struct Topology<'a> {
    pub(super) catalog: &'a mut Catalog,
    pub(super) effects: &'a mut CatalogEffects,
}

impl Topology<'_> {
    pub(super) fn run(&mut self, command: &Command) -> Result<Outcome, Error> {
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
            Command::ReleaseOwner(owner) => self.delete_exclusive_queues(*owner),
            Command::Bind(binding) => self.bind(binding),
            Command::Unbind(binding) => self.unbind(binding),
            Command::DeleteVhost { name } => self.delete_vhost(name),
            Command::PauseQueue {
                vhost,
                name,
                is_paused,
            } => self.pause_queue(vhost, name, *is_paused),
            Command::ConvertQueue {
                vhost,
                name,
                kind,
                home,
            } => self.convert_queue(vhost, name, *kind, *home),
            Command::FinishConversion {
                vhost,
                name,
                id,
                generation,
            } => self.finish_conversion(vhost, name, *id, *generation),
            _ => unreachable!("not a command about topology"),
        }
    }

    fn declare_exchange(&mut self, declare: ExchangeDeclare) -> Result<Outcome, Error> {
        check_name("an exchange's name", declare.name)?;
        refuse_reserved_name("exchange", declare.name)?;
        let mut exchange = declare.define()?;
        if exchange.needs_holding_queue() {
            let kind = if self.effects.replicates_delays {
                QueueKind::Quorum
            } else {
                QueueKind::Classic
            };
            let (queue, placement) = self.catalog.place(kind, None, &Table::default());
            exchange.attach_holding_queue(declare.vhost, queue, placement);
        }
        if exchange.durable {
            self.effects
                .records
                .push(Record::exchange(declare.vhost, &exchange));
        }
        self.effects.edits.push(Edit::ExchangeCreated {
            exchange: ExchangeRecord::new(declare.vhost, &exchange),
            durable: exchange.durable,
        });
        if let Some(queue) = &exchange.holding_queue {
            self.effects
                .changes
                .push(CatalogChange::QueueCreated(queue.clone()));
        }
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
        let sources = self.remove_exchange(vhost, name)?;
        self.auto_delete_exchanges(vhost, sources)?;
        Ok(Outcome::Deleted)
    }

    /// Returns the exchanges that were bound to it.
    fn remove_exchange(&mut self, vhost: &Name, name: &Name) -> Result<Vec<Name>, Error> {
        self.note_exchange_deletion(vhost, name)?;
        let vhost_state = self.catalog.vhost_mut(vhost)?;
        let sources = vhost_state.unbind_all(&Destination::Exchange(name.clone()));
        if let Some(exchange) = vhost_state.remove_exchange(name) {
            self.catalog.dropped_count += 1 + exchange.bindings.len();
            if exchange.durable {
                self.effects.records.push(Record::ExchangeDeleted {
                    vhost: vhost.clone(),
                    name: name.clone(),
                });
            }
            if let Some(queue) = &exchange.holding_queue {
                self.queue_removed(queue);
            }
        }
        Ok(sources)
    }

    /// Given exchanges that have just lost a binding, deletes those that are auto-delete and have
    /// none left. That removes the bindings to them, so more exchanges may follow.
    pub(super) fn auto_delete_exchanges(
        &mut self,
        vhost: &Name,
        mut sources: Vec<Name>,
    ) -> Result<(), Error> {
        while let Some(name) = sources.pop() {
            // Each source stands for one binding that has gone.
            self.catalog.dropped_count += 1;
            let source = self.catalog.find_vhost(vhost)?.exchange(&name);
            if source.is_some_and(|source| source.auto_delete && source.bindings.is_empty()) {
                sources.extend(self.remove_exchange(vhost, &name)?);
            }
        }
        Ok(())
    }

    fn declare_queue(&mut self, declare: QueueDeclare) -> Result<Outcome, Error> {
        check_name("a queue's name", declare.name)?;
        if !declare.server_named {
            refuse_reserved_name("queue", declare.name)?;
        }
        let vhost = self.catalog.find_vhost(declare.vhost)?;
        let kind = declare.kind(vhost.default_queue_type)?;
        declare.check(kind)?;
        if let Some(limit) = vhost.max_queues
            && vhost.queues().len() as u64 >= limit
        {
            let QueueDeclare { name, vhost, .. } = declare;
            let text = format!(
                "cannot declare queue '{name}': queue limit in vhost '{vhost}' ({limit}) is reached"
            );
            return Err(precondition_failed(text));
        }
        let (queue, placement) = self.catalog.place(kind, declare.owner, declare.arguments);
        let vhost = self.catalog.find_vhost(declare.vhost)?;
        // With the vhost's own copy of its name, all its queues share one allocation.
        let declare = QueueDeclare {
            vhost: &vhost.name,
            ..declare
        };
        let def = declare.define(kind, queue);
        self.add_queue(QueueDef { placement, ..def })
    }

    fn declare_reply_queue(
        &mut self,
        vhost: &Name,
        name: &Name,
        owner: ConnectionId,
    ) -> Result<Outcome, Error> {
        let vhost_state = self.catalog.find_vhost(vhost)?;
        if vhost_state.queue(name).is_some() {
            vhost_state.usable_queue(name, Some(owner))?;
            return Ok(Outcome::Unchanged);
        }
        let (queue, placement) =
            self.catalog
                .place(QueueKind::Reply, Some(owner), &Table::default());
        let def = QueueDef::reply_queue(vhost, name, queue, Some(owner));
        self.add_queue(QueueDef { placement, ..def })
    }

    fn add_queue(&mut self, queue: QueueDef) -> Result<Outcome, Error> {
        let queue = Arc::new(queue);
        self.catalog
            .vhost_mut(&queue.vhost)?
            .put_queue(queue.clone());
        self.catalog.exclusive_queues.insert(&queue);
        if queue.settings.survives_restart {
            self.effects.records.push(Record::queue(&queue));
        }
        self.effects.edits.push(Edit::QueueCreated(queue.clone()));
        self.effects
            .changes
            .push(CatalogChange::QueueCreated(queue));
        Ok(Outcome::Created)
    }

    /// With an `id`, deletes the queue only if it has that id.
    pub(super) fn delete_queue(
        &mut self,
        vhost: &Name,
        name: &Name,
        id: Option<QueueId>,
    ) -> Result<Outcome, Error> {
        let current = self
            .catalog
            .vhost(vhost)
            .and_then(|vhost| vhost.queue(name));
        let Some(def) = current.cloned() else {
            return Ok(Outcome::Absent);
        };
        if id.is_some_and(|id| id != def.queue.id) {
            return Ok(Outcome::Absent);
        }
        self.note_queue_deletion(&def);
        let sources = self.catalog.vhost_mut(vhost)?.remove_queue(name);
        if def.settings.survives_restart {
            self.effects.records.push(Record::QueueDeleted {
                vhost: vhost.clone(),
                name: name.clone(),
            });
        }
        self.queue_removed(&def);
        self.auto_delete_exchanges(vhost, sources)?;
        Ok(Outcome::Deleted)
    }

    /// Takes a queue that has left its vhost out of the catalog's counts, and tells the shards.
    pub(super) fn queue_removed(&mut self, def: &Arc<QueueDef>) {
        self.catalog.dropped_count += 1;
        self.catalog.allocator.count_removed(def.queue.log);
        self.catalog.adjust_leader_count(&def.placement, -1);
        self.catalog.exclusive_queues.remove(def);
        self.effects
            .changes
            .push(CatalogChange::QueueDeleted(def.clone()));
    }

    fn delete_exclusive_queues(&mut self, owner: ConnectionId) -> Result<Outcome, Error> {
        let mut outcome = Outcome::Absent;
        for queue in self.catalog.exclusive_queues.owned_by(owner) {
            outcome = self.delete_queue(&queue.vhost, &queue.name, None)?;
        }
        Ok(outcome)
    }

    fn bind(&mut self, binding: &Binding) -> Result<Outcome, Error> {
        refuse_default_exchange_in(binding)?;
        if binding.routing_key.len() > MAX_NAME_BYTES {
            return Err(precondition_failed(format!(
                "a binding key may have at most {MAX_NAME_BYTES} bytes"
            )));
        }
        let vhost = self.catalog.vhost_mut(&binding.vhost)?;
        let def = BindingDef::from(binding);
        if vhost.is_durable(&def) {
            self.effects
                .records
                .push(Record::Bound(BindingRecord::new(&vhost.name, &def)));
        }
        vhost.bind(def.clone())?;
        if let Some(history) = vhost.find_exchange(&def.source)?.history.clone() {
            self.effects.changes.push(CatalogChange::BoundToHistory {
                history,
                vhost: binding.vhost.clone(),
                destination: def.destination.clone(),
            });
        }
        self.effects
            .note_bindings(&binding.vhost, [&Arc::new(def)], BindingChange::Created);
        Ok(Outcome::Created)
    }

    fn unbind(&mut self, binding: &Binding) -> Result<Outcome, Error> {
        refuse_default_exchange_in(binding)?;
        let vhost = self.catalog.vhost_mut(&binding.vhost)?;
        let def = BindingDef::from(binding);
        if !vhost.has_binding(&def) {
            return Ok(Outcome::Absent);
        }
        if vhost.is_durable(&def) {
            self.effects
                .records
                .push(Record::Unbound(BindingRecord::new(&vhost.name, &def)));
        }
        vhost.unbind(&def);
        self.effects
            .note_bindings(&binding.vhost, [&Arc::new(def)], BindingChange::Deleted);
        self.auto_delete_exchanges(&binding.vhost, vec![binding.source.clone()])?;
        Ok(Outcome::Deleted)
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
        // Sorted, because the order of a hash map must not decide the order of the changes.
        let mut queues: Vec<_> = vhost.all_queues().collect();
        queues.sort_unstable_by_key(|queue| queue.queue.id);
        self.effects.edits.push(Edit::VhostDeleted {
            name: name.clone(),
            message_count: queues.iter().map(|it| it.metrics.message_count()).sum(),
        });
        for queue in queues {
            self.queue_removed(queue);
        }
        self.catalog.dropped_count += vhost.definition_count();
        self.catalog
            .apply_record(Record::VhostDeleted { name: name.clone() }, self.effects)?;
        self.effects.access_changed = true;
        Ok(Outcome::Deleted)
    }
}

fn refuse_default_exchange_in(binding: &Binding) -> Result<(), Error> {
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
