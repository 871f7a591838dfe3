"""What RabbitMQ 4.2 accepts or does, however odd. Each expectation was first seen on RabbitMQ."""

import json
import time

import pytest
from pika.spec import Queue

from harness.api import fetch
from harness.patience import wait_for
from support import QUORUM, channel_error, dead_letter_to
from traffic import read_all, store

RELAXED = "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration = true\n"


def bodies(messages):
    return b"".join(message.body for message in messages)


@pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])
def test_argument_that_rabbitmq_does_not_check_has_no_effect_and_may_differ(ch, kind):
    odd = {
        "x-consumer-timeout": "soon",
        "x-delayed-retry-type": "all",
        "x-delayed-retry-min": -1,
        "x-quorum-target-group-size": 5,
        "x-stream-filter-size-bytes": 32,
    }
    ch.declare_queue("q", kind | odd)
    ch.declare_queue("q", kind)
    store(ch, "q", "a")
    ch.consume("q", arguments={"x-consumer-timeout": "never"})
    ch.reject(ch.delivery().tag, requeue=True)
    assert ch.delivery().redelivered
    with channel_error(406, Queue.Declare):
        ch.declare_queue("q", kind | {"x-message-ttl": 1})


def test_relaxed_checks_let_an_old_client_declare_a_quorum_queue_as_classic(new_broker):
    broker = new_broker(RELAXED).start()
    channel = broker.channel()
    channel.declare_queue("q", QUORUM | {"x-max-length": 5})
    channel.declare_queue("q", {"x-max-length": 5, "x-queue-mode": "lazy"}, durable=False)
    broker.api.put("queues/%2F/q", {"arguments": {"x-queue-type": "classic", "x-max-length": 5}})
    assert broker.api.get("queues/%2F/q")["type"] == "quorum"
    with channel_error(406, Queue.Declare):
        channel.declare_queue("q", {"x-max-length": 6})


@pytest.mark.parametrize(("kind", "redelivered", "dead"), [({}, b"cd", b"ab"), (QUORUM, b"ab", b"")])
def test_requeue_into_a_full_queue_drops_first_only_if_it_is_classic(ch, kind, redelivered, dead):
    ch.declare_queue("dead")
    ch.declare_queue("q", kind | dead_letter_to("dead") | {"x-max-length": 2})
    ch.qos(2)
    ch.consume("q")
    store(ch, "q", "ab")
    held = ch.deliveries(2)
    store(ch, "q", "cd")
    ch.nack(held[-1].tag, multiple=True, requeue=True)
    assert bodies(ch.deliveries(2)) == redelivered
    wait_for(lambda: ch.ready("dead") == len(dead), "the dead letters")
    assert bodies(read_all(ch.connection.channel(), "dead")) == dead


def test_consumer_without_acks_waits_while_the_channels_prefetch_is_used_up(broker, ch):
    for queue in ("acked", "unacked"):
        ch.declare_queue(queue)
        store(ch, queue, "abc"[: 1 if queue == "acked" else 3])
    channel = broker.channel()
    channel.qos(1, True)
    channel.consume("acked")
    held = channel.delivery()
    channel.consume("unacked", no_ack=True)
    assert channel.ready("unacked") == 3
    channel.ack(held.tag)
    assert bodies(channel.deliveries(3)) == b"abc"


@pytest.mark.parametrize("overwrites", [True, False])
def test_interceptors_stamp_the_time_and_the_node(new_broker, overwrites):
    keys = ("set_header_timestamp", "set_header_routing_node")
    config = "".join(f"message_interceptors.incoming.{key}.overwrite = {str(overwrites).lower()}\n" for key in keys)
    broker = new_broker(config).start()
    channel = broker.channel().confirm_select()
    channel.declare_queue("q")
    before = int(time.time())
    store(channel, "q", "a")
    broker.api.post(
        "exchanges/%2F/amq.default/publish",
        {"routing_key": "q", "payload": "b", "payload_encoding": "string", "properties": {}},
    )
    store(channel, "q", "c", timestamp=1, headers={"x-routed-by": "forged"})

    *plain, own = read_all(channel, "q")
    node = broker.api.get("overview")["node"]
    for message in plain:
        assert message.headers["timestamp_in_ms"] // 1000 == message.props.timestamp >= before
        assert message.headers["x-routed-by"] == node
    assert (own.props.timestamp >= before, own.headers["x-routed-by"] == node) == (overwrites, overwrites)


def test_policy_and_permission_take_pcre_syntax_and_keys_for_streams(broker, ch, reboot):
    ch.declare_queue("a-b.c")
    broker.api.put("policies/%2F/low", {"pattern": r"^[\w-.]+$", "definition": {"message-ttl": 10**15}})
    broker.api.put("policies/%2F/high", {"pattern": ".*", "priority": 1.5, "definition": {"max-age": "1D"}})
    broker.api.add_user("clerk", configure=r"^\Qa.b\E$")
    reboot(broker)
    assert broker.api.get("queues/%2F/a-b.c")["policy"] == "low"
    channel = broker.channel("clerk", "clerk-pw")
    channel.declare_queue("a.b")
    with channel_error(403, Queue.Declare):
        channel.declare_queue("axb")


