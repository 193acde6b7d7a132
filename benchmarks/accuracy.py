"""The AUCs of the performance page. It needs CatBoost, and FRESHRANK_TEST_DATA. The tests have smaller versions."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import defaults, freshness, news, tabular
from benchmarks.race import Figures, Rounds, race
from benchmarks.workload import Scale
from freshrank.settings import Settings
from freshrank_jobs.spark import local_session


def run(folder: Path, scale: Scale) -> Rounds:
    """Each comparison is seeded, so it runs once, and always at its full size."""
    logs = {name: make(np.random.default_rng(1)) for name, make in tabular.LOGS.items()}
    logs["MovieTweetings"] = defaults.movietweetings(Path(os.environ["FRESHRANK_TEST_DATA"]))
    comparisons: dict[str, Callable[[Settings], Figures]] = {
        "daily, feed": freshness.simulated_feed,
        "daily, MovieTweetings": freshness.movietweetings,
        "daily, MovieTweetings with counters": partial(freshness.movietweetings, counters=True),
        "news": news.within_a_request,
        **{f"untuned, {name}": partial(defaults.aucs, log=log) for name, log in logs.items()},
    }
    local_session(Settings(home=folder), 0)
    return race({name: partial(compare, Settings(home=folder / name)) for name, compare in comparisons.items()}, 1)
