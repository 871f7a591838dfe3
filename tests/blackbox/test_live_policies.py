"""Policies change queues that already hold messages, in ways that RabbitMQ's cannot."""

import pytest

from support import QUORUM, deaths, letters
from traffic import Stopwatch, declare_with_dead_letters, read_all, store
from wire import eventually

MANY = 3000


def set_policy(broker, definition, kind="policies"):
    broker.api.put(f"{kind}/%2F/p", {"pattern": "^work$", "definition": definition, "apply-to": "classic_queues"})


def store_mixed_priorities(channel):
    for body, priority in zip("abcdef", (1, 9, None, 5, 9, 7), strict=True):
        store(channel, "work", body, priority=priority)


def order(channel):
    """The order of delivery. The messages are put back afterwards."""
    looker = channel.connection.channel()
    seen = letters(iter(lambda: looker.get("work"), None))
    looker.close()
    return seen


def test_max_priority_reorders_waiting_messages_each_time_it_changes(broker, ch):
    ch.declare_queue("work")
    store_mixed_priorities(ch)
    set_policy(broker, {"max-priority": 9})
    assert order(ch) == "befdac"
    set_policy(broker, {"max-priority": 5})
    assert order(ch) == "bdefac"
    broker.api.delete("policies/%2F/p")
    assert order(ch) == "abcdef"


def test_message_held_during_the_change_returns_to_its_new_place(broker, ch):
    ch.declare_queue("work")
    store_mixed_priorities(ch)
    held = ch.get("work")
    set_policy(broker, {"max-priority": 9})
    ch.reject(held.tag)
    assert letters(ch.drain("work")) == "befdac"


def test_max_priority_applies_to_messages_from_before_a_restart_and_outlives_one(broker, ch, reboot):
    ch.declare_queue("work")
    store_mixed_priorities(ch)
    set_policy(reboot(broker), {"max-priority": 9})
    assert order(broker.channel()) == "befdac"
    assert letters(read_all(reboot(broker).channel(), "work")) == "befdac"


def test_new_length_limit_drops_the_lowest_priorities(broker, ch):
    declare_with_dead_letters(ch)
    store_mixed_priorities(ch)
    set_policy(broker, {"max-priority": 9, "max-length": 3, "overflow": "drop-lowest-priority"})
    assert letters(ch.collect("dead", 3)) == "cad"
    assert letters(ch.drain("work")) == "bef"


def test_delivery_limit_and_delayed_retry_come_by_policy(broker, ch):
    declare_with_dead_letters(ch)
    store(ch, "work", "a")
    set_policy(broker, {"delivery-limit": 1, "delayed-retry-type": "all", "delayed-retry-min": 200})
    watch = Stopwatch()
    ch.nack(ch.get("work").tag)
    ch.nack(ch.await_get("work").tag)
    assert watch.ms >= 200
    assert deaths(ch.await_get("dead")) == [("work", "delivery_limit", 1)]


def test_consumer_timeout_reaches_a_running_consumer(broker, ch):
    ch.declare_queue("work")
    ch.consume("work")
    set_policy(broker, {"consumer-timeout": 300})
    store(ch, "work", "a")
    ch.delivery()
    ch.await_ready("work", 1)
    assert ch.consumers("work") == 0


def test_operator_policy_caps_the_delivery_limit(broker, ch):
    declare_with_dead_letters(ch, {"x-delivery-limit": 100})
    store(ch, "work", "a")
    set_policy(broker, {"delivery-limit": 1}, "operator-policies")
    for _ in range(2):
        ch.reject(ch.await_get("work").tag)
    assert deaths(ch.await_get("dead")) == [("work", "delivery_limit", 1)]


@pytest.mark.parametrize("kind", ["policies", "operator-policies"])
def test_policy_that_is_passed_over_is_reported_until_it_names_the_type(broker, ch, kind):
    def passed_over():
        return [finding for finding in broker.api.get("findings") if finding["kind"] == "policy_passed_over"]

    policy = {"pattern": "^work$", "definition": {"delivery-limit": 1, "max-length": 1}, "apply-to": "queues"}
    broker.api.put(f"{kind}/%2F/poison", policy)
    ch.declare_queue("other")
    assert passed_over() == []

    ch.declare_queue("work")
    ch.put("work", "abc")
    assert letters(ch.drain("work")) == "abc"
    (finding,) = passed_over()
    assert (finding["vhost"], finding["name"]) == ("/", "poison")
    assert "'delivery-limit'" in finding["message"] and "'work'" in finding["message"]

    broker.api.put(f"{kind}/%2F/poison", policy | {"apply-to": "classic_queues"})
    ch.put("work", "abc")
    assert letters(ch.drain("work")) == "c"
    assert passed_over() == []


def declare_many(broker):
    """Far more queues than a shard reconfigures in one turn, all bound to amq.fanout. Returns their names."""
    names = [f"many-{number:04}" for number in range(MANY)]
    bound = {"source": "amq.fanout", "destination_type": "queue", "routing_key": ""}
    queues = [{"name": name, "durable": True} for name in names]
    bindings = [bound | {"destination": name} for name in names]
    broker.api.post("definitions/%2F", {"queues": queues, "bindings": bindings})
    return names


def test_policy_has_reached_every_idle_queue_by_its_reply(broker, ch):
    names = declare_many(broker)
    for body in "ab":
        ch.publish("amq.fanout", "", body)
    assert ch.ready(names[-1]) == ch.ready(names[-2]) == 2
    broker.api.put("policies/%2F/p", {"pattern": "^many", "definition": {"max-length": 1}})
    broker.api.delete("policies/%2F/p")
    assert [queue["messages"] for queue in broker.api.get("queues", columns="messages")] == [1] * MANY


def test_policy_is_in_force_on_every_node_by_its_reply(cluster):
    a, b, c = cluster.nodes
    declare_many(a)
    channel = b.channel().confirm_select()
    channel.declare_queue("work-classic")
    channel.declare_queue("work-quorum", QUORUM)
    channel.declare_queue("work-idle", QUORUM)
    channel.put("work-idle", "abc")
    channel.await_ready("work-idle", 3)
    c.api.put("policies/%2F/p", {"pattern": "", "definition": {"max-length": 1}})
    for queue in ("work-classic", "work-quorum"):
        store(channel, queue, "abc")
        assert letters(channel.drain(queue)) == "c"
    eventually(lambda: a.api.get("queues/%2F/work-idle")["messages"], 1)
