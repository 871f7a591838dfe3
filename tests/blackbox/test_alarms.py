"""Memory and disk alarms: what publishers, consumers and monitoring see."""

from dataclasses import dataclass

import pytest
from pika import spec

from harness.api import fetch
from harness.patience import wait_for
from support import letters
from traffic import (
    MIB,
    PERSISTENT,
    Stopwatch,
    assert_served,
    await_blocked,
    await_connection_close,
    await_unblocked,
    numbered,
    read_all,
    store,
)
from wire import eventually


@dataclass
class Alarm:
    reason: str
    resource: str
    node_field: str
    metric: str
    raising: str
    clearing: str

    def is_raised(self, broker):
        return broker.api.get("nodes")[0][self.node_field]

    def set(self, broker, raised):
        outcome = broker.ctl(*(self.raising if raised else self.clearing).split())
        assert outcome.returncode == 0, outcome.stderr
        eventually(lambda: self.is_raised(broker), raised)


MEMORY = Alarm(
    "low on memory",
    "memory",
    "mem_alarm",
    "rabbitmq_alarms_memory_used_watermark",
    "set_vm_memory_high_watermark absolute 1MB",
    "set_vm_memory_high_watermark absolute 1GB",
)
DISK = Alarm(
    "low on disk",
    "disk space",
    "disk_free_alarm",
    "rabbitmq_alarms_free_disk_space_watermark",
    "set_disk_free_limit 100000TB",
    "set_disk_free_limit 1MB",
)

on_both_alarms = pytest.mark.parametrize("alarm", [MEMORY, DISK], ids=["memory", "disk"])


def states(broker):
    return sorted(connection["state"] for connection in broker.api.get("connections"))


@on_both_alarms
def test_alarm_blocks_publishers_and_nobody_else_until_it_clears(broker, ch, alarm):
    ch.declare_queue("q")
    store(ch, "q", "ab")
    alarm.set(broker, True)
    ch.assert_quiet()
    assert not ch.connection.control.inbox, "a connection is told at its first publish, not before"

    ch.put("q", "cde", delivery_mode=PERSISTENT)
    assert await_blocked(ch.connection) == alarm.reason
    consumer = broker.channel()
    consumer.declare_queue("another")
    consumer.ack(consumer.get("q").tag)
    consumer.consume("q", no_ack=True)
    assert consumer.delivery().text == "b"
    eventually(lambda: states(broker), ["blocked", "blocking"])
    consumer.ready("q")
    # RabbitMQ too may let through the publish that it has begun to read.
    early = letters(consumer.deliveries(len(consumer.inbox)))
    assert early in ("", "c")

    alarm.set(broker, False)
    await_unblocked(ch.connection)
    assert all(ch.outcomes())
    assert early + letters(consumer.exactly(3 - len(early))) == "cde"
    assert not consumer.connection.control.inbox
    eventually(lambda: states(broker), ["running", "running"])


@on_both_alarms
def test_monitoring_shows_the_alarm(broker, ch, alarm):
    api = broker.api
    ch.declare_queue("q")
    alarm.set(broker, True)
    node = api.get("overview")["node"]
    for check in ("alarms", "local-alarms"):
        reply = api.send("GET", f"health/checks/{check}")
        assert (reply.status_code, reply.json()["status"]) == (503, "failed")
        assert reply.json()["alarms"] == [{"node": node, "resource": alarm.resource}]
    assert f"\n{alarm.metric} 1\n" in fetch("GET", f"{broker.prometheus_url}/metrics").text
    assert api.get("aliveness-test/%2F") == {"status": "ok"}
    assert api.get("health/checks/ready-to-serve-clients")["status"] == "ok"
    message = {"routing_key": "q", "payload": "a", "payload_encoding": "string", "properties": {}}
    assert api.post("exchanges/%2F/amq.default/publish", message) == {"routed": True}

    alarm.set(broker, False)
    assert api.get("health/checks/alarms") == {"status": "ok"}
    assert f"\n{alarm.metric} 0\n" in fetch("GET", f"{broker.prometheus_url}/metrics").text


