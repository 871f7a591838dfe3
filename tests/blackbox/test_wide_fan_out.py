"""A publish to more queues than a shard reaches in one turn keeps every guarantee of an ordinary one."""

import pytest
from pika.spec import Basic, Queue

from support import QUORUM
from traffic import KIB, PERSISTENT, numbered, read_all
from wire import eventually, method_frame

WIDTH = 3000
QUEUES = [f"q{number:04}" for number in range(WIDTH)]
FIRST, LAST = QUEUES[0], QUEUES[-1]


def declare_wide(broker, queues=QUEUES):
    """Binds them all to amq.fanout. They are declared, and so reached, in the order of their names."""
    bindings = [{"source": "amq.fanout", "destination": queue, "destination_type": "queue"} for queue in queues]
    definitions = {"queues": [{"name": queue, "durable": True} for queue in queues], "bindings": bindings}
    broker.api.post("definitions/%2F", definitions)


def wide(channel, body, **properties):
    return channel.publish_frames("amq.fanout", "", body, **properties)


def send(channel, *parts):
    """Sends lists of frames, and methods, in one write."""
    lists = (part if isinstance(part, list) else [method_frame(channel.number, part)] for part in parts)
    channel.connection.send(b"".join(frame for frames in lists for frame in frames))


def depths(broker):
    return {queue["messages"] for queue in broker.api.get("queues", columns="name,messages") if queue["name"][0] == "q"}


def texts(channel, queue):
    return [message.text for message in read_all(channel, queue)]


@pytest.fixture
def broker(new_broker):
    broker = new_broker(shards=1).start()
    declare_wide(broker)
    return broker


def test_other_queues_are_served_meanwhile(ch):
    ch.declare_queue("other")
    ch.consume("other")
    ch.consume(LAST)
    send(ch, wide(ch, "wide"), ch.publish_frames("", "other", "narrow"))
    assert [message.text for message in ch.deliveries(2)] == ["narrow", "wide"]


def test_each_queue_gets_wide_and_narrow_publishes_in_their_order(broker, ch):
    watched = [FIRST, QUEUES[WIDTH // 2], LAST]
    parts = []
    for turn in range(3):
        parts += [wide(ch, f"wide{turn}"), *(ch.publish_frames("", queue, f"narrow{turn}") for queue in watched)]
    send(ch, *parts)
    assert all(ch.outcomes())
    for queue in watched:
        assert texts(ch, queue) == [f"{kind}{turn}" for turn in range(3) for kind in ("wide", "narrow")]
    eventually(lambda: depths(broker), {0, 3})


def test_get_purge_and_delete_come_after_the_publish_before_them(broker):
    ch = broker.channel()
    send(ch, wide(ch, "one"), Basic.Get(queue=LAST, no_ack=True))
    assert ch.take(Basic.GetOk, Basic.GetEmpty).text == "one"
    send(ch, wide(ch, "two"), Queue.Purge(queue=QUEUES[-2]))
    assert ch.take(Queue.PurgeOk).method.message_count == 2
    send(ch, wide(ch, "three"), Queue.Delete(queue=QUEUES[-3]))
    assert ch.take(Queue.DeleteOk).method.message_count == 3


def test_confirm_means_that_every_queue_has_it_on_disk(broker, ch):
    send(ch, wide(ch, "one", delivery_mode=PERSISTENT), wide(ch, "two", delivery_mode=PERSISTENT))
    assert all(ch.outcomes())
    broker.crash()
    assert depths(broker) == {2}
    assert texts(broker.channel(), LAST) == ["one", "two"]


def test_clean_stop_keeps_what_was_on_its_way(broker):
    ch = broker.channel()
    send(ch, wide(ch, "one", delivery_mode=PERSISTENT))
    ch.sync()
    assert depths(broker.restart()) == {1}


@pytest.mark.parametrize("full", [FIRST, LAST])
def test_refusal_by_any_queue_is_a_nack(broker, ch, full):
    definition = {"max-length": 1, "overflow": "reject-publish"}
    broker.api.put("policies/%2F/short", {"pattern": full, "definition": definition})
    send(ch, wide(ch, "one"), wide(ch, "two"))
    assert ch.outcomes() == [True, False]


def test_publisher_gets_all_its_credit_back(ch):
    for queue in QUEUES[::500]:
        ch.consume(queue, no_ack=True)
    send(ch, *(wide(ch, number) for number in range(12)))
    assert all(ch.outcomes())


def test_large_message_is_not_copied_for_each_queue_that_is_used_meanwhile(broker):
    ch = broker.channel()
    before = broker.peak_rss_bytes
    body = numbered(1, 100 * KIB)
    send(ch, wide(ch, body), *(ch.publish_frames("", queue, "") for queue in reversed(QUEUES)))
    assert [message.body for message in read_all(ch, QUEUES[1000])] == [body, b""]
    assert broker.peak_rss_bytes - before < len(body) * WIDTH / 10


def test_one_ack_for_all_deliveries_reaches_each_queue_before_what_follows_it(broker):
    ch = broker.channel()
    ch.send(*(Basic.Consume(queue=queue, consumer_tag=queue, nowait=True) for queue in QUEUES))
    send(ch, wide(ch, "one"))
    ch.wait(lambda: len(ch.inbox) == WIDTH, "the deliveries")
    # Had the close overtaken the ack, it would requeue the messages.
    send(ch, Basic.Ack(WIDTH - 1, multiple=True))
    ch.close()
    eventually(lambda: sum(queue["messages"] for queue in broker.api.get("queues", columns="messages")), 1)


def test_dead_letter_reaches_every_queue_once(broker, ch):
    ch.declare_queue("source", {"x-dead-letter-exchange": "amq.fanout", "x-message-ttl": 0})
    ch.put("source", ["one", "two"])
    eventually(lambda: depths(broker), {2})
    assert texts(ch, LAST) == ["one", "two"]


def test_confirm_waits_for_the_queues_on_other_nodes(cluster):
    a, b, _ = cluster.nodes
    queues = QUEUES[:1200]
    declare_wide(b, queues[::2])
    declare_wide(a, queues[1::2])
    ch = a.channel().confirm_select()
    ch.declare_queue("full", QUORUM | {"x-max-length": 1, "x-overflow": "reject-publish"})
    ch.bind("full", "amq.fanout")
    send(ch, *(wide(ch, number, delivery_mode=PERSISTENT) for number in range(10)))
    outcomes = ch.outcomes()
    assert outcomes[0] and not outcomes[-1]
    for queue in queues[:2] + queues[-2:]:
        assert texts(ch, queue) == [str(number) for number in range(10)]
