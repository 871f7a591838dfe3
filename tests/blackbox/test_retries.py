"""Delivery limits, delayed retries and consumer timeouts, on every kind of queue."""

import pytest
from pika.spec import Basic

from support import QUORUM, deaths, letters
from traffic import Stopwatch, declare_with_dead_letters, store
from wire import ChannelClosed

AN_HOUR = 3_600_000

on_both_kinds = pytest.mark.parametrize("kind", [{}, QUORUM], ids=["classic", "quorum"])


def give_back(broker, how):
    """Takes the next message of `work` on a new connection, and returns it to the queue."""
    channel = broker.channel()
    message = channel.await_get("work")
    match how:
        case "nack":
            channel.nack(message.tag)
        case "reject":
            channel.reject(message.tag)
        case "close":
            channel.close()
        case "drop":
            channel.connection.drop()
    if how in ("nack", "reject"):
        channel.ready("work")
    return message


def retry(on, min_ms, **more):
    return {"x-delayed-retry-type": on, "x-delayed-retry-min": min_ms} | more


@on_both_kinds
def test_every_kind_of_return_counts_towards_the_delivery_limit(broker, ch, kind):
    declare_with_dead_letters(ch, kind | {"x-delivery-limit": 3})
    store(ch, "work", "a")
    seen = [give_back(broker, how) for how in ("nack", "reject", "close", "drop")]
    assert [message.redelivered for message in seen] == [False, True, True, True]
    assert deaths(ch.await_get("dead")) == [("work", "delivery_limit", 1)]
    assert ch.get("work") is None


def test_classic_queue_has_no_delivery_limit_by_default(ch):
    declare_with_dead_letters(ch)
    store(ch, "work", "a")
    ch.consume("work")
    for _ in range(50):
        ch.reject(ch.delivery().tag)
    assert ch.delivery().text == "a"


@on_both_kinds
def test_returns_are_remembered_across_a_restart(broker, ch, reboot, kind):
    declare_with_dead_letters(ch, kind | {"x-delivery-limit": 2})
    store(ch, "work", "a")
    give_back(broker, "nack")
    give_back(broker, "reject")
    store(ch, "work", "z")  # Its confirm shows that the log is synced past the returns.

    ch = reboot(broker).channel()
    assert give_back(broker, "nack").text == "a"
    assert ch.await_get("dead").text == "a"
    assert letters(ch.drain("work")) == "z"


@on_both_kinds
def test_retry_delay_grows_with_each_return(ch, kind):
    ch.declare_queue("work", kind | retry("all", 150, **{"x-delayed-retry-max": AN_HOUR}))
    store(ch, "work", "a")
    ch.consume("work")
    message = ch.delivery()
    for returns in (1, 2, 3):
        watch = Stopwatch()
        ch.nack(message.tag)
        message = ch.delivery()
        assert watch.ms >= 150 * returns
        assert (message.text, message.redelivered) == ("a", True)


@pytest.mark.parametrize("cap", [{}, {"x-delayed-retry-max": 20}], ids=["default", "given"])
def test_retry_delay_is_capped(ch, cap):
    ch.declare_queue("work", retry("all", 10) | cap)
    store(ch, "work", "a")
    ch.consume("work")
    watch = Stopwatch()
    for _ in range(100):
        ch.nack(ch.delivery().tag)
    assert 990 <= watch.ms < 10 * sum(range(100)), "without a cap, the delays alone add up to the upper bound"


@pytest.mark.parametrize(
    ("on", "delayed"),
    [("disabled", ""), ("all", "nack reject drop"), ("failed", "reject drop"), ("returned", "nack")],
)
def test_retry_type_picks_the_returns_that_wait_while_other_messages_flow(broker, ch, on, delayed):
    ch.declare_queue("work", retry(on, AN_HOUR))
    for how in ("nack", "reject", "drop"):
        store(ch, "work", [how])
        assert give_back(broker, how).text == how
        if how in delayed:
            tag = ch.consume("work", no_ack=True)
            store(ch, "work", ["other"])
            assert letters(ch.exactly(1)) == "other"
            ch.cancel(tag)
        else:
            assert ch.await_get("work", no_ack=True).text == how


def test_retry_delay_holds_across_a_restart(broker, ch, reboot):
    ch.declare_queue("work", retry("all", 2000))
    store(ch, "work", "a")
    watch = Stopwatch()
    give_back(broker, "nack")
    store(ch, "work", "z")  # Its confirm shows that the log is synced past the return.

    ch = reboot(broker).channel()
    ch.consume("work")
    while ch.delivery().text != "a":
        pass
    assert watch.ms >= 2000


def test_waiting_retry_still_expires_and_is_purged(broker, ch):
    declare_with_dead_letters(ch, retry("all", AN_HOUR))
    store(ch, "work", "a")
    give_back(broker, "nack")
    assert ch.purge("work") == 1
    store(ch, "work", "b", expiration="2000")
    give_back(broker, "nack")
    letter = ch.await_get("dead")
    assert (letter.text, deaths(letter)) == ("b", [("work", "expired", 1)])


@pytest.mark.parametrize(
    ("config", "arguments"),
    [("consumer_timeout = 1000", {}), ("", {"x-consumer-timeout": 1000}), ("", QUORUM | {"x-consumer-timeout": 1000})],
    ids=["setting", "argument", "quorum"],
)
def test_consumer_timeout_cancels_only_that_consumer_and_requeues(new_broker, config, arguments):
    ch = new_broker(config).start().channel().confirm_select()
    ch.declare_queue("work", arguments)
    ch.declare_queue("other", arguments)
    ch.consume("work", tag="slow")
    ch.consume("other", tag="idle")
    watch = Stopwatch()
    store(ch, "work", "ab")
    ch.deliveries(2)

    assert ch.take(Basic.Cancel).method.consumer_tag == "slow"
    assert watch.ms >= 1000
    assert [(m.text, m.redelivered) for m in ch.collect("work", 2)] == [("a", True), ("b", True)]
    store(ch, "other", "c")
    assert ch.delivery().method.consumer_tag == "idle"


def test_ack_that_comes_after_the_timeout_is_harmless(broker, ch):
    ch.declare_queue("work", {"x-consumer-timeout": 1000})
    ch.consume("work")
    store(ch, "work", "a")
    late = ch.delivery()
    ch.take(Basic.Cancel)
    ch.await_ready("work", 1)
    ch.ack(late.tag)
    assert letters(ch.drain("work")) == "a"


def test_consumer_timeout_closes_the_channel_of_a_client_without_cancel_notification(broker, ch):
    ch.declare_queue("work", {"x-consumer-timeout": 200})
    store(ch, "work", "a")
    old = broker.channel(capabilities={})
    old.consume("work")
    with pytest.raises(ChannelClosed, match="406 PRECONDITION_FAILED.*timed out"):
        old.await_close()
    assert ch.await_get("work").redelivered


def test_consumer_that_keeps_acking_outlives_the_timeout(ch):
    ch.declare_queue("work", {"x-consumer-timeout": 2000})
    ch.consume("work")
    watch = Stopwatch()
    store(ch, "work", "a")
    while watch.ms < 2500:
        store(ch, "work", "a")  # One is always held, but never the same one for long.
        ch.ack(ch.delivery().tag)
        watch.sleep_until(watch.ms + 50)
    assert ch.consumers("work") == 1
