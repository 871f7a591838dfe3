"""Measures a real broker at size, and prints a Markdown table. `benches/capacity` builds and runs it.

The broker has one shard on the first CPU, and the load runs on the last. A cluster's nodes share all the CPUs.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from pika.spec import Channel, Connection, Queue

import wire
from bulk_client import Shape, consume, fill
from harness.broker import BINARY, HOST, Broker
from harness.cluster import Cluster

MIB = 1 << 20
CPUS = sorted(os.sched_getaffinity(0))
MESSAGES, QUEUES, CONNECTIONS, EXPIRIES = 5_000_000, 100_000, 10_000, 1_000_000
QUORUM_QUEUES, QUORUM = 1000, {"x-queue-type": "quorum"}
PERSISTENT = "-s 256 -f persistent -c 2000"
ACKS = "-q 1000 -A 100"
PIPELINE = 100
DEPTH, REQUEUED_SHARE = 50_000_000, 0.2
VARYING_SIZES, HOUR_MS = range(16, 257), 3_600_000

Figures = Iterator[tuple[str, str]]


def new_broker(shards: int = 1) -> "closing[Broker]":
    cpus = ",".join(map(str, CPUS[:1] if shards == 1 else CPUS))
    return closing(Broker(shards=shards, wrapper=["taskset", "-c", cpus]).start())


def start_load(broker: Broker, options: str) -> "subprocess.Popen[bytes]":
    program = [str(BINARY.with_name("lepus-loadgen")), "--uri", broker.amqp_url(), "--quiet", "--json", "-"]
    return subprocess.Popen([*program, *options.split()], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)


def finish_load(process: "subprocess.Popen[bytes]") -> Any:
    report = json.loads(process.communicate()[0])
    assert process.returncode == 0, report
    return report


def rate(broker: Broker, options: str) -> float:
    return float(finish_load(start_load(broker, options))["throughput"])


def peak(broker: Broker) -> str:
    return f"{broker.peak_rss_bytes / MIB:.0f} MiB"


def disk_bytes(broker: Broker) -> int:
    assert broker.data_dir
    return int(subprocess.run(["du", "-sB1", broker.data_dir], capture_output=True).stdout.split()[0])


def seconds_until(done: Callable[[], bool]) -> float:
    started = time.monotonic()
    while not done():
        assert time.monotonic() - started < 120, "gave up after two minutes"
        time.sleep(0.02)
    return time.monotonic() - started


def restart_seconds(broker: Broker, queue: str) -> float:
    """From the start of a process after `kill -9` until it has answered about `queue`."""
    broker.kill()
    started = time.monotonic()
    broker.start().channel().ready(queue)
    return time.monotonic() - started


def busiest_share(brokers: Sequence[Broker], seconds: float = 5) -> float:
    """The largest share of a core that one of them takes."""

    def cpu_nanos(broker: Broker) -> int:
        return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{broker.pid}/task").glob("*/schedstat"))

    before = {broker: cpu_nanos(broker) for broker in brokers}
    time.sleep(seconds)
    return max(cpu_nanos(broker) - nanos for broker, nanos in before.items()) / seconds / 1e9


def idle(_: float) -> Figures:
    with new_broker(shards=2) as broker:
        time.sleep(1)
        yield "Idle with two shards: share of a core", f"{busiest_share([broker]):.2%}"
        yield "Idle with two shards: resident memory", f"{broker.rss_bytes / MIB:.0f} MiB"


def backlog(scale: float) -> Figures:
    count = int(MESSAGES * scale)
    with new_broker() as broker:
        rate(broker, f"-u deep -y 0 -C {count} -s 256 -c 2000 --keep-queues")
        yield "Transient backlog: peak resident memory", peak(broker)
    with new_broker() as broker:
        live = rate(broker, f"{PERSISTENT} {ACKS} -z 2 --warmup 0.5")
        rate(broker, f"-u deep -y 0 -C {count} {PERSISTENT} --keep-queues")
        yield "Persistent backlog: peak resident memory", peak(broker)
        yield "Serving again after `kill -9`", f"{restart_seconds(broker, 'deep'):.2f} s"
        cold = rate(broker, f"-u deep -x 0 -D {count} {ACKS}")
        yield "Cold drain, and its share of the live rate", f"{cold:,.0f}/s, {cold / live:.0%}"
        yield "Peak resident memory from restart to empty", peak(broker)
        yield "Disk under 128 MiB after the drain", f"{seconds_until(lambda: disk_bytes(broker) < 128 * MIB):.1f} s"


def requeue(broker: Broker, count: int) -> None:
    """Has a consumer with no prefetch limit take a share of the `count` messages in "deep", and disconnect."""
    consume(broker, "deep", int(count * REQUEUED_SHARE), acks=False)
    channel = broker.channel()
    seconds_until(lambda: channel.ready("deep") == count)


def through_depth(name: str, shape: Shape, scale: float) -> Figures:
    """Fills a queue, requeues a share of it, restarts the broker if the messages can outlive that, and drains it."""
    count = int(DEPTH * scale)
    with new_broker() as broker:
        fill(broker, ["deep"], shape, count)
        peaks = [peak(broker)]
        requeue(broker, count)
        peaks.append(peak(broker))
        if shape.is_persistent:
            yield f"{name}: serving again after `kill -9`", f"{restart_seconds(broker, 'deep'):.2f} s"
        consume(broker, "deep", count, acks=True)
        yield f"{name}: peak memory once full; after the requeue; once drained", "; ".join([*peaks, peak(broker)])


def depth_equal(scale: float) -> Figures:
    yield from through_depth("16 B, persistent", Shape(), scale)


def depth_varying(scale: float) -> Figures:
    yield from through_depth("16 to 256 B, persistent", Shape(sizes=VARYING_SIZES), scale)


def depth_transient(scale: float) -> Figures:
    yield from through_depth("16 B, transient", Shape(is_persistent=False), scale)
    yield from through_depth("16 to 256 B, transient", Shape(sizes=VARYING_SIZES, is_persistent=False), scale)


def depth_features(scale: float) -> Figures:
    """The cost of a message is how much a restarted broker's memory exceeds that of an empty one."""
    count = int(DEPTH * scale)
    shapes = {
        "no feature": Shape(),
        "10 priorities": Shape(priorities=range(10), arguments={"x-max-priority": 9}),
        "the same own TTL": Shape(ttls_ms=[HOUR_MS]),
        "own TTLs of 1 to 2 h": Shape(ttls_ms=range(HOUR_MS, 2 * HOUR_MS)),
        "100 interleaved queues": Shape(),
    }
    for name, shape in shapes.items():
        names = [f"deep-{number}" for number in range(100 if "interleaved" in name else 1)]
        with new_broker() as broker:
            empty_bytes = broker.rss_bytes
            fill(broker, names, shape, count)
            full = peak(broker)
            seconds = restart_seconds(broker, names[0])
            each = (broker.rss_bytes - empty_bytes) / count
            label = f"16 B with {name}: peak memory; restart; memory for each message after it"
            yield label, f"{full}; {seconds:.2f} s; {each:.2f} B"


