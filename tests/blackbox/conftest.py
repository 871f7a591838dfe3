"""Fixtures that give each test brokers of its own."""

from contextlib import ExitStack, closing
from functools import partial

import pytest

from browsing import browser, console, new_console
from harness.broker import Broker
from harness.certificates import Authority
from harness.cluster import Cluster
from harness.disk import SmallDisk
from harness.namespaces import NamespaceCluster, missing_rights

__all__ = ["browser", "console", "new_console"]


@pytest.fixture
def new_broker():
    """Makes brokers that are not yet started, from the arguments of `Broker`. A failed test shows their logs."""
    with ExitStack() as cleanup:

        def make(*arguments, **options):
            broker = Broker(*arguments, **options)
            cleanup.callback(broker.close)
            cleanup.callback(lambda: print(broker.log[-6000:]))
            return broker

        yield make


@pytest.fixture
def new_cluster():
    """Makes clusters that are not yet started, from the arguments of `Cluster`. A failed test shows their logs."""
    with ExitStack() as cleanup:

        def make(*arguments, kind=Cluster, **options):
            cluster = cleanup.enter_context(closing(kind(*arguments, **options)))
            cleanup.callback(lambda: print(*(f"{node.name}\n{node.log[-3000:]}" for node in cluster.nodes), sep="\n"))
            return cluster

        yield make


@pytest.fixture
def new_namespace_cluster(new_cluster):
    """Like `new_cluster`, with a network namespace for each node, from the arguments of `NamespaceCluster`."""
    if reason := missing_rights():
        pytest.skip(reason)
    return partial(new_cluster, kind=NamespaceCluster)


@pytest.fixture
def cluster(new_cluster):
    """Three running nodes."""
    return new_cluster().start()


@pytest.fixture
def broker(new_broker):
    """A running broker with two shards and no configuration."""
    return new_broker().start()


@pytest.fixture
def ch(broker):
    """A channel to `broker`, in confirm mode."""
    return broker.channel().confirm_select()


@pytest.fixture(params=["restart", "crash"])
def reboot(request):
    """Runs the test twice: `reboot(broker)` stops it cleanly, or with kill -9, and starts it again."""
    return getattr(Broker, request.param)


@pytest.fixture(params=["io_uring", "epoll"])
def io_backend(request, monkeypatch):
    """Runs the test twice, with its brokers on each backend."""
    monkeypatch.setenv("LEPUS_IO_BACKEND", request.param)
    return request.param


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "tls")


@pytest.fixture
def disk():
    """A file system of 256 MiB. Ask for it before `new_broker`, so that it outlasts the broker."""
    with closing(SmallDisk(256 << 20)) as small:
        yield small
