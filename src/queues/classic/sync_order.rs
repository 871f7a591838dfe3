//! The backend of a classic queue with keys. It puts the syncs in the order that keys need, which the
//! store does not promise by itself:
//!
//! | This waits | Until this is synced | Or a crash could |
//! |---|---|---|
//! | The delivery of a message that is deduplicated | The message | Lose its key, and a consumer would get the resent message as a new one |
//! | A removal or a death | The key records before it | Lose the key together with its message |
//! | The next message of a key | The departure of the one before | Bring that one back after it |
//!
//! Nothing waits while the disk is full. No sync would come then, unless consumers go on and free space.

use std::collections::VecDeque;
use std::ops::Range;

use super::backend::StoreBackend;
use crate::base::{ClientAddress, Now, Seq};
use crate::message::{DeliveryState, Event, MessageStatus, Outbox};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::driver::{Backend, MustWait};
use crate::queues::engine::{Departures, NewKeyRecord, Queue};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Target};

/// What a queue's [`OrderedBackend`] keeps from one flush to the next.
#[derive(Debug, Default)]
pub(super) struct SyncOrder {
    /// The first deduplicated message for which no sync has been asked yet.
    first_new_message: Option<Seq>,
    /// The first message of each batch that is being synced.
    unsynced_messages: VecDeque<(Lsn, Seq)>,
    last_key_record: Lsn,
    /// Each with the LSN of the key record that it waits for.
    changes: VecDeque<(Lsn, PendingChange)>,
    departures: VecDeque<(Lsn, Departures)>,
}

#[derive(Debug)]
enum PendingChange {
    Remove(Range<Seq>),
    SaveDeliveryState(Seq, DeliveryState),
    NotifyWhenDurable(ClientAddress, Event),
    SyncDepartures(Departures),
}

/// Call [`catch_up`](Self::catch_up) before and after the queue's driver has used it.
pub(super) struct OrderedBackend<'a, D: Disk> {
    pub(super) store: StoreBackend<'a, D>,
    pub(super) order: &'a mut SyncOrder,
}

impl SyncOrder {
    /// Keeps a message from clients until it is synced. It must be in the store by the next flush.
    pub(super) fn delay_until_synced(&mut self, seq: Seq) {
        self.first_new_message.get_or_insert(seq);
    }

    pub(super) fn awaits_disk(&self) -> bool {
        !self.unsynced_messages.is_empty()
            || !self.changes.is_empty()
            || !self.departures.is_empty()
    }
}

impl<D: Disk> OrderedBackend<'_, D> {
    /// Does what waited for the syncs so far.
    pub(super) fn catch_up(&mut self, queue: &mut Queue, now: Now, outbox: &mut Outbox) {
        let store = self.store.store;
        if let Some(first) = self.order.first_new_message.take() {
            let lsn = store.request_sync();
            self.order.unsynced_messages.push_back((lsn, first));
        }
        let is_full = store.is_full();
        let is_due = |lsn: Lsn| is_full || lsn <= store.synced();

        let messages = &mut self.order.unsynced_messages;
        while messages.pop_front_if(|(lsn, _)| is_due(*lsn)).is_some() {}
        while let Some((_, change)) = self.order.changes.pop_front_if(|(lsn, _)| is_due(*lsn)) {
            self.carry_out(change, outbox);
        }
        let departures = &mut self.order.departures;
        while let Some((_, durable)) = departures.pop_front_if(|(lsn, _)| is_due(*lsn)) {
            queue.handle_durable_departures(durable, now);
        }
    }

    /// Records every change without waiting, because the queue or its store is about to end.
    pub(super) fn finish(&mut self, outbox: &mut Outbox) {
        while let Some((_, change)) = self.order.changes.pop_front() {
            self.carry_out(change, outbox);
        }
    }

    fn add(&mut self, change: PendingChange) {
        let lsn = self.order.last_key_record;
        match (self.order.changes.back_mut(), change) {
            (Some((last_lsn, PendingChange::Remove(last))), PendingChange::Remove(next))
                if *last_lsn == lsn && last.end == next.start =>
            {
                last.end = next.end;
            }
            (_, change) => self.order.changes.push_back((lsn, change)),
        }
    }

    /// Adds a change that somebody waits for.
    fn add_urgent(&mut self, change: PendingChange) {
        if self.order.last_key_record > self.store.store.synced() {
            self.store.store.request_sync();
        }
        self.add(change);
    }

    fn carry_out(&mut self, change: PendingChange, outbox: &mut Outbox) {
        match change {
            PendingChange::Remove(seqs) => self.store.remove_range(seqs),
            PendingChange::SaveDeliveryState(seq, state) => {
                self.store.save_delivery_state(seq, state)
            }
            PendingChange::NotifyWhenDurable(to, event) => {
                self.store.notify_when_durable(to, event, outbox)
            }
            PendingChange::SyncDepartures(departures) => {
                let lsn = if self.store.def.settings.survives_restart {
                    self.store.store.request_sync()
                } else {
                    Lsn::default()
                };
                self.order.departures.push_back((lsn, departures));
            }
        }
    }
}

impl<D: Disk> BodySource for OrderedBackend<'_, D> {
    #[inline]
    fn read<R>(&self, seq: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.store.read(seq, visit)
    }

    fn prefetch(&self, upcoming: impl Iterator<Item = Seq>) {
        self.store.prefetch(upcoming);
    }
}

impl<D: Disk> Backend for OrderedBackend<'_, D> {
    fn remove(&mut self, seq: Seq) {
        self.add(PendingChange::Remove(seq..seq.next()));
    }

    fn remove_range(&mut self, seqs: Range<Seq>) {
        self.add(PendingChange::Remove(seqs));
    }

    fn save_delivery_state(&mut self, seq: Seq, state: DeliveryState) {
        self.add(PendingChange::SaveDeliveryState(seq, state));
    }

    fn make_durable(&mut self, seq: Seq, status: MessageStatus) -> Result<(), MustWait> {
        self.store.make_durable(seq, status)
    }

    fn may_deliver(&self, seq: Seq) -> bool {
        let unsynced = self.order.unsynced_messages.front();
        unsynced.is_none_or(|&(_, first)| seq < first)
    }

    fn save_key_record(&mut self, record: NewKeyRecord, queue: &mut Queue) {
        let target = Target {
            queue: self.store.def.queue.id,
            seq: queue.insert_key_record(record.meta, record.coverage),
            durable: true,
        };
        let store = self.store.store;
        store.append(&record.stored, record.meta, &[target]);
        self.order.last_key_record = store.last_lsn();
    }

    fn sync_departures(&mut self, departures: Departures) {
        self.add_urgent(PendingChange::SyncDepartures(departures));
    }

    fn notify(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox) {
        self.store.notify(to, event, outbox);
    }

    fn notify_when_durable(&mut self, to: ClientAddress, event: Event, _: &mut Outbox) {
        self.add_urgent(PendingChange::NotifyWhenDurable(to, event));
    }

    fn request_deletion(&mut self, dead_letter_count: u64, context: &mut QueueContext) {
        self.finish(context.outbox);
        self.store.request_deletion(dead_letter_count, context);
    }

    fn request_removal(&mut self, context: &mut QueueContext) {
        self.finish(context.outbox);
        self.store.request_removal(context);
    }
}
