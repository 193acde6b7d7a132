"""How often the gate is wrong, by simulation: `python -m benchmarks.gate_rates`."""

import math
from collections.abc import Mapping
from statistics import NormalDist

import numpy as np

from benchmarks.workload import SPEC
from freshrank.evaluation.gate import Verdict, judge
from freshrank.evaluation.metrics import Scored
from freshrank.evaluation.results import CANDIDATE, BaselineInfo, Role, measure
from freshrank.evaluation.scoreboard import scoreboard

AUC, CLICK_RATE, CORRELATION = 0.75, 0.1, 0.9
ROWS, SIMULATIONS, DAYS, DAILY_DROP = 50_000, 1000, 60, 0.001


def refused(rows: int, simulations: int) -> float:
    """Return the share of refusals among candidates that are as good as both baselines."""
    rng = np.random.default_rng([0, rows])
    verdicts = (_verdict(rng, rows, AUC, {"baseline": AUC, "best_baseline": AUC}) for _ in range(simulations))
    return sum(not verdict.passed for verdict in verdicts) / simulations


def passed(drop: float, simulations: int) -> float:
    """Return the share of worse candidates that pass, without a best baseline to give a second chance."""
    rng = np.random.default_rng(1)
    return sum(_verdict(rng, ROWS, AUC - drop, {"baseline": AUC}).passed for _ in range(simulations)) / simulations


def lost_in_sixty_days(seed: int) -> float:
    """Each candidate is a little worse than the champion that it goes on from."""
    rng = np.random.default_rng([2, seed])
    baselines: dict[Role, float] = {"baseline": AUC}
    for _ in range(DAYS):
        ours = baselines["baseline"] - DAILY_DROP
        if (verdict := _verdict(rng, ROWS, ours, baselines)).passed:
            best_baseline = baselines.get("best_baseline", baselines["baseline"])
            baselines = (
                {"baseline": ours} if verdict.sets_the_bar else {"baseline": ours, "best_baseline": best_baseline}
            )
    return AUC - baselines["baseline"]


def _verdict(rng: np.random.Generator, rows: int, candidate: float, baselines: Mapping[Role, float]) -> Verdict:
    """Models of these true AUCs: calibrated, with normal logits that are correlated within each class."""
    labels, shared = rng.random(rows) < CLICK_RATE, rng.normal(size=rows)
    with scoreboard() as board:
        for name, auc in ((CANDIDATE, candidate), *baselines.items()):
            apart = math.sqrt(2) * NormalDist().inv_cdf(auc)
            noise = math.sqrt(CORRELATION) * shared + math.sqrt(1 - CORRELATION) * rng.normal(size=rows)
            odds = CLICK_RATE / (1 - CLICK_RATE) * np.exp(apart * (noise + apart * labels) - apart**2 / 2)
            board.add(name, [Scored.of(labels, (odds / (1 + odds)).astype(np.float32))])
        named = {role: BaselineInfo(version=1, own_auc=auc) for role, auc in baselines.items()}
        return judge(measure(board, list(SPEC.labels), {}, named), SPEC)


def main() -> None:
    for rows in (1000, 5000, ROWS):
        print(f"as good as the champion, {rows:,} rows: {refused(rows, SIMULATIONS):.1%} refused", flush=True)
    print(f"0.01 worse, {ROWS:,} rows: {passed(0.01, SIMULATIONS):.1%} passed", flush=True)
    print("lost in sixty days:", *(f"{lost_in_sixty_days(seed):.3f}" for seed in range(5)))


if __name__ == "__main__":
    main()
