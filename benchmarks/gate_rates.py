"""How often the gate is wrong, by simulation: `python -m benchmarks.gate_rates`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.workload import DAY, SPEC
from freshrank.evaluation.bursts import find_bursts
from freshrank.evaluation.gate import Verdict, judge
from freshrank.evaluation.results import CANDIDATE, BaselineInfo, Role, measure
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored
from freshrank.features.keys import value_keys
from freshrank.records.manifest import Slice
from freshrank.records.schema import ANONYMOUS, Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.spec.features import Features
from freshrank.storage.scratch import scratch

AUC, CLICK_RATE, CORRELATION = 0.75, 0.1, 0.9
ROWS, SIMULATIONS, DAYS, DAILY_DROP = 50_000, 1000, 60, 0.001
HEAVY_USERS = 10
BASELINES: list[Role] = ["baseline", "best_baseline"]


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


def refused_with_heavy_users(share: float, simulations: int) -> float:
    """Return the share of refusals among candidates that are as good as both baselines."""
    rng = np.random.default_rng(3)
    with scratch() as folder:
        verdicts = (verdict_with_heavy_users(rng, folder, BASELINES, share=share) for _ in range(simulations))
        return sum(not verdict.passed for verdict in verdicts) / simulations


def verdict_with_heavy_users(
    rng: np.random.Generator, folder: Path, baselines: Sequence[Role], find: bool = True, share: float = 1
) -> Verdict:
    """Ten users have this share of a holdout of 1,000 rows, and the spec names no group.

    Each has a habit that no model knows, and each model errs in its own way about each of them.
    """
    heavy = rng.choice(HEAVY_USERS, 1000, p=rng.dirichlet(np.full(HEAVY_USERS, 4)))
    users = np.where(rng.random(1000) < share, heavy, rng.integers(HEAVY_USERS, 5000, 1000))
    habits, known = rng.normal(0, 0.8, 5000), rng.normal(0, 1.2, 1000)
    labels = rng.random(1000) < 1 / (1 + np.exp(-known - habits[users]))
    spec = SPEC.model_copy(update={"features": Features(categorical=["user"])})

    def stored(index: int, ids: NDArray[np.int64]) -> list[Slice]:
        rows = pa.table({"user": ids, label_column("click"): np.zeros(len(ids), np.int8)})
        shard = write_shard(rows, Schema.of(spec), DAY, folder / DAY / "r" / str(index))
        return [Slice(day=DAY, index=index, revision="r", shards=[shard])]

    bursts = find_bursts(spec, folder, stored(1, users), stored(0, rng.integers(0, 5000, 9000)))
    keys = value_keys("user", pa.array(users.astype(str)))
    units = np.where(np.isin(keys, bursts.keys if bursts and find else []), keys, ANONYMOUS)
    with scoreboard() as board:
        for name in (CANDIDATE, *baselines):
            logits = 0.9 * known + rng.normal(0, 0.3, 5000)[users] + rng.normal(0, 0.2, 1000)
            board.add(name, [Scored.of(labels, 1 / (1 + np.exp(-logits)))._replace(units=units)])
        named = {role: BaselineInfo(version=1, own_auc=AUC) for role in baselines}
        return judge(measure(board, list(SPEC.labels), {}, named), SPEC)


def models(rng: np.random.Generator, rows: int, aucs: Sequence[float]) -> Iterator[Scored]:
    """Yield models of these true AUCs: calibrated, with normal logits that are correlated within each class."""
    labels, shared = rng.random(rows) < CLICK_RATE, rng.normal(size=rows)
    for auc in aucs:
        apart = math.sqrt(2) * NormalDist().inv_cdf(auc)
        noise = math.sqrt(CORRELATION) * shared + math.sqrt(1 - CORRELATION) * rng.normal(size=rows)
        odds = CLICK_RATE / (1 - CLICK_RATE) * np.exp(apart * (noise + apart * labels) - apart**2 / 2)
        yield Scored.of(labels, (odds / (1 + odds)).astype(np.float32))


def _verdict(rng: np.random.Generator, rows: int, candidate: float, baselines: Mapping[Role, float]) -> Verdict:
    with scoreboard() as board:
        for name, scored in zip(
            (CANDIDATE, *baselines), models(rng, rows, [candidate, *baselines.values()]), strict=True
        ):
            board.add(name, [scored])
        named = {role: BaselineInfo(version=1, own_auc=auc) for role, auc in baselines.items()}
        return judge(measure(board, list(SPEC.labels), {}, named), SPEC)


def main() -> None:
    for rows in (1000, 5000, ROWS):
        print(f"as good as the champion, {rows:,} rows: {refused(rows, SIMULATIONS):.1%} refused", flush=True)
    for share in (1, 0.5):
        print(
            f"ten users with {share:.0%} of the rows: {refused_with_heavy_users(share, SIMULATIONS // 2):.1%} refused"
        )
    print(f"0.01 worse, {ROWS:,} rows: {passed(0.01, SIMULATIONS):.1%} passed", flush=True)
    print("lost in sixty days:", *(f"{lost_in_sixty_days(seed):.3f}" for seed in range(5)))


if __name__ == "__main__":
    main()
