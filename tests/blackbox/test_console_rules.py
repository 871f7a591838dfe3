"""The console refuses a page or a posted form to a user without the tag, as the API does, and holds a form
to the API's limit on size. No browser is needed."""

import re

import pytest
import requests

from harness.patience import DEADLINE

FIELDS = {
    **{"vhost": "/", "name": "guest", "user": "guest", "exchange": "amq.topic", "confirmed": "yes"},
    **{"limit": "max-connections", "value": "1", "pattern": "^$", "definition": "max-length = 1"},
}
ACTIONS = {
    "policymaker": ["Save policy", "Delete policy"],
    "administrator": [
        *("Add user", "Update user", "Delete user", "Set user limit", "Lift user limit"),
        *("Set permissions", "Revoke", "Set topic permissions", "Clear"),
        *("Add vhost", "Update vhost", "Delete vhost", "Set vhost limit", "Lift vhost limit"),
        *("Save operator policy", "Delete operator policy", "Preview changes", "Import"),
    ],
}
PAGES = {
    "policymaker": ["policy"],
    "administrator": ["operator-policy", "users", "user", "definitions", "download"],
}


@pytest.mark.parametrize(
    ("needed", "held"),
    [("policymaker", "monitoring"), ("administrator", "monitoring"), ("administrator", "policymaker")],
)
def test_pages_and_forms_need_their_tag(broker, needed, held):
    broker.api.add_user("limited", held)
    definitions = broker.api.get("definitions")
    with requests.Session() as session:
        session.trust_env = False

        def send(method, path, **options):
            return session.request(method, f"{broker.management_url}/{path}", timeout=DEADLINE, **options)

        overview = send("POST", "", data={"action": "Log in", "user": "limited", "password": "limited-pw"})
        token = re.search(r'name="token" value="(.*?)"', overview.text)[1]
        replies = {page: send("GET", page, params={"vhost": "/", "name": "guest"}) for page in PAGES[needed]}
        for action in ACTIONS[needed]:
            replies[action] = send("POST", "", data=FIELDS | {"action": action, "token": token})

    def is_refused(reply):
        return reply.status_code == 403 and f"needs the tag '{needed}'" in reply.text

    assert [name for name, reply in replies.items() if not is_refused(reply)] == []
    assert broker.api.get("definitions") == definitions


def test_form_field_over_the_limit_on_bodies_is_refused(new_broker):
    broker = new_broker("management.http.max_body_size = 1000").start()
    with requests.Session() as session:
        session.trust_env = False

        def post(form):
            return session.post(f"{broker.management_url}/", data=form, timeout=DEADLINE)

        overview = post({"action": "Log in", "user": "guest", "password": "guest"})
        token = re.search(r'name="token" value="(.*?)"', overview.text)[1]
        reply = post({"action": "Add vhost", "token": token, "name": "v", "description": "x" * 1001})
    assert "max_body_size" in reply.text
    assert [vhost["name"] for vhost in broker.api.get("vhosts")] == ["/"]
