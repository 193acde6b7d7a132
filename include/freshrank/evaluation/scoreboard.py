"""Metrics over any number of scored rows. DuckDB sorts and groups them, on disk once they outgrow a limit.

Each query reads the view `scored`, or the tables that the queries above it have made. Several workers can each hold
the rows of some requests. Every metric and error is made of sums, and only those sums travel between them.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshrank.evaluation.scored import Array, Scored
from freshrank.labels.kinds import Binary, Label
from freshrank.labels.metrics import WITHIN_REQUESTS, Bin, Metric, Scores
from freshrank.records.schema import ANONYMOUS, IDENTITY_BITS

MEMORY_BYTES = 1 << 30
BINS = 50
OTHER = -1
# With fewer units than this their spread says nothing, and rows are taken to be independent.
FEWEST_UNITS = 5
# Two models are compared only if both have scored this share of the first one's rows.
LEAST_SHARED = 0.5
# Beyond so many rows, the sums are kept few. AUC takes scores as tied if their log odds round to the same step, and
# the errors take units as one if they fall into the same pool.
MOST_EXACT_ROWS, STEPS_A_LOG_ODD, POOLS = 250_000, 4096, 1 << 14


class Workers(Protocol):
    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def exchange_rows(self, tables: Sequence[pa.Table]) -> pa.Table: ...


def _weights_at(keys: str, score: str, only: str = "true") -> str:
    """For each distinct score within the keys, the weight of each class at it."""
    return f"""
        select {keys}, {score} as step, sum(w * y) as pos, sum(w * (1 - y)) as neg, sum(w * c) as expected
        from scored where {only} group by all"""


def _steps(keys: str, of_weights: str) -> str:
    """Add the weight of each class below each score, with ties counting half."""
    return f"""
        select *, sum(pos) over upto - pos / 2 as pos_below, sum(neg) over upto - neg / 2 as neg_below
        from ({of_weights}) window upto as (partition by {keys} order by step rows unbounded preceding)"""


def _aucs(keys: str, of_steps: str) -> str:
    return f"""
        select {keys}, sum(pos) as p, sum(neg) as n, sum(pos + neg) as w,
            sum(pos * neg_below) / (sum(pos) * sum(neg)) as auc
        from ({of_steps}) group by all having p > 0 and n > 0"""


# The requests that have both classes. Tied rows share their gains, and the first positive has its expected place.
REQUESTS = """
    select part, request, min(unit) as unit, avg(w) as w,
        1 - (sum(y * (above + (tied + 1) / 2)) - sum(y) * (sum(y) + 1) / 2) / (sum(y) * sum(1 - y)) as request_auc,
        sum(tied_positives / tied / ln(place + 1)) / sum((place <= positives)::int / ln(place + 1)) as ndcg,
        max(y / (above + (tied + 1) / (tied_positives + 1))) as mrr
    from (
        select *, row_number() over ranked as place, rank() over ranked - 1 as above,
            count(*) over ties as tied, sum(y) over ties as tied_positives,
            sum(y) over (ranked rows between unbounded preceding and unbounded following) as positives
        from scored where request is not null
        window ranked as (partition by part, request order by s desc),
            ties as (partition by part, request order by s desc range between current row and current row))
    group by part, request having sum(y) > 0 and sum(y) < count(*) and sum(w) > 0"""

# How far each unit moves the AUC (DeLong and others, 1988; for clusters, Obuchowski, 1997), the mean residual and the
# metrics within requests.
INFLUENCE = f"""
    from (
        select part, unit, count(*) as size, sum(w / (p + n)) as share,
            sum(w * if(y = 1, (neg_below / n - auc) / p, (1 - pos_below / p - auc) / n)) as auc,
            sum(w * (y - c - (p - predicted) / (p + n)) / (p + n)) as mean
        from scored join steps using (part, step) join (select part, p, n, auc from aucs) using (part)
            join (select part, sum(expected) as predicted from steps group by part) using (part)
        group by all)
    left join (
        select part, unit,
            {", ".join(f"sum(w * ({name} - sum_{name} / total) / total) as {name}" for name in WITHIN_REQUESTS)}
        from requests join request_sums using (part) group by all) using (part, unit)"""
REQUEST_SUMS = f"""
    select part, sum(w) as total, {", ".join(f"sum(w * {name}) as sum_{name}" for name in WITHIN_REQUESTS)}
    from requests group by part"""


def _spread(influence: str) -> str:
    """Sum up the units' influences for a standard error. Each has its `share` of the weight, and its `size`.

    A large unit pulls the mean towards itself, which its share makes up for (Bell and McCaffrey, 2002).
    """
    square = f"({influence}) ** 2"
    return f"[sum({square} / greatest(1 - share, 0)), sum({square}), sum(({influence}) ** 4), count(*), max(size)]"


class Scoreboard:
    """Several models' scores on the same rows. A *part* is a segment value's position, or OTHER."""

    def __init__(
        self, database: Any, segment_keys: Sequence[Sequence[int]], labels: Sequence[Label], workers: Workers | None
    ) -> None:
        self._database, self._segment_keys, self._labels = database, segment_keys, labels
        self._workers = workers if workers and workers.size > 1 else None
        self._models: list[str] = []
        # Once the first label is measured: each model's rows by rising score, in bins of about equal weight.
        self.bins: dict[str, list[Bin]] = {}

    def add(self, model: str, batches: Iterable[Scored]) -> None:
        """Add a model's scores. All but the first model must have the first one's rows, in the same order."""
        self._models.append(model)
        self._load(self._table(model), batches, self._segment_keys)

    def add_matched(self, model: str, batches: Iterable[Scored], labels: Sequence[int | None]) -> bool:
        """Add scores from other records of the same logs, and keep only the rows that every model has.

        `labels` gives the position among these scores of each of the board's labels. All else is the first model's.
        Return False, and change nothing, if too few rows are shared. No model can be added by `add` afterwards.
        """
        self._load("unmatched", batches, ())
        numbered = "(select *, row_number() over (partition by id order by row) as nth from {})".format
        scores = (
            f"{'null::float' if at is None else f'theirs.{kind}{at}'} as {kind}{position}"
            for position, at in enumerate(labels)
            for kind in "sc"
        )
        self._run(f"""
            create or replace table matched as select ours.* exclude (nth) replace ({", ".join(scores)})
            from {numbered("model0")} as ours join {numbered("unmatched")} as theirs using (id, nth)""")
        counts = "select (select count(*) from matched) as matched, count(*) as first from model0"
        ((share,),) = self._run(f"select sum(matched) / sum(first) from ({self._of_all(counts)})")
        if share < LEAST_SHARED:
            return False
        for table in map(self._table, self._models):
            self._run(f"delete from {table} where row not in (select row from matched)")
        self._models.append(model)
        self._run(f"alter table matched rename to {self._table(model)}")
        return True

    def measure(self, label: int, segment: int | None = None) -> dict[str, dict[int, Scores]]:
        """Return the metrics by model and part, with gaps from the first model. With no segment, all is part 0."""
        by_model, grain = {}, self._grain()
        parts = [(0,)] if segment is None else self._run(self._of_all(f"select distinct part{segment} from model0"))
        unmeasured = {part: Scores.of() for (part,) in parts}
        for model in self._models:
            by_model[model] = unmeasured | self._scores(self._prepare(model, label, segment, grain), self._label(label))
            if (label, segment) == (0, None):
                self.bins[model] = self._bins()
        return by_model

    def error_of_mean_gap(self, model: str, metric: str, weights: Mapping[int, float]) -> float:
        """Return the error of a weighted sum of the gaps in the first segment's parts. A unit may be in several."""
        grain = self._grain()
        for compared in (self._models[0], model):
            self._prepare(compared, 0, 0, grain)
        self._database.register("weights", pa.table({"part": list(weights), "weight": list(weights.values())}))
        ((spread,),) = self._run(f"""
            select {_spread("gap")} from (
                select sum(ours.size) as size, sum(weight * ours.share) as share,
                    sum(weight * (ours.{metric} - theirs.{metric})) as gap
                from others as ours join firsts as theirs using (part, unit) join weights using (part)
                group by unit)""")
        return _standard_error(spread)

    def _load(self, table: str, batches: Iterable[Scored], segment_keys: Sequence[Sequence[int]]) -> None:
        done, (rank, size) = 0, (self._workers.rank, self._workers.size) if self._workers else (0, 1)
        for batch in batches:
            columns: dict[str, Any] = {
                "row": (done + np.arange(len(batch.weights))) * size + rank,
                "w": batch.weights.astype(np.float64),
            }
            columns["id"] = batch.ids & (1 << IDENTITY_BITS) - 1
            for name, keys in (("unit", batch.units), ("user", batch.groups), ("request", batch.requests)):
                columns[name] = pa.array(keys, mask=keys == ANONYMOUS)
            for at in range(batch.labels.shape[1]):
                values = batch.labels[:, at].astype(np.int8)
                columns[f"y{at}"] = pa.array(values, mask=~self._label(at).is_known(values))
                columns |= {f"s{at}": batch.scores[:, at], f"c{at}": batch.as_logged[:, at]}
            for at, known in enumerate(segment_keys):
                columns[f"part{at}"] = pc.index_in(batch.segments[:, at], pa.array(known, pa.int64())).fill_null(OTHER)
            self._database.register("batch", pa.table(columns))
            self._run(f"insert into {table} from batch" if done else f"create or replace table {table} as from batch")
            done += len(batch.weights)

    def _label(self, position: int) -> Label:
        return self._labels[position] if position < len(self._labels) else Binary("")

    def _grain(self) -> str:
        """Return the columns `unit` and `step` of the view, given its score `s`."""
        unit, step = "coalesce(unit, request, row)", "s"
        some = self._of_all(f"select distinct {unit} as unit from model0 limit {FEWEST_UNITS}")
        ((units,),) = self._run(f"select count(distinct unit) from ({some})")
        unit = unit if units >= FEWEST_UNITS else "row"
        ((rows,),) = self._run(f"select sum(rows) from ({self._of_all('select count(*) as rows from model0')})")
        if rows > MOST_EXACT_ROWS:
            unit = f"hash({unit}) % {POOLS}"
            step = f"if(s > 0 and s < 1, round({STEPS_A_LOG_ODD} * ln(s::double / (1 - s))), (s - 0.5) * 1e9)"
        return f"{unit} as unit, {step} as step"

    def _prepare(self, model: str, label: int, segment: int | None, grain: str) -> str:
        """Make the tables that the metrics read, and return the name of the one with each unit's influence."""
        influence = "firsts" if model == self._models[0] else "others"
        self._run(f"""
            create or replace view scored as select {0 if segment is None else f"part{segment}"} as part, {grain},
                user, request, w, y, s, c
                from (select *, y{label} as y, s{label} as s, c{label} as c from {self._table(model)})
                where y is not null""")
        of_users = self._by_user(_weights_at("part, user", "s", "user is not null"))
        self._run(f"""
            create or replace table steps as {_steps("part", self._summed(_weights_at("part", "step"), "part, step"))};
            create or replace table aucs as {_aucs("part", "from steps")};
            create or replace view user_aucs as {_aucs("part, user", _steps("part, user", of_users))};
            create or replace table requests as {REQUESTS}""")
        self._run(f"create or replace table request_sums as {self._summed(REQUEST_SUMS, 'part')}")
        self._run(f"create or replace table {influence} as {self._summed(INFLUENCE, 'part, unit')}")
        return influence

    def _of_all(self, query: str) -> str:
        """Return a query for the rows that all workers get from this one. It holds until the next call."""
        if self._workers is None:
            return query
        own = self._database.sql(query).to_arrow_table()
        self._database.register("gathered", self._workers.exchange_rows([own] * self._workers.size))
        return "from gathered"

    def _by_user(self, query: str) -> str:
        """Return a query that adds up all workers' sums for this worker's share of the users."""
        if self._workers is None:
            return query
        own = self._database.sql(query).to_arrow_table()
        owners = own["user"].to_numpy() % self._workers.size
        dealt = [own.filter(owners == rank) for rank in range(self._workers.size)]
        self._database.register("dealt", self._workers.exchange_rows(dealt))
        return "select part, user, step, sum(columns(* exclude (part, user, step))) from dealt group by all"

    def _summed(self, query: str, keys: str) -> str:
        """Return a query that adds up all workers' sums."""
        if self._workers is None:
            return query
        return f"select {keys}, sum(columns(* exclude ({keys}))) from ({self._of_all(query)}) group by all"

    def _bins(self) -> list[Bin]:
        rows = self._run(f"""
            select sum(pos), sum(neg), sum(expected) from steps where pos + neg > 0 and step is not null
            group by floor({BINS} * (pos_below + neg_below) / (select sum(pos + neg) from steps)) order by min(step)""")
        return [Bin(positive=pos, negative=neg, predicted=predicted) for pos, neg, predicted in rows]

    def _scores(self, influence: str, label: Label) -> dict[int, Scores]:
        metrics, within = label.metrics, WITHIN_REQUESTS if self._run("from request_sums limit 1") else ()
        influences = {"auc_error": "ours.auc", "mean_error": "ours.mean", "gap_error": "ours.auc - theirs.auc"}
        influences |= {name: f"ours.{name} - theirs.{name}" for name in within}
        influences |= {"request_auc_error": "ours.request_auc"} if within else {}
        spreads = self._by_part(f"""
            select part, count(*), {", ".join(map(_spread, influences.values()))}
            from {influence} as ours join (select * exclude (size, share) from firsts) as theirs using (part, unit)
            group by part""")
        counted = "select part, count(*) as rows, sum(y) as y, count_if(not coalesce(isfinite(s + c), false)) as bad"
        totals = self._by_part(self._summed(f"{counted} from scored group by part", "part"))
        means = self._means(metrics)

        scores = {}
        for part, (rows, positives, bad) in totals.items():
            measured, finite = {name: by_part.get(part, math.nan) for name, by_part in means.items()}, not bad
            if not finite:
                measured |= {name: math.nan for name in measured if metrics[name].needs_finite_scores}
            unknown: list[Any] = [0, *[[None]] * len(influences)]
            units, *sums = spreads.get(part, unknown) if finite else unknown
            counts = {"rows": int(rows), "positives": int(positives), "units": int(units)}
            errors = dict(zip(influences, map(_standard_error, sums), strict=True))
            gaps = {name: error for name in within if math.isfinite(error := errors.pop(name))}
            scores[part] = Scores.of(**counts, **errors, **measured, gap_errors=gaps)
        return scores

    def _means(self, metrics: Mapping[str, Metric]) -> dict[str, dict[int, float]]:
        """Return each part's value of each metric that is a mean. Those over one table take one pass over it."""
        means = {}
        for table in dict.fromkeys(metric.over for metric in metrics.values() if metric.mean):
            values = {name: metric.mean for name, metric in metrics.items() if metric.mean and metric.over == table}
            sums = ", ".join(f"sum(w * ({value})) as sum{at}" for at, value in enumerate(values.values()))
            found = self._by_part(self._summed(f"select part, sum(w) as w, {sums} from {table} group by part", "part"))
            for at, name in enumerate(values, 1):
                means[name] = {part: row[at] / row[0] for part, row in found.items() if row[0]}
        return means

    def _by_part(self, query: str) -> dict[int, list[Any]]:
        return {part: [math.nan if value is None else value for value in rest] for part, *rest in self._run(query)}

    def _table(self, model: str) -> str:
        return f"model{self._models.index(model)}"

    def _run(self, query: str) -> list[Any]:
        return list(self._database.execute(query).fetchall())


