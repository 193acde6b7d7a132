"""Simulates the benchmarks' workload: 13 numeric and 26 Zipf-distributed categorical features, like Criteo's."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from freshrank.periods import Period
from freshrank_jobs.simulate.draws import chunk_times, sigmoid, zipf

EXPONENT = 1.15
NUMERIC = [f"n{number}" for number in range(13)]
# The features have from 3 to a million values, evenly spread on a log scale, and 2.5 million in all.
VALUES = {f"c{number}": int(size) for number, size in enumerate(np.geomspace(3, 1_000_000, 26).round())}

SPEC = f"""\
# Simulated logs for measuring speed. p_click is the true probability, so it is not a feature.
name: {{name}}
logs:
  path: logs/dt={{day}}
  time: shown_at
labels:
  click: clicked
features:
  categorical: [{", ".join(VALUES)}]
  numeric: [{", ".join(NUMERIC)}]
train:
  batch_size: 4096
"""


class Reference:
    def __init__(self, seed: int, rows: int) -> None:
        self._seed, self._rows = seed, rows
        rng = np.random.default_rng([seed, 0])
        self._effects = {name: rng.normal(0, 0.25, size) for name, size in VALUES.items()}
        self._slopes = rng.normal(0, 0.1, len(NUMERIC))

    def day(self, number: int, day: Period) -> Iterator[pa.Table]:
        rng = np.random.default_rng([self._seed, 1, number])
        for seconds, shown_at in chunk_times(rng, day, self._rows):
            count = len(seconds)
            ids = {name: zipf(rng, size, count, EXPONENT) for name, size in VALUES.items()}
            numbers = np.floor(np.exp(rng.normal(1.5, 1.5, (len(NUMERIC), count))))
            effects = np.array([self._effects[name][values] for name, values in ids.items()])
            pairs = 8 * (effects[0:8:2] * effects[1:8:2]).sum(0)
            p_click = sigmoid(-1.5 + effects.sum(0) + pairs + self._slopes @ (np.log1p(numbers) - 1.8))
            yield pa.table(
                {
                    "shown_at": shown_at,
                    **ids,
                    **dict(zip(NUMERIC, numbers.astype(np.float32), strict=True)),
                    "clicked": rng.random(count) < p_click,
                    "p_click": p_click,
                }
            )
