//! The options that come from PerfTest.

use std::sync::mpsc;

use lepus::message::Properties;
use lepus::protocols::amqp091::codec::{ContentHeader, Frame, Method, MethodId};
use serde_json::Value;

use crate::broker::Broker;
use crate::{number, proxy, run};

/// A run that passes, with what the broker sent to it.
struct Recorded {
    json: Value,
    commands: Vec<proxy::Command>,
}

fn record(broker: &Broker, arguments: &str) -> Recorded {
    let (sender, commands) = mpsc::channel();
    let proxy = proxy::start(broker.address, move |command| {
        let bytes = command.bytes.clone();
        sender.send(command).ok();
        bytes
    });
    Recorded {
        json: run(proxy, arguments).expect(0, ""),
        commands: commands.try_iter().collect(),
    }
}

struct Delivery<'a> {
    exchange: &'a str,
    key: String,
    header: ContentHeader<'a>,
}

impl Recorded {
    fn count(&self, id: MethodId) -> usize {
        self.commands
            .iter()
            .filter(|command| command.id == id)
            .count()
    }

    fn deliveries(&self) -> impl Iterator<Item = Delivery<'_>> {
        self.commands.iter().filter_map(|command| {
            let (method, used) = Frame::parse(&command.bytes, 0).unwrap()?;
            let Ok(Method::BasicDeliver {
                exchange,
                routing_key,
                ..
            }) = Method::parse(method.payload)
            else {
                return None;
            };
            let (header, _) = Frame::parse(&command.bytes[used..], 0).unwrap()?;
            Some(Delivery {
                exchange,
                key: String::from_utf8(routing_key.to_vec()).unwrap(),
                header: ContentHeader::parse(header.payload).unwrap(),
            })
        })
    }

    fn distinct_keys(&self) -> Vec<String> {
        let mut keys: Vec<_> = self.deliveries().map(|delivery| delivery.key).collect();
        keys.sort();
        keys.dedup();
        keys
    }
}

/// Empties the queue, and returns how many messages it had.
fn drain(broker: &Broker, queue: &str) -> Value {
    let arguments = format!("-u {queue} -x 0 -z 1");
    run(broker.address, &arguments).expect(0, "")["totals"]["received"].clone()
}

#[test]
fn each_channel_is_a_publisher_or_a_consumer_of_its_own() {
    let broker = Broker::start();
    let recorded = record(
        &broker,
        "-x 2 -X 3 -y 2 -Y 4 -C 50 -c 7 -q 5 -Q 3 -s 200000",
    );
    assert_eq!(recorded.json["totals"]["received"], 300);
    assert_eq!(recorded.count(MethodId::CONFIRM_SELECT_OK), 6);
    assert_eq!(recorded.count(MethodId::BASIC_CONSUME_OK), 8);
    assert_eq!(recorded.count(MethodId::BASIC_QOS_OK), 16);
    run(broker.address, "-X 3000").expect(1, "allows only 2047 channels");
}

#[test]
fn a_channel_at_its_count_gives_its_other_deliveries_back() {
    let broker = Broker::start();
    run(broker.address, "-u kept -y 0 -C 30 -c 30 -ad false").expect(0, "0 lost");
    run(broker.address, "-u kept -x 0 -Y 3 -D 10 -z 60").expect(0, "30 received");
}

#[test]
fn transactions_commit_at_their_size_and_at_the_end() {
    let broker = Broker::start();
    let publishing = record(&broker, "-x 2 -m 10 -C 25 --in-flight 3");
    assert_eq!(publishing.count(MethodId::TX_COMMIT_OK), 6);
    assert_eq!(publishing.json["confirm_latency"]["count"], 50);
    let consuming = record(&broker, "-u kept --keep-queues -n 10 -A 4 -q 10 -C 25");
    assert_eq!(consuming.count(MethodId::TX_COMMIT_OK), 3);
    assert_eq!(drain(&broker, "kept"), 0);
}

