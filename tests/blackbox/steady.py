"""One publisher that goes on in the background, and knows which of its numbered messages are confirmed."""

import threading
from contextlib import suppress

from harness.patience import wait_for
from traffic import PERSISTENT, numbered
from wire import ConnectionClosed, Disconnected

WINDOW = 20


class SteadyPublisher:
    """It ends with the `with` block, or when its node dies."""

    def __init__(self, node, exchange, key, first=0):
        self.channel, self.address = node.channel().confirm_select(), (exchange, key)
        self.first = self.sent = first
        self.confirmed, self.nacked = set(), set()
        self.enough = threading.Event()
        self.thread = threading.Thread(target=self.run)

    def __enter__(self):
        self.thread.start()
        self.advance()
        return self

    def __exit__(self, *_):
        self.enough.set()
        self.thread.join()

    def advance(self):
        goal = len(self.confirmed) + 3 * WINDOW
        wait_for(lambda: len(self.confirmed) >= goal, "more confirms")

    def run(self):
        with suppress(ConnectionClosed, Disconnected, ConnectionError):
            while not self.enough.wait(0.002):
                start = self.sent
                for number in range(start, start + WINDOW):
                    self.sent += 1
                    self.channel.publish(*self.address, numbered(number, 200), delivery_mode=PERSISTENT)
                for number, is_ack in enumerate(self.channel.outcomes()[-WINDOW:], start):
                    (self.confirmed if is_ack else self.nacked).add(number)