@pytest.mark.parametrize(
    ("config", "alarm"),
    [
        ("vm_memory_high_watermark.absolute = 1MB", MEMORY),
        ("vm_memory_high_watermark.relative = 0.01\ntotal_memory_available_override_value = 100MB", MEMORY),
        ("disk_free_limit.absolute = 100000TB", DISK),
    ],
    ids=["absolute", "relative", "disk"],
)
def test_broker_may_start_in_an_alarm_and_stops_cleanly_in_it(new_broker, config, alarm):
    broker = new_broker(config).start()
    eventually(lambda: alarm.is_raised(broker), True)
    ch = broker.channel()
    ch.publish("", "q")
    assert await_blocked(ch.connection) == alarm.reason
    broker.stop()
    assert await_connection_close(ch.connection).reply_code == 320


def test_publishers_stay_blocked_until_both_alarms_clear(broker, ch):
    MEMORY.set(broker, True)
    DISK.set(broker, True)
    ch.put("q", "ab")
    await_blocked(ch.connection)
    MEMORY.set(broker, False)
    assert states(broker) == ["blocked"]
    DISK.set(broker, False)
    await_unblocked(ch.connection)
    assert all(ch.outcomes())


def test_client_that_cannot_take_the_notice_is_blocked_without_one(broker):
    MEMORY.set(broker, True)
    old = broker.channel(capabilities={}).confirm_select()
    old.put("q", "ab")
    eventually(lambda: states(broker), ["blocked"])
    MEMORY.set(broker, False)
    assert all(old.outcomes())
    assert not old.connection.control.pending(spec.Connection.Blocked, spec.Connection.Unblocked)


def test_blocked_client_is_not_dropped_for_missed_heartbeats(broker):
    MEMORY.set(broker, True)
    ch = broker.channel(heartbeat=1).confirm_select()
    ch.put("q", "ab")
    await_blocked(ch.connection)
    Stopwatch().sleep_until(3500)
    MEMORY.set(broker, False)
    assert all(ch.outcomes())
    assert ch.connection.heartbeats >= 2


def test_client_that_disconnects_while_blocked_is_noticed(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", "a")
    MEMORY.set(broker, True)
    leaving = broker.channel()
    leaving.get("q")
    leaving.put("absent", "b")
    await_blocked(leaving.connection)
    leaving.put("absent", "unread")
    leaving.connection.drop()
    assert ch.await_get("q").redelivered
    eventually(lambda: states(broker), ["blocking"])


def test_disk_alarm_follows_the_free_space(disk, new_broker):
    broker = disk.host(new_broker("disk_free_limit.absolute = 100MB", shards=1)).start()
    ch = broker.channel().confirm_select()
    assert not DISK.is_raised(broker)
    ballast = disk.leave_free(80 * MIB)
    wait_for(lambda: DISK.is_raised(broker), "the alarm")
    ch.put("q", "ab")
    assert await_blocked(ch.connection) == "low on disk"
    ballast.unlink()
    await_unblocked(ch.connection)
    assert_served(broker)


def test_backlog_far_above_the_watermark_goes_to_disk_instead_of_blocking_for_ever(new_broker):
    broker = new_broker("vm_memory_high_watermark.absolute = 96MiB").start()
    ch = broker.channel().confirm_select()
    ch.declare_queue("q")
    for number in range(0, 1000, 10):
        ch.put("q", [numbered(number + step, MIB // 4) for step in range(10)])
    assert all(ch.outcomes())
    assert broker.peak_rss_bytes < 128 * MIB
    assert len(read_all(ch, "q")) == 1000


def test_idle_node_returns_the_memory_that_it_has_freed(new_broker):
    broker = new_broker().start()
    before = broker.rss_bytes
    broker.api.post("definitions/%2F", {"queues": [], "ignored": ["x" * 1000] * 15_000})
    peak = broker.peak_rss_bytes
    assert peak - before > 15 * MIB
    wait_for(lambda: broker.rss_bytes < (before + peak) / 2, "the memory to be returned")
