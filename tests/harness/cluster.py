"""Three real nodes on loopback and, if asked for, a proxy in front of each that can cut it off from the others."""

import socket
import threading
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress

from harness.broker import FREE_PORTS, Broker
from harness.patience import wait_for

# A node dials from its own address, which is how a proxy knows who calls.
HOSTS = ("127.0.0.11", "127.0.0.12", "127.0.0.13")


class Network:
    """Carries the links between nodes. A cut is silent, as a pulled cable is: nothing is closed and nothing passes."""

    def __init__(self) -> None:
        self._isolated: set[str] = set()
        self._changed = threading.Condition()
        self._listeners: list[socket.socket] = []

    def front(self, host: str, port: int) -> int:
        """Returns a port of `host` that leads to `port`."""
        listener = socket.create_server((host, 0))
        self._listeners.append(listener)
        threading.Thread(target=self._accept, args=(listener, host, port), daemon=True).start()
        return int(listener.getsockname()[1])

    def isolate(self, *hosts: str) -> None:
        """Cuts these hosts off from all others, and joins the rest."""
        with self._changed:
            self._isolated = set(hosts)
            self._changed.notify_all()

    def close(self) -> None:
        self.isolate()
        for listener in self._listeners:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _accept(self, listener: socket.socket, host: str, port: int) -> None:
        with suppress(OSError):
            while True:
                caller, (source, _) = listener.accept()
                threading.Thread(target=self._connect, args=(caller, source, host, port), daemon=True).start()

    def _connect(self, caller: socket.socket, source: str, host: str, port: int) -> None:
        with suppress(OSError), caller, socket.create_connection((host, port), source_address=(source, 0)) as callee:
            back = threading.Thread(target=self._carry, args=(callee, caller, {source, host}), daemon=True)
            back.start()
            self._carry(caller, callee, {source, host})
            back.join()

    def _carry(self, source: socket.socket, sink: socket.socket, ends: set[str]) -> None:
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                self._await_passage(ends)
                sink.sendall(data)
        self._await_passage(ends)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def _await_passage(self, ends: set[str]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not ends & self._isolated)


class Node(Broker):
    name: str
    host: str

    def close(self) -> None:
        """A clean stop would wait a while for the nodes that have already gone."""
        try:
            if self._process:
                self.kill()
        finally:
            super().close()


class Cluster:
    """The nodes a, b and c, which are not yet started."""

    def __init__(self, shards: Sequence[int] = (1, 2, 1), *, proxied: bool = False) -> None:
        self._cleanup = ExitStack()
        self._network = self._cleanup.enter_context(closing(Network()))
        self.nodes = [self._cleanup.enter_context(closing(Node(shards=count))) for count in shards]
        for node, letter, host in zip(self.nodes, "abc", HOSTS, strict=True):
            port = self._reserve_port(host)
            node.name, node.host = f"{letter}@{host}:{self._network.front(host, port) if proxied else port}", host
            (secret := node.home / "secret").write_text("a secret of some length\n")
            node.flags = (*FREE_PORTS, "--node-name", node.name, "--cluster-secret-file", str(secret))
            node.config = f"distribution.listener.interface = {host}\ndistribution.listener.port_range.min = {port}\n"

    def start(self, members: Sequence[Node] | None = None) -> "Cluster":
        """Starts all the nodes, or some, as one cluster."""
        members = members or self.nodes
        listed = [f"cluster_formation.classic_config.nodes.{at} = {node.name}\n" for at, node in enumerate(members, 1)]
        for node in members:
            node.config += "".join(listed)
            node.launch()
        for node in members:
            node.await_start()
        self.await_running(members)
        return self

    def await_running(self, nodes: Sequence[Node] | None = None) -> None:
        """Waits until each of these nodes sees just these as running."""
        nodes = nodes or self.nodes
        names = {node.name for node in nodes}

        def seen_by(node: Node) -> set[str]:
            return {each["name"] for each in node.api.get("nodes") if each["running"]}

        wait_for(lambda: all(seen_by(node) == names for node in nodes), f"{names} to be the running nodes")

    def named(self, name: str) -> Node:
        return next(node for node in self.nodes if node.name == name)

    def others(self, node: Node) -> list[Node]:
        return [other for other in self.nodes if other is not node]

    def isolate(self, node: Node) -> None:
        self._network.isolate(node.host)

    def heal(self) -> None:
        self._network.isolate()

    def close(self) -> None:
        self._cleanup.close()

    def _reserve_port(self, host: str) -> int:
        """A socket that is bound and not listening keeps its port from others, and shares it with the node."""
        holder = self._cleanup.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host, 0))
        return int(holder.getsockname()[1])
