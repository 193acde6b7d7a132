"""Writes simulated logs, and a spec that reads them, to a folder."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from freshrank.errors import InputError
from freshrank.periods import Period
from freshrank.storage.files import staged_folder
from freshrank_jobs.simulate import Workload, feed, news, reference

SPEC_FILE = "pipeline.yaml"


def simulate(
    folder: Path, workload: Workload, name: str, days: Sequence[Period], rows: int, seed: int, more_features: str = ""
) -> Path:
    """Write the logs and their spec, and return the spec's path. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already holds something. Name a new or empty folder.")
    with staged_folder(folder.resolve()) as attempt:
        world: feed.Feed | news.News | reference.Reference
        if workload is Workload.FEED:
            world, spec = feed.Feed(seed, rows, len(days)), feed.SPEC
            pq.write_table(world.posts(), attempt / "posts.parquet")
        elif workload is Workload.NEWS:
            world, spec = news.News(seed, rows, len(days)), news.SPEC
            pq.write_table(world.articles(), attempt / "articles.parquet")
        else:
            world, spec = reference.Reference(seed, rows), reference.SPEC
        for number, day in enumerate(days):
            logs = attempt / "logs" / f"dt={day}"
            logs.mkdir(parents=True)
            for part, table in enumerate(world.day(number, day)):
                pq.write_table(table, logs / f"part-{part:05}.parquet")
            (logs / "_SUCCESS").touch()
        (attempt / SPEC_FILE).write_text(spec.replace("{name}", name) + more_features, encoding="utf-8")
    return folder / SPEC_FILE
