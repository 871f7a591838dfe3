"""A setting that bears on safety is honoured, or stops both the start and `check-config`."""

import json

import pytest

from harness.api import Api
from harness.broker import lepus
from harness.patience import wait_for
from wire import ChannelClosed

QUORUM = {"x-queue-type": "quorum"}
VHOST_DEFAULTS = """
default_limits.vhosts.10.max_connections = 7
default_limits.vhosts.2.pattern = ^dev
default_limits.vhosts.2.max_queues = 3
default_policies.operator.cap.vhost_pattern = ^dev
default_policies.operator.cap.message_ttl = 1h
default_users.ops\\.bot.vhost_pattern = ^dev
default_users.ops\\.bot.password = bot-pw
default_users.ops\\.bot.tags = monitoring, management
default_users.ops\\.bot.write = ^$
"""
RESTRICTIONS = """
management.restrictions.operator_policy_changes.disabled = true
management.restrictions.quorum_queue_replica_operations.disabled = true
"""
UNBOUND = {"vhosts": [{"name": "/"}], "queues": [{"name": "q", "vhost": "elsewhere"}]}


@pytest.mark.parametrize(
    ("config", "beside", "env", "cause"),
    [
        ("cluster_formation.peer_discovery_backend = etcd", {}, {}, "classic_config.nodes"),
        ("cluster_formation.peer_discovery_backend = k8s", {}, {"RABBITMQ_NODENAME": "a@b"}, "StatefulSet"),
        ("#", {"advanced.config": "[{rabbitmq_management, [{tcp_config, []}]}]."}, {}, "tcp_config"),
        ("#", {}, {"RABBITMQ_SERVER_START_ARGS": "-rabbit tcp_listeners []"}, "rabbit.tcp_listeners"),
        ("#", {}, {"RABBITMQ_SERVER_START_ARGS": "-env RABBITMQ_NODE_IP_ADDRESS 127.0.0.1"}, "-env"),
        ("message_interceptors.outgoing.timestamp.enabled = true", {}, {}, "does not stamp"),
        ("#", {}, {"LEPUS_NODE_NAME": "a@b:0"}, "NAME@HOST"),
        ("default_policies.operator.a.expires = 0", {}, {}, "default_policies.operator.a"),
        ("default_policies.operator.a.expires = 1\ndefault_policies.operator.a.apply_to = queus", {}, {}, "queus"),
        ("load_definitions = d.json", {"d.json": "{"}, {}, "d.json"),
        ("load_definitions = d.json", {"d.json": json.dumps(UNBOUND)}, {}, "no vhost 'elsewhere'"),
    ],
)
def test_start_and_check_config_refuse_alike(new_broker, config, beside, env, cause):
    broker = new_broker(config, env=env)
    for name, text in beside.items():
        (broker.home / name).write_text(text)
    assert cause in broker.refuses_to_start()
    checked = lepus("check-config", "rabbitmq.conf", env=env, cwd=broker.home)
    assert checked.returncode > 0 and cause in checked.stderr, checked.stderr


def test_user_in_erlang_arguments_replaces_guest(new_broker):
    arguments = '+S 2:2 -rabbit default_user <<"app">> -rabbit default_pass <<"hunter2">>'
    broker = new_broker(env={"RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": arguments}).start()
    assert [user["name"] for user in Api(broker.management_url, "app", "hunter2").get("users")] == ["app"]
    assert "hunter2" not in broker.log


def test_new_vhost_gets_the_defaults_for_its_name_once(new_broker):
    broker = new_broker(VHOST_DEFAULTS).start()
    api = broker.api
    assert api.send("PUT", "vhosts/dev1").status_code == 201
    assert api.get("operator-policies/dev1/cap")["definition"] == {"message-ttl": 3_600_000}
    assert api.get("permissions/dev1/ops.bot").items() >= {"configure": ".*", "write": "^$"}.items()
    assert Api(api.url, "ops.bot", "bot-pw").get("whoami")["tags"] == ["monitoring", "management"]

    api.put("users/ops.bot", {"password": "changed", "tags": ""})
    api.delete("operator-policies/dev1/cap")
    api.post("definitions", {"vhosts": [{"name": "dev1"}, {"name": "dev2"}]})
    api = broker.crash().api
    assert {each["vhost"]: each["value"] for each in api.get("vhost-limits")} == {
        "/": {"max-connections": 7},
        "dev1": {"max-queues": 3},
        "dev2": {"max-queues": 3},
    }
    assert [policy["vhost"] for policy in api.get("operator-policies")] == ["dev2"]
    broker.connect("ops.bot", "changed", "dev2")


