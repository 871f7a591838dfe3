"""Points the conformance suites, which know only URLs, at real brokers. Each pytest worker has its own."""

from contextlib import ExitStack, closing
from functools import cache

import pytest

from harness.broker import Broker

SHARDS = {"amqp": {"one_shard": 1, "four_shards": 4}, "operations": {"two_shards": 2}}


def pytest_generate_tests(metafunc):
    counts = SHARDS[metafunc.definition.path.parent.name]
    metafunc.parametrize("target", list(counts.values()), indirect=True, ids=list(counts), scope="session")


@pytest.fixture(scope="session")
def broker_with():
    """Gives the broker with so many shards, which is started when first asked for."""
    with ExitStack() as cleanup:
        yield cache(lambda shards: cleanup.enter_context(closing(Broker(shards=shards))).start())


@pytest.fixture(scope="session", autouse=True)
def target(request, broker_with):
    broker = broker_with(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMQP_URL", broker.amqp_url())
        if request.param in SHARDS["operations"].values():
            patch.setenv("MANAGEMENT_URL", broker.management_url)
            patch.setenv("PROMETHEUS_URL", broker.prometheus_url)
        yield
