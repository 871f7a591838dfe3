"""Measures how long a change to very many definitions takes, and how long it holds up other clients.

`benches/stalls` builds and runs it. It prints a Markdown table. While each change runs, one client declares and binds
queues, and another sends a message through its own queue and waits for it. Both pause for 2 ms between calls.

The broker has one shard on the first CPU, and the clients run on the last. A cluster's nodes share all the CPUs.
"""

import itertools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pika.spec import Queue

from capacity import CPUS, PIPELINE, microseconds_each, new_broker, new_cluster, restart_seconds, seconds_until
from harness.broker import Broker

QUEUES, TENANTS, EXCLUSIVE_QUEUES = 100_000, 300, 20_000
IMPORT_ENTRIES = 10_000
PAUSE_SECONDS = 0.002
NAMES = [f"tenant-{number % TENANTS}.item-{number}" for number in range(QUEUES)]
THREADS = ("catalog", "shard-0")

Rows = Iterator[list[str]]
Call = Callable[[], object]


def declarer(broker: Broker) -> Iterator[None]:
    """The queues are transient, so that on a lone node the disk plays no part."""
    channel = broker.channel()
    for number in itertools.count():
        name = f"declared-{os.getpid()}-{number}"
        yield channel.declare_queue(name, durable=False)
        yield channel.bind(name, "amq.direct", name)


def messenger(broker: Broker) -> Iterator[None]:
    channel, name = broker.channel(), f"neighbour-{os.getpid()}"
    channel.declare_queue(name, durable=False, exclusive=True)
    channel.consume(name, no_ack=True)
    while True:
        channel.publish("", name)
        yield channel.delivery()


def time_calls(calls: Iterator[None], parent: Connection) -> None:
    next(calls)
    parent.send("ready")
    worst = 0.0
    while not parent.poll(PAUSE_SECONDS):
        started = time.monotonic()
        next(calls)
        worst = max(worst, time.monotonic() - started)
    parent.send(worst)


@contextmanager
def worst_wait(calls: Iterator[None], results: list[float]) -> Iterator[None]:
    """Makes the calls in a process of their own, and appends the seconds of the slowest to `results`."""
    child, parent = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=time_calls, args=(calls, parent), daemon=True)
    process.start()
    parent.close()
    child.recv()
    yield
    child.send("stop")
    results.append(child.recv())
    process.join()


def cpu_seconds(broker: Broker) -> list[float]:
    """Of each of `THREADS`."""
    tasks = {(task / "comm").read_text().strip(): task for task in Path(f"/proc/{broker.pid}/task").iterdir()}
    return [int((tasks[name] / "schedstat").read_text().split()[0]) / 1e9 for name in THREADS]


def await_quiet(broker: Broker) -> None:
    """A broker may answer before it has done all the work."""

    def is_quiet() -> bool:
        before = sum(cpu_seconds(broker))
        time.sleep(0.1)
        return sum(cpu_seconds(broker)) - before < 0.04

    seconds_until(is_quiet)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.0f} ms"


def measure(label: str, broker: Broker, change: Call) -> list[str]:
    waits: list[float] = []
    with worst_wait(messenger(broker), waits), worst_wait(declarer(broker), waits):
        cpu_before, started = cpu_seconds(broker), time.monotonic()
        change()
        took = time.monotonic() - started
        await_quiet(broker)
        cpu = [after - before for before, after in zip(cpu_before, cpu_seconds(broker), strict=True)]
    return [label, *map(milliseconds, [took, *waits, *cpu])]


def load(broker: Broker, section: str, entries: list[dict[str, Any]]) -> None:
    for first in range(0, len(entries), IMPORT_ENTRIES):
        broker.api.post("definitions/wide", {section: entries[first : first + IMPORT_ENTRIES]})


def load_queues(broker: Broker) -> None:
    broker.api.put("vhosts/wide")
    load(broker, "queues", [{"name": name, "durable": True} for name in NAMES])
    await_quiet(broker)


