import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def browse():
    """Opens a page in headless Chromium, and afterwards checks that it raised nothing and fetched nothing."""
    if (chromium := shutil.which("chromium") or shutil.which("chromium-browser")) is None:
        pytest.skip("Chromium is not installed")
    trouble = []
    with sync_playwright() as playwright:
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET, chromium_sandbox=not as_root)
        page = browser.new_page(offline=True)
        page.on("pageerror", trouble.append)
        page.on("console", lambda message: trouble.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or trouble.append(request.url))

        def browse(path):
            page.goto(path.as_uri())
            return page

        yield browse
        browser.close()
    assert trouble == []
