"""Each finding is raised by its cause, and not by the healthy traffic that looks most like it."""

import time

import pytest

from harness.patience import wait_for

# A trend is judged over six of these, and "a long time" is twelve.
INTERVAL = 0.1
WINDOW = 8 * INTERVAL
LONG = 15 * INTERVAL


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}


@pytest.fixture
def broker(new_broker):
    return new_broker(f"collect_statistics_interval = {INTERVAL * 1000:.0f}\n").start()


def findings(broker, kind=None):
    return [each for each in broker.api.get("findings") if kind in (None, each["kind"])]


def raised(broker, kind, step=lambda: None):
    """The one finding of this kind, once repeating `step` has brought it about."""

    def probe():
        step()
        return findings(broker, kind)

    [finding] = wait_for(probe, kind)
    return finding


def assert_never(broker, kind, seconds, step=lambda: None):
    """Repeats `step` for longer than the finding would take to appear. A `kind` of None is any."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        began = time.monotonic()
        step()
        found = findings(broker, kind)
        # If the machine held this test up for that long, its consumer really was stuck.
        assert found == [] or time.monotonic() - began > WINDOW
        time.sleep(INTERVAL / 4)


def fill(ch, queue, count, **properties):
    ch.put(queue, range(count), **properties)
    ch.outcomes()


def test_a_healthy_broker_shows_none(broker, ch):
    assert findings(broker) == []
    ch.declare_queue("idle")
    ch.declare_queue("work")
    ch.qos(10)
    ch.consume("work")

    def step():
        ch.put("work", range(5))
        ch.ack(ch.deliveries(5)[-1].tag, multiple=True)
        ch.sync()

    assert_never(broker, None, LONG, step)


def test_no_consumers_is_raised_until_one_comes(broker, ch):
    ch.declare_queue("orders")
    fill(ch, "orders", 1200)
    assert raised(broker, "no_consumers") == {
        "kind": "no_consumers",
        "vhost": "/",
        "name": "orders",
        "message": "Queue 'orders' has 1,200 messages waiting and no consumer. "
        "Start its consumer, or delete the queue if nothing needs it.",
    }
    assert "no_consumers\t/\torders" in broker.ctl("findings").stdout
    ch.qos(1)
    ch.consume("orders")
    assert findings(broker, "no_consumers") == []


def test_no_consumers_is_not_raised_for_a_retry_queue(broker, ch):
    ch.declare_queue("work")
    ch.declare_queue("retry", {"x-message-ttl": 600_000} | dead_letters_to("work"))
    assert_never(broker, None, WINDOW, lambda: fill(ch, "retry", 10))


def test_backlog_growing_is_raised_when_a_consumer_falls_behind(broker, ch):
    ch.declare_queue("work")
    ch.qos(1)
    ch.consume("work")

    def step():
        fill(ch, "work", 20)
        ch.ack(ch.delivery().tag)

    finding = raised(broker, "backlog_growing", step)
    assert finding["name"] == "work" and "Add consumers" in finding["message"]


def test_backlog_growing_is_not_raised_by_a_burst_that_drains(broker, ch):
    ch.declare_queue("work")
    fill(ch, "work", 500)
    time.sleep(WINDOW)  # However slowly the burst arrived, it is over.
    ch.qos(1)
    ch.consume("work")
    assert_never(broker, "backlog_growing", WINDOW, lambda: ch.ack(ch.delivery().tag))


def test_unacked_stuck_is_raised_until_something_is_acked(broker, ch):
    ch.declare_queue("work")
    fill(ch, "work", 3)
    ch.consume("work")
    held = ch.deliveries(3)
    assert "hold 3 messages" in raised(broker, "unacked_stuck")["message"]
    ch.ack(held[-1].tag, multiple=True)
    wait_for(lambda: findings(broker) == [], "the finding to clear")


def test_unacked_stuck_is_not_raised_for_a_slow_consumer_that_always_holds_some(broker, ch):
    ch.declare_queue("work")
    fill(ch, "work", 500)
    ch.qos(5)
    ch.consume("work")

    def step():
        ch.ack(ch.delivery().tag)
        ch.sync()

    assert_never(broker, "unacked_stuck", LONG, step)


def test_redelivery_loop_is_raised_by_a_message_that_is_always_requeued(broker, ch):
    ch.declare_queue("work")
    fill(ch, "work", 1)
    ch.consume("work")

    def step():
        for _ in range(20):
            ch.nack(ch.delivery().tag)

    assert raised(broker, "redelivery_loop", step)["name"] == "work"


def test_redelivery_loop_is_not_raised_when_a_consumer_dies_once(broker, ch):
    ch.declare_queue("work")
    fill(ch, "work", 500)
    doomed = broker.channel()
    doomed.consume("work")
    doomed.deliveries(500)
    doomed.close()
    ch.qos(50)
    ch.consume("work")
    assert ch.delivery().redelivered
    assert_never(broker, "redelivery_loop", WINDOW, lambda: ch.ack(ch.delivery().tag))


def test_dead_letters_waiting_is_raised_and_outlives_a_restart(broker, ch):
    ch.declare_queue("dead")
    ch.declare_queue("work", dead_letters_to("dead"))
    fill(ch, "work", 1, delivery_mode=2)
    ch.reject(ch.get("work").tag, requeue=False)
    assert "holds 1 dead letter." in raised(broker, "dead_letters_waiting")["message"]
    broker.restart()
    assert [(each["kind"], each["name"]) for each in findings(broker)] == [("dead_letters_waiting", "dead")]


def test_dead_letters_waiting_is_not_raised_for_retries_that_came_back(broker, ch):
    ch.declare_queue("work", dead_letters_to("retry"))
    ch.declare_queue("retry", {"x-message-ttl": 1} | dead_letters_to("work"))
    fill(ch, "retry", 3)
    ch.await_ready("work", 3)
    assert [each["kind"] for each in findings(broker)] == ["no_consumers"]


def test_unroutable_messages_is_raised_for_a_while_with_the_last_key(broker, ch):
    finding = raised(broker, "unroutable_messages", lambda: ch.publish("amq.topic", "order.typo"))
    assert finding["name"] == "amq.topic" and "'order.typo'" in finding["message"]
    ch.outcomes()
    exchange = broker.api.get("exchanges/%2F/amq.topic")
    assert (exchange["unroutable"], exchange["unroutable_keys"]) == (ch.published, ["order.typo"])
    wait_for(lambda: findings(broker) == [], "the finding to clear")


def test_unroutable_messages_is_not_raised_when_an_alternate_exchange_takes_them(broker, ch):
    ch.declare_exchange("orders", arguments={"alternate-exchange": "amq.fanout"})
    ch.declare_queue("strays")
    ch.bind("strays", "amq.fanout")
    ch.publish("orders", "typo")
    ch.outcomes()
    assert_never(broker, "unroutable_messages", 3 * INTERVAL)


@pytest.mark.parametrize("arguments", [{"x-max-priority": 5}, {"x-queue-type": "quorum"}], ids=["classic", "quorum"])
def test_priority_defeated_by_prefetch_is_raised_when_a_consumer_takes_all(broker, ch, arguments):
    ch.declare_queue("jobs", arguments)
    fill(ch, "jobs", 100, priority=1)
    fill(ch, "jobs", 1, priority=5)
    ch.consume("jobs")
    assert "101 messages ahead to 1 consumer" in raised(broker, "priority_defeated_by_prefetch")["message"]


def test_priority_defeated_by_prefetch_needs_both_priorities_and_a_large_prefetch(broker, ch):
    queues = {"plain": ({}, 0), "quorum": ({"x-queue-type": "quorum"}, 0), "careful": ({"x-max-priority": 5}, 2)}
    for name, (arguments, prefetch) in queues.items():
        ch.declare_queue(name, arguments)
        fill(ch, name, 100)
        ch.qos(prefetch)
        ch.consume(name)
    assert_never(broker, "priority_defeated_by_prefetch", WINDOW)


def test_connection_churn_is_raised_by_a_client_that_keeps_reconnecting(broker):
    def step():
        for connection in [broker.connect() for _ in range(40)]:
            connection.drop()

    finding = raised(broker, "connection_churn", step)
    assert (finding["vhost"], finding["name"]) == (None, broker.api.get("overview")["node"])


def test_connection_churn_is_not_raised_by_many_that_stay(broker):
    for _ in range(60):
        broker.connect()
    assert_never(broker, "connection_churn", 3 * INTERVAL)


@pytest.mark.parametrize(
    ("setting", "raising", "clearing", "word"),
    [("memory-watermark", 1, 1 << 50, "memory"), ("disk-limit", 1 << 60, 1, "disk")],
)
def test_publishers_blocked_is_raised_for_as_long_as_an_alarm(broker, setting, raising, clearing, word):
    broker.api.put(f"node/{setting}", {"absolute": raising})
    assert word in raised(broker, "publishers_blocked")["message"]
    broker.api.put(f"node/{setting}", {"absolute": clearing})
    assert findings(broker) == []


def test_publishers_blocked_is_not_raised_by_a_full_queue(broker, ch):
    ch.declare_queue("full", {"x-max-length": 1, "x-overflow": "reject-publish"})
    fill(ch, "full", 50)
    assert findings(broker, "publishers_blocked") == []


def test_a_user_sees_only_the_findings_of_its_vhosts(broker, ch):
    ch.declare_queue("secret")
    fill(ch, "secret", 1)
    broker.api.put("vhosts/shop")
    assert len(findings(broker)) == 1
    assert broker.api.add_user("clerk", "monitoring", vhost="shop").get("findings") == []


@pytest.mark.parametrize(("ttl", "had_consumer"), [(86_400_000, False), (60_000, True)])
def test_a_work_queue_with_a_ttl_and_no_consumer_is_not_taken_for_a_delay(broker, ch, ttl, had_consumer):
    ch.declare_queue("dead")
    ch.declare_queue("work", dead_letters_to("dead") | {"x-message-ttl": ttl})
    if had_consumer:
        ch.cancel(ch.consume("work"))
    ch.put("work", range(100))
    assert raised(broker, "no_consumers")["name"] == "work"


def test_a_work_queue_behind_a_delay_is_not_taken_for_dead_letters(broker, ch):
    ch.declare_queue("work")
    ch.declare_queue("delay", dead_letters_to("work") | {"x-message-ttl": 1})
    ch.put("delay", range(100))
    ch.await_ready("work", 100)
    assert [(each["kind"], each["name"]) for each in findings(broker)] == [("no_consumers", "work")]


@pytest.mark.parametrize("exchange", ["absent", "amq.default"])
def test_a_dead_letter_exchange_that_does_not_exist_is_found_before_anything_is_lost(broker, ch, exchange):
    ch.declare_queue("work")
    broker.api.put("policies/%2F/p", {"pattern": "work", "definition": {"dead-letter-exchange": exchange}})
    finding = raised(broker, "dead_letters_dropped")
    assert finding["name"] == "work" and f"'{exchange}' does not exist" in finding["message"]
