"""Every route of the HTTP API refuses a caller without the right tag, or without access to the vhost."""

import re
from contextlib import closing
from types import SimpleNamespace

import pytest

from harness.api import segment
from harness.broker import REPOSITORY, Broker

# The tags that are not enough, for each tag that a route can need.
TOO_LOW = {
    "management": ["untagged"],
    "policymaker": ["untagged", "management", "monitoring"],
    "monitoring": ["untagged", "management", "policymaker"],
    "administrator": ["untagged", "management", "policymaker", "monitoring"],
}

# Methods and a path. The objects exist, in the vhost `shop`; the connection belongs to the user `owner`.
ROUTES = {
    "management": """
        GET overview
        GET whoami
        GET cluster-name
        GET extensions
        GET vhosts
        GET vhosts/shop
        GET connections
        GET channels
        GET consumers
        GET exchanges
        GET queues
        GET queues/detailed
        GET bindings
        GET policies
        GET operator-policies
        GET vhost-limits
        GET findings
        GET feature-flags
        GET deprecated-features
        GET deprecated-features/used
        GET health/checks/alarms
        GET health/checks/local-alarms
        GET health/checks/virtual-hosts
        GET health/checks/node-is-quorum-critical
        GET health/checks/below-node-connection-limit
        GET health/checks/quorum-queues-without-elected-leaders/all-vhosts
        GET health/checks/quorum-queues-without-elected-leaders/all-vhosts/pattern/q
        GET health/checks/quorum-queues-without-elected-leaders/vhost/shop
        GET health/checks/quorum-queues-without-elected-leaders/vhost/shop/pattern/q
        GET health/checks/metadata-store/initialized/with-data
        GET healthchecks/node/{node}
        GET auth/hash_password/pw
        GET queues/quorum/shop/replicated/status
        GET health/checks/port-listener/1
        GET health/checks/metadata-store/initialized
        GET healthchecks/node
        GET health/checks/protocol-listener/amqp
        GET health/checks/certificate-expiration/1/days
        GET aliveness-test/shop
        GET vhosts/shop/connections
        GET vhosts/shop/channels
        GET consumers/shop
        GET topology/shop
        GET exchanges/shop
        GET,PUT,DELETE exchanges/shop/x
        POST exchanges/shop/x/publish
        POST exchanges/shop/x/explain
        GET exchanges/shop/x/bindings/source
        GET exchanges/shop/x/bindings/destination
        GET queues/shop
        GET,PUT,DELETE queues/shop/q
        GET queues/shop/q/bindings
        DELETE queues/shop/q/contents
        DELETE queues/shop/q/draining
        POST queues/shop/q/get
        GET queues/shop/q/peek
        GET,POST queues/shop/q/replay
        GET queues/shop/q/keys
        GET queues/shop/q/search?text=a
        GET queues/shop/q/body?id=1-1
        POST queues/shop/q/move
        POST queues/shop/q/remove
        POST queues/shop/q/convert
        PUT,POST queues/shop/q/pause
        PUT,POST queues/shop/q/resume
        GET audit
        GET audit/shop
        POST follows/shop
        GET,DELETE follows/shop/1
        GET bindings/shop
        GET,POST bindings/shop/e/x/q/q
        GET,DELETE bindings/shop/e/x/q/q/key
        GET,POST bindings/shop/e/x/e/amq.direct
        GET,DELETE bindings/shop/e/x/e/amq.direct/key
        GET policies/shop
        GET operator-policies/shop
        GET vhost-limits/shop
    """,
    "policymaker": """
        GET,PUT,DELETE policies/shop/p
        GET parameters
        GET parameters/vhost-limits
        GET parameters/vhost-limits/shop
        GET,PUT,DELETE parameters/vhost-limits/shop/limits
        POST parameters/shovel/shop/s/pause
        POST parameters/shovel/shop/s/resume
        DELETE shovels/vhost/shop/s
        GET global-parameters
        GET,PUT,DELETE global-parameters/note
    """,
    "monitoring": """
        GET shovels
        GET shovels/shop
        GET shovels/vhost/shop/s
        DELETE shovels/vhost/shop/s/restart
        GET federation-links
        GET federation-links/shop
        GET federation-links/state/down
        GET federation-links/shop/state/down
        DELETE federation-links/vhost/shop/1/{node}/restart
        GET nodes
        GET nodes/{node}
        GET nodes/{node}/memory
        GET nodes/{node}/memory/relative
        GET auth/attempts/{node}
        GET connections/{connection}
        GET connections/{connection}/channels
        GET connections/username/owner
        GET channels/{channel}
    """,
    "administrator": """
        POST queues/shop/q/append
        PUT cluster-name
        POST backup
        POST users/owner/authenticate
        DELETE node/auth-cache
        PUT node/memory-watermark
        PUT node/disk-limit
        PUT,DELETE node/maintenance
        PUT,DELETE node/listeners
        PUT node/log-level
        POST node/reopen-log
        POST node/stop
        GET,POST all-configuration
        PUT feature-flags/quorum_queue/enable
        POST rebalance/queues
        GET,POST recovery/queues
        GET,POST recovery/queues/shop/q
        POST node/join
        DELETE nodes/{node}
        POST nodes/{node}/replace
        POST queues/quorum/shop/q/replicas/add
        DELETE queues/quorum/shop/q/replicas/delete
        POST queues/quorum/replicas/on/{node}/grow
        DELETE queues/quorum/replicas/on/{node}/shrink
        GET,POST definitions
        GET,POST definitions/shop
        DELETE connections/{connection}
        DELETE connections/username/owner
        PUT,DELETE vhosts/shop
        GET vhosts/shop/permissions
        GET vhosts/shop/topic-permissions
        POST,DELETE vhosts/shop/deletion/protection
        PUT,DELETE vhost-limits/shop/max-queues
        GET,PUT,DELETE operator-policies/shop/p
        GET users
        GET users/without-permissions
        POST users/bulk-delete
        GET,PUT,DELETE users/owner
        GET users/owner/permissions
        GET users/owner/topic-permissions
        GET user-limits/owner
        GET user-limits
        PUT,DELETE user-limits/owner/max-channels
        GET permissions
        GET,PUT,DELETE permissions/shop/owner
        GET topic-permissions
        GET,PUT,DELETE topic-permissions/shop/owner
        GET,DELETE topic-permissions/shop/owner/amq.topic
    """,
}

