//! Random conversations, first as a client might hold them and then with some bytes damaged.
//!
//! With `LEPUS_CORPUS=DIR` they are also written to that folder, as first inputs for `tests/fuzz`.

use fastrand::Rng;
use lepus::message::{Properties, Table, Value};
use lepus::protocols::amqp091::codec::{Frame, Method, MethodId, write_content};

use crate::any_bytes;

const CHANNELS: u16 = 3;

fn random_arguments(random: &mut Rng) -> Table {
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

fn write_random_method(random: &mut Rng, out: &mut Vec<u8>) {
    let channel = random.u16(1..=CHANNELS);
    let table = random_arguments(random).encoded();
    let arguments = table.view();
    let queue = random
        .choice(["a", "a", "b", "b", "c", "amq.rabbitmq.reply-to"])
        .unwrap();
    let exchange = random.choice(["", "", "amq.fanout", "x"]).unwrap();
    let routing_key = queue.as_bytes();
    let consumer_tag = &[random.u8(..20)][..];
    let delivery_tag = random.u64(..3);
    let flag = random.bool();
    let other_flag = random.bool();
    let nowait = random.bool();
    let rare = random.u8(..10) == 0;
    let method = match random.u8(..40) {
        0..12 => {
            Method::BasicPublish {
                exchange,
                routing_key,
                mandatory: flag,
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
            let body_bytes = if rare { 5000 } else { random.usize(..9) };
            write_content(channel, &properties, &vec![7; body_bytes], 4096, out);
            return;
        }
        12..16 => Method::BasicConsume {
            queue,
            consumer_tag,
            no_local: false,
            no_ack: flag,
            exclusive: rare,
            nowait,
            arguments,
        },
        16..18 => Method::BasicCancel {
            consumer_tag,
            nowait,
        },
        18..21 => Method::BasicGet {
            queue,
            no_ack: flag,
        },
        21..23 => Method::BasicAck {
            delivery_tag,
            multiple: flag || delivery_tag == 0,
        },
        23..25 => Method::BasicNack {
            delivery_tag: 0,
            multiple: true,
            requeue: flag,
        },
        25..28 => Method::BasicQos {
            prefetch_size: 0,
            prefetch_count: random.u16(..3),
            global: flag,
        },
        28 => Method::QueueDeclare {
            queue,
            passive: rare,
            durable: true,
            exclusive: flag,
            auto_delete: other_flag,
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
            if_unused: flag,
            if_empty: other_flag,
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
    // `any_bytes::converse` explains the first two bytes. An odd mode asks for a good handshake.
    let mode = random.u8(..) | 1;
    let read_bytes = random.u8(40..) * u8::from(random.bool());
    let mut bytes = vec![mode, read_bytes];
    for channel in 1..=CHANNELS {
        Method::ChannelOpen.write(channel, &mut bytes);
    }
    for queue in ["a", "b"] {
        let table = random_arguments(random).encoded();
        let declare = Method::QueueDeclare {
            queue,
            passive: false,
            durable: true,
            auto_delete: random.u8(..4) == 0,
            exclusive: random.bool(),
            nowait: true,
            arguments: table.view(),
        };
        for channel in 1..=CHANNELS {
            declare.write(channel, &mut bytes);
        }
    }
    for _ in 0..random.u8(..80) {
        write_random_method(random, &mut bytes);
    }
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