#[test]
fn nacked_messages_come_again_or_are_dead_lettered() {
    let broker = Broker::start();
    let json = run(broker.address, "-u back --keep-queues --nack -C 5 -D 100").expect(0, "0 lost");
    assert!(number(&json["totals"]["redelivered"]) >= 95.0, "{json}");
    assert_eq!(drain(&broker, "back"), 5);

    run(broker.address, "-u dead --keep-queues -C 1").expect(0, "0 lost");
    let dead_letters = "-qa x-dead-letter-exchange=,x-dead-letter-routing-key=dead";
    let arguments = format!("-u live --keep-queues {dead_letters} -na -re false -C 20");
    run(broker.address, &arguments).expect(0, "20 received; 0 lost");
    assert_eq!(drain(&broker, "dead"), 20);
}

#[test]
fn messages_that_the_broker_nacks_are_not_awaited() {
    let broker = Broker::start();
    let arguments = "-qa x-max-length=2,x-overflow=reject-publish -c 50 -q 1 -C 200 --priorities 3";
    let json = run(broker.address, arguments).expect(0, "refused");
    let totals = &json["totals"];
    assert_eq!(
        number(&totals["nacked"]) + number(&totals["received"]),
        200.0
    );
}

#[test]
fn slow_consumers_take_their_time() {
    let broker = Broker::start();
    for slowness in [
        "-L 10000 -q 1",
        "-R 100 -a",
        "-vl 10000:0.1 -vl 20000:0.1 -n 7",
    ] {
        let json =
            run(broker.address, &format!("{slowness} -C 40")).expect(0, "40 received; 0 lost");
        assert!(number(&json["latency"]["max_us"]) >= 390e3, "{json}");
    }
}

#[test]
fn a_slow_consumer_hurries_after_the_stop_so_that_all_is_accounted_for() {
    let broker = Broker::start();
    let arguments = "-a -L 60000000 --in-flight 12000 -s 24 --warmup 0 -z 1";
    let json = run(broker.address, arguments).expect(0, "0 lost");
    assert_eq!(json["totals"]["received"], json["totals"]["published"]);
}

#[test]
fn a_slow_consumer_with_no_publisher_leaves_the_rest_of_a_backlog() {
    let broker = Broker::start();
    run(broker.address, "-u kept -y 0 -C 100 -c 100 --keep-queues").expect(0, "0 lost");
    run(broker.address, "-u kept -x 0 -z 1 -L 600000000").expect(0, " 1 received");
    assert_eq!(drain(&broker, "kept"), 99);
}

#[test]
fn a_queue_counts_as_a_quorum_queue_only_if_it_is_one() {
    let broker = Broker::start();
    run(broker.address, "-u classic -C 1 --keep-queues").expect(0, "1 queue");
    run(broker.address, "-u classic -C 1 -qq").expect(1, "is not a quorum queue");
    let limited = "-u limited -C 1 --keep-queues -qa x-queue-type=quorum,x-max-length=9";
    run(broker.address, limited).expect(0, "1 quorum queue");
    run(broker.address, "-u limited -C 1 -qq").expect(0, "1 quorum queue");
    run(broker.address, "-C 1 -qq -qa x-queue-type=classic").expect(0, "1 queue");
}

#[test]
fn a_quorum_queue_keeps_the_messages_that_are_requeued_for_ever() {
    let broker = Broker::start();
    run(broker.address, "-qq --nack -C 1 -D 50 -q 1 -z 20").expect(0, "50 received; 0 lost");
}

#[test]
fn rates_and_sizes_follow_their_phases() {
    let broker = Broker::start();
    let rates = "-vr 100:0.1 -vr 0:0.2 -vr 300:0.1";
    let recorded = record(&broker, &format!("{rates} -vs 30:0.3 -vs 500:0.1 -C 50"));
    let sizes: Vec<_> = recorded
        .deliveries()
        .map(|one| one.header.body_bytes)
        .collect();
    assert_eq!(sizes, [&[30; 10][..], &[500; 30], &[30; 10]].concat());
    assert!(number(&recorded.json["seconds"]) >= 0.49);
}

