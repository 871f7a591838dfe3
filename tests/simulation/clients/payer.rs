//! A publisher that sends every payment until it is confirmed, and some again long after that.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use lepus::message::{Properties, Table, Value};
use lepus::protocols::amqp091::codec::Method;

use super::connection::{Connection, Event, Result};
use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::{Environment, Phase};
use crate::audit::{MessageId, Promise, Status};
use crate::faults::Fault;
use crate::payments::Payment;

const ACCOUNT_COUNT: usize = 8;
/// Longer than any step of a clock.
const WINDOW_MS: i64 = 300_000_000_000;

struct Payer {
    env: Rc<Environment>,
    queue: String,
    promise: Rc<Promise>,
    /// For each account, how many payments are confirmed. Only the next one is ever in doubt.
    confirmed_counts: [u64; ACCOUNT_COUNT],
}

struct Attempt {
    id: MessageId,
    payment: Payment,
    sent_at: Duration,
}

/// Returns the name of its queue.
pub async fn start(env: &Rc<Environment>) -> String {
    let mut placement = Placement::choose(env);
    let kind = if placement.is_quorum {
        "quorum"
    } else {
        "classic"
    };
    let queue = format!("payments-a-{kind}");
    let arguments = &mut placement.arguments;
    arguments.insert("x-message-deduplication", Value::Bool(true));
    arguments.insert("x-deduplication-property", "message_id".into());
    arguments.insert("x-cache-ttl", Value::I64(WINDOW_MS));
    arguments.insert("x-order-by-header", "account".into());
    if env.chance(0.3) {
        arguments.insert("x-max-priority", Value::I32(9));
    }
    if env.chance(0.3) {
        arguments.insert("x-delayed-retry-type", "all".into());
        arguments.insert("x-delayed-retry-min", Value::I32(100));
    }
    if env.chance(0.3) {
        arguments.insert("x-max-length", Value::I32(15));
        arguments.insert("x-overflow", "reject-publish".into());
    }
    placement.declare(env, &queue).await;

    // A classic queue waits for no sync while its disk is full, and rot takes a key with its message.
    let has_fault = |fault| env.plan.faults.contains(&fault);
    let may_be_classic =
        !placement.is_quorum || env.plan.node_count == 1 || has_fault(Fault::Convert);
    env.audit().payments.is_lenient =
        may_be_classic && (has_fault(Fault::FullDisk) || has_fault(Fault::Rot));

    for _ in 0..env.number(2..5) {
        let consumer = Consumer {
            queue: queue.clone(),
            destination: queue.clone(),
            habit: Habit::Work,
        };
        env.spawn(consumer.run(env.clone()));
    }
    let payer = Payer {
        env: env.clone(),
        promise: Rc::new(Promise {
            destinations: vec![queue.clone()],
            flags_duplicates: true,
            ..Promise::default()
        }),
        queue: queue.clone(),
        confirmed_counts: [0; ACCOUNT_COUNT],
    };
    env.spawn_publisher(payer.run());
    queue
}

impl Payer {
    async fn run(mut self) {
        let env = self.env.clone();
        env.until(|| env.has_reached(Phase::Faults)).await;
        loop {
            if let Ok(mut connection) = Connection::open(&env, env.any_node()).await
                && self.pay(&mut connection).await.is_ok()
            {
                return;
            }
            env.sleep(env.millis(20..400)).await;
        }
    }

    /// Goes on until the faults are over, and all that it has sent on this connection is answered.
    async fn pay(&mut self, connection: &mut Connection) -> Result {
        let env = self.env.clone();
        connection
            .call(Method::ConfirmSelect { nowait: false })
            .await?;
        let session = env.audit().new_session();
        let mut unanswered: BTreeMap<u64, Attempt> = BTreeMap::new();
        let mut last_tag = 0;
        while !env.has_reached(Phase::Drain) || !unanswered.is_empty() {
            if !env.has_reached(Phase::Drain) && unanswered.len() < 2 * ACCOUNT_COUNT {
                for _ in 0..env.pick(&[1, 1, 4]) {
                    last_tag += 1;
                    unanswered.insert(last_tag, self.publish(connection, session));
                }
            }
            connection.idle(env.millis(2..400)).await?;
            for event in connection.take_events() {
                let Event::Confirm {
                    tag,
                    multiple,
                    is_ack,
                } = event
                else {
                    panic!("the payer got {event:?}");
                };
                let first = if multiple { 0 } else { tag };
                for (_, attempt) in unanswered.extract_if(first..=tag, |_, _| true) {
                    if is_ack {
                        self.confirm(&attempt);
                    }
                }
            }
            if let Some(oldest) = unanswered.values().next() {
                connection.check_wait(oldest.sent_at, oldest.id);
            }
        }
        Ok(())
    }

    fn confirm(&mut self, attempt: &Attempt) {
        self.env.audit().set_status(attempt.id, Status::Confirmed);
        let count = &mut self.confirmed_counts[attempt.payment.account as usize];
        *count = (*count).max(attempt.payment.number + 1);
    }

    fn publish(&self, connection: &mut Connection, session: u64) -> Attempt {
        let env = &self.env;
        let account = env.number(0..ACCOUNT_COUNT);
        let next = self.confirmed_counts[account] as usize;
        let number = if env.chance(0.3) {
            env.number(0..next + 1)
        } else {
            next
        };
        let payment = Payment {
            account: account as u64,
            number: number as u64,
        };
        let sent_at = env.now();
        let mut audit = env.audit();
        let id = audit.new_message(&self.promise, session, env.number(0..2_000), false, sent_at);
        audit.payments.add_attempt(id, payment);
        tracing::trace!(?id, ?payment, "paying");

        let headers = Table::from([("account", Value::I64(account as i64))]).encoded();
        let message_id = format!("{account}/{number}");
        let properties = Properties {
            headers: Some(headers.view()),
            delivery_mode: Some(2),
            priority: Some(env.number(0..10) as u8),
            message_id: Some(message_id.as_bytes()),
            ..Properties::default()
        };
        connection.publish("", &self.queue, &properties, &audit.body(id));
        Attempt {
            id,
            payment,
            sent_at,
        }
    }
}
