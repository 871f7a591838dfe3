"""The faults of the namespace harness are real. Without this, a test that relies on one could pass on a sound link."""

import socket
from contextlib import closing, suppress

import pytest

from harness.namespaces import Namespace

PORT = 9000


@pytest.fixture
def network(new_namespace_cluster):
    return new_namespace_cluster()


def arrivals(network, source, target, count=100, size_bytes=100):
    """How many of so many datagrams get from one node's namespace to another's."""

    def bound_in(node):
        with closing(Namespace()) as original:
            network.namespace(node).enter()
            try:
                opened = socket.socket(type=socket.SOCK_DGRAM)
            finally:
                original.enter()
        opened.bind((node.host, PORT))
        return opened

    arrived = 0
    with bound_in(source) as sender, bound_in(target) as receiver, suppress(TimeoutError):
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        receiver.settimeout(0.3)
        for _ in range(count):
            sender.sendto(bytes(size_bytes), (target.host, PORT))
        while arrived < count:
            receiver.recv(size_bytes)
            arrived += 1
    return arrived


def test_each_fault_touches_its_own_link_until_it_is_healed(network):
    a, b, c = network.nodes
    network.block(a, b)
    assert [arrivals(network, *link) for link in ((a, b), (b, a), (a, c))] == [0, 100, 100]
    network.heal()
    network.lose_packets(a, 50)
    assert 10 < arrivals(network, a, b) < 90
    network.heal()
    network.drop_large_packets(a)
    assert [arrivals(network, a, b, size_bytes=size) for size in (100, 1400)] == [100, 0]
    network.heal()
    network.limit_rate(b, 0.01)
    assert arrivals(network, a, b, size_bytes=1400) < 90
    network.heal()
    assert arrivals(network, a, b, count=60, size_bytes=1400) == 60
