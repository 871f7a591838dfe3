//! The bare relay and the disk alone.

use std::fs;

use crate::broker::{Broker, directory};
use crate::{finish, number, run, spawn};

const BRIEFLY: &str = "--rounds 1 --warmup 0 -z 0.2";

#[test]
fn the_floor_carries_every_standard_scenario_and_leaves_no_file() {
    let directory = directory();
    let disk = directory.path().display();
    let json = finish(spawn(&format!("floor {BRIEFLY} --disk-dir {disk}"))).expect(0, "4 KiB");
    let rows = json["scenarios"].as_array().unwrap();
    assert_eq!(rows.len(), 14);
    for row in rows {
        let name = row["scenario"].as_str().unwrap();
        let must_sync = ["ingest", "one-by-one", "quorum"].contains(&name);
        assert!(number(&row["throughput"]) > 0.0, "{row}");
        assert_eq!(row["disk"].is_object(), must_sync, "{row}");
        assert_eq!(row["p99_us"].is_number(), name == "latency", "{row}");
    }
    assert_eq!(json["disk"].as_array().unwrap().len(), 3);
    assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 0);
}

#[test]
fn the_relay_keeps_moving_with_shared_queues_and_messages_larger_than_a_read() {
    let load = "--scenario jobs --queues 2 -x 5 -y 3 -s 300000 -q 2 -A 2 --in-flight 9";
    let json = finish(spawn(&format!("floor {load} --rounds 1 --warmup 0.5 -z 1"))).expect(0, "");
    assert!(number(&json["scenarios"][0]["throughput"]) > 0.0);
}

#[test]
fn compare_puts_a_broker_beside_the_floor() {
    let broker = Broker::start();
    let arguments = format!("compare --floor --scenario tiny {BRIEFLY}");
    let row = &run(broker.address, &arguments).expect(0, "vs floor")[0];
    let ratio = number(&row["brokers"][0]["throughput"]) / number(&row["floor"]["throughput"]);
    assert!((number(&row["brokers"][0]["ratio_to_floor"]) - ratio).abs() < 1e-9);
}

#[test]
fn what_the_floor_cannot_measure_is_refused() {
    for (arguments, code, text) in [
        ("--relay-cpu 100000", 2, "no CPU 100000"),
        ("--scenario neighbour", 2, "two loads"),
        ("-C 10", 2, "runs for a time"),
        (
            "--disk-dir /nonexistent",
            1,
            "direct writes in /nonexistent",
        ),
    ] {
        finish(spawn(&format!("floor {arguments}"))).expect(code, text);
    }
}
