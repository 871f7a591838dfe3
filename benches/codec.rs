//! The codec's share of a message's way: reading a publish, and writing a delivery and reading its
//! ack.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use lepus::message::{Properties, Table};
use lepus::protocols::amqp091::codec::{ContentHeader, Frame, FrameKind, Method, write_content};

const FRAME_MAX: u32 = 131_072;

/// Messages in an iteration, as in one read or write.
const BATCH: u64 = 100;

fn bare_properties() -> Vec<u8> {
    let mut output = Vec::new();
    Properties::default().encode(&mut output);
    output
}

/// About what a task queue sends.
fn full_properties() -> Vec<u8> {
    let id = "6f1c2a9e-5b7d-4c3e-8a10-d2f4b6c8e0a1";
    let headers = Table::from([
        ("lang", "py".into()),
        ("task", "billing.tasks.send_invoice".into()),
        ("id", id.into()),
        ("retries", 0.into()),
        ("timelimit", vec![60.into(), 90.into()].into()),
    ]);
    let properties = Properties {
        content_type: Some(b"application/json"),
        delivery_mode: Some(2),
        correlation_id: Some(id.as_bytes()),
        ..Properties::default()
    };
    let mut output = Vec::new();
    properties.encode_with_headers(Some(&headers), &mut output);
    output
}

fn read_all(mut input: &[u8]) {
    while let Some((frame, used)) = Frame::parse(input, FRAME_MAX).unwrap() {
        match frame.kind {
            FrameKind::Method => match Method::parse(frame.payload).unwrap() {
                Method::BasicPublish {
                    exchange,
                    routing_key,
                    ..
                } => {
                    black_box((exchange, routing_key));
                }
                Method::BasicAck { delivery_tag, .. } => {
                    black_box(delivery_tag);
                }
                other => panic!("unexpected {other:?}"),
            },
            FrameKind::Header => {
                let properties =
                    Properties::parse(ContentHeader::parse(frame.payload).unwrap().properties)
                        .unwrap();
                black_box((
                    properties.delivery_mode,
                    properties.priority,
                    properties.expiration,
                    properties.headers,
                ));
            }
            FrameKind::Body | FrameKind::Heartbeat => {
                black_box(frame.payload);
            }
        }
        input = &input[used..];
    }
}

fn codec(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("codec");
    group.throughput(Throughput::Elements(BATCH));
    let exchange = "orders";
    let routing_key = &b"eu.created"[..];

    for (name, properties, body) in [
        ("tiny", bare_properties(), vec![0; 24]),
        ("task", full_properties(), vec![0; 1024]),
    ] {
        let mut publishes = Vec::new();
        for _ in 0..BATCH {
            Method::BasicPublish {
                exchange,
                routing_key,
                mandatory: false,
                immediate: false,
            }
            .write(1, &mut publishes);
            write_content(1, &properties, &body, FRAME_MAX, &mut publishes);
        }
        group.bench_function(format!("read publish/{name}"), |bencher| {
            bencher.iter(|| read_all(black_box(&publishes)))
        });

        let mut output = Vec::new();
        group.bench_function(format!("write delivery/{name}"), |bencher| {
            bencher.iter(|| {
                let (consumer_tag, exchange, routing_key) =
                    black_box((&b"worker-1"[..], exchange, routing_key));
                output.clear();
                for delivery_tag in 1..=BATCH {
                    Method::BasicDeliver {
                        consumer_tag,
                        delivery_tag,
                        redelivered: false,
                        exchange,
                        routing_key,
                    }
                    .write(1, &mut output);
                    write_content(1, &properties, &body, FRAME_MAX, &mut output);
                }
                black_box(&output);
            });
        });
    }

    let mut acks = Vec::new();
    for delivery_tag in 1..=BATCH {
        let ack = Method::BasicAck {
            delivery_tag,
            multiple: false,
        };
        ack.write(1, &mut acks);
    }
    group.bench_function("read ack", |bencher| {
        bencher.iter(|| read_all(black_box(&acks)))
    });
    group.finish();
}

criterion_group!(benches, codec);
criterion_main!(benches);
