//! Runs that lose their connections. The broker is killed and restarted behind a proxy, which keeps
//! its address the same and tells how far the run has come.

use std::net::SocketAddr;
use std::process::Child;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::Duration;

use lepus::protocols::amqp091::codec::MethodId;
use serde_json::{Value, json};

use crate::broker::Broker;
use crate::proxy::{self, Command};
use crate::{finish, number, spawn, wait_for, watching};

/// Long enough for a restart on a busy machine.
const PATIENT: &str = "--timeout 60";

struct Restartable {
    broker: Broker,
    current_address: Arc<Mutex<Option<SocketAddr>>>,
    proxy: SocketAddr,
    seen: Receiver<MethodId>,
}

impl Restartable {
    /// `is_dropped` is asked about each command until the broker is killed.
    fn start(is_dropped: fn(&Command) -> bool) -> Self {
        let broker = Broker::start();
        let first_address = Some(broker.address);
        let current_address = Arc::new(Mutex::new(first_address));
        let current = {
            let current_address = current_address.clone();
            move || *current_address.lock().unwrap()
        };
        let (sender, seen) = mpsc::channel();
        let proxy = proxy::start_following(current.clone(), move |command| {
            let is_dropped = current() == first_address && is_dropped(&command);
            sender.send(command.id).ok();
            if is_dropped {
                Vec::new()
            } else {
                command.bytes
            }
        });
        Self {
            broker,
            current_address,
            proxy,
            seen,
        }
    }

    fn spawn(&self, arguments: &str) -> Child {
        spawn(&format!("--uri amqp://{} {arguments}", self.proxy))
    }

    fn kill_after(&mut self, count: usize, id: MethodId) {
        for _ in 0..count {
            wait_for(&self.seen, id);
        }
        self.broker.kill();
    }

    fn restart(&mut self) {
        self.broker.restart();
        *self.current_address.lock().unwrap() = Some(self.broker.address);
    }
}

fn assert_no_faults(json: &Value) {
    let none = json!({"lost": 0, "duplicated": 0, "out_of_order": 0});
    assert_eq!(json["faults"], none, "{json}");
}

#[test]
fn every_confirmed_message_arrives_through_a_kill_and_a_restart() {
    for load in [
        "-c 20 -q 30 -A 7 --priorities 3 --queues 2 --threads 3",
        "-m 5 -q 30 -n 4 -X 2 -Y 2",
        "-c 20 -q 30 --quorum-queue -x 2",
    ] {
        let mut setup = Restartable::start(|_| false);
        let loadgen = setup.spawn(&format!("{load} -f persistent -r 400 -C 400 {PATIENT}"));
        setup.kill_after(50, MethodId::BASIC_DELIVER);
        setup.restart();
        let json = finish(loadgen).expect(0, "outage at");
        assert_no_faults(&json);
        assert_eq!(json["totals"]["published"], 800);
        assert!(number(&json["outages"][0]["seconds"]) >= 0.1, "{json}");
        let totals = &json["totals"];
        assert!(number(&totals["excused_lost"]) <= number(&totals["unconfirmed"]));
    }
}

#[test]
fn unconfirmed_messages_may_be_lost_but_confirmed_ones_may_not() {
    // The broker loses its queue. It confirms 5 messages before that, and 14 after.
    let mut setup =
        Restartable::start(|command| command.id == MethodId::BASIC_ACK && command.ordinal > 5);
    let loadgen = setup.spawn(&format!("-y 0 -f persistent -c 1 -C 20 {PATIENT}"));
    setup.kill_after(6, MethodId::BASIC_ACK);
    setup.broker = Broker::start();
    *setup.current_address.lock().unwrap() = Some(setup.broker.address);
    let json = finish(loadgen).expect(3, "1 unconfirmed in an outage; 1 lost");
    assert_eq!(json["faults"]["lost"], 19);
}

