"""How often `freshrank compare` names a winner, by simulation: `python -m benchmarks.compare_rates`."""

import numpy as np

from benchmarks.gate_rates import AUC, models
from freshrank.evaluation.comparison import compare
from freshrank.evaluation.scored import Scored

DAYS = [f"2026-03-0{day}" for day in range(1, 6)]
SIMULATIONS = 200


def winners(gain: float, rows: int, simulations: int) -> list[str | None]:
    """The variant "second" has this true gain over "first", on so many rows over five days."""
    rng, found = np.random.default_rng([4, rows]), list[str | None]()
    days = rng.integers(0, len(DAYS), (rows, 1))
    for _ in range(simulations):
        first, second = (each._replace(segments=days) for each in models(rng, rows, [AUC, AUC + gain]))
        found.append(_winner(first, second))
    return found


def _winner(first: Scored, second: Scored) -> str | None:
    return compare({"first": lambda: [first], "second": lambda: [second]}, DAYS, "auc").winner


def main() -> None:
    for rows in (20_000, 200_000):
        named = SIMULATIONS - winners(0, rows, SIMULATIONS).count(None)
        print(f"equal variants, {rows:,} rows: a winner in {named / SIMULATIONS:.1%}", flush=True)
    found = winners(0.005, 200_000, SIMULATIONS).count("second")
    print(f"a gain of 0.005, 200,000 rows: found in {found / SIMULATIONS:.1%}")


if __name__ == "__main__":
    main()
