"""The console, as a person uses it in Chromium."""

import json
import re
from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.api import fetch, segment
from harness.login_servers import Issuer
from harness.patience import wait_for
from wire import ConnectionClosed

HTML = """<img src=x onerror="document.title='owned'"><b id=bold>'&amp;"""
TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def test_login_leads_to_the_page_that_was_asked_for_and_logout_ends_the_session(broker, new_console):
    broker.api.add_user("app")
    console = new_console(broker.management_url).log_in("guest", "wrong", "exchanges", q="amq.topic")
    expect(console.alert).to_have_text("Login failed.")
    expect(console.page.get_by_label("User")).to_have_value("guest")
    console.submit("Log in", {"User": "app", "Password": "app-pw"})
    expect(console.alert).to_contain_text("needs the tag 'management'")
    console.submit("Log in", {"User": "guest", "Password": "guest"})
    expect(console.column(1)).to_have_text(["amq.topic"])

    [cookie] = console.page.context.cookies()
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Lax")
    console.press("Log out")
    assert "<title>Log in" in fetch("GET", console.url, cookies={cookie["name"]: cookie["value"]}).text


def test_a_message_goes_round_a_retry_topology_and_is_peeked_at_and_replayed(broker, ch, console):
    console.follow("Exchanges")
    console.submit("Declare exchange", {"Name": "orders", "Type": "topic"})
    for name, fields in {
        "dead": {},
        "retry": {"Dead-letter exchange": "amq.default", "Dead-letter routing key": "dead", "Message TTL, in ms": "1"},
        "main": {"Dead-letter exchange": "amq.default", "Other arguments": "x-dead-letter-routing-key = retry"},
    }.items():
        console.open("queues")
        console.submit("Declare queue", {"Name": name} | fields)
        expect(console.status).to_have_text(f"Declared queue '{name}'.")
    console.submit("Bind", {"From exchange": "orders", "Binding key": "order.*"})
    console.follow("orders")
    console.submit("Publish", {"Routing key": "order.paid", "Body": '{"id":7,"at":[1]}', "Headers": "tier = 1"})
    expect(console.status).to_have_text("Published, and it reached a queue.")

    ch.reject(ch.get("main").tag, requeue=False)
    console.follow("Topology")
    expect(console.page.locator(".node .name")).to_have_text(["orders", "dead", "main", "retry"])
    expect(console.page.get_by_role("link", name="queue dead, 1 queued")).to_be_visible()
    console.follow("Overview")
    expect(console.page.get_by_role("list", name="Findings")).to_contain_text("Queue 'dead' holds 1 dead letter")
    console.follow("Peek")
    assert console.page.locator("pre").inner_text() == json.dumps({"id": 7, "at": [1]}, indent=2)
    expect(console.page.locator(".deaths li")).to_contain_text(["Rejected in main", "Expired in retry"])

    ch.delete_queue("retry")
    ch.declare_queue("retry")
    console.submit("Replay", {})
    console.press("Replay")
    expect(console.status).to_have_text("Replayed 1 message.")
    expect(console.main).to_contain_text("No messages are waiting.")
    assert ch.collect("retry", 1)[0].headers["tier"] == 1


def test_charts_move_without_a_reload(ch, console):
    chart = console.page.get_by_role("figure", name="Messages queued")
    line = chart.locator(".ready polyline")
    expect(chart.locator(".ready dd")).to_have_text("0")
    ch.declare_queue("q")
    ch.put("q", range(1500))
    expect(chart.locator(".ready dd")).to_have_text("1,500")
    heights = [float(point.split(",")[1]) for point in line.get_attribute("points").split()]
    assert heights[-1] < heights[0]
    expect(console.page.get_by_role("list", name="Findings")).to_contain_text("1,500 messages waiting")


