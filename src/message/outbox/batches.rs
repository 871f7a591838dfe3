//! The outbox's batches of one kind, by the number of their destination.
//!
//! Only the batches that are in use are ever visited or hold memory. So a turn costs the same
//! however many shards the node has.

use std::collections::VecDeque;

/// How many emptied batches are kept for reuse.
const MAX_SPARES: usize = 4;

#[derive(Debug, Default)]
pub(super) struct Batches<B> {
    /// `Some` for just the destinations in `in_use`.
    by_destination: Vec<Option<B>>,
    /// In the order of their first use.
    in_use: VecDeque<u16>,
    spares: Vec<B>,
}

impl<B: Default> Batches<B> {
    /// The caller must add something to the batch.
    #[inline(always)]
    pub(super) fn get_or_begin(&mut self, destination: u16) -> &mut B {
        let index = usize::from(destination);
        if !matches!(self.by_destination.get(index), Some(Some(_))) {
            self.begin(destination);
        }
        let batch = self.by_destination[index].as_mut();
        batch.expect("the batch has been begun")
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_use.is_empty()
    }

    pub(super) fn take_next(&mut self) -> Option<(u16, B)> {
        let destination = self.in_use.pop_front()?;
        let batch = self.by_destination[usize::from(destination)].take();
        Some((destination, batch.expect("the batch is in use")))
    }

    pub(super) fn take(&mut self, destination: u16) -> Option<B> {
        let batch = self
            .by_destination
            .get_mut(usize::from(destination))?
            .take()?;
        self.in_use.retain(|&other| other != destination);
        Some(batch)
    }

    /// Keeps the buffers of an empty batch for a later one.
    pub(super) fn recycle(&mut self, batch: B) {
        if self.spares.len() < MAX_SPARES {
            self.spares.push(batch);
        }
    }

    #[inline(never)]
    fn begin(&mut self, destination: u16) {
        let index = usize::from(destination);
        if self.by_destination.len() <= index {
            self.by_destination.resize_with(index + 1, || None);
        }
        self.by_destination[index] = Some(self.spares.pop().unwrap_or_default());
        self.in_use.push_back(destination);
    }
}
