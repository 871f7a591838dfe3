//! How a classic queue's effects reach the store. A change is durable once the log is synced.

use std::ops::Range;
use std::time::Duration;

use crate::base::{ClientAddress, Seq, SteadyTime};
use crate::catalog::QueueDef;
use crate::message::{DeliveryState, Event, MessageStatus, Outbox};
use crate::queues::QueueContext;
use crate::queues::body_source::BodySource;
use crate::queues::confirms::ConfirmsAndCredit;
use crate::queues::driver::{Backend, MustWait};
use crate::queues::engine::{Departures, NewKeyRecord, Queue};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Store};

/// A full or hung disk puts a deletion off for no longer than this.
const DELETION_SYNC_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct StoreBackend<'a, D: Disk> {
    pub(super) def: &'a QueueDef,
    pub(super) store: &'a Store<D>,
    pub(super) confirms: &'a mut ConfirmsAndCredit,
    pub(super) deletion: &'a mut Option<UnsyncedDeletion>,
}

/// A queue with dead letters is deleted only once the disk knows which messages those are.
#[derive(Debug)]
pub(super) struct UnsyncedDeletion {
    lsn: Lsn,
    pub(super) give_up_at: SteadyTime,
}

impl UnsyncedDeletion {
    pub(super) fn is_due(&self, synced: Lsn, now: SteadyTime) -> bool {
        self.lsn <= synced || self.give_up_at <= now
    }
}

impl<D: Disk> BodySource for StoreBackend<'_, D> {
    #[inline(always)]
    fn read<R>(&self, seq: Seq, visit: impl FnOnce(&[u8]) -> R) -> Option<R> {
        self.store.read(self.def.queue.id, seq, visit)
    }

    fn prefetch(&self, upcoming: impl Iterator<Item = Seq>) {
        self.store.prefetch(self.def.queue.id, upcoming);
    }
}

impl<D: Disk> Backend for StoreBackend<'_, D> {
    #[inline(always)]
    fn remove(&mut self, seq: Seq) {
        self.store.remove(self.def.queue.id, seq);
    }

    fn remove_range(&mut self, seqs: Range<Seq>) {
        self.store.remove_range(self.def.queue.id, seqs);
    }

    #[inline]
    fn save_delivery_state(&mut self, seq: Seq, state: DeliveryState) {
        self.store
            .save_delivery_state(self.def.queue.id, seq, state);
    }

    fn make_durable(&mut self, seq: Seq, status: MessageStatus) -> Result<(), MustWait> {
        let queue = self.def.queue.id;
        if self.store.is_congested() {
            return Err(MustWait);
        }
        self.store
            .make_durable(queue, seq, status.meta)
            .ok_or(MustWait)?;
        if let Some(state) = status.delivery_state {
            self.store.save_delivery_state(queue, seq, state);
        }
        Ok(())
    }

    fn save_key_record(&mut self, _: NewKeyRecord, _: &mut Queue) {
        unreachable!("a queue with keys has an `OrderedBackend`");
    }

    fn sync_departures(&mut self, _: Departures) {
        // The queue no longer keeps order per key, or it would have an `OrderedBackend`.
    }

    #[inline]
    fn notify(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox) {
        outbox.send_event(to, event);
    }

    fn notify_when_durable(&mut self, to: ClientAddress, event: Event, outbox: &mut Outbox) {
        if self.def.settings.survives_restart {
            self.confirms.send_when_synced(to, event);
        } else {
            // A queue that ends with the process has nothing to sync.
            outbox.send_event(to, event);
        }
    }

    fn request_deletion(&mut self, dead_letter_count: u64, context: &mut QueueContext) {
        if dead_letter_count == 0 {
            context.submit(self.def.delete_command());
        } else if self.deletion.is_none() {
            *self.deletion = Some(UnsyncedDeletion {
                lsn: self.store.request_sync(),
                give_up_at: context.now.steady + DELETION_SYNC_TIMEOUT,
            });
        }
    }

    fn request_removal(&mut self, context: &mut QueueContext) {
        context.submit(self.def.remove_command());
    }
}
