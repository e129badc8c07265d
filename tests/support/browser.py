"""Chromium under Playwright, and a dashboard for it to look at."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=120_000)


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextlib.contextmanager
def chromium():
    if not (program := find_chromium()):
        if os.environ.get("ROLLSTREAM_REQUIRE_BROWSER"):
            pytest.fail("Chromium is not installed, and ROLLSTREAM_REQUIRE_BROWSER is set")
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@contextlib.contextmanager
def watched_page(browser, url, **options):
    """A page that must raise no error, break no rule of its policy, and ask no other host."""
    page, faults = browser.new_page(**options), []
    origin = re.match(r"http://[^/]+/?", url)[0]
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.on("request", lambda request: request.url.startswith(origin) or faults.append(request.url))
    page.on(
        "console", lambda said: said.type == "error" and "net::" not in said.text and faults.append(said.text)
    )
    page.goto(url)
    try:
        yield page
    finally:
        page.close()
    assert faults == []


def start_dashboard(project, *arguments):
    """The process and its address."""
    process = project.start("dashboard", *arguments, "--port", 0)
    return process, process.wait_for(lambda: re.search(r"(http://\S+)\n", process.stdout), "its address")[1]
