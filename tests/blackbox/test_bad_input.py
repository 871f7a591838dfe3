"""Input that no client should send ends only its own channel or connection, with a text that names the cause."""

import struct
from contextlib import suppress
from random import Random

import pytest
from pika import spec
from pika.spec import Basic, Exchange, Queue, Tx

from support import channel_error
from traffic import KIB, MIB, assert_served, await_connection_close, push
from wire import (
    BODY,
    METHOD,
    PROTOCOL_HEADER,
    ConnectionClosed,
    Disconnected,
    frame,
    header_frame,
    longstr,
    method_frame,
    shortstr,
)

PUBLISH = method_frame(1, Basic.Publish(routing_key="q"))


def nested(depth, kind):
    """A field table with tables (F) or arrays (A) inside each other."""
    value = b"V"
    for _ in range(depth):
        value = kind + longstr((shortstr(b"k") if kind == b"F" else b"") + value)
    return longstr(shortstr(b"k") + value)


def with_headers(table):
    return PUBLISH + header_frame(1, 0, b"\x20\x00" + table)


def with_arguments(table):
    return frame(METHOD, 1, struct.pack(">IH", Queue.Declare.INDEX, 0) + shortstr(b"q") + b"\0" + table)


MALFORMED = {
    "tables nested in headers": (with_headers(nested(5000, b"F")), "nest"),
    "arrays nested in headers": (with_headers(nested(5000, b"A")), "nest"),
    "tables nested in arguments": (with_arguments(nested(5000, b"F")), "nest"),
    "unknown field type": (with_arguments(longstr(shortstr(b"k") + b"?")), "type"),
    "table longer than its frame": (with_arguments(b"\xff\xff\xff\xff"), "queue.declare"),
    "string longer than its table": (with_headers(longstr(shortstr(b"k") + b"S\xff\xff\xff\xff")), "header"),
    "flag without its property": (PUBLISH + header_frame(1, 0, b"\x80\x00"), "header"),
    "body longer than its header said": (PUBLISH + header_frame(1, 1) + frame(BODY, 1, b"ab"), "body"),
    "frame of 4 GiB": (struct.pack(">BHI", METHOD, 1, 0xFFFFFFFF), "frame"),
}


@pytest.mark.parametrize("case", MALFORMED)
def test_malformed_frame_ends_its_connection(broker, ch, case):
    data, cause = MALFORMED[case]
    ch.declare_queue("q")
    sender = broker.channel().connection
    sender.send(data)
    close = await_connection_close(sender)
    assert close.reply_code in (501, 502, 505), close
    assert cause in close.reply_text, close
    assert ch.ready("q") == 0


def test_tables_nested_as_deep_as_real_ones_pass_unchanged(ch):
    ch.declare_queue("q")
    properties = b"\x20\x00" + nested(10, b"F")
    ch.publish("", "q", raw=properties)
    assert ch.get("q").raw_properties == properties


@pytest.mark.parametrize("size_bytes", [16 * MIB + 1, 1 << 40, (1 << 64) - 1])
def test_oversize_message_is_refused_from_its_header_alone(broker, size_bytes):
    ch = broker.channel()
    ch.connection.send(PUBLISH + header_frame(1, size_bytes))
    with channel_error(406, Basic.Publish, str(16 * MIB)):
        ch.await_close()
    ch.connection.channel().sync()


def test_message_size_limit_is_a_setting(new_broker):
    ch = new_broker("max_message_size = 1000").start().channel()
    ch.declare_queue("q")
    ch.publish("", "q", bytes(1000))
    assert ch.ready("q") == 1
    with channel_error(406, Basic.Publish, "1000"):
        ch.publish("", "q", bytes(1001))
        ch.await_close()


