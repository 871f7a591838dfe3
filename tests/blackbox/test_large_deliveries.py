"""Messages on their way to consumers take bounded memory, however many consumers there are."""

import select
from itertools import cycle

import pytest
from pika.spec import Basic

from traffic import KIB, MIB, PERSISTENT, number_of, numbered, store
from wire import DEADLINE, eventually

SMALL_NODE = "total_memory_available_override_value = 320MiB\n"
SIZE = 8 * MIB
COUNT = 24
# One copy for each consumer would take 192 MiB. The budget of such a node is 48 MiB.
ALLOWED_GROWTH = 112 * MIB
HERE = {"x-queue-leader-locator": "client-local"}


def declare_queues(channel, count=COUNT):
    return [channel.declare_queue(f"q{number}", HERE).queue for number in range(count)]


def start_readers(broker, queues, methods=(Basic.Consume,)):
    """Clients that ask for a message each, and read nothing until the test does."""
    readers = [broker.channel() for _ in queues]
    for reader, queue, method in zip(readers, queues, cycle(methods)):
        reader.send(method(queue=queue))
    return readers


def read_one_each(readers):
    """The numbers of the messages that the readers get, in whatever order the broker serves them."""
    waiting = {reader.connection.sock: reader for reader in readers}
    while waiting:
        readable, _, _ = select.select(list(waiting), [], [], DEADLINE)
        assert readable, f"{len(waiting)} readers got nothing"
        for sock in readable:
            waiting[sock].connection.pump(0)
            if waiting[sock].pending(Basic.Deliver, Basic.GetOk):
                del waiting[sock]
    return [number_of(reader.take(Basic.Deliver, Basic.GetOk)) for reader in readers]


@pytest.mark.parametrize("is_backlog", [False, True], ids=["live", "backlog"])
def test_fan_out_shares_one_copy(new_broker, is_backlog):
    broker = new_broker(SMALL_NODE, shards=1).start()
    ch = broker.channel().confirm_select()
    queues = declare_queues(ch)
    for queue in queues:
        ch.bind(queue, "amq.fanout")
    before = broker.peak_rss_bytes

    readers = [] if is_backlog else start_readers(broker, queues)
    ch.publish("amq.fanout", "", numbered(7, SIZE), delivery_mode=PERSISTENT)
    assert all(ch.outcomes())
    readers = readers or start_readers(broker, queues)
    # The last reader is served although none of the others has read anything.
    assert [number_of(reader.delivery()) for reader in reversed(readers)] == [7] * COUNT
    assert broker.peak_rss_bytes - before < ALLOWED_GROWTH


def test_consumers_and_gets_of_different_messages_wait_for_room(new_broker):
    broker = new_broker(SMALL_NODE, shards=1).start()
    ch = broker.channel().confirm_select()
    queues = declare_queues(ch)
    for number, queue in enumerate(queues):
        store(ch, queue, [numbered(number, SIZE)])
    before = broker.peak_rss_bytes

    readers = start_readers(broker, queues, (Basic.Consume, Basic.Get))
    ch.assert_quiet(1)
    assert read_one_each(readers) == list(range(COUNT))
    assert broker.peak_rss_bytes - before < ALLOWED_GROWTH


def test_consumers_on_another_node_are_bounded_on_both(new_cluster):
    cluster = new_cluster(shards=(1, 1, 1))
    for node in cluster.nodes:
        node.config += SMALL_NODE
    home, other, _ = cluster.start().nodes
    ch = home.channel().confirm_select()
    count = 2 * COUNT
    queues = declare_queues(ch, count)
    for number, queue in enumerate(queues):
        store(ch, queue, [numbered(number, SIZE)])
    before = {node: node.peak_rss_bytes for node in (home, other)}

    readers = start_readers(other, queues)
    ch.assert_quiet(2)
    assert read_one_each(readers) == list(range(count))
    for node, peak in before.items():
        assert node.peak_rss_bytes - peak < 2 * ALLOWED_GROWTH, node.name


def test_stalled_consumers_make_way_for_one_that_reads(new_broker):
    broker = new_broker(SMALL_NODE, shards=1).start()
    ch = broker.channel().confirm_select()
    *stalled_queues, wanted = declare_queues(ch, 5)
    for number, queue in enumerate([*stalled_queues, wanted]):
        store(ch, queue, [numbered(number, 15 * MIB)])
    for queue in stalled_queues:
        broker.channel().consume(queue, no_ack=True)
        ch.await_ready(queue, 0)

    ch.consume(wanted)
    assert number_of(ch.delivery()) == len(stalled_queues)
    assert "stopped reading large messages" in broker.log
    # What the first of them was being sent is not lost, although it would never have been acknowledged.
    ch.await_ready(stalled_queues[0], 1)


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
def test_small_messages_for_many_stalled_consumers_stay_in_their_queue(new_broker, new_cluster, is_remote):
    if is_remote:
        cluster = new_cluster(shards=(1, 1, 1))
        for node in cluster.nodes:
            node.config += SMALL_NODE
        home, broker, _ = cluster.start().nodes
    else:
        home = broker = new_broker(SMALL_NODE, shards=1).start()
    ch = home.channel().confirm_select()
    [queue] = declare_queues(ch, 1)
    ch.put(queue, [numbered(number, 8 * KIB) for number in range(6000)])
    assert all(ch.outcomes())

    # A full window for each would take 100 MiB, which is twice what the queue holds.
    stalled = broker.channel()
    stalled.send(*(Basic.Consume(queue=queue, nowait=True) for _ in range(200)))
    eventually(lambda: ch.consumers(queue), 200)
    ch.assert_quiet(0.5)
    assert ch.ready(queue) > 2000
    assert sorted(number_of(message) for message in stalled.deliveries(6000)) == list(range(6000))
