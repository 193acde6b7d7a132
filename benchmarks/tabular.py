"""Three simulated logs on which different kinds of model do best. Each is one table, with the label `clicked`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray


def sparse_ids(rng: np.random.Generator, rows: int = 200_000) -> pd.DataFrame:
    """Long tails of users, items and sites. Each id has an effect of its own, and users have a weak taste."""
    sizes = {"user": 50_000, "item": 10_000, "site": 1000, "device": 5, "country": 40, "slot": 8}
    ids = {name: _long_tail(rng, size, rows) for name, size in sizes.items()}
    spreads = dict(zip(sizes, (0.7, 0.7, 0.5, 0.2, 0.3, 0.3), strict=True))
    logits = np.sum([rng.normal(0, spreads[name], size)[ids[name]] for name, size in sizes.items()], 0)
    tastes, styles = (rng.normal(0, 0.45, (sizes[name], 4))[ids[name]] for name in ("user", "item"))
    return _labelled(rng, ids, logits + (tastes * styles).sum(1) - 2)


def mostly_numeric(rng: np.random.Generator, rows: int = 100_000) -> pd.DataFrame:
    """Twelve numbers, with steps, curves and products among their effects and four that are noise, and two ids."""
    x, ids = rng.normal(size=(12, rows)), {"device": _long_tail(rng, 5, rows), "country": _long_tail(rng, 40, rows)}
    logits = 0.6 * x[0] + 0.8 * (x[1] > 0.5) + 0.6 * np.sin(2 * x[2]) - 0.3 * x[3] ** 2 + 0.5 * x[4] * x[5]
    logits += 0.7 * (x[6] > 0) * np.tanh(x[7]) + rng.normal(0, 0.3, 40)[ids["country"]] - 1.3
    numbers = {f"x{at}": np.exp(own + 2) if at % 3 == 0 else own for at, own in enumerate(x)}
    numbers["x1"] = np.where(rng.random(rows) < 0.1, np.nan, numbers["x1"])
    return _labelled(rng, ids | numbers, logits)


def recurring_pairs(rng: np.random.Generator, rows: int = 70_000) -> pd.DataFrame:
    """Ten small categorical fields. Each pair of values in eight pairs of fields has an effect, unrelated to others."""
    sizes = [300, 200, 60, 40, 24, 12, 9, 7, 4, 3]
    ids = [_long_tail(rng, size, rows) for size in sizes]
    pairs = [(0, 1), (0, 7), (1, 6), (2, 3), (2, 8), (3, 5), (4, 5), (4, 9)]
    logits = np.sum([rng.normal(0, 0.2, size)[own] for size, own in zip(sizes, ids, strict=True)], 0)
    logits += np.sum([rng.normal(0, 0.7, (sizes[a], sizes[b]))[ids[a], ids[b]] for a, b in pairs], 0)
    return _labelled(rng, {f"c{at}": own for at, own in enumerate(ids)}, logits - 1)


LOGS: dict[str, Callable[[np.random.Generator], pd.DataFrame]] = {
    "sparse ids": sparse_ids,
    "mostly numeric": mostly_numeric,
    "recurring pairs": recurring_pairs,
}


def _long_tail(rng: np.random.Generator, size: int, rows: int) -> NDArray[np.int64]:
    weights = 1 / np.arange(3, size + 3)
    return rng.choice(size, rows, p=weights / weights.sum())


def _labelled(rng: np.random.Generator, columns: dict[str, NDArray[Any]], logits: NDArray[np.float64]) -> pd.DataFrame:
    return pd.DataFrame(columns | {"clicked": rng.random(len(logits)) < 1 / (1 + np.exp(-logits))})