def test_declared_lengths_reserve_nothing(broker):
    assert_served(broker)
    before = broker.rss_bytes
    connection = broker.connect()
    for channel in [connection.channel() for _ in range(500)]:
        start = method_frame(channel.number, Basic.Publish(routing_key="q")) + header_frame(channel.number, 16 * MIB)
        connection.send(start + frame(BODY, channel.number, b"x"))
    connection.channel().sync()
    assert broker.rss_bytes - before < 32 * MIB
    assert_served(broker, 2 * MIB)


def test_stalled_handshake_is_ended_at_every_stage(new_broker):
    broker = new_broker("handshake_timeout = 2000").start()
    silent, partial, started, logged_in = (broker.dial() for _ in range(4))
    partial.send(PROTOCOL_HEADER[:4])
    started.start()
    logged_in.login()
    opened = broker.channel()
    for connection in (silent, partial, started, logged_in):
        connection.read_to_end()
    broker.await_log("handshake")
    opened.sync()


def test_method_before_login_is_refused(broker):
    connection = broker.dial()
    connection.start()
    connection.send(method_frame(1, spec.Channel.Open()) + method_frame(1, Queue.Declare(queue="q")))
    with pytest.raises((ConnectionClosed, Disconnected)):
        connection.control.await_close()
    with channel_error(404, Queue.Declare):
        broker.channel().ready("q")


def test_longest_names_fit_in_an_error_text(broker):
    ch = broker.channel()
    with channel_error(404, Queue.Declare):
        ch.ready("\u017c" * 127)
    assert isinstance(ch.failure.close.reply_text, str), "the text was cut inside a character"


def conversation():
    """The frames of a session that uses most of the protocol."""
    arguments = {"x-max-priority": 5, "x-message-ttl": 5, "x-dead-letter-exchange": "x", "x-max-length": 2}
    properties = spec.BasicProperties(headers={"CC": ["q"], "n": {"m": 1}}, delivery_mode=2, priority=1, expiration="9")
    before = [
        spec.Confirm.Select(),
        Exchange.Declare(exchange="x", type="topic", arguments={"alternate-exchange": "amq.fanout"}),
        Queue.Declare(queue="q", durable=True, arguments=arguments),
        Queue.Bind(queue="q", exchange="x", routing_key="a.#"),
        Basic.Qos(0, 5, True),
        Basic.Consume(queue="q", consumer_tag="c", arguments={"x-priority": 1}),
        Basic.Publish(exchange="x", routing_key="a.b", mandatory=True),
    ]
    after = [
        Basic.Get(queue="q"),
        Basic.Nack(0, True, True),
        Basic.Recover(True),
        Basic.Cancel("c"),
        Queue.Purge(queue="q"),
        Queue.Delete(queue="q"),
        Exchange.Delete(exchange="x"),
        Tx.Select(),
    ]
    content = [header_frame(1, KIB, b"".join(properties.encode())), frame(BODY, 1, bytes(KIB))]
    return [method_frame(1, m) for m in before] + content + [method_frame(1, m) for m in after]


def mangle(frames, random):
    at = random.randrange(len(frames))
    match random.randrange(4):
        case 0:
            del frames[at]
        case 1:
            frames.insert(random.randrange(len(frames)), frames[at])
        case 2:
            frames[at] = frame(frames[at][0], 1, frames[at][7 : random.randrange(7, len(frames[at]))])
        case _:
            mangled = bytearray(frames[at])
            mangled[random.randrange(len(mangled))] = random.choice([0, 1, 0x7F, 0xFF, random.randrange(256)])
            frames[at] = bytes(mangled)


def test_mangled_conversations_harm_nobody_else(broker):
    goodbye = method_frame(0, spec.Connection.Close(200, "", 0, 0))
    for seed in range(200):
        random, frames = Random(seed), conversation()
        for _ in range(random.randint(1, 3)):
            mangle(frames, random)
        connection = broker.channel().connection
        push(connection, b"".join(frames) + goodbye)
        with suppress(Disconnected):
            for _ in range(5):
                connection.receive(0.002)
        connection.drop()
    assert_served(broker)
    assert_served(broker.restart())
