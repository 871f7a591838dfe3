"""Pods find each other, come and go as a StatefulSet makes them, and lose nothing behind a load balancer."""

import json
import shutil
from functools import partial

import pytest

from harness.api import fetch
from harness.namespaces import TEST_ADDRESS, missing_rights
from harness.patience import wait_for
from harness.pods import StatefulSet
from support import QUORUM
from traffic import assert_served, read_all, store
from workload import Workload

OPERATOR = """
cluster_partition_handling = pause_minority
queue_master_locator = min-masters
disk_free_limit.absolute = 2MB
cluster_formation.peer_discovery_backend = rabbit_peer_discovery_k8s
cluster_formation.k8s.host = kubernetes.default
cluster_formation.k8s.address_type = hostname
cluster_formation.target_cluster_size_hint = 3
cluster_name = shop
"""

BITNAMI = """
cluster_formation.peer_discovery_backend = rabbit_peer_discovery_k8s
cluster_formation.k8s.host = kubernetes.default
cluster_formation.k8s.address_type = hostname
cluster_formation.k8s.service_name = lepus-nodes
cluster_formation.k8s.hostname_suffix = .lepus-nodes.shop
cluster_formation.node_cleanup.interval = 10
cluster_formation.node_cleanup.only_log_warning = true
cluster_formation.target_cluster_size_hint = 3
cluster_formation.discovery_retry_interval = 100
cluster_partition_handling = autoheal
queue_master_locator = min-masters
"""


@pytest.fixture
def new_pods(new_cluster):
    if reason := missing_rights():
        pytest.skip(reason)
    return partial(new_cluster, kind=StatefulSet)


def start_together(pods):
    for pod in pods.nodes:
        pod.launch()
    pods.await_ready(*pods.nodes)


def running(pods, pod):
    return sorted(node["name"] for node in pods.api_of(pod).get("nodes") if node["running"])


def test_statefulset_loses_nothing_through_a_rolling_restart_a_new_address_and_a_lost_volume(new_pods):
    pods = new_pods()
    pods.add_load_balancer()
    start_together(pods)
    pods.await_load_balancer()
    seed, second, third = pods.nodes
    names = [pod.name for pod in pods.nodes]
    wait_for(lambda: running(pods, seed) == names, "all three")

    with Workload(pods, seed, roam=True) as load:
        load.advance()
        assert {each["peer_host"] for each in pods.api_of(seed).get("connections")} == {TEST_ADDRESS}
        for pod in (third, second, seed):
            pods.delete(pod)
            load.advance()
            if pod is second:
                pods.give_new_address(pod)
            pods.await_ready(pod.launch())
            load.advance()

        # The seed is the one pod that could found a second cluster.
        wait_for(lambda: seed.ctl("check_if_node_is_quorum_critical").returncode == 0, "the replicas to catch up")
        seed.kill()
        shutil.rmtree(seed.data_dir)
        load.advance()
        pods.await_ready(seed.launch())
        assert "founding" not in seed.log
        wait_for(lambda: running(pods, seed) == names, "all three")
        pods.delete(third)
        load.advance()
        wait_for(lambda: all(seed.api.send("GET", "nodes").ok for _ in range(3)), "HAProxy to notice")
        load.audit()
    # HAProxy has checked each port every second.
    assert not any(word in second.log for word in ("handshake", "lost at once", "PROXY"))


def test_pods_that_start_one_at_a_time_never_wait_for_each_other(new_pods, tmp_path):
    """Bitnami's chart starts the next pod once this one's `local-alarms` passes, also after all were down."""
    definitions = {
        "users": [{"name": "guest", "password": "guest", "tags": "administrator"}],
        "vhosts": [{"name": "/"}],
        "permissions": [{"user": "guest", "vhost": "/", "configure": ".*", "write": ".*", "read": ".*"}],
        "queues": [{"name": "orders", "vhost": "/", "durable": True, "arguments": QUORUM}],
    }
    (file := tmp_path / "definitions.json").write_text(json.dumps(definitions))
    (cookie := tmp_path / "cookie").write_text("a secret of some length\n")
    pods = new_pods(f"{BITNAMI}load_definitions = {file}\n")
    for pod in pods.nodes:
        pod.env = {"RABBITMQ_NODE_NAME": pod.name, "RABBITMQ_ERL_COOKIE_FILE": str(cookie)}

    def start_in_order(settle):
        for pod in pods.nodes:
            pod.launch()
            wait_for(partial(pods.passes, pod, "livenessProbe"), "the process")
            settle(pod)
            assert pods.api_of(pod).get("health/checks/local-alarms") == {"status": "ok"}
        pods.await_ready(*pods.nodes)

    start_in_order(settle=pods.await_ready)
    # The queue was not declared while the seed was alone.
    assert len(pods.api_of(pods.nodes[0]).get("queues/%2F/orders")["members"]) == 3
    store(pods.nodes[0].channel().confirm_select(), "orders", "abc")

    for pod in pods.nodes:
        pod.kill()
    start_in_order(settle=lambda _: None)
    assert len(read_all(pods.nodes[1].channel(), "orders")) == 3


def test_pod_that_waits_says_for_whom_and_keeps_its_client_port_closed(new_pods, tmp_path):
    """These are the files of RabbitMQ's cluster operator, which mounts the secret in the home directory."""
    (tmp_path / ".erlang.cookie").write_text("a secret of some length")
    pods = new_pods(OPERATOR)
    seed, second, third = pods.nodes
    for pod in pods.nodes:
        pod.env = {"RABBITMQ_NODENAME": pod.name, "RABBITMQ_USE_LONGNAME": "true", "HOME": str(tmp_path)}

    second.launch().await_log(f"waiting to reach {seed.name}")
    assert pods.passes(second, "livenessProbe")
    assert not pods.passes(second, "readinessProbe")
    assert second.ctl("ping").returncode == 0
    assert second.ctl("check_running").returncode == 69
    assert seed.name in second.ctl("status").stdout
    assert json.loads(second.ctl("is_booting", "--formatter", "json").stdout)["result"] is True
    assert seed.name not in fetch("GET", f"http://{second.client_host}:15672/api/node/startup").text
    second.ports["amqp"] = 5672
    with pytest.raises(ConnectionRefusedError):
        second.dial()

    pods.await_ready(seed.launch(), third.launch(), second)
    assert_served(second)
    assert json.loads(second.ctl("is_booting", "--formatter", "json").stdout)["result"] is False
    assert second.ctl("await_online_nodes", "3").returncode == 0
    assert second.ctl("has_reached_target_cluster_size").returncode == 0

    for pod in pods.nodes:
        pod.kill()
    third.launch().await_log(f"cannot reach {seed.name}, {second.name}")
    assert third.ctl("stop").returncode == 0
    assert third.await_exit() == 0


@pytest.mark.parametrize("domain", ["", ".lepus-nodes.shop"], ids=["short names", "long names"])
def test_nodes_find_each_other_through_dns(new_pods, domain):
    pods = new_pods("cluster_formation.peer_discovery_backend = dns\ncluster_formation.dns.hostname = lepus-nodes.shop")
    for pod in pods.nodes:
        pod.env |= {"RABBITMQ_NODENAME": "rabbit", "RABBITMQ_USE_LONGNAME": str(bool(domain)).lower()}
    start_together(pods)
    expected = [f"rabbit@lepus-{ordinal}{domain}" for ordinal in range(3)]
    wait_for(lambda: all(running(pods, pod) == expected for pod in pods.nodes), "one cluster")
