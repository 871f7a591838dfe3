"""Measures for how long expensive routing and wide fan-outs keep another client of the shard waiting.

`benches/neighbours` builds and runs it, and it prints a Markdown table. The broker has one shard on the first CPU.
This process, on the last, sends the expensive work on one connection. On another, the neighbour, it publishes one
message after another to a queue of its own, and times each until it is delivered.
"""

import gc
import os
import random
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from pika.spec import Basic, Queue

import wire
from capacity import CPUS, new_broker
from harness.broker import Broker

WIDTH, HEADER_BINDINGS = 100_000, 10_000
QUEUES = [f"q{number:06}" for number in range(WIDTH)]
NEIGHBOUR = "neighbour"

Figures = Iterator[tuple[str, str]]


class Neighbour:
    def __init__(self, broker: Broker) -> None:
        channel = broker.channel()
        channel.declare_queue(NEIGHBOUR)
        channel.consume(NEIGHBOUR, no_ack=True)
        self.publish = b"".join(channel.publish_frames("", NEIGHBOUR, "ping"))
        self.socket: socket.socket = channel.connection.sock

    def round_trip_seconds(self) -> float:
        """It polls, so that the time which this process takes to wake up is not counted."""
        started, received = time.monotonic(), b""
        self.socket.send(self.publish)
        while not received.endswith(b"ping\xce"):
            with suppress(BlockingIOError):
                received += self.socket.recv(4096)
        return time.monotonic() - started


class Rig:
    def __init__(self, broker: Broker) -> None:
        self.broker = broker
        self.neighbour = Neighbour(broker)

    def define(self, kind: str, entries: Iterable[dict[str, Any]]) -> None:
        self.broker.api.post("definitions/%2F", {kind: list(entries)})

    def declare_exchanges(self, kind: str, names: Iterable[str]) -> None:
        self.define("exchanges", ({"name": name, "type": kind, "durable": True} for name in names))

    def declare_queues(self, names: Iterable[str]) -> None:
        self.define("queues", ({"name": name, "durable": True} for name in names))

    def watch(self, channel: wire.Channel, frames: bytes, last_reply: bytes) -> str:
        """Sends `frames`, and keeps the neighbour busy until `last_reply` has come and a little longer."""
        time.sleep(0.2)
        sock, unsent, tail = channel.connection.sock, memoryview(frames), b""
        started, worst = time.monotonic(), 0.0
        while last_reply not in tail:
            assert time.monotonic() - started < 120, "gave up after two minutes"
            with suppress(BlockingIOError):
                unsent = unsent[sock.send(unsent) :]
            worst = max(worst, self.neighbour.round_trip_seconds())
            with suppress(BlockingIOError):
                tail = tail[-len(last_reply) :] + sock.recv(1 << 20)
        ended = time.monotonic()
        while time.monotonic() - ended < 0.2:
            worst = max(worst, self.neighbour.round_trip_seconds())
        return f"{worst * 1e3:,.1f} ms | {(ended - started) * 1e3:,.0f} ms"

    def publish(self, count: int, exchange: str, key: str = "", **properties: Any) -> str:
        """Watches a burst of messages up to the last confirm. Each key ends in its number, so that none repeats."""
        channel = self.broker.channel().confirm_select()
        keys = (f"{key}{number}" for number in range(count))
        frames = b"".join(b"".join(channel.publish_frames(exchange, each, "x" * 64, **properties)) for each in keys)
        # The frame's `multiple` flag and its end are left out.
        last_confirm = wire.method_frame(channel.number, Basic.Ack(count))[:-2]
        return self.watch(channel, frames, last_confirm)


def binding(source: str, destination: str, key: str = "", kind: str = "queue", **arguments: Any) -> dict[str, Any]:
    ends = {"source": source, "destination": destination, "destination_type": kind}
    return ends | {"routing_key": key, "arguments": arguments}


def idle(rig: Rig) -> Figures:
    yield "For comparison: one message that matches nothing", rig.publish(1, "amq.direct")