def test_import_reports_every_fault_and_skips_them_on_request(broker, tmp_path):
    definitions = {
        "exchanges": [{"name": "x", "vhost": "/", "type": "x-unheard-of"}],
        "queues": [{"name": "good", "vhost": "/"}, {"name": "bad", "vhost": "/", "durable": "perhaps"}],
        "bindings": [{"source": "x", "vhost": "/", "destination": "good", "destination_type": "queue"}],
    }
    (file := tmp_path / "definitions.json").write_text(json.dumps(definitions))
    refused = broker.ctl("import_definitions", file)
    assert (refused.returncode, refused.stderr.count("Fault: ")) == (65, 3)
    assert broker.api.get("queues") == []

    skipped = broker.ctl("import_definitions", "--skip-faults", file)
    assert (skipped.returncode, skipped.stderr.count("Warning: skipped")) == (0, 3)
    assert [queue["name"] for queue in broker.api.get("queues")] == ["good"]


def test_export_with_more_queues_than_its_limit_is_imported_with_the_limit(broker, ch, new_broker):
    for queue in "abc":
        ch.declare_queue(queue)
    broker.api.put("vhost-limits/%2F/max-queues", {"value": 1})
    export = broker.api.get("definitions")
    ch.delete_queue("c")
    for target in (broker, new_broker().start()):
        target.api.post("definitions", export)
        assert len(target.api.get("queues")) == 3
        assert target.api.get("vhost-limits")[0]["value"] == {"max-queues": 1}
        assert target.api.post("definitions?dry_run=true", export)["changes"] == []


def test_odd_entries_of_a_file_are_read_as_rabbitmq_reads_them(broker):
    text = """{
      "users": [{"name": "old", "password": "pw", "administrator": true}],
      "vhosts": [{"name": "v", "tracing": true, "description": 1, "default_queue_type": "zz"}],
      "queues": [
        {"name": "first", "name": "last", "vhost": "v", "durable": 1, "type": "zz", "arguments": [{}]},
        {"name": "amq.mine", "vhost": "v"},
        {"name": "transient", "vhost": "v", "durable": false, "arguments": {"x-queue-type": "quorum"}}
      ]
    }"""
    assert len(broker.api.call("POST", "definitions", data=text)["warnings"]) == 3
    assert [(queue["name"], queue["durable"]) for queue in broker.api.get("queues")] == [("first", True)]
    assert broker.api.get("users/old")["tags"] == ["administrator"]


def test_head_timestamp_follows_the_head_in_lists_and_metrics(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", "a", timestamp=111)
    store(ch, "q", "b")
    assert broker.api.get("queues")[0]["head_message_timestamp"] == 111
    page = fetch("GET", f"{broker.prometheus_url}/metrics/per-object").text
    assert 'rabbitmq_queue_head_message_timestamp{vhost="/",queue="q"} 111' in page
    ch.ack(ch.await_get("q").tag)
    assert broker.api.get("queues")[0]["head_message_timestamp"] is None


def test_samples_show_the_counts_as_they_were(new_broker):
    broker = new_broker("collect_statistics_interval = 200\n").start()
    channel = broker.channel().confirm_select()
    channel.declare_queue("q")
    ranges = {"lengths_age": 60, "lengths_incr": 1, "msg_rates_age": 60, "msg_rates_incr": 1}

    def depths():
        return [each["sample"] for each in broker.api.get("queues/%2F/q", **ranges)["messages_details"]["samples"]]

    wait_for(lambda: len(depths()) > 1, "a second of history")
    store(channel, "q", "abc")
    wait_for(lambda: depths()[:2] == [3, 3], "another second")
    assert depths()[-1] == 0
    for path in ("queues/%2F/q", "vhosts/%2F", "overview"):
        details = broker.api.get(path, **ranges)["message_stats"]["publish_details"]
        newest, *_, oldest = details["samples"]
        assert details["avg_rate"] == pytest.approx(3000 / (newest["timestamp"] - oldest["timestamp"]), abs=0.1)
    assert broker.api.send("GET", "overview", params={"lengths_age": 600, "lengths_incr": 1}).status_code == 400


def test_api_counts_persistent_messages_and_a_vhosts_bytes(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", [b"x" * 1000] * 2)
    ch.put("q", [b"y" * 1000])
    assert all(ch.outcomes())
    queue = broker.api.get("queues/%2F/q")
    assert (queue["messages"], queue["messages_persistent"], queue["message_bytes_persistent"]) == (3, 2, 2000)
    ch.connection.close()
    wait_for(lambda: 3000 < broker.api.get("vhosts/%2F")["recv_oct"] < 6000, "the connection's bytes")