def depth_quorum(scale: float) -> Figures:
    count = int(DEPTH * scale)
    with new_cluster() as cluster:
        leader, follower, _ = cluster.nodes
        label = "16 B in a quorum queue, {}: peak memory of the leader; of a follower"
        fill(leader, ["deep"], Shape(arguments=QUORUM), count)
        yield label.format("once full"), f"{peak(leader)}; {peak(follower)}"
        requeue(leader, count)
        yield label.format("after the requeue"), f"{peak(leader)}; {peak(follower)}"


def interleaved(scale: float) -> Figures:
    each = int(MESSAGES * scale) // 100
    shape = "--queues 100 -s 256 -f persistent -c 20"
    filling = f"-u mixed {shape} -x 100 -y 0 -C {each} --keep-queues"
    with new_broker() as broker:
        live = rate(broker, f"{shape} -x 100 -y 100 {ACKS} -z 2 --warmup 0.5")
        rate(broker, filling)
        together = rate(broker.restart(), f"-u mixed --queues 100 -x 0 -y 100 -D {each} {ACKS}")
        yield "100 interleaved queues drained together", f"{together:,.0f}/s, {together / live:.0%}"
        rate(broker, filling)
        yield "One of them drained alone", f"{rate(broker.restart(), f'-u mixed-1 -x 0 -D {each} {ACKS}'):,.0f}/s"

        channel = broker.channel()
        for number in range(3, 101):
            channel.delete_queue(f"mixed-{number}")
        bound = 2 * each * 256 + 128 * MIB
        waited = seconds_until(lambda: disk_bytes(broker) < bound)
        yield "Disk within its bound after all but one are deleted", f"{waited:.1f} s"


def microseconds_each(channels: list[Any], methods: Iterable[Any], reply: Any) -> float:
    """Calls the methods, one on each channel at a time."""
    waiting, started = list(methods), time.monotonic()
    for first in range(0, len(waiting), len(channels)):
        busy = list(zip(channels, waiting[first : first + len(channels)], strict=False))
        for channel, method in busy:
            channel.send(method)
        for channel, _ in busy:
            channel.take(reply)
    return (time.monotonic() - started) / len(waiting) * 1e6


def queues(scale: float) -> Figures:
    names = [f"queue-{number}" for number in range(int(QUEUES * scale))]
    with new_broker() as broker:
        connection, before = broker.connect(), broker.rss_bytes
        channels = [connection.channel() for _ in range(PIPELINE)]
        microseconds_each(channels, (Queue.Declare(queue=name, durable=True) for name in names), Queue.DeclareOk)
        yield "Memory for each idle durable queue", f"{(broker.rss_bytes - before) / len(names) / 1024:.1f} KiB"

        def binds(some: list[str]) -> Iterator[Any]:
            return (Queue.Bind(queue=name, exchange="amq.topic", routing_key=f"a.{name}.#") for name in some)

        microseconds_each(channels, binds(names), Queue.BindOk)
        more = [f"more-{number}" for number in range(1000)]
        declare = microseconds_each(channels[:1], (Queue.Declare(queue=n, durable=True) for n in more), Queue.DeclareOk)
        bind = microseconds_each(channels[:1], binds(more), Queue.BindOk)
        yield "One more declare; one more bind", f"{declare:.0f} µs; {bind:.0f} µs"
        started = time.monotonic()
        broker.api.get("queues", page=50, page_size=100)
        yield "One page of them from the API", f"{(time.monotonic() - started) * 1e3:.0f} ms"
        yield "Serving again with them and their bindings", f"{restart_seconds(broker, names[-1]):.2f} s"


