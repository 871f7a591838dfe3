"""Shovels and federation on bad days: kills, cut links, full destinations and lost nodes."""

import json
from contextlib import closing

import pytest
from playwright.sync_api import expect

from harness.api import fetch
from harness.broker import HOST
from harness.patience import wait_for
from relay import Relay
from steady import SteadyPublisher
from traffic import KIB, MIB, number_of, numbered, read_all, store
from wire import eventually

HERE = "amqp://"
QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def far(new_broker):
    return new_broker().start()


@pytest.fixture
def relay(far):
    with closing(Relay(far)) as relay:
        yield relay


def shovel(broker, source, destination, name="move", **settings):
    value = {"src_uri": source, "dest_uri": destination, "src_queue": "in", "dest_queue": "out", "reconnect_delay": 1}
    value = {key.replace("_", "-"): each for key, each in (value | settings).items() if each is not None}
    broker.api.put(f"parameters/shovel/%2F/{name}", {"value": value})


def status(broker):
    return next(iter(broker.api.get("shovels")), {})


def await_state(broker, state):
    return wait_for(lambda: (seen := status(broker)).get("state") == state and seen, f"the state {state}")


def federate(broker, uri, pattern):
    broker.api.put("parameters/federation-upstream/%2F/up", {"value": {"uri": uri, "reconnect-delay": 1}})
    broker.api.put("policies/%2F/federate", {"pattern": pattern, "definition": {"federation-upstream": "up"}})


def fill(broker, count, size_bytes=200, arguments=None):
    ch = broker.channel().confirm_select()
    ch.declare_queue("in", arguments)
    store(ch, "in", [numbered(number, size_bytes) for number in range(count)])
    return ch


def await_empty(broker, queue="in"):
    wait_for(lambda: broker.api.get(f"queues/%2F/{queue}")["messages"] == 0, f"{queue} to be empty")


def first_arrivals(broker, queue="out"):
    return list(dict.fromkeys(map(number_of, read_all(broker.channel(), queue))))


def finding(broker, kind):
    return next((each for each in broker.api.get("findings") if each["kind"] == kind), None)


@pytest.mark.parametrize("direction", ["push", "pull"])
@pytest.mark.parametrize("fault", ["cut", "kill_far", "kill_near"])
def test_nothing_is_lost_or_reordered_through_a_fault(broker, far, relay, direction, fault):
    source, destination = (broker, far) if direction == "push" else (far, broker)
    fill(source, 6000)
    uris = (HERE, relay.uri()) if direction == "push" else (relay.uri(), HERE)
    shovel(broker, *uris, src_prefetch_count=10)
    for _ in range(2):
        goal = status(broker).get("forwarded", 0) + 200
        wait_for(lambda goal=goal: status(broker).get("forwarded", 0) > goal, "some to be moved")
        {"cut": relay.cut, "kill_far": far.crash, "kill_near": broker.crash}[fault]()
    assert source.api.get("queues/%2F/in")["messages"] > 0, "the faults came too late"
    await_empty(source)
    assert first_arrivals(destination) == list(range(6000))


def test_a_clean_stop_repeats_nothing(broker, far, relay):
    fill(broker, 6000)
    shovel(broker, HERE, relay.uri(), src_prefetch_count=10)
    wait_for(lambda: status(broker).get("forwarded", 0) > 200, "some to be moved")
    broker.restart()
    await_empty(broker)
    assert list(map(number_of, read_all(far.channel(), "out"))) == list(range(6000))


def test_a_link_that_falls_silent_is_given_up(broker, far, relay):
    shovel(broker, HERE, relay.uri("?heartbeat=1"))
    await_state(broker, "running")
    relay.is_silent = True
    fill(broker, 10)
    assert "heartbeat" in await_state(broker, "terminated")["reason"]
    relay.is_silent = False
    await_empty(broker)
    assert first_arrivals(far) == list(range(10))


def test_a_deleted_destination_queue_is_declared_again_and_nothing_is_dropped(broker, far):
    shovel(broker, HERE, far.amqp_url())
    await_state(broker, "running")
    far.api.delete("queues/%2F/out")
    fill(broker, 50)
    await_empty(broker)
    assert first_arrivals(far) == list(range(50))


@pytest.mark.parametrize("uri", ["local", "remote"])
def test_a_full_destination_is_waited_for_without_spending_the_delivery_limit(broker, far, uri):
    destination = broker if uri == "local" else far
    out = destination.channel()
    out.declare_queue("out", {"x-max-length": 5, "x-overflow": "reject-publish"})
    fill(far, 200, arguments=QUORUM | {"x-delivery-limit": 0})
    shovel(broker, far.amqp_url(), HERE if uri == "local" else far.amqp_url())
    assert "full" in wait_for(lambda: finding(broker, "bridge_blocked"), "a finding")["message"]
    assert status(broker)["forwarded"] < 50, "it does not back off"
    assert [number_of(out.await_get("out", no_ack=True)) for _ in range(200)] == list(range(200))
    eventually(lambda: finding(broker, "bridge_blocked"), None)


