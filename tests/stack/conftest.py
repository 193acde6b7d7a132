import pytest

from tests.browsing import Visitor, chromium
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
def admin(stack, tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield Visitor(driver, stack.links["Airflow"], "admin", stack.password)