# Good enough for any route, so that a refusal is never about the body.
BODY = {
    **{"durable": True, "type": "direct", "pattern": "^$", "definition": {"max-length": 9}, "value": 9},
    **{"routing_key": "key", "payload": "", "payload_encoding": "string", "properties": {}},
    **{"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto", "password": "p", "tags": "administrator"},
    **{"configure": ".*", "write": ".*", "read": ".*", "exchange": "amq.topic", "users": ["owner"], "name": "shop"},
}


def routes(*tags):
    lines = [line.split() for tag in tags for line in ROUTES[tag].strip().splitlines()]
    return [(method, path) for methods, path in lines for method in methods.split(",")]


def furnish(broker):
    api = broker.api
    api.put("vhosts/shop")
    users = {tag: api.add_user(tag, tag, "shop") for tag in TOO_LOW}
    users["untagged"] = api.add_user("untagged", "", "shop")
    users["outsider"] = api.add_user("outsider", "policymaker", "/")
    users["powerless"] = api.add_user("powerless", "administrator", "shop", configure="^$", write="^$", read="^$")
    api.add_user("owner", "", "shop")
    api.put("topic-permissions/shop/owner", BODY)
    api.put("vhost-limits/shop/max-queues", {"value": 99})
    api.put("global-parameters/note", {"value": "kept"})
    for kind in ("policies", "operator-policies"):
        api.put(f"{kind}/shop/p", {"pattern": "^$", "definition": {"max-length": 1}})

    ch = broker.channel("owner", "owner-pw", "shop")
    ch.declare_exchange("x", durable=True)
    ch.declare_queue("q")
    ch.bind("q", "x", "key")
    ch.bind_exchange("amq.direct", "x", "key")
    ch.put("q", "a")
    ch.declare_queue("replicated", {"x-queue-type": "quorum"})
    ch.declare_queue("consumed")
    ch.consume("consumed")
    name = "{}:{} -> {}:{}".format(*ch.connection.sock.getsockname(), *ch.connection.sock.getpeername())
    names = {"node": api.get("overview")["node"], "connection": name, "channel": f"{name} (1)"}
    names = {key: segment(value) for key, value in names.items()}
    return SimpleNamespace(api=api, users=users, ch=ch, names=names, definitions=api.get("definitions"))


