"""Points the conformance suites, which know only URLs, at real brokers. Each pytest worker has its own."""

import os
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import pytest

from harness.broker import BINARY, Broker
from harness.cluster import Cluster

SHARDS = {"one_shard": 1, "two_shards": 2, "four_shards": 4}
TARGETS = {
    "amqp": ["one_shard", "four_shards", "amqp_epoll", "amqp_cluster"],
    "operations": ["two_shards", "operations_epoll", "operations_cluster"],
    "audit": ["two_shards", "operations_epoll", "operations_cluster"],
    "bridges": ["two_shards", "operations_epoll", "operations_cluster"],
    "migrants": ["two_shards", "operations_epoll", "operations_cluster"],
}
NEED_STREAMS = ("test_a_stream_can_be_declared_as_a_probe", "stream-queue")

# The login suite starts its own brokers, on eight ports from BROKER_PORT.
WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
os.environ["BROKER_PORT"] = str(25700 + 10 * WORKER)
os.environ["BROKER_COMMAND"] = f"exec {Path(__file__).parent}/login/serve-lepus {BINARY} {{port}} {{conf}}"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "migrants" and any(name in item.name for name in NEED_STREAMS):
            item.add_marker(pytest.mark.xfail(reason="Lepus has no streams", strict=True))


def pytest_generate_tests(metafunc):
    targets = TARGETS.get(metafunc.definition.path.parent.name)
    if not targets:
        return
    # `api` remembers its URL, so it must be made anew for each target, and with it all that was built on it.
    names = [name for name in ("target", "api") if name in metafunc.fixturenames]
    metafunc.parametrize(names, [[each] * len(names) for each in targets], indirect=True, ids=targets, scope="session")


@pytest.fixture(scope="session")
def broker_for():
    """Gives a target's broker, which is started when first asked for. In a cluster it is the second of three nodes."""
    with ExitStack() as cleanup:

        def start(target):
            if target in SHARDS:
                return cleanup.enter_context(closing(Broker(shards=SHARDS[target]))).start()
            if target.endswith("_epoll"):
                return cleanup.enter_context(closing(Broker("io_backend = epoll\n"))).start()
            return cleanup.enter_context(closing(Cluster())).start().nodes[1]

        yield cache(start)


@pytest.fixture(scope="session", autouse=True)
def target(request, broker_for):
    if not hasattr(request, "param"):
        yield
        return
    broker = broker_for(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMQP_URL", broker.amqp_url())
        if request.param in TARGETS["operations"]:
            patch.setenv("MANAGEMENT_URL", broker.management_url)
            patch.setenv("PROMETHEUS_URL", broker.prometheus_url)
        yield
