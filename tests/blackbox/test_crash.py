"""kill -9 under confirmed load, twice, with every message accounted for."""

from collections import defaultdict
from random import Random

import pytest
from pika.spec import Basic

from traffic import KIB, PERSISTENT, declare_spread, number_of, numbered, read_all, read_until_hangup

pytestmark = pytest.mark.usefixtures("io_backend")

WINDOW = 300  # Unconfirmed publishes in flight when the broker dies.
BURST = 50
CONFIRMS_PER_LIFE = 1500


def size_of(number):
    return Random(number).choice([8, 24, 24, 300, KIB, KIB, 5 * KIB, 40 * KIB])


class Ledger:
    """Every message goes to every queue. Some of the queues are consumed while the load runs."""

    def __init__(self):
        self.published = 0
        self.confirmed = set()
        self.lives = []  # For each life of the broker: queue -> the (number, redelivered) that it delivered.

    def begin_life(self):
        self.lives.append(defaultdict(list))

    def record(self, queue, message):
        number = number_of(message)
        assert number < self.published and len(message.body) == size_of(number), f"message {number} was never sent"
        self.lives[-1][queue].append((number, message.redelivered))

    def load_until_killed(self, broker, consumed):
        self.begin_life()
        publisher, consumer = broker.channel().confirm_select(), broker.channel()
        consumer.qos(100)
        for queue in consumed:
            consumer.consume(queue, tag=queue)
        first = self.published

        def take_deliveries():
            messages = [consumer.delivery() for _ in consumer.pending(Basic.Deliver)]
            for message in messages:
                self.record(message.method.consumer_tag, message)
            return messages

        while len(publisher.confirms) < CONFIRMS_PER_LIFE:
            publisher.wait(lambda: publisher.published - len(publisher.confirms) < WINDOW, "confirms")
            consumer.connection.pump(0)
            if messages := take_deliveries():
                consumer.ack(messages[-1].tag, multiple=True)
            self.publish(publisher, BURST)
        self.publish(publisher, WINDOW)
        broker.kill()

        read_until_hangup(publisher.connection)
        read_until_hangup(consumer.connection)
        take_deliveries()
        assert all(publisher.confirms.values())
        self.confirmed.update(first + tag - 1 for tag in publisher.confirms)

    def publish(self, channel, count):
        frames = []
        for number in range(self.published, self.published + count):
            body = numbered(number, size_of(number))
            frames += channel.publish_frames("amq.fanout", "", body, delivery_mode=PERSISTENT)
        self.published += count
        channel.connection.send(b"".join(frames))

    def audit(self, queue):
        seen = set()
        for life in self.lives:
            numbers = [number for number, _ in life[queue]]
            assert numbers == sorted(set(numbers)), f"{queue} delivered out of order, or twice in one life"
            unflagged = [number for number, redelivered in life[queue] if number in seen and not redelivered]
            assert unflagged == [], f"{queue} delivered these again without the redelivered flag"
            seen.update(numbers)
        assert self.confirmed - seen == set(), f"{queue} lost confirmed messages"


@pytest.mark.parametrize("shard_counts", [(1, 1, 1), (4, 2, 3)], ids=str)
def test_every_confirmed_message_outlives_two_kills(new_broker, shard_counts):
    broker = new_broker(shards=shard_counts[0]).start()
    ch = broker.channel()
    queues = declare_spread(ch, 4)
    for queue in queues:
        ch.bind(queue, "amq.fanout")

    ledger = Ledger()
    for broker.shards in shard_counts[1:]:
        ledger.load_until_killed(broker, consumed=queues[:2])
        broker.start()

    ledger.begin_life()
    ch = broker.channel()
    for queue in queues:
        for message in read_all(ch, queue):
            ledger.record(queue, message)
        ledger.audit(queue)