@pytest.fixture(scope="module")
def furnished():
    with closing(Broker()) as broker:
        yield furnish(broker.start())


@pytest.fixture
def shop(furnished):
    """The same broker for every test, which must leave it as it was."""
    yield furnished
    assert furnished.api.get("definitions") == furnished.definitions
    assert furnished.ch.ready("q") == 1


def statuses(shop, user, requests, **options):
    def status(method, path):
        body = BODY if method in ("PUT", "POST") else None
        return user.send(method, path.format(**shop.names), body, **options).status_code

    return {f"{method} {path}": status(method, path) for method, path in requests}


def admitted(*arguments, **options):
    return {route: status for route, status in statuses(*arguments, **options).items() if status != 401}


@pytest.mark.parametrize("credentials", [(), ("guest", "wrong"), ("absent", "")], ids=["none", "wrong", "unknown"])
def test_every_route_needs_a_login(shop, credentials):
    assert admitted(shop, shop.api, routes(*ROUTES), auth=credentials) == {}


@pytest.mark.parametrize(("needed", "held"), [(needed, held) for needed in TOO_LOW for held in TOO_LOW[needed]])
def test_every_route_needs_its_tag(shop, needed, held):
    assert admitted(shop, shop.users[held], routes(needed)) == {}


@pytest.mark.parametrize("tag", ROUTES)
def test_that_tag_is_enough_to_read(shop, tag):
    reads = [(method, path) for method, path in routes(tag) if method == "GET"]
    absent = ("queues/shop/q/replay", "queues/shop/q/body?id=1-1", "follows/shop/1", "shovels/vhost/shop/s")
    reads = [read for read in reads if read[1] not in absent]
    seen = statuses(shop, shop.users[tag], reads)
    assert {route: status for route, status in seen.items() if status not in (200, 503)} == {}


def test_every_route_into_a_vhost_needs_access_to_it(shop):
    inside = [(method, path) for method, path in routes(*ROUTES) if "/shop" in path]
    assert admitted(shop, shop.users["outsider"], inside) == {}


def test_no_listing_shows_another_vhost(shop):
    listings = [path for _, path in routes("management", "policymaker") if "/shop" not in path and "note" not in path]
    assert [path for path in listings if '"shop"' in shop.users["outsider"].send("GET", path).text] == []


def test_no_tag_stands_in_for_permissions_on_a_resource(shop):
    reads_messages = re.compile("peek|search|body|keys").search
    guarded = [
        (method, path)
        for method, path in routes("management")
        if (method != "GET" and not path.endswith(("explain", "follows/shop/1"))) or reads_messages(path)
    ]
    # As in RabbitMQ, a refused publish is a 400.
    assert set(statuses(shop, shop.users["powerless"], guarded).values()) <= {400, 401}


def test_these_tests_know_every_route_that_the_broker_has():
    table = (REPOSITORY / "src/management/api/mod.rs").read_text()
    entries = re.findall(r"\.add\(\s*([A-Z]+),\s*&\[(.*?)\]", table, re.DOTALL)
    served = [(method, path) for method, paths in entries for path in re.findall(r'"(.*?)"', paths)]
    assert len(served) > 100

    def is_tested(method, path):
        pattern = re.sub(r"\{.*?\}", "[^/]+", path)
        return any(
            method == known and re.fullmatch(pattern, example.split("?")[0]) for known, example in routes(*ROUTES)
        )

    assert [route for route in served if not is_tested(*route)] == []


def test_only_the_probes_need_no_login(shop):
    table = (REPOSITORY / "src/management/api/mod.rs").read_text()
    public = {path: shop.api.call("GET", path, auth=()) for path in re.findall(r'add_public\("(.*?)"', table)}
    checks = ("is-in-service", "ready-to-serve-clients", "reached-target-cluster-size")
    passed = {f"health/checks/{check}": {"status": "ok"} for check in checks}
    assert public == passed | {"version": "4.2.5", "node/startup": {"is_booting": False}}


def test_refusal_that_leaves_a_body_unread_says_that_the_connection_ends(shop):
    reply = shop.users["untagged"].send("PUT", "queues/shop/new", BODY)
    assert (reply.status_code, reply.headers["Connection"]) == (401, "close")
