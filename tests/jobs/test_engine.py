from pathlib import Path

import pytest

from freshrank_jobs.extract.engine import Engine


def test_a_task_that_fills_the_disk_says_so(spark):
    with pytest.raises(OSError, match=r"^\[Errno 28\] No space left on device$"):
        Engine(lambda: spark, has_executors=True).map(Path("/dev/full").write_text, ["a row"], 1)
