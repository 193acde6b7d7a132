"""Seeded impressions as data frames, and what the first two stages make of them."""

import numpy as np
import pandas as pd

from freshrank.errors import RefusedError
from freshrank_jobs.context import Context
from freshrank_jobs.onboarding.preview import Preview
from freshrank_jobs.stages.check import check
from freshrank_jobs.stages.extract import extract
from tests.builders import DAY, make_spec, manifests_of


def impressions(day=DAY, count=2000, seed=0, users=1500, items=40):
    """Every fourth item is clicked more. Times are whole milliseconds."""
    random = np.random.default_rng([seed, int(day.replace("-", ""))])
    item = random.integers(0, items, count)
    times = pd.Timestamp(day, tz="UTC") + pd.to_timedelta(np.sort(random.integers(0, 86_400_000, count)), unit="ms")
    return pd.DataFrame(
        {
            "event": [f"{day}-{seed}-{row}" for row in range(count)],
            "at": times,
            "user": random.integers(0, users, count),
            "item": item,
            "clicked": (random.random(count) < np.where(item % 4 == 0, 0.55, 0.1)).astype(int),
        }
    )


def deliver(folder, rows, day=DAY, name="0.parquet"):
    (path := folder / "logs" / day / name).parent.mkdir(parents=True, exist_ok=True)
    rows.to_parquet(path, index=False) if path.suffix == ".parquet" else rows.to_csv(path, index=False)


def spec_for(folder, logs=(), **sections):
    features = {"categorical": ["user", "item"], "wide_crosses": []} | sections.pop("features", {})
    logs = {"path": f"{folder}/logs/{{day}}", "time": "at"} | dict(logs)
    return make_spec(logs=logs, features=features, **sections)


def extracted(settings, spec, day=DAY):
    """The manifests, oldest first."""
    context = Context(settings, spec, day)
    return manifests_of(context.workspace, extract(context))


def refusal(settings, spec, day=DAY):
    """Why the data checks stop the day, or nothing."""
    source = extract(Context(settings, spec, day))
    try:
        check(Context(settings, spec, day, source=source))
    except RefusedError as error:
        return str(error)
    return ""


def preview(spec, day=DAY, spark=None):
    """What `freshrank check` sees. Only a spec with SQL needs Spark."""
    return Preview.of(spec, day, lambda: spark)
