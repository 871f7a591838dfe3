//! The way of a run of published messages through one log.
//!
//! A run names all its target queues in this log. The classic ones take it at once, one queue after
//! the other, and share one record in the store for each message. The others get it through their
//! proxies. The partition confirms a message once each proxied queue has answered, and any durable
//! record for the local classic queues is synced.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::ops::Range;

use super::Partition;
use crate::base::{Address, ClientAddress, Now, QueueId};
use crate::message::{Event, Messages, Outbox, Overflow, PublishRun, QueueKind};
use crate::queues::classic::{DeferredPublish, Enqueued};
use crate::queues::cluster_resources::ClusterResources;
use crate::queues::confirms::{PublishOutcome, depth_bytes, is_held_back};
use crate::queues::conversion::is_proxied_client;
use crate::queues::driver::{record_dead_letter_received, with_delay_as_ttl};
use crate::queues::packed_run::PackedRun;
use crate::queues::proxy::{
    OwedConfirm, PendingId, ProxiedPublish, PublishesAwaitingProxies, RunOutcomes,
};
use crate::queues::slot::{QueueSlot, expect_cluster};
use crate::runtime::disk::Disk;
use crate::storage::Target;

/// What the targets have made of the run at hand. It is kept between runs only for its buffers.
#[derive(Default)]
pub(super) struct RunAdmission {
    /// The messages that classic queues want stored.
    stored: Vec<StoredSpan>,
    /// The indexes of the messages that a classic queue has refused.
    pub(super) refused: BTreeSet<usize>,
    /// Whether a durable classic queue stores any. A proxied queue syncs before it confirms.
    pub(super) needs_classic_sync: bool,
    /// The targets that answer later: those behind a proxy, and those that are reading their keys.
    pub(super) deferred_targets: Vec<QueueId>,
    /// Whether the run has come through the proxy of its queue already.
    pub(super) is_from_proxy: bool,
    /// The targets of the messages that are being appended to the store.
    targets: Vec<Target>,
}

/// Consecutive messages of a run that one queue has given consecutive numbers.
struct StoredSpan {
    indexes: Range<usize>,
    first: Target,
}

/// What became of a run for one of its targets.
enum Offered {
    /// With the result for its last messages.
    Enqueued(Enqueued),
    /// The target has been added to `deferred_targets`.
    Deferred,
    /// The queue has been deleted. A client's publish counts as accepted, and a dead letter is
    /// routed again.
    NoQueue,
}

/// The confirm of a dead letter that a classic queue was given. It frees memory in the dead-letter
/// publisher, as credit does for a connection, and so it waits whenever credit would.
pub(super) struct DeadLetterConfirm {
    to: ClientAddress,
    confirm_number: u64,
    target: QueueId,
    enqueued: Enqueued,
}

impl<D: Disk> Partition<D> {
    #[inline]
    pub(super) fn handle_run(
        &mut self,
        from: ClientAddress,
        run: PublishRun,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if self.is_too_wide(run.targets.len()) {
            return self.put_off_publish(from, run);
        }
        if !self.wide_work.is_empty() {
            for &id in run.targets {
                self.do_parts_for(id, now, outbox);
            }
        }
        if is_dead_letter_publisher(from) {
            self.publish_dead_letters(from, run, 0..run.targets.len(), now, outbox);
        } else {
            self.publish(from, run, now, outbox);
        }
    }

    fn publish(&mut self, from: ClientAddress, run: PublishRun, now: Now, outbox: &mut Outbox) {
        self.admission.is_from_proxy = is_proxied_client(from);
        self.enqueue_run(run.targets, run.messages, now, outbox);
        self.admission.is_from_proxy = false;
        let credit_to_return_now = if self.admission.deferred_targets.is_empty() {
            self.confirm_run(from, run);
            run.cost_bytes()
        } else {
            let owed = OwedConfirm {
                publisher: from,
                first_confirm_number: run.first_confirm_number,
                count: run.messages.count(),
                credit_bytes: run.cost_bytes(),
                outcomes: RunOutcomes::with_nacks(&self.admission.refused),
                needs_classic_sync: self.admission.needs_classic_sync,
            };
            self.publish_to_deferred_targets(owed, run.messages, now)
        };
        let needs_sync = self.admission.needs_classic_sync;
        self.return_credit(from.owner, credit_to_return_now, needs_sync, run.targets);
    }

    /// Gives messages to the classic queues among `targets`, and stores them. The result replaces
    /// `self.admission`.
    #[inline(always)]
    pub(super) fn enqueue_run(
        &mut self,
        targets: &[QueueId],
        messages: Messages,
        now: Now,
        outbox: &mut Outbox,
    ) {
        self.admission.clear();
        outbox.begin_fan_out();
        for &id in targets {
            self.offer(id, messages, now, outbox);
        }
        self.store_for_targets(messages, now);
    }