def test_a_message_that_the_destination_cannot_take_stays_in_its_quorum_queue(broker, far, new_broker):
    small = new_broker("max_message_size = 1024\n").start()
    fill(far, 3, 2 * KIB, QUORUM | {"x-delivery-limit": 1})
    shovel(broker, far.amqp_url(), small.amqp_url())
    assert "larger than" in await_state(broker, "terminated")["reason"]
    wait_for(lambda: small.log.count("connection opened") >= 4, "more attempts")
    assert status(broker)["state"] == "terminated"
    assert far.api.get("queues/%2F/in")["messages"] == 3


@pytest.mark.parametrize("ack_mode", ["on-confirm", "no-ack"])
@pytest.mark.parametrize("uri", ["local", "remote"])
def test_memory_is_bounded_while_the_destination_is_blocked(broker, far, new_broker, uri, ack_mode):
    source = broker if uri == "local" else new_broker().start()
    fill(source, 200, MIB)
    far.channel().declare_queue("out")
    assert far.ctl("set_vm_memory_high_watermark", "absolute", "1").returncode == 0
    shovel(broker, HERE if uri == "local" else source.amqp_url(), far.amqp_url(), ack_mode=ack_mode)
    wait_for(lambda: finding(broker, "bridge_blocked"), "a finding")
    source.channel().assert_quiet(1.0)
    assert source.api.get("queues/%2F/in")["messages_ready"] > 130
    assert far.ctl("set_vm_memory_high_watermark", "0.6").returncode == 0
    far.channel().await_ready("out", 200)


def test_an_exchange_source_keeps_what_is_published_while_the_shovel_is_down(broker, far, relay):
    shovel(broker, relay.uri(), HERE, src_queue=None, src_exchange="amq.fanout")
    await_state(broker, "running")
    broker.kill()
    ch = far.channel().confirm_select()
    ch.publish("amq.fanout", "", numbered(1, 10))
    assert ch.outcomes() == [True]
    broker.start().channel().await_ready("out", 1)


def test_a_link_catches_up_and_drops_bindings_that_went_while_it_was_down(broker, far, relay):
    ch, upstream = broker.channel(), far.channel().confirm_select()
    ch.declare_queue("out")
    for key in ("kept", "dropped"):
        ch.bind("out", "amq.direct", key)
    federate(broker, relay.uri(), "^amq.direct$")

    def copied_keys():
        return sorted(each["routing_key"] for each in far.api.get("exchanges/%2F/amq.direct/bindings/source"))

    eventually(copied_keys, ["dropped", "kept"])
    assert broker.ctl("pause_bridge", "up").returncode == 0
    wait_for(lambda: finding(broker, "bridge_paused"), "a finding")
    ch.unbind("out", "amq.direct", "dropped")
    upstream.publish("amq.direct", "kept", "while down")
    assert upstream.outcomes() == [True]
    assert broker.restart().api.get("federation-links")[0]["status"] == "paused"

    assert broker.ctl("resume_bridges").returncode == 0
    assert broker.channel().await_get("out").body == b"while down"
    eventually(copied_keys, ["kept"])


def test_queues_that_federate_each_other_leave_messages_alone_without_a_consumer(broker, far):
    near_ch, far_ch = broker.channel(), far.channel()
    for one, other, ch in ((broker, far, near_ch), (far, broker, far_ch)):
        ch.declare_queue("jobs")
        federate(one, other.amqp_url(), "^jobs$")
    tag = near_ch.consume("jobs")
    eventually(lambda: far_ch.consumers("jobs"), 1)
    near_ch.assert_quiet(0.3)
    assert near_ch.consumers("jobs") == 1
    near_ch.cancel(tag)
    eventually(lambda: far_ch.consumers("jobs"), 0)


@pytest.mark.parametrize("ending", ["kill", "drain"])
def test_a_shovel_runs_on_one_node_and_moves_when_that_is_lost(cluster, far, ending):
    source = far.channel()
    source.declare_queue("in")
    cluster.nodes[0].channel().declare_queue("out", QUORUM)
    shovel(cluster.nodes[0], far.amqp_url(), HERE)
    owner = cluster.named(await_state(cluster.nodes[0], "running")["node"])
    survivor = cluster.others(owner)[0]
    assert source.consumers("in") == 1
    with SteadyPublisher(far, "", "in") as publisher:
        if ending == "kill":
            owner.kill()
        else:
            assert owner.ctl("drain").returncode == 0
        wait_for(lambda: status(survivor).get("node", owner.name) != owner.name, "another node to take it")
        publisher.advance()
    await_empty(far)
    assert source.consumers("in") == 1
    assert first_arrivals(survivor) == sorted(publisher.confirmed)