def headers(rig: Rig) -> Figures:
    rig.declare_queues(["q"])
    rig.define("bindings", (binding("amq.match", "q", region="eu", tenant=n) for n in range(HEADER_BINDINGS)))
    fields: dict[str, Any] = {"region": "eu", "tenant": 7}
    yield "Headers, 10,000 bindings that share a field: 500 messages", rig.publish(500, "amq.match", headers=fields)
    many = {f"h{number}": number for number in range(3000)} | fields
    yield "The same: one message with 3,000 headers", rig.publish(1, "amq.match", headers=many)


def topics(rig: Rig) -> Figures:
    def pattern(number: int) -> str:
        return "".join("#.*." if number >> bit & 1 else "#.a." for bit in range(17)) + "z"

    def key(words: int) -> str:
        """The last word is empty, or gets the message's number."""
        return "a." * (words - 1)

    rig.declare_queues(["q"])
    rig.define("bindings", (binding("amq.topic", "q", pattern(number)) for number in range(WIDTH)))
    yield "Topic, 100,000 patterns with 17 `#` each: a key of 128 words", rig.publish(1, "amq.topic", key(128))
    yield "The same: 1,000 messages with keys of 12 words", rig.publish(1000, "amq.topic", key(12))
    yield "The same: one message with 5,000 `CC` keys", rig.publish(1, "amq.topic", headers={"CC": [key(8)] * 5000})


def chains(rig: Rig) -> Figures:
    names = [f"x{number}" for number in range(WIDTH)]
    rig.declare_exchanges("fanout", names)
    pairs = zip(names, names[1:] + names[:1], strict=True)
    rig.define("bindings", (binding(source, destination, kind="exchange") for source, destination in pairs))
    yield "A cycle of 100,000 exchanges: 10 messages", rig.publish(10, names[0])


def queues(rig: Rig) -> Figures:
    rig.declare_queues(QUEUES)
    rig.declare_exchanges("x-consistent-hash", ["hashed"])
    rig.define("bindings", (binding("hashed", queue, "1") for queue in QUEUES))
    rig.define("bindings", (binding("amq.fanout", queue) for queue in QUEUES))

    consumer = rig.broker.channel()
    consumer.send(*(Basic.Consume(queue=queue, consumer_tag=queue, nowait=True) for queue in QUEUES))
    consumer.sync()
    publish = b"".join(consumer.publish_frames("amq.fanout", "", "x" * 64, delivery_mode=2))
    last_delivery = WIDTH.to_bytes(8) + b"\0" + wire.shortstr(b"amq.fanout")
    yield "Fan-out to 100,000 queues with consumers: one message", rig.watch(consumer, publish, last_delivery)
    methods = Basic.Ack(WIDTH, multiple=True), Queue.Declare(queue=QUEUES[-1], passive=True)
    ack = b"".join(wire.method_frame(consumer.number, method) for method in methods)
    yield "One ack for all its deliveries", rig.watch(consumer, ack, wire.shortstr(QUEUES[-1].encode()))
    consumer.connection.drop()
    wire.eventually(lambda: rig.broker.channel().consumers(QUEUES[-1]), 0)
    time.sleep(1)

    yield "Fan-out to 100,000 queues: 3 transient messages", rig.publish(3, "amq.fanout")
    yield "The same: 3 persistent messages", rig.publish(3, "amq.fanout", delivery_mode=2)
    named = random.Random(1).sample(QUEUES, 8000)
    yield "Default exchange: 10 messages with 8,000 `CC` queues", rig.publish(10, "", headers={"CC": named})
    yield "Consistent hash over 100,000 queues: 500 messages", rig.publish(500, "hashed")


def main(wanted: list[str]) -> None:
    every: list[Callable[[Rig], Figures]] = [idle, headers, topics, chains, queues]
    parts = {part.__name__: part for part in every}
    if unknown := set(wanted) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    os.sched_setaffinity(0, CPUS[-1:])
    # A collection would count as a wait.
    gc.disable()
    print("| | The neighbour's worst wait | The work takes |\n|---|---|---|")
    for name in wanted or parts:
        with new_broker() as broker:
            for case, figures in parts[name](Rig(broker)):
                print(f"| {case} | {figures} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
