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
use crate::queues::confirms::PublishOutcome;
use crate::queues::proxy::{OwedConfirm, PendingId};
use crate::queues::slot::expect_cluster;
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
    /// One for each message, from the first slice on that has a target behind a proxy.
    pending_ids: Vec<PendingId>,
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
            pending_ids: Vec::new(),
        }
    }

    pub(super) fn message_bytes(&self) -> usize {
        self.messages.stored_bytes()
    }

    /// What is owed for one message, as far as the slices so far go, and without credit.
    fn owed_for(&self, index: usize) -> OwedConfirm {
        let first = self.first_confirm_number;
        OwedConfirm {
            publisher: self.from,
            confirm_number: first.map(|first| first.saturating_add(index as u64)),
            credit_bytes: 0,
            outcome: PublishOutcome::from_accepted(!self.refused.contains(&index)),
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
        publish.refused.append(&mut self.outcome.refused);
        publish.needs_classic_sync |= self.outcome.needs_classic_sync;
        if self.outcome.proxied_targets.is_empty() {
            let credit_bytes = publish.credit_bytes_per_queue * targets.len() as u64;
            publish.credit_bytes -= credit_bytes;
            let needs_sync = self.outcome.needs_classic_sync;
            return self.return_credit(publish.from.owner, credit_bytes, needs_sync, &targets);
        }

        for (index, (meta, message)) in messages.iter().enumerate() {
            let awaiting = &mut expect_cluster(&mut self.cluster).awaiting_proxies;
            if publish.pending_ids.len() == index {
                let id = awaiting.add_unfinished(publish.owed_for(index));
                publish.pending_ids.push(id);
            }
            let id = publish.pending_ids[index];
            awaiting.expect_more(id, self.outcome.proxied_targets.len() as u32);
            self.give_to_proxies(id, publish.from, meta, message, now);
        }
    }

    /// Confirms a publish that all its targets have been given, and returns the rest of its credit.
    pub(super) fn answer_wide_publish(&mut self, mut publish: WidePublish) {
        // Each target of a dead letter has had a confirm of its own.
        if is_dead_letter_publisher(publish.from) {
            return;
        }
        let needs_sync = publish.needs_classic_sync;
        for index in 0..publish.messages.as_messages().count() {
            let mut owed = publish.owed_for(index);
            if let Some(&id) = publish.pending_ids.get(index) {
                owed.credit_bytes = std::mem::take(&mut publish.credit_bytes);
                let awaiting = &mut expect_cluster(&mut self.cluster).awaiting_proxies;
                awaiting.finish_adding(id, owed);
            } else if let Some(number) = owed.confirm_number {
                self.confirms
                    .buffer_confirm(publish.from, number.get(), owed.outcome, needs_sync);
            }
        }
        self.return_credit(publish.from.owner, publish.credit_bytes, needs_sync, &[]);
    }
}
