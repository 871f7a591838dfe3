"""Promises that one channel must keep although its queues are on different shards."""

import pytest
from pika.spec import Basic, Queue

from support import channel_error, letters, numbers
from traffic import PERSISTENT, declare_spread, read_all


@pytest.fixture
def broker(new_broker):
    return new_broker(shards=4).start()


def consume_all(ch, shared_prefetch, depth):
    """One consumer on each of four queues that hold `depth` messages each."""
    queues = declare_spread(ch, 4)
    ch.qos(shared_prefetch, shared=True)
    for queue in queues:
        ch.put(queue, range(depth))
        ch.consume(queue, tag=queue)
    return queues


def test_channel_prefetch_bounds_all_its_consumers_together(ch):
    consume_all(ch, 3, depth=10)
    held = ch.exactly(3)
    ch.ack(held[0].tag)
    ch.reject(held[1].tag, requeue=False)
    ch.exactly(2)


def test_channel_prefetch_of_one_starves_no_queue(ch):
    queues = consume_all(ch, 1, depth=25)
    seen = []
    for _ in range(100):
        seen.append(ch.delivery())
        assert not ch.inbox
        ch.ack(seen[-1].tag)
    assert {message.method.consumer_tag for message in seen[:40]} == set(queues)
    for queue in queues:
        assert numbers(message for message in seen if message.method.consumer_tag == queue) == list(range(25))


def test_idle_queues_keep_none_of_the_channels_prefetch(ch):
    for queue in consume_all(ch, 5, depth=0):
        ch.put(queue, range(6))
        ch.ack(ch.exactly(5)[-1].tag, multiple=True)
        ch.ack(ch.delivery().tag)


def test_channel_prefetch_may_change_while_consuming(ch):
    consume_all(ch, 2, depth=5)
    ch.exactly(2)
    ch.qos(6, shared=True)
    ch.exactly(4)
    ch.qos(1, shared=True)
    ch.ack(5, multiple=True)
    ch.assert_quiet()
    ch.ack(6)
    ch.exactly(1)
    ch.qos(0, shared=True)
    ch.exactly(13)


def test_channel_and_consumer_prefetch_both_apply(ch):
    queues = declare_spread(ch, 4)
    ch.qos(2)
    ch.qos(5, shared=True)
    for queue, delivered in zip(queues, (2, 2, 1, 0), strict=True):
        ch.put(queue, range(5))
        ch.consume(queue)
        ch.exactly(delivered)


def test_deleted_queue_gives_its_share_of_the_prefetch_back(broker, ch):
    queues = consume_all(ch, 2, depth=0)
    ch.put(queues[0], "abc")
    ch.exactly(2)
    broker.channel().delete_queue(queues[0])
    ch.take(Basic.Cancel)
    ch.ack(2, multiple=True)
    ch.put(queues[1], "def")
    assert letters(ch.exactly(2)) == "de"


def test_each_publishers_order_holds_in_every_queue(broker, ch):
    queues = declare_spread(ch, 4)
    for queue in queues:
        ch.bind(queue, "amq.fanout")
    publishers = [broker.channel().confirm_select() for _ in range(4)]
    for number in range(200):
        for name, publisher in enumerate(publishers):
            publisher.publish("amq.fanout", str(name), number, delivery_mode=PERSISTENT if number % 3 else 1)
    assert all(all(publisher.outcomes()) for publisher in publishers)
    for queue in queues:
        messages = read_all(ch, queue)
        for name in "0123":
            assert numbers(m for m in messages if m.method.routing_key == name) == list(range(200))


def test_one_refusing_queue_turns_the_confirm_into_a_nack(ch):
    ch.declare_queue("full", {"x-max-length": 1, "x-overflow": "reject-publish"})
    queues = declare_spread(ch, 3)
    for queue in ("full", *queues):
        ch.bind(queue, "amq.fanout")
    for body in "ab":
        ch.publish("amq.fanout", "", body, delivery_mode=PERSISTENT)
    assert ch.outcomes() == [True, False]
    assert [letters(ch.drain(queue)) for queue in ("full", *queues)] == ["a", "ab", "ab", "ab"]


def test_close_ok_follows_requeues_and_the_end_of_exclusive_queues(broker, ch):
    queues = declare_spread(ch, 4)
    for queue in queues:
        ch.put(queue, "a")
        assert ch.ready(queue) == 1
    for _ in range(8):
        leaving = broker.channel()
        leaving.declare_queue("mine", exclusive=True)
        assert all([leaving.get(queue) for queue in queues])
        leaving.connection.close()
        assert [ch.ready(queue) for queue in queues] == [1] * 4
        with channel_error(404, Queue.Declare):
            ch.connection.channel().ready("mine")


def test_every_shard_sees_a_declare_once_it_is_answered(broker, ch):
    publishers = [broker.channel().confirm_select() for _ in range(4)]
    for number in range(25):
        queue = ch.declare_queue(f"q{number}", durable=False).queue
        ch.bind(queue, "amq.direct", queue)
        for publisher in publishers:
            publisher.publish("amq.direct", queue)
        assert all(all(publisher.outcomes()) for publisher in publishers)
        assert ch.delete_queue(queue) == 4


def test_late_ack_does_not_touch_a_new_queue_of_the_same_name(broker, ch):
    other = broker.channel()
    ch.declare_queue("q")
    ch.put("q", "old")
    stale = ch.get("q")
    other.delete_queue("q")
    other.declare_queue("q")
    other.put("q", "n")
    fresh = other.get("q")
    ch.ack(stale.tag)
    ch.sync()
    other.reject(fresh.tag)
    assert letters(other.collect("q", 1)) == "n"