def test_a_node_that_is_cut_off_stops_its_shovel(new_cluster, far):
    cluster = new_cluster(proxied=True).start()
    shovel(cluster.nodes[0], far.amqp_url(), far.amqp_url())
    owner = cluster.named(await_state(cluster.nodes[0], "running")["node"])
    cluster.isolate(owner)
    other = cluster.others(owner)[0]
    wait_for(lambda: status(other).get("node", owner.name) != owner.name, "another node to take it")
    await_state(other, "running")
    eventually(lambda: far.channel().consumers("in"), 1)
    assert owner.api.get("shovels") == []


def test_an_exchange_link_keeps_its_upstream_queue_when_it_moves(cluster, far):
    ch = cluster.nodes[0].channel()
    ch.declare_queue("out", QUORUM)
    ch.bind("out", "amq.direct", "key")
    federate(cluster.nodes[0], far.amqp_url(), "^amq.direct$")
    wait_for(lambda: [each["status"] for each in cluster.nodes[0].api.get("federation-links")] == ["running"], "a link")
    owner = cluster.named(cluster.nodes[0].api.get("federation-links")[0]["node"])
    with SteadyPublisher(far, "amq.direct", "key") as publisher:
        owner.kill()
        publisher.advance()
    [queue] = far.api.get("queues")
    wait_for(lambda: [each["messages"] for each in far.api.get("queues")] == [0], f"{queue['name']} to be empty")
    assert first_arrivals(cluster.others(owner)[0]) == sorted(publisher.confirmed)


def test_tls_verifies_the_server_and_can_log_in_with_a_certificate(broker, new_broker, authority):
    far = new_broker(authority.broker_config(ssl_cert_login_from="common_name")).start()
    far.api.add_user("mover")
    identity = authority.issue("mover")
    uri = f"amqps://{HOST}:{far.ports['amqp/ssl']}"
    fill(broker, 20, 100 * KIB)
    shovel(broker, HERE, uri)
    assert "certificate" in await_state(broker, "terminated")["reason"]
    shovel(broker, HERE, f"{uri}?cacertfile=/dev/zero")
    wait_for(lambda: "PEM" in status(broker).get("reason", ""), "the file to be refused")

    files = f"cacertfile={authority.root.certificate}&certfile={identity.certificate}&keyfile={identity.key}"
    shovel(broker, HERE, f"{uri}?{files}&auth_mechanism=external")
    await_empty(broker)
    assert [each["user"] for each in far.api.get("connections")] == ["mover"]
    assert first_arrivals(far) == list(range(20))


def test_a_password_is_in_no_log_status_finding_event_metric_or_page(broker, ch, far, console):
    ch.declare_queue("events")
    ch.bind("events", "amq.rabbitmq.event", "#")
    uri = far.amqp_url("guest", "s3cret-word")
    shovel(broker, HERE, uri)
    federate(broker, uri, "^amq.topic$")
    assert "ACCESS_REFUSED" in await_state(broker, "terminated")["reason"]
    wait_for(lambda: broker.api.get("federation-links/state/down"), "a link that is down")
    assert "ACCESS_REFUSED" in finding(broker, "bridge_down")["message"]

    events = [ch.get("events") for _ in range(ch.ready("events"))]
    assert {"parameter.set", "shovel.worker.status", "federation.link.status"} <= {e.method.routing_key for e in events}
    metrics = fetch("GET", f"{broker.prometheus_url}/metrics/per-object").text
    assert 'rabbitmq_shovel_dynamic{status="terminated"} 1' in metrics
    assert 'lepus_bridges_down{vhost="/",type="shovel",name="move",resource="",upstream_resource=""} 1' in metrics
    shown = [broker.log, metrics, str([event.raw_properties for event in events])]
    shown += [json.dumps(broker.api.get(path)) for path in ("shovels", "federation-links", "findings", "audit")]
    shown += [json.dumps(broker.api.add_user("watcher", "monitoring").get("shovels/vhost/%2F/move"))]
    shown += [broker.ctl(verb).stdout for verb in ("shovel_status", "federation_status", "report")]
    shown += [console.open(page).text() for page in ("shovels", "federation", "findings")]
    assert [text for text in shown if "s3cret" in text] == []


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"src-uri": "amqp://ann:s3cret/x@mq"}, "src-uri"),
        ({"dest-uri": "amqp://ann:s3cret@mq?heartbeat=soon"}, "heartbeat"),
        ({"src-queu": "in"}, "did you mean 'src-queue'"),
        ({"src-protocol": "amqp10"}, "src-protocol"),
        ({"dest-queue": "q" * 256}, "dest-queue"),
        ({"prefetch-count": -1}, "prefetch-count"),
        ({"dest-publish-properties": {"expiration": "soon"}}, "dest-publish-properties"),
    ],
)
def test_a_bad_parameter_is_refused_with_its_key(broker, mistake, named):
    value = {"src-uri": HERE, "dest-uri": HERE, "src-queue": "in"} | mistake
    refused = broker.ctl("set_parameter", "shovel", "move", json.dumps(value))
    assert (refused.returncode, named in refused.stderr, "s3cret" in refused.stderr) == (69, True, False)


