"""Priorities and length limits beyond RabbitMQ's, and both across a restart."""

import pytest

from support import QUORUM, deaths, letters
from traffic import declare_with_dead_letters, read_all, store

DROP_LOWEST = {"x-max-priority": 9, "x-overflow": "drop-lowest-priority"}


def store_with(channel, queue, **priorities):
    for body, priority in priorities.items():
        store(channel, queue, body, priority=priority)


@pytest.mark.parametrize("limit", ["x-max-length", "x-max-length-bytes"])
def test_drop_lowest_priority_drops_the_oldest_of_the_lowest_level(ch, limit):
    declare_with_dead_letters(ch, DROP_LOWEST | {limit: 3})
    store_with(ch, "work", a=9, b=1, c=1, d=5, e=0, f=5)
    assert letters(ch.drain("work")) == "adf"
    dropped = ch.collect("dead", 3)
    assert letters(dropped) == "bec"
    assert deaths(dropped[0]) == [("work", "maxlen", 1)]


def test_drop_head_still_drops_the_most_urgent(ch):
    ch.declare_queue("q", {"x-max-priority": 9, "x-max-length": 2})
    store_with(ch, "q", a=1, b=9, c=5)
    assert letters(ch.drain("q")) == "ca"


def test_priorities_and_limits_hold_across_a_restart(broker, ch, reboot):
    ch.declare_queue("q", DROP_LOWEST | {"x-max-length": 4})
    store_with(ch, "q", a=1, b=200, c=5, d=1, e=9)
    ch = reboot(broker).channel().confirm_select()
    store_with(ch, "q", f=5)
    assert letters(read_all(ch, "q")) == "becf"


def test_refused_message_is_not_there_after_a_crash_and_the_queue_is_still_full(broker, ch):
    ch.declare_queue("q", {"x-max-length-bytes": 4, "x-overflow": "reject-publish"})
    ch.put("q", ["ab", "cd", "ef"], delivery_mode=2)
    assert ch.outcomes() == [True, True, False]
    ch = broker.crash().channel().confirm_select()
    ch.put("q", ["gh"])
    assert ch.outcomes() == [False]
    assert letters(ch.drain("q")) == "abcd"


def test_quorum_queue_has_32_strict_levels_with_4_as_the_default(broker, ch):
    ch.declare_queue("q", QUORUM | {"x-max-priority": 2})
    store_with(ch, "q", a=0, b=3, c=None, d=4, e=5, f=30, g=31, h=255, i=31, j=None)
    assert letters(read_all(broker.crash().channel(), "q")) == "ghifecdjba"
