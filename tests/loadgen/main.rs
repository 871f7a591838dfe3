//! `lepus-loadgen` against a real broker, directly and through a proxy that stalls or tampers with
//! deliveries. Times are only ever checked from below, so a slow machine cannot fail a test.

mod broker;
mod failover;
mod floor;
mod options;
mod proxy;
mod reports;
mod scale;

use std::fs;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread::sleep;
use std::time::Duration;

use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use lepus::protocols::amqp091::codec::{Method, MethodId};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::broker::Broker;

const PATIENCE: Duration = Duration::from_secs(60);

struct Finished {
    code: i32,
    json: Value,
    /// The report and any errors.
    text: String,
}

fn spawn(arguments: &str) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_lepus-loadgen"));
    command
        .args(arguments.split_whitespace())
        .args(["--json", "-", "--quiet", "--spin", "0"]);
    command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

fn finish(child: Child) -> Finished {
    let output = child.wait_with_output().unwrap();
    let json = serde_json::from_slice(&output.stdout).unwrap_or_default();
    Finished {
        code: output.status.code().unwrap(),
        json,
        text: String::from_utf8(output.stderr).unwrap(),
    }
}

fn run(address: SocketAddr, arguments: &str) -> Finished {
    finish(spawn(&format!("{arguments} --uri amqp://{address}")))
}