#[test]
fn messages_carry_their_properties_and_headers() {
    let broker = Broker::start();
    let given = "correlationId=c,timestamp=1970-01-01T01:01:00+01:00,tenant=acme,deliveryMode=2";
    let recorded = record(
        &broker,
        &format!("-mp {given} -T text/plain --priorities 2 -C 2"),
    );
    let mut priorities = Vec::new();
    for delivery in recorded.deliveries() {
        let properties = Properties::parse(delivery.header.properties).unwrap();
        assert_eq!(properties.correlation_id, Some(&b"c"[..]));
        assert_eq!(properties.content_type, Some(&b"text/plain"[..]));
        assert_eq!(properties.timestamp, Some(60));
        assert_eq!(properties.delivery_mode, Some(2));
        let tenant = properties.headers.unwrap().get("tenant").unwrap();
        assert_eq!(tenant.as_str(), Some("acme"));
        priorities.extend(properties.priority);
    }
    priorities.sort();
    assert_eq!(priorities, [0, 1]);
}

#[test]
fn a_pattern_names_the_queues_and_their_keys() {
    let broker = Broker::start();
    let recorded = record(&broker, "-e orders -qp q-%02d.x -qpf 9 -qpt 10 -C 5");
    assert_eq!(recorded.distinct_keys(), ["q-09.x", "q-10.x"]);
    assert!(recorded.deliveries().all(|one| one.exchange == "orders"));
    assert_eq!(recorded.count(MethodId::EXCHANGE_DELETE_OK), 1);
    run(broker.address, "-k all --queues 3 -C 5").expect(0, "15 received; 0 lost");
}

#[test]
fn predeclared_exchanges_queues_and_bindings_are_used_and_left() {
    let broker = Broker::start();
    run(
        broker.address,
        "-e events -t topic -k a.# -u mine -C 1 --keep-queues",
    )
    .expect(0, "0 lost");
    run(broker.address, "-e events -u mine -C 1").expect(1, "only --predeclared");
    run(broker.address, "-p -e typo -y 0 -C 1").expect(1, "does not exist");
    let bound = "-p -e events -k a.b -u mine -sb -C 20";
    run(broker.address, bound).expect(0, "20 received; loss not checked");
    let unroutable = "-p -e events -k b -y 0 -C 3 -c 3 -f mandatory";
    run(broker.address, unroutable).expect(0, "returned 3 messages");
    let publishing = record(&broker, "-p -e events -k a.c -y 0 -C 7 -c 7");
    assert_eq!(publishing.count(MethodId::QUEUE_DECLARE_OK), 0);
    assert_eq!(drain(&broker, "mine"), 7);
}

#[test]
fn random_keys_come_from_a_cache_of_the_given_size() {
    let broker = Broker::start();
    let hashing = "-t x-consistent-hash -k 1 -K --queues 2 -C 200";
    assert_eq!(record(&broker, hashing).distinct_keys().len(), 200);
    let cached = record(&broker, "-t fanout -K -rkcs 3 -x 2 -C 200");
    assert_eq!(cached.distinct_keys().len(), 3);
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    let broker = Broker::start();
    for (arguments, text) in [
        ("-m 5 -c 5", "cannot be used with"),
        ("-a --nack", "cannot be used with"),
        ("-r 5 -vr 5:1", "cannot be used with"),
        ("-q 5 -n 6", "never commit"),
        ("-Q 5 -A 6", "never ack"),
        ("-vr 0:1", "above 0"),
        ("-vr 5", "VALUE:SECONDS"),
        ("-vs 8:1", "24 bytes"),
        ("-mp priority=300", "0 to 255"),
        ("-mp timestamp=noon", "a timestamp"),
        ("-qp q -qpf 1 -qpt 2", "%d"),
        ("-qp q%d -qpf 2 -qpt 1", "range"),
        ("-K", "reach no queue"),
        ("-e amq.default -k other -u mine", "default exchange"),
        ("-t fanin", "expected direct"),
        ("-x 300 -X 300", "65,535"),
        ("-cri 5-1", "ends before"),
        ("-C 1 --markdown -", "same file"),
        ("-C 1 --hdr-log -", "standard output"),
    ] {
        run(broker.address, arguments).expect(2, text);
    }
}