def test_a_server_that_is_no_broker_is_reported(broker):
    shovel(broker, HERE, f"amqp://{HOST}:{broker.ports['http']}?connection_timeout=500")
    assert await_state(broker, "terminated")["reason"].startswith("destination: amqp://")


def test_deleted_shovel_is_gone_at_once(broker):
    for _ in range(5):
        shovel(broker, HERE, HERE)
        await_state(broker, "running")
        broker.api.delete("parameters/shovel/%2F/move")
        assert broker.api.get("shovels") == []


def test_ctl_lists_restarts_and_deletes(broker):
    shovel(broker, HERE, HERE)
    await_state(broker, "running")
    [row] = json.loads(broker.ctl("shovel_status", "--formatter", "json").stdout)
    assert (row["name"], row["state"], row["source_queue"], row["destination"]) == ("move", "running", "in", HERE)
    assert [broker.ctl(verb, "move").returncode for verb in ("restart_shovel", "delete_shovel") * 2] == [0, 0, 69, 69]
    assert broker.ctl("restart_federation_link", "absent").returncode == 69


def test_the_console_adds_pauses_and_deletes_a_shovel(broker, console):
    fill(broker, 3)
    console.open("shovels")
    fields = {"Name": "move", "Source URI": HERE, "Source queue": "in", "Destination URI": HERE}
    console.submit("Add shovel", fields | {"Destination queue": "out"})
    await_empty(broker)
    expect(console.main).to_contain_text("running", timeout=20_000)
    console.press("Pause bridge")
    await_state(broker, "paused")
    console.confirm("Delete bridge")
    eventually(lambda: broker.api.get("shovels"), [])


def test_order_holds_when_the_source_notices_a_cut_late(broker, far, relay):
    fill(far, 3000)
    shovel(broker, relay.uri("?heartbeat=1"), HERE, src_prefetch_count=10)
    wait_for(lambda: status(broker).get("forwarded", 0) > 100, "some to be moved")
    relay.cut_on_callers_side()
    await_empty(far)
    assert first_arrivals(broker) == list(range(3000))


def test_a_new_binding_key_keeps_the_backlog_and_the_old_one_stops_matching(broker, ch):
    def copy_with(key):
        shovel(broker, HERE, HERE, src_queue=None, src_exchange="amq.direct", src_exchange_key=key)

    def bound_keys():
        return [each["routing_key"] for each in broker.api.get("exchanges/%2F/amq.direct/bindings/source")]

    copy_with("old")
    await_state(broker, "running")
    broker.api.post("parameters/shovel/%2F/move/pause")
    await_state(broker, "paused")
    ch.confirm_select().publish("amq.direct", "old", "backlog")
    assert ch.outcomes() == [True]
    copy_with("new")
    broker.api.post("parameters/shovel/%2F/move/resume")
    assert ch.await_get("out").text == "backlog"
    eventually(bound_keys, ["new"])


def test_a_shovel_binds_again_to_an_exchange_that_was_declared_again(broker, ch):
    ch.declare_exchange("events", "fanout")
    shovel(broker, HERE, HERE, src_queue=None, src_exchange="events")
    await_state(broker, "running")
    ch.delete_exchange("events")
    ch.declare_exchange("events", "fanout")
    wait_for(lambda: broker.api.get("exchanges/%2F/events/bindings/source"), "the binding to come back")


def test_deleting_one_of_two_upstreams_deletes_its_queue(broker, far, new_broker):
    other = new_broker().start()
    for name, upstream in (("a", far), ("b", other)):
        broker.api.put(f"parameters/federation-upstream/%2F/{name}", {"value": {"uri": upstream.amqp_url()}})
    broker.api.put("policies/%2F/all", {"pattern": "^amq.topic$", "definition": {"federation-upstream-set": "all"}})
    wait_for(lambda: far.api.get("queues") and other.api.get("queues"), "both links")
    broker.api.delete("parameters/federation-upstream/%2F/a")
    eventually(lambda: far.api.get("queues"), [])
    assert len(other.api.get("queues")) == 1
