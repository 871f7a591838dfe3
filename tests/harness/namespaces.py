"""Real nodes, each in a network namespace of its own, on links that a test can cut, slow down or make lossy.

    node a ── peers ──┐                    ┌── clients ── node a
    node b ── peers ──┤ bridge      bridge ├── clients ── node b        the test is on the clients' bridge
    node c ── peers ──┘                    └── clients ── node c

Faults touch only the links between peers, so clients always reach every node.

The namespaces have no names and no way out to the machine's network. Only descriptors of this process and the nodes
themselves keep them, and the nodes die with this process. So runs cannot meet, and nothing is left after any exit.
"""

import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from string import ascii_lowercase

from harness.cluster import Cluster, Node

CLONE_NEWNET = 0x40000000
LIBC = ctypes.CDLL(None, use_errno=True)
AMQP_PORT = 5672
TEST_ADDRESS = "10.2.0.254"


def _check(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Namespace:
    """The network namespace that the calling thread is in now."""

    def __init__(self) -> None:
        self._descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"

    @classmethod
    def create(cls) -> "Namespace":
        """A new one. Raises `PermissionError` without the rights."""
        with closing(cls()) as original:
            _check(LIBC.unshare(CLONE_NEWNET))
            try:
                return cls()
            finally:
                original.enter()

    def enter(self) -> None:
        """Moves the calling thread here. The threads and processes that it starts from then on follow it."""
        _check(LIBC.setns(self._descriptor, CLONE_NEWNET))

    @property
    def wrapper(self) -> list[str]:
        """The start of a command that runs here."""
        return ["nsenter", f"--net={self.path}"]

    def run(self, tool: str, script: Iterable[str]) -> None:
        """Gives `ip`, `tc` or `nft` a script, one command to a line."""
        program = shutil.which(tool, path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, f"{tool} is missing: run tests/install"
        text = "".join(f"{line}\n" for line in script)
        command = [*self.wrapper, program, "-f" if tool == "nft" else "-batch", "-"]
        done = subprocess.run(command, input=text, capture_output=True, text=True)
        assert done.returncode == 0, f"{tool} failed on:\n{text}{done.stderr}"

    def close(self) -> None:
        os.close(self._descriptor)


def missing_rights() -> str | None:
    """Why this process may not make namespaces, if it may not."""
    try:
        Namespace.create().close()
    except PermissionError as error:
        return f"network namespaces need root, or CAP_SYS_ADMIN and CAP_NET_ADMIN: {error.strerror}"
    return None


class NamespaceCluster(Cluster):
    """The nodes a, b, c and so on, one for each shard count, which are not yet started.

    The thread that makes the cluster is in the clients' network until it calls `close`, and cannot reach the machine's
    loopback meanwhile. Start the threads of clients from it. Faults add up until `heal`.
    """

    def __init__(self, shards: Sequence[int] = (1, 2, 1)) -> None:
        self.nodes = []
        self._namespaces: dict[Node, Namespace] = {}
        self._rate_limited: set[Node] = set()
        with ExitStack() as cleanup:
            original = cleanup.enter_context(closing(Namespace()))
            self._switch = cleanup.enter_context(closing(Namespace.create()))
            bridges = [f"link add name {bridge} up type bridge" for bridge in ("peers", "clients")]
            self._switch.run("ip", [*bridges, f"address add {TEST_ADDRESS}/24 dev clients", "link set lo up"])
            self._switch.enter()
            cleanup.callback(original.enter)
            for count in shards:
                namespace = cleanup.enter_context(closing(Namespace.create()))
                self._plug_in(cleanup.enter_context(closing(Node(shards=count))), namespace)
            self._cleanup = cleanup.pop_all()
        self.heal()

    def _plug_in(self, node: Node, namespace: Namespace) -> None:
        number = len(self.nodes) + 1
        self.nodes.append(node)
        self._namespaces[node] = namespace
        node.host = f"10.1.0.{number}"
        node.client_host = f"10.2.0.{number}"
        node.name = f"{ascii_lowercase[number - 1]}@{node.host}"
        for bridge, address in (("peers", node.host), ("clients", node.client_host)):
            cable = f"link add name {bridge}{number} type veth peer name {bridge} netns {namespace.path}"
            self._switch.run("ip", [cable, f"link set {bridge}{number} master {bridge} up"])
            namespace.run("ip", [f"address add {address}/24 dev {bridge}", f"link set {bridge} up", "link set lo up"])

        (secret := node.home / "secret").write_text("a secret of some length\n")
        node.wrapper = namespace.wrapper
        node.config = "loopback_users = none\n"
        node.flags = (
            *("--amqp", f"{node.client_host}:{AMQP_PORT}"),
            *("--management", f"{node.client_host}:15672"),
            *("--prometheus", f"{node.client_host}:15692"),
            *("--node-name", node.name),
            *("--cluster-secret-file", str(secret)),
        )

    def namespace(self, node: Node) -> Namespace:
        return self._namespaces[node]

    # Faults. All are silent, as a broken switch is: nothing is closed and no error comes back.

    def block(self, source: Node, target: Node) -> None:
        """Drops all that `source` sends to `target`. The other direction stays open."""
        self._drop(source, target, "")

    def partition(self, some: Sequence[Node], others: Sequence[Node]) -> None:
        """Cuts each of `some` from each of `others`, both ways. A node that is in neither still reaches all."""
        for one in some:
            for other in others:
                self.block(one, other)
                self.block(other, one)

    def isolate(self, node: Node) -> None:
        self.partition([node], self.others(node))

    def lose_packets(self, source: Node, percent: int, targets: Sequence[Node] | None = None) -> None:
        """Drops this share of what `source` sends, to `targets` or else to all."""
        for target in targets or self.others(source):
            self._drop(source, target, f"numgen random mod 100 < {percent}")

    def drop_large_packets(self, source: Node, over_bytes: int = 1000, targets: Sequence[Node] | None = None) -> None:
        """Lets only the small packets of `source` through, as a path with a wrong MTU does."""
        for target in targets or self.others(source):
            self._drop(source, target, f"meta length > {over_bytes}")

    def limit_rate(self, node: Node, megabits_per_second: float, buffer_ms: int = 50) -> None:
        """Limits each direction of the node's one link to its peers. What does not fit the buffer is dropped."""
        rate = f"{int(megabits_per_second * 1e6)}bit"
        for namespace, device in self._link_ends(node):
            namespace.run("tc", [f"qdisc replace dev {device} root tbf rate {rate} burst 64k latency {buffer_ms}ms"])
        self._rate_limited.add(node)

    def heal(self) -> None:
        """Ends every fault of the network."""
        empty_chain = "table ip faults { chain input { type filter hook input priority 0; }; }"
        for namespace in self._namespaces.values():
            namespace.run("nft", ["flush ruleset", empty_chain])
        while self._rate_limited:
            for namespace, device in self._link_ends(self._rate_limited.pop()):
                namespace.run("tc", [f"qdisc delete dev {device} root"])

    def _drop(self, source: Node, target: Node, condition: str) -> None:
        # At the receiver, since a packet that the sender's own filter drops is reported to the sender's TCP.
        self._namespaces[target].run("nft", [f"add rule ip faults input ip saddr {source.host} {condition} drop"])

    def _link_ends(self, node: Node) -> list[tuple[Namespace, str]]:
        return [(self._namespaces[node], "peers"), (self._switch, f"peers{self.nodes.index(node) + 1}")]