impl Finished {
    #[track_caller]
    fn expect(self, code: i32, text: &str) -> Value {
        assert!(
            self.code == code && self.text.contains(text),
            "exit {}:\n{}",
            self.code,
            self.text
        );
        self.json
    }
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

/// A proxy that changes the `ordinal`th command of that id on each connection.
fn altering(
    broker: &Broker,
    id: MethodId,
    ordinal: usize,
    alter: fn(Vec<u8>) -> Vec<u8>,
) -> SocketAddr {
    proxy::start(broker.address, move |command| {
        if (command.id, command.ordinal) == (id, ordinal) {
            alter(command.bytes)
        } else {
            command.bytes
        }
    })
}

/// A proxy that tells of each command it passes.
fn watching(broker: &Broker) -> (SocketAddr, Receiver<MethodId>) {
    let (sender, seen) = mpsc::channel();
    let tell = move |command: proxy::Command| {
        sender.send(command.id).ok();
        command.bytes
    };
    (proxy::start(broker.address, tell), seen)
}

fn wait_for(seen: &Receiver<MethodId>, id: MethodId) {
    while seen.recv_timeout(PATIENCE).unwrap() != id {}
}

fn stall(bytes: Vec<u8>) -> Vec<u8> {
    sleep(Duration::from_millis(600));
    bytes
}

/// Only ten messages are under way when the stall begins. Timed from when they were sent, the other
/// 590 that it held back would look fast, and p90 would show nothing.
#[test]
fn a_stall_shows_in_the_latency_of_every_message_it_held_back() {
    let broker = Broker::start();
    for (id, arguments, kind) in [
        (MethodId::BASIC_DELIVER, "-a --in-flight 10", "latency"),
        (MethodId::BASIC_ACK, "-y 0 -c 10", "confirm_latency"),
    ] {
        let json = run(
            altering(&broker, id, 20, stall),
            &format!("-r 1000 -C 1000 {arguments}"),
        )
        .expect(0, "0 lost");
        let latency = &json[kind];
        assert_eq!(latency["count"], 1000);
        assert!(
            number(&latency["max_us"]) >= 599e3 && number(&latency["p90_us"]) >= 490e3,
            "{latency}"
        );
    }
}

#[test]
fn a_stall_that_outlasts_the_run_cannot_hide() {
    let broker = Broker::start();
    let stalling = altering(&broker, MethodId::BASIC_DELIVER, 1, stall);
    let json = run(stalling, "-r 1000 -z 0.4 --warmup 0 -a --in-flight 10")
        .expect(0, "the rate was not reached");
    assert!(
        number(&json["totals"]["unsent"]) >= 380.0 && json["latency"]["count"] == 400,
        "{json}"
    );
    assert!(
        number(&json["latency"]["p50_us"]) >= 190e3,
        "{}",
        json["latency"]
    );
}

#[test]
fn warm_up_is_left_out_and_latencies_are_kept_by_kind_and_priority() {
    let broker = Broker::start();
    let json = run(
        broker.address,
        "-r 1000 -C 500 --warmup 0.2 -c 50 --priorities 3",
    )
    .expect(0, "priority 2");
    assert_eq!(json["totals"]["received"], 500);
    for kind in ["latency", "confirm_latency"] {
        let counts = json[kind]["by_priority"]
            .as_array()
            .unwrap()
            .iter()
            .map(|level| number(&level["count"]));
        assert_eq!(counts.collect::<Vec<_>>(), [100.0; 3]);
    }
}

#[test]
fn loss_duplicates_and_disorder_each_fail_the_run() {
    let broker = Broker::start();
    let mut held = Vec::new();
    let swapping = proxy::start(broker.address, move |command| {
        match (command.id, command.ordinal) {
            (MethodId::BASIC_DELIVER, 5) => std::mem::replace(&mut held, command.bytes),
            _ => [command.bytes, std::mem::take(&mut held)].concat(),
        }
    });
    let dropping = altering(&broker, MethodId::BASIC_DELIVER, 5, |_| Vec::new());
    let doubling = altering(&broker, MethodId::BASIC_DELIVER, 5, |bytes| bytes.repeat(2));
    for (proxy, [lost, duplicated, out_of_order]) in [
        (dropping, [1, 0, 0]),
        (doubling, [0, 1, 0]),
        (swapping, [0, 0, 1]),
    ] {
        let json = run(proxy, "-a -C 20 --timeout 3").expect(3, "error: messages:");
        assert_eq!(
            json["faults"],
            json!({"lost": lost, "duplicated": duplicated, "out_of_order": out_of_order})
        );
    }
}

#[test]
fn a_refused_login_or_vhost_is_said_plainly() {
    let broker = Broker::start();
    let login = finish(spawn(&format!(
        "--uri amqp://guest:hunter2@{}",
        broker.address
    )));
    assert!(!login.text.contains("hunter2"));
    login.expect(1, "refused the login of 'guest'");
    finish(spawn(&format!("--uri amqp://{}/nowhere", broker.address)))
        .expect(1, "refused to open the vhost 'nowhere'");
}

fn then_block(mut bytes: Vec<u8>) -> Vec<u8> {
    let reason = "low on memory";
    Method::ConnectionBlocked { reason }.write(0, &mut bytes);
    bytes
}

#[test]
fn a_run_that_is_blocked_at_its_end_fails() {
    let broker = Broker::start();
    let blocking = altering(&broker, MethodId::BASIC_ACK, 1, then_block);
    run(blocking, "-y 0 -c 1 -C 10 --timeout 3").expect(1, "blocked publishing for 3 s");
}

#[test]
fn a_blocked_connection_is_said_plainly() {
    let broker = Broker::start();
    let blocking = altering(&broker, MethodId::BASIC_ACK, 3, |_| then_block(Vec::new()));
    let json = run(blocking, "-y 0 -c 1 -C 10 --timeout 3")
        .expect(1, "blocked publishing for 3 s: low on memory");
    assert_eq!(json["faults"]["lost"], Value::Null);
}

#[test]
fn a_broker_that_dies_is_said_plainly_after_the_summary() {
    let mut broker = Broker::start();
    let (proxy, seen) = watching(&broker);
    let loadgen = spawn(&format!("--uri amqp://{proxy} -r 100 -z 0 --timeout 2"));
    wait_for(&seen, MethodId::BASIC_DELIVER);
    broker.process.kill().unwrap();
    let json = finish(loadgen).expect(1, "error: the broker dropped the connection");
    assert!(number(&json["totals"]["published"]) > 0.0);
}

#[test]
fn an_interrupt_prints_the_summary_and_removes_the_queue() {
    let broker = Broker::start();
    let (proxy, seen) = watching(&broker);
    let loadgen = spawn(&format!("--uri amqp://{proxy} -r 100 -z 0 --warmup 0"));
    wait_for(&seen, MethodId::BASIC_DELIVER);
    kill_process(Pid::from_child(&loadgen), Signal::INT).unwrap();
    assert_eq!(
        finish(loadgen).expect(130, "end-to-end")["interrupted"],
        true
    );
    wait_for(&seen, MethodId::QUEUE_DELETE_OK);
}

#[test]
fn one_run_fills_a_queue_and_later_ones_take_exactly_their_count_from_it() {
    let broker = Broker::start();
    let totals = |arguments| run(broker.address, arguments).expect(0, "0 lost")["totals"].clone();
    assert_eq!(
        totals("-u kept -x 2 -y 0 -C 250 -f persistent -c 100 --keep-queues")["published"],
        500
    );
    assert_eq!(totals("-u kept -x 0 -D 130")["received"], 130);
    assert_eq!(totals("-u kept -x 0 -D 370 -z 60")["received"], 370);
    assert_eq!(totals("-u kept -x 0 -z 0.2")["received"], 0);
}

#[test]
fn every_message_is_accounted_for_across_threads_queues_and_consumers() {
    let broker = Broker::start();
    for (routing, received) in [
        ("-t direct", 1000),
        ("-t fanout", 3000),
        ("-t topic --bindings 20", 1000),
    ] {
        let arguments = format!(
            "{routing} --queues 3 -x 5 -y 7 -C 200 -c 30 -q 20 -A 5 --in-flight 50 --threads 3"
        );
        assert_eq!(
            run(broker.address, &arguments).expect(0, "0 lost")["totals"]["received"],
            received
        );
    }
}

#[test]
fn compare_runs_the_standard_scenarios_on_each_broker() {
    let broker = Broker::start();
    let arguments = format!(
        "compare --uri first=amqp://{} --rounds 1 -C 20",
        broker.address
    );
    let json = run(broker.address, &arguments).expect(0, "vs first");
    assert_eq!(json.as_array().unwrap().len(), 14);
    for row in json.as_array().unwrap() {
        assert!(
            row["brokers"][0]["ratio"] == 1.0 && number(&row["brokers"][1]["ratio"]) > 0.0,
            "{row}"
        );
    }
}

#[test]
fn sweep_raises_the_rate_and_plots_it() {
    let broker = Broker::start();
    let plot = broker.directory.path().join("sweep.svg");
    let arguments = format!("sweep --from 100 --to 300 -C 10 --svg {}", plot.display());
    let json = run(broker.address, &arguments).expect(0, "offered/s");
    let rates = json
        .as_array()
        .unwrap()
        .iter()
        .map(|step| number(&step["settings"]["rate"]));
    assert_eq!(rates.collect::<Vec<_>>(), [100.0, 200.0, 300.0]);
    assert_eq!(
        fs::read_to_string(plot).unwrap().matches("<circle").count(),
        3
    );
}

#[test]
fn reports_stand_alone_and_keep_a_label_as_text() {
    let broker = Broker::start();
    let directory = broker.directory.path();
    let pid = broker.process.id();
    let files = format!(
        "--html {0}/report.html --hdr-log {0}/latency.hlog",
        directory.display()
    );
    let arguments = format!(
        "--uri <script>=amqp://{} --scenario neighbour -C 200 --broker-pid {pid}",
        broker.address
    );
    let json = finish(spawn(&format!("{arguments} {files}"))).expect(0, "background load");
    assert!(number(&json["broker_process"]["peak_resident_bytes"]) > 1e6);

    let page = fs::read_to_string(directory.join("report.html")).unwrap();
    assert!(page.contains("&lt;script&gt;") && page.matches("<svg").count() == 3);
    assert!(
        !["<script", "src=", "href="]
            .iter()
            .any(|markup| page.contains(markup))
    );

    let log = fs::read(directory.join("latency.hlog")).unwrap();
    let is_end_to_end =
        |entry| matches!(entry, LogEntry::Interval(i) if i.tag().unwrap().as_str() == "end-to-end");
    assert!(
        IntervalLogIterator::new(&log)
            .map(Result::unwrap)
            .any(is_end_to_end)
    );
}

#[test]
fn tls_carries_large_messages_and_checks_the_certificate() {
    let broker = Broker::start_with_tls();
    let arguments = format!(
        "--uri amqps://{} -s 300000 -C 20",
        broker.tls_address.unwrap()
    );
    finish(spawn(&arguments)).expect(1, "the TLS handshake failed");
    for trust in [
        "--insecure".into(),
        format!("--ca-file {}/cert.pem", broker.directory.path().display()),
    ] {
        finish(spawn(&format!("{arguments} {trust}"))).expect(0, "20 received; 0 lost");
    }
}

#[test]
fn options_that_cannot_work_are_refused_before_anything_is_declared() {
    let broker = Broker::start();
    for (arguments, text) in [
        ("-s 8", "24 bytes"),
        ("-q 10 -A 20", "never ack"),
        ("-x 0", "-u"),
        ("-r nan", "a rate"),
    ] {
        run(broker.address, arguments).expect(2, text);
    }
}
