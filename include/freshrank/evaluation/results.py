"""What evaluation stores for the gate: the metrics of the candidate and of its baselines, on the same rows."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal

from freshrank.labels.metrics import Bin, Scores
from freshrank.records.manifest import Slice
from freshrank.spec import Spec
from freshrank.storage.documents import Document, Json, Value, renamed

# The recent slices are about a day's, and the newest are the last of those.
RECENT_SLICES, NEWEST_SLICES = 20, 3
# However much the rate moves, that excuses no more than twice or half the odds.
MOST_DRIFT = math.log(2)
SPREADS = 2


class Drift(Value):
    """How a label's rate moves. It is measured on the labels alone, so no model can widen its own allowance.

    Distances are in log odds, which are as sharp for a common label as for a rare one.
    """

    rate: float = math.nan  # in the recent training slices
    shift: float = 0  # from the holdout's rate to that one
    spread: float = 0  # the standard deviation between those slices, beyond their sampling noise

    @classmethod
    def of(cls, train: Sequence[Slice], holdout: Sequence[Slice], label: int) -> "Drift":
        if not (recent := [part for part in train[-RECENT_SLICES:] if part.known(label)]):
            return cls()
        rate, judged = label_rate(recent, label), log_odds(label_rate(holdout, label))
        variance, rows = rate * (1 - rate), sum(part.known(label) for part in recent)
        squares = sum((part.positives(label) - rate * part.known(label)) ** 2 / part.known(label) for part in recent)
        spread = math.sqrt(max(squares - (len(recent) - 1) * variance, 0) / rows) / variance
        # After a long drift, only the newest slices say what the rate is. A still larger move is likelier a fault.
        if MOST_DRIFT < abs(log_odds(rate) - judged) < 2 * MOST_DRIFT:
            rate = label_rate(recent[-NEWEST_SLICES:], label)
        return cls(rate=rate, shift=log_odds(rate) - judged, spread=spread)

    def allowance(self, off: float, has_baseline: bool) -> float:
        """Return how far the rate's movement excuses a model that is `off`.

        Without a baseline to do better, a model may also keep to the rate that it has learnt.
        """
        learnt = 0 if has_baseline or off * self.shift < 0 else abs(self.shift)
        return min(SPREADS * self.spread + learnt, MOST_DRIFT)


def label_rate(slices: Sequence[Slice], label: int) -> float:
    """Return the share of positives among the known rows, smoothed so that it is never 0 or 1."""
    return (sum(part.positives(label) for part in slices) + 0.5) / (sum(part.known(label) for part in slices) + 1)


def log_odds(chance: float) -> float:
    return math.log(chance / (1 - chance)) if 0 < chance < 1 else math.nan


def miscalibration(scores: Scores) -> float:
    """Return how far the mean score is above the rate. A class that never occurs counts as half a row."""
    least = 0 if scores.rarer else 0.5 / scores.rows
    return log_odds(scores.mean_score) - log_odds(min(max(scores.rate, least), 1 - least))


class Worth(Value):
    name: str
    auc_drop: float  # when the feature's values are shuffled among the rows
    low: float  # of the drop's 95% interval
    high: float


class WeakSlice(Value):
    feature: str
    value: str
    rows: int
    auc: float
    margin: float
    calibration: float


class Explanation(Value):
    """What each feature is worth to a model, and where the model is worst, both on a sample of its holdout."""

    rows: int
    auc: float
    features: list[Worth]  # the largest drop first
    not_shuffled: int = 0  # how many more features the model has, which move its scores less
    worst_slices: list[WeakSlice]


if TYPE_CHECKING:
    from freshrank.evaluation.scoreboard import Scoreboard

# The baseline is the live model. The best baseline is an older one that no model since has clearly beaten.
CANDIDATE: Final = "candidate"
BASELINE: Final = "baseline"
BEST_BASELINE: Final = "best_baseline"
Role = Literal["baseline", "best_baseline"]
# Documents of format 1 have these names for the roles.
OLD_ROLES = {"rival": BASELINE, "anchor": BEST_BASELINE}

Obstacle = Literal["deleted", "other_inputs", "seen_rows"]
OBSTACLES: dict[Obstacle, str] = {
    "deleted": "has been deleted",
    "other_inputs": "has other features, labels or network code",
    "seen_rows": "has learnt some of these rows",
}

# The keys are the label, and then the role of the model that scored the rows.
Results = dict[str, dict[str, Scores]]


class BaselineInfo(Value):
    version: int
    not_compared: Obstacle | None = None
    detail: str = ""  # more on the obstacle
    recorded_auc: float = math.nan  # of its main label on its own holdout, whatever that label meant
    own_auc: float = math.nan  # of today's main label on its own holdout, if that meant then what it means now
    other_labels: dict[str, Scores] = {}  # likewise
    vouches: bool = True  # for the labels; False if those figures come from a day that is being unlearnt


class Segment(Value):
    column: str
    value: str | None  # None for all the rarer values together
    results: Results


class Evaluation(Document):
    KIND = "evaluation"

    format: int = 2
    baselines: dict[Role, BaselineInfo]
    results: Results
    segments: list[Segment] = []
    bins: dict[str, list[Bin]] = {}  # for each model, on the main label
    explanation: Explanation | None = None  # of the candidate, on the main label
    other_explanations: dict[str, Explanation] = {}  # on each other label whose AUC has jumped
    drifts: dict[str, Drift] = {}  # for each label
    offsets: dict[str, float] = {}  # that training added to a label's log odds, to calibrate it

    @classmethod
    def upgrade(cls, content: Json) -> Json:
        def results(old: Json) -> Json:
            return {label: renamed(models, OLD_ROLES) for label, models in old.items()}

        codes = {text: code for code, text in OBSTACLES.items()}
        roles = renamed(content["opponents"], OLD_ROLES)
        return {
            "baselines": {role: old | {"not_compared": codes.get(old["not_compared"])} for role, old in roles.items()},
            "results": results(content["results"]),
            "segments": [segment | {"results": results(segment["results"])} for segment in content["segments"]],
            "bins": renamed(content["bins"], OLD_ROLES),
        }

    @property
    def main(self) -> dict[str, Scores]:
        return next(iter(self.results.values()))


# The name of the probe's file beside a model, in MLflow and in the serving folder.
PROBE = "probe.json"


class RankProbe(Value):
    """A request to `rank`, with the scores that evaluation gave the records of the rows that it stands for."""

    inputs: dict[str, list[Any]]
    scores: dict[str, list[float]]


class Probe(Document):
    """Raw rows of the holdout, as a request carries them, with the scores that evaluation gave their records."""

    KIND = "probe"

    inputs: dict[str, list[Any]]
    scores: dict[str, list[float]]
    rank: list[RankProbe] = []
    has_snapshot: bool = False
    signatures: dict[str, list[str]] = {}  # what each one takes


def same_labels(before: Spec, after: Spec) -> list[str]:
    """Name the labels that both specs have, define alike and weigh alike, so that their metrics mean the same."""

    def meaning(spec: Spec, label: str) -> list[list[str]]:
        return [spec.logs.definition(source or "") for source in (spec.labels.get(label), spec.weight)]

    return [label for label in after.labels if meaning(before, label) == meaning(after, label)]


def results_by_part(board: "Scoreboard", labels: Sequence[str], segment: int | None) -> dict[int, Results]:
    results: dict[int, Results] = {}
    for at, label in enumerate(labels):
        for model, parts in board.measure(at, segment).items():
            for part, scores in parts.items():
                results.setdefault(part, {}).setdefault(label, {})[model] = scores
    return results


def measure(
    board: "Scoreboard",
    labels: Sequence[str],
    segments: Mapping[str, Sequence[str]],
    baselines: dict[Role, BaselineInfo],
) -> Evaluation:
    """Measure every label, overall and by segment. `segments` lists each column's values in the board's order."""
    return Evaluation(
        baselines=baselines,
        results=results_by_part(board, labels, None)[0],
        segments=[
            Segment(column=column, value=values[part] if part >= 0 else None, results=results)
            for at, (column, values) in enumerate(segments.items())
            for part, results in sorted(
                results_by_part(board, labels, at).items(), key=lambda entry: (entry[0] < 0, entry[0])
            )
        ],
        bins={model: bins for model, bins in board.bins.items() if model != BEST_BASELINE},
    )
