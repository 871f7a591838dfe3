"""A steady load on the quorum queues of a cluster, and the account of every message in it."""

import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pika.spec import Basic

from harness.patience import wait_for
from support import QUORUM
from traffic import PERSISTENT, number_of, numbered, read_all
from wire import ConnectionClosed, Disconnected

WINDOW = 40
BODY_BYTES = 200


def leader(node, queue):
    """The name of a quorum queue's leader, once `node` knows of one."""
    return wait_for(lambda: node.api.get(f"queues/%2F/{queue}", columns="leader").get("leader"), f"a leader of {queue}")


def declare_led_by_each(cluster, prefix, arguments=None):
    """Declares a quorum queue for each node to lead, and returns their names in the order of the nodes."""
    first, queues = cluster.nodes[0], [f"{prefix}{number}" for number in range(3)]
    channel = first.channel()
    for queue in queues:
        channel.declare_queue(queue, QUORUM | (arguments or {}))
    led = {leader(first, queue): queue for queue in queues}
    assert len(led) == 3, f"the leaders are not spread: {led}"
    return [led[node.name] for node in cluster.nodes]


class Workload:
    """Publishes each message to six queues. Every node leads one that is consumed, and one that keeps all it gets.

    The clients are on `node`, and must stay connected. If they `roam`, they move on to the next node that has them.
    """

    def __init__(self, cluster, node, roam=False):
        self.cluster, self.node, self.roam = cluster, node, roam
        self.consumed, self.kept = declare_led_by_each(cluster, "consumed"), declare_led_by_each(cluster, "kept")
        channel = node.channel()
        for queue in self.consumed + self.kept:
            channel.bind(queue, "amq.fanout")
        self.sent = 0
        self.confirmed = set()
        self.received = defaultdict(set)
        self.first_deliveries = defaultdict(list)
        self.runs = []  # The first number that each of the publisher's connections sent.
        self.longest_wait = 0.0
        self.enough, self.ended = threading.Event(), threading.Event()

    def __enter__(self):
        self.pool = ThreadPoolExecutor()
        self.publisher, self.consumer = (self.pool.submit(self.stay, job) for job in (self.publish, self.consume))
        return self

    def __exit__(self, *_):
        self.enough.set()
        self.ended.set()
        self.pool.shutdown()

    def advance(self, count=3 * WINDOW):
        """Waits until so many more messages have been sent, confirmed and delivered from each consumed queue."""
        goal = self.sent + count
        tallies = [self.confirmed, *(self.received[queue] for queue in self.consumed)]
        self.wait(lambda: all(max(tally.copy(), default=0) >= goal for tally in tallies), f"message {goal}")

    def audit(self):
        """Ends the load, and accounts for every message."""
        self.enough.set()
        self.wait(self.publisher.done, "the last confirms")
        self.wait(lambda: all(self.confirmed <= self.received[queue] for queue in self.consumed), "all deliveries")
        sent, api = set(range(self.sent)), self.node.api
        self.wait(lambda: not any(api.get(f"queues/%2F/{queue}")["messages"] for queue in self.consumed), "all acks")
        self.ended.set()
        self.consumer.result()
        assert self.roam or self.confirmed == sent, f"nacked: {sorted(sent - self.confirmed)}"
        for queue in self.consumed:
            assert self.received[queue] <= sent, f"{queue} invented messages"
            self.assert_once_and_in_order(self.first_deliveries[queue], queue)
        for queue in self.kept:
            numbers = [number_of(message) for message in read_all(self.node.channel(), queue)]
            assert self.confirmed <= set(numbers) <= sent, f"{queue} lost {sorted(self.confirmed - set(numbers))}"
            self.assert_once_and_in_order(numbers, queue)
        print(f"{len(self.confirmed)} of {self.sent} confirmed, with a longest wait of {self.longest_wait:.2f} s")

    def assert_once_and_in_order(self, numbers, queue):
        for start, end in zip(self.runs, [*self.runs[1:], self.sent], strict=True):
            run = [number for number in numbers if start <= number < end]
            assert run == sorted(set(run)), f"{queue} repeated or reordered a publisher's messages"

    def wait(self, is_done, what):
        def probe():
            is_over = is_done()
            for client in (self.publisher, self.consumer):
                if client.done():
                    client.result()
            return is_over

        wait_for(probe, what)

    def stay(self, job):
        node = self.node
        while not self.ended.is_set():
            try:
                with closing((connection := node.connect()).sock):
                    return job(connection.channel())
            except (ConnectionClosed, Disconnected, ConnectionError):
                if not self.roam:
                    raise
                node = self.cluster.nodes[self.cluster.nodes.index(node) - 1]
                time.sleep(0.02)

    def publish(self, channel):
        channel.confirm_select()
        first, heard_at = self.sent, time.monotonic()
        self.runs.append(first)
        while not self.ended.is_set():
            answered = len(channel.confirms)
            if self.enough.is_set() and answered == channel.published:
                return
            if not self.enough.is_set() and channel.published - answered < WINDOW:
                self.sent += 1
                channel.publish("amq.fanout", "", numbered(self.sent - 1, BODY_BYTES), delivery_mode=PERSISTENT)
            pump(channel, 0.002)
            if len(channel.confirms) > answered:
                fresh = list(channel.confirms.items())[answered:]
                self.confirmed.update(first + number - 1 for number, is_ack in fresh if is_ack)
                self.longest_wait, heard_at = max(self.longest_wait, time.monotonic() - heard_at), time.monotonic()

    def consume(self, channel):
        channel.qos(WINDOW)
        for queue in self.consumed:
            channel.consume(queue, tag=queue)
        while not self.ended.is_set():
            pump(channel, 0.02)
            while channel.inbox:
                message = channel.inbox.pop(0)
                assert isinstance(message.method, Basic.Deliver), f"the consumer got {message.method}"
                queue, number = message.method.consumer_tag, number_of(message)
                self.received[queue].add(number)
                if not message.redelivered:
                    self.first_deliveries[queue].append(number)
                channel.ack(message.tag)


def pump(channel, seconds):
    channel.connection.pump(seconds)
    if failure := channel.connection.failure or channel.failure:
        raise failure