def test_an_unroutable_key_is_explained(ch, console):
    ch.declare_queue("paid")
    ch.bind("paid", "amq.topic", "order.paid")
    console.open("exchange", vhost="/", name="amq.topic")
    console.submit("Publish", {"Routing key": "order.piad"})
    expect(console.page.get_by_role("link", name="order.piad")).to_be_visible()
    console.follow("See why")
    expect(console.status).to_contain_text("It reaches no queue")
    expect(console.page.locator(".unmatched")).to_contain_text("order.paid")
    console.submit("Explain", {"Routing key": "order.paid"})
    expect(console.status).to_have_text("It reaches 1 queue: paid")
    assert ch.ready("paid") == 0


def test_html_in_names_headers_and_bodies_stays_text(broker, ch, console):
    ch.declare_queue(HTML, {HTML: HTML})
    ch.declare_exchange(HTML)
    ch.bind(HTML, HTML, HTML)
    ch.publish(HTML, HTML, HTML, headers={HTML: HTML}, message_id=HTML)
    ch.publish(HTML, HTML, b"\x00\xffAB")
    ch.publish(HTML, HTML + "!")
    ch.declare_queue("..")
    ch.consume("..", HTML)
    paths = ["", "findings", "topology", "queues", "exchanges", "bindings", "consumers"]
    for path in [*paths, "queue", "exchange", "explain", "messages"]:
        reply = console.open(path, vhost="/", name=HTML, key=HTML)
        assert reply.status == 200 and "script-src 'self';" in reply.headers["content-security-policy"]
        assert HTML in console.main.text_content(), path
        assert console.page.locator("#bold, main img").count() == 0, path
    expect(console.page.locator("pre")).to_have_text([HTML, re.compile(r"^0000 +00 ff 41 42 +\.\.AB")])
    console.confirm("Delete queue")
    expect(console.status).to_have_text(f"Deleted queue '{HTML}'.")
    console.follow("..")
    expect(console.page.get_by_role("heading", level=1)).to_have_text("..")


def test_a_limited_user_is_refused_and_keeps_what_was_typed(broker, ch, new_console):
    broker.api.put("vhosts/shop")
    broker.api.put("queues/shop/theirs", {})
    broker.api.add_user("clerk", "management", vhost="shop", configure="^mine", write="^$", read="^mine")
    ch.declare_queue("secret")
    console = new_console(broker.management_url).log_in("clerk", "clerk-pw")
    expect(console.page.get_by_role("link", name="Users")).to_have_count(0)
    expect(console.main).not_to_contain_text("Memory")
    console.follow("Queues")
    expect(console.column(1)).to_have_text(["theirs"])
    console.submit("Declare queue", {"Name": "other", "Other arguments": "x-expires = 60000"})
    expect(console.alert).to_contain_text("refused for user 'clerk'")
    expect(console.page.get_by_label("Other arguments")).to_have_value("x-expires = 60000")
    console.submit("Declare queue", {"Name": "mine"})
    assert broker.api.get("queues/shop/mine")["arguments"]["x-expires"] == 60000

    console.open("messages", vhost="shop", name="theirs")
    expect(console.main).to_contain_text("refused for user 'clerk'")
    console.confirm("Delete queue")
    expect(console.alert).to_contain_text("refused for user 'clerk'")
    for path in ["users", "definitions", "queue", "messages", "topology"]:
        assert console.open(path, vhost="/", name="secret").status == 403, path
    assert console.page.request.get(f"{console.url}/download").status == 403

    broker.api.put("users/clerk", {"password": "changed", "tags": "management"})
    console.open()
    expect(console.page.get_by_role("button", name="Log in")).to_be_visible()


