//! The way of a published message through one log.
//!
//! A publish names all its target queues in this log. The classic ones take it at once, and share
//! one record in the store. The others get it through their proxies. The partition sends one
//! confirm, once each proxied queue has answered and any durable record for the local classic
//! queues is synced.

use std::num::NonZeroU64;

use bytes::Bytes;

use super::Partition;
use crate::base::{Address, ClientAddress, Now, QueueId};
use crate::message::{Event, Meta, Outbox, Overflow, Publish, PublishPayload, QueueKind};
use crate::queues::classic::Enqueued;
use crate::queues::confirms::{PublishOutcome, depth_bytes, is_held_back};
use crate::queues::driver::{record_dead_letter_received, with_delay_as_ttl};
use crate::queues::proxy::{OwedConfirm, ProxiedPublish};
use crate::queues::slot::{QueueSlot, expect_cluster};
use crate::runtime::disk::Disk;

/// What became of a message for one of its targets.
enum Offered {
    Enqueued(Enqueued),
    /// The target has been added to `proxied_targets`.
    NeedsProxy,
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
    pub(super) fn publish(
        &mut self,
        from: ClientAddress,
        publish: Publish,
        payload: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let meta = publish.meta.with_enqueued_at(now.wall);
        let mut is_accepted = true;
        // Whether a durable classic queue stores it here. A proxied queue syncs before it confirms.
        let mut needs_classic_sync = false;
        outbox.begin_fan_out();
        for &id in payload.targets {
            if let Offered::Enqueued(enqueued) = self.offer(id, payload.message, meta, now, outbox)
            {
                is_accepted &= enqueued.is_accepted;
                needs_classic_sync |= enqueued.needs_sync();
            }
        }
        self.store_for_targets(payload.message, meta);

        let classic_outcome = PublishOutcome::from_accepted(is_accepted);
        // The whole cost, or 0 if the publish is proxied and early credit cannot cover it.
        let credit_to_return_now = if self.proxied_targets.is_empty() {
            if let Some(confirm_number) = publish.confirm_number {
                self.confirms.buffer_confirm(
                    from,
                    confirm_number.get(),
                    classic_outcome,
                    needs_classic_sync,
                );
            }
            publish.cost_bytes()
        } else {
            let owed = OwedConfirm {
                publisher: from,
                confirm_number: publish.confirm_number,
                credit_bytes: publish.cost_bytes(),
                outcome: classic_outcome,
                needs_classic_sync,
            };
            self.publish_through_proxies(owed, meta, payload.message, now)
        };

        if needs_classic_sync {
            self.confirms
                .return_credit_when_uncongested(from.owner, credit_to_return_now);
        } else {
            let deepest_target = || {
                let entries = payload.targets.iter().filter_map(|&id| self.queues.get(id));
                let classic = entries.filter(|entry| entry.is_classic());
                let deepest = classic.max_by_key(|entry| depth_bytes(&entry.def))?;
                Some(deepest.def.clone())
            };
            self.confirms.return_credit_when_memory_allows(
                from.owner,
                credit_to_return_now,
                deepest_target,
            );
        }
    }

