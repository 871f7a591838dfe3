"""A publisher and a consumer on every node, on several kinds of queue, and the account of every message.

The clients reconnect whenever their node goes away. They never publish a message twice, so a duplicate is the broker's.
"""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field

from pika.spec import Basic

import wire
from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import KIB, PERSISTENT
from workload import pump

WINDOW = 50  # Unconfirmed publishes on one channel.
PAUSE = 0.05  # Seconds between publishes on one channel.
RECOVERY_SECONDS = 90

# A message that is redelivered often must not be dropped for it.
REPLICATED = QUORUM | {"x-delivery-limit": -1}
SAFE_DEAD_LETTERS = dead_letter_to("dead") | {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
QUORUM_QUEUES = {
    "plain": REPLICATED,
    "priority": REPLICATED,
    "single": REPLICATED | {"x-single-active-consumer": True},
    "backlog": REPLICATED,  # Consumed only at the end.
    "expiring": REPLICATED | SAFE_DEAD_LETTERS | {"x-message-ttl": 500},  # Never consumed.
    "rejected": REPLICATED | SAFE_DEAD_LETTERS,  # Its consumers reject everything.
    "dead": REPLICATED,
    "later": REPLICATED,  # Bound to the delayed exchange.
}


@dataclass(frozen=True)
class Route:
    """One way for messages to go."""

    name: str
    arrives_in: str
    exchange: str = ""
    is_ordered: bool = True  # First deliveries come once, and in the order of publishing.


@dataclass(frozen=True)
class MessageId:
    route: str
    connection: int
    number: int

    @classmethod
    def of(cls, body):
        route, connection, number = body.partition(b";")[0].decode().split(",")
        return cls(route, int(connection), int(number))

    @property
    def body(self):
        """Mostly small, and now and then of many packets."""
        label = f"{self.route},{self.connection},{self.number};".encode()
        return label * (40 * KIB // len(label) if self.number % 50 == 0 else 10)


@dataclass
class Account:
    """What the clients saw of one route."""

    sent: set = field(default_factory=set)
    confirmed: set = field(default_factory=set)
    arrived: set = field(default_factory=set)
    first_deliveries: set = field(default_factory=set)


def classic_queue_of(node):
    return f"classic-{node.name[0]}"


class MixedLoad:
    """Use it as a context manager on a running cluster. Heal the cluster, then call `audit`."""

    def __init__(self, cluster):
        self.nodes = cluster.nodes
        routes = [Route(queue, queue) for queue in ("plain", "single", "backlog")]
        routes += [Route(queue, "dead", is_ordered=False) for queue in ("expiring", "rejected")]
        routes += [Route("priority", "priority", is_ordered=False), Route("later", "later", "delays", is_ordered=False)]
        # After a crash, a classic queue does not know which of its messages it had delivered.
        routes += [Route(queue, queue, is_ordered=False) for queue in map(classic_queue_of, self.nodes)]
        self.routes = {route.name: route for route in routes}
        self.accounts = {route.name: Account() for route in routes}
        self.connection_numbers = itertools.count()
        self.latest_confirmed = {}  # By node and route: when the newest confirmed message was sent.
        self.longest_wait = 0.0
        self.draining = threading.Event()
        self.ended = threading.Event()

    def __enter__(self):
        self.declare()
        self.pool = ThreadPoolExecutor(2 * len(self.nodes))
        self.publishers = [self.pool.submit(self.reconnecting, node, self.publish) for node in self.nodes]
        self.consumers = [self.pool.submit(self.reconnecting, node, self.consume) for node in self.nodes]
        return self

    def __exit__(self, *_):
        self.ended.set()
        self.pool.shutdown()

    def declare(self):
        for node in self.nodes:
            with closing(node.connect()) as connection:
                connection.channel().declare_queue(classic_queue_of(node))
        with closing(self.nodes[0].connect()) as connection:
            channel = connection.channel()
            for queue, arguments in QUORUM_QUEUES.items():
                channel.declare_queue(queue, arguments)
            channel.declare_exchange("delays", "x-delayed-message", {"x-delayed-type": "direct"}, durable=True)
            channel.bind("later", "delays", "later")

    # The account

    def check_clients(self):
        """Raises what a client has found wrong so far."""
        for client in self.publishers + self.consumers:
            if client.done():
                client.result()

    def await_service(self):
        """Waits until every node confirms new messages on every route."""
        since = time.monotonic()
        ways = list(itertools.product((node.name for node in self.nodes), self.routes))
        self.await_none(lambda: [way for way in ways if self.latest_confirmed.get(way, 0) < since], "not confirming")

    def audit(self):
        """Ends the load, accounts for every message, and returns a summary."""
        self.await_service()
        self.draining.set()
        self.await_none(lambda: [each for each in self.publishers if not each.done()], "publishes without an answer")
        self.await_none(self.missing, "confirmed and never delivered")
        self.await_none(self.unsettled_queues, "queues that are not empty and whole")
        confirmed = sum(len(account.confirmed) for account in self.accounts.values())
        sent = sum(len(account.sent) for account in self.accounts.values())
        return f"{confirmed} of {sent} confirmed and none lost, with a longest wait of {self.longest_wait:.1f} s"

    def missing(self):
        return [message for account in self.accounts.values() for message in account.confirmed - account.arrived]

    def unsettled_queues(self):
        def is_settled(queue):
            has_all_replicas = len(queue.get("online", ())) == len(queue.get("members", ()))
            return queue["state"] == "running" and queue.get("messages") == 0 and has_all_replicas

        queues = self.nodes[0].api.get("queues", columns="name,state,messages,members,online")
        return [queue for queue in queues if not is_settled(queue)]

    def await_none(self, find_wrong, what):
        def is_right():
            self.check_clients()
            time.sleep(0.1)
            return not find_wrong()

        with suppress(AssertionError):
            wait_for(is_right, what, RECOVERY_SECONDS)
            return
        self.check_clients()
        wrong = find_wrong()
        assert not wrong, f"{len(wrong)} {what}, such as {wrong[:10]}"

    # The clients

    def reconnecting(self, node, job):
        while not self.ended.is_set():
            with suppress(wire.ConnectionClosed, wire.Disconnected, OSError):
                connection = wire.Connection(node.client_host, node.ports["amqp"], "guest", "guest", "/")
                with closing(connection.sock):
                    connection.control.patience = RECOVERY_SECONDS
                    connection.login()
                    connection.tune_and_open()
                    return job(node, connection)
            time.sleep(0.1)

    def publish(self, node, connection):
        """Has a channel for each route, so that a queue which waits holds up no other."""
        number = next(self.connection_numbers)
        channels = {route: connection.channel().confirm_select() for route in self.routes.values()}
        unanswered = {route: {} for route in channels}  # Each message, with the time that it was sent.
        while not self.ended.is_set():
            for route, channel in channels.items():
                if not self.draining.is_set() and len(unanswered[route]) < WINDOW:
                    message = MessageId(route.name, number, channel.published + 1)
                    unanswered[route][message] = time.monotonic()
                    self.send(channel, route, message)
                pump(channel, 0)
                self.take_confirms(node, channel, unanswered[route])
            if self.draining.is_set() and not any(unanswered.values()):
                return
            time.sleep(PAUSE)

    def send(self, channel, route, message):
        self.accounts[route.name].sent.add(message)
        properties = {"delivery_mode": PERSISTENT}
        if route.name == "priority":
            properties["priority"] = message.number % 10
        if route.exchange:
            properties["headers"] = {"x-delay": 300}
        channel.publish(route.exchange, route.name, message.body, **properties)

    def take_confirms(self, node, channel, unanswered):
        for message in [message for message in unanswered if message.number in channel.confirms]:
            sent_at = unanswered.pop(message)
            self.longest_wait = max(self.longest_wait, time.monotonic() - sent_at)
            if channel.confirms[message.number]:
                self.accounts[message.route].confirmed.add(message)
                self.latest_confirmed[node.name, message.route] = sent_at

    def consume(self, node, connection):
        queues = [*QUORUM_QUEUES.keys() - {"expiring"}, classic_queue_of(node)]
        channels = {queue: connection.channel() for queue in sorted(queues)}
        for channel in channels.values():
            channel.qos(WINDOW)
        subscribed = set()
        newest = {}  # By route and publishing connection: the number of the latest first delivery here.
        while not self.ended.is_set():
            connection.pump(0.05)
            for queue, channel in channels.items():
                if queue not in subscribed and (queue != "backlog" or self.draining.is_set()):
                    # Without waiting for the answer, which needs the queue's majority.
                    channel.send(Basic.Consume(queue=queue, consumer_tag=queue))
                    subscribed.add(queue)
                if failure := connection.failure or channel.failure:
                    raise failure
                while channel.inbox:
                    command = channel.inbox.pop(0)
                    if not isinstance(command.method, Basic.ConsumeOk):
                        self.receive(channel, queue, command, newest)

    def receive(self, channel, queue, delivery, newest):
        assert isinstance(delivery.method, Basic.Deliver), f"the consumer of {queue} got {delivery.method}"
        message = MessageId.of(delivery.body)
        route, account = self.routes[message.route], self.accounts[message.route]
        assert message in account.sent and delivery.body == message.body, f"{queue} invented or damaged {message}"
        if queue == "rejected":
            channel.reject(delivery.tag, requeue=False)
            return
        assert queue == route.arrives_in, f"{message} arrived in {queue}"
        if route.is_ordered and not delivery.redelivered:
            publisher = (message.route, message.connection)
            assert message not in account.first_deliveries, f"{message} came again without the redelivered flag"
            assert message.number > newest.get(publisher, 0), f"{message} came out of order"
            account.first_deliveries.add(message)
            newest[publisher] = message.number
        account.arrived.add(message)
        channel.ack(delivery.tag)
