//! What every report must state, and what it must not.

use std::fs;

use lepus::protocols::amqp091::codec::MethodId;
use serde_json::Value;

use crate::broker::Broker;
use crate::{altering, finish, number, run, spawn, stall};

#[test]
fn every_report_states_its_origin_and_hides_the_password() {
    let broker = Broker::start();
    let markdown = broker.directory.path().join("report.md");
    let html = broker.directory.path().join("report.html");
    let lepus = concat!("Lepus ", env!("CARGO_PKG_VERSION"));
    let options = format!(
        "--uri <b>|=amqp://guest:gu%65st@{} --broker-pid {} --warmup 0 -z 0.4 -i 0.1 \
         --markdown {} --html {}",
        broker.address,
        broker.process.id(),
        markdown.display(),
        html.display()
    );
    for (command, particular) in [
        ("run -r 500", "of a core"),
        ("compare --scenario latency --rounds 2", "% of a core"),
        ("sweep --rates 500", "offered/s"),
    ] {
        let finished = finish(spawn(&format!("{command} {options}")));
        let text = finished.text.clone();
        let json = finished.expect(0, particular);
        let files = [&markdown, &html].map(|path| fs::read_to_string(path).unwrap());
        assert!(files.iter().all(|file| !file.contains("<b>")));
        for report in files.iter().chain([&text]) {
            let facts = ["date: 20", "host: ", "command: lepus-loadgen", lepus];
            let figures = ["0.4 s", "spread", "atency over time"];
            for expected in facts.into_iter().chain(figures) {
                assert!(report.contains(expected), "no {expected:?} in {report}");
            }
            assert!(!report.contains("%65") && !report.contains("RabbitMQ"));
        }
        let first = json.get(0).unwrap_or(&json);
        let command_line = first["command_line"].as_str().unwrap();
        assert!(command_line.contains("guest:***@") && !json.to_string().contains("%65"));
        assert!(first["date"].is_string() && first["host"]["name"].is_string());
    }
}

#[test]
fn a_stall_shows_in_the_timeline_even_if_it_ends_after_the_stop() {
    let broker = Broker::start();
    let stalling = altering(&broker, MethodId::BASIC_DELIVER, 1, stall);
    let json = run(stalling, "-r 1000 -z 0.3 -i 0.1 --warmup 0 -a").expect(0, "over time");
    let timeline = json["timeline"].as_array().unwrap();
    assert_eq!(timeline[0]["latency"], Value::Null);
    assert!(number(&timeline[2]["latency"]["max_us"]) >= 599e3, "{json}");
}
