//! A message whose body is lost leaves the queue as if it had never been promised.

use super::*;

fn filled() -> Bench {
    let mut bench = Bench::new(QueueSettings::default());
    bench.fill(3, Meta::new(10, 0));
    bench
}

impl Bench {
    /// Makes requests whose effects wait for the disk, and then finds that message 0 is lost.
    fn lose_first_after(&mut self, ops: &[QueueRequest]) {
        for &op in ops {
            self.queue
                .handle(client(1), op, self.now, &mut self.effects);
            let budget = &mut WorkBudget::for_turn();
            self.queue.advance(self.now, budget, &mut self.effects);
        }
        let dropped_count = self.queue.drop_lost(&[Seq(0)], self.now, &mut self.effects);
        assert_eq!(dropped_count, 1);
        self.wait(0);
    }

    fn handed_seqs(&self) -> Vec<u64> {
        self.seen.handed.iter().map(|it| it.seq.0).collect()
    }
}

#[test]
fn loan_that_was_recalled_meanwhile_is_not_given_back() {
    let consume = QueueRequest::Consume(ConsumerOptions {
        uses_global_prefetch: true,
        ..ConsumerOptions::default()
    });
    let mut bench = filled();
    bench.lose_first_after(&[consume, QueueRequest::GrantCredit { count: 1 }]);
    assert_eq!(bench.handed_seqs(), [1]);

    let mut bench = filled();
    bench.lose_first_after(&[
        consume,
        QueueRequest::GrantCredit { count: 1 },
        QueueRequest::RevokeCredit,
    ]);
    assert!(bench.seen.handed.is_empty());
}

#[test]
fn get_of_a_client_that_has_left_takes_no_other_message() {
    for no_ack in [false, true] {
        let mut bench = filled();
        bench.lose_first_after(&[
            QueueRequest::Get { no_ack },
            QueueRequest::Release(Settlement::RequeuedAsFailed),
        ]);
        assert!(bench.seen.handed.is_empty());
        let replies = [Reply::Empty, Reply::Released].map(|it| (client(1), Event::Reply(it)));
        assert_eq!(bench.seen.told, replies);
        assert_eq!(bench.seen.removed, [Seq(0)]);
    }
}

#[test]
fn window_that_a_lost_message_filled_opens_again() {
    let mut bench = Bench::new(QueueSettings::default());
    bench.fill(2, Meta::new(10 << 20, 0));
    bench.lose_first_after(&[QueueRequest::Consume(ConsumerOptions {
        no_ack: true,
        ..ConsumerOptions::default()
    })]);
    assert_eq!(bench.handed_seqs(), [1]);
    assert_eq!(bench.seen.removed, [Seq(0), Seq(1)]);
}
