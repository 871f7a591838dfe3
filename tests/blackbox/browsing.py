"""The console in Chromium: its fixtures, and the steps that a person takes."""

import shutil
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.patience import DEADLINE

expect.set_options(timeout=DEADLINE * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--no-proxy-server"])


@pytest.fixture
def new_console(browser):
    """Opens the console in a browser without cookies. A script error or a breach of the CSP fails the test."""
    contexts, faults = [], []

    def make(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        return Console(page, url)

    yield make
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def console(broker, new_console):
    return new_console(broker.management_url).log_in()


class Console:
    def __init__(self, page, url):
        self.page, self.url = page, url
        self.main, self.status, self.alert = page.locator("main"), page.get_by_role("status"), page.get_by_role("alert")

    def open(self, path="", **query):
        return self.page.goto(f"{self.url}/{path}?{urlencode(query)}")

    def log_in(self, user="guest", password="guest", path="", **query):
        self.open(path, **query)
        self.submit("Log in", {"User": user, "Password": password})
        return self

    def follow(self, name):
        with self.page.expect_navigation():
            self.page.get_by_role("link", name=name, exact=True).first.click()

    def press(self, name):
        with self.page.expect_navigation():
            self.page.get_by_role("button", name=name, exact=True).first.click()

    def confirm(self, name):
        self.press(name)
        expect(self.page.get_by_role("heading", level=1)).to_have_text("Are you sure?")
        self.press(name)

    def submit(self, button, fields):
        """Unfolds the form that has this button, fills it in by its labels, and sends it."""
        form = self.page.locator("form", has=self.page.locator(f'button:text-is("{button}")'))
        summary = form.locator("xpath=parent::details[not(@open)]/summary")
        if summary.count():
            summary.click()
        for label, value in fields.items():
            field = form.locator(f'label:has(> span:text-is("{label}")) > :not(span)')
            if field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(value)
            else:
                field.fill(value)
        self.press(button)

    def column(self, number):
        return self.page.locator(f"tbody td:nth-child({number})")