def connections(scale: float) -> Figures:
    count = int(CONNECTIONS * scale)
    login = Connection.StartOk({}, "PLAIN", "\0guest\0guest", "en_US")
    opening = [(0, login), (0, Connection.TuneOk(0, 0, 60)), (0, Connection.Open("/")), (1, Channel.Open())]
    handshake = wire.PROTOCOL_HEADER + b"".join(wire.method_frame(*each) for each in opening)
    with new_broker() as broker, ExitStack() as sockets:
        before = broker.rss_bytes
        for _ in range(count):
            sockets.enter_context(socket.create_connection((HOST, broker.ports["amqp"]))).sendall(handshake)
        seconds_until(lambda: broker.log.count("connection opened") == count)
        yield "Memory for each idle connection with a channel", f"{(broker.rss_bytes - before) / count / 1024:.1f} KiB"


def expiries(scale: float) -> Figures:
    count = int(EXPIRIES * scale)
    with new_broker() as broker:
        channel = broker.channel()
        channel.declare_queue("dead")
        rate(broker, f"-u doomed -y 0 -C {count} {PERSISTENT} --keep-queues")
        neighbour = start_load(broker, f"-r 500 -a --warmup 0 -z {5 * scale + 0.5}")
        definition = {"message-ttl": 0, "dead-letter-exchange": "", "dead-letter-routing-key": "dead"}
        broker.api.put("policies/%2F/expire", {"pattern": "^doomed$", "definition": definition})
        took = seconds_until(lambda: channel.ready("dead") == count)
        p99 = finish_load(neighbour)["latency"]["p99_us"] / 1e3
        yield "All falling due at once: time to dead-letter; a neighbour's p99", f"{took:.1f} s; {p99:.1f} ms"


def new_cluster() -> "closing[Cluster]":
    cluster = Cluster(shards=(1, 1, 1))
    for node in cluster.nodes:
        node.wrapper = ["taskset", "-c", ",".join(map(str, CPUS)), *node.wrapper]
    return closing(cluster.start())


def replicas(scale: float) -> Figures:
    count = int(MESSAGES * scale)
    with new_cluster() as cluster:
        a, b, c = cluster.nodes
        a.channel().declare_queue("deep", QUORUM)
        c.kill()
        rate(a, f"-u deep --quorum-queue -y 0 -C {count} {PERSISTENT} --keep-queues")
        peaks = f"{peak(a)}; {peak(b)}"
        yield "Quorum backlog with a replica down: peak memory of the leader; of the follower", peaks
        yield "Their disk for each byte of the bodies", f"{max(map(disk_bytes, (a, b))) / count / 256:.2f}"
        c.start()
        took = seconds_until(lambda: a.api.send("GET", "health/checks/node-is-quorum-critical").status_code == 200)
        yield "The replica catches up: time; its peak memory", f"{took:.1f} s; {peak(c)}"
        c.kill()
        rate(a, f"-u deep --quorum-queue -x 0 -D {count} {ACKS} --keep-queues")
        yield "The leader's peak memory up to the end of a drain", peak(a)
        busy, most_bytes = start_load(a, f"-u deep --quorum-queue -s 1048576 -c 20 -z {10 * scale + 2}"), 0
        while busy.poll() is None:
            time.sleep(0.2)
            most_bytes = max(most_bytes, *map(disk_bytes, (a, b)))
        finish_load(busy)
        yield "Most disk while 1 MiB messages pass through, with a replica down", f"{most_bytes / MIB:.0f} MiB"
    with new_cluster() as cluster:
        channel = cluster.nodes[0].channel()
        for number in range(int(QUORUM_QUEUES * scale)):
            channel.declare_queue(f"idle-{number}", QUORUM)
        time.sleep(5)
        yield "Idle quorum queues: the busiest node's share of a core", f"{busiest_share(cluster.nodes):.2%}"


def main() -> None:
    depths = (depth_equal, depth_varying, depth_transient, depth_features, depth_quorum)
    every_part = (idle, backlog, *depths, interleaved, queues, connections, expiries, replicas)
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(prog="benches/capacity")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--scale", type=float, action="append", help="a share of the full size [default: 0.1 and 1]")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    scales = options.scale or [0.1, 1.0]
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.sched_setaffinity(0, CPUS[-1:])
    print("| |", " | ".join(f"{scale:.0%} of the full size" for scale in scales), "|")
    print("|---" * (len(scales) + 1) + "|")
    for name in options.parts or parts:
        columns = [dict(parts[name](scale)) for scale in scales]
        for figure in columns[0]:
            print(f"| {figure} |", " | ".join(column[figure] for column in columns), "|", flush=True)


if __name__ == "__main__":
    main()
