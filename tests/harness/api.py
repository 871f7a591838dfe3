"""A client of the management HTTP API."""

from typing import Any
from urllib.parse import quote

import requests

from harness.patience import DEADLINE


def segment(name: str) -> str:
    """A name as one segment of a path."""
    return quote(name, safe="")


class Api:
    """The API as one user. Paths are relative to /api/ and already encoded."""

    def __init__(self, url: str, user: str, password: str) -> None:
        self.url, self.user, self.password = url, user, password

    def send(self, method: str, path: str, body: object = None, **options: Any) -> requests.Response:
        """The reply, whatever its status."""
        options.setdefault("auth", (self.user.encode(), self.password.encode()))
        return fetch(method, f"{self.url}/api/{path}", json=body, **options)

    def call(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """The JSON of a reply that must be a success, or None if it has no body."""
        reply = self.send(method, path, body, **options)
        assert reply.ok, f"{method} {path}: {reply.status_code} {reply.text}"
        return reply.json() if reply.content else None

    def get(self, path: str, **params: object) -> Any:
        return self.call("GET", path, params=params)

    def put(self, path: str, body: object = None) -> Any:
        return self.call("PUT", path, body)

    def post(self, path: str, body: object = None) -> Any:
        return self.call("POST", path, body)

    def delete(self, path: str) -> Any:
        return self.call("DELETE", path)

    def add_user(self, name: str, tags: str = "", vhost: str | None = "/", **patterns: str) -> "Api":
        """Creates a user whose password is its name plus `-pw`, with permissions in `vhost` unless that is None."""
        user = Api(self.url, name, f"{name}-pw")
        self.put(f"users/{segment(name)}", {"password": user.password, "tags": tags})
        if vhost is not None:
            self.grant(name, vhost, **patterns)
        return user

    def grant(self, user: str, vhost: str = "/", configure: str = ".*", write: str = ".*", read: str = ".*") -> None:
        patterns = {"configure": configure, "write": write, "read": read}
        self.put(f"permissions/{segment(vhost)}/{segment(user)}", patterns)


def fetch(method: str, url: str, **options: Any) -> requests.Response:
    """One HTTP request that ignores the proxies and credentials of the environment."""
    with requests.Session() as session:
        session.trust_env = False
        return session.request(method, url, timeout=DEADLINE, **options)
