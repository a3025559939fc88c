"""A headless browser for the tests of the gallery and the demo."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

BROWSER_PATH = shutil.which("chromium") or shutil.which("google-chrome")
requires_browser = pytest.mark.skipif(BROWSER_PATH is None, reason="needs Chromium or Chrome")


@contextmanager
def open_page(url, allowed_prefix):
    """Yield a page at `url`. Requests outside `allowed_prefix` are blocked; they and script errors fail the test."""
    blocked_urls, script_errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=BROWSER_PATH).new_page()
        page.route(
            lambda request_url: not request_url.startswith(allowed_prefix),
            lambda route: (blocked_urls.append(route.request.url), route.abort()),
        )
        page.on("pageerror", script_errors.append)
        page.goto(url)
        yield page
    assert blocked_urls == [] and script_errors == []
