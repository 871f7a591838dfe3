//! Random conversations, sensible and then damaged, against the connection state machine. `tests/fuzz` goes on from
//! them: `LEPUS_CORPUS=DIR` writes them there as its first inputs.

mod any_bytes;
mod lease;
mod leaving;
mod purge;
mod revocation;
mod script;
mod withheld;

use fastrand::Rng;
use lepus::message::{Properties, Table, Value};
use lepus::protocols::amqp091::codec::{Frame, Method, MethodId, write_content};

const CHANNELS: u16 = 3;

fn arguments(random: &mut Rng) -> Table {
    let all = [
        ("x-max-length", Value::I32(2)),
        ("x-overflow", "reject-publish".into()),
        ("x-max-priority", Value::U8(3)),
        ("x-message-ttl", Value::I64(30)),
        ("x-expires", Value::I64(200)),
        ("x-consumer-timeout", Value::I64(20)),
        ("x-single-active-consumer", Value::Bool(true)),
        ("x-dead-letter-exchange", "".into()),
        ("x-delivery-limit", Value::I16(1)),
        ("CC", Value::Array(vec!["a".into()])),
        ("BCC", Value::Array(vec!["b".into()])),
    ];
    all.into_iter().filter(|_| random.u8(..8) == 0).collect()
}

fn say_something(random: &mut Rng, out: &mut Vec<u8>) {
    let (channel, table) = (random.u16(1..=CHANNELS), arguments(random).encoded());
    let (queue, arguments) = (
        random
            .choice(["a", "a", "b", "b", "c", "amq.rabbitmq.reply-to"])
            .unwrap(),
        table.view(),
    );
    let (exchange, routing_key) = (
        random.choice(["", "", "amq.fanout", "x"]).unwrap(),
        queue.as_bytes(),
    );
    let (consumer_tag, delivery_tag) = (&[random.u8(..20)][..], random.u64(..3));
    let [one, two, nowait, rare] = [
        random.bool(),
        random.bool(),
        random.bool(),
        random.u8(..10) == 0,
    ];
    let method = match random.u8(..40) {
        0..12 => {
            Method::BasicPublish {
                exchange,
                routing_key,
                mandatory: one,
                immediate: false,
            }
            .write(channel, out);
            let mut properties = Vec::new();
            Properties {
                headers: Some(arguments),
                priority: Some(random.u8(..)),
                ..<_>::default()
            }
            .encode(&mut properties);
            return write_content(
                channel,
                &properties,
                &vec![7; if rare { 5000 } else { random.usize(..9) }],
                4096,
                out,
            );
        }
        12..16 => Method::BasicConsume {
            queue,
            consumer_tag,
            no_local: false,
            no_ack: one,
            exclusive: rare,
            nowait,
            arguments,
        },
        16..18 => Method::BasicCancel {
            consumer_tag,
            nowait,
        },
        18..21 => Method::BasicGet { queue, no_ack: one },
        21..23 => Method::BasicAck {
            delivery_tag,
            multiple: one || delivery_tag == 0,
        },
        23..25 => Method::BasicNack {
            delivery_tag: 0,
            multiple: true,
            requeue: one,
        },
        25..28 => Method::BasicQos {
            prefetch_size: 0,
            prefetch_count: random.u16(..3),
            global: one,
        },
        28 => Method::QueueDeclare {
            queue,
            passive: rare,
            durable: true,
            exclusive: one,
            auto_delete: two,
            nowait,
            arguments,
        },
        29 => Method::QueueBind {
            queue,
            exchange,
            routing_key,
            nowait,
            arguments,
        },
        30 => Method::QueuePurge { queue, nowait },
        31 => Method::QueueDelete {
            queue,
            if_unused: one,
            if_empty: two,
            nowait,
        },
        32 => Method::ConfirmSelect { nowait },
        33 => Method::TxSelect,
        34 => {
            if rare {
                Method::TxRollback
            } else {
                Method::TxCommit
            }
        }
        35 => Method::BasicRecover { requeue: true },
        _ => {
            // Whether the channel was open or had failed, it ends up open.
            Method::ChannelClose {
                reply_code: 200,
                reply_text: "",
                class_id: 0,
                method_id: 0,
            }
            .write(channel, out);
            Method::ChannelCloseOk.write(channel, out);
            Method::ChannelOpen
        }
    };
    method.write(channel, out);
}

fn conversation(random: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![random.u8(..) | 1, random.u8(40..) * u8::from(random.bool())];
    (1..=CHANNELS).for_each(|channel| Method::ChannelOpen.write(channel, &mut bytes));
    for queue in ["a", "b"] {
        let (table, auto_delete) = (arguments(random).encoded(), random.u8(..4) == 0);
        let (passive, durable, exclusive, nowait, arguments) =
            (false, true, random.bool(), true, table.view());
        let declare = Method::QueueDeclare {
            queue,
            passive,
            durable,
            exclusive,
            auto_delete,
            nowait,
            arguments,
        };
        (1..=CHANNELS).for_each(|channel| declare.write(channel, &mut bytes));
    }
    (0..random.u8(..80)).for_each(|_| say_something(random, &mut bytes));
    bytes
}

fn count_deliveries(mut output: &[u8]) -> usize {
    let mut count = 0;
    while let Ok(Some((frame, used))) = Frame::parse(output, 0) {
        count += usize::from(MethodId::peek(frame.payload) == Some(MethodId::BASIC_DELIVER));
        output = &output[used..];
    }
    count
}

#[test]
fn no_conversation_panics_or_leaves_anything_held() {
    let mut deliveries = 0;
    for seed in 0..1000 {
        let random = &mut Rng::with_seed(seed);
        let mut bytes = conversation(random);
        if let Some(corpus) = std::env::var_os("LEPUS_CORPUS") {
            std::fs::write(std::path::Path::new(&corpus).join(seed.to_string()), &bytes).unwrap();
        }
        deliveries += count_deliveries(&any_bytes::converse(&bytes));
        for _ in 0..3 {
            let index = random.usize(..bytes.len());
            bytes[index] = random.u8(..);
        }
        any_bytes::converse(&bytes);
    }
    assert!(
        deliveries > 500,
        "the conversations have become too senseless to test much: {deliveries} deliveries"
    );
}
