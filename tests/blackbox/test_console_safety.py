"""In the console nothing happens twice or by accident, and what is shown is true and can be read."""

import json
import re

import pytest
from pika import spec
from playwright.sync_api import expect

from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import store

PHONE = {"viewport": {"width": 360, "height": 700}}


@pytest.fixture
def dead_letters(ch):
    """Ten in the queue `dead`, which came from `work`."""
    ch.declare_queue("dead")
    ch.declare_queue("work", dead_letter_to("dead"))
    store(ch, "work", range(10))
    for _ in range(10):
        ch.reject(ch.get("work").tag, requeue=False)
    ch.await_ready("dead", 10)


def upload(console, definitions):
    console.open("definitions")
    file = {"name": "d.json", "mimeType": "text/plain", "buffer": json.dumps(definitions).encode()}
    console.page.get_by_label("File").set_input_files(file)
    console.press("Preview changes")


def test_a_form_that_is_sent_twice_acts_once(ch, console, dead_letters):
    console.open("messages", vhost="/", name="dead")
    console.submit("Replay", {"How many": "3"})
    with console.page.expect_request(lambda request: request.method == "POST") as posted:
        console.press("Replay")
    for _ in range(2):
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert console.page.request.post(posted.value.url, data=posted.value.post_data, headers=form).ok
        console.submit("Publish", {"Body": "between"})
    ch.await_ready("work", 3)
    assert ch.ready("dead") == 7 + 2


def test_a_blank_count_asks_with_the_count_and_the_name_and_takes_no_more(ch, console, dead_letters):
    console.open("messages", vhost="/", name="dead")
    console.submit("Replay", {})
    expect(console.main).to_contain_text("Replay all 10 messages from queue 'dead'")
    store(ch, "work", ["late"])
    ch.reject(ch.get("work").tag, requeue=False)
    ch.await_ready("dead", 11)
    console.press("Replay")
    expect(console.status).to_have_text("Replayed 10 messages.")
    console.press("Purge queue")
    expect(console.main).to_contain_text("Purge queue 'dead' in vhost '/', and lose its 1 ready message?")


def test_a_reload_repeats_neither_a_publish_nor_a_get_and_a_get_shows_all_that_it_takes(ch, console):
    ch.declare_queue("q")
    store(ch, "q", ["x" * 100_000, *range(150)])
    console.open("messages", vhost="/", name="q")
    console.submit("Publish", {"Body": "once"})
    console.page.reload()
    console.submit("Get messages", {"At most": "120", "Then": "ack_requeue_false"})
    expect(console.alert).to_contain_text("at most 100")
    console.submit("Get messages", {"At most": "2"})
    console.press("Get messages")
    console.page.reload()
    expect(console.page.locator(".letter")).to_have_count(2)
    assert ch.ready("q") == 150
    link = console.page.get_by_role("link", name="Download").first.get_attribute("href")
    assert console.page.request.get(f"{console.url}/{link}").body() == b"x" * 100_000


def test_one_message_is_found_moved_or_removed_and_the_page_says_who_did_it(broker, ch, console):
    ch.declare_queue("q")
    ch.declare_queue("parked")
    store(ch, "q", ["good", "poison", "odd"], timestamp=1_700_000_000)
    console.open("messages", vhost="/", name="q", text="poison")
    expect(console.page.locator('dt:text-is("Timestamp") + dd')).to_contain_text("2023")
    console.confirm("Remove")
    expect(console.status).to_have_text("Removed 1 message.")
    console.open("messages", vhost="/", name="q", text="odd")
    console.page.get_by_label("Target queue").fill("parked")
    console.press("Move")
    assert (ch.ready("q"), ch.ready("parked")) == (1, 1)
    console.follow("Summary")
    console.press("Pause queue")
    console.submit("Convert queue", {})
    console.press("Convert queue")
    queue = broker.api.get("queues/%2F/q")
    assert (queue["type"], queue["state"]) == ("quorum", "paused")
    activity = console.page.locator("section", has_text="Recent activity").locator("tbody tr")
    expect(activity).to_contain_text(["converted", "paused", "moved", "removed", "created"])


