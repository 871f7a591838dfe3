"""What the tests of deduplication and of order per key share."""

import pytest

from support import QUORUM

DEDUPLICATED = {"x-message-deduplication": True}
REMEMBERING = DEDUPLICATED | {"x-cache-ttl": 600_000}
ORDERED = {"x-order-by-header": "account"}

each_type = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])


def pay(channel, queue, *bodies, exchange="", **properties):
    """Publishes persistent messages, and returns whether each was acked.

    A body such as "a1'" has the account "a" and the key "a1": primes only tell attempts apart.
    """
    properties = {"delivery_mode": 2} | properties
    frames = []
    for body in bodies:
        headers = {"account": body[0], "x-deduplication-header": body.rstrip("'")}
        frames += channel.publish_frames(exchange, queue, body, headers=headers, **properties)
    channel.connection.send(b"".join(frames))
    return channel.outcomes()[-len(bodies) :]


def texts(messages):
    return [message.text for message in messages]


def work_off(channel, queue):
    """Gets and acks until the queue is empty, and returns the bodies."""
    bodies = []
    while message := channel.get(queue):
        bodies.append(message.text)
        channel.ack(message.tag)
    return bodies
