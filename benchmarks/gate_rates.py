"""How often the gate is wrong, by simulation: `python -m benchmarks.gate_rates`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import NormalDist

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import expit

from benchmarks.workload import DAY, SPEC
from freshrank.evaluation.gate import Verdict, judge
from freshrank.evaluation.results import (
    BASELINE,
    CANDIDATE,
    BaselineInfo,
    Drift,
    Evaluation,
    Role,
    Segment,
    measure,
    results_by_part,
)
from freshrank.evaluation.scoreboard import scoreboard
from freshrank.evaluation.scored import Scored, find_bursts
from freshrank.features.keys import value_keys
from freshrank.labels.metrics import Scores
from freshrank.records.manifest import Shard, Slice
from freshrank.records.schema import ANONYMOUS, Schema, label_column
from freshrank.records.shards import write_shard
from freshrank.spec.features import Features
from freshrank.storage.files import scratch

AUC, CLICK_RATE, CORRELATION = 0.75, 0.1, 0.9
ROWS, SIMULATIONS, DAYS, DAILY_DROP = 50_000, 1000, 60, 0.001
HEAVY_USERS, SEGMENTS, SLICES, HELD_SLICES = 10, 3, 20, 2
RATES = {"click": CLICK_RATE, "like": 0.05, "share": 0.02}
ROWS_AT_ONCE = 1_000_000
BASELINES: list[Role] = ["baseline", "best_baseline"]


def refused(rows: int, simulations: int) -> float:
    """Return the share of refusals among candidates that are as good as both baselines."""
    rng = np.random.default_rng([0, rows])
    verdicts = (_verdict(rng, rows, AUC, {"baseline": AUC, "best_baseline": AUC}) for _ in range(simulations))
    return sum(not verdict.passed for verdict in verdicts) / simulations


def refused_with_three_labels(rows: int, simulations: int, drop: float = 0, shuffled: bool = False) -> float:
    """Return the share of refusals by the whole gate, with three labels, three segments and both baselines.

    The candidate is as good as they are, except that its AUC for the second label is lower by `drop`.
    With `shuffled`, that label is shuffled in the holdout.
    """
    rng, refusals = np.random.default_rng([4, rows]), 0
    spec = SPEC.model_copy(update={"labels": dict.fromkeys(RATES, "true")})
    for done in range(0, simulations, step := ROWS_AT_ONCE // rows):
        count = min(step, simulations - done)
        simulation, segment = np.arange(count).repeat(rows), rng.integers(SEGMENTS, size=count * rows)
        parts = np.column_stack([simulation, simulation * SEGMENTS + segment])
        by_label = [
            list(models(rng, count * rows, [AUC - drop * (at == 1), AUC, AUC], rate))
            for at, rate in enumerate(RATES.values())
        ]
        labels = np.hstack([own[0].labels for own in by_label])
        if shuffled:
            rng.shuffle(labels[:, 1])
        # Each simulation is a part of the first segment column, so that one query measures them all.
        with scoreboard(segment_keys=[range(count), range(count * SEGMENTS)]) as board:
            for name, own in zip((CANDIDATE, *BASELINES), zip(*by_label, strict=True), strict=True):
                board.add(name, [Scored.of(labels, np.hstack([each.scores for each in own]))._replace(segments=parts)])
            whole, segments = (results_by_part(board, list(RATES), column) for column in (0, 1))
        for at, results in whole.items():
            others = {label: _on_other_rows(results[label][BASELINE], rng) for label in list(RATES)[1:]}
            evaluation = Evaluation(
                baselines={role: BaselineInfo(version=1, own_auc=AUC, other_labels=others) for role in BASELINES},
                results=results,
                segments=[Segment(column="", value="", results=segments[at * SEGMENTS + n]) for n in range(SEGMENTS)],
            )
            refusals += not judge(evaluation, spec).passed
    return refusals / simulations


def _on_other_rows(scores: Scores, rng: np.random.Generator) -> Scores:
    """Draw the figures that a baseline had on its own holdout."""
    return scores.model_copy(update={"auc": rng.normal(AUC, scores.auc_error)})


def first_models_refused(rows: int, simulations: int, odds: float = 1) -> float:
    """Return the share of refusals among first models of one day of `rows`, which get no offset.

    The day's log odds have a trend, a daily cycle and a random walk. The model knows none of them: its scores are
    right for the average of the rows that it has learnt, and then their odds are multiplied by `odds`.
    """
    rng, size, time = np.random.default_rng([5, rows]), rows // SLICES, np.linspace(0, 1, SLICES)
    days, drifts = [], []
    for at in range(simulations):
        cycle = rng.uniform(0, 0.3) * np.sin(2 * np.pi * (time + rng.random()))
        moves = rng.normal(0, 0.3) * time + cycle + rng.normal(0, 0.05, SLICES).cumsum()
        known = rng.normal(-2, 1, (SLICES, size))
        labels = rng.random(known.shape) < expit(known + moves[:, None])
        scores = expit(known + moves[:-HELD_SLICES].mean() + math.log(odds)).astype(np.float32)
        held = Scored.of(labels[-HELD_SLICES:].ravel(), scores[-HELD_SLICES:].ravel())
        days.append(held._replace(segments=np.full((len(held.ids), 1), at)))
        slices = [described_slice(size, int(positives)) for positives in labels.sum(1)]
        drifts.append({"click": Drift.of(slices[:-HELD_SLICES], slices[-HELD_SLICES:], 0)})
    with scoreboard(segment_keys=[range(simulations)]) as board:
        board.add(CANDIDATE, days)
        measured = results_by_part(board, ["click"], 0)
    verdicts = (judge(Evaluation(baselines={}, results=own, drifts=drifts[at]), SPEC) for at, own in measured.items())
    return sum(not verdict.passed for verdict in verdicts) / simulations


def described_slice(rows: int, positives: int) -> Slice:
    """Make a slice that has only its counts."""
    return Slice.model_construct(shards=[Shard.model_construct(rows=rows, positives=[positives])])  # type: ignore[call-arg]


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


def models(rng: np.random.Generator, rows: int, aucs: Sequence[float], rate: float = CLICK_RATE) -> Iterator[Scored]:
    """Yield models of these true AUCs: calibrated, with normal logits that are correlated within each class."""
    labels, shared = rng.random(rows) < rate, rng.normal(size=rows)
    for auc in aucs:
        apart = math.sqrt(2) * NormalDist().inv_cdf(auc)
        noise = math.sqrt(CORRELATION) * shared + math.sqrt(1 - CORRELATION) * rng.normal(size=rows)
        odds = rate / (1 - rate) * np.exp(apart * (noise + apart * labels) - apart**2 / 2)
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
    print(f"as good as the champion, 5,000 rows: {refused(5000, SIMULATIONS):.1%} refused", flush=True)
    for rows in (1000, 5000):
        print(f"likewise, three labels, {rows:,} rows: {refused_with_three_labels(rows, SIMULATIONS):.1%} refused")
        worse, broken = (refused_with_three_labels(rows, 200, *fault) for fault in ((0.09, False), (0, True)))
        print(f"the second label, {rows:,} rows: {worse:.1%} refused if 0.09 worse, {broken:.1%} if shuffled")
    for rows in (10_000, 200_000):
        sound, high, low = (first_models_refused(rows, SIMULATIONS, odds) for odds in (1, 12, 1 / 12))
        print(f"a first model, {rows:,} drifting rows: {sound:.1%} refused; {high:.1%} and {low:.1%} if 12 times off")
    for share in (1, 0.5):
        print(
            f"ten users with {share:.0%} of the rows: {refused_with_heavy_users(share, SIMULATIONS // 2):.1%} refused"
        )
    print(f"0.01 worse, {ROWS:,} rows: {passed(0.01, SIMULATIONS):.1%} passed", flush=True)
    print("lost in sixty days:", *(f"{lost_in_sixty_days(seed):.3f}" for seed in range(5)))


if __name__ == "__main__":
    main()
