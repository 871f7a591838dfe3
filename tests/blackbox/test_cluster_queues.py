"""A client on any node can use any queue."""

from contextlib import closing

import pytest

from harness.cluster import Cluster
from support import QUORUM, dead_letter_to
from traffic import KIB, MIB, number_of, numbered, read_all, store
from wire import ChannelClosed, eventually

KINDS = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])


@pytest.fixture(scope="module")
def channels_of():
    with closing(Cluster()) as cluster:
        nodes = cluster.start().nodes
        yield lambda: [node.channel().confirm_select() for node in nodes]


@pytest.fixture
def channels(channels_of):
    """A channel to each node of a cluster that the tests share."""
    return channels_of()


@pytest.fixture
def queue(request):
    return request.node.name


@KINDS
def test_every_node_publishes_to_every_other(channels, queue, kind):
    channels[0].declare_queue(queue, kind)
    sizes = [8, KIB, 2 * MIB, *[100] * 100]
    for publisher in channels:
        for consumer in channels:
            store(publisher, queue, [numbered(number, size) for number, size in enumerate(sizes)])
            assert [number_of(message) for message in read_all(consumer, queue)] == list(range(len(sizes)))


@KINDS
def test_prefetch_requeue_purge_and_delete_work_from_afar(channels, queue, kind):
    a, b, c = channels
    a.declare_queue(queue, kind)
    store(b, queue, range(5))
    c.qos(2)
    tag = c.consume(queue)
    first, second = c.exactly(2)
    assert (b.ready(queue), b.consumers(queue)) == (3, 1)
    c.ack(first.tag)
    assert c.exactly(1)[0].text == "2"
    with pytest.raises(ChannelClosed, match="406"):
        b.connection.channel().delete_queue(queue, if_unused=True)
    c.cancel(tag)
    c.nack(second.tag)
    b.await_ready(queue, 3)
    c.close()
    b.await_ready(queue, 4)
    assert b.purge(queue) == 4
    store(a, queue, ["last"])
    assert b.delete_queue(queue) == 1
    with pytest.raises(ChannelClosed, match="404"):
        a.ready(queue)


@KINDS
def test_dead_letters_cross_nodes(channels, queue, kind):
    a, b, c = channels
    b.declare_queue(dead := f"{queue}.dead", kind)
    a.declare_queue(queue, kind | dead_letter_to(dead))
    store(c, queue, ["rejected"])
    c.reject(c.await_get(queue).tag, requeue=False)
    c.await_ready(dead, 1)
    store(c, queue, ["expired"], expiration="1")
    letters = c.collect(dead, 2)
    assert [(letter.text, letter.headers["x-first-death-reason"]) for letter in letters] == [
        ("rejected", "rejected"),
        ("expired", "expired"),
    ]


def test_direct_reply_to_crosses_nodes(channels, queue):
    a, client, server = channels
    a.declare_queue(queue)
    client.consume("amq.rabbitmq.reply-to", no_ack=True)
    client.publish("", queue, "ping", reply_to="amq.rabbitmq.reply-to")
    server.publish("", server.await_get(queue, no_ack=True).props.reply_to, "pong")
    assert client.delivery().text == "pong"


def test_delayed_exchange_serves_other_nodes(channels, queue):
    a, b, c = channels
    a.declare_exchange(queue, "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    b.declare_queue(queue)
    b.bind(queue, queue)
    c.publish(queue, "", "later", headers={"x-delay": 50})
    assert c.await_get(queue).text == "later"


@KINDS
def test_single_active_consumer_passes_to_another_node(channels, queue, kind):
    a, b, c = channels
    a.declare_queue(queue, kind | {"x-single-active-consumer": True})
    b.consume(queue)
    c.consume(queue)
    store(a, queue, ["one"])
    assert b.delivery().text == "one"
    c.assert_quiet()
    b.connection.drop()
    assert c.delivery().text == "one"
    eventually(lambda: a.consumers(queue), 1)
