//! What it costs to route one message, to change a large catalog, and to load one.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use lepus::base::BootEpoch;
use lepus::catalog::{
    Binding, Catalog, CatalogEffects, Command, Defaults, Destination, ImportEntry, Record, Routes,
};
use lepus::message::{Properties, Table, Value};

fn empty() -> Catalog {
    Catalog::new(BootEpoch(1), 4, Defaults::default())
}

fn binding(queue: usize, key: &str, arguments: Table) -> Binding {
    let destination = Destination::Queue(format!("queue-{queue}").into());
    Binding {
        vhost: "/".into(),
        source: "x".into(),
        destination,
        routing_key: key.into(),
        arguments,
    }
}

/// A catalog with the exchange `x`, and queues that are each bound to it with `key` if that gives
/// one.
fn catalog(kind: &str, queues: usize, key: impl Fn(usize) -> Option<String>) -> Catalog {
    let vhost = || "/".into();
    let durable = true;
    let auto_delete = false;
    let mut commands = vec![
        Command::PutVhost {
            name: vhost(),
            description: None,
            tags: None,
            default_queue_type: None,
            protected: None,
            creator: None,
        },
        Command::DeclareExchange {
            vhost: vhost(),
            name: "x".into(),
            kind: kind.into(),
            durable,
            auto_delete,
            internal: false,
            arguments: Table::new(),
        },
    ];
    for queue in 0..queues {
        commands.push(Command::DeclareQueue {
            vhost: vhost(),
            name: format!("queue-{queue}").into(),
            durable,
            auto_delete,
            owner: None,
            server_named: false,
            arguments: Table::new(),
        });
        if let Some(key) = key(queue) {
            let mut arguments = Table::new();
            if kind == "headers" {
                arguments.insert("tenant", Value::I64(queue as i64));
            }
            commands.push(Command::Bind(binding(queue, &key, arguments)));
        }
    }
    let entries = commands.into_iter().map(|command| ImportEntry {
        label: String::new(),
        command,
    });
    let mut catalog = empty();
    catalog
        .apply(
            &Command::Import(entries.collect()),
            &mut CatalogEffects::default(),
        )
        .unwrap();
    catalog
}

fn route(criterion: &mut Criterion) {
    let headers = Table::from([("tenant", Value::I32(7))]).encoded();
    let properties = Properties {
        headers: Some(headers.view()),
        ..Properties::default()
    };
    let mut measure = |name: &str, catalog: Catalog, exchange: &str, key: fn(usize) -> String| {
        let vhost = catalog.vhost("/").unwrap();
        let exchange = vhost.exchange(exchange).unwrap();
        let mut routes = Routes::default();
        let keys: Vec<_> = (0..50_000).map(key).collect();
        let mut keys = keys.iter().cycle();
        criterion.bench_function(&format!("route/{name}"), |bencher| {
            bencher.iter(|| {
                vhost.route(
                    exchange,
                    &[keys.next().unwrap().as_bytes()],
                    black_box(&properties),
                    &mut routes,
                );
                assert!(!routes.queues().is_empty());
            });
        });
    };
    let wildcard = |n| {
        Some(if n % 2 == 0 {
            format!("order.region{n}.*.created")
        } else {
            format!("*.region{n}.#")
        })
    };
    measure(
        "default, 200 queues",
        catalog("direct", 200, |_| None),
        "",
        |n| format!("queue-{}", n % 200),
    );
    measure(
        "direct, 200 keys",
        catalog("direct", 200, |n| Some(format!("k{n}"))),
        "x",
        |n| format!("k{}", n % 200),
    );
    measure(
        "topic, 200 wildcards",
        catalog("topic", 200, wildcard),
        "x",
        |n| format!("order.region{}.{n}.created", n % 200),
    );
    measure(
        "topic, as the load generator's",
        catalog("topic", 200, |n| {
            let shapes = [
                "app.S.*.done",
                "*.S.#",
                "app.S.#",
                "*.S.*.*",
                "app.S.#.done",
            ];
            Some(shapes[n % 5].replace('S', &format!("s{n:05}")))
        }),
        "x",
        |n| format!("app.s{:05}.{n:012x}.done", n % 200),
    );
    for bindings in [20, 10_000] {
        measure(
            &format!("headers, {bindings} bindings"),
            catalog("headers", bindings, |_| Some(String::new())),
            "x",
            |_| String::new(),
        );
    }
    measure(
        "consistent hash, 16 queues",
        catalog("x-consistent-hash", 16, |_| Some("1".into())),
        "x",
        |n| format!("k{n}"),
    );
    for queues in [10, 1000, 100_000] {
        measure(
            &format!("fanout, {queues} queues"),
            catalog("fanout", queues, |_| Some(String::new())),
            "x",
            |_| String::new(),
        );
    }
}

fn change(criterion: &mut Criterion) {
    for queues in [1000, 100_000] {
        let catalog = catalog("topic", queues, |n| (n > 0).then(|| "same.key".into()));
        let bind = Command::Bind(binding(0, "same.key", Table::new()));
        criterion.bench_function(&format!("bind/beside {queues} others"), |bencher| {
            bencher.iter(|| {
                catalog
                    .clone()
                    .apply(&bind, &mut CatalogEffects::default())
                    .unwrap()
            });
        });
    }
}

fn load(criterion: &mut Criterion) {
    let journal: Vec<_> = catalog("direct", 100_000, |_| None)
        .records()
        .iter()
        .map(Record::encode)
        .collect();
    criterion
        .benchmark_group("load")
        .sample_size(10)
        .bench_function("100000 queues", |bencher| {
            bencher.iter_with_large_drop(|| empty().load(&journal).unwrap());
        });
}

criterion_group!(benches, route, change, load);
criterion_main!(benches);
