"""A queue argument is honoured or refused, unless RabbitMQ ignores it too."""

from pika.spec import Queue

from support import QUORUM, channel_error, letters

# The arguments, the one at fault, and something that the refusal must offer instead.
INVALID = [
    ({"x-max-priority": 256}, "x-max-priority", "255"),
    ({"x-message-ttl": -1}, "x-message-ttl", "0"),
    ({"x-expires": 0}, "x-expires", "1"),
    ({"x-max-length": "ten"}, "x-max-length", "0"),
    ({"x-overflow": "drop-tail"}, "x-overflow", "drop-lowest-priority"),
    ({"x-delivery-limit": "many"}, "x-delivery-limit", "integer"),
    ({"x-dead-letter-strategy": "exactly-once"}, "x-dead-letter-strategy", "at-least-once"),
    ({"x-dead-letter-routing-key": "k"}, "x-dead-letter-routing-key", "x-dead-letter-exchange"),
    ({"x-queue-type": "stream"}, "stream", "quorum"),
    ({"x-queue-type": "other"}, "x-queue-type", "quorum"),
    ({"x-max-age": "1D"}, "x-max-age", ""),
    ({"x-stream-max-segment-size-bytes": 1000}, "x-stream-max-segment-size-bytes", ""),
]

WITHOUT_EFFECT = [
    {"x-queue-mode": "lazy"},
    {"x-queue-version": 2},
    {"x-queue-leader-locator": "balanced"},
    {"x-queue-master-locator": "client-local"},
    QUORUM | {"x-queue-leader-locator": "client-local", "x-quorum-initial-group-size": 3},
]


def test_refusal_names_the_argument_and_what_is_allowed_and_creates_nothing(broker, subtests):
    for number, (arguments, culprit, allowed) in enumerate(INVALID):
        with subtests.test(str(arguments)):
            ch = broker.channel()
            with channel_error(406, Queue.Declare, culprit):
                ch.declare_queue("q" * (number + 1), arguments)
            assert allowed in ch.failure.close.reply_text
            with channel_error(404, Queue.Declare):
                ch.connection.channel().ready("q" * (number + 1))


def test_arguments_that_mean_nothing_on_one_node_are_accepted(ch):
    for arguments in WITHOUT_EFFECT:
        ch.declare_queue("q", arguments)
        ch.put("q", "ab")
        assert letters(ch.collect("q", 2)) == "ab"
        ch.delete_queue("q")


def test_retry_arguments_that_make_no_sense_get_a_warning(broker, ch):
    ch.declare_queue("sound", {"x-delayed-retry-type": "all", "x-delayed-retry-min": 10})
    ch.declare_queue("misspelt", {"x-delayed-retry-type": "al", "x-delayed-retry-min": 10})
    (warning,) = [line for line in broker.log.splitlines() if "retries are not delayed" in line]
    assert "misspelt" in warning