#[test]
fn a_confirmed_message_that_never_arrives_is_not_hidden_by_unconfirmed_ones_that_do() {
    // The 3rd delivery vanishes, and the next multiple-ack takes it out of the queue.
    let mut setup = Restartable::start(|command| match command.id {
        MethodId::BASIC_DELIVER => command.ordinal == 3,
        MethodId::BASIC_ACK => command.ordinal > 20,
        _ => false,
    });
    let loadgen = setup.spawn("-f persistent -c 10 -A 5 -r 100 -C 60 --timeout 5");
    setup.kill_after(29, MethodId::BASIC_DELIVER);
    setup.restart();
    let json = finish(loadgen).expect(3, "error: messages: 1 lost");
    assert!(number(&json["totals"]["unconfirmed"]) > 1.0, "{json}");
}

#[test]
fn deliveries_that_were_not_acked_come_again_without_fault() {
    let mut setup = Restartable::start(|_| false);
    let loadgen = setup.spawn(&format!(
        "-f persistent -c 1 -A 1000 -r 200 -C 200 {PATIENT}"
    ));
    setup.kill_after(20, MethodId::BASIC_DELIVER);
    setup.restart();
    let json = finish(loadgen).expect(0, "redelivered");
    assert_no_faults(&json);
    assert!(number(&json["totals"]["redelivered"]) >= 10.0, "{json}");
}

#[test]
fn lost_transient_messages_are_reported_and_do_not_hold_the_window() {
    let mut setup = Restartable::start(|command| command.id == MethodId::BASIC_DELIVER);
    let loadgen = setup.spawn(&format!("-a --in-flight 5 -C 50 {PATIENT}"));
    setup.kill_after(5, MethodId::BASIC_DELIVER);
    setup.restart();
    let json = finish(loadgen).expect(0, "only persistent ones");
    assert_no_faults(&json);
    // The publisher may send a further window before it sees that its connection is gone.
    let lost = number(&json["totals"]["excused_lost"]);
    assert!(lost >= 5.0, "{json}");
    assert_eq!(lost + number(&json["totals"]["received"]), 50.0);
}

#[test]
fn connections_spread_over_the_nodes_and_leave_one_that_falls_silent() {
    let broker = Broker::start();
    let (sound, seen) = watching(&broker);
    let is_silent = Arc::new(AtomicBool::new(false));
    let failing = proxy::start(broker.address, move |command| {
        let carries_load = [MethodId::BASIC_ACK, MethodId::BASIC_DELIVER].contains(&command.id);
        is_silent.fetch_or(carries_load && command.ordinal == 10, Ordering::SeqCst);
        while is_silent.load(Ordering::SeqCst) {
            sleep(Duration::from_secs(1));
        }
        command.bytes
    });
    let nodes = format!("-H amqp://{sound},amqp://{failing}");
    let load = "--queues 2 -f persistent -c 1 -q 5 -C 100 -b 1";
    let json = finish(spawn(&format!("{nodes} {load} {PATIENT}"))).expect(0, "outage");
    assert_no_faults(&json);
    let outages = json["outages"].as_array().unwrap();
    assert_eq!(outages[0]["node"], failing.to_string());
    assert!(number(&outages[0]["seconds"]) >= 2.0, "{json}");
    let lost: f64 = outages
        .iter()
        .map(|outage| number(&outage["connections"]))
        .sum();
    assert!(lost >= 2.0, "{json}");
    wait_for(&seen, MethodId::QUEUE_DELETE_OK);
}

#[test]
fn a_run_begins_without_a_node_that_is_down_and_says_so() {
    let broker = Broker::start();
    let down = proxy::start_following(|| None, |command| command.bytes);
    let arguments = format!("--uri amqp://{down} --uri amqp://{} -C 10", broker.address);
    finish(spawn(&arguments)).expect(0, &format!("began without a node: {down}"));
}

#[test]
fn without_recovery_a_lost_connection_ends_the_run() {
    for command in ["-dcr", "compare --scenario latency --rounds 1"] {
        let mut setup = Restartable::start(|_| false);
        let loadgen = spawn(&format!("{command} --uri amqp://{} -z 0", setup.proxy));
        setup.kill_after(1, MethodId::BASIC_DELIVER);
        let finished = finish(loadgen);
        assert!(!finished.text.contains("reconnecting"));
        finished.expect(1, "the broker dropped the connection");
    }
}
