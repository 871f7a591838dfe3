"""What many black-box tests send, and how they read it back."""

import select
import time
import uuid
from contextlib import suppress

import pytest
from pika import spec
from pika.spec import Basic

from support import dead_letter_to
from wire import ConnectionClosed, Disconnected

KIB, MIB = 1 << 10, 1 << 20
PERSISTENT = 2


def store(channel, queue, bodies, **properties):
    """Publishes persistent messages on a channel in confirm mode, and waits until all are confirmed."""
    channel.put(queue, bodies, delivery_mode=PERSISTENT, **properties)
    assert all(channel.outcomes())


def declare_spread(channel, count, arguments=None):
    """Declares durable queues. Each goes to the shard with the fewest, so a run of them covers the shards."""
    return [channel.declare_queue(f"q{number}", arguments).queue for number in range(count)]


def declare_with_dead_letters(channel, arguments=None):
    """Declares `work`, and on another shard `dead`, which takes its dead letters."""
    channel.declare_queue("work", dead_letter_to("dead") | (arguments or {}))
    channel.declare_queue("dead")


def read_all(channel, queue):
    """Removes and returns what is ready in a queue that nobody else is using. Quicker than a get for each."""
    count = channel.ready(queue)
    tag = channel.consume(queue, no_ack=True)
    messages = channel.deliveries(count)
    channel.cancel(tag)
    assert not channel.pending(Basic.Deliver), f"{queue} held more than the {count} that it counted"
    return messages


def numbered(number, size_bytes):
    """A body that every byte of can be checked from its number."""
    return (b"%07d;" % number * (size_bytes // 8 + 1))[: max(size_bytes, 8)]


def number_of(message):
    number = int(message.body[:7])
    assert message.body == numbered(number, len(message.body)), f"message {number} is damaged"
    return number


def assert_served(broker, size_bytes=KIB):
    """A new client can log in, declare, publish, get its confirm and consume."""
    channel = broker.channel().confirm_select()
    queue = channel.declare_queue(f"bystander-{uuid.uuid4()}").queue
    store(channel, queue, [numbered(1, size_bytes)])
    channel.consume(queue, no_ack=True)
    assert channel.delivery().body == numbered(1, size_bytes)
    channel.delete_queue(queue)
    channel.connection.close()


def push(connection, data, times=1, stall_seconds=0.5):
    """Writes `data` so many times and reads nothing. Ends early if the broker stops reading, or hangs up."""
    with suppress(ConnectionError):
        for _ in range(times):
            view = memoryview(data)
            while view:
                if not select.select([], [connection.sock], [], stall_seconds)[1]:
                    return
                view = view[connection.sock.send(view) :]


def await_connection_close(connection):
    """The connection.close that the broker must send."""
    with pytest.raises(ConnectionClosed) as caught:
        connection.control.await_close()
    return caught.value.close


def read_until_hangup(connection):
    """Takes in what a broker sent before it died."""
    with pytest.raises(Disconnected):
        while True:
            connection.pump(0.1)


def await_blocked(connection):
    """The reason of the connection.blocked that the broker must send."""
    return connection.control.take(spec.Connection.Blocked).method.reason


def await_unblocked(connection):
    connection.control.take(spec.Connection.Unblocked)


class Stopwatch:
    """Shows that nothing came early. Start it before the request that sets the deadline."""

    def __init__(self):
        self.started = time.monotonic()

    @property
    def ms(self):
        # The broker's clock counts whole milliseconds, so it may be up to one behind at either end.
        return (time.monotonic() - self.started) * 1000 + 2

    def sleep_until(self, ms):
        time.sleep(max(0, ms - self.ms) / 1000)
