//! `scale`, which starts its own brokers.

use std::fs;

use crate::broker::directory;
use crate::{finish, number, spawn};

#[test]
fn scale_plots_each_shard_count_keeps_the_load_on_the_busy_shards_and_cleans_up() {
    let scratch = directory();
    let output = directory();
    let plot = output.path().join("scale.svg");
    let options = format!(
        "--rounds 1 --warmup 0 -z 1 --queues 4 --data-dir {} --svg {}",
        scratch.path().display(),
        plot.display()
    );
    for (shards, expected) in [
        ("--shards 1,2", [(1, 1), (2, 2)]),
        ("--shards 2,5 --busy-shards 2", [(2, 2), (5, 2)]),
    ] {
        let json = finish(spawn(&format!("scale {shards} {options}"))).expect(0, "CPU/message");
        for (index, (shards, busy)) in expected.into_iter().enumerate() {
            let step = &json[index];
            assert!(
                step["shards"] == shards && step["busy_shards"] == busy,
                "{step}"
            );
            assert!(number(&step["cpu_us_per_message"]) > 0.0);
        }
        let chart = fs::read_to_string(&plot).unwrap();
        assert_eq!(chart.matches("<circle").count(), 2);
        assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    }
}

#[test]
fn a_broker_that_cannot_start_gives_no_figure() {
    let scratch = directory();
    let path = scratch.path().display();
    for (arguments, text) in [
        (format!("--lepus {path}/absent"), "cannot start"),
        (format!("--config {path}/absent.conf"), "absent.conf"),
    ] {
        let arguments = format!("scale --shards 1 --data-dir {path} {arguments}");
        let json = finish(spawn(&arguments)).expect(1, text);
        assert!(json[0]["failed"] == true && json[0]["throughput"].is_null());
    }
    finish(spawn("scale --shards 1,4 --busy-shards 2")).expect(2, "--busy-shards is above");
}
