"""A burst of frames in one write has the same result as those frames one at a time, although the broker takes like
ones together."""

import pytest
from pika.spec import Basic

from support import channel_error, letters, numbers
from traffic import PERSISTENT, read_all

AN_HOUR = 3_600_000


def send_burst(channel, exchange, publishes):
    """Each publish is a body and its properties. All have the routing key `key`."""
    frames = [part for body, options in publishes for part in channel.publish_frames(exchange, "key", body, **options)]
    channel.connection.send(b"".join(frames))
    assert all(channel.outcomes())


@pytest.mark.parametrize("first_exchange", ["by-header", "in-front"])
def test_messages_with_one_key_are_each_routed_by_their_own_headers(ch, first_exchange):
    ch.declare_exchange("by-header", "headers")
    ch.declare_exchange("in-front", "fanout")
    ch.bind_exchange("by-header", "in-front")
    for queue in "xy":
        ch.declare_queue(queue)
        ch.bind(queue, "by-header", arguments={"to": queue})
    targets = zip("abcd", "xyxz", strict=True)
    send_burst(ch, first_exchange, [(body, {"headers": {"to": to}}) for body, to in targets])
    assert [letters(read_all(ch, queue)) for queue in "xy"] == ["ac", "b"]


def test_copy_goes_only_with_the_message_that_asks_for_it(ch):
    for queue in ("key", "copies"):
        ch.declare_queue(queue)
    copied = [{"headers": {header: ["copies"]}} for header in ("CC", "BCC")]
    send_burst(ch, "", zip("abcde", [{}, copied[0], {}, copied[1], {}], strict=True))
    assert [letters(read_all(ch, queue)) for queue in ("key", "copies")] == ["abcde", "bd"]


def test_only_the_message_with_a_delay_is_delayed(ch):
    ch.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "direct"})
    ch.declare_queue("q")
    ch.bind("q", "later", "key")
    send_burst(ch, "later", [("a", {}), ("b", {"headers": {"x-delay": AN_HOUR}}), ("c", {})])
    assert letters(read_all(ch, "q")) == "ac"


def test_full_queue_nacks_just_the_messages_that_it_refuses_and_the_other_queue_keeps_all(ch):
    ch.declare_exchange("both", "fanout")
    ch.declare_queue("short", {"x-max-length-bytes": 4, "x-overflow": "reject-publish"})
    ch.declare_queue("long")
    for queue in ("short", "long"):
        ch.bind(queue, "both")
    bodies = ["a", "bbbb", "c", "ddd", "ee", "f"]
    frames = [part for body in bodies for part in ch.publish_frames("both", "", body, delivery_mode=PERSISTENT)]
    ch.connection.send(b"".join(frames))
    assert ch.outcomes() == [True, False, True, False, True, False]
    assert [message.text for message in read_all(ch, "short")] == ["a", "c", "ee"]
    assert [message.text for message in read_all(ch, "long")] == bodies


def test_consumers_take_turns_and_keep_to_their_prefetch_within_a_burst(ch):
    ch.declare_queue("q")
    tags = []
    for prefetch in (2, 5):
        ch.qos(prefetch)
        tags.append(ch.consume("q"))
    ch.put("q", range(10))
    deliveries = ch.exactly(7)
    shares = [numbers(each for each in deliveries if each.method.consumer_tag == tag) for tag in tags]
    assert shares == [[0, 2], [1, 3, 4, 5, 6]]


def test_acks_before_an_unknown_tag_count_and_those_after_it_do_not(broker, ch):
    ch.declare_queue("q")
    ch.put("q", "abcde")
    ch.consume("q")
    ch.exactly(5)
    ch.ack(3)
    ch.sync()
    with channel_error(406, Basic.Ack, "unknown delivery tag 3"):
        ch.send(*(Basic.Ack(tag) for tag in range(1, 6)))
        ch.await_close()
    other = broker.channel()
    other.await_ready("q", 2)
    assert letters(read_all(other, "q")) == "de"