@pytest.mark.parametrize(
    ("setting", "value", "refused"),
    [
        ("cluster_queue_limit", 1, {"durable": True}),
        ("queue_types.quorum.enabled", False, {"durable": True, "arguments": QUORUM}),
        ("queue_types.classic.enabled", False, {"durable": True}),
        ("deprecated_features.permit.transient_nonexcl_queues", False, {"durable": False}),
    ],
)
def test_limit_on_queues_refuses_new_ones_and_spares_those_that_exist(broker, setting, value, refused):
    broker.channel().declare_queue("old", durable=True)
    broker.config = f"{setting} = {value}"
    broker.restart().channel().declare_queue("old", durable=True)
    with pytest.raises(ChannelClosed, match=f"406.*{setting}"):
        broker.channel().declare_queue("new", **refused)
    assert setting in broker.api.send("PUT", "queues/%2F/new", refused).text
    assert setting in broker.api.send("POST", "definitions/%2F", {"queues": [refused | {"name": "new"}]}).text
    assert [queue["name"] for queue in broker.api.get("queues")] == ["old"]


def test_limit_on_exchanges_counts_the_predeclared_ones(new_broker):
    api = new_broker("cluster_exchange_limit = 8").start().api
    assert [api.send("PUT", f"exchanges/%2F/{name}", {"type": "fanout"}).status_code for name in "ab"] == [201, 400]


def test_restrictions_bind_the_api_and_spare_the_control_socket(new_broker):
    broker = new_broker(RESTRICTIONS).start()
    broker.api.put("queues/%2F/q", {"arguments": QUORUM})
    assert broker.ctl("set_operator_policy", "cap", "", '{"max-length": 1}').returncode == 0
    exported = broker.api.get("definitions")
    policy = {"pattern": "", "definition": {"max-length": 2}}
    parameter = {"component": "operator_policy", "vhost": "/", "name": "cap", "value": policy}
    for method, path, body in [
        ("PUT", "operator-policies/%2F/cap", policy),
        ("DELETE", "operator-policies/%2F/cap", None),
        ("PUT", "parameters/operator_policy/%2F/cap", parameter),
        ("DELETE", "parameters/operator_policy/%2F/cap", None),
        ("POST", "definitions", {"parameters": [parameter]}),
        ("POST", "queues/quorum/%2F/q/replicas/add", {"node": "a@b"}),
        ("DELETE", "queues/quorum/%2F/q/replicas/delete", {"node": "a@b"}),
        ("POST", "queues/quorum/replicas/on/a@b/grow", {}),
        ("DELETE", "queues/quorum/replicas/on/a@b/shrink", None),
        ("POST", "recovery/queues/%2F/q", {"confirm": True}),
        ("POST", "nodes/a@b/replace", None),
        ("DELETE", "nodes/a@b", None),
    ]:
        reply = broker.api.send(method, path, body)
        assert (reply.status_code, "disallow" in reply.text) == (405, True), path
    broker.api.post("definitions", exported)
    assert broker.api.get("definitions") == exported


def test_every_node_applies_the_settings_of_the_one_that_was_asked(new_cluster):
    cluster = new_cluster()
    asked, other, _ = cluster.nodes
    asked.config += "quorum_queue.initial_cluster_size = 2\ndefault_limits.vhosts.1.max_queues = 9\n"
    cluster.start()
    channel = asked.channel()
    channel.declare_queue("two", durable=True, arguments=QUORUM)
    channel.declare_queue("one", durable=True, arguments=QUORUM | {"x-quorum-initial-group-size": 1})
    channel.declare_queue("mine", exclusive=True)
    for name in ("two", "three"):
        other.channel().declare_queue(name, durable=True, arguments=QUORUM)
    asked.api.put("vhosts/limited")

    for node in cluster.nodes:
        sizes = [len(node.api.get(f"queues/%2F/{name}")["members"]) for name in ("one", "two", "three")]
        assert sizes == [1, 2, 3]
        assert node.api.get("vhost-limits/limited")[0]["value"] == {"max-queues": 9}
    channel.connection.close()
    wait_for(lambda: other.api.send("GET", "queues/%2F/mine").status_code == 404, "the exclusive queue to go")
