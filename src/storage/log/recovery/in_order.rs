//! Runs several reads at once, and gives their results in the order in which they were asked for.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_lite::future::poll_fn;

/// It bounds the open files, and the results that wait in memory.
const MAX_STARTED: usize = 16;

/// The futures make progress only during calls of [`next`](Self::next).
pub(super) struct InOrder<I, F: Future> {
    unstarted: I,
    started: VecDeque<Started<F>>,
}

enum Started<F: Future> {
    Running(Pin<Box<F>>),
    Done(F::Output),
}

impl<I: Iterator<Item = F>, F: Future> InOrder<I, F> {
    pub(super) fn new(futures: I) -> Self {
        Self {
            unstarted: futures,
            started: VecDeque::new(),
        }
    }

    pub(super) async fn next(&mut self) -> Option<F::Output> {
        let room = MAX_STARTED - self.started.len();
        let futures = self.unstarted.by_ref().take(room);
        self.started
            .extend(futures.map(|future| Started::Running(Box::pin(future))));
        poll_fn(|context| self.poll_first(context)).await
    }

    fn poll_first(&mut self, context: &mut Context<'_>) -> Poll<Option<F::Output>> {
        for started in &mut self.started {
            if let Started::Running(future) = started
                && let Poll::Ready(output) = future.as_mut().poll(context)
            {
                *started = Started::Done(output);
            }
        }
        match self.started.pop_front() {
            Some(Started::Done(output)) => Poll::Ready(Some(output)),
            Some(running) => {
                self.started.push_front(running);
                Poll::Pending
            }
            None => Poll::Ready(None),
        }
    }
}
