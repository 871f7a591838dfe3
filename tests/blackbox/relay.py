"""A TCP relay in front of one broker's AMQP port, which keeps its address when the broker restarts, and can be cut."""

import socket
import threading
from contextlib import suppress

from harness.broker import HOST


class Relay:
    def __init__(self, broker):
        self.broker, self.sockets, self.is_silent = broker, [], False
        self.abandoned, self.kept_open = set(), []
        self.listener = socket.create_server((HOST, 0))
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def uri(self, query=""):
        return f"amqp://guest:guest@{HOST}:{self.port}/%2F{query}"

    def cut(self):
        """Resets the connections that are open. What is on its way is lost."""
        while self.sockets:
            with suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)

    def cut_on_callers_side(self):
        """As `cut`, but the broker is not told, and hears no more."""
        self.abandoned.update(self.sockets)
        self.kept_open += [callee.dup() for callee in self.sockets[1::2]]
        for caller in self.sockets[::2]:
            caller.shutdown(socket.SHUT_RDWR)

    def close(self):
        for callee in self.kept_open:
            callee.close()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.cut()

    def accept(self):
        with suppress(OSError):
            while True:
                caller, _ = self.listener.accept()
                threading.Thread(target=self.serve, args=(caller,), daemon=True).start()

    def serve(self, caller):
        with suppress(OSError, KeyError), caller, socket.create_connection((HOST, self.broker.ports["amqp"])) as callee:
            self.sockets += [caller, callee]
            back = threading.Thread(target=self.carry, args=(callee, caller), daemon=True)
            back.start()
            self.carry(caller, callee)
            back.join()

    def carry(self, source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                if not self.is_silent:
                    sink.sendall(data)
        with suppress(OSError):
            if not self.is_silent and sink not in self.abandoned:
                sink.shutdown(socket.SHUT_RDWR)
