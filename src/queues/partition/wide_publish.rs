//! A run of publishes that its queues take a slice at a time, as a job of `WideWork`.
//!
//! Each slice goes the way of an ordinary run. Only the confirms differ: they are given once, after
//! the last slice, for all of them.

use std::collections::BTreeSet;
use std::num::NonZeroU64;

use super::Partition;
use super::publish::is_dead_letter_publisher;
use crate::base::{ClientAddress, Now, QueueId};
use crate::message::{Outbox, OwnedMessages, PublishRun};
use crate::queues::packed_run::PackedRun;
use crate::queues::proxy::{OwedConfirm, PendingId, RunOutcomes};
use crate::runtime::disk::Disk;

pub(super) struct WidePublish {
    from: ClientAddress,
    messages: OwnedMessages,
    first_confirm_number: Option<NonZeroU64>,
    /// The credit that has not been returned yet.
    credit_bytes: u64,
    /// What a slice returns for each of its queues, unless it has proxies to wait for.
    credit_bytes_per_queue: u64,
    /// The indexes of the messages that a classic queue has refused.
    refused: BTreeSet<usize>,
    needs_classic_sync: bool,
    /// Set by the first slice that has a target behind a proxy.
    proxied: Option<SharedRun>,
}

/// The run as all its proxies share it.
struct SharedRun {
    id: PendingId,
    messages: PackedRun,
}

impl WidePublish {
    pub(super) fn new(from: ClientAddress, run: PublishRun) -> Self {
        // The numbers of a dead letter's confirms follow the order of its targets.
        debug_assert!(!is_dead_letter_publisher(from) || run.targets.is_sorted());
        Self {
            from,
            messages: run.messages.into(),
            first_confirm_number: run.first_confirm_number,
            credit_bytes: run.cost_bytes(),
            credit_bytes_per_queue: run.cost_bytes() / run.targets.len() as u64,
            refused: BTreeSet::new(),
            needs_classic_sync: false,
            proxied: None,
        }
    }

    pub(super) fn message_bytes(&self) -> usize {
        self.messages.stored_bytes()
    }

    /// What is owed as far as the slices so far go, and without credit.
    fn owed(&self) -> OwedConfirm {
        OwedConfirm {
            publisher: self.from,
            first_confirm_number: self.first_confirm_number,
            count: self.messages.as_messages().count(),
            credit_bytes: 0,
            outcomes: RunOutcomes::with_nacks(&self.refused),
            needs_classic_sync: self.needs_classic_sync,
        }
    }
}

impl<D: Disk> Partition<D> {
    /// Gives the messages to the targets at these `positions` among all `targets`.
    pub(super) fn publish_slice(
        &mut self,
        publish: &mut WidePublish,
        targets: &[QueueId],
        positions: &[usize],
        now: Now,
        outbox: &mut Outbox,
    ) {
        let messages = publish.messages.as_messages();
        if is_dead_letter_publisher(publish.from) {
            let run = PublishRun {
                targets,
                messages,
                first_confirm_number: publish.first_confirm_number,
            };
            let positions = positions.iter().copied();
            return self.publish_dead_letters(publish.from, run, positions, now, outbox);
        }

        let targets: Vec<_> = positions.iter().map(|&at| targets[at]).collect();
        self.enqueue_run(&targets, messages, now, outbox);
        publish.refused.append(&mut self.admission.refused);
        publish.needs_classic_sync |= self.admission.needs_classic_sync;
        if self.admission.deferred_targets.is_empty() {
            let credit_bytes = publish.credit_bytes_per_queue * targets.len() as u64;
            publish.credit_bytes -= credit_bytes;
            let needs_sync = self.admission.needs_classic_sync;
            return self.return_credit(publish.from.owner, credit_bytes, needs_sync, &targets);
        }

        let owed = publish.owed();
        let deferred_count = self.admission.deferred_targets.len() as u32;
        let awaiting = self.awaiting_targets();
        let proxied = publish.proxied.get_or_insert_with(|| SharedRun {
            id: awaiting.add_with_unknown_proxies(owed),
            messages: PackedRun::pack(messages.iter()),
        });
        awaiting.expect_more(proxied.id, deferred_count);
        self.give_to_deferred_targets(proxied.id, publish.from, messages, &proxied.messages, now);
    }

    /// Confirms a publish that all its targets have been given, and returns the rest of its credit.
    pub(super) fn answer_wide_publish(&mut self, mut publish: WidePublish) {
        // Each target of a dead letter has had a confirm of its own.
        if is_dead_letter_publisher(publish.from) {
            return;
        }
        let needs_sync = publish.needs_classic_sync;
        let mut owed = publish.owed();
        if let Some(proxied) = publish.proxied {
            owed.credit_bytes = std::mem::take(&mut publish.credit_bytes);
            let awaiting = self.awaiting_targets();
            awaiting.finish_adding(proxied.id, owed);
        } else if let Some(first) = owed.first_confirm_number {
            for (indexes, outcome) in owed.outcomes.spans(owed.count) {
                let number = first.get() + indexes.start as u64;
                let count = indexes.len() as u32;
                self.confirms
                    .buffer_confirms(publish.from, number, count, outcome, needs_sync);
            }
        }
        self.return_credit(publish.from.owner, publish.credit_bytes, needs_sync, &[]);
    }
}
