//! The runs of publishes that wait for proxies. A partition confirms a run once, after the proxies
//! of all its target queues have answered. A classic queue that defers a run while it reads its keys
//! counts as a proxy here.

use std::num::NonZeroU64;

use super::RunOutcomes;
use crate::base::{ClientAddress, PagedMap, Seq};

/// How much credit a log returns ahead of the confirms. A connection's credit is sized for a hop
/// between cores. Without early credit, a publisher would stall for most of each replication round
/// trip.
const MAX_EARLY_CREDIT_BYTES: u64 = 4 << 20;

/// What a publisher is owed once every proxy of its run has had all its confirms.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwedConfirm {
    pub(crate) publisher: ClientAddress,
    /// `None` if the publisher wants no confirms.
    pub(crate) first_confirm_number: Option<NonZeroU64>,
    /// How many messages the run has.
    pub(crate) count: usize,
    /// The credit that is still to be returned with the confirm. It becomes 0 if the publish is
    /// given early credit.
    pub(crate) credit_bytes: u64,
    /// For each message, the worst outcome among the targets that have answered so far.
    pub(crate) outcomes: RunOutcomes,
    /// Whether the run also went to a durable classic queue of this log.
    pub(crate) needs_classic_sync: bool,
}

/// Names one run among the [`PublishesAwaitingProxies`] of a partition. It is a `Seq` only to
/// serve as a `PagedMap` key, and is no number of a message in a queue.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PendingId(Seq);

pub(crate) struct AddedPublish {
    pub(crate) id: PendingId,
    /// The credit that the publisher may have back at once.
    pub(crate) early_credit_bytes: u64,
}

#[derive(Debug, Default)]
pub struct PublishesAwaitingProxies {
    waiting: PagedMap<Waiting>,
    last_id: Seq,
    /// The credit that has been returned for the publishes in `waiting`.
    early_credit_bytes: u64,
    finished: Vec<OwedConfirm>,
}

#[derive(Clone, Copy, Debug)]
struct Waiting {
    owed: OwedConfirm,
    unconfirmed_proxy_count: u32,
    early_credit_bytes: u32,
}

impl PublishesAwaitingProxies {
    /// Each of the `proxy_count` proxies must then [`confirm`](Self::confirm) it exactly once.
    pub(crate) fn add(&mut self, mut publish: OwedConfirm, proxy_count: u32) -> AddedPublish {
        debug_assert!(proxy_count > 0);
        let mut early_credit_bytes = 0;
        if self.early_credit_bytes + publish.credit_bytes <= MAX_EARLY_CREDIT_BYTES {
            early_credit_bytes = std::mem::take(&mut publish.credit_bytes);
            self.early_credit_bytes += early_credit_bytes;
        }
        self.last_id = self.last_id.next();
        let waiting = Waiting {
            owed: publish,
            unconfirmed_proxy_count: proxy_count,
            early_credit_bytes: early_credit_bytes as u32,
        };
        self.waiting.insert(self.last_id, waiting);
        AddedPublish {
            id: PendingId(self.last_id),
            early_credit_bytes,
        }
    }

    /// Adds a publish whose proxies are not all known yet. Tell them to
    /// [`expect_more`](Self::expect_more), and then call [`finish_adding`](Self::finish_adding).
    pub(crate) fn add_with_unknown_proxies(&mut self, publish: OwedConfirm) -> PendingId {
        debug_assert_eq!(publish.credit_bytes, 0);
        // The caller counts as one more proxy.
        self.add(publish, 1).id
    }

    pub(crate) fn expect_more(&mut self, id: PendingId, proxy_count: u32) {
        self.update(id, |waiting| waiting.unconfirmed_proxy_count += proxy_count);
    }

    /// `publish` has the credit, and the outcome at the classic queues of this log.
    pub(crate) fn finish_adding(&mut self, id: PendingId, publish: OwedConfirm) {
        self.update(id, |waiting| {
            waiting.owed.credit_bytes = publish.credit_bytes;
            waiting.owed.needs_classic_sync |= publish.needs_classic_sync;
        });
        self.confirm(id, publish.outcomes);
    }

    /// Takes the answer of a classic queue of this log, which has deferred the run.
    pub(crate) fn confirm_for_classic_queue(
        &mut self,
        id: PendingId,
        outcomes: RunOutcomes,
        needs_sync: bool,
    ) {
        self.update(id, |waiting| waiting.owed.needs_classic_sync |= needs_sync);
        self.confirm(id, outcomes);
    }

    /// Whether the run's publisher waits for a confirm, and so will send it again if none comes.
    pub(crate) fn is_confirm_wanted(&self, id: PendingId) -> bool {
        let waiting = self.waiting.get(id.0);
        waiting.is_some_and(|it| it.owed.first_confirm_number.is_some())
    }

    fn update(&mut self, id: PendingId, change: impl FnOnce(&mut Waiting)) {
        let mut waiting = self
            .waiting
            .remove(id.0)
            .expect("the publish is unfinished");
        change(&mut waiting);
        self.waiting.insert(id.0, waiting);
    }

    pub(super) fn confirm(&mut self, id: PendingId, outcomes: RunOutcomes) {
        let waiting = self.waiting.remove(id.0);
        let mut waiting = waiting.expect("a proxy confirms each publish once");
        waiting.owed.outcomes.merge(outcomes);
        waiting.unconfirmed_proxy_count -= 1;
        if waiting.unconfirmed_proxy_count > 0 {
            self.waiting.insert(id.0, waiting);
        } else {
            self.early_credit_bytes -= u64::from(waiting.early_credit_bytes);
            self.finished.push(waiting.owed);
        }
    }

    pub(crate) fn take_finished(&mut self) -> impl Iterator<Item = OwedConfirm> {
        self.finished.drain(..)
    }
}