def test_nothing_is_destroyed_without_a_confirmation(broker, ch, console):
    ch.declare_queue("q")
    ch.bind("q", "amq.direct", "a b/~")
    ch.put("q", range(3))
    ch.outcomes()
    console.open("messages", vhost="/", name="q")
    console.press("Purge queue")
    console.follow("Cancel")
    console.submit("Get messages", {"Then": "ack_requeue_false"})
    assert ch.ready("q") == 3
    console.press("Get messages")
    expect(console.page.locator("pre")).to_have_text("0")
    console.confirm("Purge queue")
    assert ch.ready("q") == 0
    console.follow("Bindings")
    console.follow("a b/~")
    console.confirm("Unbind")
    assert broker.api.get("exchanges/%2F/amq.direct/bindings/source") == []

    ch.consume("q", "worker")
    console.follow("Consumers")
    console.follow("worker")
    for label in ["Channel", "Connection"]:
        console.page.locator(f'dt:text-is("{label}") + dd a').click()
    console.confirm("Close connection")
    with pytest.raises(ConnectionClosed, match="320"):
        ch.await_close()


def test_another_site_cannot_forge_a_request(broker, console):
    cookies = {cookie["name"]: cookie["value"] for cookie in console.page.context.cookies()}
    token = console.page.locator("[name=token]").first.get_attribute("value")

    def declare(token, **headers):
        form = {"action": "Declare queue", "vhost": "/", "name": "q", "durable": "on", "token": token}
        reply = fetch(
            "POST", f"{console.url}/queues", data=form, cookies=cookies, headers=headers, allow_redirects=False
        )
        return reply.status_code

    assert [declare(""), declare(token[::-1]), declare(token, Origin="http://elsewhere.invalid")] == [403] * 3
    assert fetch("PUT", f"{console.url}/api/queues/%2F/q", cookies=cookies).status_code == 401
    assert broker.api.get("queues") == []
    assert declare(token) == 303


def test_users_vhosts_limits_and_policies_are_administered(broker, console):
    console.follow("Vhosts")
    console.submit("Add vhost", {"Name": "shop"})
    console.submit("Set vhost limit", {"Limit": "max-queues", "At most": "5"})
    assert broker.api.get("vhost-limits/shop")[0]["value"] == {"max-queues": 5}
    console.open("users")
    console.submit("Add user", {"Name": "ops", "Password": "ops-pw"})
    console.submit("Update user", {"Tags": "monitoring"})
    console.submit("Set permissions", {"Vhost": "shop", "Write": "^jobs"})
    assert fetch("GET", f"{console.url}/api/whoami", auth=("ops", "ops-pw")).json()["tags"] == ["monitoring"]
    assert broker.api.get("permissions/shop/ops")["write"] == "^jobs"
    console.open("policies")
    console.submit("Save policy", {"Name": "cap", "Pattern": ".*", "Other keys": "max-length 9"})
    expect(console.alert).to_have_text("definition: line 1 is not of the form name = value")
    console.submit("Save policy", {"Other keys": "max-length = 9", "overflow": "reject-publish"})
    console.press("Save policy")
    console.follow("cap")
    console.submit("Save policy", {"Priority": "2"})
    console.press("Save policy")
    policy = broker.api.get("policies/%2F/cap")
    assert (policy["priority"], policy["definition"]) == (2, {"max-length": 9, "overflow": "reject-publish"})


def test_definitions_are_downloaded_and_previewed_before_an_import(broker, ch, console):
    ch.declare_queue("größe")
    console.open("definitions")
    with console.page.expect_download() as download:
        console.page.get_by_role("button", name="Download").click()
    ch.delete_queue("größe")
    content = Path(download.value.path()).read_text().encode("utf-8-sig")
    console.page.get_by_label("File").set_input_files({"name": "d.json", "mimeType": "text/plain", "buffer": content})
    console.press("Preview changes")
    expect(console.page.locator(".changes li").last).to_have_text("create queue 'größe' in vhost '/'")
    assert broker.api.get("queues") == []
    console.press("Import")
    assert broker.api.get(f"queues/%2F/{segment('größe')}")["durable"]