    /// Returns the credit for messages that `targets` have taken, as soon as the store allows.
    #[inline(always)]
    pub(super) fn return_credit(
        &mut self,
        to: Address,
        bytes: u64,
        needs_classic_sync: bool,
        targets: &[QueueId],
    ) {
        if needs_classic_sync {
            return self.confirms.return_credit_when_uncongested(to, bytes);
        }
        let deepest_target = || {
            let entries = targets.iter().filter_map(|&id| self.queues.get(id));
            let classic = entries.filter(|entry| entry.is_classic());
            let deepest = classic.max_by_key(|entry| depth_bytes(&entry.def))?;
            Some(deepest.def.clone())
        };
        self.confirms
            .return_credit_when_memory_allows(to, bytes, deepest_target);
    }

    /// Gives dead letters, or delayed messages that are due, to the run's targets at `positions`.
    /// Each target confirms each message under a number of its own, so that only those which could
    /// not take it are sent it again.
    pub(super) fn publish_dead_letters(
        &mut self,
        from: ClientAddress,
        run: PublishRun,
        positions: impl Iterator<Item = usize> + Clone,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let first_confirm_number = run
            .first_confirm_number
            .expect("dead letters are confirmed");
        for index in 0..run.messages.count() {
            let letter = run.messages.slice(index..index + 1);
            let first_of_letter = first_confirm_number.get() + (index * run.targets.len()) as u64;
            self.admission.clear();
            outbox.begin_fan_out();
            for position in positions.clone() {
                let id = run.targets[position];
                let confirm_number = first_of_letter + position as u64;
                self.offer_dead_letter(id, letter, from, confirm_number, now, outbox);
            }
            self.store_for_targets(letter, now);
        }
    }

    fn offer_dead_letter(
        &mut self,
        id: QueueId,
        letter: Messages,
        from: ClientAddress,
        confirm_number: u64,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let entry = self.queues.get(id);
        let offered = if entry.is_some_and(|entry| entry.slot.can_take_dead_letter()) {
            self.offer(id, letter, now, outbox)
        } else {
            Offered::NoQueue
        };
        match offered {
            Offered::Enqueued(enqueued) => self.dead_letter_confirms.push(DeadLetterConfirm {
                to: from,
                confirm_number,
                target: id,
                enqueued,
            }),
            Offered::Deferred => {
                let owed = OwedConfirm {
                    publisher: from,
                    first_confirm_number: NonZeroU64::new(confirm_number),
                    count: 1,
                    credit_bytes: 0,
                    outcomes: RunOutcomes::default(),
                    needs_classic_sync: false,
                };
                self.publish_to_deferred_targets(owed, letter, now);
                self.admission.deferred_targets.clear();
            }
            // The target is out of reach, or has been deleted since the message was routed. The
            // message waits in its own queue, where it takes no memory, and is routed again.
            Offered::NoQueue => {
                let needs_classic_sync = false;
                outbox.send_event(from, Event::TargetUnreachable { confirm_number });
                self.confirms.buffer_confirm(
                    from,
                    confirm_number,
                    PublishOutcome::Unreachable,
                    needs_classic_sync,
                );
            }
        }
    }

    /// Confirms each run whose last proxy has had its confirms, and returns its credit.
    pub(super) fn confirm_proxied_publishes(&mut self, outbox: &mut Outbox) {
        let awaiting = awaiting_targets(&mut self.cluster, &mut self.deferred_runs);
        for publish in awaiting.take_finished() {
            let to = publish.publisher;
            if let Some(first) = publish.first_confirm_number.map(NonZeroU64::get) {
                for (indexes, outcome) in publish.outcomes.spans(publish.count) {
                    let confirm_number = first + indexes.start as u64;
                    // A client sees a plain nack. A dead letter is kept and tried again.
                    if outcome == PublishOutcome::Unreachable && is_dead_letter_publisher(to) {
                        debug_assert_eq!(publish.count, 1);
                        outbox.send_event(to, Event::TargetUnreachable { confirm_number });
                    }
                    self.confirms.buffer_confirms(
                        to,
                        confirm_number,
                        indexes.len() as u32,
                        outcome,
                        publish.needs_classic_sync,
                    );
                }
            }
            if publish.needs_classic_sync {
                self.confirms
                    .return_credit_when_uncongested(to.owner, publish.credit_bytes);
            } else {
                self.confirms.return_credit_when_memory_allows(
                    to.owner,
                    publish.credit_bytes,
                    || None,
                );
            }
        }
    }

