"""The metrics, and the dashboard and alerts in tuning/monitoring, read by a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.api import fetch, segment
from harness.broker import DIE_WITH_PARENT, HOST, REPOSITORY
from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import Stopwatch, declare_spread, declare_with_dead_letters, store
from wire import eventually

MONITORING = REPOSITORY / "tuning" / "monitoring"
ODD_NAMES = ['quote"brace}', "back\\slash\\n", "line\nfeed", "tab\treturn\r", "ünï 队列 🐇", "# TYPE up gauge"]


class Page:
    """One scrape."""

    def __init__(self, broker, path="/metrics", **params):
        reply = fetch("GET", broker.prometheus_url + path, params=params)
        assert reply.status_code == 200
        self.families = list(text_string_to_metric_families(reply.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def select(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def sum(self, name, **labels):
        assert (found := self.select(name, **labels)), f"no series {name} {labels}"
        return sum(sample.value for sample in found)

    def counters(self):
        rising = [family for family in self.families if family.type in ("counter", "histogram")]
        return {(each.name, *each.labels.values()): each.value for family in rising for each in family.samples}


def promtool(*arguments, **options):
    outcome = subprocess.run(["promtool", *arguments], cwd=MONITORING, capture_output=True, text=True, **options)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@contextmanager
def watching(broker, tmp_path):
    """Calls the API of a Prometheus that has the shipped configuration, but for its target and its pace."""
    config = (MONITORING / "prometheus.yml").read_text().replace("15s", "1s")
    config, count = re.subn(r"targets: \[.*\]", f'targets: ["{HOST}:{broker.ports["http/prometheus"]}"]', config)
    assert count == 1
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={HOST}:0"]
    log = tmp_path / "log"
    with log.open("wb") as output:
        process = subprocess.Popen([*DIE_WITH_PARENT, "prometheus", *flags], cwd=tmp_path, stderr=output)

    def call(path, **params):
        reply = fetch("GET", f"http://{HOST}:{port}/api/v1/{path}", params=params)
        assert reply.ok, reply.text
        return reply.json()["data"]

    try:
        wait_for(lambda: "ready to receive web requests" in log.read_text(), "Prometheus to start")
        port = wait_for(lambda: re.search(r'"Listening on" .*?address=\S+:(\d+)', log.read_text()), "its port")[1]
        yield call
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def prometheus(broker, tmp_path):
    with watching(broker, tmp_path) as call:
        yield call


def dashboard_queries():
    dashboard = json.loads((MONITORING / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", [])]
    variables = [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    queries += [re.sub(r"label_values\((\w+), (\w+)\)", r"count by (\2) (\1)", query) for query in variables]
    return [query.replace("$instance", ".+").replace("$__rate_interval", "1m") for query in queries]


def test_prometheus_answers_every_query_of_the_dashboard_and_the_alerts(broker, ch, prometheus):
    def query(text):
        return [series for series in prometheus("query", query=text)["result"] if series["value"][1] != "NaN"]

    # A declare would strip line breaks from a name.
    broker.api.post("definitions", {"queues": [{"vhost": "/", "name": name, "durable": True} for name in ODD_NAMES]})
    declare_with_dead_letters(ch)
    unanswered = [text for text in dashboard_queries() if "_raft_" not in text]
    assert len(unanswered) > 50

    def all_answered():
        store(ch, "work", "ab")  # Sync latency has a value only while there are syncs.
        ch.reject(ch.get("work").tag, requeue=False)
        while unanswered and query(unanswered[0]):
            unanswered.pop(0)
        return not unanswered

    try:
        wait_for(all_answered, "data in every panel", seconds=60)
    finally:
        print("first without data:", unanswered[:1])
    queues = {series["metric"]["queue"] for series in query("rabbitmq_detailed_queue_messages")}
    assert queues == {"work", "dead", *ODD_NAMES}

    rules = [rule for group in prometheus("rules")["groups"] for rule in group["rules"]]
    read = {name for rule in rules for name in re.findall(r"\b(?:rabbitmq|lepus)_\w+", rule["query"])}
    assert read and [name for name in read if not query(name)] == []
    assert broker.ctl("set_vm_memory_high_watermark", "absolute", "1MB").returncode == 0
    wait_for(lambda: query('ALERTS{alertname="LepusMemoryAlarm", alertstate="firing"}'), "the alert")


def test_replication_panels_have_data_in_a_cluster(cluster, tmp_path):
    node = cluster.nodes[0]
    node.channel().declare_queue("q", QUORUM)
    queries = [text for text in dashboard_queries() if "_raft_" in text]
    assert len(queries) == 3
    with watching(node, tmp_path) as prometheus:
        wait_for(lambda: all(prometheus("query", query=text)["result"] for text in queries), "data in those panels")


def test_alert_rules_fire_when_they_should_and_only_then():
    promtool("check", "config", "prometheus.yml")
    promtool("check", "rules", "alerts.yml")
    promtool("test", "rules", "alerts.test.yml")
    alerts = set(re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", (MONITORING / "alerts.test.yml").read_text()))


def test_names_come_back_from_labels_as_they_were(broker):
    for number, name in enumerate(ODD_NAMES):
        broker.api.put(f"vhosts/{segment(name)}")
        broker.api.grant("guest", name)
        broker.channel("guest", "guest", name).declare_queue(f"q{number}")
    families = ["queue_coarse_metrics", "queue_consumer_count", "queue_metrics", "connection_metrics", "vhost_status"]
    for number, name in enumerate(ODD_NAMES):
        page = Page(broker, "/metrics/detailed", family=families, vhost=[name, name, "absent"])
        (sample,) = page.select("rabbitmq_detailed_queue_consumers")
        assert sample.labels == {"vhost": name, "queue": f"q{number}"}
        assert page.sum("rabbitmq_detailed_connection_channels") == page.sum("rabbitmq_cluster_vhost_status") == 1


def test_counters_keep_what_deleted_queues_and_closed_channels_counted(broker, ch):
    ch.declare_queue("dead")
    ch.declare_queue("work", {"x-queue-type": "quorum"} | dead_letter_to("dead"))
    ch.declare_queue("short", {"x-max-length": 1})
    store(ch, "work", "ab")
    store(ch, "short", "abc")
    ch.ack(ch.get("work").tag)
    ch.reject(ch.get("work").tag, requeue=False)
    ch.await_ready("dead", 1)
    before = Page(broker).counters()
    for queue in ("work", "short", "dead"):
        ch.delete_queue(queue)
    ch.connection.close()
    eventually(lambda: Page(broker).sum("rabbitmq_connections"), 0)

    page = Page(broker)
    after = page.counters()
    assert [series for series, count in before.items() if after[series] < count] == []
    total = "rabbitmq_global_messages_{}_total".format
    quorum, classic = {"queue_type": "rabbit_quorum_queue"}, {"queue_type": "rabbit_classic_queue"}
    assert page.sum(total("acknowledged"), **quorum) == page.sum("rabbitmq_queue_messages_acked_total") == 1
    assert page.sum(total("delivered"), **quorum) == page.sum("rabbitmq_channel_get_ack_total") == 2
    assert page.sum(total("dead_lettered_rejected"), dead_letter_strategy="at_most_once", **quorum) == 1
    assert page.sum(total("dead_lettered_maxlen"), dead_letter_strategy="disabled", **classic) == 2
    assert page.sum(total("received")) == page.sum("rabbitmq_message_size_bytes_bucket", le="100") == 5


def test_age_is_that_of_the_oldest_ready_message_even_after_a_restart(broker, ch):
    ch.declare_queue("empty")
    ch.declare_queue("work")
    since_before = Stopwatch()
    store(ch, "work", "a")
    since_after = Stopwatch()
    since_after.sleep_until(300)
    store(ch, "work", "b")
    broker.restart()
    for path in ("/metrics", "/metrics/per-object"):
        least_ms = since_after.ms - 10
        age_ms = 1000 * Page(broker, path).sum("lepus_queue_oldest_message_age_seconds")
        assert least_ms <= age_ms <= since_before.ms + 10
    broker.channel().purge("work")
    assert Page(broker).sum("lepus_queue_oldest_message_age_seconds") == 0


def test_delayed_messages_are_counted_apart_from_queues(broker, ch):
    ch.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"})
    ch.publish("later", "", "a", headers={"x-delay": 600_000})
    assert all(ch.outcomes())
    page = Page(broker, "/metrics/detailed", family="lepus_exchange_metrics")
    assert page.sum("lepus_detailed_exchange_messages_delayed", vhost="/", exchange="later") == 1
    page = Page(broker)
    assert page.sum("lepus_exchange_messages_delayed") == 1
    assert page.sum("rabbitmq_queues") == page.sum("rabbitmq_queue_messages") == 0


def test_each_shard_and_log_shows_its_work(broker, ch):
    for queue in declare_spread(ch, 2):
        store(ch, queue, [bytes(10_000)])
    page = Page(broker)
    for number in "01":
        assert page.sum("lepus_shard_queues", shard=number) == 1
        assert 0 < page.sum("lepus_shard_busy_seconds_total", shard=number) < page.sum("rabbitmq_erlang_uptime_seconds")
        assert page.sum("lepus_log_written_bytes_total", log=number) > 10_000
        assert page.sum("lepus_log_sync_duration_seconds_bucket", log=number, le="+Inf") >= 1
        assert page.sum("lepus_log_sync_duration_seconds_sum", log=number) > 0


def test_path_and_per_object_follow_the_configuration(new_broker):
    broker = new_broker("prometheus.path = /ops/stats\nprometheus.return_per_object_metrics = true\n").start()
    broker.channel().declare_queue("work")
    assert Page(broker, "/ops/stats").sum("rabbitmq_queue_messages", queue="work") == 0
    assert Page(broker, "/ops/stats/detailed/", family="no_such_family").sum("rabbitmq_identity_info") == 1
    missing = fetch("GET", f"{broker.prometheus_url}/metrics")
    assert missing.status_code == 404 and "/ops/stats" in missing.text