    /// Takes a dead letter, or a delayed message that is due. Each target confirms under a number
    /// of its own, so that only those which could not take the message are sent it again.
    pub(super) fn publish_dead_letter(
        &mut self,
        from: ClientAddress,
        publish: Publish,
        payload: PublishPayload,
        now: Now,
        outbox: &mut Outbox,
    ) {
        let meta = publish.meta.with_enqueued_at(now.wall);
        let first_confirm_number = publish.confirm_number.expect("dead letters are confirmed");
        outbox.begin_fan_out();
        for (confirm_number, &id) in (first_confirm_number.get()..).zip(payload.targets) {
            let entry = self.queues.get(id);
            let offered = if entry.is_some_and(|entry| entry.slot.can_take_dead_letter()) {
                self.offer(id, payload.message, meta, now, outbox)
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
                Offered::NeedsProxy => {
                    let owed = OwedConfirm {
                        publisher: from,
                        confirm_number: NonZeroU64::new(confirm_number),
                        credit_bytes: 0,
                        outcome: PublishOutcome::Ack,
                        needs_classic_sync: false,
                    };
                    self.publish_through_proxies(owed, meta, payload.message, now);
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
        self.store_for_targets(payload.message, meta);
    }

    /// Confirms each publish whose last proxy has had its confirm, and returns its credit.
    pub(super) fn confirm_proxied_publishes(&mut self, outbox: &mut Outbox) {
        let Some(cluster) = &mut self.cluster else {
            return;
        };
        for publish in cluster.awaiting_proxies.take_finished() {
            let to = publish.publisher;
            if let Some(confirm_number) = publish.confirm_number.map(NonZeroU64::get) {
                // A client sees a plain nack. A dead letter is kept and tried again.
                if publish.outcome == PublishOutcome::Unreachable && is_dead_letter_publisher(to) {
                    outbox.send_event(to, Event::TargetUnreachable { confirm_number });
                }
                self.confirms.buffer_confirm(
                    to,
                    confirm_number,
                    publish.outcome,
                    publish.needs_classic_sync,
                );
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
            let outcome =
                PublishOutcome::from_accepted(enqueued.is_accepted || enqueued.target.is_some());
            self.confirms.buffer_confirm(
                pending.to,
                pending.confirm_number,
                outcome,
                enqueued.needs_sync(),
            );
        }
    }

    /// Gives a message to one target. After the last, call `store_for_targets`, and if any target
    /// needs its proxy, `publish_through_proxies`.
    #[inline(always)]
    fn offer(
        &mut self,
        id: QueueId,
        message: &[u8],
        meta: Meta,
        now: Now,
        outbox: &mut Outbox,
    ) -> Offered {
        let Some(entry) = self.queues.mark_dirty(id) else {
            return Offered::NoQueue;
        };
        let def = &*entry.def;
        let QueueSlot::Classic(classic) = &mut entry.slot else {
            if def.settings.deleted_at.is_some() {
                return Offered::NoQueue;
            }
            self.proxied_targets.push(id);
            return Offered::NeedsProxy;
        };

        let is_delayed = def.settings.kind == QueueKind::Delay;
        let meta = if is_delayed {
            with_delay_as_ttl(meta, message)
        } else {
            meta
        };
        let enqueued = classic.enqueue(def, message, meta, now, outbox);
        if enqueued.is_accepted {
            record_dead_letter_received(def, message);
        }
        match enqueued.target {
            // Its TTL differs from that in the other targets, so it cannot share their record.
            Some(target) if is_delayed => self.store.append(message, meta, &[target]),
            Some(target) => self.stored_targets.push(target),
            None => {}
        }
        Offered::Enqueued(enqueued)
    }

    #[inline(always)]
    fn store_for_targets(&mut self, message: &[u8], meta: Meta) {
        if !self.stored_targets.is_empty() {
            self.store.append(message, meta, &self.stored_targets);
            self.stored_targets.clear();
        }
    }

    /// Gives a message to the proxies of `proxied_targets`. Returns the credit that the publisher
    /// may have back ahead of the confirm.
    #[inline]
    fn publish_through_proxies(
        &mut self,
        owed: OwedConfirm,
        meta: Meta,
        message: &[u8],
        now: Now,
    ) -> u64 {
        let cluster = expect_cluster(&mut self.cluster);
        let proxy_count = self.proxied_targets.len() as u32;
        let added = cluster.awaiting_proxies.add(owed, proxy_count);
        let message = Bytes::copy_from_slice(message);
        for id in self.proxied_targets.drain(..) {
            let entry = self.queues.mark_dirty(id).expect("the target was found");
            let proxy = entry.slot.proxy().expect("the target has a proxy");
            let dead_letters_overflow = entry.def.settings.overflow == Overflow::RejectPublishDlx;
            let publish = ProxiedPublish {
                pending_id: added.id,
                meta,
                message: message.clone(),
                nack_counts_as_ack: dead_letters_overflow
                    && is_dead_letter_publisher(owed.publisher),
            };
            proxy.publish(
                publish,
                now.steady,
                &mut cluster.peers,
                &mut cluster.awaiting_proxies,
            );
        }
        added.early_credit_bytes
    }
}

#[inline(always)]
pub(super) fn is_dead_letter_publisher(address: ClientAddress) -> bool {
    matches!(address.owner, Address::DeadLetters(_))
}
