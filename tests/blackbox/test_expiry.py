"""Messages expire on time wherever they stand, never early, and deadlines hold across a restart."""

import pytest
from pika.spec import Queue

from support import QUORUM, channel_error, dead_letter_to, deaths, letters, numbers
from traffic import Stopwatch, declare_with_dead_letters, read_all, store
from wire import eventually

AN_HOUR = "3600000"


@pytest.mark.parametrize("arguments", [{}, {"x-max-priority": 9}, QUORUM], ids=["classic", "priority", "quorum"])
def test_message_expires_behind_a_longer_lived_or_more_urgent_one(ch, arguments):
    declare_with_dead_letters(ch, arguments)
    ch.consume("dead")
    store(ch, "work", "a", expiration=AN_HOUR, priority=9)
    watch = Stopwatch()
    store(ch, "work", "b", expiration="300", priority=1)
    store(ch, "work", "c", priority=1)
    letter = ch.delivery()
    assert watch.ms >= 300
    assert (letter.text, deaths(letter)) == ("b", [("work", "expired", 1)])
    assert letters(ch.collect("work", 2)) == "ac"


def test_expired_message_leaves_the_count_and_frees_its_room(ch):
    ch.declare_queue("q", {"x-max-length": 2, "x-overflow": "reject-publish"})
    store(ch, "q", "a")
    store(ch, "q", "b", expiration="50")
    ch.await_ready("q", 1)
    store(ch, "q", "c")
    assert letters(ch.drain("q")) == "ac"


def test_messages_that_fall_due_together_die_in_order(ch):
    declare_with_dead_letters(ch, {"x-message-ttl": 100})
    store(ch, "work", range(3000))
    ch.await_ready("dead", 3000)
    assert numbers(read_all(ch, "dead")) == list(range(3000))


def test_what_fell_due_while_the_broker_was_down_is_dead_lettered(broker, ch):
    ch.declare_exchange("graveyard", "fanout", durable=True)
    ch.declare_queue("by-queue", {"x-dead-letter-exchange": "graveyard", "x-message-ttl": 1500})
    ch.declare_queue("dead")
    ch.declare_queue("by-message", {"x-dead-letter-exchange": "graveyard"})
    ch.bind("dead", "graveyard")
    store(ch, "by-queue", "a")
    store(ch, "by-message", "b", expiration=AN_HOUR)
    store(ch, "by-message", "c", expiration="1500")
    watch = Stopwatch()
    broker.kill()
    watch.sleep_until(1600)

    ch = broker.start().channel()
    assert (letters(ch.drain("by-queue")), letters(ch.drain("by-message"))) == ("", "b")
    eventually(lambda: ch.ready("dead") >= 2, True)
    assert set(letters(ch.drain("dead"))) == {"a", "c"}


def test_restart_does_not_bring_a_deadline_forward(broker, ch, reboot):
    declare_with_dead_letters(ch)
    watch = Stopwatch()
    store(ch, "work", "a", expiration="2000")
    assert reboot(broker).channel().await_get("dead").text == "a"
    assert watch.ms >= 2000


def test_expired_messages_do_not_die_again_after_a_restart(broker, ch):
    declare_with_dead_letters(ch, {"x-message-ttl": 1})
    store(ch, "work", "abc")
    assert letters(ch.collect("dead", 3)) == "abc"
    ch = broker.restart().channel()
    ch.consume("dead")
    ch.assert_quiet()


def test_unused_queue_still_expires_after_a_crash(broker, ch):
    ch.declare_queue("q", {"x-expires": 1000})
    broker.crash()
    eventually(lambda: broker.api.get("queues"), [])
    with channel_error(404, Queue.Declare):
        broker.channel().ready("q")


def test_retry_topology_keeps_counting_across_a_crash(broker, ch):
    ch.declare_queue("main", dead_letter_to("retry"))
    ch.declare_queue("retry", dead_letter_to("main") | {"x-message-ttl": 50})
    store(ch, "main", "a")
    ch.reject(ch.get("main").tag, requeue=False)
    assert deaths(ch.await_get("main")) == [("retry", "expired", 1), ("main", "rejected", 1)]
    store(ch, "main", "z")  # Its confirm shows that the log of `main` is synced past the returned message.

    ch = broker.crash().channel()
    # The crash may also have left a copy that is one step behind.
    while (message := ch.await_get("main")).headers.get("x-death", [{}])[0].get("count") != 2:
        if message.text == "a":
            ch.reject(message.tag, requeue=False)
    assert deaths(message) == [("retry", "expired", 2), ("main", "rejected", 2)]