def test_a_follow_shows_messages_as_they_come(ch, console):
    console.open("exchange", vhost="/", name="amq.topic")
    console.follow("Follow")
    console.submit("Start following", {"Routing key": "order.*"})
    ch.publish("amq.topic", "other", "unwanted")
    ch.publish("amq.topic", "order.paid", "wanted")
    expect(console.page.locator("pre")).to_have_text(["wanted"])
    expect(console.page.locator(".letter")).to_contain_text("no queue")


def test_a_policy_is_tried_before_it_is_saved_and_the_form_keeps_the_vhost(broker, console):
    broker.api.put("vhosts/shop")
    ch = broker.channel("guest", "guest", "shop").confirm_select()
    ch.declare_queue("orders")
    store(ch, "orders", range(30))
    console.open("policies")
    console.page.get_by_label("In vhost").select_option("shop")
    expect(console.page.locator(".fields [name=vhost]")).to_have_value("shop")
    console.submit("Save policy", {"Name": "cap", "Pattern": " ", "max-length": "10", "dead-letter-exchange": "dlx"})
    expect(console.alert).to_contain_text("The pattern must not be empty")
    console.submit("Save policy", {"Pattern": "^ord"})
    expect(console.page.locator(".changes li")).to_have_text(
        "Queue orders dead-letters 20 messages over the length limit"
    )
    expect(console.main).to_contain_text("the dead-letter exchange 'dlx' does not exist")
    assert ch.ready("orders") == 30
    console.follow("Cancel")
    fields = {"dead-letter-exchange": "amq.default", "dead-letter-routing-key": "dead"}
    console.submit("Save policy", {"Name": "dead", "Pattern": "^ord"} | fields)
    console.press("Save policy")
    assert broker.api.get("policies/shop/dead")["definition"]["dead-letter-exchange"] == ""
    assert console.page.url.endswith("policies?vhost=shop")


def test_a_missing_dead_letter_exchange_is_warned_of_and_drawn(console):
    console.open("queues")
    console.submit("Declare queue", {"Name": "work", "Dead-letter exchange": "dlx"})
    expect(console.main).to_contain_text("the dead-letter exchange 'dlx' does not exist")
    console.press("Declare queue")
    expect(console.page.get_by_role("list", name="Findings")).to_contain_text("have nowhere to go")
    console.follow("Topology")
    expect(console.page.get_by_role("link", name="exchange dlx, does not exist")).to_be_visible()
    expect(console.page.locator(".broken .arrow")).to_have_count(1)


def test_editing_one_permission_keeps_the_others(broker, console):
    broker.api.add_user("app", configure="^a", write="^b", read="^c")
    console.open("user", name="app")
    console.submit("Set permissions", {"Write": "^new"})
    expect(console.page.locator(".changes li").first).to_have_text("configure from ^a to .*")
    console.follow("Cancel")
    console.follow("Edit")
    console.submit("Save permissions", {"Write": "^new"})
    now = broker.api.get("permissions/%2F/app")
    assert (now["configure"], now["write"], now["read"]) == ("^a", "^new", "^c")
    console.follow("Edit")
    broker.api.delete("permissions/%2F/app")
    console.submit("Save permissions", {})
    assert broker.api.get("users/app/permissions") == []


def test_a_page_left_open_restores_neither_a_tag_nor_a_user(broker, console):
    broker.api.add_user("ann", "administrator")
    console.open("user", name="ann")
    broker.api.put("users/ann", {"password": "p", "tags": "management"})
    console.submit("Update user", {"New password": "new"})
    assert broker.api.get("users/ann")["tags"] == ["management"]
    broker.api.delete("users/ann")
    console.submit("Update user", {"New password": "again"})
    assert [user["name"] for user in broker.api.get("users")] == ["guest"]


def test_the_last_administrator_cannot_be_locked_out(broker, console):
    console.open("user", name="guest")
    console.submit("Update user", {"Tags": "adminstrator"})
    expect(console.alert).to_contain_text("no user with the tag 'administrator'")
    console.confirm("Delete user")
    assert broker.api.get("users/guest")["tags"] == ["administrator"]


