"""A queue changes its type under its name, while clients go on, and whatever crashes."""

import random
import threading
import time
from contextlib import suppress

import pytest
import requests

from harness.patience import wait_for
from steady import SteadyPublisher
from support import QUORUM
from traffic import KIB, number_of, numbered, read_all, store
from workload import leader

DIRECTIONS = pytest.mark.parametrize(
    ("arguments", "kind"), [({}, "quorum"), (QUORUM, "classic")], ids=["to_quorum", "to_classic"]
)


@pytest.fixture(params=["lone", "cluster"])
def nodes(request):
    if request.param == "lone":
        return [request.getfixturevalue("broker")] * 3
    return request.getfixturevalue("cluster").nodes


def convert(node, kind):
    assert node.api.post("queues/%2F/q/convert", {"type": kind})["type"] == kind


def numbers(node):
    return [number_of(message) for message in read_all(node.channel(), "q")]


@DIRECTIONS
def test_it_keeps_messages_order_and_bindings_while_a_publisher_goes_on(nodes, arguments, kind):
    ch = nodes[0].channel().confirm_select()
    ch.declare_queue("q", arguments)
    ch.bind("q", "amq.direct", "key")
    with SteadyPublisher(nodes[1], "amq.direct", "key") as publisher:
        for each in (kind, arguments.get("x-queue-type", "classic"), kind):
            convert(nodes[2], each)
            publisher.advance()
    assert not publisher.nacked and "lost its majority" not in nodes[0].log
    ch.declare_queue("q", arguments)
    ch.declare_queue("q", {"x-queue-type": kind})
    assert numbers(nodes[2]) == list(range(publisher.sent))


@DIRECTIONS
def test_a_consumer_stays_and_its_acks_count(nodes, arguments, kind):
    ch = nodes[0].channel().confirm_select()
    ch.declare_queue("q", arguments)
    store(ch, "q", "abc")
    consumer = nodes[1].channel()
    consumer.qos(1)
    consumer.consume("q")
    message = consumer.delivery()
    convert(nodes[2], kind)
    while message.body != b"c":
        consumer.ack(message.tag)
        message = consumer.delivery()
    consumer.ack(message.tag)
    wait_for(lambda: nodes[0].api.get("queues/%2F/q")["messages"] == 0, "the queue to empty")


def test_transient_messages_become_safe(broker, ch):
    ch.declare_queue("q")
    ch.put("q", (numbered(number, KIB) for number in range(5000)))
    ch.outcomes()
    convert(broker, "quorum")
    assert numbers(broker.crash()) == list(range(5000))
    assert broker.api.get("queues/%2F/q")["type"] == "quorum"
    broker.channel().declare_queue("q")


def test_once_it_has_answered_the_old_home_may_be_lost(cluster):
    ch = cluster.nodes[0].channel().confirm_select()
    ch.declare_queue("q")
    ch.put("q", (numbered(number, KIB) for number in range(5000)))
    ch.outcomes()
    home = cluster.named(cluster.nodes[0].api.get("queues/%2F/q")["node"])
    other = cluster.others(home)[0]
    convert(other, "quorum")
    home.kill()
    wait_for(lambda: leader(other, "q") != home.name, "another leader")
    assert numbers(other) == list(range(5000))


@DIRECTIONS
def test_a_crash_at_any_step_loses_nothing(nodes, arguments, kind):
    nodes[0].channel().declare_queue("q", arguments)
    chance, confirmed, sent = random.Random(1), set(), 0

    def ask(kind):
        with suppress(requests.ConnectionError):
            nodes[2].api.send("POST", "queues/%2F/q/convert", {"type": kind})

    for _ in range(4):
        with SteadyPublisher(nodes[1], "", "q", sent) as publisher:
            asker = threading.Thread(target=ask, args=[kind])
            asker.start()
            time.sleep(chance.choice([0.005, 0.02, 0.05, 0.15]))
            for node in set(nodes):
                node.kill()
            asker.join()
        confirmed, sent = confirmed | publisher.confirmed, publisher.sent
        for node in set(nodes):
            node.launch()
        for node in set(nodes):
            node.await_start()
        wait_for(lambda: nodes[2].api.send("POST", "queues/%2F/q/convert", {"type": kind}).ok, "the conversion")  # noqa: B023
        kind = "classic" if kind == "quorum" else "quorum"
    kept = numbers(nodes[0])
    assert kept == sorted(set(kept)) and confirmed <= set(kept)


@pytest.mark.parametrize(
    ("flags", "kind", "reason"),
    [
        ({"durable": False}, "quorum", "durable"),
        ({"auto_delete": True}, "quorum", "auto"),
        ({}, "stream", "classic or"),
    ],
)
def test_what_cannot_be_converted_is_refused_and_left_alone(broker, ch, flags, kind, reason):
    ch.declare_queue("q", **flags)
    store(ch, "q", "a")
    reply = broker.api.send("POST", "queues/%2F/q/convert", {"type": kind})
    assert reply.status_code == 400 and reason in reply.json()["reason"]
    assert broker.api.get("queues/%2F/q")["type"] == "classic" and ch.ready("q") == 1


def test_it_is_refused_if_a_policy_for_the_new_type_would_drop_messages(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", "abcdef")
    broker.api.put("policies/%2F/cap", {"pattern": "q", "apply-to": "quorum_queues", "definition": {"max-length": 2}})
    reply = broker.api.send("POST", "queues/%2F/q/convert", {"type": "quorum"})
    assert reply.status_code == 400 and "drops 4 messages" in reply.json()["reason"]
    assert ch.ready("q") == 6


def test_a_cluster_refuses_while_unacked_messages_would_overflow_or_the_node_is_down(cluster):
    ch = cluster.nodes[0].channel().confirm_select()
    ch.declare_queue("q", {"x-max-length": 2})
    store(ch, "q", "ab")
    ch.get("q")
    store(ch, "q", "c")
    home = cluster.named(cluster.nodes[0].api.get("queues/%2F/q")["node"])
    other = cluster.others(home)[0]
    wait_for(lambda: other.api.get("queues/%2F/q")["messages"] == 3, "the counts")
    assert "1 unacked message" in other.api.send("POST", "queues/%2F/q/convert", {"type": "quorum"}).json()["reason"]
    other.api.put("policies/%2F/p", {"pattern": "q", "definition": {"overflow": "reject-publish"}})
    home.kill()
    assert not other.api.send("POST", "queues/%2F/q/convert", {"type": "quorum"}).ok
    assert other.api.get("queues/%2F/q")["type"] == "classic"


def test_a_client_with_a_shared_prefetch_can_still_consume(nodes):
    ch = nodes[0].channel().confirm_select()
    ch.declare_queue("q")
    store(ch, "q", "abc")
    convert(nodes[2], "quorum")
    consumer = nodes[1].channel()
    consumer.qos(2, shared=True)
    consumer.consume("q")
    first, _ = consumer.exactly(2)
    consumer.ack(first.tag)
    assert consumer.delivery().body == b"c"
