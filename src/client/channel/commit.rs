//! Commits a transaction, or rolls it back.
//!
//! A commit succeeds only once every queue has confirmed its messages and has synced its
//! settlements. It is not atomic across queues, so a failure may leave part of it in effect.

use super::ClientChannel;
use crate::base::{Error, ErrorKind, QueueRef};
use crate::client::call::{PendingCall, Progress};
use crate::client::client_context::NO_CONSUMER_SERIAL;
use crate::client::publisher::{CommitStatus, Transaction};
use crate::client::subscriptions::SettledDelivery;
use crate::client::{Answer, ClientContext, Sink};
use crate::message::QueueRequest;

#[derive(Debug)]
pub(in crate::client) struct PendingCommit {
    /// How many queues have yet to say that its settlements are synced.
    awaited_syncs: usize,
    /// The consumers and getters whose deliveries it settles.
    serials: Vec<u32>,
}

impl ClientChannel {
    /// Drops the open transaction's messages. The deliveries that it settled are unacknowledged
    /// again, and are not requeued.
    pub(crate) fn roll_back(&mut self, context: &mut ClientContext) -> Result<(), Error> {
        for settled in self.end_transaction(context)?.settlements {
            self.subscriptions.reinstate(settled, context.now);
        }
        Ok(())
    }

    pub(super) fn start_commit(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Progress, Error> {
        let transaction = self.end_transaction(context)?;
        let settlements = &transaction.settlements;
        if settlements
            .iter()
            .any(|settled| self.subscriptions.was_requeued(settled))
        {
            let text = "the transaction was not committed: \
                        a failover or a timeout has requeued a message that it acknowledges";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        self.publisher.commit(&transaction, context, sink);

        let mut queues: Vec<QueueRef> = Vec::new();
        for &settled in settlements {
            if let Some(queue) = self.subscriptions.settle(settled, context) {
                queues.push(queue);
            }
        }
        queues.sort_unstable();
        queues.dedup();
        for &queue in &queues {
            context.send_request(self.id, NO_CONSUMER_SERIAL, queue, QueueRequest::Sync);
        }

        let mut serials: Vec<u32> = settlements.iter().map(SettledDelivery::serial).collect();
        serials.dedup();
        self.advance_commit(PendingCommit {
            awaited_syncs: queues.len(),
            serials,
        })
    }

    /// One queue has synced the commit's settlements.
    pub(super) fn handle_synced(&mut self, mut commit: PendingCommit) -> Result<Progress, Error> {
        commit.awaited_syncs -= 1;
        self.advance_commit(commit)
    }

    /// Goes on with the pending call if it is a commit, after a confirm has come.
    #[inline]
    pub(super) fn resume_commit(&mut self) -> Result<Option<Answer>, Error> {
        let is_commit = |call: &mut PendingCall| matches!(call, PendingCall::Commit(_));
        let Some(PendingCall::Commit(commit)) = self.pending_call.take_if(is_commit) else {
            return Ok(None);
        };
        let progress = self.advance_commit(commit)?;
        Ok(self.store_pending_or_answer(progress))
    }

    /// A failover has requeued the deliveries of `serial`, or has lost a sync if that is
    /// [`NO_CONSUMER_SERIAL`]. A commit that waits for those can no longer be vouched for.
    pub(super) fn fail_commit_if_affected(&mut self, serial: u32) -> Result<(), Error> {
        let Some(PendingCall::Commit(commit)) = &self.pending_call else {
            return Ok(());
        };
        let is_involved = serial == NO_CONSUMER_SERIAL || commit.serials.contains(&serial);
        if commit.awaited_syncs > 0 && is_involved {
            self.pending_call = None;
            let text = "partial tx completion: a failover may have lost its acknowledgements";
            return Err(Error::new(ErrorKind::PreconditionFailed, text));
        }
        Ok(())
    }

    fn advance_commit(&mut self, commit: PendingCommit) -> Result<Progress, Error> {
        if commit.awaited_syncs > 0 {
            return Ok(Progress::Waiting(PendingCall::Commit(commit)));
        }
        match self.publisher.poll_commit() {
            CommitStatus::Pending => Ok(Progress::Waiting(PendingCall::Commit(commit))),
            CommitStatus::AllAccepted => Ok(Progress::Answered(Answer::Done)),
            CommitStatus::SomeRefused => {
                let text = "partial tx completion: a queue is full or down";
                Err(Error::new(ErrorKind::PreconditionFailed, text))
            }
        }
    }

    fn end_transaction(&mut self, context: &mut ClientContext) -> Result<Transaction, Error> {
        self.publisher.take_transaction(context).ok_or_else(|| {
            Error::new(
                ErrorKind::PreconditionFailed,
                "channel is not transactional",
            )
        })
    }
}
