//! How a publish enters a classic queue that has keys.

use super::sync_order::SyncOrder;
use super::{ClassicQueue, Enqueued, target};
use crate::base::{Now, Seq};
use crate::catalog::QueueDef;
use crate::message::{MessageKeys, Meta, OwnedMessages};
use crate::queues::deferred_input::{DeferredInput, Input};
use crate::queues::driver::QueueDriver;
use crate::queues::engine::Queue;
use crate::queues::proxy::PendingId;
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// A queue has this while it has keys, and afterwards until nothing waits in it.
#[derive(Default)]
pub(super) struct Keyed {
    pub(super) deferred_input: DeferredInput<DeferredPublish>,
    pub(super) sync_order: SyncOrder,
}

/// A run that waits until the queue has read its keys.
pub(crate) struct DeferredPublish {
    pub(crate) pending_id: PendingId,
    pub(crate) messages: OwnedMessages,
    pub(crate) nack_counts_as_ack: bool,
}

impl Keyed {
    pub(super) fn is_needed_by(queue: &Queue) -> bool {
        queue.has_keys() || queue.is_reading_keys()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.deferred_input.is_empty() && !self.sync_order.awaits_disk()
    }
}

impl ClassicQueue {
    #[inline]
    pub(crate) fn must_defer_publishes(&self) -> bool {
        let keyed = self.keyed.as_ref();
        keyed.is_some_and(|it| it.deferred_input.must_defer_publishes(self.queue()))
    }

    pub(crate) fn defer(&mut self, publish: DeferredPublish) {
        let keyed = self.keyed.get_or_insert_default();
        keyed.deferred_input.push(Input::Publish(publish));
    }

    /// Whether it has deferred input that it can take by now.
    #[inline]
    pub(crate) fn has_due_input(&self) -> bool {
        let keyed = self.keyed.as_ref();
        keyed.is_some_and(|it| it.deferred_input.is_due(self.queue()))
    }

    /// The caller must give it all to the queue again, before any other input.
    pub(crate) fn take_due_input(
        &mut self,
    ) -> impl Iterator<Item = Input<DeferredPublish>> + use<> {
        let is_due = self.has_due_input();
        let keyed = self.keyed.as_mut().filter(|_| is_due);
        keyed
            .map(|it| it.deferred_input.take_all())
            .into_iter()
            .flatten()
    }

    /// Gives up the reading of keys, because the shard is stopping, and returns the deferred input.
    pub(crate) fn take_input_at_stop(
        &mut self,
    ) -> impl Iterator<Item = Input<DeferredPublish>> + use<> {
        self.driver.queue.stop_waiting_for_keys();
        self.take_due_input()
    }

    /// As [`enqueue_one`](Self::enqueue_one) for a queue that has keys, unless the message is a duplicate.
    pub(crate) fn enqueue_keyed<D: Disk>(
        &mut self,
        def: &QueueDef,
        meta: Meta,
        keys: MessageKeys,
        store: &Store<D>,
        now: Now,
    ) -> Enqueued {
        let QueueDriver { queue, effects, .. } = &mut self.driver;
        if let Some(duplicate) = queue.check_for_duplicate(keys, now, effects) {
            let is_durable = target(def, Seq(0), meta).durable;
            // The original must be as safe as the duplicate would have been. If its body has to be
            // loaded for that, the duplicate is nacked, and succeeds when it is sent again.
            let original = duplicate.original.filter(|_| is_durable);
            let is_accepted = original.is_none_or(|seq| make_durable(def, queue, seq, store));
            if is_accepted {
                queue.count_duplicate();
            }
            return Enqueued {
                count: 1,
                is_accepted,
                first_target: None,
                awaits_original: def.settings.survives_restart,
            };
        }
        let admission = queue.enqueue_with_keys(meta, Some(keys), now, effects);
        let first_target = admission.seq.map(|seq| target(def, seq, meta));
        if let Some(stored) = first_target.filter(|it| it.durable && keys.deduplication.is_some()) {
            let keyed = self.keyed.get_or_insert_default();
            keyed.sync_order.delay_until_synced(stored.seq);
        }
        Enqueued {
            count: 1,
            is_accepted: admission.accepted,
            first_target,
            awaits_original: false,
        }
    }
}

/// Returns false if the message is transient and not in memory.
fn make_durable<D: Disk>(def: &QueueDef, queue: &Queue, seq: Seq, store: &Store<D>) -> bool {
    let status = queue.status_of(seq).expect("the original is in the queue");
    status.meta.is_persistent() || store.make_durable(def.queue.id, seq, status.meta).is_some()
}
