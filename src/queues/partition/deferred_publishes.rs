//! Gives a classic queue the input that it deferred while it was reading its keys.

use super::Partition;
use crate::base::{Now, QueueId};
use crate::message::Outbox;
use crate::queues::classic::DeferredPublish;
use crate::queues::deferred_input::Input;
use crate::queues::proxy::RunOutcomes;
use crate::runtime::disk::Disk;

impl<D: Disk> Partition<D> {
    pub(super) fn release_deferred_input(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        let entry = self.queues.mark_dirty(id);
        let Some(classic) = entry.and_then(|entry| entry.slot.classic()) else {
            return;
        };
        for input in classic.take_due_input() {
            match input {
                Input::Publish(publish) => self.publish_deferred(id, &publish, now, outbox),
                Input::Request(from, request) => {
                    let entry = self.queues.mark_dirty(id);
                    let classic = entry.and_then(|entry| entry.slot.classic());
                    let classic = classic.expect("a queue outlives its deferred input");
                    classic.handle_request(from, request, now);
                }
            }
        }
    }

    /// For a stop. A publish that wants no confirm would never be sent again, so it is enqueued, although
    /// it cannot be checked against all keys. The others are left to their publishers.
    pub(super) fn keep_deferred_publishes(&mut self, now: Now, outbox: &mut Outbox) {
        let mut deferred = Vec::new();
        for entry in self.queues.mark_all_dirty() {
            let id = entry.def.queue.id;
            if let Some(classic) = entry.slot.classic() {
                deferred.extend(classic.take_input_at_stop().map(|input| (id, input)));
            }
        }
        for (id, input) in deferred {
            if let Input::Publish(publish) = input
                && !self
                    .awaiting_targets()
                    .is_confirm_wanted(publish.pending_id)
            {
                self.publish_deferred(id, &publish, now, outbox);
            }
        }
    }

    fn publish_deferred(
        &mut self,
        id: QueueId,
        publish: &DeferredPublish,
        now: Now,
        outbox: &mut Outbox,
    ) {
        // If the queue has a proxy, the run has been through it.
        self.admission.is_from_proxy = true;
        self.enqueue_run(&[id], publish.messages.as_messages(), now, outbox);
        self.admission.is_from_proxy = false;
        debug_assert!(self.admission.deferred_targets.is_empty());

        let refused = self.admission.refused.iter();
        let outcomes = RunOutcomes::with_nacks(refused.filter(|_| !publish.nack_counts_as_ack));
        let needs_sync = self.admission.needs_classic_sync;
        self.awaiting_targets()
            .confirm_for_classic_queue(publish.pending_id, outcomes, needs_sync);
    }
}