@pytest.mark.parametrize("ending", [("DELETE", None), ("PUT", {"password": "other", "tags": "management"})])
def test_an_ended_session_stays_ended_after_an_import(broker, new_console, ending):
    broker.api.add_user("ann", "management")
    definitions = broker.api.get("definitions")
    console = new_console(broker.management_url).log_in("ann", "ann-pw", "activity")
    console.page.goto("about:blank")
    broker.api.call(ending[0], "users/ann", ending[1])
    broker.api.post("definitions", definitions)
    console.open()
    expect(console.page.get_by_role("button", name="Log in")).to_be_visible()


def test_a_dry_run_shows_what_an_update_changes_and_a_file_without_definitions_is_refused(broker, console):
    broker.api.add_user("bob", "monitoring")
    upload(console, {"users": [{"name": "bob"}]})
    change = """update user 'bob': erases the password; tags from ["monitoring"] to []"""
    expect(console.page.locator(".changes li")).to_have_text(change)
    upload(console, {"name": "my-package", "version": "1.0"})
    expect(console.alert).to_contain_text("holds no definitions")


def test_search_finds_what_the_rows_show_and_takes_a_pattern(broker, ch, console):
    for queue in ("orders.dead", "orders.dead.old", "mail.dead", "mail"):
        ch.declare_queue(queue)
    for typed, names in {"*.dead": ["mail.dead", "orders.dead"], "^mail$": ["mail"], "(": []}.items():
        console.open("queues", q=typed)
        expect(console.column(1)).to_have_text(names)
    client = broker.dial()
    client.start()
    client.control.send(spec.Connection.StartOk({"connection_name": "billing-7"}, "PLAIN", "\0guest\0guest", "en_US"))
    client.control.take(spec.Connection.Tune)
    client.tune_and_open()
    console.open("connections", q="BILLING")
    expect(console.column(1)).to_contain_text(["billing-7"])


def test_the_focus_stays_on_its_row_when_a_live_list_changes(ch, console):
    ch.declare_queue("m")
    console.open("queues")
    console.page.get_by_role("link", name="m", exact=True).focus()
    ch.declare_queue("a")
    expect(console.column(1)).to_have_text(["a", "m"])
    expect(console.page.locator(":focus")).to_have_text("m")


def test_a_chart_has_clock_times_and_a_readout(console):
    chart = console.page.get_by_role("figure", name="Messages queued")
    expect(chart.locator(".times time")).to_have_text([re.compile(r"\d:\d\d:\d\d")] * 3)
    chart.locator("rect").first.hover(force=True)
    expect(console.page.locator(".readout")).to_have_text(re.compile(r"\d:\d\d:\d\d.*\sReady: 0\sUnacked: 0"))


def test_a_phone_fits_the_topology_keeps_the_consumers_and_breaks_names_between_words(broker, ch, new_console):
    name = "payments.settlement.reconciliation.requests"
    ch.declare_queue(name, dead_letter_to("dead"))
    ch.declare_queue("dead")
    ch.bind(name, "amq.topic", "#")
    console = new_console(broker.management_url, **PHONE).log_in(path="topology")
    assert console.page.locator(".topology").bounding_box()["width"] < 360
    console.open("queues")
    expect(console.page.get_by_role("columnheader", name="Consumers")).to_be_visible()
    count_lines = """link => [...link.childNodes].filter((node) => node.data).map((word) => {
        const range = document.createRange();
        range.selectNode(word);
        return [word.data, range.getClientRects().length];
    })"""
    words = console.page.get_by_role("link", name=re.compile("payments")).evaluate(count_lines)
    assert words == [["payments.", 1], ["settlement.", 1], ["reconciliation.", 1], ["requests", 1]]


def test_a_cluster_has_a_page_for_each_node_charts_of_all_and_a_rebalance(cluster, new_console):
    first, second, _ = cluster.nodes
    ch = second.channel().confirm_select()
    for number in range(3):
        ch.declare_queue(f"q{number}", QUORUM | {"x-queue-leader-locator": "client-local"})
    console = new_console(first.management_url).log_in()
    rate = console.page.get_by_role("figure", name="Messages a second").locator(".publish dd")
    wait_for(lambda: store(ch, "q0", range(20)) or rate.inner_text() != "0", "the other node's traffic")
    console.follow(second.name)
    expect(console.main).to_contain_text("used, alarm at")
    console.press("Rebalance")
    wait_for(lambda: len({queue["leader"] for queue in first.api.get("queues")}) == 3, "a leader on each node")