    /// Confirms the dead letters that classic queues were given, unless the disk is behind.
    pub(super) fn confirm_dead_letters(&mut self) {
        if self.dead_letter_confirms.is_empty() {
            return;
        }
        let is_congested = self.store.is_congested();
        let room = self.store.transient_room();
        let is_due = |pending: &mut DeadLetterConfirm| {
            if pending.enqueued.needs_sync() {
                return !is_congested;
            }
            let target = self.queues.get(pending.target);
            !is_held_back(target.map(|entry| &*entry.def), room)
        };
        for pending in self.dead_letter_confirms.extract_if(.., is_due) {
            // A full queue that stores the message in order to dead-letter it has taken charge of
            // it. A nack would only have it sent, and so copied, again.
            let enqueued = pending.enqueued;
            let outcome = PublishOutcome::from_accepted(
                enqueued.is_accepted || enqueued.first_target.is_some(),
            );
            self.confirms.buffer_confirm(
                pending.to,
                pending.confirm_number,
                outcome,
                enqueued.needs_sync(),
            );
        }
    }

    /// Gives a run to one target, and adds the result to `self.admission`. After the last target, call
    /// `store_for_targets`.
    #[inline]
    fn offer(&mut self, id: QueueId, messages: Messages, now: Now, outbox: &mut Outbox) -> Offered {
        let Some(entry) = self.queues.mark_dirty(id) else {
            return Offered::NoQueue;
        };
        let def = &*entry.def;
        let classic = match &mut entry.slot {
            QueueSlot::Classic(classic) => &mut **classic,
            QueueSlot::ProxiedClassic(it) if self.admission.is_from_proxy => &mut it.classic,
            _ if def.settings.deleted_at.is_some() => return Offered::NoQueue,
            _ => {
                self.admission.deferred_targets.push(id);
                return Offered::Deferred;
            }
        };
        if classic.must_defer_publishes() {
            self.admission.deferred_targets.push(id);
            return Offered::Deferred;
        }

        let keys = classic.queue().keys_of_run(messages.iter());
        let mut start = 0;
        loop {
            let rest = messages.slice(start..messages.count());
            let enqueued = if def.settings.kind == QueueKind::Holding {
                // Its TTL differs from that in the other targets, so it cannot share their record.
                let (meta, message) = rest.first().expect("a run is never empty");
                let meta = with_delay_as_ttl(def, meta.with_enqueued_at(now.wall), message);
                let enqueued = match keys.get(start) {
                    Some(&keys) => classic.enqueue_keyed(def, meta, keys, &self.store, now),
                    None => classic.enqueue_one(def, meta, now),
                };
                if let Some(target) = enqueued.first_target {
                    self.store.append(message, meta, &[target]);
                }
                enqueued
            } else {
                let enqueued = match keys.get(start) {
                    Some(&keys) => {
                        let (meta, _) = rest.first().expect("a run is never empty");
                        classic.enqueue_keyed(def, meta, keys, &self.store, now)
                    }
                    None => classic.enqueue(def, rest, now, outbox),
                };
                self.admission.add_stored(start, enqueued);
                enqueued
            };
            let indexes = start..start + enqueued.count;
            start = indexes.end;
            self.admission.needs_classic_sync |= enqueued.needs_sync();
            if enqueued.is_accepted {
                for (_, message) in messages.slice(indexes).iter() {
                    record_dead_letter_received(def, message);
                }
            } else {
                self.admission.refused.extend(indexes);
            }
            if start == messages.count() {
                return Offered::Enqueued(enqueued);
            }
        }
    }

    /// Appends each message once, for all the queues that want it. The run is cut wherever that set
    /// of queues changes, which it seldom does.
    #[inline]
    fn store_for_targets(&mut self, messages: Messages, now: Now) {
        let RunAdmission {
            stored, targets, ..
        } = &mut self.admission;
        let mut start = 0;
        while start < messages.count() {
            let mut end = messages.count();
            targets.clear();
            for span in stored.iter() {
                if span.indexes.contains(&start) {
                    targets.push(span.target_of(start));
                    end = end.min(span.indexes.end);
                } else if start < span.indexes.start {
                    end = end.min(span.indexes.start);
                }
            }
            if !targets.is_empty() {
                let run = messages.slice(start..end).iter();
                let stamped = run.map(|(meta, message)| (message, meta.with_enqueued_at(now.wall)));
                self.store.append_run(stamped, targets);
            }
            start = end;
        }
    }

