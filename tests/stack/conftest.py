import os
import shutil

import pytest

from tests.receivers import Pager, serving
from tests.stack.harness import Shop, Stack


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    """Its pager answers 500 to the first offer of every message. `feed` has been run once before it starts."""
    with serving(Pager(refusals=1)) as pager:
        stack = Stack(tmp_path_factory.mktemp("stack"), pager)
        stack.feed = Shop(stack.home, "feed")
        stack.days = [stack.feed.deliver_extracted(days_ago) for days_ago in range(6, 0, -1)]
        stack.freshrank("run", stack.feed.file, "--day", stack.days[-1])
        (stack.home / "pipelines/broken.yaml").write_text("name: [")
        try:
            stack.up()
            yield stack
        finally:
            stack.freshrank("down")


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from selenium import webdriver

    if not (shutil.which("chromium") and shutil.which("chromedriver")):
        pytest.skip("chromium and chromedriver are not both on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "window-size=1400,1050", "disable-sync"]
    flags += ["disable-background-networking", "disable-component-update", "no-proxy-server"]
    flags += [
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        f"user-data-dir={tmp_path_factory.mktemp('ui')}",
    ]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.implicitly_wait(90)
        yield driver
