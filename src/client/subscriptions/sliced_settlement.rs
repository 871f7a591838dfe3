//! One ack or nack for the deliveries of very many consumers, as after a wide fan-out.
//!
//! Each of those deliveries is a request to a different queue, so they are sent a slice at a time.
//! The channel takes no further request from its client meanwhile.

use super::{DeliveryTags, Subscriptions};
use crate::base::{Error, Seq};
use crate::client::ClientContext;
use crate::message::Settlement;

/// How many deliveries are settled at once, on a channel with more consumers than that.
const SLICE_DELIVERIES: u64 = 256;

#[derive(Clone, Copy, Debug)]
pub(super) struct SlicedSettlement {
    last_tag: u64,
    settlement: Settlement,
}

impl Subscriptions {
    /// As [`resolve_and_settle`](Self::resolve_and_settle), but it may leave some of the work for
    /// [`resume_settling`](Self::resume_settling).
    #[inline]
    pub(in crate::client) fn start_settling(
        &mut self,
        tags: DeliveryTags,
        settlement: Settlement,
        context: &mut ClientContext,
    ) -> Result<(), Error> {
        debug_assert!(!self.is_settling());
        if self.entries.len() as u64 <= SLICE_DELIVERIES {
            return self.resolve_and_settle(tags, settlement, context);
        }
        let last_tag = match tags {
            DeliveryTags::UpTo(tag) if self.unacked.contains(Seq(tag)) => tag,
            DeliveryTags::All => self.last_delivery_tag.0,
            _ => return self.resolve_and_settle(tags, settlement, context),
        };
        self.sliced_settlement = Some(SlicedSettlement {
            last_tag,
            settlement,
        });
        self.resume_settling(context);
        Ok(())
    }

    #[inline]
    pub(crate) fn is_settling(&self) -> bool {
        self.sliced_settlement.is_some()
    }

    /// Settles the next slice, if there is one.
    pub(crate) fn resume_settling(&mut self, context: &mut ClientContext) {
        let Some(sliced) = self.sliced_settlement.take() else {
            return;
        };
        let Some((first_tag, _)) = self.unacked.first() else {
            return;
        };
        let slice_last_tag = sliced.last_tag.min(first_tag.0 + SLICE_DELIVERIES - 1);
        let tags = DeliveryTags::UpToAnyTag(slice_last_tag);
        let result = self.resolve_and_settle(tags, sliced.settlement, context);
        debug_assert!(result.is_ok());
        if slice_last_tag < sliced.last_tag {
            self.sliced_settlement = Some(sliced);
        }
    }

    /// Settles at once whatever is left, so that a release does not requeue it.
    pub(in crate::client) fn finish_settling(&mut self, context: &mut ClientContext) {
        while self.is_settling() {
            self.resume_settling(context);
        }
    }
}
