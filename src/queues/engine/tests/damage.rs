//! A message whose body is lost leaves the queue as if its delivery had never been started.

use super::*;

fn filled() -> Harness {
    let mut harness = Harness::new(QueueSettings::default());
    harness.fill(3, Meta::new(10, 0));
    harness
}

impl Harness {
    /// Makes requests whose effects wait for the disk, and then finds that message 0 is lost.
    fn lose_first_after(&mut self, requests: &[QueueRequest]) {
        for &request in requests {
            self.queue
                .handle(client(1), request, self.now, &mut self.effects);
            let budget = &mut WorkBudget::for_turn();
            self.queue.advance(self.now, budget, &mut self.effects);
        }
        let dropped_count = self.queue.drop_lost(&[Seq(0)], self.now, &mut self.effects);
        assert_eq!(dropped_count, 1);
        self.wait(0);
    }

    fn delivered_seqs(&self) -> Vec<u64> {
        self.output
            .delivered
            .iter()
            .map(|dispatch| dispatch.seq.0)
            .collect()
    }
}

#[test]
fn credit_that_was_revoked_meanwhile_is_not_refunded() {
    let consume = QueueRequest::Consume(ConsumerOptions {
        uses_global_prefetch: true,
        ..ConsumerOptions::default()
    });
    let mut harness = filled();
    harness.lose_first_after(&[consume, QueueRequest::GrantCredit { count: 1 }]);
    assert_eq!(harness.delivered_seqs(), [1]);

    let mut harness = filled();
    harness.lose_first_after(&[
        consume,
        QueueRequest::GrantCredit { count: 1 },
        QueueRequest::RevokeCredit,
    ]);
    assert!(harness.output.delivered.is_empty());
}

#[test]
fn get_of_a_client_that_has_left_takes_no_other_message() {
    for no_ack in [false, true] {
        let mut harness = filled();
        harness.lose_first_after(&[
            QueueRequest::Get { no_ack },
            QueueRequest::Release(Settlement::RequeuedAsFailed),
        ]);
        assert!(harness.output.delivered.is_empty());
        let replies = [Reply::Empty, Reply::Released].map(|reply| (client(1), Event::Reply(reply)));
        assert_eq!(harness.output.events, replies);
        assert_eq!(harness.output.removed, [Seq(0)]);
    }
}

#[test]
fn window_that_a_lost_message_filled_opens_again() {
    let mut harness = Harness::new(QueueSettings::default());
    harness.fill(2, Meta::new(10 << 20, 0));
    harness.lose_first_after(&[QueueRequest::Consume(ConsumerOptions {
        no_ack: true,
        ..ConsumerOptions::default()
    })]);
    assert_eq!(harness.delivered_seqs(), [1]);
    assert_eq!(harness.output.removed, [Seq(0), Seq(1)]);
}
