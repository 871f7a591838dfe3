"""Publishes and consumes tens of millions of messages of any shape, by sending prepared frames and parsing none."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pika.spec import Basic, BasicProperties

import wire
from harness.broker import Broker

PATTERN_MESSAGES = 50_000
CONSUMER_TAG = "bulk-consumer"


@dataclass(frozen=True)
class Shape:
    """A queue's arguments, and the values from which each of its messages draws at random."""

    sizes: Sequence[int] = (16,)
    priorities: Sequence[int | None] = (None,)
    ttls_ms: Sequence[int | None] = (None,)
    is_persistent: bool = True
    arguments: dict[str, Any] = field(default_factory=dict)


def publish_frames(channel: int, queue: str, shape: Shape, chance: random.Random) -> bytes:
    size, ttl = chance.choice(shape.sizes), chance.choice(shape.ttls_ms)
    properties = BasicProperties(
        delivery_mode=2 if shape.is_persistent else 1,
        priority=chance.choice(shape.priorities),
        expiration=None if ttl is None else str(ttl),
    )
    method = wire.method_frame(channel, Basic.Publish(routing_key=queue))
    header = wire.header_frame(channel, size, b"".join(properties.encode()))
    return bytes(method + header + wire.frame(wire.BODY, channel, bytes(size)))


def fill(broker: Broker, queues: Sequence[str], shape: Shape, count: int) -> None:
    """Publishes `count` messages, each to the next of the queues, and waits until all are stored."""
    channel, chance = broker.channel(), random.Random(1)
    for queue in queues:
        channel.declare_queue(queue, shape.arguments)
    pattern = [
        publish_frames(channel.number, queues[number % len(queues)], shape, chance)
        for number in range(min(count, PATTERN_MESSAGES))
    ]
    repeats, rest = divmod(count - 1, len(pattern))
    whole = b"".join(pattern)
    for _ in range(repeats):
        channel.connection.send(whole)
    channel.connection.send(b"".join(pattern[:rest]))
    # A log syncs in order, so the confirm of the last message stands for all.
    channel.confirm_select()
    channel.connection.send(pattern[rest])
    channel.published += 1
    assert channel.outcomes() == [True]


def consume(broker: Broker, queue: str, count: int, *, acks: bool) -> None:
    """Takes at least `count` deliveries, and disconnects. Without `acks` it holds them all until then."""
    channel = broker.channel()
    channel.call(Basic.Qos(prefetch_count=5000 if acks else 0))
    channel.send(Basic.Consume(queue=queue, consumer_tag=CONSUMER_TAG, nowait=True))
    sock, marker = channel.connection.sock, CONSUMER_TAG.encode()
    sock.settimeout(wire.DEADLINE)
    seen, data = 0, b""
    while seen < count:
        received = sock.recv(1 << 20)
        assert received, "the broker closed the connection"
        # A marker may be split between two reads.
        data = data[1 - len(marker) :] + received
        new = data.count(marker)
        seen += new
        if acks and new:
            sock.sendall(wire.method_frame(channel.number, Basic.Ack(delivery_tag=seen, multiple=True)))
    channel.connection.drop()