def _standard_error(spread: Sequence[Any]) -> float:
    """Where a few units dominate, the error is itself uncertain, so it is widened as Student's t would have it."""
    if None in spread or spread[3] < 2:
        return math.nan
    variance, squares, fourths, units, largest = spread
    if largest == 1 or not fourths:
        return math.sqrt(variance)
    freedom = min(units - 1, 3 * squares**2 / fourths)
    return math.sqrt(variance) * float(1 + 1.25 / freedom + 1.53 / freedom**2)


@contextmanager
def scoreboard(
    spill_folder: Path | None = None,
    segment_keys: Sequence[Sequence[int]] = (),
    labels: Sequence[Label] = (),
    workers: Workers | None = None,
) -> Iterator[Scoreboard]:
    """Open an empty board. Without `labels`, each is taken to be true or false.

    With several `workers`, all must call the same methods of their boards, and all get the same results.
    """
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
            database.execute("set threads = least(current_setting('threads'), 4)")
            with suppress(duckdb.InvalidInputException):  # In a notebook without ipywidgets it is off, and locked.
                database.execute("set enable_progress_bar = false")
            yield Scoreboard(database, segment_keys, labels, workers)


class AucInMemory:
    """The AUC of a sample's first label, and its standard error, as the scoreboard gives them.

    Importances need one for each feature, and planning the scoreboard's queries takes far longer than this.
    """

    def __init__(self, scored: Scored) -> None:
        units = np.where(scored.units == ANONYMOUS, scored.requests, scored.units)
        keys, units = np.unique(units, return_inverse=True)
        units = np.where(keys[units] == ANONYMOUS, len(keys) + np.arange(len(units)), units)
        units = units if len(np.unique(units)) >= FEWEST_UNITS else np.arange(len(units))
        self._known = Binary("").is_known(scored.labels[:, 0])
        self._units = np.unique(units[self._known], return_inverse=True)[1]
        self._is_true, self._weights = scored.labels[self._known, 0] == 1, scored.weights[self._known].astype(float)

    def measure(self, scores: Array) -> tuple[float, Array]:
        """Return the AUC of these scores, and how far each unit moves it."""
        is_true, weights, scores = self._is_true, self._weights, scores[self._known]
        positive, negative = weights[is_true].sum(), weights[~is_true].sum()
        if not (positive and negative and np.isfinite(scores).all()):
            return math.nan, np.full(self._units.max(initial=-1) + 1, math.nan)
        steps = np.unique(scores, return_inverse=True)[1]
        at_step = (np.bincount(steps, weights * of_class) for of_class in (is_true, ~is_true))
        pos_below, neg_below = ((np.cumsum(weight) - weight / 2)[steps] for weight in at_step)
        auc = weights[is_true] @ neg_below[is_true] / (positive * negative)
        moves = np.where(is_true, (neg_below / negative - auc) / positive, (1 - pos_below / positive - auc) / negative)
        return float(auc), np.bincount(self._units, weights * moves)

    def error(self, influences: Array) -> float:
        if not len(influences) or np.isnan(influences).any():
            return math.nan
        rest, sizes = 1 - np.bincount(self._units, self._weights) / self._weights.sum(), np.bincount(self._units)
        squares = influences**2
        variance = (squares / rest).sum() if (rest > 0).all() else None
        return _standard_error([variance, squares.sum(), squares @ squares, len(sizes), sizes.max()])


def auc(labels: Array, scores: Array, weights: Array | None = None) -> float:
    """Compute the AUC of rows that are in memory."""
    scored = Scored.of(labels, scores, weights)
    return AucInMemory(scored).measure(scored.scores[:, 0])[0]