def setter(broker: Broker, path: str, pattern: str, definition: dict[str, Any], priority: int = 1) -> Call:
    return lambda: broker.api.put(path, {"pattern": pattern, "definition": definition, "priority": priority})


def policies() -> Rows:
    with new_broker() as broker:
        load_queues(broker)
        load(broker, "exchanges", [{"name": name, "type": "direct", "durable": True} for name in NAMES])
        tenants = [
            {"name": f"tenant-{number}", "pattern": rf"^tenant-{number}\.", "definition": {"max-length": 1000 + number}}
            for number in range(TENANTS)
        ]
        everything = {"message-ttl": 60_000, "alternate-exchange": "amq.fanout"}
        changes: dict[str, Call] = {
            "No change": lambda: time.sleep(0.5),
            f"Import {TENANTS} policies that together match all": lambda: load(broker, "policies", tenants),
            "Set a policy for one queue": setter(broker, "policies/wide/one", r"^tenant-7\.item-7$", {"max-length": 1}),
            "The same with no prefix": setter(broker, "policies/wide/suffix", "item-77$", {"max-length": 1}),
            "Set a policy for all": setter(broker, "policies/wide/all", ".*", everything, priority=2),
            "Set an operator policy for all": setter(broker, "operator-policies/wide/cap", ".*", {"message-ttl": 1000}),
            "Delete the policy for all": lambda: broker.api.delete("policies/wide/all"),
        }
        for label, change in changes.items():
            yield measure(label, broker, change)
        broker.channel().declare_queue("last")
        yield ["Serving again after `kill -9`", milliseconds(restart_seconds(broker, "last")), *[""] * 4]


def rewrite_journal(broker: Broker) -> None:
    """Replaces a large parameter until the journal has doubled."""
    assert broker.data_dir
    journal = broker.data_dir / "catalog.journal"
    inode, values = journal.stat().st_ino, itertools.count()
    while journal.stat().st_ino == inode:
        broker.api.put("global-parameters/filler", {"value": f"{next(values):0500000}"})


def bulk() -> Rows:
    with new_broker() as broker:
        yield measure(f"Import the queues, {IMPORT_ENTRIES:,} at a time", broker, lambda: load_queues(broker))
        load(broker, "exchanges", [{"name": "hub", "type": "direct", "durable": True}])
        to_queue = {"source": "hub", "destination_type": "queue"}
        load(broker, "bindings", [to_queue | {"destination": name, "routing_key": name} for name in NAMES])
        yield measure("Fill the journal until it is rewritten", broker, lambda: rewrite_journal(broker))
        yield measure("Delete an exchange bound to all", broker, lambda: broker.api.delete("exchanges/wide/hub"))
        yield measure("Delete the vhost", broker, lambda: broker.api.delete("vhosts/wide"))

        owner = broker.connect()
        declares = (Queue.Declare(queue=name, exclusive=True) for name in NAMES[:EXCLUSIVE_QUEUES])
        microseconds_each([owner.channel() for _ in range(PIPELINE)], declares, Queue.DeclareOk)
        yield measure(f"Close a connection with {EXCLUSIVE_QUEUES:,} exclusive queues", broker, owner.close)


def cluster() -> Rows:
    with new_cluster() as nodes:
        a, b, c = nodes.nodes
        load_queues(a)
        for_all = setter(a, "policies/wide/all", ".*", {"message-ttl": 60_000})
        yield measure("Three nodes: set a policy for all, seen from another node", b, for_all)
        yield measure("Three nodes: one is killed", b, c.kill)


def main(wanted: list[str]) -> None:
    parts = {part.__name__: part for part in (policies, bulk, cluster)}
    if unknown := set(wanted) - set(parts):
        sys.exit(f"unknown part {unknown.pop()!r}: choose from {', '.join(parts)}")
    os.sched_setaffinity(0, CPUS[-1:])
    print(f"| With {QUEUES:,} queues | Reply | Worst declare or bind | Worst message | Catalog's CPU | Shard's CPU |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in wanted or parts:
        for row in parts[name]():
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