def test_lists_are_searched_sorted_and_paged_under_a_path_prefix(new_broker, new_console):
    broker = new_broker("management.path_prefix = /mq\n").start()
    ch = broker.channel().confirm_select()
    for number in range(60):
        ch.declare_queue(f"q{number:02}", durable=False, exclusive=True)
    ch.publish("", "q57")
    ch.outcomes()
    console = new_console(f"{broker.management_url}/mq").log_in()
    console.follow("Queues")
    console.follow("Next")
    expect(console.column(1)).to_have_text([f"q{number}" for number in range(50, 60)])
    console.follow("Ready")
    expect(console.column(1).first).to_have_text("q57")
    console.page.keyboard.type("/Q3")
    expect(console.column(1)).to_have_count(10)
    assert console.page.url.endswith("/mq/queues?sort=-messages_ready&q=Q3")


def test_pages_fit_a_phone_and_work_without_the_script(broker, ch, new_console):
    name = "a-name-with-no-end-" + "x" * 200
    ch.declare_queue(name, TO_DEAD)
    ch.publish("", name, name, headers={"long": name})
    options = {"viewport": {"width": 360, "height": 700}, "color_scheme": "dark", "java_script_enabled": False}
    console = new_console(broker.management_url, **options).log_in()
    for path in ["", "queues", "queue", "messages", "topology", "connections"]:
        console.open(path, vhost="/", name=name)
        assert console.page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_cluster_shows_its_nodes_and_each_queues_replicas(cluster, new_console):
    a, b, c = cluster.nodes
    a.channel().declare_queue("q", {"x-queue-type": "quorum"})
    c.channel().declare_queue("far")
    c.kill()
    console = new_console(a.management_url).log_in()
    expect(console.main.get_by_role("row").filter(has_text=b.name)).to_contain_text("running")
    expect(console.main.get_by_role("row").filter(has_text=c.name)).to_contain_text("down")
    console.open("queues")
    expect(console.main.get_by_role("row").filter(has_text="far")).to_contain_text(re.compile(f"{c.name}.*down"))
    console.follow("q")
    expect(console.main).to_contain_text(re.compile(f"running 2 of 3.*leader.*{c.name} down"))
    b.kill()
    expect(console.main).to_contain_text("No majority")


def test_sign_in_goes_through_the_provider_and_lasts_while_it_refreshes_the_token(new_broker, authority, new_console):
    with closing(Issuer(authority)) as issuer:
        settings = "management.oauth_enabled = true\nmanagement.oauth_client_id = console\n"
        broker = new_broker(issuer.config + settings).start()
        console = new_console(broker.management_url, ignore_https_errors=True)
        page = console.page

        def sign_in():
            console.open("queues")
            page.locator("a[href^='sign-in']").click()
            expect(page.get_by_role("heading", name="Queues")).to_be_visible()
            expect(page.get_by_text("clerk")).to_be_visible()

        sign_in()
        console.press("Log out")
        wait_for(lambda: page.wait_for_timeout(20) or "/end_session_endpoint" in issuer.paths, "the provider's logout")
        expect(page.locator("a[href^='sign-in']")).to_be_visible()

        def is_signed_in():
            console.open("queues")
            return page.get_by_role("heading", name="Queues").is_visible()

        issuer.lifetime_seconds = 2
        sign_in()
        wait_for(lambda: is_signed_in() and issuer.paths.count("/token_endpoint") > 2, "a refresh")
        issuer.refreshes = False
        wait_for(lambda: not is_signed_in(), "the session to end")

        # A code that another browser asked for must not sign this one in.
        console.open("js/oidc-oauth/login-callback.html", code="stolen", state="guessed")
        expect(page.get_by_text("was not started here")).to_be_visible()


def test_portal_signs_a_browser_in_by_posting_a_token(new_broker, authority):
    with closing(Issuer(authority)) as issuer:
        settings = "management.oauth_enabled = true\nmanagement.oauth_initiated_logon_type = idp_initiated\n"
        broker = new_broker(f"{issuer.config}{settings}management.oauth_provider_url = {issuer.url}\n").start()

        def post(token):
            headers = {"Origin": issuer.url}
            return fetch("POST", f"{broker.management_url}/login", data={"access_token": token}, headers=headers).text

        assert "clerk" in post(issuer.token())
        assert "clerk" not in post(issuer.token(aud="another"))
