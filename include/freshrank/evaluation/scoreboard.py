"""Exact metrics over any number of scored rows. DuckDB sorts and groups them, on disk once they outgrow a limit."""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from freshrank.evaluation.metrics import METRICS, MIN_GROUPS, Array, Bin, Scored, Scores
from freshrank.records.schema import ANONYMOUS

MEMORY_BYTES = 1 << 30
BINS = 50
OTHER = -1

# For each distinct score within the keys, the weight of each class at it, and below it with ties counting half.
_STEPS = """
    select *, sum(pos) over upto - pos / 2 as pos_below, sum(neg) over upto - neg / 2 as neg_below
    from (select {keys}, s, sum(w * y) as pos, sum(w * (1 - y)) as neg from scored where {only} group by all)
    window upto as (partition by {keys} order by s rows unbounded preceding)"""
_AUCS = """
    select {keys}, sum(pos) as p, sum(neg) as n, sum(pos * neg_below) / (sum(pos) * sum(neg)) as auc
    from ({steps}) group by all having p > 0 and n > 0"""

# How far each unit moves the AUC (DeLong and others, 1988; for clusters, Obuchowski, 1997) and the mean residual.
_INFLUENCE = """
    select part, unit,
        sum(w * if(y = 1, (neg_below / n - auc) / p, (1 - pos_below / p - auc) / n)) as on_auc,
        sum(w * (y - s - (p - predicted) / (p + n)) / (p + n)) as on_mean
    from scored join steps using (part, s) join aucs using (part)
        join (select part, sum(w * s) as predicted from scored group by part) using (part)
    group by all"""
_ERROR = "sqrt(sum(({}) ** 2) * count(*) / (count(*) - 1))"


class Scoreboard:
    """Several models' scores on the same rows, in the same order. A *part* is a segment value's position, or OTHER."""

    def __init__(self, database: Any, segment_keys: Sequence[Sequence[int]]) -> None:
        self._database, self._segment_keys = database, segment_keys
        self._models: list[str] = []
        # Once the first label is measured: each model's rows by rising score, in bins of about equal weight.
        self.bins: dict[str, list[Bin]] = {}

    def add(self, model: str, batches: Iterable[Scored]) -> None:
        self._models.append(model)
        table, done = self._table(model), 0
        for batch in batches:
            columns = {"row": done + np.arange(len(batch.weights)), "w": batch.weights.astype(np.float64)}
            columns["user"] = pa.array(batch.groups, mask=batch.groups == ANONYMOUS)
            for at in range(batch.labels.shape[1]):
                columns |= {f"y{at}": batch.labels[:, at].astype(np.int8), f"s{at}": batch.scores[:, at]}
            for at, keys in enumerate(self._segment_keys):
                matches = batch.segments[:, at, None] == np.array(keys, np.int64)
                columns[f"part{at}"] = np.where(matches.any(1), matches.argmax(1), OTHER).astype(np.int8)
            self._database.register("batch", pa.table(columns))
            self._run(f"insert into {table} from batch" if done else f"create table {table} as from batch")
            done += len(batch.weights)

    def measure(self, label: int, segment: int | None = None) -> dict[str, dict[int, Scores]]:
        """Return the metrics by model and part, with gaps from the first model. With no segment, all is part 0."""
        ((users,),) = self._run(f"select count(distinct user) from {self._table(self._models[0])}")
        found = {}
        for model in self._models:
            self._choose(model, label, segment, by_user=users >= MIN_GROUPS)
            found[model] = self._scores(first=model == self._models[0])
            if (label, segment) == (0, None):
                self.bins[model] = self._bins()
        return found

    def _bins(self) -> list[Bin]:
        rows = self._run(f"""
            select sum(pos), sum(neg), sum(s * (pos + neg)) from steps where pos + neg > 0
            group by floor({BINS} * (pos_below + neg_below) / (select sum(w) from scored)) order by min(s)""")
        return [Bin(positive=pos, negative=neg, predicted=predicted) for pos, neg, predicted in rows]

    def _choose(self, model: str, label: int, segment: int | None, by_user: bool) -> None:
        part, unit = 0 if segment is None else f"part{segment}", "coalesce(user, row)" if by_user else "row"
        self._run(f"""
            create or replace view scored as
            select {part} as part, {unit} as unit, user, w, y{label} as y, s{label} as s from {self._table(model)}""")

    def _scores(self, first: bool) -> dict[int, Scores]:
        self._run(f"create or replace table steps as {_STEPS.format(keys='part', only='true')}")
        self._run(f"create or replace table aucs as {_AUCS.format(keys='part', steps='from steps')}")
        ours = "firsts" if first else "others"
        self._run(f"create or replace table {ours} as {_INFLUENCE}")
        errors = ", ".join(map(_ERROR.format, ("ours.on_auc", "ours.on_mean", "ours.on_auc - theirs.on_auc")))
        spreads = self._by_part(f"""
            select part, count(*), {errors}
            from {ours} as ours join firsts as theirs using (part, unit) join aucs using (part) group by part""")
        users = _AUCS.format(keys="part, user", steps=_STEPS.format(keys="part, user", only="user is not null"))
        self._run(f"create or replace view user_aucs as {users}")
        aggregates = {name: metric.aggregate for name, metric in METRICS.items() if metric.aggregate}
        totals = self._by_part(f"""
            select part, count(*), sum(y), bool_and(isfinite(s)), {", ".join(aggregates.values())}
            from scored group by part""")
        queried = {name: self._by_part(metric.query) for name, metric in METRICS.items() if metric.query}

        found = {}
        for part, (rows, positives, finite, *values) in totals.items():
            measured = dict(zip(aggregates, values, strict=True))
            measured |= {name: by_part.get(part, [math.nan])[0] for name, by_part in queried.items()}
            if not finite:
                measured |= {name: math.nan for name in measured if METRICS[name].needs_finite_scores}
            units, auc_error, mean_error, gap_error = (
                spreads[part] if finite and part in spreads else [0, *[math.nan] * 3]
            )
            counts = {"rows": int(rows), "positives": int(positives), "units": int(units)}
            spread = {"auc_error": auc_error, "mean_error": mean_error, "gap_error": gap_error}
            found[part] = Scores.model_validate(counts | spread | measured)
        return found

    def _by_part(self, query: str) -> dict[int, list[float]]:
        return {part: [math.nan if value is None else value for value in rest] for part, *rest in self._run(query)}

    def _table(self, model: str) -> str:
        return f"model{self._models.index(model)}"

    def _run(self, query: str) -> list[Any]:
        return list(self._database.execute(query).fetchall())


@contextmanager
def scoreboard(spill_folder: Path | None = None, segment_keys: Sequence[Sequence[int]] = ()) -> Iterator[Scoreboard]:
    import duckdb

    with tempfile.TemporaryDirectory(prefix=".attempt-", dir=spill_folder) as folder:
        config: dict[str, Any] = {
            "memory_limit": f"{MEMORY_BYTES}B",
            "temp_directory": folder,
            "preserve_insertion_order": False,
            "autoinstall_known_extensions": False,
        }
        with duckdb.connect(config=config) as database:
            # Each thread needs memory of its own.
            database.execute("set threads = least(current_setting('threads'), 4); set enable_progress_bar = false")
            yield Scoreboard(database, segment_keys)


def auc(labels: Array, scores: Array, weights: Array | None = None) -> float:
    """Compute the AUC of rows that are in memory."""
    with scoreboard() as board:
        board.add("", [Scored.of(labels, scores, weights)])
        return board.measure(0)[""][0].auc
