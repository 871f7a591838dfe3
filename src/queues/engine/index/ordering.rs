//! The ready messages that may be delivered, in a queue that keeps order per key.
//!
//! A message that its key holds back is ready all the same: it counts towards the length, expires, and
//! can be purged or moved. So the *deliverable* messages are a second set, within the ready ones.

use super::MessageIndex;
use crate::base::Seq;
use crate::message::Meta;
use crate::queues::engine::far::Priorities;
use crate::queues::engine::keys::KeyOrder;
use crate::queues::engine::levels::{Position, PriorityLevels};

#[derive(Debug, Default)]
pub(super) struct OrderedMessages {
    pub(super) order: KeyOrder,
    pub(super) deliverable: PriorityLevels,
}

impl MessageIndex {
    pub(crate) fn order(&self) -> Option<&KeyOrder> {
        self.ordering.as_ref().map(|ordering| &ordering.order)
    }

    #[inline]
    pub(crate) fn order_mut(&mut self) -> Option<&mut KeyOrder> {
        self.ordering.as_mut().map(|ordering| &mut ordering.order)
    }

    /// Forgets every key. If it `is_ordered`, each ready message must then be
    /// [refreshed](Self::refresh_deliverable).
    pub(crate) fn reset_order(&mut self, is_ordered: bool) {
        self.ordering = is_ordered.then(Box::default);
    }

    pub(crate) fn is_held_back(&self, seq: Seq) -> bool {
        self.order().is_some_and(|order| order.is_held_back(seq))
    }

    #[inline]
    pub(crate) fn has_deliverable(&self) -> bool {
        match &self.ordering {
            None => self.ready_count > 0,
            Some(ordering) => ordering.deliverable.oldest().is_some(),
        }
    }

    /// In delivery order.
    pub(crate) fn deliverable(&self) -> impl Iterator<Item = Seq> {
        let ordering = self.ordering.as_ref();
        let levels = ordering.map_or(&self.ready, |ordering| &ordering.deliverable);
        let priorities = Priorities::new(&self.metas, &self.rules);
        let positions = levels.iter_from(Position::HEAD, priorities);
        positions.map(|position| position.seq)
    }

    /// Checks out the message that is next to be delivered.
    #[inline]
    pub(crate) fn take_deliverable(&mut self) -> Option<(Seq, Meta)> {
        debug_assert!(self.outdated.is_empty());
        let priorities = Priorities::new(&self.metas, &self.rules);
        if let Some(ordering) = &mut self.ordering {
            let seq = ordering.deliverable.pop_head(priorities)?;
            return Some((seq, self.take(seq)));
        }
        let seq = self.ready.pop_head(priorities)?;
        Some((seq, self.uncount_ready(seq)))
    }

    /// Makes a message deliverable just if it is ready and not held back.
    pub(crate) fn refresh_deliverable(&mut self, seq: Seq, meta: Meta) {
        self.remove_deliverable(seq, meta);
        if self.ordering.is_some() && self.is_ready(seq, meta) {
            self.add_if_deliverable(seq, meta);
        }
    }

    /// Lets the next message of a key follow its head. Returns whether there was a departure to finish.
    pub(crate) fn finish_durable_departure(&mut self) -> bool {
        let Some(order) = self.order_mut().filter(|it| it.has_durable_departure()) else {
            return false;
        };
        if let Some(head) = order.finish_departure() {
            self.refresh_deliverable(head, self.meta(head));
        }
        true
    }

    /// Follows the insertion of a ready message.
    #[inline]
    pub(super) fn add_if_deliverable(&mut self, seq: Seq, meta: Meta) {
        if let Some(ordering) = &mut self.ordering
            && !ordering.order.is_held_back(seq)
        {
            ordering.deliverable.insert(self.rules.level(meta), seq);
        }
    }

    #[inline]
    pub(super) fn remove_deliverable(&mut self, seq: Seq, meta: Meta) {
        if let Some(ordering) = &mut self.ordering {
            let priorities = Priorities::new(&self.metas, &self.rules);
            let level = self.rules.level(meta);
            ordering.deliverable.remove(level, seq, priorities);
        }
    }

    /// Takes all the ready messages out of their levels.
    pub(super) fn take_levels(&mut self) -> PriorityLevels {
        if let Some(ordering) = &mut self.ordering {
            ordering.deliverable = PriorityLevels::default();
        }
        std::mem::take(&mut self.ready)
    }
}