    /// Confirms a run that has only classic targets.
    #[inline]
    fn confirm_run(&mut self, to: ClientAddress, run: PublishRun) {
        let Some(first) = run.first_confirm_number.map(NonZeroU64::get) else {
            return;
        };
        let needs_sync = self.admission.needs_classic_sync;
        let count = run.messages.count();
        if self.admission.refused.is_empty() {
            self.confirms
                .buffer_confirms(to, first, count as u32, PublishOutcome::Ack, needs_sync);
            return;
        }
        for (index, confirm_number) in (0..count).zip(first..) {
            let outcome = self.admission.of_classic_queues(index);
            self.confirms
                .buffer_confirm(to, confirm_number, outcome, needs_sync);
        }
    }

    /// Gives a run to `deferred_targets`. Returns the credit that the publisher may have back ahead of
    /// the confirms.
    #[inline]
    fn publish_to_deferred_targets(
        &mut self,
        owed: OwedConfirm,
        messages: Messages,
        now: Now,
    ) -> u64 {
        let target_count = self.admission.deferred_targets.len() as u32;
        let added = self.awaiting_targets().add(owed, target_count);
        let packed = PackedRun::pack(messages.iter());
        self.give_to_deferred_targets(added.id, owed.publisher, messages, &packed, now);
        added.early_credit_bytes
    }

    /// The run `pending_id` must be waiting for each of `deferred_targets`. `packed` is a copy of
    /// `messages`, which their proxies share.
    #[inline]
    pub(super) fn give_to_deferred_targets(
        &mut self,
        pending_id: PendingId,
        from: ClientAddress,
        messages: Messages,
        packed: &PackedRun,
        now: Now,
    ) {
        let is_from_proxy = is_proxied_client(from);
        for &id in &self.admission.deferred_targets {
            let entry = self.queues.mark_dirty(id).expect("the target was found");
            let dead_letters_overflow = entry.def.settings.overflow == Overflow::RejectPublishDlx;
            let nack_counts_as_ack = dead_letters_overflow && is_dead_letter_publisher(from);
            let has_passed_proxy = is_from_proxy && entry.slot.classic().is_some();
            if !has_passed_proxy && let Some(proxy) = entry.slot.proxy() {
                let cluster = expect_cluster(&mut self.cluster);
                let publish = ProxiedPublish {
                    pending_id,
                    messages: packed.clone(),
                    nack_counts_as_ack,
                };
                proxy.publish(
                    publish,
                    now.steady,
                    &mut cluster.peers,
                    &mut cluster.awaiting_proxies,
                );
            } else {
                let classic = entry
                    .slot
                    .classic()
                    .expect("a queue without a proxy runs here");
                classic.defer(DeferredPublish {
                    pending_id,
                    messages: messages.into(),
                    nack_counts_as_ack,
                });
            }
        }
    }

    #[inline]
    pub(super) fn awaiting_targets(&mut self) -> &mut PublishesAwaitingProxies {
        awaiting_targets(&mut self.cluster, &mut self.deferred_runs)
    }
}

#[inline]
fn awaiting_targets<'a, D: Disk>(
    cluster: &'a mut Option<ClusterResources<D>>,
    deferred_runs: &'a mut PublishesAwaitingProxies,
) -> &'a mut PublishesAwaitingProxies {
    cluster
        .as_mut()
        .map_or(deferred_runs, |it| &mut it.awaiting_proxies)
}

impl RunAdmission {
    #[inline]
    fn clear(&mut self) {
        self.stored.clear();
        if !self.refused.is_empty() {
            self.refused.clear();
        }
        self.needs_classic_sync = false;
        self.deferred_targets.clear();
    }

    /// Notes the messages from the index `start` on that a queue has taken, if it wants them stored.
    #[inline(always)]
    fn add_stored(&mut self, start: usize, enqueued: Enqueued) {
        let Some(first) = enqueued.first_target else {
            return;
        };
        let end = start + enqueued.count;
        match self.stored.last_mut() {
            Some(last) if last.indexes.end == start && last.target_of(start) == first => {
                last.indexes.end = end;
            }
            _ => self.stored.push(StoredSpan {
                indexes: start..end,
                first,
            }),
        }
    }

    fn of_classic_queues(&self, index: usize) -> PublishOutcome {
        PublishOutcome::from_accepted(!self.refused.contains(&index))
    }
}

impl StoredSpan {
    #[inline(always)]
    fn target_of(&self, index: usize) -> Target {
        let mut target = self.first;
        target.seq.0 += (index - self.indexes.start) as u64;
        target
    }
}

#[inline(always)]
pub(super) fn is_dead_letter_publisher(address: ClientAddress) -> bool {
    matches!(address.owner, Address::DeadLetters(_))
}
