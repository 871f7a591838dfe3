"""A dead letter may be duplicated by a crash, but is never lost on its way to another shard."""

import pytest

from support import QUORUM, dead_letter_to, deaths, letters
from traffic import KIB, declare_with_dead_letters, number_of, numbered, read_all, store
from wire import eventually

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once"}
HOLDS_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}

on_both_kinds = pytest.mark.parametrize(
    "kind", [{}, QUORUM | {"x-overflow": "reject-publish"}], ids=["classic", "quorum"]
)


def reject_all(channel, queue):
    while message := channel.get(queue):
        channel.reject(message.tag, requeue=False)


@pytest.mark.parametrize("moved_before_the_kill", [1, 1000])
def test_crash_loses_no_dead_letter_in_transit(broker, ch, moved_before_the_kill):
    count = 2000
    declare_with_dead_letters(ch)
    store(ch, "work", [numbered(number, 2 * KIB) for number in range(count)])
    ch.consume("work")
    ch.nack(ch.deliveries(count)[-1].tag, multiple=True, requeue=False)
    while ch.ready("dead") < moved_before_the_kill:
        pass

    ch = broker.crash().channel()
    ch.consume("work", no_ack=True)
    ch.consume("dead", no_ack=True)
    missing = set(range(count))
    while missing:
        missing.discard(number_of(ch.delivery()))


def test_clean_stop_neither_loses_nor_duplicates_dead_letters(broker, ch):
    declare_with_dead_letters(ch)
    store(ch, "work", "abc")
    reject_all(ch, "work")
    ch.await_ready("dead", 3)
    ch = broker.restart().channel()
    messages = read_all(ch, "dead")
    assert (letters(messages), ch.ready("work")) == ("abc", 0)
    assert deaths(messages[0]) == [("work", "rejected", 1)]


def test_missing_or_refusing_target_drops_the_dead_letter(broker, ch):
    ch.declare_queue("dead", HOLDS_ONE)
    ch.declare_queue("refused", dead_letter_to("dead"))
    ch.declare_queue("unrouted", {"x-dead-letter-exchange": "absent"})
    for queue in ("refused", "unrouted"):
        store(ch, queue, "ab")
        reject_all(ch, queue)
    ch.await_ready("dead", 1)

    ch = broker.restart().channel()
    assert [letters(ch.drain(queue)) for queue in ("dead", "refused", "unrouted")] == ["a", "", ""]


@on_both_kinds
def test_at_least_once_waits_for_a_missing_target(ch, kind):
    ch.declare_queue("work", kind | AT_LEAST_ONCE | {"x-dead-letter-exchange": "late"})
    store(ch, "work", "abc")
    reject_all(ch, "work")
    assert ch.ready("work") == 0
    ch.declare_exchange("late", "fanout")
    ch.declare_queue("dead")
    ch.bind("dead", "late")
    assert sorted(letters(ch.collect("dead", 3))) == list("abc")


@on_both_kinds
def test_at_least_once_waits_for_a_refusing_target(ch, kind):
    ch.declare_queue("work", kind | AT_LEAST_ONCE | dead_letter_to("dead"))
    ch.declare_queue("dead", HOLDS_ONE)
    store(ch, "work", "ab")
    reject_all(ch, "work")
    assert letters(ch.await_get("dead", no_ack=True) for _ in range(2)) == "ab"


def test_waiting_dead_letter_outlives_a_restart(broker, ch, reboot):
    ch.declare_queue("work", AT_LEAST_ONCE | dead_letter_to("dead"))
    store(ch, "work", "a")
    reject_all(ch, "work")
    store(ch, "work", "z")

    ch = reboot(broker).channel()
    ch.declare_queue("dead")
    # It is either still on its way, or back in `work` to be rejected again.
    eventually(lambda: ch.ready("work") + ch.ready("dead"), 2)
    assert sorted(letters(ch.drain("work") + ch.drain("dead"))) == ["a", "z"]
