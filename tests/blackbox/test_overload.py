"""Clients that ask for too much. Memory stays far below what they send, and a bystander is still served."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from pika.spec import Basic, Tx

from harness.broker import HOST
from harness.patience import wait_for
from traffic import KIB, MIB, PERSISTENT, assert_served, number_of, numbered, push, read_all, store
from wire import PROTOCOL_HEADER, Closed, eventually, method_frame

BODY_BYTES = 128 * KIB
FLOOD_BYTES = 400 * MIB
FLOOD_COUNT = FLOOD_BYTES // BODY_BYTES
MEMORY_BOUND_BYTES = 200 * MIB
# Messages of the largest size also have 64 MiB to be received in, and are copied on their way to the log.
LARGE_MESSAGES_BOUND_BYTES = 400 * MIB


@pytest.fixture
def broker(new_broker):
    """One shard, so that the bystander shares it with the offender."""
    return new_broker(shards=1).start()


def assert_unharmed(broker, bound_bytes=MEMORY_BOUND_BYTES):
    assert_served(broker, MIB)
    assert broker.peak_rss_bytes < bound_bytes


def one_publish(channel, queue, size_bytes=BODY_BYTES, **options):
    return b"".join(channel.publish_frames("", queue, bytes(size_bytes), **options))


def fill(channel, queue):
    channel.declare_queue(queue)
    for number in range(FLOOD_COUNT):
        channel.publish("", queue, numbered(number, BODY_BYTES))
    assert channel.ready(queue) == FLOOD_COUNT


def test_publisher_faster_than_the_disk_is_slowed(broker):
    ch = broker.channel()
    ch.declare_queue("q")
    publish = one_publish(ch, "q", delivery_mode=PERSISTENT)
    with ThreadPoolExecutor() as pool:
        flood = pool.submit(push, ch.connection, publish, FLOOD_COUNT, stall_seconds=60)
        while not flood.done():
            assert_served(broker)
        flood.result()
    assert ch.ready("q") == FLOOD_COUNT
    assert_unharmed(broker)


def test_connection_and_channel_that_are_out_of_credit_show_flow(broker):
    def states():
        return [entry["state"] for kind in ("connections", "channels") for entry in broker.api.get(kind)]

    def states_under_load():
        ch.put("q", [bytes(MIB)], delivery_mode=PERSISTENT)
        return states()

    ch = broker.channel()
    ch.declare_queue("q", {"x-max-length": 1})
    assert states() == ["running", "running"]
    eventually(states_under_load, ["flow", "flow"])
    eventually(states, ["running", "running"])


def test_no_ack_consumer_that_never_reads_leaves_the_backlog_in_the_queue(broker):
    ch = broker.channel()
    fill(ch, "q")
    broker.channel().send(Basic.Consume(queue="q", no_ack=True))
    wait_for(lambda: ch.ready("q") < FLOOD_COUNT, "the first delivery")
    for _ in range(10):
        assert_unharmed(broker)
    assert ch.ready("q") > FLOOD_COUNT * 0.8
    assert number_of(ch.get("q")) > 0


def test_unlimited_prefetch_gets_a_deep_queue_whole_and_again_after_a_requeue(broker):
    fill(broker.channel(), "q")
    for _ in range(2):
        ch = broker.channel()
        ch.consume("q")
        assert [number_of(ch.delivery()) for _ in range(FLOOD_COUNT)] == list(range(FLOOD_COUNT))
        assert_unharmed(broker)
        ch.close()


def test_client_that_never_reads_its_confirms_and_returns_is_not_read_either(broker):
    ch = broker.channel().confirm_select()
    push(ch.connection, one_publish(ch, "absent", mandatory=True), FLOOD_COUNT)
    assert_unharmed(broker)


def test_client_that_never_reads_its_gets_is_not_read_either(broker):
    ch = broker.channel()
    fill(ch, "q")
    greedy = broker.channel()
    push(greedy.connection, method_frame(1, Basic.Get(queue="q")) * FLOOD_COUNT)
    wait_for(lambda: ch.ready("q") < FLOOD_COUNT, "the first get")
    for _ in range(10):
        assert_unharmed(broker)
    assert ch.ready("q") > FLOOD_COUNT * 0.8
    assert [number_of(greedy.take(Basic.GetOk)) for _ in range(500)] == list(range(500))


def test_endless_transaction_is_refused_and_publishes_nothing(broker):
    ch = broker.channel()
    ch.declare_queue("q")
    ch.call(Tx.Select())
    push(ch.connection, one_publish(ch, "q"), FLOOD_COUNT, stall_seconds=5)
    with pytest.raises(Closed, match="transaction"):
        ch.call(Tx.Commit())
    assert_unharmed(broker)
    assert broker.channel().ready("q") == 0


@pytest.mark.parametrize("shared", [False, True], ids=["connections", "channels"])
def test_many_half_sent_large_messages(broker, shared):
    connection = broker.connect()
    channels = [connection.channel() if shared else broker.channel() for _ in range(60)]
    for channel in channels:
        most = one_publish(channel, "absent", 16 * MIB)[: 80 * channel.connection.frame_max]
        whole_frames = most[: most.rindex(b"\xce") + 1]
        push(channel.connection, whole_frames, stall_seconds=0.05)
    assert_unharmed(broker, LARGE_MESSAGES_BOUND_BYTES)


def test_many_large_messages_sent_at_once_all_arrive(broker):
    channels = [broker.channel().confirm_select() for _ in range(36)]
    channels[0].declare_queue("q")
    for channel in channels:
        channel.patience = 90  # Each may have to wait for all the others.
    # Built beforehand: a sender that waits a second for the others to build theirs is rightly taken for stalled.
    body = bytes(15 * MIB)
    frames = [b"".join(channel.publish_frames("", "q", body, delivery_mode=PERSISTENT)) for channel in channels]
    with ThreadPoolExecutor(len(channels)) as pool:
        list(pool.map(lambda channel, data: channel.connection.send(data), channels, frames))
    assert all(channel.outcomes() == [True] for channel in channels)
    assert channels[0].ready("q") == len(channels)
    assert_unharmed(broker, LARGE_MESSAGES_BOUND_BYTES)


def test_running_out_of_descriptors_refuses_new_connections_and_harms_nothing_else(new_broker):
    limit = 256
    broker = new_broker(wrapper=["prlimit", f"--nofile={limit}"]).start()
    ch = broker.channel().confirm_select()
    with ExitStack() as crowd:
        for _ in range(limit + 20):
            last = crowd.enter_context(socket.create_connection((HOST, broker.ports["amqp"]), 30))
        with pytest.raises(ConnectionError):
            last.sendall(PROTOCOL_HEADER)
            if not last.recv(1):
                raise ConnectionResetError

        # Enough to need new files for the log, and to read some back.
        ch.declare_queue("q")
        store(ch, "q", [numbered(number, MIB) for number in range(100)])
        assert [number_of(message) for message in read_all(ch, "q")] == list(range(100))
    wait_for(lambda: len(os.listdir(f"/proc/{broker.pid}/fd")) < limit / 2, "the broker to close the crowd's sockets")
    assert_served(broker)
