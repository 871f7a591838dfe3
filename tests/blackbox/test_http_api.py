"""What the HTTP API does beyond RabbitMQ's behaviour: its limits, its settings, and files as people save them."""

import json
import stat

import pytest

from harness.api import fetch
from harness.broker import REPOSITORY

SAMPLE = (REPOSITORY / "tests/conformance/operations/samples/definitions.json").read_text()
GUEST = ("guest", "guest")
ELSEWHERE = "https://elsewhere.example"


def queue_names(broker):
    return [queue["name"] for queue in broker.api.get("queues")]


def test_another_site_cannot_make_a_browser_change_anything(broker):
    definitions = json.dumps({"queues": [{"name": "q", "vhost": "/"}]})

    def post(**headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return broker.api.send("POST", "definitions", data=definitions, headers=headers).status_code

    assert [post(Origin=ELSEWHERE), post(Origin="null"), post(Sec_Fetch_Site="same-site")] == [403] * 3
    assert queue_names(broker) == []
    assert [post(Origin=broker.management_url), post(Origin=ELSEWHERE, Sec_Fetch_Site="same-origin")] == [204] * 2


def test_only_a_listed_origin_gets_through_cors(new_broker):
    api = new_broker(f"management.cors.allow_origins.1 = {ELSEWHERE}").start().api
    for origin, allowed, status in ((ELSEWHERE, ELSEWHERE, 201), ("https://other.example", None, 403)):
        headers = {"Origin": origin, "Access-Control-Request-Method": "PUT"}
        preflight = api.send("OPTIONS", "queues/%2F/q", headers=headers, auth=())
        assert preflight.headers.get("Access-Control-Allow-Origin") == allowed
        assert api.send("PUT", "queues/%2F/q", headers={"Origin": origin}).status_code == status


def test_allowing_any_origin_keeps_remembered_passwords_out(new_broker):
    api = new_broker("management.cors.allow_origins.1 = *").start().api
    reply = api.send("POST", "definitions", {"queues": []}, headers={"Origin": ELSEWHERE})
    assert reply.status_code == 204 and "Access-Control-Allow-Credentials" not in reply.headers
    as_a_form = {"Origin": ELSEWHERE, "Content-Type": "text/plain"}
    assert api.send("POST", "definitions", data="{}", headers=as_a_form).status_code == 403


def test_path_prefix_moves_the_api_but_not_the_control_socket(new_broker):
    broker = new_broker("management.path_prefix = /mq").start()
    statuses = [
        fetch("GET", broker.management_url + path, auth=GUEST).status_code
        for path in ("/mq/api/queues/", "/mq/api/exchanges/%2F//bindings/source", "/api/queues")
    ]
    assert statuses == [200, 200, 404]
    assert broker.ctl("list_users").returncode == 0


def test_control_socket_is_the_owners_and_alone_may_stop_the_broker(broker):
    assert stat.S_IMODE((broker.data_dir / "control.sock").stat().st_mode) == 0o600
    assert broker.api.send("POST", "node/stop").status_code == 403
    assert broker.ctl("stop").returncode == 0
    assert broker.await_exit() == 0


def test_body_past_the_limit_is_refused_whether_declared_or_chunked(new_broker):
    api = new_broker("management.http.max_body_size = 1000").start().api
    for data in (b" " * 1001, iter([b" " * 600] * 2)):
        reply = api.send("PUT", "queues/%2F/q", data=data)
        assert reply.status_code == 413 and "max_body_size" in reply.json()["reason"]
    assert api.send("PUT", "queues/%2F/q", data=b" " * 1000).status_code == 201


def test_bad_input_gets_a_reason_that_names_it(broker, subtests):
    message = {"routing_key": "q", "payload": ""}
    nested = json.loads('{"a":' * 100 + "1" + "}" * 100)
    publish = "exchanges/%2F/amq.default/publish"
    for method, path, body, words in (
        ("PUT", "queues/%2F/" + "q" * 256, {}, "255"),
        ("PUT", "queues/%2F/q", [1], "object"),
        ("PUT", "queues/%2F/q", {"arguments": nested}, "arguments"),
        ("PUT", "queues/%2F/q", {"arguments": {"k" * 256: 1}}, "arguments"),
        ("PUT", "queues/%2F/%FF", {}, "UTF-8"),
        ("PUT", "vhosts/v", {"default_queue_type": "stream"}, "stream"),
        ("PUT", "policies/%2F/p", {"pattern": "a" * 20_000, "definition": {"expires": 1}}, "pattern"),
        ("PUT", "policies/%2F/p", {"pattern": r"(a\g<1>?)", "definition": {"expires": 1}}, "calls a group"),
        ("GET", "queues?use_regex=true&name=((a?(?=a)){9999}){9999}", None, "repeats"),
        ("PUT", "parameters/shovel/%2F/s", {"value": {}}, "src-queue"),
        ("POST", publish, message | {"routing_key": "k" * 256}, "routing_key"),
        ("POST", publish, message | {"properties": {"priority": 256}}, "priority"),
        ("POST", publish, message | {"properties": {"type": "t" * 256}}, "type"),
        ("POST", publish, message | {"properties": {"expiration": "soon"}}, "expiration"),
        ("POST", publish, message | {"properties": {"headers": {"h": "x" * 131_072}}}, "frame_max"),
        ("POST", "definitions?dry_run=1", {"queues": [{"name": "q", "vhost": "/"}]}, "dry_run"),
        ("GET", "queues?page=99999999999999999999", None, "page"),
    ):
        with subtests.test(f"{method} {path[:40]} {words}"):
            reply = broker.api.send(method, path, body)
            assert reply.status_code == 400 and words in reply.json()["reason"]
    assert queue_names(broker) == []


def test_long_list_arrives_whole_and_sorts_by_a_live_count(broker, ch):
    names = [f"q{number:04}" for number in range(1500)]
    broker.api.post("definitions/%2F", {"queues": [{"name": name} for name in names]})
    assert queue_names(broker) == names
    ch.put("q0700", "ab")
    ch.put("q0100", "a")
    assert all(ch.outcomes())
    page = broker.api.get("queues", page=1, page_size=2, sort="messages", sort_reverse="true", columns="name,messages")
    assert page["items"] == [{"name": "q0700", "messages": 2}, {"name": "q0100", "messages": 1}]
    for field in ("messages_ready", "message_bytes", "message_stats.publish"):
        page = broker.api.get("queues", page=1, page_size=2, sort=field, sort_reverse="true")
        assert [queue["name"] for queue in page["items"]] == ["q0700", "q0100"], field


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.replace("\n", " \r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace(": true", ": TRUE").replace(": false", ': "False"').encode(),
        json.dumps(json.loads(SAMPLE, parse_int=float)).encode(),
    ],
    ids=["notepad", "powershell", "capitals", "decimal_points"],
)
def test_definitions_read_the_same_however_they_were_saved(broker, saved):
    broker.api.call("POST", "definitions", data=saved)
    assert broker.api.call("POST", "definitions?dry_run=true", data=SAMPLE) == {"changes": [], "warnings": []}


def test_definitions_in_another_encoding_are_refused_with_the_line(broker):
    reply = broker.api.send("POST", "definitions", data='{"vhosts":\n[{"name": "café"}]}'.encode("cp1252"))
    assert reply.status_code == 400 and "line 2 is not valid UTF-8" in reply.json()["reason"]


@pytest.mark.parametrize("skips", [False, True], ids=["always", "skip_if_unchanged"])
def test_a_directory_of_definitions_loads_as_one_at_each_start(new_broker, skips):
    broker = new_broker()
    (folder := broker.home / "definitions").mkdir()
    (folder / "a.json").write_text(json.dumps({"queues": [{"name": "early", "vhost": "/"}]}))
    (folder / "b.json").write_text(SAMPLE)
    broker.config = f"load_definitions = {folder}\ndefinitions.skip_if_unchanged = {skips}"
    broker.start().api.delete("queues/%2F/early")
    assert ("early" in queue_names(broker.restart())) is not skips
